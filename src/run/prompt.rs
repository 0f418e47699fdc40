//! `tb run --ask` at a plain terminal, which the program shares.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, Read, Write},
    sync::{Mutex, MutexGuard, PoisonError},
};

use anyhow::Result;
use nix::{
    sys::termios::{
        FlushArg, InputFlags, LocalFlags, OutputFlags, SetArg, SpecialCharacterIndices::*, Termios,
        tcflush, tcgetattr, tcsetattr,
    },
    unistd::{Pid, getpgid, getpgrp, tcgetpgrp, tcsetpgrp},
};
use tb_enforce::{Answer, Asker, Question};
use tb_policy::{Policy, text::Printable};
use tb_supervisor::proc;

use crate::{
    store::Destination,
    terminal::{self, BOLD, DIM, WARNING, say},
};

const CTRL_C: u8 = 3;
const CTRL_D: u8 = 4;
const ERASING: [u8; 2] = [8, 0x7f];

/// Keeps a lasting answer in the policy's file, which is read again for the edits made meanwhile.
/// Returns the policy, if it has changed.
pub(crate) fn keep(
    destination: &Destination,
    question: &Question,
    answer: &Answer,
) -> Result<Option<Policy>> {
    if !question.apply(answer, &mut <_>::default()) {
        return Ok(None);
    }
    destination.change(|policy| _ = question.apply(answer, policy)).map(Some)
}

/// The terminal as the program had it. Dropping this gives it back.
struct Borrowed {
    terminal: File,
    settings: Termios,
    group: Pid,
}

