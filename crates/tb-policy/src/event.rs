//! What a recorder yields, whatever its source.
//!
//! Saved traces hold these types by position, so new fields need a new trace version, and new
//! variants go last.

use std::{
    hash::{BuildHasher, Hash, Hasher},
    net::SocketAddr,
    ops::Deref,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use tb_abi::spec::whom;

use crate::{
    Gap, Syscall, Variables,
    evidence::Stack,
    raw_path,
    signature::{Field, Operand, Signature, Source, Usage},
};

/// One thread, in one program, under one name. Ids count up from 0 in a recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ThreadId(pub u32);

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Where the program was started.
    Began(Variables),
    Started {
        thread: ThreadId,
        origin: Origin,
    },
    /// The thread's first name, which also covers what it has done so far.
    Named {
        thread: ThreadId,
        name: Vec<u8>,
    },
    /// A thread did something. Repeats may be counted in later events, even after it has ended.
    Performed {
        thread: ThreadId,
        phase: Phase,
        operation: SharedOperation,
        tally: Tally,
    },
    /// Where the thread was when it did something that has been reported.
    Located {
        thread: ThreadId,
        operation: SharedOperation,
        stack: Stack,
    },
    Ended {
        thread: ThreadId,
    },
    /// The thread has declared Threadbox promises, as the bits of [`tb_abi::promise::Promises`],
    /// and is known by `label`. It has done nothing yet.
    Labelled {
        thread: ThreadId,
        label: Vec<u8>,
        promises: u8,
        complains: bool,
    },
    /// Something that could change the policy was not recorded.
    Gap(Gap),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    /// The first thread of the program that tb was asked to record.
    Launch(#[serde(with = "raw_path")] PathBuf),
    /// The first thread of a program that the tree ran.
    Exec(#[serde(with = "raw_path")] PathBuf),
    Thread(ThreadId),
    /// The first thread of a child that was forked.
    Fork(ThreadId),
    /// The same thread as that one, which has been given another name.
    Rename(ThreadId),
    /// The first thread of a program that was already running.
    Attach {
        #[serde(with = "raw_path")]
        program: PathBuf,
        is_root: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Phase {
    /// Before the executable's entry point.
    Loader,
    Program,
}

/// How often something happened, and when. The clock ticks whenever a thread does something new.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub count: u64,
    pub first: u64,
    pub last: u64,
}

impl Tally {
    pub const fn once(position: u64) -> Self {
        Self { count: 1, first: position, last: position }
    }

    pub fn add(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.first = self.first.min(other.first);
        self.last = self.last.max(other.last);
    }
}

/// A call, less whatever no policy depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Operation {
    pub call: Syscall,
    pub outcome: Outcome,
    /// In the order of the call's [`Signature`].
    pub values: [u32; 3],
    /// In the order of the call's [`Signature`]. A successful exec has its executable, its `#!`
    /// script and its dynamic loader; `poll` and `select` have one watched descriptor, second.
    pub targets: Vec<Target>,
    /// The call was not made, but an io_uring did the same.
    pub through_ring: bool,
}

/// An operation that is cheap to copy, hash and compare, as many events may name it.
#[derive(Clone, Debug, Eq)]
pub struct SharedOperation {
    hash: u64,
    operation: Arc<Operation>,
}

impl From<Operation> for SharedOperation {
    fn from(mut operation: Operation) -> Self {
        operation.targets.shrink_to_fit();
        let hash = foldhash::quality::FixedState::default().hash_one(&operation);
        Self { hash, operation: Arc::new(operation) }
    }
}

impl Deref for SharedOperation {
    type Target = Operation;

    fn deref(&self) -> &Operation {
        &self.operation
    }
}

impl Hash for SharedOperation {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.hash);
    }
}

