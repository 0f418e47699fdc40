//! Enforces a policy on a whole tree of programs, without root.

mod acts;
mod broker;
mod by_name;
mod calls;
mod complain;
mod files;
mod guard;
pub mod lsm;

use std::{os::fd::AsRawFd, path::PathBuf};

pub use complain::Complaint;
pub use files::abi as landlock_abi;
pub use guard::{Remedy, Violation};
use tb_abi::promise::Promises;
use tb_learn::landlock::{self, PathError};
use tb_policy::{Access, PathPattern, Paths, Policy, Program, Variables};
use tb_supervisor::{
    Ending, Launch, LaunchError, Signals, Supervisor, Tracing, filter::install_with_listener,
};
use tb_threadbox::{filters, notice::Notice};
use tb_trace::{
    OUTPUTS,
    executable::{self, Kind},
};

use crate::{broker::Broker, by_name::ByName, calls::Calls, files::Ruleset, guard::Guard};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mechanism {
    SeccompAndLandlock,
    Seccomp,
    /// The pledge through seccomp, and its unveil list through Landlock.
    Pledge,
    /// Each thread's promises, by its name.
    Threadbox,
}

impl Mechanism {
    fn limits_paths(self) -> bool {
        matches!(self, Self::SeccompAndLandlock | Self::Pledge)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Path(#[from] PathError),
    #[error(
        "this kernel cannot enforce {part}, which needs {need}; use such a kernel, or `--as seccomp` to enforce only syscalls"
    )]
    Kernel { part: &'static str, need: &'static str },
    #[error("the program makes {} and runs it, which Landlock allows only in a directory that is granted whole; make its directory beforehand, keep secrets out of it, and learn again", tb_policy::text::Printable(.0))]
    MadeAndRun(PathPattern),
    #[error("Landlock refused a rule")]
    Landlock(#[from] ::landlock::RulesetError),
    #[error(
        "the policy has too many rules on arguments for one seccomp filter; allow a call whole, such as `ioctl`"
    )]
    FilterTooLong,
    #[error(transparent)]
    Launch(#[from] LaunchError),
}

/// Whoever is told what happens under a sandbox.
pub trait Reporter {
    fn violation(&mut self, violation: Violation);
    /// About a thread that declared promises of its own.
    fn notice(&mut self, notice: Notice);
    /// The program has exited, and left this many processes running.
    fn outlived(&mut self, processes: usize);
}

/// A policy, made ready for one run from one directory.
pub struct Sandbox<'a> {
    policy: &'a Policy,
    tree: Program,
    mechanism: Mechanism,
    variables: Variables,
    /// With their variables put in.
    paths: Paths,
    calls: Calls,
}

impl<'a> Sandbox<'a> {
    pub fn new(policy: &'a Policy, mechanism: Mechanism, launch: &Launch) -> Result<Self, Error> {
        let (tree, variables) = (policy.tree(), launch.variables());
        let mut paths = Paths::new();
        if mechanism.limits_paths() {
            paths = landlock::expand(&tree, &variables, |secret| secret.exists())?;
            let mut grant = |file: PathBuf, access| {
                paths.entry(Variables::default().generalise(&file)).or_default().insert(access);
            };
            // The program can write to these already, and `/dev/stderr` leads to them.
            let outputs = OUTPUTS.iter().filter_map(|stream| std::fs::canonicalize(stream).ok());
            outputs.chain([OUTPUTS[0].into()]).for_each(|file| grant(file, Access::Write));
            // The command may be another build of the program, and somewhere else.
            command_files(launch).into_iter().for_each(|file| grant(file, Access::Execute));
        }
        let is_run_from_nowhere =
            |(path, access): &(&PathPattern, &std::collections::BTreeSet<Access>)| {
                access.contains(&Access::Execute) && broker::comes_and_goes(&paths, path).is_some()
            };
        if let Some((path, _)) = paths.iter().find(is_run_from_nowhere) {
            return Err(Error::MadeAndRun(path.clone()));
        }
        Ok(Self { calls: Calls::new(&tree, mechanism), policy, tree, mechanism, variables, paths })
    }

    /// Whether a process other than the first may need a path in `/proc/self`, for which a Landlock
    /// rule serves only one.
    fn is_needed_by_children(&self, path: &PathPattern) -> bool {
        self.policy.programs.iter().any(|(name, program)| {
            let is_child = !self.policy.launched.contains(name)
                || program.threads.keys().any(|thread| thread.contains("forked"));
            is_child
                && (program.paths.contains_key(path) || program.runtime.paths.contains_key(path))
        })
    }

    /// Runs the program until its whole tree has exited.
    pub fn run(
        &self,
        launch: &Launch,
        signals: &Signals,
        reporter: &mut dyn Reporter,
    ) -> Result<Ending, Error> {
        let mut ruleset = self.mechanism.limits_paths().then(|| Ruleset::new(self)).transpose()?;
        let broker =
            Broker::new(&self.paths, &self.variables, |path| self.is_needed_by_children(path));
        let is_by_name = self.mechanism == Mechanism::Threadbox;
        let refereed =
            (is_by_name || self.calls.has_threadbox).then(|| filters::supervised(Promises::NONE));
        let needs_referee =
            |call| refereed.as_ref().is_some_and(|refereed| refereed.may_notify(call));
        let own = self.calls.verdicts(|case| broker.handles(case) || needs_referee(case.0));
        let filter = refereed.as_ref().filter(|_| is_by_name).unwrap_or(&own).compile();
        if filter.0.len() > libc::BPF_MAXINSNS as usize {
            return Err(Error::FilterTooLong);
        }

        let ruleset_descriptor = ruleset.as_ref().map(|ruleset| ruleset.descriptor.as_raw_fd());
        let prepare = || {
            launch.become_user()?;
            nix::sys::prctl::set_no_new_privs()?;
            ruleset_descriptor.map_or(Ok(()), files::restrict_self)?;
            install_with_listener(&filter).map(Some)
        };
        let may_trace = (broker.is_needed() || refereed.is_some())
            && !self.tree.syscalls().iter().any(|call| call.native_name() == "ptrace");
        let tracing = match (is_by_name, may_trace) {
            (true, _) => Tracing::Always,
            (_, true) => Tracing::WherePermitted,
            _ => Tracing::Never,
        };
        // SAFETY: `prepare` only makes syscalls.
        let supervisor = unsafe { Supervisor::launch(launch, signals, tracing, prepare) }?;
        // The child waits, and only now is it known whose `/proc/self` is meant.
        if let Some((ruleset, process)) = ruleset.as_mut().zip(supervisor.launched()) {
            ruleset.allow(&self.paths, process, &self.variables)?;
        }
        if is_by_name {
            return Ok(supervisor.run(&mut ByName::new(self, reporter))?);
        }
        Ok(supervisor.run(&mut Guard::new(self, broker, reporter))?)
    }
}

/// The command's own file, and the interpreters and the loader that starting it takes.
fn command_files(launch: &Launch) -> Vec<PathBuf> {
    const MAX_INTERPRETERS: usize = 5;
    let is_runnable = |file: &PathBuf| {
        file.is_file() && nix::unistd::access(file, nix::unistd::AccessFlags::X_OK).is_ok()
    };
    let first =
        launch.candidates().into_iter().find(is_runnable).and_then(|file| file.canonicalize().ok());
    let next = |file: &PathBuf| match executable::kind(file)? {
        Kind::Script(next) | Kind::Dynamic(next) => next.canonicalize().ok(),
        Kind::Static => None,
    };
    std::iter::successors(first, next).take(MAX_INTERPRETERS + 1).collect()
}
