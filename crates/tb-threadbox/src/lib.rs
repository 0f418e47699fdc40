//! The core of the Threadbox libraries: a sandbox for the calling thread alone.
//!
//! A declaration goes to whoever is there to hear it: the LSM, tb, or a supervisor. If nobody is, a
//! thread that can have no children gets a plain seccomp filter. Any other gets a filter that asks
//! a supervisor, which knows that the thread's children inherit the filter and not the promises.

mod daemon;
pub mod filters;
pub mod notice;
mod plain;
pub mod referee;

use std::{cell::Cell, io};

use nix::errno::Errno;
use tb_abi::{
    promise::Promises,
    threadbox::{LABEL_PART, Label, MAX_LABEL, OPTION, Word, answer},
};
use tb_policy::{BadWord, Promise};

/// What enforces a thread's promises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mechanism {
    /// The BPF LSM that `tb lsm load` puts in the kernel.
    Lsm,
    /// A seccomp filter on the thread.
    Seccomp,
    /// A seccomp filter that asks a supervisor.
    Supervisor,
    /// Nothing does: `tb learn` launched the program, and is recording it.
    Learning,
}

impl Mechanism {
    pub const fn name(self) -> &'static std::ffi::CStr {
        match self {
            Self::Lsm => c"lsm",
            Self::Seccomp => c"seccomp",
            Self::Supervisor => c"seccomp+supervisor",
            Self::Learning => c"learning",
        }
    }
}

/// Why a thread is not sandboxed as it asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    UnknownPromise(#[from] BadWord),
    #[error("a label may be {MAX_LABEL} bytes long, and may hold no NUL")]
    BadLabel,
    #[error("this thread has declared its promises already, and they stand")]
    AlreadyDeclared,
    #[error(
        "a thread that has `threading` or `proc`, or complains, needs a seccomp listener, and this \
         program is under another; run it outside that sandbox, or after `tb lsm load`"
    )]
    ListenerTaken,
    #[error(
        "cannot sandbox the thread: {0}; Threadbox needs seccomp and Linux 5.19, or `tb lsm load`"
    )]
    System(#[from] io::Error),
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        if errno == Errno::EBUSY { Self::ListenerTaken } else { Self::System(errno.into()) }
    }
}

thread_local! {
    static MECHANISM: Cell<Option<Mechanism>> = const { Cell::new(None) };
}

struct Declaration {
    promises: Promises,
    label: Label,
    complain: bool,
}

fn call(word: Word, [first, second, third]: [u64; 3]) -> i32 {
    // SAFETY: the call takes no pointers.
    let result = unsafe { libc::syscall(libc::SYS_prctl, OPTION, word.0, first, second, third) };
    if result == -1 { Errno::last_raw() } else { 0 }
}

impl Declaration {
    /// Returns the errno that answers it.
    fn send(&self) -> i32 {
        let last = self.label.bytes().len().saturating_sub(1) / LABEL_PART;
        let send_part = |part| loop {
            match call(
                Word::new(self.promises, self.complain, part, part < last),
                self.label.0[part],
            ) {
                libc::EINTR | answer::TRY_AGAIN => std::thread::yield_now(),
                answer => break answer,
            }
        };
        (0..last).for_each(|part| _ = send_part(part));
        send_part(last)
    }

    /// Whether a filter on the thread could reach any other.
    fn is_alone(&self) -> bool {
        !self.complain && !self.promises.intersects(Promises::THREADING.with(Promises::PROC))
    }

    fn make(&self) -> Result<Mechanism, Error> {
        let answer = self.send();
        if answer != answer::LEARNING {
            nix::sys::prctl::set_no_new_privs()?;
        }
        match answer {
            answer::ALREADY_DECLARED => Err(Error::AlreadyDeclared),
            answer::LEARNING => Ok(Mechanism::Learning),
            answer::LSM => Ok(Mechanism::Lsm),
            // The supervisor's filter may let any socket that is open be used.
            answer::SUPERVISOR
                if self.is_alone()
                    && !self.promises.intersects(Promises::NET.with(Promises::IPC)) =>
            {
                // The rest is left to the supervisor, which can report a call that is made with
                // every signal blocked, as libc's `clone` is.
                let rest = Promises::ALL.without(Promises::NET.with(Promises::IPC));
                plain::install(rest, self.label).map(|()| Mechanism::Supervisor)
            }
            answer::SUPERVISOR | answer::TB => Ok(Mechanism::Supervisor),
            _ if self.is_alone() => match daemon::was_started()
                .then(|| self.supervised_by(&filters::watched(self.promises)))
            {
                None | Some(Err(Error::ListenerTaken)) => {
                    plain::install(self.promises, self.label).map(|()| Mechanism::Seccomp)
                }
                Some(result) => result,
            },
            _ => self.supervised_by(&filters::supervised(if self.complain {
                Promises::NONE
            } else {
                self.promises
            })),
        }
    }

    fn supervised_by(&self, filter: &tb_policy::filter::Verdicts) -> Result<Mechanism, Error> {
        setting_up(|| daemon::supervise(filter))?;
        match self.send() {
            answer::SUPERVISOR => Ok(Mechanism::Supervisor),
            errno => Err(io::Error::from_raw_os_error(errno).into()),
        }
    }
}

/// The errno with which a declaration would be answered. It declares nothing.
pub fn who_answers() -> i32 {
    call(Word::ASKING, [0; 3])
}

/// Keeps `tb watch` from taking the library's own work for the program's.
fn setting_up<T>(work: impl FnOnce() -> T) -> T {
    call(Word::SETTING_UP, [0; 3]);
    (work(), who_answers()).0
}

/// Gets the process ready for sandboxed threads. It is optional. Without the LSM it starts the
/// supervisor, which is a fork, and so costs least while the process is small. The supervisor can
/// report a violation that is made with every signal blocked, as starting a process is.
pub fn sandbox_ps() -> Result<(), Error> {
    if who_answers() >= answer::LSM { Ok(()) } else { setting_up(daemon::start).map(drop) }
}

/// Limits the calling thread, for good, to `promises`: words from `proc rpath wpath net id ipc
/// threading`. Threads and processes that it starts are not limited.
///
/// A violation kills the process, with a line that names the promise, `label` and the call. With
/// `complain`, nothing is refused, and each promise is logged when it is first used.
pub fn permissions(
    promises: &str,
    label: impl AsRef<[u8]>,
    complain: bool,
) -> Result<Mechanism, Error> {
    let mut words = promises.split_whitespace().map(str::parse::<Promise>);
    let promises =
        words.try_fold(Promises::NONE, |set, word| word.map(|promise| set.with(promise.bit())))?;
    let (given, mut label) = (label.as_ref(), Label::default());
    let room =
        bytemuck::bytes_of_mut(&mut label).get_mut(..given.len()).filter(|_| !given.contains(&0));
    room.ok_or(Error::BadLabel)?.copy_from_slice(given);

    let mechanism = Declaration { promises, label, complain }.make()?;
    MECHANISM.set(Some(mechanism));
    Ok(mechanism)
}

/// What [`permissions`] last returned on this thread.
pub fn mechanism() -> Option<Mechanism> {
    MECHANISM.get()
}
