//! Puts a log's lines together into whole calls, and works out whose they are.

use foldhash::HashMap;
use tb_abi::spec::COMPAT;
use tb_policy::{Gap, Syscall, signature::is_spawn};
use tb_supervisor::Task;

use super::{
    line::{self, Body, Owner, Tail},
    replay::Replay,
    values,
};

/// The first task, on stderr, until a line gives its id.
const FIRST: Task = 0;
/// How many lines of a child may come before the call that started it returns.
const MAX_WAITING_LINES: usize = 1 << 16;

struct Begun {
    call: Syscall,
    text: Vec<u8>,
    line: u64,
}

/// The file being read.
#[derive(Default)]
pub(super) struct LogFile {
    name: String,
    /// Whose its lines are, for a file of `-ff`.
    owner: Option<Task>,
    line: u64,
    /// Only strace writes to it, so every line must make sense.
    is_pure: bool,
    is_in_summary: bool,
    /// On stderr, the latest call's line said whose it was.
    is_prefixing: bool,
}

pub(super) struct Assembler<'a> {
    pub(super) replay: Replay<'a>,
    pub(super) file: LogFile,
    pub(super) calls: u64,
    unfinished: HashMap<Task, Begun>,
    /// The call whose line the program's output broke into.
    open: Option<(Task, Begun)>,
    /// Lines of tasks whose parents' calls have not returned yet.
    waiting: HashMap<Task, Vec<(u64, Vec<u8>)>>,
    /// The one of those whose latest line was broken into.
    waits_open: Option<Task>,
    compat: foldhash::HashSet<Task>,
    latest: Task,
    unread: Option<(u64, String)>,
}

impl<'a> Assembler<'a> {
    pub(super) fn new(replay: Replay<'a>) -> Self {
        let (file, unfinished, waiting, compat) = <_>::default();
        Self {
            replay,
            file,
            unfinished,
            waiting,
            compat,
            calls: 0,
            open: None,
            waits_open: None,
            latest: FIRST,
            unread: None,
        }
    }

    /// Returns the file that was being read.
    pub(super) fn begin_file(&mut self, name: String, owner: Option<Task>) -> LogFile {
        std::mem::replace(
            &mut self.file,
            LogFile { name, owner, is_pure: owner.is_some(), ..LogFile::default() },
        )
    }

    fn could_not_read(&mut self, line: u64) {
        self.unread.get_or_insert_with(|| (0, format!("{}:{line}", self.file.name))).0 += 1;
    }

    fn syscall(&self, task: Task, name: &[u8]) -> Option<Syscall> {
        let (name, is_compat) = (str::from_utf8(name).ok()?, self.compat.contains(&task));
        let by_number = || {
            let number = values::number(name.strip_prefix("syscall_")?.as_bytes())? & !COMPAT;
            Some(Syscall::from_wire(if is_compat { number | COMPAT } else { number }))
        };
        Syscall::find(name, is_compat)
            .or_else(|| Syscall::find(name, !is_compat))
            .or_else(by_number)
    }

