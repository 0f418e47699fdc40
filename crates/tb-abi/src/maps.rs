//! The contents of the maps that the probes and user space both touch.

use bytemuck::{Pod, Zeroable};

use crate::spec::{CALL_INDEXES, Spec};

/// Counts the repeats of one operation by one thread.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Slot {
    pub key: u64,
    pub repeats: u32,
    /// The run's position at the latest repeat.
    pub last: u32,
}

pub const WAYS: usize = 4;
/// One cache line of slots. A full bucket evicts its stalest slot, which costs a record and loses
/// nothing.
pub type Bucket = [Slot; WAYS];
pub const BUCKETS: usize = 1 << 16;

/// The size of the cache of operations that user space has been told about in full.
pub const DESCRIBED: usize = 1 << 17;

pub const fn described_index(operation: u64) -> usize {
    (operation >> 32) as usize % DESCRIBED
}

/// A kernel `struct path`.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Place {
    pub mount: u64,
    pub dentry: u64,
}

/// Why something was not recorded.
#[derive(Clone, Copy)]
pub enum Loss {
    RingFull,
    Unreadable,
    TooLong,
    Untracked,
}

/// The calls that the probes name by themselves.
#[derive(Clone, Copy)]
pub enum Named {
    Sigreturn,
    CompatSigreturn,
    Open,
    Read,
    Write,
    Stat,
    MakeDirectory,
    MakeNode,
    Unlink,
    RemoveDirectory,
    Symlink,
    Link,
    Rename,
    SetAttribute,
    Socket,
    Bind,
    Connect,
    Listen,
    Accept,
    Send,
    Receive,
    Shutdown,
}

/// What the probes keep up to date about the whole recording.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Progress {
    /// How many sightings there have been: the run's clock.
    pub position: u32,
    pub last_thread: u32,
    /// Tasks of the tree that have not exited.
    pub live: u32,
    pub lsm_fired: u32,
    /// By [`Loss`].
    pub losses: [u32; 4],
    /// The latest call that could not be read whole.
    pub spoiled_call: u32,
    pub padding: u32,
    /// 1 for each call that was made. It needs no room in the ring, so it cannot be lost.
    pub called: [u8; CALL_INDEXES],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Shared {
    pub progress: Progress,
    /// The dentry of tb's own root directory, at which paths start in any mount namespace.
    pub root: u64,
    /// How often the tree has made a link, or may have moved one. A change to a file by its path is a
    /// repeat only while this is the same.
    pub link_changes: u32,
    /// How many more renames count, as they may put the latest link in its place.
    pub renames_to_count: u32,
    /// The depth of tb's own pid namespace.
    pub pid_level: u32,
    /// The ring's backlog, in bytes, at which user space is woken.
    pub wake_at: u32,
    /// By [`Named`].
    pub numbers: [u32; 24],
    pub specs: [Spec; CALL_INDEXES],
}

pub mod phase {
    /// Not recorded: tb's child before its exec, or a task that is exiting.
    pub const IDLE: u8 = 0;
    pub const LOADER: u8 = 1;
    pub const PROGRAM: u8 = 2;
    /// The first thread of a process that was already running, until the probes have seen it.
    pub const ATTACHED: u8 = 3;
    /// tb itself, until the probes have taken its root and its pid namespace.
    pub const REFERENCE: u8 = 4;
}

/// Set in the number of a thread that was already running. The rest is its id, as tb sees it.
pub const ATTACHED_THREAD: u32 = 1 << 31;

/// Whether a program is still in its loader, given the first word on its stack.
///
/// The loader, and the constructors that it runs, are called from the loader's entry code, whose
/// return address that word is. The executable's own entry code overwrites it. Anything unforeseen
/// ends the phase, so that no call of the program is taken for the loader's.
pub const fn is_called_by_loader(first_word: u64, loader_entry: u64) -> bool {
    const ENTRY_CODE_BYTES: u64 = 128;
    first_word.wrapping_sub(loader_entry) <= ENTRY_CODE_BYTES
}

/// Descriptors below this are followed through `dup` to the standard stream that they copy.
pub const FOLLOWED_DESCRIPTORS: usize = 64;

/// A task's storage. Only tasks of the traced tree have any. It starts as zeroes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Thread {
    /// Sets this thread, under its present name, apart from others.
    pub context: u64,
    /// The context that it began with, or had after its latest exec.
    pub image_context: u64,
    /// Shared by every run of the program, whose loader does the same each time.
    pub loader_context: u64,
    /// What the threads that share a row of the policy have in common.
    pub program: u64,
    pub name: u64,
    pub stack_top: u64,
    pub loader_entry: u64,
    /// The file that the call was made on, noted when the thread went to sleep in it.
    pub blocked_file: u64,
    /// The directories that LSM hooks saw the present call act in.
    pub directories: [Place; 2],
    pub id: u32,
    pub pids: [u32; 2],
    pub tid: u32,
    /// The exec call in progress, noted before the kernel overwrites its number.
    pub exec_call: u32,
    pub phase: u8,
    pub is_named: u8,
    pub is_worker: u8,
    pub is_blocked: u8,
    pub streams: Streams,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Streams {
    /// The files behind descriptors 0 to 2 at exec. The fourth is never used.
    pub files: [u64; 4],
    /// For each descriptor, 1 to 3 if it is a copy of that stream.
    pub origins: [u8; FOLLOWED_DESCRIPTORS],
}
