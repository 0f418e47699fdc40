//! What libc does behind a program's back, and how each mechanism takes it.

use std::{collections::HashSet, path::Path};

use tb_policy::{
    PathPattern, Pledge,
    event::{Address, Operation, Outcome},
    signature::{Field, Usage},
};

/// When a file is libc's business and not the program's.
#[derive(Clone, Copy, PartialEq)]
enum Sign {
    /// Whenever it is looked at, or opened for reading as libc does.
    Read,
    /// The same, but only in a program that looks users, groups or hosts up.
    LookUp,
    /// When such a program fails to find a module there, or a directory that might hold one.
    Search,
    Any,
}

pub(crate) struct Behaviour {
    paths: &'static [&'static str],
    sign: Sign,
    /// What the same thing needs on OpenBSD.
    pub(crate) pledge: &'static [Pledge],
    /// Whether Threadbox lets it pass, or refuses it without killing.
    pub(crate) is_exempt: bool,
}

const fn charged(
    paths: &'static [&'static str],
    sign: Sign,
    pledge: &'static [Pledge],
) -> Behaviour {
    Behaviour { paths, sign, pledge, is_exempt: false }
}

const fn exempt(paths: &'static [&'static str], sign: Sign) -> Behaviour {
    Behaviour { paths, sign, pledge: &[], is_exempt: true }
}

const NAME_SERVICES: &str = "/etc/nsswitch.conf";
const NSCD: &[&str] = &["/run/nscd/socket", "/var/run/nscd/socket"];

/// Files that a runtime uses on some runs or hosts, and does as well without.
const LEFT_OUT: &[&str] = &[
    // `free` reads this once, on whichever thread first shrinks an arena.
    "/proc/sys/vm/overcommit_memory",
    // The JVM's counters for `jps`, which would need all of /tmp, and its wishes for a core dump.
    "/tmp/hsperfdata_*",
    "/tmp/hsperfdata_*/*",
    "/proc/self/coredump_filter",
];

/// Whether an operation is on a file that policies leave out, as refusing it does no harm.
pub fn is_left_out(operation: &Operation) -> bool {
    is_only_on(LEFT_OUT, operation)
}

/// Whether an operation reads the cgroup's limits. A JVM does that on whichever of its threads finds
/// them stale, and takes the machine's if it is refused.
pub fn reads_limits(operation: &Operation) -> bool {
    operation.files().next().is_some_and(|path| path.starts_with("/sys/fs/cgroup"))
        && crate::threadbox::needs(operation) == tb_abi::promise::Promises::RPATH
}

/// What libc reads or not by `LANG` alone.
#[rustfmt::skip]
const LOCALES: &[&str] = &["/usr/lib/locale/*", "/usr/share/locale/*", "/usr/share/locale-langpack/*",
    "/etc/locale.alias", "/usr/lib/*/gconv/gconv-modules*", "/usr/lib*/gconv/gconv-modules*"];
const TIME_ZONES: &[&str] = &["/etc/localtime", "/usr/share/zoneinfo/*"];

/// Whether an operation is on a file of the user's locale.
pub fn is_on_locale(operation: &Operation) -> bool {
    is_only_on(LOCALES, operation)
}

/// Whether an operation is on the host's time zone, whose file is another on each.
pub fn is_on_time_zone(operation: &Operation) -> bool {
    is_only_on(TIME_ZONES, operation)
}

#[rustfmt::skip]
const BEHAVIOURS: &[Behaviour] = &[
    // OpenBSD's libc has its locales built in, and reads the time zone under `stdio`.
    charged(LOCALES, Sign::Read, &[]),
    charged(TIME_ZONES, Sign::Read, &[]),
    charged(&["/usr/lib/*/gconv/*", "/usr/lib*/gconv/*"], Sign::Read, &[]),
    // It asks sysctl for these.
    charged(&["/sys/devices/system/cpu/online", "/sys/devices/system/cpu/possible",
        "/proc/sys/kernel/ngroups_max"], Sign::Read, &[]),
    // `pthread_exit` loads the unwinder, and look-ups load their modules.
    charged(&["/etc/ld.so.cache", "/usr/lib/*/libgcc_s.so*", "/usr/lib*/libgcc_s.so*"], Sign::Read, &[]),
    charged(&[NAME_SERVICES], Sign::Read, &[]),
    charged(&["/", "/usr/lib*", "/usr/lib/*-linux-gnu", "/usr/lib/*/libnss_*", "/usr/lib*/libnss_*",
        "/run/systemd/userdb", "/run/systemd/userdb/*",
        "/etc/userdb", "/run/userdb", "/run/host/userdb", "/usr/lib/userdb", "/usr/local/lib/userdb"], Sign::LookUp, &[]),
    charged(&["/usr/lib*/*"], Sign::Search, &[]),
    charged(&["/etc/passwd", "/etc/group"], Sign::LookUp, &[Pledge::Getpw]),
    charged(&["/etc/hosts", "/etc/host.conf", "/etc/resolv.conf", "/run/*/*/*resolv.conf", "/run/*/resolv.conf",
        "/etc/gai.conf", "/etc/services", "/etc/protocols"], Sign::LookUp, &[Pledge::Dns]),
    // Look-ups go on without the cache daemon.
    exempt(NSCD, Sign::Any),
    exempt(LEFT_OUT, Sign::Any),
    // `pthread_setname_np` names another thread by writing here.
    exempt(&["/proc/self/task/*/comm"], Sign::Any),
    // OpenBSD's `syslog` needs no socket.
    charged(&["/dev/log", "/run/systemd/journal/dev-log"], Sign::Any, &[]),
];

