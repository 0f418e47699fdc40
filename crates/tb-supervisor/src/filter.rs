//! Seccomp filters that tb puts on a program for its own purposes.

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ERRNO, sock_filter,
};
use nix::{errno::Errno, sys::prctl};
use tb_policy::Syscall;

/// Classic BPF, as `seccomp(2)` takes it.
pub struct Filter(pub Vec<sock_filter>);

pub const fn instruction(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf, k }
}

impl Filter {
    /// Gives every call the verdict `action`, except that `io_uring_setup` gets ENOSYS unless
    /// `allow_io_uring`: a ring's work passes no syscall filter, and programs fall back from it.
    pub fn for_recording(action: u32, allow_io_uring: bool) -> Self {
        let mut program = Vec::new();
        if !allow_io_uring {
            // The number is the same in every ABI.
            let setup = Syscall::named("io_uring_setup").number();
            program.extend([
                instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0, 0),
                instruction(BPF_JMP | BPF_JEQ | BPF_K, setup, 0, 1),
                instruction(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0, 0),
            ]);
        }
        program.push(instruction(BPF_RET | BPF_K, action, 0, 0));
        Self(program)
    }

    /// Puts the filter on the calling thread, and returns what `seccomp(2)` does. It sets
    /// no_new_privs only if the kernel insists, and allocates nothing.
    pub fn install(&self, flags: libc::c_ulong) -> nix::Result<i32> {
        let program =
            libc::sock_fprog { len: self.0.len() as u16, filter: self.0.as_ptr().cast_mut() };
        // Without this flag, older kernels slow the program down with speculation barriers.
        let flags = flags | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        let install = || {
            // SAFETY: the kernel only reads `program`, whose instructions are alive.
            let result = unsafe {
                libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program)
            };
            Errno::result(result as i32)
        };
        match install() {
            Err(Errno::EACCES) => prctl::set_no_new_privs().and_then(|()| install()),
            result => result,
        }
    }
}
