//! `tb run --ask`, at a terminal of the test's own.

use std::{
    fs::File,
    io::{Read, Write},
    net::TcpListener,
    os::fd::AsFd,
    process::Child,
};

use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::termios::{LocalFlags, tcgetattr},
};

use crate::{
    audit::trail,
    hiding::{Home, add_to_policy},
    support::{UNPRIVILEGED, run, succeed},
    terminal::{Ends, open_terminal},
};

const PROMPT: &str = "allow? ";
const STOPPED: i32 = 128 + 31;

struct Session {
    tb: Child,
    terminal: File,
    unread: String,
}

impl Session {
    fn start(home: &Home, words: &[&str]) -> Self {
        let Ends { master: terminal, slave: theirs } = open_terminal();
        let mut command = home.0.command(&["setsid", "--ctty"]);
        command.args(UNPRIVILEGED).args(["./tb", "run", "--ask"]).args(words).env("NO_COLOR", "1");
        let copy = || theirs.try_clone().unwrap();
        let tb = command.stdin(copy()).stdout(copy()).stderr(copy()).spawn().unwrap();
        Self { tb, terminal: terminal.into(), unread: String::new() }
    }

    /// What is shown up to and with `text`, or `None` if tb ends first.
    fn until(&mut self, text: &str) -> Option<String> {
        let (mut piece, mut waits) = ([0; 4096], 0);
        while !self.unread.contains(text) {
            let has_ended = self.tb.try_wait().unwrap().is_some();
            let ready = poll(&mut [PollFd::new(self.terminal.as_fd(), PollFlags::POLLIN)], 20u8);
            match (ready == Ok(1)).then(|| self.terminal.read(&mut piece).ok()).flatten() {
                Some(size) => self.unread += &String::from_utf8_lossy(&piece[..size]),
                None if has_ended => return None,
                None => waits += u32::from(ready == Ok(0)),
            }
            assert!(waits < 3000, "no `{text}` in: {}", self.unread);
        }
        Some(self.unread.drain(..self.unread.find(text)? + text.len()).collect())
    }

    fn answer(&mut self, line: &str) {
        self.terminal.write_all([line, "\r"].concat().as_bytes()).unwrap();
    }

    #[track_caller]
    fn expect(&mut self, needs: &str, answer: &str) -> String {
        let shown = self.until(PROMPT).unwrap_or_else(|| panic!("no question in {}", self.unread));
        assert!(shown.contains(needs), "{shown}");
        self.answer(answer);
        shown
    }

    /// Answers every question by its text. Returns how many there were, and all that was shown.
    #[track_caller]
    fn finish(mut self, code: i32, answer: impl Fn(&str) -> &'static str) -> (usize, String) {
        let (mut questions, mut all) = (0, String::new());
        while let Some(shown) = self.until(PROMPT) {
            self.answer(answer(&shown));
            (questions, all) = (questions + 1, all + &shown);
        }
        all += &self.unread;
        assert_eq!(self.tb.wait().unwrap().code(), Some(code), "{all}");
        let settings = tcgetattr(&self.terminal).unwrap().local_flags;
        assert!(settings.contains(LocalFlags::ECHO | LocalFlags::ICANON | LocalFlags::ISIG));
        (questions, all)
    }

    #[track_caller]
    fn ends(self, code: i32) -> String {
        self.finish(code, |shown| panic!("asked again: {shown}")).1
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.tb.kill();
        let _ = self.tb.wait();
    }
}

/// A directory in which the user has a policy for a command.
fn with_policy(command: &[&str]) -> Home {
    let home = Home::new(&UNPRIVILEGED);
    home.0.learn(command);
    succeed(&mut home.0.command(&["chown", "1:1", "tb.toml"]));
    home
}

#[test]
fn prompts_lead_from_no_policy_to_one_that_needs_none() {
    let home = Home::new(&UNPRIVILEGED);
    let script = "sort input.txt > home/new; mv home/new home/sorted; cat home/sorted | tr a-z A-Z; rm home/sorted";
    let command = ["sh", "-c", script];
    let (questions, shown) = Session::start(&home, &command).finish(0, |_| "a");
    assert!(
        questions > 20 && shown.contains("APPLE") && shown.contains("needs execute /usr/bin/tr")
    );
    assert!(Session::start(&home, &command).ends(0).contains("APPLE"));
    assert_eq!(home.run(&command).expect(0).stdout, "APPLE\nPEAR\n");
    assert_eq!(home.0.report("tb.toml").program("sort").access("$CWD/input.txt"), "read");
    home.run(&["sh", "-c", "cat home/notes"]).expect(1).says("Permission denied");
}

#[test]
fn each_answer_does_what_it_says() {
    let home = with_policy(&["cat", "input.txt"]);
    for name in ["data/a", "data/b"] {
        home.0.write(name, format!("<{name}>"));
    }
    add_to_policy(&home.0, "log = [\"read $HOME/notes\"] # mine");
    let before = home.0.read("tb.toml");
    let mut session =
        Session::start(&home, &["cat", "home/notes", "missing", "home/notes", "home/notes"]);
    assert!(!session.expect("needs read $HOME/notes", "o").contains("for all of"));
    assert!(session.expect("needs read $HOME/notes", "d").contains("public"));
    assert!(session.expect("Permission denied", "d EIO").contains("thread main of /usr/bin/cat"));
    assert!(session.ends(1).contains("Input/output error"));
    assert_eq!(home.0.read("tb.toml"), before);
    let verdicts: Vec<_> = trail(&home.0).iter().map(|line| line[..4].to_owned()).collect();
    assert_eq!(verdicts, ["allo", "deny", "deny"]);

    let mut session =
        Session::start(&home, &["cat", "data/a", "data/b", "home/notes", "input.txt"]);
    session.expect("needs read $CWD/data/a", "2");
    session.expect("type one of the choices", "1");
    assert!(session.expect("<data/a><data/b>", "k").contains("$HOME/notes"));
    assert!(!session.ends(STOPPED).contains("apple"));
    assert_eq!(home.0.report("tb.toml").launched().access("$CWD/data/*"), "read");
    assert!(home.0.read("tb.toml").contains("# mine"));
}

