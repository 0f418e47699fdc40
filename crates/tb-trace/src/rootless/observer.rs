//! Turns what the supervisor sees into events.

use std::{cell::RefCell, rc::Rc};

use foldhash::{HashMap, HashSet};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tb_abi::{
    spec::effect,
    threadbox::{OPTION, answer},
};
use tb_policy::{
    Gap,
    event::{Origin, Outcome, Phase},
    filter::{TRACE, Verdicts},
    signature::{Field, Signature, is_spawn},
    text::escape,
};
use tb_supervisor::{
    Call, Entry, Launch, Observer, Task, Verdict, proc::TaskStatus, refuse_entered,
};

use super::{
    estranging_calls,
    freshness::{Freshness, first_three, numbers_freed_by},
    memory::Live,
    predict::predict,
    sockets::Sockets,
    stacks::{self, Allowances, Sampling},
    start::{Loader, is_denied_privileges},
    verdicts,
};
use crate::{
    Sink, Stance,
    arguments::{self, Naming, Reading},
    process::{Link, Process, socket},
    resolve::Resolver,
    running,
    tree::Tree,
};

const NAMESPACES: u32 = (libc::CLONE_NEWNS | libc::CLONE_NEWUSER | libc::CLONE_NEWPID) as u32;

/// A call that is not recorded yet.
enum Pending {
    /// Its result is on the way.
    Traced(Call, Reading),
    /// It has failed if the task makes another call in this program.
    Exec(Reading),
    /// It was foreseen to fail, unless another task got in between.
    Doubtful(Reading),
}

struct State {
    process: Rc<RefCell<Process>>,
    /// As it sees it.
    tid: u32,
    loader: Option<Loader>,
    pending: Option<(Pending, Phase)>,
    /// Its results cannot be foreseen.
    is_estranged: bool,
    makes_namespace: bool,
    sampling: Sampling,
}

/// `'s` is the stance's lifetime.
pub struct Recorder<'a, 's> {
    pub(super) tree: Tree<'a>,
    resolver: Resolver,
    sockets: Sockets,
    tasks: HashMap<Task, State>,
    freshness: Freshness,
    estranging: HashSet<&'static str>,
    allowances: Allowances,
    /// `None` where tb did not launch the program, or something else answers its calls.
    stance: Option<Stance<'s>>,
    /// Which calls stop for the tracer and never reach the listener.
    routes: Verdicts,
}

impl State {
    fn new(process: Rc<RefCell<Process>>, tid: u32, is_estranged: bool) -> Self {
        Self {
            process,
            tid,
            loader: None,
            pending: None,
            is_estranged,
            makes_namespace: false,
            sampling: Sampling::default(),
        }
    }

    fn phase(&mut self, call: &Call) -> Phase {
        self.loader.take_if(|loader| !loader.makes(call));
        if self.loader.is_some() { Phase::Loader } else { Phase::Program }
    }
}

/// What a call asks for that only one process can have of a task.
fn conflict(call: &Call) -> Option<Gap> {
    let [first, second, _] = first_three(call);
    match call.syscall.native_name() {
        "ptrace"
            if [libc::PTRACE_TRACEME, libc::PTRACE_ATTACH, libc::PTRACE_SEIZE].contains(&first) =>
        {
            Some(Gap::UsesPtrace)
        }
        "seccomp" if second & libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as u32 != 0 => {
            Some(Gap::UsesListener)
        }
        _ => None,
    }
}

impl<'a, 's> Recorder<'a, 's> {
    pub(super) fn new(tree: Tree<'a>, stance: Option<Stance<'s>>) -> Self {
        let (resolver, sockets, tasks, freshness, allowances) = <_>::default();
        let (estranging, routes) = (estranging_calls().collect(), verdicts(true));
        Self { tree, resolver, sockets, tasks, freshness, estranging, allowances, stance, routes }
    }

    pub fn of_launch(launch: &Launch, stance: Option<Stance<'s>>, sink: &'a mut dyn Sink) -> Self {
        let mut tree = Tree::of_launch(sink);
        tree.began(launch.variables());
        Self::new(tree, stance)
    }

    /// A task that `is_estranged` may be refused what tb is not, so each of its results is waited for.
    pub fn launched(&mut self, task: Task, is_estranged: bool) {
        let process = Process { pids: [task; 2], ..Process::default() };
        self.tasks.insert(task, State::new(Rc::new(process.into()), task, is_estranged));
    }

