//! Runs that are too large for every build. `cargo xtask stress` runs them, optimised.

#[allow(dead_code, reason = "the other test binaries use the rest")]
#[path = "e2e/support.rs"]
mod support;

use support::{Report, Scratch, fixture, on_each_backend};

on_each_backend!(ten_thousand_threads, a_hundred_thousand_processes, a_million_paths);

/// Learns the run, replays its trace, watches it and enforces its policy.
fn through_everything(scratch: &Scratch, mode: &str, count: &str) -> Report {
    let command = ["--", &fixture("strain"), mode, count];
    let timed = |words: &[&str], rest: &[&str]| {
        let time = ["/usr/bin/time", "-f", "%e s, %M KB", support::TB];
        let ran = support::succeed(&mut scratch.command(&[&time, words, rest].concat()));
        println!(
            "{count} {mode}, {}: {}: {}",
            scratch.1,
            words.join(" "),
            ran.stderr.lines().last().unwrap()
        );
    };
    timed(&["learn", "--backend", scratch.1, "--save-trace", "run.trace"], &command);
    timed(&["learn", "-p", "replayed.toml", "--from", "run.trace"], &[]);
    assert_eq!(scratch.read("replayed.toml"), scratch.read("tb.toml"));
    timed(&["watch", "--backend", scratch.1, "-o", "/dev/null"], &command);
    timed(&["run"], &command);
    timed(&["why", "rpath"], &[]);
    scratch.report("tb.toml")
}

fn ten_thousand_threads(scratch: Scratch) {
    let report = through_everything(&scratch, "threads", "10000");
    assert_eq!(report.launched().promises(), ["main: threading", "worker-*: rpath net"]);
}

fn a_hundred_thousand_processes(scratch: Scratch) {
    let report = through_everything(&scratch, "processes", "100000");
    assert_eq!(report.launched().access("$CWD/input.txt"), "read");
}

fn a_million_paths(scratch: Scratch) {
    scratch.write("many/0/kept", "");
    let report = through_everything(&scratch, "paths", "1000000");
    assert_eq!(report.launched().access("$CWD/input.txt"), "read");
    assert!(
        report.launched().access("$CWD/many/*").contains("create")
            && report.launched().paths.len() < 20
    );
}
