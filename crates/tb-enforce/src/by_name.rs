//! `tb run --as threadbox`: holds the threads of a program that declares nothing to the promises
//! that the policy has for their names.

use std::path::Path;

use foldhash::HashMap;
use tb_abi::{promise::Promises, threadbox::answer};
use tb_learn::{is_left_out, reads_limits, thread_row};
use tb_policy::{PathPattern, Program, Promise, Rule, Thread};
use tb_supervisor::{Call, Entry, Task, Verdict, proc};
use tb_threadbox::referee::{Referee, demand, exemption};
use tb_trace::rootless::{Loader, inspect};

use crate::{Remedy, Sandbox, Violation, guard::Charge};

struct State {
    program: PathPattern,
    /// Its name in the kernel when that was last looked at.
    name: Vec<u8>,
    /// The row of each name that has taken promises from it, with those that are left.
    bound: Vec<(String, Promises)>,
    is_first: bool,
    loader: Option<Loader>,
}

pub(crate) struct ByName<'a> {
    sandbox: &'a Sandbox<'a>,
    /// For threads that declare promises of their own, which hold as well.
    referee: Referee,
    tasks: HashMap<Task, State>,
    has_launched: bool,
}

fn union<'a>(threads: impl Iterator<Item = &'a Thread>) -> Promises {
    Promise::bits(threads.flat_map(|thread| &thread.threadbox))
}

impl State {
    fn new(program: PathPattern, name: Vec<u8>, is_first: bool) -> Self {
        Self { program, name, bound: Vec::new(), is_first, loader: None }
    }

    /// A later name can only take promises away.
    fn named(&mut self, name: Vec<u8>, program: Option<&Program>) {
        let row = thread_row(Some(&name), self.is_first, false);
        let forked = tb_learn::forked_row(&row);
        let its = union(
            program
                .into_iter()
                .flat_map(|program| [&row, &forked].map(|row| program.threads.get(row)))
                .flatten(),
        );
        let held = self.bound.last().map(|&(_, held)| held);
        if held.is_none_or(|held| !its.contains(held)) {
            self.bound.push((row, Promises(its.0 & held.unwrap_or(its).0)));
        }
        self.name = name;
    }
}

impl<'a> ByName<'a> {
    pub(crate) fn new(sandbox: &'a Sandbox) -> Self {
        Self {
            sandbox,
            referee: Referee::new(answer::TB),
            tasks: HashMap::default(),
            has_launched: false,
        }
    }

    fn by_name(&mut self, call: &Call) -> Result<Verdict, Violation> {
        // Before its exec, the first task is still tb's.
        if !self.has_launched {
            return Ok(Verdict::Continue);
        }
        // One whose parent was never heard of goes by its executable.
        let state = self.tasks.entry(call.task).or_insert_with(|| {
            let executable = tb_trace::executable_of(call.task).unwrap_or_default();
            State::new(self.sandbox.program_name(&executable), proc::name(call.task), true)
        });
        let program = self.sandbox.policy.programs.get(&state.program);
        // Another thread may have named it.
        let name = proc::name(call.task);
        if name != state.name {
            state.named(name, program);
        }
        if call.syscall.native_name() == "prctl" && call.arguments[0] as i32 == libc::PR_SET_NAME {
            proc::read_string(call.task, call.arguments[1], 15)
                .into_iter()
                .for_each(|name| state.named(name, program));
        }
        state.loader.take_if(|loader| !loader.makes(call));
        let unbound = || union(program.into_iter().flat_map(|program| program.threads.values()));
        let held = state.bound.last().map_or_else(unbound, |(_, held)| *held);
        let lacking = demand(call).lacking(if state.loader.is_some() {
            held.with(Promises::RPATH)
        } else {
            held
        });
        if lacking == Promises::NONE {
            return Ok(Verdict::Continue);
        }
        if let Some(verdict) = exemption(call) {
            return Ok(verdict);
        }
        let (operation, _) = inspect(call);
        if is_left_out(&operation) || reads_limits(&operation) {
            return Ok(Verdict::Fail(libc::EACCES));
        }
        let thread = state
            .bound
            .iter()
            .find(|(_, left)| !left.contains(lacking))
            .map_or_else(|| thread_row(None, state.is_first, false), |(row, _)| row.clone());
        let promises = if lacking.contains(Promises::NEVER) {
            Vec::new()
        } else {
            Promise::each(lacking).collect()
        };
        Err(Violation {
            program: state.program.clone(),
            thread,
            rule: Rule::of(&operation),
            remedy: Remedy::Promises(promises),
        })
    }

    pub(crate) fn rule(&mut self, call: &Call) -> (Verdict, Option<Charge>) {
        let (verdict, notice) = self.referee.rule(call);
        match if let Verdict::Continue = verdict { self.by_name(call) } else { Ok(verdict) } {
            Ok(verdict) => (verdict, notice.map(Charge::Notice)),
            Err(violation) => (Verdict::Kill, Some(Charge::Violation(violation))),
        }
    }

    pub(crate) fn spawned(&mut self, parent: Task, task: Task, is_thread: bool) {
        // What it inherits is the name that its parent had, whatever it has been given since.
        let Some(State { program, name, .. }) = self.tasks.get(&parent) else { return };
        self.tasks.insert(task, State::new(program.clone(), name.clone(), !is_thread));
    }

    pub(crate) fn executed(&mut self, task: Task, former: Task, entry: Entry) {
        self.tasks.remove(&former);
        let is_launched = !std::mem::replace(&mut self.has_launched, true);
        let executable = tb_trace::executable_of(task).unwrap_or_default();
        let (policy, own) =
            (self.sandbox.policy, self.sandbox.program_name(Path::new(&executable)));
        // The command may be another build of the program, and somewhere else.
        let stand_in =
            policy.launched.first().filter(|_| is_launched && !policy.programs.contains_key(&own));
        let (program, loader) =
            (stand_in.cloned().unwrap_or(own), Loader::of(task, &executable, entry));
        self.tasks.insert(task, State { loader, ..State::new(program, proc::name(task), true) });
    }

    pub(crate) fn exited(&mut self, task: Task) {
        self.tasks.remove(&task);
    }
}
