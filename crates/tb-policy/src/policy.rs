//! The one policy, of which each mechanism's is a view.

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use serde::Deserialize;

use crate::{Access, Endpoint, PathPattern, Pledge, Promise, Restrictions, Right, Rule, Syscall};

pub type Paths = BTreeMap<PathPattern, BTreeSet<Access>>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// Why the recording behind this policy is incomplete, if it is.
    pub incomplete: BTreeSet<String>,
    /// The programs that tb started. The rest were run by them.
    pub launched: BTreeSet<PathPattern>,
    pub restrictions: Restrictions,
    pub programs: BTreeMap<PathPattern, Program>,
}

/// What one executable needs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Program {
    /// It was only ever seen already running, so what it needs to start is not here.
    pub start_up_unseen: bool,
    pub pledge: BTreeSet<Pledge>,
    /// The promises that are still needed once start-up is over, if they are fewer.
    pub pledge_after_start_up: Option<BTreeSet<Pledge>>,
    /// The point from which those hold. Runs can differ on that.
    pub start_up_ends: BTreeSet<String>,
    /// Calls that no pledge promise allows.
    pub beyond_pledge: BTreeSet<String>,
    /// Calls that no Threadbox promise allows.
    pub beyond_threadbox: BTreeSet<String>,
    pub network: BTreeSet<Endpoint>,
    pub paths: Paths,
    pub descriptors: BTreeMap<String, BTreeSet<Right>>,
    pub capsicum: Capsicum,
    pub threads: BTreeMap<String, Thread>,
    pub runtime: Runtime,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Thread {
    pub threadbox: BTreeSet<Promise>,
    pub syscalls: BTreeSet<Rule>,
}

/// When a program can enter capability mode.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Capsicum {
    /// The earliest point for `cap_enter`. Runs can differ on that.
    pub enter: BTreeSet<String>,
    /// Uses of a global namespace that come later, each a verb and its object.
    pub later: BTreeSet<String>,
}

/// What the loader and libc need for themselves. It counts for a sandbox applied from outside,
/// and not for one that the program applies.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Runtime {
    /// Calls made before the executable's entry point.
    pub syscalls: BTreeSet<Rule>,
    pub paths: Paths,
}

fn merge_maps<K: Ord, V>(
    into: &mut BTreeMap<K, V>,
    from: BTreeMap<K, V>,
    merge: impl Fn(&mut V, V),
) {
    if into.is_empty() {
        return *into = from;
    }
    for (key, value) in from {
        match into.entry(key) {
            Entry::Occupied(mut held) => merge(held.get_mut(), value),
            Entry::Vacant(place) => drop(place.insert(value)),
        }
    }
}

impl Policy {
    pub fn is_complete(&self) -> bool {
        self.incomplete.is_empty()
    }

    /// Whether it has restrictions and no programs, and so limits nothing else.
    pub fn only_restricts(&self) -> bool {
        self.programs.is_empty() && self.restrictions != Restrictions::default()
    }

    /// The programs, with the launched ones first.
    pub fn programs_in_order(&self) -> impl Iterator<Item = (&PathPattern, &Program)> {
        let (launched, rest): (Vec<_>, Vec<_>) =
            self.programs.iter().partition(|(path, _)| self.launched.contains(*path));
        launched.into_iter().chain(rest)
    }

    /// The entry for an executable: its own, or one with a `*` that stands for it.
    pub fn program_for(&self, executable: &PathPattern) -> Option<(&PathPattern, &Program)> {
        let starred = || self.programs.iter().find(|(known, _)| known.covers(executable));
        self.programs.get_key_value(executable).or_else(starred)
    }

    /// What the whole tree needs, as if it were one program.
    pub fn tree(&self) -> Program {
        let mut tree = Program::default();
        self.programs.values().for_each(|program| tree.merge(program.clone()));
        tree
    }

    /// Makes this the union of itself and `other`.
    pub fn merge(&mut self, other: Self) {
        self.incomplete.extend(other.incomplete);
        self.launched.extend(other.launched);
        self.restrictions.merge(other.restrictions);
        merge_maps(&mut self.programs, other.programs, Program::merge);
    }
}

impl Program {
    /// The rules of the program's threads, without its loader's.
    pub fn own_rules(&self) -> BTreeSet<Rule> {
        self.threads.values().flat_map(|thread| &thread.syscalls).copied().collect()
    }

    pub fn rules(&self) -> BTreeSet<Rule> {
        &self.own_rules() | &self.runtime.syscalls
    }

    /// Every call that the program was seen to make, its loader's included.
    pub fn syscalls(&self) -> BTreeSet<Syscall> {
        self.rules().into_iter().map(|rule| rule.call).collect()
    }

    pub fn narrowed_pledge(&self) -> BTreeSet<Pledge> {
        self.pledge_after_start_up
            .as_ref()
            .map_or_else(|| self.pledge.clone(), |later| later & &self.pledge)
    }

    pub fn narrow_pledge_to(&mut self, promises: BTreeSet<Pledge>) {
        self.pledge_after_start_up =
            Some(&promises & &self.pledge).filter(|later| *later != self.pledge);
    }

    /// Every path, the runtime's included.
    pub fn all_paths(&self) -> Paths {
        let mut paths = self.paths.clone();
        merge_maps(&mut paths, self.runtime.paths.clone(), BTreeSet::extend);
        paths
    }

    pub fn merge(&mut self, other: Self) {
        let narrowed = &self.narrowed_pledge() | &other.narrowed_pledge();
        let Self {
            start_up_unseen,
            pledge,
            pledge_after_start_up: _,
            start_up_ends,
            capsicum,
            beyond_pledge,
            beyond_threadbox,
            network,
            paths,
            descriptors,
            threads,
            runtime,
        } = other;
        self.start_up_unseen &= start_up_unseen;
        self.pledge.extend(pledge);
        self.narrow_pledge_to(narrowed);
        self.start_up_ends.extend(start_up_ends);
        self.capsicum.enter.extend(capsicum.enter);
        self.capsicum.later.extend(capsicum.later);
        self.beyond_pledge.extend(beyond_pledge);
        self.beyond_threadbox.extend(beyond_threadbox);
        self.network.extend(network);
        merge_maps(&mut self.paths, paths, BTreeSet::extend);
        merge_maps(&mut self.descriptors, descriptors, BTreeSet::extend);
        merge_maps(&mut self.threads, threads, |thread, Thread { threadbox, syscalls }| {
            thread.threadbox.extend(threadbox);
            thread.syscalls.extend(syscalls);
        });
        self.runtime.syscalls.extend(runtime.syscalls);
        merge_maps(&mut self.runtime.paths, runtime.paths, BTreeSet::extend);
    }
}
