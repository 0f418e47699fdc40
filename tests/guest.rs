//! Tests that need a kernel with BPF LSM, and the recorder's own once more. `cargo xtask guest` runs
//! them in each guest kernel, and the `without_lsm` ones there again with `bpf` and `landlock` left out of `lsm=`.

#[path = "e2e/conformance.rs"]
mod conformance;
#[path = "e2e/recorder.rs"]
mod recorder;
#[path = "e2e/support.rs"]
mod support;

use conformance::{Enforcer, Sample};
use support::{Scratch, fixture};

#[test]
fn what_a_ring_does_is_in_the_policy() {
    let scratch = Scratch::new();
    let report = scratch.learn_with(&["--allow-io-uring"], &[&fixture("ring")]);
    let program = report.launched();
    assert!(report.complete && program.syscalls.contains("io_uring_enter"));
    assert!(!program.syscalls.contains("socket") && !program.syscalls.contains("mkdirat"));
    assert_eq!(program.promises(), ["main: rpath wpath net"]);
    assert_eq!(program.access("$CWD/input.txt"), "read");
    assert_eq!(program.access("$CWD/*"), "create");
    assert_eq!(program.rights("$CWD/input.txt"), "CAP_READ");
    assert!(scratch.tb(&["show", "--as", "seccomp"]).stdout.contains("goes round this filter"));
}

#[test]
fn hooks_give_the_kernels_own_view_of_a_path() {
    let scratch = Scratch::new();
    scratch.write("real/keep", "");
    scratch.write("links/keep", "");
    std::os::unix::fs::symlink("../real", scratch.path("links/link")).unwrap();
    let report = scratch.learn_with(&["--lsm", "always"], &[&fixture("vanishing_link")]);
    assert_eq!(report.launched().access("$CWD/real/*"), "create");
}

#[test]
fn hooks_add_nothing_to_an_ordinary_program() {
    let command =
        ["sh", "-c", "cp input.txt copy && ln copy twin && mv twin moved && rm copy moved"];
    let scratch = Scratch::new();
    assert_eq!(scratch.learn_with(&["--lsm", "always"], &command), scratch.learn(&command));
}

#[test]
fn without_lsm_hooks_that_never_fire_are_noticed() {
    let scratch = Scratch::new();
    let report = scratch.learn_with(&["--allow-io-uring"], &["cat", "input.txt"]);
    assert_eq!(report.launched().access("$CWD/input.txt"), "read");
    scratch.tb(&["learn", "--lsm", "always", "--", "true"]).expect(125).says("never fire");
    scratch
        .tb(&["learn", "--allow-io-uring", "--", &fixture("ring")])
        .expect(125)
        .says("incomplete");
}

#[test]
fn a_kernel_enforces_the_whole_policy_or_tb_does_not_start() {
    let (scratch, program) = (Scratch::new(), fixture("variant"));
    scratch.write("out/result", "");
    scratch.learn(&[&program]);
    scratch.tb(&["run", "--", &program]).expect(0);
    scratch.tb(&["run", "--", &program, "socket"]).expect(159).says("socket(AF_INET");
    scratch.tb(&["run", "--", &program, "read", "tb.toml"]).expect(13);

    let denial = "[deny]\n\"read $CWD/unread\" = \"EIO\"";
    scratch.write("unread", "");
    scratch.write("denying.toml", scratch.read("tb.toml") + denial);
    let denying = ["run", "-p", "denying.toml", "--as", "seccomp", "--", &program, "read"];
    scratch.tb(&[&denying[..], &["tb.toml"]].concat()).expect(0);
    scratch.tb(&[&denying[..], &["unread"]].concat()).expect(12);

    scratch.learn(&[&program, "bind", "8080"]);
    let other_port = scratch.tb(&["run", "--", &program, "bind", "8081"]);
    // Landlock has had ports since Linux 6.7.
    if std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("6.1.") {
        other_port.expect(125).says("cannot enforce the policy's TCP ports");
    } else {
        other_port.expect(13);
    }
}

#[test]
fn without_lsm_there_is_no_landlock_and_tb_does_not_start() {
    let scratch = Scratch::new();
    scratch.learn(&["true"]);
    scratch.tb(&["run", "--", "true"]).expect(125).says("cannot enforce the policy's paths");
    scratch.tb(&["run", "--as", "seccomp", "--", "true"]).expect(0);
    scratch.write("tb.toml", scratch.read("tb.toml") + "[deny]\n\"read $CWD/input.txt\" = \"EIO\"");
    scratch
        .tb(&["run", "--as", "seccomp", "--", "true"])
        .expect(125)
        .says("`deny` and `log` rules");
}

/// The LSM is the whole machine's, so this runs when no other test does.
#[test]
fn alone_the_threadbox_lsm_enforces_every_promise() {
    let (sample, lsm) = (Sample::new(), |verb| Scratch::new().tb(&["lsm", verb]));
    lsm("unload").expect(2).says("not loaded");
    lsm("load").expect(0);
    lsm("load").expect(0).says("already");
    assert_eq!(sample.run(&["do", "", "mechanism"]).stdout, "lsm 1\n");

    sample.conforms(Enforcer::Lsm);
    support::run(&mut Scratch::new().command(&[&sample.1, "do", "proc", "namespace"])).expect(-1);
    sample.run(&["complain", "open_read", "list", "ipv4"]).expect(0);
    sample.run(&["do", "rpath", "ipv6"]).expect(-1);
    let log = lsm("log").expect(0).stdout;
    let last: Vec<_> =
        log.lines().rev().take(3).filter_map(|line| line.split_once("threadbox: ")).collect();
    assert_eq!(
        last.iter().map(|line| line.1).collect::<Vec<_>>(),
        [
            r#"killed: thread "worker" lacks net for socket"#,
            r#"complain: thread "worker" used net for socket"#,
            r#"complain: thread "worker" used rpath for openat"#,
        ]
    );

    for mode in [["together", "10000"], ["in-turn", "100000"]] {
        sample.holds_with_many_threads(mode, "rpath", |_| {
            support::wait_until("no thread is counted", || {
                lsm("status").stdout.contains(" 0 sandboxed threads")
            });
        });
    }

    conformance::watching_lifts_nothing(&Scratch::new());

    let mut waiting = sample.start(&["do", "", "wait"]);
    support::wait_until("it has declared", || {
        lsm("status").stdout.contains(" 1 sandboxed thread,")
    });
    lsm("unload").expect(2).says("depend on the LSM");
    drop(waiting.stdin.take());
    assert!(waiting.wait().unwrap().success());

    let report = sample.0.learn(&[&sample.1, "do", "", "open_read"]);
    assert_eq!(report.launched().thread("worker").threadbox, ["rpath"]);
    lsm("unload").expect(0);
    assert_eq!(sample.run(&["do", "", "mechanism"]).stdout, "seccomp 1\n");
}

#[test]
fn without_lsm_threadbox_says_so_and_uses_seccomp() {
    Scratch::new().tb(&["lsm", "load"]).expect(2).says("never fire");
    let sample = Sample::new();
    sample.run(&["do", "rpath threading", "thread_reads"]).expect(0);
    sample.run(&["do", "rpath threading", "ipv4"]).expect(-1).says("lacks net");
}
