//! What the user is looking at, and what each key and click does to that.

mod deciding;
mod input;

use std::{sync::Arc, time::Instant};

use ratatui::layout::Size;
use tb_policy::evidence::Cause;
use tui_term::vt100;

use crate::{
    Fault, Question, Snapshot,
    decisions::Decision,
    draw::layout::Panes,
    keys::Action,
    model::Command,
    snapshot::{Row, RowKey, Violation},
};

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
        let wanted = if matches!(self.mode, Mode::Typing) { Tab::Program } else { self.tab };
        self.tab = [wanted, self.tab]
            .into_iter()
            .find(|tab| self.tabs().contains(tab))
            .unwrap_or(Tab::Events);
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
}

fn scroll_back(program: &mut vt100::Parser, by: isize) {
    let lines = program.screen().scrollback().saturating_add_signed(by.saturating_neg());
    program.screen_mut().set_scrollback(lines.min(SCROLLBACK));
}
