//! A roll of the recorded tasks, for kernels on which a look-up in task storage can miss. A miss
//! would otherwise look like somebody else's task, and leave a silent gap.

use aya_ebpf::{btf_maps::Array, macros::btf_map};
use ebpf_common::storage::entry;
use tb_abi::{layout::Field, maps::Loss};

use crate::{
    kernel::{Typed, offset, read, storage_may_miss},
    maps::lose,
};

const PLACES: usize = 1 << 16;

#[btf_map]
static ROLL: Array<u32, PLACES> = Array::new();

#[inline(always)]
fn place(id: u32) -> Option<&'static mut u32> {
    entry(ROLL.get_ptr_mut(id % PLACES as u32))
}

#[inline(always)]
pub(crate) fn id_of(task: Typed) -> Option<u32> {
    storage_may_miss().then(|| read(task.address(Field::TaskPid) + offset(Field::PidNumbers)))
}

#[inline(always)]
pub(crate) fn enter(task: Typed) -> Option<()> {
    let id = id_of(task)?;
    *place(id)? = id;
    None
}

#[inline(always)]
pub(crate) fn strike(id: u32) -> Option<()> {
    *place(id).filter(|held| **held == id)? = 0;
    None
}

/// Counts a loss if `task`, which was not found, should have been.
#[inline(always)]
pub(crate) fn check(task: Typed) -> Option<()> {
    let id = id_of(task).filter(|&id| id != 0)?;
    (*place(id)? == id).then(|| lose(Loss::Untracked))
}
