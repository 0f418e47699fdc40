//! `tb export --into`: learn, write into source, build, and run enforced.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use crate::{
    bindings::{KILLED, build_rust, built},
    support::{Ran, Scratch, run, succeed},
};

/// What each program declares at first.
const WIDE: &str = "rpath wpath net";
const POLICY: &str = include_str!("../../fixtures/policies/version-1.toml");

/// That beside cargo needs nothing from the environment.
fn rustc() -> String {
    std::path::Path::new(env!("CARGO")).with_file_name("rustc").display().to_string()
}

fn shell(scratch: &Scratch, script: &str) -> Ran {
    run(&mut scratch.command(&["sh", "-c", script]))
}

/// The program reads a file under an awkward label, and with an argument writes one too. `build`
/// returns the command that runs it.
fn narrows(file: &str, source: &str, build: impl Fn(&Scratch) -> String) {
    let scratch = Scratch::new();
    scratch.write(file, source);
    scratch.learn(&["sh", "-c", &build(&scratch)]);
    let export =
        |more: &[&str]| scratch.tb(&[&["export", "threadbox", "--into", file], more].concat());
    export(&["--check"]).expect(1).reports(&format!("--- {file}"));
    assert_eq!(scratch.read(file), source);
    export(&[]).expect(0).says("the label \"unused\" was never seen running");
    assert_eq!(scratch.read(file), source.replacen(WIDE, "rpath", 1));
    export(&[]).expect(0).says("nothing to update");
    export(&["--check"]).expect(0);

    let command = build(&scratch);
    shell(&scratch, &command).expect(0);
    shell(&scratch, &format!("exec {command} out.txt")).expect(KILLED).says("lacks wpath");
}

#[test]
fn c_is_narrowed() {
    let source = r#"#include <stdio.h>
#include <threadbox.h>
int main(int count, char **words) {
	if (permissions(/* all */ "rpath wpath net",
	                "a\"\n*/" "\377", 0)) return 1;
	if (count > 9) permissions("net", "unused", 0);
	/* permissions("net", "a\"\n*\x2f\377", 0); */
	return !fopen("input.txt", "r") || (count > 1 && !fopen(words[1], "w"));
}"#;
    narrows("main.c", &source.replace('\n', "\r\n"), |scratch| {
        let (root, library) = (env!("CARGO_MANIFEST_DIR"), built("TB_C_LIBRARY"));
        let flags = format!("-I'{root}/bindings/c/include' -L'{library}' -Wl,-rpath,'{library}'");
        shell(scratch, &format!("gcc -Wall -Werror {flags} main.c -lthreadbox")).expect(0);
        "./a.out".to_owned()
    });
}

