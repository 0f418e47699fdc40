//! The selected thread: its events, its descriptors, and its policy so far.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
};

use ratatui::{layout::Rect, text::Line};
use tb_learn::unveil::unveils;
use tb_policy::{Program, Promise, Right};
use unicode_width::UnicodeWidthStr;

use super::{
    Canvas,
    style::{self, *},
};
use crate::{
    app::{App, Mode, Pane, Tab, Target},
    keys::Action,
    snapshot::{Row, Sighting},
};

const TABS: [&str; 4] = ["Events", "Descriptors", "Policy", "Program"];

type Lines = Vec<Line<'static>>;

fn heading(words: impl Display) -> Line<'static> {
    text(format!(" {words}"), BOLD).into()
}

fn wrapped<T: Display>(words: impl IntoIterator<Item = T>, width: usize) -> Lines {
    let mut lines: Vec<String> = Vec::new();
    for word in words.into_iter().map(|word| word.to_string()) {
        match lines.last_mut().filter(|line| line.width() + word.width() < width) {
            Some(line) => line.extend([" ", &word]),
            None => lines.push(format!("   {word}")),
        }
    }
    lines.into_iter().map(|line| text(line, PLAIN).into()).collect()
}

/// A line of the events tab. Only those on the screen are put into words.
enum Item<'a> {
    Group(Option<Promise>),
    Call(&'a Sighting),
    Site(&'a Sighting),
    LeftOut(usize),
}

fn events<'a>(app: &App, row: &'a Row) -> Vec<Item<'a>> {
    let is_row_sought = app.is_row_sought(&row.key);
    let mut shown: Vec<&Sighting> = row
        .events
        .iter()
        .filter(|event| {
            (event.is_violation || !app.shows_only_violations)
                && (is_row_sought || app.is_cause_sought(&event.cause))
        })
        .collect();
    shown.reverse();
    shown.sort_by_key(|event| !event.is_violation);
    let mut groups: Vec<Option<Promise>> =
        Promise::ALL.iter().copied().map(Some).chain([None]).collect();
    let is_in = |event: &Sighting, group: Option<Promise>| {
        let promises = &event.cause.needs.promises;
        group.map_or(promises.is_empty(), |promise| promises.contains(&promise))
    };
    groups
        .sort_by_key(|&group| !shown.iter().any(|event| event.is_violation && is_in(event, group)));

    let mut items = Vec::new();
    for group in groups {
        let mut members = shown.iter().filter(|event| is_in(event, group)).peekable();
        items.extend(members.peek().map(|_| Item::Group(group)));
        while let Some(event) = members.next() {
            items.push(Item::Call(event));
            // Calls from one place have it once, under the last.
            let site = event
                .cause
                .site()
                .filter(|&site| members.peek().is_none_or(|next| next.cause.site() != Some(site)));
            items.extend(site.map(|_| Item::Site(event)));
        }
    }
    items.extend((row.left_out > 0).then_some(Item::LeftOut(row.left_out)));
    items
}

fn item(item: &Item, row: &Row, width: usize) -> Line<'static> {
    match *item {
        Item::Group(Some(promise)) => heading(promise),
        Item::Group(None) => {
            heading(if row.key.1.is_some() { "no promise needed" } else { "the loader" })
        }
        Item::Call(Sighting { cause, is_violation }) => Line::from(vec![
            text(if *is_violation { " ✗ " } else { "   " }, VIOLATED),
            fitted(
                &cause.call,
                width.saturating_sub(10),
                if *is_violation { VIOLATED.not_bold() } else { PLAIN },
            ),
            text(format!("{:>6}", short(cause.count)), DIM),
        ]),
        Item::Site(event) => {
            let site = event.cause.site().map(ToString::to_string).unwrap_or_default();
            Line::from(vec![text("     at ", DIM), fitted(site, width.saturating_sub(9), ACCENT)])
        }
        Item::LeftOut(count) => {
            text(format!(" and {} that came later", counted(count, "operation")), DIM).into()
        }
    }
}

