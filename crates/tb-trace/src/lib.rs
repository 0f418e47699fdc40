//! Event sources. Each yields the same [`Event`]s, so nothing downstream knows which it was.

mod address;
pub mod ebpf;
mod resolve;
mod tree;

use tb_policy::event::Event;
use tb_supervisor::Status;

/// Where a source's events go.
pub trait Sink {
    fn event(&mut self, event: Event);

    /// The program has exited, and recording goes on for this many tasks that it left running.
    fn outlived(&mut self, _tasks: usize) {}
}

impl Sink for Vec<Event> {
    fn event(&mut self, event: Event) {
        self.push(event);
    }
}

/// How a live recording ended.
#[derive(Clone, Copy, Debug)]
pub struct Ending {
    pub status: Status,
    /// Tasks that were still running when the user stopped the recording.
    pub left_running: usize,
}
