//! `tb diff`, and `tb check` between two files.

use serde_json::{Value, json};

use crate::support::{Scratch, TB, succeed};

const BASE: &str = include_str!("../../fixtures/policies/version-1.toml");
const WORKER: &str = "  \"accept4\",\n";

/// Text to find, and what to put in its place.
type Edit<'a> = (&'a str, &'a str);

fn edited(edits: &[Edit]) -> String {
    edits.iter().fold(BASE.to_owned(), |text, (from, to)| {
        assert!(text.contains(from), "{from}");
        text.replacen(from, to, 1)
    })
}

/// The check fails, and passes once the command that it ends with has been run.
fn check_and_accept(scratch: &Scratch, old: &str, new: &str) {
    let report = scratch.tb(&["check", "-p", old, new]).expect(1).stdout;
    let accept = format!("tb() {{ {TB} \"$@\"; }}\n{}", report.lines().last().unwrap());
    succeed(&mut scratch.command(&["sh", "-c", &accept]));
    scratch.tb(&["check", "-p", old, new]).expect(0);
}

/// Each finding as `code what`, in order.
fn findings(old: &str, new: &str) -> Vec<String> {
    let scratch = Scratch::new();
    scratch.write("old", old);
    scratch.write("new", new);
    let ran = scratch.tb(&["diff", "--format", "json", "old", "new"]);
    let report: Value =
        serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{}", ran.stderr));
    let all = report["findings"].as_array().unwrap();
    ran.expect((!all.is_empty()).into());
    let grew = all.iter().any(|it| it["change"] == "grew");
    // No command carries a change between a policy and a profile.
    match grew && old.contains("defaultAction") == new.contains("defaultAction") {
        true => check_and_accept(&scratch, "old", "new"),
        false => _ = scratch.tb(&["check", "-p", "old", "new"]).expect(grew.into()),
    }
    let line = |it: &Value| [&it["code"], &it["what"]].map(|it| it.as_str().unwrap()).join(" ");
    all.iter().map(line).collect()
}

#[test]
fn policies_differ_by_meaning() {
    let (cache, input) = ("\"$HOME/.cache/app/*\" = ", "\"$CWD/input.txt\" = [\"read\"]");
    let inside = format!("\"$HOME/.cache/app/x\" = [\"write\"]\n{cache}");
    let cases: &[(&[Edit], &[&str])] = &[
        (&[("\"rpath\",\n  \"inet\"", "'INET', # why\r\n\"rpath\"")], &[]),
        (&[(cache, &inside), (WORKER, "\"accept4\", \"futex\",")], &[]),
        (&[(input, "\"$CWD/*\" = [\"read\"]")], &["path-added read $CWD/*"]),
        (&[("socket(AF_INET, SOCK_STREAM)", "socket")], &["syscall-added syscall socket"]),
        (&[("127.0.0.1:8080", "*:8080")], &["network-added bind tcp *:8080"]),
        (&[("worker-*", "helper-*")], &["thread-renamed thread worker-* renamed to helper-*"]),
        (
            &[("  \"net\",\n", ""), ("\"threading\",", "\"threading\", \"net\"")],
            &["promise-added promise net", "promise-removed promise net"],
        ),
        (
            &[("start_up = [", "start_up = [\"rpath\",")],
            &["late-pledge-added pledge rpath after start-up"],
        ),
    ];
    for (edits, expected) in cases {
        assert_eq!(findings(BASE, &edited(edits)), *expected);
    }
}

#[test]
fn no_edit_that_widens_the_sandbox_passes_for_none() {
    let input = "\"$CWD/input.txt\" = [\"read\"]";
    let with = |entry: &str| edited(&[(input, &format!("{input}\n{entry}"))]);
    let temporary = with("'$HOME/.t*' = ['read', 'create']");
    let hidden = format!("hide = ['$HOME/.login']\n{}", with("'$HOME/.login' = ['create']"));
    let launched = with("'$CWD/app' = ['execute']");
    for (old, new, growth) in [
        (BASE, hidden, "path-added create $HOME/.login"),
        (&temporary, with("'$HOME/.t*' = ['read']"), "path-added read $HOME/.t*"),
        (
            &temporary,
            temporary.replace("'$HOME/.t*'", "'$HOME/.token' = ['read']\n'$HOME/.t*'"),
            "path-added read $HOME/.token",
        ),
        (&launched, launched.replace("$CWD/app", "$CWD/*"), "path-added execute $CWD/*"),
        (BASE, format!("{}log = ['execve']", crate::hiding::HEAD), "restriction-lifted everything"),
    ] {
        let found = findings(old, &new);
        assert!(found.iter().any(|it| it.starts_with(growth)), "{growth}: {found:?}");
    }
}

