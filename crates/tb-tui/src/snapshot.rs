//! All that the screen shows of a recording at one moment.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use tb_abi::threadbox::MACHINERY;
use tb_learn::{Census, Learned, Observation, Observations};
use tb_policy::{PathPattern, Policy, Program, Promise, Variables, evidence::Cause};

use crate::{Fault, Judge, activity::History};

/// The most that is kept of a row's operations that need the same promises, and of violations.
const MAX_EVENTS: usize = 300;
const MAX_VIOLATIONS: usize = 1000;

/// A program, and a thread's name or `None` for the loader.
pub(crate) type RowKey = (PathPattern, Option<String>);

#[derive(Clone, Copy, Default)]
pub(crate) struct Cell {
    pub(crate) calls: u64,
    pub(crate) violations: u64,
    pub(crate) is_granted: bool,
}

pub(crate) struct Sighting {
    pub(crate) cause: Cause,
    pub(crate) is_violation: bool,
}

/// The threads of one program that go by one name, or its loader.
pub(crate) struct Row {
    pub(crate) key: RowKey,
    pub(crate) census: Census,
    /// In the order of [`Promise::ALL`].
    pub(crate) cells: [Cell; 7],
    pub(crate) calls: u64,
    pub(crate) violations: u64,
    pub(crate) history: History,
    pub(crate) events: Vec<Sighting>,
    /// How many distinct operations are not among `events`.
    pub(crate) left_out: usize,
    /// By the bits of the promises that they need.
    kept: HashMap<u8, usize>,
}

pub(crate) struct Violation {
    pub(crate) row: RowKey,
    pub(crate) fault: Fault,
    /// The first operation that had it.
    pub(crate) cause: Cause,
    pub(crate) count: u64,
    /// What would allow it.
    pub(crate) grant: Program,
    position: u64,
}

#[derive(Default)]
pub struct Snapshot {
    /// Each program's loader comes first, and stands for the program.
    pub(crate) rows: Vec<Row>,
    /// The newest first.
    pub(crate) violations: Vec<Violation>,
    pub violation_count: usize,
    pub(crate) learned: Policy,
    pub(crate) variables: Variables,
    pub(crate) has_policy: bool,
    pub unsaved: usize,
    pub(crate) is_paused: bool,
    /// How many of a trace's events have been played, and how many it has.
    pub(crate) replay: Option<(usize, usize)>,
    /// How the source ended.
    pub(crate) ending: Option<String>,
    /// How many commands have been carried out, and how the latest went.
    pub(crate) reply: (u64, Option<Result<String, String>>),
}

impl Row {
    fn new(key: RowKey) -> Self {
        let (census, cells, history, events, kept) = <_>::default();
        Self { key, census, cells, calls: 0, violations: 0, history, events, left_out: 0, kept }
    }

    fn add(&mut self, observation: &Observation, is_violation: bool) {
        let (count, promises) = (observation.tally.count, observation.promises());
        let violations = if is_violation { count } else { 0 };
        self.calls = self.calls.saturating_add(count);
        self.violations = self.violations.saturating_add(violations);
        for cell in Promise::each(promises).map(|promise| promise as usize) {
            let cell = &mut self.cells[cell];
            cell.calls = cell.calls.saturating_add(count);
            cell.violations = cell.violations.saturating_add(violations);
        }
        let kept = self.kept.entry(promises.0 | u8::from(is_violation) << 7).or_default();
        *kept += 1;
        if *kept <= MAX_EVENTS {
            self.events.push(Sighting { cause: observation.cause(), is_violation });
        } else {
            self.left_out += 1;
        }
    }
}

/// What a policy is learned from.
pub(crate) fn programs_own(observations: &Observations) -> Observations {
    let mut own = observations.clone();
    own.leave_out(MACHINERY);
    own
}

