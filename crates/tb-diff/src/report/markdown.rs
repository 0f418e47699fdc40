//! The report for a pull request.

use std::{
    fmt::Display,
    io::{self, Write},
};

use tb_policy::text::Printable;

use super::{Remedy, Report};
use crate::{Change, Finding};

/// Of each table. With three, the report still fits the 65,536 characters of a GitHub comment.
const TABLE_BYTES: usize = 18_000;

/// More backticks than any run in `text`.
fn fence(text: &str, least: usize) -> String {
    let longest = text.split(|character| character != '`').map(str::len).max().unwrap_or(0);
    "`".repeat(least.max(longest + 1))
}

/// A code span, in which nothing is a link, a mention or markup, and that cannot end a table's cell.
fn code(text: impl Display) -> String {
    let text = Printable(text).to_string().replace('|', r"\x7c");
    let (fence, space) =
        (fence(&text, 1), if text.contains('`') || text.is_empty() { " " } else { "" });
    format!("{fence}{space}{text}{space}{fence}")
}

fn row(finding: &Finding) -> String {
    let risk = finding.risk().map_or("", |risk| risk.word());
    let hazard = finding.hazard.map_or(String::new(), |hazard| format!(": {}", hazard.word()));
    let why = [
        finding.site().map(code),
        finding.cause.as_ref().map(|cause| code(&cause.call)),
        finding.note.as_ref().map(code),
    ];
    format!(
        "| {risk}{hazard} | {} | {} | {} | {} |\n",
        code(&finding.what),
        finding.thread.as_ref().map(code).unwrap_or_default(),
        finding.program.as_ref().map(code).unwrap_or_default(),
        why.into_iter().flatten().collect::<Vec<_>>().join("<br>"),
    )
}

fn table(findings: &[Finding]) -> String {
    let mut text =
        "| Risk | Permission | Thread | Program | Why |\n|---|---|---|---|---|\n".to_owned();
    for (shown, row) in findings.iter().map(row).enumerate() {
        if text.len() + row.len() > TABLE_BYTES {
            return text
                + &format!(
                    "\nAnd {} more, which the JSON report lists.\n",
                    findings.len() - shown
                );
        }
        text += &row;
    }
    text
}

pub(super) fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let (old, new) = (code(&report.old), code(&report.new));
    writeln!(out, "### tb: {}\n\nFrom {old} to {new}.", report.verdict())?;
    for remark in report.doubts.iter().chain(&report.notes) {
        writeln!(out, "\n- {}", code(remark))?;
    }
    if report.has_growth() {
        write!(out, "\n{}", table(report.those(Change::Grew)))?;
    }
    for change in [Change::Changed, Change::Shrank] {
        let (heading, those) = (report.heading(change), report.those(change));
        if !those.is_empty() {
            let summary = format!("<summary>{heading}: {}</summary>", those.len());
            writeln!(out, "\n<details>{summary}\n\n{}\n</details>", table(those))?;
        }
    }
    match &report.remedy {
        Some(Remedy::Command(command)) => {
            let fence = fence(command, 3);
            writeln!(out, "\nTo accept it:\n\n{fence}sh\n{}\n{fence}", Printable(command))
        }
        Some(Remedy::Advice(advice)) => writeln!(out, "\nTo accept it: {}", code(advice)),
        None => Ok(()),
    }
}
