//! Turns what happens to a source's tasks into the events of threads.

use std::{cell::RefCell, collections::BTreeSet, hash::BuildHasher, path::PathBuf, rc::Rc};

use foldhash::HashMap;
use tb_abi::threadbox::{Label, MACHINERY, Word};
use tb_policy::{
    Gap, Syscall, Variables,
    event::{Event, Operation, Origin, Outcome, Phase, SharedOperation, Tally, Target, ThreadId},
    evidence::Stack,
    signature::Field,
};
use tb_stack::{Locator, Sample, Space};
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
    /// It is the Threadbox library's, and if it was lent to that, then by this thread.
    machinery: Option<Option<ThreadId>>,
    /// It only does work for `thread`, which is another task's.
    is_worker: bool,
    /// Repeats that have not been reported, for sources that see every call.
    repeats: HashMap<(ThreadId, Phase, Operation), Tally>,
    space: SharedSpace,
    /// Where it execs, or else where it was forked.
    exec_stack: Option<Stack>,
    /// Its program and its name, less any digits: what the threads of one row have in common.
    role: [u64; 2],
}

/// Where a process has its code, if that is known.
pub(crate) type SharedSpace = Rc<RefCell<Option<Space>>>;

/// Those of a task in a call.
pub(crate) struct Registers {
    pub(crate) call: Syscall,
    pub(crate) instruction: u64,
    pub(crate) stack_pointer: u64,
    pub(crate) frame_pointer: u64,
    pub(crate) first_argument: u64,
}

pub(crate) fn hash(value: impl std::hash::Hash) -> u64 {
    foldhash::fast::FixedState::default().hash_one(value)
}

pub(crate) struct Tree<'a> {
    pub(crate) sink: &'a mut dyn Sink,
    /// Whether the source sees what an io_uring does.
    pub(crate) sees_rings: bool,
    /// Whether Threadbox may start its supervisor, whose work then gets a row of its own.
    pub(crate) sets_machinery_apart: bool,
    /// The files behind the launched program's stdout and stderr.
    outputs: Vec<PathBuf>,
    tasks: HashMap<Task, State>,
    started: u32,
    position: u64,
    gaps: BTreeSet<Gap>,
    locator: Locator,
}

