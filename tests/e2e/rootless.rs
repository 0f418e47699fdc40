//! What is particular to recording without root.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read, Write},
    path::Path,
};

use nix::sys::signal::Signal;

use crate::{
    process::{signal, start},
    support::{Ran, Scratch, TB, UNPRIVILEGED, fixture, run, succeed, wait_until},
};

fn unprivileged(scratch: &Scratch, arguments: &[&str]) -> Ran {
    run(scratch.command(&UNPRIVILEGED).arg(scratch.share(TB)).args(arguments))
}

fn has_ended(process: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{process}/stat"))
        .ok()
        .is_none_or(|stat| stat.contains(") Z "))
}

#[test]
fn auto_picks_it_and_says_so_in_one_line() {
    let scratch = Scratch::new();
    let ran = unprivileged(&scratch, &["learn", "--", "cat", "input.txt"]).expect(0);
    assert_eq!(ran.stderr.lines().filter(|line| line.contains("rootless")).count(), 1);
    assert_eq!(scratch.report("tb.toml").launched().access("$CWD/input.txt"), "read");
    unprivileged(&scratch, &["learn", "--backend", "ebpf", "--", "true"]).expect(125).says("sudo");
    unprivileged(&scratch, &["learn", "--", &scratch.share(&fixture("signals"))]).expect(0);
}

#[test]
fn a_refused_open_grants_no_path() {
    let scratch = Scratch::new();
    unprivileged(&scratch, &["learn", "--", "cat", "/etc/shadow"]).expect(1);
    assert_eq!(scratch.report("tb.toml").launched().access("/etc/shadow"), "");
}

#[test]
fn what_needs_root_is_named() {
    let scratch = Scratch::new();
    let setuid = scratch.share("/usr/bin/id");
    succeed(&mut scratch.command(&["chmod", "u+s", &setuid]));
    unprivileged(&scratch, &["learn", "--", &setuid]).expect(125).says("/id is setuid");
    unprivileged(&scratch, &["learn", "--", "strace", "true"]).expect(125).says("uses ptrace");
    succeed(&mut scratch.command(&["chmod", "0711", &setuid]));
    unprivileged(&scratch, &["learn", "--", &setuid]).expect(125).says("not dumpable");
    assert!(!scratch.path("tb.toml").exists());

    let own = std::process::id().to_string();
    unprivileged(&scratch, &["learn", "--pid", &own]).expect(125).says("not permitted");
    scratch.tb(&["learn", "--pid", "4194304"]).expect(125).says("no process");
}

#[test]
fn no_filtered_child_outlives_tb() {
    let scratch = Scratch::rootless();
    let (mut tb, child) = start(&scratch, "sleep 60 > /dev/null 2>&1 & echo $!; wait");
    signal(&tb, Signal::SIGKILL);
    tb.wait().unwrap();
    wait_until("the child is killed", || has_ended(&child));

    let (mut tb, daemon) = start(&scratch, "sleep 60 > /dev/null 2>&1 & echo $!");
    BufReader::new(tb.stderr.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    signal(&tb, Signal::SIGINT);
    Ran::from(tb.wait_with_output().unwrap()).expect(0).says("Wrote tb.toml");
    assert!(has_ended(&daemon));
}

#[test]
fn a_stopped_child_stays_stopped_until_it_is_continued() {
    let script = "(until test -e go; do sleep 0.01; done; : > woke) & kill -STOP $!; : > go; sleep 0.6; test ! -e woke && kill -CONT $! && wait && test -e woke";
    assert!(Scratch::rootless().learn(&["sh", "-c", script]).complete);
}

#[test]
fn ctrl_z_and_fg_work_at_a_shell() {
    let scratch = Scratch::new();
    let terminal = crate::terminal::open_terminal();
    let [input, output, errors] = [(); 3].map(|()| terminal.slave.try_clone().unwrap());
    let mut shell =
        scratch.command(&["setsid", "--wait", "--ctty", "bash", "--norc", "--noediting", "-i"]);
    let mut shell = shell.stdin(input).stdout(output).stderr(errors).spawn().unwrap();
    let (mut keyboard, mut screen) = (File::from(terminal.master), Vec::new());
    let exists = |name| wait_until(name, || Path::exists(&scratch.path(name)));

    writeln!(
        keyboard,
        "{TB} learn --backend rootless -- sh -c ': > ready; read line; : > finished'"
    )
    .unwrap();
    exists("ready");
    keyboard.write_all(b"\x1a").unwrap();
    while !String::from_utf8_lossy(&screen).contains("Stopped") {
        let mut bytes = [0; 256];
        let length = keyboard.read(&mut bytes).unwrap();
        screen.extend(&bytes[..length]);
    }
    keyboard.write_all(b"fg; exit\ngo on\n").unwrap();
    exists("finished");
    assert!(shell.wait().unwrap().success() && scratch.report("tb.toml").complete);
}

#[test]
fn doctor_names_what_is_lost_and_the_remedy() {
    let scratch = Scratch::new();
    let as_root = scratch.tb(&["doctor"]).expect(0).stdout;
    assert!(as_root.contains("ok  eBPF") && as_root.contains("Landlock"), "{as_root}");
    let as_user = unprivileged(&scratch, &["doctor"]).expect(0).stdout;
    assert!(as_user.contains("no  eBPF") && as_user.contains("ok  rootless"), "{as_user}");
    assert!(
        as_user.contains("lost: ") && as_user.contains("remedy: run tb with sudo"),
        "{as_user}"
    );
}

#[test]
fn a_process_whose_first_thread_has_exited_is_named() {
    let scratch = Scratch::new();
    let source = "#include <pthread.h>\n#include <unistd.h>\nvoid *stay(void *it) { read(0, &it, 1); _exit(0); }\n\
        int main() { pthread_t it; pthread_create(&it, 0, stay, 0); pthread_exit(0); }";
    scratch.write("app.c", source);
    scratch.command(&["gcc", "-w", "-pthread", "-o", "app", "app.c"]).status().unwrap();
    let mut app = scratch.command(&["./app"]).stdin(std::process::Stdio::piped()).spawn().unwrap();
    let id = app.id().to_string();
    wait_until("its first thread has exited", || has_ended(&id));
    scratch.tb(&["learn", "--pid", &id]).expect(125).says("first thread");
    app.wait().unwrap();
}
