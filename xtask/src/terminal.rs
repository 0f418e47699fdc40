//! A terminal with nobody at it.

use std::{
    fs::File,
    io::{Read, Write},
    os::fd::AsFd,
    process::{Child, Command},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::{
    poll::{PollFd, PollFlags, poll},
    pty::{Winsize, openpty},
};

pub(crate) struct Terminal {
    pub(crate) child: Child,
    pub(crate) emulator: vt100::Parser,
    pty: File,
}

impl Terminal {
    pub(crate) fn start(command: impl Into<Command>, (width, height): (u16, u16)) -> Result<Self> {
        let pty =
            openpty(&Winsize { ws_row: height, ws_col: width, ws_xpixel: 0, ws_ypixel: 0 }, None)?;
        let mut command = command.into();
        command.env("TERM", "xterm").env_remove("NO_COLOR");
        let child = command
            .stdin(pty.slave.try_clone()?)
            .stdout(pty.slave.try_clone()?)
            .stderr(pty.slave)
            .spawn()?;
        Ok(Self { child, emulator: vt100::Parser::new(height, width, 0), pty: pty.master.into() })
    }

    pub(crate) fn press(&mut self, keys: &str) -> Result<()> {
        Ok(self.pty.write_all(keys.as_bytes())?)
    }

    /// Takes in output until the screen `is_ready`, and says how long that took.
    pub(crate) fn until(&mut self, mut is_ready: impl FnMut(&str) -> bool) -> Result<Duration> {
        let (began, mut bytes) = (Instant::now(), [0; 1 << 16]);
        loop {
            let screen = self.emulator.screen().contents();
            if is_ready(&screen) {
                return Ok(began.elapsed());
            }
            ensure!(began.elapsed() < Duration::from_secs(120), "the screen stays so:\n{screen}");
            if poll(&mut [PollFd::new(self.pty.as_fd(), PollFlags::POLLIN)], 20u8)? > 0 {
                let length = self.pty.read(&mut bytes)?;
                self.emulator.process(&bytes[..length]);
            }
        }
    }

    pub(crate) fn wait(&mut self, time: Duration) -> Result<()> {
        let began = Instant::now();
        self.until(|_| began.elapsed() >= time).map(drop)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = nix::sys::signal::kill(
            nix::unistd::Pid::from_raw(self.child.id() as i32),
            nix::sys::signal::SIGTERM,
        );
        // It ends with an error, when nobody has the other side open any more.
        let _ = (self.pty.read_to_end(&mut Vec::new()), self.child.wait());
    }
}
