//! One difference, as every report has it.

use std::cmp::Reverse;

use tb_policy::{
    PathPattern,
    evidence::{Cause, Evidence},
    grant::Grant,
};

use crate::{Hazard, Options, Risk, hazard};

/// How many findings, from the riskiest down, have their causes looked up.
const EXPLAINED: usize = 500;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    Seccomp,
    Landlock,
    Pledge,
    Capsicum,
    Threadbox,
}

impl Mechanism {
    pub const fn word(self) -> &'static str {
        match self {
            Self::Seccomp => "seccomp",
            Self::Landlock => "landlock",
            Self::Pledge => "pledge",
            Self::Capsicum => "capsicum",
            Self::Threadbox => "threadbox",
        }
    }
}

/// Which way a difference goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    Grew,
    /// Neither more nor less is allowed.
    Changed,
    Shrank,
}

/// What a finding is about, in the order in which findings of one risk are listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Program,
    Thread,
    Restriction,
    RestrictedUse,
    Promise,
    BeyondThreadbox,
    Network,
    Path,
    Syscall,
    Pledge,
    LatePledge,
    BeyondPledge,
    Right,
    LateUse,
    Log,
}

impl Kind {
    /// The codes for growing, changing and shrinking, which never change, and what this is.
    #[rustfmt::skip]
    const fn row(self) -> ([&'static str; 3], &'static str) {
        match self {
            Self::Program => (["program-added", "program-renamed", "program-removed"], "An executable in the tree"),
            Self::Thread => (["", "thread-renamed", ""], "A thread that has only another name"),
            Self::Restriction => (["restriction-lifted", "errno-changed", "restriction-added"], "An entry of deny, hide or read_only"),
            Self::RestrictedUse => (["restricted-use", "", ""], "A run did what deny, hide or read_only rules out"),
            Self::Promise => (["promise-added", "", "promise-removed"], "A thread's Threadbox promise"),
            Self::BeyondThreadbox => (["beyond-threadbox-added", "", "beyond-threadbox-removed"], "A call that no Threadbox promise allows"),
            Self::Network => (["network-added", "", "network-removed"], "An address to bind or connect to"),
            Self::Path => (["path-added", "", "path-removed"], "Access to a path"),
            Self::Syscall => (["syscall-added", "", "syscall-removed"], "A syscall, or arguments of one"),
            Self::Pledge => (["pledge-added", "", "pledge-removed"], "A pledge promise"),
            Self::LatePledge => (["late-pledge-added", "", "late-pledge-removed"], "A pledge promise that is kept after start-up"),
            Self::BeyondPledge => (["beyond-pledge-added", "", "beyond-pledge-removed"], "A call that no pledge promise allows"),
            Self::Right => (["right-added", "", "right-removed"], "A Capsicum right on a descriptor"),
            Self::LateUse => (["late-use-added", "", "late-use-removed"], "A use of a global namespace after cap_enter"),
            Self::Log => (["", "log-changed", ""], "An entry of log"),
        }
    }

    pub const fn description(self) -> &'static str {
        self.row().1
    }

    /// The mechanisms whose policies it is part of, its chief one first. With none, it concerns all.
    pub const fn mechanisms(self) -> &'static [Mechanism] {
        use Mechanism::*;
        match self {
            Self::Program | Self::Restriction | Self::RestrictedUse | Self::Log => &[],
            Self::Thread => &[Threadbox, Seccomp],
            Self::Promise | Self::BeyondThreadbox => &[Threadbox],
            Self::Network => &[Landlock],
            Self::Path => &[Landlock, Pledge],
            Self::Syscall => &[Seccomp],
            Self::Pledge | Self::LatePledge | Self::BeyondPledge => &[Pledge],
            Self::Right | Self::LateUse => &[Capsicum],
        }
    }
}

/// Its text comes from policies and traced programs, and each report escapes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub change: Change,
    pub kind: Kind,
    /// Only growth has one.
    pub hazard: Option<Hazard>,
    pub program: Option<String>,
    pub thread: Option<String>,
    /// Such as `promise net` or `read /etc/hosts`.
    pub what: String,
    pub note: Option<String>,
    pub cause: Option<Box<Cause>>,
}

impl Finding {
    pub fn code(&self) -> &'static str {
        self.kind.row().0[self.change as usize]
    }

    pub fn is_growth(&self) -> bool {
        self.change == Change::Grew
    }

    pub fn risk(&self) -> Option<Risk> {
        self.is_growth().then(|| self.hazard.map_or(Risk::Low, Hazard::risk))
    }
}

