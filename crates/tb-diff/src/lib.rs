//! How two policies differ by meaning, and reports of it. It needs no kernel and no root.

mod arguments;
mod compare;
mod finding;
mod hazard;
mod held;
mod pairing;
mod profile;
pub mod report;
mod restrictions;
mod run;
mod seccomp;

use tb_learn::{Learned, Observations};
use tb_policy::{PathPattern, Policy, Variables, evidence::Evidence};

use self::{compare::Comparison, pairing::Pairing, run::Run};
pub use self::{
    finding::{Change, Finding, Kind, Mechanism},
    hazard::{Hazard, Risk},
    profile::{Profile, ProfileError},
};

/// One side of a comparison.
#[derive(Clone, Copy)]
pub enum Side<'a> {
    Policy(&'a Policy),
    Profile(&'a Profile),
}

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// Only this mechanism's findings.
    pub mechanism: Option<Mechanism>,
    /// In a run, judge each thread's syscalls by its own list and not by its program's.
    pub by_thread: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a seccomp profile says nothing of {}; drop --as", .0.word())]
    NotInProfile(Mechanism),
    #[error("the profile's rules on the arguments of {0} are too tangled to compare; use fewer")]
    Tangled(tb_policy::Syscall),
}

/// What `new` allows that `old` does not, riskiest first, and then the other differences.
/// `evidence` gives that of `new`, and is called only if something grew.
pub fn compare(
    old: Side,
    new: Side,
    evidence: impl FnOnce() -> Evidence,
    options: Options,
) -> Result<Vec<Finding>, Error> {
    let drafts = match (old, new) {
        (Side::Policy(old), Side::Policy(new)) => {
            let pairing = Pairing::new(old, new, &Variables::default());
            Comparison { old, new, pairing: &pairing, options, learned: None }.drafts()
        }
        _ => seccomp::drafts(old, new, options)?,
    };
    Ok(finding::finish(drafts, evidence, options))
}

/// The same for a recorded run, from which `learned` was derived. Each observation is held against
/// `old`, so a directory that `learned` folds is no growth if `old` lists its files.
pub fn check_run(
    old: Side,
    observations: &mut Observations,
    learned: &Learned,
    is_go: impl Fn(&PathPattern) -> bool,
    options: Options,
) -> Result<Vec<Finding>, Error> {
    let Side::Policy(old) = old else {
        return compare(old, Side::Policy(&learned.policy), || observations.evidence(), options);
    };
    let pairing = Pairing::new(old, &learned.policy, observations.variables());
    let Run { needs, evidence } = Run::new(old, &pairing, observations, learned, is_go);
    let drafts =
        Comparison { old, new: &needs, pairing: &pairing, options, learned: Some(&learned.policy) }
            .drafts();
    Ok(finding::finish(drafts, || evidence, options))
}
