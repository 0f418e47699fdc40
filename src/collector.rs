//! Takes in a recording's events, and saves them as a trace if asked to.

use std::{
    fs::{File, OpenOptions, Permissions},
    io::{self, BufWriter},
    os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown},
    path::Path,
};

use anyhow::{Context, Result};
use tb_learn::Observations;
use tb_policy::event::Event;
use tb_supervisor::Invoker;
use tb_trace::{Sink, saved};

use crate::terminal::{counted, say, shown};

/// A trace that has no events yet, is being written, or could not be.
enum Trace {
    Unwanted,
    /// What the file holds stays until there is something to put in its place.
    Opened(File),
    Writing(saved::Writer<BufWriter<File>>),
    Failed(io::Error),
}

pub(crate) struct Collector {
    observations: Observations,
    trace: Trace,
}

/// A trace names every file that the program touched, so it is its owner's alone.
pub(crate) fn open_private(path: &Path, invoker: Option<&Invoker>) -> io::Result<File> {
    let file =
        OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)?;
    if file.metadata()?.is_file() {
        file.set_permissions(Permissions::from_mode(0o600))?;
        invoker.map_or(Ok(()), |user| {
            fchown(&file, Some(user.uid.as_raw()), Some(user.gid.as_raw()))
        })?;
    }
    Ok(file)
}

fn start_trace(file: File) -> io::Result<saved::Writer<BufWriter<File>>> {
    if file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    saved::Writer::new(BufWriter::new(file))
}

impl Collector {
    pub(crate) fn new(trace: Option<&Path>, invoker: Option<&Invoker>) -> Result<Self> {
        let file = trace.map(|path| {
            open_private(path, invoker).with_context(|| format!("cannot write {}", shown(path)))
        });
        Ok(Self {
            observations: Observations::default(),
            trace: file.transpose()?.map_or(Trace::Unwanted, Trace::Opened),
        })
    }

    fn write(&mut self, write: impl FnOnce(&mut saved::Writer<BufWriter<File>>) -> io::Result<()>) {
        if let Trace::Opened(_) = self.trace
            && let Trace::Opened(file) = std::mem::replace(&mut self.trace, Trace::Unwanted)
        {
            self.trace = start_trace(file).map_or_else(Trace::Failed, Trace::Writing);
        }
        if let Trace::Writing(writer) = &mut self.trace
            && let Err(error) = write(writer)
        {
            self.trace = Trace::Failed(error);
        }
    }

    /// What was observed, and whether the trace was saved.
    pub(crate) fn finish(self) -> (Observations, io::Result<()>) {
        let saved = match self.trace {
            Trace::Writing(writer) => writer.finish().map(drop),
            Trace::Failed(error) => Err(error),
            Trace::Unwanted | Trace::Opened(_) => Ok(()),
        };
        (self.observations, saved)
    }
}

impl Sink for Collector {
    fn event(&mut self, event: Event) {
        self.write(|writer| writer.write(&event));
        self.observations.add(event);
    }

    fn idle(&mut self) {
        self.write(saved::Writer::flush);
    }

    fn outlived(&mut self, tasks: usize) {
        say(format_args!(
            "the program left {} running; recording goes on until Ctrl-C",
            counted(tasks, "thread")
        ));
    }

    fn attached(&mut self, tasks: usize) {
        say(format_args!("attached to {}; recording until Ctrl-C", counted(tasks, "thread")));
    }
}
