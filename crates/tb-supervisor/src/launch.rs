//! Starts the program.

use std::{
    env,
    ffi::{CStr, CString, OsString},
    io,
    num::NonZero,
    os::{
        fd::{FromRawFd, OwnedFd, RawFd},
        unix::ffi::OsStringExt,
    },
    path::{Path, PathBuf},
    ptr,
    sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst},
    thread::sleep,
    time::Duration,
};

use nix::{
    errno::Errno,
    sys::{
        mman::{MapFlags, ProtFlags, mmap_anonymous},
        wait::{Id, WaitPidFlag, WaitStatus, waitid},
    },
    unistd::Pid,
};
use tb_policy::{Variables, text::Printable};

use crate::{Invoker, Signals, Task, proc::pid, session};

/// How a program ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Exited(u8),
    Killed(u8),
}

impl Status {
    /// From what `waitpid` gives for a process that has ended.
    pub fn from_wait(status: i32) -> Self {
        if libc::WIFSIGNALED(status) {
            Self::Killed(libc::WTERMSIG(status) as u8)
        } else {
            Self::Exited(libc::WEXITSTATUS(status) as u8)
        }
    }

    /// As a shell would report it.
    pub fn code(self) -> u8 {
        match self {
            Self::Exited(code) => code,
            Self::Killed(signal) => 128 + signal,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error("{}: command not found; check its spelling, and that it is built or in PATH", Printable(.0.display()))]
    NotFound(OsString),
    #[error("cannot run {}: {}", Printable(.0.display()), .1.desc())]
    NotExecutable(OsString, Errno),
    #[error("cannot trace the program: {}; `tb doctor` says what would let tb record here", .0.desc())]
    Untraceable(Errno),
    #[error(
        "tb is itself under a seccomp listener, and there can be only one; run it outside the other sandbox or tb"
    )]
    ListenerTaken,
    #[error("cannot start the program")]
    Setup(#[from] io::Error),
}

impl LaunchError {
    /// As a shell gives, or 125 where the fault is tb's.
    pub fn code(&self) -> u8 {
        match self {
            Self::NotFound(_) => 127,
            Self::NotExecutable(..) => 126,
            Self::Untraceable(_) | Self::ListenerTaken | Self::Setup(_) => 125,
        }
    }
}

/// A command, and whom to run it as.
pub struct Launch {
    /// Not empty.
    pub command: Vec<OsString>,
    pub invoker: Option<Invoker>,
}

/// What a child and tb tell each other, in memory that they share: once a filter is on, the child
/// may be able to make no call at all.
#[repr(C)]
struct Mailbox {
    /// The child's id, where that is not the first that tb forked.
    task: AtomicI32,
    is_released: AtomicBool,
    /// 0 until the child is prepared. Then 1, or 2 more than the descriptor that it has for tb.
    prepared: AtomicI32,
    setup_errno: AtomicI32,
    exec_errno: AtomicI32,
    /// Set for one exec at a time. The program that it starts cannot reach this memory.
    is_about_to_exec: AtomicBool,
}

const SHELL: &CStr = c"/bin/sh";
const PAUSE: Duration = Duration::from_micros(20);

pub struct Child {
    pub task: Task,
    name: OsString,
    mailbox: &'static Mailbox,
}

fn c_strings(strings: impl Iterator<Item = Vec<u8>>) -> io::Result<Vec<CString>> {
    Ok(strings.map(CString::new).collect::<Result<_, _>>()?)
}

fn pointers(strings: &[CString]) -> Vec<*const libc::c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
}

impl Launch {
    /// What `$HOME` and `$CWD` will be for the program.
    pub fn variables(&self) -> Variables {
        Invoker::variables(self.invoker.as_ref())
    }

    /// The files that the command may be, in the order in which a shell would try them.
    pub fn candidates(&self) -> Vec<PathBuf> {
        let name = Path::new(&self.command[0]);
        if name.as_os_str().as_encoded_bytes().contains(&b'/') || name.as_os_str().is_empty() {
            return vec![name.to_owned()];
        }
        let path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
        env::split_paths(&path).map(|directory| Path::new(".").join(directory).join(name)).collect()
    }

    /// In the forked child: gives up root for the invoking user, if there is one.
    pub fn become_user(&self) -> nix::Result<()> {
        self.invoker.as_ref().map_or(Ok(()), Invoker::assume_in_child)
    }

