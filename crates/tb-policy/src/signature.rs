//! Which arguments of each syscall policies depend on. Every recorder reads calls by this table.

use std::sync::LazyLock;

use tb_abi::spec::{CALL_INDEXES, effect};

use crate::Syscall;

/// What a recorded number means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Field {
    Flags,
    /// The bits of `access`, or the file type of `mknod`.
    Mode,
    Protection,
    /// An ioctl's request, or the command of `fcntl`, `prctl` or `seccomp`.
    Request,
    Family,
    Type,
    Protocol,
    Level,
    Option,
    /// Whom the call is aimed at: one of [`tb_abi::spec::whom`].
    Whom,
    /// 1 if the call sets something and does not only ask.
    Sets,
    /// 1 if the first operand is used at an offset of the caller's choosing.
    FirstOffset,
    SecondOffset,
    /// 1 if a message carries descriptors.
    Descriptors,
}

/// Where a recorded number comes from. Each holds an argument's position.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    Bits(u8, u32),
    Present(u8),
    PointedBits(u8, u32),
    Whom(u8),
    CarriesDescriptors(u8),
}

/// What a call does to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// Opens it as [`Field::Flags`] says.
    Open,
    /// Opens it as `creat` does.
    Overwrite,
    Inspect,
    Create,
    Remove,
    RenameFrom,
    RenameTo,
    LinkFrom,
    Attributes,
    Truncate,
    Execute,
    /// Only stores it, as a symbolic link's contents.
    LinkText,
}

/// Whether a call follows a symbolic link at the end of a path.
#[derive(Clone, Copy, Debug)]
pub enum Follow {
    Always,
    Never,
    Unless(u32),
    If(u32),
}

impl Follow {
    pub fn applies(self, flags: u32) -> bool {
        match self {
            Self::Always => true,
            Self::Never => false,
            Self::Unless(bits) => flags & bits == 0,
            Self::If(bits) => flags & bits != 0,
        }
    }
}

/// Something that a call acts on. The numbers are argument positions.
#[derive(Clone, Copy, Debug)]
pub enum Operand {
    Descriptor(u8),
    Path { directory: Option<u8>, path: u8, usage: Usage, follow: Follow },
    Address { pointer: u8, length: u8 },
    Destination { pointer: u8, length: u8 },
    Message(u8),
    Mapped { descriptor: u8, flags: u8 },
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Signature {
    pub operands: &'static [Operand],
    pub values: &'static [(Field, Source)],
    /// One of [`effect`].
    pub effect: u8,
}

impl Signature {
    pub fn of(call: Syscall) -> &'static Self {
        &SIGNATURES[call.index()]
    }

    pub fn position_of(&self, field: Field) -> Option<usize> {
        self.values.iter().position(|(known, _)| *known == field)
    }
}

static SIGNATURES: LazyLock<Vec<Signature>> = LazyLock::new(|| {
    let mut by_name = foldhash::HashMap::default();
    for &(names, operands, values) in ARGUMENTS {
        let signature = Signature { operands, values, effect: effect::NONE };
        by_name.extend(names.split_whitespace().map(|name| (name, signature)));
    }
    for &(names, effect) in EFFECTS {
        names.split_whitespace().for_each(|name| by_name.entry(name).or_default().effect = effect);
    }
    let mut signatures = vec![Signature::default(); CALL_INDEXES];
    for call in Syscall::all().filter(|call| !call.has_unread_arguments()) {
        signatures[call.index()] = by_name.get(call.native_name()).copied().unwrap_or_default();
    }
    signatures
});

const fn path(path: u8, usage: Usage, follow: Follow) -> Operand {
    Operand::Path { directory: None, path, usage, follow }
}

/// A directory descriptor, and the path in the next argument.
const fn at(directory: u8, usage: Usage, follow: Follow) -> Operand {
    Operand::Path { directory: Some(directory), path: directory + 1, usage, follow }
}

const fn bits(field: Field, argument: u8, mask: i32) -> (Field, Source) {
    (field, Source::Bits(argument, mask as u32))
}

const fn whole(field: Field, argument: u8) -> (Field, Source) {
    bits(field, argument, !0)
}

