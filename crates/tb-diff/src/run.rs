//! What one run needed, observation by observation, less what differs between runs of the same code.

use std::{collections::BTreeSet, ops::Bound, path::Path};

use tb_abi::spec::whom;
use tb_learn::{
    Learned, Observation, Observations, is_on_locale, is_on_time_zone, pledge::Need, reads_limits,
};
use tb_policy::{
    Access, PathPattern, Pledge, Policy, Program, Promise, Right, Rule, Variables,
    event::{Operation, Socket, Stream},
    evidence::{Cause, Evidence, Needs},
    grant::{Grant, PathIndex},
    signature::Field,
};

use crate::pairing::Pairing;

/// Calls that fail harmlessly under a filter that allows the second, and that a program makes or not
/// by what its streams are, or by chance.
#[rustfmt::skip]
const FALLBACKS: &[(&str, &str)] = &[
    (tb_learn::seccomp::DISPENSABLE, "exit"),
    ("copy_file_range ioctl(FICLONE)", "read"),
];

/// What a policy calls the file behind stdout or stderr.
const OUTPUT: &str = "/dev/stdout";

/// The starts of the names of HotSpot's own threads. It starts them as load calls for them, each from
/// whichever other notices.
#[rustfmt::skip]
const JVM_THREADS: &[&str] = &["C1 CompilerThre", "C2 CompilerThre", "GC Thread#", "G1 ", "VM Thread", "VM Periodic Tas"];

/// What glibc reads on a thread that is ended early, as Python ends those that outlast it.
const UNWINDER: [&str; 2] = ["ld.so.cache", "libgcc_s.so.1"];

pub(crate) fn fallbacks(allowed: &BTreeSet<Rule>) -> impl Iterator<Item = Rule> {
    let rows = FALLBACKS.iter().filter(|(_, instead)| allowed.contains(&Rule::spelled(instead)));
    rows.flat_map(|(calls, _)| calls.split_whitespace().map(Rule::spelled))
}

/// Whether a call only asks about a standard stream that is, or may be, a terminal.
fn probes_stream(operation: &Operation, rule: Rule) -> bool {
    const PROBES: [&str; 3] = ["ioctl(TIOCGWINSZ)", "ioctl(TIOCGPTN)", "ioctl(TIOCGPGRP)"];
    operation.name() == "ioctl"
        && operation.descriptor(0).is_some_and(|it| it.stream.is_some())
        && PROBES.into_iter().any(|probe| Rule::spelled(probe) == rule)
}

fn is_stream(descriptor: &str) -> bool {
    Stream::ALL.iter().any(|stream| stream.name() == descriptor)
}

/// Whether a run needed some of a permission, though not all.
pub(crate) fn uses(run: &Program, grant: Grant) -> bool {
    fn from(pattern: &str) -> (&str, (Bound<&str>, Bound<&str>)) {
        let start = pattern.split('*').next().unwrap_or_default().trim_end_matches(['?', '/']);
        (start, (Bound::Included(start), Bound::Unbounded))
    }
    match grant {
        Grant::Path(pattern, held) | Grant::RuntimePath(pattern, held) => {
            let (start, range) = from(pattern.as_str());
            [&run.paths, &run.runtime.paths].into_iter().any(|paths| {
                let near = paths.range::<str, _>(range);
                let is_near = |path: &PathPattern| match pattern.as_str().contains('*') {
                    true => path.as_str().starts_with(start),
                    false => path == pattern,
                };
                near.take_while(|(path, _)| is_near(path)).any(|(path, access)| {
                    (pattern.covers(path) || path.as_str() == start)
                        && access.iter().any(|&it| held.includes(it))
                })
            })
        }
        Grant::Right(name, _) if is_stream(name) => true,
        Grant::Right(pattern, right) => {
            let (start, range) = from(pattern);
            let near = run.descriptors.range::<str, _>(range);
            near.take_while(|(name, _)| pattern.contains('*') && name.starts_with(start)).any(
                |(name, it)| PathPattern::spelling_covers(pattern, name) && it.contains(&right),
            )
        }
        Grant::Network(held) => run.network.iter().any(|endpoint| held.covers(endpoint)),
        Grant::Syscall(_, held) | Grant::RuntimeSyscall(held) => {
            !held.is_narrowed()
                && run.threads.values().any(|thread| {
                    thread.syscalls.iter().any(|rule| rule.is_narrowed() && rule.call == held.call)
                })
        }
        Grant::Pledge(_) | Grant::Promise(..) => false,
    }
}

