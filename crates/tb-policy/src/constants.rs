//! The names of the numbers that calls take, as C and strace spell them.

use std::sync::LazyLock;

/// Constants that are alternatives for one argument, or bits of it.
pub type Group = &'static [(&'static str, u32)];

macro_rules! group {
    ($($name:ident $(= $value:expr)?),* $(,)?) => {
        &[$((stringify!($name), group!(@value $name $($value)?))),*]
    };
    (@value $name:ident) => { libc::$name as u32 };
    (@value $name:ident $value:expr) => { $value };
}

pub const OPEN_FLAGS: Group = group![
    O_RDONLY,
    O_WRONLY,
    O_RDWR,
    O_ACCMODE,
    O_CREAT,
    O_EXCL,
    O_NOCTTY,
    O_TRUNC,
    O_APPEND,
    O_NONBLOCK,
    O_NDELAY,
    O_DSYNC,
    O_SYNC,
    O_ASYNC,
    FASYNC = 0x2000,
    O_DIRECT,
    O_LARGEFILE = 0x8000,
    O_DIRECTORY,
    O_NOFOLLOW,
    O_NOATIME,
    O_CLOEXEC,
    O_PATH,
    O_TMPFILE,
    __O_TMPFILE = 0x40_0000,
];

pub const PROTECTIONS: Group =
    group![PROT_NONE, PROT_READ, PROT_WRITE, PROT_EXEC, PROT_GROWSDOWN, PROT_GROWSUP];

pub const MAP_FLAGS: Group =
    group![MAP_SHARED, MAP_PRIVATE, MAP_SHARED_VALIDATE, MAP_ANONYMOUS, MAP_DROPPABLE = 8];

pub const CLONE_FLAGS: Group = group![
    CLONE_VM,
    CLONE_FS,
    CLONE_FILES,
    CLONE_SIGHAND,
    CLONE_PIDFD,
    CLONE_PTRACE,
    CLONE_VFORK,
    CLONE_PARENT,
    CLONE_THREAD,
    CLONE_NEWNS,
    CLONE_SYSVSEM,
    CLONE_SETTLS,
    CLONE_PARENT_SETTID,
    CLONE_CHILD_CLEARTID,
    CLONE_UNTRACED,
    CLONE_CHILD_SETTID,
    CLONE_NEWCGROUP,
    CLONE_NEWUTS,
    CLONE_NEWIPC,
    CLONE_NEWUSER,
    CLONE_NEWPID,
    CLONE_NEWNET,
    CLONE_IO,
    CLONE_NEWTIME = 0x80,
];

pub const FAMILIES: Group = group![
    AF_UNSPEC,
    AF_UNIX,
    AF_INET,
    AF_INET6,
    AF_NETLINK,
    AF_PACKET,
    AF_KEY,
    AF_CAN,
    AF_TIPC,
    AF_BLUETOOTH,
    AF_RDS,
    AF_ALG,
    AF_VSOCK,
    AF_XDP,
];

pub const SOCKET_TYPES: Group =
    group![SOCK_STREAM, SOCK_DGRAM, SOCK_RAW, SOCK_RDM, SOCK_SEQPACKET, SOCK_PACKET = 10];

pub const IOCTLS: Group = group![
    TCGETS,
    TCSETS,
    TCSETSW,
    TCSETSF,
    TCGETS2,
    TCSETS2,
    TCSETSW2,
    TCSETSF2,
    TCSBRK,
    TCXONC,
    TCFLSH,
    TIOCEXCL,
    TIOCNXCL,
    TIOCSCTTY,
    TIOCGPGRP,
    TIOCSPGRP,
    TIOCOUTQ,
    TIOCSTI,
    TIOCGWINSZ,
    TIOCSWINSZ,
    TIOCMGET,
    TIOCMSET,
    TIOCNOTTY,
    TIOCPKT,
    TIOCSBRK,
    TIOCCBRK,
    TIOCGSID,
    TIOCGPTN,
    TIOCSPTLCK,
    TIOCGPTPEER,
    TIOCGETD,
    TIOCSETD,
    FIONREAD,
    FIONBIO,
    FIOCLEX,
    FIONCLEX,
    FIOASYNC,
    FICLONE,
    FICLONERANGE,
    FS_IOC_GETFLAGS,
    FS_IOC_SETFLAGS,
    FS_IOC_FIEMAP = 0xc020_660b,
    BLKGETSIZE64 = 0x8008_1272,
    BLKSSZGET,
    SIOCGIFCONF,
    SIOCGIFNAME,
    SIOCGIFINDEX,
    SIOCGIFHWADDR,
    SIOCGIFADDR,
    SIOCGIFFLAGS,
    SIOCSIFFLAGS,
    SIOCGIFNETMASK,
    SIOCGIFBRDADDR,
    SIOCGIFMTU,
    SIOCETHTOOL,
    SIOCATMARK = 0x8905,
    TUNSETIFF,
];

