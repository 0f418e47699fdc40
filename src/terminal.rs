//! tb's own words. They go to stderr, and a closed stderr does not stop tb.

use std::{
    fmt::Display,
    io::{self, Write},
    path::Path,
};

use anstyle::{AnsiColor, Style};
use tb_policy::text::Printable;
pub(crate) use tb_policy::text::{counted, joined};
use unicode_width::UnicodeWidthStr;

pub(crate) const BOLD: Style = Style::new().bold();
pub(crate) const DIM: Style = Style::new().dimmed();
pub(crate) const WARNING: Style = AnsiColor::Yellow.on_default().bold();
pub(crate) const GOOD: Style = AnsiColor::Green.on_default();
const ERROR: Style = AnsiColor::Red.on_default().bold();

pub(crate) fn say(message: impl Display) {
    let _ = writeln!(anstream::stderr(), "{BOLD}tb:{BOLD:#} {message}");
}

pub(crate) fn error(message: impl Display) {
    say(format_args!("{ERROR}error:{ERROR:#} {message}"));
}

pub(crate) fn shown(path: &Path) -> impl Display {
    Printable(path.display())
}

/// `path` as one word of a shell command.
pub(crate) fn shell_word(path: &Path) -> String {
    let text = shown(path).to_string();
    let is_plain =
        text.chars().all(|character| character.is_alphanumeric() || "/._-+".contains(character));
    if is_plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// Writes rows in aligned columns. Their text may come from the traced program.
pub(crate) fn table<const N: usize>(
    out: &mut dyn Write,
    heading: Option<[&str; N]>,
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    /// One long path does not push every other row's columns off the screen.
    const WIDEST: usize = 48;
    let rows = rows.into_iter().map(|row| row.map(|cell| Printable(cell).to_string()));
    let rows: Vec<_> =
        heading.map(|heading| heading.map(str::to_owned)).into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].width())
            .filter(|&width| width <= WIDEST)
            .max()
            .unwrap_or(0)
    });
    for (index, row) in rows.iter().enumerate() {
        let style = if index == 0 && heading.is_some() { DIM } else { Style::new() };
        let cells = row.iter().zip(widths).map(|(cell, width)| {
            format!("  {cell}{}", " ".repeat(width.saturating_sub(cell.width())))
        });
        writeln!(out, "{style}{}{style:#}", cells.collect::<String>().trim_end())?;
    }
    Ok(())
}

/// Writes words in indented lines that fit an ordinary terminal.
pub(crate) fn wrapped<T: Display>(
    out: &mut dyn Write,
    indent: usize,
    words: impl IntoIterator<Item = T>,
) -> io::Result<()> {
    const WIDTH: usize = 80;
    let mut line = String::new();
    for word in words.into_iter().map(|word| Printable(word).to_string()) {
        if !line.is_empty() && indent + line.width() + word.width() > WIDTH {
            writeln!(out, "{:indent$}{}", "", std::mem::take(&mut line).trim_end())?;
        }
        line.extend([&word, " "]);
    }
    if line.is_empty() { Ok(()) } else { writeln!(out, "{:indent$}{}", "", line.trim_end()) }
}
