//! The faults that recorders are known for. These run on the host, and in each guest kernel.

use std::{
    io::{BufRead, BufReader, Write},
    process::Stdio,
};

use crate::support::{Scratch, TB, fixture, on_each_backend, succeed, wait_until};

on_each_backend! {
    signals_fail_no_call_that_they_would_not,
    a_running_tree_is_recorded_and_left_unharmed,
    each_named_thread_gets_its_own_promises,
    threads_are_named_as_their_authors_meant,
    descriptors_are_followed_through_copies_and_children,
    short_lived_children_are_all_seen,
    pid_namespaces_change_nothing,
    calls_of_32_bits_keep_their_own_names,
    exec_from_a_worker_thread_is_followed,
    a_path_in_an_untouched_page_is_read,
    a_call_that_the_program_denies_itself_is_shown,
    io_uring_is_absent_unless_allowed_and_never_a_silent_gap,
    a_link_that_the_program_made_and_removed_is_resolved,
    other_processes_are_not_recorded,
}

fn each_named_thread_gets_its_own_promises(scratch: Scratch) {
    for program in ["threads", "threads-static"] {
        let report = scratch.learn(&[&fixture(program)]);
        let program = report.launched();
        assert_eq!(
            program.promises(),
            ["fetcher: net", "idle:", "main: threading", "reader: rpath"]
        );
        assert!(
            program.syscalls.contains("socket")
                && program.thread("fetcher").syscalls.contains("socket")
        );
        assert!(!program.thread("main").syscalls.contains("socket"));
        assert_eq!(program.pledge, ["stdio", "rpath", "inet"]);
        assert_eq!(program.network, ["bind tcp 127.0.0.1:0", "connect tcp 127.0.0.1:*"]);
    }
}

fn threads_are_named_as_their_authors_meant(scratch: Scratch) {
    let ran = scratch.try_learn(&["--", &fixture("names")]).expect(0).says("1 thread had no name");
    assert!(!ran.stderr.contains('\x1b') && !scratch.tb(&["show"]).stdout.contains('\x1b'));
    let expected = [
        "\x1b[J\"\n\\xff: threading",
        "forked: wpath",
        "late: rpath ipc",
        "main: proc threading",
        "renamed: net",
        "unnamed: id",
        "worker-*:",
    ];
    assert_eq!(scratch.report("tb.toml").launched().promises(), expected);
}

fn descriptors_are_followed_through_copies_and_children(scratch: Scratch) {
    let report = scratch.learn(&[&fixture("descriptors")]);
    let program = report.launched();
    assert_eq!(program.rights("$CWD/input.txt"), "CAP_READ CAP_SEEK");
    assert_eq!(program.rights("stdin"), "CAP_EVENT");
    assert_eq!(program.rights("stdout"), "CAP_FSTAT");
    assert_eq!(program.rights("stderr"), "CAP_WRITE");
    assert_eq!(program.rights("$CWD/out/draft"), "CAP_FSYNC CAP_WRITE");
    assert_eq!(program.rights("$CWD/out"), "CAP_CREATE CAP_FSYNC CAP_LOOKUP CAP_WRITE");
    assert_eq!(
        program.rights("tcp server"),
        "CAP_ACCEPT CAP_BIND CAP_GETSOCKNAME CAP_LISTEN CAP_SHUTDOWN"
    );
    assert_eq!(program.thread("acceptor").threadbox, ["net"]);
}

#[test]
fn a_million_repeats_fit_a_tiny_buffer_with_a_paused_reader() {
    let report = Scratch::new().learn_with(&["--buffer-size", "32K"], &[&fixture("flood")]);
    assert!(report.complete && report.launched().syscalls.contains("uname"));
}

#[test]
fn lost_paths_make_a_recording_incomplete_and_lose_no_syscall() {
    let scratch = Scratch::new();
    scratch.learn(&["true"]);
    let before = scratch.read("tb.toml");
    let ran = scratch.tb(&["learn", "--buffer-size", "4K", "--", &fixture("flood"), "paths"]);
    ran.expect(125).says("incomplete").says("--buffer-size");
    assert_eq!(scratch.read("tb.toml"), before);
    let report = scratch.report("tb.incomplete.toml");
    assert!(!report.complete);
    assert!(
        ["uname", "getppid", "exit_group"]
            .iter()
            .all(|call| report.launched().syscalls.contains(*call))
    );
}

fn short_lived_children_are_all_seen(scratch: Scratch) {
    // They are in $HOME, which is never folded.
    (0..500).for_each(|number| scratch.write(&format!("home/{number}"), ""));
    let report = scratch.learn(&[&fixture("children")]);
    for number in 0..500 {
        assert_eq!(report.launched().access(&format!("$HOME/{number}")), "read");
    }
}

fn pid_namespaces_change_nothing(scratch: Scratch) {
    let command = ["cat", "input.txt", "/proc/self/status"];
    let unshare = ["unshare", "--pid", "--fork", "--mount"];
    // A guest's root is no mount point whose propagation could be changed.
    let private_proc = [
        "--propagation=unchanged",
        "sh",
        "-c",
        "mount --make-private /proc; mount -t proc proc /proc; exec \"$@\"",
        "sh",
    ];
    let outside = scratch.learn(&command);
    assert_eq!(outside.launched().access("/proc/self/status"), "read");

    succeed(
        &mut scratch.command(
            &[
                &unshare[..],
                &private_proc,
                &[TB, "learn", "--backend", scratch.1, "--replace", "--"],
                &command,
            ]
            .concat(),
        ),
    );
    assert_eq!(scratch.report("tb.toml"), outside);
    let inside = scratch.learn(&[&unshare[..], &private_proc, &command].concat());
    assert_eq!(inside.program("cat"), outside.launched());
}

