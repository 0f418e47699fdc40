//! Which pledge promises an operation needs: OpenBSD's rules, applied to the Linux call that does
//! the same job. No promise allows a call that is not listed.

use std::{collections::BTreeSet, sync::LazyLock};

use libc::*;
use tb_policy::{Pledge, Syscall, event::Operation, filter::Test, signature::Field};

use crate::rules::{
    CLONES, HARMLESS_PRCTL, INTERNET, NOT_ON_OTHER, OPENS, SENDS, SET_IDS, SIGNALS, TMPFILE, Table,
    TableRow, UNIX,
    When::{self, *},
    combinations, values,
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    All(&'static [Pledge]),
    /// Any one of these. The first is taken if nothing else calls for one.
    Any(&'static [Pledge]),
    Never,
}

impl Need {
    /// The fewest promises that meet it, if any do.
    pub fn least(self) -> BTreeSet<Pledge> {
        match self {
            Self::All(all) => all.iter().copied().collect(),
            Self::Any(any) => any.iter().copied().take(1).collect(),
            Self::Never => BTreeSet::new(),
        }
    }

    pub fn is_met_by(self, promises: &BTreeSet<Pledge>) -> bool {
        match self {
            Self::All(all) => all.iter().all(|promise| promises.contains(promise)),
            Self::Any(any) => any.iter().any(|promise| promises.contains(promise)),
            Self::Never => false,
        }
    }
}

const NAMESPACES: i32 = tb_abi::promise::NAMESPACES as i32;
const CREATES: When = Has(Field::Flags, O_CREAT | TMPFILE);
const READS_TOO: When = Has(Field::Flags, O_RDWR);
const WRITES: When = Has(Field::Flags, O_WRONLY);
const OPTIONS: &str = "getsockopt setsockopt";
const SOCKET_CALLS: &str = "socket bind connect listen accept accept4";
const ATTRIBUTES: &str = "chmod fchmodat fchmodat2 utime utimes futimesat utimensat chown lchown fchownat \
    setxattr lsetxattr setxattrat removexattr lremovexattr removexattrat file_setattr";
const NETLINK_ROUTE_SOCKET: When = Family(&[AF_NETLINK]);

const fn level(level: &'static [i64]) -> When {
    Is(Field::Level, level)
}

const fn option(options: &'static [i64]) -> When {
    Is(Field::Option, options)
}

const fn request(requests: &'static [i64]) -> When {
    Is(Field::Request, requests)
}

#[rustfmt::skip]
const RULES: &[TableRow<Need>] = {
    use {Field::{Descriptors, Flags, Mode, Protection, Sets}, Need::*, Pledge::*};
    const STDIO: Need = All(&[Stdio]);
    &[
        // I/O on what is already open.
        ("read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 lseek ftruncate \
          fallocate fsync fdatasync sync_file_range fadvise64 readahead fstat fchdir close \
          close_range dup dup2 dup3 pipe pipe2 umask sendfile copy_file_range splice vmsplice tee \
          socketpair shutdown getsockname getpeername recvfrom recvmmsg", &[], STDIO),
        // Memory.
        ("mmap mprotect pkey_mprotect", &[Has(Protection, PROT_EXEC)], All(&[Stdio, ProtExec])),
        ("mmap mprotect pkey_mprotect munmap mremap madvise msync mincore brk mseal membarrier \
          pkey_alloc pkey_free get_mempolicy set_mempolicy mbind map_shadow_stack", &[], STDIO),
        // Events and time, which OpenBSD does with kqueue.
        ("poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait \
          epoll_pwait2 eventfd eventfd2 signalfd signalfd4 timerfd_create timerfd_settime \
          timerfd_gettime inotify_init inotify_init1 inotify_rm_watch pidfd_open nanosleep \
          clock_nanosleep getitimer setitimer alarm timer_create timer_settime timer_gettime \
          timer_getoverrun timer_delete gettimeofday time times clock_gettime clock_getres", &[], STDIO),
        // Signals and threads.
        ("rt_sigaction rt_sigprocmask rt_sigsuspend rt_sigpending rt_sigtimedwait rt_sigreturn \
          sigaltstack pause restart_syscall wait4 waitid futex futex_waitv futex_wait futex_wake \
          futex_requeue sched_yield sched_getaffinity sched_setaffinity set_tid_address \
          set_robust_list get_robust_list rseq arch_prctl set_thread_area tkill", &[], STDIO),
        // About itself and the machine.
        ("getpid getppid gettid getpgid getpgrp getsid getuid geteuid getgid getegid getresuid \
          getresgid getgroups capget getrlimit getrusage getrandom getcpu sysinfo uname \
          sched_getparam sched_getscheduler sched_getattr sched_get_priority_max \
          sched_get_priority_min", &[], STDIO),
        // Ending, and tightening a sandbox.
        ("exit exit_group seccomp landlock_create_ruleset landlock_add_rule landlock_restrict_self", &[], All(&[])),

        (OPENS, &[CREATES, READS_TOO], All(&[Rpath, Wpath, Cpath])),
        (OPENS, &[CREATES, WRITES], All(&[Wpath, Cpath])),
        (OPENS, &[CREATES], All(&[Rpath, Cpath])),
        (OPENS, &[READS_TOO], All(&[Rpath, Wpath])),
        (OPENS, &[WRITES], All(&[Wpath])),
        (OPENS, &[], All(&[Rpath])),
        ("creat", &[], All(&[Wpath, Cpath])),
        ("newfstatat statx", &[OnDescriptor], STDIO),
        ("stat lstat newfstatat statx access faccessat faccessat2 readlink readlinkat chdir getcwd \
          getdents getdents64 statfs fstatfs inotify_add_watch getxattr lgetxattr fgetxattr \
          getxattrat listxattr llistxattr flistxattr listxattrat file_getattr", &[], All(&[Rpath])),
        ("mkdir mkdirat rmdir unlink unlinkat symlink symlinkat", &[], All(&[Cpath])),
        ("rename renameat renameat2 link linkat", &[], All(&[Rpath, Cpath])),
        ("mknod mknodat", &[Is(Mode, values![0, S_IFREG])], All(&[Cpath])),
        ("mknod mknodat", &[], All(&[Dpath])),
        // shm_mkstemp makes a file in /tmp.
        ("memfd_create", &[], All(&[Rpath, Wpath, Cpath])),
        ("truncate", &[], All(&[Rpath, Wpath, Fattr])),
        ("fchown", &[], All(&[Chown])),
        ("fchownat", &[OnDescriptor], All(&[Chown])),
        ("chown lchown fchownat", &[], All(&[Rpath, Chown])),
        ("fchmod fsetxattr fremovexattr", &[], All(&[Fattr])),
        (ATTRIBUTES, &[OnDescriptor], All(&[Fattr])),
        (ATTRIBUTES, &[], All(&[Rpath, Fattr])),

        ("flock", &[], All(&[Flock])),
        ("fcntl", &[request(values![F_GETLK, F_SETLK, F_SETLKW, F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW])], All(&[Stdio, Flock])),
        ("fcntl", &[request(values![F_SETOWN])], All(&[Stdio, Proc])),
        ("fcntl", &[], STDIO),
        // TCGETS is isatty. FICLONE is a faster way to copy.
        ("ioctl", &[request(values![FIONREAD, FIONBIO, FIOCLEX, FIONCLEX, TCGETS, TCGETS2, FICLONE, FICLONERANGE])], STDIO),
        ("ioctl", &[request(values![TIOCSPGRP])], All(&[Stdio, Tty, Proc])),
        ("ioctl", &[request(values![TIOCGPTN, TIOCSPTLCK, TIOCGPTPEER])], All(&[Stdio, Rpath, Wpath, Tty])),
        ("ioctl", &[request(values![TCSETS, TCSETSW, TCSETSF, TCSETS2, TCSETSW2, TCSETSF2, TIOCGWINSZ, TIOCSWINSZ,
            TIOCGPGRP, TCFLSH, TCXONC, TCSBRK, TIOCSBRK, TIOCCBRK, TIOCSCTTY, TIOCEXCL])], All(&[Stdio, Tty])),
        ("ioctl", &[request(values![SIOCGIFCONF, SIOCGIFNAME, SIOCGIFINDEX, SIOCGIFHWADDR])], Any(&[Inet, Dns, Route])),
        ("ioctl", &[request(values![SIOCGIFADDR, SIOCGIFFLAGS, SIOCGIFNETMASK, SIOCGIFBRDADDR, SIOCGIFMTU])], All(&[Stdio, Route])),

        // Listing the machine's addresses, which OpenBSD does with a sysctl.
        (SOCKET_CALLS, &[NETLINK_ROUTE_SOCKET], Any(&[Route, Inet, Dns])),
        (SENDS, &[NETLINK_ROUTE_SOCKET], Any(&[Route, Inet, Dns])),
        ("connect sendto sendmsg sendmmsg", &[INTERNET, Port(53)], Any(&[Dns, Inet])),
        ("socket", &[INTERNET, Datagram], Any(&[Inet, Dns])),
        (SOCKET_CALLS, &[INTERNET], All(&[Inet])),
        (SOCKET_CALLS, &[UNIX], All(&[Unix])),
        ("bind connect listen accept accept4", &[NoSocket], Any(&[Unix, Inet, Dns, Route])),
        (SENDS, &[Has(Descriptors, 1), Addressed], All(&[Stdio, Unix, Sendfd])),
        (SENDS, &[Has(Descriptors, 1)], All(&[Stdio, Sendfd])),
        (SENDS, &[Addressed, INTERNET], All(&[Stdio, Inet])),
        (SENDS, &[Addressed, UNIX], All(&[Stdio, Unix])),
        (SENDS, &[], STDIO),
        ("recvmsg", &[Has(Descriptors, 1)], All(&[Stdio, Recvfd])),
        ("recvmsg", &[], STDIO),
        (OPTIONS, &[level(values![SOL_SOCKET]), option(values![SO_RCVBUF, SO_ERROR])], STDIO),
        (OPTIONS, &[level(values![IPPROTO_TCP]), option(values![TCP_NODELAY])], STDIO),
        (OPTIONS, &[level(values![IPPROTO_IP]), option(values![IP_TOS])], STDIO),
        (OPTIONS, &[level(values![IPPROTO_IPV6]), option(values![IPV6_TCLASS])], STDIO),
        (OPTIONS, &[level(values![IPPROTO_IP]), option(values![IP_RECVERR])], Any(&[Inet, Dns])),
        (OPTIONS, &[level(values![IPPROTO_IPV6]), option(values![IPV6_RECVERR])], Any(&[Inet, Dns])),
        (OPTIONS, &[level(values![IPPROTO_IP]), option(values![IP_MULTICAST_IF, IP_MULTICAST_TTL,
            IP_MULTICAST_LOOP, IP_ADD_MEMBERSHIP, IP_DROP_MEMBERSHIP])], All(&[Stdio, Inet, Mcast])),
        (OPTIONS, &[level(values![IPPROTO_IPV6]), option(values![IPV6_MULTICAST_IF, IPV6_MULTICAST_HOPS,
            IPV6_MULTICAST_LOOP, IPV6_ADD_MEMBERSHIP, IPV6_DROP_MEMBERSHIP])], All(&[Stdio, Inet, Mcast])),
        (OPTIONS, &[level(values![SOL_SOCKET]), UNIX], Any(&[Unix, Inet])),
        (OPTIONS, &[level(values![SOL_SOCKET])], Any(&[Inet, Unix])),
        (OPTIONS, &[level(values![IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, IPPROTO_UDP])], All(&[Stdio, Inet])),

        (CLONES, &[Has(Flags, NAMESPACES)], Never),
        (CLONES, &[Has(Flags, CLONE_THREAD)], STDIO),
        ("clone clone3 fork vfork setpgid setsid pidfd_send_signal", &[], All(&[Proc])),
        ("execve execveat", &[], All(&[Exec])),
        (SIGNALS, &[NOT_ON_OTHER], STDIO),
        (SIGNALS, &[], All(&[Proc])),
        ("prctl", &[HARMLESS_PRCTL], STDIO),
        ("prlimit64", &[Lacks(Sets, 1)], STDIO),
        ("prctl prlimit64 setrlimit getpriority setpriority ioprio_get ioprio_set sched_setscheduler \
          sched_setparam sched_setattr", &[], Any(&[Proc, Id])),
        (SET_IDS, &[], All(&[Id])),
        ("settimeofday adjtimex clock_adjtime", &[], All(&[Settime])),
    ]
};

static TABLE: LazyLock<Table<Need>> = LazyLock::new(|| Table::new(RULES));

pub fn need(operation: &Operation) -> Need {
    TABLE.find(operation).copied().unwrap_or(Need::Never)
}

/// The fewest promises, of those that are `available`, that meet every need.
pub(crate) fn satisfy(needs: &BTreeSet<Need>, available: &[Pledge]) -> BTreeSet<Pledge> {
    // Every program that runs at all on OpenBSD needs `stdio`.
    let mut promises = BTreeSet::from([Pledge::Stdio]);
    let mut choices = Vec::new();
    for need in needs {
        match need {
            Need::All(all) => promises.extend(*all),
            Need::Any(any) => choices.push(*any),
            Need::Never => {}
        }
    }
    // The narrowest choices go first, as they may settle the wider ones.
    choices.sort_by_key(|any| (any.len(), any[0] == Pledge::Inet));
    for any in choices {
        if !any.iter().any(|promise| promises.contains(promise)) {
            promises.extend(any.iter().find(|promise| available.contains(promise)));
        }
    }
    promises
}

/// The rules as a seccomp filter can apply them: for each call in turn, tests and whether the call
/// is allowed when they hold. A filter cannot see addresses or what a descriptor is, so a rule that
/// depends on those only ever allows. Signals are left out, since they depend on who the caller is.
pub fn filter_cases(promises: &BTreeSet<Pledge>) -> Vec<(Syscall, Vec<Test>, bool)> {
    let mut cases = Vec::new();
    for (names, conditions, need) in RULES.iter().filter(|(names, ..)| *names != SIGNALS) {
        let is_allowed = need.is_met_by(promises);
        for call in names
            .split_whitespace()
            .filter(|name| *name != "clone3" && *name != "openat2")
            .map(Syscall::named)
        {
            let each: Vec<_> = conditions.iter().map(|when| when.as_tests(call, &[])).collect();
            if is_allowed || each.iter().all(Option::is_some) {
                let combinations = combinations(each.into_iter().flatten().collect());
                cases.extend(combinations.into_iter().map(|tests| (call, tests, is_allowed)));
            }
        }
    }
    cases
}
