//! Reads strace logs: one file, from `-o` or from stderr, or the files of `-ff`.

mod assemble;
mod line;
mod loader;
mod logged;
mod replay;
mod task;
mod values;

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    io::{self, BufRead, Read},
    os::unix::ffi::OsStrExt,
};

use memchr::memmem;
use tb_policy::{Gap, Variables, event::Role};
use tb_supervisor::Task;

use self::{
    assemble::Assembler,
    line::{Body, Tail},
    replay::Replay,
};
use crate::{
    Sink,
    process::{Link, socket},
    tree::Tree,
};

/// `strace -s` can make lines long, but none need be longer than this.
pub const MAX_LINE_BYTES: u64 = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(
        "it is neither a tb trace nor an strace log; make one with `strace -f -y -o FILE ./app`"
    )]
    NoCalls,
    #[error("a line is over {} MiB long; record with a smaller `strace -s`", MAX_LINE_BYTES >> 20)]
    LineTooLong,
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn each_line(mut input: impl BufRead, mut take: impl FnMut(&[u8])) -> Result<(), ReadError> {
    let mut line = Vec::new();
    while input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
        if line.len() as u64 == MAX_LINE_BYTES {
            return Err(ReadError::LineTooLong);
        }
        take(&line);
        line.clear();
    }
    Ok(())
}

/// With `-y`, the first lines say where the program was started.
fn with_logged_cwd(input: &mut impl BufRead, variables: Variables) -> io::Result<Variables> {
    let start = input.fill_buf()?;
    let link =
        memmem::find(start, b"AT_FDCWD</").and_then(|at| values::descriptor(&start[at..])?.1);
    let logged = link.map(|link| OsStr::from_bytes(&values::unescape(link)).into());
    Ok(Variables { cwd: logged.or(variables.cwd), ..variables })
}

fn finish(assembler: Assembler) -> Result<(), ReadError> {
    if assembler.calls == 0 {
        return Err(ReadError::NoCalls);
    }
    assembler.finish();
    Ok(())
}

/// Reads a log of a whole tree. `variables` stands in for what the log does not say.
pub fn read(
    name: &str,
    mut input: impl BufRead,
    variables: Variables,
    sink: &mut dyn Sink,
) -> Result<(), ReadError> {
    let mut assembler =
        Assembler::new(Replay::new(Tree::new(sink), with_logged_cwd(&mut input, variables)?));
    assembler.begin_file(name.to_owned(), None);
    each_line(input, |line| assembler.take_line(line))?;
    finish(assembler)
}

/// What the files of `-ff` say about one another, since they are in no order.
#[derive(Default)]
struct Survey {
    children: foldhash::HashSet<Task>,
    sockets: foldhash::HashMap<u64, tb_policy::event::Socket>,
    /// Each accepted socket's inode, and its listener's.
    accepted: Vec<(u64, u64)>,
}

impl Survey {
    fn take_line(&mut self, text: &[u8]) -> Option<()> {
        const WANTED: [&[u8]; 8] = [
            b"clone",
            b"clone3",
            b"fork",
            b"vfork",
            b"socket",
            b"socketpair",
            b"accept",
            b"accept4",
        ];
        let (name, rest) = match line::body(text) {
            Body::Call(name, rest) => (name, rest),
            Body::Superseded(former) => return self.children.insert(former).then_some(()),
            _ => return None,
        };
        let Tail::Returned(arguments, result) =
            WANTED.contains(&name).then(|| line::tail(rest.trim_ascii_end()))?
        else {
            return None;
        };
        let inode = |text| {
            if let Link::Socket(inode) = Link::parse(values::descriptor(text)?.1?) {
                Some(inode)
            } else {
                None
            }
        };
        let mut items = values::items(arguments);
        if name.starts_with(b"accept") {
            self.accepted.push((inode(result)?, inode(items.next()?)?));
        } else if name.starts_with(b"socket") {
            let made = socket(values::number(items.next()?)?, values::number(items.next()?)?);
            let ends = items.nth(1).into_iter().flat_map(values::members).chain([result]);
            self.sockets.extend(ends.filter_map(inode).map(|inode| (inode, made)));
        } else {
            self.children.insert(values::result(result).1);
        }
        Some(())
    }
}

/// Reads the files of `strace -ff`, one for each task. `open` is called twice for each name.
pub fn read_split<R: BufRead>(
    mut names: BTreeMap<Task, String>,
    open: impl Fn(Task) -> io::Result<R>,
    variables: Variables,
    sink: &mut dyn Sink,
) -> Result<(), ReadError> {
    let mut survey = Survey::default();
    for &task in names.keys() {
        each_line(open(task)?, |line| _ = survey.take_line(line))?;
    }
    let mut queue: Vec<Task> =
        names.keys().copied().filter(|task| !survey.children.contains(task)).rev().collect();
    let first = *queue.last().ok_or(ReadError::NoCalls)?;
    let mut replay = Replay::new(Tree::new(sink), with_logged_cwd(&mut open(first)?, variables)?);
    for (accepted, listener) in survey.accepted {
        let listener = survey.sockets.get(&listener).map(|listener| listener.used_as(Role::Server));
        survey.sockets.extend(listener.map(|listener| (accepted, listener)));
    }
    (replay.sockets, replay.is_split) = (survey.sockets, true);

    let mut assembler = Assembler::new(replay);
    while let Some(task) = queue.pop() {
        let Some(name) = names.remove(&task) else { continue };
        assembler.begin_file(name, Some(task));
        each_line(open(task)?, |line| {
            // The exec that this file is about to finish began in another thread's.
            if let Body::Superseded(former) = line::body(line)
                && let Some(name) = names.remove(&former)
            {
                // It can end its parent in the very call that started it.
                if !assembler.replay.knows(former) {
                    assembler.replay.spawned(task, former, true);
                }
                let outer = assembler.begin_file(name, Some(former));
                // What cannot be read shows as a gap.
                let _ = open(former).map(|file| each_line(file, |line| assembler.take_line(line)));
                assembler.file = outer;
            }
            assembler.take_line(line);
        })?;
        queue.extend(assembler.replay.newborn.drain(..).rev());
    }
    if !names.is_empty() {
        assembler.replay.tree.gap(Gap::MissingTasks);
    }
    finish(assembler)
}
