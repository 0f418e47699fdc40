//! A witness sees a whole run, and the sandbox holds all the same. The supervisor must have the
//! process's signals to itself, so there is no test harness.

use std::path::PathBuf;

use tb_enforce::{Mechanism, Options, Reporter, Sandbox, Violation, Witness};
use tb_policy::{Policy, Syscall};
use tb_supervisor::{Call, Entry, Launch, Observer, Signals, Status, Task, Verdict};
use tb_threadbox::notice::Notice;

#[derive(Default)]
struct Diary {
    launched: Option<Task>,
    calls: Vec<(Task, &'static str, Option<i64>)>,
    programs: Vec<PathBuf>,
    spawned: usize,
    exited: usize,
}

impl Witness for Diary {
    fn launched(&mut self, task: Task) {
        self.launched = Some(task);
    }
}

impl Observer for Diary {
    fn intercepted(&mut self, _call: &Call) -> Verdict {
        panic!("a witness decides nothing")
    }

    fn entered(&mut self, call: &Call) {
        self.calls.push((call.task, call.syscall.native_name(), None));
    }

    fn returned(&mut self, task: Task, result: i64) {
        self.calls.iter_mut().rfind(|call| call.0 == task).unwrap().2 = Some(result);
    }

    fn needs_every_result(&self, _task: Task) -> bool {
        true
    }

    fn spawned(&mut self, _parent: Task, _task: Task, _is_thread: bool) {
        self.spawned += 1;
    }

    fn executed(&mut self, task: Task, _former: Task, _entry: Entry) {
        self.programs.push(std::fs::read_link(format!("/proc/{task}/exe")).unwrap());
    }

    fn exited(&mut self, _task: Task) {
        self.exited += 1;
    }
}

#[derive(Default)]
struct Violations(Vec<String>);

impl Reporter for Violations {
    fn violation(&mut self, violation: Violation) {
        self.0.push(violation.rule.to_string());
    }

    fn notice(&mut self, _notice: Notice) {}
    fn outlived(&mut self, _processes: usize) {}
}

fn watch(policy: &Policy, signals: &Signals, script: &str) -> (Option<Status>, Diary, Vec<String>) {
    let launch = Launch { command: ["sh", "-c", script].map(Into::into).into(), invoker: None };
    let sandbox = Sandbox::new(policy, Mechanism::Seccomp, &launch, Options::default()).unwrap();
    let (mut diary, mut violations) = (Diary::default(), Violations::default());
    let ending = sandbox.run(&launch, signals, &mut violations, Some(&mut diary)).unwrap();
    (ending.status, diary, violations.0)
}

fn main() {
    let (signals, mut policy) = (Signals::hold().unwrap(), Policy::default());
    policy.restrictions.deny.insert("read /etc/passwd".parse().unwrap(), "EIO".parse().unwrap());
    let (status, diary, _) = watch(&policy, &signals, "cat /etc/passwd 2> /dev/null; exit $?");
    assert_eq!(status, Some(Status::Exited(1)));
    assert_eq!((Some(diary.calls[0].0), diary.calls[0].1), (diary.launched, "execve"));
    assert!(diary.calls.iter().any(|call| call.1 == "openat" && call.2 == Some(-libc::EIO as i64)));
    assert!(diary.calls.iter().any(|call| call.1 == "brk" && call.2 > Some(0)));
    assert!(diary.programs.len() == 2 && diary.programs[1].ends_with("cat"));
    assert_eq!((diary.spawned, diary.exited), (1, 2));

    let mut policy = Policy::default();
    let program = policy.programs.entry("/bin/sh".parse().unwrap()).or_default();
    let all_but_exec = Syscall::all().filter(|call| !call.native_name().starts_with("execve"));
    program
        .runtime
        .syscalls
        .extend(all_but_exec.filter(|it| !it.is_compat()).map(tb_policy::Rule::from));
    assert_eq!(watch(&policy, &signals, "exit 3").0, Some(Status::Exited(3)));
    let (status, _, violations) = watch(&policy, &signals, "exec /bin/true");
    assert_eq!(
        (status, violations),
        (Some(Status::Killed(libc::SIGSYS as u8)), vec!["execve".into()])
    );
}
