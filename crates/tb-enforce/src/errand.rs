//! A call that tb makes in the program's stead: with its user, its umask and its view of the files.

use std::{
    fs::File,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use nix::{
    errno::Errno,
    sched::{CloneFlags, unshare},
    sys::stat,
};
use tb_policy::event::Operation;
use tb_supervisor::{Task, Verdict, proc, set_thread_ids};

use crate::{
    acts::{self, Act},
    callers::Caller,
};

/// Gives the calling thread a umask of its own.
pub(crate) fn set_thread_apart() -> nix::Result<()> {
    unshare(CloneFlags::CLONE_FS)
}

fn assume_on_this_thread((user, group, groups): &(u32, u32, Vec<u32>)) -> nix::Result<()> {
    let only_effective = |id| [u32::MAX, id, u32::MAX];
    set_thread_ids(only_effective(*user), only_effective(*group), groups)
}

pub(crate) enum Job {
    OnPaths {
        act: Act,
        paths: Vec<PathBuf>,
        argument: u64,
        link_text: Vec<u8>,
    },
    BindPath {
        socket: File,
        path: PathBuf,
        can_be_swapped: bool,
    },
    /// A `bind` or a `connect`, which may block.
    OnPort {
        socket: File,
        address: SocketAddr,
    },
    /// Opens a file with no name that the program has open already.
    Reopen(File),
}

pub(crate) struct Errand {
    pub(crate) job: Job,
    pub(crate) operation: Operation,
    pub(crate) caller: Caller,
    pub(crate) root: Arc<File>,
    /// No Landlock rule stands behind tb, so a call that tb cannot make must fail.
    pub(crate) is_last_word: bool,
}

/// The file that `/dev/tty` is for a task. For tb it may be another.
pub(crate) fn terminal_of(task: Task) -> Option<PathBuf> {
    let device = |task| proc::stat_field(task, proc::TERMINAL).filter(|&device| device != 0);
    const PSEUDO_TERMINALS: u64 = 136;
    match device(task)? {
        theirs if Some(theirs) == device(std::process::id()) => Some("/dev/tty".into()),
        theirs if stat::major(theirs) == PSEUDO_TERMINALS => {
            Some(Path::new("/dev/pts").join(stat::minor(theirs).to_string()))
        }
        _ => None,
    }
}

impl Errand {
    fn perform(&self) -> Verdict {
        let Self { job, operation, root, .. } = self;
        let before = self.caller.umask.map(stat::umask);
        let verdict = match job {
            Job::OnPaths { act, paths, argument, link_text } => {
                let paths = (&*paths[0], paths.get(1).map(|second| &**second));
                acts::perform(root, *act, operation, paths, *argument, link_text)
            }
            Job::BindPath { socket, path, can_be_swapped } => {
                acts::bind(root, socket, path, *can_be_swapped)
            }
            Job::OnPort { socket, address } => acts::reach(socket, operation, *address),
            Job::Reopen(file) => acts::reopen(file, operation),
        };
        before.map(stat::umask);
        match verdict {
            // A link is in the way, which Landlock can judge.
            Err(Errno::ELOOP) if !self.is_last_word => Verdict::Continue,
            verdict => verdict.unwrap_or_else(|errno| Verdict::Fail(errno as i32)),
        }
    }

    pub(crate) fn run(self) -> Verdict {
        if self.caller.ids.is_none() {
            return self.perform();
        }
        Verdict::Later(Box::new(move || {
            let mut ids = self.caller.ids.iter();
            match set_thread_apart().and_then(|()| ids.try_for_each(assume_on_this_thread)) {
                Ok(()) => self.perform(),
                Err(errno) => Verdict::Fail(errno as i32),
            }
        }))
    }
}