    /// Starts a child that waits for [`Child::release`], runs `prepare`, and execs. `prepare` has
    /// tb's privileges until it calls [`Self::become_user`], and may return a descriptor for tb.
    ///
    /// # Safety
    /// `prepare` must not allocate or take a lock, since another thread may hold one at the fork.
    pub unsafe fn spawn(
        &self,
        signals: &Signals,
        prepare: impl FnOnce() -> nix::Result<Option<RawFd>>,
    ) -> io::Result<Child> {
        let mut environment: Vec<_> = env::vars_os().collect();
        if let Some(invoker) = &self.invoker {
            invoker.restore(&mut environment);
        }
        let assignments = environment
            .into_iter()
            .map(|(name, value)| [name.into_vec(), value.into_vec()].join(&b'='));
        let environment = c_strings(assignments)?;
        let arguments = c_strings(self.command.iter().cloned().map(OsString::into_vec))?;
        let candidates =
            c_strings(self.candidates().into_iter().map(|path| path.into_os_string().into_vec()))?;
        let (argv, envp) = (pointers(&arguments), pointers(&environment));
        let mut shell_argv = [&[SHELL.as_ptr()], &argv[..]].concat();
        let mailbox = Mailbox::new()?;
        let (tb, [a, b, c]) = (Pid::this(), *crate::filter::LAUNCH_KEY);

        // The child shares tb's descriptors until it execs, which is how it hands one over.
        // SAFETY: the child makes only plain syscalls until it execs or exits.
        let first = unsafe { session::fork(0) }?;
        if first != 0 {
            let task = if signals.is_relayed() { mailbox.successor_of(first)? } else { first };
            return Ok(Child { task, name: self.command[0].clone(), mailbox });
        }
        // SAFETY: as above.
        let session = if signals.is_relayed() { unsafe { session::begin() } } else { Ok(()) };
        mailbox.task.store(Pid::this().as_raw(), SeqCst);
        while !mailbox.is_released.load(SeqCst) && Pid::parent() == tb {
            sleep(PAUSE);
        }
        let set_up = || {
            mailbox.is_released.load(SeqCst).then_some(()).ok_or(Errno::ESRCH)?;
            session.and_then(|()| signals.restore())?;
            prepare().map(|descriptor| {
                mailbox.prepared.store(descriptor.map_or(1, |descriptor| descriptor + 2), SeqCst)
            })
        };
        let exec = |file: &CStr, argv: &[*const libc::c_char]| {
            mailbox.is_about_to_exec.store(true, SeqCst);
            // SAFETY: both arrays end in null, and their strings are alive.
            unsafe {
                libc::syscall(
                    libc::SYS_execve,
                    file.as_ptr(),
                    argv.as_ptr(),
                    envp.as_ptr(),
                    a,
                    b,
                    c,
                )
            };
            Errno::last()
        };
        if let Err(errno) = set_up() {
            mailbox.setup_errno.store(errno as i32, SeqCst);
        } else {
            let mut failure = Errno::ENOENT;
            for candidate in &candidates {
                shell_argv[1] = candidate.as_ptr();
                match exec(candidate, &argv) {
                    Errno::ENOENT | Errno::ENOTDIR => {}
                    // A script need not start with `#!`.
                    Errno::ENOEXEC => failure = exec(SHELL, &shell_argv),
                    errno => failure = errno,
                }
            }
            mailbox.exec_errno.store(failure as i32, SeqCst);
        }
        // SAFETY: it ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(125) }
    }
}

impl Mailbox {
    fn new() -> nix::Result<&'static Self> {
        let size = NonZero::new(size_of::<Self>()).ok_or(Errno::EINVAL)?;
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the new mapping is zeroed, which is a valid `Mailbox`, and is never unmapped.
        Ok(unsafe { mmap_anonymous(None, size, protection, MapFlags::MAP_SHARED)?.cast().as_ref() })
    }

    fn successor_of(&self, keeper: Task) -> io::Result<Task> {
        while self.task.load(SeqCst) == 0 {
            is_alive(keeper).then(|| sleep(PAUSE)).ok_or_else(killed)?;
        }
        Ok(self.task.load(SeqCst) as Task)
    }
}

/// How to ask whether a child has ended, and leave it to be waited for.
const PEEK: WaitPidFlag =
    WaitPidFlag::WEXITED.union(WaitPidFlag::WNOHANG).union(WaitPidFlag::WNOWAIT);

fn is_alive(child: Task) -> bool {
    waitid(Id::Pid(pid(child)), PEEK) == Ok(WaitStatus::StillAlive)
}

fn killed() -> io::Error {
    io::Error::other("it was killed")
}

impl Child {
    /// Lets the child go on, and waits until it is prepared.
    pub fn release(&self) -> Result<Option<OwnedFd>, LaunchError> {
        self.mailbox.is_released.store(true, SeqCst);
        loop {
            let is_alive = is_alive(self.task);
            match (self.mailbox.prepared.load(SeqCst), is_alive) {
                (0, true) => sleep(PAUSE),
                (0, false) => return self.check().and(Err(killed().into())),
                (1, _) => return Ok(None),
                (descriptor, _) => {
                    // SAFETY: the child opened it in the table that it shares with tb, and leaves it to tb.
                    return Ok(Some(unsafe { OwnedFd::from_raw_fd(descriptor - 2) }));
                }
            }
        }
    }

    /// Whether an exec by `task` is tb's own, which starts the program. It says so once for each.
    pub(crate) fn claims_exec(&self, task: Task) -> bool {
        task == self.task && self.mailbox.is_about_to_exec.swap(false, SeqCst)
    }

    /// Says why the child could not become the program, if it has given up.
    pub fn check(&self) -> Result<(), LaunchError> {
        match (self.mailbox.setup_errno.load(SeqCst), self.mailbox.exec_errno.load(SeqCst)) {
            (0, 0) => Ok(()),
            (0, libc::ENOENT) => Err(LaunchError::NotFound(self.name.clone())),
            (0, errno) => {
                Err(LaunchError::NotExecutable(self.name.clone(), Errno::from_raw(errno)))
            }
            (libc::EBUSY, _) => Err(LaunchError::ListenerTaken),
            (errno, _) => Err(io::Error::from_raw_os_error(errno).into()),
        }
    }

    /// Waits for those of tb's other children that have ended, such as orphans that came to it.
    pub fn reap_others(&self) {
        while let Ok(Some(other)) = waitid(Id::All, PEEK).map(|status| status.pid())
            && other != pid(self.task)
        {
            let _ = nix::sys::wait::waitpid(other, None);
        }
    }

    pub fn wait(&self) -> io::Result<Status> {
        let mut status = 0;
        // SAFETY: `status` is valid to write.
        Errno::result(unsafe { libc::waitpid(self.task as i32, &mut status, 0) })?;
        Ok(Status::from_wait(status))
    }
}
