//! The probes' maps.

use core::ptr;

use aya_ebpf::{
    bindings::{
        BPF_F_MMAPABLE, BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP, BPF_RB_RING_SIZE,
    },
    btf_maps::{Array, PerCpuArray, RingBuf},
    helpers::generated as helpers,
    macros::btf_map,
};
use ebpf_common::storage::{TaskStorage, entry};
use tb_abi::{
    maps::{BUCKETS, Bucket, DESCRIBED, Loss, Shared, Thread, described_index, phase},
    spec::{CALL_INDEXES, Spec, call_index},
    wire::STACK_BYTES,
};

use crate::{
    kernel::{Typed, add},
    scratch::Scratch,
};

const ALLOWANCE_COUNT: usize = 1 << 13;
const MAPPED: usize = BPF_F_MMAPABLE as usize;

#[btf_map]
pub(crate) static THREADS: TaskStorage<Thread> = TaskStorage::new();
/// LSM hooks can be preempted by themselves, so their scratch space cannot be the CPU's.
#[btf_map]
pub(crate) static HOOK_SCRATCH: TaskStorage<Scratch> = TaskStorage::new();
#[btf_map]
static SCRATCH: PerCpuArray<Scratch, 5> = PerCpuArray::new();
#[btf_map]
static SHARED: Array<Shared, 1, MAPPED> = Array::new();
#[btf_map]
static SEEN: Array<Bucket, BUCKETS, MAPPED> = Array::new();
#[btf_map]
static OPERATIONS: Array<u64, DESCRIBED> = Array::new();
/// How many stacks have been taken lately, in the low byte of each key.
#[btf_map]
static ALLOWANCES: Array<u64, ALLOWANCE_COUNT> = Array::new();
/// The loader sets the size.
#[btf_map]
static RECORDS: RingBuf<u8, 4096> = RingBuf::new();

/// One tracepoint can fire while another's probe is preempted, so each has its own scratch space.
pub(crate) enum Probe {
    Return,
    Sleep,
    Exec,
    Exit,
    Fork,
}

#[inline(always)]
pub(crate) fn scratch(probe: Probe) -> Option<&'static mut Scratch> {
    entry(SCRATCH.get_ptr_mut(probe as u32))
}

#[inline(always)]
pub(crate) fn shared() -> Option<&'static mut Shared> {
    entry(SHARED.get_ptr_mut(0))
}

#[inline(always)]
pub(crate) fn bucket(index: u32) -> Option<&'static mut Bucket> {
    entry(SEEN.get_ptr_mut(index))
}

#[inline(always)]
pub(crate) fn described(operation: u64) -> Option<&'static mut u64> {
    entry(OPERATIONS.get_ptr_mut(described_index(operation) as u32))
}

#[inline(always)]
pub(crate) fn allowance(key: u64) -> Option<&'static mut u64> {
    entry(ALLOWANCES.get_ptr_mut((key >> 32) as u32 % ALLOWANCE_COUNT as u32))
}

/// Whether a stack can go in the ring and leave half of it for the records that must not be lost.
#[inline(always)]
pub(crate) fn has_spare_room() -> bool {
    let ring = ptr::from_ref(&RECORDS).cast_mut().cast();
    // SAFETY: `ring` is a ring buffer.
    let query = |what: u32| unsafe { helpers::bpf_ringbuf_query(ring, what.into()) };
    query(BPF_RB_AVAIL_DATA) + 2 * STACK_BYTES as u64 <= query(BPF_RB_RING_SIZE) / 2
}

/// The state of `task`, if it is being recorded.
#[inline(always)]
pub(crate) fn recorded(task: Typed) -> Option<&'static mut Thread> {
    THREADS.get(task).filter(|thread| matches!(thread.phase, phase::LOADER | phase::PROGRAM))
}

#[inline(always)]
pub(crate) fn index_of(number: u32) -> usize {
    core::hint::black_box(call_index(number)) % CALL_INDEXES
}

#[inline(always)]
pub(crate) fn spec(number: u32) -> Option<&'static Spec> {
    Some(&shared()?.specs[index_of(number)])
}

#[inline(always)]
pub(crate) fn lose(loss: Loss) {
    if let Some(shared) = shared() {
        add(&mut shared.progress.losses[loss as usize], 1);
    }
}

/// Puts the first `size` bytes of `record` in the ring. Waking user space costs more than a
/// record, so it polls, and is woken only for a backlog.
#[inline(always)]
pub(crate) fn send<T>(record: &T, size: usize) -> bool {
    let ring = ptr::from_ref(&RECORDS).cast_mut().cast();
    let wake_at = shared().map_or(0, |shared| shared.wake_at);
    // SAFETY: `ring` is a ring buffer, and the verifier checks `size` against `record`.
    let sent = 0
        == unsafe {
            let backlog = helpers::bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA.into());
            // Not plain `size + 16`, after which Linux 6.12 forgets the bounds of `size`.
            let crosses_mark = u64::from(wake_at).wrapping_sub(backlog) <= (size as u64 | 15) + 16;
            let flags = if crosses_mark { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
            let record = ptr::from_ref(record).cast_mut().cast();
            helpers::bpf_ringbuf_output(ring, record, size as u64, flags.into())
        };
    if !sent {
        lose(Loss::RingFull);
    }
    sent
}
