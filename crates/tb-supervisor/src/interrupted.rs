//! Keeps signals from failing calls that they would not fail without tb.
//!
//! A call waits for the listener before it runs, and a signal can end that wait with ERESTARTSYS,
//! which a handler without SA_RESTART turns into EINTR. Such a call has not begun, and is restarted.
//! But if the last call that was let through looks the same, it may be that one, asleep and rightly
//! interrupted. Then the signal is held back, the call is made again, and the signal is sent as the
//! call is let through, so that the kernel decides.

use nix::sys::ptrace;

use crate::{
    Call, Task,
    proc::{TaskStatus, pid},
    tracee::Registers,
};

const EINTR: i64 = libc::EINTR as i64;
const ERESTARTSYS: i64 = 512;
/// Restart whether or not a handler runs.
pub(crate) const ERESTARTNOINTR: i64 = 513;
/// Restart unless a handler runs.
const ERESTARTNOHAND: i64 = 514;

/// The calls that can sleep until a signal gives them ERESTARTSYS.
const SLEEPERS: &[&str] = &[
    "accept",
    "accept4",
    "connect",
    "copy_file_range",
    "creat",
    "fcntl",
    "flock",
    "futex",
    "futex_wait",
    "futex_waitv",
    "getrandom",
    "io_uring_enter",
    "ioctl",
    "mq_timedreceive",
    "mq_timedsend",
    "open",
    "openat",
    "openat2",
    "pread64",
    "preadv",
    "preadv2",
    "pwrite64",
    "pwritev",
    "pwritev2",
    "read",
    "readv",
    "recvfrom",
    "recvmmsg",
    "recvmsg",
    "sendfile",
    "sendmmsg",
    "sendmsg",
    "sendto",
    "socketcall",
    "splice",
    "syslog",
    "tee",
    "vmsplice",
    "wait4",
    "waitid",
    "write",
    "writev",
];

/// Sending one of these again would also stop or continue the process again.
const JOB_CONTROL: [i32; 5] =
    [libc::SIGSTOP, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU, libc::SIGCONT];
const IGNORED_BY_DEFAULT: [i32; 4] = [libc::SIGCHLD, libc::SIGCONT, libc::SIGURG, libc::SIGWINCH];

/// One task's part.
#[derive(Default)]
pub(crate) struct Interruptions {
    let_through: Option<Call>,
    /// The filter sent the present call to the tracer, so it never waited for the listener.
    is_traced: bool,
    /// Signals that are held back until the task's next call.
    held: Vec<libc::siginfo_t>,
    /// Signals that were sent again, as they first came.
    resent: Vec<libc::siginfo_t>,
}

fn is_ignored(task: Task, signal: i32) -> bool {
    let (status, bit) = (TaskStatus::of(task), 1 << (signal - 1));
    status.mask("SigIgn") & bit != 0
        || (status.mask("SigCgt") & bit == 0 && IGNORED_BY_DEFAULT.contains(&signal))
}

/// Restarts a call, such as `epoll_wait`, that failed only because the tracer stopped the task.
pub(crate) fn undo_eintr(task: Task) {
    if let Some(registers) =
        Registers::of(task).filter(|registers| registers.errno() == Some(EINTR))
    {
        registers.set_errno(task, ERESTARTNOHAND);
    }
}

impl Interruptions {
    /// Called once the listener has the call, when no signal can take it back any more.
    pub(crate) fn letting_through(&mut self, call: &Call, process: Task) {
        (self.let_through, self.is_traced) = (Some(*call), false);
        for signal in self.held.drain(..) {
            // SAFETY: the call takes no pointers.
            unsafe { libc::syscall(libc::SYS_tgkill, process, call.task, signal.si_signo) };
            self.resent.push(signal);
        }
    }

    /// Returns the signal to deliver to a task that stopped with `signal`, or 0.
    pub(crate) fn signalled(&mut self, task: Task, signal: i32, is_listened_to: bool) -> i32 {
        if let Some(index) = self.resent.iter().position(|info| info.si_signo == signal) {
            let _ = ptrace::setsiginfo(pid(task), &self.resent.remove(index));
            return signal;
        }
        let Some(registers) = Registers::of(task) else { return signal };
        match registers.errno() {
            // The kernel drops an ignored signal at once, unless the task is traced.
            Some(EINTR) if is_ignored(task, signal) => registers.set_errno(task, ERESTARTNOHAND),
            Some(ERESTARTSYS) if is_listened_to && !self.is_traced => {
                let may_have_slept = |call: &Call| {
                    registers.made(call) && SLEEPERS.contains(&call.syscall.native_name())
                };
                if !self.let_through.as_ref().is_some_and(may_have_slept) {
                    registers.set_errno(task, ERESTARTNOINTR);
                } else if !JOB_CONTROL.contains(&signal)
                    && self.resent.is_empty()
                    && let Ok(info) = ptrace::getsiginfo(pid(task))
                {
                    // Below the real-time signals, two that are pending at once count as one.
                    if signal >= 32 || self.held.iter().all(|held| held.si_signo != signal) {
                        self.held.push(info);
                    }
                    return 0;
                }
            }
            _ => {}
        }
        signal
    }

    /// The task has stopped on its way into a call, for the filter if `is_traced`.
    pub(crate) fn entering(&mut self, is_traced: bool) {
        (self.let_through, self.is_traced) = (None, is_traced);
    }

    pub(crate) fn returning(&mut self, result: i64) {
        self.is_traced &= result == -ERESTARTSYS;
    }
}
