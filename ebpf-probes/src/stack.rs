//! Copies a thread's stack for user space to unwind, and tells it where the code is.

use aya_ebpf::helpers::generated::bpf_jiffies64;
use tb_abi::{
    layout::Field,
    maps::Thread,
    wire::{Mapping, STACK_BYTES, Sample, kind},
};

use crate::{
    kernel::{Memory, Registers, Typed, opaque},
    maps::{self, has_spare_room, send},
    scratch::{Scratch, checked_once, mix},
};

const PAGE: usize = 4096;
const PROT_EXEC: u64 = 4;
const MAP_ANONYMOUS: u64 = 0x20;
/// In a period of 256 jiffies, which is a second or less: how many stacks are taken at one place in
/// one thread, and of one operation by the threads of one name.
const BY_PLACE: u64 = 32;
const BY_OPERATION: u64 = 8;

/// Takes one from the allowance of `key`, if any is left.
#[inline(always)]
fn allows(key: u64, most: u64) -> Option<()> {
    let entry = maps::allowance(key)?;
    let used = if (*entry ^ key) >> 8 == 0 { *entry & 0xff } else { 0 };
    (used < most).then(|| *entry = key & !0xff | (used + 1))
}

checked_once! {
    /// Sends the current task's stack, for the operation in `scratch` or else for the birth of `child`.
    fn send_stack(scratch, &mut thread; child: u32) {
        let registers = Registers::of(Typed::current_task());
        let (instruction, stack_pointer): (u64, u64) =
            (registers.saved.get(Field::InstructionPointer), registers.saved.get(Field::StackPointer));
        // SAFETY: the helper has no preconditions.
        let period = unsafe { bpf_jiffies64() } >> 8;
        (!registers.is_compat && has_spare_room()).then_some(())?;
        if child == 0 {
            allows(mix(mix(thread.program ^ period, thread.name), scratch.hash), BY_OPERATION)?;
        }
        let kind_of_call = u64::from(scratch.record.call.errno) << 32 | u64::from(scratch.record.call.values[0]);
        let place = mix(mix(thread.context ^ period, stack_pointer), instruction);
        allows(mix(place, kind_of_call), BY_PLACE)?;

        let operation = scratch.hash;
        let (sample, bytes) = scratch.as_stack();
        *sample = Sample {
            kind: kind::STACK,
            thread: thread.id,
            child,
            call: registers.call().unwrap_or(0),
            operation,
            instruction,
            stack_pointer,
            frame_pointer: registers.saved.get(Field::FramePointer),
            first_argument: registers.saved.get(Field::Native0),
            start: stack_pointer & !(PAGE as u64 - 1),
        };
        let mut size = size_of::<Sample>();
        for (index, page) in bytes.as_chunks_mut::<PAGE>().0.iter_mut().enumerate() {
            if !Memory::User.copy(sample.start + (index * PAGE) as u64, page) {
                break;
            }
            size += PAGE;
        }
        send(sample, opaque(&size).min(size_of::<Sample>() + STACK_BYTES));
    }
}

/// Reports the `mmap` in `scratch`, which succeeded, if it maps code from a file.
#[inline(always)]
pub(crate) fn send_mapping(scratch: &Scratch, thread: &Thread) {
    if scratch.argument(2) & PROT_EXEC != 0 && scratch.argument(3) & MAP_ANONYMOUS == 0 {
        let record = Mapping {
            kind: kind::MAPPING,
            thread: thread.id,
            operation: scratch.hash,
            address: scratch.result,
            length: scratch.argument(1),
            offset: scratch.argument(5),
        };
        send(&record, size_of::<Mapping>());
    }
}

/// Reports where the exec in `scratch` has put the executable and its loader.
#[inline(always)]
pub(crate) fn send_image(task: Typed, scratch: &Scratch, thread: &Thread) {
    let record = Mapping {
        kind: kind::IMAGE,
        thread: thread.id,
        operation: scratch.hash,
        address: task.follow(Field::TaskMm).get(Field::MmCodeStart),
        length: 0,
        offset: thread.loader_entry,
    };
    send(&record, size_of::<Mapping>());
}

/// Sets a thread's name apart from others, but not from those that differ only in their digits.
#[inline(always)]
pub(crate) fn name_hash(words: [u64; 2]) -> u64 {
    const EACH: u64 = u64::MAX / 0xff;
    // Letters have this bit, and digits do not.
    let letters = |word: u64| word & ((word >> 6 & EACH) * 0xff);
    mix(mix(1, letters(words[0])), letters(words[1]))
}
