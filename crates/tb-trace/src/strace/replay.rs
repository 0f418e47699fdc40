//! Follows a log's whole calls, to know each task's program, directory and descriptors.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    rc::Rc,
};

use foldhash::HashMap;
use tb_abi::spec::effect;
use tb_policy::{
    Gap, Syscall, Variables,
    event::{Event, Object, Operation, Origin, Outcome, Phase, Socket, Target},
    signature::{Field, Signature},
};
use tb_supervisor::Task;

use super::{
    loader::Stage,
    logged::Logged,
    task::State,
    values::{self, members},
};
use crate::{
    arguments::{self, Arguments, Reading},
    executable::{self, Kind},
    process::{Process, Slot, anonymous, changes_sharing},
    resolve::{Move, Resolver},
    tree::Tree,
};

/// Calls that return a descriptor with no path, and its kind.
const ANONYMOUS: &[(&str, &str)] = &[
    ("epoll_create", "eventpoll"),
    ("epoll_create1", "eventpoll"),
    ("eventfd", "eventfd"),
    ("eventfd2", "eventfd"),
    ("inotify_init", "inotify"),
    ("inotify_init1", "inotify"),
    ("io_uring_setup", "io_uring"),
    ("memfd_create", "memfd"),
    ("pidfd_open", "pidfd"),
    ("signalfd", "signalfd"),
    ("signalfd4", "signalfd"),
    ("timerfd_create", "timerfd"),
];

/// What a log must show if it holds every call.
#[derive(Default)]
struct Signs {
    needs_loader: bool,
    has_mapping: bool,
    needs_exit: bool,
    has_exit: bool,
}

pub(super) struct Replay<'a> {
    pub(super) tree: Tree<'a>,
    pub(super) sockets: HashMap<u64, Socket>,
    /// Tasks that were started since the caller last emptied this.
    pub(super) newborn: Vec<Task>,
    /// The log is that of `-ff`, so the calls of different tasks are in no order.
    pub(super) is_split: bool,
    variables: Variables,
    resolver: Resolver,
    tasks: HashMap<Task, State>,
    /// Those that may still be running. With -qq, the rest are never taken out of `tasks`.
    unended: BTreeSet<Task>,
    /// For each file that was run: its executable, and that one's loader if it is known to be static or not.
    programs: HashMap<PathBuf, (PathBuf, Option<Option<PathBuf>>)>,
    signs: Signs,
}

/// An argument of a successful call could not be read.
pub(super) struct Unreadable;

impl<'a> Replay<'a> {
    pub(super) fn new(tree: Tree<'a>, variables: Variables) -> Self {
        let (sockets, newborn, tasks, unended, programs, signs) = <_>::default();
        let resolver = Resolver::after_run();
        Self {
            tree,
            sockets,
            newborn,
            is_split: false,
            variables,
            resolver,
            tasks,
            unended,
            programs,
            signs,
        }
    }

    pub(super) fn knows(&self, task: Task) -> bool {
        self.tasks.contains_key(&task)
    }

    /// Whether the log shows a program from its start.
    pub(super) fn has_started(&self) -> bool {
        !self.programs.is_empty()
    }

    /// The one task that strace is following. It may not have attached to a new one yet.
    pub(super) fn only_task(&self) -> Option<Task> {
        let mut followed =
            self.tasks.iter().filter(|(_, state)| state.has_called || self.tasks.len() == 1);
        followed.next().filter(|_| followed.next().is_none()).map(|(&task, _)| task)
    }

    pub(super) fn first_thread(&self, task: Task) -> Option<Task> {
        Some(self.tasks.get(&task)?.process.borrow().pids[0])
    }

    pub(super) fn has_several(&self) -> bool {
        self.tasks.len() > 1 && self.only_task().is_none()
    }

    /// Takes in a task that no call of the log started.
    pub(super) fn add_root(&mut self, task: Task) {
        let cwd = self.variables.cwd.clone().or_else(|| Some("/".into()));
        let mut process =
            Process { pids: [task; 2], cwd, root: Some("/".into()), ..Process::default() };
        process.start_program();
        self.tree.sink.event(Event::Began(self.variables.clone()));
        self.add(task, State::new(process));
    }

    fn add(&mut self, task: Task, state: State) {
        self.tasks.insert(task, state);
        self.unended.insert(task);
    }

    /// Gives a task the id that it turns out to have.
    pub(super) fn renumber(&mut self, former: Task, task: Task) {
        if let Some(state) = self.tasks.remove(&former) {
            state.process.borrow_mut().pids = [task; 2];
            self.add(task, state);
            self.tree.renumber(former, task);
        }
    }

    pub(super) fn exited(&mut self, task: Task, was_killed: bool) {
        self.signs.needs_exit |= !was_killed;
        self.tasks.remove(&task);
        self.unended.remove(&task);
        self.tree.exited(task);
    }