/// What the policy has for the program that an observation is of.
struct Known<'a> {
    program: &'a Program,
    is_jvm: bool,
    is_go: bool,
    reads_limits: bool,
    /// Its paths that this run, being elsewhere, spells otherwise, by that spelling.
    respelled: foldhash::HashMap<PathPattern, &'a PathPattern>,
}

impl<'a> Known<'a> {
    fn new(program: &'a Program, variables: &Variables, is_go: bool) -> Self {
        let paths = || program.paths.keys().chain(program.runtime.paths.keys());
        let respell = |path: &'a PathPattern| {
            let fixed = path.fixed_part();
            let here = variables.generalise(&variables.expand(&fixed)?.literal()?);
            let rest = path.as_str().strip_prefix(fixed.as_str()).filter(|_| here != fixed)?;
            Some((PathPattern::from_spelling(format!("{here}{rest}")), path))
        };
        let limits = PathPattern::from_spelling("/sys/fs/cgroup/*");
        Self {
            program,
            is_go,
            is_jvm: paths().any(|path| path.as_str().ends_with("/libjvm.so")),
            reads_limits: PathIndex::new(&program.paths).covers(&limits, Access::Read),
            respelled: paths().filter_map(respell).collect(),
        }
    }

    /// A path as the policy spells it, where both name the same place.
    fn spell(&self, path: &str) -> Option<PathPattern> {
        let trees = path.rmatch_indices('/').map(|(end, _)| (format!("{}/*", &path[..end]), end));
        let mut tops = [(path.to_owned(), path.len())].into_iter().chain(trees);
        tops.find_map(|(top, end)| {
            let theirs = self.respelled.get(top.as_str())?.as_str();
            let theirs = if end < path.len() { theirs.strip_suffix("/*")? } else { theirs };
            Some(PathPattern::from_spelling(format!("{theirs}{}", &path[end..])))
        })
    }

    /// Takes out of `needs` what is no fault of the code's.
    fn excuse(&self, observation: &Observation, needs: &mut Needs) {
        let Observation { operation, thread, .. } = *observation;
        if observation.is_runtime() && is_on_locale(operation) {
            return *needs = Needs::default();
        }
        if observation.is_runtime() && is_on_time_zone(operation) {
            needs.paths.clear();
        }
        if needs.rule.is_some_and(|rule| probes_stream(operation, rule)) {
            needs.pledges.clear();
        }
        // Reopened, an output is a file, a terminal or a pipe, and may always be written.
        if operation.files().eq([Path::new(OUTPUT)]) {
            needs.paths.retain(|need| need.access != Access::Write);
            needs.rights.clear();
        }
        if self.program.descriptors.contains_key(OUTPUT) {
            needs.rights.retain(|name, rights| {
                name != "pipe" || !rights.is_subset(&self.program.descriptors[OUTPUT])
            });
        }
        // libuv holds it in reserve if a stream is a pipe, and does as well without.
        if operation.files().eq([Path::new("/dev/null")]) {
            needs.paths.retain(|need| need.access != Access::Read);
            needs.rights.clear();
        }
        if self.is_jvm && self.reads_limits && reads_limits(operation) {
            needs.promises.clear();
        }
        let is_jvms = |name: &str| JVM_THREADS.iter().any(|start| name.starts_with(start));
        if self.is_jvm && thread.is_some_and(is_jvms) {
            needs.promises.retain(|it| !matches!(it, Promise::Threading | Promise::Rpath));
        }
        if self.is_go {
            let threads = || self.program.threads.values();
            needs.promises.retain(|it| !threads().any(|thread| thread.threadbox.contains(it)));
            needs.rights.retain(|_, _| operation.name() != "epoll_pwait");
            // It preempts a goroutine with a signal.
            needs.rule.take_if(|_| {
                operation.name() == "tgkill" && operation.value(Field::Whom) == Some(whom::CALLER)
            });
        }
        let is_unwinders = |file: &Path| UNWINDER.iter().any(|name| file.ends_with(name));
        if observation.is_runtime() && operation.files().any(is_unwinders) {
            needs.promises.remove(&Promise::Rpath);
        }
        if let Need::Any(choices) = observation.pledge()
            && let Some(&held) = choices.iter().find(|it| self.program.pledge.contains(it))
        {
            needs.pledges = [held].into();
        }
        self.name_descriptors(needs);
        for need in needs.paths.iter_mut().filter(|_| !self.respelled.is_empty()) {
            self.spell(need.path.as_str()).into_iter().for_each(|path| need.path = path);
        }
    }

    fn name_descriptors(&self, needs: &mut Needs) {
        // What a stream needs depends on whether it is a terminal, a pipe or a file.
        needs.rights.retain(|name, _| !is_stream(name));
        // A TCP socket has no role until it listens or connects, and recorders differ on when that is.
        const ROLES: [&str; 3] = [Socket::TCP_FRESH, Socket::TCP_SERVER, Socket::TCP_CLIENT];
        for (name, rights) in std::mem::take(&mut needs.rights) {
            let respelled = (!self.respelled.is_empty()).then(|| self.spell(&name)).flatten();
            let name = respelled.map_or(name, |path| path.to_string());
            let has = |role: &&str, right: &Right| {
                self.program.descriptors.get(*role).is_some_and(|held| held.contains(right))
            };
            for right in rights {
                let roles = ROLES.into_iter().filter(|_| name == Socket::TCP_FRESH);
                let role = roles.into_iter().find(|role| has(role, &right));
                needs
                    .rights
                    .entry(role.map_or(name.clone(), str::to_owned))
                    .or_default()
                    .insert(right);
            }
        }
    }
}

