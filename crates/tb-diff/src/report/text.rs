//! The report for a terminal.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use tb_policy::text::Printable;

use super::{Remedy, Report};
use crate::{Change, Finding, Kind, Risk};

const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
/// How much a check lists of what could be dropped.
const DROPPABLE: usize = 30;

fn line(out: &mut dyn Write, finding: &Finding, is_cause_new: bool) -> io::Result<()> {
    let (mark, colour) = match (finding.change, finding.risk()) {
        (Change::Grew, Some(Risk::High)) => ('+', AnsiColor::Red.on_default().bold()),
        (Change::Grew, _) => ('+', AnsiColor::Yellow.on_default()),
        (Change::Changed, _) => ('~', AnsiColor::Cyan.on_default()),
        (Change::Shrank, _) => ('-', AnsiColor::Green.on_default()),
    };
    write!(out, "  {colour}{mark} {}{colour:#}", Printable(&finding.what))?;
    if let Some(thread) = finding.thread.as_ref().filter(|_| finding.kind != Kind::Thread) {
        write!(out, " in thread {}", Printable(thread))?;
    }
    if let Some((risk, hazard)) = finding.risk().zip(finding.hazard) {
        write!(out, "  {DIM}[{}: {}]{DIM:#}", risk.word(), hazard.word())?;
    }
    writeln!(out)?;
    if let Some(note) = &finding.note {
        writeln!(out, "      {}", Printable(note))?;
    }
    if let Some(cause) = finding.cause.as_ref().filter(|_| is_cause_new) {
        let site = cause.site().map_or(String::new(), |site| format!(" at {}", Printable(site)));
        writeln!(out, "      {DIM}for {}{DIM:#}{site}", Printable(&cause.call))?;
    }
    Ok(())
}

fn section(report: &Report, change: Change, out: &mut dyn Write) -> io::Result<()> {
    let all = report.those(change);
    let most = if report.is_check && change == Change::Shrank { DROPPABLE } else { all.len() };
    let mut previous: Option<&Finding> = None;
    for finding in all.iter().take(most) {
        if previous.is_none_or(|previous| previous.program != finding.program) {
            let place = finding.program.as_ref().map(|it| format!(" in {}", Printable(it)));
            writeln!(
                out,
                "{BOLD}{}{}:{BOLD:#}",
                report.heading(change),
                place.unwrap_or_default()
            )?;
        }
        line(out, finding, previous.is_none_or(|previous| previous.cause != finding.cause))?;
        previous = Some(finding);
    }
    if all.len() > most {
        writeln!(out, "  {DIM}and {} more; --format json lists all{DIM:#}", all.len() - most)?;
    }
    if all.is_empty() { Ok(()) } else { writeln!(out) }
}

pub(super) fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    for change in [Change::Grew, Change::Changed, Change::Shrank] {
        section(report, change, out)?;
    }
    for note in &report.notes {
        writeln!(out, "Note: {}.", Printable(note))?;
    }
    let (old, new) = (Printable(&report.old), Printable(&report.new));
    writeln!(out, "{BOLD}{}{BOLD:#}, from {old} to {new}.", report.verdict())?;
    for doubt in &report.doubts {
        writeln!(out, "  {}.", Printable(doubt))?;
    }
    match &report.remedy {
        Some(Remedy::Command(command)) => writeln!(out, "To accept it:\n  {}", Printable(command)),
        Some(Remedy::Advice(advice)) => writeln!(out, "To accept it, {}.", Printable(advice)),
        None => Ok(()),
    }
}
