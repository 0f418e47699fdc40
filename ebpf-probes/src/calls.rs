//! The probes that see calls: when one returns, and when a thread sleeps in one.

use aya_ebpf::{macros::btf_tracepoint, programs::BtfTracePointContext};
use tb_abi::{
    layout::Field,
    maps::{Named, Thread},
    spec::{COMPAT, effect, operand},
    threadbox::OPTION,
    wire::UNFINISHED,
};

use crate::{
    arguments::note_arguments,
    descriptor::{follow_streams, note_descriptor},
    exec::leave_loader_if_entered,
    kernel::{Registers, Step, Typed, add, opaque, read_user, repeat},
    lifecycle::{current, declared},
    maps::{self, Probe, index_of, recorded},
    report::report,
    scratch::{Scratch, checked_once},
    stack::send_mapping,
};

const MAX_ERRNO: i64 = 4095;
const ENOSYS: i64 = 38;
const SIGSYS_BIT: u64 = 1 << 30;
const TASK_INTERRUPTIBLE: u32 = 1;
const RENAMES_AFTER_LINK: u32 = 16;
const MMSGHDR_SIZE: u64 = 64;
/// The most turns that the kernel lets a loop take; no process may have as many descriptors open.
const MAX_ITEMS: u64 = 1 << 23;

#[btf_tracepoint(function = "sys_exit")]
fn sys_exit(context: BtfTracePointContext) {
    let task = Typed::current_task();
    if let Some(thread) = current(task) {
        let registers = Registers::new(task, Typed(context.arg::<*const u8>(0).cast_mut()));
        call_returned(task, thread, registers, context.arg(1));
        thread.is_blocked = 0;
        thread.blocked_file = 0;
        thread.directories[0].mount = 0;
        thread.directories[1].mount = 0;
    }
}

#[inline(always)]
fn call_returned(
    task: Typed,
    thread: &mut Thread,
    registers: Registers,
    mut result: i64,
) -> Option<()> {
    let number = match registers.call() {
        Some(number) => number,
        None if registers.holds_enosys() => return None,
        // Returning from a signal handler restores every register, and erases the call's number.
        None => {
            result = 0;
            let call = if registers.is_compat { Named::CompatSigreturn } else { Named::Sigreturn };
            maps::shared()?.numbers[call as usize]
        }
    };
    // A seccomp filter that traps or kills leaves the call's number where its result would be.
    if result == i64::from(number & !COMPAT)
        && task.get::<u64>(Field::TaskPending) & SIGSYS_BIT != 0
    {
        result = -ENOSYS;
    }
    let spec = maps::spec(number)?;
    if result == 0 && matches!(spec.effect, effect::SPAWN | effect::EXEC) {
        return None;
    }
    leave_loader_if_entered(task, thread, registers);

    let scratch = maps::scratch(Probe::Return)?;
    scratch.begin(number, if (-MAX_ERRNO..0).contains(&result) { -result as u16 } else { 0 });
    if spec.has_arguments != 0 {
        (scratch.spec, scratch.result) = (*spec, result as u64);
        registers.copy_arguments(&mut scratch.arguments);
        if matches!(spec.effect, effect::POLL | effect::SELECT | effect::MESSAGES) {
            report_each_item(scratch, thread);
            return None;
        }
        note_arguments::<false>(scratch, thread);
        if spec.effect == effect::MAP && scratch.succeeded() {
            report_mapping(scratch, thread);
            return None;
        }
        if matches!(spec.effect, effect::SYMLINK | effect::RENAME) && scratch.succeeded() {
            report_link_change(scratch, thread);
            return None;
        }
        if spec.effect != effect::NONE && scratch.succeeded() {
            follow_streams(scratch, thread);
        }
        if spec.effect == effect::PRCTL && scratch.argument(0) as u32 == OPTION {
            report_item(scratch, thread);
            declared(scratch, thread);
            return None;
        }
    }
    report(scratch, thread)
}

