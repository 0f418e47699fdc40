//! From observations to a policy.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use tb_policy::{
    Access, PathPattern, Paths, Policy, Program, Promise, Thread,
    event::{Operation, Outcome},
};

use crate::{
    Observations,
    capsicum::Descriptors,
    network,
    observations::{ProgramRecord, Seen},
    paths::{Speller, accesses},
    pledge::{self, Need},
    runtime::{Runtime, is_on_unix_socket},
    threadbox,
};

/// A policy, and what else a person may want to know about the run.
pub struct Learned {
    pub policy: Policy,
    /// How many threads each row of each program stands for.
    pub thread_counts: BTreeMap<(PathPattern, String), usize>,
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
        for (row, count) in other.thread_counts {
            *self.thread_counts.entry(row).or_default() += count;
        }
        self.executables.extend(other.executables);
        self.was_refused_io_uring |= other.was_refused_io_uring;
        self.filters_itself |= other.filters_itself;
    }
}

fn operations(seen: &Seen) -> impl Iterator<Item = &Operation> + Clone {
    seen.keys().map(|operation| &**operation)
}

fn is_refused_io_uring(operation: &Operation) -> bool {
    operation.name() == "io_uring_setup"
        && operation.outcome == Outcome::Failed(libc::ENOSYS as u16)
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

/// Builds one program's policy.
struct Builder<'a> {
    speller: &'a Speller<'a>,
    runtime: Runtime<'a>,
    chosen_ports: bool,
    program: Program,
    needs: BTreeSet<Need>,
    descriptors: Descriptors<'a>,
}

/// A failed call grants no path.
fn grant_paths(paths: &mut Paths, speller: &Speller, operation: &Operation) {
    for (path, access) in accesses(operation).filter(|_| operation.succeeded()) {
        let held = paths.entry(speller.spell(path)).or_default();
        held.extend(access);
        if held.contains(&Access::Read) {
            held.remove(&Access::Stat);
        }
    }
}

impl<'a> Builder<'a> {
    fn add_loader(&mut self, seen: &Seen) {
        for operation in operations(seen).filter(|operation| !is_refused_io_uring(operation)) {
            self.program.runtime.syscalls.insert(operation.call);
            self.program.network.extend(network::endpoint(operation, self.chosen_ports));
            grant_paths(&mut self.program.runtime.paths, self.speller, operation);
        }
    }

    fn thread(&mut self, seen: &'a Seen) -> Thread {
        let mut thread = Thread::default();
        let socket_behaviour = self.runtime.socket_behaviour(operations(seen));
        for operation in operations(seen).filter(|operation| !is_refused_io_uring(operation)) {
            thread.syscalls.extend((!operation.through_ring).then_some(operation.call));
            self.program.network.extend(network::endpoint(operation, self.chosen_ports));

            let behaviour = match is_on_unix_socket(operation) {
                true => socket_behaviour,
                false => self.runtime.behaviour(operation),
            };
            if behaviour.is_none_or(|known| !known.is_exempt) {
                thread.threadbox.extend(Promise::each(threadbox::needs(operation)));
            }
            if let Some(behaviour) = behaviour {
                self.needs.insert(Need::All(behaviour.pledge));
                grant_paths(&mut self.program.runtime.paths, self.speller, operation);
                continue;
            }

            // What a call that has yet to connect needs depends on an address that comes later.
            if !(operation.address().is_none() && operation.name() == "connect") {
                let need = pledge::need(operation);
                if need == Need::Never {
                    self.program.beyond_pledge.insert(operation.call.to_string());
                }
                self.needs.insert(need);
            }
            grant_paths(&mut self.program.paths, self.speller, operation);
            self.descriptors.add(operation);
        }
        thread
    }

    fn finish(mut self) -> Program {
        self.program.pledge = pledge::satisfy(&self.needs);
        self.program.descriptors = self.descriptors.finish(self.speller);
        self.program
    }
}

impl Observations {
    fn own_operations<'a>(
        &'a self,
        program: &'a ProgramRecord,
    ) -> impl Iterator<Item = &'a Operation> {
        self.rows(program).flat_map(|(_, row)| operations(&row.seen))
    }

    fn any(&self, test: impl Fn(&Operation) -> bool) -> bool {
        self.programs.iter().any(|program| self.own_operations(program).any(&test))
    }

    pub fn learn(&mut self) -> Learned {
        self.settle_all();
        let speller = Speller { variables: &self.variables };
        let chosen_ports = self.any(network::binds_any_port);
        let mut policy = Policy {
            incomplete: self.gaps.iter().map(ToString::to_string).collect(),
            ..Policy::default()
        };
        let mut thread_counts = BTreeMap::new();

        for record in &self.programs {
            let path = speller.spell(&record.path);
            let mut builder = Builder {
                speller: &speller,
                runtime: Runtime::of(self.own_operations(record)),
                chosen_ports,
                program: Program {
                    start_up_unseen: !record.was_seen_starting,
                    ..Program::default()
                },
                needs: BTreeSet::new(),
                descriptors: Descriptors::default(),
            };
            builder.add_loader(&record.loader);
            for (name, row) in self.rows(record) {
                let thread = builder.thread(&row.seen);
                *thread_counts.entry((path.clone(), name.clone())).or_default() += row.threads;
                builder.program.threads.insert(name, thread);
            }
            policy.merge(Policy {
                launched: record.is_launched.then(|| path.clone()).into_iter().collect(),
                programs: [(path, builder.finish())].into(),
                ..Policy::default()
            });
        }
        Learned {
            policy,
            thread_counts,
            executables: self
                .programs
                .iter()
                .map(|record| (speller.spell(&record.path), record.path.clone()))
                .collect(),
            was_refused_io_uring: self.any(is_refused_io_uring),
            filters_itself: self.any(installs_filter),
        }
    }
}
