//! `tb watch`: at a terminal, on real servers, and in lines.

use std::{
    io::Write,
    net::{TcpListener, TcpStream},
    process::{Child, Stdio},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;

use crate::{
    bindings::{java, python},
    real_programs::{exchange, free_port},
    support::{
        FIXTURE_SOURCES, Ran, Scratch, TB, fixture, on_each_backend, run, succeed, wait_until,
    },
    terminal::{Pty, Terminal, Tmux},
};

on_each_backend!(
    what_is_allowed_and_saved_then_runs,
    a_signal_ends_the_program_and_puts_the_terminal_back,
    a_daemon_lives_until_the_user_quits,
    a_deleted_policy_is_saved_whole,
    a_flask_handler_is_named,
    a_java_thread_is_named,
    redis_is_followed_under_load,
    threadbox_still_kills_and_complains,
    a_running_process_is_watched_and_left_running,
);

fn watching<'a>(scratch: &'a Scratch, rest: &[&'a str]) -> Vec<&'a str> {
    [&[TB, "watch", "--backend", scratch.1], rest].concat()
}

fn gallery(scratch: &Scratch) {
    scratch.write("private/keys/token", "");
    let source = format!("{FIXTURE_SOURCES}/watch/gallery.c");
    succeed(&mut scratch.command(&["gcc", "-O2", "-g", "-pthread", "-o", "gallery", &source]));
}

fn events(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn what_is_allowed_and_saved_then_runs(scratch: Scratch) {
    gallery(&scratch);
    scratch.learn(&["./gallery"]);
    let mut pty = Pty::start(&scratch, &watching(&scratch, &["--", "./gallery", "stray"]));
    pty.shows(&["thumbnailer", "net address", "127.0.0.1:9", "gallery.c:40"]);
    pty.shows(&["worker-* ×4", "●"]);
    pty.shows(&["thumbnailer", "path", "×2"]);
    pty.press("ihello\r");
    pty.shows(&["gallery: you said hello"]);
    pty.press("\x04");
    pty.shows(&["exited with status 0"]);

    scratch.write("tb.toml", format!("# Edited meanwhile.\n{}", scratch.read("tb.toml")));
    pty.press("/token\rw");
    pty.shows(&["read $CWD/private/keys/*"]);
    pty.press("\r/:9\ra");
    pty.shows(&["Allowed connect"]);
    pty.press("/DGRAM\raq");
    pty.shows(&["Save 3 decisions to tb.toml?"]);
    pty.press("s");
    assert_eq!(pty.finish(), 0);

    assert!(scratch.read("tb.toml").starts_with("# Edited meanwhile.\n"));
    assert_eq!(
        scratch.report("tb.toml").launched().thread("thumbnailer").threadbox,
        ["rpath", "net"]
    );
    scratch.tb(&["run", "--", "sh", "-c", ":"]).expect(159);
    succeed(&mut scratch.command(&["sh", "-c", "sleep 1 | \"$0\" run -- ./gallery stray", TB]));
    assert!(scratch.tb(&["why", ":9"]).stdout.contains("gallery.c:40 in report_home"));
}

fn a_signal_ends_the_program_and_puts_the_terminal_back(scratch: Scratch) {
    let script = r"trap '' TERM; test -t 0 && stty size </dev/tty; printf '\033]0;x\007'; : > $1; echo $$ > pid; exec sleep 99";
    let mut pty = Pty::start(
        &scratch,
        &watching(&scratch, &["--", "sh", "-c", script, "sh", "a\x1b]0;y\x07b"]),
    );
    pty.shows(&["/sleep"]);
    pty.press("/]0;y\r");
    pty.shows(&[r"a\x1b]0;y\x07b"]);
    pty.press("4");
    pty.shows(&["6 78"]);
    kill(Pid::from_raw(pty.child.id() as i32), Signal::SIGTERM).unwrap();
    assert_eq!(pty.finish(), 128 + Signal::SIGHUP as i32);
    assert!(!pty.output.lock().unwrap().windows(2).any(|pair| pair == b"\x1b]"));
    assert!(!std::path::Path::new(&format!("/proc/{}", scratch.read("pid").trim())).exists());
    assert!(!scratch.path("tb.toml").exists());

    let mut pty = Pty::start(&scratch, &watching(&scratch, &["--", "absent"]));
    assert_eq!(pty.finish(), 127);
    pty.shows(&["absent: command not found"]);
}

fn a_daemon_lives_until_the_user_quits(scratch: Scratch) {
    // The child is still in the foreground job when the program exits.
    let script = r#"(sleep .3; exec setsid sh -c 'trap "" TERM; echo $$ > new; mv new pid; exec sleep 99') &"#;
    let mut pty = Pty::start(&scratch, &watching(&scratch, &["--", "sh", "-c", script]));
    wait_until("the daemon runs", || scratch.path("pid").exists());
    pty.press("q");
    assert_eq!(pty.finish(), 0);
    let status = std::fs::read_to_string(format!("/proc/{}/stat", scratch.read("pid").trim()));
    assert!(status.as_ref().ok().is_none_or(|it| it.contains(") Z ")), "{status:?}");
}

fn a_deleted_policy_is_saved_whole(scratch: Scratch) {
    ["a", "b"].into_iter().for_each(|name| scratch.write(name, ""));
    scratch.learn(&["cat", "a"]);
    let mut pty = Pty::start(&scratch, &watching(&scratch, &["--", "cat", "a", "b"]));
    pty.shows(&["exited with status 0"]);
    std::fs::remove_file(scratch.path("tb.toml")).unwrap();
    pty.press("as");
    pty.shows(&["Saved"]);
    pty.press("q");
    assert_eq!(pty.finish(), 0);
    scratch.tb(&["run", "--", "cat", "a", "b"]).expect(0);
}

/// Starts a server under tb, and waits until it listens.
fn serving(scratch: &Scratch, tb: &[&str], server: &[&str], port: u16) -> Child {
    let mut command = scratch.command(&[tb, &["--"], server].concat());
    let child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    child
}

fn ended(server: Child) -> Ran {
    server.wait_with_output().unwrap().into()
}

fn allow_all_and_save(tmux: &Tmux) {
    tmux.press(&["A", "s"]);
    tmux.shows(&["Saved"]);
    tmux.press(&["q"]);
    assert!(!tmux.shows(&["it gave 0"]).contains("Threads"));
}

fn a_flask_handler_is_named(scratch: Scratch) {
    let (app, port) = (python(&scratch, "web.py"), free_port());
    let number = port.to_string();
    let app: Vec<&str> = app.iter().map(String::as_str).chain(["--port", &number]).collect();
    let ask = |request: &str| exchange(port, &format!("{request} HTTP/1.0\r\n\r\n"));
    let server = serving(&scratch, &scratch.learner(), &app, port);
    _ = ["GET /hello", "POST /quit"].map(ask);
    ended(server).expect(0);

    let tmux = Tmux::start(&scratch, &watching(&scratch, &[&["--"], &app[..]].concat()));
    tmux.shows(&[&format!("│{port} ")]);
    assert!(ask("GET /notes").ends_with("pear\napple\n"), "{}", tmux.screen());
    tmux.shows(&["notes", "rpath path", "$CWD/input.txt"]);
    _ = ["GET /hello", "POST /quit"].map(ask);
    tmux.shows(&["exited with status 0"]);
    allow_all_and_save(&tmux);

    let server = serving(&scratch, &[TB, "run"], &app, port);
    assert!(ask("GET /notes").ends_with("pear\napple\n"), "{}", ended(server).stderr);
    ask("POST /quit");
    ended(server).expect(0);
}

fn a_java_thread_is_named(scratch: Scratch) {
    let program = java(&scratch, "Parse");
    let parse = |file| program.iter().map(String::as_str).chain([file]).collect::<Vec<_>>();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let document = |source: &str| format!("<!DOCTYPE a [<!ENTITY b SYSTEM '{source}'>]><a>&b;</a>");
    scratch.write("plain.xml", "<a>b</a>");
    scratch.write("local.xml", document("/etc/debian_version"));
    scratch.write("remote.xml", document(&format!("http://{}/", listener.local_addr().unwrap())));
    scratch.learn(&parse("plain.xml"));
    let enforced = || scratch.tb(&[&["run", "--"], &parse("local.xml")[..]].concat());
    enforced().expect(1).says("Permission denied");

    let tmux =
        Tmux::start(&scratch, &watching(&scratch, &[&["--"], &parse("local.xml")[..]].concat()));
    tmux.shows(&["exited with status 0"]);
    tmux.press(&["/", "debian", "Enter"]);
    tmux.shows(&["parser", "path", "/etc/debian_version"]);
    allow_all_and_save(&tmux);
    enforced().expect(0);
    drop(tmux);

    let tmux =
        Tmux::start(&scratch, &watching(&scratch, &[&["--"], &parse("remote.xml")[..]].concat()));
    tmux.shows(&["was ended by SIG"]);
    tmux.press(&["/", "socket", "Enter"]);
    tmux.shows(&["parser", "killed: lacks net", "socket(AF_INET"]);
}

fn redis_is_followed_under_load(scratch: Scratch) {
    let (port, is_loaded) = (free_port(), AtomicBool::new(true));
    let number = port.to_string();
    let redis = ["redis-server", "--bind", "127.0.0.1", "--port", &number, "--save", ""];
    let ask = |command: &str| exchange(port, &format!("{command}\r\nQUIT\r\n"));
    let server = serving(&scratch, &scratch.learner(), &redis, port);
    _ = ["SET a 1", "SHUTDOWN NOSAVE"].map(ask);
    ended(server).expect(0);

    let tmux = Tmux::start(&scratch, &watching(&scratch, &[&["--"], &redis[..]].concat()));
    wait_until("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            let mut client = TcpStream::connect(("127.0.0.1", port)).unwrap();
            let began = std::time::Instant::now();
            while is_loaded.load(Relaxed) && began.elapsed().as_secs() < 70 {
                client.write_all(b"SET a 1\r\n").unwrap();
                std::io::Read::read_exact(&mut client, &mut [0; 5]).unwrap();
            }
        });
        tmux.shows(&["main", "k "]);
        ask("SAVE");
        tmux.shows(&["main", "wpath", "dump.rdb"]);
        is_loaded.store(false, Relaxed);
        load.join().unwrap();
    });
    ask("SHUTDOWN NOSAVE");
    tmux.shows(&["exited with status 0"]);
    allow_all_and_save(&tmux);

    std::fs::remove_file(scratch.path("dump.rdb")).unwrap();
    let server = serving(&scratch, &[TB, "run"], &redis, port);
    assert_eq!(ask("SAVE"), "+OK\r\n+OK\r\n");
    ask("SHUTDOWN NOSAVE");
    ended(server).expect(0);
}

