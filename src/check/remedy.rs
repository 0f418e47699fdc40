//! The command that accepts what a check found.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use clap::ValueEnum;
use tb_diff::{Finding, Kind, Options, Side, compare, report::Remedy};
use tb_policy::{Policy, text::Printable};

use crate::{
    cli::{Backend, Check, DEFAULT_POLICY},
    diff::side::Loaded,
    terminal::shell_word,
};

/// One word for a shell that has `$'…'`, exact and on one line.
fn word(text: impl AsRef<OsStr>) -> String {
    let text = text.as_ref();
    match text.to_str() {
        Some("") => "''".to_owned(),
        Some(plain) if Printable(plain).to_string() == plain => shell_word(text.as_ref()),
        _ => format!("$'{}'", text.as_bytes().escape_ascii()),
    }
}

/// The `tb learn` that records as the check does.
pub(super) fn learn_command(Check { policy, recording, command, .. }: &Check) -> String {
    let backend =
        recording.backend.to_possible_value().filter(|_| recording.backend != Backend::Auto);
    let options = [
        (policy != DEFAULT_POLICY).then(|| format!("-p {}", word(policy))),
        backend.map(|backend| format!("--backend {}", backend.get_name())),
        recording.as_root.then(|| "--as-root".to_owned()),
        recording.allow_io_uring.then(|| "--allow-io-uring".to_owned()),
        Some("--".to_owned()),
    ];
    let words: Vec<_> = options.into_iter().flatten().chain(command.iter().map(word)).collect();
    format!("tb learn {}", words.join(" "))
}

/// A merge keeps the old comments, but also whatever narrows the old policy, such as a restriction.
fn merge_accepts((old, new): (&Policy, &Policy)) -> bool {
    let mut merged = old.clone();
    merged.merge(new.clone());
    compare(Side::Policy(&merged), Side::Policy(new), <_>::default, Options::default())
        .is_ok_and(|findings| !findings.iter().any(Finding::is_growth))
}

pub(super) fn find(
    findings: &[Finding],
    old: &Loaded,
    new: Option<&Loaded>,
    learn: String,
) -> Remedy {
    let is_restricted = findings.iter().any(|it| it.is_growth() && it.kind == Kind::RestrictedUse);
    let (name, target) = (old.name(), word(&old.given));
    let is_alike = |new: &Loaded| new.policy().is_some() == old.policy().is_some();
    match new {
        _ if is_restricted => Remedy::Advice(format!(
            "take the restriction out of {name}, or add --expect-denials if the program does without"
        )),
        _ if old.is_from_git => Remedy::Advice(format!("have the change from {name} approved")),
        None if old.policy().is_some() => Remedy::Command(learn),
        Some(new) if is_alike(new) => {
            let can_merge = old.policy().zip(new.policy()).is_some_and(merge_accepts);
            let source = word(&new.given);
            Remedy::Command(match (can_merge, new.is_from_git) {
                (true, false) => format!("tb merge {source} -p {target}"),
                (true, true) => format!("git show {source} | tb merge /dev/stdin -p {target}"),
                (false, false) => format!("cp {source} {target}"),
                (false, true) => format!("git show {source} > {target}"),
            })
        }
        _ => Remedy::Advice(format!("allow these calls in {name}")),
    }
}
