//! Times tb beside the bare program, strace and bpftrace. The tools take turns, and each one's best
//! run counts, so that the machine's moods hit all alike.

mod commands;
mod restrictions;
mod threadbox;
mod watch;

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
const ENFORCED: [(&str, &str); 4] = [
    ("start-up (`true`)", "true"),
    ("tar of /usr/include", "tar cf out/include.tar -C /usr include"),
    ("untar of the same", "tar xf include.tar -C out"),
    ("`make -j2` of the fixtures", "make -s -j2 -C build OUT=../out"),
];
/// Runs a command while tb records another, which waits for it.
const BESIDE_TB: &str = r#"rm -f ready; exec 3>&1; { until test -e ready; do sleep 0.01; done; "$@" >&3; true; } |
    "$0" learn --replace --as-root --backend ebpf -- sh -c ': > ready; exec cat'"#;
/// 10,000 calls each.
const LONG_RUN_BATCHES: &str = "10000";

#[derive(Clone, Copy, PartialEq)]
enum Tool {
    Bare,
    Empty,
    Untraced,
    Tb,
    Rootless,
    Bpftrace,
    Strace,
}

const TOOLS: [Tool; 7] = [
    Tool::Bare,
    Tool::Empty,
    Tool::Untraced,
    Tool::Tb,
    Tool::Rootless,
    Tool::Bpftrace,
    Tool::Strace,
];

struct Bench<'a> {
    shell: &'a Shell,
    tb: &'a Path,
    rounds: u32,
}

pub(crate) fn seconds(command: Cmd) -> Result<f64> {
    let began = Instant::now();
    command.read()?;
    Ok(began.elapsed().as_secs_f64())
}

