//! Each export, in the hands of what consumes it.

use std::fs;

use serde_json::json;

use crate::{
    enforcing::learned,
    support::{FIXTURE_SOURCES, Ran, Scratch, TB, fixture, run, succeed},
};

const SIGSYS: i32 = 128 + 31;

fn export(scratch: &Scratch, arguments: &[&str], file: &str) -> String {
    let output = scratch.command(&[TB, "export"]).args(arguments).output().unwrap();
    scratch.write(file, &output.stdout);
    Ran::from(output).expect(0).stdout
}

fn shell(scratch: &Scratch, script: &str) -> Ran {
    run(scratch
        .command(&["sh", "-c", &format!("{script}; exit $?")])
        .env("SOURCES", FIXTURE_SOURCES))
}

#[test]
fn every_format_reads_well() {
    let scratch = Scratch::new();
    fs::copy(format!("{FIXTURE_SOURCES}/policies/version-1.toml"), scratch.path("tb.toml"))
        .unwrap();
    scratch.write("home/keep", "");
    let formats = [
        "oci",
        "kubernetes",
        "systemd",
        "firecracker",
        "landlock",
        "seccomp",
        "seccomp --lang rust",
        "pledge",
        "pledge --lang rust",
        "capsicum",
    ];
    for format in formats {
        let ran = scratch
            .tb(&[&["export"], &format.split(' ').collect::<Vec<_>>()[..]].concat())
            .expect(0);
        let text = format!("{}\n{}", ran.stderr, ran.stdout)
            .replace(scratch.root().to_str().unwrap(), "/srv/app");
        insta::assert_snapshot!(format.replace(" --lang ", "_"), text);
    }
    export(&scratch, &["bpf"], "filter");
    insta::assert_snapshot!("bpf", shell(&scratch, "od -An -v -w32 -tx8 filter").stdout);
    scratch.tb(&["export", "oci", "--lang", "c"]).expect(2).says("--lang");
    scratch.tb(&["export", "pledge", "--program", "other"]).expect(2).says("$CWD/app");
}

#[test]
fn what_is_denied_is_not_exported() {
    let scratch = Scratch::new();
    scratch.learn(&["cat", "input.txt"]);
    let exports = || ["oci", "landlock"].map(|format| scratch.tb(&["export", format]).expect(0));
    let has = |[oci, landlock]: &[Ran; 2]| {
        let rules = landlock.stdout.lines().filter(|line| !line.starts_with('#'));
        [oci.stdout.contains("\"writev\""), rules.collect::<String>().contains("input.txt")]
    };
    assert_eq!(has(&exports()), [true; 2]);
    let denials = "[deny]\nwrite = 'EIO'\n'read $CWD/input.txt' = 'ENOENT'\n";
    scratch.write("tb.toml", scratch.read("tb.toml") + denials);
    assert_eq!(has(&exports()), [false; 2]);
    scratch.write("tb.toml", scratch.read("tb.toml") + "setuid = 'EPERM'\n");
    let profile = scratch.tb(&["export", "oci"]).says("denies setresuid setuid").stdout;
    assert!(!profile.contains("\"setuid\"") && profile.contains("\"setgid\""));
    scratch
        .tb(&["export", "pledge"])
        .says("only `tb run` holds: deny setuid; deny write; deny read $CWD/input.txt");
}

