//! From observations to a policy.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use tb_abi::promise::Promises;
use tb_policy::{
    PathPattern, Pledge, Policy, Program, Promise, Rule, Thread,
    event::{Operation, Outcome},
    evidence::Evidence,
};

use crate::{
    Observations,
    capsicum::Descriptors,
    network,
    observations::{Census, ProgramRecord, Seen, Sighted},
    paths::{Move, PathUses, allow_moves},
    pledge::{self, Need},
    runtime::{Behaviour, Runtime, is_left_out, is_on_unix_socket},
    spelling::{Speller, makes_temporary},
    start_up::{self, Point, Step},
    threadbox,
};

/// A policy, and what else a person may want to know about the run.
pub struct Learned {
    pub policy: Policy,
    /// Empty unless it is filled in from [`Observations::evidence`].
    pub evidence: Evidence,
    /// By program and row.
    pub census: BTreeMap<(PathPattern, String), Census>,
    /// Where each program's start-up ended. The policy says so only if a promise is dropped there.
    pub start_up_ends: BTreeMap<PathPattern, BTreeSet<String>>,
    /// Where each program was when it ran.
    pub executables: BTreeMap<PathPattern, PathBuf>,
    /// The program asked for an io_uring and was told that there is none.
    pub was_refused_io_uring: bool,
    /// The program put a seccomp filter on itself, so calls that failed may have been denied.
    pub filters_itself: bool,
}

impl Learned {
    pub fn merge(&mut self, other: Self) {
        self.policy.merge(other.policy);
        self.evidence.merge(other.evidence);
        for (row, theirs) in other.census {
            self.census.entry(row).or_default().add(theirs);
        }
        for (program, ends) in other.start_up_ends {
            self.start_up_ends.entry(program).or_default().extend(ends);
        }
        self.executables.extend(other.executables);
        self.was_refused_io_uring |= other.was_refused_io_uring;
        self.filters_itself |= other.filters_itself;
    }
}

pub(crate) fn is_refused_io_uring(operation: &Operation) -> bool {
    operation.name() == "io_uring_setup"
        && operation.outcome == Outcome::Failed(libc::ENOSYS as u16)
}

pub(crate) fn operations(seen: &Seen) -> impl Iterator<Item = &Operation> {
    seen.keys().map(|operation| &**operation)
}

fn installs_filter(operation: &Operation) -> bool {
    let request = operation.values[0];
    operation.succeeded()
        && match operation.name() {
            "seccomp" => request <= libc::SECCOMP_SET_MODE_FILTER,
            "prctl" => request == libc::PR_SET_SECCOMP as u32,
            _ => false,
        }
}

pub(crate) fn pledge_need(operation: &Operation, behaviour: Option<&Behaviour>) -> Need {
    match behaviour {
        Some(behaviour) => Need::All(behaviour.pledge),
        // What a call that has yet to connect needs depends on an address that comes later.
        None if operation.name() == "connect" && operation.address().is_none() => Need::All(&[]),
        None => pledge::need(operation),
    }
}

/// glibc loads its unwinder when a thread is cancelled or exits early, which timing decides.
fn add_unwinder(program: &mut Program) {
    let has_threads =
        program.threads.values().any(|thread| thread.threadbox.contains(&Promise::Threading));
    let paths = &mut program.runtime.paths;
    let libraries = paths.keys().find_map(|path| path.as_str().strip_suffix("/libc.so.6"));
    if let Some(libraries) = libraries.filter(|_| has_threads) {
        let unwinder = PathPattern::from_spelling(format!("{libraries}/libgcc_s.so.1"));
        paths.entry(unwinder).or_default().insert(tb_policy::Access::Read);
    }
}

/// Builds one program's policy.
struct Builder<'a> {
    speller: &'a Speller<'a>,
    runtime: Runtime<'a>,
    chosen_ports: bool,
    program: Program,
    steps: Vec<Step<'a>>,
    runtime_paths: PathUses<'a>,
}

impl<'a> Builder<'a> {
    fn add_loader(&mut self, seen: &'a Seen) {
        for operation in operations(seen).filter(|operation| !is_refused_io_uring(operation)) {
            self.program.runtime.syscalls.insert(Rule::of(operation));
            self.program.network.extend(network::endpoint(operation, self.chosen_ports));
            if !is_left_out(operation) {
                self.runtime_paths.add(operation);
            }
        }
    }

    fn add_thread(&mut self, name: String, seen: &'a Seen, is_ordered: bool) {
        let mut thread = Thread::default();
        let socket_behaviour = self.runtime.socket_behaviour(operations(seen));
        for (operation, &Sighted { tally, .. }) in
            seen.iter().filter(|(operation, _)| !is_refused_io_uring(operation))
        {
            thread.syscalls.extend((!operation.through_ring).then(|| Rule::of(operation)));
            // About one `mkstemp` in twenty calls it, and a policy must not turn on that.
            thread.syscalls.extend(makes_temporary(operation).then(|| Rule::spelled("getrandom")));
            let behaviour = if is_on_unix_socket(operation) {
                socket_behaviour
            } else {
                self.runtime.behaviour(operation)
            };
            if behaviour.is_none_or(|known| !known.is_exempt) {
                let needs = threadbox::needs(operation);
                thread.threadbox.extend(Promise::each(needs));
                let is_beyond = needs.contains(Promises::NEVER) || operation.call.is_compat();
                self.program.beyond_threadbox.extend(is_beyond.then(|| operation.call.to_string()));
            }
            self.steps.push(Step { operation, when: is_ordered.then_some(tally), behaviour });
        }
        self.program.threads.insert(name, thread);
    }

