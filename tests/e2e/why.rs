//! `tb why`, and the stacks behind it.

use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use crate::support::{FIXTURE_SOURCES, Scratch, on_each_backend, succeed};

on_each_backend!(
    c_gets_its_lines_without_frame_pointers,
    rust_gets_its_lines,
    a_stripped_program_gets_functions_or_offsets,
    a_saved_trace_keeps_the_lines,
    a_late_path_gets_a_line_too,
);

fn build(scratch: &Scratch, compiler: &str, source: &str) {
    for file in ["common.h", &format!("why/{source}")] {
        scratch.write(file, std::fs::read(format!("{FIXTURE_SOURCES}/{file}")).unwrap());
    }
    let line = format!("{compiler} -o app why/{source}");
    succeed(std::process::Command::new("sh").args(["-c", &line]).current_dir(scratch.root()));
}

const OPTIMISED_C: &str = "gcc -O2 -g -fomit-frame-pointer -pthread";

fn first_cause(scratch: &Scratch, what: &str) -> Value {
    let report = scratch.tb(&["why", "--json", what]).expect(0).stdout;
    serde_json::from_str::<Value>(&report).unwrap()["causes"][0].take()
}

/// Each `/* WHAT */` in the source must be on the line that `tb why WHAT` gives first.
fn lines_are_right(scratch: &Scratch, source: &str) {
    let (file, mut marks) = (format!("why/{source}"), 0);
    for (line, text) in (1..).zip(scratch.read(&file).lines()) {
        let Some((_, what)) = text.strip_suffix(" */").and_then(|it| it.split_once("; /* ")) else {
            continue;
        };
        let cause = first_cause(scratch, what);
        assert_eq!(
            (&cause["site"]["file"], &cause["site"]["line"]),
            (&file.clone().into(), &line.into()),
            "{what}: {cause:#}"
        );
        marks += 1;
    }
    assert!(marks >= 6);
    assert_eq!(first_cause(scratch, "net")["thread"], "fetcher");
}

fn c_gets_its_lines_without_frame_pointers(scratch: Scratch) {
    for options in ["", "-no-pie", "-static", "-O0 -fno-omit-frame-pointer"] {
        build(&scratch, &format!("{OPTIMISED_C} {options}"), "sites.c");
        scratch.learn(&["./app"]);
        lines_are_right(&scratch, "sites.c");
    }
    let text = scratch.tb(&["why", "--all", ":9"]).expect(0).stdout;
    assert_eq!(
        text.lines().collect::<Vec<_>>(),
        [
            "$CWD/app",
            "  thread fetcher",
            "    connect udp socket 127.0.0.1:9  (1 call)",
            "      at why/sites.c:7 in dial",
            "      from why/sites.c:13 in fetch",
        ]
    );
}

fn rust_gets_its_lines(scratch: Scratch) {
    for options in ["", "-O"] {
        build(&scratch, &format!("rustc -g {options}"), "sites.rs");
        scratch.learn(&["./app"]);
        lines_are_right(&scratch, "sites.rs");
    }
}

fn a_stripped_program_gets_functions_or_offsets(scratch: Scratch) {
    build(&scratch, "gcc -O2 -pthread", "sites.c");
    scratch.learn(&["./app"]);
    assert!(scratch.tb(&["why", "net"]).stdout.contains("at fetch in app\n"));
    build(&scratch, "gcc -O2 -s -pthread", "sites.c");
    scratch.learn(&["./app"]);
    assert!(scratch.tb(&["why", "net"]).stdout.contains("at app+0x"));
}

fn a_saved_trace_keeps_the_lines(scratch: Scratch) {
    build(&scratch, OPTIMISED_C, "sites.c");
    scratch.learn_with(&["--save-trace", "run.trace"], &["./app"]);
    for file in ["app", "tb.toml", "tb.why.json"] {
        std::fs::remove_file(scratch.path(file)).unwrap();
    }
    scratch.tb(&["learn", "--from", "run.trace"]).expect(0);
    lines_are_right(&scratch, "sites.c");
}

fn a_late_path_gets_a_line_too(scratch: Scratch) {
    let source = r#"#include "common.h"
        int main(void) {
            for (int index = 0; index < 3000; index++) {
                char name[32];
                sprintf(name, "absent-%d", index);
                CHECK(open(name, O_RDONLY) == -1);
            }
            sleep(2);
            CHECK(open("input.txt", O_RDONLY) != -1);
        }"#;
    build(&scratch, OPTIMISED_C, "sites.c");
    scratch.write("late.c", source);
    succeed(&mut scratch.command(&["gcc", "-O2", "-g", "-o", "app", "late.c"]));
    scratch.learn(&["./app"]);
    assert_eq!(first_cause(&scratch, "input.txt")["site"]["line"], 9);
    assert!(scratch.read("tb.why.json").len() < 200_000);
}

#[test]
fn what_has_no_cause_is_still_answered() {
    let scratch = Scratch::new();
    scratch.tb(&["why", "net"]).expect(2).says("tb learn");
    scratch.learn(&["cat", "input.txt"]);
    let answer = |what| scratch.tb(&["why", what]).expect(0).stdout;
    assert_eq!(answer("net"), "Nothing in tb.toml needed net.\n");
    assert!(answer("restart_syscall").starts_with("restart_syscall is implied: "));
    assert!(answer("/etc/ld.so.cache").contains("the loader"));
    assert!(answer(".").contains("$CWD/input.txt") && answer("CAP_FSTAT").contains("thread main"));
    scratch.tb(&["why", "rpth"]).expect(2).says("did you mean `rpath`?");

    let mode = scratch.path("tb.why.json").metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    scratch.write("tb.why.json", "{");
    scratch.tb(&["why", "net"]).expect(2).says("is damaged");
    scratch.try_learn(&["--", "true"]).expect(0);
    assert!(answer("input.txt").contains("has read $CWD/input.txt, and no cause of that is kept"));
}

#[test]
fn runs_add_to_the_evidence_and_names_stay_text() {
    let scratch = Scratch::new();
    scratch.write("a\x1b[2Jb", "");
    scratch.learn(&["cat", "input.txt"]);
    scratch.try_learn(&["--", "cat", "a\x1b[2Jb"]).expect(0);
    let text = scratch.tb(&["why", "--all", "rpath"]).stdout;
    assert!(text.contains("$CWD/input.txt") && text.contains(r"$CWD/a\x1b[2Jb"), "{text}");
}

#[test]
fn a_c_name_is_not_demangled_and_a_port_is_no_file() {
    let scratch = Scratch::rootless();
    let source = "#include <fcntl.h>\nvoid f(void) { creat(\"made\", 0600); }\nint main() { f(); }";
    scratch.write("app.c", source);
    succeed(&mut scratch.command(&["gcc", "-g", "-o", "app", "app.c"]));
    scratch.learn(&["./app"]);
    assert_eq!(first_cause(&scratch, "wpath")["site"]["function"], "f");
    let why = |what| scratch.tb(&["why", what]).expect(0).stdout;
    assert_eq!(why(":5432"), "Nothing in tb.toml needed :5432.\n");
    assert!(why("./other").contains("has create $CWD/*, but for creat"));
}
