//! Policy files on disk. A write is atomic, and keeps the file's comments, owner and mode.

use std::{
    fs::{self, File, Permissions, TryLockError},
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{AccessFlags, eaccess};
use tb_policy::{Policy, evidence::Evidence, file, text::Printable};
use tb_supervisor::Invoker;
use tempfile::NamedTempFile;

use crate::terminal::shown;

const LOCK_PATIENCE: Duration = Duration::from_secs(10);

/// Reads no more than [`text_of`] needs to refuse a file that is too large.
pub(crate) fn read_bytes(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(file::MAX_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub(crate) fn text_of(bytes: Vec<u8>) -> Result<String> {
    let most = file::MAX_BYTES;
    ensure!(bytes.len() as u64 <= most, "it is over {} MiB, the limit for a policy", most >> 20);
    String::from_utf8(bytes).ok().context("it is not UTF-8 text; save it as UTF-8")
}

/// The text of a policy file, or `None` if there is no such file.
fn read_text(path: &Path) -> Result<Option<String>> {
    let text = match File::open(path).and_then(read_bytes) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => bytes.map_err(Into::into).and_then(text_of),
    };
    text.map(Some).with_context(|| format!("cannot read {}", shown(path)))
}

fn parse(path: &Path, text: &str) -> Result<Policy> {
    file::parse(text).with_context(|| shown(path).to_string())
}

/// A policy that must exist, with its text.
pub(crate) fn read(path: &Path) -> Result<(Policy, String)> {
    let Some(text) = read_text(path)? else {
        bail!(
            "there is no policy at {}; make one with `tb learn -- ./app`, or name another",
            shown(path)
        );
    };
    Ok((parse(path, &text)?, text))
}

/// An empty file counts as none.
pub(crate) fn read_if_any(path: &Path) -> Result<Option<Policy>> {
    read_text(path)?
        .filter(|text| !text.trim().is_empty())
        .map(|text| parse(path, &text))
        .transpose()
}

/// A policy that is fit to be enforced, and if `from_outside`, from before its programs start.
pub(crate) fn read_usable(path: &Path, from_outside: bool) -> Result<(Policy, String)> {
    let (policy, text) = read(path)?;
    if let Some(reason) = policy.incomplete.first() {
        bail!("{} is incomplete: {}", shown(path), Printable(reason));
    }
    if let Some((program, _)) =
        policy.programs.iter().find(|(_, program)| from_outside && program.start_up_unseen)
    {
        bail!(
            "{} lacks the start-up of {}; merge a whole run in with `tb learn -- COMMAND`",
            shown(path),
            Printable(program)
        );
    }
    Ok((policy, text))
}

/// A policy's name with another ending in place of `.toml`, or after any other.
fn with_ending(policy: &Path, ending: &str) -> PathBuf {
    match policy.extension().is_some_and(|it| it == "toml") {
        true => policy.with_extension(ending),
        false => policy.with_added_extension(ending),
    }
}

pub(crate) fn evidence_path(policy: &Path) -> PathBuf {
    with_ending(policy, "why.json")
}

/// The evidence beside a policy, if there is any.
pub(crate) fn read_evidence(policy: &Path) -> Result<Option<Evidence>> {
    let path = evidence_path(policy);
    let parse = |text: String| serde_json::from_str(text.trim_start_matches('\u{feff}'));
    let evidence = read_text(&path)?.map(parse).transpose();
    evidence.with_context(|| format!("{} is damaged; delete it, and learn again", shown(&path)))
}

/// A policy file that is to be written.
pub(crate) struct Destination {
    /// As the user gave it.
    pub(crate) name: PathBuf,
    /// With links followed, so that a link stays a link.
    resolved: PathBuf,
    owner: Option<(u32, u32)>,
}

/// What a [`Destination`] holds now.
pub(crate) struct Existing {
    pub(crate) policy: Option<Policy>,
    pub(crate) text: String,
}

impl Destination {
    /// Checks now, and not after a long run, that the file can be written.
    pub(crate) fn new(name: &Path, invoker: Option<&Invoker>) -> Result<Self> {
        let cannot = || format!("cannot write {}", shown(name));
        let resolved =
            name.canonicalize().or_else(|_| std::path::absolute(name)).with_context(cannot)?;
        if resolved.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            bail!("{}: it is not a regular file; name one with -p", cannot());
        }
        if eaccess(&resolved, AccessFlags::W_OK) == Err(nix::Error::EACCES) {
            bail!("{}: it is read-only; make it writable, or name another file with -p", cannot());
        }
        let owner = invoker.map(|user| (user.uid.as_raw(), user.gid.as_raw()));
        let destination = Self { name: name.to_owned(), resolved, owner };
        if let Err(errno) = eaccess(destination.directory(), AccessFlags::W_OK) {
            bail!(
                "{}: {}: {}; name another file with -p",
                cannot(),
                shown(destination.directory()),
                errno.desc()
            );
        }
        Ok(destination)
    }

    fn directory(&self) -> &Path {
        self.resolved.parent().unwrap_or(Path::new("/"))
    }

    /// The file beside this one that has `label` before its extension.
    pub(crate) fn beside(&self, label: &str) -> Self {
        self.sibling(with_ending(&self.name, &format!("{label}.toml")))
    }

    fn sibling(&self, name: PathBuf) -> Self {
        Self { resolved: Path::new(".").join(&name), name, owner: self.owner }
    }

    /// Adds a run's evidence to that beside the policy, or puts it in its place.
    pub(crate) fn keep_evidence(&self, run: &Evidence, replace: bool) -> Result<()> {
        let _lock = self.lock();
        // Nobody edits evidence, so what cannot be read is only replaced.
        let earlier = (!replace).then(|| read_evidence(&self.name).ok()?).flatten();
        let mut evidence = earlier.unwrap_or_default();
        evidence.merge(run.clone());
        let file = self.sibling(evidence_path(&self.name));
        // It names files that the policy only folds, so it is private, as a trace is.
        file.replace(&serde_json::to_string(&evidence)?, 0o600, false)
            .with_context(|| format!("cannot write {}", shown(&file.name)))
    }

    /// Makes other runs of tb wait, until the result is dropped, before they update the file.
    /// Some file systems have no locks, and another program may hold this one for good; a write is
    /// atomic even then.
    pub(crate) fn lock(&self) -> Option<File> {
        let (directory, began) = (File::open(self.directory()).ok()?, Instant::now());
        loop {
            match directory.try_lock() {
                Err(TryLockError::WouldBlock) if began.elapsed() < LOCK_PATIENCE => {
                    std::thread::sleep(Duration::from_millis(2))
                }
                locked => return locked.ok().map(|()| directory),
            }
        }
    }

    /// An empty file, such as `mktemp` makes, counts as none.
    pub(crate) fn read(&self) -> Result<Existing> {
        let text = read_text(&self.resolved)?.unwrap_or_default();
        let policy = (!text.trim().is_empty()).then(|| parse(&self.name, &text)).transpose()?;
        Ok(Existing { policy, text })
    }

    /// Changes what the file holds now, and returns what it then holds.
    pub(crate) fn change(&self, change: impl FnOnce(&mut Policy)) -> Result<Policy> {
        let _lock = self.lock();
        let Existing { policy, text } = self.read()?;
        let mut policy = policy.unwrap_or_default();
        change(&mut policy);
        self.write(&policy, &[text]).map(|()| policy)
    }

    /// Writes `policy` with the comments of the `previous` texts.
    pub(crate) fn write(&self, policy: &Policy, previous: &[String]) -> Result<()> {
        self.replace(&file::render(policy, previous), 0o666, true)
            .with_context(|| format!("cannot write {}", shown(&self.name)))
    }

    fn replace(&self, text: &str, new_mode: u32, must_last: bool) -> io::Result<()> {
        let new = stage(&self.resolved, text.as_bytes(), (new_mode, self.owner))?;
        if must_last {
            new.as_file().sync_data()?;
        }
        Ok(new.into_temp_path().persist(&self.resolved)?)
    }
}

/// A file that is ready to take the place of `path`, with its mode and owner, or else the `new` ones.
pub(crate) fn stage(
    path: &Path,
    bytes: &[u8],
    new: (u32, Option<(u32, u32)>),
) -> io::Result<NamedTempFile> {
    let old = fs::metadata(path).ok();
    let mut file = tempfile::Builder::new()
        .prefix(file::STAGING_PREFIX)
        .permissions(Permissions::from_mode(old.as_ref().map_or(new.0, |_| 0o600)))
        .tempfile_in(path.parent().unwrap_or(Path::new("/")))?;
    if let Some((uid, gid)) = old.as_ref().map(|old| (old.uid(), old.gid())).or(new.1) {
        // Only root may give a file away, and for others it is theirs already.
        let _ = fchown(&file, Some(uid), Some(gid));
    }
    file.write_all(bytes)?;
    old.map_or(Ok(()), |old| file.as_file().set_permissions(old.permissions()))?;
    Ok(file)
}
