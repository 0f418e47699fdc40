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

pub use running::AttachError;
use tb_policy::event::Event;

/// Where a source's events go.
pub trait Sink {
    fn event(&mut self, event: Event);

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
