//! The differences between two policies, for each mechanism, program and thread.

use std::collections::{BTreeMap, BTreeSet};

use tb_policy::{
    Access, Limits, PathPattern, Paths, Policy, Program,
    grant::{Grant, PathIndex, is_temporary},
};

use crate::{
    Change, Hazard, Kind, Mechanism, Options,
    finding::Draft,
    hazard,
    held::{Held, thread_plans},
    pairing::{Pairing, Partner},
    restrictions, run,
};

pub(crate) struct Comparison<'a, 'p> {
    pub(crate) old: &'a Policy,
    pub(crate) new: &'a Policy,
    pub(crate) pairing: &'p Pairing<'a>,
    pub(crate) options: Options,
    /// Where `new` is what one run is held to, all that was learned from that run.
    pub(crate) learned: Option<&'a Policy>,
}

/// One program of one side, held against its partner.
struct Pair<'a, 'p> {
    change: Change,
    path: &'a PathPattern,
    wanted: &'a Program,
    held: &'p Program,
    partner: &'p Partner<'a>,
    /// What the partner's tree makes, and then its own.
    made: &'p [Paths; 2],
}

impl<'a> Pair<'a, '_> {
    /// A permission in the partner's names.
    fn translate(&self, grant: Grant<'a>) -> Grant<'a> {
        let thread = |name| self.partner.threads.get(name).copied().unwrap_or(name);
        let file = |path| self.partner.program.filter(|_| path == self.path).unwrap_or(path);
        match grant {
            Grant::Promise(name, promise) => Grant::Promise(thread(name), promise),
            Grant::Syscall(name, rule) => Grant::Syscall(thread(name), rule),
            Grant::Path(path, access) => Grant::Path(file(path), access),
            Grant::RuntimePath(path, access) => Grant::RuntimePath(file(path), access),
            Grant::Right(name, right) if name == self.path.as_str() => {
                Grant::Right(file(self.path).as_str(), right)
            }
            _ => grant,
        }
    }

    fn draft(&self, kind: Kind, what: String) -> Draft<'a> {
        Draft::new(self.change, kind, Some(self.path), what)
    }

    /// The grants that hold for files which were there before the run, where the partner's do not.
    fn older_files(&self, is_run: bool) -> BTreeSet<(&'a PathPattern, Access)> {
        let [its_made, own_made] = self.made;
        if !its_made.keys().any(|it| is_temporary(its_made, it)) {
            return BTreeSet::new();
        }
        let held = self.held.all_paths();
        let held = PathIndex::new(&held);
        let is_wider = |&(path, access): &(&PathPattern, Access)| {
            held.covers(path, access)
                && match is_run {
                    true => !held.covers_in_run(self.made, path, access),
                    false => {
                        !is_temporary(own_made, path)
                            && (is_temporary(its_made, path)
                                || !held.covers_older(its_made, path, access))
                    }
                }
        };
        self.wanted.grants().filter_map(Grant::file).filter(is_wider).collect()
    }

    /// Promises that both have, and that only the partner gives up after start-up.
    fn late_pledges(&self) -> Vec<Draft<'a>> {
        let given_up = &self.held.pledge - &self.held.narrowed_pledge();
        let kept = &self.wanted.narrowed_pledge() & &given_up;
        let draft = |promise| {
            self.draft(Kind::LatePledge, format!("pledge {promise} after start-up"))
                .with_hazard(hazard::of(Grant::Pledge(promise)))
        };
        kept.into_iter().map(draft).collect()
    }

    /// What a mechanism cannot allow at all.
    fn obstacles(&self, options: Options) -> Vec<Draft<'a>> {
        type Entries = fn(&Program) -> &BTreeSet<String>;
        const LISTS: [(Kind, Entries, &str); 3] = [
            (Kind::BeyondPledge, |it| &it.beyond_pledge, "which no pledge promise allows"),
            (Kind::BeyondThreadbox, |it| &it.beyond_threadbox, "which no Threadbox promise allows"),
            (Kind::LateUse, |it| &it.capsicum.later, "after cap_enter"),
        ];
        let mut drafts = Vec::new();
        for (kind, entries, remark) in LISTS {
            // To the other mechanisms, a late use is a path or an address like any other.
            if kind != Kind::LateUse || options.mechanism == Some(Mechanism::Capsicum) {
                drafts.extend(entries(self.wanted).difference(entries(self.held)).map(|entry| {
                    self.draft(kind, format!("{entry}, {remark}"))
                        .with_hazard(entry.parse().ok().and_then(hazard::of_rule))
                }));
            }
        }
        drafts
    }

    /// A rule can bring implied ones with it even where it is itself allowed already.
    fn implied(&self, is_lacking: impl Fn(Grant<'a>) -> bool, found: &[Draft]) -> Vec<Draft<'a>> {
        let calls = found.iter().filter(|draft| draft.finding.kind == Kind::Syscall);
        let reported: BTreeSet<_> = calls.filter_map(|it| it.finding.thread.as_deref()).collect();
        let mut drafts = Vec::new();
        for (name, plan) in thread_plans(self.wanted) {
            let implied = plan.implied.iter().filter(|_| !reported.contains(name));
            for &(rule, reason) in implied.filter(|(it, _)| is_lacking(Grant::Syscall(name, *it))) {
                let draft = Draft::of(self.change, self.path, Grant::Syscall(name, rule));
                drafts.push(draft.noting(format!("implied: {reason}")));
            }
        }
        drafts
    }

    /// Says which thread a promise came from, where one lost what another gained.
    fn note_moves(&self, drafts: &mut [Draft]) {
        let mut losers = BTreeMap::new();
        let renamed: BTreeSet<&str> = self.partner.threads.values().copied().collect();
        for (name, before) in self.held.threads.iter().filter(|(it, _)| !renamed.contains(&***it)) {
            let has = |promise| {
                self.wanted.threads.get(name).is_some_and(|now| now.threadbox.contains(promise))
            };
            let lost = before.threadbox.iter().filter(|promise| !has(promise));
            losers.extend(lost.map(|promise| (format!("promise {promise}"), name)));
        }
        for Draft { finding, .. } in drafts.iter_mut().filter(|it| it.finding.note.is_none()) {
            finding.note =
                losers.get(&finding.what).map(|name| format!("moved from thread {name}"));
        }
    }
}

impl<'a> Comparison<'a, '_> {
    fn is_run(&self) -> bool {
        self.learned.is_some()
    }

    fn pair_drafts(&self, pair: &Pair<'a, '_>, limits: &Limits) -> Vec<Draft<'a>> {
        let Pair { change, path, wanted, .. } = *pair;
        let by_thread = !self.is_run() || self.options.by_thread;
        let held = Held::new(pair.held, by_thread, self.is_run());
        let reaches_older = pair.older_files(self.is_run());
        let is_lacking = |grant: Grant<'a>| {
            // Under a policy, the command itself may always be run, and another entry is a grant.
            let is_file = grant.file().is_some() && !self.is_run();
            // `hide` and `read_only` cover only what there is when a run starts.
            let is_ruled_out = |key| key == "deny" || self.is_run();
            let is_covered = held.covers(grant) || (!is_file && held.covers(pair.translate(grant)));
            (!is_covered || grant.file().is_some_and(|it| reaches_older.contains(&it)))
                && !limits.against(grant).is_some_and(is_ruled_out)
        };
        // What a run was excused, or used only a part of, it still cannot do without.
        let learned = self.learned.zip(pair.partner.program).filter(|_| change == Change::Shrank);
        let learned = learned.map(|(it, name)| Held::new(&it.programs[name], by_thread, true));
        let is_used = |grant| {
            learned.as_ref().is_some_and(|it| it.covers(grant) || run::uses(pair.held, grant))
        };
        let mut drafts: Vec<_> = (wanted.grants().filter(|&grant| is_lacking(grant)))
            .filter(|&grant| !is_used(pair.translate(grant)))
            .map(|grant| Draft::of(change, path, grant))
            .collect();
        if !self.is_run() {
            drafts.extend(pair.implied(is_lacking, &drafts));
        }
        if change == Change::Grew {
            pair.note_moves(&mut drafts);
        }
        drafts.extend(pair.obstacles(self.options));
        // A run whose start-up ends elsewhere says nothing of what follows the policy's point.
        let [first, second] = [wanted, pair.held].map(|it| &it.start_up_ends);
        if !self.is_run() || !first.is_disjoint(second) {
            drafts.extend(pair.late_pledges());
        }
        drafts
    }

    /// What one side has beyond the other.
    fn beyond(&self, change: Change) -> Vec<Draft<'a>> {
        let (side, other, partners) = match change {
            Change::Grew => (self.new, self.old, &self.pairing.of_new),
            _ => (self.old, self.new, &self.pairing.of_old),
        };
        let limits = Limits::new(&if self.is_run() { self.old } else { side }.restrictions);
        let made = [other.made(), side.made()];
        let is_as_made = made[0] == made[1];
        let (nothing, mut drafts) = (Program::default(), Vec::new());
        for (path, wanted) in side.programs_in_order() {
            let partner = &partners[path];
            let held = partner.program.map_or(&nothing, |it| &other.programs[it]);
            if partner.program.is_none() {
                let draft =
                    Draft::new(change, Kind::Program, Some(path), format!("program {path}"));
                drafts.push(draft.with_hazard(Some(Hazard::Exec)));
            }
            let is_same = partner.program == Some(path) && held == wanted && is_as_made;
            if !is_same && (partner.program.is_some() || change == Change::Grew) {
                drafts.extend(self.pair_drafts(
                    &Pair { change, path, wanted, held, partner, made: &made },
                    &limits,
                ));
            }
        }
        drafts
    }

    fn renames(&self) -> Vec<Draft<'a>> {
        let mut drafts = Vec::new();
        for (&path, Partner { program, threads }) in &self.pairing.of_new {
            let draft = |kind, what| Draft::new(Change::Changed, kind, Some(path), what);
            drafts.extend(
                program.filter(|before| !before.covers(path)).map(|before| {
                    draft(Kind::Program, format!("program {before} renamed to {path}"))
                }),
            );
            for (name, before) in threads {
                let mut draft = draft(Kind::Thread, format!("thread {before} renamed to {name}"));
                draft.finding.thread = Some((*name).to_owned());
                drafts.push(draft);
            }
        }
        drafts
    }

    /// What a run did that the policy rules out, whether or not it grants it too.
    fn restricted_uses(&self) -> Vec<Draft<'a>> {
        let (limits, mut drafts) = (Limits::new(&self.old.restrictions), Vec::new());
        for (path, program) in self.new.programs_in_order() {
            for grant in program.grants() {
                let Some(key) = limits.against(grant) else { continue };
                let mut draft = Draft::of(Change::Grew, path, grant);
                draft.finding.kind = Kind::RestrictedUse;
                let draft = draft.noting(format!("the policy's `{key}` rules this out"));
                drafts.push(draft.with_hazard(Some(Hazard::Restriction)));
            }
        }
        drafts
    }

    pub(crate) fn drafts(&self) -> Vec<Draft<'a>> {
        let mut restricted = match self.is_run() {
            true => self.restricted_uses(),
            false => restrictions::drafts(&self.old.restrictions, &self.new.restrictions),
        };
        if self.new.only_restricts() && !self.old.only_restricts() {
            restricted.push(restrictions::everything_else());
        }
        let grown = if self.old.only_restricts() { Vec::new() } else { self.beyond(Change::Grew) };
        let all = [grown, self.renames(), self.beyond(Change::Shrank), restricted];
        all.into_iter().flatten().collect()
    }
}
