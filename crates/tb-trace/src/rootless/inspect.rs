//! Reads single calls of tasks that tb does not otherwise follow.

use tb_policy::event::{Operation, Phase};
use tb_supervisor::{Call, Task};

use super::{freshness::Freshness, memory::Live, sockets::Sockets};
use crate::{
    arguments::{self, Reading},
    process::Process,
    resolve::Resolver,
    tree::Tree,
};

fn read(call: &Call, pids: [u32; 2], resolver: &mut Resolver) -> Reading {
    let (mut process, mut sockets) = (Process { pids, ..Process::default() }, Sockets::default());
    process.start_program();
    let mut live = Live {
        call,
        tid: call.task,
        process: &mut process,
        sockets: &mut sockets,
        freshness: &Freshness::default(),
        was_refused: false,
    };
    arguments::read(call.syscall, &mut live, resolver)
}

/// What a waiting call asks for, and the contents of the link that it would make. Each path is read
/// once, so the task cannot change the result, and nothing is kept, as links change between calls.
pub fn inspect(call: &Call) -> (Operation, Vec<u8>) {
    let Reading { operation, link_text, .. } = read(call, [call.task; 2], &mut Resolver::default());
    (operation, link_text)
}

/// Tells `tree`, in which it is `task`, of a call that a thread is asleep in.
pub(crate) fn observe_sleeping(tree: &mut Tree, task: Task, call: &Call, pids: [u32; 2]) {
    let mut resolver = Resolver::default();
    let reading = read(call, pids, &mut resolver);
    tree.observe_reading(task, Phase::Program, reading, &pids, &mut resolver);
}
