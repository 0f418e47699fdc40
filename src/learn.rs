//! `tb learn`.

use std::{io, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result, ensure};
use tb_learn::{Learned, Observations};
use tb_policy::{Policy, Syscall};
use tb_supervisor::{Ending, Invoker, Launch, Status};

use crate::{
    FAILED_AROUND_PROGRAM,
    cli::Learn,
    collector::Collector,
    sources,
    store::Destination,
    summary::{self, Saved},
    terminal::{self, shown},
};

pub(crate) fn allows_io_uring(policy: &Policy) -> bool {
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
        before => {
            // What a person has ruled out is not the run's to replace.
            let restrictions = before.unwrap_or_default().restrictions;
            destination.write(&Policy { restrictions, ..run.clone() }, &[existing.text])?;
            Ok(Saved::New)
        }
    }
}

pub(crate) fn is_same_file(first: &Path, second: &Path) -> bool {
    let identity =
        |path: &Path| path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
    first == second || (identity(first).is_some() && identity(first) == identity(second))
}

fn learn(mut observations: Observations) -> Learned {
    let learned = Learned { evidence: observations.evidence(), ..observations.learn() };
    // Freeing a large recording piece by piece takes longer than exiting.
    std::mem::forget(observations);
    learned
}

/// Returns what was learned, how the recording ended, and whether its trace was saved.
fn record(
    arguments: &Learn,
    invoker: Option<&Invoker>,
) -> Result<(Learned, Ending, io::Result<()>)> {
    let Learn { policy, pid, from, save_trace, command, recording, .. } = arguments;
    let recordings = sources::group(from);
    if let Some(trace) = save_trace {
        ensure!(
            recordings.len() <= 1,
            "a trace holds one recording; give --save-trace one at a time"
        );
        let is_taken = from.iter().chain([&policy.path]).any(|other| is_same_file(trace, other));
        ensure!(!is_taken, "--save-trace would overwrite {}; name another file", shown(trace));
    }

    let mut collector = Collector::new(save_trace.as_deref(), invoker)?;
    let ending = match (pid, recordings.first()) {
        (Some(pid), _) => sources::attach(*pid, recording, &mut collector)?,
        (_, Some(first)) => {
            first.replay(Invoker::variables(invoker), &mut collector).map(|()| Ending::default())?
        }
        _ => {
            let launch = Launch {
                command: command.clone(),
                invoker: invoker.filter(|_| !recording.as_root).cloned(),
            };
            sources::launch(&launch, recording, &mut collector)?
        }
    };
    let (observations, trace_saved) = collector.finish();
    let mut learned = learn(observations);
    for other in recordings.iter().skip(1) {
        let mut collector = Collector::new(None, None)?;
        other.replay(Invoker::variables(invoker), &mut collector)?;
        learned.merge(learn(collector.finish().0));
    }
    Ok((learned, ending, trace_saved))
}

pub(crate) fn run(mut arguments: Learn) -> Result<u8> {
    let invoker = Invoker::find()?;
    let destination = Destination::new(&arguments.policy.path, invoker.as_ref())?;
    let existing = destination.read()?.policy.filter(|_| !arguments.replace);
    arguments.recording.allow_io_uring |= existing.as_ref().is_some_and(allows_io_uring);

    let (learned, ending, trace_saved) = record(&arguments, invoker.as_ref())?;
    let saved = save(&learned.policy, &destination, arguments.replace)?;
    if !matches!(saved, Saved::Beside(_))
        && let Err(error) =
            destination.keep_evidence(&learned.evidence, matches!(saved, Saved::New))
    {
        terminal::error(format_args!("{error:#}"));
    }
    // The policy is safe, whatever has become of stderr.
    let _ = summary::print(&learned, ending, &saved, &destination.name);
    trace_saved.context("the trace was not saved whole")?;
    Ok(match saved {
        Saved::Beside(_) => FAILED_AROUND_PROGRAM,
        _ => ending.status.map_or(0, Status::code),
    })
}
