//! The tree of programs and threads, against the seven promises.

use ratatui::{
    layout::{Constraint, Layout},
    text::{Line, Span},
};
use tb_policy::Promise;

use super::{
    Canvas, Selection,
    style::{self, *},
};
use crate::{
    app::{App, Pane},
    snapshot::{Cell, Row},
};

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const CALLS: usize = 6;

/// The widths of the name, of most promises, and of the activity.
#[derive(Clone, Copy)]
struct Columns(usize, usize, usize);

impl Columns {
    fn new(width: usize) -> Self {
        let (cell, activity) = match width {
            100.. => (7, 16),
            78.. => (6, 6),
            _ => (5, 0),
        };
        let fixed = Self(0, cell, activity);
        let promises: usize = Promise::ALL.iter().map(|&promise| fixed.of(promise)).sum();
        Self(width.saturating_sub(promises + CALLS + activity + 1), cell, activity)
    }

    fn of(self, promise: Promise) -> usize {
        self.1.max(promise.word().len() + 1)
    }
}

fn cell(Cell { calls, violations, is_granted }: Cell, width: usize) -> Span<'static> {
    let (words, style) = match (violations, calls, is_granted) {
        (1.., ..) => (format!("✗{}", short(violations)), VIOLATED),
        (_, 1.., _) => (format!("●{}", short(calls)), USED),
        (.., true) => ("○".to_owned(), GRANTED),
        _ => ("·".to_owned(), DIM),
    };
    fitted(words, width, style)
}

/// On a scale of powers, so that a few calls show beside a million.
fn activity(row: &Row, width: usize) -> Span<'static> {
    let bar =
        |&calls: &u64| calls.checked_ilog(6).map_or(' ', |power| BARS[(power as usize).min(7)]);
    text(row.history[row.history.len() - width..].iter().map(bar).collect::<String>(), ACCENT)
}

fn line(row: &Row, is_last: bool, columns: Columns) -> Line<'static> {
    let Columns(width, _, activity_width) = columns;
    let mark = if row.violations > 0 { text("✗", VIOLATED) } else { text(" ", PLAIN) };
    let Some(name) = &row.key.1 else {
        let whole = width + Promise::ALL.iter().map(|&promise| columns.of(promise)).sum::<usize>();
        return Line::from(vec![mark, fitted(&row.key.0, whole - 1, BOLD)]);
    };
    let (threads, running) =
        (row.census.threads, row.census.threads.saturating_sub(row.census.ended));
    let size = match (threads, running) {
        (0, _) => " unseen".to_owned(),
        (1, 0) => " ended".to_owned(),
        (1, _) => String::new(),
        _ if running == threads => format!(" ×{}", short(threads as u64)),
        _ => format!(" ×{}/{}", short(running as u64), short(threads as u64)),
    };
    let room = width.saturating_sub(4 + size.chars().count());
    let name = at_most(name, room, if running > 0 { PLAIN } else { DIM });
    let rest = width.saturating_sub(3 + name.width());
    let mut spans =
        vec![mark, text(if is_last { "└ " } else { "├ " }, DIM), name, fitted(size, rest, DIM)];
    spans.extend(Promise::ALL.iter().map(|&it| cell(row.cells[it as usize], columns.of(it))));
    spans.extend([
        text(format!("{:>CALLS$} ", short(row.calls)), PLAIN),
        activity(row, activity_width),
    ]);
    Line::from(spans)
}

pub(super) fn pane(canvas: &mut Canvas, app: &App, rows: &[&Row]) {
    let legend =
        [("●", USED, "used"), ("○", GRANTED, "granted, unused"), ("✗", VIOLATED, "violated")];
    let legend = legend.into_iter().flat_map(|(sign, style, words)| {
        [text(format!(" {sign} "), style), text(format!("{words} "), DIM)]
    });
    let block = style::pane(text(" Threads ", BOLD), app.focus == Pane::Threads)
        .title(Line::from_iter(legend).right_aligned());
    let inner = canvas.block(block, app.panes.threads);
    let [heading, body] =
        Layout::vertical([Constraint::Length(1), Constraint::Fill(1)]).areas(inner);
    let columns = Columns::new(inner.width.into());
    let promises = Promise::ALL.iter().map(|&promise| fitted(promise, columns.of(promise), DIM));
    let names = [fitted("", columns.0, DIM)]
        .into_iter()
        .chain(promises)
        .chain([text(format!("{:>CALLS$}", "calls"), DIM)]);
    canvas.frame.render_widget(Line::from_iter(names), heading);

    let selected =
        Selection::new(app, Pane::Threads, app.row_index(rows), columns.0.saturating_sub(2));
    canvas.list(Pane::Threads, body, (rows.len(), Some(selected)), |index| {
        line(rows[index], rows.get(index + 1).is_none_or(|next| next.key.1.is_none()), columns)
    });
    if rows.is_empty() {
        let is_filtered = !app.snapshot.rows.is_empty();
        let words = if is_filtered {
            " Nothing matches; Esc shows all"
        } else {
            " Nothing has happened yet"
        };
        canvas.frame.render_widget(text(words, DIM), body);
    }
}
