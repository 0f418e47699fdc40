//! Which calls a sandbox allows.

use std::collections::BTreeSet;

use tb_learn::{pledge, seccomp::Plan};
use tb_policy::{
    Access, Pledge, Program, Rule, Syscall,
    filter::{ALLOW, NOTIFY, Test, Verdicts, fail},
    grant::allows,
};
use tb_threadbox::filters::{ABSENT, DECLARATION, NSCD_SOCKET};

use crate::Mechanism;

const EXECS: [&str; 2] = ["execve", "execveat"];
const SIGNALS: [&str; 5] = ["kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"];
const OPENS: [&str; 2] = ["open", "openat"];
/// The ways to open a file, for which a broker may or may not be needed.
const OPEN_CASES: [&str; 4] = ["O_RDONLY", "O_WRONLY", "O_RDWR", "O_RDONLY|O_CREAT"];

/// A process may always signal itself, as it does to die of the Ctrl-C that it has caught.
pub(crate) fn is_signal(call: Syscall) -> bool {
    SIGNALS.contains(&call.native_name())
}

pub(crate) fn is_exec(call: Syscall) -> bool {
    EXECS.contains(&call.native_name())
}

pub(crate) struct Calls {
    pub(crate) plan: Plan,
    /// With `--as pledge`. The plan then holds only what the loader and libc need.
    pub(crate) promises: Option<BTreeSet<Pledge>>,
    refuses_opens_softly: bool,
    /// The program declares Threadbox promises, and tb has the only listener that could enforce them.
    pub(crate) has_threadbox: bool,
}

/// A call, tests on it, and whether it is allowed when they hold.
type Case = (Syscall, Vec<Test>, bool);

impl Calls {
    pub(crate) fn new(tree: &Program, mechanism: Mechanism) -> Self {
        let promises = (mechanism == Mechanism::Pledge).then(|| tree.pledge.clone());
        let own = tree.own_rules();
        let mut rules =
            if promises.is_some() { tree.runtime.syscalls.clone() } else { tree.rules() };
        // The loader phase starts with an exec, which is tb's unless a thread makes one too.
        rules.retain(|&rule| !is_exec(rule.call) || (promises.is_none() && allows(&own, rule)));
        let mut plan = Plan::new(rules);
        if promises.is_some() && !tree.runtime.paths.is_empty() {
            plan.imply(
                "openat(O_RDONLY) newfstatat access getdents64",
                "libc reads its own files, which Landlock limits",
            );
        }
        if promises.is_some()
            && tree.runtime.paths.values().any(|held| held.contains(&Access::Write))
        {
            plan.imply("openat(O_RDWR)", "libc names threads through /proc, which Landlock limits");
        }
        let has_threadbox = own
            .iter()
            .any(|rule| rule.call.native_name() == "prctl" && rule.tests() == DECLARATION);
        if has_threadbox {
            plan.imply("prctl(PR_SET_NO_NEW_PRIVS)", "Threadbox sets it");
        }
        if plan.allows(Rule::spelled(&format!("ioctl({})", libc::SECCOMP_IOCTL_NOTIF_RECV))) {
            plan.imply(
                "rt_sigsuspend clock_nanosleep getppid",
                "a tb inside waits with it, depending on timing and on having a listener",
            );
        }
        Self {
            plan,
            promises,
            has_threadbox,
            refuses_opens_softly: mechanism == Mechanism::SeccompAndLandlock,
        }
    }

    /// Makes a violation, and so a question, of what would be refused in the hope that the program
    /// can do without it.
    pub(crate) fn for_asking(mut self) -> Self {
        self.plan.refusals.retain(|refusal| ABSENT.contains(&refusal.call.native_name()));
        Self { refuses_opens_softly: false, ..self }
    }

    pub(crate) fn can_use_tcp(&self) -> bool {
        let is_internet = |family| [libc::AF_INET, libc::AF_INET6].contains(&(family as i32));
        let makes_one = |rule: Rule| {
            rule.call.native_name() == "socket" && rule.family().is_none_or(is_internet)
        };
        let is_stream = |rule: Rule| {
            rule.tests()
                .iter()
                .all(|test| test.argument != 1 || test.holds(libc::SOCK_STREAM as u32))
        };
        self.plan.allowed().any(|(rule, _)| makes_one(rule) && is_stream(rule))
    }

    fn cases(&self) -> Vec<Case> {
        // The supervisor sees that an implied signal goes to the caller's own process. A probe
        // sends none.
        let probe = Rule::spelled("kill(probe)");
        let is_supervised = |rule: Rule| {
            is_signal(rule.call)
                && rule != probe
                && self.plan.observed.iter().all(|seen| seen.call != rule.call)
        };
        let mut cases = Vec::new();
        for (rule, _) in self.plan.allowed().filter(|&(rule, _)| !is_supervised(rule)) {
            let is_any_open = OPENS.contains(&rule.call.native_name()) && !rule.is_narrowed();
            let narrower = OPEN_CASES
                .iter()
                .filter(|_| is_any_open)
                .map(|case| Rule::spelled(&format!("{}({case})", rule.call)));
            cases.extend(narrower.chain([rule]).map(|rule| (rule.call, rule.tests(), true)));
        }
        if let Some(promises) = &self.promises {
            let signals = SIGNALS.into_iter().filter(|_| promises.contains(&Pledge::Proc));
            cases.extend(signals.map(|name| (Syscall::named(name), Vec::new(), true)));
            // OpenBSD truncates only what is opened for writing.
            let truncates_reading = |argument| Test {
                argument,
                mask: (libc::O_ACCMODE | libc::O_TRUNC) as u32,
                value: libc::O_TRUNC as u32,
            };
            cases.extend(OPENS.into_iter().zip(1..).map(|(name, flags)| {
                (Syscall::named(name), vec![truncates_reading(flags)], false)
            }));
            cases.extend(pledge::filter_cases(promises));
        }
        cases
    }

    /// An allowed call that is `brokered` goes to the listener.
    pub(crate) fn verdicts(
        &self,
        brokered: impl Fn((Syscall, &[Test])) -> bool,
        violation: u32,
    ) -> Verdicts {
        let mut verdicts = Verdicts::new(violation);
        verdicts.hide_newer_calls();
        let cases = self.cases();
        let allowed_first = cases.iter().take_while(|(.., is_allowed)| *is_allowed).count();
        let add = |verdicts: &mut Verdicts, cases: &[Case]| {
            for (call, tests, is_allowed) in cases {
                let allowed = if brokered((*call, tests)) { NOTIFY } else { ALLOW };
                verdicts.add(*call, tests, if *is_allowed { allowed } else { violation });
            }
        };
        add(&mut verdicts, &cases[..allowed_first]);
        if self.promises.as_ref().is_some_and(|promises| !promises.contains(&Pledge::Unix)) {
            verdicts.add(Syscall::named("socket"), &NSCD_SOCKET, fail(libc::EACCES));
        }
        add(&mut verdicts, &cases[allowed_first..]);
        self.plan
            .refusals
            .iter()
            .for_each(|refusal| verdicts.add(refusal.call, &refusal.tests, fail(refusal.errno)));
        if violation != NOTIFY {
            // Only a listener can tell whether a process is signalling itself.
            SIGNALS.iter().for_each(|name| verdicts.add_for_each_abi(name, &[], fail(libc::EPERM)));
        }
        if self.refuses_opens_softly {
            // No path is granted for such an open, and a path that is refused gives EACCES.
            OPENS.iter().for_each(|name| verdicts.add_for_each_abi(name, &[], fail(libc::EACCES)));
        }
        verdicts
    }
}
