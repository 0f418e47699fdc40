//! A tree of processes that is already running.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use tb_policy::{
    Variables,
    event::{Event, Object, Origin},
};
use tb_supervisor::{
    Task,
    proc::{self, TaskStatus},
};

use crate::{process::Link, tree::Tree};

#[derive(Debug, thiserror::Error)]
pub enum AttachError {
    #[error("there is no process {0}; give the id of a running one")]
    NoSuchProcess(Task),
    #[error(
        "process {0} is already traced, by process {1}; detach that first, or run tb with sudo"
    )]
    AlreadyTraced(Task, Task),
    #[error(
        "not permitted to trace process {0}; run tb with sudo, or as the process's owner with \
         kernel.yama.ptrace_scope set to 0"
    )]
    NotPermitted(Task),
    #[error("cannot attach")]
    Other(#[from] io::Error),
}

/// Whether any task has needed [`from_own_root`] to change a path.
static HAS_SEEN_OUTSIDE: AtomicBool = AtomicBool::new(false);

/// If tb is in a chroot, the kernel spells another mount namespace's paths from outside it.
pub(crate) fn from_own_root(link: &str, path: PathBuf) -> PathBuf {
    let root = Path::new(link).iter().take(3).collect::<PathBuf>().join("root");
    let identity = |path: &Path| path.metadata().map(|it| (it.dev(), it.ino())).ok();
    let outer = root
        .read_link()
        .ok()
        .filter(|outer| outer != "/" && identity(&root) == identity(Path::new("/")));
    let Some(inner) = outer.and_then(|outer| path.strip_prefix(outer).ok()) else { return path };
    HAS_SEEN_OUTSIDE.store(true, Relaxed);
    Path::new("/").iter().chain(inner).collect()
}

/// Reads a descriptor's link in `/proc`.
pub(crate) fn descriptor_link(link: &str) -> io::Result<PathBuf> {
    let path = fs::read_link(link)?;
    Ok(if HAS_SEEN_OUTSIDE.load(Relaxed) { from_own_root(link, path) } else { path })
}

pub(crate) fn linked_file(link: &str) -> io::Result<PathBuf> {
    match Link::parse(from_own_root(link, fs::read_link(link)?).as_os_str().as_encoded_bytes()) {
        Link::Other(Object::File(path)) => Ok(path),
        // A program run from a memfd has no path, but needs a name.
        _ => Ok("/memfd".into()),
    }
}

pub(crate) fn executable(task: Task) -> io::Result<PathBuf> {
    linked_file(&format!("/proc/{task}/exe"))
}

/// The process that has a thread `task`, after telling the sink where it runs.
pub(crate) fn begin(task: Task, tree: &mut Tree) -> Result<Task, AttachError> {
    let status = TaskStatus::of(task);
    let process = status
        .number("Tgid")
        .filter(|_| status.is_alive())
        .ok_or(AttachError::NoSuchProcess(task))?;
    let cwd = fs::read_link(format!("/proc/{process}/cwd"))
        .map_err(|_| AttachError::NotPermitted(process))?;
    executable(process).map_err(|_| AttachError::NoSuchProcess(task))?;
    let owner = nix::unistd::User::from_uid(fs::metadata(format!("/proc/{process}"))?.uid().into());
    let home = owner.ok().flatten().and_then(|owner| owner.dir.canonicalize().ok());
    tree.sink.event(Event::Began(Variables { home, cwd: Some(cwd) }));
    Ok(process)
}

/// Tells `tree` about a process's first thread. `number` gives a task's number in the tree.
pub(crate) fn introduce_process(
    tree: &mut Tree,
    process: Task,
    parent: Option<Task>,
    number: fn(Task) -> Task,
) {
    let Ok(program) = executable(process) else { return };
    match parent.filter(|&parent| executable(parent).is_ok_and(|parents| parents == program)) {
        Some(parent) => tree.spawned(number(parent), number(process), Origin::Fork),
        None => {
            tree.begin(number(process), Origin::Attach { program, is_root: parent.is_none() });
        }
    }
}

/// Tells `tree` about another thread of a process. The first thread's name is the program's, and
/// so one that matches it was only inherited.
pub(crate) fn introduce_thread(
    tree: &mut Tree,
    process: Task,
    thread: Task,
    number: fn(Task) -> Task,
) {
    tree.spawned(number(process), number(thread), Origin::Thread);
    let own = proc::name(thread);
    if own != proc::name(process) {
        tree.renamed(number(thread), &own);
    }
}

/// The process and its descendants that are alive.
pub(crate) fn family(root: Task) -> impl Iterator<Item = (Task, Option<Task>)> {
    proc::family(root).into_iter().filter(|&(process, _)| TaskStatus::of(process).is_alive())
}
