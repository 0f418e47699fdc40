//! `tb watch`. The source runs on the first thread, as it does for `tb learn`, and the view on others.

mod asking;
mod lines;

use std::{
    io::{self, IsTerminal, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{self, Sender},
    },
    thread::{Scope, ScopedJoinHandle},
};

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use tb_abi::threadbox::answer;
use tb_enforce::Asker;
use tb_policy::{Policy, event::Event, evidence::Evidence};
use tb_supervisor::{Call, Ending, Invoker, Launch, Signals, Status};
use tb_threadbox::referee::Referee;
use tb_trace::{Sink, Stance, rootless};
use tb_tui::{Console, Input, Model, Save, Screen, Setup};

use self::{asking::OnScreen, lines::Lines};
use crate::{
    FAILED_AROUND_PROGRAM,
    cli::{Run, Watch},
    collector::open_private,
    run::Enforcement,
    sources::{self, Recorder},
    store::{self, Destination},
    summary::how_it_ended,
    terminal::{counted, say, shown},
};

struct Feed {
    inputs: Sender<Input>,
    is_live: bool,
}

impl Sink for Feed {
    fn event(&mut self, event: Event) {
        // The view may have gone.
        let _ = self.inputs.send(Input::Event(event));
    }

    fn is_live(&self) -> bool {
        self.is_live
    }
}

enum Source {
    Launch(Recorder, Launch),
    Enforce(Box<Enforcement>),
    Attach(Recorder, u32),
    /// The model has it all.
    Trace,
}

impl Source {
    fn launch(&self) -> Option<&Launch> {
        match self {
            Self::Launch(_, launch) => Some(launch),
            Self::Enforce(enforcement) => Some(&enforcement.launch),
            Self::Attach(..) | Self::Trace => None,
        }
    }

    fn run(
        self,
        signals: &Signals,
        asker: Option<Arc<dyn Asker>>,
        sink: &mut dyn Sink,
    ) -> Result<Ending> {
        match self {
            Self::Enforce(enforcement) => {
                let mut recorder = rootless::Recorder::of_launch(&enforcement.launch, None, sink);
                let ending = enforcement.run(signals, asker, Some(&mut recorder))?;
                recorder.finish();
                Ok(ending)
            }
            Self::Trace => Ok(Ending::default()),
            Self::Attach(recorder, task) => recorder.attach(task, signals, sink),
            Self::Launch(recorder, launch) => {
                let mut referee = Referee::new(answer::TB);
                let mut judge = |call: &Call| {
                    let (verdict, notice) = referee.rule_on_any(call);
                    notice.into_iter().for_each(|notice| _ = writeln!(io::stderr(), "{notice}"));
                    verdict
                };
                recorder.launch(&launch, signals, Stance::Watching(&mut judge), sink)
            }
        }
    }
}

fn saver(arguments: &Watch, invoker: Option<Invoker>, mut known: Policy) -> Save {
    let path = arguments.policy.path.clone();
    let mut save = move |addition: &Policy, evidence: &Evidence| {
        let destination = Destination::new(&path, invoker.as_ref())?;
        known = destination.change(|policy| {
            // The file may have been deleted, and the addition alone would not run.
            if *policy == Policy::default() {
                policy.clone_from(&known);
            }
            policy.extend(addition.clone());
        })?;
        // The policy is saved, which is what was asked for.
        let _ = destination.keep_evidence(evidence, false);
        anyhow::Ok(known.clone())
    };
    Box::new(move |addition, evidence| {
        save(addition, evidence).map_err(|error| format!("{error:#}").lines().take(1).collect())
    })
}

/// Starts a thread that takes no signal, since the source's are the first thread's.
fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> io::Result<ScopedJoinHandle<'scope, T>> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = std::thread::Builder::new().spawn_scoped(scope, work);
    mask.thread_set_mask()?;
    thread
}

fn on_screen(arguments: &Watch, source: Source, model: Model) -> Result<Ending> {
    let subject = match (arguments.pid, &arguments.from) {
        (Some(pid), _) => format!("process {pid}"),
        (_, Some(trace)) => trace.display().to_string(),
        _ => arguments.command[0].display().to_string(),
    };
    let (signals, relay) = Signals::relayed()?;
    let (sender, inputs) = mpsc::channel();
    let (mut feed, has_failed) =
        (Feed { inputs: sender.clone(), is_live: true }, AtomicBool::new(false));
    let destination =
        arguments.ask.then(|| Destination::new(&arguments.policy.path, None)).transpose()?;
    let console = Console::open().context("cannot take the terminal over; use --lines")?;
    if let Some(user) = source.launch().and_then(|launch| launch.invoker.as_ref()) {
        // The program may open its terminal again, by name.
        std::os::unix::fs::fchown(io::stdout(), Some(user.uid.as_raw()), None)?;
    }
    let policy_name = arguments.policy.path.display().to_string();
    let screen = Screen::new(console, subject, policy_name, source.launch().is_some());
    let (questions, model_inputs) = (screen.questions(), sender.clone());
    let asker = destination
        .map(|destination| Arc::new(OnScreen { questions, model: model_inputs, destination }) as _);
    let (ending, left) = std::thread::scope(|scope| {
        let view = spawn(scope, || {
            screen.run(model, (sender, inputs), |it| relay.send(it), || has_failed.load(SeqCst))
        })?;
        let ending = source.run(&signals, asker, &mut feed);
        has_failed.store(ending.is_err(), SeqCst);
        let status = ending.as_ref().ok().and_then(|ending| ending.status);
        let _ = feed
            .inputs
            .send(Input::Ended(status.map_or("ended".to_owned(), |it| how_it_ended(Some(it)))));
        let left = view.join().map_err(|_| anyhow!("the screen failed"))?;
        anyhow::Ok((ending?, left?))
    })?;
    if left.violation_count > 0 {
        say(format_args!("{} left", counted(left.violation_count, "violation")));
    }
    if left.unsaved > 0 {
        say(format_args!("{} not saved", counted(left.unsaved, "decision")));
    }
    if ending.left_running > 0 && ending.status.is_some() {
        say(format_args!("the program left {} running", counted(ending.left_running, "thread")));
    }
    Ok(ending)
}