    pub(super) fn take_line(&mut self, text: &[u8]) {
        self.file.line += 1;
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii_end();
        self.file.is_in_summary |= self.file.is_pure
            && (text.starts_with(b"% time") || text.starts_with(b"System call usage summary"));
        if self.file.is_in_summary {
            self.file.is_in_summary = !text.ends_with(b" total");
            return;
        }
        let (mut owner, mut rest) = line::owner(text);
        if !self.file.is_pure
            && !matches!(owner, Owner::Bracketed(_))
            && let Some(start) = line::buried_start(text)
                .filter(|_| !matches!(line::body(rest), Body::Call(..)) && self.open.is_none())
        {
            (owner, rest) = line::owner(&text[start..]);
        }
        if let Some(task) = self.waits_open.take().filter(|_| !matches!(owner, Owner::Bracketed(_)))
        {
            return self.keep_waiting(task, text, self.file.line, true);
        }
        if let Some((task, begun)) = self.open.take() {
            if !matches!(owner, Owner::Bracketed(_)) {
                return self.continue_open(task, begun, text);
            }
            self.could_not_read(begun.line);
        }
        self.file.is_prefixing = matches!(owner, Owner::Bracketed(_))
            || (self.file.is_prefixing && self.replay.has_several());
        match owner {
            // On stderr, a line of the program's can start with a number too.
            Owner::Bare(_) if !self.file.is_pure && self.calls > 0 => {}
            Owner::Bare(task) | Owner::Bracketed(task) => {
                self.file.is_pure |=
                    matches!((owner, line::body(rest)), (Owner::Bare(_), Body::Call(..)));
                self.take_body(
                    task,
                    rest,
                    self.file.line,
                    self.file.is_pure || owner == Owner::Bracketed(task),
                );
            }
            // While there are several tasks, strace says whose each line is.
            Owner::Unstated
                if self.file.is_prefixing
                    && self.replay.has_several()
                    && matches!(line::tail(rest), Tail::Open)
                    && matches!(line::body(rest), Body::Call(..)) => {}
            Owner::Unstated => {
                let task = self.file.owner.or(self.replay.only_task()).unwrap_or(self.latest);
                self.take_body(task, rest, self.file.line, self.file.is_pure);
            }
        }
    }

    /// Only the end of the call is still to come. What else is in `text` is the program's.
    fn continue_open(&mut self, task: Task, begun: Begun, text: &[u8]) {
        match line::tail(text) {
            Tail::Open => self.open = Some((task, begun)),
            Tail::Unfinished(_) => self.suspend(task, begun),
            Tail::Returned(rest, result) => self.finish_call(
                task,
                begun.call,
                &[&begun.text, rest].concat(),
                result,
                begun.line,
            ),
        }
    }

    /// Decides whose a task is that no call has returned the id of. False means that it must wait.
    fn place(&mut self, task: Task, body: &Body) -> bool {
        let may_be_child = self.unfinished.values().any(|begun| is_spawn(begun.call))
            && !matches!(body, Body::Resumed(..));
        if may_be_child || self.waiting.contains_key(&task) {
            return false;
        }
        if task != FIRST && self.replay.knows(FIRST) {
            self.replay.renumber(FIRST, task);
            let begun = self.unfinished.remove(&FIRST);
            self.unfinished.extend(begun.map(|begun| (task, begun)));
        } else {
            self.replay.add_root(task);
        }
        true
    }

    /// `is_straces` says that the line cannot be the program's own output.
    fn take_body(&mut self, task: Task, text: &[u8], line: u64, is_straces: bool) {
        let body = line::body(text);
        let call = match body {
            Body::Call(name, _) | Body::Resumed(name, _) => self.syscall(task, name),
            _ => None,
        };
        match (&body, call) {
            (Body::Mode(task, true), _) => return self.compat.extend([task]),
            (Body::Mode(task, false), _) => return self.compat.retain(|other| other != task),
            // A task was killed before strace could see which call it was making.
            (Body::Remark | Body::Call(b"???", _) | Body::Resumed(b"???", _), _) => return,
            (Body::Other | Body::Resumed(..) | Body::Call(..), None) if is_straces => {
                return self.could_not_read(line);
            }
            (Body::Call(_, rest), None) if !matches!(line::tail(rest), Tail::Open) => {
                return self.could_not_read(line);
            }
            // The program's own output.
            (Body::Other | Body::Resumed(..) | Body::Call(..), None) => return,
            _ => {}
        }
        if !self.replay.knows(task) && !self.place(task, &body) {
            return self.keep_waiting(task, text, line, call.is_some() && !self.file.is_pure);
        }
        self.latest = task;

        match (body, call) {
            (Body::Call(_, rest), Some(call)) => self.take_call(task, call, rest, line),
            (Body::Resumed(_, rest), Some(call)) => match self.unfinished.remove(&task) {
                Some(begun) => {
                    self.take_call(task, begun.call, &[&begun.text, rest].concat(), begun.line)
                }
                // strace attached in the middle of it, or it is the other half of a restart.
                None if call.native_name() == "restart_syscall" || !self.replay.has_started() => {}
                None => self.could_not_read(line),
            },
            (Body::Superseded(former), _) => {
                // On stderr the line does not say whose it is.
                let task =
                    self.replay.first_thread(former).filter(|_| task == former).unwrap_or(task);
                self.abandon(task);
                self.replay.exited(task, true);
                self.replay.renumber(former, task);
                let begun = self.unfinished.remove(&former);
                self.unfinished.extend(begun.map(|begun| (task, begun)));
            }
            (Body::Exit { was_killed }, _) => {
                self.abandon(task);
                self.compat.remove(&task);
                self.replay.exited(task, was_killed);
            }
            _ => {}
        }
    }