fn calls_of_32_bits_keep_their_own_names(scratch: Scratch) {
    let report = scratch.learn(&[&fixture("compat")]);
    let program = report.launched();
    assert!(program.syscalls.contains("i386:getpid") && !program.syscalls.contains("writev"));
    assert!(program.syscalls.contains("i386:access") && !program.syscalls.contains("dup2"));
    assert_eq!(program.access("$CWD/input.txt"), "stat");
}

fn exec_from_a_worker_thread_is_followed(scratch: Scratch) {
    let report = scratch.learn(&[&fixture("worker_exec")]);
    let launcher = report.launched().thread("launcher");
    assert!(launcher.syscalls.contains("execveat") && !launcher.syscalls.contains("execve"));
    assert_eq!(launcher.threadbox, ["proc", "rpath"]);
    assert_eq!(report.program("cat").promises(), ["main: rpath"]);
    assert_eq!(report.program("cat").access("$CWD/input.txt"), "read");
    assert_eq!(report.launched().access("$CWD/input.txt"), "");
}

fn a_path_in_an_untouched_page_is_read(scratch: Scratch) {
    scratch.write("first", "input.txt");
    scratch.write("second", "made");
    let report = scratch.learn(&[&fixture("cold_path")]);
    assert_eq!(report.launched().access("$CWD/input.txt"), "read");
    assert_eq!(report.launched().access("$CWD/*"), "create");
}

fn a_call_that_the_program_denies_itself_is_shown(scratch: Scratch) {
    scratch
        .try_learn(&["--", &fixture("self_filter")])
        .expect(0)
        .says("a seccomp filter of its own");
    assert!(scratch.report("tb.toml").launched().syscalls.contains("uname"));
}

fn io_uring_is_absent_unless_allowed_and_never_a_silent_gap(scratch: Scratch) {
    let ran = scratch.try_learn(&["--", &fixture("ring")]).expect(0).says("--allow-io-uring");
    assert_eq!(ran.stdout, "no ring: Function not implemented\n");
    assert!(!scratch.report("tb.toml").launched().syscalls.contains("io_uring_setup"));

    let ran = scratch.try_learn(&["--allow-io-uring", "--lsm", "never", "--", &fixture("ring")]);
    assert_eq!(ran.expect(125).says("only BPF LSM hooks can see").stdout, "used a ring\n");
}

fn a_link_that_the_program_made_and_removed_is_resolved(scratch: Scratch) {
    scratch.write("real/keep", "");
    scratch.write("links/keep", "");
    let report = scratch.learn(&[&fixture("vanishing_link"), "../real"]);
    assert_eq!(report.launched().access("$CWD/real/*"), "create");
}

fn other_processes_are_not_recorded(scratch: Scratch) {
    let script = ": > started; while [ ! -e finished ]; do :; done";
    let mut tb = scratch
        .command(&[TB, "learn", "--backend", scratch.1, "--", "sh", "-c", script])
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    wait_until("the program starts", || scratch.path("started").exists());
    succeed(&mut scratch.command(&["sh", "-c", "cat input.txt > finished"]));
    assert!(tb.wait().unwrap().success());
    let report = scratch.report("tb.toml");
    assert_eq!(
        (report.programs.len(), report.launched().access("$CWD/input.txt")),
        (1, String::new())
    );
}

fn signals_fail_no_call_that_they_would_not(scratch: Scratch) {
    succeed(&mut scratch.command(&[&fixture("signals")]));
    assert!(scratch.learn(&[&fixture("signals")]).launched().syscalls.contains("rt_sigreturn"));
}

fn a_running_tree_is_recorded_and_left_unharmed(scratch: Scratch) {
    scratch.write("other.txt", "");
    let program = fixture("daemon");
    let mut daemon =
        scratch.command(&[&program]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut requests, mut replies) =
        (daemon.stdin.take().unwrap(), BufReader::new(daemon.stdout.take().unwrap()).lines());
    replies.next().unwrap().unwrap();
    let mut ask = || requests.write_all(b"?").and_then(|()| replies.next().unwrap()).unwrap();

    let mut tb = scratch
        .command(&scratch.learner())
        .args(["--pid", &daemon.id().to_string()])
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut said = BufReader::new(tb.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(said.next().unwrap(), "tb: attached to 4 threads; recording until Ctrl-C");
    ask();
    succeed(&mut scratch.command(&["sh", "-c", &format!("kill -INT {}", tb.id())]));
    assert!(
        said.any(|line| line.starts_with("Start-up was not seen")) && tb.wait().unwrap().success()
    );
    ask();
    drop(requests);
    assert!(daemon.wait().unwrap().success());

    let report = scratch.report("tb.toml");
    assert_eq!(
        report.launched().promises(),
        ["acceptor: net", "forked: proc rpath", "main:", "reader: proc"]
    );
    assert_eq!(report.launched().rights("$CWD/input.txt"), "CAP_READ CAP_SEEK");
    assert_eq!(report.program("cat").access("$CWD/other.txt"), "read");
    assert!(!report.launched().start_up_seen && report.program("cat").start_up_seen);

    let mut whole = scratch.command(&scratch.learner());
    succeed(whole.args(["--", &program]).stdin(Stdio::piped()));
    assert!(scratch.report("tb.toml").launched().start_up_seen);
}