    fn add_pledges(&mut self, start_up_end: Point) {
        let (mut always, mut later) = (BTreeSet::new(), BTreeSet::new());
        for step in &self.steps {
            let need = pledge_need(step.operation, step.behaviour);
            always.insert(need);
            later.extend(start_up_end.precedes(step).then_some(need));
            self.program
                .beyond_pledge
                .extend((need == Need::Never).then(|| Rule::of(step.operation).to_string()));
        }
        self.program.pledge = pledge::satisfy(&always, Pledge::ALL);
        let held: Vec<Pledge> = self.program.pledge.iter().copied().collect();
        self.program.narrow_pledge_to(pledge::satisfy(&later, &held));
    }

    fn finish(mut self) -> (Program, Vec<Move>) {
        let (mut paths, mut descriptors) = (PathUses::default(), Descriptors::default());
        for &Step { operation, behaviour, .. } in &self.steps {
            self.program.network.extend(network::endpoint(operation, self.chosen_ports));
            match behaviour {
                Some(_) if is_left_out(operation) => {}
                Some(_) => self.runtime_paths.add(operation),
                None => {
                    paths.add(operation);
                    descriptors.add(operation);
                }
            }
        }
        let end = Point::end_of_start_up(&self.steps);
        self.add_pledges(end);
        let Self { mut program, speller, .. } = self;
        program.start_up_ends.insert(end.describe(speller));
        program.capsicum = start_up::capsicum(&self.steps, end, speller, self.chosen_ports);
        program.paths = paths.entries(speller);
        program.runtime.paths = self.runtime_paths.entries(speller);
        add_unwinder(&mut program);
        program.descriptors = descriptors.finish(speller);
        (program, paths.moves(speller).collect())
    }
}

impl Observations {
    pub(crate) fn own_operations<'a>(
        &'a self,
        program: &'a ProgramRecord,
    ) -> impl Iterator<Item = &'a Operation> {
        self.rows(program).flat_map(|(_, row)| operations(&row.seen))
    }

    fn all_operations(&self) -> impl Iterator<Item = &Operation> {
        self.programs
            .iter()
            .flat_map(|program| self.own_operations(program).chain(operations(&program.loader)))
    }

    pub(crate) fn speller(&self) -> Speller<'_> {
        Speller::new(&self.variables, self.all_operations().filter(|it| !is_left_out(it)))
    }

    pub(crate) fn chooses_ports(&self) -> bool {
        self.all_operations().any(network::binds_any_port)
    }

    /// Calls `visit` with each distinct operation, its program, and its thread unless it is the loader's.
    pub fn visit(&mut self, mut visit: impl FnMut(&std::path::Path, Option<&str>, &Operation)) {
        self.settle_all();
        for program in &self.programs {
            operations(&program.loader).for_each(|operation| visit(&program.path, None, operation));
            for (name, row) in self.rows(program) {
                operations(&row.seen)
                    .for_each(|operation| visit(&program.path, Some(&name), operation));
            }
        }
    }

    /// By program and row.
    pub fn census(&mut self) -> BTreeMap<(PathPattern, String), Census> {
        self.settle_all();
        self.census_by(&self.speller())
    }

    fn census_by(&self, speller: &Speller) -> BTreeMap<(PathPattern, String), Census> {
        let mut census = BTreeMap::<_, Census>::new();
        for record in &self.programs {
            for (name, row) in self.rows(record) {
                census.entry((speller.program(&record.path), name)).or_default().add(row.census);
            }
        }
        census
    }

    pub fn learn(&mut self) -> Learned {
        self.settle_all();
        let (speller, chosen_ports) = (self.speller(), self.chooses_ports());
        let mut policy = Policy {
            incomplete: self.gaps.iter().map(ToString::to_string).collect(),
            ..Policy::default()
        };
        let (mut executables, mut moves) = (BTreeMap::new(), Vec::new());
        let mut start_up_ends = BTreeMap::<_, BTreeSet<_>>::new();
        for record in &self.programs {
            let path = speller.program(&record.path);
            let mut builder = Builder {
                speller: &speller,
                runtime: Runtime::of(self.own_operations(record)),
                chosen_ports,
                program: Program {
                    start_up_unseen: !record.was_seen_starting,
                    ..Program::default()
                },
                steps: Vec::new(),
                runtime_paths: PathUses::default(),
            };
            builder.add_loader(&record.loader);
            for (name, row) in self.rows(record) {
                builder.add_thread(
                    name,
                    &row.seen,
                    row.has_first && row.census.threads == 1 && record.runs == 1,
                );
            }
            let (mut program, its_moves) = builder.finish();
            start_up_ends.entry(path.clone()).or_default().extend(program.start_up_ends.clone());
            program.start_up_ends.retain(|_| program.pledge_after_start_up.is_some());
            moves.extend(its_moves.into_iter().map(|each| (path.clone(), each)));
            executables.insert(path.clone(), record.path.clone());
            let launched = record.is_launched.then(|| path.clone()).into_iter().collect();
            policy.merge(Policy {
                launched,
                programs: [(path, program)].into(),
                ..Policy::default()
            });
        }
        allow_moves(&mut policy, &moves);
        Learned {
            policy,
            evidence: Evidence::default(),
            census: self.census_by(&speller),
            start_up_ends,
            executables,
            was_refused_io_uring: self.all_operations().any(is_refused_io_uring),
            filters_itself: self.all_operations().any(installs_filter),
        }
    }
}
