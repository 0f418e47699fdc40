//! `tb run`: what was learned works, and anything more is refused.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Read},
    net::TcpListener,
    os::unix::fs::PermissionsExt,
    process::Stdio,
};

use crate::support::{Ran, Scratch, TB, UNPRIVILEGED, fixture, run, succeed};

const STOPPED: i32 = 128 + 31;
const EACCES: i32 = 13;

/// A directory in which `./variant` has been learned with these arguments.
pub(crate) fn learned(arguments: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    scratch.share(&fixture("variant"));
    for name in ["out/result", "unrelated.txt", "home/.ssh/key"] {
        scratch.write(name, "private");
    }
    scratch.learn(&[&["./variant"], arguments].concat());
    scratch
}

fn enforce(scratch: &Scratch, options: &[&str], arguments: &[&str]) -> Ran {
    scratch.tb(&[&["run"], options, &["--", "./variant"], arguments].concat())
}

#[test]
fn asking_after_a_process_grants_no_signal_to_it() {
    let scratch = Scratch::new();
    let mut target = scratch.command(&["sleep", "60"]).spawn().unwrap();
    let pid = target.id().to_string();
    let send = |signal| ["sh", "-c", "kill -$0 $1", signal, &pid];
    let may_probe_alone = |scratch: &Scratch| {
        let under = |signal| scratch.tb(&[&["run", "--"][..], &send(signal)].concat());
        under("0").expect(0);
        under("KILL").expect(STOPPED).says("called kill\n");
    };
    for recorder in [&scratch, &Scratch::rootless()] {
        recorder.learn(&send("0"));
        may_probe_alone(recorder);
    }
    let learn_from_log = |signal| {
        succeed(scratch.command(&["strace", "-f", "-y", "-o", "log"]).args(send(signal)));
        scratch.tb(&["learn", "--replace", "--from", "log"]).expect(0);
    };
    learn_from_log("0");
    may_probe_alone(&scratch);
    assert_eq!(target.try_wait().unwrap(), None);

    learn_from_log("CONT");
    scratch.tb(&[&["run", "--"][..], &send("KILL")].concat()).expect(0);
    assert!(!target.wait().unwrap().success());
}

#[test]
fn a_variant_that_does_more_is_refused_each_time() {
    let scratch = learned(&[]);
    for _ in 0..5 {
        assert_eq!(enforce(&scratch, &[], &[]).expect(0).stdout, "done\n");
        for (more, rule) in [
            ("socket", "socket(AF_INET, SOCK_STREAM)"),
            ("exec", "execve"),
            ("jit", "mmap(any_code)"),
            ("mprotect", "mprotect(code)"),
            ("ioctl", "ioctl(TIOCSTI)"),
            ("signal", "tgkill"),
            ("compat", "i386:getpid"),
        ] {
            assert_eq!(
                enforce(&scratch, &[], &[more])
                    .expect(STOPPED)
                    .says(&format!("called {rule}\n"))
                    .stdout,
                ""
            );
        }
        enforce(&scratch, &[], &["write", "outside.txt"]).expect(EACCES);
        enforce(&scratch, &[], &["read", "unrelated.txt"]).expect(EACCES);
        enforce(&scratch, &[], &["read", "out/result"]).expect(EACCES);
    }
    enforce(&scratch, &[], &["write", "out/other"]).expect(0);
    assert!(!scratch.path("outside.txt").exists());
}

#[test]
fn it_needs_no_root() {
    let scratch = learned(&[]);
    succeed(&mut scratch.command(&["chown", "-R", "1:1", "."]));
    let tb = scratch.share(TB);
    let unprivileged = |more: &[&str]| {
        run(scratch.command(&UNPRIVILEGED).args([&tb, "run", "--", "./variant"]).args(more))
    };
    unprivileged(&[]).expect(0);
    unprivileged(&["socket"]).expect(STOPPED);
    unprivileged(&["read", "unrelated.txt"]).expect(EACCES);
    let mut under_sudo = scratch.command(&[TB, "run", "--", "./variant", "write", "out/new"]);
    succeed(under_sudo.env("SUDO_UID", "1"));
    assert_eq!(
        std::os::unix::fs::MetadataExt::uid(&fs::metadata(scratch.path("out/new")).unwrap()),
        1
    );
}

