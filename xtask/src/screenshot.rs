//! Makes the README's picture of `tb watch`, from a real run.

use std::{fmt::Write, time::Duration};

use anyhow::Result;
use vt100::{Cell, Color, Screen};
use xshell::{Shell, cmd};

use crate::{root, target_directory, terminal::Terminal};

const CELL: (f32, f32) = (8.43, 16.0);
const MARGIN: f32 = 10.0;
/// The file, the background, the foreground, and the terminal's first eight colours.
#[rustfmt::skip]
const THEMES: [(&str, &str, &str, [&str; 8]); 2] = [
    ("watch-dark.svg", "#15181e", "#d8dee9", ["#15181e", "#ff6b6b", "#7ccf7c", "#e5c07b", "#61afef", "#d291e4", "#5cc8d7", "#d8dee9"]),
    ("watch-light.svg", "#ffffff", "#24292f", ["#24292f", "#cf222e", "#1a7f37", "#9a6700", "#0969da", "#8250df", "#1b7c83", "#ffffff"]),
];

fn svg(screen: &Screen, background: &str, foreground: &str, palette: [&str; 8]) -> Result<String> {
    let (rows, columns) = screen.size();
    let (width, height) =
        (f32::from(columns) * CELL.0 + 2.0 * MARGIN, f32::from(rows) * CELL.1 + 2.0 * MARGIN);
    let mut text = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width:.0} {height:.0}' font-size='14' \
         font-family='DejaVu Sans Mono,Menlo,Consolas,monospace'>\n<rect width='100%' height='100%' rx='8' fill='{background}'/>\n"
    );
    let look = |cell: &Cell| (cell.fgcolor(), cell.bold(), cell.dim(), cell.inverse());
    for row in 0..rows {
        let cells: Vec<_> =
            (0..columns).filter_map(|column| Some((column, screen.cell(row, column)?))).collect();
        // Each run has its place and its length, so that columns line up in any font.
        for run in cells.chunk_by(|(_, one), (_, other)| look(one) == look(other)) {
            let (colour, is_bold, is_dim, is_inverse) = look(run[0].1);
            let mut fill = if let Color::Idx(index) = colour {
                palette[usize::from(index) % 8]
            } else {
                foreground
            };
            let place = |column: u16| MARGIN + f32::from(column) * CELL.0;
            let (x, y) = (place(run[0].0), MARGIN + f32::from(row) * CELL.1);
            if is_inverse {
                let length = run.len() as f32 * CELL.0;
                write!(
                    text,
                    "<rect x='{x:.1}' y='{y}' width='{length:.1}' height='{}' fill='{fill}'/>",
                    CELL.1
                )?;
                fill = background;
            }
            let is_blank = |(_, cell): &(u16, &Cell)| cell.contents().trim().is_empty();
            for word in run.split(is_blank).filter(|word| !word.is_empty()) {
                let letters: String = word.iter().map(|(_, cell)| cell.contents()).collect();
                write!(
                    text,
                    "<text x='{:.1}' y='{}' textLength='{:.1}' fill='{fill}'{}{}>{}</text>",
                    place(word[0].0),
                    y + 12.5,
                    word.len() as f32 * CELL.0,
                    if is_bold { " font-weight='bold'" } else { "" },
                    if is_dim { " opacity='.55'" } else { "" },
                    letters.replace('&', "&amp;").replace('<', "&lt;"),
                )?;
            }
        }
        text.push('\n');
    }
    Ok(text + "</svg>\n")
}

pub(crate) fn run(shell: &Shell) -> Result<()> {
    cmd!(shell, "cargo build -q --locked --release").run()?;
    let (tb, fixtures) = (target_directory().join("release/tb"), root().join("fixtures"));
    let scratch = shell.create_temp_dir()?;
    let _inside = shell.push_dir(scratch.path());
    shell.copy_file(fixtures.join("common.h"), ".")?;
    shell.write_file("src/gallery.c", shell.read_file(fixtures.join("watch/gallery.c"))?)?;
    ["input.txt", "private/keys/token"]
        .into_iter()
        .try_for_each(|file| shell.write_file(file, ""))?;
    cmd!(shell, "gcc -O2 -g -pthread -o gallery src/gallery.c").run()?;
    cmd!(shell, "{tb} learn --as-root -- ./gallery").stdin("").ignore_stderr().read()?;

    let mut terminal =
        Terminal::start(cmd!(shell, "{tb} watch --as-root -- ./gallery stray"), (112, 26))?;
    terminal.wait(Duration::from_millis(11_400))?;
    for (file, background, foreground, palette) in THEMES {
        let picture = svg(terminal.emulator.screen(), background, foreground, palette)?;
        shell.write_file(root().join("docs/book/src").join(file), picture)?;
    }
    Ok(())
}
