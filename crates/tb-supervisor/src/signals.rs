//! Keeps tb alive through the signals that are meant for the program, and passes them on.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use nix::{
    sys::{
        signal::{SigHandler, SigSet, SigmaskHow, Signal, Signal::*, kill, signal},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::Pid,
};

use crate::{Task, proc::pid};

const ENDING: [Signal; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];
const OTHERS: [Signal; 4] = [SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH];
const STOPS: [Signal; 3] = [SIGTSTP, SIGTTIN, SIGTTOU];

static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Runs before `main`, as Rust's start-up code then ignores SIGPIPE whatever tb inherited.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: no handler is installed.
        let inherited = unsafe { signal(SIGPIPE, SigHandler::SigIgn) };
        SIGPIPE_WAS_IGNORED.store(matches!(inherited, Ok(SigHandler::SigIgn)), Relaxed);
    }
    note
};

/// The user asked tb to stop, with no program of tb's own left to pass that on to.
pub struct Stop;

/// Holds signals back from tb. They stay held when it is dropped, so that a second Ctrl-C cannot
/// cut the writing of a policy short.
pub struct Signals {
    pending: SignalFd,
    inherited_mask: SigSet,
    inherited_sigchld: SigHandler,
}

impl Signals {
    /// Call it before starting any thread.
    pub fn hold() -> io::Result<Self> {
        let held: SigSet = ENDING.into_iter().chain(OTHERS).collect();
        let inherited_mask = held.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // SAFETY: no handler is installed. Were SIGCHLD ignored, the program's status would be lost.
        let inherited_sigchld = unsafe { signal(SIGCHLD, SigHandler::SigDfl) }?;
        let pending = SignalFd::with_flags(&held, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self { pending, inherited_mask, inherited_sigchld })
    }

    /// Keeps Ctrl-Z from stopping tb before the program, which cannot act on it without tb.
    pub(crate) fn hold_stops(&self) -> io::Result<()> {
        Ok(SigSet::from_iter(STOPS).thread_block()?)
    }

    /// Stops tb now, if a signal that [`Self::hold_stops`] held back asked it to.
    pub(crate) fn stop_if_asked(&self) -> io::Result<()> {
        SigSet::from_iter(STOPS).thread_unblock()?;
        self.hold_stops()
    }

    /// In a forked child: puts back what tb inherited.
    pub(crate) fn restore(&self) -> nix::Result<()> {
        let ignored = SIGPIPE_WAS_IGNORED.load(Relaxed);
        // SAFETY: both dispositions are the default or "ignore", so no handler is installed.
        unsafe {
            signal(SIGPIPE, if ignored { SigHandler::SigIgn } else { SigHandler::SigDfl })?;
            signal(SIGCHLD, self.inherited_sigchld)?;
        }
        self.inherited_mask.thread_set_mask()
    }

    /// Passes what is pending on to `program`, if that is still running.
    pub fn forward(&self, program: Option<Task>) -> io::Result<Option<Stop>> {
        let mut stop = None;
        while let Some(info) = self.pending.read_signal()? {
            let signal = Signal::try_from(info.ssi_signo as i32)?;
            // A terminal signals its whole foreground group, but tells only its leader of a hang-up.
            let is_leader = || nix::unistd::getsid(None) == Ok(Pid::this());
            let reached_it = info.ssi_code == libc::SI_KERNEL && !(signal == SIGHUP && is_leader());
            match program {
                None if ENDING.contains(&signal) => stop = Some(Stop),
                Some(task) if !reached_it && info.ssi_pid != task => {
                    // It may have become somebody whom tb cannot signal, as without tb.
                    let _ = kill(pid(task), signal);
                }
                _ => {}
            }
        }
        Ok(stop)
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pending.as_fd()
    }
}
