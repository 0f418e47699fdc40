//! Where the panes are, for a size of terminal.

use ratatui::layout::{Constraint::*, Layout, Rect, Size};

use crate::app::Pane;

/// From this size there are two columns, and the program has a pane of its own.
const LARGE: Size = Size::new(150, 30);

#[derive(Clone, Copy, Default)]
pub(crate) struct Panes {
    pub(crate) header: Rect,
    pub(crate) threads: Rect,
    pub(crate) violations: Rect,
    pub(crate) detail: Rect,
    pub(crate) program: Option<Rect>,
    pub(crate) footer: Rect,
}

impl Panes {
    /// The number of `violations` never moves the program's pane.
    pub(crate) fn new(size: Size, has_program: bool, violations: usize) -> Self {
        let whole = Rect::new(0, 0, size.width, size.height);
        let [header, body, footer] = Layout::vertical([Length(1), Fill(1), Length(1)]).areas(whole);
        let is_large = size.width >= LARGE.width && size.height >= LARGE.height;
        let [lists, rest] = match is_large {
            true => Layout::horizontal([Fill(11), Fill(9)]).areas(body),
            false => Layout::vertical([Fill(14), Fill(8)]).areas(body),
        };
        let most = lists.height * 2 / 5;
        let height =
            if is_large { most } else { (violations.clamp(1, 999) as u16 + 2).min(most.max(3)) };
        let [threads, violations] = Layout::vertical([Fill(1), Length(height)]).areas(lists);
        let [above, below] = Layout::vertical([Fill(3), Fill(2)]).areas(rest);
        let program = (is_large && has_program).then_some(below);
        let detail = if program.is_some() { above } else { rest };
        Self { header, threads, violations, detail, program, footer }
    }

    pub(crate) fn of(&self, pane: Pane) -> Rect {
        match pane {
            Pane::Threads => self.threads,
            Pane::Violations => self.violations,
            Pane::Detail => self.detail,
        }
    }
}
