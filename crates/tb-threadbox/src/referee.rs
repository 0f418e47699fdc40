//! Holds declared threads to their promises, for whoever has the seccomp listener.

use std::{ffi::OsStr, fs::File, os::unix::ffi::OsStrExt, path::Path, sync::LazyLock};

use foldhash::HashMap;
use nix::time::{ClockId, clock_gettime};
use tb_abi::{
    promise::Promises,
    threadbox::{Label, OPTION, Word, answer},
};
use tb_learn::threadbox::Demand;
use tb_policy::{
    event::Operation,
    filter::{NO_SUCH_CALL, NOTIFY, Verdicts},
};
use tb_supervisor::{
    Call, Task, Verdict,
    proc::{self, TaskStatus},
};

use crate::{
    filters::{NSCD_SOCKET, supervised},
    notice::Notice,
};

#[derive(Clone, Copy, Default)]
struct Sandbox {
    label: Label,
    /// `None` while only parts of its label have come.
    word: Option<Word>,
    logged: Promises,
    /// In clock ticks since boot. A task that started later has only been given the same id.
    since: u64,
}

pub struct Referee {
    answer: i32,
    threads: HashMap<Task, Sandbox>,
    /// By process: the thread that is in an exec, after which it will have the process's id.
    execs: HashMap<Task, Task>,
    sweep_at: usize,
}

fn ticks_since_boot() -> u64 {
    clock_gettime(ClockId::CLOCK_BOOTTIME)
        .map_or(u64::MAX, |now| (std::time::Duration::from(now).as_millis() / 10) as u64)
}

fn exists(task: Task) -> bool {
    // SAFETY: the call takes no pointers, and signal 0 is not sent.
    unsafe {
        libc::syscall(libc::SYS_tkill, task, 0) == 0 || nix::Error::last() != nix::Error::ESRCH
    }
}

pub fn demand(call: &Call) -> Demand {
    let is_caller = |id| TaskStatus::of(call.task).has_own_id(id);
    Demand::of(&Operation::from_registers(call.syscall, call.arguments, is_caller))
}

/// The verdict on a call that lacks a promise, if it is one that libc makes by itself.
pub fn exemption(call: &Call) -> Option<Verdict> {
    let refused = Verdict::Fail(libc::EACCES);
    match call.syscall.native_name() {
        "socket" => NSCD_SOCKET
            .iter()
            .all(|test| test.holds(call.arguments[usize::from(test.argument)] as u32))
            .then_some(refused),
        "openat" => {
            let text = proc::read_string(call.task, call.arguments[1], 256).ok()?;
            let path = Some(Path::new(OsStr::from_bytes(&text)))
                .filter(|path| tb_learn::is_exempt(path))?;
            // To name a thread, the caller gets that one file, which is opened here by its number.
            let thread = path
                .to_str()?
                .strip_prefix("/proc/self/task/")
                .and_then(|rest| rest.strip_suffix("/comm")?.parse::<Task>().ok());
            let opened = thread.and_then(|thread| {
                File::options()
                    .read(true)
                    .write(true)
                    .open(format!("/proc/{}/task/{thread}/comm", call.task))
                    .ok()
            });
            Some(opened.map_or(refused, |file| Verdict::Opened {
                file: file.into(),
                closes_on_exec: true,
            }))
        }
        _ => None,
    }
}

impl Referee {
    /// `answer` is the errno with which it accepts a declaration.
    pub fn new(answer: i32) -> Self {
        Self { answer, threads: HashMap::default(), execs: HashMap::default(), sweep_at: 0 }
    }

    fn is_stale(task: Task, sandbox: &Sandbox) -> bool {
        proc::stat_field(task, proc::START_TIME).is_some_and(|start| start > sandbox.since)
    }

    /// Threads that end with their process say nothing, so now and then the dead are looked for.
    fn sweep(&mut self) {
        if self.threads.len() + self.execs.len() >= self.sweep_at {
            self.execs.retain(|&process, _| exists(process));
            self.threads.retain(|&task, _| {
                exists(task) || self.execs.values().any(|&thread| thread == task)
            });
            self.sweep_at = 2 * (self.threads.len() + self.execs.len()) + 64;
        }
    }

    fn declare(&mut self, call: &Call) -> i32 {
        self.sweep();
        if self.threads.get(&call.task).is_some_and(|known| Self::is_stale(call.task, known)) {
            self.threads.remove(&call.task);
        }
        let sandbox = self.threads.entry(call.task).or_default();
        if sandbox.word.is_some() {
            return answer::ALREADY_DECLARED;
        }
        let word = Word(call.arguments[1] as u32);
        sandbox.label.0[word.part()] = [2, 3, 4].map(|index| call.arguments[index]);
        (sandbox.word, sandbox.since) = ((!word.continues()).then_some(word), ticks_since_boot());
        self.answer
    }

    fn follow_ids(&mut self, call: &Call) {
        if let Some(&former) = self.execs.get(&call.task).filter(|&&former| !exists(former)) {
            self.execs.remove(&call.task);
            self.threads.remove(&call.task);
            let moved = self.threads.remove(&former);
            self.threads.extend(moved.map(|sandbox| (call.task, sandbox)));
        }
        // A thread that makes another call, if only `exit`, is not in an exec.
        self.execs.retain(|_, thread| *thread != call.task);
        match call.syscall.native_name() {
            "exit" => drop(self.threads.remove(&call.task)),
            "execve" | "execveat" => {
                let process = TaskStatus::of(call.task)
                    .number("Tgid")
                    .filter(|&process| process != call.task);
                self.execs.extend(process.map(|process| (process, call.task)));
            }
            _ => {}
        }
    }

    /// As [`Self::rule`], for a listener that gets every call and so must do the filter's part too.
    pub fn rule_on_any(&mut self, call: &Call) -> (Verdict, Option<Notice>) {
        static FILTER: LazyLock<Verdicts> = LazyLock::new(|| supervised(Promises::NONE));
        match FILTER.verdict(call.syscall, call.arguments) {
            NOTIFY => self.rule(call),
            NO_SUCH_CALL if self.threads.get(&call.task).is_some_and(|it| it.word.is_some()) => {
                (Verdict::Fail(libc::ENOSYS), None)
            }
            _ => (Verdict::Continue, None),
        }
    }

    /// The verdict on a call, and what to say about it.
    pub fn rule(&mut self, call: &Call) -> (Verdict, Option<Notice>) {
        self.follow_ids(call);
        if call.syscall.number() == libc::SYS_prctl as u32
            && !call.syscall.is_compat()
            && call.arguments[0] as u32 == OPTION
        {
            return (Verdict::Fail(self.declare(call)), None);
        }
        let Some((word, sandbox)) =
            self.threads.get_mut(&call.task).and_then(|sandbox| Some((sandbox.word?, sandbox)))
        else {
            return (Verdict::Continue, None);
        };
        let excused = if word.complains() { sandbox.logged } else { word.promises() };
        let promises = demand(call).used(word.promises().with(sandbox.logged)).without(excused);
        if promises == Promises::NONE || Self::is_stale(call.task, sandbox) {
            return (Verdict::Continue, None);
        }
        let notice = Notice {
            promises,
            label: sandbox.label,
            call: call.syscall,
            is_violation: !word.complains(),
        };
        match (exemption(call), word.complains()) {
            (Some(_), true) => (Verdict::Continue, None),
            (Some(verdict), false) => (verdict, None),
            (None, true) => {
                sandbox.logged = sandbox.logged.with(promises);
                (Verdict::Continue, Some(notice))
            }
            (None, false) => (Verdict::Kill, Some(notice)),
        }
    }
}