    /// Takes in a thread that was already running.
    pub(super) fn attached(&mut self, task: Task, process: Task, parent: Option<Task>) {
        if task == process {
            running::introduce_process(&mut self.tree, process, parent, |task| task);
        } else {
            running::introduce_thread(&mut self.tree, process, task, |task| task);
        }
        let status = TaskStatus::of(task);
        let shared =
            self.tasks.get(&process).map(|first| first.process.clone()).unwrap_or_else(|| {
                let mut fresh = Process {
                    pids: [status.number("NStgid").unwrap_or(process), process],
                    ..Process::default()
                };
                fresh.start_program();
                Rc::new(fresh.into())
            });
        self.tasks.insert(task, State::new(shared, status.number("NSpid").unwrap_or(task), true));
    }

    /// Gives `use_it` the arguments of a call. Tasks that tb does not know have none.
    fn with_arguments<T>(
        &mut self,
        call: &Call,
        use_it: impl FnOnce(&mut Live, &mut Resolver) -> T,
    ) -> Option<T> {
        let state = self.tasks.get(&call.task)?;
        let process = &mut state.process.borrow_mut();
        let mut live = Live {
            call,
            tid: state.tid,
            process,
            sockets: &mut self.sockets,
            freshness: &self.freshness,
            was_refused: false,
        };
        let result = use_it(&mut live, &mut self.resolver);
        if live.was_refused && self.tree.thread(call.task).is_some() {
            self.tree.gap(Gap::NotDumpable);
        }
        Some(result)
    }

    /// Reads a call that is about to run.
    fn begin(&mut self, call: &Call) -> Option<(Reading, Phase)> {
        self.settle(call.task);
        conflict(call).into_iter().for_each(|gap| self.tree.gap(gap));
        let Some((reading, naming)) = self.with_arguments(call, |live, resolver| {
            let reading = arguments::read(call.syscall, live, resolver);
            let naming = arguments::naming(&reading.operation, live);
            (reading, naming)
        }) else {
            self.tree.gap(Gap::Untracked);
            return None;
        };
        match naming {
            Some(Naming::Name(Some(tid), name)) => {
                self.tree.renamed(self.sibling(call.task, tid), &name)
            }
            naming => naming.into_iter().for_each(|naming| self.tree.named(call.task, naming)),
        }
        self.freshness.began(call, &reading.operation);
        let state = self.tasks.get_mut(&call.task)?;
        if is_spawn(call.syscall) {
            state.makes_namespace =
                reading.operation.value(Field::Flags).unwrap_or(0) & NAMESPACES != 0;
        }
        Some((reading, state.phase(call)))
    }

    fn wants_stack(&mut self, task: Task, reading: &Reading, phase: Phase) -> bool {
        let (tree, operation) = (&self.tree, &reading.operation);
        if Signature::of(operation.call).effect == effect::MAP
            && operation.value(Field::Protection).is_some_and(|it| it as i32 & libc::PROT_EXEC != 0)
        {
            // It is read again when it is next needed.
            tree.space(task).map(|space| space.take());
            return false;
        }
        phase == Phase::Program
            && tree.thread(task).is_some()
            && self.tasks.get_mut(&task).is_some_and(|state| {
                state.sampling.wants(operation, || tree.role(task), &mut self.allowances)
            })
    }

    /// Gives a reading the stack that was taken for it, if one was.
    fn attach_stack(&mut self, task: Task, reading: &mut Reading) {
        let state = self.tasks.get_mut(&task);
        reading.stack = state.and_then(|state| state.sampling.claim(&reading.operation));
        if Signature::of(reading.operation.call).effect == effect::EXEC {
            self.tree.may_exec_from(task, reading.stack.clone());
        }
    }

    /// The task that `caller` knows as `tid`.
    fn sibling(&self, caller: Task, tid: u32) -> Task {
        let Some(caller) = self.tasks.get(&caller).filter(|state| state.tid != caller) else {
            return tid;
        };
        let is_it = |(_, state): &(_, &State)| {
            state.tid == tid && Rc::ptr_eq(&state.process, &caller.process)
        };
        self.tasks.iter().find(is_it).map_or(tid, |(&task, _)| task)
    }

    fn record(&mut self, task: Task, phase: Phase, reading: Reading) {
        let pids = self.tasks.get(&task).map_or([0; 2], |state| state.process.borrow().pids);
        self.tree.observe_reading(task, phase, reading, &pids, &mut self.resolver);
    }

    fn defer(&mut self, task: Task, pending: Pending, phase: Phase) {
        self.tasks.entry(task).and_modify(|state| state.pending = Some((pending, phase)));
    }

