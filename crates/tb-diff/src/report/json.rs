//! The report for a program.

use std::io::{self, Write};

use serde::{Serialize, Serializer};

use super::{Remedy, Report};
use crate::Finding;

#[derive(Serialize)]
struct Whole<'a> {
    version: u32,
    status: u8,
    grew: bool,
    old: &'a str,
    new: &'a str,
    doubts: &'a [String],
    notes: &'a [String],
    #[serde(serialize_with = "entries")]
    findings: &'a [Finding],
    accept: Option<&'a str>,
}

#[derive(Serialize)]
struct Entry<'a> {
    code: &'static str,
    change: &'static str,
    risk: Option<&'static str>,
    hazard: Option<&'static str>,
    mechanism: Option<&'static str>,
    program: Option<&'a str>,
    thread: Option<&'a str>,
    what: &'a str,
    note: Option<&'a str>,
    call: Option<&'a str>,
    function: Option<&'a str>,
    file: Option<&'a str>,
    line: Option<u32>,
}

fn entry(finding: &Finding) -> Entry<'_> {
    let source = finding.site().and_then(|site| site.source.as_ref());
    Entry {
        code: finding.code(),
        change: ["grew", "changed", "shrank"][finding.change as usize],
        risk: finding.risk().map(|it| it.word()),
        hazard: finding.hazard.map(|it| it.word()),
        mechanism: finding.kind.mechanisms().first().map(|it| it.word()),
        program: finding.program.as_deref(),
        thread: finding.thread.as_deref(),
        what: &finding.what,
        note: finding.note.as_deref(),
        call: finding.cause.as_ref().map(|cause| &*cause.call),
        function: finding.site().and_then(|site| site.function.as_deref()),
        file: source.map(|source| &*source.file),
        line: source.map(|source| source.line),
    }
}

fn entries<S: Serializer>(findings: &[Finding], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(findings.iter().map(entry))
}

pub(super) fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let Report { old, new, doubts, notes, findings, remedy, .. } = report;
    let accept = if let Some(Remedy::Command(command)) = remedy { Some(&**command) } else { None };
    let (status, grew) = (report.status(), report.has_growth());
    let whole = Whole { version: 1, status, grew, old, new, doubts, notes, findings, accept };
    serde_json::to_writer_pretty(&mut *out, &whole)?;
    writeln!(out)
}