impl Bench<'_> {
    fn command(&self, tool: Tool, program: &[&str]) -> Cmd<'_> {
        let Self { shell, tb, .. } = self;
        let (script, line) = (root().join("xtask/assets/peer.bt"), program.join(" "));
        let empty_probes = target_directory().join("tmp/fixtures/empty_probes");
        let with_tracefs = "mount -t tracefs nodev /sys/kernel/tracing; exec \"$@\"";
        let command = match tool {
            Tool::Bare => cmd!(shell, "env {program...}"),
            Tool::Empty => cmd!(shell, "{empty_probes} {program...}"),
            Tool::Untraced => cmd!(shell, "sh -c {BESIDE_TB} {tb} {program...}"),
            Tool::Tb => {
                cmd!(shell, "{tb} learn --replace --as-root --backend ebpf -- {program...}")
            }
            Tool::Rootless => {
                cmd!(shell, "{tb} learn --replace --as-root --backend rootless -- {program...}")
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
            "| Workload | Per | Bare | eBPF adds | bpftrace adds | strace adds | Rootless adds | eBPF / bpftrace | eBPF / strace | Rootless / strace |"
        );
        println!("|{}", "---|".repeat(10));
        let mut floors = "| Workload | Empty probes add | Recorded / under empty probes | Added if not recorded | Not recorded / under empty probes |\n|---|---|---|---|---|\n".to_owned();
        for (name, unit, fast_batches, slow_batches) in WORKLOADS {
            let [bare, times @ ..] = self.best(|tool| {
                let batches = if matches!(tool, Tool::Strace | Tool::Rootless) {
                    slow_batches
                } else {
                    fast_batches
                }
                .to_string();
                // bpftrace drops what does not fit its maps, which by default hold 4,096 keys.
                let command = self
                    .command(tool, &[workloads, name, &batches])
                    .env("BPFTRACE_MAP_KEYS_MAX", "131072");
                let output = command.read()?;
                let best = output.lines().find_map(|line| line.strip_prefix("best ")?.parse().ok());
                best.context("the workload printed no time")
            })?;
            let [empty, untraced, tb, rootless, bpftrace, strace] = times.map(|time| time - bare);
            floors += &format!(
                "| {name} | {:.2} µs | {:.2} | {:.2} µs, {:.1}% | {:.2} |\n",
                empty / 1e3,
                (bare + tb) / (bare + empty),
                untraced / 1e3,
                untraced / bare * 100.0,
                (bare + untraced) / (bare + empty)
            );
            let times = [bare, tb, bpftrace, strace, rootless]
                .map(|time| format!("{:.2} µs", time / 1e3))
                .join(" | ");
            println!(
                "| {name} | {unit} | {times} | {:.2} | {:.3} | {:.2} |",
                tb / bpftrace,
                tb / strace,
                rootless / strace
            );
        }
        print!("\n{floors}");
        Ok(())
    }

    fn start_up(&self) -> Result<()> {
        let [.., tb, rootless, bpftrace, strace] = self
            .best(|tool| {
                // Attaching to a tracepoint waits for the kernel to be done with the last program there.
                std::thread::sleep(std::time::Duration::from_millis(200));
                seconds(self.command(tool, &["/bin/true"]))
            })?
            .map(|time| time * 1e3);
        println!(
            "\nStart-up: eBPF {tb:.0} ms, bpftrace {bpftrace:.0} ms (ratio {:.2}); rootless {rootless:.0} ms, strace {strace:.0} ms.",
            tb / bpftrace
        );
        Ok(())
    }

    fn logs(&self, workloads: &str) -> Result<()> {
        let Self { shell, tb, .. } = self;
        for (name, ..) in WORKLOADS {
            // On one core, strace writes its log several times as fast.
            cmd!(shell, "taskset -c 0 strace -f -y -o log {workloads} {name} 40").read()?;
            let megabytes = std::fs::metadata(shell.current_dir().join("log"))?.len() as f64 / 1e6;
            let read = |_| seconds(cmd!(shell, "{tb} learn --replace --from log").ignore_stderr());
            let best = (0..self.rounds)
                .map(read)
                .try_fold(f64::INFINITY, |best, time| time.map(|time| time.min(best)))?;
            println!("A {name} log of {megabytes:.0} MB is read at {:.0} MB/s.", megabytes / best);
        }
        Ok(())
    }

    /// Times commands bare and under `tb run`: with `options`, or else with the policy that they are
    /// first learned with.
    fn enforcement(&self, options: &[&str]) -> Result<()> {
        let Self { shell, tb, .. } = self;
        let fixtures = root().join("fixtures");
        cmd!(shell, "sh -c 'mkdir -p build out && tar cf include.tar -C /usr include && cp $0/*.[ch] $0/Makefile build' {fixtures}").quiet().run()?;
        let under = [&["tb run"], options].concat().join(" ");
        println!("\n| Command | Bare | Under `{under}` | Added |\n|---|---|---|---|");
        for (name, command) in ENFORCED {
            let timed = |wrapper: &[&str]| {
                cmd!(shell, "sh -c 'rm -rf out/* && sync'").quiet().run()?;
                seconds(cmd!(shell, "env {wrapper...}").args(command.split(' ')).ignore_stderr())
            };
            let tb = tb.to_string_lossy();
            shell.remove_path("tb.toml")?;
            if options.is_empty() {
                timed(&[&tb, "learn", "--as-root", "--"])?;
            }
            let mut best = [f64::INFINITY; 2];
            for _ in 0..3 * self.rounds {
                best = [
                    best[0].min(timed(&[])?),
                    best[1].min(timed(&[&[&tb, "run", "--as-root"], options, &["--"]].concat())?),
                ];
            }
            let [bare, enforced] = best.map(|time| time * 1e3);
            println!(
                "| {name} | {bare:.1} ms | {enforced:.1} ms | {:.1} ms, {:.1}% |",
                enforced - bare,
                (enforced / bare - 1.0) * 100.0
            );
        }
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

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Part {
    Recording,
    Watching,
    Commands,
    Enforcement,
    Restrictions,
    Threadbox,
}

pub(crate) fn run(shell: &Shell, rounds: u32, only: Option<Part>) -> Result<()> {
    ensure!(setup::as_root(shell)?.is_none(), "the benchmark loads eBPF programs; run it as root");
    setup::packages(shell)?;
    cmd!(shell, "cargo build -q --locked --release").run()?;
    let fixtures = build_fixtures(shell)?;
    let workloads = fixtures.join("workloads").display().to_string();
    let wants = |part| only.is_none_or(|only| only == part);
    if wants(Part::Threadbox) {
        threadbox::run(shell, rounds)?;
    }
    let scratch = shell.create_temp_dir()?;
    let _inside = shell.push_dir(scratch.path());
    let bench = Bench { shell, tb: &target_directory().join("release/tb"), rounds };
    if wants(Part::Recording) {
        bench.workloads(&workloads)?;
        bench.start_up()?;
        bench.logs(&workloads)?;
        bench.memory(&workloads)?;
    }
    if wants(Part::Commands) {
        commands::run(shell, bench.tb, rounds)?;
    }
    if wants(Part::Watching) {
        watch::run(shell, bench.tb, &fixtures)?;
    }
    if wants(Part::Enforcement) {
        bench.enforcement(&[])?;
    }
    if wants(Part::Restrictions) {
        shell.write_file("home/.ssh/key", "")?;
        bench.enforcement(&["--hide", "home/.ssh"])?;
        restrictions::rules(shell, bench.tb, &workloads, rounds)?;
    }
    Ok(())
}
