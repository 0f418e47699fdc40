//! Puts questions one at a time, and remembers what the answers have granted during the run.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use foldhash::HashMap;
use tb_learn::{landlock::ports, pledge, threadbox};
use tb_policy::{
    Access, Direction, Endpoint, Errno, Host, Matter, PathPattern, Paths, Policy, Program, Promise,
    Rule, Variables,
    event::Operation,
    filter::{ALLOW, NOTIFY, Verdicts},
    grant::PathIndex,
};
use tb_supervisor::{Call, Task, Verdict};

use crate::{Answer, Asker, Deed, Mechanism, Question, calls::Calls, spelled};

const MAX_WIDER: usize = 3;

/// What an operation needs and the policy lacked when the run began.
#[derive(Default)]
pub(crate) struct Lacks {
    pub(crate) call: bool,
    pub(crate) paths: Vec<(PathBuf, Access)>,
    pub(crate) port: Option<Endpoint>,
}

impl Lacks {
    pub(crate) fn is_empty(&self) -> bool {
        !self.call && self.paths.is_empty() && self.port.is_none()
    }
}

/// The policy as the answers have left it.
struct Grown {
    policy: Policy,
    tree: Program,
    calls: Option<Verdicts>,
    /// Only those that were added, with their variables put in.
    paths: Paths,
    /// The files that a task may run, this once.
    runs: HashMap<Task, Vec<PathBuf>>,
}

pub(crate) struct Asking {
    asker: Arc<dyn Asker>,
    mechanism: Mechanism,
    variables: Variables,
    turn: Mutex<()>,
    grown: Mutex<Grown>,
}

impl Asking {
    pub(crate) fn new(
        asker: Arc<dyn Asker>,
        policy: &Policy,
        mechanism: Mechanism,
        variables: Variables,
    ) -> Self {
        let (calls, paths, runs) = <_>::default();
        let grown = Grown { policy: policy.clone(), tree: policy.tree(), calls, paths, runs };
        Self { asker, mechanism, variables, turn: Mutex::default(), grown: grown.into() }
    }

    fn grown(&self) -> MutexGuard<'_, Grown> {
        self.grown.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn grants(&self, path: &Path, access: Access) -> bool {
        PathIndex::new(&self.grown().paths).covers(&spelled(path), access)
    }

    /// Whether the user let a task run `file`.
    pub(crate) fn let_run(&self, task: Task, file: &Path) -> bool {
        let once = self.grown().runs.remove(&task).unwrap_or_default();
        once.iter().any(|allowed| allowed == file) || self.grants(file, Access::Execute)
    }

    /// Takes out of `lacks` what has been granted since the run began.
    pub(crate) fn update(&self, call: &Call, lacks: &mut Lacks) {
        lacks.paths.retain(|(path, access)| !self.grants(path, *access));
        let grown = self.grown();
        let verdict = grown.calls.as_ref().map(|it| it.verdict(call.syscall, call.arguments));
        lacks.call &= verdict != Some(ALLOW);
        lacks.port.take_if(|wanted| {
            let Host::Tcp(_, Some(port)) = wanted.host else { return false };
            ports(&grown.tree, wanted.direction).is_none_or(|ports| ports.contains(&port))
        });
    }

    /// As a policy must spell a path for it to hold in the next run too.
    fn spell(&self, path: &Path) -> PathPattern {
        let exact = self.variables.generalise(path);
        let is_id = |name: &str| path.starts_with("/proc") && name.parse::<Task>().is_ok();
        let names = exact.as_str().split('/').map(|name| if is_id(name) { "*" } else { name });
        PathPattern::from_spelling(names.collect::<Vec<_>>().join("/"))
    }

    fn question(&self, deed: Deed, operation: &Operation, lacks: &Lacks) -> Question {
        let wider = lacks
            .paths
            .first()
            .into_iter()
            .flat_map(|(path, _)| self.variables.trees_around(&self.spell(path)));
        let paths =
            lacks.paths.iter().map(|(path, access)| Matter::Path(*access, self.spell(path)));
        // A port that the kernel chose for the program will be another next time.
        let binds_any =
            ports(&self.grown().tree, Direction::Bind).is_some_and(|it| it.contains(&0));
        let port = lacks.port.as_ref().and_then(|_| tb_learn::endpoint(operation, binds_any));
        let is_only_call = lacks.paths.is_empty() && lacks.port.is_none();
        Question {
            deed,
            lacks: (paths.chain(port.map(Matter::Network)))
                .chain(lacks.call.then(|| Matter::Call(Rule::of(operation))))
                .collect(),
            wider: wider.take(MAX_WIDER).collect(),
            errno: Errno(if is_only_call { libc::EPERM } else { libc::EACCES } as u16),
            pledges: pledge::need(operation).least(),
            promises: Promise::each(threadbox::needs(operation)).collect(),
        }
    }

    fn remember(&self, question: &Question, answer: &Answer) {
        let (mut added, grown) = (Policy::default(), &mut *self.grown());
        if !question.apply(answer, &mut added) {
            return;
        }
        for (pattern, access) in added.tree().paths {
            if let Some(expanded) = self.variables.expand(&pattern) {
                grown.paths.entry(expanded).or_default().extend(access);
            }
        }
        grown.policy.merge(added);
        grown.tree = grown.policy.tree();
        grown.calls =
            Some(Calls::new(&grown.tree, self.mechanism).for_asking().verdicts(|_| false, NOTIFY));
    }

    /// Waits for the user. `Continue` means that the operation is allowed.
    pub(crate) fn settle(
        &self,
        call: &Call,
        deed: &Deed,
        operation: &Operation,
        mut lacks: Lacks,
    ) -> Verdict {
        let _turn = self.turn.lock();
        // The answer to another thread may have covered it.
        self.update(call, &mut lacks);
        if lacks.is_empty() {
            return Verdict::Continue;
        }
        if !tb_supervisor::proc::TaskStatus::of(call.task).is_alive() {
            return Verdict::Fail(libc::ESRCH);
        }
        let question = self.question(deed.clone(), operation, &lacks);
        let answer = self.asker.ask(&question);
        self.remember(&question, &answer);
        match answer {
            Answer::Deny(errno) => Verdict::Fail(errno.0.max(1).into()),
            Answer::Kill => Verdict::Kill,
            Answer::Once | Answer::Always | Answer::Widen(_) => {
                let run = lacks.paths.into_iter().filter(|(_, access)| *access == Access::Execute);
                self.grown().runs.insert(call.task, run.map(|(file, _)| file).collect());
                Verdict::Continue
            }
        }
    }
}
