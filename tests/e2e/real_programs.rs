//! Real programs, recorded by tb and by strace.

use std::{
    collections::BTreeSet,
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    process::Stdio,
};

use crate::support::{FIXTURE_SOURCES, Ran, Scratch, TB, fixture, succeed, wait_until};

/// Calls that come and go between identical runs: locks, memory, signals and sleeps.
const TIMING_DEPENDENT: &[&str] = &[
    "clock_nanosleep",
    "futex",
    "getrusage",
    "madvise",
    "mprotect",
    "munmap",
    "nanosleep",
    "restart_syscall",
    "rt_sigreturn",
    "sched_yield",
];

struct Case {
    /// A script that makes what the command needs.
    prepare: &'static str,
    /// `PORT` stands for a free port, here and in the files that `prepare` makes.
    command: &'static [&'static str],
    /// Loads a server, and then makes it stop.
    client: Option<fn(&Scratch, u16)>,
    also_timing_dependent: &'static [&'static str],
}

const fn plain(prepare: &'static str, command: &'static [&'static str]) -> Case {
    Case { prepare, command, client: None, also_timing_dependent: &[] }
}

fn exchange(port: u16, request: &str) -> String {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

fn redis_client(_: &Scratch, port: u16) {
    for round in 0..200 {
        assert!(
            exchange(port, &format!("SET k {round}\r\nGET k\r\nQUIT\r\n"))
                .contains(&round.to_string())
        );
    }
    exchange(port, "SHUTDOWN SAVE\r\n");
}

fn nginx_client(scratch: &Scratch, port: u16) {
    for _ in 0..200 {
        assert!(exchange(port, "GET /input.txt HTTP/1.0\r\n\r\n").ends_with("pear\napple\n"));
    }
    succeed(&mut scratch.command(&["sh", "-c", "kill -QUIT $(cat nginx.pid)"]));
}

impl Case {
    /// Runs the command under `wrapper`, in a directory of its own.
    fn run(&self, wrapper: &[&str]) -> Scratch {
        let scratch = Scratch::new();
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut prepare = scratch.command(&["sh", "-ec", self.prepare]);
        prepare
            .env("SOURCES", format!("{FIXTURE_SOURCES}/real"))
            .env("BUILT", fixture(""))
            .env("PORT", port.to_string());
        succeed(prepare.env("GOCACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/go")));

        let mut command = scratch.command(wrapper);
        command.args(self.command.iter().map(|word| word.replace("PORT", &port.to_string())));
        let errors = fs::File::create(scratch.path("stderr")).unwrap();
        let running = command.stdout(Stdio::piped()).stderr(errors).spawn().unwrap();
        if let Some(client) = self.client {
            wait_until("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
            client(&scratch, port);
        }
        Ran { stderr: scratch.read("stderr"), ..running.wait_with_output().unwrap().into() }
            .expect(0);
        scratch
    }

    fn steady<'a>(&self, calls: impl Iterator<Item = &'a str>) -> BTreeSet<&'a str> {
        calls
            .filter(|call| {
                !TIMING_DEPENDENT.contains(call) && !self.also_timing_dependent.contains(call)
            })
            .collect()
    }

    fn agrees_with_strace(&self) {
        let log = self.run(&["strace", "-f", "-o", "strace.log"]).read("strace.log");
        let traced = log.lines().filter_map(|line| {
            let (name, _) = line.split_once(' ')?.1.trim_start().split_once('(')?;
            name.chars()
                .all(|character| character.is_ascii_alphanumeric() || character == '_')
                .then_some(name)
        });
        let report = self.run(&[TB, "learn", "--backend", "ebpf", "--"]).report("tb.toml");
        let learned =
            report.programs.iter().flat_map(|program| &program.syscalls).map(String::as_str);
        assert!(report.complete);
        assert_eq!(self.steady(learned), self.steady(traced));
    }
}

macro_rules! cases {
    ($($name:ident: $case:expr;)*) => {$(
        mod $name {
            use super::*;
            const CASE: Case = $case;

            #[test]
            fn agrees_with_strace() {
                CASE.agrees_with_strace();
            }
        }
    )*};
}

cases! {
    ls: plain("", &["ls", "-l", "/usr"]);
    cp: plain("mkdir -p a/b; cp input.txt a/b", &["cp", "-a", "a", "copy"]);
    tar: plain("mkdir -p a/b; cp input.txt a/b", &["tar", "czf", "a.tgz", "a"]);
    pipeline: plain("", &["sh", "-c", "cat input.txt | sort | uniq -c | wc -l"]);
    git: plain("git init -q; git add input.txt", &["git", "-c", "user.name=A", "-c", "user.email=a@example.org", "commit", "-qm", "First"]);
    python: plain("cp $SOURCES/threads.py .", &["/usr/bin/python3", "threads.py"]);
    gcc: plain("cp $SOURCES/../threads.c $SOURCES/../common.h .", &["gcc", "-O2", "-pthread", "-o", "app", "threads.c"]);
    static_binary: plain("cp $BUILT/threads-static app", &["./app"]);
    java: Case {
        also_timing_dependent: &["sysinfo"],
        ..plain("javac -d . $SOURCES/Hello.java", &["java", "-XX:-UsePerfData", "Hello"])
    };
    go: Case {
        // The scheduler preempts with signals, and polls when it is idle.
        also_timing_dependent: &["getpid", "tgkill", "epoll_pwait"],
        ..plain("go build -o app $SOURCES/hello.go", &["./app"])
    };
    redis: Case {
        client: Some(redis_client),
        ..plain("", &["redis-server", "--bind", "127.0.0.1", "--port", "PORT"])
    };
    nginx: Case {
        client: Some(nginx_client),
        ..plain("sed s/PORT/$PORT/ $SOURCES/nginx.conf > nginx.conf", &["/usr/sbin/nginx", "-p", ".", "-e", "error.log", "-c", "nginx.conf"])
    };
}
