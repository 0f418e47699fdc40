//! Gathers events into each named thread's distinct operations.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use foldhash::{HashMap, fast::RandomState};
use indexmap::{IndexMap, map::Entry};
use tb_abi::promise::Promises;
use tb_policy::{
    Gap, Variables,
    event::{Address, Event, Origin, Phase, SharedOperation, Tally, ThreadId},
    evidence::Stack,
    text::escape,
};

const MAIN: &str = "main";
const FORKED: &str = "forked";
/// The row of the threads that nobody named.
pub const UNNAMED: &str = "unnamed";

#[derive(Clone)]
pub(crate) struct Sighted {
    pub(crate) tally: Tally,
    pub(crate) stack: Option<Stack>,
}

/// In the order in which they came, which is far kinder to the cache than a hash's.
pub(crate) type Seen = IndexMap<SharedOperation, Sighted, RandomState>;

/// Who the threads of a row are.
#[derive(Clone, Copy, Default)]
pub struct Census {
    pub threads: usize,
    pub ended: usize,
    /// Their Threadbox promises.
    pub declared: Option<Promises>,
    /// They declared them in complain mode.
    pub complains: bool,
}

impl Census {
    pub(crate) fn add(&mut self, other: Self) {
        (self.threads, self.ended) = (self.threads + other.threads, self.ended + other.ended);
        (self.declared, self.complains) =
            (other.declared.or(self.declared), self.complains || other.complains);
    }
}

/// The threads of one program that go by one name.
#[derive(Clone, Default)]
pub(crate) struct Row {
    pub(crate) seen: Seen,
    pub(crate) census: Census,
    /// Whether a program's first thread is among them.
    pub(crate) has_first: bool,
}

#[derive(Clone, Default)]
pub(crate) struct ProgramRecord {
    pub(crate) path: PathBuf,
    pub(crate) is_launched: bool,
    pub(crate) was_seen_starting: bool,
    pub(crate) runs: usize,
    pub(crate) loader: Seen,
    /// By name, and whether the row is of forked children.
    rows: BTreeMap<(String, bool), u32>,
}

#[derive(Clone, Copy)]
struct ThreadRecord {
    program: u32,
    row: Option<u32>,
    is_first: bool,
    is_forked: bool,
}

#[derive(Clone, Default)]
pub struct Observations {
    pub(crate) variables: Variables,
    pub(crate) gaps: BTreeSet<Gap>,
    pub(crate) programs: Vec<ProgramRecord>,
    program_indexes: HashMap<PathBuf, u32>,
    rows: Vec<Row>,
    threads: Vec<ThreadRecord>,
    /// What each thread has done while it has no name yet.
    nameless: HashMap<ThreadId, Seen>,
}

/// A damaged log or trace can name a path that no kernel would.
fn is_resolved(path: &Path) -> bool {
    let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
    let names = path.as_os_str().as_encoded_bytes().strip_prefix(b"/");
    names.is_some_and(|names| names.is_empty() || names.split(|&byte| byte == b'/').all(is_name))
}

fn count(seen: &mut Seen, operation: SharedOperation, new: Sighted) {
    match seen.entry(operation) {
        Entry::Vacant(place) => drop(place.insert(new)),
        Entry::Occupied(known) => {
            let known = known.into_mut();
            known.tally.add(new.tally);
            known.stack = known.stack.take().or(new.stack);
        }
    }
}

/// Replaces the numbers that tell a pool's threads apart with `*`: those that end the name or
/// follow something other than a letter. So `C2 Compiler` keeps its own.
fn fold_numbers(name: &[u8]) -> String {
    let mut runs = name.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).peekable();
    let (mut folded, mut follows_letter) = (String::new(), false);
    while let Some(run) = runs.next() {
        let counts = run[0].is_ascii_digit() && (!follows_letter || runs.peek().is_none());
        folded += &if counts { "*".to_owned() } else { escape(run) };
        follows_letter = run[run.len() - 1].is_ascii_alphabetic();
    }
    folded
}

/// The row of a thread that was given this name, or none. `is_first` means in its process.
pub fn thread_row(name: Option<&[u8]>, is_first: bool, is_forked: bool) -> String {
    match (name, is_first, is_forked) {
        (Some(name @ [_, ..]), ..) => fold_numbers(name),
        (_, true, false) => MAIN.to_owned(),
        (_, true, true) => FORKED.to_owned(),
        _ => UNNAMED.to_owned(),
    }
}

impl Observations {
    pub fn variables(&self) -> &Variables {
        &self.variables
    }

    /// Forgets the rows of this name.
    pub fn leave_out(&mut self, name: &str) {
        self.programs.iter_mut().for_each(|program| program.rows.retain(|(own, _), _| own != name));
    }

    pub fn gaps(&self) -> &BTreeSet<Gap> {
        &self.gaps
    }

