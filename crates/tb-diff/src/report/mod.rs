//! One list of findings, for a terminal, a program, a pull request or code scanning.

mod json;
mod markdown;
mod sarif;
mod text;

use std::io::{self, Write};

use tb_policy::evidence::Frame;

use tb_policy::text::counted;

use crate::{Change, Finding};

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Text,
    Json,
    Markdown,
    Sarif,
}

/// How to accept growth.
pub enum Remedy {
    Command(String),
    /// Where no command does it.
    Advice(String),
}

pub struct Report {
    /// The report is `tb check`'s, and not `tb diff`'s.
    pub is_check: bool,
    /// The two sides, as the user named them.
    pub old: String,
    pub new: String,
    /// The file that a finding with no source line is shown at.
    pub file: String,
    pub findings: Vec<Finding>,
    /// Why the findings may not be all, if they may not.
    pub doubts: Vec<String>,
    pub notes: Vec<String>,
    pub remedy: Option<Remedy>,
}

impl Finding {
    fn site(&self) -> Option<&Frame> {
        self.cause.as_ref()?.site()
    }

    /// One sentence that stands alone.
    fn message(&self) -> String {
        let part = |before: &str, text: Option<&dyn std::fmt::Display>| {
            text.map_or(String::new(), |text| format!("{before}{text}"))
        };
        let verb = match self.change {
            Change::Grew => "new: ",
            Change::Changed => "",
            Change::Shrank => "dropped: ",
        };
        [
            format!("{verb}{}", self.what),
            part(", in thread ", self.thread.as_ref().map(|it| it as _)),
            part(", of ", self.program.as_ref().map(|it| it as _)),
            part("; ", self.note.as_ref().map(|it| it as _)),
            part("; for ", self.cause.as_ref().map(|it| &it.call as _)),
            part(" at ", self.site().map(|it| it as _)),
        ]
        .concat()
    }
}

impl Report {
    /// Findings are sorted by this first.
    fn those(&self, change: Change) -> &[Finding] {
        let start = self.findings.partition_point(|it| it.change < change);
        &self.findings[start..self.findings.partition_point(|it| it.change <= change)]
    }

    pub fn has_growth(&self) -> bool {
        !self.those(Change::Grew).is_empty()
    }

    /// The exit status.
    pub fn status(&self) -> u8 {
        match self.doubts.is_empty() {
            true if self.is_check => self.has_growth().into(),
            true => (!self.findings.is_empty()).into(),
            false => 2,
        }
    }

    fn verdict(&self) -> String {
        let grown = self.those(Change::Grew).len();
        match (self.status(), grown) {
            (2, _) => "Cannot tell whether anything grew".to_owned(),
            (0, _) if !self.is_check => "No differences".to_owned(),
            (_, 0) => "Nothing grew".to_owned(),
            _ => format!("Grew by {}", counted(grown, "permission")),
        }
    }

    fn heading(&self, change: Change) -> &'static str {
        match change {
            Change::Grew => "Grew",
            Change::Changed => "Changed",
            Change::Shrank if self.is_check => "Could be dropped",
            Change::Shrank => "Shrank",
        }
    }

    /// Text has colours, which the caller's stream may strip.
    pub fn write(&self, format: Format, out: &mut dyn Write) -> io::Result<()> {
        match format {
            Format::Text => text::write(self, out),
            Format::Json => json::write(self, out),
            Format::Markdown => markdown::write(self, out),
            Format::Sarif => sarif::write(self, out),
        }
    }
}
