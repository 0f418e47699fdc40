//! Wakes the supervisor from its wait for calls: when a task stops or ends, when tb gets a signal,
//! and now and then. All of it arrives as SIGCHLD.

use std::{
    io::{self, PipeWriter},
    os::fd::AsFd,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread::Scope,
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, poll},
    sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal::SIGCHLD, kill, sigaction},
    unistd::Pid,
};

use crate::{Signals, listener};

const TICK_MILLISECONDS: u8 = 250;

static IS_WOKEN: AtomicBool = AtomicBool::new(true);

extern "C" fn wake(_: libc::c_int) {
    IS_WOKEN.store(true, SeqCst);
    listener::cancel_wait();
}

/// Its thread ends when it is dropped.
pub(crate) struct Waker {
    _alive: PipeWriter,
}

impl Waker {
    pub(crate) fn start<'scope>(
        scope: &'scope Scope<'scope, '_>,
        signals: &'scope Signals,
    ) -> io::Result<Self> {
        let (dropped, alive) = io::pipe()?;
        // The new thread inherits the block, so that the signal goes to the supervisor.
        SigSet::from(SIGCHLD).thread_block()?;
        scope.spawn(move || {
            let mut sources = [signals.as_fd(), dropped.as_fd()]
                .map(|source| PollFd::new(source, PollFlags::POLLIN));
            while poll(&mut sources, TICK_MILLISECONDS).is_err() || sources[1].any() == Some(false)
            {
                let _ = kill(Pid::this(), SIGCHLD);
                // The signal stays pending until the supervisor has taken it.
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        // SAFETY: the handler only stores to atomics. Without SA_RESTART, it ends the wait.
        unsafe {
            sigaction(
                SIGCHLD,
                &SigAction::new(SigHandler::Handler(wake), SaFlags::empty(), SigSet::empty()),
            )
        }?;
        SigSet::from(SIGCHLD).thread_unblock()?;
        Ok(Self { _alive: alive })
    }

    pub(crate) fn is_woken(&self) -> bool {
        IS_WOKEN.load(SeqCst)
    }

    /// Says whether it was woken since the last time.
    pub(crate) fn take(&self) -> bool {
        self.is_woken() && IS_WOKEN.swap(false, SeqCst)
    }

    /// Sleeps until it is woken.
    pub(crate) fn wait(&self) -> nix::Result<()> {
        let before =
            SigSet::from(SIGCHLD).thread_swap_mask(nix::sys::signal::SigmaskHow::SIG_BLOCK)?;
        if !self.is_woken() {
            before.suspend()?;
        }
        before.thread_set_mask()
    }
}

impl Drop for Waker {
    fn drop(&mut self) {
        let _ = SigSet::from(SIGCHLD).thread_block();
    }
}
