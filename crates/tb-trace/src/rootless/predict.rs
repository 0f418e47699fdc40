//! Works out whether a call that only looks at a path, or opens one that exists, will succeed. tb
//! is the same user and sees the same files, or else the task's calls are all traced.

use std::{
    borrow::Cow,
    path::{Path, PathBuf},
};

use nix::{
    fcntl::{AT_FDCWD, AtFlags},
    unistd::{AccessFlags, faccessat},
};
use tb_policy::{
    event::{Address, Operation, Outcome, Target},
    signature::{Field, Usage},
};
use tb_supervisor::Task;

use crate::running::linked_file;

/// `path` as tb must spell it to reach what the task would.
pub fn as_seen_by(path: &Path, process: Task, task: Task) -> Cow<'_, Path> {
    let within = |own: &str, theirs: String| {
        Some(
            PathBuf::from(theirs)
                .join(path.strip_prefix(own).ok()?)
                .components()
                .collect::<PathBuf>()
                .into(),
        )
    };
    if !path.as_os_str().as_encoded_bytes().starts_with(b"/proc/") {
        return path.into();
    }
    within("/proc/self", format!("/proc/{process}"))
        .or_else(|| within("/proc/thread-self", format!("/proc/{process}/task/{task}")))
        .unwrap_or(path.into())
}

fn check(path: &Path, access: AccessFlags) -> nix::Result<()> {
    // The path is resolved, so a link at its end is one that the call does not follow.
    faccessat(AT_FDCWD, path, access, AtFlags::AT_SYMLINK_NOFOLLOW)
}

fn open(path: &Path, flags: i32) -> nix::Result<()> {
    let access = match flags & libc::O_ACCMODE {
        _ if flags & libc::O_PATH != 0 => AccessFlags::F_OK,
        libc::O_RDONLY => AccessFlags::R_OK,
        libc::O_WRONLY => AccessFlags::W_OK,
        _ => AccessFlags::R_OK | AccessFlags::W_OK,
    };
    check(path, access)?;
    // It is there whether or not the process has a terminal.
    if path.as_os_str() == "/dev/tty" && flags & libc::O_PATH == 0 {
        return std::fs::File::open(path).map(drop).or(Err(nix::Error::ENXIO));
    }
    if flags & (libc::O_DIRECTORY | libc::O_NOFOLLOW | libc::O_ACCMODE) == 0 {
        return Ok(());
    }
    let kind = path.symlink_metadata().map_err(|_| nix::Error::ENOENT)?.file_type();
    match kind.is_dir() {
        true if access.contains(AccessFlags::W_OK) => Err(nix::Error::EISDIR),
        false if flags & libc::O_DIRECTORY != 0 => Err(nix::Error::ENOTDIR),
        false if kind.is_symlink() && flags & libc::O_PATH == 0 => Err(nix::Error::ELOOP),

        _ => Ok(()),
    }
}

/// Fills in the outcome of an operation whose policy depends on it.
pub(super) fn predict(operation: &mut Operation, process: Task, task: Task) {
    let (path, usage) = match (operation.paths().next(), operation.address()) {
        (Some(named), _) => named,
        (_, Some(Address::Unix(path))) => (&**path, Usage::Inspect),
        _ => return,
    };
    let mut path = as_seen_by(path, process, task);
    let flags = operation.value(Field::Flags).unwrap_or(0) as i32;
    let mut opened = None;
    if usage == Usage::Open && flags & libc::O_NOFOLLOW == 0 && path.starts_with("/proc") {
        // Links in /proc are left to now. One may lead to a pipe, which has no path.
        let own = PathBuf::from(format!("/proc/{}", std::process::id()));
        let real = path.canonicalize().or_else(|_| linked_file(&path.to_string_lossy()));
        opened = real.ok().map(|real| {
            real.strip_prefix(own).map_or(real.clone(), |rest| Path::new("/proc/self").join(rest))
        });
        path = opened.clone().map_or(path, Cow::Owned);
    }
    let result = match (usage, operation.name()) {
        (Usage::Open, _) => open(&path, flags),
        (_, "readlink" | "readlinkat") => nix::fcntl::readlink(&*path).map(drop),
        _ => check(
            &path,
            AccessFlags::from_bits_truncate(operation.value(Field::Mode).unwrap_or(0) as i32),
        ),
    };
    operation.outcome =
        result.map_or_else(|errno| Outcome::Failed(errno as u16), |()| Outcome::Succeeded);
    if let (Some(opened), Some(Target::Path(path, _))) = (opened, operation.targets.first_mut()) {
        *path = opened;
    }
}
