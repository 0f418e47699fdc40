//! Decides the calls that a sandbox's filter sends to the listener.

use std::{fs, path::Path};

use tb_abi::threadbox::answer;
use tb_learn::{
    is_left_out,
    pledge::{self, Need},
    thread_row,
};
use tb_policy::{
    PathPattern, Pledge, Promise, Rule,
    event::Operation,
    filter::{ALLOW, Verdicts},
    text::escape,
};
use tb_supervisor::{
    Call, Observer, Verdict,
    proc::{self, TaskStatus},
};
use tb_threadbox::referee::Referee;
use tb_trace::rootless::Inspector;

use crate::{Reporter, Sandbox, broker::Broker};

/// A call that a sandbox does not allow.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Violation {
    pub program: PathPattern,
    /// As the policy names it.
    pub thread: String,
    pub rule: Rule,
    pub remedy: Remedy,
}

/// What in the policy would allow a call. An empty list means that nothing would.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remedy {
    Rule,
    Pledges(Vec<Pledge>),
    Promises(Vec<Promise>),
}

impl Sandbox<'_> {
    /// The policy's name for an executable.
    pub(crate) fn program_name(&self, executable: &Path) -> PathPattern {
        let own = self.variables.generalise(executable);
        self.policy.programs.keys().find(|known| known.covers(&own)).cloned().unwrap_or(own)
    }

    pub(crate) fn violation(
        &self,
        executable: &Path,
        thread: String,
        operation: &Operation,
    ) -> Violation {
        let promises = self.calls.promises.as_ref().map(|held| match pledge::need(operation) {
            Need::All(all) => {
                all.iter().copied().filter(|promise| !held.contains(promise)).collect()
            }
            Need::Any(any) => any[..1].to_vec(),
            Need::Never => Vec::new(),
        });
        Violation {
            program: self.program_name(executable),
            thread,
            rule: Rule::of(operation),
            remedy: promises.map_or(Remedy::Rule, Remedy::Pledges),
        }
    }
}

pub(crate) struct Guard<'a> {
    sandbox: &'a Sandbox<'a>,
    /// What calls would get if there were no broker.
    unbrokered: Verdicts,
    broker: Broker<'a>,
    inspector: Inspector,
    referee: Referee,
    reporter: &'a mut dyn Reporter,
}

impl<'a> Guard<'a> {
    pub(crate) fn new(
        sandbox: &'a Sandbox,
        broker: Broker<'a>,
        reporter: &'a mut dyn Reporter,
    ) -> Self {
        Self {
            sandbox,
            unbrokered: sandbox.calls.verdicts(|_| false),
            broker,
            inspector: Inspector::default(),
            referee: Referee::new(answer::TB),
            reporter,
        }
    }

    fn report(&mut self, call: &Call, status: &TaskStatus, operation: &Operation) {
        let executable = fs::read_link(format!("/proc/{}/exe", call.task)).unwrap_or_default();
        let name = |task| proc::name(task).trim_ascii_end().to_vec();
        let (process, own) = (status.number("Tgid").unwrap_or(call.task), name(call.task));
        let program = self.sandbox.policy.programs.get(&self.sandbox.program_name(&executable));
        let is_listed = program.is_some_and(|program| program.threads.contains_key(&escape(&own)));
        // A name that the first thread has too was only inherited, unless the policy knows it.
        let given = (is_listed || own != name(process)).then_some(&own[..]);
        let is_forked = status.number("PPid").is_some_and(|parent| {
            fs::read_link(format!("/proc/{parent}/exe")).is_ok_and(|theirs| theirs == executable)
        });
        let thread = thread_row(given, process == call.task, is_forked);
        self.reporter.violation(self.sandbox.violation(&executable, thread, operation));
    }
}

impl Observer for Guard<'_> {
    fn intercepted(&mut self, call: &Call) -> Verdict {
        let is_allowed = self.unbrokered.verdict(call.syscall, call.arguments) == ALLOW;
        if is_allowed && self.sandbox.calls.has_threadbox {
            let (verdict, notice) = self.referee.rule(call);
            notice.into_iter().for_each(|notice| self.reporter.notice(notice));
            if !matches!(verdict, Verdict::Continue) || !self.broker.is_needed() {
                return verdict;
            }
        }
        let (operation, link_text) = self.inspector.inspect(call);
        if is_allowed {
            let verdict = self.broker.serve(call, &operation, &link_text);
            if let Verdict::Done = verdict {
                self.inspector.refresh();
            }
            return verdict;
        }
        if is_left_out(&operation) {
            return Verdict::Fail(libc::EACCES);
        }
        let status = TaskStatus::of(call.task);
        let is_itself = ["NStgid", "NSpid"]
            .iter()
            .any(|id| status.number(id) == Some(call.arguments[0] as u32));
        if is_itself && crate::calls::is_signal(call.syscall) {
            return Verdict::Continue;
        }
        self.report(call, &status, &operation);
        Verdict::Kill
    }

    fn intercepted_launch(&mut self, _call: &Call) -> Verdict {
        Verdict::Continue
    }

    fn tick(&mut self) {
        self.inspector.refresh();
    }

    fn outlived(&mut self, processes: usize) {
        self.reporter.outlived(processes);
    }
}