impl Snapshot {
    pub(crate) fn of(
        mut observations: Observations,
        policy: Option<&Policy>,
        is_enforced: bool,
    ) -> Self {
        let learned =
            Learned { census: observations.census(), ..programs_own(&observations).learn() };
        let judge = Judge::new(policy, &learned.census, is_enforced);
        let (mut rows, mut faults) = (BTreeMap::<RowKey, Row>::new(), HashMap::default());
        let mut key: Option<RowKey> = None;
        observations.each(|observation| {
            let Observation { program, thread, tally, .. } = observation;
            key.take_if(|(its, name)| its != program || name.as_deref() != thread);
            let key = &*key.get_or_insert_with(|| (program.clone(), thread.map(str::to_owned)));
            if !rows.contains_key(key) {
                rows.insert(key.clone(), Row::new(key.clone()));
            }
            let fault = judge.fault(&observation);
            rows.get_mut(key).into_iter().for_each(|row| row.add(&observation, fault.is_some()));
            let Some(fault) = fault else { return };
            let row =
                if fault == Fault::NewProgram { (program.clone(), None) } else { key.clone() };
            let (count, _) = faults.entry((row, fault)).or_insert((0u64, tally.first));
            *count = count.saturating_add(tally.count);
        });

        let violation_count = faults.len();
        let mut newest: Vec<u64> = faults.values().map(|&(_, first)| first).collect();
        newest.sort_unstable_by(|one, other| other.cmp(one));
        let newest: BTreeSet<u64> = newest.into_iter().take(MAX_VIOLATIONS).collect();
        let mut violations = Vec::new();
        if !newest.is_empty() {
            observations.each(|observation| {
                let Observation { program, thread, tally, .. } = observation;
                let fault = newest.contains(&tally.first).then(|| judge.fault(&observation));
                let Some(fault) = fault.flatten() else { return };
                let is_new = fault == Fault::NewProgram;
                let key = ((program.clone(), thread.filter(|_| !is_new).map(str::to_owned)), fault);
                let Some((count, position)) = faults.remove(&key) else { return };
                let whole = learned.policy.programs.get(program).filter(|_| is_new);
                let grant = whole.cloned().unwrap_or_else(|| judge.grant(&observation));
                let (row, fault) = key;
                violations.push(Violation {
                    row,
                    fault,
                    cause: observation.cause(),
                    count,
                    grant,
                    position,
                });
            });
        }
        violations.sort_by_key(|violation| std::cmp::Reverse(violation.position));

        add_grants(&mut rows, &learned, policy);
        let mut rows: Vec<Row> = rows.into_values().collect();
        rows.sort_by_cached_key(|Row { key: (program, name), census, .. }| {
            let rank = name.as_ref().map(|name| (census.threads == 0, name != "main"));
            (!learned.policy.launched.contains(program), program.clone(), rank)
        });
        Self {
            rows,
            violations,
            violation_count,
            learned: learned.policy,
            variables: observations.variables().clone(),
            has_policy: policy.is_some(),
            ..Self::default()
        }
    }
}

/// Marks what each row may do, and adds the rows that the policy has and the run has not.
fn add_grants(rows: &mut BTreeMap<RowKey, Row>, learned: &Learned, policy: Option<&Policy>) {
    fn row<'a>(
        rows: &'a mut BTreeMap<RowKey, Row>,
        program: &PathPattern,
        name: Option<&String>,
    ) -> &'a mut Row {
        rows.entry((program.clone(), name.cloned())).or_insert_with_key(|key| Row::new(key.clone()))
    }
    let grant = |row: &mut Row, promises| {
        Promise::each(promises).for_each(|promise| row.cells[promise as usize].is_granted = true);
    };
    for ((program, name), &census) in &learned.census {
        let row = row(rows, program, Some(name));
        row.census = census;
        grant(row, census.declared.unwrap_or_default());
    }
    for program in learned.policy.programs.keys() {
        row(rows, program, None);
        let held = policy.and_then(|policy| policy.program_for(program));
        for (name, thread) in held.into_iter().flat_map(|(_, held)| &held.threads) {
            grant(row(rows, program, Some(name)), Promise::bits(&thread.threadbox));
        }
    }
}