    /// Records a task's previous call, which is over.
    fn settle(&mut self, task: Task) -> Option<()> {
        let state = self.tasks.get_mut(&task)?;
        self.freshness.settled(task);
        let (pending, phase) = state.pending.take()?;
        let reading = match pending {
            Pending::Traced(_, reading) | Pending::Exec(reading) => reading,
            Pending::Doubtful(mut reading) => {
                predict(&mut reading.operation, state.process.borrow().pids[1], task);
                reading
            }
        };
        self.record(task, phase, reading);
        None
    }

    fn foresee_descriptors(&mut self, call: &Call) {
        self.freshness.foresee(call, &mut self.tasks[&call.task].process.borrow_mut());
    }

    /// Follows what a successful call did to the process.
    fn follow(&mut self, call: &Call, reading: &mut Reading, result: i32) {
        let name = call.syscall.native_name();
        let is_prctl_seccomp = name == "prctl" && call.arguments[0] as i32 == libc::PR_SET_SECCOMP;
        if (is_prctl_seccomp || self.estranging.contains(name))
            && let Some(state) = self.tasks.get_mut(&call.task)
        {
            state.is_estranged = true;
        }
        self.freshness.succeeded(call);
        self.with_arguments(call, |live, resolver| match name {
            "chdir" | "fchdir" | "chroot" | "setns" => {
                (live.process.cwd, live.process.root) = (None, None);
            }
            "recvmsg" => *reading = arguments::read(call.syscall, live, resolver),
            "socket" => {
                if let Some((Link::Socket(inode), _)) = live.link(result) {
                    live.sockets.remember(
                        inode,
                        socket(call.arguments[0] as u32, call.arguments[1] as u32),
                    );
                }
            }
            _ if reading.opens() => {
                live.process.descriptors.remove(&result);
                live.look_up(result).into_iter().for_each(|opened| reading.opened(&opened.object));
            }
            _ if numbers_freed_by(call).is_some() => {}
            _ => live.process.follow(Signature::of(call.syscall).effect, first_three(call), result),
        });
    }

    pub fn finish(mut self) {
        for task in self.tasks.keys().copied().collect::<Vec<_>>() {
            self.settle(task);
        }
        self.tree.finish();
    }
}

impl Observer for Recorder<'_, '_> {
    fn intercepted(&mut self, call: &Call) -> Verdict {
        let Some((mut reading, phase)) = self.begin(call) else { return Verdict::Continue };
        if self.wants_stack(call.task, &reading, phase) {
            return Verdict::PAUSE;
        }
        self.attach_stack(call.task, &mut reading);
        let verdict = self.intercepted_again(call);
        match Signature::of(call.syscall).effect {
            _ if let Verdict::Fail(errno) = verdict => {
                reading.operation.outcome = Outcome::Failed(errno as u16)
            }
            _ if let Verdict::Kill = verdict => {
                reading.operation.outcome = Outcome::Failed(libc::EPERM as u16)
            }
            effect::EXEC => {
                self.defer(call.task, Pending::Exec(reading), phase);
                return verdict;
            }
            effect::CLOSE | effect::DUPLICATE => self.foresee_descriptors(call),
            // It can only have been given a ring from outside.
            effect::RING => self.tree.gap(Gap::RingUnseen),
            _ if reading.operation.targets.is_empty() => {}
            _ => predict(
                &mut reading.operation,
                self.tasks[&call.task].process.borrow().pids[1],
                call.task,
            ),
        }
        if matches!(verdict, Verdict::Continue)
            && matches!(reading.operation.outcome, Outcome::Failed(_))
        {
            self.defer(call.task, Pending::Doubtful(reading), phase);
        } else {
            self.record(call.task, phase, reading);
        }
        verdict
    }

    fn intercepted_again(&mut self, call: &Call) -> Verdict {
        match (&mut self.stance, call.syscall.native_name()) {
            (Some(Stance::Watching(judge)), _) => judge(call),
            (Some(Stance::Learning { allow_io_uring: false }), "io_uring_setup") => {
                Verdict::Fail(libc::ENOSYS)
            }
            (Some(_), "prctl") if call.arguments[0] as u32 == OPTION => {
                Verdict::Fail(answer::LEARNING)
            }
            _ => Verdict::Continue,
        }
    }

    fn paused(&mut self, task: Task) {
        let stack = stacks::take(&mut self.tree, task);
        self.tasks.entry(task).and_modify(|state| state.sampling.taken(stack));
    }

