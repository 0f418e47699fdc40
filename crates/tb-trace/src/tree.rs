//! Turns what happens to a source's tasks into the events of threads.

use std::{collections::BTreeSet, path::PathBuf};

use foldhash::HashMap;
use tb_abi::threadbox::Label;
use tb_policy::{
    Gap, Syscall,
    event::{Event, Operation, Origin, Outcome, Phase, SharedOperation, Tally, Target, ThreadId},
    signature::Field,
};
use tb_supervisor::Task;

use crate::{
    Sink,
    arguments::{Naming, Reading},
    resolve::{Resolver, with_own_proc},
};

/// The names by which a program reopens its own output.
pub const OUTPUTS: [&str; 2] = ["/dev/stdout", "/dev/stderr"];

#[derive(Default)]
struct State {
    /// `None` until the launched task execs.
    thread: Option<ThreadId>,
    /// The names that it has had, so that going back to one makes no new thread.
    names: HashMap<Vec<u8>, ThreadId>,
    /// Its Threadbox label, as far as that has come.
    label: Label,
    /// It goes by that label, whatever it is named from now on.
    is_labelled: bool,
    /// It only does work for `thread`, which is another task's.
    is_worker: bool,
    /// Repeats that have not been reported, for sources that see every call.
    repeats: HashMap<(ThreadId, Phase, Operation), Tally>,
}

pub(crate) struct Tree<'a> {
    pub(crate) sink: &'a mut dyn Sink,
    /// Whether the source sees what an io_uring does.
    pub(crate) sees_rings: bool,
    /// The files behind the launched program's stdout and stderr.
    outputs: Vec<PathBuf>,
    tasks: HashMap<Task, State>,
    started: u32,
    position: u64,
    gaps: BTreeSet<Gap>,
}

impl<'a> Tree<'a> {
    pub(crate) fn new(sink: &'a mut dyn Sink) -> Self {
        Self {
            sink,
            sees_rings: false,
            outputs: Vec::new(),
            tasks: HashMap::default(),
            started: 0,
            position: 0,
            gaps: BTreeSet::new(),
        }
    }

    /// For a program that has tb's own standard streams.
    pub(crate) fn of_launch(sink: &'a mut dyn Sink) -> Self {
        let outputs = OUTPUTS.iter().filter_map(|stream| std::fs::canonicalize(stream).ok());
        Self {
            outputs: outputs
                .filter(|file| file.is_file() || file.starts_with("/dev/pts"))
                .collect(),
            ..Self::new(sink)
        }
    }

    /// Opening `/dev/stdout` reaches whatever this run's output is, which says nothing of the next.
    fn name_output(&self, operation: &mut SharedOperation) {
        let is_output = |file: &std::path::Path| {
            self.outputs.iter().any(|output| output.as_os_str() == file.as_os_str())
        };
        let is_reopened = || match operation.descriptor(0) {
            Some(descriptor) => descriptor.stream.is_none(),
            None => {
                operation.name().starts_with("open")
                    && operation
                        .value(Field::Flags)
                        .is_some_and(|flags| flags as i32 & libc::O_ACCMODE == libc::O_WRONLY)
            }
        };
        if !self.outputs.is_empty() && operation.files().any(is_output) && is_reopened() {
            let mut renamed = Operation::clone(operation);
            renamed
                .files_mut()
                .filter(|file| is_output(file))
                .for_each(|file| *file = OUTPUTS[0].into());
            *operation = renamed.into();
        }
    }

    pub(crate) fn thread(&self, task: Task) -> Option<ThreadId> {
        self.tasks.get(&task)?.thread
    }

    pub(crate) fn gap(&mut self, gap: Gap) {
        if self.gaps.insert(gap.clone()) {
            self.sink.event(Event::Gap(gap));
        }
    }

    fn start(&mut self, origin: Origin) -> ThreadId {
        let thread = ThreadId(self.started);
        self.started += 1;
        self.sink.event(Event::Started { thread, origin });
        thread
    }