impl<'a> Tree<'a> {
    pub(crate) fn new(sink: &'a mut dyn Sink) -> Self {
        Self {
            sink,
            sees_rings: false,
            sets_machinery_apart: false,
            outputs: Vec::new(),
            tasks: HashMap::default(),
            started: 0,
            position: 0,
            gaps: BTreeSet::new(),
            locator: Locator::default(),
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

    pub(crate) fn began(&mut self, variables: Variables) {
        self.locator.start_in(variables.cwd.clone());
        self.sink.event(Event::Began(variables));
    }

    pub(crate) fn space(&self, task: Task) -> Option<&SharedSpace> {
        Some(&self.tasks.get(&task)?.space)
    }

    pub(crate) fn role(&self, task: Task) -> u64 {
        hash(self.tasks.get(&task).map(|state| state.role))
    }

    /// `memory` is a copy of the task's stack, and the address of its first byte.
    pub(crate) fn locate(
        &mut self,
        task: Task,
        registers: Registers,
        memory: (&[u8], u64),
    ) -> Option<Stack> {
        let Registers { call, instruction, stack_pointer, frame_pointer, first_argument } =
            registers;
        // glibc keeps vfork's return address in a register, as the child may overwrite the stack.
        let instruction = if call.native_name() == "vfork" { first_argument } else { instruction };
        let sample = Sample { instruction, stack_pointer, frame_pointer, memory };
        self.locator.locate(self.tasks.get(&task)?.space.borrow().as_ref()?, &sample)
    }

    pub(crate) fn located(&mut self, task: Task, mut operation: SharedOperation, stack: Stack) {
        self.name_output(&mut operation);
        if let Some(thread) = self.thread(task) {
            self.sink.event(Event::Located { thread, operation, stack });
        }
    }

    /// Keeps a stack for the task's next exec, unless it says less than the one that is kept.
    pub(crate) fn may_exec_from(&mut self, task: Task, stack: Option<Stack>) {
        let worth = |stack: &Option<Stack>| Some(stack.as_ref()?.site()?.source.is_some());
        let Some(State { exec_stack: kept, .. }) = self.tasks.get_mut(&task) else { return };
        if worth(&stack) >= worth(kept) {
            *kept = stack;
        }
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
        let role = match &origin {
            Origin::Launch(program) | Origin::Exec(program) | Origin::Attach { program, .. } => {
                [hash(program), 0]
            }
            _ => [0; 2],
        };
        let thread = self.start(origin);
        self.tasks.insert(task, State { thread: Some(thread), role, ..State::default() });
        thread
    }

    /// Begins a thread that runs the same program as the task `like`, which may be itself.
    fn begin_like(
        &mut self,
        like: Task,
        task: Task,
        origin: fn(ThreadId) -> Origin,
    ) -> Option<&mut State> {
        let State { thread, space, role: [program, _], .. } = self.tasks.get(&like)?;
        let (origin, role) = (origin((*thread)?), [*program, 1]);
        let is_fork = matches!(origin, Origin::Fork(_));
        let space = if is_fork { Rc::new(RefCell::clone(space)) } else { space.clone() };
        self.begin(task, origin);
        let state = self.tasks.get_mut(&task)?;
        (state.space, state.role) = (space, role);
        Some(state)
    }

    /// `origin` is [`Origin::Thread`] or [`Origin::Fork`].
    pub(crate) fn spawned(&mut self, parent: Task, task: Task, origin: fn(ThreadId) -> Origin) {
        let is_machinery = self.tasks.get(&parent).is_some_and(|state| state.machinery.is_some());
        if let Some(state) = self.begin_like(parent, task, origin).filter(|_| is_machinery) {
            (state.machinery, state.is_labelled) = (Some(None), true);
            let named = state.thread.map(|thread| Event::Named { thread, name: MACHINERY.into() });
            named.into_iter().for_each(|event| self.sink.event(event));
        }
    }

    /// Lends a task to the Threadbox library, or takes it back.
    fn lend(&mut self, task: Task, is_lent: bool) -> Option<()> {
        let State { thread, machinery, .. } = self.tasks.get(&task)?;
        let (present, machinery) = ((*thread)?, *machinery);
        let (thread, machinery) = match (machinery, is_lent) {
            (None, true) => {
                let thread = self.start(Origin::Rename(present));
                self.sink.event(Event::Named { thread, name: MACHINERY.into() });
                (thread, Some(Some(present)))
            }
            (Some(Some(owner)), false) => {
                self.sink.event(Event::Ended { thread: present });
                (owner, None)
            }
            _ => return None,
        };
        let state = self.tasks.get_mut(&task)?;
        (state.thread, state.machinery) = (Some(thread), machinery);
        None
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
            let call = SharedOperation::from(call);
            self.performed(thread, Phase::Program, call.clone(), Tally::once(position));
            if let Some(stack) = self.tasks.get_mut(&former).and_then(|it| it.exec_stack.take()) {
                self.located(former, call, stack);
            }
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
        self.lend(task, self.sets_machinery_apart && word == Word::SETTING_UP);
        let Some(state) = self.tasks.get_mut(&task).filter(|state| !state.is_labelled) else {
            return;
        };
        state.label.0[word.part()] = part;
        let label = state.label.bytes().to_vec();
        if word.continues() || label.is_empty() {
            return;
        }
        // What it did before is not the label's.
        let Some(state) = self.begin_like(task, task, Origin::Rename) else { return };
        (state.is_labelled, state.role[1]) = (true, hash(&label));
        let Some(thread) = state.thread else { return };
        let (promises, complains) = (word.promises().0, word.complains());
        self.sink.event(Event::Labelled { thread, label, promises, complains });
    }

    pub(crate) fn renamed(&mut self, task: Task, name: &[u8]) {
        if self.tasks.get(&task).is_some_and(|state| state.is_labelled) {
            return;
        }
        let Some(mut state) = self.tasks.remove(&task) else { return };
        state.role[1] = hash(name.iter().filter(|byte| !byte.is_ascii_digit()).collect::<Vec<_>>());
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

    /// Reports the repeats that have been counted so far.
    pub(crate) fn report_repeats(&mut self) {
        let all = self.tasks.values_mut().flat_map(|state| &mut state.repeats);
        let repeated = all.filter(|(_, tally)| tally.count > 0).map(|(key, tally)| {
            (key.clone(), std::mem::replace(tally, Tally { count: 0, ..*tally }))
        });
        for ((thread, phase, operation), tally) in repeated.collect::<Vec<_>>() {
            self.performed(thread, phase, operation.into(), tally);
        }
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
        let Reading { operation, items, link_text, is_whole, stack, .. } = reading;
        if !is_whole && operation.succeeded() {
            self.gap(Gap::Unreadable(operation.call));
        }
        resolver.note(&operation, &link_text);
        let outcome = operation.outcome;
        for operation in [operation].into_iter().chain(items) {
            let operation = with_own_proc(&operation, own).unwrap_or(operation);
            let operation = Operation { outcome, ..operation };
            let located = stack.clone().map(|stack| (operation.clone().into(), stack));
            self.observe(task, phase, operation);
            located.into_iter().for_each(|(operation, stack)| self.located(task, operation, stack));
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
