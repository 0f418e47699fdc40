//! Keeps tb alive through the signals that are meant for the program, and passes them on.

use std::{
    io::{self, PipeReader, PipeWriter, Read, Write},
    os::fd::{AsFd, BorrowedFd},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use nix::{
    fcntl::OFlag,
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

impl Stop {
    /// What is sent to processes that must end with tb, when it has been asked this often.
    pub fn signal(times_asked: u32) -> Signal {
        if times_asked == 1 { SIGTERM } else { SIGKILL }
    }
}

enum Source {
    Kernel(SignalFd),
    Relay(PipeReader),
}

/// Stands in for the signals that would reach tb.
pub struct Relay(PipeWriter);

impl Relay {
    /// It goes to the program, and once that has exited asks tb to stop.
    pub fn send(&self, signal: Signal) {
        // Nobody is listening once the tree has ended.
        let _ = (&self.0).write_all(&[signal as u8]);
    }
}

/// Holds signals back from tb. They stay held when it is dropped, so that a second Ctrl-C cannot
/// cut the writing of a policy short.
pub struct Signals {
    pending: Source,
    inherited_mask: SigSet,
    inherited_sigchld: SigHandler,
}

impl Signals {
    /// Call it before starting any thread.
    pub fn hold() -> io::Result<Self> {
        Self::hold_for(|held| {
            let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
            Ok(Source::Kernel(SignalFd::with_flags(held, flags)?))
        })
    }

    /// For a tb in which another thread takes the signals. A program that it launches gets a session
    /// of its own, with tb's stdout as its terminal.
    pub fn relayed() -> io::Result<(Self, Relay)> {
        let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        Ok((Self::hold_for(|_| Ok(Source::Relay(reader.into())))?, Relay(writer.into())))
    }

    fn hold_for(source: impl FnOnce(&SigSet) -> io::Result<Source>) -> io::Result<Self> {
        let held: SigSet = ENDING.into_iter().chain(OTHERS).collect();
        let inherited_mask = held.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // SAFETY: no handler is installed. Were SIGCHLD ignored, the program's status would be lost.
        let inherited_sigchld = unsafe { signal(SIGCHLD, SigHandler::SigDfl) }?;
        Ok(Self { pending: source(&held)?, inherited_mask, inherited_sigchld })
    }

    /// Whether a launched program's terminal is tb's own making, and so ends with tb.
    pub fn is_relayed(&self) -> bool {
        matches!(self.pending, Source::Relay(_))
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

    /// The next signal, and its sender unless the program has had it too.
    fn next(&self) -> io::Result<Option<(Signal, Option<Task>)>> {
        let mut byte = [0];
        Ok(match &self.pending {
            Source::Relay(relay) if matches!({ relay }.read(&mut byte), Ok(1)) => {
                Some((Signal::try_from(i32::from(byte[0]))?, Some(0)))
            }
            Source::Relay(_) => None,
            Source::Kernel(pending) => {
                let Some(info) = pending.read_signal()? else { return Ok(None) };
                let signal = Signal::try_from(info.ssi_signo as i32)?;
                // A terminal signals its whole foreground group, but tells only its leader of a hang-up.
                let is_leader = || nix::unistd::getsid(None) == Ok(Pid::this());
                let reached_it =
                    info.ssi_code == libc::SI_KERNEL && !(signal == SIGHUP && is_leader());
                Some((signal, (!reached_it).then_some(info.ssi_pid)))
            }
        })
    }

    /// Passes what is pending on to `program`, if that is still running.
    pub fn forward(&self, program: Option<Task>) -> io::Result<Option<Stop>> {
        let mut stop = None;
        while let Some((signal, sender)) = self.next()? {
            match program {
                None if ENDING.contains(&signal) => stop = Some(Stop),
                Some(task) if sender.is_some_and(|sender| sender != task) => {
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
        match &self.pending {
            Source::Kernel(pending) => pending.as_fd(),
            Source::Relay(relay) => relay.as_fd(),
        }
    }
}
