//! What `tb show --json` prints. Programs rely on these fields: add to them, and change none.

use std::collections::BTreeSet;

use serde::Serialize;
use tb_learn::{remedy, seccomp::Plan, unveil::unveils};
use tb_policy::{
    ARCHITECTURE, Access, Endpoint, Errno, Matter, PathPattern, Pledge, Policy, Promise,
    Restrictions, Right, RightKind, Rule, Syscall,
};

#[derive(Serialize)]
pub(crate) struct Report<'a> {
    version: u32,
    architecture: &'static str,
    complete: bool,
    incomplete_reasons: &'a BTreeSet<String>,
    programs: Vec<Program<'a>>,
    hide: &'a BTreeSet<PathPattern>,
    read_only: &'a BTreeSet<PathPattern>,
    deny: Vec<Denial<'a>>,
    log: &'a BTreeSet<Matter>,
}

#[derive(Serialize)]
struct Denial<'a> {
    rule: &'a Matter,
    errno: &'a Errno,
}

#[derive(Serialize)]
struct Program<'a> {
    path: &'a PathPattern,
    start_up_seen: bool,
    syscalls: BTreeSet<Syscall>,
    implied_syscalls: BTreeSet<Syscall>,
    seccomp: Vec<Allowed>,
    pledge: &'a BTreeSet<Pledge>,
    pledge_after_start_up: BTreeSet<Pledge>,
    start_up_ends: &'a BTreeSet<String>,
    beyond_pledge: &'a BTreeSet<String>,
    beyond_threadbox: &'a BTreeSet<String>,
    unveil: Vec<Unveil>,
    paths: Vec<Path>,
    network: &'a BTreeSet<Endpoint>,
    descriptors: Vec<Descriptor<'a>>,
    cap_enter: &'a BTreeSet<String>,
    after_cap_enter: Vec<LaterUse<'a>>,
    threads: Vec<Thread<'a>>,
}

#[derive(Serialize)]
struct Allowed {
    rule: Rule,
    #[serde(skip_serializing_if = "Option::is_none")]
    implied_because: Option<&'static str>,
}

#[derive(Serialize)]
struct LaterUse<'a> {
    what: &'a str,
    remedy: &'static str,
}

#[derive(Serialize)]
struct Unveil {
    path: PathPattern,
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
    rights: Vec<Right>,
    fcntls: Vec<Right>,
    ioctls: Vec<Right>,
}

#[derive(Serialize)]
struct Thread<'a> {
    name: &'a str,
    threadbox: &'a BTreeSet<Promise>,
    syscalls: BTreeSet<Syscall>,
    seccomp: &'a BTreeSet<Rule>,
}

impl<'a> Program<'a> {
    fn of((path, program): (&'a PathPattern, &'a tb_policy::Program)) -> Self {
        let (syscalls, plan) = (program.syscalls(), Plan::new(program.rules()));
        let paths = program.all_paths().into_iter().map(|(path, access)| Path {
            runtime: !program.paths.contains_key(&path),
            path,
            access,
        });
        let threads = program.threads.iter().map(|(name, thread)| Thread {
            name,
            threadbox: &thread.threadbox,
            syscalls: thread.syscalls.iter().map(|rule| rule.call).collect(),
            seccomp: &thread.syscalls,
        });
        Self {
            path,
            start_up_seen: !program.start_up_unseen,
            implied_syscalls: plan
                .implied
                .iter()
                .map(|(rule, _)| rule.call)
                .filter(|call| !syscalls.contains(call))
                .collect(),
            seccomp: plan
                .allowed()
                .map(|(rule, implied_because)| Allowed { rule, implied_because })
                .collect(),
            pledge_after_start_up: program.narrowed_pledge(),
            start_up_ends: &program.start_up_ends,
            cap_enter: &program.capsicum.enter,
            after_cap_enter: program
                .capsicum
                .later
                .iter()
                .map(|what| LaterUse { what, remedy: remedy(what) })
                .collect(),
            syscalls,
            pledge: &program.pledge,
            beyond_pledge: &program.beyond_pledge,
            beyond_threadbox: &program.beyond_threadbox,
            unveil: unveils(program)
                .entries
                .into_iter()
                .map(|(path, permissions)| Unveil { path, permissions })
                .collect(),
            paths: paths.collect(),
            network: &program.network,
            descriptors: program
                .descriptors
                .iter()
                .map(|(name, held)| {
                    let [rights, fcntls, ioctls] =
                        [RightKind::Right, RightKind::Fcntl, RightKind::Ioctl]
                            .map(|kind| kind.among(held).collect());
                    Descriptor { name, rights, fcntls, ioctls }
                })
                .collect(),
            threads: threads.collect(),
        }
    }
}

impl<'a> Report<'a> {
    pub(crate) fn of(policy: &'a Policy) -> Self {
        let Restrictions { deny, log, hide, read_only } = &policy.restrictions;
        Self {
            version: 1,
            architecture: ARCHITECTURE,
            complete: policy.is_complete(),
            incomplete_reasons: &policy.incomplete,
            programs: policy.programs_in_order().map(Program::of).collect(),
            hide,
            read_only,
            deny: deny.iter().map(|(rule, errno)| Denial { rule, errno }).collect(),
            log,
        }
    }
}
