//! Learning from saved traces and strace logs.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::support::{FIXTURE_SOURCES, Report, Scratch, fixture, succeed};

/// Runs strace with `options`, whose log is `log` or else its stderr, and learns from that.
fn through_strace(options: &str, command: &[&str]) -> Report {
    let scratch = Scratch::new();
    let mut strace = scratch.command(&["strace"]);
    strace.args(options.split(' ')).args(command);
    if !options.contains("-o") {
        strace.stderr(fs::File::create(scratch.path("log")).unwrap());
    }
    succeed(&mut strace);
    scratch.tb(&["learn", "--from", "log"]).expect(0);
    scratch.report("tb.toml")
}

const STYLES: &[&str] = &[
    "-f -o log",
    "-f -y -t -o log",
    "-f -yy -tt -T -o log",
    "-f -y -r -xx -s 8 -o log",
    "-f -y -qq -ttt -i -n -Y -C -o log",
    "-f -y -v -X verbose -o log",
    "-ff -y -o log",
    "-ff -yy -r -o log",
    "-f",
    "-f -y -tt -T",
    "-f -yy -r -q",
];

#[test]
fn every_style_of_log_gives_the_live_promises() {
    for program in ["threads", "names", "descriptors", "worker_exec"].map(fixture) {
        let live = Scratch::new().learn(&[&program]);
        for style in
            STYLES.iter().filter(|style| !(style.contains("-s 8") && program.ends_with("names")))
        {
            let logged = through_strace(style, &[&program]);
            let summary = |report: &Report| {
                report
                    .programs
                    .iter()
                    .map(|program| (program.promises(), program.pledge.clone()))
                    .collect::<Vec<_>>()
            };
            assert_eq!(summary(&logged), summary(&live), "{program} with {style}");
            assert_eq!(logged.launched().paths, live.launched().paths, "{program} with {style}");
        }
    }
}

#[test]
fn awkward_names_and_blocked_threads_are_read_exactly() {
    let program = fixture("awkward");
    for style in STYLES {
        let report = through_strace(style, &[&program]);
        for name in ["a\"b", "c, d", "e\nf", "g\\xff", "h) = 3", "i> <j", "k <unfinished ...>"] {
            let path = format!("$CWD/{name}");
            assert_eq!(report.launched().rights(&path), "CAP_WRITE", "{path} with {style}");
        }
        assert!(report.launched().thread("unnamed").syscalls.contains("futex"), "{style}");
    }
}

#[test]
fn a_log_that_lacks_something_is_incomplete() {
    let scratch = Scratch::new();
    for (options, reason) in [
        ("-y", "strace -f"),
        ("-f -e trace=file", "only some kinds"),
        ("-f -e trace=process", "only some kinds"),
    ] {
        succeed(scratch.command(&["strace", "-o", "log"]).args(options.split(' ')).args([
            "sh",
            "-c",
            "cat input.txt; true",
        ]));
        scratch.tb(&["learn", "--from", "log"]).expect(125).says(reason);
    }
    succeed(&mut scratch.command(&["strace", "-f", "-o", "log", "cat", "input.txt"]));
    let whole = scratch.read("log");
    scratch.write("log", whole.replace("\"input.txt\", O_RDONLY", "\"input.txt, O_RDONLY"));
    let line = whole.lines().position(|line| line.contains("\"input.txt\", O_RDONLY")).unwrap() + 1;
    scratch
        .tb(&["learn", "--from", "log"])
        .expect(125)
        .says(&format!("1 syscall line(s) of the log could not be read, the first at log:{line}"));
    scratch.write("log", &whole[..whole.find("exit_group").unwrap()]);
    scratch.tb(&["learn", "--from", "log"]).expect(125).says("ends before the program does");
    scratch
        .tb(&["learn", "--from", "input.txt"])
        .expect(125)
        .says("neither a tb trace nor an strace log");
    scratch.tb(&["learn", "--from", "missing"]).expect(125).says("cannot read missing");
    assert!(!scratch.path("tb.toml").exists());

    scratch.write("log", format!("\u{feff}{}", whole.replace('\n', "\r\n\r\n")));
    scratch.tb(&["learn", "--from", "log"]).expect(0);
}

