//! What each single observation needs of a policy, and the evidence that is kept of a run.

use foldhash::{HashMap, HashSet};
use tb_abi::promise::Promises;
use tb_policy::{
    PathPattern, Promise, Rule, Syscall,
    event::{Descriptor, Operation, Outcome, Tally, Target},
    evidence::{Cause, Evidence, Needs, PathNeed, Stack},
};

use crate::{
    Observations, accesses,
    capsicum::Descriptors,
    derive::{is_refused_io_uring, operations, pledge_need},
    network,
    observations::Seen,
    pledge::Need,
    runtime::{Behaviour, Runtime, is_left_out, is_on_unix_socket},
    spelling::Speller,
    threadbox,
};

/// How many operations of one kind by one thread are kept as evidence, besides those with a stack.
const KEPT_ALIKE: usize = 200;

/// One distinct operation of one named thread.
#[derive(Clone, Copy)]
pub struct Observation<'a> {
    pub program: &'a PathPattern,
    /// `None` for the loader.
    pub thread: Option<&'a str>,
    pub operation: &'a Operation,
    pub tally: Tally,
    pub stack: Option<&'a Stack>,
    behaviour: Option<&'static Behaviour>,
    speller: &'a Speller<'a>,
    chosen_ports: bool,
}

impl<'a> Observation<'a> {
    /// The same, had it been another operation.
    pub fn with(self, operation: &'a Operation) -> Self {
        Self { operation, ..self }
    }

    /// Whether the loader or libc did it for itself.
    pub fn is_runtime(&self) -> bool {
        self.thread.is_none() || self.behaviour.is_some()
    }

    /// Whether it is on a file that the tree creates or removes, or in such a directory.
    pub(crate) fn is_on_made_file(&self) -> bool {
        self.operation.files().any(|file| self.speller.volatile_top(file).is_some())
    }

    pub fn promises(&self) -> Promises {
        let is_exempt = self.thread.is_none() || self.behaviour.is_some_and(|it| it.is_exempt);
        if is_exempt { Promises::NONE } else { threadbox::needs(self.operation) }
    }

    pub fn pledge(&self) -> Need {
        self.thread.map_or(Need::All(&[]), |_| pledge_need(self.operation, self.behaviour))
    }

    pub fn rule(&self) -> Option<Rule> {
        (!self.operation.through_ring).then(|| Rule::of(self.operation))
    }

    /// A failed call needs no path.
    pub fn paths(&self) -> impl Iterator<Item = PathNeed> {
        let counts = self.operation.succeeded() && !is_left_out(self.operation);
        accesses(self.operation).filter(move |_| counts).flat_map(|(file, kinds)| {
            let path = self.speller.name(file);
            let entry =
                self.speller.anchor(file).map_or(path.clone(), |top| self.speller.tree(top));
            kinds.iter().map(move |&access| PathNeed {
                path: path.clone(),
                entry: entry.clone(),
                access,
            })
        })
    }

    pub fn endpoint(&self) -> Option<tb_policy::Endpoint> {
        network::endpoint(self.operation, self.chosen_ports)
    }

    pub fn needs(&self) -> Needs {
        let mut descriptors = Descriptors::default();
        if !self.is_runtime() {
            descriptors.add(self.operation);
        }
        Needs {
            rule: self.rule(),
            promises: Promise::each(self.promises()).collect(),
            pledges: self.pledge().least(),
            paths: self.paths().collect(),
            endpoint: self.endpoint(),
            rights: descriptors.finish(self.speller),
        }
    }

    pub fn call(&self) -> String {
        self.operation.describe(|path| self.speller.name(path))
    }

    pub fn cause(&self) -> Cause {
        Cause {
            thread: self.thread.map(str::to_owned),
            call: self.call(),
            count: self.tally.count,
            needs: self.needs(),
            stack: self.stack.cloned(),
        }
    }
}

