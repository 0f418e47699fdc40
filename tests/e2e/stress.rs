//! Odd places and bad moments. Each ends in a right result or a clear error.

use std::{process::Stdio, time::Duration};

use crate::support::{Ran, Scratch, TB, fixture, on_each_backend, run, succeed, wait_until};

on_each_backend!(
    a_path_of_path_max_is_learned_and_enforced,
    deleted_files_keep_their_names,
    paths_in_a_chroot_are_spelled_from_outside,
    paths_in_a_mount_namespace_are_the_programs,
    two_at_once_keep_apart,
    a_full_disk_damages_nothing,
    killing_tb_at_any_moment_damages_nothing,
);

fn a_path_of_path_max_is_learned_and_enforced(scratch: Scratch) {
    let strain = fixture("strain");
    for length in [4095, 9000] {
        let command = [&strain, "deep", &length.to_string()];
        succeed(&mut scratch.command(&command));
        let learned = scratch.try_learn(&[&["--replace", "--"], &command[..]].concat());
        // `/proc` cannot name a file that lies deeper than PATH_MAX.
        if length > 4095 && learned.code != 0 {
            learned.expect(125).says("incomplete");
            continue;
        }
        learned.expect(0);
        let report = scratch.report("tb.toml");
        let read = report
            .launched()
            .paths
            .iter()
            .find(|it| it.access == ["read"] && it.path.ends_with('f'));
        assert_eq!(
            read.unwrap().path.len() - "$CWD".len() + scratch.root().as_os_str().len(),
            length
        );
        scratch.tb(&[&["run", "--"], &command[..]].concat()).expect(0);
        scratch.tb(&["run", "--", &strain, "read", "0"]).expect(99).says("Permission denied");
    }
}

fn deleted_files_keep_their_names(scratch: Scratch) {
    scratch.write("kept (deleted)", "");
    scratch.write("work/other", "");
    let command = [&fixture("strain"), "deleted", "0"];
    let report = scratch.learn(&command);
    assert_eq!(report.launched().access("$CWD/kept (deleted)"), "read");
    assert_eq!(report.launched().access("$CWD/input.txt"), "read");
    assert_eq!(report.launched().rights("$CWD/kept (deleted)"), "CAP_READ");
    assert_eq!(report.launched().rights("$CWD/work/gone"), "CAP_FSTAT CAP_WRITE");
    scratch.tb(&[&["run", "--"], &command[..]].concat()).expect(0);

    succeed(&mut scratch.command(&["cp", "/usr/bin/dash", "work/shell"]));
    let report = scratch.learn(&[
        "work/shell",
        "-c",
        "rm $0; exec /proc/self/exe -c 'read line < input.txt'",
    ]);
    assert_eq!(report.program("shell").access("$CWD/input.txt"), "read");
}

fn paths_in_a_chroot_are_spelled_from_outside(scratch: Scratch) {
    scratch.write("jail/input.txt", "");
    succeed(&mut scratch.command(&["cp", &fixture("threads-static"), "jail/app"]));
    let command = ["/usr/sbin/chroot", "jail", "/app"];
    let report = scratch.learn(&command);
    assert_eq!(report.program("jail/app").access("$CWD/jail/input.txt"), "read");
    scratch.tb(&[&["run", "--"], &command[..]].concat()).expect(0);
}

fn paths_in_a_mount_namespace_are_the_programs(scratch: Scratch) {
    scratch.write("real/note", "inside\n");
    scratch.write("view/note", "outside\n");
    let script = "mount --make-private --bind real view && cat view/note";
    let ran = scratch.try_learn(&[
        "--",
        "unshare",
        "--mount",
        "--propagation=unchanged",
        "sh",
        "-c",
        script,
    ]);
    assert_eq!(ran.expect(0).stdout, "inside\n");
    assert_eq!(scratch.report("tb.toml").program("cat").access("$CWD/view/note"), "read");
}

fn two_at_once_keep_apart(scratch: Scratch) {
    let both = [("one", "two"), ("two", "one")].map(|(own, other)| {
        let script = format!(": > {own}; until test -e {other}; do sleep 0.01; done; head {own}");
        let mut learn = scratch.command(&scratch.learner());
        learn
            .args(["-p", &format!("{own}.toml"), "--", "sh", "-c", &script])
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    });
    both.into_iter().for_each(|tb| _ = Ran::from(tb.wait_with_output().unwrap()).expect(0));
    for (own, other) in [("one", "two"), ("two", "one")] {
        let report = scratch.report(&format!("{own}.toml"));
        let descriptors = &report.program("head").descriptors;
        let used = |name| descriptors.iter().any(|it| it.name == format!("$CWD/{name}"));
        assert!(used(own) && !used(other));
    }
}

fn a_full_disk_damages_nothing(scratch: Scratch) {
    scratch.write("disk/mount point", "");
    let script = r#"mount -t tmpfs -o size=256k tmpfs disk && "$@" -p disk/tb.toml -- true 2>/dev/null &&
        cp disk/tb.toml before && { cat /dev/zero > disk/filler; } 2>/dev/null
        "$@" -p disk/tb.toml -- cat input.txt; echo "policy $?"
        "$@" --save-trace disk/run.trace -- cat input.txt; echo "trace $?"
        cmp before disk/tb.toml && ls -A disk"#;
    let unshare = ["unshare", "--mount", "--propagation=unchanged", "sh", "-c", script, "sh"];
    let ran = run(scratch.command(&unshare).args(scratch.learner())).expect(0);
    let ran = ran
        .says("cannot write disk/tb.toml: No space left")
        .says("trace was not saved whole: No space left");
    let left = "filler\nrun.trace\ntb.toml\ntb.why.json\n";
    assert_eq!(ran.stdout, format!("pear\napple\npolicy 125\npear\napple\ntrace 125\n{left}"));
    assert_eq!(scratch.report("tb.toml").launched().access("$CWD/input.txt"), "read");
}

fn killing_tb_at_any_moment_damages_nothing(scratch: Scratch) {
    let (script, began) = (["--", "sh", "-c", "cat input.txt | wc -l"], std::time::Instant::now());
    scratch.try_learn(&script).expect(0);
    let (whole_run, after) = (began.elapsed(), scratch.read("tb.toml"));
    scratch.learn(&["sh", "-c", ":"]);
    let before = scratch.read("tb.toml");
    for step in 0..24 {
        scratch.write("tb.toml", if step % 4 == 0 { &after } else { &before });
        let tb = if step % 4 == 0 { &[TB, "run"][..] } else { &scratch.learner() };
        let mut tb = scratch
            .command(tb)
            .args(script)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        std::thread::sleep(whole_run * step / 20 + Duration::from_micros(300));
        let _ = (tb.kill(), tb.wait());
        let left = scratch.report("tb.toml");
        assert!(scratch.read("tb.toml") == before || left.programs.len() == 3, "{left:#?}");
        scratch.tb(&["why", "rpath"]).expect(0);
    }
    wait_until("nothing runs here any more", || {
        let mut processes = std::fs::read_dir("/proc").unwrap().flatten();
        !processes
            .any(|it| it.path().join("cwd").read_link().is_ok_and(|cwd| cwd == scratch.root()))
    });
}
