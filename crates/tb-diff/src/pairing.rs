//! Which program and thread of one policy is which of the other.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use tb_learn::seccomp::Plan;
use tb_policy::{PathPattern, Policy, Program, Promise, Rule, Variables};

#[derive(Clone, Default)]
pub(crate) struct Partner<'a> {
    /// The other side's name for the program.
    pub(crate) program: Option<&'a PathPattern>,
    /// The other side's names for the threads that were renamed.
    pub(crate) threads: BTreeMap<&'a str, &'a str>,
}

/// For each side's programs, by name, their partners on the other.
pub(crate) struct Pairing<'a> {
    pub(crate) of_old: BTreeMap<&'a PathPattern, Partner<'a>>,
    pub(crate) of_new: BTreeMap<&'a PathPattern, Partner<'a>>,
}

/// A launched program that `old` lacks is another build of one that `old` launched and `new` lacks,
/// as it is for `tb run`: the one with its file name, or else the only one.
fn rebuilt<'a>(old: &'a Policy, new: &Policy, path: &PathPattern) -> Option<&'a PathPattern> {
    let is_gone =
        |it: &&PathPattern| old.programs.contains_key(*it) && !new.programs.contains_key(*it);
    let mut gone = old.launched.iter().filter(is_gone);
    let is_alone = old.launched.len() == 1 && new.launched.len() == 1;
    let is_it = |it: &&PathPattern| {
        is_alone || PathPattern::spelling_covers(it.file_name(), path.file_name())
    };
    new.launched.contains(path).then(|| gone.find(is_it))?
}

/// All that a thread may do, less what it takes to name itself.
fn abilities<'a>(program: &'a Program, name: &str) -> (&'a BTreeSet<Promise>, BTreeSet<Rule>) {
    let thread = &program.threads[name];
    let mut rules =
        crate::held::rules_of(&Plan::for_thread_among(&thread.syscalls, &<_>::default()));
    rules.remove(&Rule::spelled("prctl(PR_SET_NAME)"));
    (&thread.threadbox, rules)
}

/// Each thread that only `new` has, with one that only `old` has and that may do just the same.
fn renamed<'a>(old: &'a Program, new: &'a Program) -> Vec<(&'a str, &'a str)> {
    let only_in = |program: &'a Program, other: &'a Program| {
        program.threads.keys().filter(|name| !other.threads.contains_key(*name)).map(String::as_str)
    };
    let mut gone = BTreeMap::<_, VecDeque<_>>::new();
    only_in(old, new)
        .for_each(|name| gone.entry(abilities(old, name)).or_default().push_back(name));
    only_in(new, old)
        .filter_map(|name| Some((gone.get_mut(&abilities(new, name))?.pop_front()?, name)))
        .collect()
}

impl<'a> Pairing<'a> {
    /// `variables` are those of the run behind `new`, which may spell the same file otherwise.
    pub(crate) fn new(old: &'a Policy, new: &'a Policy, variables: &Variables) -> Self {
        let places: BTreeMap<_, _> =
            old.programs.keys().filter_map(|it| Some((variables.expand(it)?, it))).collect();
        let unpaired = |policy: &'a Policy| {
            policy.programs.keys().map(|it| (it, Partner::default())).collect()
        };
        let mut pairing = Self { of_old: unpaired(old), of_new: unpaired(new) };
        for (path, program) in &new.programs {
            let same_file = || places.get(&variables.expand(path)?).copied();
            let known = old.program_for(path).map(|(known, _)| known).or_else(same_file);
            let Some(before) = known.or_else(|| rebuilt(old, new, path)) else { continue };
            let threads = renamed(&old.programs[before], program);
            let backwards = threads.iter().map(|&(was, is)| (is, was)).collect();
            pairing.of_new.insert(path, Partner { program: Some(before), threads: backwards });
            // One entry with a `*` can stand for several, and its own name is its best partner.
            if before == path || pairing.of_old[before].program.is_none() {
                let threads = threads.into_iter().collect();
                pairing.of_old.insert(before, Partner { program: Some(path), threads });
            }
        }
        pairing
    }
}
