//! The fixed vocabularies of a policy. Each is listed in the order in which it is written.

use std::collections::BTreeSet;

use tb_abi::promise::Promises;

use crate::text::Printable;

/// Something in a policy that is not what its place calls for.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadWord(pub(crate) String);

impl BadWord {
    pub(crate) fn unknown<'a>(
        kind: &str,
        word: &str,
        known: impl Iterator<Item = &'a str>,
    ) -> Self {
        let known: Vec<&str> = known.collect();
        let lower = word.to_lowercase();
        let distance = |other: &str| strsim::damerau_levenshtein(&lower, &other.to_lowercase());
        let near = |other: &&&str| word.len() < 64 && distance(other) <= 1 + word.len() / 3;
        let remedy = match known.iter().filter(near).min_by_key(|other| distance(other)) {
            Some(nearest) => format!("did you mean `{nearest}`?"),
            None if known.len() <= 12 => format!("expected one of: {}", known.join(", ")),
            None => "correct or remove it".to_owned(),
        };
        Self(format!("unknown {kind} `{}`; {remedy}", Printable(word)))
    }
}

/// Makes a type go to and from a file as the string that `Display` and `FromStr` agree on.
macro_rules! serde_as_text {
    ($name:ty) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
                source.deserialize_str($crate::words::Parsed(std::marker::PhantomData))
            }
        }
    };
}
pub(crate) use serde_as_text;

/// Parses inside the visitor, so that an error points at the string and not at its array.
pub(crate) struct Parsed<T>(pub(crate) std::marker::PhantomData<T>);

impl<T: std::str::FromStr<Err = BadWord>> serde::de::Visitor<'_> for Parsed<T> {
    type Value = T;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}

macro_rules! vocabulary {
    ($(#[$doc:meta])* $name:ident, $kind:literal {
        $($(#[$word_doc:meta])* $variant:ident = $word:literal $(| $alias:literal)*,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name { $($(#[$word_doc])* $variant,)* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub const fn word(self) -> &'static str {
                match self { $(Self::$variant => $word,)* }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                formatter.pad(self.word())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::words::BadWord;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                const SPELLINGS: &[(&str, $name)] =
                    &[$(($word, $name::$variant), $(($alias, $name::$variant),)*)*];
                let found = SPELLINGS.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
                found.map(|&(_, value)| value).ok_or_else(|| {
                    Self::Err::unknown($kind, text, Self::ALL.iter().map(|value| value.word()))
                })
            }
        }

        $crate::words::serde_as_text!($name);
    };
}
pub(crate) use vocabulary;

vocabulary! {
    /// A Threadbox promise.
    Promise, "Threadbox promise" {
        Proc = "proc", Rpath = "rpath", Wpath = "wpath", Net = "net", Id = "id",
        Ipc = "ipc" | "unix" | "gui", Threading = "threading",
    }
}

impl Promise {
    pub const fn bit(self) -> Promises {
        match self {
            Self::Proc => Promises::PROC,
            Self::Rpath => Promises::RPATH,
            Self::Wpath => Promises::WPATH,
            Self::Net => Promises::NET,
            Self::Id => Promises::ID,
            Self::Ipc => Promises::IPC,
            Self::Threading => Promises::THREADING,
        }
    }

    /// Those of `promises` by which a thread can start something that is not sandboxed.
    pub fn ways_out(promises: &BTreeSet<Self>) -> impl Iterator<Item = Self> {
        [Self::Proc, Self::Threading].into_iter().filter(|promise| promises.contains(promise))
    }

    pub fn bits<'a>(promises: impl IntoIterator<Item = &'a Self>) -> Promises {
        promises.into_iter().fold(Promises::NONE, |all, promise| all.with(promise.bit()))
    }

    pub fn each(set: Promises) -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(move |promise| set.contains(promise.bit()))
    }
}

vocabulary! {
    /// One of OpenBSD's pledge promises.
    Pledge, "pledge promise" {
        Stdio = "stdio", Rpath = "rpath", Wpath = "wpath", Cpath = "cpath", Dpath = "dpath",
        Inet = "inet", Mcast = "mcast", Fattr = "fattr", Chown = "chown", Flock = "flock",
        Unix = "unix", Dns = "dns", Getpw = "getpw", Sendfd = "sendfd", Recvfd = "recvfd",
        Tape = "tape", Tty = "tty", Proc = "proc", Exec = "exec", ProtExec = "prot_exec",
        Settime = "settime", Ps = "ps", Vminfo = "vminfo", Id = "id", Pf = "pf", Route = "route",
        Wroute = "wroute", Audio = "audio", Video = "video", Bpf = "bpf", Disklabel = "disklabel",
        Drm = "drm", Vmm = "vmm", Unveil = "unveil", Error = "error",
    }
}