fn threadbox_still_kills_and_complains(scratch: Scratch) {
    crate::conformance::watching_lifts_nothing(&scratch);
}

fn a_running_process_is_watched_and_left_running(scratch: Scratch) {
    let script = ": > ready; while :; do read line < input.txt; sleep 0.05; done";
    let mut shell = scratch.command(&["sh", "-c", script]).spawn().unwrap();
    wait_until("it runs", || scratch.path("ready").exists());
    let mut pty = Pty::start(&scratch, &watching(&scratch, &["--pid", &shell.id().to_string()]));
    pty.shows(&["/sleep"]);
    pty.press("/input\r");
    pty.shows(&["openat(O_RDONLY) $CWD/input.txt"]);
    pty.shows(&["at dash+0x"]);
    pty.press("q");
    assert_eq!((pty.finish(), shell.try_wait().unwrap()), (0, None));
    let _ = (shell.kill(), shell.wait());
}

#[test]
fn enforcing_shows_what_is_refused() {
    let (scratch, variant) = (Scratch::new(), fixture("variant"));
    scratch.write("out/result", "");
    scratch.write("other.txt", "");
    scratch.learn(&[&variant]);
    let enforced = |rest: &[&str], status| {
        let ran =
            scratch
                .tb(&[&["watch", "--enforce", "--json", "-o", "events", "--", &variant], rest]
                    .concat());
        ran.expect(status);
        let all = events(&scratch.read("events"));
        let faults = all.iter().filter_map(|it| {
            Some(format!("{}: {}", it["violation"].as_str()?, it["call"].as_str()?))
        });
        faults.collect::<Vec<_>>()
    };
    assert_eq!(enforced(&[], 0), [""; 0]);
    assert_eq!(
        enforced(&["read", "other.txt"], 13),
        ["path: openat(O_RDONLY) $CWD/other.txt (EACCES)"]
    );
    assert!(enforced(&["socket"], 159)[0].starts_with("net syscall: socket(AF_INET"));
}

