//! The one loop that waits for a tree's calls, stops and exits.

use std::{
    io,
    os::fd::{OwnedFd, RawFd},
    time::{Duration, Instant},
};

use nix::{errno::Errno, sys::signal::Signal};
use tb_abi::spec::COMPAT;
use tb_policy::{Syscall, filter::NATIVE_ARCHITECTURE};

use crate::{
    Child, Launch, LaunchError, Signals, Status, Stop,
    interrupted::ERESTARTNOINTR,
    listener::{Listener, Request},
    proc,
    tracer::{Stopped, Tracer},
    waker::Waker,
};

const TICK: Duration = Duration::from_millis(100);

/// A thread's id, as tb sees it.
pub type Task = u32;

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub task: Task,
    pub syscall: Syscall,
    pub arguments: [u64; 6],
    /// The address after the instruction that made it.
    pub instruction: u64,
}

impl Call {
    pub(crate) fn new(
        task: Task,
        architecture: u32,
        number: u32,
        arguments: [u64; 6],
        instruction: u64,
    ) -> Self {
        let (abi, mask) =
            if architecture == NATIVE_ARCHITECTURE { (0, !0) } else { (COMPAT, 0xffff_ffff) };
        let syscall = Syscall::from_wire(number & !COMPAT | abi);
        Self { task, syscall, arguments: arguments.map(|argument| argument & mask), instruction }
    }
}

/// The registers with which a new program starts.
#[derive(Clone, Copy)]
pub struct Entry {
    pub instruction: u64,
    pub stack: u64,
}

pub enum Verdict {
    Continue,
    Fail(i32),
    /// tb has done what the call asks, and it returns 0.
    Done,
    /// tb has opened the file, and the call returns it.
    Opened {
        file: OwnedFd,
        closes_on_exec: bool,
    },
    /// Finding the verdict may block, so a thread of its own does it.
    Later(Box<dyn FnOnce() -> Verdict + Send>),
    /// The whole tree is killed.
    Kill,
}

impl Verdict {
    /// The task stops, [`Observer::paused`] is told, and the call is made again.
    pub const PAUSE: Self = Self::Fail(ERESTARTNOINTR as i32);
}

/// Whoever the supervisor works for.
pub trait Observer {
    /// The filter sent a call to the listener. Its result will not be known.
    fn intercepted(&mut self, call: &Call) -> Verdict;

    /// The same, for a call that [`Self::entered`] has been told of.
    fn intercepted_again(&mut self, _call: &Call) -> Verdict {
        Verdict::Continue
    }

    /// The same, for the exec by which tb's child becomes the program.
    fn intercepted_launch(&mut self, call: &Call) -> Verdict {
        self.intercepted(call)
    }

    /// The latest verdict, [`Verdict::Kill`], is about to be carried out. It is not if the caller has
    /// died meanwhile, since its call never runs and may have been misread.
    fn kills(&mut self) {}

    /// A task that got [`Verdict::PAUSE`] has stopped, so its registers can be read.
    fn paused(&mut self, _task: Task) {}

    /// A call stopped for the tracer, so [`Self::returned`] follows if it returns.
    fn entered(&mut self, _call: &Call) {}
    fn returned(&mut self, _task: Task, _result: i64) {}
    /// Whether all of a task's calls should stop for the tracer, which is much slower.
    fn needs_every_result(&self, _task: Task) -> bool {
        false
    }

    fn spawned(&mut self, _parent: Task, _task: Task, _is_thread: bool) {}
    /// `former` is the id that the task had before the exec.
    fn executed(&mut self, _task: Task, _former: Task, _entry: Entry) {}
    fn exited(&mut self, _task: Task) {}

    /// Called a few times a second.
    fn tick(&mut self) {}
    /// The program has exited, and left this many tasks running.
    fn outlived(&mut self, _tasks: usize) {}
}

/// How the supervision or recording of a tree ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ending {
    /// That of the program, if tb launched it.
    pub status: Option<Status>,
    /// Tasks that tb left running.
    pub left_running: usize,
}

impl Ending {
    /// How long the program's children may outlast it before the user is told.
    pub const GRACE: Duration = Duration::from_secs(1);
}

/// Whether a launched tree is traced, besides being listened to. A traced one is killed when tb ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Tracing {
    Never,
    /// So that no signal fails a call that waits for the listener.
    WherePermitted,
    Always,
}

pub struct Supervisor<'a> {
    signals: &'a Signals,
    child: Option<Child>,
    tracer: Tracer,
    ending: Ending,
    has_children: bool,
    was_killed: bool,
    notice_due: Option<Instant>,
    ticked: Instant,
    times_asked_to_stop: u32,
}

impl<'a> Supervisor<'a> {
    /// One with no tree yet, for [`Self::seize`].
    pub fn new(signals: &'a Signals) -> Self {
        let (tracer, ending) = <_>::default();
        Self {
            signals,
            child: None,
            tracer,
            ending,
            has_children: false,
            was_killed: false,
            notice_due: None,
            ticked: Instant::now(),
            times_asked_to_stop: 0,
        }
    }

    /// Starts tracing a thread that is already running. It goes on when tb ends.
    pub fn seize(&mut self, task: Task, process: Task) -> nix::Result<()> {
        self.tracer.seize(task, process, false)
    }

