//! Tells the probes what they need to know about syscalls.

use tb_abi::{
    maps::{Named, Shared},
    spec::{NO_ARGUMENT, OperandSpec, Spec, ValueSpec, effect, operand, value},
};
use tb_policy::{
    Syscall,
    signature::{Operand, Signature, Source, Usage},
};

const NAMED: &[(Named, &str)] = &[
    (Named::Sigreturn, "rt_sigreturn"),
    (Named::CompatSigreturn, "i386:rt_sigreturn"),
    (Named::Open, "openat"),
    (Named::Read, "read"),
    (Named::Write, "write"),
    (Named::Stat, "statx"),
    (Named::MakeDirectory, "mkdirat"),
    (Named::MakeNode, "mknodat"),
    (Named::Unlink, "unlinkat"),
    (Named::RemoveDirectory, "rmdir"),
    (Named::Symlink, "symlinkat"),
    (Named::Link, "linkat"),
    (Named::Rename, "renameat"),
    (Named::SetAttribute, "setxattr"),
    (Named::Socket, "socket"),
    (Named::Bind, "bind"),
    (Named::Connect, "connect"),
    (Named::Listen, "listen"),
    (Named::Accept, "accept4"),
    (Named::Send, "sendmsg"),
    (Named::Receive, "recvmsg"),
    (Named::Shutdown, "shutdown"),
];

fn value_spec(source: Source) -> ValueSpec {
    let (kind, argument, mask) = match source {
        Source::Bits(argument, mask) => (value::BITS, argument, mask),
        Source::Present(argument) => (value::PRESENT, argument, 0),
        Source::PointedBits(argument, mask) => (value::POINTED_BITS, argument, mask),
        Source::Whom(argument) => (value::WHOM, argument, 0),
        Source::CarriesDescriptors(argument) => (value::CARRIES_DESCRIPTORS, argument, 0),
    };
    ValueSpec { mask, kind, argument, padding: [0; 2] }
}

fn operand_spec(source: Operand) -> OperandSpec {
    let (kind, first, second) = match source {
        Operand::Descriptor(argument) => (operand::DESCRIPTOR, argument, NO_ARGUMENT),
        Operand::Path { directory, path, usage, .. } => {
            let kind = match usage {
                Usage::Open | Usage::Overwrite => operand::OPENED,
                Usage::Inspect => operand::INSPECTED,
                _ => operand::PATH,
            };
            (kind, directory.unwrap_or(NO_ARGUMENT), path)
        }
        Operand::Address { pointer, length } => (operand::ADDRESS, pointer, length),
        Operand::Destination { pointer, length } => (operand::DESTINATION, pointer, length),
        Operand::Message(argument) => (operand::MESSAGE, argument, NO_ARGUMENT),
        Operand::Mapped { descriptor, flags } => (operand::MAPPED, descriptor, flags),
    };
    OperandSpec { kind, first, second }
}

fn spec(signature: &Signature) -> Spec {
    let Signature { operands, values, effect } = *signature;
    let has_arguments = !operands.is_empty() || !values.is_empty() || effect != effect::NONE;
    let mut spec = Spec { effect, has_arguments: has_arguments.into(), ..Spec::default() };
    spec.values.iter_mut().zip(values).for_each(|(spec, &(_, source))| *spec = value_spec(source));
    spec.operands.iter_mut().zip(operands).for_each(|(spec, &source)| *spec = operand_spec(source));
    spec
}

pub(super) fn fill(shared: &mut Shared) {
    for call in Syscall::all() {
        shared.specs[call.index()] = spec(Signature::of(call));
    }
    for &(named, name) in NAMED {
        let call: Syscall = name.parse().expect("the table names real calls");
        shared.numbers[named as usize] = call.to_wire();
    }
}
