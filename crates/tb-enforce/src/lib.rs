//! Enforces a policy on a whole tree of programs, without root.

mod acts;
mod asking;
mod broker;
mod by_name;
mod callers;
mod calls;
mod complain;
mod errand;
mod files;
mod guard;
mod launch;
mod lookup;
pub mod lsm;
mod question;
mod rules;
mod trail;
mod view;
mod witness;
mod zones;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

pub use complain::Complaint;
pub use files::abi as landlock_abi;
pub use guard::{Remedy, Violation};
pub use lookup::matches;
pub use question::{Answer, Asker, Question};
use tb_learn::landlock::{self, PathError};
use tb_policy::{
    Access, Direction, Endpoint, Host, Matter, PathPattern, Paths, Policy, Program, Variables,
    event::Operation, grant::comes_and_goes, text::Printable,
};
use tb_supervisor::{Launch, LaunchError};
use tb_threadbox::notice::Notice;
use tb_trace::{
    OUTPUTS,
    executable::{self},
};
pub use trail::{Deed, Trail};
pub use view::ViewError;
pub use witness::Witness;

use crate::{calls::Calls, rules::Rules};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mechanism {
    SeccompAndLandlock,
    Seccomp,
    /// The pledge through seccomp, and its unveil list through Landlock.
    Pledge,
    /// Each thread's promises, by its name.
    Threadbox,
    /// Only the restrictions. This holds for a policy that has those and no programs.
    Nothing,
}

impl Mechanism {
    fn limits_paths(self) -> bool {
        matches!(self, Self::SeccompAndLandlock | Self::Pledge)
    }

    fn limits_ports(self) -> bool {
        self == Self::SeccompAndLandlock
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Path(#[from] PathError),
    #[error(
        "this kernel cannot enforce {part}, which needs {need}; use such a kernel, or `--as seccomp` with no `deny` or `log` rules to enforce only syscalls"
    )]
    Kernel { part: &'static str, need: &'static str },
    #[error("the program makes {} and runs it, which Landlock allows only in a directory that is granted whole; make its directory beforehand, keep secrets out of it, and learn again", Printable(.0))]
    MadeAndRun(PathPattern),
    #[error("Landlock refused a rule")]
    Landlock(#[from] ::landlock::RulesetError),
    #[error(
        "the policy has too many rules on arguments for one seccomp filter; allow a call whole, such as `ioctl`"
    )]
    FilterTooLong,
    #[error("cannot deny `{}`: {remedy}", Printable(.matter))]
    Undeniable { matter: Matter, remedy: &'static str },
    #[error(
        "tb is under another seccomp listener, such as that of an outer `tb run`, and needs its own for {0}; leave that to the outer sandbox, or run tb outside it"
    )]
    Nested(&'static str),
    #[error(
        "tb cannot ask under `--as threadbox`; leave `--as` out, and the answers add promises too"
    )]
    AsksByName,
    #[error("the policy has `log` rules, and there is no audit trail to write to")]
    NoTrail,
    #[error(transparent)]
    View(#[from] ViewError),
    #[error(transparent)]
    Launch(#[from] LaunchError),
}

/// Whoever is told what happens under a sandbox.
pub trait Reporter {
    fn violation(&mut self, violation: Violation);
    /// About a thread that declared promises of its own.
    fn notice(&mut self, notice: Notice);
    /// The program has exited, and left this many tasks running.
    fn outlived(&mut self, tasks: usize);
}

/// What a run has besides its policy.
#[derive(Clone, Default)]
pub struct Options {
    /// Is asked about what the policy lacks, which is otherwise refused.
    pub asker: Option<Arc<dyn Asker>>,
    /// Running a policy with `log` rules needs one.
    pub trail: Option<Trail>,
    /// Files that the program must not change, such as the policy that answers go to. The trail is one.
    pub protected: Vec<PathBuf>,
}

impl Options {
    fn own_files(&self) -> impl Iterator<Item = PathBuf> {
        let trail = self.trail.as_ref().and_then(|trail| trail.path.clone());
        self.protected.iter().filter_map(|file| std::path::absolute(file).ok()).chain(trail)
    }
}

/// A policy, made ready for one run from one directory.
pub struct Sandbox<'a> {
    policy: &'a Policy,
    tree: Program,
    mechanism: Mechanism,
    options: Options,
    variables: Variables,
    /// With their variables put in.
    paths: Paths,
    /// Those of them that are the broker's to serve.
    brokered: Paths,
    calls: Calls,
    rules: Rules,
}

/// A path as it is, with no variable.
fn spelled(path: &Path) -> PathPattern {
    Variables::default().generalise(path)
}

