//! Turns what happens to a source's tasks into the events of threads.

use std::path::Path;

use foldhash::HashMap;
use tb_policy::event::{Event, Operation, Origin, Phase, SharedOperation, Tally, Target, ThreadId};

use crate::Sink;

/// A source's own number for a task.
pub(crate) type Task = u32;

#[derive(Default)]
struct State {
    /// `None` until the launched task execs.
    thread: Option<ThreadId>,
    /// The names that it has had, so that going back to one makes no new thread.
    names: HashMap<Vec<u8>, ThreadId>,
    /// It only does work for `thread`, which is another task's.
    is_worker: bool,
}

pub(crate) struct Tree<'a> {
    pub(crate) sink: &'a mut dyn Sink,
    tasks: HashMap<Task, State>,
    started: u32,
}

impl<'a> Tree<'a> {
    pub(crate) fn new(sink: &'a mut dyn Sink) -> Self {
        Self { sink, tasks: HashMap::default(), started: 0 }
    }

    pub(crate) fn thread(&self, task: Task) -> Option<ThreadId> {
        self.tasks.get(&task)?.thread
    }

    fn start(&mut self, origin: Origin) -> ThreadId {
        let thread = ThreadId(self.started);
        self.started += 1;
        self.sink.event(Event::Started { thread, origin });
        thread
    }

    fn begin(&mut self, task: Task, origin: Origin) -> ThreadId {
        let thread = self.start(origin);
        self.tasks.insert(task, State { thread: Some(thread), ..State::default() });
        thread
    }

    /// `origin` is [`Origin::Thread`] or [`Origin::Fork`].
    pub(crate) fn spawned(&mut self, parent: Task, task: Task, origin: fn(ThreadId) -> Origin) {
        if let Some(parent) = self.thread(parent) {
            self.begin(task, origin(parent));
        }
    }

    pub(crate) fn worker_spawned(&mut self, parent: Task, task: Task) {
        self.tasks.insert(
            task,
            State { thread: self.thread(parent), is_worker: true, ..State::default() },
        );
    }

    /// A successful exec is both the last call of the old program and the first of the new one's
    /// loader phase. Only the latter needs the dynamic loader.
    pub(crate) fn executed(&mut self, task: Task, exec: &SharedOperation, position: u64) {
        let Some(Target::Path(program, _)) = exec.targets.first() else { return };
        let program = Path::to_owned(program);
        let origin = if let Some(thread) = self.thread(task) {
            let mut call = Operation::clone(exec);
            call.targets.truncate(2);
            self.performed(thread, Phase::Program, call.into(), Tally::once(position));
            self.exited(task);
            Origin::Exec(program)
        } else {
            Origin::Launch(program)
        };
        let thread = self.begin(task, origin);
        self.performed(thread, Phase::Loader, exec.clone(), Tally::once(position));
    }

    pub(crate) fn performed(
        &mut self,
        thread: ThreadId,
        phase: Phase,
        operation: SharedOperation,
        tally: Tally,
    ) {
        self.sink.event(Event::Performed { thread, phase, operation, tally });
    }

    pub(crate) fn renamed(&mut self, task: Task, name: &[u8]) {
        let Some(mut state) = self.tasks.remove(&task) else { return };
        if let Some(&known) = state.names.get(name) {
            state.thread = Some(known);
        } else if let Some(present) = state.thread {
            let thread =
                if state.names.is_empty() { present } else { self.start(Origin::Rename(present)) };
            self.sink.event(Event::Named { thread, name: name.to_vec() });
            state.names.insert(name.to_vec(), thread);
            state.thread = Some(thread);
        }
        self.tasks.insert(task, state);
    }

    pub(crate) fn exited(&mut self, task: Task) {
        let Some(state) = self.tasks.remove(&task).filter(|state| !state.is_worker) else { return };
        let mut threads: Vec<_> = state.names.into_values().chain(state.thread).collect();
        threads.sort_unstable_by_key(|thread| thread.0);
        threads.dedup();
        threads.into_iter().for_each(|thread| self.sink.event(Event::Ended { thread }));
    }
}