vocabulary! {
    /// What may be done to a path.
    Access, "kind of access" {
        /// Looking at it without opening it. `list` and `read` include this.
        Stat = "stat",
        /// Listing a directory, and those beneath it. `read` includes this.
        List = "list",
        Read = "read",
        /// Writing to a file, or truncating it.
        Write = "write",
        Create = "create",
        Remove = "remove",
        /// Changing its mode, owner, times or extended attributes.
        Attributes = "attributes",
        Execute = "execute",
        /// Connecting or sending to a Unix socket.
        Connect = "connect",
    }
}

impl Access {
    pub fn includes(self, other: Self) -> bool {
        self == other || (other < self && self <= Self::Read)
    }
}

vocabulary! {
    /// A Capsicum right, or one of the fcntl commands or FreeBSD ioctls that a right is limited to.
    Right, "Capsicum right" {
        Accept = "CAP_ACCEPT", Bind = "CAP_BIND", Connect = "CAP_CONNECT", Create = "CAP_CREATE",
        Event = "CAP_EVENT", ExtattrDelete = "CAP_EXTATTR_DELETE", ExtattrGet = "CAP_EXTATTR_GET",
        ExtattrList = "CAP_EXTATTR_LIST", ExtattrSet = "CAP_EXTATTR_SET", Fchdir = "CAP_FCHDIR",
        Fchmod = "CAP_FCHMOD", Fchown = "CAP_FCHOWN", Fcntl = "CAP_FCNTL", Fexecve = "CAP_FEXECVE",
        Flock = "CAP_FLOCK", Fstat = "CAP_FSTAT", Fstatfs = "CAP_FSTATFS", Fsync = "CAP_FSYNC",
        Ftruncate = "CAP_FTRUNCATE", Futimes = "CAP_FUTIMES", Getpeername = "CAP_GETPEERNAME",
        Getsockname = "CAP_GETSOCKNAME", Getsockopt = "CAP_GETSOCKOPT", Ioctl = "CAP_IOCTL",
        KqueueChange = "CAP_KQUEUE_CHANGE", KqueueEvent = "CAP_KQUEUE_EVENT",
        LinkatSource = "CAP_LINKAT_SOURCE", LinkatTarget = "CAP_LINKAT_TARGET",
        Listen = "CAP_LISTEN", Lookup = "CAP_LOOKUP", Mkdirat = "CAP_MKDIRAT",
        Mkfifoat = "CAP_MKFIFOAT", Mknodat = "CAP_MKNODAT", Mmap = "CAP_MMAP",
        MmapR = "CAP_MMAP_R", MmapW = "CAP_MMAP_W", MmapX = "CAP_MMAP_X", Pdkill = "CAP_PDKILL",
        Read = "CAP_READ", RenameatSource = "CAP_RENAMEAT_SOURCE",
        RenameatTarget = "CAP_RENAMEAT_TARGET", Seek = "CAP_SEEK", Setsockopt = "CAP_SETSOCKOPT",
        Shutdown = "CAP_SHUTDOWN", Symlinkat = "CAP_SYMLINKAT", Unlinkat = "CAP_UNLINKAT",
        Write = "CAP_WRITE",

        FcntlGetfl = "CAP_FCNTL_GETFL", FcntlGetown = "CAP_FCNTL_GETOWN", FcntlSetfl = "CAP_FCNTL_SETFL",
        FcntlSetown = "CAP_FCNTL_SETOWN",

        /// A request that FreeBSD has under no name that tb knows, so that none can be ruled out.
        AnyIoctl = "ANY_IOCTL",
        Fioasync = "FIOASYNC", Fioclex = "FIOCLEX", Fionbio = "FIONBIO", Fionclex = "FIONCLEX",
        Fionread = "FIONREAD", Tiocflush = "TIOCFLUSH", Tiocgeta = "TIOCGETA", Tiocgpgrp = "TIOCGPGRP",
        Tiocgwinsz = "TIOCGWINSZ", Tiocsctty = "TIOCSCTTY", Tiocseta = "TIOCSETA", Tiocsetaf = "TIOCSETAF",
        Tiocsetaw = "TIOCSETAW", Tiocspgrp = "TIOCSPGRP", Tiocswinsz = "TIOCSWINSZ",
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum RightKind {
    Right,
    Fcntl,
    Ioctl,
}

impl RightKind {
    /// Those of `rights` that are of this kind.
    pub fn among(self, rights: &BTreeSet<Right>) -> impl Iterator<Item = Right> {
        let kind = |right| match right {
            _ if right >= Right::AnyIoctl => Self::Ioctl,
            _ if right >= Right::FcntlGetfl => Self::Fcntl,
            _ => Self::Right,
        };
        rights.iter().copied().filter(move |&right| kind(right) == self)
    }
}
