//! Which Capsicum rights each descriptor needs.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::LazyLock,
};

use foldhash::{HashMap, HashSet};
use libc::*;
use tb_policy::{
    Right,
    event::{Descriptor, Object, Operation, Socket, Stream, Target},
    signature::{Field, Usage},
};

use crate::{
    rules::{
        OPENS, SENDS, TMPFILE, Table, TableRow,
        When::{self, *},
        values,
    },
    spelling::{Folds, Speller, is_kernel_file, is_named_by_hash},
};

/// The rights for a call's first operand and for its second.
type Rights = [&'static [Right]; 2];

const fn first(rights: &'static [Right]) -> Rights {
    [rights, &[]]
}

const fn protection(bit: i32) -> When {
    Has(Field::Protection, bit)
}

#[rustfmt::skip]
const RULES: &[TableRow<Rights>] = {
    use {Field::{FirstOffset, Flags, Mode, Request, SecondOffset}, Right::*};
    const COPIES: &str = "copy_file_range splice";
    &[
        ("read readv recvfrom recvmsg recvmmsg getdents getdents64", &[], first(&[Read])),
        ("write writev vmsplice", &[], first(&[Write])),
        ("pread64 preadv preadv2", &[], first(&[Read, Seek])),
        ("pwrite64 pwritev pwritev2 fallocate", &[], first(&[Write, Seek])),
        ("lseek", &[], first(&[Seek])),
        (COPIES, &[Has(FirstOffset, 1), Has(SecondOffset, 1)], [&[Read, Seek], &[Write, Seek]]),
        (COPIES, &[Has(FirstOffset, 1)], [&[Read, Seek], &[Write]]),
        (COPIES, &[Has(SecondOffset, 1)], [&[Read], &[Write, Seek]]),
        ("copy_file_range splice tee", &[], [&[Read], &[Write]]),
        ("sendfile", &[], [&[Write], &[Read, Seek]]),
        ("mmap", &[protection(PROT_WRITE), Has(Flags, MAP_SHARED), protection(PROT_EXEC)], first(&[MmapR, MmapW, MmapX])),
        ("mmap", &[protection(PROT_WRITE), Has(Flags, MAP_SHARED)], first(&[MmapR, MmapW])),
        ("mmap", &[protection(PROT_EXEC)], first(&[MmapR, MmapX])),
        ("mmap", &[protection(PROT_READ | PROT_WRITE)], first(&[MmapR])),
        ("mmap", &[], first(&[Mmap])),
        ("fsync fdatasync sync_file_range syncfs", &[], first(&[Fsync])),
        ("ftruncate", &[], first(&[Ftruncate])),
        ("fstat newfstatat statx faccessat faccessat2", &[], first(&[Fstat])),
        ("fstatfs", &[], first(&[Fstatfs])),
        ("fchdir", &[], first(&[Fchdir])),
        ("fchmod fchmodat fchmodat2", &[], first(&[Fchmod])),
        ("fchown fchownat", &[], first(&[Fchown])),
        ("utimensat futimesat", &[], first(&[Futimes])),
        ("fgetxattr getxattrat", &[], first(&[ExtattrGet])),
        ("flistxattr listxattrat", &[], first(&[ExtattrList])),
        ("fsetxattr setxattrat", &[], first(&[ExtattrSet])),
        ("fremovexattr removexattrat", &[], first(&[ExtattrDelete])),
        ("flock", &[], first(&[Flock])),
        ("fcntl", &[Is(Request, values![F_GETLK, F_SETLK, F_SETLKW, F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW])], first(&[Flock])),
        ("fcntl", &[Is(Request, values![F_GETFL])], first(&[Fcntl, FcntlGetfl])),
        ("fcntl", &[Is(Request, values![F_SETFL])], first(&[Fcntl, FcntlSetfl])),
        ("fcntl", &[Is(Request, values![F_GETOWN])], first(&[Fcntl, FcntlGetown])),
        ("fcntl", &[Is(Request, values![F_SETOWN])], first(&[Fcntl, FcntlSetown])),
        // FreeBSD has no such request: copy_file_range clones.
        ("ioctl", &[Is(Request, values![FICLONE, FICLONERANGE])], first(&[Write])),
        ("ioctl", &[Is(Request, values![TCGETS, TCGETS2])], first(&[Ioctl, Tiocgeta])),
        ("ioctl", &[Is(Request, values![TCSETS, TCSETS2])], first(&[Ioctl, Tiocseta])),
        ("ioctl", &[Is(Request, values![TCSETSW, TCSETSW2])], first(&[Ioctl, Tiocsetaw])),
        ("ioctl", &[Is(Request, values![TCSETSF, TCSETSF2])], first(&[Ioctl, Tiocsetaf])),
        ("ioctl", &[Is(Request, values![TCFLSH])], first(&[Ioctl, Tiocflush])),
        ("ioctl", &[Is(Request, values![TIOCGWINSZ])], first(&[Ioctl, Tiocgwinsz])),
        ("ioctl", &[Is(Request, values![TIOCSWINSZ])], first(&[Ioctl, Tiocswinsz])),
        ("ioctl", &[Is(Request, values![TIOCGPGRP])], first(&[Ioctl, Tiocgpgrp])),
        ("ioctl", &[Is(Request, values![TIOCSPGRP])], first(&[Ioctl, Tiocspgrp])),
        ("ioctl", &[Is(Request, values![TIOCSCTTY])], first(&[Ioctl, Tiocsctty])),
        ("ioctl", &[Is(Request, values![FIONREAD])], first(&[Ioctl, Fionread])),
        ("ioctl", &[Is(Request, values![FIONBIO])], first(&[Ioctl, Fionbio])),
        ("ioctl", &[Is(Request, values![FIOASYNC])], first(&[Ioctl, Fioasync])),
        ("ioctl", &[Is(Request, values![FIOCLEX])], first(&[Ioctl, Fioclex])),
        ("ioctl", &[Is(Request, values![FIONCLEX])], first(&[Ioctl, Fionclex])),
        ("ioctl", &[], first(&[Ioctl, AnyIoctl])),
        ("execveat", &[], first(&[Fexecve, Read])),
        ("pidfd_send_signal", &[], first(&[Pdkill])),

        ("mkdirat", &[], first(&[Mkdirat])),
        ("mknodat", &[Is(Mode, values![S_IFIFO])], first(&[Mkfifoat])),
        ("mknodat", &[], first(&[Mknodat])),
        ("symlinkat", &[], first(&[Symlinkat])),
        ("unlinkat", &[], first(&[Unlinkat])),
        ("linkat", &[], [&[LinkatSource], &[LinkatTarget]]),
        ("renameat2", &[Has(Flags, RENAME_NOREPLACE as i32)], [&[RenameatSource], &[RenameatTarget]]),
        // Replacing a file also unlinks it.
        ("renameat renameat2", &[], [&[RenameatSource], &[RenameatTarget, Unlinkat]]),

        ("poll ppoll select pselect6", &[], [&[], &[Event]]),
        ("epoll_ctl", &[], [&[KqueueChange], &[Event]]),
        ("epoll_wait epoll_pwait epoll_pwait2", &[], first(&[KqueueEvent])),

        (SENDS, &[Addressed], first(&[Write, Connect])),
        (SENDS, &[], first(&[Write])),
        ("accept accept4", &[], first(&[Accept])),
        ("bind", &[], first(&[Bind])),
        ("connect", &[], first(&[Connect])),
        ("listen", &[], first(&[Listen])),
        ("shutdown", &[], first(&[Shutdown])),
        ("getsockname", &[], first(&[Getsockname])),
        ("getpeername", &[], first(&[Getpeername])),
        ("getsockopt", &[], first(&[Getsockopt])),
        ("setsockopt", &[], first(&[Setsockopt])),
    ]
};

/// What `openat` needs of its directory: every row whose mask leaves the value, or anything but
/// zero where there is no value.
const OPEN_RULES: &[(i32, Option<i32>, Right)] = &[
    (O_WRONLY, Some(0), Right::Read),
    (O_ACCMODE, None, Right::Write),
    (O_ACCMODE | O_APPEND | O_TRUNC, Some(O_WRONLY), Right::Seek),
    (O_ACCMODE | O_APPEND | O_TRUNC, Some(O_RDWR), Right::Seek),
    (O_CREAT | TMPFILE, None, Right::Create),
    (O_TRUNC, None, Right::Ftruncate),
    (O_DSYNC, None, Right::Fsync),
];

static TABLE: LazyLock<Table<Rights>> = LazyLock::new(|| Table::new(RULES));

/// What a descriptor is listed as.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Holder<'a> {
    Stream(Stream),
    File(&'a Path),
    Kind(String),
}

impl<'a> Holder<'a> {
    pub(crate) fn name(&self, speller: &Speller) -> String {
        match self {
            Self::Stream(stream) => stream.name().to_owned(),
            Self::File(path) => speller.name(path).to_string(),
            Self::Kind(kind) => kind.clone(),
        }
    }

    pub(crate) fn of(descriptor: &'a Descriptor) -> Self {
        match (descriptor.stream, &descriptor.object) {
            (Some(stream), _) => Self::Stream(stream),
            (_, Object::File(path)) => Self::File(path),
            (_, Object::Pipe) => Self::Kind("pipe".into()),
            (_, Object::Socket(socket)) => Self::Kind(socket.name()),
            (_, Object::Anonymous(kind)) => Self::Kind(kind.clone()),
        }
    }
}

#[derive(Default)]
pub(crate) struct Descriptors<'a> {
    rights: HashMap<Holder<'a>, BTreeSet<Right>>,
    opened: HashSet<&'a Path>,
    /// For each file, the directory descriptors that it was opened from.
    sources: HashMap<Holder<'a>, HashSet<Holder<'a>>>,
    renames: Vec<(&'a Path, &'a Path)>,
}