impl Borrowed {
    fn take(terminal: &File) -> io::Result<Self> {
        let group = tcgetpgrp(terminal)?;
        // A shell inside may have taken the foreground. One outside has put tb in the background.
        let is_inside =
            |(process, _): &(u32, _)| getpgid(Some(Pid::from_raw(*process as i32))) == Ok(group);
        if group != getpgrp() && !proc::family(std::process::id()).iter().any(is_inside) {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let borrowed =
            Self { terminal: terminal.try_clone()?, settings: tcgetattr(terminal)?, group };
        let mut own = borrowed.settings.clone();
        own.local_flags -=
            LocalFlags::ICANON | LocalFlags::ECHO | LocalFlags::ISIG | LocalFlags::IEXTEN;
        own.input_flags -= InputFlags::IGNCR | InputFlags::ISTRIP;
        own.output_flags |= OutputFlags::OPOST | OutputFlags::ONLCR;
        (own.control_chars[VMIN as usize], own.control_chars[VTIME as usize]) = (1, 0);
        tcsetpgrp(terminal, getpgrp())?;
        tcsetattr(terminal, SetArg::TCSANOW, &own)?;
        // What was typed before the question is no answer to it.
        tcflush(terminal, FlushArg::TCIFLUSH)?;
        Ok(borrowed)
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        let _ = tcsetattr(&self.terminal, SetArg::TCSANOW, &self.settings);
        let _ = tcsetpgrp(&self.terminal, self.group);
    }
}

#[derive(Default)]
struct State {
    borrowed: Option<Borrowed>,
    is_closed: bool,
    /// What has been denied for want of a terminal, so that it is said once.
    unasked: BTreeSet<String>,
}

pub(crate) struct Prompt {
    destination: Destination,
    state: Mutex<State>,
}

fn parse(line: &str, question: &Question) -> Option<Answer> {
    let wider =
        |number: usize| question.wider.get(number.checked_sub(1)?).cloned().map(Answer::Widen);
    match line.to_ascii_lowercase().split_whitespace().collect::<Vec<_>>()[..] {
        ["o" | "once" | "y" | "yes"] => Some(Answer::Once),
        ["a" | "always"] => Some(Answer::Always),
        ["w" | "widen"] => wider(1),
        ["w" | "widen", number] | [number] if let Ok(number) = number.parse() => wider(number),
        ["d" | "deny" | "n" | "no"] => Some(Answer::Deny(question.errno)),
        ["d" | "deny", errno] => errno.parse().ok().map(Answer::Deny),
        ["k" | "kill"] => Some(Answer::Kill),
        _ => None,
    }
}

/// Reads up to Enter. A program can make the terminal type its replies, so a line with an escape
/// code or the like keeps it, and is then no answer.
fn read_line(mut terminal: &File) -> io::Result<String> {
    let (mut line, mut byte) = (String::new(), [0]);
    loop {
        terminal.read_exact(&mut byte)?;
        match byte[0] {
            b'\r' | b'\n' => return writeln!(terminal).map(|()| line),
            CTRL_C => return writeln!(terminal, "^C").map(|()| "kill".to_owned()),
            CTRL_D if line.is_empty() => return writeln!(terminal).map(|()| "deny".to_owned()),
            key if ERASING.contains(&key) => {
                if !line.contains('?') && line.pop().is_some() {
                    terminal.write_all(b"\x08 \x08")?;
                }
            }
            key => {
                let shown = if matches!(key, b' '..=b'~') { key } else { b'?' };
                line.push(shown.into());
                terminal.write_all(&[shown])?;
            }
        }
    }
}

fn wording(question: &Question) -> String {
    let Question { deed, lacks, wider, errno, .. } = question;
    let mut text = format!(
        "\n{BOLD}tb:{BOLD:#} thread {BOLD}{}{BOLD:#} of {} waits to call {}\n",
        Printable(&deed.thread),
        Printable(&deed.program),
        Printable(&deed.operation)
    );
    text.extend(lacks.iter().map(|it| format!("  {WARNING}needs{WARNING:#} {}\n", Printable(it))));
    let key = |key: &str| format!("{BOLD}{key}{BOLD:#}");
    let [once, always, deny, kill] = ["o", "a", "d", "k"].map(key);
    text += &format!(
        "  {once} once   {always} always   {deny} deny {DIM}({errno}, or as in `d ENOENT`){DIM:#}   {kill} kill\n"
    );
    for (number, directory) in (1..).zip(wider) {
        text += &format!(
            "  {} always, for all of {}\n",
            key(&number.to_string()),
            Printable(directory)
        );
    }
    text
}

impl Prompt {
    pub(crate) fn new(destination: Destination) -> Self {
        Self { destination, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives the terminal back for good, even if a question is open, and waits for an answer to be kept.
    pub(crate) fn close(&self) {
        *self.state() = State { is_closed: true, ..State::default() };
    }

    fn converse(&self, question: &Question) -> io::Result<Answer> {
        let terminal = File::options().read(true).write(true).open("/dev/tty")?;
        match &mut *self.state() {
            State { is_closed: true, .. } => return Ok(Answer::Deny(question.errno)),
            state => state.borrowed = Some(Borrowed::take(&terminal)?),
        }
        let mut screen = anstream::AutoStream::auto(terminal.try_clone()?);
        screen.write_all(wording(question).as_bytes())?;
        loop {
            screen.write_all(b"allow? ")?;
            match parse(&read_line(&terminal)?, question) {
                Some(answer) => return Ok(answer),
                None => screen.write_all(b"  type one of the choices, then Enter\n")?,
            }
        }
    }
}

impl Asker for Prompt {
    fn ask(&self, question: &Question) -> Answer {
        let answer = self.converse(question);
        let mut state = self.state();
        state.borrowed = None;
        let Ok(answer) = answer else {
            let lacks: Vec<_> = question.lacks.iter().map(ToString::to_string).collect();
            if state.unasked.insert(lacks.join(", ")) {
                say(format_args!(
                    "denied, with no terminal to ask at: {}",
                    Printable(lacks.join(", "))
                ));
            }
            return Answer::Deny(question.errno);
        };
        if let Err(error) = keep(&self.destination, question, &answer) {
            terminal::error(format_args!("the answer holds only for this run: {error:#}"));
        }
        answer
    }
}
