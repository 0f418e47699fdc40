//! Decides the calls that a sandbox's filter sends to the listener.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tb_abi::threadbox::answer;
use tb_learn::{is_left_out, pledge, thread_row};
use tb_policy::{
    Access, PathPattern, Pledge, Promise, Rule,
    event::Operation,
    filter::{ALLOW, NOTIFY, Verdicts},
    text::escape,
};
use tb_supervisor::{
    Call, Entry, Observer, Task, Verdict,
    proc::{self, TaskStatus},
};
use tb_threadbox::{notice::Notice, referee::Referee};
use tb_trace::rootless::inspect;

use crate::{
    Deed, Mechanism, Reporter, Sandbox, Trail, acts,
    asking::{Asking, Lacks},
    broker::Broker,
    by_name::ByName,
    calls::{is_exec, is_signal},
    errand::{self, Errand},
};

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
        self.policy.program_for(&own).map_or(own.clone(), |(known, _)| known.clone())
    }

    pub(crate) fn violation(
        &self,
        executable: &Path,
        thread: String,
        operation: &Operation,
    ) -> Violation {
        let lacking = |held| pledge::need(operation).least().difference(held).copied().collect();
        let promises = self.calls.promises.as_ref().map(lacking);
        Violation {
            program: self.program_name(executable),
            thread,
            rule: Rule::of(operation),
            remedy: promises.map_or(Remedy::Rule, Remedy::Pledges),
        }
    }
}

/// What is to be said about a call.
pub(crate) enum Charge {
    Violation(Violation),
    Notice(Notice),
}

/// What the rules on calls make of one.
enum Standing {
    Allowed,
    Lacking,
    Settled(Verdict),
}

/// What a call comes to.
enum Sequel {
    Now(Verdict),
    /// It would fail with this errno whatever was granted.
    Futile(i32),
    Errand(Box<Errand>),
}

impl Sequel {
    /// Follows it through, once it is in the trail.
    fn follow(self, entry: Option<(Trail, Deed)>) -> Verdict {
        let record = |verdict| match &entry {
            Some((trail, deed)) => trail.record(deed, verdict),
            None => verdict,
        };
        match self {
            Self::Now(verdict) => record(verdict),
            Self::Futile(errno) => record(Verdict::Fail(errno)),
            Self::Errand(errand) => match record(Verdict::Continue) {
                Verdict::Continue => errand.run(),
                unrecorded => unrecorded,
            },
        }
    }
}

pub(crate) struct Guard<'a> {
    sandbox: &'a Sandbox<'a>,
    /// What calls would get if there were no broker and no restrictions.
    granted: Verdicts,
    broker: Broker<'a>,
    by_name: Option<ByName<'a>>,
    asking: Option<Arc<Asking>>,
    referee: Referee,
    reporter: &'a mut dyn Reporter,
    /// The reason for the latest verdict, if that was to kill.
    charge: Option<Charge>,
}

fn executable_of(task: Task) -> PathBuf {
    tb_trace::executable_of(task).unwrap_or_default()
}

fn errno_of(action: u32) -> Verdict {
    Verdict::Fail((action & libc::SECCOMP_RET_DATA) as i32)
}

impl<'a> Guard<'a> {
    pub(crate) fn new(
        sandbox: &'a Sandbox,
        broker: Broker<'a>,
        reporter: &'a mut dyn Reporter,
    ) -> Self {
        let Sandbox { policy, mechanism, variables, .. } = sandbox;
        let asking = |asker| Arc::new(Asking::new(asker, policy, *mechanism, variables.clone()));
        Self {
            sandbox,
            granted: sandbox.granted(|_| false, NOTIFY),
            broker,
            by_name: (*mechanism == Mechanism::Threadbox).then(|| ByName::new(sandbox)),
            asking: sandbox.options.asker.clone().map(asking),
            charge: None,
            referee: Referee::new(answer::TB),
            reporter,
        }
    }