#[test]
fn a_trace_is_private_and_holds_no_data() {
    let scratch = Scratch::rootless();
    scratch.write("run.trace", "");
    let mut learn = scratch.command(&scratch.learner());
    succeed(
        learn
            .args([
                "--save-trace",
                "run.trace",
                "--",
                "grep",
                "-e",
                "argument-text",
                "-e",
                "pear",
                "input.txt",
            ])
            .env("KEY", "variable-text"),
    );
    assert_eq!(
        fs::metadata(scratch.path("run.trace")).unwrap().permissions().mode() & 0o777,
        0o600
    );
    let trace = fs::read(scratch.path("run.trace")).unwrap();
    let text = String::from_utf8_lossy(&trace);
    assert!(
        text.contains("input.txt")
            && !["argument-text", "variable-text", "pear"]
                .iter()
                .any(|secret| text.contains(secret))
    );

    scratch.tb(&["learn", "-p", "again.toml", "--from", "run.trace"]).expect(0);
    assert_eq!(scratch.read("again.toml"), scratch.read("tb.toml"));
    scratch
        .tb(&["learn", "--from", "run.trace", "--save-trace", "./run.trace"])
        .expect(125)
        .says("would overwrite");

    scratch.write("cut.trace", &trace[..trace.len() - 3]);
    scratch.tb(&["learn", "--from", "cut.trace"]).expect(125).says("ends before");
    assert_eq!(scratch.report("tb.incomplete.toml").programs, scratch.report("tb.toml").programs);
}

#[test]
fn a_trace_of_format_1_still_opens() {
    let scratch = Scratch::new();
    scratch
        .tb(&["learn", "--from", &format!("{FIXTURE_SOURCES}/recordings/version-1.trace")])
        .expect(0);
    let report = scratch.report("tb.toml");
    assert_eq!(
        report.program("threads").promises(),
        ["fetcher: net", "idle:", "main: threading", "reader: rpath"]
    );
    assert_eq!(report.program("descriptors").rights("$CWD/input.txt"), "CAP_READ CAP_SEEK");
    assert_eq!(
        report.program("threads").network,
        ["bind tcp 127.0.0.1:0", "connect tcp 127.0.0.1:*"]
    );
}

#[test]
fn a_line_before_strace_has_attached_to_a_new_thread_is_its_parents() {
    let log = r#"execve("/bin/true", ["true"], 0x7ffc0 /* 1 var */) = 0
mmap(NULL, 8192, PROT_READ|PROT_WRITE, MAP_PRIVATE|MAP_ANONYMOUS, -1, 0) = 0x7f0000
set_tid_address(0x7f0010) = 10
clone(child_stack=0x7f0020, flags=CLONE_VM|CLONE_SIGHAND|CLONE_THREAD) = 11
strace: Process 11 attached
[pid    10] clone(child_stack=0x7f0030, flags=CLONE_VM|CLONE_SIGHAND|CLONE_THREAD) = 12
[pid    11] exit(0) = ?
[pid    11] +++ exited with 0 +++
futex(0x7f0040, FUTEX_WAIT, 12, NULLstrace: Process 12 attached
 <unfinished ...>
[pid    12] exit(0) = ?
[pid    10] <... futex resumed>) = 0
[pid    12] +++ exited with 0 +++
exit_group(0) = ?
+++ exited with 0 +++
"#;
    let scratch = Scratch::new();
    scratch.write("log", log);
    scratch.tb(&["learn", "--from", "log"]).expect(0);
    assert!(scratch.report("tb.toml").launched().syscalls.contains("futex"));
}

#[test]
fn a_run_that_is_appended_after_a_summary_is_read() {
    let scratch = Scratch::new();
    scratch.write("other", "");
    for file in ["input.txt", "other"] {
        succeed(
            &mut scratch.command(&["strace", "-f", "-y", "-C", "-A", "-o", "log", "cat", file]),
        );
    }
    scratch.tb(&["learn", "--from", "log"]).expect(0);
    assert_eq!(scratch.report("tb.toml").launched().access("$CWD/other"), "read");
}