    fn keep_waiting(&mut self, task: Task, text: &[u8], line: u64, may_be_open: bool) {
        let lines = self.waiting.entry(task).or_default();
        if lines.len() == MAX_WAITING_LINES {
            return self.could_not_read(line);
        }
        lines.push((line, text.to_vec()));
        self.waits_open = (may_be_open && matches!(line::tail(text), Tail::Open)).then_some(task);
    }

    fn take_call(&mut self, task: Task, call: Syscall, text: &[u8], line: u64) {
        let begun = |text: &[u8]| Begun { call, text: text.to_vec(), line };
        match line::tail(text) {
            Tail::Returned(arguments, result) => {
                self.finish_call(task, call, arguments, result, line)
            }
            Tail::Unfinished(arguments) => self.suspend(task, begun(arguments)),
            Tail::Open if self.file.is_pure => {
                self.could_not_read(line);
                self.finish_call(task, call, text, b"?", line);
            }
            Tail::Open => self.open = Some((task, begun(text))),
        }
    }

    fn suspend(&mut self, task: Task, begun: Begun) {
        self.abandon(task);
        self.replay.blocks(task, &begun.text);
        self.unfinished.insert(task, begun);
    }

    /// A new thread's exec can end its parent in the very call that started it.
    fn child_of_unreturned(&self, call: Syscall, result: &[u8]) -> Option<Task> {
        let is_plain = result.starts_with(b"?")
            && !result.starts_with(b"? E")
            && is_spawn(call)
            && self.waiting.len() == 1
            && !self.unfinished.values().any(|begun| is_spawn(begun.call));
        self.waiting.keys().copied().next().filter(|_| is_plain)
    }

    fn finish_call(
        &mut self,
        task: Task,
        call: Syscall,
        arguments: &[u8],
        result: &[u8],
        line: u64,
    ) {
        self.calls += 1;
        let child = self.child_of_unreturned(call, result).map(|child| child.to_string());
        let result = child.as_ref().map_or(result, String::as_bytes);
        if self.replay.call(task, call, arguments, result).is_err() {
            self.could_not_read(line);
        }
        // glibc's start-up gives away the id that strace leaves out while there is one task.
        if task == FIRST
            && call.native_name() == "set_tid_address"
            && let (_, id @ 1..) = values::result(result)
        {
            self.replay.renumber(FIRST, id);
        }
        if self.file.owner.is_none()
            && let Some(child) = self.replay.newborn.pop()
        {
            for (line, text) in self.waiting.remove(&child).unwrap_or_default() {
                match self.open.take() {
                    Some((task, begun)) => self.continue_open(task, begun, &text),
                    None => self.take_body(child, &text, line, true),
                }
            }
        }
    }

    /// Records a call that will never return.
    fn abandon(&mut self, task: Task) {
        if let Some(Begun { call, text, line }) = self.unfinished.remove(&task) {
            self.finish_call(task, call, &text, b"?", line);
        }
    }

    pub(super) fn finish(mut self) {
        self.unfinished.extend(self.open.take());
        self.unfinished
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|task| self.abandon(task));
        if !self.waiting.is_empty() {
            self.replay.tree.gap(Gap::MissingTasks);
        }
        if let Some((count, first)) = self.unread {
            self.replay.tree.gap(Gap::UnreadLines { count, first });
        }
        self.replay.finish();
    }
}
