//! Drops repeats, and sends what is new.

use core::mem::offset_of;

use tb_abi::{
    maps::{BUCKETS, Bucket, Slot, Thread, WAYS, phase},
    wire::{Sighting, TEXT_CAPACITY, kind},
};

use crate::{
    kernel::{add, opaque},
    maps::{bucket, described, index_of, send, shared},
    path::spell_place,
    scratch::{Record, Scratch, checked_once, mix},
    stack::send_stack,
};

#[inline(always)]
fn bucket_index(key: u64) -> u32 {
    (key >> 32) as u32 % BUCKETS as u32
}

/// Counts the operation in `scratch` if the thread has done it before, and otherwise sends it.
#[inline(always)]
pub(crate) fn report(scratch: &mut Scratch, thread: &mut Thread) -> Option<()> {
    let (kind, context) = match thread.phase {
        phase::LOADER => (kind::LOADER_CALL, thread.loader_context),
        _ => (kind::CALL, thread.context),
    };
    let key = mix(context, scratch.hash) | 1;
    if let Some(slot) = bucket(bucket_index(key))?.iter_mut().find(|slot| slot.key == key) {
        slot.repeats = slot.repeats.saturating_add(1);
        slot.last = shared()?.progress.position;
        return None;
    }
    let sighting = &mut scratch.record.sighting;
    (sighting.kind, sighting.thread, sighting.key) = (kind, thread.id, key);
    send_and_remember(scratch);
    if scratch.is_spoiled == 0 && thread.phase == phase::PROGRAM && thread.is_worker == 0 {
        send_stack(scratch, thread, 0);
    }
    None
}

#[inline(always)]
fn stalest(bucket: &Bucket) -> usize {
    let mut way = 0;
    let mut oldest = bucket[0].last;
    for (other, slot) in bucket.iter().enumerate().skip(1) {
        if slot.last < oldest {
            (way, oldest) = (other, slot.last);
        }
    }
    way
}

#[inline(always)]
fn send_and_remember(scratch: &mut Scratch) -> Option<()> {
    let key = scratch.record.sighting.key;
    let bucket = bucket(bucket_index(key))?;
    scratch.record.sighting.slot = bucket_index(key) * WAYS as u32 + stalest(bucket) as u32;
    let slot = &mut bucket[opaque(&scratch.record.sighting.slot) as usize % WAYS];
    scratch.record.sighting.evicted = *slot;
    send_sighting(scratch);
    if scratch.is_spoiled == 0 {
        *slot = Slot { key, repeats: 0, last: scratch.record.sighting.position };
    }
    None
}

checked_once! {
    /// Sends the sighting in `scratch`, with its description if user space has not had that.
    /// Leaves `scratch` spoiled if nothing was sent.
    fn send_sighting(scratch) {
        let shared = shared()?;
        shared.progress.called[index_of(scratch.record.call.number)] = 1;
        let operation = scratch.hash;
        scratch.record.sighting.operation = operation;
        scratch.record.sighting.position = add(&mut shared.progress.position, 1);

        let described = described(operation)?;
        let mut size = size_of::<Sighting>();
        if *described != operation {
            for target in 0..4 {
                spell_place(scratch, target);
            }
            size = offset_of!(Record, text) + opaque(&scratch.text_used) as usize;
        }
        let fits = size <= offset_of!(Record, text) + TEXT_CAPACITY;
        if scratch.is_spoiled == 0 && fits && send(&scratch.record, size) {
            // Only now may another CPU leave the description out.
            *described = operation;
        } else {
            scratch.is_spoiled = 1;
        }
    }
}
