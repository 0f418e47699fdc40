//! Starts the program.

use std::{
    env,
    ffi::{CString, OsString},
    fs::File,
    io::{self, Read},
    os::{
        fd::{FromRawFd, OwnedFd},
        unix::ffi::OsStringExt,
    },
    path::PathBuf,
    ptr,
};

use nix::{
    errno::Errno,
    fcntl::OFlag,
    unistd::{self, ForkResult, Pid},
};
use tb_policy::{Variables, text::Printable};

use crate::{Invoker, Signals};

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
    #[error("{}: command not found; check its spelling, and PATH", Printable(.0.display()))]
    NotFound(OsString),
    #[error("cannot run {}: {}", Printable(.0.display()), .1.desc())]
    NotExecutable(OsString, Errno),
    #[error("cannot start the program: {0}")]
    Setup(#[from] io::Error),
}

impl LaunchError {
    /// As a shell gives, or 125 where the fault is tb's.
    pub fn code(&self) -> u8 {
        match self {
            Self::NotFound(_) => 127,
            Self::NotExecutable(..) => 126,
            Self::Setup(_) => 125,
        }
    }
}

/// A command, and whom to run it as.
pub struct Launch {
    /// Not empty.
    pub command: Vec<OsString>,
    pub invoker: Option<Invoker>,
}

pub struct Child {
    pub pid: Pid,
    name: OsString,
    failure: File,
}

const SETUP_FAILED: u8 = 0;
const EXEC_FAILED: u8 = 1;

fn c_strings(strings: impl Iterator<Item = Vec<u8>>) -> io::Result<Vec<CString>> {
    Ok(strings.map(CString::new).collect::<Result<_, _>>()?)
}

fn pointers(strings: &[CString]) -> Vec<*const libc::c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
}

impl Launch {
    /// What `$HOME` and `$CWD` will be for the program.
    pub fn variables(&self) -> Variables {
        let own_home = || env::var_os("HOME").map(PathBuf::from);
        let home = self.invoker.as_ref().map_or_else(own_home, Invoker::home);
        Variables {
            home: home.and_then(|home| home.canonicalize().ok()),
            cwd: env::current_dir().ok(),
        }
    }

    /// Forks and execs. `prepare` runs in the child, while it still has tb's privileges.
    ///
    /// # Safety
    /// `prepare` must not allocate or take a lock, since another thread may hold one at the fork.
    pub unsafe fn spawn(
        &self,
        signals: &Signals,
        prepare: impl FnOnce() -> nix::Result<()>,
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
        let (argv, envp) = (pointers(&arguments), pointers(&environment));
        let (failure, report) = unistd::pipe2(OFlag::O_CLOEXEC)?;

        // SAFETY: the child makes only plain syscalls until it execs or exits.
        if let ForkResult::Parent { child } = unsafe { unistd::fork() }? {
            return Ok(Child {
                pid: child,
                name: self.command[0].clone(),
                failure: failure.into(),
            });
        }
        let ready = signals.restore().and_then(|()| prepare());
        let failed =
            match ready.and_then(|()| self.invoker.as_ref().map_or(Ok(()), Invoker::assume)) {
                Err(errno) => [SETUP_FAILED, errno as u8],
                Ok(()) => {
                    // SAFETY: both arrays end in null, and their strings are alive.
                    unsafe { libc::execvpe(argv[0], argv.as_ptr(), envp.as_ptr()) };
                    [EXEC_FAILED, Errno::last() as u8]
                }
            };
        let _ = unistd::write(report, &failed);
        // SAFETY: it ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(125) }
    }
}

impl Child {
    /// Waits until the child has exec'd or given up, and says which.
    pub fn started(&mut self) -> Result<(), LaunchError> {
        let mut report = Vec::new();
        self.failure.read_to_end(&mut report)?;
        let [stage, errno] = report[..] else { return Ok(()) };
        Err(match (stage, Errno::from_raw(errno.into())) {
            (EXEC_FAILED, Errno::ENOENT) => LaunchError::NotFound(self.name.clone()),
            (EXEC_FAILED, errno) => LaunchError::NotExecutable(self.name.clone(), errno),
            (_, errno) => LaunchError::Setup(errno.into()),
        })
    }

    /// The child's status, if it has ended.
    pub fn try_wait(&self) -> io::Result<Option<Status>> {
        let mut status = 0;
        // SAFETY: `status` is valid to write.
        let pid =
            Errno::result(unsafe { libc::waitpid(self.pid.as_raw(), &mut status, libc::WNOHANG) })?;
        Ok((pid != 0).then(|| Status::from_wait(status)))
    }
}

pub fn open_pidfd(pid: Pid) -> nix::Result<OwnedFd> {
    // SAFETY: the call takes no pointers, and returns a descriptor that nothing else owns.
    unsafe {
        let descriptor = Errno::result(libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0))?;
        Ok(OwnedFd::from_raw_fd(descriptor as i32))
    }
}
