//! What each mechanism's policy says about ordinary programs.

use crate::support::{Scratch, TB, fixture, succeed};

#[test]
fn the_loader_is_not_charged_to_the_program() {
    let scratch = Scratch::new();
    let tr = scratch.learn(&["tr", "a", "b"]);
    assert_eq!(tr.launched().pledge, ["stdio"]);
    assert_eq!(tr.launched().promises(), ["main:"]);
    assert!(tr.launched().syscalls.contains("openat"));
    assert!(tr.launched().implied_syscalls.contains("restart_syscall"));
    assert_eq!(scratch.learn(&["cat", "input.txt"]).launched().pledge, ["stdio", "rpath"]);
    // libselinux's constructor reads /proc/filesystems before the entry point.
    assert_eq!(scratch.learn(&["mkdir", "made"]).launched().pledge, ["stdio", "cpath"]);
}

#[test]
fn libc_look_ups_are_taken_as_openbsd_takes_them() {
    let scratch = Scratch::new();
    succeed(scratch.command(&[TB, "learn", "--", "tr", "a", "b"]).env("LC_ALL", "C.UTF-8"));
    assert_eq!(scratch.report("tb.toml").launched().pledge, ["stdio"]);

    let whoami = scratch.learn(&["whoami"]);
    assert_eq!(whoami.launched().pledge, ["stdio", "getpw"]);
    assert_eq!(whoami.launched().promises(), ["main: rpath"]);
    assert_eq!(scratch.learn(&["cat", "/etc/passwd"]).launched().pledge, ["stdio", "rpath"]);
}

#[test]
fn a_failed_call_grants_its_promise_and_not_its_path() {
    let scratch = Scratch::new();
    scratch.tb(&["learn", "--", "cat", "missing"]).expect(1);
    let report = scratch.report("tb.toml");
    assert_eq!(report.launched().promises(), ["main: rpath"]);
    assert!(report.launched().paths.iter().all(|entry| !entry.path.contains("missing")));
}

#[test]
fn a_scripts_children_are_programs_of_their_own() {
    let scratch = Scratch::new();
    scratch.write("job", "#!/bin/sh\nsort < input.txt > /dev/null\ncat input.txt\n");
    succeed(&mut scratch.command(&["chmod", "+x", "job"]));
    let report = scratch.learn(&["./job"]);
    assert!(report.launched().path.ends_with("sh"));
    assert_eq!(report.launched().access("$CWD/job"), "read execute");
    assert_eq!(report.launched().access("/usr/bin/sort"), "stat execute");
    assert!(report.program("sort").rights("stdin").contains("CAP_READ"));
    assert_eq!(report.program("cat").access("$CWD/input.txt"), "read");
}

#[test]
fn a_policy_is_the_same_from_another_directory() {
    let [first, second] = [Scratch::new(), Scratch::new()].map(|scratch| {
        scratch.learn(&["sh", "-c", "cat input.txt /proc/$$/stat"]);
        scratch.read("tb.toml")
    });
    assert_eq!(first, second);
}

#[test]
fn the_summary_and_each_view_read_well() {
    let scratch = Scratch::new();
    succeed(&mut scratch.command(&["cp", &fixture("threads"), "app"]));
    let summary = scratch.tb(&["learn", "--", "./app"]).expect(0).stderr;
    // How many calls a thread makes depends on timing and on libc.
    let words = |line: &str| {
        line.split_whitespace()
            .filter(|word| word.parse::<u32>().is_err())
            .collect::<Vec<_>>()
            .join(" ")
    };
    insta::assert_snapshot!("summary", summary.lines().map(words).collect::<Vec<_>>().join("\n"));

    std::fs::copy(
        concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/policies/version-1.toml"),
        scratch.path("tb.toml"),
    )
    .unwrap();
    insta::assert_snapshot!("overview", scratch.tb(&["show"]).expect(0).stdout);
    insta::assert_snapshot!("json", scratch.tb(&["show", "--json"]).expect(0).stdout);
    for mechanism in ["seccomp", "pledge", "capsicum", "threadbox"] {
        insta::assert_snapshot!(
            mechanism,
            scratch.tb(&["show", "--as", mechanism]).expect(0).stdout
        );
    }
}

#[test]
fn the_name_of_the_checkout_is_not_in_the_policy() {
    let scratch = Scratch::new();
    let [plain, odd] = ["project", "build-X4k9Qz"].map(|name| {
        scratch.write(&format!("{name}/keep"), "");
        succeed(
            scratch
                .command(&[TB, "learn", "--", "mkdir", "-p", "."])
                .current_dir(scratch.path(name)),
        );
        scratch.read(&format!("{name}/tb.toml"))
    });
    assert_eq!(plain, odd);
}
