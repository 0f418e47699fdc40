//! Threadbox's seven promises, and which of them each kind of action needs.

/// A set of Threadbox promises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Promises(pub u8);

impl Promises {
    pub const NONE: Self = Self(0);
    pub const PROC: Self = Self(1);
    pub const RPATH: Self = Self(1 << 1);
    pub const WPATH: Self = Self(1 << 2);
    pub const NET: Self = Self(1 << 3);
    pub const ID: Self = Self(1 << 4);
    pub const IPC: Self = Self(1 << 5);
    pub const THREADING: Self = Self(1 << 6);
    pub const ALL: Self = Self(0x7f);
    /// What is needed for that which no promise allows.
    pub const NEVER: Self = Self(1 << 7);

    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub const fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

/// What a thread does, at the grain at which Threadbox decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Opens a file or directory for reading alone.
    OpenToRead,
    /// Opens a file for writing, or for reading and writing.
    OpenToWrite,
    /// Creates, removes, renames or truncates a file, or changes its attributes.
    ChangeFiles,
    /// Makes or uses a socket of this address family.
    UseSocket(u16),
    /// Uses System V IPC or a POSIX message queue.
    UseSharedIpc,
    StartThread,
    StartProcess,
    Execute,
    /// Signals or inspects another process, or changes limits, priorities or process flags.
    ControlProcess,
    /// Changes user, groups, capabilities, process group or session.
    ChangeIdentity,
    /// Mounts, makes or enters namespaces, loads code into the kernel, or uses an io_uring.
    Administer,
}

/// The flags of `clone` and `unshare` that make a namespace.
pub const NAMESPACES: u32 = 0x7e02_0000;

/// The type and flags of the socket with which glibc tries the name-service cache.
pub const NSCD_SOCKET_TYPE: u32 = 0x8_0801;

/// The `prctl` options that only ask, name the thread or its memory, or tighten a sandbox: those that
/// get the parent-death signal, dumpability, keepcaps, name, seccomp mode, bounding set, securebits,
/// timer slack, no_new_privs, tid address, THP setting and auxiliary vector; those that set the name,
/// seccomp, no_new_privs and a mapping's name; and Threadbox's own.
pub const HARMLESS_PRCTLS: [u32; 17] = [
    2,
    3,
    7,
    16,
    21,
    23,
    27,
    30,
    39,
    40,
    42,
    0x4155_5856,
    15,
    22,
    38,
    0x5356_4d41,
    crate::threadbox::OPTION,
];

const AF_UNIX: u16 = 1;

impl Action {
    pub const fn needs(self) -> Promises {
        match self {
            Self::OpenToRead => Promises::RPATH,
            Self::OpenToWrite | Self::ChangeFiles => Promises::WPATH,
            Self::UseSocket(AF_UNIX) | Self::UseSharedIpc => Promises::IPC,
            Self::UseSocket(_) => Promises::NET,
            Self::StartThread => Promises::THREADING,
            Self::StartProcess | Self::ControlProcess => Promises::PROC,
            // The kernel opens the new program, and its loader then runs under the same promises.
            Self::Execute => Promises::PROC.with(Promises::RPATH),
            Self::ChangeIdentity => Promises::ID,
            Self::Administer => Promises::NEVER,
        }
    }
}
