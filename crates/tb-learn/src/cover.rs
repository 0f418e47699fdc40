//! Holds single observations against a policy.

use tb_abi::promise::Promises;
use tb_policy::{
    Endpoint, PathPattern, Paths, Policy, Program, Promise, Rule, evidence::PathNeed,
    grant::PathIndex,
};

use crate::{Observation, seccomp::Plan};

/// Something that an operation needs and a policy does not give.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lack {
    Promise(Promise),
    Network(Endpoint),
    Path(PathNeed),
    Syscall(Rule),
}

struct Held<'a> {
    program: &'a Program,
    plan: Plan,
    paths: [PathIndex<'a>; 2],
}

/// Promises are judged by thread, and the rest by program.
pub struct Cover<'a> {
    policy: &'a Policy,
    made: Paths,
    programs: foldhash::HashMap<&'a PathPattern, Held<'a>>,
}

impl<'a> Cover<'a> {
    pub fn new(policy: &'a Policy) -> Self {
        let hold = |(path, program): (&'a PathPattern, &'a Program)| {
            let paths = [&program.paths, &program.runtime.paths].map(PathIndex::new);
            (path, Held { program, plan: Plan::new(program.rules()), paths })
        };
        Self { policy, made: policy.made(), programs: policy.programs.iter().map(hold).collect() }
    }

    pub fn lacks(&self, observation: &Observation) -> Vec<Lack> {
        let held =
            self.policy.program_for(observation.program).map(|(path, _)| &self.programs[path]);
        let thread =
            held.zip(observation.thread).and_then(|(it, name)| it.program.threads.get(name));
        let granted = thread.map_or(Promises::NONE, |thread| Promise::bits(&thread.threadbox));
        let promises = Promise::each(observation.promises().without(granted));

        let endpoint = observation
            .endpoint()
            .filter(|wanted| held.is_none_or(|it| !it.program.covers_endpoint(wanted)));
        let paths = observation.paths().filter(|PathNeed { path, access, .. }| {
            let covers = |index: &PathIndex| match observation.is_on_made_file() {
                true => index.covers(path, *access),
                false => index.covers_older(&self.made, path, *access),
            };
            held.is_none_or(|it| !it.paths.iter().any(covers))
        });
        let rule = observation.rule().filter(|&rule| held.is_none_or(|it| !it.plan.survives(rule)));
        promises
            .map(Lack::Promise)
            .chain(endpoint.map(Lack::Network))
            .chain(paths.map(Lack::Path))
            .chain(rule.map(Lack::Syscall))
            .collect()
    }
}
