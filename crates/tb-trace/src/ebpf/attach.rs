//! Makes the probes follow processes that are already running.

use std::{
    fs,
    os::fd::{AsFd, OwnedFd},
};

use bytemuck::Zeroable;
use foldhash::HashSet;
use tb_abi::maps::{ATTACHED_THREAD, Thread, phase};
use tb_policy::Syscall;
use tb_supervisor::{
    Call, Task,
    proc::{self, TaskStatus, open_pidfd},
};

use super::load::Probes;
use crate::{AttachError, rootless, running, tree::Tree};

fn number(task: Task) -> Task {
    task | ATTACHED_THREAD
}

/// The call that a thread sleeps in, which the probes would see only if it returned.
fn sleeping_call(task: Task) -> Option<Call> {
    let text = fs::read_to_string(format!("/proc/{task}/syscall")).ok()?;
    let mut words = text.split_whitespace();
    let syscall = Syscall::from_wire(words.next()?.parse().ok()?);
    let arguments: Vec<u64> =
        words.map_while(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
    Some(Call { task, syscall, arguments: *arguments.first_chunk()?, instruction: 0 })
}

/// Returns a pidfd for each process.
pub(super) fn enrol_family(
    probes: &Probes,
    root: Task,
    tree: &mut Tree,
) -> Result<Vec<OwnedFd>, AttachError> {
    let reference = Thread { phase: phase::REFERENCE, ..Thread::zeroed() };
    probes.enrol(open_pidfd(std::process::id())?.as_fd(), &reference)?;
    // A large tree has more processes than the usual limit on descriptors.
    let files = nix::sys::resource::Resource::RLIMIT_NOFILE;
    nix::sys::resource::getrlimit(files)
        .and_then(|(_, most)| nix::sys::resource::setrlimit(files, most, most))?;

    let (mut processes, mut tried, mut threads) = (Vec::new(), HashSet::default(), 0);
    // Until a process is enrolled, it can start others that are not followed.
    loop {
        let new: Vec<_> = running::family(root)?
            .into_iter()
            .filter(|&(process, _)| tried.insert(process))
            .collect();
        if new.is_empty() {
            tree.sink.attached(threads);
            return Ok(processes);
        }
        for (process, parent) in new {
            let pids = [TaskStatus::of(process).number("NStgid").unwrap_or(process), process];
            let state =
                Thread { phase: phase::ATTACHED, id: number(process), pids, ..Thread::zeroed() };
            // A thread that starts after this list is announced by the probes.
            let existing = proc::threads(process);
            match open_pidfd(process)
                .and_then(|exit| probes.enrol(exit.as_fd(), &state).map(|()| exit))
            {
                Ok(exit) => processes.push(exit),
                // It has exited, or is followed already as the child of one that is.
                Err(nix::Error::ESRCH | nix::Error::ENOENT | nix::Error::EEXIST) => continue,
                Err(error) => return Err(error.into()),
            }
            running::introduce_process(tree, process, parent, number);
            tree.space(number(process)).map(|space| space.replace(Some(running::space(process))));
            for thread in existing {
                if thread != process {
                    running::introduce_thread(tree, process, thread, number);
                }
                if let Some(call) = sleeping_call(thread) {
                    rootless::observe_sleeping(tree, number(thread), &call, pids);
                }
                threads += 1;
            }
        }
    }
}