    /// Events about a thread that never started are ignored: their source has reported a gap.
    pub fn add(&mut self, event: Event) {
        match event {
            Event::Began(variables) => self.variables = variables,
            Event::Started { thread, origin } => drop(self.start(thread, origin)),
            Event::Named { thread, name } => drop(self.settle(thread, Some(&name))),
            Event::Labelled { thread, label, promises, complains } => {
                if let Some(row) = self.settle_as(thread, |_| escape(&label)) {
                    (row.census.declared, row.census.complains) =
                        (Some(Promises(promises)), complains);
                }
            }
            Event::Ended { thread } => {
                self.settle(thread, None);
                if let Some(row) = self.threads.get(thread.0 as usize).and_then(|it| it.row) {
                    self.rows[row as usize].census.ended += 1;
                }
            }
            Event::Gap(gap) => drop(self.gaps.insert(gap)),
            Event::Performed { thread, phase, operation, tally } => {
                if operation.call.has_unread_arguments() {
                    self.gaps.insert(Gap::UnreadArguments(operation.call));
                }
                let socket = if let Some(Address::Unix(path)) = operation.address() {
                    Some(&**path)
                } else {
                    None
                };
                if !operation.files().chain(socket).all(is_resolved) {
                    return self.gaps.extend([Gap::Unreadable(operation.call)]);
                }
                if let Some(seen) = self.seen(thread, phase) {
                    count(seen, operation, Sighted { tally, stack: None });
                }
            }
            Event::Located { thread, operation, stack } => {
                let seen = self.seen(thread, Phase::Program);
                if let Some(known) = seen.and_then(|seen| seen.get_mut(&operation)) {
                    known.stack.get_or_insert(stack);
                }
            }
        }
    }

    fn seen(&mut self, thread: ThreadId, phase: Phase) -> Option<&mut Seen> {
        let record = self.threads.get(thread.0 as usize)?;
        Some(match (phase, record.row) {
            (Phase::Loader, _) => &mut self.programs[record.program as usize].loader,
            (_, Some(row)) => &mut self.rows[row as usize].seen,
            (_, None) => self.nameless.entry(thread).or_default(),
        })
    }

    fn first_thread(
        &mut self,
        path: PathBuf,
        is_launched: bool,
        is_starting: bool,
    ) -> ThreadRecord {
        let path = if is_resolved(&path) { path } else { "/unknown".into() };
        let program = *self.program_indexes.entry(path).or_insert_with_key(|path| {
            self.programs.push(ProgramRecord { path: path.clone(), ..ProgramRecord::default() });
            self.programs.len() as u32 - 1
        });
        let record = &mut self.programs[program as usize];
        record.is_launched |= is_launched;
        record.was_seen_starting |= is_starting;
        record.runs += 1;
        ThreadRecord { program, row: None, is_first: true, is_forked: false }
    }

    fn start(&mut self, thread: ThreadId, origin: Origin) -> Option<()> {
        let like = |other: ThreadId| {
            Some(ThreadRecord { row: None, ..*self.threads.get(other.0 as usize)? })
        };
        let record = match origin {
            Origin::Launch(path) => self.first_thread(path, true, true),
            Origin::Exec(path) => self.first_thread(path, false, true),
            Origin::Attach { program, is_root } => self.first_thread(program, is_root, false),
            Origin::Thread(parent) => ThreadRecord { is_first: false, ..like(parent)? },
            Origin::Fork(parent) => {
                ThreadRecord { is_first: true, is_forked: true, ..like(parent)? }
            }
            Origin::Rename(former) => like(former)?,
        };
        (thread.0 as usize == self.threads.len()).then(|| self.threads.push(record))
    }

    /// Gives a thread that has no row yet the one for `name`, or the one for threads of its kind.
    fn settle(&mut self, thread: ThreadId, name: Option<&[u8]>) -> Option<()> {
        self.settle_as(thread, |record| thread_row(name, record.is_first, record.is_forked))
            .map(drop)
    }

    fn settle_as(
        &mut self,
        thread: ThreadId,
        name: impl FnOnce(&ThreadRecord) -> String,
    ) -> Option<&mut Row> {
        let record =
            self.threads.get_mut(thread.0 as usize).filter(|record| record.row.is_none())?;
        let name = name(record);
        let rows = &mut self.programs[record.program as usize].rows;
        let index = *rows.entry((name, record.is_forked)).or_insert_with(|| {
            self.rows.push(Row::default());
            self.rows.len() as u32 - 1
        });
        record.row = Some(index);

        let row = &mut self.rows[index as usize];
        row.census.threads += 1;
        row.has_first |= record.is_first && !record.is_forked;
        let mut seen = self.nameless.remove(&thread).unwrap_or_default();
        if seen.len() > row.seen.len() {
            std::mem::swap(&mut seen, &mut row.seen);
        }
        seen.into_iter().for_each(|(operation, it)| count(&mut row.seen, operation, it));
        Some(row)
    }

    /// Gives rows to the threads that were still running when the recording stopped.
    pub(crate) fn settle_all(&mut self) {
        for thread in 0..self.threads.len() as u32 {
            self.settle(ThreadId(thread), None);
        }
    }

    /// A program's rows by name. Forked children stay apart even from a parent of the same name.
    pub(crate) fn rows<'a>(
        &'a self,
        program: &'a ProgramRecord,
    ) -> impl Iterator<Item = (String, &'a Row)> {
        program.rows.iter().map(|((name, is_forked), &index)| {
            let collides = *is_forked && program.rows.contains_key(&(name.clone(), false));
            let name = if collides { forked_row(name) } else { name.clone() };
            (name, &self.rows[index as usize])
        })
    }
}

/// The row of a process that was forked by a thread of the same name.
pub fn forked_row(name: &str) -> String {
    format!("{name} ({FORKED})")
}

#[cfg(test)]
mod tests {
    use super::fold_numbers;

    #[test]
    fn pools_fold_into_one_name() {
        for (name, folded) in [
            ("worker-17", "worker-*"),
            ("worker3", "worker*"),
            ("pool-1-thread-3", "pool-*-thread-*"),
            ("GC Thread#0", "GC Thread#*"),
            ("C2 CompilerThre", "C2 CompilerThre"),
            ("a*", r"a\x2a"),
        ] {
            assert_eq!(fold_numbers(name.as_bytes()), folded);
        }
    }
}