fn expand(pattern: &PathPattern, variables: &Variables) -> Result<PathPattern, PathError> {
    variables.expand(pattern).ok_or_else(|| PathError::Unset(pattern.clone()))
}

/// Whether a process other than the first may need a path in `/proc/self`, for which a Landlock
/// rule serves only one.
fn is_needed_by_children(policy: &Policy, path: &PathPattern) -> bool {
    policy.programs.iter().any(|(name, program)| {
        let is_child = !policy.launched.contains(name)
            || program.threads.keys().any(|thread| thread.contains("forked"));
        is_child && (program.paths.contains_key(path) || program.runtime.paths.contains_key(path))
    })
}

impl<'a> Sandbox<'a> {
    pub fn new(
        policy: &'a Policy,
        mechanism: Mechanism,
        launch: &Launch,
        options: Options,
    ) -> Result<Self, Error> {
        let is_asking = options.asker.is_some();
        let mechanism = match mechanism {
            Mechanism::Threadbox if is_asking => return Err(Error::AsksByName),
            _ if policy.only_restricts() && !is_asking => Mechanism::Nothing,
            mechanism => mechanism,
        };
        let (tree, variables) = (policy.tree(), launch.variables());
        let everything = (PathPattern::from_spelling("/*"), Access::ALL.iter().copied().collect());
        let mut paths = Paths::from([everything]);
        if mechanism.limits_paths() {
            paths = landlock::expand(&tree, &variables, |secret| secret.exists())?;
            let mut grant = |file: PathBuf, access| {
                paths.entry(spelled(&file)).or_default().insert(access);
            };
            // The program can write to these already, and `/dev/stderr` leads to them.
            let outputs = OUTPUTS.iter().filter_map(|stream| std::fs::canonicalize(stream).ok());
            outputs.chain([OUTPUTS[0].into()]).for_each(|file| grant(file, Access::Write));
            // The command may be another build of the program, and somewhere else.
            command_files(launch).into_iter().for_each(|file| grant(file, Access::Execute));
        }
        let is_run_from_nowhere =
            |(path, access): &(&PathPattern, &std::collections::BTreeSet<Access>)| {
                access.contains(&Access::Execute) && comes_and_goes(&paths, *path).is_some()
            };
        if let Some((path, _)) = paths.iter().find(is_run_from_nowhere) {
            return Err(Error::MadeAndRun(path.clone()));
        }
        let calls = Calls::new(&tree, mechanism);
        let asks_about_files = is_asking && mechanism.limits_paths();
        let mut rules =
            Rules::new(&policy.restrictions, &options, asks_about_files, &paths, &variables)?;
        if mechanism.limits_ports() && (is_asking || calls.can_use_tcp()) {
            let limited = [Direction::Bind, Direction::Connect]
                .into_iter()
                .filter(|&way| landlock::ports(&tree, way).is_some());
            limited.for_each(|direction| rules.close_ways_round_ports(direction));
        }
        Ok(Self {
            rules,
            calls: if is_asking { calls.for_asking() } else { calls },
            brokered: broker::own_entries(&paths, |path| is_needed_by_children(policy, path)),
            policy,
            tree,
            mechanism,
            options,
            variables,
            paths,
        })
    }

    fn asks_about_files(&self) -> bool {
        self.options.asker.is_some() && self.mechanism.limits_paths()
    }

    fn granted_ports(&self, direction: Direction) -> Option<std::collections::BTreeSet<u16>> {
        landlock::ports(&self.tree, direction).filter(|_| self.mechanism.limits_ports())
    }

    /// The endpoint of an operation on a TCP port that the policy does not grant.
    fn lacking_port(&self, operation: &Operation) -> Option<Endpoint> {
        tb_learn::endpoint(operation, false).filter(|Endpoint { direction, host }| {
            let Host::Tcp(_, Some(port)) = host else { return false };
            self.granted_ports(*direction).is_some_and(|ports| !ports.contains(port))
        })
    }
}

/// An executable, and the interpreters and the loader that starting it takes.
fn files_to_run(first: PathBuf) -> Vec<PathBuf> {
    executable::chain(first).map(|(file, _)| file).collect()
}

fn command_files(launch: &Launch) -> Vec<PathBuf> {
    let is_runnable = |file: &PathBuf| {
        file.is_file() && nix::unistd::access(file, nix::unistd::AccessFlags::X_OK).is_ok()
    };
    let first = launch.candidates().into_iter().find(is_runnable);
    first.and_then(|file| file.canonicalize().ok()).map(files_to_run).unwrap_or_default()
}