pub const FCNTLS: Group = group![
    F_DUPFD,
    F_GETFD,
    F_SETFD,
    F_GETFL,
    F_SETFL,
    F_GETLK,
    F_SETLK,
    F_SETLKW,
    F_SETOWN,
    F_GETOWN,
    F_SETSIG = 10,
    F_GETSIG = 11,
    F_GETLK64 = 12,
    F_SETLK64 = 13,
    F_SETLKW64 = 14,
    F_SETOWN_EX = 15,
    F_GETOWN_EX = 16,
    F_OFD_GETLK,
    F_OFD_SETLK,
    F_OFD_SETLKW,
    F_SETLEASE,
    F_GETLEASE,
    F_NOTIFY,
    F_DUPFD_CLOEXEC,
    F_SETPIPE_SZ,
    F_GETPIPE_SZ,
    F_ADD_SEALS,
    F_GET_SEALS,
];

pub const PRCTLS: Group = group![
    PR_SET_PDEATHSIG,
    PR_GET_PDEATHSIG,
    PR_GET_DUMPABLE,
    PR_SET_DUMPABLE,
    PR_GET_KEEPCAPS,
    PR_SET_KEEPCAPS,
    PR_SET_NAME,
    PR_GET_NAME,
    PR_GET_SECCOMP,
    PR_SET_SECCOMP,
    PR_CAPBSET_READ,
    PR_CAPBSET_DROP,
    PR_GET_SECUREBITS,
    PR_SET_SECUREBITS,
    PR_SET_TIMERSLACK,
    PR_GET_TIMERSLACK,
    PR_SET_MM,
    PR_SET_CHILD_SUBREAPER,
    PR_GET_CHILD_SUBREAPER,
    PR_SET_NO_NEW_PRIVS,
    PR_GET_NO_NEW_PRIVS,
    PR_GET_TID_ADDRESS,
    PR_SET_THP_DISABLE,
    PR_GET_THP_DISABLE,
    PR_CAP_AMBIENT,
    PR_SET_PTRACER,
    PR_SET_VMA,
    PR_GET_SPECULATION_CTRL,
    PR_SET_SPECULATION_CTRL,
    PR_GET_AUXV = 0x4155_5856,
    THREADBOX = tb_abi::threadbox::OPTION,
];

const OTHERS: Group = group![
    AT_FDCWD,
    AT_SYMLINK_NOFOLLOW,
    AT_SYMLINK_FOLLOW,
    F_OK,
    R_OK,
    W_OK,
    X_OK,
    S_IFREG,
    S_IFIFO,
    S_IFCHR,
    S_IFBLK,
    S_IFSOCK,
    RENAME_NOREPLACE,
    RENAME_EXCHANGE,
    RENAME_WHITEOUT,
    CLOSE_RANGE_CLOEXEC,
    CLOSE_RANGE_UNSHARE,
    SIGCHLD,
    SECCOMP_SET_MODE_STRICT,
    SECCOMP_SET_MODE_FILTER,
    IPPROTO_IP,
    IPPROTO_ICMP,
    IPPROTO_TCP,
    IPPROTO_UDP,
    IPPROTO_IPV6,
    IPPROTO_ICMPV6,
    IPPROTO_RAW,
    NETLINK_ROUTE,
    SOL_SOCKET,
    SOL_IP,
    SOL_IPV6,
    SOL_TCP,
    SOL_UDP,
    SOL_NETLINK,
    SO_RCVBUF,
    SO_ERROR,
    TCP_NODELAY,
    IP_TOS,
    IP_RECVERR,
    IP_MULTICAST_IF,
    IP_MULTICAST_TTL,
    IP_MULTICAST_LOOP,
    IP_ADD_MEMBERSHIP,
    IP_DROP_MEMBERSHIP,
    IPV6_TCLASS,
    IPV6_RECVERR,
    IPV6_MULTICAST_IF,
    IPV6_MULTICAST_HOPS,
    IPV6_MULTICAST_LOOP,
    IPV6_ADD_MEMBERSHIP,
    IPV6_DROP_MEMBERSHIP,
];

/// Stands for a constant whose name a log gives and tb does not know. No argument has this value.
pub const UNKNOWN: u32 = u32::MAX;

pub fn value_of(name: &[u8]) -> Option<u32> {
    static ALL: LazyLock<foldhash::HashMap<&[u8], u32>> = LazyLock::new(|| {
        let groups = [
            OPEN_FLAGS,
            PROTECTIONS,
            MAP_FLAGS,
            CLONE_FLAGS,
            FAMILIES,
            SOCKET_TYPES,
            IOCTLS,
            FCNTLS,
            PRCTLS,
            OTHERS,
        ];
        groups.into_iter().flatten().map(|&(name, value)| (name.as_bytes(), value)).collect()
    });
    ALL.get(name).copied()
}

/// A value's name in a group, or else its number.
pub fn spell(group: Group, value: u32) -> String {
    group
        .iter()
        .find(|(_, known)| *known == value)
        .map_or_else(|| format!("{value:#x}"), |(name, _)| (*name).to_owned())
}
