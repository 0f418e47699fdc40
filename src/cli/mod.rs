//! The command line.

mod compare;
mod export;
mod recording;
mod run;
mod watch;

use std::{ffi::OsString, path::PathBuf};

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};

pub(crate) use self::{compare::*, export::*, recording::*, run::*, watch::*};

pub(crate) const DEFAULT_POLICY: &str = "tb.toml";

/// Find out what each thread of a program needs, and keep the answer true.
#[derive(Parser)]
#[command(version, after_help = "Start with:  tb learn -- ./app")]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a program, record what it does, and write its policy
    Learn(Learn),
    /// Show each thread's promises and violations, live
    Watch(Watch),
    /// Print a policy, for a person or a program
    Show(Show),
    /// Say which thread, call and source line needed something
    Why(Why),
    /// Run a program under its policy
    Run(Run),
    /// Print a policy in another sandbox's format, or as code
    Export(Export),
    /// Say how two policies differ, by meaning
    Diff(Diff),
    /// Fail if a run, or another policy, needs more than the policy gives
    Check(Check),
    /// Write the union of several policies
    Merge(Merge),
    /// Manage the Threadbox LSM
    #[command(subcommand)]
    Lsm(LsmCommand),
    /// Say what works on this kernel as this user, and how to get the rest
    Doctor,
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory
    Man { directory: PathBuf },
}

#[derive(Subcommand)]
pub(crate) enum LsmCommand {
    /// Put it in the kernel, where it stays until it is unloaded or the machine restarts
    Load,
    /// Take it out, unless a thread depends on it
    Unload,
    /// Say whether it is loaded, and how many threads depend on it
    Status,
    /// Print its latest kills and complaints
    Log {
        /// Go on printing new ones
        #[arg(short, long)]
        follow: bool,
    },
    /// Print a systemd unit that loads it at boot
    Unit,
}

#[derive(Args, Clone, Default)]
pub(crate) struct PolicyOption {
    /// The policy file
    #[arg(short = 'p', long = "policy", value_name = "FILE", default_value = DEFAULT_POLICY)]
    pub(crate) path: PathBuf,
}

#[derive(Args)]
#[command(group = ArgGroup::new("source").required(true).args(["command", "pid", "from"]))]
#[command(override_usage = "tb learn [OPTIONS] (-- COMMAND... | --pid PID | --from FILE...)")]
pub(crate) struct Learn {
    #[command(flatten)]
    pub(crate) policy: PolicyOption,
    /// Start afresh, and do not extend the policy that is there
    #[arg(long)]
    pub(crate) replace: bool,
    /// Record a running process and its descendants, until Ctrl-C
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1 << 22))]
    pub(crate) pid: Option<u32>,
    /// Read saved traces or strace logs; `-` is stdin
    #[arg(long, value_name = "FILE", num_args = 1..)]
    pub(crate) from: Vec<PathBuf>,
    /// Also save the recording, for --from
    #[arg(long, value_name = "FILE")]
    pub(crate) save_trace: Option<PathBuf>,
    /// The program and its arguments
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    pub(crate) command: Vec<OsString>,
    #[command(flatten)]
    pub(crate) recording: Recording,
}

#[derive(Args)]
pub(crate) struct Show {
    #[command(flatten)]
    pub(crate) policy: PolicyOption,
    /// Only this mechanism's policy, in full
    #[arg(long = "as", value_enum, value_name = "MECHANISM", ignore_case = true)]
    pub(crate) mechanism: Option<Mechanism>,
    /// Every mechanism's policy, as JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Mechanism {
    Seccomp,
    /// With its unveil list
    #[value(alias = "unveil")]
    Pledge,
    Capsicum,
    Threadbox,
}

#[derive(Args)]
pub(crate) struct Why {
    #[command(flatten)]
    pub(crate) policy: PolicyOption,
    /// A promise, a syscall, a Capsicum right, a path, a kind of access, or an address or `:PORT`
    pub(crate) what: OsString,
    /// Print every cause, with its callers
    #[arg(short, long)]
    pub(crate) all: bool,
    /// Print the causes as JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Args)]
pub(crate) struct Merge {
    /// The policies to join
    #[arg(required = true, value_name = "POLICY")]
    pub(crate) inputs: Vec<PathBuf>,
    #[command(flatten)]
    pub(crate) output: PolicyOption,
}
