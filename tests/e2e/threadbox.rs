//! Threadbox through seccomp, under the recorders, and by thread name.

use std::{fs, process::Stdio};

use crate::{
    conformance::{Enforcer, Sample},
    support::{Scratch, fixture, on_each_backend, run, wait_until},
};

#[test]
fn seccomp_enforces_every_promise() {
    Sample::new().conforms(Enforcer::Seccomp);
}

#[test]
fn the_supervisor_enforces_every_promise_and_reports_with_signals_blocked() {
    let sample = Sample::new();
    sample.conforms(Enforcer::Supervisor);
    sample.run(&["prepared", "do", "rpath", "thread"]).expect(-1).says("lacks threading for clone");
}

#[test]
fn each_mechanism_is_reported_and_names_a_violation() {
    let sample = Sample::new();
    for (promises, mechanism) in
        [("rpath", "seccomp 1\n"), ("rpath threading", "seccomp+supervisor 1\n")]
    {
        assert_eq!(sample.run(&["do", promises, "mechanism"]).expect(0).stdout, mechanism);
        let stopped = sample.run(&["do", promises, "open_read", "widen", "ipv6"]).expect(-1);
        stopped.says("stand\nthreadbox: killed: thread \"worker\" lacks net for socket\n");
    }
    sample.run(&["do", "rpath rpth"]).expect(2).says("rpth");
    sample.run(&["do", "threading", "thread_declares"]).expect(-1).says("\"child\" lacks rpath");
}

#[test]
fn another_threads_failed_exec_takes_no_sandbox_away() {
    let arguments = ["do-first", "threading", "outlive_failed_exec", "open_write"];
    Sample::new().run(&arguments).expect(-1).says("lacks wpath");
}

#[test]
fn the_supervisor_lets_go_of_a_stderr_that_the_program_has_closed() {
    let sample = Sample::new();
    let mut command = sample.0.command(&[&sample.1, "do", "threading", "leave_stderr", "wait"]);
    let mut waiting = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let stderr = waiting.stderr.take().unwrap();
    let reader = std::thread::spawn(|| std::io::read_to_string(stderr));
    wait_until("stderr has ended", || reader.is_finished());
    assert!(waiting.wait().unwrap().success());
}

#[test]
fn complain_mode_allows_and_logs_each_promise_once() {
    let said =
        Sample::new().run(&["complain", "open_read", "list", "ipv4", "netlink"]).expect(0).stderr;
    let line = |use_| format!("threadbox: complain: thread \"worker\" used {use_}\n");
    assert_eq!(said, line("rpath for openat") + &line("net for socket"));
}

#[test]
fn many_threads_leak_nothing_and_never_fail_open() {
    let sample = Sample::new();
    let descriptors =
        |process: &str| fs::read_dir(format!("/proc/{process}/fd")).map_or(0, Iterator::count);
    // The supervisor is the other process that runs this copy of the program.
    let processes = || {
        let all = fs::read_dir("/proc").unwrap().flatten();
        all.filter(|entry| {
            fs::read_link(entry.path().join("exe")).is_ok_and(|it| it.as_os_str() == &*sample.1)
        })
    };
    for promises in ["rpath", "rpath threading"] {
        for mode in [["together", "10000"], ["in-turn", "100000"]] {
            sample.holds_with_many_threads(mode, promises, |_| {
                wait_until("the listeners are closed", || {
                    processes().all(|entry| descriptors(entry.file_name().to_str().unwrap()) < 10)
                });
            });
            wait_until("the supervisor has gone", || processes().next().is_none());
        }
    }
}

fn learning_does_not_enforce_and_takes_the_label(scratch: Scratch) {
    let command = [&fixture("promises"), "do", "", "open_read", "ipv4"];
    scratch.try_learn(&[&["--"], &command[..]].concat()).expect(0).says("not enforced");
    assert_eq!(scratch.report("tb.toml").launched().thread("worker").threadbox, ["rpath", "net"]);
    // Under `tb run` the declaration holds, though the policy allows more.
    scratch.tb(&[&["run", "--"], &command[..]].concat()).expect(159).says("lacks rpath");
    scratch.tb(&["run", "--", command[0], "do", "rpath net", "open_read", "ipv4"]).expect(0);
}

fn unchanged_threads_are_held_to_their_rows(scratch: Scratch) {
    let program = fixture("by_name");
    scratch.learn(&[&program]);
    let under = |extra: &[&str]| {
        scratch.tb(&[&["run", "--as", "threadbox", "--", &program], extra].concat())
    };
    under(&[]).expect(0);
    under(&["unnamed"]).expect(0);
    under(&["stray"]).expect(159).says("reader").says("net");
    under(&["namesake"]).expect(159).says("reader").says("net");
    under(&["renamed"]).expect(159).says("reader").says("net");
}

on_each_backend!(
    learning_does_not_enforce_and_takes_the_label,
    unchanged_threads_are_held_to_their_rows
);

#[test]
fn a_label_is_read_from_an_strace_log() {
    let scratch = Scratch::new();
    let traced = ["strace", "-f", "-o", "log", &fixture("promises"), "do", "rpath", "open_read"];
    run(&mut scratch.command(&traced)).expect(0);
    scratch.tb(&["learn", "--from", "log"]).expect(0);
    assert_eq!(scratch.report("tb.toml").launched().thread("worker").threadbox, ["rpath"]);
}

#[test]
fn a_declared_thread_gets_no_ring_though_the_policy_has_one() {
    let (scratch, program) = (Scratch::new(), fixture("promises"));
    scratch.try_learn(&["--", &program, "do", "", "io_uring"]).expect(1);
    scratch.write(
        "tb.toml",
        scratch.read("tb.toml").replace("\"exit_group\",", "\"exit_group\", \"io_uring_setup\","),
    );
    assert!(scratch.read("tb.toml").contains("io_uring_setup"));
    scratch.tb(&["run", "--", &program, "do", "", "io_uring"]).expect(1);
}
