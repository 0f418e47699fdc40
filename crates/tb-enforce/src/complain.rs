//! What a sandbox would have refused of a run that was only recorded.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::Path,
};

use tb_abi::spec::whom;
use tb_learn::{Observations, accesses, is_left_out, threadbox};
use tb_policy::{
    Access, Endpoint, PathPattern, Policy, Promise, Rule,
    event::Operation,
    filter::{ALLOW, NO_SUCH_CALL, NOTIFY, Verdicts},
    signature::Field,
};
use tb_supervisor::Call;

use crate::{
    Mechanism, Remedy, Sandbox, Violation,
    broker::{Broker, is_enforced},
    callers::Callers,
    calls::is_exec,
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Complaint {
    Call(Violation),
    /// A `deny` rule is about it.
    Denied {
        program: PathPattern,
        thread: String,
        operation: String,
    },
    Port {
        program: PathPattern,
        thread: String,
        endpoint: Endpoint,
    },
    Path {
        program: PathPattern,
        thread: String,
        path: PathPattern,
        access: BTreeSet<Access>,
    },
}

/// The registers of an operation, as far as a filter looks at them.
fn registers(operation: &Operation) -> [u64; 6] {
    std::array::from_fn(|position| operation.argument(position as u8).unwrap_or(0).into())
}

impl Sandbox<'_> {
    fn would_stop(&self, verdicts: &Verdicts, operation: &Operation) -> bool {
        let (call, registers) = (operation.call, registers(operation));
        match verdicts.verdict(call, registers) {
            NOTIFY if operation.value(Field::Whom) == Some(whom::CALLER) => {
                !crate::calls::is_signal(call)
            }
            // libc would fall back to the older call, which must then be allowed.
            verdict if verdict != ALLOW && call.native_name() == "clone3" => {
                let older =
                    Operation { call: tb_policy::Syscall::named("clone"), ..operation.clone() };
                self.would_stop(verdicts, &older)
            }
            verdict => {
                verdict == NOTIFY
                    || (verdict == tb_policy::filter::fail(libc::EACCES)
                        && operation.succeeded()
                        && !is_left_out(operation)
                        && operation.family().is_none())
            }
        }
    }

    fn lacking_promises(&self, observations: &mut Observations) -> BTreeSet<Complaint> {
        let mut found = BTreeMap::new();
        let learned = observations.learn().policy;
        observations.visit(|executable, thread, operation| {
            let (program, Some(thread)) = (self.program_name(executable), thread) else { return };
            let promises = |policy: &Policy| {
                policy
                    .programs
                    .get(&program)
                    .and_then(|it| it.threads.get(thread))
                    .map(|it| it.threadbox.clone())
            };
            let lacking = &promises(&learned).unwrap_or_default()
                - &promises(self.policy).unwrap_or_default();
            for promise in Promise::each(threadbox::needs(operation))
                .filter(|promise| lacking.contains(promise))
            {
                let rule = found
                    .entry((program.clone(), thread.to_owned(), promise))
                    .or_insert(Rule::of(operation));
                *rule = Rule::of(operation).min(*rule);
            }
        });
        let violation = |((program, thread, promise), rule)| Violation {
            program,
            thread,
            rule,
            remedy: Remedy::Promises(vec![promise]),
        };
        found.into_iter().map(violation).map(Complaint::Call).collect()
    }

    /// Returns what judges a run. Call it before the run, as it notes which files are there.
    pub fn complainer(&self) -> io::Result<impl Fn(&mut Observations) -> BTreeSet<Complaint>> {
        let broker = Broker::new(self, None, Callers::new(true))?;
        Ok(move |observations: &mut _| self.complaints(&broker, observations))
    }

    fn complaints(&self, broker: &Broker, observations: &mut Observations) -> BTreeSet<Complaint> {
        let mut complaints = match self.mechanism {
            Mechanism::Nothing => BTreeSet::new(),
            Mechanism::Threadbox => self.lacking_promises(observations),
            _ => self.lacking_grants(broker, observations),
        };
        observations.visit(|executable, thread, operation| {
            let (syscall, arguments) = (operation.call, registers(operation));
            let call = Call { task: 0, syscall, arguments, instruction: 0 };
            let is_start = thread.is_none() && is_exec(syscall);
            let is_refused = self.rules.refusal(&call).is_some_and(|it| it != NO_SUCH_CALL);
            if (is_refused && !is_start) || self.rules.denial(operation).is_some() {
                complaints.insert(Complaint::Denied {
                    program: self.program_name(executable),
                    thread: thread.unwrap_or("main").to_owned(),
                    operation: operation.describe(|path| self.variables.generalise(path)),
                });
            }
        });
        complaints
    }

    fn lacking_grants(
        &self,
        broker: &Broker,
        observations: &mut Observations,
    ) -> BTreeSet<Complaint> {
        let verdicts = self.calls.verdicts(|_| false, NOTIFY);
        let mut complaints = BTreeSet::new();
        let (learned, mut refused_paths) = (observations.learn().policy, BTreeMap::new());
        observations.visit(|executable: &Path, thread, operation| {
            let is_start = thread.is_none() && is_exec(operation.call);
            let (program, thread) =
                (|| self.program_name(executable), || thread.unwrap_or("main").to_owned());
            if !is_start && !operation.through_ring && self.would_stop(&verdicts, operation) {
                complaints.insert(Complaint::Call(self.violation(executable, thread(), operation)));
            }
            if self.mechanism == Mechanism::Seccomp || is_left_out(operation) {
                return;
            }
            for (path, access) in accesses(operation).filter(|_| operation.succeeded()) {
                let refused =
                    access.iter().filter(|&&kind| is_enforced(kind) && !broker.grants(path, kind));
                for &kind in refused {
                    // It is spelled as learning would, so that the advice holds for the next run too.
                    let (exact, its) =
                        (self.variables.generalise(path), learned.programs.get(&program()));
                    let entries =
                        its.into_iter().flat_map(|its| its.paths.iter().chain(&its.runtime.paths));
                    let entry = entries
                        .filter(|(entry, held)| held.contains(&kind) && entry.covers(&exact))
                        .min_by_key(|(entry, _)| {
                            (**entry != exact, entry.as_str().contains(PathPattern::RANDOM_NAME))
                        });
                    let path = entry.map_or(exact, |(entry, _)| entry.clone());
                    refused_paths
                        .entry((program(), path))
                        .or_insert_with(|| (thread(), BTreeSet::new()))
                        .1
                        .insert(kind);
                }
            }
            if let Some(endpoint) = self.lacking_port(operation) {
                complaints.insert(Complaint::Port {
                    program: program(),
                    thread: thread(),
                    endpoint,
                });
            }
        });
        complaints.extend(refused_paths.into_iter().map(|((program, path), (thread, access))| {
            Complaint::Path { program, thread, path, access }
        }));
        complaints
    }
}
