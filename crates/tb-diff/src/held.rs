//! "Does this program's policy already allow that?"

use std::collections::{BTreeMap, BTreeSet};

use tb_learn::seccomp::{Plan, stand_in};
use tb_policy::{
    Access, PathPattern, Program, Right, Rule,
    grant::{Grant, PathIndex, Starred},
};

use crate::arguments::{Arguments, Pattern};

/// Whether the rules allow all that `wanted` does, one alone or several together.
pub(crate) fn allows(rules: &BTreeSet<Rule>, wanted: Rule) -> bool {
    if rules.contains(&wanted) || rules.contains(&wanted.call.into()) {
        return true;
    }
    let of_call = rules.range(Rule::from(wanted.call)..).take_while(|it| it.call == wanted.call);
    let held = Arguments::any_of(of_call.copied().map(Pattern::allowed_by));
    held.covers(&Arguments::any_of([Pattern::allowed_by(wanted)])).unwrap_or(false)
}

pub(crate) fn rules_of(plan: &Plan) -> BTreeSet<Rule> {
    plan.allowed().map(|(rule, _)| rule).collect()
}

pub(crate) fn thread_plans(program: &Program) -> BTreeMap<&str, Plan> {
    let calls = program.syscalls();
    let plans = program.threads.iter();
    plans.map(|(name, it)| (&**name, Plan::for_thread_among(&it.syscalls, &calls))).collect()
}

pub(crate) struct Held<'a> {
    program: &'a Program,
    paths: PathIndex<'a>,
    runtime_paths: PathIndex<'a>,
    descriptors: Starred<'a, &'a BTreeSet<Right>>,
    /// What its filters allow: one applied from outside, its own, and each thread's.
    outside: BTreeSet<Rule>,
    own: BTreeSet<Rule>,
    threads: Option<BTreeMap<&'a str, BTreeSet<Rule>>>,
    is_run: bool,
}

impl<'a> Held<'a> {
    pub(crate) fn new(program: &'a Program, by_thread: bool, is_run: bool) -> Self {
        let threads = by_thread.then(|| {
            thread_plans(program).iter().map(|(&name, plan)| (name, rules_of(plan))).collect()
        });
        let mut own = rules_of(&Plan::for_thread_among(&program.own_rules(), &<_>::default()));
        own.extend(crate::run::fallbacks(&own).filter(|_| is_run).collect::<Vec<_>>());
        Self {
            program,
            paths: PathIndex::new(&program.paths),
            runtime_paths: PathIndex::new(&program.runtime.paths),
            descriptors: Starred::new(program.descriptors.iter().map(|(name, it)| (&**name, it))),
            outside: rules_of(&Plan::new(program.rules())),
            own,
            threads,
            is_run,
        }
    }

    fn has_path(&self, path: &PathPattern, access: Access) -> bool {
        self.paths.covers(path, access) || self.runtime_paths.covers(path, access)
    }

    fn has_right(&self, name: &str, right: Right) -> bool {
        let starred = self.descriptors.around(name).map(|(_, rights)| *rights);
        let mut entries = self.program.descriptors.get(name).into_iter().chain(starred).peekable();
        if entries.peek().is_none() {
            // No right of such a file is limited, so its path speaks for it.
            let path = PathPattern::from_spelling(name);
            return [Access::List, Access::Write].into_iter().any(|it| self.has_path(&path, it));
        }
        let is_ioctl = right > Right::AnyIoctl;
        entries.any(|it| it.contains(&right) || (is_ioctl && it.contains(&Right::AnyIoctl)))
    }

    pub(crate) fn covers(&self, grant: Grant) -> bool {
        let permits = |rules, rule| allows(rules, stand_in(rule).unwrap_or(rule));
        match grant {
            Grant::Pledge(promise) => self.program.pledge.contains(&promise),
            Grant::Network(endpoint) => self.program.covers_endpoint(endpoint),
            // Whether a file is libc's or the program's own can differ between runs.
            Grant::Path(path, access) if !self.is_run => self.paths.covers(path, access),
            Grant::Path(path, access) | Grant::RuntimePath(path, access) => {
                self.has_path(path, access)
            }
            Grant::Right(name, right) => self.has_right(name, right),
            Grant::Promise(name, promise) => {
                self.program.threads.get(name).is_some_and(|it| it.threadbox.contains(&promise))
            }
            Grant::Syscall(name, rule) => match &self.threads {
                Some(threads) => threads.get(name).is_some_and(|rules| permits(rules, rule)),
                None => permits(&self.own, rule),
            },
            Grant::RuntimeSyscall(rule) => permits(&self.outside, rule),
        }
    }
}
