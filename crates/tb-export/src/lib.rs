//! Writes a policy in the formats of other sandboxes. It needs no kernel and no root.

mod capsicum;
mod code;
mod containers;
mod firecracker;
pub mod into;
mod landlock;
mod pledge;
mod seccomp;
mod systemd;
mod threadbox;

use std::{collections::BTreeSet, path::PathBuf};

use tb_learn::{landlock::PathError, seccomp::Plan};
use tb_policy::{
    Limits, PathPattern, Policy, Program, Restrictions, Rule, Syscall, Variables,
    filter::KILL,
    grant::{Grant, drop_covered},
    text::{Printable, joined},
};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// A seccomp profile for Docker, Podman and runc
    Oci,
    /// A SeccompProfile for the Security Profiles Operator
    Kubernetes,
    /// A drop-in for a service
    Systemd,
    /// A compiled filter for `bwrap --seccomp`
    Bpf,
    /// A filter for each thread, for seccompiler
    Firecracker,
    /// Paths and ports, as Landlock Config
    Landlock,
    /// Code, in C on libseccomp or in Rust
    Seccomp,
    /// Code for OpenBSD, in C or Rust
    Pledge,
    /// Code for FreeBSD, in C
    Capsicum,
    /// The call for each thread, in C, Rust, Python or Java
    Threadbox,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Language {
    C,
    Rust,
    Python,
    Java,
}

pub struct Request<'a> {
    pub policy: &'a Policy,
    pub format: Format,
    /// A path as the policy spells it, or a file name. The default is the launched program.
    pub program: Option<&'a str>,
    pub language: Option<Language>,
    /// For formats that need whole paths.
    pub variables: &'a Variables,
    /// Says whether a file exists, and whether it is a directory.
    pub look_up: &'a dyn Fn(&PathBuf) -> Option<bool>,
}

pub struct Export {
    pub bytes: Vec<u8>,
    /// What the format could not say. Formats that have comments hold these too.
    pub notes: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("name one program with --program; the policy has: {}", Printable(.0))]
    WhichProgram(String),
    #[error("the policy has no programs, so there is nothing to export; run `tb learn` first")]
    NoPrograms,
    #[error("{0}")]
    Language(&'static str),
    #[error(transparent)]
    Path(#[from] PathError),
}

impl Format {
    /// Whether a launcher applies it, to the whole tree and from before the loader runs.
    pub fn is_from_outside(self) -> bool {
        matches!(self, Self::Oci | Self::Kubernetes | Self::Systemd | Self::Bpf | Self::Landlock)
    }
}

/// What every format starts from.
struct Subject<'a> {
    name: &'a PathPattern,
    program: Program,
    limits: Limits<'a>,
    notes: Vec<String>,
}

impl<'a> Subject<'a> {
    fn new(policy: &'a Policy, name: &'a PathPattern, mut program: Program) -> Self {
        let limits = Limits::new(&policy.restrictions);
        let is_open = |grant: Grant| limits.against(grant).is_none();
        for paths in [&mut program.paths, &mut program.runtime.paths] {
            drop_covered(paths, |path, access| !is_open(Grant::Path(path, access)));
        }
        program.network.retain(|endpoint| is_open(Grant::Network(endpoint)));
        let restrictions = Limits::new(&Restrictions::default()).lacking(&policy.restrictions);
        let mut subject = Self { name, program, limits, notes: Vec::new() };
        if !restrictions.is_empty() {
            subject.note(format!(
                "calls, paths and addresses that the policy rules out whole are left out; within a \
                 wider grant or promise, and for the errno, only `tb run` holds: {}",
                restrictions.join("; ")
            ));
        }
        subject
    }

    fn without_denied(&self, mut plan: Plan) -> Plan {
        plan.observed.retain(|&rule| self.is_open(rule));
        plan.implied.retain(|&(rule, _)| self.is_open(rule));
        plan
    }

    /// Adds what a launcher or a format needs, unless the policy denies it.
    fn imply(&mut self, mut plan: Plan, names: &str, reason: &'static str) -> Plan {
        plan.imply(names, reason);
        let denied = plan.implied.iter().map(|&(rule, _)| rule).filter(|&rule| !self.is_open(rule));
        let denied = joined(denied);
        if !denied.is_empty() {
            self.note(format!("the policy denies {denied}, so that is left out, though {reason}"));
        }
        self.without_denied(plan)
    }

    fn is_open(&self, rule: Rule) -> bool {
        self.limits.against(Grant::RuntimeSyscall(rule)).is_none()
    }

    fn note(&mut self, note: impl Into<String>) {
        self.notes.push(Printable(note.into()).to_string());
    }

    fn plan(&mut self, rules: BTreeSet<Rule>) -> Plan {
        if rules.contains(&Syscall::named("io_uring_setup").into()) {
            self.note("io_uring is allowed, and the work of a ring goes round this filter");
        }
        self.without_denied(Plan::new(rules))
    }

    fn finish(self, text: impl Into<Vec<u8>>) -> Export {
        Export { bytes: text.into(), notes: self.notes }
    }

