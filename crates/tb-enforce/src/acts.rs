//! The calls that the broker makes for a program. None follows a symbolic link.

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
use tb_policy::{Syscall, event::Operation, signature::Field};
use tb_supervisor::{Task, Verdict};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Act {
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

pub(crate) fn act_of(call: Syscall) -> Option<(Act, usize)> {
    CALLS
        .iter()
        .find(|(name, ..)| *name == call.native_name())
        .map(|&(_, act, position)| (act, position))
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

pub(crate) fn perform(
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

pub(crate) fn bind(
    process: Task,
    descriptor: u64,
    path: &Path,
    can_be_swapped: bool,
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
    let address = nix::sys::socket::UnixAddr::new(if can_be_swapped { &*pinned } else { path })?;
    nix::sys::socket::bind(socket.as_raw_fd(), &address).map(|()| Verdict::Done)
}
