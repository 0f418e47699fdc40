//! Acts on files for the program, where a Landlock rule could not be bound or would take in secrets.
//!
//! The broker reads a path once, decides on its own copy, and reaches the file by that copy with no
//! symbolic link followed. What it does not take on goes on to Landlock.

use std::{
    ffi::OsStr,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::Path,
};

use nix::{
    fcntl::{self, AT_FDCWD, AtFlags, OFlag, OpenHow, RenameFlags, ResolveFlag},
    sys::stat::{self, Mode, SFlag},
    unistd::{self, UnlinkatFlags},
};
use tb_learn::accesses;
use tb_policy::{
    Access, PathPattern, Paths, Syscall, Variables, event::Operation, filter::Test,
    grant::PathIndex, signature::Field,
};
use tb_supervisor::{Call, Verdict, proc::TaskStatus};
use tb_trace::rootless::as_seen_by;

#[derive(Clone, Copy, PartialEq)]
enum Act {
    Open,
    MakeDirectory,
    MakeNode,
    Symlink,
    Link,
    Rename,
    Remove,
    RemoveDirectory,
    Truncate,
}

/// Each call that the broker can make, and the position of its mode, its flags or its length.
#[rustfmt::skip]
const CALLS: &[(&str, Act, usize)] = &[
    ("open", Act::Open, 2), ("openat", Act::Open, 3), ("creat", Act::Open, 1),
    ("mkdir", Act::MakeDirectory, 1), ("mkdirat", Act::MakeDirectory, 2),
    ("mknod", Act::MakeNode, 1), ("mknodat", Act::MakeNode, 2),
    ("symlink", Act::Symlink, 0), ("symlinkat", Act::Symlink, 0),
    ("link", Act::Link, 0), ("linkat", Act::Link, 0),
    ("rename", Act::Rename, 0), ("renameat", Act::Rename, 0), ("renameat2", Act::Rename, 0),
    ("unlink", Act::Remove, 0), ("unlinkat", Act::Remove, 2), ("rmdir", Act::RemoveDirectory, 0),
    ("truncate", Act::Truncate, 1),
];

pub(crate) struct Broker<'a> {
    variables: &'a Variables,
    listed: &'a Paths,
    all: PathIndex<'a>,
    /// The entries that are the broker's to serve.
    own: Paths,
}

fn act_of(call: Syscall) -> Option<(Act, usize)> {
    CALLS
        .iter()
        .find(|(name, ..)| *name == call.native_name())
        .map(|&(_, act, position)| (act, position))
}

fn spelled(path: &Path) -> PathPattern {
    Variables::default().generalise(path)
}

fn open(path: &Path, flags: OFlag, mode: Mode) -> nix::Result<OwnedFd> {
    let how = OpenHow::new()
        .flags(flags | OFlag::O_CLOEXEC)
        .mode(mode)
        .resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    fcntl::openat2(AT_FDCWD, path, how)
}

/// A path's directory, and its name there.
fn entry(path: &Path) -> nix::Result<(OwnedFd, &OsStr)> {
    let (directory, name) = path.parent().zip(path.file_name()).ok_or(nix::Error::EINVAL)?;
    Ok((open(directory, OFlag::O_PATH | OFlag::O_DIRECTORY, Mode::empty())?, name))
}

fn open_for_program(path: &Path, flags: i32, mode: Mode) -> nix::Result<Verdict> {
    let flags = OFlag::from_bits_truncate(flags);
    let mode = if flags.contains(OFlag::O_CREAT) { mode } else { Mode::empty() };
    // Opening a FIFO must not hold the supervisor up.
    let file = open(path, flags | OFlag::O_NONBLOCK | OFlag::O_NOCTTY, mode)?;
    fcntl::fcntl(&file, fcntl::F_SETFL(flags))?;
    Ok(Verdict::Opened { file, closes_on_exec: flags.contains(OFlag::O_CLOEXEC) })
}

