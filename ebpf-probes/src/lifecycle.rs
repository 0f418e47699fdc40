//! The probes that follow the tree: new tasks, their names and their exits.

use aya_ebpf::{macros::btf_tracepoint, programs::BtfTracePointContext};
use tb_abi::{
    layout::Field,
    maps::{ATTACHED_THREAD, Loss, Shared, Thread, phase},
    spec::effect,
    wire::{Declaration, Lifecycle, UNFINISHED, kind},
};

use crate::{
    descriptor::note_standard_streams,
    exec::leave_loader_if_entered,
    kernel::{Memory, Registers, Typed, add, attaches, offset, opaque, read, read_field},
    maps::{self, Probe, THREADS, lose, recorded, send},
    path::start_of_path,
    report::report,
    roll,
    scratch::{Scratch, mix},
    stack::{name_hash, send_stack},
};

const CLONE_THREAD: u64 = 0x1_0000;
const PF_IO_WORKER: u32 = 0x10;

/// How deep in pid namespaces a task is.
#[inline(always)]
fn pid_level(task: Typed) -> u32 {
    read_field(task.get(Field::TaskPid), Field::PidLevel)
}

/// Makes paths and ids relative to the root and the pid namespace of `task`, the current one.
#[inline(always)]
pub(crate) fn take_as_reference(task: Typed, shared: &mut Shared) {
    (shared.root, shared.pid_level) = (start_of_path(b'/').dentry, pid_level(task));
}

/// The current task's state, if it is being recorded. A thread of a process that tb attached to is
/// taken in when it is first seen, since user space can only name a process.
#[inline(always)]
pub(crate) fn current(task: Typed) -> Option<&'static mut Thread> {
    if attaches() && THREADS.get(task).is_none_or(|thread| thread.phase >= phase::ATTACHED) {
        take_in(task);
    }
    let thread = recorded(task);
    if thread.is_none() {
        roll::check(task);
    }
    thread
}

#[inline(always)]
fn take_in(task: Typed) -> Option<()> {
    let leader = THREADS.get(task.follow(Field::TaskLeader))?;
    let shared = maps::shared()?;
    if leader.phase == phase::REFERENCE {
        take_as_reference(task, shared);
        leader.phase = phase::IDLE;
    }
    if leader.id & ATTACHED_THREAD == 0 {
        return None;
    }
    let Some(thread) = THREADS.create(task) else {
        lose(Loss::Untracked);
        return None;
    };
    roll::enter(task);
    let pids = opaque(&leader.pids);
    note_ids(task, thread, shared.pid_level, true);
    (thread.id, thread.pids) = (thread.pids[1] | ATTACHED_THREAD, pids);
    thread.image_context = mix(0, thread.id.into());
    thread.context = thread.image_context;
    thread.name = thread.context;
    // User space has given it the name that it has now.
    (thread.phase, thread.is_named) = (phase::PROGRAM, 1);
    note_standard_streams(&mut thread.streams);
    add(&mut shared.progress.live, 1);
    announce(kind::NEW_THREAD, thread, leader.id);
    None
}

/// Notes a task's ids as the task itself sees them, and as tb does from `tb_level`.
#[inline(always)]
pub(crate) fn note_ids(task: Typed, thread: &mut Thread, tb_level: u32, is_process: bool) {
    let numbers = task.address(Field::TaskPid) + offset(Field::PidNumbers);
    let id_at = |level: u32| read(numbers + u64::from(level) * offset(Field::PidNumberSize));
    thread.tid = id_at(pid_level(task));
    if is_process {
        thread.pids = [thread.tid, id_at(tb_level)];
    }
}

#[inline(always)]
fn record(kind: u32, thread: &Thread, parent: u32) -> Lifecycle {
    Lifecycle { kind, thread: thread.id, parent, pids: thread.pids, name: [0; 16] }
}

#[inline(always)]
pub(crate) fn announce(kind: u32, thread: &Thread, parent: u32) {
    send(&record(kind, thread, parent), size_of::<Lifecycle>());
}

/// Unlike `sched_process_fork`, this also fires for io_uring's workers.
#[btf_tracepoint(function = "task_newtask")]
fn task_newtask(context: BtfTracePointContext) {
    task_started(Typed(context.arg::<*const u8>(0).cast_mut()), context.arg(1));
}

