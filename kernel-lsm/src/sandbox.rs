//! Each thread's sandbox: declaring it, checking against it, and its end.

use aya_ebpf::{
    bindings::BPF_F_MMAPABLE,
    btf_maps::Array,
    helpers::generated::{bpf_get_current_pid_tgid, bpf_send_signal},
    macros::{btf_map, btf_tracepoint},
    programs::BtfTracePointContext,
};
use ebpf_common::{
    kernel::{Registers, Typed, add, storage_may_miss},
    storage::{TaskStorage, entry},
};
use tb_abi::{
    promise::{Action, Promises},
    threadbox::{LOG_ENTRIES, LogEntry, LsmState, Sandbox, Word, answer},
};

pub(crate) const EPERM: i32 = 1;
const SIGKILL: u32 = 9;
const MAPPED: usize = BPF_F_MMAPABLE as usize;
/// The kernel's limit on thread ids, in pages of them.
const PAGE: usize = 4096;
const PAGES: usize = 1024;
const IS_MIRRORED: u8 = 1 << 7;

#[btf_map]
static SANDBOXES: TaskStorage<Sandbox> = TaskStorage::new();
#[btf_map]
static STATE: Array<LsmState, 1, MAPPED> = Array::new();
#[btf_map]
static LOG: Array<LogEntry, LOG_ENTRIES, MAPPED> = Array::new();
/// Each sandboxed thread's promises again, by id, for kernels on which a look-up in task storage
/// can miss under contention. A sandbox must hold even then.
#[btf_map]
static MIRROR: Array<[u8; PAGE], PAGES> = Array::new();

#[inline(always)]
pub(crate) fn state() -> Option<&'static mut LsmState> {
    entry(STATE.get_ptr_mut(0))
}

/// The ids of the current process and thread.
#[inline(always)]
pub(crate) fn ids() -> (u32, u32) {
    // SAFETY: the helper has no preconditions.
    let both = unsafe { bpf_get_current_pid_tgid() };
    ((both >> 32) as u32, both as u32)
}

#[inline(always)]
fn mirror(thread: u32) -> Option<&'static mut u8> {
    let page = storage_may_miss().then(|| entry(MIRROR.get_ptr_mut(thread / PAGE as u32)))??;
    Some(&mut page[thread as usize % PAGE])
}

/// The current thread's sandbox. An enum's unused bytes would be registers that the verifier
/// refuses to read.
pub(crate) struct Current {
    /// Missing when only the mirror answered.
    stored: Option<&'static mut Sandbox>,
    promises: Promises,
    complains: bool,
}

#[inline(always)]
pub(crate) fn current() -> Option<Current> {
    let stored = SANDBOXES.get(Typed::current_task());
    let (is_declared, promises, complains) = match &stored {
        Some(sandbox) => (sandbox.is_declared, sandbox.promises, sandbox.complains != 0),
        None => {
            let mirrored = *mirror(ids().1)?;
            (mirrored, mirrored & Promises::ALL.0, false)
        }
    };
    (is_declared != 0).then_some(Current { stored, promises: Promises(promises), complains })
}

#[inline(always)]
fn log(sandbox: Option<&Sandbox>, promises: u8, was_killed: bool) -> Option<()> {
    let sequence = add(&mut state()?.logged, 1);
    let line = entry(LOG.get_ptr_mut(sequence % LOG_ENTRIES as u32))?;
    line.process = ids().0;
    line.call = Registers::of(Typed::current_task()).call().unwrap_or(u32::MAX);
    (line.promises, line.was_killed) = (promises, was_killed.into());
    match sandbox {
        Some(sandbox) => line.label = sandbox.label,
        None => line.label.0[0][0] = 0,
    }
    let step = sequence.wrapping_sub(line.sequence);
    add(&mut line.sequence, step);
    None
}

impl Current {
    #[inline(always)]
    pub(crate) fn lacks(&self, action: Action) -> bool {
        !self.complains && !self.promises.contains(action.needs())
    }

    /// Returns the hook's verdict.
    #[inline(always)]
    pub(crate) fn check(self, action: Action) -> i32 {
        let needs = action.needs();
        if self.lacks(action) {
            log(self.stored.as_deref(), needs.without(self.promises).0, true);
            // SAFETY: the helper has no preconditions.
            unsafe { bpf_send_signal(SIGKILL) };
            return -EPERM;
        }
        if let Some(sandbox) = self.stored.filter(|_| self.complains)
            && needs.0 & !sandbox.logged != 0
        {
            log(Some(sandbox), needs.0 & !sandbox.logged, false);
            sandbox.logged |= needs.0;
        }
        0
    }
}

/// Takes a declaration, or a part of its label, and returns the errno that answers it.
#[inline(always)]
pub(crate) fn declare(word: Word, label: [u64; 3]) -> Option<i32> {
    let state = state()?;
    if current().is_some() {
        return Some(answer::ALREADY_DECLARED);
    }
    // It is counted before the check, so that unloading sees either the count or a refusal.
    add(&mut state.threads, 1);
    let is_closed = add(&mut state.is_closed, 0) != 0;
    let sandbox = if is_closed { None } else { SANDBOXES.create(Typed::current_task()) };
    if word.continues() || sandbox.is_none() {
        add(&mut state.threads, u32::MAX);
    }
    let Some(sandbox) = sandbox else { return (!is_closed).then_some(answer::TRY_AGAIN) };
    sandbox.label.0[word.part()] = label;
    if !word.continues() {
        (sandbox.promises, sandbox.complains, sandbox.is_declared) =
            (word.promises().0, word.complains().into(), 1);
        if let Some(mirrored) = mirror(ids().1) {
            *mirrored =
                IS_MIRRORED | if word.complains() { Promises::ALL.0 } else { sandbox.promises };
        }
    }
    Some(answer::LSM)
}

#[btf_tracepoint(function = "sched_process_exit")]
fn sched_process_exit(_context: BtfTracePointContext) {
    if let Some((sandbox, state)) = current().zip(state()) {
        // What the kernel does to close the task's files is not the thread's doing.
        if let Some(sandbox) = sandbox.stored {
            sandbox.is_declared = 0;
        }
        mirror(ids().1).into_iter().for_each(|mirrored| *mirrored = 0);
        add(&mut state.threads, u32::MAX);
    }
}

/// A thread that is not the first takes the process's id when it execs.
#[btf_tracepoint(function = "sched_process_exec")]
fn sched_process_exec(context: BtfTracePointContext) {
    if let Some(former) = mirror(context.arg(1)) {
        let mirrored = core::mem::take(former);
        mirror(ids().1).into_iter().for_each(|now| *now = mirrored);
    }
}
