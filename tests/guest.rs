//! Tests that need a kernel with BPF LSM, and the recorder's own once more. `cargo xtask guest` runs
//! them in each guest kernel, and the `without_lsm` ones there again with `bpf` and `landlock` left out of `lsm=`.

#[path = "e2e/recorder.rs"]
mod recorder;
#[path = "e2e/support.rs"]
mod support;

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
}
