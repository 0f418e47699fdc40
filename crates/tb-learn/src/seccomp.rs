//! From the calls that were seen to all that a filter must say.

use std::{collections::BTreeSet, sync::LazyLock};

use tb_policy::{
    Program, Rule, Syscall,
    filter::{ALLOW, Test, Verdicts, fail},
    grant::allows,
};

/// Rules, the calls of which one must have been seen (if any), and the reason.
#[rustfmt::skip]
const IMPLIED: &[(&str, &str, &str)] = &[
    ("exit_group", "", "any process may end"),
    ("exit", "clone clone3", "any thread may end"),
    ("restart_syscall", "", "the kernel makes it when a sleep is stopped and resumed"),
    ("rt_sigreturn", "rt_sigaction", "a signal handler ends with it, on any thread"),
    ("clock_gettime gettimeofday", "", "the vDSO falls back to it on some hosts"),
    ("write writev", "", "errors are reported with it, and stdio picks one by the kind of stream"),
    ("getpid gettid rt_sigaction rt_sigprocmask tgkill(SIGABRT)", "", "abort needs it, and a crash should show as one"),
    ("brk mmap(data) mremap munmap", "", "the allocator needs it on larger input"),
    ("futex", "", "locks need it under contention, and libc does in some locales"),
    ("madvise mprotect(data) sched_yield", "clone clone3", "threads need it, depending on timing"),
    ("ioctl(TCGETS) ioctl(TIOCGWINSZ) lseek", "fstat newfstatat statx ioctl", "streams are probed by what they are"),
    ("fcntl(F_GETFL)", "fcntl ioctl", "streams are probed by what they are"),
    ("fcntl(F_SETFL) ioctl(FIONBIO)", "epoll_ctl", "an event loop makes a stream that is a pipe non-blocking"),
    ("epoll_pwait", "epoll_ctl", "Go polls only when its threads happen to be idle"),
    ("clock_nanosleep getrusage sysinfo", "clock_getres", "a JVM's own threads need it, depending on timing"),
    ("kill(probe)", "clock_getres", "a JVM asks whether the one that left performance data still runs"),
    ("read", "copy_file_range sendfile splice", "copying falls back to it when a stream is of another kind"),
];

/// What stands in for a call whose flags no filter can see.
const CLONE3: [(&str, &str); 2] =
    [("clone3(thread)", "clone(thread)"), ("clone3(process)", "clone(process)")];

/// The `clone` that a filter allows in place of a `clone3`.
pub fn stand_in(rule: Rule) -> Option<Rule> {
    static PAIRS: LazyLock<[(Rule, Rule); 2]> =
        LazyLock::new(|| CLONE3.map(|(new, old)| (Rule::spelled(new), Rule::spelled(old))));
    PAIRS.iter().find(|(new, _)| *new == rule).map(|&(_, old)| old)
}

/// Calls that programs try and can do without, so they fail and do not stop the program.
#[rustfmt::skip]
const REFUSED: &[(&str, i32, &str)] = &[
    ("clone3 openat2 faccessat2 statx close_range fchmodat2 renameat2 epoll_pwait2 futex_waitv preadv2 pwritev2 \
      copy_file_range pidfd_open io_uring_setup rseq getrandom membarrier map_shadow_stack mseal cachestat",
        libc::ENOSYS, "callers fall back to an older call"),
    ("fadvise64", libc::ENOSYS, "it is only advice"),
    ("ioctl(TIOCGPTN) ioctl(TIOCGPGRP) ioctl(TCGETS2)", libc::ENOTTY, "it only asks about a terminal"),
    ("ioctl(TCSETS)", libc::EPERM, "Node puts a terminal's settings back at exit, even if it changed none"),
    ("ioctl(FICLONE)", libc::EOPNOTSUPP, "cp falls back to copying"),
];