#[test]
fn rust_is_narrowed() {
    let source = r##"fn main() {
    let _ = || threadbox::sandboxed("net", "unused", || std::fs::metadata(".").unwrap().permissions());
    assert!(threadbox::permissions(r#"rpath wpath net"#, b"a\"\n*/\xff", false).is_ok());
    std::fs::read("input.txt").unwrap();
    std::env::args().skip(1).for_each(|name| std::fs::write(name, "").unwrap());
}
"##;
    narrows("main.rs", source, |scratch| build_rust("narrowed", &scratch.read("main.rs")));
}

#[test]
fn python_is_narrowed() {
    let source = r#"import sys
import threadbox as box

@box.sandbox_function(name='a"\n*/é\udcff', promises='rpath wpath net')
def work():
    """permissions("net", "work")"""
    open("input.txt", "rb")
    [open(name, "wb") for name in sys.argv[1:]]

@box.sandbox_function("net")
def unused(): ...

work()
"#;
    narrows("main.py", &format!("\u{feff}{source}"), |_| {
        format!("env PYTHONPATH='{}' /usr/bin/python3 -B main.py", built("TB_PYTHON_PACKAGES"))
    });
}

#[test]
fn java_is_narrowed() {
    let source = r#"import threadbox.Threadbox;
class Main {
    public static void main(String[] names) throws Exception {
        Thread thread = new Thread(() -> {
            Threadbox.permissions("rpath wpath net", "a\"\n*/\u00e9", false);
            try {
                new java.io.FileInputStream("input.txt").close();
                for (String name : names) new java.io.FileOutputStream(name).close();
            } catch (java.io.IOException error) { System.exit(1); }
        });
        thread.start();
        if (names.length > 9) threadbox.Threadbox.permissions("net", "unused", false);
    }
}
"#;
    narrows("Main.java", source, |scratch| {
        let jar = built("TB_JAR");
        succeed(&mut scratch.command(&["javac", "-cp", &jar, "Main.java"]));
        format!("java -XX:-UsePerfData -cp '{jar}:.' Main")
    });
}

#[test]
fn a_filled_seccomp_region_is_enforced() {
    let c = "return !fopen(\"input.txt\", \"r\") || (count > 1 && socket(2, 1, 0) < 0); }";
    let headers = "#include <stdio.h>\n#include <sys/socket.h>\n#include <unistd.h>\n";
    let main = "int main(int count, char **words) {\n";
    let rust = "std::fs::read(\"input.txt\").unwrap();\n\
        if std::env::args().len() > 1 { std::net::TcpListener::bind(\"127.0.0.1:0\").unwrap(); } }";
    let (region, gcc) =
        ("  // tb:begin seccomp\n  /* tb:end */\n", "gcc -Wall -Werror a.c -lseccomp");
    let rustc = format!("'{}' -Dwarnings --edition 2021 -o a.out a.rs", rustc());
    for (file, source, build) in [
        ("a.c", format!("{headers}{region}{main}/*call*/{c}"), gcc),
        ("a.c", format!("{headers}{main}{region}{c}"), gcc),
        ("a.rs", format!("fn main() {{\n{region}{rust}"), &rustc),
    ] {
        let scratch = Scratch::new();
        scratch.write(file, &source);
        shell(&scratch, build).expect(0);
        scratch.learn(&["./a.out"]);
        scratch.write(file, source.replace("/*call*/", "if (tb_seccomp()) return 9;\n"));
        scratch.tb(&["export", "seccomp", "--into", file]).expect(0);
        scratch.tb(&["export", "seccomp", "--check", "--into", file]).expect(0);
        shell(&scratch, &format!("{build} && ./a.out")).expect(0);
        shell(&scratch, "exec ./a.out socket").expect(KILLED);
    }
}

#[test]
fn regions_keep_all_else_and_take_awkward_names() {
    let scratch = Scratch::new();
    scratch.write("tb.toml", POLICY.replace("input.txt", r#"\"*/\n// tb:end\n\\xff??/x"#));
    let source = b"// caf\xe9\r\nchar *s = \"// tb:begin\";\r\n\t// tb:begin pledge\r\nold(\r\n);\r\n\t// tb:end\r\n\
        /* tb:begin Capsicum */\r\n/* tb:end */";
    scratch.write("real.c", source);
    fs::set_permissions(scratch.path("real.c"), fs::Permissions::from_mode(0o751)).unwrap();
    symlink("real.c", scratch.path("link.c")).unwrap();
    for check in [&[][..], &["--check"]] {
        for format in ["pledge", "capsicum"] {
            scratch
                .tb(&[&["export", format, "--into", "link.c", "real.c"], check].concat())
                .expect(0);
        }
    }
    let filled = fs::read(scratch.path("real.c")).unwrap();
    assert!(filled.starts_with(&source[..50]) && filled.ends_with(b"\r\n/* tb:end */"));
    let text = String::from_utf8_lossy(&filled);
    assert!(text.contains("\r\n\tint tb_pledge(void) {\r\n") && text.contains("cap_enter()"));
    assert!(!text.replace("\r\n", "").contains('\n') && !text.contains("old("));
    assert!(scratch.path("link.c").is_symlink());
    assert_eq!(scratch.path("real.c").metadata().unwrap().permissions().mode() & 0o777, 0o751);

    let declarations =
        "int pledge(const char *, const char *), unveil(const char *, const char *);";
    scratch.write("a.c", format!("{declarations}\n// tb:begin\n// tb:end\n"));
    scratch.write("a.rs", "// tb:begin\n// tb:end\n");
    scratch.tb(&["export", "pledge", "--into", "a.c", "a.rs"]).expect(0);
    scratch.tb(&["export", "pledge", "--into", "a.c", "a.rs", "--check"]).expect(0);
    shell(&scratch, "gcc -Wall -Werror -trigraphs -c a.c").expect(0);
    let rustc = rustc();
    succeed(&mut scratch.command(&[&rustc, "--edition=2024", "--crate-type=lib", "a.rs"]));
}

#[test]
fn an_error_in_one_file_leaves_all_as_they_were() {
    let scratch = Scratch::new();
    scratch.write("tb.toml", POLICY);
    let good = "// tb:begin\n// tb:end\nvoid f(void) { permissions(\"\", \"main\", 0); }\n";
    scratch.write("good.c", good);
    for (format, file, text, complaint) in [
        ("pledge", "bad.c", "\n// tb:begin\n", "bad.c: line 2: tb:begin has no tb:end"),
        ("pledge", "bad.c", "// tb:end\n", "has no tb:begin"),
        (
            "pledge",
            "bad.c",
            "// tb:begin plege\n// tb:end\n",
            "only by seccomp, pledge or capsicum",
        ),
        ("pledge", "bad.py", "# tb:begin\n# tb:end\n", "regions are for C and Rust"),
        ("threadbox", "bad.py", "def f(:\n", "bad.py: line 1: tb cannot parse"),
        ("threadbox", "bad.c", "void f(void) { permissions(\"\", \"main\", 0);", "cannot parse"),
        ("threadbox", "bad.c", "v\0o\0i\0d\0", "save it as UTF-8"),
        ("threadbox", "bad.txt", "", "--lang"),
        ("oci", "bad.c", "", "--into is for"),
    ] {
        scratch.write(file, text);
        scratch.tb(&["export", format, "--into", "good.c", file]).expect(2).says(complaint);
        assert_eq!([scratch.read("good.c"), scratch.read(file)], [good, text]);
    }
    scratch.write("deep.c", format!("int x = {}1{};", "(".repeat(20_000), ")".repeat(20_000)));
    scratch.tb(&["export", "threadbox", "--check", "--into", "deep.c"]).expect(2).says("no call");
}
