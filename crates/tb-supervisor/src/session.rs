//! A session for a program that has a terminal of its own.
//!
//! When a session's leader exits, the foreground job gets SIGHUP, and with it any daemon that has
//! yet to leave. So the program must not lead: a keeper does, as a shell would.

use std::os::fd::{AsFd, BorrowedFd};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::signal::{SigHandler, SigSet, Signal, signal},
    unistd::{Pid, getpgrp, setpgid, setsid, tcsetpgrp},
};

use crate::{Task, proc::open_pidfd};

// SAFETY: stdout stays open.
const TERMINAL: BorrowedFd = unsafe { BorrowedFd::borrow_raw(libc::STDOUT_FILENO) };

/// Forks. The child shares this process's descriptors until it execs.
///
/// # Safety
/// The child must make only plain syscalls until it execs or exits.
pub(crate) unsafe fn fork(flags: i32) -> nix::Result<Task> {
    let flags = flags | libc::CLONE_FILES | libc::SIGCHLD;
    // SAFETY: the child gets a copy of the stack, and the caller vouches for the rest.
    Errno::result(unsafe { libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0) }).map(|it| it as Task)
}

/// Makes a child of tb the keeper of a new session on stdout. It returns only in a second child of
/// tb, which is the foreground job there.
///
/// # Safety
/// As for [`fork`].
pub(crate) unsafe fn begin() -> nix::Result<()> {
    SigSet::all().thread_block()?;
    setsid()?;
    // SAFETY: the request takes a number.
    Errno::result(unsafe { libc::ioctl(libc::STDOUT_FILENO, libc::TIOCSCTTY, 0) })?;
    // SAFETY: the caller vouches for the child.
    let program = unsafe { fork(libc::CLONE_PARENT) }?;
    if program == 0 {
        setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
        return tcsetpgrp(TERMINAL, getpgrp());
    }
    // With none of tb's descriptors, it is hung up on when tb dies, and its death passes that on.
    // SAFETY: the keeper uses none of them again.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
    if let Ok(exit) = open_pidfd(program) {
        // SAFETY: no handler is installed.
        let _ = unsafe { signal(Signal::SIGHUP, SigHandler::SigDfl) };
        let _ = SigSet::from(Signal::SIGHUP).thread_unblock();
        let wait = || poll(&mut [PollFd::new(exit.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
        while wait() == Err(Errno::EINTR) {}
    }
    let _ = tcsetpgrp(TERMINAL, getpgrp());
    // SAFETY: it ends the keeper without running tb's exit handlers.
    unsafe { libc::_exit(0) }
}
