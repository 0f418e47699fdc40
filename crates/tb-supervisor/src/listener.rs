//! The seccomp listener: calls that wait for tb's verdict.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::atomic::{
        AtomicBool, AtomicU32, AtomicU64,
        Ordering::{Relaxed, SeqCst},
    },
};

use nix::sys::signal::{SigSet, SigmaskHow};

use crate::{Call, Verdict};

/// `struct seccomp_notif`.
#[repr(C)]
struct Notification {
    id: AtomicU64,
    task: AtomicU32,
    /// The kernel sets none.
    flags: AtomicU32,
    number: AtomicU32,
    architecture: AtomicU32,
    instruction: AtomicU64,
    arguments: [AtomicU64; 6],
}

/// The kernel refuses to wait on a buffer that is not zeroed. So a signal handler that marks it
/// cannot be missed, even just before the wait, and no `poll` is needed for each call.
// SAFETY: zeroes are valid atomics.
static BUFFER: Notification = unsafe { std::mem::zeroed() };

/// Makes the present or the next [`Listener::receive`] return. It is safe in a signal handler.
pub(crate) fn cancel_wait() {
    BUFFER.flags.store(1, Relaxed);
}

static IS_KILL_DUE: AtomicBool = AtomicBool::new(false);

/// Whether a [`Verdict::Later`] has come to [`Verdict::Kill`] since the last time.
pub(crate) fn take_kill() -> bool {
    IS_KILL_DUE.swap(false, SeqCst)
}

pub struct Listener(OwnedFd);

#[derive(Clone, Copy)]
pub struct Request {
    id: u64,
    pub call: Call,
}

impl Listener {
    pub fn new(descriptor: OwnedFd) -> Self {
        const SET_FLAGS: libc::c_ulong = 0x4008_2104;
        const SYNC_WAKE_UP: u64 = 1;
        // From Linux 6.6, this hands the CPU straight over, which is several times as fast.
        // SAFETY: the request takes a number.
        unsafe { libc::ioctl(descriptor.as_raw_fd(), SET_FLAGS, SYNC_WAKE_UP) };
        Self(descriptor)
    }

    /// Waits for a call, unless `is_cancelled` or until the supervisor is woken.
    pub fn receive(&self, is_cancelled: impl Fn() -> bool) -> Option<Request> {
        BUFFER.flags.store(0, Relaxed);
        std::sync::atomic::compiler_fence(SeqCst);
        if is_cancelled() {
            return None;
        }
        // SAFETY: the buffer is the request's struct, and may be written through a shared reference.
        if unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &BUFFER) } != 0
        {
            return None;
        }
        let word = |word: &AtomicU64| (word.load(Relaxed), word.store(0, Relaxed)).0;
        let half = |half: &AtomicU32| (half.load(Relaxed), half.store(0, Relaxed)).0;
        let (task, architecture, number) =
            (half(&BUFFER.task), half(&BUFFER.architecture), half(&BUFFER.number));
        let call = Call::new(
            task,
            architecture,
            number,
            BUFFER.arguments.each_ref().map(word),
            word(&BUFFER.instruction),
        );
        Some(Request { id: word(&BUFFER.id), call })
    }

    /// Whether the caller still waits. If not, what was read of it may be empty, or another task's.
    pub fn is_waiting(&self, request: &Request) -> bool {
        // SAFETY: the request reads the id.
        unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &request.id) == 0
        }
    }

    /// Kills the caller's process. It dies before it has an answer, so it does nothing more.
    pub fn kill(&self, request: &Request) {
        if self.is_waiting(request) {
            // SAFETY: the call takes no pointers. SIGKILL to one thread ends them all.
            unsafe { libc::syscall(libc::SYS_tkill, request.call.task, libc::SIGKILL) };
        }
    }

    fn answer_later(
        &self,
        request: Request,
        find: Box<dyn FnOnce() -> Verdict + Send>,
    ) -> std::io::Result<()> {
        let listener = Self(self.0.try_clone()?);
        // Signals must keep going to the supervisor's thread.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let started = std::thread::Builder::new().spawn(move || {
            let verdict = find();
            if let Verdict::Kill = verdict {
                IS_KILL_DUE.store(true, SeqCst);
                listener.kill(&request);
            }
            listener.answer(&request, verdict);
        });
        mask.thread_set_mask()?;
        started.map(drop)
    }

    /// The task may have been killed meanwhile, which is no error.
    pub fn answer(&self, request: &Request, verdict: Verdict) {
        let (error, flags) = match verdict {
            Verdict::Continue => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Verdict::Done => (0, 0),
            Verdict::Fail(errno) => (-errno, 0),
            Verdict::Kill => (-libc::ENOSYS, 0),
            Verdict::Later(find) => match self.answer_later(*request, find) {
                Ok(()) => return,
                Err(_) => (-libc::EAGAIN, 0),
            },
            Verdict::Opened { file, closes_on_exec } => {
                let addition = libc::seccomp_notif_addfd {
                    id: request.id,
                    flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
                    srcfd: file.as_raw_fd() as u32,
                    newfd: 0,
                    newfd_flags: if closes_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
                };
                // Were a signal to end this wait, the call would return 0 as its descriptor.
                let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
                // SAFETY: `addition` is the request's struct.
                let added = nix::Error::result(unsafe {
                    libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &addition)
                });
                let _ = mask.and_then(|mask| mask.thread_set_mask());
                let Err(errno) = added else { return };
                (-(errno as i32), 0)
            }
        };
        let response = libc::seccomp_notif_resp { id: request.id, val: 0, error, flags };
        // SAFETY: `response` is the request's struct.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &response) };
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
