//! Everyday scripts, each of which must run under the policy that it gave.

use std::fs;

use crate::support::{Scratch, TB, on_each_backend, run};

/// Learns a script, and returns a function that runs one under that policy.
fn learned<'a>(scratch: &'a Scratch, script: &str) -> impl Fn(&str) -> crate::support::Ran + 'a {
    let empty_home = || {
        let _ = fs::remove_dir_all(scratch.path("home"));
        scratch.write("home/.bashrc", "kept");
        scratch.write("home/.state.before", "kept");
    };
    empty_home();
    scratch.learn(&["sh", "-c", script]);
    move |script| {
        empty_home();
        scratch.tb(&["run", "--", "sh", "-c", script])
    }
}

fn python(code: &str) -> String {
    format!(
        "/usr/bin/python3 -c 'import os, socket, tempfile; home = os.environ[\"HOME\"]; {code}'"
    )
}

fn a_lock_or_a_temporary_name_grants_no_older_file(scratch: Scratch) {
    let script = "mkdir ~/.mylock && echo 1 >~/.mylock/pid && rm -r ~/.mylock && rm $(mktemp ~/.state.XXXXXX)";
    let under = learned(&scratch, script);
    under(script).expect(0);
    for older in [".bashrc", ".state.before"] {
        under(&format!("rm ~/{older}")).expect(1);
        under(&format!("read line <~/{older}")).expect(2).says("Permission denied");
    }
}

#[test]
fn a_random_name_does_not_stand_for_an_output() {
    let scratch = Scratch::new();
    let script = python(
        "os.environ[\"TMPDIR\"] = home; tempfile.gettempdir(); open(home + \"/results\", \"w\")",
    );
    learned(&scratch, &script)(&script).expect(0);
    scratch.tb(&["run", "--", "sh", "-c", &script]).expect(0);
}

fn these_run_again(scratch: Scratch) {
    for script in [
        python("os.openpty()"),
        python(
            "n = home + \"/.s.tmp\" + os.urandom(6).hex(); open(n, \"w\"); os.rename(n, home + \"/.s\")",
        ),
        python("os.environ[\"TMPDIR\"] = home; tempfile.TemporaryDirectory().cleanup()"),
        "TMPDIR=~ perl -MFile::Temp=tempfile -e 'tempfile(UNLINK => 1)'".to_owned(),
        "made=$(mktemp -d ~/tmp.XXXXXXXXXX) && mkdir $made/inner && rm -r $made".to_owned(),
        python("tempfile.TemporaryFile(dir=home)"),
        python("socket.socket(socket.AF_UNIX).bind(home + \"/.socket\")"),
        "name=~/.c.$(cat /proc/sys/kernel/random/uuid); echo a >$name && mv $name ~/.c".to_owned(),
        "mkfifo ~/pipe && { (sleep .2; echo hi >~/pipe) & read line <~/pipe; test $line = hi; }"
            .to_owned(),
    ] {
        learned(&scratch, &script)(&script).expect(0);
    }
}

fn learning_twice_gives_one_policy(scratch: Scratch) {
    let script = python("tempfile.gettempdir()") + "; ln -sfn a link; ln -sfn b link; rm link";
    let learn = || {
        scratch.learn(&["sh", "-c", &script]);
        scratch.read("tb.toml")
    };
    assert_eq!(learn(), learn());
}

fn a_relative_chdir_is_from_the_former_directory(scratch: Scratch) {
    scratch.write("inner/keep", "");
    let report = scratch.learn(&["/usr/bin/python3", "-c", "import os; os.chdir('inner')"]);
    assert_eq!(report.launched().access("$CWD/inner"), "stat");
}

fn dev_stderr_is_whatever_it_is_this_time(scratch: Scratch) {
    scratch.write("logs/keep", "");
    let redirected = |words: &[&str], log| {
        let mut command = scratch.command(words);
        command.args(["--", "sh", "-c", "echo said >/dev/stderr"]);
        run(command.stderr(fs::File::create(scratch.path(log)).unwrap())).expect(0);
    };
    redirected(&scratch.learner(), "logs/first");
    assert!(!scratch.read("tb.toml").contains("logs"));
    redirected(&[TB, "run"], "second");
    assert_eq!(scratch.read("second"), "said\n");
}

on_each_backend!(
    a_lock_or_a_temporary_name_grants_no_older_file,
    these_run_again,
    learning_twice_gives_one_policy,
    a_relative_chdir_is_from_the_former_directory,
    dev_stderr_is_whatever_it_is_this_time,
);

#[test]
fn a_process_may_die_of_its_own_signal() {
    let scratch = Scratch::new();
    let under = learned(&scratch, "true");
    under("kill -TERM $$").expect(143);
    under("kill -0 $PPID").expect(159);
}

#[test]
fn a_program_that_is_made_in_home_and_run_is_refused_at_once() {
    let (scratch, script) = (Scratch::new(), "cp /bin/true ~/made && ~/made");
    learned(&scratch, script)(script).expect(125).says("and runs it");
}

#[test]
fn complaints_add_to_an_entry_that_is_there() {
    let scratch = Scratch::new();
    scratch.learn(&["sh", "-c", "read line <input.txt"]);
    let script = "rm $(mktemp ~/.state.XXXXXX)";
    scratch.write("home/keep", "");
    let said = scratch.tb(&["run", "--complain", "--", "sh", "-c", script]).expect(0);
    said.says(r#""$HOME/.state.*" = ["read", "write", "create"]"#);
    let widens = "import os; os.open('input.txt', os.O_RDWR * (len(os.sys.argv) - 1))";
    scratch.learn(&["/usr/bin/python3", "-c", widens]);
    let said = scratch.tb(&["run", "--complain", "--", "/usr/bin/python3", "-c", widens, "more"]);
    said.expect(0).says(r#"add  "write",  to "$CWD/input.txt" in"#);
}

#[test]
fn a_process_directory_is_not_all_of_proc() {
    let (scratch, own) = (Scratch::new(), format!("/proc/{}", std::process::id()));
    let open = ["sh", "-c", ": < $0", &own];
    assert_eq!(scratch.learn(&open).launched().access("/proc/*"), "");
    scratch.tb(&[&["run", "--"], &open[..]].concat()).expect(0);
    scratch.tb(&["run", "--", "sh", "-c", ": < /proc/version"]).expect(2);
}
