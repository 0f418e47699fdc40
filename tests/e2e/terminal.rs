//! Two ways to sit in front of a program: a bare pty, and tmux.

use std::{
    fs::File,
    io::{Read, Write},
    os::fd::OwnedFd,
    process::Child,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use nix::sys::termios::{Termios, tcgetattr};
use rustix::{
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{Winsize, tcsetwinsize},
};

use crate::support::{Scratch, succeed, wait_until};

pub(crate) struct Ends {
    pub(crate) master: OwnedFd,
    pub(crate) slave: OwnedFd,
}

/// A terminal of 80 by 24. Unlike `openpty`'s, it never reaches the children of other tests.
pub(crate) fn open_terminal() -> Ends {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags).unwrap();
    unlockpt(&master).unwrap();
    tcsetwinsize(&master, Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    Ends { slave: ioctl_tiocgptpeer(&master, flags).unwrap(), master }
}

pub(crate) trait Terminal {
    fn screen(&self) -> String;

    /// Waits for a line that has all of `words`, and returns the screen.
    #[track_caller]
    fn shows(&self, words: &[&str]) -> String {
        let began = Instant::now();
        loop {
            let screen = self.screen();
            if screen.lines().any(|line| words.iter().all(|word| line.contains(word))) {
                return screen;
            }
            assert!(began.elapsed() < Duration::from_secs(60), "no line has {words:?}:\n{screen}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

pub(crate) struct Pty {
    pub(crate) child: Child,
    keyboard: File,
    settings: Termios,
    pub(crate) output: Arc<Mutex<Vec<u8>>>,
}

impl Pty {
    pub(crate) fn start(scratch: &Scratch, words: &[&str]) -> Self {
        let pty = open_terminal();
        let (settings, end) = (tcgetattr(&pty.master).unwrap(), || pty.slave.try_clone().unwrap());
        let mut command = scratch.command(&[&["setsid", "--wait", "--ctty"], words].concat());
        let child =
            command.env("TERM", "xterm").stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
        let (keyboard, output) = (File::from(pty.master), Arc::<Mutex<Vec<u8>>>::default());
        let (mut display, written) = (keyboard.try_clone().unwrap(), output.clone());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(length @ 1..) = display.read(&mut bytes) {
                written.lock().unwrap().extend(&bytes[..length]);
            }
        });
        Self { child, keyboard, settings, output }
    }

    pub(crate) fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    fn emulated(&self) -> vt100::Screen {
        let mut parser = vt100::Parser::new(24, 80, 0);
        parser.process(&self.output.lock().unwrap());
        parser.screen().clone()
    }

    /// Waits for the program's status, and checks that it has left the terminal as it found it.
    #[track_caller]
    pub(crate) fn finish(&mut self) -> i32 {
        wait_until("tb has exited", || self.child.try_wait().unwrap().is_some());
        assert_eq!(tcgetattr(&self.keyboard).unwrap(), self.settings);
        wait_until("the screen is put back", || {
            let screen = self.emulated();
            let has_mouse = screen.mouse_protocol_mode() != vt100::MouseProtocolMode::None;
            !(screen.alternate_screen() || screen.hide_cursor() || has_mouse)
        });
        self.child.wait().unwrap().code().unwrap_or(-1)
    }
}

impl Terminal for Pty {
    fn screen(&self) -> String {
        self.emulated().rows(0, 80).map(|row| row + "\n").collect()
    }
}

impl Drop for Pty {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

/// A server of the test's own, with one large window.
pub(crate) struct Tmux<'a>(&'a Scratch, String);

impl<'a> Tmux<'a> {
    fn run(&self, words: &[&str]) -> String {
        let tmux = ["tmux", "-u", "-f", "/dev/null", "-S", &self.1];
        succeed(self.0.command(&[&tmux, words].concat()).env("LANG", "C.UTF-8")).stdout
    }

    /// When the command has exited, the window says `it gave` and the status.
    pub(crate) fn start(scratch: &'a Scratch, words: &[&str]) -> Self {
        // A server that is on its way out would answer at the same socket.
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let tmux = Self(scratch, format!("tmux-{}.socket", STARTED.fetch_add(1, Relaxed)));
        let script = r#"unset LANG; "$@"; echo "it gave $?"; read line"#;
        tmux.run(
            &[&["new", "-d", "-x", "200", "-y", "60", "sh", "-c", script, "sh"], words].concat(),
        );
        tmux
    }

    pub(crate) fn press(&self, keys: &[&str]) {
        self.run(&[&["send-keys"], keys].concat());
    }
}

impl Terminal for Tmux<'_> {
    fn screen(&self) -> String {
        self.run(&["capture-pane", "-p"])
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        let _ = self.0.command(&["tmux", "-S", &self.1, "kill-server"]).output();
    }
}