fn rights<'a>(
    descriptors: impl IntoIterator<Item = (&'a String, &'a BTreeSet<Right>)>,
    width: usize,
) -> Lines {
    let each = descriptors.into_iter().flat_map(|(name, rights)| {
        let rights = if rights.is_empty() {
            vec![text("   no rights", DIM).into()]
        } else {
            wrapped(rights, width)
        };
        [fitted(format!(" {name}"), width, BOLD).into()].into_iter().chain(rights)
    });
    each.collect()
}

fn descriptors(app: &App, row: &Row, program: &Program, width: usize) -> Lines {
    let mut own = BTreeMap::<_, BTreeSet<Right>>::new();
    for (name, rights) in row.events.iter().flat_map(|event| &event.cause.needs.rights) {
        own.entry(name.clone()).or_default().extend(rights);
    }
    let all = if row.key.1.is_some() { &own } else { &program.descriptors };
    let lines = rights(
        all.iter().filter(|(name, _)| app.is_row_sought(&row.key) || app.is_sought(name)),
        width,
    );
    if lines.is_empty() { vec![text(" None", DIM).into()] } else { lines }
}

fn policy(row: &Row, program: &Program, width: usize) -> Lines {
    let code = |words: String| Line::from(fitted(format!("   {words}"), width, PLAIN));
    let threads = || {
        program.threads.iter().filter(|(name, _)| row.key.1.as_ref().is_none_or(|own| own == *name))
    };
    let mut lines = vec![heading("Threadbox")];
    lines.extend(
        threads().map(|(name, it)| {
            code(format!("permissions(\"{}\", \"{name}\")", joined(&it.threadbox)))
        }),
    );
    lines.push(heading("seccomp"));
    lines.extend(wrapped(
        threads().flat_map(|(_, it)| &it.syscalls).collect::<BTreeSet<_>>(),
        width,
    ));
    lines.extend([
        heading("pledge and unveil, for the program"),
        code(format!("pledge(\"{}\")", joined(&program.pledge))),
    ]);
    let unveiled = unveils(program).entries.into_iter();
    lines
        .extend(unveiled.map(|(path, letters)| code(format!("unveil(\"{path}\", \"{letters}\")"))));
    lines.push(heading("Capsicum, for the program"));
    lines.extend(program.capsicum.enter.iter().map(|point| code(format!("cap_enter() {point}"))));
    let limits = program.descriptors.iter();
    lines.extend(
        limits.map(|(name, rights)| code(format!("cap_rights_limit({name}, {})", joined(rights)))),
    );
    lines
}

pub(super) fn pane(canvas: &mut Canvas, app: &App, row: Option<&Row>) {
    let area = app.panes.detail;
    let (mut title, mut x) = (Vec::new(), area.x + 1);
    for (index, &tab) in app.tabs().iter().enumerate() {
        let label = text(
            format!(" {} {} ", index + 1, TABS[index]),
            if tab == app.tab { SELECTED.bold() } else { PLAIN },
        );
        canvas.targets.push((
            Rect::new(x, area.y, label.width() as u16, 1),
            Target::Action(Action::ShowTab(index)),
        ));
        x += label.width() as u16;
        title.push(label);
    }
    let name = row
        .filter(|_| app.tab != Tab::Program)
        .map(|row| row.key.1.as_deref().unwrap_or(row.key.0.as_str()));
    let name = name.map_or(String::new(), |name| format!(" {name} "));
    let name = at_most(name, area.right().saturating_sub(x + 2).into(), BOLD);
    let has_focus =
        app.focus == Pane::Detail || (app.tab == Tab::Program && matches!(app.mode, Mode::Typing));
    let inner =
        canvas.block(style::pane(title, has_focus).title(Line::from(name).right_aligned()), area);
    if app.tab == Tab::Program {
        return canvas.program(app, inner);
    }

    let width = usize::from(inner.width);
    let Some((row, program)) =
        row.and_then(|row| Some((row, app.snapshot.learned.programs.get(&row.key.0)?)))
    else {
        return;
    };
    if app.tab == Tab::Events {
        let items = events(app, row);
        return canvas
            .list(Pane::Detail, inner, (items.len(), None), |at| item(&items[at], row, width));
    }
    let lines = if app.tab == Tab::Policy {
        policy(row, program, width)
    } else {
        descriptors(app, row, program, width)
    };
    canvas.list(Pane::Detail, inner, (lines.len(), None), |index| lines[index].clone());
}
