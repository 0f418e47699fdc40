//! Times the commands that run no program, on an ordinary recording and on very large ones.

use std::{fmt::Write, path::Path};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::bench::seconds;

const SIZES: [usize; 3] = [0, 10_000, 100_000];
const COMMANDS: [&str; 9] = [
    "learn --replace -p new.toml --from run.trace",
    "watch -o /dev/null --from run.trace",
    "show",
    "why rpath",
    "diff tb.toml other.toml",
    "check other.toml",
    "merge tb.toml other.toml -p new.toml",
    "export oci",
    "export pledge",
];

/// Records a run that reads `paths` files more, and lists them all in the policy.
fn prepare(shell: &Shell, tb: &Path, paths: usize) -> Result<()> {
    let (mut names, mut entries) = (String::new(), String::new());
    for number in 0..paths {
        let name = format!("data/{}/{}/file-{number}", number / 1000, number / 10 % 100);
        shell.write_file(&name, "")?;
        writeln!(names, "{name}")?;
        writeln!(entries, "\"$CWD/{name}\" = [\"read\"]")?;
    }
    shell.write_file("names", names)?;
    let script = "ls -l /usr | sort > /dev/null; xargs -ra names cat";
    cmd!(shell, "{tb} learn --replace --as-root --save-trace run.trace -- sh -c {script}")
        .ignore_stderr()
        .read()?;
    let policy = shell.read_file("tb.toml")? + "[programs.'/usr/bin/app'.paths]\n" + &entries;
    shell.write_file("other.toml", policy.clone() + "'/etc/other' = ['read']\n")?;
    Ok(shell.write_file("tb.toml", policy)?)
}

pub(crate) fn run(shell: &Shell, tb: &Path, rounds: u32) -> Result<()> {
    let mut rows = COMMANDS.map(|command| format!("| `{command}` |"));
    for paths in SIZES {
        prepare(shell, tb, paths)?;
        for (row, command) in rows.iter_mut().zip(COMMANDS) {
            let time = |_| {
                shell.remove_path("new.toml")?;
                seconds(
                    cmd!(shell, "{tb}").args(command.split(' ')).ignore_status().ignore_stderr(),
                )
            };
            let best = (0..rounds)
                .map(time)
                .try_fold(f64::INFINITY, |best, it| it.map(|it| it.min(best)))?;
            write!(row, " {:.0} ms |", best * 1e3)?;
        }
    }
    println!(
        "\n| Command | Ordinary | With 10,000 paths | With 100,000 |\n|---|---|---|---|\n{}",
        rows.join("\n")
    );
    Ok(())
}
