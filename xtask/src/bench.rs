//! Times tb beside the bare program, strace and bpftrace. The tools take turns, and each one's best
//! run counts, so that the machine's moods hit all alike.

use std::{path::Path, time::Instant};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::{build_fixtures, root, setup, target_directory};

/// Each workload, what its time is per, and its batches under a fast recorder and under a slow one.
const WORKLOADS: [(&str, &str, u32, u32); 4] = [
    ("call-heavy", "call", 100, 3),
    ("path-heavy", "call", 100, 3),
    ("fork-heavy", "process", 100, 5),
    ("many-threaded", "call", 40, 2),
];
/// 10,000 calls each.
const LONG_RUN_BATCHES: &str = "10000";

#[derive(Clone, Copy, PartialEq)]
enum Tool {
    Bare,
    Tb,
    Bpftrace,
    Strace,
}

const TOOLS: [Tool; 4] = [Tool::Bare, Tool::Tb, Tool::Bpftrace, Tool::Strace];

struct Bench<'a> {
    shell: &'a Shell,
    tb: &'a Path,
    rounds: u32,
}

impl Bench<'_> {
    fn command(&self, tool: Tool, program: &[&str]) -> Cmd<'_> {
        let Self { shell, tb, .. } = self;
        let (script, line) = (root().join("xtask/assets/peer.bt"), program.join(" "));
        let with_tracefs = "mount -t tracefs nodev /sys/kernel/tracing; exec \"$@\"";
        let command = match tool {
            Tool::Bare => cmd!(shell, "env {program...}"),
            Tool::Tb => {
                cmd!(shell, "{tb} learn --replace --as-root --backend ebpf -- {program...}")
            }
            Tool::Strace => cmd!(shell, "strace -f -o /dev/null {program...}"),
            Tool::Bpftrace => {
                cmd!(shell, "unshare -m sh -c {with_tracefs} sh bpftrace {script} -c {line}")
            }
        };
        command.quiet().ignore_stderr()
    }

    /// Each tool's lowest figure.
    fn best(&self, measure: impl Fn(Tool) -> Result<f64>) -> Result<[f64; TOOLS.len()]> {
        let mut best = [f64::INFINITY; TOOLS.len()];
        for _ in 0..self.rounds {
            for (best, tool) in best.iter_mut().zip(TOOLS) {
                *best = best.min(measure(tool)?);
            }
        }
        Ok(best)
    }

    fn workloads(&self, workloads: &str) -> Result<()> {
        println!(
            "| Workload | Per | Bare | tb adds | bpftrace adds | strace adds | tb / bpftrace | tb / strace |"
        );
        println!("|---|---|---|---|---|---|---|---|");
        for (name, unit, fast_batches, slow_batches) in WORKLOADS {
            let [bare, tb, bpftrace, strace] = self.best(|tool| {
                let batches =
                    if tool == Tool::Strace { slow_batches } else { fast_batches }.to_string();
                // bpftrace drops what does not fit its maps, which by default hold 4,096 keys.
                let command = self
                    .command(tool, &[workloads, name, &batches])
                    .env("BPFTRACE_MAP_KEYS_MAX", "131072");
                let output = command.read()?;
                let best = output.lines().find_map(|line| line.strip_prefix("best ")?.parse().ok());
                best.context("the workload printed no time")
            })?;
            let [tb, bpftrace, strace] = [tb, bpftrace, strace].map(|time| time - bare);
            println!(
                "| {name} | {unit} | {bare:.0} ns | {tb:.0} ns | {bpftrace:.0} ns | {strace:.0} ns | {:.2} | {:.4} |",
                tb / bpftrace,
                tb / strace
            );
        }
        Ok(())
    }

    fn start_up(&self) -> Result<()> {
        let [_, tb, bpftrace, strace] = self.best(|tool| {
            let began = Instant::now();
            self.command(tool, &["/bin/true"]).read()?;
            Ok(began.elapsed().as_secs_f64() * 1e3)
        })?;
        println!(
            "\nStart-up: tb {tb:.0} ms, bpftrace {bpftrace:.0} ms, strace {strace:.0} ms; tb / bpftrace {:.2}.",
            tb / bpftrace
        );
        Ok(())
    }

    fn memory(&self, workloads: &str) -> Result<()> {
        let Self { shell, tb, .. } = self;
        cmd!(shell, "/usr/bin/time -o peak -f %M {tb} learn --replace --as-root -- {workloads} call-heavy {LONG_RUN_BATCHES}")
            .ignore_stderr()
            .read()?;
        let kilobytes: f64 = shell.read_file("peak")?.trim().parse()?;
        println!("Peak memory over 100 million calls: {:.0} MB.", kilobytes * 1024.0 / 1e6);
        Ok(())
    }
}

pub(crate) fn run(shell: &Shell, rounds: u32) -> Result<()> {
    ensure!(setup::as_root(shell)?.is_none(), "the benchmark loads eBPF programs; run it as root");
    setup::packages(shell)?;
    cmd!(shell, "cargo build -q --locked --release").run()?;
    let workloads = build_fixtures(shell)?.join("workloads").display().to_string();
    let scratch = shell.create_temp_dir()?;
    let _inside = shell.push_dir(scratch.path());
    let bench = Bench { shell, tb: &target_directory().join("release/tb"), rounds };
    bench.workloads(&workloads)?;
    bench.start_up()?;
    bench.memory(&workloads)
}