#[test]
fn lifting_a_restriction_is_growth() {
    let with = |keys: &str| format!("{keys}\n{BASE}");
    let strict = with("hide = ['$HOME/.ssh']\nread_only = ['/srv/a']\ndeny = { ptrace = 'EPERM' }");
    let lifted = ["deny ptrace", "hide $HOME/.ssh", "read_only /srv/a"];
    assert_eq!(
        findings(&strict, BASE),
        lifted.map(|it| format!("restriction-lifted no more {it}"))
    );
    let [narrow, wide] =
        ["create /srv/a", "write /srv"].map(|it| with(&format!("deny.'{it}' = 'EROFS'")));
    assert_eq!(findings(&narrow, &wide), ["restriction-added now deny write /srv"]);
    let stricter = with("hide = ['$HOME/.ssh', '/srv']\ndeny = { ptrace = 'ENOSYS' }");
    let granted = stricter.replace(WORKER, "'accept4', 'ptrace',");
    assert_eq!(
        findings(&strict, &granted),
        ["errno-changed deny ptrace with ENOSYS, and not EPERM", "restriction-added now hide /srv"]
    );
}

#[test]
fn reports_put_the_riskiest_first_and_read_from_git() {
    let scratch = Scratch::new();
    scratch.write("tb.toml", BASE);
    let commit =
        "git init -q && git add tb.toml && git -c user.name=t -c user.email=t@t commit -qm base";
    succeed(&mut scratch.command(&["sh", "-c", commit]));
    let calls =
        "'accept4', 'uname', 'ptrace', 'io_uring_setup', 'mprotect(code)', 'connect', 'execve',";
    let edits = [(WORKER, calls), ("  \"threading\",\n", ""), ("\"net\",", "'net', 'threading'")];
    scratch.write("tb.toml", edited(&edits));
    for format in ["text", "markdown", "json", "sarif"] {
        let ran = scratch.tb(&["diff", "--format", format, "HEAD:tb.toml", "tb.toml"]).expect(1);
        if let "text" | "markdown" = format {
            insta::assert_snapshot!(format, ran.stdout);
        }
    }
    scratch.tb(&["diff", "--as", "pledge", "HEAD:tb.toml", "tb.toml"]).expect(0);
    scratch.tb(&["diff", "HEAD:absent", "tb.toml"]).expect(2).says("HEAD:absent");
    scratch.tb(&["diff", "--", "--batch:x", "tb.toml"]).expect(2);

    scratch.write("old.toml", BASE);
    for (old, new) in [("old.toml", "tb.toml"), ("tb.toml", "HEAD:tb.toml")] {
        check_and_accept(&scratch, old, new);
    }
}

fn profile(default: &str, rules: Value) -> String {
    json!({ "defaultAction": format!("SCMP_ACT_{default}"), "syscalls": rules }).to_string()
}

#[test]
fn profiles_differ_by_the_arguments_that_they_allow() {
    let socket = |action: &str, op: &str, value: u32| {
        let args = json!([{ "index": 0, "op": format!("SCMP_CMP_{op}"), "value": value }]);
        json!({ "names": ["socket"], "action": format!("SCMP_ACT_{action}"), "args": args })
    };
    let not_40 = profile("ERRNO", json!([socket("ALLOW", "NE", 40)]));
    let around =
        |low| profile("KILL", json!([socket("ALLOW", "LT", low), socket("ALLOW", "GE", 41)]));
    assert!(findings(&not_40, &around(40)).is_empty());
    assert_eq!(
        findings(&not_40, &around(41)),
        ["syscall-added syscall socket with other arguments"]
    );

    let denying = |family| profile("ALLOW", json!([socket("ERRNO", "EQ", family)]));
    let growth = |family| {
        let all = findings(&denying(family), BASE).into_iter();
        all.filter(|it| it.starts_with("syscall-added")).collect::<Vec<_>>()
    };
    let compat = "syscall-added syscall i386:getpid";
    assert_eq!(growth(10), [compat]);
    assert_eq!(growth(2), ["syscall-added syscall socket(AF_INET, SOCK_STREAM)", compat]);
}

#[test]
fn an_exported_profile_covers_its_policy_and_bad_ones_are_refused() {
    let scratch = Scratch::new();
    scratch.write("tb.toml", BASE);
    scratch.write("own.json", scratch.tb(&["export", "oci"]).expect(0).stdout);
    scratch.tb(&["check", "-p", "own.json", "tb.toml"]).expect(0);
    scratch.tb(&["check", "--as", "threadbox", "-p", "own.json", "tb.toml"]).expect(2);
    for (text, complaint) in [
        ("{".to_owned(), "not valid JSON"),
        ("{\"a\":".repeat(100_000), "recursion limit"),
        (scratch.read("own.json").replace("\"read\"", "\"read \""), "`read ` is no syscall's name"),
        ("{}".to_owned(), "not an OCI seccomp profile"),
        (profile("ALOW", json!([])), "SCMP_ACT_ALOW"),
        (
            profile("ERRNO", json!([{ "nmaes": ["read"], "action": "SCMP_ACT_ALLOW" }])),
            "no `names`",
        ),
        (scratch.read("own.json").replace("X86_64", "AARCH64"), "other architectures"),
    ] {
        scratch.write("bad.json", text);
        scratch.tb(&["diff", "bad.json", "tb.toml"]).expect(2).says(complaint);
    }
}
