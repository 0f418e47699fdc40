//! Estimates where the loader phase ends, from the calls that glibc's loader makes.

/// What a loader does until it has set up thread-local storage.
const MAPPING: &[&str] = &[
    "access",
    "brk",
    "close",
    "faccessat2",
    "fcntl",
    "fstat",
    "getcwd",
    "mmap",
    "mprotect",
    "munmap",
    "newfstatat",
    "open",
    "openat",
    "pread64",
    "read",
    "readlink",
    "stat",
    "statx",
    "uname",
];
const THREAD_STORAGE: &[&str] = &["arch_prctl", "set_thread_area"];
/// What it does from then until it unmaps its cache.
const RELOCATING: &[&str] = &[
    "getrandom",
    "getrlimit",
    "mprotect",
    "prlimit64",
    "rseq",
    "set_robust_list",
    "set_tid_address",
];

/// Constructors that run before the entry point: their first argument's start, and their last's.
const CONSTRUCTORS: &[(&str, &str)] = &[("\"/sys/fs/selinux\"", "\"/etc/selinux/config\"")];
const LONGEST_CONSTRUCTOR: u8 = 24;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Mapping,
    Relocating,
    Relocated,
    /// In one of [`CONSTRUCTORS`], for at most this many more calls.
    Constructing(usize, u8),
    Program,
}

impl Stage {
    /// Moves on by one call, and says whether that was the loader's.
    pub(super) fn advance(&mut self, name: &str, arguments: &[u8]) -> bool {
        let starts =
            |(first, _): &(&str, _)| name == "statfs" && arguments.starts_with(first.as_bytes());
        *self = match *self {
            Self::Program => return false,
            // A processor feature may be asked about before any library is mapped.
            Self::Mapping if MAPPING.contains(&name) || arguments.starts_with(b"0x3001") => {
                Self::Mapping
            }
            Self::Mapping if THREAD_STORAGE.contains(&name) => Self::Relocating,
            Self::Relocating if RELOCATING.contains(&name) => Self::Relocating,
            Self::Relocating if name == "mmap" && arguments.ends_with(b"-1, 0") => Self::Relocating,
            Self::Relocating if name == "munmap" => Self::Relocated,
            Self::Constructing(index, _)
                if arguments.starts_with(CONSTRUCTORS[index].1.as_bytes()) =>
            {
                Self::Relocated
            }
            Self::Constructing(index, left @ 1..) => Self::Constructing(index, left - 1),
            _ => CONSTRUCTORS
                .iter()
                .position(starts)
                .map_or(Self::Program, |index| Self::Constructing(index, LONGEST_CONSTRUCTOR)),
        };
        *self != Self::Program
    }
}
