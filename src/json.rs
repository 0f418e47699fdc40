//! What `tb show --json` prints. Programs rely on these fields: add to them, and change none.

use std::collections::BTreeSet;

use serde::Serialize;
use tb_learn::{implied::implied_by, unveil::unveils};
use tb_policy::{
    ARCHITECTURE, Access, Endpoint, PathPattern, Pledge, Policy, Promise, Right, Syscall,
};

#[derive(Serialize)]
pub(crate) struct Report<'a> {
    version: u32,
    architecture: &'static str,
    complete: bool,
    incomplete_reasons: &'a BTreeSet<String>,
    programs: Vec<Program<'a>>,
}

#[derive(Serialize)]
struct Program<'a> {
    path: &'a PathPattern,
    start_up_seen: bool,
    syscalls: BTreeSet<Syscall>,
    implied_syscalls: Vec<Syscall>,
    pledge: &'a BTreeSet<Pledge>,
    beyond_pledge: &'a BTreeSet<String>,
    unveil: Vec<Unveil<'a>>,
    paths: Vec<Path>,
    network: &'a BTreeSet<Endpoint>,
    descriptors: Vec<Descriptor<'a>>,
    threads: Vec<Thread<'a>>,
}

#[derive(Serialize)]
struct Unveil<'a> {
    path: &'a PathPattern,
    permissions: String,
}

#[derive(Serialize)]
struct Path {
    path: PathPattern,
    access: BTreeSet<Access>,
    /// Only the loader or libc needs it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    runtime: bool,
}

#[derive(Serialize)]
struct Descriptor<'a> {
    name: &'a str,
    rights: &'a BTreeSet<Right>,
}

#[derive(Serialize)]
struct Thread<'a> {
    name: &'a str,
    threadbox: &'a BTreeSet<Promise>,
    syscalls: &'a BTreeSet<Syscall>,
}

impl<'a> Program<'a> {
    fn of((path, program): (&'a PathPattern, &'a tb_policy::Program)) -> Self {
        let syscalls = program.syscalls();
        let paths = program.all_paths().into_iter().map(|(path, access)| Path {
            runtime: !program.paths.contains_key(&path),
            path,
            access,
        });
        let threads = program.threads.iter().map(|(name, thread)| Thread {
            name,
            threadbox: &thread.threadbox,
            syscalls: &thread.syscalls,
        });
        Self {
            path,
            start_up_seen: !program.start_up_unseen,
            implied_syscalls: implied_by(&syscalls).into_iter().map(|(call, _)| call).collect(),
            syscalls,
            pledge: &program.pledge,
            beyond_pledge: &program.beyond_pledge,
            unveil: unveils(program)
                .map(|(path, permissions)| Unveil { path, permissions })
                .collect(),
            paths: paths.collect(),
            network: &program.network,
            descriptors: program
                .descriptors
                .iter()
                .map(|(name, rights)| Descriptor { name, rights })
                .collect(),
            threads: threads.collect(),
        }
    }
}

impl<'a> Report<'a> {
    pub(crate) fn of(policy: &'a Policy) -> Self {
        Self {
            version: 1,
            architecture: ARCHITECTURE,
            complete: policy.is_complete(),
            incomplete_reasons: &policy.incomplete,
            programs: policy.programs_in_order().map(Program::of).collect(),
        }
    }
}
