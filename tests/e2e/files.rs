//! What `learn` and `merge` do to policy files.

use std::{fs, os::unix::fs::PermissionsExt, process::Stdio};

use crate::support::{Scratch, TB};

#[test]
fn learning_again_extends_the_policy_and_keeps_edits() {
    let scratch = Scratch::new();
    scratch.write("other.txt", "");
    scratch.learn(&["cat", "input.txt"]);
    let edited = scratch.read("tb.toml").replacen("= [\"read\"]", "= [\"read\"] # the orders", 1);
    scratch.write("kept/policy.toml", &edited);
    fs::set_permissions(scratch.path("kept/policy.toml"), fs::Permissions::from_mode(0o640))
        .unwrap();
    fs::remove_file(scratch.path("tb.toml")).unwrap();
    std::os::unix::fs::symlink("kept/policy.toml", scratch.path("tb.toml")).unwrap();

    scratch.tb(&["learn", "--", "cat", "input.txt"]).expect(0).says("already covers");
    scratch
        .tb(&["learn", "--", "cat", "other.txt"])
        .expect(0)
        .says("grew")
        .says("read $CWD/other.txt");
    let text = scratch.read("kept/policy.toml");
    assert!(
        text.contains(
            "\"$CWD/input.txt\" = [\"read\"] # the orders\n\"$CWD/other.txt\" = [\"read\"]\n"
        ),
        "{text}"
    );
    assert_eq!(fs::metadata(scratch.path("tb.toml")).unwrap().permissions().mode() & 0o777, 0o640);

    assert_eq!(scratch.learn(&["cat", "other.txt"]).launched().access("$CWD/input.txt"), "");
    assert!(scratch.read("tb.toml").contains("# the orders"));
}

#[test]
fn an_edit_made_during_the_run_is_not_lost() {
    let scratch = Scratch::new();
    scratch.learn(&["true"]);
    scratch.tb(&["learn", "--", "sh", "-c", "echo '# meanwhile' >> tb.toml"]).expect(0);
    assert!(scratch.read("tb.toml").contains("# meanwhile"));

    scratch
        .tb(&["learn", "--", "sh", "-c", "echo '[half' >> tb.toml"])
        .expect(125)
        .says("tb.new.toml");
    assert!(scratch.read("tb.toml").ends_with("[half\n") && scratch.report("tb.new.toml").complete);
}

#[test]
fn a_file_that_is_no_policy_stops_tb_before_the_run() {
    let scratch = Scratch::new();
    scratch.write("Cargo.toml", "[package]\n");
    for options in [
        &["-p", "Cargo.toml"][..],
        &["--replace", "-p", "Cargo.toml"],
        &["-p", "missing/tb.toml"],
        &["-p", "/dev/null"],
    ] {
        scratch
            .tb(&[&["learn"], options, &["--", "touch", "ran"]].concat())
            .expect(125)
            .says(options[options.len() - 1]);
    }
    assert!(!scratch.path("ran").exists() && scratch.read("Cargo.toml") == "[package]\n");
    scratch.tb(&["show"]).expect(2).says("tb learn -- ");
    scratch.tb(&["show", "-p", "/dev/zero"]).expect(2).says("the limit");
}

#[test]
fn runs_at_the_same_time_all_count() {
    let scratch = Scratch::new();
    let start = |program| {
        scratch
            .command(&[TB, "learn", "--", program])
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
    };
    for mut tb in ["true", "date", "uname", "pwd"].map(start) {
        assert!(tb.wait().unwrap().success());
    }
    assert_eq!(scratch.report("tb.toml").programs.len(), 4);
}

#[test]
fn merge_writes_the_union_with_every_comment() {
    let scratch = Scratch::new();
    scratch.tb(&["learn", "-p", "a.toml", "--", "cat", "input.txt"]).expect(0);
    scratch.tb(&["learn", "-p", "b.toml", "--", "sh", "-c", "cat /etc/passwd"]).expect(0);
    scratch.write("b.toml", format!("# From b.\n{}", scratch.read("b.toml")));
    scratch.tb(&["merge", "a.toml", "b.toml", "-p", "ab.toml"]).expect(0);
    scratch.tb(&["merge", "b.toml", "a.toml", "-p", "ba.toml"]).expect(0);
    assert_eq!(scratch.read("ab.toml"), scratch.read("ba.toml"));
    assert!(scratch.read("ab.toml").starts_with("# From b.\n"));
    let report = scratch.report("ab.toml");
    assert_eq!(
        ["$CWD/input.txt", "/etc/passwd"].map(|path| report.program("cat").access(path)),
        ["read", "read"]
    );
    scratch
        .tb(&["merge", "a.toml", "missing.toml", "-p", "ab.toml"])
        .expect(2)
        .says("missing.toml");
}