impl<'a> Descriptors<'a> {
    pub(crate) fn add(&mut self, operation: &'a Operation) {
        let listed = TABLE.find(operation).copied().unwrap_or_default();
        for (index, rights) in listed.into_iter().enumerate() {
            let Some(descriptor) = operation.descriptor(index) else { continue };
            let held = self.rights.entry(Holder::of(descriptor)).or_default();
            held.extend(rights);
            if matches!(operation.targets[index], Target::Path(..)) {
                held.insert(Right::Lookup);
            }
            if OPENS.split(' ').any(|name| name == operation.name()) {
                let flags = operation.value(Field::Flags).unwrap_or(0) as i32;
                let applies = |(mask, value, _): &&(i32, Option<i32>, _)| {
                    value.map_or(flags & mask != 0, |value| flags & mask == value)
                };
                held.extend(OPEN_RULES.iter().filter(applies).map(|(.., right)| right));
            }
        }

        let mut paths = operation.paths().filter(|_| operation.succeeded());
        match (paths.next(), paths.next()) {
            (Some((path, Usage::Open | Usage::Overwrite)), _) => {
                self.opened.insert(path);
                self.rights.entry(Holder::File(path)).or_default();
                if let Some(directory) = operation.descriptor(0) {
                    self.sources
                        .entry(Holder::File(path))
                        .or_default()
                        .insert(Holder::of(directory));
                }
            }
            (Some((from, Usage::RenameFrom)), Some((to, _))) => self.renames.push((from, to)),
            _ => {}
        }
    }

