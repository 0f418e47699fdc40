//! What is kept of each task of a log, and what it shares with the other threads of its process.

use std::{cell::RefCell, collections::BTreeSet, rc::Rc};

use tb_supervisor::Task;

use super::loader::Stage;
use crate::process::{Process, Slot};

/// What the threads of a process have in common, even where each has its own [`Process`].
#[derive(Default)]
pub(super) struct Family {
    /// It has called `exit_group`. With -qq, nothing else says that the threads are gone.
    pub(super) has_exited: bool,
    /// How often it has changed directory since it had threads, and the threads that relied on one.
    moves: u32,
    reliant: BTreeSet<Task>,
}

pub(super) struct State {
    pub(super) process: Rc<RefCell<Process>>,
    pub(super) family: Rc<RefCell<Family>>,
    /// How many of the family's moves it made, or was born after.
    moves: u32,
    pub(super) stage: Stage,
    pub(super) has_called: bool,
    /// The descriptor that its unfinished call is on, as it was when the call began.
    pub(super) blocked_on: Option<(i32, Slot)>,
}

impl State {
    /// That of a process's first thread.
    pub(super) fn new(process: Process) -> Self {
        Self::sharing(Rc::new(Process { is_partial: false, ..process }.into()), Rc::default(), 0)
    }

    fn sharing(process: Rc<RefCell<Process>>, family: Rc<RefCell<Family>>, moves: u32) -> Self {
        Self { process, family, moves, stage: Stage::Program, has_called: false, blocked_on: None }
    }

    /// That of a thread which it starts. One that `is_read_apart` must not see what comes later.
    pub(super) fn sibling(&self, is_read_apart: bool) -> Self {
        let process = if is_read_apart { self.part() } else { self.process.clone() };
        Self::sharing(process, self.family.clone(), self.moves)
    }

    /// A copy of its process, after which neither sees what is done to the other.
    pub(super) fn part(&self) -> Rc<RefCell<Process>> {
        self.process.borrow_mut().is_partial = true;
        Rc::new(RefCell::clone(&self.process))
    }

    /// Notes a call of a thread that is read apart, which `relies` on the working directory or `moves`
    /// it. Returns false if the order of the threads' calls then matters.
    pub(super) fn uses_directory(&mut self, task: Task, relies: bool, moves: bool) -> bool {
        let mut family = self.family.borrow_mut();
        let is_behind = relies && self.moves < family.moves;
        family.reliant.extend(relies.then_some(task));
        self.moves += u32::from(moves);
        family.moves += u32::from(moves);
        !is_behind && (!moves || family.reliant.iter().all(|&other| other == task))
    }
}
