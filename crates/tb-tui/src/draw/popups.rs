//! What is drawn over the panes: the help, and questions.

use ratatui::{
    layout::Constraint::Length,
    text::Line,
    widgets::{Clear, Padding, Paragraph, Wrap},
};

use super::{Canvas, style::*};
use crate::{
    app::{App, Mode},
    keys::HELP,
};

fn keys(hints: &[(&str, &str)]) -> Line<'static> {
    hints
        .iter()
        .flat_map(|(key, words)| [text(key, ACCENT.bold()), text(format!(" {words}   "), PLAIN)])
        .collect()
}

fn help(app: &App) -> Vec<Line<'static>> {
    let each = HELP
        .iter()
        .map(|(key, words)| Line::from(vec![fitted(key, 16, ACCENT.bold()), text(words, PLAIN)]));
    let gaps = app
        .snapshot
        .learned
        .incomplete
        .iter()
        .map(|gap| text(format!("The recording is incomplete: {gap}."), VIOLATED).into());
    each.chain(gaps).collect()
}

pub(super) fn draw(canvas: &mut Canvas, app: &App) {
    let (title, lines) = match &app.mode {
        _ if let Some(question) = app.open_question() => {
            // However long a path is, the choices must stay on the screen.
            let most = 2 * usize::from(canvas.frame.area().width).min(84) - 24;
            let text = |words: &dyn std::fmt::Display, style| at_most(words, most, style);
            let needs = question
                .needs
                .iter()
                .map(|need| Line::from(vec![text(&"needs ", VIOLATED), text(need, PLAIN)]));
            let choices = question.choices.iter().map(|(key, words)| {
                Line::from(vec![text(&format!("{key}  "), ACCENT.bold()), text(words, PLAIN)])
            });
            let start = [text(&question.asker, BOLD), text(&question.call, PLAIN)].map(Line::from);
            (
                "Allow?",
                start.into_iter().chain(needs).chain([Line::default()]).chain(choices).collect(),
            )
        }
        Mode::Help => ("Keys", help(app)),
        Mode::Choosing(choices, chosen) => {
            let each = choices.iter().enumerate().map(|(index, choice)| {
                let words = choice.words.trim_start_matches("Allowed ");
                Line::from(text(
                    format!("{words} "),
                    if index == *chosen { SELECTED } else { PLAIN },
                ))
            });
            let hints = keys(&[("↑↓", "choose"), ("Enter", "allow"), ("Esc", "cancel")]);
            ("Widen the path", each.chain([Line::default(), hints]).collect())
        }
        Mode::Leaving | Mode::Saving(_) => {
            let unsaved = counted(app.snapshot.unsaved.max(1), "decision");
            let question = text(format!("Save {unsaved} to {}?", app.policy_name), PLAIN).into();
            (
                "Quit",
                vec![
                    question,
                    Line::default(),
                    keys(&[("s", "save"), ("d", "discard"), ("Esc", "stay")]),
                ],
            )
        }
        _ => return,
    };
    let screen = canvas.frame.area();
    let width = lines
        .iter()
        .map(Line::width)
        .max()
        .unwrap_or(0)
        .clamp(1, usize::from(screen.width).min(84) - 8);
    let height: usize = lines
        .iter()
        .map(|line| line.width().div_ceil(width).max(1) + usize::from(line.width() > width))
        .sum();
    let area = screen.centered(Length(width as u16 + 6), Length(height as u16 + 2));
    let block = pane(text(format!(" {title} "), BOLD), true).padding(Padding::horizontal(2));
    canvas.frame.render_widget(Clear, area);
    canvas.frame.render_widget(Paragraph::new(lines).wrap(Wrap { trim: false }).block(block), area);
}