#[test]
fn questions_are_answered_on_the_screen() {
    let scratch = Scratch::new();
    ["data/one", "data/two", "once", "never"]
        .into_iter()
        .for_each(|file| scratch.write(file, format!("<{file}>\n")));
    scratch.learn(&["cat", "input.txt"]);
    let tb = scratch.share(TB);
    succeed(&mut scratch.command(&["chmod", "a+rw", "tb.toml"]));
    let watch = [&tb, "watch", "--ask", "--", "cat", "data/one", "data/two", "once", "never"];
    let mut pty = Pty::start(&scratch, &[&crate::support::UNPRIVILEGED[..], &watch].concat());
    for (file, key) in [("data/one", "1"), ("once", "o"), ("never", "n")] {
        pty.shows(&[&format!("needs read $CWD/{file}")]);
        std::thread::sleep(std::time::Duration::from_millis(400));
        pty.press(key);
    }
    pty.shows(&["exited with status 1"]);
    pty.shows(&["path", "$CWD/once"]);
    pty.press("4");
    wait_until("the program's pane is drawn whole", || {
        let screen = pty.shows(&["never: No such file"]);
        screen.contains("<data/two>") && screen.contains("<once>") && !screen.contains("$CWD/data")
    });
    pty.press("q");
    assert_eq!(pty.finish(), 1);
    scratch.tb(&["run", "--", "cat", "data/two"]).expect(0);
    scratch.tb(&["run", "--", "cat", "once"]).expect(1);
}

