//! How long what was looked up of a process's descriptors and directories may be kept.

use std::ops::RangeInclusive;

use tb_abi::spec::effect;
use tb_policy::{
    event::Operation,
    signature::{Field, Signature},
};
use tb_supervisor::{Call, Task};

use crate::process::{Process, changes_sharing};

/// Descriptors that a task's latest call may close at any moment.
struct Closing {
    task: Task,
    process: Task,
    numbers: RangeInclusive<u32>,
}

#[derive(Default)]
pub(super) struct Freshness {
    /// What was looked up in another epoch may have another name by now.
    pub(super) epoch: u64,
    /// Some tasks do not share what a process's threads usually do, so each call has its own epoch.
    is_sharing_odd: bool,
    closing: Vec<Closing>,
}

pub(super) fn first_three(call: &Call) -> [u32; 3] {
    [0, 1, 2].map(|index| call.arguments[index] as u32)
}

pub(super) fn numbers_freed_by(call: &Call) -> Option<RangeInclusive<u32>> {
    let [first, second, _] = first_three(call);
    match Signature::of(call.syscall).effect {
        effect::CLOSE => Some(first..=first),
        effect::CLOSE_RANGE => Some(first..=second),
        effect::DUPLICATE if call.syscall.native_name() != "dup" => Some(second..=second),
        _ => None,
    }
}

impl Freshness {
    /// Takes in a call that has been read, and has yet to run.
    pub(super) fn began(&mut self, call: &Call, operation: &Operation) {
        // Those of close_range are its third argument, and no policy depends on them.
        let flags = operation.value(Field::Flags).unwrap_or(call.arguments[2] as u32);
        self.is_sharing_odd |= changes_sharing(call.syscall.native_name(), flags);
        self.epoch += u64::from(self.is_sharing_odd);
    }

    /// Follows a call that closes or replaces descriptors before it runs. Even where its return is
    /// seen, another thread may have been given one of the numbers by then.
    pub(super) fn foresee(&mut self, call: &Call, process: &mut Process) {
        let Some(numbers) = numbers_freed_by(call) else { return };
        let first = *numbers.start() as i32;
        process.follow(Signature::of(call.syscall).effect, first_three(call), first);
        process.descriptors.entry(first).and_modify(|slot| slot.object = None);
        self.closing.push(Closing { task: call.task, process: process.pids[1], numbers });
    }

    pub(super) fn succeeded(&mut self, call: &Call) {
        let moves = Signature::of(call.syscall).effect == effect::RENAME
            || call.syscall.native_name() == "pivot_root";
        self.epoch += u64::from(moves);
    }

    /// The task's latest call is over.
    pub(super) fn settled(&mut self, task: Task) {
        self.closing.retain(|it| it.task != task);
    }

    pub(super) fn may_keep(&self, process: &Process, descriptor: i32) -> bool {
        let mut own = self.closing.iter().filter(|it| it.process == process.pids[1]);
        !own.any(|it| it.numbers.contains(&(descriptor as u32)))
    }
}
