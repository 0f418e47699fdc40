//! What `tb learn` says after a run.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    path::{Path, PathBuf},
};

use nix::sys::signal::Signal;
use tb_learn::Learned;
use tb_policy::{PathPattern, Policy, Program, text::Printable};
use tb_supervisor::{Ending, Status};

use crate::{
    cli::DEFAULT_POLICY,
    notes::notes,
    show,
    terminal::{BOLD, DIM, WARNING, counted, joined, shell_word, shown, table},
};

/// How many programs get a table of their own, and how many lines any list may take.
const TABLES: usize = 3;
const LINES: usize = 12;

pub(crate) enum Saved {
    New,
    /// With the policy as it was.
    Extended(Policy),
    /// The policy file was left alone, and the run went here.
    Beside(PathBuf),
}

pub(crate) fn how_it_ended(status: Option<Status>) -> String {
    let Some(status) = status else { return "was recorded".to_owned() };
    match status {
        Status::Exited(code) => format!("exited with status {code}"),
        Status::Killed(number) => match Signal::try_from(i32::from(number)) {
            Ok(signal) => format!("was ended by {signal}"),
            Err(_) => format!("was ended by signal {number}"),
        },
    }
}

fn more(out: &mut dyn Write, total: usize) -> io::Result<()> {
    if total > LINES { writeln!(out, "  {DIM}and {} more{DIM:#}", total - LINES) } else { Ok(()) }
}

fn program_table(
    out: &mut dyn Write,
    learned: &Learned,
    path: &PathPattern,
    program: &Program,
) -> io::Result<()> {
    show::heading(out, path, program)?;
    let rows = program.threads.iter().map(|(name, thread)| {
        let count = learned.census[&(path.clone(), name.clone())].threads;
        let name = if count > 1 { format!("{name} ({count})") } else { name.clone() };
        [
            name,
            thread.syscalls.iter().map(|rule| rule.call).collect::<BTreeSet<_>>().len().to_string(),
            show::promises(thread),
        ]
    });
    table(out, Some(["THREAD", "SYSCALLS", "THREADBOX"]), rows.take(2 * LINES))?;
    more(out, program.threads.len().saturating_sub(LINES))?;
    show::pledge_line(out, program)
}

fn programs(out: &mut dyn Write, learned: &Learned) -> io::Result<()> {
    let all = &learned.policy.programs;
    let tables = if all.len() > TABLES { 1 } else { TABLES };
    let mut programs = learned.policy.programs_in_order();
    for (path, program) in programs.by_ref().take(tables) {
        writeln!(out)?;
        program_table(out, learned, path, program)?;
    }
    if all.len() > tables {
        writeln!(out, "\n{BOLD}{}{BOLD:#}", counted(all.len() - tables, "other program"))?;
        let rows = programs.take(LINES).map(|(path, program)| {
            [path.to_string(), program.syscalls().len().to_string(), joined(&program.pledge)]
        });
        table(out, Some(["PROGRAM", "SYSCALLS", "PLEDGE"]), rows)?;
        more(out, all.len() - tables)?;
    }
    Ok(())
}

fn growth(out: &mut dyn Write, before: &Policy, run: &Policy, name: &Path) -> io::Result<()> {
    let mut lines = Vec::new();
    for growth in before.lacks(run) {
        let program = growth.program;
        if growth.is_new {
            lines.push(["+".to_owned(), program.to_string(), "a new program".to_owned()]);
        } else {
            lines.extend(
                growth
                    .grants
                    .iter()
                    .map(|grant| ["+".to_owned(), program.to_string(), grant.to_string()]),
            );
        }
    }
    if lines.is_empty() {
        return writeln!(out, "{} already covers this run.", shown(name));
    }
    let total = lines.len();
    writeln!(out, "{BOLD}{} grew:{BOLD:#}", shown(name))?;
    table(out, None, lines.into_iter().take(LINES))?;
    more(out, total)
}

pub(crate) fn print(
    learned: &Learned,
    ending: Ending,
    saved: &Saved,
    name: &Path,
) -> io::Result<()> {
    let mut text = Vec::new();
    let out = &mut text;
    let launched = learned.policy.launched.first().map_or("the program", |path| path.file_name());
    let launched = Printable(launched);
    writeln!(out, "{BOLD}tb:{BOLD:#} {launched} {}", how_it_ended(ending.status))?;
    programs(out, learned)?;
    for note in notes(learned, ending) {
        writeln!(out, "\n{note}")?;
    }
    writeln!(out)?;

    let mut written = name;
    match saved {
        Saved::New => writeln!(out, "Wrote {}.", shown(name))?,
        Saved::Extended(before) => {
            growth(out, before, &learned.policy, name)?;
            if !before.is_complete() {
                writeln!(
                    out,
                    "{WARNING}It was incomplete, and stays so.{WARNING:#} Start afresh with --replace."
                )?;
            }
        }
        Saved::Beside(beside) => {
            for reason in &learned.policy.incomplete {
                writeln!(out, "{WARNING}The recording is incomplete:{WARNING:#} {reason}.")?;
            }
            writeln!(
                out,
                "{} is as it was. What was recorded is in {}.",
                shown(name),
                shown(beside)
            )?;
            written = beside;
        }
    }
    let option = if written == DEFAULT_POLICY {
        String::new()
    } else {
        format!(" -p {}", shell_word(written))
    };
    let can_run = !matches!(saved, Saved::Beside(_)) && ending.status.is_some();
    let run = if can_run {
        format!(", or {BOLD}tb run{option} -- COMMAND{BOLD:#}")
    } else {
        String::new()
    };
    writeln!(out, "Next: {BOLD}tb show{option}{BOLD:#}{run}")?;
    anstream::stderr().write_all(&text)
}
