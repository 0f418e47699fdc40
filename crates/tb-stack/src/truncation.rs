//! Executables are mapped, and the traced tree may overwrite one meanwhile, as `cp` does. The part
//! that is gone then reads as zeroes, which costs a stack and not the recording.

use std::sync::Once;

use libc::*;

const PAGE: usize = 4096;

extern "C" fn map_zeroes(_: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`. The page is past the end of a mapped file, so nothing
    // is lost by replacing it. For any other fault, the default action ends tb.
    unsafe {
        let page = ((*info).si_addr() as usize & !(PAGE - 1)) as *mut c_void;
        let flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
        if (*info).si_code != BUS_ADRERR || mmap(page, PAGE, PROT_READ, flags, -1, 0) == MAP_FAILED
        {
            signal(SIGBUS, SIG_DFL);
            raise(SIGBUS);
        }
    }
}

pub(crate) fn survive() {
    static INSTALLED: Once = Once::new();
    // SAFETY: zeroes are a valid `sigaction`, and the handler makes only plain syscalls.
    INSTALLED.call_once(|| unsafe {
        let handler = map_zeroes as *const () as usize;
        let action =
            sigaction { sa_sigaction: handler, sa_flags: SA_SIGINFO, ..std::mem::zeroed() };
        sigaction(SIGBUS, &action, std::ptr::null_mut());
    });
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mapped_file_may_shrink() {
        let file = tempfile::tempfile().unwrap();
        std::os::unix::fs::FileExt::write_all_at(&file, &[7; 3 * super::PAGE], 0).unwrap();
        super::survive();
        // SAFETY: that is what is being tested.
        let bytes = unsafe { memmap2::Mmap::map(&file) }.unwrap();
        file.set_len(1).unwrap();
        assert_eq!((bytes[0], bytes[2 * super::PAGE]), (7, 0));
    }
}
