//! The options of `tb run`.

use std::ffi::OsString;

use clap::{Args, ValueEnum};

use super::PolicyOption;

#[derive(Args)]
pub(crate) struct Run {
    #[command(flatten)]
    pub(crate) policy: PolicyOption,
    /// Enforce only this; the default is seccomp and Landlock together
    #[arg(long = "as", value_enum, value_name = "MECHANISM", ignore_case = true)]
    pub(crate) mechanism: Option<Enforcer>,
    /// Refuse nothing, and list what would have been refused
    #[arg(long)]
    pub(crate) complain: bool,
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
