//! Lets a second observer follow a sandboxed tree.

use tb_supervisor::{Call, Entry, Observer, Task, Verdict};
use tb_trace::rootless::Recorder;

/// Is told what the tracer sees, and decides nothing: none of the `intercepted` methods is called.
/// To see every call, it answers [`Observer::needs_every_result`] with `true`.
pub trait Witness: Observer {
    /// The first task exists, and has yet to run. Its exec is the first call that is `entered`.
    fn launched(&mut self, task: Task);
}

impl Witness for Recorder<'_, '_> {
    fn launched(&mut self, task: Task) {
        self.launched(task, true);
    }
}

pub(crate) struct Witnessed<'a, G> {
    pub(crate) guard: G,
    pub(crate) witness: &'a mut dyn Witness,
    /// The witness has been told of an exec that may yet fail, as the command is looked for in PATH.
    pub(crate) is_launching: bool,
}

impl<G: Observer> Observer for Witnessed<'_, G> {
    fn intercepted(&mut self, call: &Call) -> Verdict {
        self.guard.intercepted(call)
    }

    fn intercepted_again(&mut self, call: &Call) -> Verdict {
        self.guard.intercepted(call)
    }

    fn intercepted_launch(&mut self, call: &Call) -> Verdict {
        // The tracer has yet to stop this task, so it has not seen the call.
        if std::mem::replace(&mut self.is_launching, true) {
            self.witness.returned(call.task, -i64::from(libc::ENOENT));
        }
        self.witness.entered(call);
        self.guard.intercepted_launch(call)
    }

    fn kills(&mut self) {
        self.guard.kills();
    }

    fn entered(&mut self, call: &Call) {
        self.witness.entered(call);
    }

    fn returned(&mut self, task: Task, result: i64) {
        self.witness.returned(task, result);
    }

    fn needs_every_result(&self, task: Task) -> bool {
        self.witness.needs_every_result(task)
    }

    fn spawned(&mut self, parent: Task, task: Task, is_thread: bool) {
        self.guard.spawned(parent, task, is_thread);
        self.witness.spawned(parent, task, is_thread);
    }

    fn executed(&mut self, task: Task, former: Task, entry: Entry) {
        self.guard.executed(task, former, entry);
        self.witness.executed(task, former, entry);
    }

    fn exited(&mut self, task: Task) {
        self.guard.exited(task);
        self.witness.exited(task);
    }

    fn tick(&mut self) {
        self.guard.tick();
        self.witness.tick();
    }

    fn outlived(&mut self, tasks: usize) {
        self.guard.outlived(tasks);
    }
}
