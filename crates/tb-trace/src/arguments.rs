//! Reads a call by its [`Signature`], for the sources that do so in user space.

use std::path::{Path, PathBuf};

use tb_abi::{
    spec::{effect, whom},
    threadbox::{OPTION, Word},
};
use tb_policy::{
    FIRST_EPHEMERAL_PORT, Syscall,
    event::{Address, Descriptor, Object, Operation, Outcome, Role, Target},
    signature::{Field, Operand, Signature, Source, Usage},
};

use crate::{address, resolve::Resolver};

const THREAD_NAME_BYTES: usize = 15;

/// A call's arguments, by position. `None` means that one cannot be read.
pub(crate) trait Arguments {
    fn number(&mut self, index: u8) -> Option<u32>;
    /// All 64 bits.
    fn word(&mut self, index: u8) -> Option<u64>;
    fn is_present(&mut self, index: u8) -> Option<bool>;
    /// The flags at the start of the struct that an argument points to.
    fn pointed_bits(&mut self, index: u8) -> Option<u32>;
    /// A null pointer reads as empty.
    fn string(&mut self, index: u8) -> Option<Vec<u8>>;
    /// The first bytes of a buffer whose length is the next argument.
    fn buffer(&mut self, index: u8, limit: usize) -> Option<Vec<u8>>;
    /// A `sockaddr`, which is empty if there is none.
    fn address(&mut self, pointer: u8, length: u8) -> Option<Vec<u8>>;
    /// The address of one message of a list, and whether it carries descriptors.
    fn message(&mut self, index: u8, item: usize) -> Option<(Vec<u8>, bool)>;
    fn message_count(&mut self) -> usize;
    /// What is behind a descriptor, if it is open.
    fn descriptor(&mut self, index: u8) -> Option<Descriptor>;
    /// The descriptors of a `poll`, or those in range of a `select`.
    fn watched(&mut self, effect: u8) -> Vec<Descriptor>;
    /// The caller's root or working directory.
    fn start(&mut self, is_absolute: bool) -> Option<PathBuf>;
    fn is_caller(&mut self, id: u32) -> bool;
}

/// What one call does. Its outcome is yet to be filled in.
pub(crate) struct Reading {
    pub(crate) operation: Operation,
    /// One for each further item of a call that acts on a list.
    pub(crate) items: Vec<Operation>,
    /// The contents of the symbolic link that it makes.
    pub(crate) link_text: Vec<u8>,
    /// False if an argument could not be read.
    pub(crate) is_whole: bool,
    /// False if one of its numbers could not.
    pub(crate) has_values: bool,
    pub(crate) stack: Option<tb_policy::evidence::Stack>,
}

struct Reader<'a, A> {
    arguments: &'a mut A,
    resolver: &'a mut Resolver,
    call: Syscall,
    link_text: Vec<u8>,
    has_targets: bool,
    has_values: bool,
}

impl<A: Arguments> Reader<'_, A> {
    fn value(&mut self, source: Source, item: usize) -> Option<u32> {
        Some(match source {
            Source::Bits(index, mask) => self.arguments.number(index)? & mask,
            Source::Present(index) => self.arguments.is_present(index)?.into(),
            Source::PointedBits(index, mask) => self.arguments.pointed_bits(index)? & mask,
            Source::Whom(index) => {
                whom::of(self.arguments.number(index)?, |id| self.arguments.is_caller(id))
            }
            Source::CarriesDescriptors(index) => self.arguments.message(index, item)?.1.into(),
        })
    }

    fn descriptor(&mut self, index: u8) -> Target {
        let Some(mut descriptor) = self.arguments.descriptor(index) else { return Target::None };
        if let (Object::Socket(socket), Some(role)) =
            (&mut descriptor.object, role_given_by(self.call))
        {
            *socket = socket.used_as(role);
        }
        Target::Descriptor(descriptor)
    }

    fn path(&mut self, directory: Option<u8>, text: &[u8], follow: bool) -> Option<Target> {
        let is_absolute = text.starts_with(b"/");
        let index = match directory.filter(|_| !is_absolute) {
            Some(index) if self.arguments.number(index)? != libc::AT_FDCWD as u32 => index,
            _ => {
                let start = self.arguments.start(is_absolute)?;
                return Some(Target::Path(self.resolver.resolve(&start, text, follow), None));
            }
        };
        if text.is_empty() {
            return Some(self.descriptor(index));
        }
        let directory = self.arguments.descriptor(index)?;
        Some(Target::Path(self.resolver.resolve(directory.file()?, text, follow), Some(directory)))
    }

    fn address(&mut self, bytes: &[u8], is_destination: bool) -> Target {
        let follow = self.call.native_name() != "bind";
        let resolve = |text: &[u8]| {
            let start = self.arguments.start(text.starts_with(b"/")).unwrap_or_else(|| "/".into());
            self.resolver.resolve(&start, text, follow)
        };
        match address::parse(bytes, resolve) {
            // A server's datagrams go to a new port each time.
            Some(Address::Internet(to)) if is_destination && to.port() >= FIRST_EPHEMERAL_PORT => {
                Target::Address(Address::Family(u16::from_ne_bytes([bytes[0], bytes[1]])))
            }
            address => address.map_or(Target::None, Target::Address),
        }
    }

    fn target(&mut self, operand: Operand, flags: u32, item: usize) -> Option<Target> {
        Some(match operand {
            Operand::Mapped { .. } if flags & libc::MAP_ANONYMOUS as u32 != 0 => Target::None,
            Operand::Descriptor(index) | Operand::Mapped { descriptor: index, .. } => {
                self.descriptor(index)
            }
            Operand::Path { path, usage: Usage::LinkText, .. } => {
                self.link_text = self.arguments.string(path)?;
                Target::None
            }
            Operand::Path { directory, path, follow, .. } => {
                let text = self.arguments.string(path)?;
                self.path(directory, &text, follow.applies(flags))?
            }
            Operand::Address { pointer, length } | Operand::Destination { pointer, length } => {
                let bytes = self.arguments.address(pointer, length)?;
                self.address(&bytes, matches!(operand, Operand::Destination { .. }))
            }
            Operand::Message(index) => {
                let (bytes, _) = self.arguments.message(index, item)?;
                self.address(&bytes, true)
            }
        })
    }

    fn operation(&mut self, signature: &Signature, item: usize) -> Operation {
        let mut operation = Operation::bare(self.call, Outcome::Unknown);
        for (index, &(_, source)) in signature.values.iter().enumerate() {
            let value = self.value(source, item);
            self.has_values &= value.is_some();
            operation.values[index] = value.unwrap_or(0);
        }
        let flags = operation.value(Field::Flags).unwrap_or(0);
        for &operand in signature.operands {
            let target = self.target(operand, flags, item);
            self.has_targets &= target.is_some();
            operation.targets.push(target.unwrap_or(Target::None));
        }
        operation
    }
}

