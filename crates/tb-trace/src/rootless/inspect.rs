//! Reads single calls of tasks that tb does not otherwise follow.

use tb_policy::event::{Operation, Phase};
use tb_supervisor::{Call, Task};

use super::{memory::Live, sockets::Sockets};
use crate::{
    arguments::{self, Reading},
    process::Process,
    resolve::Resolver,
    tree::Tree,
};

#[derive(Default)]
pub struct Inspector(Resolver);

impl Inspector {
    fn read(&mut self, call: &Call, pids: [u32; 2]) -> Reading {
        let (mut process, mut sockets) =
            (Process { pids, ..Process::default() }, Sockets::default());
        process.start_program();
        let mut live = Live {
            call,
            tid: call.task,
            process: &mut process,
            sockets: &mut sockets,
            closing: &[],
            was_refused: false,
        };
        arguments::read(call.syscall, &mut live, &mut self.0)
    }

    /// What a waiting call asks for, and the contents of the link that it would make. Each path is
    /// read once, so the task cannot change the result.
    pub fn inspect(&mut self, call: &Call) -> (Operation, Vec<u8>) {
        let Reading { operation, link_text, .. } = self.read(call, [call.task; 2]);
        (operation, link_text)
    }

    /// Lets changes to directories show.
    pub fn refresh(&mut self) {
        self.0.forget_directories();
    }
}

/// Tells `tree`, in which it is `task`, of a call that a thread is asleep in.
pub(crate) fn observe_sleeping(tree: &mut Tree, task: Task, call: &Call, pids: [u32; 2]) {
    let mut inspector = Inspector::default();
    let reading = inspector.read(call, pids);
    tree.observe_reading(task, Phase::Program, reading, &pids, &mut inspector.0);
}
