//! Reads one side of a comparison: a policy or a seccomp profile, from a file or from git.

use std::{
    ffi::OsStr,
    fs::File,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use tb_diff::{Profile, Side};
use tb_policy::{Policy, evidence::Evidence, file, text::Printable};

use crate::{
    store::{self, read_bytes},
    terminal::{counted, shown},
};

enum Content {
    Policy(Policy),
    Profile(Profile),
}

pub(crate) struct Loaded {
    /// As the user gave it.
    pub(crate) given: PathBuf,
    pub(crate) is_from_git: bool,
    content: Content,
}

/// The `FILE` of `REV:FILE`.
fn file_in_revision(given: &Path) -> Option<&Path> {
    let bytes = given.as_os_str().as_bytes();
    let colon = bytes.iter().position(|&byte| byte == b':')?;
    Some(Path::new(OsStr::from_bytes(&bytes[colon + 1..])))
}

fn read_from_git(object: &Path) -> Result<Vec<u8>> {
    let mut git = Command::new("git")
        .args(["cat-file", "--end-of-options", "blob"])
        .arg(object)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context("REV:FILE needs git; install it")?;
    let bytes = git.stdout.take().map(read_bytes).transpose()?.unwrap_or_default();
    let ended = git.wait_with_output()?;
    if !ended.status.success() && bytes.len() as u64 <= file::MAX_BYTES {
        let complaint = String::from_utf8_lossy(&ended.stderr);
        let complaint = complaint.lines().next().unwrap_or_default().trim_start_matches("fatal: ");
        bail!(
            "it is no file, and git says: {}; fetch the revision, and start FILE at the \
             repository's top, or with ./ from here",
            Printable(complaint)
        );
    }
    Ok(bytes)
}

fn parse(text: &str) -> Result<Content> {
    let bare = text.trim_start_matches('\u{feff}');
    // No TOML starts so.
    Ok(match bare.trim_start().starts_with(['{', '/']) {
        true => Content::Profile(Profile::parse(bare)?),
        false => Content::Policy(file::parse(text)?),
    })
}

impl Loaded {
    pub(crate) fn read(given: &Path) -> Result<Self> {
        let is_from_git = file_in_revision(given).is_some() && !given.exists();
        ensure!(
            is_from_git || given.try_exists().unwrap_or(true),
            "there is no policy at {}; make one with `tb learn -- ./app`, name another, or put `--` before a command",
            shown(given)
        );
        ensure!(
            tb_trace::executable::kind(given).is_none(),
            "{0} is a program; to check a run of it, use `tb check -- {0}`",
            shown(given)
        );
        let bytes = match is_from_git {
            true => read_from_git(given),
            false => File::open(given).and_then(read_bytes).map_err(Into::into),
        };
        let content = bytes.and_then(store::text_of).and_then(|text| parse(&text));
        let content = content.with_context(|| format!("cannot read {}", shown(given)))?;
        Ok(Self { given: given.to_owned(), is_from_git, content })
    }

    /// Parsing is most of a comparison's time, so both are read at once.
    pub(crate) fn read_both(old: &Path, new: &Path) -> Result<(Self, Self)> {
        std::thread::scope(|scope| {
            let reader = std::thread::Builder::new().spawn_scoped(scope, || Self::read(new))?;
            let old = Self::read(old);
            let new = reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            Ok((old?, new?))
        })
    }

    pub(crate) fn side(&self) -> Side<'_> {
        match &self.content {
            Content::Policy(policy) => Side::Policy(policy),
            Content::Profile(profile) => Side::Profile(profile),
        }
    }

    pub(crate) fn policy(&self) -> Option<&Policy> {
        if let Content::Policy(policy) = &self.content { Some(policy) } else { None }
    }

    pub(crate) fn name(&self) -> String {
        shown(&self.given).to_string()
    }

    /// Without its revision.
    pub(crate) fn file_name(&self) -> String {
        let in_git = file_in_revision(&self.given).filter(|_| self.is_from_git);
        in_git.unwrap_or(&self.given).display().to_string()
    }

    /// That beside a file is of the file as it is now, and so of no revision.
    pub(crate) fn evidence(&self) -> Result<Evidence> {
        let has_any = !self.is_from_git && self.policy().is_some();
        let read = has_any.then(|| store::read_evidence(&self.given)).transpose()?;
        Ok(read.flatten().unwrap_or_default())
    }

    pub(crate) fn incompleteness(&self) -> impl Iterator<Item = String> {
        let reasons = self.policy().into_iter().flat_map(|policy| &policy.incomplete);
        reasons.map(|reason| format!("{} is incomplete: {reason}", self.name()))
    }

    pub(crate) fn notes(&self) -> impl Iterator<Item = String> {
        let note = match &self.content {
            Content::Policy(_) => None,
            Content::Profile(Profile { capability_rules: 0, .. }) => Some(String::new()),
            Content::Profile(Profile { capability_rules, .. }) => {
                Some(format!(", less its {} for capabilities", counted(*capability_rules, "rule")))
            }
        };
        let name = self.name();
        note.map(|rest| format!("{name} is a seccomp profile, so only syscalls are compared{rest}"))
            .into_iter()
    }
}
