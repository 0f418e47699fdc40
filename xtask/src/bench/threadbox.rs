//! Times what Threadbox adds to single calls, and to a Flask app.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{Shutdown, TcpStream},
    path::Path,
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{guest, root, setup, target_directory};

const PROMISES: &str = "rpath wpath net ipc";
const REQUESTS: u32 = 200;
const SERVERS: [(&str, &[&str], &str); 3] = [
    ("One thread, plain handler", &[], "/health"),
    ("One thread, decorated handler", &[], "/hello"),
    ("A thread for each request, decorated handler", &["--threaded"], "/hello"),
];

/// Prints a table from lines of `COLUMN CALL NANOSECONDS`. The first column is the bare one.
fn print_table(lines: &str, columns: &[&str]) {
    let figures: Vec<(&str, &str, f64)> = lines
        .lines()
        .filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [column, call, time] if columns.contains(&column) => {
                Some((column, call, time.parse().ok()?))
            }
            _ => None,
        })
        .collect();
    let best = |column, call| {
        let its = figures.iter().filter(|figure| (figure.0, figure.1) == (column, call));
        its.map(|figure| figure.2).fold(f64::INFINITY, f64::min)
    };
    println!("\n| Call | {} |\n|---|{}", columns.join(" | "), "---|".repeat(columns.len()));
    let mut calls = Vec::new();
    for &(_, call, _) in &figures {
        if !calls.contains(&call) {
            calls.push(call);
            let bare = best(columns[0], call);
            let added = columns[1..]
                .iter()
                .map(|&column| format!("{:+.0}%", (best(column, call) / bare - 1.0) * 100.0));
            println!("| {call} | {bare:.0} ns | {} |", added.collect::<Vec<_>>().join(" | "));
        }
    }
}

fn calls(shell: &Shell, rounds: u32) -> Result<()> {
    let target = target_directory().display().to_string();
    let start = format!(
        "set -e; cd $(mktemp -d); trap 'rm -r $PWD' EXIT; tb={target}/release/tb; \
         costs() {{ {target}/tmp/fixtures/costs \"$2\" $3 | sed \"s/^/$1 /\"; }}; for _ in $(seq {rounds}); do"
    );
    let here = format!(
        "{start} costs Bare - 50; costs Filter '{PROMISES}' 50; costs Supervised '{PROMISES} threading' 50; done"
    );
    print_table(&cmd!(shell, "sh -c {here}").read()?, &["Bare", "Filter", "Supervised"]);
    // The kernel takes a moment to detach the hooks.
    let there = format!(
        "{start} costs Bare - 10; $tb lsm load; costs Other - 10; costs Sandboxed '{PROMISES}' 10; $tb lsm unload; sleep 5; done"
    );
    print_table(&guest::boot(shell, "6.12", "", &there)?, &["Bare", "Other", "Sandboxed"]);
    Ok(())
}

fn request(port: u16, line: &str) -> Result<()> {
    let (mut stream, mut reply) = (TcpStream::connect(("127.0.0.1", port))?, String::new());
    stream.write_all(format!("{line} HTTP/1.0\r\n\r\n").as_bytes())?;
    stream.shutdown(Shutdown::Write)?;
    stream.read_to_string(&mut reply)?;
    ensure!(reply.contains(" 200 "), "Flask replied: {reply}");
    Ok(())
}

/// Requests a second with no sandbox and with one, from servers that take turns.
fn flask(packages: &Path, options: &[&str], path: &str, rounds: u32) -> Result<[f64; 2]> {
    let mut servers = Vec::new();
    for sandbox in [&["--no-sandbox"][..], &[]] {
        let mut command = Command::new("/usr/bin/python3");
        command.arg(root().join("fixtures/studies/web.py")).args(options).args(sandbox);
        let mut server = command.env("PYTHONPATH", packages).stdout(Stdio::piped()).spawn()?;
        let port = BufReader::new(server.stdout.take().context("no pipe")?).lines().next();
        servers.push((server, port.context("Flask did not start")??.parse::<u16>()?, Vec::new()));
    }
    let timed = (0..10 * rounds).try_for_each(|_| {
        servers.iter_mut().try_for_each(|(_, port, rates)| {
            let began = Instant::now();
            (0..REQUESTS).try_for_each(|_| request(*port, &format!("GET {path}")))?;
            rates.push(f64::from(REQUESTS) / began.elapsed().as_secs_f64());
            anyhow::Ok(())
        })
    });
    for (server, _, rates) in &mut servers {
        server.kill().and_then(|()| server.wait())?;
        rates.sort_by(f64::total_cmp);
    }
    timed.map(|()| [0, 1].map(|index| servers[index].2[servers[index].2.len() / 2]))
}

pub(crate) fn run(shell: &Shell, rounds: u32) -> Result<()> {
    let [.., (_, packages)] = setup::libraries(shell)?;
    println!(
        "| Flask server | Bare | Sandboxed | Lost | Added to a request |\n|---|---|---|---|---|"
    );
    for (name, options, path) in SERVERS {
        let [bare, sandboxed] = flask(&packages, options, path, rounds)?;
        println!(
            "| {name} | {bare:.0}/s | {sandboxed:.0}/s | {:.1}% | {:.0} µs |",
            (1.0 - sandboxed / bare) * 100.0,
            1e6 / sandboxed - 1e6 / bare
        );
    }
    calls(shell, rounds)
}