#[test]
fn other_threads_run_while_one_waits() {
    let home = with_policy(&["./reach", "ticking", "input.txt"]);
    // The second thread may not have run before the first was done.
    let text = home.0.read("tb.toml");
    let calls = "syscalls = [\n  \"clock_nanosleep\", \"prctl\", \"set_robust_list\",";
    home.0.write("tb.toml", text.replacen("syscalls = [", calls, 1));
    let mut session = Session::start(&home, &["./reach", "ticking", "home/notes"]);
    session.until(PROMPT).unwrap();
    session.until(".....").unwrap();
    session.answer("o");
    assert!(session.ends(0).contains("public"));
}

#[test]
fn a_job_in_the_foreground_gets_the_terminal_back() {
    let job = |file| format!("set -m; cat {file} -; exit $?");
    let home = with_policy(&["sh", "-c", "cat input.txt -; exit $?"]);
    // A shell controls jobs only at a terminal, so those needs are found by asking.
    Session::start(&home, &["sh", "-c", &job("input.txt").replace(" -;", ";")]).finish(0, |_| "a");
    let mut session = Session::start(&home, &["sh", "-c", &job("home/notes")]);
    session.expect("needs read $HOME/notes", "o");
    session.until("public").unwrap();
    session.answer("typed");
    session.terminal.write_all(b"\x04").unwrap();
    assert_eq!(session.ends(0).matches("typed").count(), 2);
}

#[test]
fn an_open_question_ends_with_the_program() {
    let home = with_policy(&["cat", "input.txt"]);
    let mut session = Session::start(&home, &["cat", "home/notes"]);
    session.until(PROMPT).unwrap();
    let program = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", session.tb.id()));
    succeed(&mut home.0.command(&["sh", "-c", &format!("kill -KILL {}", program.unwrap())]));
    session.ends(128 + 9);
}

#[test]
fn a_port_is_asked_about() {
    let servers = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [learned, other] = servers.each_ref().map(|it| it.local_addr().unwrap().port().to_string());
    let (home, command) =
        (with_policy(&["./reach", "connect", &learned]), ["./reach", "connect", &other]);
    for (answer, code) in [("d", 13), ("a", 0)] {
        home.run(&command).expect(13);
        let mut session = Session::start(&home, &command);
        session.expect(&format!("needs connect tcp 127.0.0.1:{other}"), answer);
        session.ends(code);
    }
    servers[1].accept().unwrap();
    home.run(&command).expect(0);
}

fn unattended(home: &Home, words: &[&str]) -> crate::support::Ran {
    let mut command = home.0.command(&["setsid", "--wait"]);
    run(command.args(UNPRIVILEGED).args(["./tb", "run", "--ask"]).args(words))
}

#[test]
fn without_a_terminal_the_answer_is_deny() {
    let home = with_policy(&["cat", "input.txt"]);
    let before = home.0.read("tb.toml");
    let ran = unattended(&home, &["cat", "home/notes", "input.txt"]).expect(1);
    assert_eq!(ran.says("no terminal to ask at: read $HOME/notes").stdout, "pear\napple\n");
    assert_eq!(home.0.read("tb.toml"), before);
    unattended(&home, &["--as", "threadbox", "true"]).expect(125).says("cannot ask");
}

#[test]
fn no_race_gets_past_a_question() {
    let home = with_policy(&["./reach", "race", "home/.ssh/pub", "home/.ssh/pub"]);
    let ran = unattended(&home, &["./reach", "race", "home/.ssh/pub", "home/.ssh/key"]).expect(0);
    assert!(ran.stdout.ends_with(" secret 0\n"), "{}", ran.stdout);

    home.0.learn(&["./reach", "race-to-run", "/usr/bin/true", "/usr/bin/true"]);
    let ran = unattended(&home, &["./reach", "race-to-run", "/usr/bin/true", "/usr/bin/echo"]);
    assert_eq!(ran.expect(0).says("execute /usr/bin/echo").stdout, "");
}

#[test]
fn the_program_cannot_answer_for_the_user() {
    let home = with_policy(&["sh", "-c", "./reach type -; cat input.txt > out; mv out moved"]);
    let before = home.0.read("tb.toml");
    let script = "./reach type -; echo typed $?; echo >> tb.toml; mv moved tb.toml; cat home/notes";
    let session = Session::start(&home, &["sh", "-c", script]);
    // As a terminal's reply to a query would come.
    let shown = session.finish(1, |shown| match shown {
        _ if shown.contains("type one of") => "d",
        _ if shown.contains("needs read $HOME/notes") => "\x1b\x7fa",
        _ => "o",
    });
    assert!(shown.1.contains("typed 1") && !shown.1.contains("public"), "{}", shown.1);
    assert_eq!(home.0.read("tb.toml"), before);
}

#[test]
fn a_denial_is_not_asked_about() {
    let home = with_policy(&["cat", "input.txt"]);
    add_to_policy(&home.0, "[deny]\n\"read $HOME/notes\" = \"EIO\"\n");
    let shown =
        Session::start(&home, &["--hide", "home/.ssh", "cat", "home/notes", "home/.ssh/key"])
            .ends(1);
    assert!(shown.contains("Input/output error") && shown.contains("No such file"), "{shown}");
}