#[inline(always)]
fn task_started(task: Typed, clone_flags: u64) -> Option<()> {
    let parent = current(Typed::current_task())?;
    let shared = maps::shared()?;
    let Some(thread) = THREADS.create(task) else {
        lose(Loss::Untracked);
        return None;
    };
    add(&mut shared.progress.live, 1);
    roll::enter(task);
    thread.id = add(&mut shared.progress.last_thread, 1);
    thread.image_context = mix(0, thread.id.into());
    thread.context = thread.image_context;
    thread.phase = phase::PROGRAM;
    thread.pids = parent.pids;
    (thread.program, thread.name) = (parent.program, 1);
    thread.streams = parent.streams;
    thread.is_worker = u8::from(task.get::<u32>(Field::TaskFlags) & PF_IO_WORKER != 0);
    let is_process = clone_flags & CLONE_THREAD == 0;
    note_ids(task, thread, shared.pid_level, is_process);
    let kind = match (thread.is_worker != 0, is_process) {
        (true, _) => kind::NEW_WORKER,
        (_, true) => kind::NEW_PROCESS,
        _ => kind::NEW_THREAD,
    };
    announce(kind, thread, parent.id);
    if kind == kind::NEW_PROCESS {
        // An exec is seen only when its caller's stack is gone, so this one stands in.
        let scratch = maps::scratch(Probe::Fork)?;
        send_stack(scratch, parent, thread.id);
    }
    None
}

#[btf_tracepoint(function = "task_rename")]
fn task_rename(context: BtfTracePointContext) {
    task_renamed(Typed(context.arg::<*const u8>(0).cast_mut()), context.arg(1));
}

#[inline(always)]
fn task_renamed(task: Typed, name: u64) -> Option<()> {
    current(Typed::current_task());
    let thread = THREADS.get(task).filter(|thread| thread.is_worker == 0)?;
    if let Some(number) = Registers::of(Typed::current_task()).unfinished_call()
        && maps::spec(number)?.effect == effect::EXEC
    {
        // The kernel is naming the task after its new program, which is no name of the thread's.
        thread.exec_call = number;
        return None;
    }
    if thread.phase == phase::IDLE {
        return None;
    }
    let mut record = record(kind::RENAME, thread, 0);
    Memory::Kernel.copy_string(name, &mut record.name);
    send(&record, size_of::<Lifecycle>());
    // What came before the first name belongs to that name. A later name starts afresh.
    let [first, second]: [u64; 2] = bytemuck::cast(record.name);
    thread.name = name_hash([first, second]);
    if thread.is_named != 0 {
        thread.context = mix(mix(thread.image_context, first), second);
    }
    thread.is_named = 1;
    None
}

/// Passes a Threadbox declaration on. Its label covers only what follows, so the thread starts afresh.
#[inline(always)]
pub(crate) fn declared(scratch: &Scratch, thread: &mut Thread) {
    let (word, label) = (scratch.argument(1), [2, 3, 4].map(|index| scratch.argument(index)));
    let record = Declaration { kind: kind::DECLARATION, thread: thread.id, word, label };
    send(&record, size_of::<Declaration>());
    thread.name = mix(mix(mix(thread.name, label[0]), label[1]), label[2]);
    thread.image_context = mix(thread.image_context, word);
    thread.context = thread.image_context;
}

#[btf_tracepoint(function = "sched_process_exit")]
fn sched_process_exit(_context: BtfTracePointContext) {
    task_exits(Typed::current_task());
}

#[inline(always)]
fn task_exits(task: Typed) -> Option<()> {
    let thread = current(task)?;
    let registers = Registers::of(task);
    if let Some(number) = registers.unfinished_call()
        && thread.is_worker == 0
        && let Some(scratch) = maps::scratch(Probe::Exit)
    {
        leave_loader_if_entered(task, thread, registers);
        scratch.begin(number, UNFINISHED);
        report(scratch, thread);
    }
    roll::id_of(task).and_then(roll::strike);
    thread.phase = phase::IDLE;
    announce(kind::EXIT, thread, 0);
    // The record comes first, so that user space has it by the time that it sees no task alive.
    add(&mut maps::shared()?.progress.live, u32::MAX);
    None
}
