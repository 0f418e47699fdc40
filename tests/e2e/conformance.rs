//! What every Threadbox enforcer must do. The expectations are written apart from tb's own table.

use std::{
    io::{BufRead, BufReader, Write},
    os::unix::process::ExitStatusExt,
    process::{Child, Command, Stdio},
};

use crate::support::{Ran, Scratch, UNPRIVILEGED, fixture, run};

const PROMISES: [&str; 7] = ["proc", "rpath", "wpath", "net", "id", "ipc", "threading"];
const NEVER: &str = "never";

/// The promises that each operation of `promises.c` needs.
const NEEDS: &[(&str, &str)] = &[
    ("", "getpid stat name_thread signal_self get_limit widen"),
    ("rpath", "open_read list"),
    ("wpath", "open_write open_both truncate mkdir_rmdir symlink_unlink rename chmod xattr"),
    ("rpath wpath", "open_truncating"),
    ("net", "ipv4 ipv6 netlink bind_open_socket"),
    ("ipc", "unix_socket socketpair send_open_socket write_open_socket shared_memory"),
    ("threading", "thread thread_reads"),
    ("proc", "fork child_reads signal_other set_limit priority ptrace write_memory"),
    ("proc rpath", "exec"),
    ("proc rpath wpath", "exec_writes"),
    ("id", "setuid setgid setpgid"),
    (NEVER, "mount namespace user_namespace bpf io_uring"),
    ("", "compat_getpid"),
    ("net", "compat_socket"),
];

#[derive(Clone, Copy, PartialEq)]
#[allow(dead_code, reason = "each test binary uses one")]
pub(crate) enum Enforcer {
    Lsm,
    Seccomp,
    /// Seccomp, after `sandbox_ps`.
    Supervisor,
}

fn expected(enforcer: Enforcer, operation: &str, needs: &str, held: &[&str]) -> &'static str {
    let is_allowed = match operation {
        "io_uring" => return "failed",
        // For this user, and in the guests' chroot, the kernel refuses before it asks an LSM.
        "namespace" | "user_namespace" if enforcer == Enforcer::Lsm => return "failed",
        _ if enforcer == Enforcer::Lsm => None,
        // What seccomp cannot see, as the book lists it.
        "write_open_socket" => Some(true),
        "send_open_socket" | "bind_open_socket" => {
            Some(held.contains(&"net") || held.contains(&"ipc"))
        }
        "compat_getpid" | "compat_socket" => Some(false),
        _ => None,
    };
    let has_all = || needs.split_whitespace().all(|need| held.contains(&need));
    if is_allowed.unwrap_or_else(has_all) { "done" } else { "killed" }
}

/// `promises.c`, where a user without privileges can run it.
pub(crate) struct Sample(pub(crate) Scratch, pub(crate) String);

impl Sample {
    pub(crate) fn new() -> Self {
        let scratch = Scratch::new();
        let program = scratch.share(&fixture("promises"));
        Self(scratch, program)
    }

    fn command(&self, arguments: &[&str]) -> Command {
        self.0.command(&[&UNPRIVILEGED[..], &[&self.1], arguments].concat())
    }

    pub(crate) fn run(&self, arguments: &[&str]) -> Ran {
        run(&mut self.command(arguments))
    }

    pub(crate) fn start(&self, arguments: &[&str]) -> Child {
        self.command(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
    }

    /// Tries each operation with each promise alone, with all but each, and with just what it needs.
    pub(crate) fn conforms(&self, enforcer: Enforcer) {
        let mut cases = Vec::new();
        for &(needs, operations) in NEEDS {
            let mut sets = vec![vec![], PROMISES.to_vec()];
            sets.push(needs.split_whitespace().filter(|&need| need != NEVER).collect());
            for promise in PROMISES {
                sets.extend([
                    vec![promise],
                    PROMISES.into_iter().filter(|&other| other != promise).collect(),
                ]);
            }
            for operation in operations.split_whitespace() {
                cases.extend(sets.iter().map(|held| {
                    (
                        format!("{operation} {}", held.join(" ")),
                        expected(enforcer, operation, needs, held),
                    )
                }));
            }
        }
        let mut table = self.start(if enforcer == Enforcer::Supervisor {
            &["prepared", "table"]
        } else {
            &["table"]
        });
        let (mut input, mut output) =
            (table.stdin.take().unwrap(), BufReader::new(table.stdout.take().unwrap()).lines());
        let mut wrong = Vec::new();
        for (case, expected) in cases {
            writeln!(input, "{case}").unwrap();
            let outcome = output.next().unwrap().unwrap();
            if outcome != expected {
                wrong.push(format!("{case}: {outcome}, not {expected}"));
            }
            let _ = std::fs::remove_dir(self.0.path("made"));
        }
        drop(input);
        assert!(table.wait().unwrap().success() && wrong.is_empty(), "{wrong:#?}");
    }

    /// `look_for_leaks` gets the process's id when all those threads have ended.
    pub(crate) fn holds_with_many_threads(
        &self,
        [mode, count]: [&str; 2],
        promises: &str,
        look_for_leaks: impl Fn(u32),
    ) {
        let mut many = self.start(&[mode, count, promises]);
        let said = BufReader::new(many.stdout.take().unwrap()).lines().next().map(Result::unwrap);
        assert_eq!(said.as_deref(), Some("joined"), "{mode} {promises}");
        look_for_leaks(many.id());
        drop(many.stdin.take());
        assert_eq!(many.wait().unwrap().signal(), Some(nix::sys::signal::SIGKILL as i32));
    }
}

/// `tb watch` leaves Threadbox on, whoever enforces it, and lists what it kills or complains of.
pub(crate) fn watching_lifts_nothing(scratch: &Scratch) {
    let program = fixture("promises");
    let watch = |arguments: &[&str]| {
        let ran = scratch.tb(&[
            &["watch", "--backend", scratch.1, "--json", "-o", "events", "--", &program],
            arguments,
        ]
        .concat());
        let lines = scratch.read("events");
        let events =
            lines.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
        let faults = events.filter_map(|event| {
            Some(format!("{} {}", event["thread"].as_str()?, event["violation"].as_str()?))
        });
        (ran.code, faults.collect::<Vec<_>>())
    };
    for (held, operation) in [("rpath", "open_read"), ("threading", "thread_reads")] {
        assert_eq!(watch(&["do", held, operation]), (0, Vec::new()), "{held}");
    }
    for (held, operation, lacking) in [
        ("rpath", "ipv4", "net"),
        ("threading", "ipv4", "net"),
        ("threading", "open_read", "rpath"),
    ] {
        let (code, faults) = watch(&["do", held, operation]);
        assert!(code > 128, "{held} {operation}: {code}");
        assert_eq!(
            faults.last(),
            Some(&format!("worker killed: lacks {lacking}")),
            "{held} {operation}"
        );
    }
    let (code, faults) = watch(&["complain", "open_read"]);
    assert!(code == 0 && faults.contains(&"worker complaint: rpath".to_owned()), "{faults:?}");
}
