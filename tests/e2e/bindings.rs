//! The Threadbox libraries, called as their users call them, by a user without privileges.

use std::{fs, process::Command, sync::LazyLock};

use crate::support::{FIXTURE_SOURCES, Ran, Scratch, UNPRIVILEGED, run, succeed};

/// What [`Ran`] has for a process that a signal ended.
pub(crate) const KILLED: i32 = -1;

pub(crate) fn built(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| {
        panic!("`cargo xtask test` builds or installs this, and sets {variable}")
    })
}

/// The words that run a script of `fixtures/studies`, once it is where any user can reach it.
pub(crate) fn python(scratch: &Scratch, script: &str) -> Vec<String> {
    // A script imports from its own directory.
    succeed(&mut scratch.command(&["cp", "-R", &built("TB_PYTHON_PACKAGES"), "app"]));
    let source = format!("{FIXTURE_SOURCES}/studies/{script}");
    succeed(&mut scratch.command(&["cp", &source, "app/main.py"]));
    ["/usr/bin/python3", "-B", "app/main.py"].map(String::from).into()
}

/// Likewise for a class.
pub(crate) fn java(scratch: &Scratch, class: &str) -> Vec<String> {
    let jar = scratch.share(&built("TB_JAR"));
    let source = format!("{FIXTURE_SOURCES}/studies/{class}.java");
    succeed(&mut scratch.command(&["javac", "-cp", &jar, "-d", ".", &source]));
    let name = class.rsplit('/').next().unwrap();
    // A JVM that is killed would leave its performance data behind.
    ["java", "-XX:-UsePerfData", "-cp", &format!("{jar}:."), name].map(String::from).into()
}

/// Builds `source` into a program that depends on the crate, and returns its path.
pub(crate) fn build_rust(name: &str, source: &str) -> String {
    let (root, temporary) = (env!("CARGO_MANIFEST_DIR"), env!("CARGO_TARGET_TMPDIR"));
    let package = format!("{temporary}/dependents/{name}");
    fs::create_dir_all(format!("{package}/src")).unwrap();
    let manifest = format!(
        "[workspace]\n[package]\nname = '{name}'\nedition = '2024'\n\
         [dependencies]\nthreadbox.path = '{root}/bindings/rust'\n[profile.dev]\ndebug = false\n"
    );
    fs::write(format!("{package}/Cargo.toml"), manifest).unwrap();
    fs::copy(format!("{root}/Cargo.lock"), format!("{package}/Cargo.lock")).unwrap();
    fs::write(format!("{package}/src/main.rs"), source).unwrap();
    let target = format!("{temporary}/dependents/target");
    let build = ["build", "--quiet", "--target-dir", &target];
    succeed(Command::new(env!("CARGO")).args(build).current_dir(package));
    format!("{target}/debug/{name}")
}

fn rust(scratch: &Scratch) -> Vec<String> {
    static BUILT: LazyLock<String> = LazyLock::new(|| {
        build_rust("calls", include_str!("../../fixtures/studies/bindings/calls.rs"))
    });
    vec![scratch.share(&BUILT)]
}

pub(crate) fn unprivileged(scratch: &Scratch, program: &[String], arguments: &[&str]) -> Command {
    let mut command = scratch.command(&UNPRIVILEGED);
    command.args(program).args(arguments);
    command
}

fn keeps_to_its_promises(scratch: &Scratch, program: &[String]) {
    let declare = |promises, mode| run(&mut unprivileged(scratch, program, &[promises, mode]));
    let take_copy = || {
        assert_eq!(scratch.read("copy.txt"), scratch.read("input.txt"));
        fs::remove_file(scratch.path("copy.txt")).unwrap();
    };
    for (allowed, denied, mechanism) in [
        ("rpath wpath", "rpath", "seccomp\n"),
        ("rpath wpath threading", "rpath threading", "seccomp+supervisor\n"),
    ] {
        assert_eq!(declare(allowed, "enforce").expect(0).stdout, mechanism);
        take_copy();
        declare(denied, "enforce")
            .expect(KILLED)
            .says("has declared its promises already")
            .says("threadbox: killed: thread \"worker\" lacks wpath for openat\n");
        assert!(!scratch.path("copy.txt").exists());
    }
    declare("", "enforce").expect(KILLED).says("thread \"worker\" lacks rpath for openat\n");
    declare("", "complain").expect(0).says("complain: thread \"worker\" used wpath for openat\n");
    take_copy();
    declare("rpath wpth", "enforce").expect(1).says("invalid: ").says("wpth");
    assert!(!scratch.path("copy.txt").exists());
}

