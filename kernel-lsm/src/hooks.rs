//! The hooks: each says which [`Action`] it stands for.

use aya_ebpf::{macros::lsm, programs::LsmContext};
use ebpf_common::kernel::{Memory, Registers, Typed, offset, read, read_field};
use tb_abi::{
    layout::Field,
    maps::Place,
    promise::{Action, Action::*, HARMLESS_PRCTLS, NAMESPACES, NSCD_SOCKET_TYPE},
    spec::{CALL_INDEXES, call_index},
    threadbox::{OPTION, Word},
};

use crate::sandbox::{Current, current, declare, ids, state};

const EACCES: i32 = 13;
const ENOSYS: i32 = 38;
const AF_UNIX: u16 = 1;
const O_ACCMODE: u32 = 3;
const CLONE_THREAD: u32 = 0x1_0000;
const PF_IO_WORKER: u32 = 0x10;
const PTRACE_MODE_ATTACH: u32 = 2;
const PROC_MAGIC: u64 = 0x9fa0;
const MQUEUE_MAGIC: u64 = 0x1980_0202;

#[inline(always)]
fn pointer(context: &LsmContext, index: usize) -> Typed {
    Typed(context.arg::<*const u8>(index).cast_mut())
}

#[inline(always)]
fn starts_with(string: u64, start: &[u8; 8]) -> bool {
    let mut found = [0u64; 2];
    Memory::Kernel.copy_string(string, bytemuck::bytes_of_mut(&mut found));
    found[0] == u64::from_ne_bytes(*start)
}

#[inline(always)]
fn file_opened(sandbox: Current, file: Typed) -> i32 {
    let action =
        if file.get::<u32>(Field::FileFlags) & O_ACCMODE == 0 { OpenToRead } else { OpenToWrite };
    let Place { dentry, .. } = read_field(file.0 as u64, Field::FilePath);
    let is_named = |start| starts_with(read(dentry + offset(Field::DentryName) + 8), start);
    match read_field(read_field(dentry, Field::DentrySuper), Field::SuperMagic) {
        MQUEUE_MAGIC => sandbox.check(UseSharedIpc),
        // Naming a thread needs no promise, and the kernel lets it name only the caller's own.
        PROC_MAGIC if action == OpenToWrite && is_named(b"comm\0\0\0\0") => 0,
        // The allocator reads a setting now and then, and does as well without.
        PROC_MAGIC if sandbox.lacks(action) && is_named(b"overcomm") => -EACCES,
        _ => sandbox.check(action),
    }
}

#[inline(always)]
fn socket_made(sandbox: Current, family: u16) -> i32 {
    let kind: u32 = Registers::of(Typed::current_task()).saved.get(Field::Native1);
    let is_for_nscd = family == AF_UNIX && kind == NSCD_SOCKET_TYPE;
    if is_for_nscd && sandbox.lacks(UseSocket(family)) {
        -EACCES
    } else {
        sandbox.check(UseSocket(family))
    }
}

#[inline(always)]
fn socket_used(sandbox: Current, context: &LsmContext) -> i32 {
    let sock = pointer(context, 0).follow(Field::SocketSock);
    sandbox.check(UseSocket(if sock.0.is_null() { 0 } else { sock.get(Field::SockFamily) }))
}

#[inline(always)]
fn task_made(sandbox: Current, task: Typed, flags: u32) -> i32 {
    // A ring's worker would act for the thread, outside its sandbox.
    let is_worker = task.get::<u32>(Field::TaskFlags) & PF_IO_WORKER != 0;
    sandbox.check(match flags {
        _ if is_worker || flags & NAMESPACES != 0 => Administer,
        _ if flags & CLONE_THREAD != 0 => StartThread,
        _ => StartProcess,
    })
}

#[inline(always)]
fn on_task(sandbox: Current, task: Typed, action: Action) -> i32 {
    if task.get::<u32>(Field::TaskProcess) == ids().0 { 0 } else { sandbox.check(action) }
}

/// The kernel checks capabilities for many reasons, so only the call that it is in tells.
#[inline(always)]
fn capability_checked(sandbox: Current) -> i32 {
    let index = |number| core::hint::black_box(call_index(number)) % CALL_INDEXES;
    let call = Registers::of(Typed::current_task()).unfinished_call();
    let is_forbidden =
        call.zip(state()).is_some_and(|(number, state)| state.forbidden[index(number)] != 0);
    if is_forbidden { sandbox.check(Administer) } else { 0 }
}

