//! tb's answers for Linux utilities, beside what the BSDs' authors wrote for their own. Where tb
//! needs more, the book's page on the BSDs names the Linux call.

use std::{collections::BTreeSet, io::Write, net::TcpListener};

use crate::support::{Scratch, TB, succeed};

/// A command; OpenBSD's first and last pledge for it; what tb adds to each.
const PLEDGES: &[(&str, [&str; 2], [&str; 2])] = &[
    ("cat input.txt", ["stdio rpath", "stdio rpath"], ["", ""]),
    ("uniq input.txt", ["stdio rpath wpath cpath", "stdio"], ["", ""]),
    ("tr a b", ["stdio", "stdio"], ["", ""]),
    ("tee copy", ["stdio wpath cpath", "stdio"], ["", ""]),
    ("cp input.txt copy", ["stdio rpath wpath cpath fattr"; 2], ["", ""]),
    ("rm input.txt", ["stdio rpath wpath cpath getpw", "stdio rpath cpath getpw"], ["", ""]),
    ("ls -l .", ["stdio rpath getpw"; 2], ["", ""]),
    ("sleep 0.01", ["stdio", "stdio"], ["", ""]),
    ("/bin/kill -0 PID", ["stdio proc"; 2], ["", ""]),
    ("nc.openbsd 127.0.0.1 PORT", ["stdio inet dns"; 2], ["", ""]),
];

const STREAM: &str = "EVENT FCNTL FSTAT IOCTL SEEK";

/// A command and a descriptor; FreeBSD's rights for it, less `CAP_`; what tb adds.
const RIGHTS: &[(&str, &str, &[&str], &str)] = &[
    ("cat input.txt", "$CWD/input.txt", &["FCNTL FSTAT READ SEEK"], ""),
    ("tee copy", "$CWD/copy", &["FSTAT WRITE"], ""),
    ("tee copy", "stdin", &[STREAM, "READ"], ""),
    ("tee copy", "stdout", &[STREAM, "WRITE"], ""),
    ("tee copy", "stderr", &[STREAM, "WRITE"], ""),
    ("uniq input.txt", "$CWD/input.txt", &["FSTAT READ"], "SEEK"),
    ("uniq input.txt", "stdout", &["FSTAT IOCTL WRITE"], ""),
    ("uniq input.txt copy", "$CWD/copy", &["FSTAT WRITE"], ""),
    ("dd if=input.txt of=copy", "$CWD/input.txt", &["READ SEEK"], ""),
    ("dd if=input.txt of=copy", "$CWD/copy", &["FTRUNCATE IOCTL READ SEEK WRITE"], ""),
    ("dd if=input.txt of=copy", "stdin", &[STREAM, "READ"], ""),
    ("dd if=input.txt of=copy", "stdout", &[STREAM, "WRITE"], ""),
    ("dd if=input.txt of=copy", "stderr", &[STREAM, "WRITE"], ""),
];

fn learn(command: &str) -> Scratch {
    let (scratch, listener) = (Scratch::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let command = command
        .replace("PORT", &listener.local_addr().unwrap().port().to_string())
        .replace("PID", &std::process::id().to_string());
    if command.starts_with("nc") {
        std::thread::spawn(move || listener.accept().unwrap().0.write_all(b"hello").unwrap());
    }
    let mut learn = scratch.command(&[TB, "learn", "--"]);
    let input = std::fs::File::open(scratch.path("input.txt")).unwrap();
    succeed(
        learn.args(command.split(' ')).env("LC_ALL", "C.UTF-8").stdin(
            if command.starts_with("nc") { std::process::Stdio::null() } else { input.into() },
        ),
    );
    scratch
}

fn beyond<'a>(ours: impl Iterator<Item = &'a str>, theirs: &str) -> String {
    let theirs: BTreeSet<&str> = theirs.split(' ').collect();
    ours.filter(|word| !theirs.contains(word)).collect::<Vec<_>>().join(" ")
}

#[test]
fn pledges_lie_within_openbsds() {
    for (command, theirs, explained) in PLEDGES {
        let report = learn(command).report("tb.toml");
        let ours = [&report.launched().pledge, &report.launched().pledge_after_start_up];
        assert_eq!(
            [0, 1].map(|stage| beyond(ours[stage].iter().map(String::as_str), theirs[stage])),
            *explained,
            "{command}"
        );
    }
}

#[test]
fn rights_lie_within_freebsds() {
    for (command, descriptor, theirs, explained) in RIGHTS {
        let ours =
            learn(command).report("tb.toml").launched().rights(descriptor).replace("CAP_", "");
        assert!(!ours.is_empty() || descriptor.starts_with("std"), "{command}: {descriptor}");
        assert_eq!(
            beyond(ours.split_whitespace(), &theirs.join(" ")),
            *explained,
            "{command}: {descriptor}"
        );
    }
}

#[test]
fn later_uses_of_global_namespaces_come_with_remedies() {
    let shown = |command| learn(command).tb(&["show", "--as", "capsicum"]).expect(0).stdout;
    assert!(shown("tr a b").contains("cap_enter at the start"));
    assert!(shown("uniq input.txt").contains("cap_enter after the last openat of $CWD/input.txt"));
    let late = shown("cat - input.txt");
    assert!(late.contains("cap_enter before the first read of stdin"), "{late}");
    assert!(
        late.contains("later: read $CWD/input.txt  open its directory before cap_enter"),
        "{late}"
    );
}
