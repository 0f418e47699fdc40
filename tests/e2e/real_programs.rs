//! Real programs: recorded in three ways, and then run under what was learned.

use std::{
    collections::BTreeSet,
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    os::unix::fs::MetadataExt,
    path::Path,
    process::Stdio,
    sync::{Mutex, MutexGuard, PoisonError},
};

use crate::support::{
    FIXTURE_SOURCES, Ran, Scratch, TB, UNPRIVILEGED, fixture, succeed, wait_until,
};

/// Calls that come and go between identical runs: locks, memory, signals and sleeps.
const TIMING_DEPENDENT: &str = "clock_nanosleep exit futex getrusage madvise mprotect munmap nanosleep restart_syscall rt_sigreturn sched_yield";

struct Case {
    /// A script that makes what the command needs.
    prepare: &'static str,
    /// `PORT` stands for a free port, which `prepare` has as `$PORT`.
    command: &'static [&'static str],
    /// Loads a server, and then makes it stop.
    client: Option<fn(&Scratch, u16)>,
    /// Calls, and parts of the headers of tables, that depend on timing too. `None` means that the
    /// program is deterministic.
    unsteady: Option<&'static [&'static str]>,
}

const fn plain(prepare: &'static str, command: &'static [&'static str]) -> Case {
    Case { prepare, command, client: None, unsteady: None }
}

const fn threaded(
    prepare: &'static str,
    command: &'static [&'static str],
    unsteady: &'static [&'static str],
) -> Case {
    Case { unsteady: Some(unsteady), ..plain(prepare, command) }
}

pub(crate) fn exchange(port: u16, request: &str) -> String {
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

/// A case, made ready in a directory of its own for a user without privileges.
struct Bench<'a> {
    case: &'a Case,
    scratch: Scratch,
    port: u16,
    tools: Scratch,
}

/// A port that nothing else in these tests asks the kernel for.
pub(crate) fn free_port() -> u16 {
    static NEXT: std::sync::atomic::AtomicU16 = std::sync::atomic::AtomicU16::new(21000);
    let next = || NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
    std::iter::repeat_with(next)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

impl<'a> Bench<'a> {
    fn new(case: &'a Case, port: u16) -> Self {
        let (scratch, tools) = (Scratch::new(), Scratch::new());
        let mut prepare =
            scratch.command(&["sh", "-ec", &format!("{}\nchown -R 1:1 .", case.prepare)]);
        prepare
            .env("SOURCES", format!("{FIXTURE_SOURCES}/real"))
            .env("BUILT", fixture(""))
            .env("PORT", port.to_string());
        succeed(prepare.env("GOCACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/go")));
        tools.share(TB);
        Self { case, scratch, port, tools }
    }

    /// Runs the command after `wrapper`, in which `tb` is a copy that any user can reach.
    fn run(&self, wrapper: &[&str]) -> Ran {
        let is_public =
            |directory: &Path| directory.metadata().is_ok_and(|metadata| metadata.mode() & 1 != 0);
        let path = std::env::var_os("PATH").unwrap();
        let public =
            std::env::split_paths(&path).filter(|directory| directory.ancestors().all(is_public));
        let mut command = self.scratch.command(wrapper);
        command.env(
            "PATH",
            std::env::join_paths(public.chain([self.tools.root().to_owned()])).unwrap(),
        );
        // A commit's name, and so the paths that git makes, depend on its time.
        command.envs(
            ["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"].map(|name| (name, "2020-01-01T00:00:00Z")),
        );
        // As sudo and a login would set them.
        command.envs([
            ("SUDO_UID", "1"),
            ("HOME", "/usr/sbin"),
            ("USER", "daemon"),
            ("LOGNAME", "daemon"),
            ("SHELL", "/usr/sbin/nologin"),
        ]);
        command.args(
            self.case.command.iter().map(|word| word.replace("PORT", &self.port.to_string())),
        );
        let mut running = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        if let Some(client) = self.case.client {
            let mut has_ended = || running.try_wait().unwrap().is_some();
            wait_until("the server listens", || {
                has_ended() || TcpStream::connect(("127.0.0.1", self.port)).is_ok()
            });
            if !has_ended() {
                client(&self.scratch, self.port);
            }
        }
        Ran::from(running.wait_with_output().unwrap()).expect(0)
    }

    fn run_unprivileged(&self, wrapper: &[&str]) -> Ran {
        self.run(&[&UNPRIVILEGED, wrapper].concat())
    }

    fn is_steady(&self, call: &str) -> bool {
        let name = call.split('(').next().unwrap();
        !TIMING_DEPENDENT
            .split(' ')
            .chain(self.case.unsteady.unwrap_or_default().iter().copied())
            .any(|known| known == name)
    }

    fn is_steady_table(&self, header: &str) -> bool {
        !self.case.unsteady.unwrap_or_default().iter().any(|name| header.contains(name))
    }

    fn syscalls_and_promises(&self) -> BTreeSet<String> {
        let report = self.scratch.report("tb.toml");
        let each = report.programs.iter().flat_map(|program| {
            let threads = program
                .promises()
                .into_iter()
                .filter(|row| self.is_steady_table(&format!("threads.{row}")));
            let calls = program.syscalls.iter().filter(|call| self.is_steady(call)).cloned();
            calls
                .chain(program.pledge.clone())
                .chain(threads)
                .map(|word| format!("{} {word}", program.path))
        });
        each.collect()
    }

    /// The lines of the policy that do not depend on timing, each after its table's header.
    fn steady_lines(&self) -> BTreeSet<String> {
        let (policy, mut table) = (self.scratch.read("tb.toml"), "");
        let lines = policy.lines().filter_map(|line| {
            table = if line.starts_with('[') { line } else { table };
            (self.is_steady(line.trim_matches([' ', '"', ','])) && self.is_steady_table(table))
                .then(|| format!("{table} {line}"))
        });
        lines.collect()
    }
}

