//! Runs tb in a scratch directory, and reads what it learned.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    sync::LazyLock,
    time::{Duration, Instant},
};

use serde::Deserialize;

pub(crate) const TB: &str = env!("CARGO_BIN_EXE_tb");
pub(crate) const FIXTURE_SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures");

/// The path of a built sample program.
pub(crate) fn fixture(name: &str) -> String {
    static BUILT: LazyLock<String> = LazyLock::new(|| {
        let out = concat!(env!("CARGO_TARGET_TMPDIR"), "/fixtures");
        succeed(Command::new("make").args([
            "--silent",
            "-C",
            FIXTURE_SOURCES,
            &format!("OUT={out}"),
        ]));
        out.to_owned()
    });
    format!("{}/{name}", *BUILT)
}

pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl From<Output> for Ran {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        let [stdout, stderr] =
            [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { code: status.code().unwrap_or(-1), stdout, stderr }
    }
}

impl Ran {
    #[track_caller]
    pub(crate) fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, code, "stdout: {}\nstderr: {}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub(crate) fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "`{text}` is not in:\n{}", self.stderr);
        self
    }
}

pub(crate) fn run(command: &mut Command) -> Ran {
    command.output().unwrap_or_else(|error| panic!("{command:?}: {error}")).into()
}

#[track_caller]
pub(crate) fn succeed(command: &mut Command) -> Ran {
    run(command).expect(0)
}

#[track_caller]
pub(crate) fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(60), "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Put before a command, this runs it as a user without privileges.
pub(crate) const UNPRIVILEGED: [&str; 4] = ["setpriv", "--reuid=1", "--regid=1", "--init-groups"];

/// A directory that anybody may use, holding `input.txt`, and the back end to record with there.
pub(crate) struct Scratch(tempfile::TempDir, pub(crate) &'static str);

/// Defines a test for each back end, from functions that take a [`Scratch`].
macro_rules! on_each_backend {
    ($($test:ident),* $(,)?) => {
        mod ebpf {
            $(#[test] fn $test() { super::$test($crate::support::Scratch::new()) })*
        }
        mod rootless {
            $(#[test] fn $test() { super::$test($crate::support::Scratch::rootless()) })*
        }
    };
}
pub(crate) use on_each_backend;

impl Scratch {
    pub(crate) fn new() -> Self {
        let scratch = Self(tempfile::tempdir().unwrap(), "ebpf");
        fs::set_permissions(scratch.root(), fs::Permissions::from_mode(0o777)).unwrap();
        scratch.write("input.txt", "pear\napple\n");
        scratch
    }

    pub(crate) fn rootless() -> Self {
        Self(Self::new().0, "rootless")
    }

    /// A copy of a program that any user can reach.
    pub(crate) fn share(&self, program: &str) -> String {
        let copy = self.path(program.rsplit('/').next().unwrap()).display().to_string();
        // Another test's fork could hold the copy open for writing, were it made in this process.
        succeed(Command::new("cp").args([program, &copy]));
        copy
    }

    /// The words that start `tb learn` with this back end.
    pub(crate) fn learner(&self) -> [&'static str; 4] {
        [TB, "learn", "--backend", self.1]
    }

    pub(crate) fn try_learn(&self, arguments: &[&str]) -> Ran {
        run(self.command(&self.learner()).args(arguments))
    }

    pub(crate) fn root(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// A command with nothing of the test's environment but PATH.
    pub(crate) fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(self.root()).stdin(Stdio::null()).env_clear();
        command.env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", self.path("home"));
        command
    }

    pub(crate) fn tb(&self, arguments: &[&str]) -> Ran {
        run(self.command(&[TB]).args(arguments))
    }

    /// Learns a command that succeeds, afresh.
    #[track_caller]
    pub(crate) fn learn(&self, command: &[&str]) -> Report {
        self.learn_with(&[], command)
    }

    #[track_caller]
    pub(crate) fn learn_with(&self, options: &[&str], command: &[&str]) -> Report {
        self.try_learn(&[&["--replace"], options, &["--"], command].concat()).expect(0);
        self.report("tb.toml")
    }

    #[track_caller]
    pub(crate) fn report(&self, policy: &str) -> Report {
        serde_json::from_str(&self.tb(&["show", "--json", "-p", policy]).expect(0).stdout).unwrap()
    }
}

/// The fields of `tb show --json` that programs rely on.
#[derive(Debug, Deserialize, PartialEq)]
pub(crate) struct Report {
    pub(crate) complete: bool,
    pub(crate) programs: Vec<Program>,
}

#[derive(Debug, Deserialize, PartialEq)]
pub(crate) struct Program {
    pub(crate) path: String,
    pub(crate) start_up_seen: bool,
    pub(crate) syscalls: BTreeSet<String>,
    pub(crate) implied_syscalls: BTreeSet<String>,
    pub(crate) pledge: Vec<String>,
    pub(crate) pledge_after_start_up: Vec<String>,
    pub(crate) network: Vec<String>,
    pub(crate) paths: Vec<PathEntry>,
    pub(crate) descriptors: Vec<Descriptor>,
    pub(crate) threads: Vec<Thread>,
}

#[derive(Debug, Deserialize, PartialEq)]
pub(crate) struct PathEntry {
    pub(crate) path: String,
    pub(crate) access: Vec<String>,
}

#[derive(Debug, Deserialize, PartialEq)]
pub(crate) struct Descriptor {
    pub(crate) name: String,
    pub(crate) rights: Vec<String>,
}

#[derive(Debug, Deserialize, PartialEq)]
pub(crate) struct Thread {
    pub(crate) name: String,
    pub(crate) threadbox: Vec<String>,
    pub(crate) syscalls: BTreeSet<String>,
}

impl Report {
    pub(crate) fn launched(&self) -> &Program {
        &self.programs[0]
    }

    #[track_caller]
    pub(crate) fn program(&self, name: &str) -> &Program {
        let found =
            self.programs.iter().find(|program| program.path.ends_with(&format!("/{name}")));
        found.unwrap_or_else(|| panic!("no program {name} in {self:#?}"))
    }
}

impl Program {
    #[track_caller]
    pub(crate) fn thread(&self, name: &str) -> &Thread {
        let found = self.threads.iter().find(|thread| thread.name == name);
        found.unwrap_or_else(|| panic!("no thread {name} in {:#?}", self.threads))
    }

    /// Each thread as `name: promises`.
    pub(crate) fn promises(&self) -> Vec<String> {
        let row = |thread: &Thread| format!("{}: {}", thread.name, thread.threadbox.join(" "));
        self.threads.iter().map(|thread| row(thread).trim_end().to_owned()).collect()
    }

    /// The access that is listed for exactly this pattern.
    pub(crate) fn access(&self, path: &str) -> String {
        let found = self.paths.iter().find(|entry| entry.path == path);
        found.map_or(String::new(), |entry| entry.access.join(" "))
    }

    pub(crate) fn rights(&self, descriptor: &str) -> String {
        let found = self.descriptors.iter().find(|entry| entry.name == descriptor);
        found.map_or(String::new(), |entry| entry.rights.join(" "))
    }
}
