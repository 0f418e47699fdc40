//! Why a recording is incomplete, and what to do about it.

use serde::{Deserialize, Serialize};

use crate::Syscall;

/// Saved traces hold this by position, so new variants go last.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, thiserror::Error,
)]
pub enum Gap {
    #[error("events came faster than tb read them; record again with a larger --buffer-size")]
    BufferFull,
    #[error("an argument of {0} could not be read; record again")]
    Unreadable(Syscall),
    #[error("a call's paths were longer than 20 KiB; use shallower directories")]
    PathTooLong,
    #[error("the kernel did not report on some threads or calls; record again")]
    Untracked,
    #[error(
        "the program used io_uring, whose work only BPF LSM hooks can see; \
         record as root where BPF LSM is active, or without --allow-io-uring"
    )]
    RingUnseen,
    #[error("tb cannot read the arguments of {0}; use a 64-bit build")]
    UnreadArguments(Syscall),
    #[error(
        "{0} is setuid or has capabilities, which it cannot use when recorded without root; run tb with sudo"
    )]
    Privileged(String),
    #[error(
        "the program uses ptrace, which it cannot while tb traces it; run tb with sudo, to record with eBPF"
    )]
    UsesPtrace,
    #[error(
        "the program wants a seccomp listener, which it cannot have beside tb's; \
         run tb with sudo, to record with eBPF"
    )]
    UsesListener,
    #[error(
        "a process is not dumpable, so only root may read its arguments; \
         run tb with sudo, to record with eBPF"
    )]
    NotDumpable,
    #[error("the trace or log ends before the program does; record again, to the end")]
    CutShort,
    #[error(
        "{count} syscall line(s) of the log could not be read, the first at {first}; use `strace -f -y -o FILE`"
    )]
    UnreadLines { count: u64, first: String },
    #[error(
        "the log lacks some threads or children; record with `strace -f`, and give tb every file of `-ff`"
    )]
    MissingTasks,
    #[error("the log holds only some kinds of call; record without `-e trace`, `-P`, `-z` or `-Z`")]
    FilteredLog,
    #[error(
        "the log does not say what kind of socket a descriptor is; record with `strace -f -yy`"
    )]
    UnknownSocket,
    #[error(
        "the log does not say which directory or descriptor a thread had; record with `strace -f -y -o FILE`"
    )]
    UnknownSharing,
}
