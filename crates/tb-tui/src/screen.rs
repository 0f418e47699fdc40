//! The loop that waits for keys, the program's output, snapshots and signals, and draws.

use std::{
    cell::RefCell,
    fs::File,
    io::{self, Read, Write},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use nix::sys::signal::{SigSet, Signal, Signal::*};
use ratatui::{Terminal, TerminalOptions, Viewport, backend::CrosstermBackend, layout::Rect};
use tokio::{
    io::unix::AsyncFd,
    signal::unix::{SignalKind, signal},
    sync::{
        mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
        watch,
    },
    time::sleep_until,
};

use crate::{
    Console, Input, Model, Snapshot,
    app::{App, Effect},
    console, draw,
    model::Command,
};

const FRAME: Duration = Duration::from_millis(16);
/// What a program is sent when the user quits, each a while after the last, until it has gone.
const ENDINGS: [Signal; 5] = [SIGTERM, SIGHUP, SIGTERM, SIGKILL, SIGTERM];
const PATIENCE: Duration = Duration::from_secs(1);
const TAKEN: [Signal; 5] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGWINCH];

/// Something that the program waits for. Dropping it gives no answer.
pub struct Question {
    pub asker: String,
    pub call: String,
    pub needs: Vec<String>,
    /// Each with its key.
    pub choices: Vec<(char, String)>,
    /// Takes the index of a choice.
    pub reply: mpsc::Sender<usize>,
}

pub type Questions = UnboundedSender<Question>;

pub struct Screen {
    questions: (Questions, UnboundedReceiver<Question>),
    console: Console,
    app: App,
}

/// A frame is gathered first, so that none is written once the terminal has been put back.
#[derive(Clone, Default)]
struct Gathered(std::rc::Rc<RefCell<Vec<u8>>>);

impl Write for Gathered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.borrow_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn watched(file: &File) -> io::Result<AsyncFd<File>> {
    // SAFETY: the file owns its descriptor, and nothing takes that from it.
    Ok(unsafe { AsyncFd::register(file.try_clone()?) }?)
}

fn has_input(file: &File) -> bool {
    use nix::poll::{PollFd, PollFlags, poll};
    poll(&mut [PollFd::new(std::os::fd::AsFd::as_fd(file), PollFlags::POLLIN)], 0u8) == Ok(1)
}

impl Screen {
    /// `subject` and `policy_name` are for the title. `has_program` means that tb launches one.
    pub fn new(console: Console, subject: String, policy_name: String, has_program: bool) -> Self {
        let mut app = App::new(subject, policy_name, has_program);
        app.has_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        app.resize(console.size());
        console.resize_program(app.program_size());
        Self { questions: unbounded_channel(), console, app }
    }

    pub fn questions(&self) -> Questions {
        self.questions.0.clone()
    }