    /// The first lines of a format whose comments start with `mark`.
    fn heading(&self, mark: &str) -> String {
        let lines = [format!("Learned by tb for {}", Printable(self.name))]
            .into_iter()
            .chain(self.notes.iter().map(|note| format!("Note: {note}")));
        // The full stop keeps a backslash in a name from continuing the line.
        lines.map(|line| format!("{mark} {line}.\n")).collect()
    }
}

fn choose<'a>(request: &Request<'a>) -> Result<(&'a PathPattern, &'a Program), Error> {
    let policy = request.policy;
    let is_wanted = |name: &PathPattern| match request.program {
        Some(wanted) => {
            let expanded = request.variables.expand(name);
            [
                Some(name.as_str()),
                expanded.as_ref().map(PathPattern::as_str),
                Some(name.file_name()),
            ]
            .contains(&Some(wanted.trim_start_matches("./")))
        }
        None => policy.launched.contains(name),
    };
    let mut wanted = policy.programs.iter().filter(|(name, _)| is_wanted(name));
    match (wanted.next(), wanted.next()) {
        (Some(first), second)
            if second.is_none()
                || (request.format.is_from_outside() && request.program.is_none()) =>
        {
            Ok(first)
        }
        _ if policy.programs.is_empty() => Err(Error::NoPrograms),
        _ => Err(Error::WhichProgram(
            policy.programs.keys().map(PathPattern::as_str).collect::<Vec<_>>().join(", "),
        )),
    }
}

/// A program, joined with those that it runs, and that they do.
fn with_descendants(policy: &Policy, program: &Program) -> Program {
    let (mut tree, mut left): (_, Vec<_>) = (program.clone(), policy.programs.iter().collect());
    loop {
        let runs_any =
            tree.own_rules().iter().any(|rule| rule.call.native_name().starts_with("execve"));
        let paths = tree.all_paths();
        let index = tb_policy::grant::PathIndex::new(&paths);
        let children: Vec<_> = left
            .extract_if(.., |(name, _)| runs_any && index.covers(name, tb_policy::Access::Execute))
            .collect();
        if children.is_empty() {
            return tree;
        }
        children.into_iter().for_each(|(_, child)| tree.merge(child.clone()));
    }
}

fn bubblewrap(mut subject: Subject) -> Export {
    let plan = subject.plan(subject.program.rules());
    let plan = subject.imply(plan, "execve wait4 write close exit_group", "bubblewrap needs it");
    let added = plan
        .implied
        .iter()
        .filter(|(_, reason)| reason.starts_with("bubblewrap"))
        .map(|(rule, _)| rule.to_string());
    subject.note(format!(
        "bubblewrap's own process loads the filter too, so it also allows: {}",
        ["execve".to_owned()].into_iter().chain(added).collect::<Vec<_>>().join(" ")
    ));
    subject.note(NO_PATHS);
    subject.finish(plan.verdicts(KILL).compile().to_bytes())
}

const NO_PATHS: &str = "a seccomp filter cannot see paths or addresses, so those are not limited";

/// C that puts a seccomp, pledge or Capsicum sandbox on where it stands, or aborts.
fn statements(request: &Request) -> Result<Export, Error> {
    let (name, program) = choose(request)?;
    let subject = Subject::new(request.policy, name, program.clone());
    Ok(match request.format {
        Format::Pledge => pledge::statements(subject),
        Format::Capsicum => capsicum::statements(subject),
        _ => seccomp::statements(subject, &with_descendants(request.policy, program)),
    })
}

pub fn export(request: &Request) -> Result<Export, Error> {
    let (name, chosen) = choose(request)?;
    let program = match (request.format, request.program) {
        (format, None) if format.is_from_outside() => request.policy.tree(),
        (format, _) if format.is_from_outside() => with_descendants(request.policy, chosen),
        _ => chosen.clone(),
    };
    let subject = Subject::new(request.policy, name, program);
    Ok(match (request.format, request.language) {
        (Format::Threadbox, language) => threadbox::code(subject, language.unwrap_or(Language::C)),
        (Format::Seccomp | Format::Pledge, Some(Language::Python | Language::Java)) => {
            return Err(Error::Language(
                "this code comes in C and Rust; use --lang c or --lang rust",
            ));
        }
        (Format::Seccomp, language) => seccomp::code(
            subject,
            &with_descendants(request.policy, chosen),
            language.unwrap_or(Language::C),
        ),
        (Format::Pledge, language) => pledge::code(subject, language.unwrap_or(Language::C)),
        (Format::Capsicum, None | Some(Language::C)) => capsicum::code(subject),
        (Format::Capsicum, _) => {
            return Err(Error::Language("Capsicum code comes only in C; drop --lang"));
        }
        (_, Some(_)) => {
            return Err(Error::Language(
                "--lang is for seccomp, pledge, capsicum and threadbox; drop it",
            ));
        }
        (Format::Oci, _) => containers::oci(subject),
        (Format::Kubernetes, _) => containers::kubernetes(subject),
        (Format::Systemd, _) => systemd::unit(subject, request)?,
        (Format::Bpf, _) => bubblewrap(subject),
        (Format::Firecracker, _) => firecracker::filters(subject),
        (Format::Landlock, _) => landlock::config(subject, request)?,
    })
}
