//! The recorder that needs no privileges.
//!
//! Most calls wait for the seccomp listener, which is fast and never learns a result. That is enough
//! where no policy depends on one, or where tb can work it out, as for opening a file that exists.
//! The rest stop for ptrace before and after.

mod freshness;
mod inspect;
mod memory;
mod observer;
mod predict;
mod sockets;
mod stacks;
mod start;

use foldhash::HashSet;
use tb_policy::filter::{NOTIFY, TRACE, Test, Verdicts};
use tb_supervisor::{
    Ending, Launch, LaunchError, Signals, Supervisor, Task, Tracing,
    filter::{install, install_with_listener},
    proc::{self, TaskStatus},
};

pub(crate) use self::inspect::observe_sleeping;
pub use self::{inspect::inspect, observer::Recorder, predict::as_seen_by, start::Loader};
use crate::{AttachError, Sink, Stance, running, tree::Tree};

/// Calls whose results matter and cannot be foreseen.
const TRACED: &str = "creat openat2 mkdir mkdirat mknod mknodat rmdir unlink unlinkat symlink symlinkat link \
    linkat rename renameat renameat2 truncate chmod fchmodat fchmodat2 chown lchown fchownat utime utimes \
    futimesat utimensat setxattr lsetxattr setxattrat removexattr lremovexattr removexattrat getxattr \
    lgetxattr getxattrat file_getattr file_setattr name_to_handle_at chdir fchdir dup close_range socket bind \
    recvmsg io_uring_setup";

/// Calls after which tb cannot foresee a task's results, because it has its own view of the file
/// system or its own sandbox.
const ESTRANGING: &str = "chroot pivot_root unshare setns seccomp landlock_restrict_self";
/// The same where tb is root, whom no file refuses.
const CHANGING_USER: &str = "setuid setreuid setresuid setfsuid capset";

/// Calls that are traced for some values of an argument.
const TRACED_WHEN: &[(&str, u8, i32, i32)] = {
    use libc::*;
    const TMPFILE: i32 = O_TMPFILE & !O_DIRECTORY;
    &[
        ("open", 1, O_CREAT, O_CREAT),
        ("open", 1, TMPFILE, TMPFILE),
        ("openat", 2, O_CREAT, O_CREAT),
        ("openat", 2, TMPFILE, TMPFILE),
        ("fcntl", 1, !0, F_DUPFD),
        ("fcntl", 1, !0, F_DUPFD_CLOEXEC),
        ("ioctl", 1, !0, TIOCGPTPEER as i32),
        ("prctl", 0, !0, PR_SET_SECCOMP),
    ]
};

fn estranging_calls() -> impl Iterator<Item = &'static str> {
    let as_root = if nix::unistd::geteuid().is_root() { CHANGING_USER } else { "" };
    ESTRANGING.split_whitespace().chain(as_root.split_whitespace())
}

fn verdicts(allow_io_uring: bool) -> Verdicts {
    let mut verdicts = Verdicts::new(NOTIFY);
    if !allow_io_uring {
        // The listener refuses it.
        verdicts.add_for_each_abi("io_uring_setup", &[], NOTIFY);
    }
    for name in TRACED.split_whitespace().chain(estranging_calls()) {
        verdicts.add_for_each_abi(name, &[], TRACE);
    }
    for &(name, argument, mask, value) in TRACED_WHEN {
        verdicts.add_for_each_abi(
            name,
            &[Test { argument, mask: mask as u32, value: value as u32 }],
            TRACE,
        );
    }
    verdicts
}

/// Runs the program, and records until its whole tree has exited.
pub fn record(
    launch: &Launch,
    signals: &Signals,
    stance: Stance,
    sink: &mut dyn Sink,
) -> Result<Ending, LaunchError> {
    let (filter, fallback) = (verdicts(stance.allows_io_uring()).compile(), stance.filter());
    let prepare = || {
        // Becoming another user makes calls that would wait for the listener, which tb has yet to get.
        launch.become_user()?;
        install_with_listener(&filter)
            .map(Some)
            .or_else(|_| fallback.as_ref().map_or(Ok(()), install).map(|()| None))
    };
    // SAFETY: `prepare` only makes syscalls.
    let supervisor = unsafe { Supervisor::launch(launch, signals, Tracing::Always, prepare) }?;
    let mut recorder = Recorder::of_launch(launch, Some(stance), sink);
    recorder.launched(supervisor.launched().unwrap_or_default(), launch.invoker.is_some());
    let ending = supervisor.run(&mut recorder)?;
    recorder.finish();
    Ok(ending)
}

/// Records a running tree until it has exited or the user stops waiting.
pub fn attach(task: Task, signals: &Signals, sink: &mut dyn Sink) -> Result<Ending, AttachError> {
    let mut recorder = Recorder::new(Tree::new(sink), None);
    let root = running::begin(task, &mut recorder.tree)?;
    let mut supervisor = Supervisor::new(signals);
    let mut tried = HashSet::default();
    // Until a task is seized, it can start others that are not followed.
    loop {
        let before = tried.len();
        for (process, parent) in running::family(root)? {
            for thread in proc::threads(process).into_iter().filter(|&thread| tried.insert(thread))
            {
                if supervisor.seize(thread, process).is_ok() {
                    recorder.attached(thread, process, parent);
                    continue;
                }
                let status = TaskStatus::of(thread);
                match status.number("TracerPid") {
                    Some(tracer) if tracer == std::process::id() => {}
                    Some(0) if status.is_alive() => return Err(AttachError::NotPermitted(process)),
                    Some(tracer @ 1..) => return Err(AttachError::AlreadyTraced(process, tracer)),
                    _ => {}
                }
            }
        }
        if tried.len() == before {
            break;
        }
    }
    recorder.tree.sink.attached(tried.len());
    let ending = supervisor.run(&mut recorder).map_err(std::io::Error::other)?;
    recorder.finish();
    Ok(ending)
}
