//! The options of `tb run`.

use std::{ffi::OsString, path::PathBuf};

use clap::{Args, ValueEnum};

use super::PolicyOption;

#[derive(Args, Default)]
pub(crate) struct Run {
    #[command(flatten)]
    pub(crate) policy: PolicyOption,
    /// Enforce only this; the default is seccomp and Landlock together
    #[arg(long = "as", value_enum, value_name = "MECHANISM", ignore_case = true)]
    pub(crate) mechanism: Option<Enforcer>,
    /// Refuse nothing, and list what would have been refused
    #[arg(long, conflicts_with_all = ["ask", "hide", "read_only", "audit"])]
    pub(crate) complain: bool,
    /// Ask at the terminal about what the policy lacks, and add lasting answers to it
    #[arg(long)]
    pub(crate) ask: bool,
    /// Put a file or directory out of reach; with no policy, nothing else is limited
    #[arg(long, value_name = "PATH")]
    pub(crate) hide: Vec<PathBuf>,
    /// Keep a file or directory from being changed; with no policy, nothing else is limited
    #[arg(long, value_name = "PATH")]
    pub(crate) read_only: Vec<PathBuf>,
    /// Where the policy's `log` rules write [default: tb.audit.jsonl, beside the policy]
    #[arg(long, value_name = "FILE")]
    pub(crate) audit: Option<PathBuf>,
    /// Under sudo, run the program as root and not as you
    #[arg(long)]
    pub(crate) as_root: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub(crate) command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Enforcer {
    /// The syscalls and their arguments
    Seccomp,
    /// The pledge through seccomp, and the paths through Landlock
    Pledge,
    /// Each thread's promises, by its name
    Threadbox,
}