#[test]
fn a_violation_names_the_thread_the_call_and_the_line_that_allows_it() {
    let scratch = learned(&["thread"]);
    enforce(&scratch, &[], &["thread"]).expect(0);
    let said = enforce(&scratch, &[], &["thread", "online"])
        .expect(STOPPED)
        .says("thread networker of $CWD/variant")
        .stderr;
    let line: usize =
        said.rsplit_once("tb.toml:").unwrap().1.trim_end_matches([')', '\n']).parse().unwrap();
    let mut lines: Vec<String> = scratch.read("tb.toml").lines().map(str::to_owned).collect();
    lines.insert(line, said.split("  ").nth(2).unwrap().to_owned());
    scratch.write("tb.toml", lines.join("\n"));
    enforce(&scratch, &[], &["thread", "online"]).expect(0);
    assert!(scratch.report("tb.toml").launched().thread("networker").syscalls.contains("socket"));
}

#[test]
fn each_mechanism_enforces_its_own_part() {
    let scratch = learned(&[]);
    let (seccomp, pledge) = (["--as", "seccomp"], ["--as", "pledge"]);
    enforce(&scratch, &seccomp, &["read", "unrelated.txt"]).expect(0);
    enforce(&scratch, &seccomp, &["socket"]).expect(STOPPED);
    enforce(&scratch, &pledge, &["thread"]).expect(0);
    enforce(&scratch, &pledge, &["read", "unrelated.txt"]).expect(EACCES);
    for (more, promise) in
        [("socket", "inet"), ("exec", "exec"), ("jit", "prot_exec"), ("signal", "proc")]
    {
        enforce(&scratch, &pledge, &[more])
            .expect(STOPPED)
            .says(&format!("add  \"{promise}\",  to pledge"));
    }
    enforce(&scratch, &pledge, &["ioctl"]).expect(STOPPED).says("no pledge promise allows it");
}

#[test]
fn only_the_learned_port_can_be_bound() {
    let [learned_port, other] = [(); 2].map(|()| crate::real_programs::free_port().to_string());
    let scratch = learned(&["bind", &learned_port]);
    enforce(&scratch, &[], &["bind", &learned_port]).expect(0);
    enforce(&scratch, &[], &["bind", &other]).expect(EACCES);
    enforce(&scratch, &["--complain"], &["bind", &other])
        .expect(0)
        .says(&format!("\"bind tcp 127.0.0.1:{other}\","));
}

#[test]
fn fast_open_does_not_go_round_the_ports() {
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [port, other] = listeners.each_ref().map(|it| it.local_addr().unwrap().port().to_string());
    let scratch = learned(&["send", &port]);
    enforce(&scratch, &[], &["send", &port]).expect(0);
    enforce(&scratch, &[], &["send", &other]).expect(EACCES);
    enforce(&scratch, &[], &["fast-open", &other]).expect(12);
    listeners[1].set_nonblocking(true).unwrap();
    assert!(listeners[1].accept().is_err());
}

#[test]
fn complain_lets_everything_pass_and_lists_it() {
    let scratch = learned(&[]);
    enforce(&scratch, &["--complain"], &[]).expect(0).says("nothing would have been refused");
    enforce(&scratch, &["--complain"], &["read", "unrelated.txt"])
        .expect(0)
        .says("\"$CWD/unrelated.txt\" = [\"read\"]");
    assert_eq!(
        enforce(&scratch, &["--complain"], &["socket"]).expect(0).says("socket(AF_INET").stdout,
        "done\n"
    );
}