impl PartialEq for SharedOperation {
    fn eq(&self, other: &Self) -> bool {
        self.hash == other.hash && self.operation == other.operation
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Outcome {
    Succeeded,
    Failed(u16),
    /// The call has not returned, or no policy depends on how it did.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    None,
    Descriptor(Descriptor),
    /// A resolved path, and the directory descriptor that it was looked up from.
    Path(#[serde(with = "raw_path")] PathBuf, Option<Descriptor>),
    Address(Address),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Descriptor {
    /// Which of the standard streams that the program started with this is, or is a copy of.
    pub stream: Option<Stream>,
    pub object: Object,
}

// Resolved paths have one spelling, so their bytes are hashed, which is far faster than their parts.
impl Hash for Target {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        match self {
            Self::None => {}
            Self::Descriptor(descriptor) => descriptor.hash(hasher),
            Self::Path(path, directory) => (path.as_os_str(), directory).hash(hasher),
            Self::Address(address) => address.hash(hasher),
        }
    }
}

impl Hash for Object {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        match self {
            Self::File(path) => path.as_os_str().hash(hasher),
            Self::Pipe => {}
            Self::Socket(socket) => socket.hash(hasher),
            Self::Anonymous(kind) => kind.hash(hasher),
        }
    }
}

impl Descriptor {
    pub fn file(&self) -> Option<&Path> {
        if let Object::File(path) = &self.object { Some(path) } else { None }
    }

    fn file_mut(&mut self) -> Option<&mut PathBuf> {
        if let Object::File(path) = &mut self.object { Some(path) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Stream {
    Stdin,
    Stdout,
    Stderr,
}

impl Stream {
    pub const ALL: [Self; 3] = [Self::Stdin, Self::Stdout, Self::Stderr];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Stdin => "stdin",
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Object {
    File(#[serde(with = "raw_path")] PathBuf),
    Pipe,
    Socket(Socket),
    /// Something in no directory, by its kind: `eventfd`, `eventpoll`, `memfd` and so on.
    Anonymous(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Socket {
    pub family: u16,
    pub kind: u8,
    pub role: Role,
}

impl Socket {
    pub fn used_as(self, role: Role) -> Self {
        let is_internet = [libc::AF_INET, libc::AF_INET6].contains(&self.family.into());
        if is_internet && i32::from(self.kind) == libc::SOCK_STREAM {
            Self { role, ..self }
        } else {
            self
        }
    }
}

/// What a TCP socket is being used as. Other sockets are always `Fresh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Role {
    Fresh,
    /// A listener, or a connection that one accepted.
    Server,
    Client,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Address {
    Internet(SocketAddr),
    Unix(#[serde(with = "raw_path")] PathBuf),
    Abstract(Vec<u8>),
    /// Only the family is known, or matters.
    Family(u16),
}

impl Operation {
    /// A call with no arguments that matter.
    pub fn bare(call: Syscall, outcome: Outcome) -> Self {
        Self { call, outcome, values: [0; 3], targets: Vec::new(), through_ring: false }
    }

    /// As much of a call as its registers tell. `is_caller` is asked about a process or thread id.
    pub fn from_registers(
        call: Syscall,
        registers: [u64; 6],
        is_caller: impl Fn(u32) -> bool,
    ) -> Self {
        let mut operation = Self::bare(call, Outcome::Unknown);
        let register = |index: u8| registers[usize::from(index)];
        for (value, &(_, source)) in operation.values.iter_mut().zip(Signature::of(call).values) {
            *value = match source {
                Source::Bits(index, mask) => register(index) as u32 & mask,
                Source::Present(index) => (register(index) != 0).into(),
                Source::Whom(index) => whom::of(register(index) as u32, &is_caller),
                Source::PointedBits(..) | Source::CarriesDescriptors(_) => 0,
            };
        }
        operation
    }

    pub fn name(&self) -> &'static str {
        self.call.native_name()
    }

    pub fn succeeded(&self) -> bool {
        self.outcome == Outcome::Succeeded
    }

    pub fn value(&self, field: Field) -> Option<u32> {
        Signature::of(self.call).position_of(field).map(|position| self.values[position])
    }

    /// What is recorded of the argument at a position.
    pub fn argument(&self, position: u8) -> Option<u32> {
        let is_its = |(_, source): &(Field, Source)| match *source {
            Source::Bits(index, _) | Source::PointedBits(index, _) | Source::Present(index) => {
                index == position
            }
            Source::Whom(_) | Source::CarriesDescriptors(_) => false,
        };
        Signature::of(self.call).values.iter().position(is_its).map(|found| self.values[found])
    }

    /// The descriptor that the operand at `index` is, or was looked up from.
    pub fn descriptor(&self, index: usize) -> Option<&Descriptor> {
        match self.targets.get(index)? {
            Target::Descriptor(descriptor) | Target::Path(_, Some(descriptor)) => Some(descriptor),
            _ => None,
        }
    }

    pub fn socket(&self, index: usize) -> Option<Socket> {
        match self.descriptor(index)?.object {
            Object::Socket(socket) => Some(socket),
            _ => None,
        }
    }

    pub fn address(&self) -> Option<&Address> {
        match self.targets.get(1)? {
            Target::Address(address) => Some(address),
            _ => None,
        }
    }

    /// The address family of the socket that the call makes or acts on.
    pub fn family(&self) -> Option<u16> {
        let made = self.value(Field::Family).map(|family| family as u16);
        made.or_else(|| Some(self.socket(0)?.family))
    }

    /// The path of every file that the call involves, by name or by descriptor.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        let each = self.targets.iter().map(|target| match target {
            Target::Path(path, directory) => {
                [Some(&**path), directory.as_ref().and_then(Descriptor::file)]
            }
            Target::Descriptor(descriptor) => [descriptor.file(), None],
            _ => [None, None],
        });
        each.flatten().flatten()
    }

    pub fn files_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let each = self.targets.iter_mut().map(|target| match target {
            Target::Path(path, directory) => {
                [Some(path), directory.as_mut().and_then(Descriptor::file_mut)]
            }
            Target::Descriptor(descriptor) => [descriptor.file_mut(), None],
            _ => [None, None],
        });
        each.flatten().flatten()
    }

    /// Each path that the call names, with what it does to it.
    pub fn paths(&self) -> impl Iterator<Item = (&Path, Usage)> {
        let operands = Signature::of(self.call).operands;
        self.targets.iter().enumerate().filter_map(move |(index, target)| {
            match (target, operands.get(index).or(operands.first())?) {
                (Target::Path(path, _), Operand::Path { usage, .. }) => Some((&**path, *usage)),
                _ => None,
            }
        })
    }
}
