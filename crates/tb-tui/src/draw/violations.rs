//! The violations, newest first.

use ratatui::text::Line;
use unicode_width::UnicodeWidthStr;

use super::{
    Canvas, Selection,
    style::{self, *},
};
use crate::{
    app::{App, Pane},
    snapshot::Violation,
};

fn who(violation: &Violation) -> &str {
    let (program, thread) = &violation.row;
    thread.as_deref().unwrap_or_else(|| program.file_name())
}

/// Its file's name and its line, or else its function.
fn place(violation: &Violation) -> Option<String> {
    let site = violation.cause.site()?;
    let source = site.source.as_ref();
    source
        .map(|it| format!("{}:{}", it.file.rsplit('/').next().unwrap_or_default(), it.line))
        .or(site.function.clone())
}

pub(super) fn pane(canvas: &mut Canvas, app: &App) {
    let (violations, total) = (app.violations(), app.snapshot.violation_count);
    let count = match (violations.len(), total) {
        (_, 0) => String::new(),
        (shown, _) if shown == total => format!("{total} "),
        (shown, _) => format!("{shown} of {total} "),
    };
    let title = vec![text(" Violations ", BOLD), text(count, VIOLATED)];
    let inner =
        canvas.block(style::pane(title, app.focus == Pane::Violations), app.panes.violations);
    if total == 0 {
        let words = match app.snapshot.has_policy {
            true => format!(" None: {} covers everything so far", app.policy_name),
            false => format!(
                " There is no {} to hold this against; s saves the policy so far",
                app.policy_name
            ),
        };
        return canvas.frame.render_widget(text(words, DIM), inner);
    }

    let width = usize::from(inner.width);
    let widest = |most: usize, of: &dyn Fn(&Violation) -> usize| {
        violations.iter().map(|it| of(it)).max().unwrap_or(0).min(most)
    };
    let names = widest(width / 5, &|it| who(it).width());
    let faults = widest(width / 4, &|it| it.fault.to_string().width());
    let places =
        widest(if width < 100 { 14 } else { 24 }, &|it| place(it).map_or(0, |place| place.width()));
    let selected = Selection::new(app, Pane::Violations, app.violation_index(&violations), names);
    canvas.list(Pane::Violations, inner, (violations.len(), Some(selected)), |index| {
        let violation = violations[index];
        let count = if violation.count > 1 {
            format!("×{}", short(violation.count))
        } else {
            String::new()
        };
        Line::from(vec![
            text(if index == selected.index { "›" } else { " " }, PLAIN),
            fitted(who(violation), names, PLAIN),
            text("  ", PLAIN),
            fitted(&violation.fault, faults, VIOLATED),
            text("  ", PLAIN),
            fitted(
                &violation.cause.call,
                width.saturating_sub(names + faults + places + 12),
                PLAIN,
            ),
            text(format!("{count:>6} "), PLAIN),
            fitted(place(violation).unwrap_or_default(), places, ACCENT),
        ])
    });
}