const fn at_flags(argument: u8) -> (Field, Source) {
    bits(Field::Flags, argument, libc::AT_SYMLINK_NOFOLLOW | libc::AT_SYMLINK_FOLLOW)
}

const fn whom(argument: u8) -> (Field, Source) {
    (Field::Whom, Source::Whom(argument))
}

const FD: Operand = Operand::Descriptor(0);
const BY_FLAG: Follow = Follow::Unless(libc::AT_SYMLINK_NOFOLLOW as u32);
const BY_OPEN_FLAG: Follow = Follow::Unless(libc::O_NOFOLLOW as u32);
const MAP_KIND: i32 = libc::MAP_SHARED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
const SOCKET_KIND: &[(Field, Source)] =
    &[whole(Field::Family, 0), bits(Field::Type, 1, 0xf), whole(Field::Protocol, 2)];
const CARRIES: (Field, Source) = (Field::Descriptors, Source::CarriesDescriptors(1));

type Row = (&'static str, &'static [Operand], &'static [(Field, Source)]);

#[rustfmt::skip]
const ARGUMENTS: &[Row] = {
    use {Field::*, Follow::*, Operand::*, Source::{PointedBits, Present}, Usage::*};
    &[
        // Paths.
        ("open", &[path(0, Open, BY_OPEN_FLAG)], &[whole(Flags, 1)]),
        ("openat", &[at(0, Open, BY_OPEN_FLAG)], &[whole(Flags, 2)]),
        ("openat2", &[at(0, Open, BY_OPEN_FLAG)], &[(Flags, PointedBits(2, !0))]),
        ("creat", &[path(0, Overwrite, Always)], &[]),
        ("stat statfs chdir chroot getxattr listxattr", &[path(0, Inspect, Always)], &[]),
        ("lstat readlink lgetxattr llistxattr", &[path(0, Inspect, Never)], &[]),
        ("access", &[path(0, Inspect, Always)], &[whole(Mode, 1)]),
        ("faccessat", &[at(0, Inspect, Always)], &[whole(Mode, 2)]),
        ("faccessat2", &[at(0, Inspect, BY_FLAG)], &[whole(Mode, 2), at_flags(3)]),
        ("newfstatat", &[at(0, Inspect, BY_FLAG)], &[at_flags(3)]),
        ("statx getxattrat listxattrat", &[at(0, Inspect, BY_FLAG)], &[at_flags(2)]),
        ("file_getattr", &[at(0, Inspect, BY_FLAG)], &[at_flags(4)]),
        ("readlinkat name_to_handle_at", &[at(0, Inspect, Never)], &[]),
        ("inotify_add_watch", &[FD, path(1, Inspect, Always)], &[]),
        ("mkdir", &[path(0, Create, Never)], &[]),
        ("mkdirat", &[at(0, Create, Never)], &[]),
        ("mknod", &[path(0, Create, Never)], &[bits(Mode, 1, libc::S_IFMT as i32)]),
        ("mknodat", &[at(0, Create, Never)], &[bits(Mode, 2, libc::S_IFMT as i32)]),
        ("symlink", &[path(1, Create, Never), path(0, LinkText, Never)], &[]),
        ("symlinkat", &[at(1, Create, Never), path(0, LinkText, Never)], &[]),
        ("link", &[path(0, LinkFrom, Never), path(1, Create, Never)], &[]),
        ("linkat", &[at(0, LinkFrom, If(libc::AT_SYMLINK_FOLLOW as u32)), at(2, Create, Never)], &[at_flags(4)]),
        ("unlink rmdir", &[path(0, Remove, Never)], &[]),
        ("unlinkat", &[at(0, Remove, Never)], &[]),
        ("rename", &[path(0, RenameFrom, Never), path(1, RenameTo, Never)], &[]),
        ("renameat", &[at(0, RenameFrom, Never), at(2, RenameTo, Never)], &[]),
        ("renameat2", &[at(0, RenameFrom, Never), at(2, RenameTo, Never)], &[whole(Flags, 4)]),
        ("truncate", &[path(0, Truncate, Always)], &[]),
        ("chmod chown utime utimes setxattr removexattr", &[path(0, Attributes, Always)], &[]),
        ("lchown lsetxattr lremovexattr", &[path(0, Attributes, Never)], &[]),
        ("fchmodat futimesat", &[at(0, Attributes, Always)], &[]),
        ("setxattrat removexattrat", &[at(0, Attributes, BY_FLAG)], &[at_flags(2)]),
        ("fchmodat2 utimensat", &[at(0, Attributes, BY_FLAG)], &[at_flags(3)]),
        ("fchownat file_setattr", &[at(0, Attributes, BY_FLAG)], &[at_flags(4)]),
        ("execve", &[path(0, Execute, Always)], &[]),
        ("execveat", &[at(0, Execute, Always)], &[]),

        // Descriptors.
        ("read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 vmsplice lseek \
          getdents getdents64 fstat fstatfs fsync fdatasync sync_file_range syncfs ftruncate \
          fallocate flock fchdir fchmod fchown fgetxattr flistxattr fsetxattr fremovexattr \
          epoll_wait epoll_pwait epoll_pwait2 pidfd_send_signal \
          listen accept accept4 shutdown getsockname getpeername recvfrom recvmmsg", &[FD], &[]),
        ("ioctl fcntl", &[FD], &[whole(Request, 1)]),
        ("mmap", &[Mapped { descriptor: 4, flags: 3 }], &[whole(Protection, 2), bits(Flags, 3, MAP_KIND)]),
        ("mprotect pkey_mprotect", &[], &[whole(Protection, 2)]),
        ("sendfile tee", &[FD, Descriptor(1)], &[]),
        ("copy_file_range splice", &[FD, Descriptor(2)], &[(FirstOffset, Present(1)), (SecondOffset, Present(3))]),
        ("epoll_ctl", &[FD, Descriptor(2)], &[]),

        // Sockets.
        ("socket socketpair", &[], SOCKET_KIND),
        ("bind connect", &[FD, Address { pointer: 1, length: 2 }], &[]),
        ("sendto", &[FD, Destination { pointer: 4, length: 5 }], &[]),
        ("sendmsg sendmmsg", &[FD, Message(1)], &[CARRIES]),
        ("recvmsg", &[FD], &[CARRIES]),
        ("getsockopt setsockopt", &[FD], &[whole(Level, 1), whole(Option, 2)]),

        // Processes.
        ("clone unshare", &[], &[whole(Flags, 0)]),
        ("clone3", &[], &[(Flags, PointedBits(0, !0))]),
        ("prctl seccomp", &[], &[whole(Request, 0)]),
        ("kill", &[], &[whom(0), (Sets, Present(1))]),
        ("tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo getpgid getsid", &[], &[whom(0)]),
        ("prlimit64", &[], &[whom(0), (Sets, Present(2))]),
    ]
};

/// Whether a call starts a thread or a process.
pub fn is_spawn(call: Syscall) -> bool {
    Signature::of(call).effect == effect::SPAWN
}

const EFFECTS: &[(&str, u8)] = &[
    ("clone clone3 fork vfork", effect::SPAWN),
    ("execve execveat", effect::EXEC),
    ("dup dup2 dup3", effect::DUPLICATE),
    ("fcntl", effect::FCNTL),
    ("close", effect::CLOSE),
    ("close_range", effect::CLOSE_RANGE),
    ("poll ppoll", effect::POLL),
    ("select pselect6", effect::SELECT),
    ("sendmmsg", effect::MESSAGES),
    ("io_uring_enter", effect::RING),
    ("prctl", effect::PRCTL),
    ("mmap", effect::MAP),
    ("symlink symlinkat", effect::SYMLINK),
    ("rename renameat renameat2", effect::RENAME),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_name_real_calls_once_and_fit_the_probes() {
        let mut seen = std::collections::HashSet::new();
        for (names, operands, values) in ARGUMENTS {
            assert!(operands.len() <= 2 && values.len() <= 3, "{names}");
            assert!(
                names.split_whitespace().all(|name| seen.insert(Syscall::named(name))),
                "{names}"
            );
        }
        for (names, effect) in EFFECTS {
            let has_effect = |name| Signature::of(Syscall::named(name)).effect == *effect;
            assert!(names.split_whitespace().all(has_effect));
        }
    }
}
