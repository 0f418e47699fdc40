//! The screens, from made-up events and through the keys that a user would press.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use ratatui::{Terminal, backend::TestBackend, layout::Size, style::Color};
use tb_learn::Observations;
use tb_policy::{
    Policy, Syscall, Variables,
    event::*,
    evidence::{Frame, Source, Stack},
};

use crate::{
    Input, Model, Setup,
    app::{App, Effect},
    draw,
};

#[derive(Default)]
struct Run(Vec<Event>, u32);

impl Run {
    fn start(&mut self, origin: Origin) -> ThreadId {
        let thread = ThreadId(self.1);
        self.1 += 1;
        self.0.push(Event::Started { thread, origin });
        thread
    }

    fn named(&mut self, name: &str) -> ThreadId {
        let thread = self.start(Origin::Thread(ThreadId(0)));
        self.0.push(Event::Named { thread, name: name.into() });
        thread
    }

    fn does(&mut self, thread: ThreadId, operation: Operation, count: u64, line: u32) {
        let (operation, first) = (SharedOperation::from(operation), self.0.len() as u64);
        let tally = Tally { count, first, last: first };
        self.0.push(Event::Performed {
            thread,
            phase: Phase::Program,
            operation: operation.clone(),
            tally,
        });
        let source = Some(Source { file: "src/app.c".into(), line });
        let frame = Frame {
            module: "app".into(),
            offset: 0,
            function: Some("serve".into()),
            source,
            is_own: true,
        };
        self.0.push(Event::Located { thread, operation, stack: Stack(vec![frame].into()) });
    }
}

fn call(name: &str, values: [i32; 3]) -> Operation {
    let bare = Operation::bare(Syscall::named(name), Outcome::Succeeded);
    Operation { values: values.map(|value| value as u32), ..bare }
}

fn open(path: &str, flags: i32) -> Operation {
    Operation { targets: vec![Target::Path(path.into(), None)], ..call("openat", [flags, 0, 0]) }
}

fn socket() -> Operation {
    call("socket", [libc::AF_INET, libc::SOCK_STREAM, 0])
}

/// A server, whose parser goes beyond its job if it `strays`.
fn server(strays: bool) -> Run {
    let mut run = Run::default();
    run.0.push(Event::Began(Variables {
        home: Some("/home/ada".into()),
        cwd: Some("/srv/app".into()),
    }));
    let main = run.start(Origin::Launch("/srv/app/app".into()));
    run.does(main, open("/etc/app.conf", 0), 1, 10);
    run.does(main, call("clone", [libc::CLONE_THREAD, 0, 0]), 6, 14);
    for index in 0..4 {
        let worker = run.named(&format!("worker-{index}"));
        run.does(worker, socket(), 30_000, 31);
        run.0.extend((index == 3).then_some(Event::Ended { thread: worker }));
    }
    let (logger, parser) = (run.named("logger"), run.named("parser"));
    run.0.push(Event::Ended { thread: logger });
    run.does(parser, open("/srv/app/in/a.xml", 0), 12, 52);
    let file = Descriptor { stream: None, object: Object::File("/srv/app/in/a.xml".into()) };
    run.does(
        parser,
        Operation { targets: vec![Target::Descriptor(file)], ..call("read", [0; 3]) },
        90,
        53,
    );
    if strays {
        run.does(parser, open("/srv/app/secrets/db/key", 0), 2, 60);
        run.does(parser, socket(), 1, 61);
    } else {
        run.does(logger, open("/srv/app/log", libc::O_WRONLY), 1, 40);
    }
    run
}

fn learned(run: Run) -> Policy {
    let mut observations = Observations::default();
    run.0.into_iter().for_each(|event| observations.add(event));
    observations.learn().policy
}

struct Bench {
    model: Model,
    app: App,
    terminal: Terminal<TestBackend>,
    saved: Arc<Mutex<Policy>>,
    typed: Vec<u8>,
    now: Instant,
}

