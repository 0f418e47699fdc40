//! Follows a tree with ptrace: its forks, execs and exits, its signals, and the calls whose results
//! an observer wants.

use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use libc::{PTRACE_CONT, PTRACE_DETACH, PTRACE_INTERRUPT, PTRACE_LISTEN, PTRACE_SYSCALL};
use tb_policy::signature::is_spawn;

use crate::{
    Call, Entry, Observer, Task,
    interrupted::{Interruptions, undo_eintr},
    proc::TaskStatus,
    tracee::{self, CallStop, Registers, control},
};

const CALL_STOP: i32 = libc::SIGTRAP | 0x80;
/// After this, a parent that has not reported its child must have been killed.
const PARENT_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    process: Task,
    /// It stops before and after every call, so the listener has nothing to add.
    is_stepped: bool,
    is_in_call: bool,
    /// Its latest call starts a task, which it has not reported.
    is_spawning: bool,
    /// The tracer asked it to stop, which may have cut a call short.
    is_interrupted: bool,
    /// The observer wants its registers.
    is_pausing: bool,
    interruptions: Interruptions,
}

#[derive(Default)]
pub(crate) struct Tracer {
    tasks: HashMap<Task, State>,
    /// New tasks that stay stopped until their parents say whose they are, with how and when they stopped.
    held: HashMap<Task, (i32, Instant)>,
    /// Tasks that were killed while [`State::is_spawning`], and when. The observer is not told yet, as
    /// each may turn out to have a child.
    lost_parents: Vec<(Task, Instant)>,
    /// New tasks that ended, or were adopted, before their parents reported them.
    early: HashSet<Task>,
    pub(crate) has_listener: bool,
    is_detaching: bool,
}

/// What the supervisor may have to do about a stop.
#[derive(PartialEq)]
pub(crate) enum Stopped {
    AndHandled,
    ByJobControl,
}

fn is_thread_of(process: Task, task: Task) -> bool {
    // SAFETY: the call takes no pointers, and signal 0 is not sent.
    let result = unsafe { libc::syscall(libc::SYS_tgkill, process, task, 0) };
    result == 0 || nix::Error::last() == nix::Error::EPERM
}

impl Tracer {
    pub(crate) fn seize(
        &mut self,
        task: Task,
        process: Task,
        is_launched: bool,
    ) -> nix::Result<()> {
        tracee::seize(task, is_launched)?;
        self.tasks
            .insert(task, State { process, is_interrupted: !is_launched, ..State::default() });
        if !is_launched {
            control(PTRACE_INTERRUPT, task, 0);
        }
        Ok(())
    }

    pub(crate) fn len(&self) -> usize {
        self.tasks.len() + self.held.len()
    }

    pub(crate) fn processes(&self) -> HashSet<Task> {
        self.tasks.values().map(|state| state.process).collect()
    }

    /// Lets each task go at its next stop.
    pub(crate) fn detach(&mut self) {
        self.is_detaching = true;
        // A first thread that has ended never stops again, and goes when tb does.
        self.tasks.retain(|&task, _| TaskStatus::of(task).is_alive());
        for (&task, state) in &mut self.tasks {
            state.is_interrupted = true;
            control(PTRACE_INTERRUPT, task, 0);
        }
    }

    /// Notes a call that the listener is letting through, and says whether it is news to the observer.
    pub(crate) fn heard(&mut self, call: &Call) -> bool {
        self.tasks.get_mut(&call.task).is_none_or(|state| {
            state.is_spawning = is_spawn(call.syscall);
            state.interruptions.letting_through(call, state.process);
            !state.is_stepped
        })
    }

    /// Makes a task that waits for the listener stop when it has its answer, if it can.
    pub(crate) fn pause(&mut self, task: Task) -> bool {
        self.tasks.get_mut(&task).is_some_and(|state| {
            state.is_pausing = tracee::interrupt(task);
            state.is_pausing
        })
    }

    pub(crate) fn exited(&mut self, task: Task, observer: &mut dyn Observer) {
        if let Some(state) = self.tasks.remove(&task) {
            match state.is_spawning {
                true => self.lost_parents.push((task, Instant::now())),
                false => observer.exited(task),
            }
        } else if self.held.remove(&task).is_some() || !self.tasks.is_empty() {
            self.early.insert(task);
        }
    }

    fn spawned(&mut self, parent: Task, task: Task, observer: &mut dyn Observer) {
        let parents = self.tasks.get(&parent).map_or(parent, |state| state.process);
        let is_thread = is_thread_of(parents, task);
        self.tasks.insert(
            task,
            State { process: if is_thread { parents } else { task }, ..State::default() },
        );
        observer.spawned(parent, task, is_thread);
        if let Some((status, _)) = self.held.remove(&task) {
            self.stopped(task, status, observer);
        }
    }