/// What is known of a call when it goes to sleep.
type Entry<'a> = (Syscall, [u32; 3], [Option<&'a Descriptor>; 2]);

fn entry(operation: &Operation) -> Entry<'_> {
    (operation.call, operation.values, [0, 1].map(|index| operation.descriptor(index)))
}

/// Whether an operation says no more than its [`Entry`].
fn is_asleep(operation: &Operation) -> bool {
    let is_descriptor = |target: &Target| matches!(target, Target::None | Target::Descriptor(_));
    operation.outcome == Outcome::Unknown && operation.targets.iter().all(is_descriptor)
}

/// A call that sleeps is seen then, and again when it returns. These are the ones that did.
fn returned_sleepers(seen: &Seen) -> HashSet<Entry<'_>> {
    let slept: HashSet<_> = operations(seen).filter(|it| is_asleep(it)).map(entry).collect();
    let returned = operations(seen).filter(|it| it.outcome != Outcome::Unknown);
    returned.map(entry).filter(|it| slept.contains(it)).collect()
}

impl Observations {
    /// Visits each program's loader and then its threads, and what each did in the order of the run.
    pub fn each(&mut self, mut visit: impl FnMut(Observation)) {
        self.settle_all();
        let (speller, chosen_ports) = (&self.speller(), self.chooses_ports());
        for record in &self.programs {
            let (program, runtime) =
                (&speller.program(&record.path), Runtime::of(self.own_operations(record)));
            let mut visit_all = |thread: Option<&str>, seen: &Seen| {
                let of_sockets = runtime.socket_behaviour(operations(seen));
                let returned = returned_sleepers(seen);
                let mut all: Vec<_> = seen
                    .iter()
                    .filter(|(it, _)| !is_asleep(it) || !returned.contains(&entry(it)))
                    .collect();
                all.sort_by_key(|(operation, it)| (it.tally.first, operation.call));
                for (operation, it) in all.into_iter().filter(|(it, _)| !is_refused_io_uring(it)) {
                    let behaviour = match is_on_unix_socket(operation) {
                        true => of_sockets,
                        false => runtime.behaviour(operation),
                    };
                    let (tally, stack) = (it.tally, it.stack.as_ref());
                    visit(Observation {
                        program,
                        thread,
                        operation,
                        tally,
                        stack,
                        behaviour,
                        speller,
                        chosen_ports,
                    });
                }
            };
            visit_all(None, &record.loader);
            self.rows(record).for_each(|(name, row)| visit_all(Some(&name), &row.seen));
        }
    }

    /// What `tb why` answers from.
    pub fn evidence(&mut self) -> Evidence {
        let (mut evidence, mut row) = (Evidence::default(), None);
        let (mut alike, mut known) = (HashMap::default(), HashMap::default());
        self.each(|observation| {
            let Observation { program, thread, operation, stack, .. } = observation;
            let is_same = |(its, name): &(PathPattern, Option<String>)| {
                its == program && name.as_deref() == thread
            };
            if !row.as_ref().is_some_and(is_same) {
                row = Some((program.clone(), thread.map(str::to_owned)));
                alike.clear();
                known.clear();
            }
            let kind = (operation.call, operation.values, operation.outcome, operation.family());
            let count: &mut usize = alike.entry(kind).or_default();
            *count += 1;
            if *count > KEPT_ALIKE && stack.is_none() {
                return;
            }
            // Temporary names and repeated outcomes make several operations read the same.
            let (cause, causes) =
                (observation.cause(), evidence.0.entry(program.clone()).or_default());
            let index = *known.entry(cause.call.clone()).or_insert(causes.len());
            match causes.get_mut(index).filter(|held| held.needs == cause.needs) {
                Some(held) => {
                    held.count = held.count.saturating_add(cause.count);
                    held.stack = held.stack.take().or(cause.stack);
                }
                None => causes.push(cause),
            }
        });
        evidence
    }
}