impl Bench {
    fn new(size: (u16, u16), policy: Option<Policy>, run: Run, is_trace: bool) -> Self {
        let saved = Arc::new(Mutex::new(policy.clone().unwrap_or_default()));
        let file = saved.clone();
        let save = Box::new(move |addition: &Policy, _: &_| {
            file.lock().unwrap().extend(addition.clone());
            Ok(file.lock().unwrap().clone())
        });
        let model = Model::new(Setup {
            policy,
            is_enforced: false,
            trace: is_trace.then(|| run.0.clone()),
            save,
        });
        let mut app = App::new("./app".into(), "tb.toml".into(), !is_trace);
        app.resize(Size::new(size.0, size.1));
        app.program_wrote(b"listening\r\n\x1b]0;title\x07\x1b[31mready\x1b[m\r\n");
        let terminal = Terminal::new(TestBackend::new(size.0, size.1)).unwrap();
        let mut bench =
            Self { model, app, terminal, saved, typed: Vec::new(), now: Instant::now() };
        bench.feed(if is_trace { Vec::new() } else { run.0 });
        bench
    }

    fn straying(size: (u16, u16)) -> Self {
        Self::new(size, Some(learned(server(false))), server(true), false)
    }

    fn feed(&mut self, events: Vec<Event>) {
        events.into_iter().for_each(|event| _ = self.model.take(Input::Event(event)));
        self.app.show(self.model.snapshot(self.now).into());
        self.terminal.draw(|frame| draw::screen(frame, &mut self.app)).unwrap();
    }

    /// Keys are apart by spaces.
    fn press(&mut self, keys: &str) -> String {
        for key in keys.split_terminator(' ') {
            self.app.read(key.as_bytes());
            for effect in std::mem::take(&mut self.app.effects) {
                match effect {
                    Effect::Command(command) => self.model.carry_out(command),
                    Effect::Type(bytes) => self.typed.extend(bytes),
                }
            }
            self.feed(Vec::new());
        }
        self.terminal.backend().to_string()
    }

    fn click_on(&mut self, words: &str) -> String {
        let screen = self.press("");
        let (row, line) = (1..).zip(screen.lines()).find(|(_, line)| line.contains(words)).unwrap();
        let column = line[..line.find(words).unwrap()].chars().count();
        self.press(&format!("\x1b[<0;{column};{row}M"))
    }
}

const SMALL: (u16, u16) = (80, 24);

#[test]
fn screens() {
    insta::assert_snapshot!("large", Bench::straying((200, 60)).press(""));
    for (name, keys) in [
        ("small", ""),
        ("descriptors", "2"),
        ("policy", "3"),
        ("program", "i"),
        ("violations_only", "v"),
        ("search", "/ c o n f"),
        ("widen", "\t j w j"),
        ("leaving", "a q"),
        ("help", "?"),
    ] {
        insta::assert_snapshot!(name, Bench::straying(SMALL).press(keys));
    }
    insta::assert_snapshot!("trace", Bench::new(SMALL, None, server(true), true).press("[ [ [ ["));
}

#[test]
fn decisions_can_be_undone_and_only_they_are_saved() {
    let mut bench = Bench::straying(SMALL);
    assert!(bench.press("a").contains("Violations 1") && bench.press("u").contains("Violations 2"));
    assert!(bench.press("\t j w j \r s").contains("Saved"));
    let saved = bench.saved.lock().unwrap().clone();
    let growth: Vec<_> =
        learned(server(false)).lacks(&saved)[0].grants.iter().map(ToString::to_string).collect();
    assert_eq!(growth, ["read $CWD/secrets/*"]);
    assert!(!bench.press("A q \x1b").contains("discard") && !bench.app.is_quitting);
    bench.press("q s");
    assert!(
        bench.app.is_quitting
            && bench.saved.lock().unwrap().lacks(&learned(server(true))).is_empty()
    );
}

#[test]
fn no_widening_takes_in_a_secret() {
    let mut run = server(false);
    run.does(ThreadId(0), open("/home/ada/notes", 0), 1, 1);
    let screen = Bench::new(SMALL, Some(learned(server(false))), run, false).press("w");
    assert!(screen.contains("holds secrets"), "{screen}");
}

#[test]
fn a_denial_is_not_allowed_by_a_key() {
    let mut policy = learned(server(false));
    policy.restrictions.deny.insert("read /etc".parse().unwrap(), "EACCES".parse().unwrap());
    let screen = Bench::new(SMALL, Some(policy), server(false), false).press("a");
    assert!(
        screen.contains("ruled out: deny") && screen.contains("edit deny in tb.toml"),
        "{screen}"
    );
}

