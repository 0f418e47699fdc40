//! The `tb` command: arguments, wiring and exit codes.

mod check;
mod cli;
mod collector;
mod diff;
mod doctor;
mod export;
mod json;
mod learn;
mod lsm;
mod manual;
mod merge;
mod notes;
mod run;
mod show;
mod sources;
mod store;
mod summary;
mod terminal;
mod watch;
mod why;

use std::{io, process::ExitCode};

use clap::Parser;
use tb_supervisor::LaunchError;

use crate::cli::{Cli, Command};

/// tb itself failed, in a command whose status is otherwise the program's.
const FAILED_AROUND_PROGRAM: u8 = 125;
const FAILED: u8 = 2;

fn failure_code(command: Option<&str>) -> u8 {
    if matches!(command, Some("learn" | "run" | "watch")) { FAILED_AROUND_PROGRAM } else { FAILED }
}

fn run(command: Command) -> anyhow::Result<u8> {
    match command {
        Command::Learn(arguments) => learn::run(arguments),
        Command::Show(arguments) => show::run(&arguments).map(|()| 0),
        Command::Watch(arguments) => watch::run(arguments),
        Command::Why(arguments) => why::run(&arguments).map(|()| 0),
        Command::Doctor => doctor::run().map(|can_record| if can_record { 0 } else { FAILED }),
        Command::Run(arguments) => run::run(arguments),
        Command::Export(arguments) => export::run(&arguments),
        Command::Diff(arguments) => diff::run(arguments),
        Command::Check(arguments) => check::run(arguments),
        Command::Lsm(command) => lsm::run(&command).map(|()| 0),
        Command::Completions { shell } => manual::completions(shell).map(|()| 0),
        Command::Man { directory } => manual::pages(&directory).map(|()| 0),
        Command::Merge(arguments) => merge::run(&arguments).map(|()| 0),
    }
}

fn main() -> ExitCode {
    let failed = failure_code(std::env::args_os().nth(1).as_ref().and_then(|word| word.to_str()));
    let code = match Cli::try_parse() {
        Ok(cli) => run(cli.command).unwrap_or_else(|error| {
            // Whoever was reading has seen enough.
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
            {
                return 0;
            }
            terminal::error(format_args!("{error:#}"));
            match error.downcast_ref() {
                Some(tb_enforce::Error::Launch(error)) => error.code(),
                _ => error.downcast_ref().map_or(failed, LaunchError::code),
            }
        }),
        Err(usage) => {
            let _ = usage.print();
            if usage.use_stderr() { failed } else { 0 }
        }
    };
    code.into()
}