    pub(crate) fn begin(&mut self, task: Task, origin: Origin) -> ThreadId {
        self.exited(task);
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
    /// loader phase. Only the latter needs the dynamic loader. `former` is the task's number before.
    pub(crate) fn executed(
        &mut self,
        task: Task,
        former: Task,
        exec: &SharedOperation,
        position: u64,
    ) {
        let Some(Target::Path(program, _)) = exec.targets.first() else { return };
        let origin = if let Some(thread) = self.thread(former) {
            let mut call = Operation::clone(exec);
            call.targets.truncate(2);
            self.performed(thread, Phase::Program, call.into(), Tally::once(position));
            self.exited(former);
            Origin::Exec(program.clone())
        } else {
            Origin::Launch(program.clone())
        };
        let thread = self.begin(task, origin);
        self.performed(thread, Phase::Loader, exec.clone(), Tally::once(position));
    }

    pub(crate) fn performed(
        &mut self,
        thread: ThreadId,
        phase: Phase,
        mut operation: SharedOperation,
        tally: Tally,
    ) {
        self.name_output(&mut operation);
        if !self.sees_rings
            && operation.succeeded()
            && matches!(operation.name(), "io_uring_setup" | "io_uring_enter")
        {
            self.gap(Gap::RingUnseen);
        }
        self.sink.event(Event::Performed { thread, phase, operation, tally });
    }

    pub(crate) fn named(&mut self, task: Task, naming: Naming) {
        let (word, part) = match naming {
            Naming::Name(whom, name) => return self.renamed(whom.unwrap_or(task), &name),
            Naming::Declaration(word, part) => (word, part),
        };
        let Some(state) = self.tasks.get_mut(&task).filter(|state| !state.is_labelled) else {
            return;
        };
        state.label.0[word.part()] = part;
        let label = state.label.bytes().to_vec();
        let Some(former) = state.thread.filter(|_| !word.continues() && !label.is_empty()) else {
            return;
        };
        // What it did before is not the label's.
        let thread = self.begin(task, Origin::Rename(former));
        self.tasks.entry(task).and_modify(|state| state.is_labelled = true);
        let (promises, complains) = (word.promises().0, word.complains());
        self.sink.event(Event::Labelled { thread, label, promises, complains });
    }

    pub(crate) fn renamed(&mut self, task: Task, name: &[u8]) {
        if self.tasks.get(&task).is_some_and(|state| state.is_labelled) {
            return;
        }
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
        for ((thread, phase, operation), tally) in
            state.repeats.into_iter().filter(|(_, tally)| tally.count > 0)
        {
            self.performed(thread, phase, operation.into(), tally);
        }
        let threads: BTreeSet<u32> =
            state.names.into_values().chain(state.thread).map(|thread| thread.0).collect();
        threads
            .into_iter()
            .for_each(|thread| self.sink.event(Event::Ended { thread: ThreadId(thread) }));
    }

    /// Ends the tasks that are left.
    pub(crate) fn finish(&mut self) {
        self.tasks
            .keys()
            .copied()
            .collect::<BTreeSet<_>>()
            .into_iter()
            .for_each(|task| self.exited(task));
    }

    /// Reports an operation if it is new to the task, and otherwise counts it.
    fn observe(&mut self, task: Task, phase: Phase, operation: Operation) {
        let Some(State { thread: Some(thread), repeats, .. }) = self.tasks.get_mut(&task) else {
            return;
        };
        let key = (*thread, phase, operation);
        if let Some(tally) = repeats.get_mut(&key) {
            (tally.count, tally.last) = (tally.count + 1, self.position);
            return;
        }
        self.position += 1;
        let (thread, shared, once) = (*thread, key.2.clone().into(), Tally::once(self.position));
        repeats.insert(key, Tally { count: 0, ..once });
        self.performed(thread, phase, shared, once);
    }

    /// Takes in a call whose outcome has been filled in, from a process with the `own` ids.
    pub(crate) fn observe_reading(
        &mut self,
        task: Task,
        phase: Phase,
        reading: Reading,
        own: &[u32],
        resolver: &mut Resolver,
    ) {
        let Reading { operation, items, link_text, is_whole, .. } = reading;
        if !is_whole && operation.succeeded() {
            self.gap(Gap::Unreadable(operation.call));
        }
        resolver.note(&operation, &link_text);
        let outcome = operation.outcome;
        for operation in [operation].into_iter().chain(items) {
            let operation = with_own_proc(&operation, own).unwrap_or(operation);
            self.observe(task, phase, Operation { outcome, ..operation });
        }
    }

    /// `files` are the executable, its `#!` script and its dynamic loader.
    pub(crate) fn observe_exec(
        &mut self,
        task: Task,
        former: Task,
        call: Syscall,
        files: [Option<PathBuf>; 3],
    ) {
        let targets =
            files.map(|file| file.map_or(Target::None, |file| Target::Path(file, None))).into();
        self.position += 1;
        self.executed(
            task,
            former,
            &Operation { targets, ..Operation::bare(call, Outcome::Succeeded) }.into(),
            self.position,
        );
    }

    pub(crate) fn renumber(&mut self, former: Task, task: Task) {
        let state = self.tasks.remove(&former);
        self.tasks.extend(state.map(|state| (task, state)));
    }
}
