//! A tree of processes that is already running.

use std::{
    ffi::OsStr,
    fs, io,
    ops::Range,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use tb_policy::{
    Variables,
    event::{Object, Origin},
};
use tb_stack::Space;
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
    #[error(
        "the first thread of process {0} has exited, so tb cannot attach to it; record it from its start"
    )]
    Headless(Task),
    #[error("cannot attach")]
    Other(#[from] io::Error),
}

/// What a program is called that is run from a memfd, and so has no path.
pub const NAMELESS: &str = "/memfd";
/// How long a process may take to end.
const ENDING: Duration = Duration::from_millis(500);

impl From<nix::Error> for AttachError {
    fn from(errno: nix::Error) -> Self {
        Self::Other(errno.into())
    }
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
        _ => Ok(NAMELESS.into()),
    }
}

pub fn executable(task: Task) -> io::Result<PathBuf> {
    linked_file(&format!("/proc/{task}/exe"))
}

/// A file that a task has mapped.
pub(crate) struct Mapped {
    pub(crate) path: PathBuf,
    pub(crate) addresses: Range<u64>,
    offset: u64,
    is_code: bool,
}

pub(crate) fn mappings(task: Task) -> Vec<Mapped> {
    let maps = fs::read(format!("/proc/{task}/maps")).unwrap_or_default();
    let parse = |line: &[u8]| {
        let (fields, name) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
        let mut fields = str::from_utf8(fields).ok()?.split([' ', '-']);
        let number = |digits: Option<&str>| u64::from_str_radix(digits?, 16).ok();
        let addresses = number(fields.next())?..number(fields.next())?;
        let mut rest = line.split(|&byte| byte == b' ').skip(1);
        let is_code = rest.next()?.contains(&b'x');
        let offset = number(str::from_utf8(rest.next()?).ok())?;
        Some(Mapped { path: OsStr::from_bytes(name).into(), addresses, offset, is_code })
    };
    maps.split(|&byte| byte == b'\n').filter_map(parse).collect()
}

pub(crate) fn space(task: Task) -> Space {
    let mut space = Space::default();
    for Mapped { path, addresses, offset, .. } in mappings(task).into_iter().filter(|it| it.is_code)
    {
        space.map(&path, addresses, offset);
    }
    space
}

/// The process that has a thread `task`, after telling the sink where it runs.
pub(crate) fn begin(task: Task, tree: &mut Tree) -> Result<Task, AttachError> {
    let status = TaskStatus::of(task);
    let process = status.number("Tgid").ok_or(AttachError::NoSuchProcess(task))?;
    match TaskStatus::of(process) {
        first if is_headless(&first) => return Err(AttachError::Headless(process)),
        first if !first.is_alive() => return Err(AttachError::NoSuchProcess(task)),
        _ => {}
    }
    let cwd = fs::read_link(format!("/proc/{process}/cwd"))
        .map_err(|_| AttachError::NotPermitted(process))?;
    executable(process).map_err(|_| AttachError::NoSuchProcess(task))?;
    let owner = tb_supervisor::account(fs::metadata(format!("/proc/{process}"))?.uid().into());
    let home = owner.ok().flatten().and_then(|owner| owner.dir.canonicalize().ok());
    tree.began(Variables { home, cwd: Some(cwd) });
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

/// Whether its first thread has exited and others run on. The kernel then shows little of it.
fn is_headless(status: &TaskStatus) -> bool {
    !status.is_alive() && status.number("Threads") > Some(1)
}

/// The process and its descendants that are alive.
pub(crate) fn family(root: Task) -> Result<Vec<(Task, Option<Task>)>, AttachError> {
    let mut living = Vec::new();
    for (process, parent) in proc::family(root) {
        let status = TaskStatus::of(process);
        // One that is ending looks the same for a moment.
        let is_still = || {
            std::thread::sleep(ENDING);
            is_headless(&TaskStatus::of(process))
        };
        if is_headless(&status) && is_still() {
            return Err(AttachError::Headless(process));
        }
        living.extend(status.is_alive().then_some((process, parent)));
    }
    Ok(living)
}
