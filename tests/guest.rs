//! Tests that need a kernel with BPF LSM, and the recorder's own once more. `cargo xtask guest` runs
//! them in each guest kernel, and the `without_lsm` ones there again with `bpf` left out of `lsm=`.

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
    assert_eq!(program.access("$CWD/made"), "create");
    assert_eq!(program.rights("$CWD/input.txt"), "CAP_READ");
    assert!(scratch.tb(&["show", "--as", "seccomp"]).stdout.contains("goes round this filter"));
}

#[test]
fn hooks_give_the_kernels_own_view_of_a_path() {
    let scratch = Scratch::new();
    scratch.write("real/keep", "");
    std::os::unix::fs::symlink("real", scratch.path("link")).unwrap();
    let report = scratch.learn_with(&["--lsm", "always"], &[&fixture("vanishing_link")]);
    assert_eq!(report.launched().access("$CWD/real/made"), "create");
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
