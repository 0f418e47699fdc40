//! `tb diff`.

pub(crate) mod output;
pub(crate) mod side;

use anyhow::Result;
use tb_diff::{Options, report::Report};

use self::{output::Output, side::Loaded};
use crate::cli::Diff;

/// How `new` differs from `old`, with what else a reader should know of the two.
pub(crate) fn report(old: &Loaded, new: &Loaded, options: Options) -> Result<Report> {
    let mut notes: Vec<String> = old.notes().chain(new.notes()).collect();
    let evidence =
        || new.evidence().inspect_err(|error| notes.push(format!("{error:#}"))).unwrap_or_default();
    Ok(Report {
        is_check: false,
        old: old.name(),
        new: new.name(),
        file: new.file_name(),
        findings: tb_diff::compare(old.side(), new.side(), evidence, options)?,
        doubts: Vec::new(),
        notes,
        remedy: None,
    })
}

pub(crate) fn run(arguments: Diff) -> Result<u8> {
    let (old, new) = Loaded::read_both(&arguments.old, &arguments.new)?;
    let output = Output::new(&arguments.reporting, &[&arguments.old, &arguments.new])?;
    let mut report = report(&old, &new, output.options())?;
    report.notes.extend(old.incompleteness().chain(new.incompleteness()));
    // Freeing large policies piece by piece takes longer than exiting.
    std::mem::forget((old, new));
    output.write(&report)
}