#[test]
fn runc_enforces_the_oci_profile() {
    let scratch = Scratch::new();
    scratch.write("out/result", "");
    succeed(&mut scratch.command(&["cp", &fixture("variant-static"), "variant"]));
    scratch.learn(&["./variant"]);
    let profile: serde_json::Value =
        serde_json::from_str(&export(&scratch, &["oci"], "profile.json")).unwrap();
    for (no_new_privileges, more, code) in
        [(true, "", 0), (false, "", 0), (true, "socket", 12), (false, "jit", 12)]
    {
        let config = json!({
            "ociVersion": "1.0.2",
            "process": { "user": { "uid": 0, "gid": 0 }, "args": ["/variant", more], "cwd": "/", "noNewPrivileges": no_new_privileges },
            "root": { "path": "." },
            "mounts": [{ "destination": "/proc", "type": "proc", "source": "proc" }],
            "linux": { "namespaces": [{ "type": "pid" }, { "type": "mount" }, { "type": "network" }], "seccomp": profile },
        });
        scratch.write("config.json", config.to_string());
        let name = format!("tb-test-{}", std::process::id());
        let state = Scratch::new();
        let ran = run(scratch.command(&["/usr/sbin/runc", "--root"]).arg(state.root()).args([
            "run",
            "--no-pivot",
            &name,
        ]))
        .expect(code);
        assert_eq!(ran.stdout, if code == 0 { "done\n" } else { "" });
    }
}

#[test]
fn bubblewrap_enforces_the_compiled_filter() {
    let scratch = learned(&["thread"]);
    export(&scratch, &["bpf"], "filter");
    for namespaces in ["", "--unshare-pid"] {
        let wrapped = |more| {
            shell(
                &scratch,
                &format!(
                    "bwrap --dev-bind / / {namespaces} --seccomp 3 ./variant {more} 3< filter"
                ),
            )
        };
        assert_eq!(wrapped("thread").expect(0).stdout, "done\n");
        for more in ["socket", "jit", "compat"] {
            wrapped(more).expect(SIGSYS);
        }
    }
}

#[test]
fn systemd_accepts_the_drop_in() {
    let scratch = learned(&["bind", "8080"]);
    scratch.write(
        "tb.toml",
        scratch.read("tb.toml").replace("$CWD/out/*", "$CWD/100% \\\"odd\\\"\\\\x5c/*"),
    );
    let drop_in = export(&scratch, &["systemd"], "drop-in");
    assert!(
        drop_in.contains("RestrictAddressFamilies=AF_INET\n")
            && drop_in.contains("SocketBindAllow=tcp:8080\n")
    );
    let verify = |drop_in: &str| {
        scratch.write("app.service", format!("[Service]\nExecStart=/bin/true\n{drop_in}"));
        run(&mut scratch.command(&["systemd-analyze", "verify", "./app.service"])).stderr
    };
    assert_eq!(verify(&drop_in), "");
    assert_ne!(verify(&drop_in.replace("AF_INET", "AF_MISSPELT")), "");
}

#[test]
fn seccompiler_enforces_each_threads_filter() {
    let scratch = Scratch::new();
    scratch.learn(&[&fixture("threads")]);
    let json = export(&scratch, &["firecracker"], "filters.json");
    let filters =
        seccompiler::compile_from_json(json.as_bytes(), seccompiler::TargetArch::x86_64).unwrap();
    let makes_a_socket = |thread: &str| {
        // SAFETY: the child only makes syscalls.
        unsafe {
            let child = nix::libc::fork();
            if child == 0 {
                let is_filtered = seccompiler::apply_filter(&filters[thread]).is_ok();
                nix::libc::_exit(i32::from(
                    !is_filtered
                        || nix::libc::socket(nix::libc::AF_INET, nix::libc::SOCK_STREAM, 0) < 0,
                ));
            }
            nix::sys::wait::waitpid(nix::unistd::Pid::from_raw(child), None).unwrap()
        }
    };
    assert!(matches!(makes_a_socket("fetcher"), nix::sys::wait::WaitStatus::Exited(_, 0)));
    assert!(matches!(
        makes_a_socket("reader"),
        nix::sys::wait::WaitStatus::Signaled(_, nix::sys::signal::SIGSYS, _)
    ));
}

#[test]
fn the_c_code_enforces_with_libseccomp() {
    let scratch = learned(&["thread"]);
    export(&scratch, &["seccomp"], "filter.c");
    shell(&scratch, "gcc -Wall -Wextra -Werror -D_GNU_SOURCE -DEXPORTED -o own $SOURCES/variant.c filter.c -lseccomp").expect(0);
    assert_eq!(shell(&scratch, "./own thread").expect(0).stdout, "done\n");
    for more in ["socket", "exec", "jit", "compat"] {
        shell(&scratch, &format!("./own {more}")).expect(SIGSYS);
    }
}