#[test]
fn what_a_good_run_never_shows_is_allowed() {
    let scratch = learned(&[]);
    enforce(&scratch, &[], &["clock"]).expect(0);
    assert!(!enforce(&scratch, &[], &["abort"]).expect(128 + 6).stderr.contains("violation"));
    enforce(&learned(&["faccessat"]), &[], &["faccessat2"]).expect(0);
    enforce(&learned(&["fcntl"]), &[], &["fcntl", "with stale high bits"]).expect(0);

    let scratch = learned(&["thread"]);
    let report = scratch.report("tb.toml");
    assert!(
        report.launched().syscalls.contains("clone3")
            && report.launched().implied_syscalls.contains("clone")
    );
    succeed(&mut scratch.command(&[
        "strace",
        "-f",
        "-o",
        "log",
        TB,
        "run",
        "--",
        "./variant",
        "thread",
    ]));
    assert!(
        scratch.read("log").lines().any(|line| line.contains("clone3") && line.contains("ENOSYS"))
    );

    let scratch = learned(&["sleep"]);
    let mut tb = scratch
        .command(&[TB, "run", "--", "./variant", "sleep"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut process = String::new();
    BufReader::new(tb.stdout.as_mut().unwrap()).read_line(&mut process).unwrap();
    succeed(&mut scratch.command(&[
        "sh",
        "-c",
        &format!("sleep 0.05; kill -STOP {0}; sleep 0.05; kill -CONT {0}", process.trim()),
    ]));
    assert!(tb.wait().unwrap().success());
}

#[test]
fn what_libc_does_behind_a_threads_back_is_covered_and_not_charged() {
    let scratch = Scratch::new();
    let report = scratch.learn(&[&fixture("runtime")]);
    let program = report.launched();
    assert!(
        program.thread("allocator").syscalls.contains("openat")
            && program.thread("allocator").threadbox.is_empty()
    );
    assert_eq!(program.thread("resolver").threadbox, ["rpath", "net"]);
    assert!(
        program.pledge.contains(&"getpw".into())
            && !["rpath", "unix", "prot_exec"]
                .iter()
                .any(|word| program.pledge.contains(&word.to_string()))
    );
    for options in [&[][..], &["--as", "seccomp"], &["--as", "pledge"]] {
        scratch.tb(&[&["run"], options, &["--", &fixture("runtime"), "signal"]].concat()).expect(0);
    }
    let filters: serde_json::Value =
        serde_json::from_str(&scratch.tb(&["export", "firecracker"]).expect(0).stdout).unwrap();
    for call in ["rt_sigreturn", "write", "setgid"] {
        assert!(
            filters["worker"]["filter"]
                .as_array()
                .unwrap()
                .iter()
                .any(|rule| rule["syscall"] == call),
            "{call}"
        );
    }
}

#[test]
fn temporary_names_do_not_recur() {
    for directory in ["work", "home"] {
        let [first, second] = [(); 2].map(|()| {
            let scratch = Scratch::new();
            scratch.write("work/libfoo.so.1.2.3", "");
            scratch.write("home/.ssh/key", "");
            scratch.learn(&[
                "sh",
                "-c",
                "cat work/libfoo.so.1.2.3 && \"$0\" \"$1\"",
                &scratch.share(&fixture("temporary")),
                directory,
            ]);
            scratch
        });
        let [first_text, second_text] = [&first, &second].map(|scratch| scratch.read("tb.toml"));
        assert_eq!(
            first_text.lines().zip(second_text.lines()).find(|(one, other)| one != other),
            None
        );
        assert_eq!(
            first.report("tb.toml").program("cat").access("$CWD/work/libfoo.so.1.2.3"),
            "read"
        );
        first.tb(&["run", "--", "sh", "-c", "\"$0\" \"$1\"", "./temporary", directory]).expect(0);
        assert!(!first.read("tb.toml").contains("\"$HOME/*\""));
    }
}

#[test]
fn a_file_made_in_home_grants_nothing_else_there() {
    let scratch = learned(&["write", "home/made.txt"]);
    assert_eq!(scratch.report("tb.toml").launched().access("$HOME/made.txt"), "write create");
    fs::remove_file(scratch.path("home/made.txt")).unwrap();
    succeed(&mut scratch.command(&[
        "sh",
        "-c",
        "umask 277; exec \"$0\" run -- ./variant write home/made.txt",
        TB,
    ]));
    assert_eq!(
        fs::metadata(scratch.path("home/made.txt")).unwrap().permissions().mode() & 0o777,
        0o400
    );
    for (deed, path) in [
        ("write", "home/other.txt"),
        ("write", "home/.ssh/key"),
        ("read", "home/.ssh/key"),
        ("read", "home/made.txt"),
    ] {
        enforce(&scratch, &[], &[deed, path]).expect(EACCES);
    }
    fs::remove_file(scratch.path("home/made.txt")).unwrap();
    std::os::unix::fs::symlink(".ssh/key", scratch.path("home/made.txt")).unwrap();
    enforce(&scratch, &[], &["write", "home/made.txt"]).expect(EACCES);

    fs::remove_file(scratch.path("home/made.txt")).unwrap();
    scratch
        .write("tb.toml", scratch.read("tb.toml").replace("  \"read\",", "  \"read\", \"link\","));
    assert_ne!(enforce(&scratch, &[], &["link", "home/.ssh/key"]).code, 0);
    assert!(!scratch.path("home/made.txt").exists());
}

#[test]
fn folding_takes_in_no_secret() {
    let scratch = Scratch::new();
    for name in (0..20).flat_map(|number| {
        ["home", "home/.ssh", "data"].map(|directory| format!("{directory}/{number}"))
    }) {
        scratch.write(&name, "");
    }
    let report = scratch.learn(&[
        "sh",
        "-c",
        "cat home/[0-9]* home/.ssh/1* data/* /etc/*.conf /etc/host* /etc/*-* 2> /dev/null; true",
    ]);
    let starred: Vec<&str> = report
        .program("cat")
        .paths
        .iter()
        .map(|entry| &*entry.path)
        .filter(|path| path.ends_with('*'))
        .collect();
    assert_eq!(starred, ["$CWD/data/*"]);

    let elsewhere = Scratch::new();
    elsewhere.learn(&["touch", "made"]);
    let from_home = |policy: &Scratch| {
        run(scratch
            .command(&[TB, "run", "-p"])
            .arg(policy.path("tb.toml"))
            .args(["touch", "made"])
            .current_dir(scratch.path("home")))
    };
    from_home(&elsewhere).expect(125).says("$CWD/* would take in").says(".ssh");
}

#[test]
fn a_script_renames_across_directories_under_file_and_port_rules() {
    let scratch = Scratch::new();
    scratch.write(
        "job",
        "#!/usr/bin/perl\nrename 'a/x', 'b/x' or die $!; open F, 'b/x' or die $!; print <F>;\n",
    );
    fs::set_permissions(scratch.path("job"), fs::Permissions::from_mode(0o755)).unwrap();
    scratch.write("b/keep", "");
    for command in ["learn", "run"] {
        scratch.write("a/x", command);
        assert_eq!(scratch.tb(&[command, "--", "./job"]).expect(0).stdout, command);
    }
}

#[test]
fn a_policy_holds_whatever_stdout_is() {
    let programs: [&[&str]; 4] = [
        &["cat", "input.txt"],
        &["ls", "/usr"],
        &["/usr/bin/python3", "-c", "print(1)"],
        &["node", "-e", "console.log(1)"],
    ];
    let with_stdout = |scratch: &Scratch, kind: &str, words: &[&str]| {
        let terminal = crate::terminal::open_terminal();
        let stdout = match kind {
            "terminal" => terminal.slave.into(),
            "file" => File::create(scratch.path("stdout")).unwrap().into(),
            _ => Stdio::piped(),
        };
        let mut output = succeed(scratch.command(words).stdout(stdout)).stdout.into_bytes();
        match kind {
            "terminal" => output.extend(
                BufReader::new(File::from(terminal.master)).bytes().next().map(Result::unwrap),
            ),
            "file" => output = fs::read(scratch.path("stdout")).unwrap(),
            _ => {}
        }
        assert!(!output.is_empty(), "{words:?} to a {kind}");
    };
    for (program, learned_to) in programs
        .into_iter()
        .flat_map(|program| ["terminal", "pipe", "file"].map(|kind| (program, kind)))
    {
        let scratch = Scratch::new();
        with_stdout(&scratch, learned_to, &[&[TB, "learn", "--"], program].concat());
        for kind in ["terminal", "pipe", "file"] {
            with_stdout(&scratch, kind, &[&[TB, "run", "--"], program].concat());
        }
    }
}

#[test]
fn a_policy_that_is_not_whole_is_refused() {
    let scratch = learned(&[]);
    let whole = scratch.read("tb.toml");
    scratch.write("tb.toml", whole.replace("\npledge = [", "\nstart_up_unseen = true\npledge = ["));
    enforce(&scratch, &[], &[]).expect(125).says("lacks the start-up");
    scratch.tb(&["export", "oci"]).expect(2).says("lacks the start-up");
    scratch.tb(&["export", "pledge"]).expect(0);
    scratch
        .write("tb.toml", whole.replace("\nlaunched", "\nincomplete = [\"a reason\"]\nlaunched"));
    enforce(&scratch, &[], &[]).expect(125).says("incomplete: a reason");
    scratch.tb(&["export", "pledge"]).expect(2).says("incomplete");
    scratch.write("tb.toml", whole);
    scratch.tb(&["run", "--", "./missing"]).expect(127);
}
