//! The user's terminal, and the one that tb makes for the program.

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    os::fd::{AsFd, OwnedFd},
    sync::Mutex,
};

use nix::{
    fcntl::{FcntlArg, FdFlag, OFlag, fcntl},
    pty::openpty,
    sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr},
    unistd::{dup2_stderr, dup2_stdin, dup2_stdout},
};
use ratatui::layout::Size;
use rustix::termios::{Winsize, tcgetwinsize, tcsetwinsize};

/// The other screen, no cursor, and the mouse's clicks and wheel.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?1000h\x1b[?1006h\x1b[2J";
const LEAVE: &str = "\x1b[?1006l\x1b[?1000l\x1b[0m\x1b[?25h\x1b[?1049l";
/// tb's status when it has failed.
const PANICKED: i32 = 125;

/// How to put the terminal and tb's standard streams back.
struct Former {
    terminal: File,
    settings: Termios,
    streams: [OwnedFd; 3],
}

static FORMER: Mutex<Option<Former>> = Mutex::new(None);

fn set_streams([input, output, error]: [Option<&OwnedFd>; 3]) -> nix::Result<()> {
    input.map_or(Ok(()), dup2_stdin)?;
    output.map_or(Ok(()), dup2_stdout)?;
    error.map_or(Ok(()), dup2_stderr)
}

/// Runs `draw` unless the terminal has been put back, which meanwhile waits.
pub(crate) fn while_open<T>(draw: impl FnOnce() -> T) -> Option<T> {
    let former = FORMER.lock().ok()?;
    former.is_some().then(draw)
}

fn restore() {
    let former = FORMER.lock().map_or_else(|poison| poison.into_inner().take(), |mut it| it.take());
    if let Some(Former { mut terminal, settings, streams }) = former {
        // The terminal may have hung up.
        let _ = terminal.write_all(LEAVE.as_bytes());
        let _ = tcsetattr(&terminal, SetArg::TCSAFLUSH, &settings);
        let _ = set_streams(streams.each_ref().map(Some));
    }
}

/// While it lives the terminal is the screen's, and tb's own standard streams, where they were that
/// terminal, are another: the one that a launched program inherits.
pub struct Console {
    pub(crate) terminal: File,
    /// The master side.
    pub(crate) pty: File,
}

impl Console {
    /// stdout must be a terminal.
    pub fn open() -> io::Result<Self> {
        let streams = [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()]
            .map(|it| it.try_clone_to_owned());
        let [input, output, error] = streams;
        let streams = [input?, output?, error?];
        // A stream may be open for writing alone, and under sudo its device is not tb's user's.
        let both_ways = |stream: &&OwnedFd| {
            stream.is_terminal()
                && fcntl(stream, FcntlArg::F_GETFL)
                    .is_ok_and(|it| it & libc::O_ACCMODE == libc::O_RDWR)
        };
        let terminal = match [1, 0, 2].map(|index| &streams[index]).into_iter().find(both_ways) {
            Some(stream) => File::from(stream.try_clone()?),
            None => File::options().read(true).write(true).open("/dev/tty")?,
        };
        let settings = tcgetattr(&terminal)?;
        let pty = openpty(None, &settings)?;
        fcntl(&pty.master, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
        fcntl(&pty.master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;

        let mut raw = settings.clone();
        cfmakeraw(&mut raw);
        let replaced = streams.each_ref().map(|stream| stream.is_terminal().then_some(&pty.slave));
        let former = Former { terminal: terminal.try_clone()?, settings, streams };
        *FORMER.lock().map_err(|_| io::ErrorKind::Other)? = Some(former);
        let console = Self { terminal, pty: pty.master.into() };
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            restore();
            report(panic);
            std::process::exit(PANICKED);
        }));
        tcsetattr(&console.terminal, SetArg::TCSANOW, &raw)?;
        (&console.terminal).write_all(ENTER.as_bytes())?;
        set_streams(replaced)?;
        Ok(console)
    }

    pub(crate) fn size(&self) -> Size {
        // A terminal that was never told its size has none.
        let size = tcgetwinsize(&self.terminal).ok().filter(|it| it.ws_row > 0 && it.ws_col > 0);
        size.map_or(Size::new(80, 24), |size| Size::new(size.ws_col, size.ws_row))
    }

    pub(crate) fn resize_program(&self, Size { width, height }: Size) {
        let size = Winsize { ws_row: height, ws_col: width, ws_xpixel: 0, ws_ypixel: 0 };
        let _ = tcsetwinsize(&self.pty, size);
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        restore();
    }
}
