//! `tb check`.

mod remedy;

use std::{io, os::fd::AsFd, path::Path};

use anyhow::{Result, anyhow, bail};
use nix::unistd::dup2_stdout;
use tb_diff::{Kind, Options, report::Report};
use tb_learn::Observations;
use tb_supervisor::{Ending, Invoker, Launch, Status};

use crate::{
    cli::{Check, ReportFormat},
    collector::Collector,
    diff::{self, output::Output, side::Loaded},
    learn::allows_io_uring,
    notes::is_go,
    sources,
    terminal::counted,
};

fn record(arguments: &Check) -> Result<(Observations, Ending)> {
    let invoker = Invoker::find()?.filter(|_| !arguments.recording.as_root);
    let launch = Launch { command: arguments.command.clone(), invoker };
    let mut collector = Collector::new(None, None)?;
    // A report for a machine has stdout to itself.
    let stdout = io::stdout().as_fd().try_clone_to_owned()?;
    if arguments.reporting.format != ReportFormat::Text {
        dup2_stdout(io::stderr())?;
    }
    let ending = sources::launch(&launch, &arguments.recording, &mut collector);
    dup2_stdout(stdout)?;
    Ok((collector.finish().0, ending?))
}

/// A program that stopped early has not shown all that it needs.
fn failure(status: Option<Status>, expected: &[u8]) -> Option<String> {
    let Some(status) = status else { return Some("the program had not ended".to_owned()) };
    let how = match status {
        Status::Exited(code) => format!("exited with status {code}"),
        Status::Killed(signal) => format!("was ended by signal {signal}"),
    };
    let code = status.code();
    (code != 0 && !expected.contains(&code))
        .then(|| format!("the program {how}; if it is meant to, add --expect-status {code}"))
}

fn check_run(arguments: &Check, old: &Loaded, options: Options) -> Result<Report> {
    let (mut observations, ending) = record(arguments)?;
    let learned = observations.learn();
    let options = Options { by_thread: arguments.by_thread, ..options };
    let mut findings = tb_diff::check_run(
        old.side(),
        &mut observations,
        &learned,
        |it| is_go(&learned, it),
        options,
    )?;
    // Freeing a large recording piece by piece takes longer than exiting.
    std::mem::forget(observations);

    let gaps =
        learned.policy.incomplete.iter().map(|it| format!("the recording is incomplete: {it}"));
    let doubts: Vec<_> = gaps.chain(failure(ending.status, &arguments.expect_status)).collect();
    findings.retain(|finding| match finding.kind {
        Kind::RestrictedUse => !arguments.expect_denials,
        // Nothing should be dropped on the word of a run that went wrong.
        _ => doubts.is_empty() || finding.is_growth(),
    });
    let mut notes: Vec<_> = old.notes().collect();
    notes.extend(learned.was_refused_io_uring.then(|| {
        "the program asked for an io_uring and was refused, as it would be under the policy".into()
    }));
    notes.extend((ending.left_running > 0).then(|| {
        format!(
            "the recording stopped with {} still running",
            counted(ending.left_running, "thread")
        )
    }));
    let (new, file) = ("this run".to_owned(), old.file_name());
    Ok(Report { is_check: true, old: old.name(), new, file, findings, doubts, notes, remedy: None })
}

fn refuse_incomplete(side: &Loaded) -> Result<()> {
    match side.incompleteness().next() {
        Some(why) => bail!("{}", tb_policy::text::Printable(why)),
        None => Ok(()),
    }
}

fn check(mut arguments: Check) -> Result<u8> {
    let (old, new) = match &arguments.new {
        Some(new) => {
            Loaded::read_both(&arguments.policy, new).map(|(old, new)| (old, Some(new)))?
        }
        None => (Loaded::read(&arguments.policy)?, None),
    };
    [&old].into_iter().chain(&new).try_for_each(refuse_incomplete)?;
    let learn_command = remedy::learn_command(&arguments);
    arguments.recording.allow_io_uring |= old.policy().is_some_and(allows_io_uring);
    let inputs: Vec<&Path> = [&old].into_iter().chain(&new).map(|it| &*it.given).collect();
    let output = Output::new(&arguments.reporting, &inputs)?;

    let mut report = match &new {
        Some(new) => Report { is_check: true, ..diff::report(&old, new, output.options())? },
        None => check_run(&arguments, &old, output.options())?,
    };
    if report.status() == 1 {
        report.remedy = Some(remedy::find(&report.findings, &old, new.as_ref(), learn_command));
    }
    output.write(&report)
}

pub(crate) fn run(arguments: Check) -> Result<u8> {
    // Whatever went wrong, such as a command that is not found, the status is 2: tb cannot tell.
    check(arguments).map_err(|error| anyhow!("{error:#}"))
}