    /// A file that was renamed while open goes by the name that it was opened by.
    fn follow_renames(&mut self) {
        for &(from, to) in &self.renames {
            if let Some(later) =
                self.rights.get(&Holder::File(to)).filter(|_| self.opened.contains(from)).cloned()
            {
                self.rights.entry(Holder::File(from)).or_default().extend(later);
            }
        }
        for &(from, to) in &self.renames {
            if self.opened.contains(from) && !self.opened.contains(to) {
                self.rights.remove(&Holder::File(to));
            }
        }
    }

    /// What was done to a TCP socket before it had a role goes to the roles that it may have taken.
    fn settle_roles(&mut self) {
        let holder = |name: &str| Holder::Kind(name.into());
        let Some(fresh) = self.rights.remove(&holder(Socket::TCP_FRESH)) else { return };
        let serves = self.rights.contains_key(&holder(Socket::TCP_SERVER));
        let connects = self.rights.contains_key(&holder(Socket::TCP_CLIENT))
            || fresh.contains(&Right::Connect);
        for (name, applies, not_its) in [
            (Socket::TCP_SERVER, serves, Some(Right::Connect)),
            (Socket::TCP_CLIENT, connects, serves.then_some(Right::Bind)),
            (Socket::TCP_FRESH, !serves && !connects, None),
        ] {
            if applies {
                let its = fresh.iter().filter(|&&right| Some(right) != not_its);
                self.rights.entry(holder(name)).or_default().extend(its);
            }
        }
    }

    /// A file gets no right that the directory which it was opened from lacks.
    fn pass_rights_up(&mut self) {
        let mut changed: Vec<&Holder> = self.sources.keys().collect();
        while let Some(file) = changed.pop() {
            let needed = self.rights.get(file).cloned().unwrap_or_default();
            for directory in self.sources.get(file).into_iter().flatten() {
                let held = self.rights.entry(directory.clone()).or_default();
                if !held.is_superset(&needed) {
                    held.extend(&needed);
                    changed.push(directory);
                }
            }
        }
    }

    pub(crate) fn finish(mut self, speller: &Speller) -> BTreeMap<String, BTreeSet<Right>> {
        self.follow_renames();
        self.settle_roles();
        self.pass_rights_up();
        let mut named = BTreeMap::<_, BTreeSet<_>>::new();
        let files = self
            .rights
            .keys()
            .filter_map(|holder| if let Holder::File(path) = holder { Some(*path) } else { None });
        let folds = Folds::of(files, speller);
        for (holder, rights) in &self.rights {
            let numbered = |path| {
                speller.anchor(path).filter(|_| is_kernel_file(path) || is_named_by_hash(path))
            };
            let directory = if let Holder::File(path) = holder {
                folds.around(path).or_else(|| numbered(path))
            } else {
                None
            };
            let name = directory.map_or_else(
                || holder.name(speller),
                |directory| speller.tree(directory).to_string(),
            );
            named.entry(name).or_default().extend(rights);
        }
        named
    }
}
