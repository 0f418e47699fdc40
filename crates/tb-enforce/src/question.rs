//! What tb asks about an operation that a policy lacks, and what the answers mean.

use std::collections::BTreeSet;

use tb_policy::{Errno, Matter, PathPattern, Pledge, Policy, Promise};

use crate::Deed;

#[derive(Clone, Debug)]
pub struct Question {
    pub deed: Deed,
    /// What the policy would have to grant.
    pub lacks: Vec<Matter>,
    /// Directories that could be granted in place of the paths, the nearest first. None has a secret.
    pub wider: Vec<PathPattern>,
    /// The usual errno for refusing it.
    pub errno: Errno,
    /// What it needs under the other mechanisms.
    pub pledges: BTreeSet<Pledge>,
    pub promises: BTreeSet<Promise>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Once,
    Always,
    /// Always, and for all of one of [`Question::wider`].
    Widen(PathPattern),
    Deny(Errno),
    /// Ends the whole tree, as a violation does.
    Kill,
}

/// Whoever answers. Keeping a lasting answer in the policy's file is its job too.
pub trait Asker: Send + Sync {
    /// It is called on a thread of its own, for one question at a time, and may block for as long as
    /// it likes: only the caller waits. The run may end meanwhile.
    fn ask(&self, question: &Question) -> Answer;
}

impl Question {
    /// Adds to `policy` what an answer grants for good, and says whether there is any such thing.
    pub fn apply(&self, answer: &Answer, policy: &mut Policy) -> bool {
        let wider = match answer {
            Answer::Always => None,
            Answer::Widen(wider) => Some(wider),
            Answer::Once | Answer::Deny(_) | Answer::Kill => return false,
        };
        // With nothing granted, the first program cannot start another unasked.
        if policy.programs.is_empty() {
            policy.launched.insert(self.deed.program.clone());
        }
        let program = policy.programs.entry(self.deed.program.clone()).or_default();
        program.pledge.extend(&self.pledges);
        program.pledge_after_start_up.iter_mut().for_each(|later| later.extend(&self.pledges));
        let thread = program.threads.entry(self.deed.thread.clone()).or_default();
        thread.threadbox.extend(&self.promises);
        for lack in &self.lacks {
            match lack {
                Matter::Call(rule) => drop(thread.syscalls.insert(*rule)),
                Matter::Network(endpoint) => drop(program.network.insert(endpoint.clone())),
                Matter::Path(access, path) => {
                    let entry = wider.filter(|wider| wider.covers(path)).unwrap_or(path);
                    program.paths.entry(entry.clone()).or_default().insert(*access);
                }
            }
        }
        true
    }
}
