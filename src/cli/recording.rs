//! The options of the commands that record.

use clap::{Args, ValueEnum};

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