checked_once! {
    fn report_item(scratch, &mut thread) {
        report(scratch, thread);
        scratch.begin(scratch.record.call.number, scratch.record.call.errno);
    }
}

checked_once! {
    fn report_link_change(scratch, &mut thread) {
        report_item(scratch, thread);
        let shared = maps::shared()?;
        shared.renames_to_count = match scratch.spec.effect {
            effect::SYMLINK => RENAMES_AFTER_LINK,
            _ => opaque(&shared.renames_to_count).checked_sub(1)?,
        };
        add(&mut shared.link_changes, 1);
    }
}

checked_once! {
    fn report_mapping(scratch, &mut thread) {
        let operation = scratch.hash;
        report_item(scratch, thread);
        scratch.hash = operation;
        send_mapping(scratch, thread);
    }
}

checked_once! {
    /// Reports the item at `index` of a call that acts on a list.
    fn report_list_item(scratch, &mut thread; index: u32) {
        match scratch.spec.effect {
            effect::POLL => {
                let descriptor = read_user(scratch.arguments[0] + u64::from(index) * 8)?;
                note_descriptor(scratch, thread, 2, descriptor);
            }
            effect::SELECT => {
                // The kernel has overwritten the sets, so any descriptor in range may have been in one.
                note_descriptor(scratch, thread, 2, index);
            }
            _ => {
                note_arguments::<false>(scratch, thread);
                scratch.arguments[1] += MMSGHDR_SIZE;
            }
        }
        report_item(scratch, thread);
    }
}

/// Reports a call that acts on a list, once for each item.
#[inline(always)]
fn report_each_item(scratch: &mut Scratch, thread: &mut Thread) {
    extern "C" fn step(index: u32, state: &mut &mut (&mut Scratch, &mut Thread)) -> Step {
        report_list_item(state.0, state.1, index);
        Step::Again
    }

    let count = match scratch.spec.effect {
        effect::MESSAGES if scratch.succeeded() => scratch.result.max(1),
        effect::MESSAGES => 1,
        list => {
            // The call counts even if its list is empty.
            report_item(scratch, thread);
            let files = Typed::current_task().follow(Field::TaskFiles);
            let open_at_most = files.follow(Field::FilesTable).get::<u32>(Field::TableSize);
            match list {
                effect::POLL => scratch.arguments[1],
                _ => (scratch.arguments[0] as u32).min(open_at_most).into(),
            }
        }
    };
    repeat(count.min(MAX_ITEMS) as u32, &mut (scratch, thread), step);
}

/// Records a call that may not return for long, or ever, while its descriptor is still the one
/// that it was made on.
#[btf_tracepoint(function = "sched_switch")]
fn sched_switch(context: BtfTracePointContext) {
    if context.arg::<u32>(3) & TASK_INTERRUPTIBLE != 0 {
        thread_sleeps(Typed::current_task());
    }
}

#[inline(always)]
fn thread_sleeps(task: Typed) -> Option<()> {
    let thread = recorded(task).filter(|thread| thread.is_blocked == 0 && thread.is_worker == 0)?;
    let registers = Registers::of(task);
    let number = registers.unfinished_call()?;
    thread.is_blocked = 1;
    let spec = maps::spec(number)?;
    if matches!(spec.operands[0].kind, operand::PATH | operand::INSPECTED | operand::OPENED) {
        // What it needs depends on its path and its outcome.
        maps::shared()?.progress.called[index_of(number)] = 1;
        return None;
    }
    leave_loader_if_entered(task, thread, registers);

    let scratch = maps::scratch(Probe::Sleep)?;
    scratch.begin(number, UNFINISHED);
    if spec.has_arguments != 0 {
        scratch.spec = *spec;
        registers.copy_arguments(&mut scratch.arguments);
        note_arguments::<true>(scratch, thread);
    }
    report(scratch, thread)
}
