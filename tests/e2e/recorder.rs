//! The faults that recorders are known for. These run on the host, and in each guest kernel.

use std::process::Stdio;

use crate::support::{Scratch, TB, fixture, succeed, wait_until};

#[test]
fn each_named_thread_gets_its_own_promises() {
    for program in ["threads", "threads-static"] {
        let report = Scratch::new().learn(&[&fixture(program)]);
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

#[test]
fn threads_are_named_as_their_authors_meant() {
    let scratch = Scratch::new();
    let ran =
        scratch.tb(&["learn", "--", &fixture("names")]).expect(0).says("1 thread had no name");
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

#[test]
fn descriptors_are_followed_through_copies_and_children() {
    let report = Scratch::new().learn(&[&fixture("descriptors")]);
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

#[test]
fn short_lived_children_are_all_seen() {
    let scratch = Scratch::new();
    (0..500).for_each(|number| scratch.write(&format!("files/{number}"), ""));
    let report = scratch.learn(&[&fixture("children")]);
    for number in 0..500 {
        assert_eq!(report.launched().access(&format!("$CWD/files/{number}")), "read");
    }
}

#[test]
fn pid_namespaces_change_nothing() {
    let scratch = Scratch::new();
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

    succeed(&mut scratch.command(
        &[&unshare[..], &private_proc, &[TB, "learn", "--replace", "--"], &command].concat(),
    ));
    assert_eq!(scratch.report("tb.toml"), outside);
    let inside = scratch.learn(&[&unshare[..], &private_proc, &command].concat());
    assert_eq!(inside.program("cat"), outside.launched());
}

#[test]
fn calls_of_32_bits_keep_their_own_names() {
    let report = Scratch::new().learn(&[&fixture("compat")]);
    let program = report.launched();
    assert!(program.syscalls.contains("i386:getpid") && !program.syscalls.contains("writev"));
    assert!(program.syscalls.contains("i386:access") && !program.syscalls.contains("dup2"));
    assert_eq!(program.access("$CWD/input.txt"), "stat");
}

#[test]
fn exec_from_a_worker_thread_is_followed() {
    let report = Scratch::new().learn(&[&fixture("worker_exec")]);
    let launcher = report.launched().thread("launcher");
    assert!(launcher.syscalls.contains("execveat") && !launcher.syscalls.contains("execve"));
    assert_eq!(launcher.threadbox, ["proc", "rpath"]);
    assert_eq!(report.program("cat").promises(), ["main: rpath"]);
    assert_eq!(report.program("cat").access("$CWD/input.txt"), "read");
    assert_eq!(report.launched().access("$CWD/input.txt"), "");
}

#[test]
fn a_path_in_an_untouched_page_is_read() {
    let scratch = Scratch::new();
    scratch.write("first", "input.txt");
    scratch.write("second", "made");
    let report = scratch.learn(&[&fixture("cold_path")]);
    assert_eq!(report.launched().access("$CWD/input.txt"), "read");
    assert_eq!(report.launched().access("$CWD/made"), "create");
}

#[test]
fn a_call_that_the_program_denies_itself_is_shown() {
    let scratch = Scratch::new();
    scratch
        .tb(&["learn", "--", &fixture("self_filter")])
        .expect(0)
        .says("a seccomp filter of its own");
    assert!(scratch.report("tb.toml").launched().syscalls.contains("uname"));
}

#[test]
fn io_uring_is_absent_unless_allowed_and_never_a_silent_gap() {
    let scratch = Scratch::new();
    let ran = scratch.tb(&["learn", "--", &fixture("ring")]).expect(0).says("--allow-io-uring");
    assert_eq!(ran.stdout, "no ring: Function not implemented\n");
    assert!(!scratch.report("tb.toml").launched().syscalls.contains("io_uring_setup"));

    let ran = scratch.tb(&["learn", "--allow-io-uring", "--lsm", "never", "--", &fixture("ring")]);
    assert_eq!(ran.expect(125).says("only BPF LSM hooks can see").stdout, "used a ring\n");
}

#[test]
fn a_link_that_the_program_made_and_removed_is_resolved() {
    let scratch = Scratch::new();
    scratch.write("real/keep", "");
    let report = scratch.learn(&[&fixture("vanishing_link"), "real"]);
    assert_eq!(report.launched().access("$CWD/real/made"), "create");
}

#[test]
fn other_processes_are_not_recorded() {
    let scratch = Scratch::new();
    let script = ": > started; while [ ! -e finished ]; do :; done";
    let mut tb = scratch
        .command(&[TB, "learn", "--", "sh", "-c", script])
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
