//! Puts seccomp filters on the calling thread. It allocates nothing, so a forked child may use it.

use std::{
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
};

use nix::{errno::Errno, sys::prctl};
use tb_policy::filter::Filter;

/// Goes in the three spare arguments of the exec that starts the program, so that a filter can tell
/// that one from the program's own. The exec wipes it from the process.
pub static LAUNCH_KEY: LazyLock<[u32; 3]> =
    LazyLock::new(|| [0, 1, 2].map(|part| RandomState::new().hash_one(part) as u32));

/// Sets no_new_privs only if the kernel insists.
pub fn install(filter: &Filter) -> nix::Result<()> {
    install_with(filter, 0).map(drop)
}

/// As [`install`], and returns a listener. A call that it has received waits out signals.
pub fn install_with_listener(filter: &Filter) -> nix::Result<i32> {
    install_with(
        filter,
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
    )
}

fn install_with(filter: &Filter, flags: libc::c_ulong) -> nix::Result<i32> {
    let len = u16::try_from(filter.0.len()).map_err(|_| Errno::E2BIG)?;
    let program = libc::sock_fprog { len, filter: filter.0.as_ptr().cast_mut() };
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