#[track_caller]
fn assert_same_lines(expected: &BTreeSet<String>, found: &BTreeSet<String>) {
    let (missing, extra): (Vec<_>, Vec<_>) =
        (expected.difference(found).collect(), found.difference(expected).collect());
    assert!(missing.is_empty() && extra.is_empty(), "it lacks {missing:#?} and adds {extra:#?}");
}

impl Case {
    /// A user's JVMs look at each other's files in /tmp, which shows in their calls.
    fn alone(&self) -> Option<MutexGuard<'static, ()>> {
        static JVM: Mutex<()> = Mutex::new(());
        (self.command[0] == "java").then(|| JVM.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn all_recorders_agree(&self) {
        let _alone = self.alone();
        let port = free_port();
        let [ebpf, rootless, strace] = [(); 3].map(|()| Bench::new(self, port));
        ebpf.run(&[TB, "learn", "--backend", "ebpf", "--save-trace", "run.trace", "--"]);
        rootless.run_unprivileged(&["tb", "learn", "--"]);
        strace.run_unprivileged(&["strace", "-f", "-y", "-o", "strace.log"]);
        succeed(
            strace.scratch.command(&[TB, "learn", "--from", "strace.log"]).env("HOME", "/usr/sbin"),
        );

        let log = String::from_utf8_lossy(&fs::read(strace.scratch.path("strace.log")).unwrap())
            .into_owned();
        let traced = log.lines().filter_map(|line| {
            let (name, _) = line.split_once(' ')?.1.trim_start().split_once('(')?;
            name.chars()
                .all(|character| character.is_ascii_alphanumeric() || character == '_')
                .then_some(name)
        });
        let report = ebpf.scratch.report("tb.toml");
        let learned =
            report.programs.iter().flat_map(|program| &program.syscalls).map(String::as_str);
        let is_steady = |call: &&str| ebpf.is_steady(call);
        assert_eq!(
            learned.filter(is_steady).collect::<BTreeSet<_>>(),
            traced.filter(is_steady).collect()
        );
        assert!(report.programs.iter().all(|program| program.implied_syscalls.len() <= 25));

        assert_same_lines(&ebpf.steady_lines(), &rootless.steady_lines());
        assert_eq!(strace.syscalls_and_promises(), ebpf.syscalls_and_promises());
        ebpf.scratch.tb(&["learn", "-p", "replayed.toml", "--from", "run.trace"]).expect(0);
        assert_eq!(ebpf.scratch.read("replayed.toml"), ebpf.scratch.read("tb.toml"));
    }

    fn runs_under_its_policy(&self) {
        let _alone = self.alone();
        let learn = |bench: &Bench| (0..3).for_each(|_| drop(bench.run(&[TB, "learn", "--"])));
        let bench = Bench::new(self, free_port());
        learn(&bench);
        if self.unsteady.is_none() {
            let twin = Bench::new(self, bench.port);
            learn(&twin);
            assert_same_lines(&bench.steady_lines(), &twin.steady_lines());
            assert_eq!(twin.scratch.read("tb.toml"), bench.scratch.read("tb.toml"));
        }
        let bare = bench.run_unprivileged(&[]);
        for _ in 0..20 {
            let enforced = bench.run_unprivileged(&["tb", "run", "--"]);
            assert_eq!(enforced.stderr, bare.stderr);
            assert!(self.client.is_some() || enforced.stdout == bare.stdout, "{}", enforced.stdout);
        }
        bench.run_unprivileged(&["tb", "run", "--as", "seccomp", "--"]);
        if self.unsteady.is_none() || self.command[0] == "java" {
            bench.run_unprivileged(&["tb", "run", "--as", "threadbox", "--"]);
        }
        bench
            .run_unprivileged(&["tb", "run", "--complain", "--"])
            .says("nothing would have been refused");
        if !bench.scratch.read("tb.toml").contains("beyond_pledge") {
            bench.run_unprivileged(&["tb", "run", "--as", "pledge", "--"]);
        }
    }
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

            #[test]
            fn runs_under_its_policy() {
                CASE.runs_under_its_policy();
            }
        }
    )*};
}

