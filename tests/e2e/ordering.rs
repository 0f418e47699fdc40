//! Programs that change things faster than tb hears of it, or in another order.

use crate::support::{Descriptor, Report, Scratch, fixture, on_each_backend, succeed};

on_each_backend!(a_reused_number_is_not_taken_for_the_closed_file, what_has_moved_is_followed);

/// Holds the policy of the `reuse` fixture, which `learn` makes, to exactly what each object was used for.
fn assert_numbers_are_told_apart(scratch: &Scratch, learn: impl FnOnce(&str)) {
    scratch.write("sought", "text");
    scratch.write("emptied", "");
    learn(&fixture("reuse"));
    let report = scratch.report("tb.toml");
    let row = |it: &Descriptor| format!("{}: {}", it.name, it.rights.join(" "));
    let expected = [
        "$CWD/emptied: CAP_FTRUNCATE",
        "$CWD/input.txt: CAP_READ",
        "$CWD/sought: CAP_SEEK",
        "pipe: CAP_WRITE",
        "udp socket: CAP_BIND",
    ];
    assert_eq!(report.launched().descriptors.iter().map(row).collect::<Vec<_>>(), expected);
}

fn a_reused_number_is_not_taken_for_the_closed_file(scratch: Scratch) {
    for arguments in [&["2000"][..], &["2000", "apart"]] {
        assert_numbers_are_told_apart(&scratch, |program| {
            scratch.learn(&[&[program], arguments].concat());
        });
    }
}

#[test]
fn a_reused_number_is_told_apart_in_a_log() {
    let scratch = Scratch::new();
    assert_numbers_are_told_apart(&scratch, |program| {
        succeed(&mut scratch.command(&["strace", "-f", "-o", "log", program, "2000"]));
        scratch.tb(&["learn", "--from", "log"]).expect(0);
    });
}

/// A mode of the `moving` fixture, with its paths in `$CWD` and its addresses.
#[rustfmt::skip]
const MOVES: &[(&str, &str)] = &[
    ("open_directory", "a/*: read create remove"),
    ("childs_directory", "a/*: read create remove"),
    ("repointed", "b/*: create remove, c/*: remove, links/*: stat create remove"),
    ("link_moved_away", "a/*: stat write create remove, b/f: read"),
    ("link_made_later", "old: write create remove"),
    ("link_with_two_names", "b/*: remove, links/*: stat create"),
    ("own_directory", "b: stat, b/f: read, old: write"),
    ("own_descriptors", "old: read, bind udp 127.0.0.1:0"),
    ("leaves_later", "b: stat, old: write"),
];

fn lay_out(scratch: &Scratch) {
    let script = "rm -rf a b c links home old; mkdir -p a/stage b c links home; echo x | tee old a/stage/f b/f c/f";
    succeed(&mut scratch.command(&["sh", "-c", script]));
}

fn grants(report: &Report) -> String {
    let program = report.launched();
    let paths = program.paths.iter().filter_map(|it| {
        Some(format!("{}: {}", it.path.strip_prefix("$CWD/")?, it.access.join(" ")))
    });
    paths.chain(program.network.iter().cloned()).collect::<Vec<_>>().join(", ")
}

fn what_has_moved_is_followed(scratch: Scratch) {
    let moving = fixture("moving");
    for &(mode, expected) in MOVES {
        lay_out(&scratch);
        assert_eq!(grants(&scratch.learn(&[&moving, mode])), expected, "{mode}");
        lay_out(&scratch);
        scratch.tb(&["run", "--", &moving, mode]).expect(0);
    }
}

#[test]
fn what_has_moved_is_followed_in_a_log() {
    let (scratch, moving) = (Scratch::new(), fixture("moving"));
    // A log is resolved against the links that there are when it is read.
    for &(mode, expected) in MOVES.iter().filter(|(mode, _)| *mode != "link_made_later") {
        lay_out(&scratch);
        succeed(&mut scratch.command(&["strace", "-f", "-o", "log", &moving, mode]));
        scratch.tb(&["learn", "--replace", "--from", "log"]).expect(0);
        assert_eq!(grants(&scratch.report("tb.toml")), expected, "{mode}");
    }
}

#[test]
fn split_logs_that_cannot_be_put_in_order_are_incomplete() {
    let scratch = Scratch::new();
    lay_out(&scratch);
    succeed(&mut scratch.command(&[
        "strace",
        "-ff",
        "-y",
        "-o",
        "log",
        &fixture("moving"),
        "leaves_later",
    ]));
    scratch.tb(&["learn", "--from", "log"]).expect(125).says("which directory or descriptor");

    // Its main thread changes directory and comes back, while no other names a path.
    succeed(&mut scratch.command(&["strace", "-ff", "-y", "-o", "jvm", "java", "-version"]));
    scratch.tb(&["learn", "--from", "jvm"]).expect(0);

    scratch.write(
        "handed.1",
        format!("{START}{CLONE} = 2\nsocket(AF_INET, SOCK_DGRAM, 0) = 3\nclose(3) = 0\n{END}"),
    );
    scratch.write("handed.2", "write(3, \"?\", 1) = 1\nexit(0) = ?\n");
    scratch.tb(&["learn", "--from", "handed"]).expect(125).says("which directory or descriptor");
}

