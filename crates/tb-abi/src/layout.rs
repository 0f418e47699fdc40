//! The kernel fields that the probes read.
//!
//! Rust has no CO-RE, so the loader looks each field up in the running kernel's BTF and hands the
//! offsets over in read-only data, which the verifier treats as constants.

use bytemuck::{Pod, Zeroable};

macro_rules! fields {
    ($($field:ident = $path:literal,)*) => {
        #[derive(Clone, Copy, Debug)]
        pub enum Field { $($field,)* }

        /// Where each [`Field`] is, as `struct.member.member`. A bare struct stands for its size.
        pub const FIELD_PATHS: &[&str] = &[$($path,)*];
    };
}

fields! {
    TaskFlags = "task_struct.flags",
    TaskFiles = "task_struct.files",
    TaskFs = "task_struct.fs",
    TaskMm = "task_struct.mm",
    TaskPid = "task_struct.thread_pid",
    TaskProcess = "task_struct.tgid",
    TaskLeader = "task_struct.group_leader",
    TaskPending = "task_struct.pending.signal",
    FilesTable = "files_struct.fdt",
    TableSize = "fdtable.max_fds",
    TableFiles = "fdtable.fd",
    FsRoot = "fs_struct.root",
    FsCwd = "fs_struct.pwd",
    FilePath = "file.f_path",
    FileFlags = "file.f_flags",
    FilePrivate = "file.private_data",
    DentryParent = "dentry.d_parent",
    DentryName = "dentry.d_name",
    DentryInode = "dentry.d_inode",
    DentrySuper = "dentry.d_sb",
    SuperMagic = "super_block.s_magic",
    InodeMode = "inode.i_mode",
    MountPublic = "mount.mnt",
    MountParent = "mount.mnt_parent",
    MountPoint = "mount.mnt_mountpoint",
    MountRoot = "mount.mnt.mnt_root",
    SocketSock = "socket.sk",
    SockFamily = "sock.__sk_common.skc_family",
    SockState = "sock.__sk_common.skc_state",
    SockType = "sock.sk_type",
    SockProtocol = "sock.sk_protocol",
    SockBacklog = "sock.sk_max_ack_backlog",
    MessageName = "msghdr.msg_name",
    MessageNameLength = "msghdr.msg_namelen",
    MmStackTop = "mm_struct.start_stack",
    MmCodeStart = "mm_struct.start_code",
    MmCodeEnd = "mm_struct.end_code",
    VmaFile = "vm_area_struct.vm_file",
    ExecFile = "linux_binprm.file",
    ExecName = "linux_binprm.filename",
    ExecInterpreter = "linux_binprm.interp",
    PidLevel = "pid.level",
    PidNumbers = "pid.numbers",
    PidNumberSize = "upid",

    // The rest depends on the architecture: these rows are x86-64's.
    TaskStatus = "task_struct.thread_info.status",
    CallNumber = "pt_regs.orig_ax",
    CallResult = "pt_regs.ax",
    InstructionPointer = "pt_regs.ip",
    StackPointer = "pt_regs.sp",
    FramePointer = "pt_regs.bp",
    Native0 = "pt_regs.di",
    Native1 = "pt_regs.si",
    Native2 = "pt_regs.dx",
    Native3 = "pt_regs.r10",
    Native4 = "pt_regs.r8",
    Native5 = "pt_regs.r9",
    Compat0 = "pt_regs.bx",
    Compat1 = "pt_regs.cx",
    Compat2 = "pt_regs.dx",
    Compat3 = "pt_regs.si",
    Compat4 = "pt_regs.di",
    Compat5 = "pt_regs.bp",
}

/// The bit of [`Field::TaskStatus`] that is set during a 32-bit call.
pub const STATUS_COMPAT: u32 = 2;

/// The helper number that stands in for `bpf_rdonly_cast` (Linux 6.2), which makes reading at a bare
/// address a plain load. It is a kfunc, and those are numbered by each kernel's BTF.
pub const CAST_PLACEHOLDER: u32 = 0x7462_6361;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Layout {
    /// The offset of each [`Field`] in the running kernel.
    pub offsets: [u32; FIELD_PATHS.len()],
    /// The BTF id of a struct that starts with a plain 64-bit number, or 0 if there is no cast.
    pub word_type: u32,
    /// 1 if the probes must look out for threads that were already running.
    pub attaches: u32,
}
