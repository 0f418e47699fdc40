//! Acts on files for the program, where a Landlock rule could not be bound or would take in secrets.
//!
//! The broker reads a path once, decides on its own copy, and reaches the file by that copy with no
//! symbolic link followed. What it does not take on goes on to Landlock.

use std::{
    ffi::OsStr,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::FileTypeExt},
    },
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
    Bind,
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
    ("truncate", Act::Truncate, 1), ("bind", Act::Bind, 0),
];

pub(crate) struct Broker<'a> {
    variables: &'a Variables,
    listed: &'a Paths,
    all: PathIndex<'a>,
    /// The entries that are the broker's to serve.
    own: Paths,
    /// Files that a temporary name would stand for, had they not been there before the run.
    older: foldhash::HashSet<std::path::PathBuf>,
    /// The entries that hold for those too.
    lasting: Paths,
}

fn act_of(call: Syscall) -> Option<(Act, usize)> {
    CALLS
        .iter()
        .find(|(name, ..)| *name == call.native_name())
        .map(|&(_, act, position)| (act, position))
}

/// The outermost entry that the program makes or removes by name, of `pattern` and those it is in.
pub(crate) fn comes_and_goes<'a>(
    paths: &'a Paths,
    pattern: &PathPattern,
) -> Option<&'a PathPattern> {
    let text = pattern.as_str();
    let around = text.match_indices('/').map(|(end, _)| &text[..end]).chain([text]);
    around.filter(|part| !part.ends_with("/*")).find_map(|part| {
        let (entry, held) = paths.get_key_value(part)?;
        (held.contains(&Access::Create) || held.contains(&Access::Remove)).then_some(entry)
    })
}

/// Whether an entry is for a temporary name. Its `*` stands only for what the run itself makes.
pub(crate) fn is_temporary(paths: &Paths, pattern: &PathPattern) -> bool {
    comes_and_goes(paths, pattern)
        .is_some_and(|entry| entry.literal().is_none() && paths[entry].contains(&Access::Create))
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
    let creates = flags.contains(OFlag::O_CREAT) || flags.contains(OFlag::O_TMPFILE);
    let (mode, closes_on_exec) =
        (if creates { mode } else { Mode::empty() }, flags.contains(OFlag::O_CLOEXEC));
    if path.symlink_metadata().is_ok_and(|metadata| metadata.file_type().is_fifo()) {
        let path = path.to_owned();
        return Ok(Verdict::Later(Box::new(move || {
            match open(&path, flags | OFlag::O_NOCTTY, mode) {
                Ok(file) => Verdict::Opened { file, closes_on_exec },
                Err(errno) => Verdict::Fail(errno as i32),
            }
        })));
    }
    // What has just become a FIFO must not hold the supervisor up.
    let file = open(path, flags | OFlag::O_NONBLOCK | OFlag::O_NOCTTY, mode)?;
    fcntl::fcntl(&file, fcntl::F_SETFL(flags))?;
    Ok(Verdict::Opened { file, closes_on_exec })
}

impl<'a> Broker<'a> {
    /// `is_needed_by_children` is asked about paths in `/proc/self`.
    pub(crate) fn new(
        paths: &'a Paths,
        variables: &'a Variables,
        is_needed_by_children: impl Fn(&PathPattern) -> bool,
    ) -> Self {
        let is_own = |pattern: &PathPattern| {
            let text = pattern.as_str();

            let is_starred = pattern.tree().as_ref().unwrap_or(pattern).literal().is_none();
            comes_and_goes(paths, pattern).is_some()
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
        let (temporary, lasting): (Paths, Paths) =
            paths.clone().into_iter().partition(|(pattern, _)| is_temporary(paths, pattern));
        let older = temporary
            .keys()
            .filter_map(|pattern| comes_and_goes(paths, pattern))
            .flat_map(crate::files::matches)
            .collect();
        Self { variables, listed: paths, all: PathIndex::new(paths), own, older, lasting }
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
        let is_older = path.ancestors().any(|part| self.older.contains(part));
        self.all.covers(&pattern, access)
            && (!is_older || PathIndex::new(&self.lasting).covers(&pattern, access))
            && (self.listed.contains_key(&pattern) || !is_secret())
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
        // A file that has no name is listed as the kernel shows it.
        let flags = operation.value(Field::Flags).filter(|_| operation.name().starts_with("open"));
        let is_nameless =
            flags.is_some_and(|flags| flags as i32 & libc::O_TMPFILE == libc::O_TMPFILE);
        let needs: Vec<_> = accesses(operation)
            .map(|(path, access)| {
                (if is_nameless { path.join("#0") } else { path.to_owned() }, access)
            })
            .collect();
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
        is_own && is_granted && needs.windows(2).all(|pair| gains_nothing(&pair[0].0, &pair[1].0))
    }

    fn bind(
        &self,
        process: tb_supervisor::Task,
        descriptor: u64,
        path: &Path,
    ) -> nix::Result<Verdict> {
        let theirs = tb_supervisor::open_pidfd(process)?;
        // SAFETY: the call takes no pointers, and returns a descriptor that nothing else owns.
        let socket = unsafe {
            let copy = libc::syscall(libc::SYS_pidfd_getfd, theirs.as_raw_fd(), descriptor, 0);
            OwnedFd::from_raw_fd(nix::Error::result(copy)? as i32)
        };
        // The socket remembers the path, so that is its own unless the program could swap a part of it.
        let (directory, name) = entry(path)?;
        let pinned = Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name);
        let can_be_swapped =
            path.ancestors().skip(1).any(|above| self.grants(above, Access::Remove));
        let address =
            nix::sys::socket::UnixAddr::new(if can_be_swapped { &*pinned } else { path })?;
        nix::sys::socket::bind(socket.as_raw_fd(), &address).map(|()| Verdict::Done)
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
            accesses(operation).map(|(path, _)| as_seen_by(path, process, call.task)).collect();
        let before = stat::umask(Mode::from_bits_truncate(umask));
        let (argument, second) = (call.arguments[position], paths.get(1).map(|second| &**second));
        let verdict = match act {
            Act::Bind => self.bind(process, argument, &paths[0]),
            _ => perform(act, operation, (&paths[0], second), argument, link_text),
        };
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