#[test]
fn python_keeps_to_its_promises() {
    let scratch = Scratch::new();
    keeps_to_its_promises(&scratch, &python(&scratch, "bindings/calls.py"));
}

#[test]
fn java_keeps_to_its_promises() {
    let scratch = Scratch::new();
    keeps_to_its_promises(&scratch, &java(&scratch, "bindings/Calls"));
}

#[test]
fn rust_keeps_to_its_promises() {
    let scratch = Scratch::new();
    keeps_to_its_promises(&scratch, &rust(&scratch));
}

#[test]
fn a_rust_closure_is_sandboxed_and_its_caller_is_not() {
    let scratch = Scratch::new();
    let program = rust(&scratch);
    let call = |promises| run(&mut unprivileged(&scratch, &program, &[promises, "closure"]));
    call("").expect(KILLED).says("thread \"reader\" lacks rpath for openat\n");
    call("rpth").expect(1).says("rpth");
    assert!(!scratch.path("copy.txt").exists());
    call("rpath").expect(0);
    assert_eq!(scratch.read("copy.txt"), scratch.read("input.txt"));
}

#[test]
fn a_decorated_python_function_is_called_like_any_other() {
    let scratch = Scratch::new();
    let ran = run(&mut unprivileged(&scratch, &python(&scratch, "bindings/decorator.py"), &[]))
        .expect(KILLED)
        .says("thread \"reader\" lacks rpath for openat\n");
    insta::assert_snapshot!("decorator", ran.stdout);
}

#[test]
fn exported_calls_read_well_and_run() {
    let scratch = Scratch::new();
    fs::copy(format!("{FIXTURE_SOURCES}/policies/version-1.toml"), scratch.path("tb.toml"))
        .unwrap();
    // What comes before the calls, and the last call: a thread can make only one.
    let export = |language: &str| {
        let Ran { stdout, .. } = scratch.tb(&["export", "threadbox", "--lang", language]).expect(0);
        insta::assert_snapshot!(format!("threadbox_{language}"), stdout);
        let (preamble, calls) = stdout.split_once("\n\n").unwrap();
        (preamble.to_owned(), calls.lines().last().unwrap().to_owned())
    };
    let shell = |script: &str| succeed(&mut scratch.command(&["sh", "-c", script])).stdout;

    let (preamble, call) = export("c");
    let body = format!("{call}\nputs(threadbox_mechanism());");
    let headers = "#include <stdio.h>";
    scratch.write("main.c", format!("{preamble}\n{headers}\nint main(void) {{ {body} }}"));
    let (root, library) = (env!("CARGO_MANIFEST_DIR"), built("TB_C_LIBRARY"));
    let flags = format!("-I'{root}/bindings/c/include' -L'{library}' -Wl,-rpath,'{library}'");
    let script = format!("gcc -Wall -Werror {flags} main.c -lthreadbox && ./a.out");
    assert_eq!(shell(&script), "seccomp\n");

    let (preamble, call) = export("python");
    scratch.write("main.py", format!("{preamble}\nprint({call})"));
    let script =
        format!("PYTHONPATH='{}' /usr/bin/python3 -B main.py", built("TB_PYTHON_PACKAGES"));
    assert_eq!(shell(&script), "seccomp\n");

    let (preamble, call) = export("java");
    let main = format!(
        "public static void main(String[] a) {{ String m = {call} System.out.println(m); }}"
    );
    scratch.write("Main.java", format!("{preamble}\nclass Main {{ {main} }}"));
    let script = format!(
        "javac -cp '{0}' Main.java && java -XX:-UsePerfData -cp '{0}:.' Main",
        built("TB_JAR")
    );
    assert_eq!(shell(&script), "seccomp\n");

    let (preamble, call) = export("rust");
    let body = format!("let mechanism = {call} println!(\"{{mechanism:?}}\"); Ok(())");
    let source = format!("{preamble}\nfn main() -> Result<(), threadbox::Error> {{ {body} }}");
    assert_eq!(succeed(&mut Command::new(build_rust("exported", &source))).stdout, "Seccomp\n");
}
