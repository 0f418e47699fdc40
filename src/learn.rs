//! `tb learn`.

use anyhow::{Result, anyhow};
use tb_learn::{Learned, Observations};
use tb_policy::{Policy, Syscall, event::Event};
use tb_supervisor::{Invoker, Launch, Signals};
use tb_trace::{Ending, Sink, ebpf};

use crate::{
    FAILED_AROUND_PROGRAM,
    cli::{Learn, Lsm, Recording},
    store::Destination,
    summary::{self, Saved},
    terminal::{self, counted, say},
};

#[derive(Default)]
struct Collector(Observations);

impl Sink for Collector {
    fn event(&mut self, event: Event) {
        self.0.add(event);
    }

    fn outlived(&mut self, tasks: usize) {
        say(format_args!(
            "the program left {} running; recording goes on until Ctrl-C",
            counted(tasks, "thread")
        ));
    }
}

fn record(
    launch: &Launch,
    options: &Recording,
    allow_io_uring: bool,
    sink: &mut dyn Sink,
) -> Result<Ending> {
    let mut recorder = ebpf::Recorder::load(options.buffer_size)?;
    match options.lsm {
        Lsm::Always => {
            recorder.add_lsm_hooks().map_err(|why| anyhow!("BPF LSM does not work here: {why}"))?
        }
        // Without the hooks, a recording in which a ring is used says that it is incomplete.
        Lsm::Auto if allow_io_uring => drop(recorder.add_lsm_hooks()),
        Lsm::Auto | Lsm::Never => {}
    }
    Ok(recorder.record(launch, &Signals::hold()?, allow_io_uring, sink)?)
}

fn allows_io_uring(policy: &Policy) -> bool {
    policy
        .programs
        .values()
        .any(|program| program.syscalls().contains(&Syscall::named("io_uring_setup")))
}

/// Puts a run's policy in its file, or beside it if that would do harm.
fn save(run: &Policy, destination: &Destination, replace: bool) -> Result<Saved> {
    let set_aside = |label| {
        let beside = destination.beside(label);
        beside.write(run, &[]).map(|()| Saved::Beside(beside.name))
    };
    if !run.is_complete() {
        return set_aside("incomplete");
    }
    let _lock = destination.lock();
    // It is read again, as somebody may have edited it during the run.
    let existing = match destination.read() {
        Ok(existing) => existing,
        Err(error) => {
            terminal::error(format_args!("{error:#}"));
            return set_aside("new");
        }
    };
    match existing.policy {
        Some(before) if !replace => {
            let mut after = before.clone();
            after.extend(run.clone());
            if after != before {
                destination.write(&after, &[existing.text])?;
            }
            Ok(Saved::Extended(before))
        }
        _ => destination.write(run, &[existing.text]).map(|()| Saved::New),
    }
}

pub(crate) fn run(arguments: Learn) -> Result<u8> {
    let Learn { policy, replace, recording, command } = arguments;
    let invoker = Invoker::find()?;
    let destination = Destination::new(&policy.path, invoker.as_ref())?;
    let existing = destination.read()?.policy.filter(|_| !replace);
    let allow_io_uring = recording.allow_io_uring || existing.as_ref().is_some_and(allows_io_uring);

    let launch = Launch { command, invoker: invoker.filter(|_| !recording.as_root) };
    let mut collector = Collector::default();
    let ending = record(&launch, &recording, allow_io_uring, &mut collector)?;
    let learned: Learned = collector.0.learn();
    // Freeing a large recording piece by piece takes longer than exiting.
    std::mem::forget(collector);
    let saved = save(&learned.policy, &destination, replace)?;
    // The policy is safe, whatever has become of stderr.
    let _ = summary::print(&learned, ending, &saved, &destination.name);
    Ok(if matches!(saved, Saved::Beside(_)) { FAILED_AROUND_PROGRAM } else { ending.status.code() })
}