/// Opens that a runtime makes now and then and survives: the flags' mask and value, and the reason.
const REFUSED_OPENS: &[(i32, i32, &str)] = &[
    (!libc::O_LARGEFILE, libc::O_RDONLY | libc::O_CLOEXEC, "libc reads settings, and has defaults"),
    (
        libc::O_NOCTTY | libc::O_CREAT | libc::O_TRUNC,
        libc::O_NOCTTY,
        "libuv reopens a terminal, or uses the one it has",
    ),
];

/// Those of the refused calls for which a program makes no other.
pub const DISPENSABLE: &str =
    "rseq getrandom membarrier fadvise64 ioctl(TIOCGPTN) ioctl(TIOCGPGRP) ioctl(TCGETS2)";

/// Calls that libc makes every thread repeat.
const BROADCAST: &str = "setuid setgid setreuid setregid setresuid setresgid setgroups";

pub struct Refusal {
    pub call: Syscall,
    pub tests: Vec<Test>,
    pub errno: i32,
    pub reason: &'static str,
}

/// What a filter allows, and what it refuses without stopping the program.
pub struct Plan {
    pub observed: BTreeSet<Rule>,
    /// Each with its reason.
    pub implied: Vec<(Rule, &'static str)>,
    /// They apply to what is not allowed.
    pub refusals: Vec<Refusal>,
}

fn rules(names: &str) -> impl Iterator<Item = Rule> {
    names.split_whitespace().map(Rule::spelled)
}

impl Plan {
    pub fn new(mut seen: BTreeSet<Rule>) -> Self {
        let calls: BTreeSet<Syscall> = seen.iter().map(|rule| rule.call).collect();
        let stand_ins = CLONE3
            .into_iter()
            .filter(|(call, _)| seen.remove(&Rule::spelled(call)))
            .collect::<Vec<_>>();
        let is_redundant =
            |rule: &Rule| seen.iter().any(|other| other != rule && other.covers(*rule));
        let observed = seen.iter().copied().filter(|rule| !is_redundant(rule)).collect();
        let mut plan = Self { observed, implied: Vec::new(), refusals: Vec::new() };

        for (_, stand_in) in stand_ins {
            plan.imply(
                stand_in,
                "clone3 gets ENOSYS, as its flags cannot be checked, and libc falls back to this",
            );
        }
        for &(names, after, reason) in IMPLIED {
            if after.is_empty() || rules(after).any(|rule| calls.contains(&rule.call)) {
                plan.imply(names, reason);
            }
        }
        for &(names, errno, reason) in REFUSED {
            plan.refusals.extend(rules(names).map(|rule| Refusal {
                call: rule.call,
                tests: rule.tests(),
                errno,
                reason,
            }));
        }
        for &(mask, value, reason) in REFUSED_OPENS {
            let tests = vec![Test { argument: 2, mask: mask as u32, value: value as u32 }];
            plan.refusals.push(Refusal {
                call: Syscall::named("openat"),
                tests,
                errno: libc::EACCES,
                reason,
            });
        }
        plan
    }

    /// For one thread, which must also be able to do what libc or a signal handler makes it.
    pub fn for_thread(program: &Program, name: &str) -> Self {
        let own = program.threads.get(name).map(|thread| thread.syscalls.clone());
        Self::for_thread_among(&own.unwrap_or_default(), &program.syscalls())
    }

    /// The same, from the thread's rules and all its program's calls.
    pub fn for_thread_among(own: &BTreeSet<Rule>, of_program: &BTreeSet<Syscall>) -> Self {
        let mut plan = Self::new(own.clone());
        plan.imply(
            "exit madvise mprotect(data) sched_yield",
            "threads need it, depending on timing",
        );
        plan.imply("rt_sigreturn", "a signal handler ends with it, on any thread");
        for call in
            BROADCAST.split_whitespace().filter(|call| of_program.contains(&Syscall::named(call)))
        {
            plan.imply(call, "libc makes every thread repeat it");
        }
        plan
    }