impl<'a> Broker<'a> {
    /// `is_needed_by_children` is asked about paths in `/proc/self`.
    pub(crate) fn new(
        paths: &'a Paths,
        variables: &'a Variables,
        is_needed_by_children: impl Fn(&PathPattern) -> bool,
    ) -> Self {
        let comes_and_goes = |text: &str| {
            !text.ends_with("/*")
                && paths.get(text).is_some_and(|held| {
                    held.contains(&Access::Create) || held.contains(&Access::Remove)
                })
        };
        let is_own = |pattern: &PathPattern| {
            let text = pattern.as_str();
            let mut around = text.match_indices('/').map(|(end, _)| &text[..end]).chain([text]);
            let is_starred = pattern.tree().as_ref().unwrap_or(pattern).literal().is_none();
            around.any(comes_and_goes)
                || is_starred
                || (text.starts_with("/proc/self/") && is_needed_by_children(pattern))
        };
        let is_visible_to_landlock = |access: &&std::collections::BTreeSet<Access>| {
            access.iter().any(|kind| {
                !matches!(
                    kind,
                    Access::Stat | Access::Attributes | Access::Connect | Access::Execute
                )
            })
        };
        let own = paths
            .iter()
            .filter(|(pattern, access)| is_visible_to_landlock(access) && is_own(pattern));
        let own = own.map(|(pattern, access)| (pattern.clone(), access.clone())).collect();
        Self { variables, listed: paths, all: PathIndex::new(paths), own }
    }

    pub(crate) fn is_needed(&self) -> bool {
        !self.own.is_empty()
    }

    /// Whether a call that meets these tests must come to the broker.
    pub(crate) fn handles(&self, (call, tests): (Syscall, &[Test])) -> bool {
        let serves = |kinds: &[Access]| {
            self.own.values().any(|held| kinds.iter().any(|kind| held.contains(kind)))
        };
        let only_reads = |test: &Test| {
            test.value == 0 && test.mask & libc::O_CREAT as u32 != 0 && test.mask & 3 == 3
        };
        match act_of(call) {
            None => false,
            Some((Act::Open, _)) if tests.iter().any(only_reads) => {
                serves(&[Access::Read, Access::List])
            }
            Some((Act::Open, _)) => {
                serves(&[Access::Read, Access::List, Access::Write, Access::Create])
            }
            Some(_) => serves(&[Access::Write, Access::Create, Access::Remove]),
        }
    }

    fn grants(&self, path: &Path, access: Access) -> bool {
        let pattern = spelled(path);
        // A `*` in a name never stands for a secret.
        let is_secret = || {
            self.variables
                .secrets_around(path)
                .any(|secret| path.starts_with(&secret) && !self.names(&secret))
        };
        self.all.covers(&pattern, access) && (self.listed.contains_key(&pattern) || !is_secret())
    }

    fn names(&self, secret: &Path) -> bool {
        let inside = format!("{}/", spelled(secret));
        self.listed
            .range::<str, _>((
                std::ops::Bound::Included(inside.as_str()),
                std::ops::Bound::Unbounded,
            ))
            .next()
            .is_some_and(|(first, _)| first.as_str().starts_with(&inside))
    }

    fn permits(&self, operation: &Operation) -> bool {
        let own = PathIndex::new(&self.own);
        let needs: Vec<_> = accesses(operation).collect();
        let is_own = needs
            .iter()
            .any(|(path, access)| access.iter().any(|&kind| own.covers(&spelled(path), kind)));
        let is_granted = needs.iter().all(|(path, access)| {
            access.iter().all(|&kind| kind == Access::Stat || self.grants(path, kind))
        });
        // As under Landlock, what is moved or linked must gain nothing by it.
        let gains_nothing = |from: &Path, to: &Path| {
            let kinds = [Access::Read, Access::Write, Access::Execute];
            let pairs = [(from.to_owned(), to.to_owned()), (from.join("x"), to.join("x"))];
            let was_made_here = self.grants(from, Access::Create)
                && self.variables.secrets_around(from).next().is_none();
            was_made_here
                || pairs.iter().all(|(from, to)| {
                    kinds.iter().all(|&kind| !self.grants(to, kind) || self.grants(from, kind))
                })
        };
        is_own && is_granted && needs.windows(2).all(|pair| gains_nothing(pair[0].0, pair[1].0))
    }

