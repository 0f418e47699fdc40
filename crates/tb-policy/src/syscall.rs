//! Syscall names and numbers, for the native ABI and the 32-bit one.

use std::{cmp::Ordering, fmt, str::FromStr, sync::LazyLock};

use syscalls::{x86 as compat, x86_64 as native};
use tb_abi::spec::{CALL_INDEXES, CALLS_PER_ABI, COMPAT, call_index};

use crate::words::{BadWord, serde_as_text};

/// The one architecture that tb runs on.
pub const ARCHITECTURE: &str = "x86_64";
const COMPAT_PREFIX: &str = "i386:";
const UNKNOWN_PREFIX: &str = "syscall_";

/// 32-bit calls whose arguments mean what those of a native call of another name do. Those that
/// add `32`, `64` or `_time64` to the native name are found without a row.
const COMPAT_ALIASES: &[(&str, &str)] = &[
    ("_llseek", "lseek"),
    ("_newselect", "select"),
    ("fadvise64_64", "fadvise64"),
    ("fstatat64", "newfstatat"),
    ("mmap2", "mmap"),
    ("nice", "setpriority"),
    ("oldfstat", "fstat"),
    ("oldlstat", "lstat"),
    ("oldstat", "stat"),
    ("readdir", "getdents"),
    ("sigaction", "rt_sigaction"),
    ("signal", "rt_sigaction"),
    ("sigpending", "rt_sigpending"),
    ("sigprocmask", "rt_sigprocmask"),
    ("sigreturn", "rt_sigreturn"),
    ("sigsuspend", "rt_sigsuspend"),
    ("ugetrlimit", "getrlimit"),
    ("umount", "umount2"),
    ("waitpid", "wait4"),
];

/// 32-bit calls that keep their arguments where, or in a shape that, tb does not read.
const COMPAT_UNREAD: &[&str] = &[
    "socketcall",
    "mmap",
    "select",
    "sendmsg",
    "sendmmsg",
    "recvmsg",
    "recvmmsg",
    "recvmmsg_time64",
];

/// A syscall of one ABI. It is ordered by name.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Syscall(u32);

#[derive(Clone, Copy)]
struct Names {
    own: &'static str,
    native: &'static str,
}

static NAMES: LazyLock<Vec<Option<Names>>> = LazyLock::new(|| {
    let mut names = vec![None; CALL_INDEXES];
    let natives = || (0..CALLS_PER_ABI).filter_map(native::Sysno::new);
    for call in natives() {
        names[call.id() as usize] = Some(Names { own: call.name(), native: call.name() });
    }
    let known: foldhash::HashSet<&str> = natives().map(|call| call.name()).collect();
    for call in (0..CALLS_PER_ABI).filter_map(compat::Sysno::new) {
        let own = call.name().trim_start_matches("r#");
        let alias = COMPAT_ALIASES.iter().find(|(name, _)| *name == own).map(|(_, native)| *native);
        let shortened = ["", "_time64", "32", "64"].iter().filter_map(|end| own.strip_suffix(end));
        let native = alias.into_iter().chain(shortened).find(|name| known.contains(name));
        names[CALLS_PER_ABI + call.id() as usize] =
            Some(Names { own, native: native.unwrap_or(own) });
    }
    names
});

static BY_NAME: LazyLock<foldhash::HashMap<(bool, &str), Syscall>> = LazyLock::new(|| {
    Syscall::all().filter_map(|call| Some(((call.is_compat(), call.names()?.own), call))).collect()
});

impl Syscall {
    /// From a number that has [`COMPAT`] set for a 32-bit call.
    pub const fn from_wire(number: u32) -> Self {
        Self(number)
    }

    pub const fn to_wire(self) -> u32 {
        self.0
    }

    /// The number in the call's own ABI.
    pub const fn number(self) -> u32 {
        self.0 & !COMPAT
    }

    /// For formats that say elsewhere which ABI is meant.
    pub fn name_in_own_abi(self) -> String {
        self.to_string().trim_start_matches(COMPAT_PREFIX).to_owned()
    }

