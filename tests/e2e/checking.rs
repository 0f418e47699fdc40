//! `tb check` on real runs, and the gate that CI puts around it.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    sync::atomic::{AtomicBool, Ordering},
};

use serde_json::Value;

use crate::{
    bindings::{built, python},
    studies::Server,
    support::{
        FIXTURE_SOURCES, Ran, Scratch, TB, UNPRIVILEGED, fixture, on_each_backend, run, succeed,
    },
};

on_each_backend!(
    a_thread_that_gains_a_socket_is_named_with_its_line,
    a_jvm_passes_under_load_until_it_grows,
    a_jvm_passes_and_runs_after_another_has_crashed,
    flask_passes_under_load_until_it_grows,
);

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

impl Ran {
    #[track_caller]
    pub(crate) fn reports(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "`{text}` is not in:\n{}", self.stdout);
        self
    }
}

fn check(scratch: &Scratch, arguments: &[&str]) -> Ran {
    scratch.tb(&[&["check", "--backend", scratch.1], arguments].concat())
}

fn install(scratch: &Scratch, program: &str, name: &str) {
    succeed(&mut scratch.command(&["install", "-D", &fixture(program), name]));
}

/// Runs the command that a report ends with.
fn accept(scratch: &Scratch, report: &Ran) {
    let command = report.stdout.lines().last().unwrap().replacen("tb ", &format!("{TB} "), 1);
    succeed(&mut scratch.command(&["bash", "-c", &command]));
}

fn a_thread_that_gains_a_socket_is_named_with_its_line(scratch: Scratch) {
    install(&scratch, "parser", "app");
    scratch.learn(&["./app"]);
    let before = scratch.read("tb.toml");
    check(&scratch, &["--", "./app"]).expect(0).reports("Nothing grew");
    check(&scratch, &["--", "./app", "lexer"]).expect(0).reports("thread parser renamed to lexer");

    install(&scratch, "parser-v2", "app");
    let source = include_str!("../../fixtures/parser.c");
    let line = source.lines().position(|line| line.contains("The growth.")).unwrap() + 1;
    let grown = check(&scratch, &["--", "./app"])
        .expect(1)
        .reports("+ promise net in thread parser")
        .reports(&format!("parser.c:{line} in parse"));
    let json = check(&scratch, &["--format", "json", "--", "./app"]).expect(1).says("parsed");
    let first = &serde_json::from_str::<Value>(&json.stdout).unwrap()["findings"][0];
    assert_eq!([&first["code"], &first["thread"]], ["promise-added", "parser"]);
    assert_eq!(first["line"], line);
    // The program made such a socket before, on another thread.
    check(&scratch, &["--as", "seccomp", "--", "./app"]).expect(0);
    check(&scratch, &["--as", "seccomp", "--by-thread", "--", "./app"])
        .expect(1)
        .reports("socket(AF_INET, SOCK_STREAM) in thread parser");
    assert_eq!(scratch.read("tb.toml"), before);

    accept(&scratch, &grown);
    check(&scratch, &["--", "./app"]).expect(0);
    install(&scratch, "parser", "app");
    check(&scratch, &["--", "./app"]).expect(0).reports("- promise net in thread parser");
}

/// Repeats a check while every core is busy. `TB_CHECK_RUNS` says how often.
fn under_load(check: impl Fn()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (runs, is_over) = (
        std::env::var("TB_CHECK_RUNS").map_or(2, |it| it.parse().unwrap()),
        AtomicBool::new(false),
    );
    std::thread::scope(|scope| {
        let _stop = Stop(&is_over);
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        (0..runs).for_each(|_| check());
    });
}

fn a_jvm_passes_under_load_until_it_grows(scratch: Scratch) {
    let source = format!("{FIXTURE_SOURCES}/real/Pool.java");
    succeed(&mut scratch.command(&["javac", "-d", ".", &source]));
    scratch.learn(&["java", "Pool"]);
    under_load(|| drop(check(&scratch, &["--", "java", "Pool"]).expect(0)));
    check(&scratch, &["--", "java", "Pool", "copy.txt"])
        .expect(1)
        .reports("+ promise wpath in thread pool-*-thread-*")
        .reports("+ create $CWD/copy.txt");
}