    /// Makes a call that the policy grants and Landlock would refuse.
    pub(crate) fn serve(&self, call: &Call, operation: &Operation, link_text: &[u8]) -> Verdict {
        let Some((act, position)) = act_of(call.syscall).filter(|_| self.permits(operation)) else {
            return Verdict::Continue;
        };
        let (status, own) = (TaskStatus::of(call.task), TaskStatus::own());
        let is_same_user = ["Uid", "Gid", "Groups", "CapEff"]
            .iter()
            .all(|field| status.field(field) == own.field(field));
        let umask = status.field("Umask").and_then(|digits| u32::from_str_radix(digits, 8).ok());
        let Some((process, umask)) = status.number("Tgid").zip(umask).filter(|_| is_same_user)
        else {
            return Verdict::Continue;
        };

        let paths: Vec<_> =
            operation.paths().map(|(path, _)| as_seen_by(path, process, call.task)).collect();
        let before = stat::umask(Mode::from_bits_truncate(umask));
        let verdict = perform(
            act,
            operation,
            (&paths[0], paths.get(1).map(|second| &**second)),
            call.arguments[position],
            link_text,
        );
        stat::umask(before);
        match verdict {
            // A link is in the way, which Landlock can judge.
            Err(nix::Error::ELOOP) => Verdict::Continue,
            verdict => verdict.unwrap_or_else(|errno| Verdict::Fail(errno as i32)),
        }
    }
}

fn perform(
    act: Act,
    operation: &Operation,
    (path, second): (&Path, Option<&Path>),
    argument: u64,
    link_text: &[u8],
) -> nix::Result<Verdict> {
    let (mode, flags) = (Mode::from_bits_truncate(argument as u32), operation.value(Field::Flags));
    let ((directory, name), other) = (entry(path)?, second.map(entry).transpose()?);
    match (act, other) {
        (Act::Open, _) => {
            let flags =
                flags.map_or(libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC, |flags| flags as i32);
            // Landlock lets anybody have a bare handle, and one cannot be handed in.
            return if flags & libc::O_PATH == 0 {
                open_for_program(path, flags, mode)
            } else {
                Ok(Verdict::Continue)
            };
        }
        (Act::MakeDirectory, _) => stat::mkdirat(directory, name, mode),
        (Act::MakeNode, _) if argument as u32 & libc::S_IFMT == libc::S_IFIFO => {
            stat::mknodat(directory, name, SFlag::S_IFIFO, mode, 0)
        }
        (Act::Symlink, _) => unistd::symlinkat(OsStr::from_bytes(link_text), directory, name),
        (Act::Link, Some((to_directory, to))) => {
            unistd::linkat(directory, name, to_directory, to, AtFlags::empty())
        }
        (Act::Rename, Some((to_directory, to))) => fcntl::renameat2(
            directory,
            name,
            to_directory,
            to,
            RenameFlags::from_bits_truncate(flags.unwrap_or(0)),
        ),
        (Act::Remove, _)
            if operation.name() == "unlink" || argument as i32 & libc::AT_REMOVEDIR == 0 =>
        {
            unistd::unlinkat(directory, name, UnlinkatFlags::NoRemoveDir)
        }
        (Act::Remove | Act::RemoveDirectory, _) => {
            unistd::unlinkat(directory, name, UnlinkatFlags::RemoveDir)
        }
        (Act::Truncate, _) => unistd::ftruncate(
            open(path, OFlag::O_WRONLY | OFlag::O_NONBLOCK, Mode::empty())?,
            argument as i64,
        ),
        _ => return Ok(Verdict::Continue),
    }
    .map(|()| Verdict::Done)
}
