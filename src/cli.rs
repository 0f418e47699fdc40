//! The command line.

use std::{ffi::OsString, path::PathBuf};

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};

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
    /// Print a policy, for a person or a program
    Show(Show),
    /// Run a program under its policy
    Run(Run),
    /// Print a policy in another sandbox's format, or as code
    Export(Export),
    /// Write the union of several policies
    Merge(Merge),
    /// Manage the Threadbox LSM
    #[command(subcommand)]
    Lsm(LsmCommand),
    /// Say what works on this kernel as this user, and how to get the rest
    Doctor,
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

#[derive(Args)]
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
#[command(next_help_heading = "Recording")]
pub(crate) struct Recording {
    /// How to record
    #[arg(long, value_enum, default_value_t = Backend::Auto)]
    pub(crate) backend: Backend,
    /// Under sudo, run the program as root and not as you
    #[arg(long)]
    pub(crate) as_root: bool,
    /// Let the program use io_uring, whose work only BPF LSM hooks can record
    #[arg(long)]
    pub(crate) allow_io_uring: bool,
    /// When to add BPF LSM hooks to the tracepoints
    #[arg(long, value_enum, value_name = "WHEN", default_value_t = Lsm::Auto)]
    pub(crate) lsm: Lsm,
    /// The kernel's event buffer, from 4K to 1G
    #[arg(long, value_name = "SIZE", default_value = "8M", value_parser = buffer_size)]
    pub(crate) buffer_size: u32,
    /// Says nothing of which back end was picked.
    #[arg(skip)]
    pub(crate) is_quiet: bool,
}

impl Recording {
    /// The defaults, for a command that records on the side.
    pub(crate) fn quiet() -> Self {
        Self {
            backend: Backend::Auto,
            as_root: false,
            allow_io_uring: false,
            lsm: Lsm::Auto,
            buffer_size: 8 << 20,
            is_quiet: true,
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Backend {
    /// eBPF where it is to be had, and otherwise rootless
    Auto,
    /// The fastest; it needs root
    Ebpf,
    /// seccomp and ptrace
    Rootless,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Lsm {
    /// Where they work, if io_uring is allowed
    Auto,
    /// Fail where they do not work
    Always,
    Never,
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

#[derive(Args)]
pub(crate) struct Export {
    #[arg(value_enum, ignore_case = true)]
    pub(crate) format: ExportFormat,
    #[command(flatten)]
    pub(crate) policy: PolicyOption,
    /// The program to export, by path or file name; the default is the launched one
    #[arg(long)]
    pub(crate) program: Option<String>,
    /// The language of code; the default is C
    #[arg(long, value_enum, ignore_case = true)]
    pub(crate) lang: Option<Lang>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum ExportFormat {
    /// A seccomp profile for Docker, Podman and runc
    Oci,
    /// A SeccompProfile for the Security Profiles Operator
    Kubernetes,
    /// A drop-in for a service
    Systemd,
    /// A compiled filter for `bwrap --seccomp`
    Bpf,
    /// A filter for each thread, for seccompiler
    Firecracker,
    /// Paths and ports, as Landlock Config
    Landlock,
    /// Code, in C on libseccomp or in Rust
    Seccomp,
    /// Code for OpenBSD, in C or Rust
    Pledge,
    /// Code for FreeBSD, in C
    Capsicum,
    /// The call for each thread, in C, Rust, Python or Java
    Threadbox,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Lang {
    C,
    Rust,
    Python,
    Java,
}

#[derive(Args)]
pub(crate) struct Merge {
    /// The policies to join
    #[arg(required = true, value_name = "POLICY")]
    pub(crate) inputs: Vec<PathBuf>,
    #[command(flatten)]
    pub(crate) output: PolicyOption,
}

fn buffer_size(text: &str) -> Result<u32, String> {
    let upper = text.to_ascii_uppercase();
    let unit = [("K", 10), ("M", 20), ("G", 30)]
        .into_iter()
        .find_map(|(unit, shift)| Some((upper.strip_suffix(unit)?, shift)));
    let (digits, shift) = unit.unwrap_or((&upper, 0));
    let bytes = digits.parse::<u32>().ok().map(|number| u64::from(number) << shift);
    match bytes {
        Some(bytes @ 0x1000..=0x4000_0000) => Ok(bytes.next_power_of_two() as u32),
        _ => Err("expected a size from 4K to 1G, such as 64M".into()),
    }
}
