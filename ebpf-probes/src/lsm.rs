//! LSM hooks, for what syscalls cannot show: the work of an io_uring, which is recorded as the
//! equivalent call, and the directory in which the kernel really made or removed an entry.
//!
//! They only watch. Returning 0 lifts no denial: the kernel stops at the first hook that denies.

use aya_ebpf::{macros::lsm, programs::LsmContext};
use tb_abi::{
    layout::Field,
    maps::{Loss, Named, Place, Thread},
    spec::effect,
};

use crate::{
    address::{IN_KERNEL, IS_DESTINATION, note_address},
    descriptor::{note_open_file, note_socket},
    kernel::{Registers, Typed, read, read_field},
    maps::{self, HOOK_SCRATCH, lose, recorded},
    path::{note_file, place_of_file},
    report::report,
    scratch::Scratch,
};

const MAY_WRITE: u64 = 2;
/// The flags of an open file that say what it was opened for.
const OPEN_INTENT: u32 = 0o3 | 0o100 | 0o200 | 0o1000 | 0o2000;

/// The traced thread that a hook fired for.
struct Caller {
    thread: &'static mut Thread,
    /// Whether the hook fired for a ring's work rather than for a syscall's own.
    is_ring: bool,
}

#[inline(always)]
fn caller() -> Option<Caller> {
    let task = Typed::current_task();
    let thread = recorded(task)?;
    let is_ring = thread.is_worker != 0
        || match Registers::of(task).unfinished_call() {
            Some(number) => maps::spec(number)?.effect == effect::RING,
            // A ring's completions also run on the way back to the program.
            None => true,
        };
    Some(Caller { thread, is_ring })
}

/// Records `call` for a ring. `note` finds the hook's arguments in the scratch space, where the
/// verifier lets them be treated as numbers.
#[inline(always)]
fn ring_did(context: &LsmContext, count: usize, call: Named, note: impl FnOnce(&mut Scratch)) {
    let Some(caller) = caller().filter(|caller| caller.is_ring) else { return };
    let Some((scratch, shared)) = HOOK_SCRATCH.create(Typed::current_task()).zip(maps::shared())
    else {
        return lose(Loss::Untracked);
    };
    scratch.begin(shared.numbers[call as usize], 0);
    scratch.record.call.through_ring = 1;
    scratch.mix(1);
    for index in 0..count {
        scratch.arguments[index] = context.arg(index);
    }
    note(scratch);
    report(scratch, caller.thread);
}

/// Handles a hook about directory entries. Each of `entries` gives the positions, among the hook's
/// arguments, of a directory and of a dentry in it.
#[inline(always)]
fn entries_changed<const N: usize>(context: &LsmContext, call: Named, entries: [(u8, u8); N]) {
    if let Some(Caller { thread, is_ring: false }) = caller() {
        // A link's source is in no directory that the hook names.
        for (index, (directory, dentry)) in entries.into_iter().enumerate() {
            if directory < dentry {
                thread.directories[index] = read(context.arg(directory.into()));
            }
        }
        return;
    }
    ring_did(context, usize::from(entries[N - 1].1) + 1, call, |scratch| {
        for (index, (directory, dentry)) in entries.into_iter().enumerate() {
            let mount = read(scratch.argument(directory));
            note_file(scratch, index as u32 * 2, Place { mount, dentry: scratch.argument(dentry) });
        }
    });
}

#[inline(always)]
fn socket_used(context: &LsmContext, call: Named) {
    ring_did(context, 1, call, |scratch| note_socket(scratch, 0, scratch.argument(0)));
}

#[inline(always)]
fn socket_addressed(context: &LsmContext, call: Named) {
    ring_did(context, 3, call, |scratch| {
        note_socket(scratch, 0, scratch.argument(0));
        note_address(scratch, scratch.argument(1), scratch.argument(2) as u32, IN_KERNEL);
    });
}

macro_rules! hooks {
    ($($hook:ident($name:tt) = |$context:ident| $body:expr;)*) => {$(
        #[lsm(hook = $name)]
        fn $hook($context: LsmContext) -> i32 {
            let _: () = $body;
            0
        }
    )*};
}

hooks! {
    file_open("file_open") = |context| {
        if let Some(shared) = maps::shared().filter(|shared| shared.progress.lsm_fired == 0) {
            shared.progress.lsm_fired = 1;
        }
        ring_did(&context, 1, Named::Open, |scratch| {
            let file = scratch.argument(0);
            scratch.set_value(0, read_field::<u32>(file, Field::FileFlags) & OPEN_INTENT);
            note_file(scratch, 0, place_of_file(file));
        })
    };
    file_permission("file_permission") = |context| {
        let used = |scratch: &mut Scratch| {
            note_open_file(scratch, 0, scratch.argument(0));
        };
        match context.arg::<u64>(1) & MAY_WRITE {
            0 => ring_did(&context, 1, Named::Read, used),
            _ => ring_did(&context, 1, Named::Write, used),
        }
    };
    inode_getattr("inode_getattr") = |context| {
        ring_did(&context, 1, Named::Stat, |scratch| note_file(scratch, 0, read(scratch.argument(0))))
    };
    // The hook is not told the mount, so the path cannot be known.
    inode_setxattr("inode_setxattr") = |context| {
        ring_did(&context, 0, Named::SetAttribute, |scratch| scratch.spoil(Loss::Unreadable))
    };
    path_mkdir("path_mkdir") =
        |context| entries_changed(&context, Named::MakeDirectory, [(0, 1)]);
    path_mknod("path_mknod") =
        |context| entries_changed(&context, Named::MakeNode, [(0, 1)]);
    path_unlink("path_unlink") =
        |context| entries_changed(&context, Named::Unlink, [(0, 1)]);
    path_rmdir("path_rmdir") =
        |context| entries_changed(&context, Named::RemoveDirectory, [(0, 1)]);
    path_symlink("path_symlink") =
        |context| entries_changed(&context, Named::Symlink, [(0, 1)]);
    path_link("path_link") =
        |context| entries_changed(&context, Named::Link, [(1, 0), (1, 2)]);
    socket_create("socket_create") = |context| {
        ring_did(&context, 3, Named::Socket, |scratch| {
            for index in 0..3 {
                scratch.set_value(index, scratch.argument(index as u8) as u32);
            }
        })
    };
    path_rename("path_rename") =
        |context| entries_changed(&context, Named::Rename, [(0, 1), (2, 3)]);
    socket_bind("socket_bind") = |context| socket_addressed(&context, Named::Bind);
    socket_connect("socket_connect") =
        |context| socket_addressed(&context, Named::Connect);
    socket_listen("socket_listen") = |context| socket_used(&context, Named::Listen);
    socket_accept("socket_accept") = |context| socket_used(&context, Named::Accept);
    socket_recvmsg("socket_recvmsg") = |context| socket_used(&context, Named::Receive);
    socket_shutdown("socket_shutdown") =
        |context| socket_used(&context, Named::Shutdown);
    socket_sendmsg("socket_sendmsg") = |context| {
        ring_did(&context, 2, Named::Send, |scratch| {
            let message = scratch.argument(1);
            let address = read_field(message, Field::MessageName);
            let length = read_field(message, Field::MessageNameLength);
            note_socket(scratch, 0, scratch.argument(0));
            note_address(scratch, address, length, IN_KERNEL | IS_DESTINATION);
        })
    };
}
