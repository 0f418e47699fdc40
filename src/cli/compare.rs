//! The options of `tb diff` and `tb check`.

use std::{ffi::OsString, path::PathBuf};

use clap::{ArgGroup, Args, ValueEnum};

use super::{DEFAULT_POLICY, Recording};

#[derive(Args)]
#[command(after_help = "Exit status: 0 if they allow the same, 1 if they differ, 2 on an error.")]
pub(crate) struct Diff {
    /// A policy or an OCI seccomp profile: a file, or REV:FILE in git
    pub(crate) old: PathBuf,
    /// Likewise
    pub(crate) new: PathBuf,
    #[command(flatten)]
    pub(crate) reporting: Reporting,
}

#[derive(Args)]
#[command(group = ArgGroup::new("subject").required(true).args(["command", "new"]))]
#[command(override_usage = "tb check [OPTIONS] (-- COMMAND... | NEW)")]
#[command(after_help = "Exit status: 0 if nothing grew, 1 if something did, 2 if tb cannot tell.")]
pub(crate) struct Check {
    /// The policy or OCI seccomp profile: a file, or REV:FILE in git
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_POLICY)]
    pub(crate) policy: PathBuf,
    /// Another policy or profile, to check in place of a run
    pub(crate) new: Option<PathBuf>,
    /// The program and its arguments
    #[arg(last = true, value_name = "COMMAND")]
    pub(crate) command: Vec<OsString>,
    /// Take these statuses of the program for success too; 128+N is signal N
    #[arg(long, value_name = "STATUS", value_delimiter = ',', conflicts_with = "new")]
    pub(crate) expect_status: Vec<u8>,
    /// Hold each thread's syscalls against its own list, and not its program's
    #[arg(long, conflicts_with = "new")]
    pub(crate) by_thread: bool,
    /// Let the program try what the policy's deny, hide and read_only rule out
    #[arg(long, conflicts_with = "new")]
    pub(crate) expect_denials: bool,
    #[command(flatten)]
    pub(crate) reporting: Reporting,
    #[command(flatten)]
    pub(crate) recording: Recording,
}

#[derive(Args)]
pub(crate) struct Reporting {
    /// Only this mechanism's differences
    #[arg(long = "as", value_enum, value_name = "MECHANISM", ignore_case = true)]
    pub(crate) mechanism: Option<Compared>,
    /// The form of the report on stdout
    #[arg(long, value_enum, default_value_t = ReportFormat::Text, ignore_case = true)]
    pub(crate) format: ReportFormat,
    /// Also write a report to a file, as in sarif=tb.sarif; it may be repeated
    #[arg(long = "report", value_name = "FORMAT=FILE", value_parser = report_file)]
    pub(crate) files: Vec<(ReportFormat, PathBuf)>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Compared {
    Seccomp,
    /// Paths and addresses
    Landlock,
    /// With its unveil list
    #[value(alias = "unveil")]
    Pledge,
    Capsicum,
    Threadbox,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum ReportFormat {
    Text,
    Json,
    /// For a pull request
    #[value(alias = "md")]
    Markdown,
    /// For code scanning
    Sarif,
}

fn report_file(text: &str) -> Result<(ReportFormat, PathBuf), String> {
    let parts = text.split_once('=').filter(|(_, file)| !file.is_empty());
    parts
        .and_then(|(format, file)| Some((ReportFormat::from_str(format, true).ok()?, file.into())))
        .ok_or_else(|| "expected text, json, markdown or sarif, then = and a file".to_owned())
}