#[test]
fn the_rust_code_enforces_with_cargo() {
    let scratch = Scratch::new();
    scratch.write("Cargo.toml", "[package]\nname = \"app\"\nedition = \"2021\"\n[workspace]\n");
    scratch.write("src/main.rs", include_str!("../../fixtures/real/main.rs.in"));
    scratch.write("src/filter.rs", "pub fn tb_seccomp() -> std::io::Result<()> { Ok(()) }");
    let build = || {
        let mut cargo = std::process::Command::new(env!("CARGO"));
        succeed(
            cargo
                .args(["build", "-q", "--target-dir=target"])
                .current_dir(scratch.root())
                .env("RUSTFLAGS", "-Dwarnings"),
        )
    };
    build();
    scratch.learn(&["target/debug/app"]);
    export(&scratch, &["seccomp", "--lang", "rust"], "src/filter.rs");
    build();
    assert_eq!(shell(&scratch, "target/debug/app").expect(0).stdout, "pear\napple\n");
    shell(&scratch, "target/debug/app online").expect(SIGSYS);
}

/// A policy with names that would break out of a string or a comment.
fn awkward_policy() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("home/a??/b", "");
    let script = "cat \"$@\" > /dev/null; stty -a < /dev/null; exit 0";
    let names = ["q\"uote", "new\nline", "star*\\", "home/a??/b", "@WHEN@"];
    names.iter().for_each(|name| scratch.write(name, ""));
    scratch.learn(&[&["sh", "-c", script, "sh"], &names[..]].concat());
    scratch.tb(&["learn", "--", &fixture("descriptors")]).expect(0);
    scratch
}

#[test]
fn the_bsd_code_compiles_and_links_against_the_real_headers() {
    let scratch = awkward_policy();
    let zig = std::env::var("TB_ZIG")
        .expect("`cargo xtask test` installs zig, and sets TB_ZIG to the command that runs it");
    let cache = concat!(env!("CARGO_TARGET_TMPDIR"), "/zig");
    for (format, target, call) in [
        ("pledge", "openbsd", "tb_pledge() || tb_pledge_after_start_up()"),
        ("capsicum", "freebsd", "tb_capsicum()"),
    ] {
        for program in ["cat", "stty", "descriptors"] {
            let code = export(&scratch, &[format, "--program", program], "code.c");
            let inside = "void apply(void) {\n// tb:begin\n// tb:end\n}";
            let main = format!("int main(void) {{ return {call}; }}");
            scratch.write("main.c", format!("{code}\n#include <stdlib.h>\n{inside}\n{main}\n"));
            scratch.tb(&["export", format, "--program", program, "--into", "main.c"]).expect(0);
            assert!(scratch.read("main.c").contains("abort();"));
            shell(&scratch, &format!("ZIG_GLOBAL_CACHE_DIR={cache} {zig} cc -target x86_64-{target} -Wall -Wextra -Werror -o app main.c")).expect(0);
        }
    }
}

#[test]
fn the_rust_pledge_code_passes_the_policy_on() {
    let scratch = awkward_policy();
    export(&scratch, &["pledge", "--lang", "rust", "--program", "cat"], "pledge.rs");
    scratch.write("main.rs", include_str!("../../fixtures/real/pledge.rs.in"));
    succeed(
        std::process::Command::new("rustc")
            .args(["--edition=2024", "-Dwarnings", "main.rs"])
            .current_dir(scratch.root()),
    );
    let calls = shell(&scratch, "./main").expect(0).stdout;
    for call in [
        "unveil ./new\nline r\n",
        "unveil ./q\"uote r\n",
        "unveil ./star*\\ r\n",
        "/home/a??/b r\n",
        "pledge stdio rpath\n",
    ] {
        assert!(calls.contains(call), "{call} is not in {calls}");
    }
}