fn is_only_on(patterns: &[&str], operation: &Operation) -> bool {
    operation.files().next().is_some_and(|path| is_listed(patterns, path))
        && names_no_other(patterns, operation)
}

/// A rename or a link has a second path.
fn names_no_other(patterns: &[&str], operation: &Operation) -> bool {
    operation.paths().skip(1).all(|(path, _)| is_listed(patterns, path))
}

fn is_listed(patterns: &[&str], path: &Path) -> bool {
    let Some(path) = path.to_str() else { return false };
    // Few paths share even their first bytes with a pattern.
    patterns.iter().any(|pattern| {
        pattern.as_bytes().get(..6) == path.as_bytes().get(..6)
            && PathPattern::spelling_covers(pattern, path)
    })
}

fn socket_path(operation: &Operation) -> Option<&Path> {
    if let Address::Unix(path) = operation.address()? { Some(path) } else { None }
}

/// Whether the operation looks at its path, or opens it as libc opens its own files.
fn reads_like_libc(operation: &Operation) -> bool {
    let flags = operation.value(Field::Flags).unwrap_or(0) as i32;
    operation.paths().all(|(path, usage)| match usage {
        Usage::Inspect => true,
        // Message catalogues and the gconv cache are the two that it opens without O_CLOEXEC.
        Usage::Open => {
            let is_catalogue = path.extension().is_some_and(|end| end == "mo" || end == "cache");
            flags & (libc::O_ACCMODE | libc::O_CREAT | libc::O_TRUNC) == 0
                && (flags & libc::O_CLOEXEC != 0 || is_catalogue)
                && path != "/"
        }
        _ => false,
    })
}

/// Tells one program's own operations from those of its libc.
pub(crate) struct Runtime<'a> {
    looks_up: bool,
    /// Files that libc might read and that the program used for itself.
    claimed: HashSet<&'a Path>,
}

impl<'a> Runtime<'a> {
    pub(crate) fn of(operations: impl Iterator<Item = &'a Operation>) -> Self {
        let mut runtime = Self { looks_up: false, claimed: HashSet::new() };
        for operation in operations {
            let is_libc_like = reads_like_libc(operation);
            for (path, _) in operation.paths() {
                runtime.looks_up |= is_libc_like && path.as_os_str() == NAME_SERVICES;
                if !is_libc_like && listed(path).is_some_and(|known| known.sign != Sign::Any) {
                    runtime.claimed.insert(path);
                }
            }
        }
        runtime
    }

    pub(crate) fn behaviour(&self, operation: &Operation) -> Option<&'static Behaviour> {
        let path = socket_path(operation).or_else(|| operation.files().next())?;
        let is_stream =
            operation.descriptor(0).is_some_and(|descriptor| descriptor.stream.is_some());
        listed(path).filter(|known| {
            let is_searched = || {
                let is_module = path
                    .file_name()
                    .is_some_and(|name| name.as_encoded_bytes().starts_with(b"libnss_"));
                matches!(operation.outcome, Outcome::Failed(_))
                    && (is_module || operation.name().contains("stat"))
            };
            let is_its = match known.sign {
                Sign::LookUp => self.looks_up,
                Sign::Search => self.looks_up && is_searched(),
                Sign::Read | Sign::Any => true,
            };
            is_its
                && !is_stream
                && names_no_other(known.paths, operation)
                && !self.claimed.contains(path)
        })
    }

    /// The behaviour that all of a thread's Unix sockets are for, if they are all for one: making
    /// and using them is then libc's doing too.
    pub(crate) fn socket_behaviour(
        &self,
        operations: impl Iterator<Item = &'a Operation>,
    ) -> Option<&'static Behaviour> {
        let mut purpose: Option<&Behaviour> = None;
        let mut is_used = false;
        for operation in operations.filter(|operation| is_on_unix_socket(operation)) {
            match (operation.name(), operation.address()) {
                (_, Some(_)) => {
                    let behaviour = self.behaviour(operation)?;
                    purpose = purpose.filter(|known| !known.is_exempt).or(Some(behaviour));
                }
                ("socketpair" | "listen" | "accept" | "accept4", _) => return None,
                ("socket" | "connect", _) => {}
                _ => is_used = true,
            }
        }
        // A daemon that answers must still be allowed to.
        purpose.filter(|known| !(known.is_exempt && is_used))
    }
}

/// Whether a thread may try to open a path without the promise for it. It allocates nothing.
pub fn is_exempt(path: &Path) -> bool {
    listed(path).is_some_and(|known| known.is_exempt)
}

fn listed(path: &Path) -> Option<&'static Behaviour> {
    BEHAVIOURS.iter().find(|known| is_listed(known.paths, path))
}

/// Whether the operation makes a Unix socket, or uses one that is not a standard stream.
pub(crate) fn is_on_unix_socket(operation: &Operation) -> bool {
    operation.family() == Some(libc::AF_UNIX as u16)
        && operation.descriptor(0).is_none_or(|descriptor| descriptor.stream.is_none())
}
