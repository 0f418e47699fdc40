//! Event sources. Each yields the same [`Event`]s, so nothing downstream knows which it was.

mod address;
mod arguments;
pub mod ebpf;
pub mod executable;
mod process;
mod resolve;
pub mod rootless;
mod running;
pub mod saved;
pub mod strace;
mod tree;

pub use tree::OUTPUTS;

pub use running::{AttachError, NAMELESS, executable as executable_of};
use tb_policy::{
    event::Event,
    filter::{ALLOW, Filter, Verdicts},
};
use tb_supervisor::{Call, Verdict};

/// What a recorder does about the program that it launches.
pub enum Stance<'a> {
    /// Threadbox is not enforced, and io_uring gets ENOSYS unless it is allowed.
    Learning { allow_io_uring: bool },
    /// Nothing is added or lifted. A recorder that takes the one seccomp listener asks this about
    /// each call, in the place of Threadbox's own supervisor.
    Watching(&'a mut dyn FnMut(&Call) -> Verdict),
}

impl Stance<'_> {
    /// For a recorder that has no listener.
    fn filter(&self) -> Option<Filter> {
        let &Self::Learning { allow_io_uring } = self else { return None };
        Some(Verdicts::for_recording(ALLOW, allow_io_uring).compile())
    }

    fn allows_io_uring(&self) -> bool {
        !matches!(self, Self::Learning { allow_io_uring: false })
    }
}

/// Where a source's events go.
pub trait Sink {
    fn event(&mut self, event: Event);

    /// Whether repeats should be counted as they go, and not only when their thread ends.
    fn is_live(&self) -> bool {
        false
    }

    /// A live source has nothing more for now.
    fn idle(&mut self) {}

    /// The program has exited, and recording goes on for this many tasks that it left running.
    fn outlived(&mut self, _tasks: usize) {}

    /// Recording has begun on this many threads that were already running.
    fn attached(&mut self, _tasks: usize) {}
}

impl Sink for Vec<Event> {
    fn event(&mut self, event: Event) {
        self.push(event);
    }
}