    pub const fn is_compat(self) -> bool {
        self.0 & COMPAT != 0
    }

    /// The call's place in a table of [`CALL_INDEXES`] entries.
    pub const fn index(self) -> usize {
        call_index(self.0)
    }

    /// Every call of both ABIs that has a name.
    pub fn all() -> impl Iterator<Item = Self> {
        let numbers = 0..CALLS_PER_ABI as u32;
        let both = numbers.clone().chain(numbers.map(|number| number | COMPAT));
        both.map(Self).filter(|call| call.names().is_some())
    }

    pub fn find(name: &str, is_compat: bool) -> Option<Self> {
        BY_NAME.get(&(is_compat, name)).copied()
    }

    /// The native call of a name that the code spells out.
    ///
    /// # Panics
    /// If there is none.
    pub fn named(name: &str) -> Self {
        Self::find(name, false).unwrap_or_else(|| panic!("{name} is not a syscall"))
    }

    fn names(self) -> Option<Names> {
        NAMES[self.index()]
    }

    /// The name under which tb's tables know the call, whichever ABI it came through. It is empty
    /// for a number that has no name.
    pub fn native_name(self) -> &'static str {
        self.names().map_or("", |names| names.native)
    }

    /// Whether the call has arguments that policies depend on and that tb cannot read.
    pub fn has_unread_arguments(self) -> bool {
        self.is_compat() && self.names().is_some_and(|names| COMPAT_UNREAD.contains(&names.own))
    }
}

impl Ord for Syscall {
    fn cmp(&self, other: &Self) -> Ordering {
        let key = |call: &Self| (call.is_compat(), call.names().map(|names| names.own), call.0);
        key(self).cmp(&key(other))
    }
}

impl PartialOrd for Syscall {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Syscall {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let prefix = if self.is_compat() { COMPAT_PREFIX } else { "" };
        match self.names() {
            Some(names) => write!(formatter, "{prefix}{}", names.own),
            None => write!(formatter, "{prefix}{UNKNOWN_PREFIX}{}", self.number()),
        }
    }
}

impl fmt::Debug for Syscall {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl FromStr for Syscall {
    type Err = BadWord;

    fn from_str(text: &str) -> Result<Self, BadWord> {
        let lower = text.trim().to_ascii_lowercase();
        let (abi, name) =
            lower.strip_prefix(COMPAT_PREFIX).map_or((0, &*lower), |name| (COMPAT, name));
        let by_number =
            || name.strip_prefix(UNKNOWN_PREFIX)?.parse::<u32>().ok().filter(|&n| n < COMPAT);
        Self::find(name, abi != 0).or_else(|| by_number().map(|n| Self(n | abi))).ok_or_else(|| {
            let peers = Self::all().filter(|call| call.0 & COMPAT == abi);
            BadWord::unknown("syscall", name, peers.filter_map(|call| Some(call.names()?.own)))
        })
    }
}

serde_as_text!(Syscall);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_number_has_a_name_in_each_abi() {
        assert_eq!(Syscall::from_wire(20).to_string(), "writev");
        assert_eq!(Syscall::from_wire(20 | COMPAT).to_string(), "i386:getpid");
    }

    #[test]
    fn compat_calls_take_the_rules_of_their_native_twins() {
        let native = |name: &str| name.parse::<Syscall>().unwrap().native_name();
        assert_eq!(native("i386:chown32"), "chown");
        assert_eq!(native("i386:getdents64"), "getdents64");
        assert_eq!(native("i386:futex_time64"), "futex");
        assert_eq!(native("i386:mmap2"), "mmap");
    }

    #[test]
    fn every_call_reads_back() {
        for call in Syscall::all().chain([500, 0x4000_0001, 999 | COMPAT].map(Syscall::from_wire)) {
            assert_eq!(call.to_string().parse::<Syscall>().unwrap(), call);
        }
    }
}