/// A finding whose cause is yet to be looked up, by the permission that it is about.
pub(crate) struct Draft<'a> {
    pub(crate) finding: Finding,
    program: Option<&'a PathPattern>,
    grant: Option<Grant<'a>>,
    /// The mechanisms that it is about, where those are not its kind's.
    only_for: Option<[Mechanism; 2]>,
}

impl<'a> Draft<'a> {
    pub(crate) fn new(
        change: Change,
        kind: Kind,
        program: Option<&'a PathPattern>,
        what: String,
    ) -> Self {
        let finding = Finding {
            change,
            kind,
            hazard: None,
            program: program.map(ToString::to_string),
            thread: None,
            what,
            note: None,
            cause: None,
        };
        Self { finding, program, grant: None, only_for: None }
    }

    pub(crate) fn of(change: Change, program: &'a PathPattern, grant: Grant<'a>) -> Self {
        let (kind, thread, what) = match grant {
            Grant::Promise(thread, it) => (Kind::Promise, Some(thread), format!("promise {it}")),
            Grant::Syscall(thread, rule) => {
                (Kind::Syscall, Some(thread), format!("syscall {rule}"))
            }
            Grant::RuntimeSyscall(_) => (Kind::Syscall, None, grant.to_string()),
            Grant::Pledge(_) => (Kind::Pledge, None, grant.to_string()),
            Grant::Network(_) => (Kind::Network, None, grant.to_string()),
            Grant::Path(..) | Grant::RuntimePath(..) => (Kind::Path, None, grant.to_string()),
            Grant::Right(..) => (Kind::Right, None, grant.to_string()),
        };
        let mut draft = Self::new(change, kind, Some(program), what).caused_by(grant);
        draft.finding.thread = thread.map(str::to_owned);
        // `tb run --as pledge` grants what the runtime needs too.
        draft.only_for = match grant {
            Grant::RuntimePath(..) => Some([Mechanism::Landlock, Mechanism::Pledge]),
            Grant::RuntimeSyscall(_) => Some([Mechanism::Seccomp, Mechanism::Pledge]),
            _ => None,
        };
        let way_out = hazard::way_out(grant).filter(|_| change == Change::Grew);
        draft.finding.note = way_out.map(str::to_owned);
        draft.with_hazard(hazard::of(grant))
    }

    pub(crate) fn caused_by(self, grant: Grant<'a>) -> Self {
        Self { grant: Some(grant), ..self }
    }

    pub(crate) fn with_hazard(mut self, hazard: Option<Hazard>) -> Self {
        self.finding.hazard = hazard.filter(|_| self.finding.is_growth());
        self
    }

    pub(crate) fn noting(mut self, note: String) -> Self {
        self.finding.note = Some(note);
        self
    }

    fn concerns(&self, mechanism: Mechanism) -> bool {
        let all = self.finding.kind.mechanisms();
        self.only_for
            .map_or(all.is_empty() || all.contains(&mechanism), |only| only.contains(&mechanism))
    }

    fn explained(mut self, evidence: &Evidence) -> Finding {
        let subject = self.program.zip(self.grant).filter(|_| self.finding.is_growth());
        if let Some(cause) = subject.and_then(|(program, grant)| evidence.explain(program, grant)) {
            self.finding.thread = self.finding.thread.or_else(|| cause.thread.clone());
            self.finding.cause = Some(Box::new(cause.clone()));
        }
        self.finding
    }
}

pub(crate) fn finish(
    mut drafts: Vec<Draft>,
    evidence: impl FnOnce() -> Evidence,
    options: Options,
) -> Vec<Finding> {
    drafts.retain(|draft| options.mechanism.is_none_or(|mechanism| draft.concerns(mechanism)));
    drafts.sort_by_cached_key(|&Draft { ref finding, program, .. }| {
        (finding.change, Reverse(finding.risk()), finding.hazard, program, finding.kind)
    });
    let has_growth = drafts.first().is_some_and(|draft| draft.finding.is_growth());
    let evidence = &if has_growth { evidence() } else { Evidence::default() };
    let finish = |(rank, draft): (usize, Draft)| {
        if rank < EXPLAINED { draft.explained(evidence) } else { draft.finding }
    };
    drafts.into_iter().enumerate().map(finish).collect()
}