const START: &str = "execve(\"/bin/true\", [\"true\"], 0x7ffc0 /* 1 var */) = 0
mmap(NULL, 8192, PROT_READ|PROT_WRITE, MAP_PRIVATE|MAP_ANONYMOUS, -1, 0) = 0x7f0000
set_tid_address(0x7f0010) = 1
munmap(0x7f0000, 8192) = 0
";
const CLONE: &str = "clone(child_stack=0x7f0020, flags=CLONE_VM|CLONE_FS|CLONE_FILES|CLONE_THREAD)";
const END: &str = "exit_group(0) = ?\n";

#[test]
fn a_close_that_the_programs_output_breaks_into_can_be_overtaken() {
    let threads = r#"[pid 2] getpid() = 1
[pid 1] openat(AT_FDCWD, "input.txt", O_RDONLY) = 3
[pid 1] close(3hello
 <unfinished ...>
[pid 2] socket(AF_INET, SOCK_DGRAM, IPPROTO_IP) = 3
[pid 1] <... close resumed>) = 0
[pid 2] bind(3, {sa_family=AF_INET, sin_port=htons(0), sin_addr=inet_addr("127.0.0.1")}, 16) = 0
"#;
    let scratch = Scratch::new();
    scratch.write("log", format!("{START}{CLONE} = 2\n{threads}[pid 1] {END}"));
    scratch.tb(&["learn", "--from", "log"]).expect(0);
    assert_eq!(scratch.report("tb.toml").launched().network, ["bind udp 127.0.0.1:0"]);
}

#[test]
fn a_thread_can_exec_before_the_call_that_starts_it_returns() {
    let scratch = Scratch::new();
    let superseded = "+++ superseded by execve in pid 2 +++\n<... execve resumed>) = 0";
    scratch.write("log.1", format!("{START}{CLONE} = ?\n{superseded}\n{END}"));
    let exec = r#"execve("/bin/cat", ["cat"], 0x7ffc0 /* 1 var */ <pid changed to 1 ...>"#;
    scratch.write("log.2", format!("prctl(PR_SET_NAME, \"launcher\") = 0\n{exec}\n"));
    scratch.tb(&["learn", "--from", "log"]).expect(0);
    assert_eq!(
        scratch.report("tb.toml").program("true").promises(),
        ["launcher: proc rpath", "main: threading"]
    );
}

#[test]
fn the_broker_follows_a_link_as_it_is_now() {
    let (scratch, moving) = (Scratch::new(), fixture("moving"));
    lay_out(&scratch);
    scratch.learn(&[&moving, "written_twice"]);
    lay_out(&scratch);
    scratch.tb(&["run", "--", &moving, "written_twice"]).expect(0);
    assert_eq!([scratch.read("home/out"), scratch.read("b/out")], ["../home", "../b"]);
}

#[test]
fn a_new_thread_is_not_held_to_the_name_that_it_inherits() {
    let (scratch, hasty) = (Scratch::new(), fixture("hasty"));
    let report = scratch.learn(&[&hasty, "starts", "20"]);
    assert_eq!(report.launched().thread("starter").threadbox, ["threading"]);
    scratch.tb(&["run", "--as", "threadbox", "--", &hasty, "starts", "300"]).expect(0);
}

#[test]
fn a_thread_that_dies_in_a_call_is_no_violator() {
    let (scratch, hasty) = (Scratch::new(), fixture("hasty"));
    assert!(!scratch.learn(&[&hasty, "waits", "30"]).launched().syscalls.contains("tgkill"));
    let ran = scratch.tb(&["run", "--", &hasty, "signals", "1000"]).expect(0);
    assert_eq!(ran.stderr, "");
}

#[test]
fn a_child_whose_parent_dies_in_fork_is_recorded_and_held() {
    let (scratch, hasty) = (Scratch::rootless(), fixture("hasty"));
    let delays = || (0..20).map(|step| (3000 + 100 * step).to_string());
    for delay in delays() {
        scratch.try_learn(&["--", &hasty, "forks", &delay]).expect(0);
    }
    for delay in delays() {
        let ran = scratch.tb(&["run", "--as", "threadbox", "--", &hasty, "forks-late", &delay]);
        assert!(ran.code == 0 || ran.stderr.contains("called mkdir"), "{}", ran.stderr);
        assert!(!scratch.path("late").exists());
    }
}
