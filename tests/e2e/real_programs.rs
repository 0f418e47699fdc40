//! Real programs, recorded with eBPF, without root, and by strace.

use std::{
    collections::BTreeSet,
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Stdio,
};

use crate::support::{
    FIXTURE_SOURCES, Ran, Scratch, TB, UNPRIVILEGED, fixture, succeed, wait_until,
};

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
    /// Parts of the headers of tables whose contents depend on timing.
    unsteady_tables: &'static [&'static str],
}

const fn plain(prepare: &'static str, command: &'static [&'static str]) -> Case {
    Case { prepare, command, client: None, also_timing_dependent: &[], unsteady_tables: &[] }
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

/// Who records a run.
#[derive(Clone, Copy)]
enum Recorder {
    Ebpf,
    Rootless,
    Strace,
}

impl Case {
    /// Runs the command as a user without privileges, in a directory of its own, and leaves the
    /// policy in `tb.toml`.
    fn record(&self, recorder: Recorder) -> Scratch {
        let scratch = Scratch::new();
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut prepare =
            scratch.command(&["sh", "-ec", &format!("{}\nchown -R 1:1 .", self.prepare)]);
        prepare
            .env("SOURCES", format!("{FIXTURE_SOURCES}/real"))
            .env("BUILT", fixture(""))
            .env("PORT", port.to_string());
        succeed(prepare.env("GOCACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/go")));

        let tools = Scratch::new();
        let mut command = match recorder {
            Recorder::Ebpf => scratch.command(&[
                TB,
                "learn",
                "--backend",
                "ebpf",
                "--save-trace",
                "run.trace",
                "--",
            ]),
            Recorder::Rootless => {
                scratch.command(&[&UNPRIVILEGED[..], &[&tools.share(TB), "learn", "--"]].concat())
            }
            Recorder::Strace => scratch.command(
                &[&UNPRIVILEGED[..], &["strace", "-f", "-y", "-o", "strace.log"]].concat(),
            ),
        };
        // As sudo and a login would set them.
        command.env("SUDO_UID", "1").envs([
            ("HOME", "/usr/sbin"),
            ("USER", "daemon"),
            ("LOGNAME", "daemon"),
            ("SHELL", "/usr/sbin/nologin"),
        ]);
        command.env("PATH", std::env::join_paths(public_path()).unwrap());
        command.args(self.command.iter().map(|word| word.replace("PORT", &port.to_string())));
        let running = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        if let Some(client) = self.client {
            wait_until("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
            client(&scratch, port);
        }
        Ran::from(running.wait_with_output().unwrap()).expect(0);
        if let Recorder::Strace = recorder {
            scratch.tb(&["learn", "--from", "strace.log"]).expect(0);
        }
        if let Recorder::Ebpf = recorder {
            scratch.tb(&["learn", "-p", "replayed.toml", "--from", "run.trace"]).expect(0);
            assert_eq!(scratch.read("replayed.toml"), scratch.read("tb.toml"));
        }
        scratch.write("tb.toml", scratch.read("tb.toml").replace(&format!(":{port}\""), ":1\""));
        scratch
    }

    fn is_steady(&self, call: &str) -> bool {
        !TIMING_DEPENDENT.contains(&call) && !self.also_timing_dependent.contains(&call)
    }

    /// The lines of a policy that do not depend on timing, each after its table's header.
    fn steady_lines(&self, policy: &str) -> BTreeSet<String> {
        let mut table = "";
        let lines = policy.lines().filter_map(|line| {
            table = if line.starts_with('[') { line } else { table };
            let is_steady = self.is_steady(line.trim_matches([' ', '"', ',']));
            (is_steady && !self.unsteady_tables.iter().any(|name| table.contains(name)))
                .then(|| format!("{table} {line}"))
        });
        lines.collect()
    }

    fn all_recorders_agree(&self) {
        let [ebpf, rootless, strace] = [Recorder::Ebpf, Recorder::Rootless, Recorder::Strace]
            .map(|recorder| self.record(recorder));
        let log =
            String::from_utf8_lossy(&fs::read(strace.path("strace.log")).unwrap()).into_owned();
        let traced = log.lines().filter_map(|line| {
            let (name, _) = line.split_once(' ')?.1.trim_start().split_once('(')?;
            name.chars()
                .all(|character| character.is_ascii_alphanumeric() || character == '_')
                .then_some(name)
        });
        let report = ebpf.report("tb.toml");
        let learned =
            report.programs.iter().flat_map(|program| &program.syscalls).map(String::as_str);
        let steady = |calls: Vec<&str>| {
            calls
                .into_iter()
                .filter(|call| self.is_steady(call))
                .map(str::to_owned)
                .collect::<BTreeSet<_>>()
        };
        assert_eq!(steady(learned.collect()), steady(traced.collect()));

        let expected = self.steady_lines(&ebpf.read("tb.toml"));
        for (name, other) in [("rootless", &rootless), ("strace", &strace)] {
            let found = self.steady_lines(&other.read("tb.toml"));
            let (missing, extra): (Vec<_>, Vec<_>) =
                (expected.difference(&found).collect(), found.difference(&expected).collect());
            assert!(
                missing.is_empty() && extra.is_empty(),
                "{name} lacks {missing:#?} and adds {extra:#?}"
            );
        }
    }
}

/// The directories of PATH that any user can search.
fn public_path() -> Vec<PathBuf> {
    let is_public =
        |directory: &Path| directory.metadata().is_ok_and(|metadata| metadata.mode() & 1 != 0);
    let path = std::env::var_os("PATH").unwrap();
    std::env::split_paths(&path).filter(|directory| directory.ancestors().all(is_public)).collect()
}

macro_rules! cases {
    ($($name:ident: $case:expr;)*) => {$(
        mod $name {
            use super::*;
            const CASE: Case = $case;

            #[test]
            fn all_recorders_agree() {
                CASE.all_recorders_agree();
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
        also_timing_dependent: &["exit", "sysinfo"],
        // Its own threads read the cgroup's limits whenever those have gone stale.
        unsteady_tables: &["CompilerThre", "VM Thread"],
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
