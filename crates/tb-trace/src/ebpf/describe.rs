//! Turns the probes' description of a call into an [`Operation`].

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::PathBuf};

use tb_abi::wire::{self, Call, Span, UNFINISHED, form, role};
use tb_policy::{
    Syscall,
    event::{Descriptor, Object, Operation, Outcome, Role, Socket, Stream, Target},
    signature::{Field, Operand, Signature, Usage},
};

use crate::{address, process::anonymous, resolve::Resolver};

pub(super) struct Description<'a> {
    pub(super) call: Call,
    pub(super) text: &'a [u8],
}

impl Description<'_> {
    fn bytes(&self, span: Span) -> &[u8] {
        let start = usize::from(span.start);
        self.text.get(start..start + usize::from(span.length)).unwrap_or_default()
    }

    fn names(&self, target: &wire::Target) -> impl Iterator<Item = &[u8]> {
        self.bytes(target.names).rsplit(|&byte| byte == 0).filter(|name| !name.is_empty())
    }

    fn place(&self, target: &wire::Target) -> PathBuf {
        let mut path = PathBuf::with_capacity(usize::from(target.names.length) + 1);
        path.push("/");
        path.extend(self.names(target).map(OsStr::from_bytes));
        path
    }

    fn descriptor(&self, target: &wire::Target) -> Option<Descriptor> {
        let object = match target.form {
            form::FILE if target.is_detached != 0 => {
                anonymous(self.names(target).next().unwrap_or_default())
            }
            form::FILE => Object::File(self.place(target)),
            form::PIPE => Object::Pipe,
            form::SOCKET => Object::Socket(Socket {
                family: target.family,
                kind: target.socket_type,

                role: match target.role {
                    role::SERVER => Role::Server,
                    role::CLIENT => Role::Client,
                    _ => Role::Fresh,
                },
            }),
            _ => return None,
        };
        let stream = Stream::ALL.get(usize::from(target.stream).wrapping_sub(1)).copied();
        Some(Descriptor { stream, object })
    }

    fn has_moved_start(&self, text: &[u8]) -> bool {
        let mover = if text.starts_with(b"/") { "chroot" } else { "chdir" };
        self.call.errno == 0 && Syscall::from_wire(self.call.number).native_name() == mover
    }

    /// `directory` is the target that holds the descriptor which a path starts from.
    fn target(
        &self,
        target: &wire::Target,
        directory: Option<&wire::Target>,
        follow: bool,
        resolver: &mut Resolver,
    ) -> Target {
        if target.is_descriptor != 0 {
            return self.descriptor(target).map_or(Target::None, Target::Descriptor);
        }
        let directory = directory.filter(|directory| directory.is_descriptor != 0);
        let text = self.bytes(target.text);
        let path = match target.form {
            // Opened through /proc/self/fd, it is a pipe or the like, and no path leads to it.
            form::FILE if target.is_detached != 0 => return Target::None,
            form::FILE => self.place(target),
            // The probes look when the call has ended, and the path has then become their start.
            form::PATH if self.has_moved_start(text) => self.place(target),
            form::PATH => resolver.resolve(&self.place(directory.unwrap_or(target)), text, follow),
            form::ENTRY => {
                let name = text.rsplit(|&byte| byte == b'/').find(|name| !name.is_empty());
                resolver.resolve(&self.place(target), name.unwrap_or_default(), false)
            }
            form::ADDRESS => {
                let resolve = |text: &[u8]| resolver.resolve(&self.place(target), text, follow);
                return address::parse(text, resolve).map_or(Target::None, Target::Address);
            }
            _ => return Target::None,
        };
        Target::Path(path, directory.and_then(|directory| self.descriptor(directory)))
    }

    fn without_targets(&self) -> Operation {
        let Call { number, errno, through_ring, values: [first, second, third, _], .. } = self.call;
        let outcome = match errno {
            0 => Outcome::Succeeded,
            UNFINISHED => Outcome::Unknown,
            errno => Outcome::Failed(errno),
        };
        Operation {
            values: [first, second, third],
            through_ring: through_ring != 0,
            ..Operation::bare(Syscall::from_wire(number), outcome)
        }
    }

    pub(super) fn exec(&self, resolver: &mut Resolver) -> Operation {
        let targets = self.call.targets[..3].iter().map(|target| match target.form {
            // A program run from a memfd has no path, but needs a name.
            form::FILE if target.is_detached != 0 => Target::Path("/memfd".into(), None),
            _ => self.target(target, None, true, resolver),
        });
        Operation { targets: targets.collect(), ..self.without_targets() }
    }

    pub(super) fn operation(&self, resolver: &mut Resolver) -> Operation {
        let mut operation = self.without_targets();
        let operands = Signature::of(operation.call).operands;
        let flags = operation.value(Field::Flags).unwrap_or(0);
        let present = if self.call.targets[2].form != form::NONE {
            2
        } else {
            usize::from(self.call.targets[0].form != form::NONE)
        };
        for (index, [target, directory]) in
            self.call.targets.as_chunks().0[..present].iter().enumerate()
        {
            let follow = match operands.get(index) {
                Some(Operand::Path { usage: Usage::LinkText, .. }) => break,
                Some(Operand::Path { follow, .. }) => follow.applies(flags),
                _ => operation.name() != "bind",
            };
            operation.targets.push(self.target(target, Some(directory), follow, resolver));
        }
        resolver.note(&operation, self.bytes(self.call.targets[2].text));
        operation
    }
}
