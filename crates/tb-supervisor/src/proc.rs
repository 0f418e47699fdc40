//! Looks at other processes.

use std::{fs, io::IoSliceMut, os::fd::OwnedFd};

use nix::{
    sys::{
        signal::{Signal, kill},
        uio::{RemoteIoVec, process_vm_readv},
    },
    unistd::Pid,
};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::Task;

const PAGE: u64 = 4096;

pub(crate) fn pid(task: Task) -> Pid {
    Pid::from_raw(task as i32)
}

/// Reads a task's memory, up to the first page that is not mapped.
pub fn read_some(task: Task, address: u64, into: &mut [u8]) -> nix::Result<usize> {
    let (len, base) = (into.len(), address as usize);
    process_vm_readv(pid(task), &mut [IoSliceMut::new(into)], &[RemoteIoVec { base, len }])
}

/// Fills `into` from a task's memory.
pub fn read_memory(task: Task, address: u64, into: &mut [u8]) -> nix::Result<()> {
    if read_some(task, address, into)? == into.len() { Ok(()) } else { Err(nix::Error::EFAULT) }
}

/// Reads a string of at most `limit` bytes from a task's memory.
pub fn read_string(task: Task, mut address: u64, limit: usize) -> nix::Result<Vec<u8>> {
    let mut string = Vec::new();
    let mut piece = [0; 256];
    while string.len() < limit {
        // The next page may not be mapped.
        let piece = &mut piece[..(PAGE - address % PAGE).min(256) as usize];
        read_memory(task, address, piece)?;
        let end = piece.iter().position(|&byte| byte == 0);
        string.extend(&piece[..end.unwrap_or(piece.len())]);
        if end.is_some() {
            break;
        }
        address += piece.len() as u64;
    }
    string.truncate(limit);
    Ok(string)
}

/// `/proc/PID/status`. It is empty for a task that has gone.
pub struct TaskStatus(String);

impl TaskStatus {
    pub fn of(task: impl std::fmt::Display) -> Self {
        Self(
            String::from_utf8_lossy(&fs::read(format!("/proc/{task}/status")).unwrap_or_default())
                .into(),
        )
    }

    pub fn own() -> Self {
        Self::of("self")
    }

    pub fn field(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
    }

    /// A field's last number: for `NSpid` and `NStgid`, the id that the task itself sees.
    pub fn number(&self, name: &str) -> Option<u32> {
        self.field(name)?.split_whitespace().last()?.parse().ok()
    }

    pub fn mask(&self, name: &str) -> u64 {
        self.field(name).and_then(|digits| u64::from_str_radix(digits, 16).ok()).unwrap_or(0)
    }

    /// Whether the task knows itself or its process by this id.
    pub fn has_own_id(&self, id: u32) -> bool {
        ["NStgid", "NSpid"].iter().any(|field| self.number(field) == Some(id))
    }

    pub fn is_alive(&self) -> bool {
        self.field("State").is_some_and(|state| !state.starts_with(['Z', 'X']))
    }
}

/// The fields of `/proc/PID/stat` that tb reads, as proc(5) numbers them.
pub const TERMINAL: usize = 7;
pub const START_TIME: usize = 22;

pub fn stat_field(task: Task, number: usize) -> Option<u64> {
    let stat = fs::read(format!("/proc/{task}/stat")).ok()?;
    // The second is the name, which may hold anything.
    let from_third = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    from_third.split_whitespace().nth(number - 3)?.parse().ok()
}

fn numbered_entries(directory: &str) -> Vec<Task> {
    let entries = fs::read_dir(directory).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect()
}

/// A task's name in the kernel, or nothing if it has gone.
pub fn name(task: Task) -> Vec<u8> {
    let mut name = fs::read(format!("/proc/{task}/comm")).unwrap_or_default();
    name.pop();
    name
}

pub fn descriptors(task: Task) -> Vec<u32> {
    numbered_entries(&format!("/proc/{task}/fd"))
}

/// A process's threads, the first one first.
pub fn threads(process: Task) -> Vec<Task> {
    let mut threads = numbered_entries(&format!("/proc/{process}/task"));
    threads.sort_by_key(|&thread| thread != process);
    threads
}

/// A process and its descendants, each after its parent and with it. tb is never among them.
pub fn family(root: Task) -> Vec<(Task, Option<Task>)> {
    let mut children = foldhash::HashMap::<Task, Vec<Task>>::default();
    for process in
        numbered_entries("/proc").into_iter().filter(|&process| process != std::process::id())
    {
        children
            .entry(TaskStatus::of(process).number("PPid").unwrap_or(0))
            .or_default()
            .push(process);
    }
    let mut family = vec![(root, None)];
    let mut next = 0;
    while let Some(&(parent, _)) = family.get(next) {
        family.extend(
            children.remove(&parent).into_iter().flatten().map(|child| (child, Some(parent))),
        );
        next += 1;
    }
    family
}

/// Signals all of tb's descendants and the `others`, each once.
pub fn signal_descendants(others: impl IntoIterator<Item = Task>, signal: Signal) {
    let descendants = family(std::process::id()).into_iter().skip(1).map(|(process, _)| process);
    for process in descendants.chain(others).collect::<foldhash::HashSet<_>>() {
        let _ = kill(pid(process), signal);
    }
}

fn errno(error: rustix::io::Errno) -> nix::Error {
    nix::Error::from_raw(error.raw_os_error())
}

pub fn open_pidfd(process: Task) -> nix::Result<OwnedFd> {
    let process = rustix::process::Pid::from_raw(process as i32).ok_or(nix::Error::EINVAL)?;
    pidfd_open(process, PidfdFlags::empty()).map_err(errno)
}

/// One of a process's descriptors, for tb.
pub fn copy_descriptor(process: Task, descriptor: u64) -> nix::Result<fs::File> {
    let copy = pidfd_getfd(open_pidfd(process)?, descriptor as i32, PidfdGetfdFlags::empty());
    copy.map(Into::into).map_err(errno)
}