    fn deed(&self, task: Task, operation: &Operation) -> Deed {
        let (status, executable) = (TaskStatus::of(task), executable_of(task));
        let name = |task| proc::name(task).trim_ascii_end().to_vec();
        let (process, own) = (status.number("Tgid").unwrap_or(task), name(task));
        let program = self.sandbox.program_name(&executable);
        let its = self.sandbox.policy.programs.get(&program);
        let is_listed = its.is_some_and(|its| its.threads.contains_key(&escape(&own)));
        // A name that the first thread has too was only inherited, unless the policy knows it.
        let given = (is_listed || own != name(process)).then_some(&own[..]);
        let is_forked = status.number("PPid").is_some_and(|it| executable_of(it) == executable);
        Deed {
            program,
            thread: thread_row(given, process == task, is_forked),
            process,
            task,
            operation: operation.describe(|path| self.sandbox.variables.generalise(path)),
        }
    }

    fn violated(&mut self, task: Task, operation: &Operation) -> Verdict {
        let thread = self.deed(task, operation).thread;
        let violation = self.sandbox.violation(&executable_of(task), thread, operation);
        self.bring((Verdict::Kill, Some(Charge::Violation(violation))))
    }

    /// A kill is reported only when it is carried out.
    fn bring(&mut self, (verdict, charge): (Verdict, Option<Charge>)) -> Verdict {
        self.charge = charge;
        if !matches!(verdict, Verdict::Kill) {
            self.report();
        }
        verdict
    }

    fn report(&mut self) {
        match self.charge.take() {
            Some(Charge::Violation(violation)) => self.reporter.violation(violation),
            Some(Charge::Notice(notice)) => self.reporter.notice(notice),
            None => {}
        }
    }

    fn standing(&mut self, call: &Call) -> Standing {
        let action = match self.sandbox.rules.refusal(call) {
            Some(action) => return Standing::Settled(errno_of(action)),
            None => self.granted.verdict(call.syscall, call.arguments),
        };
        let verdict = match (action, &mut self.by_name) {
            (NOTIFY, Some(by_name)) => {
                let ruling = by_name.rule(call);
                self.bring(ruling)
            }
            (ALLOW, None) if self.sandbox.calls.has_threadbox => {
                let (verdict, notice) = self.referee.rule_on_any(call);
                self.bring((verdict, notice.map(Charge::Notice)))
            }
            (ALLOW, _) => Verdict::Continue,
            (NOTIFY, None) if is_signal(call.syscall) => {
                let is_itself = TaskStatus::of(call.task).has_own_id(call.arguments[0] as u32);
                return if is_itself { Standing::Allowed } else { Standing::Lacking };
            }
            (NOTIFY, None) => return Standing::Lacking,
            _ => errno_of(action),
        };
        if let Verdict::Continue = verdict { Standing::Allowed } else { Standing::Settled(verdict) }
    }

    fn serve(
        &self,
        call: &Call,
        operation: &Operation,
        link_text: Vec<u8>,
        on_port: bool,
    ) -> Sequel {
        match self.broker.errand(call, operation, link_text, on_port) {
            Ok(errand) => Sequel::Errand(errand.into()),
            Err(verdict) => Sequel::Now(verdict),
        }
    }

    /// Fills in the paths and the port that an operation lacks, which is otherwise left to Landlock.
    fn examine(
        &self,
        call: &Call,
        operation: &Operation,
        link_text: Vec<u8>,
        lacks: &mut Lacks,
    ) -> Sequel {
        let was_granted =
            |path: &Path, access| self.asking.as_ref().is_some_and(|it| it.grants(path, access));
        lacks.paths = self.broker.lacks(call, operation, was_granted);
        lacks.port = self.sandbox.lacking_port(operation);
        let may_be_futile = is_exec(call.syscall) || !lacks.paths.is_empty();
        let sequel = match may_be_futile.then(|| self.broker.futile(call, operation)).flatten() {
            Some(errno) => {
                lacks.paths.clear();
                Sequel::Futile(errno as i32)
            }
            None => self.serve(call, operation, link_text, lacks.port.is_some()),
        };
        self.asking.iter().for_each(|asking| asking.update(call, lacks));
        sequel
    }

