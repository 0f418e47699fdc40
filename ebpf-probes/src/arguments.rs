//! Reads a call's arguments as its [`tb_abi::spec::Spec`] says.

use tb_abi::{
    maps::Thread,
    spec::{NO_ARGUMENT, operand, value, whom},
    wire::form,
};

use crate::{
    address::{IS_DESTINATION, Message, note_address},
    descriptor::{file_at, note_descriptor},
    kernel::{Memory, opaque, read_user},
    maps::shared,
    path::{hash_place, note_file, note_path, place_of_file, start_of_path},
    scratch::{Scratch, checked_once},
};

const AT_FDCWD: u32 = -100i32 as u32;
const MAP_ANONYMOUS: u64 = 0x20;

#[inline(always)]
fn pointed_to<T: bytemuck::Pod>(scratch: &mut Scratch, address: u64) -> Option<T> {
    let value = read_user(address);
    if value.is_none() {
        scratch.unreadable();
    }
    value
}

checked_once! {
    fn note_derived_value(scratch, &mut thread; index: u32) {
        let spec = *scratch.spec.values.get(index as usize)?;
        let argument = scratch.argument(spec.argument);
        let value = match spec.kind {
            value::PRESENT => u32::from(argument != 0),
            value::POINTED_BITS => pointed_to::<u32>(scratch, argument)? & spec.mask,
            value::WHOM => whom::of(argument as u32, |id| id == thread.pids[0] || id == thread.tid),
            value::CARRIES_DESCRIPTORS if scratch.succeeded() => {
                pointed_to::<Message>(scratch, argument)?.carries_descriptors().into()
            }
            _ => 0,
        };
        scratch.set_value(index as usize, value);
    }
}

checked_once! {
    /// Reads the operand at `index`, which is a path.
    fn note_path_operand(scratch, &mut thread; index: u32) {
        let spec = scratch.spec.operands[index as usize % 2];
        let target = index * 2;
        let directory = match spec.first {
            NO_ARGUMENT => AT_FDCWD,
            argument => scratch.argument(argument) as u32,
        };
        let opened = match spec.kind {
            operand::OPENED if scratch.succeeded() => file_at(scratch.result as u32),
            _ => 0,
        };
        if opened != 0 {
            note_file(scratch, target, place_of_file(opened));
            if directory == AT_FDCWD {
                return None;
            }
        }

        let (length, first_byte) = match scratch.argument(spec.second) {
            0 => (0, 0),
            address => scratch.read_string(Memory::User, address)?,
        };
        let uses_directory = directory != AT_FDCWD && first_byte != b'/';
        if uses_directory {
            // With no path, the call is on the descriptor itself.
            note_descriptor(scratch, thread, target + u32::from(length != 0), directory);
        }
        if opened != 0 || (uses_directory && length == 0) {
            return None;
        }

        // Programs look at paths too often for each look to be new again.
        if spec.kind != operand::INSPECTED && scratch.succeeded() {
            scratch.mix(shared()?.link_changes.into());
        }
        let seen_by_hook = opaque(&thread.directories[index as usize % 2]);
        if seen_by_hook.mount != 0 {
            note_path(scratch, target, length, seen_by_hook);
            scratch.target(target).form = form::ENTRY;
            scratch.mix(form::ENTRY.into());
        } else if uses_directory {
            scratch.keep_text(target, length);
            scratch.target(target).form = form::PATH;
            hash_place(scratch, target + 1);
        } else {
            note_path(scratch, target, length, start_of_path(first_byte));
        }
    }
}

#[inline(always)]
fn note_operand<const ASLEEP: bool>(scratch: &mut Scratch, thread: &mut Thread, index: u32) {
    let spec = scratch.spec.operands[index as usize % 2];
    let (first, second) = (scratch.argument(spec.first), scratch.argument(spec.second));
    match spec.kind {
        operand::MAPPED if second & MAP_ANONYMOUS != 0 => {}
        operand::DESCRIPTOR | operand::MAPPED => {
            note_descriptor(scratch, thread, index * 2, first as u32);
        }
        _ if ASLEEP => {}
        operand::PATH | operand::INSPECTED | operand::OPENED => {
            note_path_operand(scratch, thread, index)
        }
        operand::ADDRESS => note_address(scratch, first, second as u32, 0),
        operand::DESTINATION => note_address(scratch, first, second as u32, IS_DESTINATION),
        operand::MESSAGE => {
            if let Some(message) = pointed_to::<Message>(scratch, first) {
                note_address(scratch, message.name, message.name_length, IS_DESTINATION);
            }
        }
        _ => {}
    }
}

/// Reads the values and operands of the call that was begun. Of a call that is `ASLEEP`, only
/// what can change before it returns is read: its descriptors.
#[inline(always)]
pub(crate) fn note_arguments<const ASLEEP: bool>(scratch: &mut Scratch, thread: &mut Thread) {
    for index in 0..3 {
        let spec = scratch.spec.values[index];
        match spec.kind {
            value::NONE => break,
            value::BITS => {
                scratch.set_value(index, scratch.argument(spec.argument) as u32 & spec.mask)
            }
            _ => note_derived_value(scratch, thread, index as u32),
        }
    }
    note_operand::<ASLEEP>(scratch, thread, 0);
    note_operand::<ASLEEP>(scratch, thread, 1);
}
