//! What each key does, and how the footer and the help say so.

use termina::event::{KeyCode, KeyCode::*, KeyEvent, Modifiers};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Action {
    /// By this many lines, or pages.
    Move(isize),
    Page(isize),
    Focus(isize),
    TurnTab(isize),
    ShowTab(usize),
    Open,
    Back,
    Search,
    ViolationsOnly,
    Pause,
    Allow,
    AllowAll,
    Widen,
    Undo,
    Save,
    Type,
    /// By this many hundredths of a trace.
    Seek(isize),
    Step(isize),
    Help,
    Quit,
}

use Action as A;

#[rustfmt::skip]
const KEYS: &[(&[KeyCode], Action)] = &[
    (&[Up, Char('k')], A::Move(-1)), (&[Down, Char('j')], A::Move(1)),
    (&[Home, Char('g')], A::Move(isize::MIN)), (&[End, Char('G')], A::Move(isize::MAX)),
    (&[PageUp], A::Page(-1)), (&[PageDown], A::Page(1)),
    (&[Tab], A::Focus(1)), (&[BackTab], A::Focus(-1)),
    (&[Left, Char('h')], A::TurnTab(-1)), (&[Right, Char('l')], A::TurnTab(1)),
    (&[Char('1')], A::ShowTab(0)), (&[Char('2')], A::ShowTab(1)),
    (&[Char('3')], A::ShowTab(2)), (&[Char('4')], A::ShowTab(3)),
    (&[Enter], A::Open), (&[Escape], A::Back),
    (&[Char('/')], A::Search), (&[Char('v')], A::ViolationsOnly), (&[Char(' '), Char('p')], A::Pause),
    (&[Char('a')], A::Allow), (&[Char('A')], A::AllowAll), (&[Char('w')], A::Widen),
    (&[Char('u')], A::Undo), (&[Char('s')], A::Save), (&[Char('i')], A::Type),
    (&[Char('[')], A::Seek(-5)), (&[Char(']')], A::Seek(5)),
    (&[Char('{')], A::Seek(-100)), (&[Char('}')], A::Seek(100)),
    (&[Char(',')], A::Step(-1)), (&[Char('.')], A::Step(1)),
    (&[Char('?'), Function(1)], A::Help), (&[Char('q')], A::Quit),
];

const WITH_CONTROL: &[(char, Action)] =
    &[('c', A::Quit), ('b', A::Page(-1)), ('u', A::Page(-1)), ('f', A::Page(1)), ('d', A::Page(1))];

pub(crate) fn action(key: KeyEvent) -> Option<Action> {
    match key.modifiers.contains(Modifiers::CONTROL) {
        true => WITH_CONTROL.iter().find(|(letter, _)| key.code == Char(*letter)).map(|it| it.1),
        false => KEYS.iter().find(|(codes, _)| codes.contains(&key.code)).map(|it| it.1),
    }
}

pub(crate) const HELP: &[(&str, &str)] = &[
    ("↑ ↓  j k  g G", "move; PgUp and PgDn by pages"),
    ("Tab", "go to the next pane"),
    ("← →  h l  1-4", "events, descriptors, policy, program"),
    ("/", "search threads, calls, paths and lines"),
    ("v", "show only violations"),
    ("Space  p", "pause the view, or play a trace"),
    ("a  A", "allow this violation, or all of them"),
    ("w", "allow a directory around this path"),
    ("u  s", "undo a decision; save the policy"),
    ("i", "type to the program, until Ctrl-]"),
    ("[ ]  { }  , .", "seek in a trace, to its ends, by events"),
    ("q", "quit, which ends a launched program"),
];