#[lsm(hook = "task_prctl")]
fn task_prctl(context: LsmContext) -> i32 {
    let option: u32 = context.arg(0);
    if option == OPTION {
        return -declare(Word(context.arg(1)), [context.arg(2), context.arg(3), context.arg(4)])
            .unwrap_or(0);
    }
    current()
        .filter(|_| !HARMLESS_PRCTLS.contains(&option))
        .map_or(0, |sandbox| sandbox.check(ControlProcess))
}

macro_rules! hooks {
    ($($($hook:ident $name:tt),+ => |$sandbox:ident, $context:pat_param| $verdict:expr;)*) => {$(
        hooks!(@each [$($hook $name),+] |$sandbox, $context| $verdict);
    )*};
    (@each [$($hook:ident $name:tt),+] |$sandbox:ident, $context:pat_param| $verdict:expr) => {$(
        #[lsm(hook = $name)]
        fn $hook(context: LsmContext) -> i32 {
            let Some($sandbox) = current() else { return 0 };
            let $context = &context;
            $verdict
        }
    )+};
}

hooks! {
    file_open "file_open" => |sandbox, context| file_opened(sandbox, pointer(context, 0));
    path_mknod "path_mknod", path_mkdir "path_mkdir", path_rmdir "path_rmdir", path_unlink "path_unlink",
    path_symlink "path_symlink", path_link "path_link", path_rename "path_rename", path_truncate "path_truncate",
    inode_setattr "inode_setattr", inode_setxattr "inode_setxattr", inode_removexattr "inode_removexattr",
    inode_set_acl "inode_set_acl", inode_remove_acl "inode_remove_acl"
        => |sandbox, _| sandbox.check(ChangeFiles);

    // The last argument marks a socket that the kernel makes for itself.
    socket_create "socket_create" => |sandbox, context| {
        if context.arg::<u32>(3) == 0 { socket_made(sandbox, context.arg::<u32>(0) as u16) } else { 0 }
    };
    socket_bind "socket_bind", socket_connect "socket_connect", socket_listen "socket_listen",
    socket_accept "socket_accept", socket_sendmsg "socket_sendmsg", socket_recvmsg "socket_recvmsg",
    socket_getsockname "socket_getsockname", socket_getpeername "socket_getpeername",
    socket_getsockopt "socket_getsockopt", socket_setsockopt "socket_setsockopt", socket_shutdown "socket_shutdown"
        => |sandbox, context| socket_used(sandbox, context);
    ipc_permission "ipc_permission", shm_alloc_security "shm_alloc_security", shm_shmctl "shm_shmctl",
    sem_alloc_security "sem_alloc_security", sem_semctl "sem_semctl",
    msg_queue_alloc_security "msg_queue_alloc_security", msg_queue_msgctl "msg_queue_msgctl"
        => |sandbox, _| sandbox.check(UseSharedIpc);

    task_alloc "task_alloc" => |sandbox, context| task_made(sandbox, pointer(context, 0), context.arg(1));
    bprm_creds_for_exec "bprm_creds_for_exec" => |sandbox, _| sandbox.check(Execute);
    task_kill "task_kill" => |sandbox, context| on_task(sandbox, pointer(context, 0), ControlProcess);
    task_setnice "task_setnice", task_setioprio "task_setioprio", task_setscheduler "task_setscheduler",
    task_setrlimit "task_setrlimit", task_prlimit "task_prlimit", ptrace_traceme "ptrace_traceme"
        => |sandbox, _| sandbox.check(ControlProcess);
    // Merely reading about a process in /proc comes here too.
    ptrace_access_check "ptrace_access_check" => |sandbox, context| {
        if context.arg::<u32>(1) & PTRACE_MODE_ATTACH == 0 { 0 } else { sandbox.check(ControlProcess) }
    };

    task_fix_setuid "task_fix_setuid", task_fix_setgid "task_fix_setgid", task_fix_setgroups "task_fix_setgroups",
    task_setpgid "task_setpgid", capset "capset"
        => |sandbox, _| sandbox.check(ChangeIdentity);
    task_getpgid "task_getpgid", task_getsid "task_getsid"
        => |sandbox, context| on_task(sandbox, pointer(context, 0), ChangeIdentity);

    sb_mount "sb_mount", bpf "bpf", userns_create "userns_create", perf_event_open "perf_event_open"
        => |sandbox, _| sandbox.check(Administer);
    capable "capable" => |sandbox, _| capability_checked(sandbox);
    // A ring's work would go round the sandbox, and programs do without one.
    inode_init_security_anon "inode_init_security_anon" => |sandbox, context| {
        let name = read(pointer(context, 1).0 as u64 + 8);
        if sandbox.lacks(Administer) && starts_with(name, b"[io_urin") { -ENOSYS } else { 0 }
    };
}
