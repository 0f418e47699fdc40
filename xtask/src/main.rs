//! The project's chores: `cargo xtask --help`.

mod bench;
mod dist;
mod guest;
mod probes;
mod screenshot;
mod setup;
mod terminal;
mod test;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Parser;
use xshell::{Shell, cmd};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what the tests need, then run every check and test
    Test,
    /// Install what the tests, the benchmark and building the probes need
    Setup,
    /// Rebuild the committed eBPF objects
    Probes {
        /// Change nothing, and fail if they are stale
        #[arg(long)]
        check: bool,
    },
    /// Run the stress tests that are too large for every build (as root)
    Stress,
    /// Try each way of installing, and pack a static binary with its completions and man pages
    Dist,
    /// Make the README's picture of `tb watch`
    Screenshot,
    /// Run the tests that need BPF LSM, or a shell command, in Debian's kernels under QEMU
    Guest {
        /// Only this kernel series
        #[arg(long, value_parser = guest::SERIES)]
        kernel: Option<String>,
        command: Option<String>,
    },
    /// Time tb beside the bare program, strace and bpftrace (as root)
    Bench {
        /// How many times to run each; the best run counts
        #[arg(long, default_value_t = 7)]
        rounds: u32,
        /// Time only this part
        #[arg(long)]
        only: Option<bench::Part>,
    },
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace")
}

fn target_directory() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Builds the sample programs where the tests look for them.
fn build_fixtures(shell: &Shell) -> Result<PathBuf> {
    let out = target_directory().join("tmp/fixtures");
    cmd!(shell, "make --silent -C fixtures OUT={out} all threadbox")
        .env("CARGO_TARGET_DIR", target_directory())
        .quiet()
        .run()?;
    Ok(out)
}

fn main() -> Result<()> {
    let shell = Shell::new()?;
    shell.change_dir(root());
    match Task::parse() {
        Task::Test => test::run(&shell),
        Task::Setup => setup::everything(&shell),
        Task::Stress => Ok(cmd!(
            shell,
            "cargo test --locked --release --test large -- --nocapture --test-threads=1"
        )
        .run()?),
        Task::Dist => dist::run(&shell),
        Task::Screenshot => screenshot::run(&shell),
        Task::Probes { check } => probes::build(&shell, check),
        Task::Guest { kernel, command } => {
            guest::run(&shell, kernel.as_deref(), command.as_deref())
        }
        Task::Bench { rounds, only } => bench::run(&shell, rounds, only),
    }
}
