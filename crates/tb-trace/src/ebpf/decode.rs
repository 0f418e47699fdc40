//! Turns the probes' records into events. It mirrors the probes' two caches, so its own memory is
//! bounded by theirs and by the number of distinct operations.

use bytemuck::{Pod, Zeroable, pod_read_unaligned};
use foldhash::HashMap;
use indexmap::IndexSet;
use tb_abi::{
    maps::{BUCKETS, DESCRIBED, Loss, Progress, Slot, WAYS, described_index},
    spec::CALL_INDEXES,
    threadbox::Word,
    wire::{Declaration, Lifecycle, Mapping, Sample, Sighting, kind},
};
use tb_policy::{
    Gap, Syscall,
    event::{Operation, Origin, Outcome, Phase, SharedOperation, Tally, Target, ThreadId},
    signature::Field,
};
use tb_stack::Space;
use tb_supervisor::Task;

use super::{describe::Description, load::Slots};
use crate::{
    arguments::Naming,
    resolve::{Resolver, with_own_proc},
    tree::{Registers, Tree},
};

/// Whose repeats a slot counts.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Owner {
    key: u64,
    first: u32,
    /// How many of the slot's repeats have been reported.
    reported: u32,
    thread: u32,
    /// An index into the operations, doubled, plus 1 in the loader phase.
    operation: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed(4))]
struct Known {
    hash: u64,
    operation: u32,
}

pub(super) struct Decoder<'a> {
    pub(super) tree: Tree<'a>,
    pub(super) resolver: Resolver,
    pids: HashMap<Task, [u32; 2]>,
    operations: IndexSet<SharedOperation, foldhash::fast::RandomState>,
    /// The latest two, since one CPU can rely on an entry while another replaces it.
    described: Vec<[Known; 2]>,
    owners: Vec<Owner>,
    used_slots: Vec<u32>,
    slots: Slots,
    /// The operations that map code, by their hashes. They outlast `described`, as each is sent once.
    code_maps: HashMap<u64, u32>,
    called: [bool; CALL_INDEXES],
    position: u64,
    has_lost_track: bool,
}

fn split<T: Pod>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (head, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((pod_read_unaligned(head), rest))
}

/// The position nearest to `known` that has the probes' 32 bits.
fn widen(known: u64, low: u32) -> u64 {
    known.saturating_add_signed((low.wrapping_sub(known as u32) as i32).into())
}

impl<'a> Decoder<'a> {
    pub(super) fn new(tree: Tree<'a>, slots: Slots) -> Self {
        Self {
            tree,
            resolver: Resolver::default(),
            pids: HashMap::default(),
            operations: IndexSet::default(),
            described: bytemuck::zeroed_vec(DESCRIBED),
            owners: bytemuck::zeroed_vec(BUCKETS * WAYS),
            used_slots: Vec::new(),
            slots,
            code_maps: HashMap::default(),
            called: [false; CALL_INDEXES],
            position: 0,
            has_lost_track: false,
        }
    }

    pub(super) fn decode(&mut self, record: &[u8]) {
        let decoded = match split(record) {
            Some((kind::CALL | kind::LOADER_CALL | kind::EXEC, _)) => self.sighting(record),
            Some((kind::DECLARATION, _)) => {
                split(record).map(|(Declaration { thread, word, label, .. }, _)| {
                    self.tree.named(thread, Naming::Declaration(Word(word as u32), label));
                })
            }
            // A stack that cannot be placed is no gap in the recording.
            Some((kind::STACK, _)) => self.sample(record).or(Some(())),
            Some((kind::MAPPING | kind::IMAGE, _)) => self.mapping(record).or(Some(())),
            _ => split(record).map(|(record, _)| self.lifecycle(record)),
        };
        self.has_lost_track |= decoded.is_none();
    }

    fn lifecycle(&mut self, Lifecycle { kind, thread: task, parent, pids, name }: Lifecycle) {
        self.pids.insert(task, pids);
        match kind {
            // tb has introduced the threads that were running when it attached.
            kind::NEW_THREAD if self.tree.thread(task).is_some() => {}
            kind::NEW_THREAD => self.tree.spawned(parent, task, Origin::Thread),
            kind::NEW_PROCESS => self.tree.spawned(parent, task, Origin::Fork),
            kind::NEW_WORKER => self.tree.worker_spawned(parent, task),
            kind::RENAME => {
                self.tree.renamed(task, name.split(|&byte| byte == 0).next().unwrap_or(&name))
            }
            _ => {
                self.pids.remove(&task);
                self.tree.exited(task);
            }
        }
    }

    fn intern(&mut self, operation: Operation) -> u32 {
        self.operations.insert_full(operation.into()).0 as u32
    }

    /// The index of an operation that has been described, as `task` did it.
    fn operation_of(&mut self, task: Task, hash: u64) -> Option<u32> {
        let known = self.described[described_index(hash)]
            .into_iter()
            .find(|known| { known.hash } == hash)?;
        let own = self.pids.get(&task).map_or(&[][..], |pids| pids);
        let changed = with_own_proc(&self.operations[known.operation as usize], own);
        Some(changed.map_or(known.operation, |changed| self.intern(changed)))
    }