fn a_jvm_passes_and_runs_after_another_has_crashed(scratch: Scratch) {
    // A JVM asks whether the process that a file here is named after exists, and removes it if not.
    const AMONG: &str = "cd /tmp/hsperfdata_root; mount -t tmpfs -o mode=755 none $PWD; cd $PWD
        for pid in $0; do : > $pid; done; (cd $WORK; \"$@\" -- java Hello); ls >&2";
    let source = format!("{FIXTURE_SOURCES}/real/Hello.java");
    succeed(&mut scratch.command(&["javac", "-d", ".", &source]));
    let among = |pids: &str, tb: &[&str]| {
        let mut command = scratch.command(&["unshare", "-m", "sh", "-ec", AMONG, pids]);
        succeed(command.args(tb).env("WORK", scratch.root()))
    };
    among("", &scratch.learner());
    let (gone, reused) = ("4194304", std::process::id().to_string());
    for tb in [&[TB, "check", "--backend", scratch.1][..], &[TB, "run", "--as", "seccomp"]] {
        let ran = among(&format!("{gone} {reused}"), tb).says(&reused);
        assert!(!ran.stderr.contains(gone), "{}", ran.stderr);
    }
}

fn flask_passes_under_load_until_it_grows(scratch: Scratch) {
    let app = python(&scratch, "web.py");
    let serve = |verb: &str, upload: &str| {
        let mut command = scratch.command(&[TB, verb, "--backend", scratch.1, "--"]);
        command.args(&app);
        let server = Server::start(command);
        server.serves_ordinary_requests();
        server.ask("POST /upload", upload);
        server.stop()
    };
    serve("learn", "1").expect(0);
    under_load(|| drop(serve("check", "1").expect(0)));
    serve("check", "!!python/object/apply:os.system [touch marker]")
        .expect(1)
        .reports("+ promise proc in thread upload")
        .reports("a way out of the sandbox")
        .reports("+ program /usr/bin/touch");
}

#[test]
fn a_policy_passes_elsewhere_for_another_user_recorder_and_build() {
    let (here, there) = (Scratch::new(), Scratch::new());
    let [first, second] =
        ["0123456789abcdef", "fedcba9876543210"].map(|hash| format!("target/deps/app-{hash}"));
    install(&here, "parser", &first);
    here.learn(&["sh", "-c", &format!("{first} && cat input.txt")]);
    assert!(here.read("tb.toml").contains("$CWD/target/deps/app-*"));

    install(&there, "parser", &second);
    there.write("tb.toml", here.read("tb.toml"));
    let (tb, script) = (there.share(TB), format!("{second} && cat input.txt"));
    let check = |variable: (&str, &OsStr)| {
        let mut command = there.command(&UNPRIVILEGED);
        let file = std::fs::File::create(there.path("out")).unwrap();
        let words = [&tb, "check", "--", "sh", "-c", &script];
        let ran = run(command.args(words).env(variable.0, variable.1).stdout(file));
        Ran { stdout: there.read("out"), ..ran }
    };
    check(("LANG", "C.UTF-8".as_ref())).expect(0).says("rootless");
    check(("HOME", there.root().as_ref())).expect(0);
    there.tb(&["run", "--", "sh", "-c", &script]).expect(0);
    install(&there, "parser-v2", &second);
    check(("LANG", "C".as_ref())).expect(1).reports("promise net in thread parser");
}

#[test]
fn files_that_a_run_would_fold_are_judged_one_by_one() {
    let scratch = Scratch::new();
    let names: Vec<String> = (0..15).map(|number| format!("data/{number}")).collect();
    names.iter().for_each(|name| scratch.write(name, "text"));
    let cat =
        |verb: &str, names: &[String]| run(scratch.command(&[TB, verb, "--", "cat"]).args(names));
    cat("learn", &names[..7]).expect(0);
    cat("learn", &names[7..14]).expect(0);
    cat("check", &names[..14]).expect(0);
    cat("check", &names).expect(1).reports("+ read $CWD/data/14");
    let widened = scratch.read("tb.toml").replacen("\"$CWD/data/0\"", "\"$CWD/data/*\"", 1);
    scratch.write("tb.toml", widened);
    assert!(!cat("check", &names).expect(0).stdout.contains("data/*"));
}

#[test]
fn a_run_is_not_told_to_drop_what_it_was_excused() {
    let scratch = Scratch::new();
    let with_locale =
        |verb| run(scratch.command(&[TB, verb, "--", "tr", "a", "b"]).env("LANG", "C.UTF-8"));
    with_locale("learn").expect(0);
    assert_eq!(with_locale("check").expect(0).stdout, "Nothing grew, from tb.toml to this run.\n");
}

#[test]
fn what_cannot_be_told_is_never_a_pass() {
    let scratch = Scratch::new();
    check(&scratch, &["--", "true"]).expect(2).says("there is no policy at tb.toml");
    scratch.try_learn(&["--", "sh", "-c", "kill -0 $$; exit 3"]).expect(3);
    check(&scratch, &["--", "sh", "-c", "exit 3"]).expect(2).reports("--expect-status 3");
    check(&scratch, &["--expect-status", "3", "--", "sh", "-c", "exit 3"]).expect(0);
    check(&scratch, &["--", "sh", "-c", "kill -9 $$"]).expect(2).reports("ended by signal 9");
    check(&scratch, &["--", "./absent"]).expect(2).says("absent");
    check(&scratch, &["--report", "json=tb.toml", "--", "true"]).expect(2).says("would overwrite");
    let ring = ["--allow-io-uring", "--lsm", "never", "--", &fixture("ring")];
    check(&scratch, &ring)
        .expect(2)
        .reports("the recording is incomplete")
        .reports("io_uring_setup");
    scratch.write("cut.toml", format!("incomplete = [\"lost\"]\n{}", scratch.read("tb.toml")));
    scratch.tb(&["check", "cut.toml"]).expect(2).says("cut.toml is incomplete");
    scratch.tb(&["check", "-p", "cut.toml", "tb.toml"]).expect(2).says("cut.toml is incomplete");

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    run(scratch.command(&[TB, "check", "--", "sh", "-c", ": >new"]).stdout(writer)).expect(1);
}

#[test]
fn a_denial_wins_over_a_grant() {
    let scratch = Scratch::new();
    scratch.learn(&["cat", "input.txt"]);
    scratch.write("tb.toml", scratch.read("tb.toml") + "[deny]\n\"read $CWD\" = \"EACCES\"\n");
    check(&scratch, &["--", "cat", "input.txt"]).expect(1).reports("`deny` rules this out");
    check(&scratch, &["--expect-denials", "--", "cat", "input.txt"]).expect(0);
}

/// Pitfall: a text diff trips over the layout of a profile that a person wrote.
#[test]
fn a_hand_written_profile_is_held_against_a_run_by_meaning() {
    let scratch = Scratch::new();
    let program = fixture("threads");
    let mut names: Vec<_> =
        scratch.learn(&[&program]).launched().syscalls.iter().cloned().collect();
    names.reverse();
    let write = |names: &[String]| {
        let (first, second) = names.split_at(5);
        scratch.write("profile.json", format!(
            "\u{feff}{{ \"syscalls\": [\r\n{{\"comment\": \"Ours.\", \"action\": \"SCMP_ACT_ALLOW\", \"names\": {second:?}}},\r\n\r\n\
             {{\"names\": {first:?}, \"action\": \"SCMP_ACT_LOG\"}},\
             {{\"names\": [\"futex\", \"munmap\", \"uname\", \"_llseek\"], \"action\": \"SCMP_ACT_ALLOW\"}}], \"defaultAction\": \"SCMP_ACT_ERRNO\" }}"
        ));
    };
    write(&names);
    check(&scratch, &["-p", "profile.json", "--", &program]).expect(0).reports("- syscall uname");
    scratch.tb(&["check", "-p", "profile.json", "tb.toml"]).expect(0);
    names.retain(|name| name != "socket");
    write(&names);
    check(&scratch, &["-p", "profile.json", "--", &program])
        .expect(1)
        .reports("+ syscall socket(AF_INET, SOCK_STREAM) in thread fetcher");
}

#[test]
fn awkward_names_stay_text_in_every_report() {
    let scratch = Scratch::new();
    scratch.learn(&["sh", "-c", ":"]);
    let name = OsStr::from_bytes(b"\"'`|*\n\x1b[2J\xff<b>");
    let script = r#"printf %s "$1*/" >/proc/self/comm; : >"$1""#;
    let mut command = scratch.command(&[TB, "check"]);
    command
        .args(["json=r.json", "markdown=r.md", "sarif=r.sarif"].map(|it| format!("--report={it}")));
    let text = run(command.args(["--", "sh", "-c", script, "sh"]).arg(name)).expect(1);
    let (markdown, spelled) = (scratch.read("r.md"), r"\x2a\x0a\x1b[2J\xff<b>");
    for report in [&text.stdout, &markdown] {
        assert!(report.contains(spelled) && !report.contains('\x1b'), "{report}");
    }
    let rows = markdown.lines().filter(|line| line.starts_with('|'));
    assert!(rows.clone().count() > 2 && rows.clone().all(|row| row.matches('|').count() == 6));
    let json: Value = serde_json::from_str(&scratch.read("r.json")).unwrap();
    let created = "create $CWD/\"'`|\\x2a\n\x1b[2J\\xff<b>";
    assert!(json["findings"].as_array().unwrap().iter().any(|it| it["what"] == created), "{json}");

    let sarif: Value = serde_json::from_str(&scratch.read("r.sarif")).unwrap();
    assert_eq!(sarif["runs"][0]["results"][0]["level"], "warning");
    let validator = [
        &built("TB_CHECK_JSONSCHEMA"),
        "--regex-variant=python",
        "--schemafile",
        &built("TB_SARIF_SCHEMA"),
        "r.sarif",
    ];
    succeed(&mut scratch.command(&validator));
    accept(&scratch, &text);
    assert!(scratch.read("tb.toml").contains("$CWD/*"));
}

#[test]
fn the_action_and_its_examples_are_valid() {
    let scratch = Scratch::new();
    let copy =
        |from: &str, to: &str| scratch.write(to, std::fs::read(format!("{ROOT}/{from}")).unwrap());
    copy("action.yml", "tools/tb/action.yml");
    copy("action/example-workflow.yml", ".github/workflows/policy.yml");
    let gitlab = format!("{ROOT}/action/example-gitlab-ci.yml");
    let validator = built("TB_CHECK_JSONSCHEMA");
    for words in [
        &["git", "init", "-q"][..],
        &[&built("TB_ACTIONLINT")],
        &["shellcheck", &format!("{ROOT}/action/gate.sh")],
        &[&validator, "--builtin-schema", "vendor.github-actions", "tools/tb/action.yml"],
        &[&validator, "--builtin-schema", "vendor.gitlab-ci", &gitlab],
    ] {
        succeed(&mut scratch.command(words));
    }
}

#[test]
fn a_reopened_output_is_no_growth() {
    let scratch = Scratch::new();
    for (learned_to, checked_to) in [("|& cat", "&> out"), ("&> out", "|& cat")] {
        let job = "sh -c 'echo a > /dev/stderr'";
        let script = format!(
            "set -o pipefail; $0 learn --replace -- {job} {learned_to} && $0 check -- {job} {checked_to}"
        );
        succeed(&mut scratch.command(&["bash", "-c", &script, TB]));
    }
}

#[test]
fn a_change_cannot_approve_itself_by_widening_the_policy() {
    let scratch = Scratch::rootless();
    let (tb, gate) = (scratch.share(TB), scratch.share(&format!("{ROOT}/action/gate.sh")));
    install(&scratch, "parser", "app");
    scratch.learn(&["./app"]);
    let commit =
        "git init -q && git add tb.toml && git -c user.name=t -c user.email=t@t commit -qm base";
    succeed(&mut scratch.command(&["sh", "-c", &format!("{commit} && chown -R 1 .")]));
    let gate = |variables: &[(&str, &str)]| {
        let mut command = scratch.command(&UNPRIVILEGED);
        command.args([&gate, "./app"]).envs([("TB", &*tb), ("TB_BASE", "HEAD")]);
        run(command.envs(variables.iter().copied()))
    };
    let approved = [("TB_APPROVED", "true")];
    gate(&[]).expect(0);
    install(&scratch, "parser-v2", "app");
    gate(&approved).expect(1);
    scratch.learn(&["./app"]);
    gate(&[]).expect(1).reports("needs approval");
    assert!(scratch.read("tb-reports/report.md").contains("`promise net` | `parser`"));
    gate(&approved).expect(0);
    for (command, status) in
        [("./app 'a b'", 0), ("./app && ./other", 2), ("./app\n./other", 2), ("./app <in", 2)]
    {
        run(scratch
            .command(&UNPRIVILEGED)
            .arg(scratch.path("gate.sh"))
            .envs([("TB", &*tb), ("TB_COMMAND", command)]))
        .expect(status);
    }
    let hide_growth =
        format!("{commit} && mv tb.toml new.toml && git show HEAD~:tb.toml > tb.toml");
    succeed(scratch.command(&UNPRIVILEGED).args(["sh", "-c", &hide_growth]));
    gate(&[("TB_BASE", "HEAD~")]).expect(1).reports("needs approval");
    scratch.write("tb.toml", scratch.read("new.toml"));
    scratch.write("moved.toml", scratch.read("tb.toml"));
    gate(&[("TB_POLICY", "moved.toml")]).expect(1).reports("all of this one is new");
    gate(&[("TB_BASE", "absent"), approved[0]]).expect(2);
}

#[test]
fn a_promise_that_outlasts_start_up_is_growth() {
    let scratch = Scratch::new();
    let build = |steps: &str| {
        let source = format!(
            "#include <fcntl.h>\n#include <unistd.h>\n#define OPEN close(open(\"input.txt\", 0));\n\
             #define WAIT read(0, &c, 1);\nint main() {{ char c; {steps} }}"
        );
        scratch.write("app.c", source);
        succeed(&mut scratch.command(&["gcc", "-w", "-o", "app", "app.c"]));
    };
    build("OPEN WAIT");
    scratch.learn(&["./app"]);
    check(&scratch, &["--", "./app"]).expect(0);
    build("WAIT OPEN");
    check(&scratch, &["--", "./app"]).expect(1).reports("pledge rpath after start-up");
}

#[test]
fn a_starred_program_is_learned_into() {
    let scratch = Scratch::new();
    scratch.write("other", "");
    scratch.learn(&["cat", "input.txt"]);
    scratch.write("tb.toml", scratch.read("tb.toml").replace("/usr/bin/cat", "/usr/bin/ca*"));
    scratch.try_learn(&["--", "cat", "other"]).expect(0);
    assert_eq!(scratch.report("tb.toml").programs.len(), 1);
    check(&scratch, &["--", "cat", "input.txt", "other"]).expect(0);
}

#[test]
fn a_star_stands_for_no_secret_and_a_temporary_name_for_no_older_file() {
    let scratch = Scratch::new();
    let tb = |arguments: &[&str]| {
        run(scratch.command(&[&[TB], arguments].concat()).env("HOME", scratch.root()))
    };
    for (file, entry) in [
        (".netrc", r#""$HOME/.*" = ["read"]"#),
        ("tmpnotes", r#""$HOME/tmp*" = ["read", "create"]"#),
    ] {
        scratch.write(file, "");
        tb(&["learn", "--replace", "--", "cat", "input.txt"]).expect(0);
        let known = r#""$HOME/input.txt" = "#;
        scratch.write(
            "tb.toml",
            scratch.read("tb.toml").replacen(known, &format!("{entry}\n{known}"), 1),
        );
        assert!(scratch.read("tb.toml").contains(entry));
        tb(&["run", "--", "cat", file]).expect(1);
        tb(&["check", "--", "cat", file]).expect(1).reports(&format!("read $HOME/{file}"));
        tb(&["learn", "--", "cat", file]).expect(0);
        tb(&["run", "--", "cat", file]).expect(0);
    }
}

#[test]
fn a_name_that_another_program_makes_stands_for_no_older_file() {
    let scratch = Scratch::new();
    scratch.write("tmp.notes", "");
    let tb = |words: &[&str], file| {
        let job = ["--", "sh", "-c", "d=$(mktemp -p ~); cat $d $0 && rm $d", file];
        run(scratch.command(&[&[TB], words, &job].concat()).env("HOME", scratch.root()))
    };
    tb(&["learn"], "input.txt").expect(0);
    tb(&["check"], "input.txt").expect(0);
    tb(&["run", "--complain"], "input.txt").says("nothing would have been refused");
    assert!(!tb(&["watch", "--lines"], "input.txt").stderr.contains("VIOLATION"));

    tb(&["check"], "tmp.notes").expect(1).reports("+ read $HOME/tmp.notes");
    tb(&["run", "--complain"], "tmp.notes").says("\"$HOME/tmp.notes\" = [\"read\"]");
    tb(&["watch", "--lines"], "tmp.notes").says("VIOLATION");
    tb(&["run"], "tmp.notes").expect(1);
    tb(&["learn"], "tmp.notes").expect(0);
    tb(&["run"], "tmp.notes").expect(0);
    tb(&["learn", "--replace"], "tmp.notes").expect(0);
    tb(&["run"], "tmp.notes").expect(0);
}

#[test]
fn a_go_program_passes_whichever_thread_does_what() {
    let scratch = Scratch::new();
    let mut build =
        scratch.command(&["go", "build", "-o", "app", &format!("{FIXTURE_SOURCES}/real/hello.go")]);
    succeed(build.env("GOCACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/go")));
    scratch.learn(&["./app"]);
    let moved = |promises| {
        let policy =
            scratch.read("tb.toml").replace("threadbox = [\n  \"rpath\",", "threadbox = [");
        scratch.write(
            "moved.toml",
            format!("{policy}[programs.'$CWD/app'.threads.other]\nthreadbox = {promises}\n"),
        );
        check(&scratch, &["-p", "moved.toml", "--as", "threadbox", "--", "./app"])
    };
    moved("['rpath']").expect(0);
    moved("[]").expect(1).reports("promise rpath");
    scratch.tb(&["check", "/bin/true"]).expect(2).says("tb check -- /bin/true");
}