#[test]
fn a_trace_is_played_and_its_policy_saved() {
    let scratch = Scratch::new();
    scratch.learn_with(&["--save-trace", "run.trace"], &[&fixture("threads")]);
    let mut pty = Pty::start(&scratch, &[TB, "watch", "-p", "new.toml", "--from", "run.trace"]);
    pty.shows(&["├ main"]);
    pty.press("{");
    pty.shows(&["Nothing has happened yet"]);
    pty.press(" ");
    pty.shows(&["├ main"]);
    pty.press("}s");
    pty.shows(&["Saved the policy so far"]);
    pty.press("q");
    assert_eq!(pty.finish(), 0);
    assert_eq!(scratch.read("new.toml"), scratch.read("tb.toml"));
}

#[test]
fn without_a_terminal_each_new_event_is_a_line() {
    let scratch = Scratch::new();
    scratch.write("a\x1b[2J\nb", "secret\n");
    scratch.learn_with(&["--save-trace", "run.trace"], &["cat", "input.txt"]);
    let files = ["input.txt", "input.txt", "a\x1b[2J\nb", "absent"];
    let ran = scratch.tb(&[&["watch", "--", "cat"], &files[..]].concat()).expect(1);
    assert_eq!(ran.stdout, "pear\napple\npear\napple\nsecret\n");
    let opens: Vec<_> =
        ran.stderr.lines().filter(|line| line.contains("openat(O_RDONLY) $CWD")).collect();
    assert!(
        opens.len() == 3 && opens.iter().all(|line| line.starts_with("cat[main] ")),
        "{opens:#?}"
    );
    assert!(opens[1].contains(r"$CWD/a\x1b[2J\x0ab") && opens[1].ends_with("VIOLATION (path)"));
    assert!(!opens[0].contains("VIOLATION") && opens[2].contains("(ENOENT)"));

    let replayed =
        events(&scratch.tb(&["watch", "--json", "--from", "run.trace"]).expect(0).stdout);
    assert!(
        replayed[0]["syscall"] == "execve" && replayed.iter().all(|it| it["violation"].is_null())
    );
    let read =
        replayed.iter().find(|event| event["call"] == "openat(O_RDONLY) $CWD/input.txt").unwrap();
    assert!(
        read["thread"] == "main"
            && read["promises"][0] == "rpath"
            && read["site"]["module"] == "cat"
    );

    scratch.tb(&["watch", "-o", "tb.toml", "--", "true"]).expect(125).says("would overwrite");
    scratch
        .tb(&["watch", "-o", "run.trace", "--from", "run.trace"])
        .expect(125)
        .says("would overwrite");
    let trace = std::fs::read(scratch.path("run.trace")).unwrap();
    scratch.write("cut.trace", &trace[..trace.len() / 2]);
    assert!(
        scratch.tb(&["watch", "--from", "cut.trace"]).expect(125).stdout.contains("is incomplete")
    );
    let closed =
        run(&mut scratch.command(&["sh", "-c", "\"$0\" watch --from run.trace | true", TB]));
    assert_eq!(closed.expect(0).stderr, "");
}
