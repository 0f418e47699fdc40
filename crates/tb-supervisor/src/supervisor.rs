//! The one loop that waits for a tree's calls, stops and exits.

use std::{
    io,
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    sys::signal::{Signal, kill},
};
use tb_abi::spec::COMPAT;
use tb_policy::Syscall;

use crate::{
    Child, Launch, LaunchError, Signals, Status,
    filter::{Filter, NATIVE_ARCHITECTURE},
    listener::Listener,
    proc::pid,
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Continue,
    Fail(i32),
}

/// Whoever the supervisor works for.
pub trait Observer {
    /// The filter sent a call to the listener. Its result will not be known.
    fn intercepted(&mut self, call: &Call) -> Verdict;

    /// The same, for a call that [`Self::entered`] has been told of.
    fn intercepted_again(&mut self, _call: &Call) -> Verdict {
        Verdict::Continue
    }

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

pub struct Supervisor<'a> {
    signals: &'a Signals,
    child: Option<Child>,
    listener: Option<Listener>,
    tracer: Tracer,
    ending: Ending,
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
            listener: None,
            tracer,
            ending,
            notice_due: None,
            ticked: Instant::now(),
            times_asked_to_stop: 0,
        }
    }

    /// Starts tracing a thread that is already running. It goes on when tb ends.
    pub fn seize(&mut self, task: Task, process: Task) -> nix::Result<()> {
        self.tracer.seize(task, process, false)
    }

    /// Launches a traced program under `filter`. If that can have no listener, the program gets
    /// `fallback`, and all its calls stop for the tracer. It is killed when tb ends, since its
    /// calls would then fail.
    pub fn launch_traced(
        launch: &Launch,
        signals: &'a Signals,
        filter: &Filter,
        fallback: &Filter,
    ) -> Result<Self, LaunchError> {
        let prepare = || {
            filter.install_with_listener().map(Some).or_else(|_| fallback.install().map(|()| None))
        };
        signals.hold_stops()?;
        // SAFETY: `prepare` only makes syscalls.
        let child = unsafe { launch.spawn(signals, prepare) }?;
        let mut supervisor = Self::new(signals);
        supervisor.tracer.seize(child.task, child.task, true).map_err(LaunchError::Untraceable)?;
        supervisor.listener = child.release()?.map(Listener::new);
        supervisor.tracer.has_listener = supervisor.listener.is_some();
        supervisor.child = Some(child);
        Ok(supervisor)
    }

    /// The launched program's first task.
    pub fn launched(&self) -> Option<Task> {
        self.child.as_ref().map(|child| child.task)
    }

    /// Serves the tree until all of it has exited, or the user stops waiting for one that was seized.
    pub fn run(mut self, observer: &mut dyn Observer) -> Result<Ending, LaunchError> {
        std::thread::scope(|scope| {
            let waker = Waker::start(scope, self.signals)?;
            loop {
                if waker.take() {
                    self.attend(observer)?;
                    if self.tracer.len() == 0 {
                        return io::Result::Ok(());
                    }
                }
                let Some(listener) = &self.listener else {
                    waker.wait()?;
                    continue;
                };
                if let Some(request) = listener.receive(|| waker.is_woken()) {
                    let is_new = self.tracer.heard(&request.call);
                    let verdict = if is_new {
                        observer.intercepted(&request.call)
                    } else {
                        observer.intercepted_again(&request.call)
                    };
                    listener.answer(&request, verdict);
                }
            }
        })?;
        self.child.as_ref().map_or(Ok(()), Child::check)?;
        Ok(self.ending)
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
                Ok(0) | Err(Errno::ECHILD) => break,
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
        if self.notice_due.take_if(|due| *due <= Instant::now()).is_some() {
            observer.outlived(self.tracer.len());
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
        let signal = if self.times_asked_to_stop == 1 { Signal::SIGTERM } else { Signal::SIGKILL };
        for process in self.tracer.processes() {
            let _ = kill(pid(process), signal);
        }
    }
}
