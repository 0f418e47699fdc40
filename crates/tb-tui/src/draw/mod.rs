//! Draws the screen.

mod bars;
mod detail;
pub(crate) mod layout;
mod popups;
mod style;
mod threads;
mod violations;

use ratatui::{
    Frame,
    layout::Rect,
    style::{Color, Style},
    text::Line,
    widgets::{Block, Paragraph, Wrap},
};
use tui_term::widget::{Cursor, PseudoTerminal};

use self::style::*;
use crate::{
    app::{App, Mode, Pane, Target},
    keys::Action,
};

const SMALLEST: (u16, u16) = (60, 16);

/// What drawing changes: where clicks land, and how far each pane is scrolled.
struct Canvas<'a, 'b> {
    frame: &'a mut Frame<'b>,
    targets: Vec<(Rect, Target)>,
    scroll: [usize; 3],
}

impl Canvas<'_, '_> {
    fn block(&mut self, block: Block, area: Rect) -> Rect {
        let inner = block.inner(area);
        self.frame.render_widget(block, area);
        inner
    }

    /// Draws those of `length` lines that fit, scrolled so that the `selected` one is among them.
    fn list(
        &mut self,
        pane: Pane,
        area: Rect,
        (length, selected): (usize, Option<Selection>),
        line: impl Fn(usize) -> Line<'static>,
    ) {
        let (height, first) = (usize::from(area.height), &mut self.scroll[pane as usize]);
        if let Some(Selection { index, .. }) = selected {
            *first = (*first).min(index).max((index + 1).saturating_sub(height));
        }
        *first = (*first).min(length.saturating_sub(height));
        let first = *first;
        for (index, place) in (first..length).zip(area.rows()) {
            self.frame.render_widget(line(index), place);
            self.targets.push((place, Target::Item(pane, index)));
            if let Some(Selection { style, width, .. }) = selected.filter(|it| it.index == index) {
                self.frame.buffer_mut().set_style(Rect { x: place.x + 1, width, ..place }, style);
            }
        }
        if length > height {
            let span = format!(" {}-{} of {length} ", first + 1, first + height);
            let border = Rect { y: area.bottom(), height: 1, width: area.width - 1, ..area };
            self.frame.render_widget(
                Line::from(text(span, Style::reset().patch(DIM))).right_aligned(),
                border,
            );
        }
    }

    fn program(&mut self, app: &App, area: Rect) {
        let Some(program) = &app.program else { return };
        let cursor = Cursor::default().style(PLAIN).visibility(matches!(app.mode, Mode::Typing));
        self.frame.render_widget(PseudoTerminal::new(program.screen()).cursor(cursor), area);
        self.targets.push((area, Target::Action(Action::Type)));
    }
}

/// The selected line of a pane. Only its start is marked, so that the rest keeps its colours.
#[derive(Clone, Copy)]
struct Selection {
    index: usize,
    style: Style,
    width: u16,
}

impl Selection {
    fn new(app: &App, pane: Pane, index: usize, width: usize) -> Self {
        let style = if app.focus == pane { SELECTED.not_dim() } else { BOLD };
        Self { index, style, width: width as u16 }
    }
}

pub(crate) fn screen(frame: &mut Frame, app: &mut App) {
    let area = frame.area();
    if area.width < SMALLEST.0 || area.height < SMALLEST.1 {
        let words = format!("tb watch needs {}x{}; q quits", SMALLEST.0, SMALLEST.1);
        return frame.render_widget(Paragraph::new(words).wrap(Wrap { trim: true }), area);
    }
    let mut canvas = Canvas { frame, targets: Vec::new(), scroll: app.scroll };
    let rows = app.rows();
    bars::header(&mut canvas, app);
    threads::pane(&mut canvas, app, &rows);
    violations::pane(&mut canvas, app);
    detail::pane(&mut canvas, app, rows.get(app.row_index(&rows)).copied());
    if let Some(area) = app.panes.program {
        let inner =
            canvas.block(pane(text(" Program ", BOLD), matches!(app.mode, Mode::Typing)), area);
        canvas.program(app, inner);
    }
    bars::footer(&mut canvas, app);
    popups::draw(&mut canvas, app);
    (app.targets, app.scroll) = (canvas.targets, canvas.scroll);
    if !app.has_colour {
        frame.buffer_mut().set_style(area, Style::new().fg(Color::Reset).bg(Color::Reset));
    }
}