/// Returns whether any of it is new.
fn add(program: &mut Program, observation: &Observation, needs: &Needs) -> bool {
    fn put<T: Ord>(set: &mut BTreeSet<T>, items: impl IntoIterator<Item = T>) -> bool {
        let before = set.len();
        set.extend(items);
        set.len() > before
    }
    let mut is_new = match observation.thread {
        Some(name) => {
            let thread = program.threads.entry(name.to_owned()).or_default();
            put(&mut thread.threadbox, needs.promises.clone())
                | put(&mut thread.syscalls, needs.rule)
        }
        None => put(&mut program.runtime.syscalls, needs.rule),
    };
    is_new |= put(&mut program.pledge, needs.pledges.clone());
    is_new |= put(&mut program.network, needs.endpoint.clone());
    let paths =
        if observation.is_runtime() { &mut program.runtime.paths } else { &mut program.paths };
    for need in &needs.paths {
        is_new |= paths.entry(need.path.clone()).or_default().insert(need.access);
    }
    for (name, rights) in &needs.rights {
        is_new |= put(program.descriptors.entry(name.clone()).or_default(), rights.clone());
    }
    is_new
}

pub(crate) struct Run {
    /// Nothing in it is folded.
    pub(crate) needs: Policy,
    pub(crate) evidence: Evidence,
}

impl Run {
    pub(crate) fn new(
        old: &Policy,
        pairing: &Pairing,
        observations: &mut Observations,
        Learned { policy: learned, start_up_ends, .. }: &Learned,
        is_go: impl Fn(&PathPattern) -> bool,
    ) -> Self {
        let (nothing, variables) = (Program::default(), observations.variables().clone());
        let (mut needs, mut known) = (Policy::default(), foldhash::HashMap::default());
        needs.launched.clone_from(&learned.launched);
        for (path, program) in &learned.programs {
            let held = pairing.of_new[path].program.map_or(&nothing, |it| &old.programs[it]);
            known.insert(path, Known::new(held, &variables, is_go(path)));
            // These follow from the order of the whole run, or name no path.
            let whole = Program {
                pledge: [Pledge::Stdio].into(),
                pledge_after_start_up: program.pledge_after_start_up.clone(),
                start_up_ends: start_up_ends[path].clone(),
                beyond_pledge: program.beyond_pledge.clone(),
                beyond_threadbox: program.beyond_threadbox.clone(),
                capsicum: program.capsicum.clone(),
                ..Program::default()
            };
            needs.programs.insert(path.clone(), whole);
        }
        let mut evidence = Evidence::default();
        observations.each(|observation| {
            let path = observation.program;
            let mut its = observation.needs();
            known[path].excuse(&observation, &mut its);
            let program = needs.programs.entry(path.clone()).or_default();
            if add(program, &observation, &its) || observation.stack.is_some() {
                let cause = Cause { needs: its, ..observation.cause() };
                evidence.0.entry(path.clone()).or_default().push(cause);
            }
        });
        Self { needs, evidence }
    }
}
