//! The report for code scanning: SARIF 2.1.0.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde_json::{Value, json};
use tb_policy::text::{Printable, unescape};

use super::{Remedy, Report};
use crate::{Change, Finding, Risk};

/// GitHub shows no more than these of one run.
const MAX_RESULTS: usize = 5000;
const NOT_IN_URI: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'~');

/// Brackets would make a link, and braces a placeholder.
fn message(text: &str) -> Value {
    let text = Printable(text).to_string().replace('[', r"\[").replace(']', r"\]");
    json!({ "text": text.replace('{', "{{").replace('}', "}}") })
}

fn location(file: &[u8], line: u32) -> Value {
    let scheme = if file.starts_with(b"/") { "file://" } else { "" };
    let path = percent_encode(file.strip_prefix(b"./").unwrap_or(file), NOT_IN_URI);
    json!({ "physicalLocation": {
        "artifactLocation": { "uri": format!("{scheme}{path}") },
        "region": { "startLine": line.max(1) },
    } })
}

fn result(report: &Report, finding: &Finding) -> Value {
    let source = finding.site().and_then(|site| site.source.as_ref());
    let place = source.and_then(|source| Some(location(&unescape(&source.file)?, source.line)));
    let Finding { program, thread, what, .. } = finding;
    json!({
        "ruleId": finding.code(),
        "level": match finding.risk() {
            Some(Risk::High) => "error",
            Some(_) => "warning",
            None => "note",
        },
        "message": message(&finding.message()),
        "locations": [place.unwrap_or_else(|| location(report.file.as_bytes(), 1))],
        "partialFingerprints": { "permission/v1": json!([finding.code(), program, thread, what]).to_string() },
        "properties": { "program": program, "thread": thread, "hazard": finding.hazard.map(|it| it.word()) },
    })
}

pub(super) fn write(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    // What one run did not need is no alert.
    let all = if report.is_check { report.those(Change::Grew) } else { &report.findings };
    let shown = &all[..all.len().min(MAX_RESULTS)];
    let rules: BTreeMap<_, _> = shown.iter().map(|it| (it.code(), it.kind.description())).collect();
    let rules =
        rules.iter().map(|(id, text)| json!({ "id": id, "shortDescription": { "text": text } }));

    let left_out = (all.len() > shown.len())
        .then(|| format!("only the riskiest {MAX_RESULTS} of {} findings are here", all.len()));
    let remedy = report
        .remedy
        .as_ref()
        .map(|(Remedy::Command(it) | Remedy::Advice(it))| format!("to accept the growth: {it}"));
    let notes = report.notes.iter().chain(&left_out).chain(&remedy).map(|it| ("note", it));
    let remarks = report.doubts.iter().map(|it| ("error", it)).chain(notes);
    let remarks = remarks.map(|(level, text)| json!({ "level": level, "message": message(text) }));
    let log = json!({
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{
            "tool": { "driver": { "name": "tb", "version": env!("CARGO_PKG_VERSION"), "rules": rules.collect::<Value>() } },
            "invocations": [{
                "executionSuccessful": report.doubts.is_empty(),
                "exitCode": report.status(),
                "toolExecutionNotifications": remarks.collect::<Value>(),
            }],
            "results": shown.iter().map(|finding| result(report, finding)).collect::<Value>(),
        }],
    });
    writeln!(out, "{log:#}")
}
