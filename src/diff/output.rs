//! Writes a report to stdout, and to the files that were asked for.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
};

use anstream::{AutoStream, ColorChoice};
use anyhow::{Context, Result, ensure};
use tb_diff::{
    Mechanism, Options,
    report::{Format, Report},
};

use crate::{
    cli::{Compared, ReportFormat, Reporting},
    learn::is_same_file,
    terminal::shown,
};

pub(crate) struct Output<'a> {
    reporting: &'a Reporting,
    files: Vec<(ReportFormat, &'a Path, File)>,
}

fn write(
    report: &Report,
    format: ReportFormat,
    file: &File,
    colour: ColorChoice,
) -> io::Result<()> {
    let format = match format {
        ReportFormat::Text => Format::Text,
        ReportFormat::Json => Format::Json,
        ReportFormat::Markdown => Format::Markdown,
        ReportFormat::Sarif => Format::Sarif,
    };
    let mut bytes = Vec::new();
    report.write(format, &mut bytes)?;
    let colour = if format == Format::Text { colour } else { ColorChoice::Always };
    let buffered: Box<dyn Write> = Box::new(BufWriter::new(file.try_clone()?));
    let mut out = AutoStream::new(buffered, colour);
    out.write_all(&bytes)?;
    out.flush()
}

impl<'a> Output<'a> {
    /// Opens the files now, and not after a long run.
    pub(crate) fn new(reporting: &'a Reporting, inputs: &[&Path]) -> Result<Self> {
        let mut files = Vec::new();
        for (format, path) in &reporting.files {
            ensure!(
                !inputs.iter().any(|input| is_same_file(path, input)),
                "--report would overwrite {}; name another file",
                shown(path)
            );
            let file =
                File::create(path).with_context(|| format!("cannot write {}", shown(path)))?;
            files.push((*format, &**path, file));
        }
        Ok(Self { reporting, files })
    }

    pub(crate) fn options(&self) -> Options {
        let mechanism = self.reporting.mechanism.map(|compared| match compared {
            Compared::Seccomp => Mechanism::Seccomp,
            Compared::Landlock => Mechanism::Landlock,
            Compared::Pledge => Mechanism::Pledge,
            Compared::Capsicum => Mechanism::Capsicum,
            Compared::Threadbox => Mechanism::Threadbox,
        });
        Options { mechanism, by_thread: false }
    }

    /// Returns the exit status.
    pub(crate) fn write(&self, report: &Report) -> Result<u8> {
        for (format, path, file) in &self.files {
            write(report, *format, file, ColorChoice::Never)
                .map_err(|error| anyhow::anyhow!("cannot write {}: {error}", shown(path)))?;
        }
        let stdout = File::from(nix::unistd::dup(io::stdout())?);
        match write(report, self.reporting.format, &stdout, AutoStream::choice(&io::stdout())) {
            // A reader that has seen enough must not turn growth into success.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(error).context("cannot write the report")
            }
            _ => Ok(report.status()),
        }
    }
}
