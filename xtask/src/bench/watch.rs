//! Times `tb watch` at a terminal, as its user would.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::terminal::Terminal;

const SIZE: (u16, u16) = (200, 60);
const SETTLING: Duration = Duration::from_secs(5);
const LONG: Duration = Duration::from_secs(20);
const KEYS: usize = 100;

fn megabytes(process: u32) -> Result<f64> {
    let pages = fs::read_to_string(format!("/proc/{process}/statm"))?;
    Ok(pages.split(' ').nth(1).context("no resident size")?.parse::<f64>()? * 4096.0 / 1e6)
}

fn cpu_seconds(process: u32) -> Result<f64> {
    let threads = fs::read_dir(format!("/proc/{process}/task"))?;
    let each = threads.map(|thread| {
        let times = fs::read_to_string(thread?.path().join("schedstat"))?;
        Ok(times.split(' ').next().context("no time")?.parse::<f64>()? / 1e9)
    });
    each.sum()
}

/// The median and the worst, in milliseconds.
fn spread(mut times: Vec<Duration>) -> String {
    times.sort();
    let [median, worst] =
        [times.len() / 2, times.len() - 1].map(|at| times[at].as_secs_f64() * 1e3);
    format!("{median:.0} ms, {worst:.0} ms")
}

fn row(shell: &Shell, tb: &Path, program: &Path, backend: &str, threads: &str) -> Result<()> {
    let watch = cmd!(shell, "{tb} watch --as-root --backend {backend} -- {program} {threads}");
    let mut terminal = Terminal::start(watch, SIZE)?;
    terminal.until(|screen| screen.contains("calls a second"))?;
    terminal.wait(SETTLING)?;
    let process = terminal.child.id();
    let (memory, cpu) = (megabytes(process)?, cpu_seconds(process)?);
    terminal.wait(LONG)?;
    let (later, load) = (megabytes(process)?, (cpu_seconds(process)? - cpu) / LONG.as_secs_f64());

    let (mut keys, mut violations) = (Vec::new(), Vec::new());
    for round in 0..KEYS {
        terminal.wait(Duration::from_millis(30))?;
        terminal.press("?")?;
        keys.push(terminal.until(|screen| screen.contains(" Keys ") == (round % 2 == 0))?);
    }
    terminal.press("i")?;
    for round in 0..KEYS / 5 {
        let name = format!("stray-{}", char::from(b'a' + round as u8));
        shell.write_file(&name, "")?;
        terminal.wait(Duration::from_millis(300))?;
        terminal.press(&format!("{name}\r"))?;
        let is_listed = |line: &str| line.contains("reader  path") && line.contains(&name);
        violations.push(terminal.until(|screen| screen.lines().any(is_listed))?);
    }
    terminal.press("\r")?;
    let mut rate = None;
    terminal.until(|screen| {
        rate = screen
            .split_once("in all: ")
            .and_then(|(_, rest)| rest.split_once(" calls"))
            .map(|it| it.0.to_owned());
        rate.is_some()
    })?;
    println!(
        "| {backend} | {threads} | {} | {} | {} | {memory:.0} MB, {later:.0} MB | {:.1}% |",
        rate.unwrap_or_default(),
        spread(keys),
        spread(violations),
        load * 100.0
    );
    Ok(())
}

pub(crate) fn run(shell: &Shell, tb: &Path, fixtures: &Path) -> Result<()> {
    let program = fixtures.join("crowd");
    shell.write_file("known", "")?;
    cmd!(shell, "{tb} learn --replace --as-root -- {program} 2")
        .stdin("known\n\n")
        .ignore_stderr()
        .read()?;
    println!(
        "\n| Recorder | Busy threads | Calls a second | Key: median, worst | Violation: median, worst | Memory, and 20 s later | tb's share of a core |"
    );
    println!("|{}", "---|".repeat(7));
    for (backend, threads) in
        [("ebpf", "0"), ("ebpf", "1000"), ("rootless", "0"), ("rootless", "1000")]
    {
        row(shell, tb, &program, backend, threads)?;
    }
    Ok(())
}
