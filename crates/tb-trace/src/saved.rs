//! Saved traces: a header, and then frames that are each a length and a postcard value. Each
//! operation and stack is written once, and then named by number. The last frame holds a checksum.

use std::{
    ffi::OsString,
    io::{self, BufRead, Read, Write},
    os::unix::ffi::OsStringExt,
    path::PathBuf,
};

use crc32fast::Hasher;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tb_policy::{
    Gap, Variables,
    event::{Event, Operation, Origin, Phase, SharedOperation, Tally, ThreadId},
    evidence::Stack,
};

use crate::Sink;

/// No text file starts so.
pub const MAGIC: &[u8; 8] = b"\x89tbtrace";
const VERSION: u8 = 1;
/// The ELF number of the architecture.
const X86_64: u8 = 62;

/// New variants go last.
#[derive(Serialize, Deserialize)]
enum Frame {
    Began {
        home: Option<Vec<u8>>,
        cwd: Option<Vec<u8>>,
    },
    Started(ThreadId, Origin),
    Named(ThreadId, Vec<u8>),
    Operation(Operation),
    /// With the operation's number, the count, the first position and how much later the last is.
    Performed(ThreadId, Phase, u32, u64, u64, u64),
    Ended(ThreadId),
    Gap(Gap),
    /// With the CRC-32 of the frames before it.
    End(u32),
    Labelled(ThreadId, Vec<u8>, u8, bool),
    Stack(Stack),
    /// With the numbers of the operation and of the stack.
    Located(ThreadId, u32, u32),
}

pub struct Writer<W> {
    out: W,
    numbers: HashMap<SharedOperation, u32>,
    stacks: HashMap<Stack, u32>,
    checksum: Hasher,
    frame: Vec<u8>,
}

impl<W: Write> Writer<W> {
    pub fn new(mut out: W) -> io::Result<Self> {
        out.write_all(&[&MAGIC[..], &[VERSION, X86_64]].concat())?;
        let (numbers, stacks, checksum, frame) = <_>::default();
        Ok(Self { out, numbers, stacks, checksum, frame })
    }

    fn frame(&mut self, frame: &Frame) -> io::Result<()> {
        self.frame.clear();
        postcard::to_io(frame, &mut self.frame).map_err(io::Error::other)?;
        self.checksum.update(&self.frame);
        self.out
            .write_all(&u16::try_from(self.frame.len()).map_err(io::Error::other)?.to_le_bytes())?;
        self.out.write_all(&self.frame)
    }

    fn number(&mut self, operation: SharedOperation) -> io::Result<u32> {
        let next = self.numbers.len() as u32;
        let number = *self.numbers.entry(operation.clone()).or_insert(next);
        if number == next {
            self.frame(&Frame::Operation(Operation::clone(&operation)))?;
        }
        Ok(number)
    }

    pub fn write(&mut self, event: &Event) -> io::Result<()> {
        let bytes = |path: Option<PathBuf>| path.map(|path| path.into_os_string().into_vec());
        let frame = match event.clone() {
            Event::Began(Variables { home, cwd }) => {
                Frame::Began { home: bytes(home), cwd: bytes(cwd) }
            }
            Event::Started { thread, origin } => Frame::Started(thread, origin),
            Event::Named { thread, name } => Frame::Named(thread, name),
            Event::Labelled { thread, label, promises, complains } => {
                Frame::Labelled(thread, label, promises, complains)
            }
            Event::Located { thread, operation, stack } => {
                let next = self.stacks.len() as u32;
                let number = *self.stacks.entry(stack.clone()).or_insert(next);
                if number == next {
                    self.frame(&Frame::Stack(stack))?;
                }
                Frame::Located(thread, self.number(operation)?, number)
            }
            Event::Ended { thread } => Frame::Ended(thread),
            Event::Gap(gap) => Frame::Gap(gap),
            Event::Performed { thread, phase, operation, tally: Tally { count, first, last } } => {
                Frame::Performed(thread, phase, self.number(operation)?, count, first, last - first)
            }
        };
        self.frame(&frame)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.frame(&Frame::End(self.checksum.clone().finalize()))?;
        self.flush().map(|()| self.out)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("it is not a tb trace")]
    NotATrace,
    #[error("it is a trace of format {0}, and this tb reads formats up to {VERSION}; upgrade tb")]
    Newer(u8),
    #[error("it was recorded on another architecture; read it with a tb for that one")]
    Architecture,
    #[error("the trace is damaged; copy it again, as a binary file, or record again")]
    Damaged,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Fills `into`, or returns false if the input ends first.
fn fill(input: &mut impl Read, into: &mut [u8]) -> io::Result<bool> {
    match input.read_exact(into) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        result => result.map(|()| true),
    }
}

/// Replays a trace. One that was cut short gives what it holds, and then a gap.
pub fn read(mut input: impl BufRead, sink: &mut dyn Sink) -> Result<(), ReadError> {
    let mut header = [0; MAGIC.len() + 2];
    let is_whole = fill(&mut input, &mut header)?;
    match header.split_at(MAGIC.len()) {
        (magic, _) if !is_whole || magic != MAGIC => return Err(ReadError::NotATrace),
        (_, [VERSION, X86_64]) => {}
        (_, [VERSION, _]) => return Err(ReadError::Architecture),
        (_, versioned) => return Err(ReadError::Newer(versioned[0])),
    }

    let path = |bytes: Option<Vec<u8>>| bytes.map(|bytes| OsString::from_vec(bytes).into());
    let (mut operations, mut checksum) = (Vec::<SharedOperation>::new(), Hasher::new());
    let (mut length, mut bytes, mut stacks) = ([0; 2], Vec::new(), Vec::new());
    while fill(&mut input, &mut length)? {
        bytes.resize(u16::from_le_bytes(length).into(), 0);
        if !fill(&mut input, &mut bytes)? {
            break;
        }
        let event = match postcard::from_bytes(&bytes).map_err(|_| ReadError::Damaged)? {
            Frame::End(expected) => {
                let is_sound = expected == checksum.finalize() && input.fill_buf()?.is_empty();
                return if is_sound { Ok(()) } else { Err(ReadError::Damaged) };
            }
            Frame::Operation(operation) => {
                operations.push(operation.into());
                None
            }
            Frame::Performed(thread, phase, number, count, first, later) => {
                let operation = operations.get(number as usize).ok_or(ReadError::Damaged)?.clone();
                Some(Event::Performed {
                    thread,
                    phase,
                    operation,
                    tally: Tally { count, first, last: first.saturating_add(later) },
                })
            }
            Frame::Began { home, cwd } => {
                Some(Event::Began(Variables { home: path(home), cwd: path(cwd) }))
            }
            Frame::Started(thread, origin) => Some(Event::Started { thread, origin }),
            Frame::Named(thread, name) => Some(Event::Named { thread, name }),
            Frame::Labelled(thread, label, promises, complains) => {
                Some(Event::Labelled { thread, label, promises, complains })
            }
            Frame::Stack(stack) => {
                stacks.push(stack);
                None
            }
            Frame::Located(thread, operation, stack) => {
                let known = operations.get(operation as usize).zip(stacks.get(stack as usize));
                let (operation, stack) = known.ok_or(ReadError::Damaged)?;
                Some(Event::Located { thread, operation: operation.clone(), stack: stack.clone() })
            }
            Frame::Ended(thread) => Some(Event::Ended { thread }),
            Frame::Gap(gap) => Some(Event::Gap(gap)),
        };
        checksum.update(&bytes);
        event.into_iter().for_each(|event| sink.event(event));
    }
    sink.event(Event::Gap(Gap::CutShort));
    Ok(())
}