    /// Launches a program. `prepare` is as for [`Launch::spawn`], and returns the listener. Without
    /// one, all the calls of a traced program stop for the tracer.
    ///
    /// # Safety
    /// As for [`Launch::spawn`].
    pub unsafe fn launch(
        launch: &Launch,
        signals: &'a Signals,
        tracing: Tracing,
        prepare: impl FnOnce() -> nix::Result<Option<RawFd>>,
    ) -> Result<Self, LaunchError> {
        // SAFETY: the caller vouches for `prepare`.
        let child = unsafe { launch.spawn(signals, prepare) }?;
        let mut supervisor = Self::new(signals);
        match (tracing != Tracing::Never)
            .then(|| supervisor.tracer.seize(child.task, child.task, true))
        {
            Some(Ok(())) => signals.hold_stops()?,
            Some(Err(errno)) if tracing == Tracing::Always => {
                return Err(LaunchError::Untraceable(errno));
            }
            // Orphans then come to tb, which is how it knows when the tree has ended.
            _ => nix::sys::prctl::set_child_subreaper(true).map_err(io::Error::from)?,
        }
        (supervisor.child, supervisor.has_children) = (Some(child), true);
        Ok(supervisor)
    }

    /// The launched program's first task.
    pub fn launched(&self) -> Option<Task> {
        self.child.as_ref().map(|child| child.task)
    }

    /// Serves the tree until all of it has exited, or the user stops waiting for one that was seized.
    pub fn run(mut self, observer: &mut dyn Observer) -> Result<Ending, LaunchError> {
        let listener =
            self.child.as_ref().map(Child::release).transpose()?.flatten().map(Listener::new);
        self.tracer.has_listener = listener.is_some();
        std::thread::scope(|scope| {
            let waker = Waker::start(scope, self.signals)?;
            loop {
                if waker.take() {
                    self.attend(observer)?;
                    if self.tracer.len() == 0 && !self.has_children {
                        return io::Result::Ok(());
                    }
                }
                match &listener {
                    Some(listener) => listener
                        .receive(|| waker.is_woken())
                        .into_iter()
                        .for_each(|request| self.serve(listener, &request, observer)),
                    None => waker.wait()?,
                }
            }
        })?;
        self.child.as_ref().map_or(Ok(()), Child::check)?;
        let violation = self.was_killed.then_some(Status::Killed(libc::SIGSYS as u8));
        Ok(Ending { status: violation.or(self.ending.status), ..self.ending })
    }

    fn serve(&mut self, listener: &Listener, request: &Request, observer: &mut dyn Observer) {
        let call = &request.call;
        let is_launch = |child: &Child| {
            call.syscall.number() == libc::SYS_execve as u32 && child.claims_exec(call.task)
        };
        let mut verdict = match self.tracer.heard(call) {
            _ if self.was_killed => Verdict::Kill,
            false => observer.intercepted_again(call),
            true if self.child.as_ref().is_some_and(is_launch) => observer.intercepted_launch(call),
            true => observer.intercepted(call),
        };
        while matches!(verdict, Verdict::Fail(errno) if i64::from(errno) == ERESTARTNOINTR)
            && !self.tracer.pause(call.task)
        {
            verdict = observer.intercepted(call);
        }
        if matches!(verdict, Verdict::Kill) && listener.is_waiting(request) {
            if !std::mem::replace(&mut self.was_killed, true) {
                observer.kills();
            }
            listener.kill(request);
            self.signal_tree(Signal::SIGKILL);
        }
        listener.answer(request, verdict);
    }

    fn signal_tree(&self, signal: Signal) {
        proc::signal_descendants(self.tracer.processes(), signal);
    }

    /// Does everything but answer calls.
    fn attend(&mut self, observer: &mut dyn Observer) -> io::Result<()> {
        let running = self.launched().filter(|_| self.ending.status.is_none());
        if self.signals.forward(running)?.is_some() {
            self.stop();
        }
        loop {
            let mut status = 0;
            // SAFETY: `status` is valid to write.
            let task = match Errno::result(unsafe {
                libc::waitpid(-1, &mut status, libc::WNOHANG | libc::__WALL)
            }) {
                Ok(0) => break,
                Err(Errno::ECHILD) => break self.has_children = false,
                task => task? as Task,
            };
            if !libc::WIFSTOPPED(status) {
                self.tracer.exited(task, observer);
                if Some(task) == running {
                    self.ending.status = Some(Status::from_wait(status));
                    self.notice_due = Some(Instant::now() + Ending::GRACE);
                }
            } else if self.tracer.stopped(task, status, observer) == Stopped::ByJobControl
                && Some(task) == running
            {
                self.signals.stop_if_asked()?;
            }
        }
        self.tracer.adopt_orphans(observer);
        self.was_killed |= crate::listener::take_kill();
        if self.was_killed && self.has_children {
            // Some may have been forked while the rest were being killed.
            self.signal_tree(Signal::SIGKILL);
        }
        if self.notice_due.take_if(|due| *due <= Instant::now()).is_some() {
            observer.outlived(self.tracer.len().max(proc::family(std::process::id()).len() - 1));
        }
        if self.ticked.elapsed() >= TICK {
            self.ticked = Instant::now();
            observer.tick();
        }
        Ok(())
    }

    fn stop(&mut self) {
        self.times_asked_to_stop += 1;
        if self.child.is_none() {
            self.ending.left_running = self.ending.left_running.max(self.tracer.len());
            return self.tracer.detach();
        }
        // What the program left behind cannot run without tb.
        self.signal_tree(Stop::signal(self.times_asked_to_stop));
    }
}
