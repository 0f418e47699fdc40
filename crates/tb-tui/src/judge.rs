//! What counts as a violation.

use std::collections::BTreeMap;

use tb_abi::{promise::Promises, threadbox::MACHINERY};
use tb_learn::{Census, Cover, Lack, Observation};
use tb_policy::{
    Limits, PathPattern, Policy, Program, Promise, Restrictions, Rule,
    event::{Operation, Outcome},
    evidence::Needs,
    grant::Grant,
};

/// What is wrong with an operation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Fault {
    /// The policy does not give these.
    Lacks(Vec<Lack>),
    NewProgram,
    /// An entry under this key of the policy rules it out.
    RuledOut(&'static str),
    /// The thread did not declare these to Threadbox. With none, no promise would do.
    Killed(Vec<Promise>),
    Undeclared(Vec<Promise>),
    Complaint(Vec<Promise>),
}

impl std::fmt::Display for Fault {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (lead, promises) = match self {
            Self::NewProgram => return formatter.write_str("new program"),
            Self::RuledOut(key) => return write!(formatter, "ruled out: {key}"),
            Self::Killed(promises) => ("killed: lacks", promises),
            Self::Undeclared(promises) => ("undeclared:", promises),
            Self::Complaint(promises) => ("complaint:", promises),
            Self::Lacks(lacks) => {
                let mut words: Vec<String> = lacks
                    .iter()
                    .map(|lack| match lack {
                        Lack::Promise(promise) => promise.to_string(),
                        Lack::Network(_) => "address".to_owned(),
                        Lack::Path(_) => "path".to_owned(),
                        Lack::Syscall(_) => "syscall".to_owned(),
                    })
                    .collect();
                words.dedup();
                return formatter.write_str(&words.join(" "));
            }
        };
        formatter.write_str(lead)?;
        promises.iter().try_for_each(|promise| write!(formatter, " {promise}"))?;
        formatter.write_str(if promises.is_empty() { " any promise" } else { "" })
    }
}

/// Holds observations against a policy, and against what their threads declared.
pub struct Judge<'a> {
    policy: Option<(&'a Policy, Cover<'a>, Limits<'a>)>,
    census: &'a BTreeMap<(PathPattern, String), Census>,
    is_enforced: bool,
}

/// Under enforcement such a call fails, so what it tried counts.
fn ruled_out(observation: &Observation, limits: &Limits) -> Option<&'static str> {
    let tried = Operation { outcome: Outcome::Succeeded, ..observation.operation.clone() };
    let Needs { rule, paths, endpoint, .. } = observation.with(&tried).needs();
    let paths = paths.iter().map(|need| Grant::Path(&need.path, need.access));
    let mut grants =
        paths.chain(rule.map(Grant::RuntimeSyscall)).chain(endpoint.as_ref().map(Grant::Network));
    grants.find_map(|grant| limits.against(grant))
}

impl<'a> Judge<'a> {
    pub fn new(
        policy: Option<&'a Policy>,
        census: &'a BTreeMap<(PathPattern, String), Census>,
        is_enforced: bool,
    ) -> Self {
        Self {
            policy: policy.map(|it| (it, Cover::new(it), Limits::new(&it.restrictions))),
            census,
            is_enforced,
        }
    }

    fn census_of(&self, observation: &Observation) -> Option<&Census> {
        self.census.get(&(observation.program.clone(), observation.thread?.to_owned()))
    }

    fn against_declaration(&self, observation: &Observation) -> Option<Fault> {
        let needed = Some(observation.promises()).filter(|&it| it != Promises::NONE)?;
        let row = self.census_of(observation)?;
        let beyond = Some(needed.without(row.declared?)).filter(|&it| it != Promises::NONE)?;
        let fault = match observation.operation.outcome {
            _ if row.complains => Fault::Complaint,
            _ if row.ended > 0 && !observation.operation.succeeded() => Fault::Killed,
            _ => Fault::Undeclared,
        };
        Some(fault(Promise::each(beyond).collect()))
    }

    pub fn fault(&self, observation: &Observation) -> Option<Fault> {
        if observation.thread.is_some_and(|name| name.starts_with(MACHINERY)) {
            return None;
        }
        self.against_declaration(observation).or_else(|| {
            let (policy, cover, limits) = self.policy.as_ref()?;
            if policy.restrictions != Restrictions::default() {
                let key = ruled_out(observation, limits).map(Fault::RuledOut);
                // A policy of restrictions alone limits nothing else.
                if key.is_some() || policy.programs.is_empty() {
                    return key;
                }
            }
            if policy.program_for(observation.program).is_none() {
                return Some(Fault::NewProgram);
            }
            let tried = self.as_tried(observation.operation);
            let mut lacks =
                cover.lacks(&tried.as_ref().map_or(*observation, |it| observation.with(it)));
            lacks.retain(|lack| !matches!(lack, Lack::Syscall(rule) if self.is_for_threadbox(observation, *rule)));
            for lack in &mut lacks {
                // Files that one entry would grant are one violation.
                if let Lack::Path(need) = lack {
                    need.path = need.entry.clone();
                }
            }
            (!lacks.is_empty()).then_some(Fault::Lacks(lacks))
        })
    }

    /// Whether it is how a thread sandboxes itself, which under `tb run` it leaves to tb.
    fn is_for_threadbox(&self, observation: &Observation, rule: Rule) -> bool {
        ["seccomp", "prctl(PR_SET_NO_NEW_PRIVS)"].into_iter().any(|own| Rule::spelled(own) == rule)
            && self.census_of(observation).is_some_and(|row| row.declared.is_some())
    }

    /// An operation that Landlock may have refused, as if it had not.
    fn as_tried(&self, operation: &Operation) -> Option<Operation> {
        (self.is_enforced && operation.outcome == Outcome::Failed(libc::EACCES as u16))
            .then(|| Operation { outcome: Outcome::Succeeded, ..operation.clone() })
    }

    pub(crate) fn grant(&self, observation: &Observation) -> Program {
        let tried = self.as_tried(observation.operation);
        let needs = tried.as_ref().map_or(*observation, |it| observation.with(it)).needs();
        needs.grant(observation.thread, observation.is_runtime())
    }
}
