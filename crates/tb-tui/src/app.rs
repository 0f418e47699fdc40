//! What the user is looking at, and what each key and click does to that.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use ratatui::layout::{Position, Size};
use tb_learn::Lack;
use tb_policy::{PathPattern, Policy, Program, evidence::Cause};
use termina::event::{
    Event, KeyCode, KeyEvent, Modifiers, MouseButton, MouseEvent, MouseEventKind,
};
use tui_term::vt100;

use crate::{
    Fault, Question, Snapshot,
    decisions::Decision,
    draw::layout::Panes,
    keys::{self, Action},
    model::Command,
    snapshot::{Row, RowKey, Violation},
};

/// Ctrl-], as in telnet.
const STOP_TYPING: u8 = 0x1d;
/// A key that comes this soon after an unexpected question was not meant for it.
const REACTION: Duration = Duration::from_millis(300);
const SCROLLBACK: usize = 2000;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pane {
    Threads,
    Violations,
    Detail,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tab {
    Events,
    Descriptors,
    Policy,
    Program,
}

pub(crate) enum Mode {
    Browsing,
    Searching,
    Typing,
    Help,
    /// Which of these to take.
    Choosing(Vec<Decision>, usize),
    Leaving,
    /// tb quits once this many commands have been carried out, if the save among them has worked.
    Saving(u64),
}

pub(crate) enum Effect {
    Command(Command),
    Type(Vec<u8>),
}

/// What a click on a part of the screen does.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    Action(Action),
    Item(Pane, usize),
    /// The bar of a trace.
    Timeline,
}

pub(crate) struct App {
    pub(crate) subject: String,
    pub(crate) policy_name: String,
    pub(crate) has_colour: bool,
    pub(crate) snapshot: Arc<Snapshot>,
    pub(crate) panes: Panes,
    pub(crate) mode: Mode,
    pub(crate) focus: Pane,
    pub(crate) tab: Tab,
    pub(crate) search: String,
    pub(crate) shows_only_violations: bool,
    pub(crate) message: Option<Result<String, String>>,
    pub(crate) is_quitting: bool,
    /// The first line that each pane shows.
    pub(crate) scroll: [usize; 3],
    pub(crate) targets: Vec<(ratatui::layout::Rect, Target)>,
    pub(crate) program: Option<vt100::Parser>,
    pub(crate) effects: Vec<Effect>,
    pub(crate) question: Option<Question>,
    /// When the question came into view, and when the last was answered.
    asked: Instant,
    answered: Option<Instant>,
    /// Selections go by key, so that they stay as rows come. With none, the newest violation is.
    row: Option<RowKey>,
    violation: Option<(RowKey, Fault)>,
    size: Size,
    commands_sent: u64,
    /// The number of the latest command that was a decision.
    last_decision: u64,
    parser: termina::Parser,
}

fn moved(index: usize, by: isize, length: usize) -> usize {
    index.saturating_add_signed(by).min(length.saturating_sub(1))
}

fn addition(program: &PathPattern, grant: Program) -> Policy {
    Policy { programs: [(program.clone(), grant)].into(), ..Policy::default() }
}

impl App {
    pub(crate) fn new(subject: String, policy_name: String, has_program: bool) -> Self {
        let (snapshot, panes, search, message, scroll, targets, effects, row, violation, parser) =
            <_>::default();
        Self {
            subject,
            policy_name,
            snapshot,
            panes,
            search,
            message,
            scroll,
            targets,
            effects,
            row,
            violation,
            parser,
            has_colour: true,
            question: None,
            asked: Instant::now(),
            answered: None,
            mode: Mode::Browsing,
            focus: Pane::Threads,
            tab: Tab::Events,
            shows_only_violations: false,
            is_quitting: false,
            program: has_program.then(|| vt100::Parser::new(24, 80, SCROLLBACK)),
            size: Size::default(),
            commands_sent: 0,
            last_decision: 0,
        }
    }

    pub(crate) fn resize(&mut self, size: Size) {
        self.size = size;
        self.lay_out();
        let Size { width, height } = self.program_size();
        self.program.iter_mut().for_each(|program| program.screen_mut().set_size(height, width));
        self.tab = if self.tabs().contains(&self.tab) { self.tab } else { Tab::Events };
    }

    fn lay_out(&mut self) {
        self.panes = Panes::new(self.size, self.program.is_some(), self.snapshot.violation_count);
    }