    /// Allows more rules, for a reason.
    pub fn imply(&mut self, names: &str, reason: &'static str) {
        for rule in rules(names) {
            if !self.allows(rule) {
                self.implied.push((rule, reason));
            }
        }
        self.implied.sort_unstable();
    }

    pub fn allows(&self, wanted: Rule) -> bool {
        allows(&self.observed, wanted) || self.implied.iter().any(|(rule, _)| rule.covers(wanted))
    }

    /// Whether a program that makes the call gets by under this plan.
    pub fn survives(&self, wanted: Rule) -> bool {
        static EXCUSED: LazyLock<Vec<Rule>> = LazyLock::new(|| rules(DISPENSABLE).collect());
        self.allows(wanted)
            || EXCUSED.contains(&wanted)
            || stand_in(wanted).is_some_and(|older| self.allows(older))
    }

    /// Each allowed rule, with its reason if it is only implied.
    pub fn allowed(&self) -> impl Iterator<Item = (Rule, Option<&'static str>)> {
        self.observed
            .iter()
            .map(|&rule| (rule, None))
            .chain(self.implied.iter().map(|&(rule, reason)| (rule, Some(reason))))
    }

    /// The refusals of calls that are not allowed with any arguments, for formats whose rules must not overlap.
    pub fn separate_refusals(&self) -> impl Iterator<Item = &Refusal> {
        self.refusals.iter().filter(|refusal| {
            let is_apart = |theirs: &Test| {
                refusal.tests.iter().any(|mine| {
                    mine.argument == theirs.argument
                        && (mine.value ^ theirs.value) & mine.mask & theirs.mask != 0
                })
            };
            self.allowed()
                .all(|(rule, _)| rule.call != refusal.call || rule.tests().iter().any(is_apart))
        })
    }

    pub fn verdicts(&self, violation: u32) -> Verdicts {
        let mut verdicts = Verdicts::new(violation);
        verdicts.hide_newer_calls();
        self.allowed().for_each(|(rule, _)| verdicts.add(rule.call, &rule.tests(), ALLOW));
        self.refusals
            .iter()
            .for_each(|refusal| verdicts.add(refusal.call, &refusal.tests, fail(refusal.errno)));
        verdicts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_books_tables_are_these() {
        let words = |names: &str| names.split_whitespace().collect::<Vec<_>>().join(" ");
        let mut page = "# Implied and refused calls\n\nThis page is generated from the tables that every filter is made by.\n\n## Implied\n\n| Rules | If any of these was seen | Because |\n|---|---|---|\n".to_owned();
        for (names, after, reason) in IMPLIED {
            let after = if after.is_empty() { "(always)".to_owned() } else { format!("`{after}`") };
            page += &format!("| `{names}` | {after} | {reason} |\n");
        }
        page += "\n## Refused\n\nUnless they are allowed, these fail and do not stop the program.\n\n| Rules | Errno | Because |\n|---|---|---|\n";
        for &(names, errno, reason) in REFUSED {
            page += &format!(
                "| `{}` | {} | {reason} |\n",
                words(names),
                tb_policy::Errno(errno as u16)
            );
        }
        crate::assert_book_has("seccomp-calls.md", &page);
    }

    #[test]
    fn no_program_gets_more_than_25_implied_calls() {
        // Whatever starts a thread has mapped its stack, and a JVM has done much more.
        let any = "mmap(data) clone3(thread) clone3(process) rt_sigaction fstat fcntl(F_GETFD) epoll_ctl sendfile";
        let jvm = format!("{any} clock_getres brk gettid munmap rt_sigprocmask");
        let [any, jvm] = [any, &jvm].map(|seen| Plan::new(rules(seen).collect()).implied);
        assert!(IMPLIED.iter().all(|(.., reason)| jvm.iter().any(|(_, given)| given == reason)));
        for implied in [any, jvm] {
            assert!(implied.iter().map(|(rule, _)| rule.call).collect::<BTreeSet<_>>().len() <= 25);
        }
    }
}