    fn sample(&mut self, record: &[u8]) -> Option<()> {
        let (sample, bytes): (Sample, _) = split(record)?;
        let Sample {
            thread: task, instruction, stack_pointer, frame_pointer, first_argument, ..
        } = sample;
        let call = Syscall::from_wire(sample.call);
        let registers =
            Registers { call, instruction, stack_pointer, frame_pointer, first_argument };
        let stack = self.tree.locate(task, registers, (bytes, sample.start));
        if sample.child != 0 {
            self.tree.may_exec_from(sample.child, stack);
            return None;
        }
        let index = self.operation_of(task, sample.operation)?;
        self.tree.located(task, self.operations[index as usize].clone(), stack?);
        None
    }

    fn mapping(&mut self, record: &[u8]) -> Option<()> {
        let (Mapping { kind, thread: task, operation, address, length, offset }, _) =
            split(record)?;
        let known = self.code_maps.get(&operation).copied();
        let index = known.or_else(|| self.operation_of(task, operation))?;
        let (operation, mut space) =
            (&self.operations[index as usize], self.tree.space(task)?.borrow_mut());
        let file = operation.files().next()?;
        match (kind, operation.targets.get(2)) {
            (kind::MAPPING, _) => {
                space.as_mut()?.map(file, address..address.checked_add(length)?, offset)
            }
            (_, Some(Target::Path(loader, _))) => {
                *space = Some(Space::of_program((file, address), Some((loader, offset))))
            }
            _ => *space = Some(Space::of_program((file, address), None)),
        }
        None
    }

    fn sighting(&mut self, record: &[u8]) -> Option<()> {
        let (sighting, rest): (Sighting, _) = split(record)?;
        self.position = widen(self.position, sighting.position);
        let cached = described_index(sighting.operation);
        if let Some((call, text)) = split(rest) {
            let description = Description { call, text };
            let operation = match sighting.kind {
                kind::EXEC => description.exec(&mut self.resolver),
                _ => description.operation(&mut self.resolver),
            };
            let maps_code = operation
                .value(Field::Protection)
                .is_some_and(|it| it as i32 & libc::PROT_EXEC != 0);
            let known = Known { hash: sighting.operation, operation: self.intern(operation) };
            self.code_maps.extend(maps_code.then_some((known.hash, known.operation)));
            self.described[cached] = [known, self.described[cached][0]];
        }
        let index = self.operation_of(sighting.thread, sighting.operation)?;
        let operation = &self.operations[index as usize];
        self.called[operation.call.index()] = true;
        if sighting.kind == kind::EXEC {
            self.tree.executed(sighting.thread, sighting.thread, operation, self.position);
            return Some(());
        }

        let owner = Owner {
            key: sighting.key,
            first: sighting.position,
            reported: 0,
            thread: self.tree.thread(sighting.thread)?.0,
            operation: index * 2 + u32::from(sighting.kind == kind::LOADER_CALL),
        };
        self.report(owner, Tally::once(self.position));
        let former = std::mem::replace(self.owners.get_mut(sighting.slot as usize)?, owner);
        if former.key == 0 {
            self.used_slots.push(sighting.slot);
        }
        self.report_repeats(former, sighting.evicted);
        Some(())
    }

    fn report(&mut self, owner: Owner, tally: Tally) {
        let phase = if owner.operation % 2 == 1 { Phase::Loader } else { Phase::Program };
        let operation = self.operations[owner.operation as usize / 2].clone();
        self.tree.performed(ThreadId(owner.thread), phase, operation, tally);
    }

    /// Returns how many of the owner's repeats have then been reported.
    fn report_repeats(&mut self, owner: Owner, slot: Slot) -> u32 {
        if slot.key != owner.key || slot.repeats <= owner.reported {
            return owner.reported;
        }
        let [first, last] = [owner.first, slot.last].map(|low| widen(self.position, low));
        let count = (slot.repeats - owner.reported).into();
        self.report(owner, Tally { count, first, last: last.max(first) });
        slot.repeats
    }

    /// Reports the repeats that the kernel holds.
    pub(super) fn report_counts(&mut self) {
        for used in 0..self.used_slots.len() {
            let index = self.used_slots[used] as usize;
            self.owners[index].reported =
                self.report_repeats(self.owners[index], self.slots.get(index));
        }
    }

    /// Reports the last repeats, and what was lost.
    pub(super) fn finish(mut self, progress: &Progress, skipped_runs: u64) {
        self.report_counts();
        let causes = [
            (Loss::RingFull, Gap::BufferFull),
            (Loss::Unreadable, Gap::Unreadable(Syscall::from_wire(progress.spoiled_call))),
            (Loss::TooLong, Gap::PathTooLong),
            (Loss::Untracked, Gap::Untracked),
        ];
        let lost = causes.into_iter().filter(|(loss, _)| progress.losses[*loss as usize] > 0);
        let mut gaps: Vec<Gap> = lost.map(|(_, gap)| gap).collect();
        if skipped_runs > 0 || (self.has_lost_track && gaps.is_empty()) {
            gaps.push(Gap::Untracked);
        }
        gaps.into_iter().for_each(|gap| self.tree.gap(gap));

        // Calls whose every record was lost, or that have yet to return, go to the first thread.
        let unreported =
            |call: &Syscall| progress.called[call.index()] != 0 && !self.called[call.index()];
        for call in Syscall::all().filter(unreported) {
            let operation = Operation::bare(call, Outcome::Unknown).into();
            self.tree.performed(ThreadId(0), Phase::Program, operation, Tally::once(self.position));
        }
    }
}
