//! Paths: telling them apart cheaply, and spelling out the new ones.

use bytemuck::{Pod, Zeroable};
use tb_abi::{
    layout::Field,
    maps::{Loss, Place},
    wire::{Span, TEXT_CAPACITY, form},
};

use crate::{
    kernel::{Memory, Step, Typed, offset, opaque, read, read_field, repeat, repeat_rarely},
    maps::shared,
    scratch::{STRIDE, Scratch, checked_once, mix},
};

const NAME_MAX: usize = 255;
/// Each part takes two bytes or more, so the text is full before this many steps.
const MAX_STEPS: u32 = TEXT_CAPACITY as u32;

/// Neighbouring fields of `struct dentry`, fetched in one read. The loader checks their order.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Dentry {
    pub(crate) parent: u64,
    pub(crate) name_hash: u64,
    pub(crate) name: u64,
    pub(crate) inode: u64,
}

impl Dentry {
    #[inline(always)]
    pub(crate) fn at(address: u64) -> Self {
        read_field(address, Field::DentryParent)
    }
}

/// The directory that a path starts from when it has no descriptor.
#[inline(always)]
pub(crate) fn start_of_path(first_byte: u8) -> Place {
    let fs = Typed::current_task().follow(Field::TaskFs);
    let (root, cwd) = (fs.place(Field::FsRoot), fs.place(Field::FsCwd));
    if first_byte == b'/' { root } else { cwd }
}

checked_once! {
    /// Hashes the way from a target's place up to the root of its file system. That tells paths
    /// apart, renamed directories included, without reading a name.
    fn hash_place(scratch; target: u32) {
        #[inline(always)]
        extern "C" fn climb(_: u32, scratch: &mut &mut Scratch) -> Step {
            let (mut here, mut hash) = (scratch.cursor.dentry, scratch.hash);
            let mut next = Step::Again;
            for _ in 0..STRIDE {
                let dentry = Dentry::at(here);
                hash = mix(hash, dentry.name_hash ^ dentry.inode);
                if dentry.parent == here {
                    next = Step::Done;
                    break;
                }
                here = dentry.parent;
            }
            (scratch.cursor.dentry, scratch.hash) = (here, hash);
            next
        }

        let place = opaque(scratch.place(target));
        scratch.mix(place.mount);
        if place.dentry != shared()?.root {
            scratch.mix(place.dentry);
            scratch.cursor = place;
            repeat_rarely(MAX_STEPS, scratch, climb);
        }
    }
}

/// Makes a target the file at `place`.
#[inline(always)]
pub(crate) fn note_file(scratch: &mut Scratch, target: u32, place: Place) {
    scratch.target(target).form = form::FILE;
    *scratch.place(target) = place;
    hash_place(scratch, target);
}

/// Makes a target the string that was just read, taken from the directory at `start`.
#[inline(always)]
pub(crate) fn note_path(scratch: &mut Scratch, target: u32, length: u32, start: Place) {
    scratch.keep_text(target, length);
    note_file(scratch, target, start);
    scratch.target(target).form = form::PATH;
}

/// Left in the cursor's mount when a walk ends at a file that is in no directory tree.
const DETACHED: u64 = 0;

extern "C" fn spell_part(_: u32, scratch: &mut &mut Scratch) -> Step {
    let here = opaque(&scratch.cursor);
    if shared().is_none_or(|shared| shared.root == here.dentry) {
        return Step::Done;
    }
    let mount = here.mount.wrapping_sub(offset(Field::MountPublic));
    if here.dentry == read_field::<u64>(mount, Field::MountRoot) {
        let parent: u64 = read_field(mount, Field::MountParent);
        scratch.cursor = Place {
            mount: parent + offset(Field::MountPublic),
            dentry: read_field(mount, Field::MountPoint),
        };
        return if parent == mount { Step::Done } else { Step::Again };
    }

    let dentry = Dentry::at(here.dentry);
    let Some(text) = scratch.free_text() else { return Step::Done };
    let Some(length) = Memory::Kernel.copy_string(dentry.name, &mut text[..=NAME_MAX]) else {
        scratch.spoil(Loss::Unreadable);
        return Step::Done;
    };
    scratch.text_used += length;
    scratch.cursor.dentry = dentry.parent;
    if dentry.parent == here.dentry {
        scratch.cursor.mount = DETACHED;
        return Step::Done;
    }
    Step::Again
}

checked_once! {
    /// Appends the names on the way from a target's place up to tb's root.
    fn spell_place(scratch; target: u32) {
        scratch.cursor = *scratch.place(target);
        if scratch.cursor.mount != 0 {
            let start = scratch.text_used;
            repeat(MAX_STEPS, scratch, spell_part);
            let names = Span { start: start as u16, length: (scratch.text_used - start) as u16 };
            let is_detached = u32::from(scratch.cursor.mount == DETACHED);
            let target = scratch.target(target);
            (target.names, target.is_detached) = (names, is_detached);
        }
    }
}

#[inline(always)]
pub(crate) fn place_of_file(file: u64) -> Place {
    read(file + offset(Field::FilePath))
}