/// Returns the ending, and whether the recording was complete.
fn in_lines(source: Source, model: Model, lines: Lines) -> Result<(Ending, bool)> {
    let signals = Signals::hold()?;
    let (sender, inputs) = mpsc::channel();
    // With nobody to read on, an attached tb has no more to do. A launched program goes on.
    let is_attached = matches!(source, Source::Attach(..));
    let detach = move || {
        let _ = nix::sys::signal::kill(
            nix::unistd::Pid::this(),
            is_attached.then_some(Signal::SIGTERM),
        );
    };
    std::thread::scope(|scope| {
        let view = spawn(scope, move || lines.run(model, &inputs, detach))?;
        let ending = source.run(&signals, None, &mut Feed { inputs: sender, is_live: false });
        match view.join().map_err(|_| anyhow!("printing failed"))? {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok((ending?, true)),
            is_complete => Ok((ending?, is_complete.context("cannot print the events")?)),
        }
    })
}

pub(crate) fn run(mut arguments: Watch) -> Result<u8> {
    let invoker = Invoker::find()?;
    let mut policy = store::read_if_any(&arguments.policy.path)?;
    let has_screen = io::stdout().is_terminal()
        && std::env::var_os("TERM").is_none_or(|kind| kind != "dumb")
        && !(arguments.lines || arguments.json || arguments.output.is_some());
    // Nothing is refused, so the hooks that see into an io_uring are wanted wherever they work.
    (arguments.recording.allow_io_uring, arguments.recording.is_quiet) = (true, has_screen);

    let (mut trace, is_enforced) = (None, arguments.enforce || arguments.ask);
    policy = policy.or(is_enforced.then(Policy::default));
    let source = match (arguments.pid, &arguments.from) {
        (Some(pid), _) => Source::Attach(Recorder::choose(&arguments.recording, true)?, pid),
        (_, Some(file)) => {
            for recording in sources::group(std::slice::from_ref(file)) {
                recording.replay(Invoker::variables(invoker.as_ref()), trace.insert(Vec::new()))?;
            }
            Source::Trace
        }
        _ if is_enforced => {
            let (policy, command) = (arguments.policy.clone(), arguments.command.clone());
            let (ask, as_root) = (arguments.ask, arguments.recording.as_root);
            Source::Enforce(
                Enforcement::new(Run { policy, ask, as_root, command, ..Run::default() })?.into(),
            )
        }
        _ => {
            let invoker = invoker.clone().filter(|_| !arguments.recording.as_root);
            let launch = Launch { command: arguments.command.clone(), invoker };
            Source::Launch(Recorder::choose(&arguments.recording, false)?, launch)
        }
    };
    let save = saver(&arguments, invoker.clone(), policy.clone().unwrap_or_default());
    let model = Model::new(Setup { policy: policy.clone(), is_enforced, trace, save });
    let (ending, is_complete) = if has_screen {
        (on_screen(&arguments, source, model)?, true)
    } else {
        let out: Box<dyn Write + Send> = match &arguments.output {
            None if source.launch().is_some() => Box::new(io::stderr()),
            Some(path) if path != "-" => {
                anyhow::ensure!(
                    !arguments
                        .from
                        .iter()
                        .chain([&arguments.policy.path])
                        .any(|input| crate::learn::is_same_file(path, input)),
                    "--output would overwrite {}; name another file",
                    shown(path)
                );
                let file = open_private(path, invoker.as_ref())
                    .with_context(|| format!("cannot write {}", shown(path)))?;
                // A pipe or a device has no length.
                let _ = file.set_len(0);
                Box::new(file)
            }
            _ => Box::new(io::stdout()),
        };
        in_lines(source, model, Lines { out, is_json: arguments.json, policy, is_enforced })?
    };
    Ok(if is_complete { ending.status.map_or(0, Status::code) } else { FAILED_AROUND_PROGRAM })
}
