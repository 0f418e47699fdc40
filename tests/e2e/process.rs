//! The program behaves as it does without tb.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    os::unix::fs::MetadataExt,
    process::{Child, Stdio},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::{Pid, User},
};

use crate::support::{Ran, Scratch, TB, on_each_backend, run, succeed, wait_until};

on_each_backend! {
    streams_and_status_are_the_programs,
    a_program_that_cannot_start_leaves_no_policy,
    the_program_inherits_what_tb_did_and_nothing_of_tbs,
    ctrl_c_at_a_terminal_reaches_the_program_once_and_the_policy_is_written,
    a_signal_to_tb_alone_is_passed_on,
    recording_lasts_as_long_as_the_tree,
    under_sudo_the_program_and_the_files_are_the_users,
}

/// Starts tb on a script, and returns once the script has printed a line, which is returned too.
pub(crate) fn start(scratch: &Scratch, script: &str) -> (Child, String) {
    let mut command =
        scratch.command(&[TB, "learn", "--backend", scratch.1, "--", "sh", "-c", script]);
    let mut tb = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut line = String::new();
    BufReader::new(tb.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    (tb, line.trim().to_owned())
}

pub(crate) fn signal(child: &Child, signal: Signal) {
    kill(Pid::from_raw(child.id() as i32), signal).unwrap();
}

fn streams_and_status_are_the_programs(scratch: Scratch) {
    let mut command = scratch.command(&[
        TB,
        "learn",
        "--backend",
        scratch.1,
        "--",
        "sh",
        "-c",
        "sort; echo trouble >&2; exit 3",
    ]);
    let ran = run(command.stdin(File::open(scratch.path("input.txt")).unwrap())).expect(3);
    assert_eq!(ran.stdout, "apple\npear\n");
    assert!(ran.stderr.starts_with("trouble\ntb: "));
    scratch.try_learn(&["--", "sh", "-c", "kill -9 $$"]).expect(137).says("SIGKILL");
}

fn a_program_that_cannot_start_leaves_no_policy(scratch: Scratch) {
    scratch.try_learn(&["--", "no-such-program"]).expect(127).says("command not found");
    scratch.try_learn(&["--", "./input.txt"]).expect(126).says("Permission denied");
    scratch.try_learn(&[]).expect(125);
    assert!(!scratch.path("tb.toml").exists());
}

fn the_program_inherits_what_tb_did_and_nothing_of_tbs(scratch: Scratch) {
    let look = "grep -E '^(SigBlk|SigIgn|NoNewPrivs)' /proc/self/status; ls /proc/self/fd; nice; env | sort";
    let [bare, recorded] = [&[][..], &[TB, "learn", "--backend", scratch.1, "--"]].map(|tb| {
        let inheriting = ["env", "--ignore-signal=PIPE,CHLD,HUP", "--block-signal=USR1"];
        let status = succeed(
            &mut scratch
                .command(&[&inheriting, tb, &["grep", "^Sig[BI]", "/proc/self/status"]].concat()),
        );
        status.stdout + &succeed(&mut scratch.command(&[tb, &["sh", "-c", look]].concat())).stdout
    });
    // Signals from 32 up are libc's own.
    let standard = |text: &str| text.replace("\t00000001", "\t00000000");
    assert_eq!(standard(&recorded), standard(&bare));
}

fn ctrl_c_at_a_terminal_reaches_the_program_once_and_the_policy_is_written(scratch: Scratch) {
    let terminal = crate::terminal::open_terminal();
    let script = "trap 'echo >> interrupts' INT; test -t 0 && : > ready; until test -e interrupts; do sleep 0.05; done; sleep 0.2";
    let mut command = scratch.command(&[
        "setsid",
        "--wait",
        "--ctty",
        TB,
        "learn",
        "--backend",
        scratch.1,
        "--",
        "sh",
        "-c",
        script,
    ]);
    let tb = command.stdin(terminal.slave).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("the program starts", || scratch.path("ready").exists());
    let mut keyboard = File::from(terminal.master);
    keyboard.write_all(b"\x03").unwrap();
    Ran::from(tb.wait_with_output().unwrap()).expect(0);
    assert_eq!(scratch.read("interrupts"), "\n");
    assert!(scratch.report("tb.toml").complete);
}

fn a_signal_to_tb_alone_is_passed_on(scratch: Scratch) {
    let (tb, _) = start(&scratch, "echo; exec sleep 60");
    signal(&tb, Signal::SIGTERM);
    Ran::from(tb.wait_with_output().unwrap()).expect(143).says("Wrote tb.toml");
}

fn recording_lasts_as_long_as_the_tree(scratch: Scratch) {
    let report = scratch.learn(&["sh", "-c", "(sleep 0.3; cat input.txt) &"]);
    assert_eq!(report.program("cat").access("$CWD/input.txt"), "read");
}

#[test]
fn a_daemon_can_be_left_running_with_the_call_that_it_sleeps_in() {
    let scratch = Scratch::new();
    let (mut tb, daemon) = start(&scratch, "sleep 60 > /dev/null 2>&1 & echo $!");
    let mut notice = String::new();
    BufReader::new(tb.stderr.as_mut().unwrap()).read_line(&mut notice).unwrap();
    assert!(notice.contains("Ctrl-C"), "{notice}");
    signal(&tb, Signal::SIGINT);
    let ran = Ran::from(tb.wait_with_output().unwrap());
    kill(Pid::from_raw(daemon.parse().unwrap()), Signal::SIGKILL).unwrap();
    ran.expect(0).says("1 thread still ran");
    assert!(scratch.report("tb.toml").program("sleep").syscalls.contains("clock_nanosleep"));
}

#[test]
fn killing_tb_unloads_everything_and_harms_nothing() {
    let scratch = Scratch::new();
    scratch.learn(&["true"]);
    let before = scratch.read("tb.toml");
    let (mut tb, _) = start(&scratch, "echo; read line; : > survived");
    let held = fs::read_dir(format!("/proc/{}/fdinfo", tb.id())).unwrap();
    let infos: String =
        held.map(|entry| fs::read_to_string(entry.unwrap().path()).unwrap_or_default()).collect();
    let programs: Vec<&str> =
        infos.lines().filter_map(|line| line.strip_prefix("prog_id:\t")).collect();
    let is_loaded = |id: &&str| {
        run(&mut scratch.command(&["/usr/sbin/bpftool", "prog", "show", "id", id])).code == 0
    };
    assert!(!programs.is_empty() && programs.iter().all(is_loaded));

    let keyboard = tb.stdin.take();
    signal(&tb, Signal::SIGKILL);
    tb.wait().unwrap();
    wait_until("the probes are gone", || !programs.iter().any(is_loaded));
    drop(keyboard);
    wait_until("the program goes on", || scratch.path("survived").exists());
    assert_eq!(scratch.read("tb.toml"), before);
}

fn under_sudo_the_program_and_the_files_are_the_users(scratch: Scratch) {
    let user = User::from_name("daemon").unwrap().unwrap();
    let under_sudo = |options: &[&str]| {
        let look = ["--", "sh", "-c", "id -u; id -G; echo $HOME $USER $SUDO_USER"];
        let mut command =
            scratch.command(&[&[TB, "learn", "--backend", scratch.1], options, &look].concat());
        command
            .env("SUDO_USER", &user.name)
            .env("SUDO_UID", user.uid.to_string())
            .env("SUDO_GID", user.gid.to_string());
        succeed(command.env("USER", "root")).stdout
    };
    let groups = succeed(&mut scratch.command(&["id", "-G", &user.name])).stdout;
    assert_eq!(under_sudo(&[]), format!("{}\n{groups}{} daemon\n", user.uid, user.dir.display()));
    let policy = fs::metadata(scratch.path("tb.toml")).unwrap();
    assert_eq!((policy.uid(), policy.gid()), (user.uid.as_raw(), user.gid.as_raw()));
    assert!(under_sudo(&["--as-root"]).starts_with("0\n"));
}