    /// Shows the model until the user has quit and the source has ended, or until `abandoned`. It
    /// passes `stop` the signals that should end the source. Returns what the user last saw.
    ///
    /// The calling thread takes the signals that end a program, so all others must block them.
    pub fn run(
        mut self,
        mut model: Model,
        (commands, inputs): (mpsc::Sender<Input>, mpsc::Receiver<Input>),
        stop: impl Fn(Signal),
        abandoned: impl Fn() -> bool,
    ) -> io::Result<Arc<Snapshot>> {
        let (publish, snapshots) = watch::channel(Arc::<Snapshot>::default());
        std::thread::spawn(move || {
            model.run(&inputs, |model| {
                let again = model.advance();
                let snapshot = model.snapshot(Instant::now());
                publish.send_replace(snapshot.into());
                again.or(model.is_fading().then_some(crate::activity::PERIOD))
            });
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let shown = runtime.block_on(self.show(snapshots, &commands, &stop, abandoned));
        let _ = commands.send(Input::Command(Command::Quit));
        if shown.is_err() {
            for signal in ENDINGS.into_iter().chain([SIGTERM; 2]) {
                stop(signal);
                std::thread::sleep(PATIENCE / 10);
            }
        }
        shown
    }

    async fn show(
        &mut self,
        mut snapshots: watch::Receiver<Arc<Snapshot>>,
        commands: &mpsc::Sender<Input>,
        stop: &impl Fn(Signal),
        abandoned: impl Fn() -> bool,
    ) -> io::Result<Arc<Snapshot>> {
        let Self { console, app, questions: (_, questions) } = self;
        let [interrupt, terminate, hang_up, quit, resize] =
            TAKEN.map(|it| signal(SignalKind::from_raw(it as i32)));
        let (mut interrupt, mut terminate, mut hang_up, mut quit, mut resize) =
            (interrupt?, terminate?, hang_up?, quit?, resize?);
        SigSet::from_iter(TAKEN).thread_unblock()?;
        let (keys, output) = (watched(&console.terminal)?, watched(&console.pty)?);

        let frame = Gathered::default();
        let canvas = |size| {
            let viewport = Viewport::Fixed(Rect::from((<_>::default(), size)));
            Terminal::with_options(
                CrosstermBackend::new(frame.clone()),
                TerminalOptions { viewport },
            )
        };
        let mut terminal = canvas(console.size())?;
        let (mut buffer, mut typed, mut last_seen) = (vec![0; 16 << 10], Vec::new(), None);
        let (mut draw_at, mut drawn) = (Some(Instant::now()), Instant::now());
        let (mut endings, mut end_at, mut is_hung_up) = (ENDINGS.into_iter().cycle(), None, false);
        let far = || Instant::now() + Duration::from_secs(86_400);
        loop {
            let mut is_urgent = false;
            tokio::select! {
                biased;
                ready = keys.readable(), if !is_hung_up => {
                    // The terminal is shared with the shell, so it must stay blocking.
                    match has_input(&console.terminal).then(|| (&console.terminal).read(&mut buffer)) {
                        None => ready?.clear_ready(),
                        Some(Ok(length @ 1..)) => app.read(&buffer[..length]),
                        Some(_) => (is_hung_up, app.is_quitting) = (true, true),
                    }
                    is_urgent = true;
                }
                _ = async { tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {}, _ = hang_up.recv() => {}, _ = quit.recv() => {} } } => app.is_quitting = true,
                _ = resize.recv() => {
                    frame.0.borrow_mut().extend(b"\x1b[2J");
                    terminal = canvas(console.size())?;
                    app.resize(console.size());
                    console.resize_program(app.program_size());
                }
                () = sleep_until(end_at.unwrap_or_else(far).into()) => {
                    endings.next().into_iter().for_each(stop);
                    end_at = Some(Instant::now() + PATIENCE);
                }
                () = sleep_until(draw_at.unwrap_or_else(far).into()) => {
                    terminal.draw(|canvas| draw::screen(canvas, app))?;
                    // A terminal that has hung up is noticed when it is read.
                    let _ = console::while_open(|| (&console.terminal).write_all(&frame.0.take()));
                    (draw_at, drawn) = (None, Instant::now());
                    continue;
                }
                Some(question) = questions.recv() => app.ask(question),
                Ok(()) = snapshots.changed() => app.show(snapshots.borrow_and_update().clone()),
                ready = output.writable(), if !typed.is_empty() => {
                    if let Ok(written) = ready?.try_io(|pty| pty.get_ref().write(&typed)) {
                        typed.drain(..written.unwrap_or(typed.len()));
                    }
                }
                ready = output.readable() => {
                    if let Ok(length) = ready?.try_io(|pty| pty.get_ref().read(&mut buffer)) {
                        app.program_wrote(&buffer[..length?]);
                    }
                    // A flood of output must not keep the runtime from looking for keys.
                    tokio::task::yield_now().await;
                }
            }
            for effect in app.effects.drain(..) {
                match effect {
                    Effect::Command(command) => drop(commands.send(Input::Command(command))),
                    Effect::Type(bytes) => typed.extend(bytes),
                }
            }
            // What the program does about being told to end is tb's doing.
            last_seen = last_seen.or_else(|| app.is_quitting.then(|| app.snapshot.clone()));
            if abandoned() || (app.is_quitting && app.snapshot.ending.is_some()) {
                return Ok(last_seen.unwrap_or_default());
            }
            app.question.take_if(|_| app.is_quitting || app.snapshot.ending.is_some());
            end_at = end_at.or(app.is_quitting.then(Instant::now));
            let next = if is_urgent { Instant::now() } else { drawn + FRAME };
            draw_at = Some(draw_at.map_or(next, |due| due.min(next)));
        }
    }
}