    pub(crate) fn program_size(&self) -> Size {
        let pane = self.panes.program.unwrap_or(self.panes.detail);
        Size::new(pane.width.saturating_sub(2).max(2), pane.height.saturating_sub(2).max(2))
    }

    pub(crate) fn program_wrote(&mut self, bytes: &[u8]) {
        self.program.iter_mut().for_each(|program| program.process(bytes));
    }

    pub(crate) fn tabs(&self) -> &'static [Tab] {
        let all = &[Tab::Events, Tab::Descriptors, Tab::Policy, Tab::Program];
        if self.program.is_some() && self.panes.program.is_none() { all } else { &all[..3] }
    }

    pub(crate) fn show(&mut self, snapshot: Arc<Snapshot>) {
        let (done, reply) = &snapshot.reply;
        if snapshot.reply != self.snapshot.reply && reply.is_some() {
            self.message = reply.clone();
        }
        if matches!(self.mode, Mode::Saving(awaited) if *done >= awaited) {
            (self.mode, self.is_quitting) = (Mode::Browsing, snapshot.unsaved == 0);
        }
        if matches!(self.mode, Mode::Typing) && snapshot.ending.is_some() {
            self.mode = Mode::Browsing;
        }
        self.snapshot = snapshot;
        self.lay_out();
    }

    pub(crate) fn ask(&mut self, question: Question) {
        (self.question, self.asked) = (Some(question), Instant::now());
    }

    /// The question that is on the screen. One never takes the keys from something else.
    pub(crate) fn open_question(&self) -> Option<&Question> {
        self.question.as_ref().filter(|_| matches!(self.mode, Mode::Browsing))
    }

    fn answer(&mut self, key: KeyCode) {
        let is_expected = self.answered.is_some_and(|last| self.asked - last < 3 * REACTION);
        let question =
            self.open_question().filter(|_| is_expected || self.asked.elapsed() >= REACTION);
        let chosen = question
            .and_then(|it| it.choices.iter().position(|(own, _)| key == KeyCode::Char(*own)));
        if let Some(index) = chosen
            && let Some(question) = self.question.take()
        {
            let _ = question.reply.send(index);
            self.answered = Some(Instant::now());
        }
    }

    pub(crate) fn is_sought(&self, text: &str) -> bool {
        self.search.is_empty() || text.to_lowercase().contains(&self.search.to_lowercase())
    }

    pub(crate) fn is_cause_sought(&self, cause: &Cause) -> bool {
        self.is_sought(&cause.call)
            || cause.needs.promises.iter().any(|promise| self.search == promise.word())
            || cause.site().is_some_and(|site| self.is_sought(&site.to_string()))
    }

    pub(crate) fn is_row_sought(&self, (program, thread): &RowKey) -> bool {
        self.is_sought(thread.as_deref().unwrap_or(program.as_str()))
    }

    /// The rows that the search and the filter leave, each under its program's.
    pub(crate) fn rows(&self) -> Vec<&Row> {
        let is_shown = |row: &&Row| {
            (!self.shows_only_violations || row.violations > 0)
                && (self.is_row_sought(&row.key)
                    || row.events.iter().any(|it| self.is_cause_sought(&it.cause)))
        };
        let mut shown = Vec::new();
        for rows in self.snapshot.rows.chunk_by(|one, other| one.key.0 == other.key.0) {
            let threads: Vec<&Row> = rows[1..].iter().filter(is_shown).collect();
            shown.extend(rows.first().filter(|program| !threads.is_empty() || is_shown(program)));
            shown.extend(threads);
        }
        shown
    }

    pub(crate) fn violations(&self) -> Vec<&Violation> {
        let all = self.snapshot.violations.iter();
        all.filter(|it| self.is_row_sought(&it.row) || self.is_cause_sought(&it.cause)).collect()
    }

    pub(crate) fn row_index(&self, rows: &[&Row]) -> usize {
        let index = |key: &RowKey| rows.iter().position(|row| row.key == *key);
        let newest = || self.snapshot.violations.first().and_then(|it| index(&it.row));
        let first = || rows.iter().position(|row| row.key.1.is_some());
        self.row.as_ref().and_then(index).or_else(newest).or_else(first).unwrap_or(0)
    }

    pub(crate) fn violation_index(&self, violations: &[&Violation]) -> usize {
        let is_chosen = |it: &&Violation| {
            self.violation.as_ref().is_some_and(|(row, fault)| it.row == *row && it.fault == *fault)
        };
        violations.iter().position(is_chosen).unwrap_or(0)
    }

    fn select(&mut self, pane: Pane, index: impl Fn(usize, usize) -> usize) {
        let (rows, violations) = (self.rows(), self.violations());
        let (row, violation) = match pane {
            Pane::Threads => (
                rows.get(index(self.row_index(&rows), rows.len())).map(|it| it.key.clone()),
                self.violation.clone(),
            ),
            Pane::Violations => {
                let chosen =
                    violations.get(index(self.violation_index(&violations), violations.len()));
                (
                    chosen.map(|it| it.row.clone()),
                    chosen.map(|it| (it.row.clone(), it.fault.clone())),
                )
            }
            Pane::Detail => return,
        };
        if row.is_some() && row != self.row {
            (self.row, self.scroll[Pane::Detail as usize]) = (row, 0);
        }
        self.violation = violation;
    }

    fn move_in(&mut self, pane: Pane, by: isize) {
        match &mut self.program {
            Some(program) if pane == Pane::Detail && self.tab == Tab::Program => {
                scroll_back(program, by)
            }
            _ if pane == Pane::Detail => {
                let first = &mut self.scroll[pane as usize];
                *first = first.saturating_add_signed(by);
            }
            _ => self.select(pane, |index, length| moved(index, by, length)),
        }
    }

    fn send(&mut self, command: Command) {
        self.commands_sent += 1;
        self.effects.push(Effect::Command(command));
    }

    /// The violation that a decision is about, or what to say if there is none.
    fn violation(&self) -> Result<&Violation, String> {
        let violations = self.violations();
        violations.get(self.violation_index(&violations)).copied().ok_or_else(|| {
            match self.snapshot.has_policy {
                true => "There is no violation".to_owned(),
                false => "There is no policy yet; s saves the one so far".to_owned(),
            }
        })
    }

    fn allowance(&self) -> Result<Decision, String> {
        let Violation { row: (program, thread), fault, cause, grant, .. } = self.violation()?;
        let words = match (fault, thread) {
            (Fault::NewProgram, _) => format!("Allowed all that {program} has done"),
            (Fault::RuledOut(key), _) => {
                return Err(format!(
                    "That wins over any grant; edit {key} in {}",
                    self.policy_name
                ));
            }
            (Fault::Lacks(_), Some(thread)) => format!("Allowed {} for {thread}", cause.call),
            (Fault::Lacks(_), None) => format!("Allowed {} for the loader", cause.call),
            _ if !self.snapshot.has_policy => {
                return Err(
                    "The program declares that itself; change its permissions call".to_owned()
                );
            }
            _ => format!(
                "Allowed {} in the policy; the program's own permissions call must change too",
                cause.call
            ),
        };
        Ok(Decision { words, addition: addition(program, grant.clone()) })
    }

    fn allowance_of_all(&self) -> Result<Decision, String> {
        self.violation()?;
        let Snapshot { learned, violations, .. } = &*self.snapshot;
        let mut all = Policy { programs: learned.programs.clone(), ..Policy::default() };
        violations.iter().for_each(|it| all.extend(addition(&it.row.0, it.grant.clone())));
        Ok(Decision { words: "Allowed all that has been done so far".to_owned(), addition: all })
    }

    fn widenings(&self) -> Result<Vec<Decision>, String> {
        let Violation { row: (program, _), fault, grant, .. } = self.violation()?;
        let lacks = if let Fault::Lacks(lacks) = fault { &lacks[..] } else { &[] };
        let needs: Vec<_> = lacks
            .iter()
            .filter_map(|it| if let Lack::Path(need) = it { Some(need) } else { None })
            .collect();
        let first = needs.first().ok_or("This violation is not about a path")?;
        let access: Vec<_> =
            needs.iter().filter(|it| it.entry == first.entry).map(|it| it.access).collect();
        let kinds = access.iter().map(|kind| kind.word()).collect::<Vec<_>>().join(" ");
        let widen = |tree: PathPattern| {
            let mut grant = grant.clone();
            grant.paths.remove(&first.entry);
            grant.paths.entry(tree.clone()).or_default().extend(&access);
            Decision {
                words: format!("Allowed {kinds} {tree}"),
                addition: addition(program, grant),
            }
        };
        let choices: Vec<_> =
            self.snapshot.variables.trees_around(&first.entry).into_iter().map(widen).collect();
        let none =
            || format!("Every directory around {} holds secrets; a allows it alone", first.entry);
        if choices.is_empty() { Err(none()) } else { Ok(choices) }
    }

    fn decide(&mut self, decision: Result<Decision, String>) {
        match decision {
            Ok(decision) => {
                self.send(Command::Decide(decision.into()));
                self.last_decision = self.commands_sent;
            }
            Err(why) => self.message = Some(Err(why)),
        }
    }

    fn seek(&mut self, to: impl Fn(usize, usize) -> usize) {
        if let Some((played, length)) = self.snapshot.replay {
            self.send(Command::Seek(to(played, length)));
        }
    }

    fn act(&mut self, action: Action) {
        const PANES: [Pane; 3] = [Pane::Threads, Pane::Violations, Pane::Detail];
        let turned = |index: usize, by: isize, length: usize| {
            (index as isize + by).rem_euclid(length as isize) as usize
        };
        self.message = None;
        match action {
            Action::Move(by) => self.move_in(self.focus, by),
            Action::Page(by) => self.move_in(
                self.focus,
                by * self.panes.of(self.focus).height.saturating_sub(3).max(1) as isize,
            ),
            Action::Focus(by) => self.focus = PANES[turned(self.focus as usize, by, PANES.len())],
            Action::TurnTab(by) => {
                self.act(Action::ShowTab(turned(self.tab as usize, by, self.tabs().len())))
            }
            Action::ShowTab(index) => {
                (self.tab, self.scroll[Pane::Detail as usize]) =
                    (*self.tabs().get(index).unwrap_or(&self.tab), 0);
            }
            Action::Open if self.tab == Tab::Program => self.act(Action::Type),
            Action::Open => {
                self.select(self.focus, |index, _| index);
                self.focus = Pane::Detail;
            }
            Action::Back => {
                (self.search, self.shows_only_violations, self.focus) =
                    (String::new(), false, Pane::Threads)
            }
            Action::Search => (self.search, self.mode) = (String::new(), Mode::Searching),
            Action::ViolationsOnly => self.shows_only_violations ^= true,
            Action::Pause => self.send(Command::TogglePause),
            Action::Allow => self.decide(self.allowance()),
            Action::AllowAll => self.decide(self.allowance_of_all()),
            Action::Widen => match self.widenings() {
                Ok(choices) => self.mode = Mode::Choosing(choices, 0),
                Err(why) => self.message = Some(Err(why)),
            },
            Action::Undo => self.send(Command::Undo),
            Action::Save => self.send(Command::Save),
            Action::Type if self.program.is_some() && self.snapshot.ending.is_none() => {
                self.program.iter_mut().for_each(|program| scroll_back(program, isize::MAX));
                self.act(Action::ShowTab(Tab::Program as usize));
                self.mode = Mode::Typing;
            }
            Action::Type => self.message = Some(Err("There is no program to type to".to_owned())),
            Action::Seek(by) => self.seek(|played, length| {
                played.saturating_add_signed(by * length.div_ceil(100) as isize)
            }),
            Action::Step(by) => self.seek(|played, _| played.saturating_add_signed(by)),
            Action::Help => self.mode = Mode::Help,
            // A decision may still be on its way to the model.
            Action::Quit
                if self.snapshot.unsaved > 0 || self.snapshot.reply.0 < self.last_decision =>
            {
                self.mode = Mode::Leaving
            }
            Action::Quit => self.is_quitting = true,
        }
    }

    fn key(&mut self, key: KeyEvent) {
        let action = keys::action(key);
        if self.open_question().is_some() && action != Some(Action::Quit) {
            return self.answer(key.code);
        }
        if !matches!(self.mode, Mode::Browsing) {
            // A question may come into view now, and the next key is not for it.
            (self.asked, self.answered) = (Instant::now(), None);
        }
        match (std::mem::replace(&mut self.mode, Mode::Browsing), key.code) {
            (Mode::Browsing, _) => action.into_iter().for_each(|action| self.act(action)),
            (Mode::Searching, KeyCode::Enter) | (Mode::Help, _) => {}
            (Mode::Searching, code)
                if code == KeyCode::Escape || key.modifiers.contains(Modifiers::CONTROL) =>
            {
                self.search.clear()
            }
            (Mode::Searching, code) => {
                match code {
                    KeyCode::Char(character) => self.search.push(character),
                    KeyCode::Backspace => drop(self.search.pop()),
                    _ => action.into_iter().for_each(|action| self.act(action)),
                }
                self.mode = Mode::Searching;
            }
            (Mode::Choosing(mut choices, index), KeyCode::Enter) => {
                self.decide(Ok(choices.swap_remove(index)))
            }
            (Mode::Choosing(choices, index), _) => match action {
                Some(Action::Back | Action::Quit) => {}
                Some(Action::Move(by)) => {
                    self.mode = Mode::Choosing(choices.clone(), moved(index, by, choices.len()))
                }
                _ => self.mode = Mode::Choosing(choices, index),
            },
            (Mode::Leaving, KeyCode::Char('s' | 'y')) => {
                self.send(Command::Save);
                self.mode = Mode::Saving(self.commands_sent);
            }
            (Mode::Leaving, KeyCode::Char('d' | 'n')) => self.is_quitting = true,
            (Mode::Leaving, KeyCode::Escape) => {}
            (mode @ (Mode::Leaving | Mode::Saving(_) | Mode::Typing), _) => self.mode = mode,
        }
    }

    fn mouse(&mut self, MouseEvent { kind, column, row, .. }: MouseEvent) {
        let at = Position::new(column, row);
        let is_on_program = self.panes.program.is_some_and(|pane| pane.contains(at));
        let pane = [Pane::Threads, Pane::Violations, Pane::Detail]
            .into_iter()
            .find(|&pane| self.panes.of(pane).contains(at));
        let wheel = match kind {
            MouseEventKind::ScrollUp => -1,
            MouseEventKind::ScrollDown => 1,
            MouseEventKind::Down(MouseButton::Left) => 0,
            _ => return,
        };
        if matches!(self.mode, Mode::Leaving | Mode::Saving(_) | Mode::Choosing(..))
            || self.open_question().is_some()
        {
            return;
        }
        if wheel != 0 {
            self.program
                .iter_mut()
                .filter(|_| is_on_program)
                .for_each(|it| scroll_back(it, 3 * wheel));
            return pane.into_iter().for_each(|pane| {
                self.move_in(pane, if pane == Pane::Detail { 3 * wheel } else { wheel })
            });
        }
        (self.mode, self.focus) = (Mode::Browsing, pane.unwrap_or(self.focus));
        match self.targets.iter().rev().find(|(area, _)| area.contains(at)).copied() {
            Some((_, Target::Action(action))) => self.act(action),
            Some((_, Target::Item(pane, index))) => self.select(pane, |_, _| index),
            Some((bar, Target::Timeline)) => {
                self.seek(|_, length| {
                    length * usize::from(column - bar.x) / usize::from(bar.width - 1).max(1)
                });
            }
            None => {}
        }
    }

    /// Takes in what the user's terminal has sent.
    pub(crate) fn read(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            if matches!(self.mode, Mode::Typing) && !bytes.starts_with(b"\x1b[<") {
                let end = bytes.iter().position(|&byte| byte == STOP_TYPING);
                let mut typed = bytes[..end.unwrap_or(bytes.len())].to_vec();
                let has_own_arrows =
                    self.program.as_ref().is_some_and(|it| it.screen().application_cursor());
                if let [0x1b, kind @ b'[', b'A'..=b'D' | b'F' | b'H'] = &mut typed[..]
                    && has_own_arrows
                {
                    *kind = b'O';
                }
                self.effects.push(Effect::Type(typed));
                let Some(end) = end else { return };
                (self.mode, bytes) = (Mode::Browsing, &bytes[end + 1..]);
                continue;
            }
            // A byte at a time, since any key may start the typing.
            self.parser.parse(&bytes[..1], bytes.len() > 1);
            bytes = &bytes[1..];
            while let Some(event) = self.parser.pop() {
                match event {
                    Event::Key(key) => self.key(key),
                    Event::Mouse(mouse) => self.mouse(mouse),
                    _ => {}
                }
            }
        }
    }
}

fn scroll_back(program: &mut vt100::Parser, by: isize) {
    let lines = program.screen().scrollback().saturating_add_signed(by.saturating_neg());
    program.screen_mut().set_scrollback(lines.min(SCROLLBACK));
}
