//! What user space keeps about a process, for sources that cannot ask the kernel each time.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::PathBuf};

use foldhash::HashMap;
use tb_abi::spec::effect;
use tb_policy::event::{Object, Role, Socket, Stream};

use crate::resolve::Move;

#[derive(Clone, Default)]
pub(crate) struct Slot {
    pub(crate) stream: Option<Stream>,
    pub(crate) object: Option<Object>,
    /// The rootless recorder's epoch, when it looked the object up.
    pub(crate) epoch: u64,
}

#[derive(Clone, Default)]
pub(crate) struct Process {
    /// As it sees itself, and as tb does.
    pub(crate) pids: [u32; 2],
    pub(crate) cwd: Option<PathBuf>,
    pub(crate) root: Option<PathBuf>,
    pub(crate) descriptors: HashMap<i32, Slot>,
    /// The same as a [`Slot`]'s, for the two directories.
    pub(crate) epoch: u64,
    /// In a log, other threads change it without this copy being told.
    pub(crate) is_partial: bool,
}

impl Process {
    /// Makes descriptors 0 to 2, and no others, the standard streams.
    pub(crate) fn start_program(&mut self) {
        self.descriptors.values_mut().for_each(|slot| slot.stream = None);
        for (descriptor, stream) in (0..).zip(Stream::ALL) {
            self.descriptors.entry(descriptor).or_default().stream = Some(stream);
        }
    }

    pub(crate) fn follow_move(&mut self, moved: &Move) {
        let files = self.descriptors.values_mut().filter_map(|slot| match &mut slot.object {
            Some(Object::File(path)) => Some(path),
            _ => None,
        });
        for path in files.chain(&mut self.cwd).chain(&mut self.root) {
            moved.apply(path).into_iter().for_each(|new| *path = new);
        }
    }

    /// Follows a successful call that has one of the [`effect`]s on descriptors.
    pub(crate) fn follow(&mut self, effect: u8, [first, second, third]: [u32; 3], result: i32) {
        match effect {
            effect::FCNTL if ![libc::F_DUPFD, libc::F_DUPFD_CLOEXEC].contains(&(second as i32)) => {
            }
            effect::FCNTL | effect::DUPLICATE => {
                let copy = self.descriptors.get(&(first as i32)).cloned().unwrap_or_default();
                self.descriptors.insert(result, copy);
            }
            effect::CLOSE => drop(self.descriptors.remove(&(first as i32))),
            effect::CLOSE_RANGE if third & libc::CLOSE_RANGE_CLOEXEC == 0 => {
                self.descriptors
                    .retain(|&descriptor, _| !(first..=second).contains(&(descriptor as u32)));
            }
            _ => {}
        }
    }
}

/// Whether a call parts a thread from its process's directories or descriptors, or lets two processes
/// share them.
pub(crate) fn changes_sharing(name: &str, flags: u32) -> bool {
    use libc::*;
    const BOTH: u32 = (CLONE_FS | CLONE_FILES) as u32;
    match name {
        "unshare" => flags & (BOTH | CLONE_NEWNS as u32) != 0,
        "close_range" => flags & CLOSE_RANGE_UNSHARE != 0,
        "clone" | "clone3" => {
            flags & BOTH != if flags & CLONE_THREAD as u32 != 0 { BOTH } else { 0 }
        }
        _ => false,
    }
}

/// The kind of a file that is in no directory, from a name such as `[eventfd]` or `memfd:cache`.
pub(crate) fn anonymous(name: &[u8]) -> Object {
    let name = String::from_utf8_lossy(name);
    let kind = name.trim_start_matches(['[', '/']).split([']', ':']).next().unwrap_or_default();
    let is_word = kind.bytes().all(|byte| byte.is_ascii_lowercase() || b"_-".contains(&byte));
    Object::Anonymous(if kind.is_empty() || !is_word { "other" } else { kind }.to_owned())
}

/// What a link in `/proc/PID/fd` says, as strace's `-y` does too.
pub(crate) enum Link {
    /// With its inode.
    Socket(u64),
    Other(Object),
}

impl Link {
    pub(crate) fn parse(link: &[u8]) -> Self {
        let inode = |rest: &[u8]| str::from_utf8(rest.strip_suffix(b"]")?).ok()?.parse().ok();
        if let Some(inode) = link.strip_prefix(b"socket:[").and_then(inode) {
            return Self::Socket(inode);
        }
        Self::Other(match link {
            _ if link.starts_with(b"pipe:") => Object::Pipe,
            [b'/', ..] if !link.starts_with(b"/memfd:") => {
                // A file may really be called that.
                let is_gone =
                    |_: &&[u8]| std::fs::symlink_metadata(OsStr::from_bytes(link)).is_err();
                Object::File(
                    OsStr::from_bytes(
                        link.strip_suffix(b" (deleted)").filter(is_gone).unwrap_or(link),
                    )
                    .into(),
                )
            }
            _ => anonymous(link.strip_prefix(b"anon_inode:").unwrap_or(link)),
        })
    }
}

/// The kernel's names for protocols, with their families and types.
const PROTOCOLS: &[(&str, i32, i32)] = {
    use libc::*;
    &[
        ("TCP", AF_INET, SOCK_STREAM),
        ("TCPv6", AF_INET6, SOCK_STREAM),
        ("MPTCP", AF_INET, SOCK_STREAM),
        ("MPTCPv6", AF_INET6, SOCK_STREAM),
        ("UDP", AF_INET, SOCK_DGRAM),
        ("UDPv6", AF_INET6, SOCK_DGRAM),
        ("PING", AF_INET, SOCK_DGRAM),
        ("PINGv6", AF_INET6, SOCK_DGRAM),
        ("RAW", AF_INET, SOCK_RAW),
        ("RAWv6", AF_INET6, SOCK_RAW),
        ("UNIX-STREAM", AF_UNIX, SOCK_STREAM),
        ("UNIX", AF_UNIX, SOCK_DGRAM),
        ("NETLINK", AF_NETLINK, SOCK_RAW),
        ("PACKET", AF_PACKET, SOCK_RAW),
        ("AF_VSOCK", AF_VSOCK, SOCK_STREAM),
    ]
};

pub(crate) fn socket(family: u32, kind: u32) -> Socket {
    Socket { family: family as u16, kind: kind as u8 & 0xf, role: Role::Fresh }
}

/// A socket that the tree was not seen to make. If it is TCP, a listener must have accepted it.
pub(crate) fn socket_of_protocol(name: &[u8]) -> Option<Socket> {
    let &(_, family, kind) = PROTOCOLS.iter().find(|(known, ..)| known.as_bytes() == name)?;
    Some(socket(family as u32, kind as u32).used_as(Role::Server))
}
