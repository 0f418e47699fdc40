//! `tb export`.

mod into;

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, ensure};
use tb_export::{Format, Request};
use tb_supervisor::Invoker;

use crate::{cli::Export, store, terminal::say};

pub(crate) fn run(arguments: &Export) -> Result<u8> {
    let format = arguments.format;
    ensure!(
        format != Format::Bpf || !io::stdout().is_terminal(),
        "this format is binary; send it to a file: tb export bpf > filter.bpf"
    );
    let (policy, _) = store::read_usable(&arguments.policy.path, format.is_from_outside())?;
    let request = Request {
        policy: &policy,
        format,
        program: arguments.program.as_deref(),
        language: arguments.lang,
        variables: &Invoker::variables(Invoker::find()?.as_ref()),
        look_up: &|path| path.metadata().ok().map(|metadata| metadata.is_dir()),
    };
    if !arguments.into.is_empty() {
        return into::run(&request, &arguments.into, arguments.check);
    }
    let export = tb_export::export(&request)?;
    export.notes.iter().for_each(|note| say(format_args!("note: {note}")));
    io::stdout().write_all(&export.bytes)?;
    Ok(0)
}