    fn entered(&mut self, call: &Call) {
        let Some((mut reading, phase)) = self.begin(call) else { return };
        if self.wants_stack(call.task, &reading, phase) {
            self.paused(call.task);
        }
        self.attach_stack(call.task, &mut reading);
        let is_traced = || self.routes.verdict(call.syscall, call.arguments) == TRACE;
        match matches!(self.stance, Some(Stance::Watching(_))) && is_traced() {
            false => {}
            true => match self.intercepted_again(call) {
                Verdict::Continue => {}
                // No descriptor can be handed in here, and the task could swap the path.
                Verdict::Opened { .. } => refuse_entered(call.task, libc::EACCES),
                Verdict::Fail(errno) => refuse_entered(call.task, errno),
                _ => {
                    reading.operation.outcome = Outcome::Failed(libc::EPERM as u16);
                    // A task that is killed while it is stopped here never makes the call.
                    let _ = kill(Pid::from_raw(call.task as i32), Signal::SIGKILL);
                }
            },
        }
        self.foresee_descriptors(call);
        self.defer(call.task, Pending::Traced(*call, reading), phase);
    }

    fn returned(&mut self, task: Task, result: i64) {
        let pending = self.tasks.get_mut(&task).and_then(|state| state.pending.take());
        let Some((Pending::Traced(call, mut reading), phase)) = pending else { return };
        let has_failed = (-4095..0).contains(&result);
        if !has_failed {
            self.follow(&call, &mut reading, result as i32);
        }
        reading.operation.outcome =
            if has_failed { Outcome::Failed(-result as u16) } else { Outcome::Succeeded };
        self.record(task, phase, reading);
    }

    fn needs_every_result(&self, task: Task) -> bool {
        self.tasks.get(&task).is_some_and(|state| state.is_estranged)
    }

    fn spawned(&mut self, parent: Task, task: Task, is_thread: bool) {
        let Some(parents) = self.tasks.get(&parent) else { return };
        let is_estranged = parents.is_estranged || parents.makes_namespace;
        let tid =
            if is_estranged { TaskStatus::of(task).number("NSpid").unwrap_or(task) } else { task };
        let process = match is_thread {
            true => parents.process.clone(),
            false => {
                let mut copy = Process { pids: [tid, task], ..parents.process.borrow().clone() };
                // The parent's other threads may have moved on since the fork.
                copy.descriptors.values_mut().for_each(|slot| slot.object = None);
                Rc::new(copy.into())
            }
        };
        self.tasks.insert(task, State::new(process, tid, is_estranged));
        self.tree.spawned(parent, task, if is_thread { Origin::Thread } else { Origin::Fork });
        // `posix_spawn` gives the child a stack that does not lead back to the caller.
        if !is_thread && self.allowances.allows_birth(self.tree.role(parent)) {
            let stack = stacks::take(&mut self.tree, parent);
            self.tree.may_exec_from(task, stack);
        }
    }

    fn executed(&mut self, task: Task, former: Task, entry: Entry) {
        let Some(mut state) = self.tasks.remove(&former) else { return };
        let Some((Pending::Exec(reading) | Pending::Traced(_, reading), _)) = state.pending.take()
        else {
            return self.tree.gap(Gap::Untracked);
        };
        let asked_for = reading.operation.files().next().map(ToOwned::to_owned);
        let program = running::executable(task).ok().or_else(|| {
            self.tree.gap(Gap::NotDumpable);
            asked_for.clone()
        });
        let program = program.unwrap_or_else(|| "/unknown".into());
        if is_denied_privileges(&program) {
            self.tree.gap(Gap::Privileged(escape(program.as_os_str().as_encoded_bytes())));
        }

        let mut process = Process { descriptors: HashMap::default(), ..state.process.take() };
        process.start_program();
        (state.tid, state.loader) = (process.pids[0], Loader::of(task, &program, entry));
        (state.process, state.sampling) = (Rc::new(process.into()), Sampling::default());
        // A path in /proc is a link to the program, and no script.
        let script = asked_for.filter(|path| *path != program && !path.starts_with("/proc"));
        let files =
            [Some(program), script, state.loader.as_ref().map(|loader| loader.path.clone())];
        self.tasks.insert(task, state);
        self.tree.observe_exec(task, former, reading.operation.call, files);
    }

    fn exited(&mut self, task: Task) {
        self.settle(task);
        self.tasks.remove(&task);
        self.tree.exited(task);
    }

    fn tick(&mut self) {
        self.resolver.forget_directories();
        self.allowances.renew_if_due();
        if self.tree.sink.is_live() {
            self.tree.report_repeats();
        }
        self.tree.sink.idle();
    }

    fn outlived(&mut self, tasks: usize) {
        self.tree.sink.outlived(tasks);
    }
}