/// What a call makes of a TCP socket.
pub(crate) fn role_given_by(call: Syscall) -> Option<Role> {
    match call.native_name() {
        "connect" => Some(Role::Client),
        "listen" | "accept" | "accept4" => Some(Role::Server),
        _ => None,
    }
}

pub(crate) fn read(
    call: Syscall,
    arguments: &mut impl Arguments,
    resolver: &mut Resolver,
) -> Reading {
    let signature = Signature::of(call);
    let mut reader = Reader {
        arguments,
        resolver,
        call,
        link_text: Vec::new(),
        has_targets: true,
        has_values: true,
    };
    let operation = reader.operation(signature, 0);
    let items = match signature.effect {
        effect::POLL | effect::SELECT => {
            let item = |watched| Operation {
                targets: vec![Target::None, Target::Descriptor(watched)],
                ..operation.clone()
            };
            reader.arguments.watched(signature.effect).into_iter().map(item).collect()
        }
        effect::MESSAGES => (1..reader.arguments.message_count())
            .map(|item| reader.operation(signature, item))
            .collect(),
        _ => Vec::new(),
    };
    let Reader { link_text, has_targets, has_values, .. } = reader;
    Reading {
        operation,
        items,
        link_text,
        is_whole: has_targets && has_values,
        has_values,
        stack: None,
    }
}

impl Reading {
    /// Makes the path of a successful open that of the file which it opened.
    pub(crate) fn opened(&mut self, object: &Object) {
        match (self.operation.targets.first_mut(), object) {
            (Some(Target::Path(path, _)), Object::File(file)) => file.clone_into(path),
            (Some(target), _) => *target = Target::None,
            (None, _) => {}
        }
    }

    pub(crate) fn opens(&self) -> bool {
        let first = Signature::of(self.operation.call).operands.first();
        matches!(first, Some(Operand::Path { usage: Usage::Open | Usage::Overwrite, .. }))
    }
}

pub(crate) enum Naming {
    /// With the thread's id, if it is not the caller.
    Name(Option<u32>, Vec<u8>),
    /// A Threadbox declaration, or a part of one.
    Declaration(Word, [u64; 3]),
}

/// What an operation does to the name of a thread.
pub(crate) fn naming(operation: &Operation, arguments: &mut impl Arguments) -> Option<Naming> {
    if operation.name() == "prctl" && operation.values[0] == OPTION {
        return Some(Naming::Declaration(
            Word(arguments.number(1)?),
            [arguments.word(2)?, arguments.word(3)?, arguments.word(4)?],
        ));
    }
    if matches!(operation.outcome, Outcome::Failed(_)) {
        return None;
    }
    let (thread, mut name) = match operation.name() {
        "prctl" if operation.values[0] == libc::PR_SET_NAME as u32 => (None, arguments.string(1)?),
        "write" => {
            let is_comm = |file: &&Path| {
                file.as_os_str().as_encoded_bytes().ends_with(b"/comm") && file.starts_with("/proc")
            };
            let owner = operation.descriptor(0)?.file().filter(is_comm)?.parent()?.file_name()?;
            (owner.to_str()?.parse().ok(), arguments.buffer(1, THREAD_NAME_BYTES)?)
        }
        _ => return None,
    };
    name.truncate(
        name.iter().position(|&byte| byte == 0).unwrap_or(usize::MAX).min(THREAD_NAME_BYTES),
    );
    Some(Naming::Name(thread, name))
}
