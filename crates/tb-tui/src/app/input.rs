//! Turns what the terminal sends into keys and clicks, and those into actions.

use std::time::{Duration, Instant};

use ratatui::layout::Position;
use termina::event::{
    Event, KeyCode, KeyEvent, Modifiers, MouseButton, MouseEvent, MouseEventKind,
};

use super::{App, Effect, Mode, Pane, Target, moved, scroll_back};
use crate::{
    keys::{self, Action},
    model::Command,
};

/// Ctrl-], as in telnet.
const STOP_TYPING: u8 = 0x1d;
/// A key that comes this soon after an unexpected question was not meant for it.
const REACTION: Duration = Duration::from_millis(300);

impl App {
    fn answer(&mut self, key: KeyCode) {
        let is_expected = self.answered.is_some_and(|last| self.asked - last < 3 * REACTION);
        let question =
            self.open_question().filter(|_| is_expected || self.asked.elapsed() >= REACTION);
        let chosen = question
            .and_then(|it| it.choices.iter().position(|(own, _)| key == KeyCode::Char(*own)));
        if let Some(index) = chosen
            && let Some(question) = self.question.take()
        {
            let _ = question.reply.send(index);
            self.answered = Some(Instant::now());
        }
    }

    fn key(&mut self, key: KeyEvent) {
        let action = keys::action(key);
        if self.open_question().is_some() && action != Some(Action::Quit) {
            return self.answer(key.code);
        }
        if !matches!(self.mode, Mode::Browsing) {
            // A question may come into view now, and the next key is not for it.
            (self.asked, self.answered) = (Instant::now(), None);
        }
        match (std::mem::replace(&mut self.mode, Mode::Browsing), key.code) {
            (Mode::Browsing, _) => action.into_iter().for_each(|action| self.act(action)),
            (Mode::Searching, KeyCode::Enter) | (Mode::Help, _) => {}
            (Mode::Searching, code)
                if code == KeyCode::Escape || key.modifiers.contains(Modifiers::CONTROL) =>
            {
                self.search.clear()
            }
            (Mode::Searching, code) => {
                match code {
                    KeyCode::Char(character) => self.search.push(character),
                    KeyCode::Backspace => drop(self.search.pop()),
                    _ => action.into_iter().for_each(|action| self.act(action)),
                }
                self.mode = Mode::Searching;
            }
            (Mode::Choosing(mut choices, index), KeyCode::Enter) => {
                self.decide(Ok(choices.swap_remove(index)))
            }
            (Mode::Choosing(choices, index), _) => match action {
                Some(Action::Back | Action::Quit) => {}
                Some(Action::Move(by)) => {
                    self.mode = Mode::Choosing(choices.clone(), moved(index, by, choices.len()))
                }
                _ => self.mode = Mode::Choosing(choices, index),
            },
            (Mode::Leaving, KeyCode::Char('s' | 'y')) => {
                self.send(Command::Save);
                self.mode = Mode::Saving(self.commands_sent);
            }
            (Mode::Leaving, KeyCode::Char('d' | 'n')) => self.is_quitting = true,
            (Mode::Leaving, KeyCode::Escape) => {}
            (mode @ (Mode::Leaving | Mode::Saving(_) | Mode::Typing), _) => self.mode = mode,
        }
    }

    fn mouse(&mut self, MouseEvent { kind, column, row, .. }: MouseEvent) {
        let at = Position::new(column, row);
        let is_on_program = self.panes.program.is_some_and(|pane| pane.contains(at));
        let pane = [Pane::Threads, Pane::Violations, Pane::Detail]
            .into_iter()
            .find(|&pane| self.panes.of(pane).contains(at));
        let wheel = match kind {
            MouseEventKind::ScrollUp => -1,
            MouseEventKind::ScrollDown => 1,
            MouseEventKind::Down(MouseButton::Left) => 0,
            _ => return,
        };
        if matches!(self.mode, Mode::Leaving | Mode::Saving(_) | Mode::Choosing(..))
            || self.open_question().is_some()
        {
            return;
        }
        if wheel != 0 {
            self.program
                .iter_mut()
                .filter(|_| is_on_program)
                .for_each(|it| scroll_back(it, 3 * wheel));
            return pane.into_iter().for_each(|pane| {
                self.move_in(pane, if pane == Pane::Detail { 3 * wheel } else { wheel })
            });
        }
        (self.mode, self.focus) = (Mode::Browsing, pane.unwrap_or(self.focus));
        match self.targets.iter().rev().find(|(area, _)| area.contains(at)).copied() {
            Some((_, Target::Action(action))) => self.act(action),
            Some((_, Target::Item(pane, index))) => self.select(pane, |_, _| index),
            Some((bar, Target::Timeline)) => {
                self.seek(|_, length| {
                    length * usize::from(column - bar.x) / usize::from(bar.width - 1).max(1)
                });
            }
            None => {}
        }
    }

    /// Takes in what the user's terminal has sent.
    pub(crate) fn read(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            if matches!(self.mode, Mode::Typing) && !bytes.starts_with(b"\x1b[<") {
                let end = bytes.iter().position(|&byte| byte == STOP_TYPING);
                let mut typed = bytes[..end.unwrap_or(bytes.len())].to_vec();
                let has_own_arrows =
                    self.program.as_ref().is_some_and(|it| it.screen().application_cursor());
                if let [0x1b, kind @ b'[', b'A'..=b'D' | b'F' | b'H'] = &mut typed[..]
                    && has_own_arrows
                {
                    *kind = b'O';
                }
                self.effects.push(Effect::Type(typed));
                let Some(end) = end else { return };
                (self.mode, bytes) = (Mode::Browsing, &bytes[end + 1..]);
                continue;
            }
            // A byte at a time, since any key may start the typing.
            self.parser.parse(&bytes[..1], bytes.len() > 1);
            bytes = &bytes[1..];
            while let Some(event) = self.parser.pop() {
                match event {
                    Event::Key(key) => self.key(key),
                    Event::Mouse(mouse) => self.mouse(mouse),
                    _ => {}
                }
            }
        }
    }
}
