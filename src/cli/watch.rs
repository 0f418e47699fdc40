//! The options of `tb watch`.

use std::{ffi::OsString, path::PathBuf};

use clap::{ArgGroup, Args};

use super::{PolicyOption, Recording};

#[derive(Args)]
#[command(group = ArgGroup::new("source").required(true).args(["command", "pid", "from"]))]
#[command(override_usage = "tb watch [OPTIONS] (-- COMMAND... | --pid PID | --from FILE)")]
#[command(mut_arg("allow_io_uring", |option| option.hide(true)))]
pub(crate) struct Watch {
    #[command(flatten)]
    pub(crate) policy: PolicyOption,
    /// Watch a running process and its descendants
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1 << 22))]
    pub(crate) pid: Option<u32>,
    /// Play a saved trace or an strace log
    #[arg(long, value_name = "FILE")]
    pub(crate) from: Option<PathBuf>,
    /// Run the program under the policy, as `tb run` does; this records with ptrace
    #[arg(long, conflicts_with_all = ["pid", "from", "backend"])]
    pub(crate) enforce: bool,
    /// The same, and ask about what the policy lacks
    #[arg(long, conflicts_with_all = ["pid", "from", "backend"])]
    pub(crate) ask: bool,
    /// Print a line for each new event, even at a terminal
    #[arg(long)]
    pub(crate) lines: bool,
    /// Print each new event as a line of JSON
    #[arg(long)]
    pub(crate) json: bool,
    /// Where lines go, or `-` for stdout; the default is stderr with a command, and otherwise stdout
    #[arg(short, long, value_name = "FILE")]
    pub(crate) output: Option<PathBuf>,
    /// The program and its arguments
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    pub(crate) command: Vec<OsString>,
    #[command(flatten)]
    pub(crate) recording: Recording,
}