#[test]
fn a_pause_holds_the_view_and_loses_nothing() {
    let (policy, mut run) = (learned(server(false)), server(false));
    let mut bench = Bench::new(SMALL, Some(policy), server(false), false);
    bench.press("p");
    let known = run.0.len();
    run.does(ThreadId(0), socket(), 1, 1);
    bench.feed(run.0.split_off(known));
    assert!(
        bench.press("").contains("None: tb.toml covers")
            && bench.press("p").contains("Violations 1")
    );
}

#[test]
fn activity_fades() {
    let mut bench = Bench::straying(SMALL);
    assert!(bench.press("").contains('▇'));
    bench.now += Duration::from_secs(60);
    assert!(!bench.press("x").contains('▇') && bench.model.advance().is_none());
}

#[test]
fn the_mouse_selects_scrolls_and_seeks() {
    let mut bench = Bench::straying(SMALL);
    assert!(bench.click_on("main").contains("/etc/app.conf"));
    assert!(bench.click_on("Policy").contains(r#"permissions("rpath threading", "main")"#));
    assert!(bench.press("\x1b[<65;9;5M").contains(r#"permissions("", "logger")"#));
    assert!(bench.click_on("allow").contains("1 unsaved"));

    let mut trace = Bench::new(SMALL, None, server(true), true);
    assert!(trace.click_on("━").contains("Nothing has happened yet"));
    trace.press("p");
    while trace.model.advance().is_some_and(|wait| wait < crate::activity::PERIOD) {}
    assert!(trace.press("x").contains("parser"));
}

#[test]
fn typed_bytes_reach_the_program_as_they_are() {
    let mut bench = Bench::straying(SMALL);
    bench.press("iq\x03é\x1b[A\x1d?");
    assert_eq!(bench.typed, "q\x03é\x1b[A".as_bytes());
    assert!(bench.press("").contains("Keys") && !bench.app.is_quitting);
}

#[test]
fn names_stay_text_and_no_size_or_key_breaks_the_screen() {
    let mut random = fastrand::Rng::with_seed(6);
    let keys = "j k g G \t \r \x1b / v p a A w u s ? 1 2 3 4 h l [ ] , 語 \x1b[6~ \x1b[<0;5;5M \x1b[<64;70;20M".split(' ');
    let keys: Vec<&str> = keys.collect();
    for round in 0..40 {
        let mut run = server(true);
        let thread = run.named("\x1b[2J語\u{202e}\n");
        run.does(thread, open(&format!("/srv/\x1b]0;x\x07/{}", "語".repeat(90)), 0), u64::MAX, 1);
        let size = (random.u16(50..170), random.u16(10..40));
        let mut bench = Bench::new(size, Some(learned(server(false))), run, round % 2 == 0);
        bench.app.has_colour = false;
        bench.terminal.clear().unwrap();
        for _ in 0..25 {
            bench.press(random.choice(&keys).unwrap());
            for cell in &bench.terminal.backend().buffer().content {
                assert!(!cell.symbol().contains(|it: char| it.is_control() || it == '\u{202e}'));
                assert_eq!((cell.fg, cell.bg), (Color::Reset, Color::Reset));
            }
        }
    }
}

/// The test runs itself again on a terminal, and panics there.
#[test]
fn a_panic_puts_the_terminal_back() {
    if std::env::var_os("TB_TEST_PANIC").is_some() {
        let _console = crate::Console::open().unwrap();
        std::thread::spawn(|| panic!("on purpose")).join().unwrap();
    }
    let pty = nix::pty::openpty(None, None).unwrap();
    let before = nix::sys::termios::tcgetattr(&pty.master).unwrap();
    let status = std::process::Command::new(std::env::current_exe().unwrap())
        .args(["a_panic_puts", "--nocapture"])
        .envs([("TB_TEST_PANIC", "1"), ("RUST_BACKTRACE", "0")])
        .stdout(pty.slave.try_clone().unwrap())
        .stderr(pty.slave)
        .status();
    assert_eq!(status.unwrap().code(), Some(125));
    assert_eq!(nix::sys::termios::tcgetattr(&pty.master).unwrap(), before);
    let mut output = Vec::new();
    // A terminal that nobody has open any more ends with an error.
    let _ = std::io::Read::read_to_end(&mut std::fs::File::from(pty.master), &mut output);
    let output = String::from_utf8_lossy(&output);
    assert!(output.split_once("\x1b[?1049l").unwrap().1.contains("on purpose"), "{output}");
}