const TREE: &str = "mkdir -p a/b; cp input.txt a/b";

cases! {
    ls: plain("", &["ls", "-l", "/usr"]);
    id: plain("", &["id"]);
    cp: plain(TREE, &["cp", "-a", "a", "copy"]);
    find: plain("", &["find", "/usr/include/linux", "-name", "*.h", "-size", "+100k"]);
    grep: plain(TREE, &["grep", "-r", "pear", "a"]);
    sed: plain("", &["sed", "-i", "s/pear/plum/", "input.txt"]);
    sort: plain("", &["sort", "-o", "sorted", "input.txt"]);
    awk: plain("", &["awk", "{ print length }", "input.txt"]);
    sha256sum: plain("", &["sha256sum", "input.txt"]);
    xz: plain("", &["xz", "-T1", "-kf", "input.txt"]);
    tar: plain(TREE, &["tar", "czf", "a.tgz", "a"]);
    untar: plain("mkdir -p a/b out; cp input.txt a/b; ln -s b a/c; tar cf a.tar a", &["tar", "xf", "a.tar", "-C", "out"]);
    perl: plain("", &["perl", "-MDigest::SHA=sha1_hex", "-ne", "print sha1_hex($_)", "input.txt"]);
    pipeline: plain("", &["sh", "-c", "cat input.txt | sort | uniq -c | wc -l"]);
    sqlite3: plain("", &["sqlite3", "db", "create table if not exists t(a); insert into t values (1); select min(a) from t"]);
    git: plain("git init -q; git add input.txt", &["git", "-c", "user.name=A", "-c", "user.email=a@example.org", "commit", "--allow-empty", "-qm", "Next"]);
    gcc: plain("cp $SOURCES/../threads.c $SOURCES/../common.h .", &["gcc", "-O2", "-pthread", "-o", "app", "threads.c"]);
    make: threaded("cp $SOURCES/../Makefile $SOURCES/../common.h $SOURCES/../threads.c .", &["make", "-sB", "-j2", "OUT=."], &["pselect6", "make\"]"]);
    python: threaded("cp $SOURCES/threads.py .", &["/usr/bin/python3", "threads.py"], &[]);
    static_binary: threaded("cp $BUILT/threads-static app", &["./app"], &[]);
    node: threaded("cp $SOURCES/server.js .", &["node", "server.js"], &["mremap", "threads.unnamed"]);
    // Its own threads read the cgroup's limits whenever those have gone stale.
    java: threaded("javac -d . $SOURCES/Hello.java", &["java", "Hello"], &["sysinfo", "CompilerThre", "VM Thread"]);
    // The scheduler preempts with signals, and polls when it is idle.
    go: threaded("go build -o app $SOURCES/hello.go", &["./app"], &["getpid", "tgkill", "epoll_pwait", "threads.", "capsicum", "descriptors", "app\"]"]);
    redis: Case { client: Some(redis_client), ..threaded("", &["redis-server", "--bind", "127.0.0.1", "--port", "PORT"], &[]) };
    nginx: Case {
        client: Some(nginx_client),
        ..threaded("sed s/PORT/$PORT/ $SOURCES/nginx.conf > nginx.conf", &["/usr/sbin/nginx", "-p", ".", "-e", "error.log", "-c", "nginx.conf"], &[])
    };
}
