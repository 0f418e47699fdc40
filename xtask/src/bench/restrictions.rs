//! Times what `--hide`, `--ask` and `deny` and `log` rules cost.

use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

const HEAD: &str = "version = 1\narchitecture = \"x86_64\"\n";
/// What is timed, and the lines of its policy. The workload opens files in `tree`.
const RULES: [(&str, &str); 6] = [
    ("`deny` on a call", "[deny]\nmount = \"EPERM\""),
    ("`log` on exec", "log = [\"execve\"]"),
    ("`deny` on writing another file", "[deny]\n\"write $CWD/secret\" = \"EPERM\""),
    ("`deny` on reading another file", "[deny]\n\"read $CWD/secret\" = \"EPERM\""),
    ("`log` on reading another file", "log = [\"read $CWD/secret\"]"),
    ("`log` on reading the file", "log = [\"read $CWD/tree\"]"),
];

pub(crate) fn rules(shell: &Shell, tb: &Path, workloads: &str, rounds: u32) -> Result<()> {
    let (tb, workload) = (&*tb.to_string_lossy(), [workloads, "opening", "5"]);
    shell.write_file("secret", "")?;
    cmd!(shell, "{tb} learn -p learned.toml --as-root -- {workload...}").ignore_stderr().read()?;
    let run = |options: &str| format!("{tb} run --as-root {options} --");
    let mut rows = vec![("Bare", String::new()), ("`--hide`", run("--hide secret"))];
    for (index, (name, lines)) in RULES.into_iter().enumerate() {
        shell.write_file(format!("{index}.toml"), [HEAD, lines].concat())?;
        rows.push((name, run(&format!("-p {index}.toml"))));
    }
    rows.push(("`--ask`, with nothing to ask", run("-p learned.toml --ask")));

    let mut best = vec![f64::INFINITY; rows.len()];
    for _ in 0..rounds {
        for (best, (_, wrapper)) in best.iter_mut().zip(&rows) {
            let wrapper = wrapper.split_whitespace();
            let output = cmd!(shell, "env {wrapper...} {workload...}").read()?;
            let time = output.strip_prefix("best ").and_then(|time| time.parse().ok());
            *best = best.min(time.context("the workload printed no time")?);
        }
    }
    println!("\n| Under | `open` and `close` | Times bare |\n|---|---|---|");
    for ((name, _), time) in rows.iter().zip(&best) {
        println!("| {name} | {:.2} µs | {:.1} |", time / 1e3, time / best[0]);
    }
    Ok(())
}
