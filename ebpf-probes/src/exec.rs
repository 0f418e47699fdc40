//! Exec, and the loader phase that follows it.

use core::{ffi::c_void, ptr};

use aya_ebpf::{
    helpers::generated::bpf_find_vma, macros::btf_tracepoint, programs::BtfTracePointContext,
};
use tb_abi::{
    layout::Field,
    maps::{Thread, is_called_by_loader, phase},
    wire::kind,
};

use crate::{
    descriptor::note_standard_streams,
    kernel::{Memory, Registers, Typed, opaque, read_user},
    lifecycle::{announce, note_ids, take_as_reference},
    maps::{self, Probe, THREADS},
    path::{note_file, note_path, place_of_file, start_of_path},
    report::send_sighting,
    roll,
    scratch::{Scratch, mix},
    stack::send_image,
};

#[inline(always)]
fn runs_in_executable(task: Typed, registers: Registers) -> bool {
    let mm = task.follow(Field::TaskMm);
    let code = mm.get::<u64>(Field::MmCodeStart)..mm.get(Field::MmCodeEnd);
    code.contains(&registers.saved.get(Field::InstructionPointer))
}

/// Ends the loader phase once the executable's entry point has been reached.
#[inline(always)]
pub(crate) fn leave_loader_if_entered(task: Typed, thread: &mut Thread, registers: Registers) {
    if thread.phase == phase::LOADER {
        let caller = read_user::<u64>(thread.stack_top - 8).unwrap_or(0);
        if !is_called_by_loader(caller, thread.loader_entry) || runs_in_executable(task, registers)
        {
            thread.phase = phase::PROGRAM;
        }
    }
}

#[btf_tracepoint(function = "sched_process_exec")]
fn sched_process_exec(context: BtfTracePointContext) {
    program_replaced(
        Typed::current_task(),
        context.arg(1),
        Typed(context.arg::<*const u8>(2).cast_mut()),
    );
}

#[inline(always)]
fn program_replaced(task: Typed, former_id: u32, exec: Typed) -> Option<()> {
    let Some(thread) = THREADS.get(task) else { return roll::check(task) };
    roll::strike(former_id);
    let shared = maps::shared()?;
    if thread.phase == phase::IDLE {
        // This is tb's child, which still has tb's root and pid namespace.
        take_as_reference(task, shared);
        note_ids(task, thread, shared.pid_level, true);
        announce(kind::NEW_PROCESS, thread, thread.id);
    }
    // A thread that is not the first takes the process's id when it execs.
    thread.tid = thread.pids[0];

    let registers = Registers::of(task);
    let is_static = runs_in_executable(task, registers);
    thread.phase = if is_static { phase::PROGRAM } else { phase::LOADER };
    thread.stack_top = task.follow(Field::TaskMm).get(Field::MmStackTop);
    thread.loader_entry = registers.saved.get(Field::InstructionPointer);
    thread.is_named = 0;
    roll::enter(task);
    note_standard_streams(&mut thread.streams);

    let scratch = maps::scratch(Probe::Exec)?;
    scratch.begin(thread.exec_call, 0);
    note_file(scratch, 0, place_of_file(exec.get(Field::ExecFile)));
    thread.loader_context = opaque(&scratch.hash);
    (thread.program, thread.name) = (thread.loader_context, 0);
    note_script(scratch, exec);
    if !is_static {
        note_loader(scratch, task, thread.loader_entry);
    }
    (scratch.record.sighting.kind, scratch.record.sighting.thread) = (kind::EXEC, thread.id);
    send_sighting(scratch);
    send_image(task, scratch, thread);
    thread.image_context = mix(1, scratch.record.sighting.position.into());
    thread.context = thread.image_context;
    None
}

/// Makes the second target the `#!` script that was asked for, if there is one.
#[inline(always)]
fn note_script(scratch: &mut Scratch, exec: Typed) -> Option<()> {
    let name: u64 = exec.get(Field::ExecName);
    if name != exec.get::<u64>(Field::ExecInterpreter) {
        let (length, first_byte) = scratch.read_string(Memory::Kernel, name)?;
        note_path(scratch, 1, length, start_of_path(first_byte));
    }
    None
}

/// Makes the third target the dynamic loader, which is the file mapped at `entry`.
#[inline(always)]
fn note_loader(scratch: &mut Scratch, task: Typed, entry: u64) {
    extern "C" fn found(_task: *mut u8, mapping: *mut u8, scratch: &mut &mut Scratch) -> i64 {
        scratch.result = Typed(mapping).get(Field::VmaFile);
        0
    }

    let mut scratch = scratch;
    // SAFETY: the helper passes its fourth argument on to `found`, and only during this call.
    let status = unsafe {
        let state = ptr::from_mut(&mut scratch).cast();
        bpf_find_vma(task.0.cast(), entry, found as *mut c_void, state, 0)
    };
    match status {
        0 => note_file(scratch, 2, place_of_file(opaque(&scratch.result))),
        _ => scratch.unreadable(),
    }
}