    fn decide(&mut self, call: &Call, standing: Standing) -> Verdict {
        let Sandbox { rules, options, .. } = self.sandbox;
        let (mut operation, link_text) = inspect(call);
        self.broker.clarify(call, &mut operation);
        let is_logged = rules.log(call, &operation);
        let denial = rules.denial(&operation).map(|errno| Verdict::Fail(errno.0.into()));
        let asking = self.asking.clone().filter(|_| !is_left_out(&operation));
        let refused = || Sequel::Now(Verdict::Fail(libc::EACCES));

        let mut lacks = Lacks::default();
        let mut sequel = match (standing, denial) {
            (Standing::Settled(verdict), _) | (_, Some(verdict)) => Sequel::Now(verdict),
            (Standing::Lacking, _) if is_left_out(&operation) => refused(),
            (Standing::Lacking, _) if asking.is_none() => {
                Sequel::Now(self.violated(call.task, &operation))
            }
            (Standing::Allowed, _) if !is_logged && !self.broker.takes_all() => {
                self.serve(call, &operation, link_text, false)
            }
            (standing, None) => {
                lacks.call = matches!(standing, Standing::Lacking);
                self.examine(call, &operation, link_text, &mut lacks)
            }
        };
        // Looking for a command in PATH is not running it.
        let is_search = is_exec(call.syscall) && matches!(sequel, Sequel::Futile(_));
        let trail = options.trail.clone().filter(|_| is_logged && !is_search);
        match asking {
            _ if lacks.is_empty() => {}
            None => sequel = refused(),
            Some(asking) => {
                let (call, deed) = (*call, self.deed(call.task, &operation));
                return Verdict::Later(Box::new(move || {
                    let answer = match errand::set_thread_apart() {
                        Ok(()) => asking.settle(&call, &deed, &operation, lacks),
                        Err(errno) => Verdict::Fail(errno as i32),
                    };
                    let is_allowed = matches!(answer, Verdict::Continue);
                    if is_allowed { sequel } else { Sequel::Now(answer) }
                        .follow(trail.zip(Some(deed)))
                }));
            }
        }
        sequel.follow(trail.map(|trail| (trail, self.deed(call.task, &operation))))
    }
}

impl Observer for Guard<'_> {
    fn intercepted(&mut self, call: &Call) -> Verdict {
        self.charge = None;
        self.broker.callers.note(call);
        let is_brokered = self.broker.is_needed() && acts::act_of(call.syscall).is_some();
        match self.standing(call) {
            standing if is_brokered || self.sandbox.rules.concern(call) => {
                self.decide(call, standing)
            }
            Standing::Lacking => self.decide(call, Standing::Lacking),
            Standing::Allowed => Verdict::Continue,
            Standing::Settled(verdict) => verdict,
        }
    }

    fn intercepted_launch(&mut self, call: &Call) -> Verdict {
        match self.sandbox.rules.concern(call) {
            true => self.decide(call, Standing::Allowed),
            false => Verdict::Continue,
        }
    }

    fn kills(&mut self) {
        self.report();
    }

    fn spawned(&mut self, parent: Task, task: Task, is_thread: bool) {
        self.broker.callers.inherit(parent, task);
        self.by_name.iter_mut().for_each(|by_name| by_name.spawned(parent, task, is_thread));
    }

    fn executed(&mut self, task: Task, former: Task, entry: Entry) {
        self.broker.callers.inherit(former, task);
        self.by_name.iter_mut().for_each(|by_name| by_name.executed(task, former, entry));
        // tb cannot make an exec for the program, so it checks what the kernel has really loaded.
        let Some(asking) = self.asking.as_ref().filter(|_| self.sandbox.asks_about_files()) else {
            return;
        };
        let file = executable_of(task);
        let is_nameless = file == Path::new(tb_trace::NAMELESS);
        if !asking.let_run(former, &file)
            && !is_nameless
            && !self.broker.grants(&file, Access::Execute)
        {
            let _ = kill(Pid::from_raw(task as i32), Signal::SIGKILL);
        }
    }

    fn exited(&mut self, task: Task) {
        self.by_name.iter_mut().for_each(|by_name| by_name.exited(task));
    }

    fn outlived(&mut self, processes: usize) {
        self.reporter.outlived(processes);
    }
}
