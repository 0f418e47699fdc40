//! How a thread declares its promises, and what the LSM keeps.
//!
//! A thread calls `prctl(OPTION, word, label…)`. Whoever enforces answers with a private errno, so
//! the thread knows who heard it; a kernel on its own answers EINVAL. The label is in registers,
//! where seccomp and strace can see it too.

use bytemuck::{Pod, Zeroable};

use crate::{promise::Promises, spec::CALL_INDEXES};

/// "TBOX".
pub const OPTION: u32 = 0x5442_4f58;

/// The errnos that answer a declaration.
pub mod answer {
    pub const LSM: i32 = 3001;
    /// A supervisor enforces it, but may not see the use of sockets that are already open.
    pub const SUPERVISOR: i32 = 3002;
    /// `tb run` enforces it.
    pub const TB: i32 = 3003;
    /// tb launched the program to learn from it, so nothing is to be enforced.
    pub const LEARNING: i32 = 3004;
    pub const ALREADY_DECLARED: i32 = 3005;
    pub const TRY_AGAIN: i32 = 3006;
}

/// The bytes of a label that one call carries.
pub const LABEL_PART: usize = 24;
pub const LABEL_PARTS: usize = 4;
pub const MAX_LABEL: usize = LABEL_PART * LABEL_PARTS;

/// What `tb watch` calls the library's supervisor, and a thread while it starts that.
pub const MACHINERY: &str = "(threadbox library)";

/// A declaration's second argument.
#[derive(Clone, Copy, PartialEq)]
pub struct Word(pub u32);

impl Word {
    const COMPLAIN: u32 = 1 << 8;
    const CONTINUES: u32 = 1 << 9;
    const PART: u32 = 10;
    /// It declares nothing, and only asks who would answer.
    pub const ASKING: Self = Self(Self::CONTINUES);
    /// The same, and tells a recorder that what follows, up to the next word, starts a supervisor.
    pub const SETTING_UP: Self = Self(Self::CONTINUES | 1 << 12);

    /// One that `continues` only carries a part of the label.
    pub const fn new(promises: Promises, complain: bool, part: usize, continues: bool) -> Self {
        let flags = complain as u32 * Self::COMPLAIN + continues as u32 * Self::CONTINUES;
        Self(promises.0 as u32 | flags | (part as u32) << Self::PART)
    }

    pub const fn promises(self) -> Promises {
        Promises(self.0 as u8 & Promises::ALL.0)
    }

    pub const fn complains(self) -> bool {
        self.0 & Self::COMPLAIN != 0
    }

    pub const fn continues(self) -> bool {
        self.0 & Self::CONTINUES != 0
    }

    pub const fn part(self) -> usize {
        (self.0 >> Self::PART) as usize % LABEL_PARTS
    }
}

/// A label, padded with zeroes.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Label(pub [[u64; 3]; LABEL_PARTS]);

impl Label {
    pub fn bytes(&self) -> &[u8] {
        let all = bytemuck::bytes_of(self);
        &all[..all.iter().position(|&byte| byte == 0).unwrap_or(MAX_LABEL)]
    }
}

/// A sandboxed task's storage.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Sandbox {
    pub label: Label,
    pub is_declared: u8,
    pub promises: u8,
    pub complains: u8,
    /// The promises whose use has been logged.
    pub logged: u8,
    pub padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LogEntry {
    /// Written last: how many entries there have been, with this one.
    pub sequence: u32,
    pub process: u32,
    pub call: u32,
    /// The promises that were lacking, or in complain mode first used.
    pub promises: u8,
    pub was_killed: u8,
    pub padding: u16,
    pub label: Label,
}

pub const LOG_ENTRIES: usize = 4096;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LsmState {
    /// Sandboxed threads that are alive.
    pub threads: u32,
    /// While it is set, no thread may declare.
    pub is_closed: u32,
    pub logged: u32,
    pub padding: u32,
    /// 1 for each call that no promise allows, which hooks then know by its number.
    pub forbidden: [u8; CALL_INDEXES],
}