    fn program(&mut self, file: &Path) -> (PathBuf, Option<Option<PathBuf>>) {
        let inspect = |file: &PathBuf| {
            let mut chain = executable::chain(file.clone());
            match chain.find(|(_, kind)| !matches!(kind, Some(Kind::Script(_)))) {
                Some((program, kind)) => {
                    (program, kind.map(|_| chain.next().map(|(loader, _)| loader)))
                }
                None => (file.clone(), None),
            }
        };
        self.programs.entry(file.to_owned()).or_insert_with_key(inspect).clone()
    }

    fn executed(&mut self, task: Task, operation: &Operation) -> Option<()> {
        let file = operation.files().next()?;
        let (program, loader) = self.program(file);
        let state = self.tasks.get_mut(&task)?;
        let mut process = state.process.borrow().clone();
        process.start_program();
        *state = State::new(process);
        state.has_called = true;
        state.stage = if loader == Some(None) { Stage::Program } else { Stage::Mapping };
        self.signs.needs_loader |= matches!(loader, Some(Some(_)));
        let script = (file != program).then(|| file.to_owned());
        self.tree.observe_exec(
            task,
            task,
            operation.call,
            [Some(program), script, loader.flatten()],
        );
        None
    }

    pub(super) fn spawned(&mut self, parent: Task, task: Task, is_thread: bool) -> Option<()> {
        let parents = self.tasks.get(&parent)?;
        let state = match is_thread {
            true => parents.sibling(self.is_split),
            false => State::new(Process { pids: [task; 2], ..parents.process.borrow().clone() }),
        };
        self.add(task, state);
        self.tree.spawned(parent, task, if is_thread { Origin::Thread } else { Origin::Fork });
        self.newborn.push(task);
        None
    }

    /// Follows a rename in each process of which it is known that it came before what is left to read.
    fn follow_move(&mut self, task: Task, moved: &Move) {
        if self.is_split {
            return self.tasks[&task].process.borrow_mut().follow_move(moved);
        }
        let mut followed = foldhash::HashSet::default();
        self.unended.retain(|task| {
            let state = self.tasks.get(task).filter(|it| !it.family.borrow().has_exited);
            if let Some(state) = state.filter(|it| followed.insert(Rc::as_ptr(&it.process))) {
                state.process.borrow_mut().follow_move(moved);
            }
            state.is_some()
        });
    }

    /// Notes a call that others overtake, since they may replace its descriptor.
    pub(super) fn blocks(&mut self, task: Task, text: &[u8]) -> Option<()> {
        let (state, (number, _)) =
            (self.tasks.get_mut(&task)?, values::descriptor(values::items(text).next()?)?);
        let slot = state.process.borrow().descriptors.get(&number).cloned();
        state.blocked_on = Some((number, slot.unwrap_or_default()));
        None
    }

    /// Takes in a call. `result` is what follows its `=`.
    pub(super) fn call(
        &mut self,
        task: Task,
        call: Syscall,
        text: &[u8],
        result: &[u8],
    ) -> Result<(), Unreadable> {
        let (name, effect) = (call.native_name(), Signature::of(call).effect);
        let Some(state) = self.tasks.get_mut(&task) else { return Ok(()) };
        if !std::mem::replace(&mut state.has_called, true)
            && effect != effect::EXEC
            && self.tree.thread(task).is_none()
        {
            // strace attached to a process that was running, and does not say which program it is.
            self.tree.begin(task, Origin::Attach { program: "/unknown".into(), is_root: true });
        }
        self.signs.has_mapping |= name == "mmap";
        self.signs.has_exit |= name.starts_with("exit");
        let phase = if state.stage.advance(name, text) { Phase::Loader } else { Phase::Program };

        let (outcome, returned) = values::result(result);
        let has_succeeded = outcome == Outcome::Succeeded;
        if has_succeeded && unshares(name, text) && Rc::strong_count(&state.process) > 1 {
            state.process = state.part();
        }
        let mut process = state.process.borrow_mut();
        if let Some((_, Some(cwd))) =
            text.starts_with(b"AT_FDCWD<").then(|| values::descriptor(text)).flatten()
            && process.cwd.as_ref().is_none_or(|known| known.as_os_str().as_bytes() != cwd)
        {
            process.cwd = Some(OsStr::from_bytes(&values::unescape(cwd)).into());
        }
        let mut logged = Logged {
            call,
            text,
            task,
            process: &mut process,
            sockets: &self.sockets,
            blocked_on: state.blocked_on.take(),
            gap: None,
            has_used_cwd: false,
        };
        let mut reading = arguments::read(call, &mut logged, &mut self.resolver);
        reading.operation.outcome = outcome;
        let naming = arguments::naming(&reading.operation, &mut logged);
        if has_succeeded {
            follow(&mut logged, &mut reading, returned, result);
        }
        // A connection that is refused, or only begun, is in the policy too.
        let is_tried = |errno: u16| {
            name == "connect" && ![libc::EBADF, libc::ENOTSOCK].contains(&errno.into())
        };
        let counts = has_succeeded || matches!(outcome, Outcome::Failed(errno) if is_tried(errno));
        logged.gap.take().filter(|_| counts).into_iter().for_each(|gap| self.tree.gap(gap));
        let has_used_cwd = logged.has_used_cwd && !text.starts_with(b"AT_FDCWD<");
        let (pids, is_read_apart) = (process.pids, self.is_split && process.is_partial);
        drop(process);

        if is_read_apart && has_succeeded {
            let hands_on =
                effect == effect::EXEC || (effect == effect::SPAWN && !starts_thread(&reading));
            let moves = matches!(name, "chdir" | "fchdir");
            if name == "chroot" || !state.uses_directory(task, has_used_cwd || hands_on, moves) {
                self.tree.gap(Gap::UnknownSharing);
            }
        }
        match name {
            "exit_group" => state.family.borrow_mut().has_exited = true,
            "exit" => _ = self.unended.remove(&task),
            _ => {}
        }
        if effect == effect::RENAME
            && let Some(moved) = Move::of(&reading.operation)
        {
            self.follow_move(task, &moved);
        }

        // A failed call needs its flags too, but strace may not have got as far as its other arguments.
        let lacks_flags = reading.opens() && outcome != Outcome::Unknown && !reading.has_values;
        let is_unreadable =
            (has_succeeded && !std::mem::replace(&mut reading.is_whole, true)) || lacks_flags;
        match (effect, outcome) {
            (effect::EXEC, Outcome::Succeeded) => drop(self.executed(task, &reading.operation)),
            (effect::SPAWN, Outcome::Succeeded) if returned != 0 => {
                self.spawned(task, returned, starts_thread(&reading));
                self.tree.observe_reading(task, phase, reading, &pids, &mut self.resolver);
            }
            _ => self.tree.observe_reading(task, phase, reading, &pids, &mut self.resolver),
        }
        naming.into_iter().for_each(|naming| self.tree.named(task, naming));
        if is_unreadable { Err(Unreadable) } else { Ok(()) }
    }

