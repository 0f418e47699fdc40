//! The records that the probes put in the ring buffer. Each starts with its [`kind`].

use bytemuck::{Pod, Zeroable};

use crate::maps::Slot;

pub mod kind {
    /// A [`super::Sighting`] of a call after the program's entry point.
    pub const CALL: u32 = 1;
    /// A [`super::Sighting`] of a call before it.
    pub const LOADER_CALL: u32 = 2;
    /// A [`super::Sighting`] of a successful exec.
    pub const EXEC: u32 = 3;
    // The rest are `Lifecycle` records.
    pub const NEW_THREAD: u32 = 4;
    pub const NEW_PROCESS: u32 = 5;
    /// A kernel thread that does io_uring work for its parent.
    pub const NEW_WORKER: u32 = 6;
    pub const RENAME: u32 = 7;
    pub const EXIT: u32 = 8;
    /// A [`super::Declaration`].
    pub const DECLARATION: u32 = 9;
    /// A [`super::Sample`].
    pub const STACK: u32 = 10;
    /// A [`super::Mapping`] made by `mmap`.
    pub const MAPPING: u32 = 11;
    /// A [`super::Mapping`] made by an exec: `address` is that of the executable's first code, and
    /// `offset` is the loader's entry point.
    pub const IMAGE: u32 = 12;
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Lifecycle {
    pub kind: u32,
    pub thread: u32,
    pub parent: u32,
    /// The process's id in its own pid namespace and in tb's.
    pub pids: [u32; 2],
    pub name: [u8; 16],
}

/// A thread made a call to declare its Threadbox promises.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Declaration {
    pub kind: u32,
    pub thread: u32,
    pub word: u64,
    pub label: [u64; 3],
}

/// A process has new code, from the file of an operation that has been described.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Mapping {
    pub kind: u32,
    pub thread: u32,
    pub operation: u64,
    pub address: u64,
    pub length: u64,
    pub offset: u64,
}

/// The most of a stack that is copied.
pub const STACK_BYTES: usize = 16 * 1024;

/// Where a thread was when it did something new. Its stack follows, from `start`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Sample {
    pub kind: u32,
    pub thread: u32,
    /// The process that it forked, or 0 if the sample is for `operation`.
    pub child: u32,
    pub call: u32,
    pub operation: u64,
    pub instruction: u64,
    pub stack_pointer: u64,
    pub frame_pointer: u64,
    pub first_argument: u64,
    pub start: u64,
}

/// A thread did something that it had not done before. If no thread had, a [`Call`] and its text
/// follow.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Sighting {
    pub kind: u32,
    pub thread: u32,
    pub position: u32,
    /// Where repeats will be counted.
    pub slot: u32,
    pub key: u64,
    /// What that slot held until now.
    pub evicted: Slot,
    /// The hash of the call, its outcome and its operands.
    pub operation: u64,
}

/// In place of an errno: the call has not returned.
pub const UNFINISHED: u16 = u16::MAX;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Call {
    pub number: u32,
    pub errno: u16,
    /// 1 if io_uring did the equivalent of this call.
    pub through_ring: u16,
    pub values: [u32; 4],
    /// Each operand, followed by the directory descriptor that its path starts from.
    pub targets: [Target; 4],
}

pub mod form {
    pub const NONE: u8 = 0;
    /// A file, by its `names`.
    pub const FILE: u8 = 1;
    /// A path in `text`, from the directory in `names` or else from the next target.
    pub const PATH: u8 = 2;
    /// The last part of the path in `text`, in the directory in `names`.
    pub const ENTRY: u8 = 3;
    pub const PIPE: u8 = 4;
    pub const SOCKET: u8 = 5;
    /// A `sockaddr` in `text`. A relative socket path starts from `names`.
    pub const ADDRESS: u8 = 6;
}

pub mod role {
    pub const FRESH: u8 = 0;
    pub const SERVER: u8 = 1;
    pub const CLIENT: u8 = 2;
}

/// A range of the text that follows a [`Call`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    pub start: u16,
    pub length: u16,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Target {
    pub form: u8,
    /// 1 to 3 for the stdin, stdout or stderr that the program was started with.
    pub stream: u8,
    pub role: u8,
    pub socket_type: u8,
    pub family: u16,
    pub protocol: u16,
    pub text: Span,
    /// A path's parts, last first, each ending in NUL.
    pub names: Span,
    /// 1 if the target is a descriptor and not a path.
    pub is_descriptor: u32,
    /// 1 if the file is in no directory tree, such as an eventfd or a memfd.
    pub is_detached: u32,
}

/// The most text that one call can carry: its paths and the directories that they start from.
pub const TEXT_CAPACITY: usize = 24 * 1024;