    /// Takes in the tasks whose parents will not report them.
    pub(crate) fn adopt_orphans(&mut self, observer: &mut dyn Observer) {
        let is_sure = !self.held.is_empty()
            && !self.lost_parents.is_empty()
            && !self.tasks.values().any(|state| state.is_spawning);
        let orphans =
            self.held.iter().filter(|(_, (_, since))| is_sure || since.elapsed() > PARENT_PATIENCE);
        for task in orphans.map(|(&task, _)| task).collect::<Vec<_>>() {
            let lost = self.lost_parents.pop().map(|(parent, _)| parent);
            self.early.insert(task);
            self.spawned(lost.unwrap_or_else(|| self.relative_of(task)), task, observer);
            lost.into_iter().for_each(|parent| observer.exited(parent));
        }
        let is_childless = |(_, since): &mut (_, Instant)| {
            self.held.is_empty() && since.elapsed() > PARENT_PATIENCE
        };
        self.lost_parents.extract_if(.., is_childless).for_each(|(task, _)| observer.exited(task));
    }

    /// The best guess at whose a task is, where tb does not see the calls that start tasks.
    fn relative_of(&self, task: Task) -> Task {
        let status = TaskStatus::of(task);
        let process =
            status.number("Tgid").filter(|&process| process != task).or(status.number("PPid"));
        let relative = self.tasks.get_key_value(&process.unwrap_or(0)).or(self.tasks.iter().next());
        relative.map_or(task, |(&parent, _)| parent)
    }

    fn executed(&mut self, task: Task, observer: &mut dyn Observer) -> Option<()> {
        let former = tracee::event_message(task)?;
        if former != task {
            // Another thread has taken the first one's id, and that one's exit is not reported.
            observer.exited(task);
            let state = self.tasks.remove(&former)?;
            self.tasks.insert(task, state);
        }
        let registers = Registers::of(task)?;
        observer.executed(
            task,
            former,
            Entry { instruction: registers.instruction(), stack: registers.stack() },
        );
        None
    }

    fn call_stopped(
        &mut self,
        task: Task,
        by_filter: bool,
        observer: &mut dyn Observer,
    ) -> Option<()> {
        let state = self.tasks.get_mut(&task)?;
        match tracee::call_stop(task)? {
            CallStop::Entry(call) => {
                state.is_spawning = is_spawn(call.syscall);
                state.interruptions.entering(by_filter);
                // A stepped task stops for the filter too.
                if !std::mem::replace(&mut state.is_in_call, true) {
                    observer.entered(&call);
                }
            }
            CallStop::Exit(result) => {
                state.interruptions.returning(result);
                if std::mem::take(&mut state.is_in_call) {
                    observer.returned(task, result);
                }
            }
        }
        None
    }

    /// Handles a stop that `waitpid` reported, and resumes the task.
    pub(crate) fn stopped(
        &mut self,
        task: Task,
        status: i32,
        observer: &mut dyn Observer,
    ) -> Stopped {
        if !self.tasks.contains_key(&task) {
            self.held.insert(task, (status, Instant::now()));
            return Stopped::AndHandled;
        }
        if self.tasks.get_mut(&task).is_some_and(|state| std::mem::take(&mut state.is_pausing)) {
            observer.paused(task);
        }
        let mut signal = 0;
        match (status >> 16, libc::WSTOPSIG(status)) {
            (libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK | libc::PTRACE_EVENT_CLONE, _) => {
                // It may have been killed since it stopped.
                let child = tracee::event_message(task);
                self.tasks.entry(task).and_modify(|state| state.is_spawning = child.is_none());
                if let Some(child) = child.filter(|child| !self.early.remove(child)) {
                    self.spawned(task, child, observer);
                }
            }
            (libc::PTRACE_EVENT_EXEC, _) => drop(self.executed(task, observer)),
            (libc::PTRACE_EVENT_SECCOMP, _) => drop(self.call_stopped(task, true, observer)),
            (0, CALL_STOP) => drop(self.call_stopped(task, false, observer)),
            (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => {}
            (libc::PTRACE_EVENT_STOP, _) if self.is_detaching => {}
            (libc::PTRACE_EVENT_STOP, _) => {
                control(PTRACE_LISTEN, task, 0);
                return Stopped::ByJobControl;
            }
            (_, pending) => {
                let interruptions = self.tasks.get_mut(&task).map(|state| &mut state.interruptions);
                signal = interruptions
                    .map_or(pending, |each| each.signalled(task, pending, self.has_listener));
            }
        }

        let Some(state) = self.tasks.get_mut(&task) else { return Stopped::AndHandled };
        if std::mem::take(&mut state.is_interrupted) {
            undo_eintr(task);
        }
        state.is_stepped = !self.has_listener || observer.needs_every_result(task);
        if self.is_detaching && state.is_in_call {
            // Detaching now would fail the call with EINTR, out of the tracer's reach.
            state.is_interrupted = true;
            control(PTRACE_INTERRUPT, task, 0);
            control(PTRACE_SYSCALL, task, signal);
        } else if self.is_detaching {
            self.tasks.remove(&task);
            control(PTRACE_DETACH, task, signal);
        } else {
            control(
                if state.is_stepped || state.is_in_call { PTRACE_SYSCALL } else { PTRACE_CONT },
                task,
                signal,
            );
        }
        Stopped::AndHandled
    }
}
