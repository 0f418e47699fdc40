//! The calls that the broker makes for a program. None follows a symbolic link.

use std::{
    ffi::OsStr,
    fs::{self, File},
    net::SocketAddr,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::FileTypeExt},
    },
    path::Path,
};

use nix::{
    fcntl::{self, AtFlags, OFlag, OpenHow, RenameFlags, ResolveFlag},
    sys::{
        socket::{self, AddressFamily, SockaddrLike, SockaddrStorage},
        stat::{self, Mode, SFlag},
    },
    unistd::{self, UnlinkatFlags},
};
use tb_policy::{Syscall, event::Operation, signature::Field};
use tb_supervisor::Verdict;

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

/// `root` is that of the files as the program sees them.
pub(crate) fn open(root: &File, path: &Path, flags: OFlag, mode: Mode) -> nix::Result<OwnedFd> {
    let how = OpenHow::new()
        .flags(flags | OFlag::O_CLOEXEC)
        .mode(mode)
        .resolve(ResolveFlag::RESOLVE_NO_SYMLINKS | ResolveFlag::RESOLVE_IN_ROOT);
    fcntl::openat2(root, path, how)
}

/// A path's directory, and its name there.
fn entry<'a>(root: &File, path: &'a Path) -> nix::Result<(OwnedFd, &'a OsStr)> {
    let (directory, name) = path.parent().zip(path.file_name()).unwrap_or((path, ".".as_ref()));
    Ok((open(root, directory, OFlag::O_PATH | OFlag::O_DIRECTORY, Mode::empty())?, name))
}

fn flags_of(open: &Operation) -> OFlag {
    let of_creat = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_TRUNC;
    open.value(Field::Flags).map_or(of_creat, |flags| OFlag::from_bits_truncate(flags as i32))
}

/// Opens a file so that nothing holds the supervisor up, and then gives it the flags that were asked for.
fn hand_in(flags: OFlag, open: impl FnOnce(OFlag) -> nix::Result<OwnedFd>) -> nix::Result<Verdict> {
    let file = open(flags | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
    fcntl::fcntl(&file, fcntl::F_SETFL(flags))?;
    Ok(Verdict::Opened { file, closes_on_exec: flags.contains(OFlag::O_CLOEXEC) })
}

fn open_for_program(root: &File, path: &Path, flags: OFlag, mode: Mode) -> nix::Result<Verdict> {
    let creates = flags.contains(OFlag::O_CREAT) || flags.contains(OFlag::O_TMPFILE);
    let mode = if creates { mode } else { Mode::empty() };
    if !path.symlink_metadata().is_ok_and(|metadata| metadata.file_type().is_fifo()) {
        return hand_in(flags, |flags| open(root, path, flags, mode));
    }
    let (root, path) = (root.try_clone().or(Err(nix::Error::EMFILE))?, path.to_owned());
    Ok(Verdict::Later(Box::new(move || match open(&root, &path, flags | OFlag::O_NOCTTY, mode) {
        Ok(file) => Verdict::Opened { file, closes_on_exec: flags.contains(OFlag::O_CLOEXEC) },
        Err(errno) => Verdict::Fail(errno as i32),
    })))
}

/// Opens again what the program has open: a pipe or a memfd in any way, and else as it is already.
pub(crate) fn reopen(file: &File, operation: &Operation) -> nix::Result<Verdict> {
    let (link, flags) = (format!("/proc/self/fd/{}", file.as_raw_fd()), flags_of(operation));
    let held = OFlag::from_bits_truncate(fcntl::fcntl(file, fcntl::F_GETFL)?);
    let name = fs::read_link(&link).unwrap_or_default();
    let is_free = ["pipe:", "/memfd:"]
        .iter()
        .any(|it| name.as_os_str().as_bytes().starts_with(it.as_bytes()));
    let ways = OFlag::O_ACCMODE | OFlag::O_PATH;
    let is_as_held = held & ways == OFlag::O_RDWR
        || (held & ways == flags & ways
            && (flags.contains(OFlag::O_WRONLY) || !flags.contains(OFlag::O_TRUNC)));
    if !is_free && (!is_as_held || flags.contains(OFlag::O_TMPFILE)) {
        return Err(nix::Error::EACCES);
    }
    hand_in(flags, |flags| fcntl::open(&*link, flags, Mode::empty()))
}

pub(crate) fn perform(
    root: &File,
    act: Act,
    operation: &Operation,
    (path, second): (&Path, Option<&Path>),
    argument: u64,
    link_text: &[u8],
) -> nix::Result<Verdict> {
    let (mode, flags) = (Mode::from_bits_truncate(argument as u32), operation.value(Field::Flags));
    if act == Act::Open {
        return open_for_program(root, path, flags_of(operation), mode);
    }
    let ((directory, name), other) =
        (entry(root, path)?, second.map(|second| entry(root, second)).transpose()?);
    match (act, other) {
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
        (Act::Truncate, _) if !operation.call.is_compat() => unistd::ftruncate(
            open(root, path, OFlag::O_WRONLY | OFlag::O_NONBLOCK, Mode::empty())?,
            argument as i64,
        ),
        // Landlock's rules for these are the same whether tb asks or not.
        (Act::MakeNode | Act::Truncate, _) => return Ok(Verdict::Continue),
        // It links a descriptor's file, which has no path to decide on.
        _ => Err(nix::Error::ELOOP),
    }
    .map(|()| Verdict::Done)
}

pub(crate) fn bind(
    root: &File,
    socket: &File,
    path: &Path,
    can_be_swapped: bool,
) -> nix::Result<Verdict> {
    // The socket remembers the path, so that is its own unless the program could swap a part of it.
    let (directory, name) = entry(root, path)?;
    let pinned = Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name);
    let address = socket::UnixAddr::new(if can_be_swapped { &*pinned } else { path })?;
    socket::bind(socket.as_raw_fd(), &address).map(|()| Verdict::Done)
}

/// Binds or connects a socket, as `operation` does.
pub(crate) fn reach(socket: &File, operation: &Operation, to: SocketAddr) -> nix::Result<Verdict> {
    let own: SockaddrStorage = socket::getsockname(socket.as_raw_fd())?;
    let to = SockaddrStorage::from(match to {
        SocketAddr::V4(to) if own.family() == Some(AddressFamily::Inet6) => {
            SocketAddr::from((to.ip().to_ipv6_mapped(), to.port()))
        }
        to => to,
    });
    if operation.name() == "bind" {
        return socket::bind(socket.as_raw_fd(), &to).map(|()| Verdict::Done);
    }
    let socket = socket.try_clone().or(Err(nix::Error::EMFILE))?;
    Ok(Verdict::Later(Box::new(move || match socket::connect(socket.as_raw_fd(), &to) {
        Ok(()) => Verdict::Done,
        Err(errno) => Verdict::Fail(errno as i32),
    })))
}
