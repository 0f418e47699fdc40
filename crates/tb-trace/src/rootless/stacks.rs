//! Decides which calls get a stack, and takes it.

use std::{
    hash::Hash,
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};
use tb_abi::wire::STACK_BYTES;
use tb_policy::{event::Operation, evidence::Stack};
use tb_supervisor::{Task, frame_registers, proc};

use crate::{
    running,
    tree::{Registers, Tree, hash},
};

/// In each period: how many stacks are taken of one kind of call, and of one operation, by the
/// threads of one name.
const BY_KIND: u32 = 64;
const BY_OPERATION: u32 = 8;
const PERIOD: Duration = Duration::from_secs(1);

/// One task's part.
#[derive(Default)]
pub(super) struct Sampling {
    /// The operations that it has begun.
    begun: HashSet<u64>,
    /// The operation that it has been stopped for, and then that one's stack.
    wanted: Option<(u64, Option<Stack>)>,
}

pub(super) struct Allowances {
    used: HashMap<u64, u32>,
    since: Instant,
}

impl Default for Allowances {
    fn default() -> Self {
        Self { used: HashMap::default(), since: Instant::now() }
    }
}

impl Allowances {
    fn allows(&mut self, key: impl Hash, most: u32) -> bool {
        let used = self.used.entry(hash(key)).or_default();
        *used += 1;
        *used <= most
    }

    pub(super) fn allows_birth(&mut self, role: u64) -> bool {
        self.allows(role, BY_KIND)
    }

    pub(super) fn renew_if_due(&mut self) {
        if self.since.elapsed() >= PERIOD {
            *self = Self::default();
        }
    }
}

impl Sampling {
    /// Whether a stack should be taken before the task, which has a `role`, goes on with the operation.
    pub(super) fn wants(
        &mut self,
        operation: &Operation,
        role: impl FnOnce() -> u64,
        allowances: &mut Allowances,
    ) -> bool {
        let key = hash(operation);
        let is_wanted = self.begun.insert(key) && {
            let (role, kind) = (role(), (operation.call, operation.values, operation.family()));
            allowances.allows((role, key), BY_OPERATION) && allowances.allows((role, kind), BY_KIND)
        };
        if is_wanted {
            self.wanted = Some((key, None));
        }
        is_wanted
    }

    pub(super) fn taken(&mut self, stack: Option<Stack>) {
        self.wanted = self.wanted.take().map(|(key, _)| (key, stack));
    }

    /// The stack that was taken for the operation. A signal handler's calls may come first.
    pub(super) fn claim(&mut self, operation: &Operation) -> Option<Stack> {
        self.wanted.take_if(|(key, _)| *key == hash(operation))?.1
    }
}

/// The stack of a task that is stopped for the tracer, in a call.
pub(super) fn take(tree: &mut Tree, task: Task) -> Option<Stack> {
    let (call, [instruction, stack_pointer, frame_pointer, first_argument]) =
        frame_registers(task)?;
    let mut bytes = [0; STACK_BYTES];
    let length = proc::read_some(task, stack_pointer, &mut bytes).ok()?;
    let registers = Registers { call, instruction, stack_pointer, frame_pointer, first_argument };
    tree.space(task)?.borrow_mut().get_or_insert_with(|| running::space(task));
    tree.locate(task, registers, (&bytes[..length], stack_pointer))
}
