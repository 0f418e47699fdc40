//! A program that a live task has just started.

use std::{
    ops::Range,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use nix::unistd::{getegid, geteuid};
use tb_abi::maps::is_called_by_loader;
use tb_supervisor::{Call, Entry, Task, proc};

use crate::running;

/// What tells whether a program is still in its loader.
pub struct Loader {
    pub(super) path: PathBuf,
    entry: Entry,
    executable: Range<u64>,
}

impl Loader {
    /// `None` for a program that starts in its own code.
    pub fn of(task: Task, program: &Path, entry: Entry) -> Option<Self> {
        let mappings = running::mappings(task);
        let loader = &mappings.iter().find(|it| it.addresses.contains(&entry.instruction))?.path;
        // Only the executable and its loader are mapped yet.
        let mut own = mappings.iter().filter(|it| it.path != *loader).map(|it| &it.addresses);
        let first = own.next()?;
        let executable = first.start..own.next_back().unwrap_or(first).end;
        let path = running::from_own_root(&format!("/proc/{task}"), loader.clone());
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
    let has_capabilities =
        || rustix::fs::getxattr(program, "security.capability", &mut [0u8; 0]).is_ok();
    !geteuid().is_root()
        && ((file.mode() & libc::S_ISUID != 0 && file.uid() != geteuid().as_raw())
            || (file.mode() & libc::S_ISGID != 0 && file.gid() != getegid().as_raw())
            || has_capabilities())
}
