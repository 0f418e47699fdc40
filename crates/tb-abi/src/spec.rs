//! How to read a syscall's arguments. User space fills one [`Spec`] for each call from its table,
//! so that the probes know no call by name.

use bytemuck::{Pod, Zeroable};

/// Stands for an argument that a call does not have.
pub const NO_ARGUMENT: u8 = 7;

/// Set in a call's number when it was made through the 32-bit ABI.
pub const COMPAT: u32 = 1 << 31;
/// Calls of one ABI that have a [`Spec`]. Higher numbers are recorded without arguments.
pub const CALLS_PER_ABI: usize = 512;
pub const CALL_INDEXES: usize = 2 * CALLS_PER_ABI;

/// Where a call stands in the per-call arrays. Unknown calls share the last place, which no call has.
pub const fn call_index(number: u32) -> usize {
    let plain = (number & !COMPAT) as usize;
    if plain >= CALLS_PER_ABI {
        CALL_INDEXES - 1
    } else {
        plain + (number >> 31) as usize * CALLS_PER_ABI
    }
}

/// How a number that policies depend on is taken from an argument.
pub mod value {
    pub const NONE: u8 = 0;
    /// The argument's low half, masked.
    pub const BITS: u8 = 1;
    /// 1 if the argument is not null.
    pub const PRESENT: u8 = 2;
    /// The first word of the struct that the argument points to, masked.
    pub const POINTED_BITS: u8 = 3;
    /// Whom a process or thread id names: one of [`super::whom`].
    pub const WHOM: u8 = 4;
    /// 1 if the `msghdr` that the argument points to carries descriptors.
    pub const CARRIES_DESCRIPTORS: u8 = 5;
}

pub mod whom {
    pub const ZERO: u32 = 0;
    pub const CALLER: u32 = 1;
    pub const OTHER: u32 = 2;

    pub fn of(id: u32, is_caller: impl FnOnce(u32) -> bool) -> u32 {
        match id {
            0 => ZERO,
            _ if is_caller(id) => CALLER,
            _ => OTHER,
        }
    }
}

/// What a call acts on, and what an operand's two arguments are.
pub mod operand {
    pub const NONE: u8 = 0;
    /// A descriptor.
    pub const DESCRIPTOR: u8 = 1;
    /// A directory descriptor and a path.
    pub const PATH: u8 = 2;
    /// As [`PATH`], for a call that returns the file opened.
    pub const OPENED: u8 = 3;
    /// A socket address and its length.
    pub const ADDRESS: u8 = 4;
    /// As [`ADDRESS`], for a datagram's destination.
    pub const DESTINATION: u8 = 5;
    /// A `msghdr`, for its destination.
    pub const MESSAGE: u8 = 6;
    /// `mmap`'s descriptor, and the flags that say whether it counts.
    pub const MAPPED: u8 = 7;
    /// As [`PATH`], for a call that only looks at the file.
    pub const INSPECTED: u8 = 8;
}

/// What else the recorder must do about a call.
pub mod effect {
    pub const NONE: u8 = 0;
    /// Returns a second time, with 0, in the new task.
    pub const SPAWN: u8 = 1;
    pub const EXEC: u8 = 2;
    pub const DUPLICATE: u8 = 3;
    /// Duplicates for some values of its second argument.
    pub const FCNTL: u8 = 4;
    pub const CLOSE: u8 = 5;
    pub const CLOSE_RANGE: u8 = 6;
    /// Acts on each descriptor of a `pollfd` array.
    pub const POLL: u8 = 7;
    /// Acts on descriptors below its first argument.
    pub const SELECT: u8 = 8;
    /// Acts on each message of an `mmsghdr` array.
    pub const MESSAGES: u8 = 9;
    /// Runs the operations of an io_uring.
    pub const RING: u8 = 10;
    /// Declares Threadbox promises, for one value of its first argument.
    pub const PRCTL: u8 = 11;
    /// May map code, which stacks then pass through.
    pub const MAP: u8 = 12;
    /// Makes a symbolic link, so that a path may lead elsewhere.
    pub const SYMLINK: u8 = 13;
    pub const RENAME: u8 = 14;
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct ValueSpec {
    pub mask: u32,
    pub kind: u8,
    pub argument: u8,
    pub padding: [u8; 2],
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct OperandSpec {
    pub kind: u8,
    pub first: u8,
    pub second: u8,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Spec {
    pub values: [ValueSpec; 3],
    pub operands: [OperandSpec; 2],
    pub effect: u8,
    /// 0 if the call's number and outcome are all that matter.
    pub has_arguments: u8,
}
