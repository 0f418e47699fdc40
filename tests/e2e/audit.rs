//! `log` rules, and the trail that they write.

use std::{fs, io::Write, net::TcpListener, process::Stdio};

use serde_json::Value;

use crate::{
    enforcing::learned,
    hiding::{Home, add_to_policy},
    support::{Scratch, UNPRIVILEGED, succeed, wait_until},
};

const TRAIL: &str = "tb.audit.jsonl";

fn lines(scratch: &Scratch) -> Vec<Value> {
    let text = fs::read_to_string(scratch.path(TRAIL)).unwrap_or_default();
    let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole.map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Each line as `verdict operation`.
pub(crate) fn trail(scratch: &Scratch) -> Vec<String> {
    let text = |line: &Value, field| line[field].as_str().unwrap().to_owned();
    lines(scratch)
        .iter()
        .map(|line| text(line, "verdict") + " " + &text(line, "operation"))
        .collect()
}

#[test]
fn a_shell_session_yields_a_line_for_each_command_even_if_it_is_killed() {
    let home = Home::new(&UNPRIVILEGED);
    home.restrict("log = [\"execve\"]");
    let mut session = home.command(&["/bin/sh"]);
    let mut session = session.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let script =
        "cat input.txt | sort > sorted\nenv true\nfor n in $(seq 100); do /bin/true; done\n";
    session.stdin.as_mut().unwrap().write_all([script, "exec head\n"].concat().as_bytes()).unwrap();
    wait_until("the last command runs", || trail(&home.0).concat().contains("/head"));
    let last = lines(&home.0).pop().unwrap();
    let ids = [session.id().to_string(), last["pid"].to_string()];
    home.0.command(&["sh", "-c", "kill -KILL \"$@\"", "sh"]).args(ids).output().unwrap();
    session.wait().unwrap();

    let trail = trail(&home.0);
    let count =
        |name| trail.iter().filter(|it| **it == format!("allow execve /usr/bin/{name}")).count();
    assert_eq!(
        ["dash", "cat", "sort", "env", "seq", "head", "true"].map(count),
        [1, 1, 1, 1, 1, 1, 101]
    );
    assert_eq!(trail.len(), 107);
    assert_eq!([&last["program"], &last["thread"]], ["/usr/bin/dash", "main"]);
    assert!(last["time"].as_str().unwrap().ends_with('Z'));
    assert_eq!(home.0.read("sorted"), "apple\npear\n");
}

#[test]
fn the_program_cannot_write_the_trail() {
    for home in Home::each() {
        home.restrict("log = [\"mkdir\"]");
        home.shell(&[], "mkdir \"$(printf 'a\\n\\033b')\"").expect(0);
        for change in [
            "echo >> $0",
            "truncate -s0 $0",
            "rm $0",
            "mv $0 away",
            "touch new; mv new $0",
            "ln $0 twin",
            "mv $PWD $PWD-away",
            "echo > /proc/$PPID/fd/3",
        ] {
            assert_ne!(home.run(&["sh", "-ec", change, TRAIL]).code, 0, "{change}");
        }
        assert_eq!(trail(&home.0), ["allow mkdir $CWD/a\n\x1bb"]);
        assert!(!home.0.read(TRAIL).contains('\x1b'));
    }
}

#[test]
fn a_call_that_cannot_be_logged_is_not_made() {
    let home = Home::new(&[]);
    home.run(&["--hide", "home", "--audit", "log", "true"]).expect(125).says("nothing to write");
    home.restrict("log = [\"mkdir\"]");
    home.run(&["--audit", "/dev/full", "mkdir", "new"]).expect(1).says("No space");
    home.run(&["--audit", "/dev/stderr", "mkdir", "new"]).expect(0).says("\"verdict\":\"allow\"");
    succeed(&mut home.0.command(&["ln", "-s", "home/notes", TRAIL]));
    home.run(&["true"]).expect(125).says("it is a link");
}

#[test]
fn verdicts_on_paths_ports_and_calls_are_logged() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port().to_string();
    let scratch = learned(&["bind", "0"]);
    let logged = r#"log = ["read $CWD/*.txt", "bind tcp *:*", "ioctl", "socket(AF_INET, SOCK_DGRAM)", "execve"]"#;
    add_to_policy(&scratch, &format!("{logged}\n[deny]\n\"read $CWD/no.txt\" = \"EIO\"\n"));
    for (more, last) in [
        (&["clock"][..], "allow openat(O_RDONLY) $CWD/input.txt"),
        (&["read", "unrelated.txt"], "deny openat(O_RDONLY) $CWD/unrelated.txt"),
        (&["bind", &port], &format!("deny bind tcp server 127.0.0.1:{port}")),
        (&["exec"], "kill execve /usr/bin/true"),
        (&["read", "no.txt"], "deny openat(O_RDONLY) $CWD/no.txt"),
    ] {
        scratch.tb(&[&["run", "./variant"], more].concat());
        assert_eq!(trail(&scratch).last().unwrap(), last);
    }
    assert_eq!(lines(&scratch).last().unwrap()["errno"], "EIO");
}

#[test]
fn no_race_opens_a_logged_file_unseen() {
    let home = Home::new(&UNPRIVILEGED);
    home.restrict("log = [\"read $HOME/.ssh/key\"]");
    let counts = home.run(&["./reach", "race", "home/.ssh/pub", "home/.ssh/key"]).expect(0).stdout;
    let logged = trail(&home.0).len();
    assert!(counts.ends_with(&format!(" secret {logged}\n")), "{logged} lines for {counts}");
    let usual = "echo a | cat /dev/stdin; ls / | grep -x usr; mkdir -p x/y; cd x; mv y z; cat /proc/self/comm";
    assert_eq!(home.shell(&[], &format!("({usual}) > out")).expect(0).stderr, "");
    assert_eq!(home.0.read("out"), "a\nusr\ncat\n");
}

#[test]
fn the_broker_acts_as_the_user_that_a_program_has_become() {
    let home = Home::new(&[]);
    home.restrict("log = [\"write $CWD/*\"]");
    home.run(&[&UNPRIVILEGED[..], &["touch", "made"]].concat()).expect(0);
    assert_eq!(std::os::unix::fs::MetadataExt::uid(&home.0.path("made").metadata().unwrap()), 1);
    home.run(&[&UNPRIVILEGED[..], &["./reach", "creat", "input.txt"]].concat()).expect(13);
    let truncate = "$> = 1; open F, '+<', 'input.txt' or exit $!";
    home.run(&["perl", "-e", truncate]).expect(13);
    assert_eq!(trail(&home.0).len(), 3);
}