    pub(super) fn finish(mut self) {
        let Signs { needs_loader, has_mapping, needs_exit, has_exit } = self.signs;
        if (needs_loader && !has_mapping) || (needs_exit && !has_exit) {
            self.tree.gap(Gap::FilteredLog);
        }
        for state in self.tasks.values() {
            match (state.has_called, state.family.borrow().has_exited) {
                (false, false) => self.tree.gap(Gap::MissingTasks),
                (true, false) if !self.programs.is_empty() => self.tree.gap(Gap::CutShort),
                _ => {}
            }
        }
        self.tree.finish();
    }
}

fn starts_thread(spawn: &Reading) -> bool {
    spawn.operation.value(Field::Flags).unwrap_or(0) & libc::CLONE_THREAD as u32 != 0
}

fn unshares(name: &str, text: &[u8]) -> bool {
    let flags = match name {
        "unshare" | "close_range" => values::items(text).last().and_then(values::number),
        _ => None,
    };
    flags.is_some_and(|flags| changes_sharing(name, flags))
}

/// Follows what a successful call did to its process.
fn follow(logged: &mut Logged, reading: &mut Reading, returned: u32, result: &[u8]) -> Option<()> {
    let name = logged.call.native_name();
    let named = || match reading.operation.targets.first()? {
        Target::Path(path, _) => Some(path.clone()),
        Target::Descriptor(descriptor) => descriptor.file().map(Path::to_owned),
        _ => None,
    };
    let (object, pair) = match name {
        "chdir" | "fchdir" => return named().map(|path| logged.process.cwd = Some(path)),
        // Another thread may have been given the number before this call's end was logged.
        "close" | "close_range" if logged.blocked_on.is_some() => return None,
        "chroot" => return named().map(|path| logged.process.root = Some(path)),
        "socket" | "accept" | "accept4" => (logged.socket_made().map(Object::Socket), None),
        "socketpair" => (logged.socket_made().map(Object::Socket), logged.argument(3)),
        "pipe" | "pipe2" => (Some(Object::Pipe), logged.argument(0)),
        _ if reading.opens() => {
            let annotated =
                values::descriptor(result).and_then(|(_, link)| logged.annotated(link?));
            let object = annotated.or_else(|| named().map(Object::File))?;
            reading.opened(&object);
            (Some(object), None)
        }
        _ => match Signature::of(logged.call).effect {
            effect::NONE => (
                Some(anonymous(ANONYMOUS.iter().find(|(call, _)| *call == name)?.1.as_bytes())),
                None,
            ),
            effect => {
                let arguments = [0, 1, 2].map(|index| logged.number(index).unwrap_or(0));
                logged.process.follow(effect, arguments, returned as i32);
                return None;
            }
        },
    };
    let ends =
        pair.into_iter().flat_map(members).filter_map(|end| Some(values::descriptor(end)?.0));
    for descriptor in ends.chain(pair.is_none().then_some(returned as i32)) {
        logged
            .process
            .descriptors
            .insert(descriptor, Slot { object: object.clone(), ..Slot::default() });
    }
    None
}
