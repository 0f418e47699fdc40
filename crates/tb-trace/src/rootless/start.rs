//! A program that a live task has just started.

use std::{
    ffi::CString,
    fs,
    ops::Range,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use nix::unistd::{getegid, geteuid};
use tb_abi::maps::is_called_by_loader;
use tb_supervisor::{Call, Entry, Task, proc};

/// What tells whether a program is still in its loader.
pub struct Loader {
    pub(super) path: PathBuf,
    entry: Entry,
    executable: Range<u64>,
}

impl Loader {
    /// `None` for a program that starts in its own code.
    pub fn of(task: Task, program: &Path, entry: Entry) -> Option<Self> {
        let maps = fs::read(format!("/proc/{task}/maps")).ok()?;
        let mappings = maps.split(|&byte| byte == b'\n').filter_map(|line| {
            let name = &line[line.iter().position(|&byte| byte == b'/')?..];
            let (start, end) =
                str::from_utf8(line.split(|&byte| byte == b' ').next()?).ok()?.split_once('-')?;
            Some((u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?, name))
        });
        let (_, loader) = mappings.clone().find(|(range, _)| range.contains(&entry.instruction))?;
        // Only the executable and its loader are mapped yet.
        let mut own = mappings.filter(|(_, name)| *name != loader).map(|(range, _)| range);
        let first = own.next()?;
        let executable = first.start..own.next_back().map_or(first.end, |last| last.end);
        let path =
            PathBuf::from(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(loader));
        let path = crate::running::from_own_root(&format!("/proc/{task}"), path);
        (path != program).then_some(Self { path, entry, executable })
    }

    pub fn makes(&self, call: &Call) -> bool {
        let mut first_word = [0; 8];
        !self.executable.contains(&call.instruction)
            && proc::read_memory(call.task, self.entry.stack - 8, &mut first_word).is_ok()
            && is_called_by_loader(u64::from_ne_bytes(first_word), self.entry.instruction)
    }
}

/// Whether a program would have gained privileges, were it not traced by somebody without them.
pub(super) fn is_denied_privileges(program: &Path) -> bool {
    let Ok(file) = program.metadata() else { return false };
    let has_capabilities = || {
        let path = CString::new(program.as_os_str().as_encoded_bytes()).unwrap_or_default();
        // SAFETY: both strings end in NUL, and with a size of 0 nothing is written.
        unsafe {
            libc::getxattr(path.as_ptr(), c"security.capability".as_ptr(), std::ptr::null_mut(), 0)
                > 0
        }
    };
    !geteuid().is_root()
        && ((file.mode() & libc::S_ISUID != 0 && file.uid() != geteuid().as_raw())
            || (file.mode() & libc::S_ISGID != 0 && file.gid() != getegid().as_raw())
            || has_capabilities())
}
