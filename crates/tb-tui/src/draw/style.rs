//! Styles and small pieces of text. Colours are the terminal's own, and none is needed: each state
//! also has a sign.

use std::fmt::Display;

use ratatui::{
    style::Style,
    text::{Line, Span},
    widgets::{Block, BorderType},
};
use tb_policy::text::Printable;
pub(super) use tb_policy::text::{counted, joined};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

pub(super) const PLAIN: Style = Style::new();
pub(super) const BOLD: Style = Style::new().bold();
pub(super) const DIM: Style = Style::new().dim();
pub(super) const USED: Style = Style::new().green();
pub(super) const GRANTED: Style = Style::new().magenta();
pub(super) const VIOLATED: Style = Style::new().red().bold();
pub(super) const ACCENT: Style = Style::new().cyan();
pub(super) const SELECTED: Style = Style::new().reversed();

/// The only way by which text gets on the screen, so that none of it acts on the terminal.
pub(super) fn text(words: impl Display, style: Style) -> Span<'static> {
    Span::styled(Printable(words).to_string(), style)
}

fn take_width(characters: impl Iterator<Item = char>, mut width: usize) -> Vec<char> {
    let fits = |character: &char| {
        width.checked_sub(character.width().unwrap_or(0)).map(|left| width = left).is_some()
    };
    characters.take_while(fits).collect()
}

/// Exactly `width` columns. What is too long loses its middle, as both ends of a path matter.
pub(super) fn fitted(words: impl Display, width: usize, style: Style) -> Span<'static> {
    let mut words = Printable(words).to_string();
    if words.width() > width {
        let room = width.saturating_sub(1);
        let (start, end) = (
            take_width(words.chars(), room * 2 / 5),
            take_width(words.chars().rev(), room - room * 2 / 5),
        );
        words = start
            .into_iter()
            .chain((width > 0).then_some('…'))
            .chain(end.into_iter().rev())
            .collect();
    }
    let padding = " ".repeat(width.saturating_sub(words.width()));
    Span::styled(words + &padding, style)
}

/// As [`fitted`], with no padding.
pub(super) fn at_most(words: impl Display, width: usize, style: Style) -> Span<'static> {
    let whole = text(words, style);
    fitted(&whole.content, whole.width().min(width), style)
}

/// In four columns or fewer.
pub(super) fn short(count: u64) -> String {
    let (mut scaled, mut units) = (count as f64, ["", "k", "M", "G", "T", "P", "E"].into_iter());
    while scaled >= 999.5 {
        scaled /= 1000.0;
        units.next();
    }
    let unit = units.next().unwrap_or_default();
    format!("{scaled:.*}{unit}", usize::from(scaled < 9.95 && !unit.is_empty()))
}

pub(super) fn pane(title: impl Into<Line<'static>>, has_focus: bool) -> Block<'static> {
    let (kind, style) =
        if has_focus { (BorderType::Thick, ACCENT) } else { (BorderType::Rounded, DIM) };
    Block::bordered().border_type(kind).border_style(style).title(title).title_style(Style::reset())
}
