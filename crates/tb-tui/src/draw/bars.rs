//! The first line of the screen, and the last.

use ratatui::{
    layout::Rect,
    text::{Line, Span},
};

use super::{Canvas, style::*};
use crate::{
    app::{App, Mode, Target},
    keys::Action,
};

fn state(app: &App) -> Span<'static> {
    let snapshot = &app.snapshot;
    match (&snapshot.ending, snapshot.replay, snapshot.is_paused) {
        _ if app.is_quitting => text("stopping…", BOLD),
        (_, Some(_), false) => text("▶ playing", USED),
        (_, _, true) => text("‖ paused", GRANTED.bold()),
        (Some(ending), ..) => text(format!("■ {ending}"), BOLD),
        _ => text("▶ live", USED),
    }
}

pub(super) fn header(canvas: &mut Canvas, app: &App) {
    let (snapshot, area) = (&app.snapshot, app.panes.header);
    let calls = snapshot.rows.iter().fold(0, |all: u64, row| all.saturating_add(row.calls));
    let notes = [
        (!snapshot.learned.is_complete()).then(|| text("incomplete", VIOLATED)),
        app.shows_only_violations.then(|| text("violations only", ACCENT)),
        (!app.search.is_empty()).then(|| text(format!("/{}", app.search), ACCENT)),
        Some(text(format!("{} calls", short(calls)), DIM)),
        (snapshot.unsaved > 0)
            .then(|| text(format!("{} unsaved", snapshot.unsaved), GRANTED.bold())),
        Some(if snapshot.has_policy {
            text(&app.policy_name, PLAIN)
        } else {
            text("no policy", DIM)
        }),
    ];
    let right = Line::from_iter(
        notes.into_iter().flatten().flat_map(|note| [text(" ", PLAIN), note, text(" ", PLAIN)]),
    );
    let state = state(app);
    let room = usize::from(area.width).saturating_sub(right.width() + state.width() + 8);
    let subject = at_most(&app.subject, room, BOLD);
    let left = Line::from(vec![
        text(" tb ", SELECTED.bold()),
        text(" ", PLAIN),
        subject,
        text("  ", PLAIN),
        state,
    ]);

    let used = (left.width() + right.width() + 2) as u16;
    if let Some((played, length)) = snapshot.replay.filter(|_| used + 4 < area.width) {
        let bar = Rect { x: left.width() as u16 + 1, width: area.width - used, ..area };
        let before = usize::from(bar.width - 1) * played / length.max(1);
        let after = usize::from(bar.width - 1) - before;
        let spans = vec![text("━".repeat(before) + "●", ACCENT), text("─".repeat(after), DIM)];
        canvas.frame.render_widget(Line::from(spans), bar);
        canvas.targets.push((bar, Target::Timeline));
    }
    canvas.frame.render_widget(left, area);
    canvas.frame.render_widget(right.right_aligned(), area);
}

/// The keys that apply, with the most needed first, and then where each stands in the footer.
fn hints(app: &App) -> Vec<(usize, &'static str, &'static str, Action)> {
    let snapshot = &app.snapshot;
    let (has_violations, is_trace) = (snapshot.violation_count > 0, snapshot.replay.is_some());
    let pause = match (snapshot.is_paused, is_trace) {
        (false, _) => "pause",
        (_, true) => "play",
        _ => "resume",
    };
    let all = [
        (true, (10, "?", "help", Action::Help)),
        (true, (11, "q", "quit", Action::Quit)),
        (has_violations, (3, "a", "allow", Action::Allow)),
        (true, (7, "s", "save", Action::Save)),
        (has_violations, (5, "w", "widen", Action::Widen)),
        (snapshot.unsaved > 0, (6, "u", "undo", Action::Undo)),
        (true, (0, "/", "search", Action::Search)),
        (true, (1, "v", "violations", Action::ViolationsOnly)),
        (true, (2, "p", pause, Action::Pause)),
        (is_trace, (8, "[ ]", "seek", Action::Seek(5))),
        (app.program.is_some() && snapshot.ending.is_none(), (8, "i", "type", Action::Type)),
        (has_violations, (4, "A", "allow all", Action::AllowAll)),
        (true, (9, "Tab", "pane", Action::Focus(1))),
    ];
    all.into_iter().filter(|(applies, _)| *applies).map(|(_, hint)| hint).collect()
}

pub(super) fn footer(canvas: &mut Canvas, app: &App) {
    let area = app.panes.footer;
    let whole =
        |words: String, style| Line::from(fitted(format!(" {words}"), area.width.into(), style));
    let line = match (&app.mode, &app.message) {
        (Mode::Searching, _) => Line::from(vec![
            text(format!(" /{}█", app.search), PLAIN),
            text("  Enter keeps it, Esc clears it", DIM),
        ]),
        (Mode::Typing, _) if app.question.is_some() => {
            whole("A thread waits for your answer; Ctrl-] shows the question".to_owned(), VIOLATED)
        }
        (Mode::Typing, _) => {
            whole("Keys go to the program, until Ctrl-]".to_owned(), ACCENT.bold())
        }
        (_, Some(Ok(words))) => whole(words.clone(), USED),
        (_, Some(Err(why))) => whole(why.clone(), VIOLATED),
        _ => {
            let (mut hints, mut room) = (hints(app), usize::from(area.width) + 1);
            hints.retain(|(_, key, words, _)| {
                room.checked_sub(key.len() + words.len() + 3).map(|left| room = left).is_some()
            });
            hints.sort_by_key(|(place, ..)| *place);
            let mut line = Line::default();
            for (_, key, words, action) in hints {
                let place = Rect {
                    x: line.width() as u16 + 1,
                    width: (key.len() + words.len() + 1) as u16,
                    ..area
                };
                canvas.targets.push((place, Target::Action(action)));
                line.extend([
                    text(format!(" {key} "), ACCENT.bold()),
                    text(format!("{words} "), PLAIN),
                ]);
            }
            line
        }
    };
    canvas.frame.render_widget(line, area);
}
