//! The policy file as people keep it: edited, commented, merged and read again.

use tb_policy::{
    Access, Errno, Matter, Pledge, Policy, Program, Promise, Right, Rule, Syscall, Variables,
    file::{parse, render},
};

const EDITED: &str = r#"# Reviewed in March.
version = 1
architecture = "x86_64"
launched = [
  "/bin/app",
]

# The server.
[programs."/bin/app"] # beside the header
pledge = [
  "stdio", # always
  # for the config
  "inet",
]

[programs."/bin/app".paths]
# Secret.
"/etc/app#1" = ["read"] # keep

[programs."/bin/app".threads.main]
threadbox = [] # nothing yet
syscalls = [
  "read",
]

# The end.
"#;

fn random_policy(random: &mut fastrand::Rng) -> Policy {
    use std::{ffi::OsStr, os::unix::ffi::OsStrExt};
    let calls: Vec<Rule> = Syscall::all().map(Rule::from).collect();
    let names: [&[u8]; 8] = [b"a", b"b", b"\"q\"", b"new\nline", b"\xff*", b"#", b"'", b"\\ \x1b"];
    let name = |random: &mut fastrand::Rng| names[random.usize(..names.len())];
    let path = |random: &mut fastrand::Rng| {
        Variables::default().generalise(OsStr::from_bytes(&[b"/", name(random)].concat()).as_ref())
    };
    let mut policy = Policy::default();
    for _ in 0..random.usize(..3) {
        let mut program = Program { start_up_unseen: random.bool(), ..Program::default() };
        for _ in 0..random.usize(..5) {
            let text = tb_policy::text::escape(name(random));
            program.pledge.extend(random.choice(Pledge::ALL));
            program.paths.entry(path(random)).or_default().extend(random.choice(Access::ALL));
            program.descriptors.entry(text.clone()).or_default().extend(random.choice(Right::ALL));
            let endpoints = ["bind tcp [::1]:80", "connect udp *:*", "connect unix @a b"];
            program.network.insert(random.choice(endpoints).unwrap().parse().unwrap());
            let thread = program.threads.entry(text).or_default();
            thread.threadbox.extend(random.choice(Promise::ALL));
            thread.syscalls.extend(random.choice(&calls));
            thread.syscalls.insert(Rule::spelled(
                random
                    .choice(["ioctl(0x1234)", "mmap(data)", "socket(AF_INET, SOCK_RAW, 1)"])
                    .unwrap(),
            ));
            program.runtime.syscalls.extend(random.choice(&calls));
        }
        program
            .narrow_pledge_to(program.pledge.iter().copied().filter(|_| random.bool()).collect());
        let rules = &mut policy.restrictions;
        let matters = ["socket(AF_INET, SOCK_DGRAM)", "connect tcp *:25", "connect", "i386:open"];
        let of_path = Matter::Path(*random.choice(Access::ALL).unwrap(), path(random));
        rules.deny.insert(of_path, Errno(random.u16(1..35)));
        rules
            .deny
            .insert(random.choice(matters).unwrap().parse().unwrap(), Errno(random.u16(1..35)));
        rules.log.extend(rules.deny.keys().filter(|_| random.bool()).cloned());
        rules.hide.extend(random.bool().then(|| path(random)));
        rules.read_only.extend(random.bool().then(|| path(random)));
        let path = path(random);
        policy.launched.extend(random.bool().then(|| path.clone()));
        policy.programs.insert(path, program);
    }
    policy
}

fn merged(mut first: Policy, second: &Policy) -> Policy {
    first.merge(second.clone());
    first
}

#[test]
fn any_policy_reads_back() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..300 {
        let policy = random_policy(&mut random);
        let text = render(&policy, &[""]);
        assert_eq!(parse(&text).unwrap(), policy, "{text}");
        assert_eq!(render(&policy, &[&text]), text);
    }
}

#[test]
fn merging_is_a_union() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..300 {
        let [a, b, c] = [(); 3].map(|()| random_policy(&mut random));
        let both = merged(a.clone(), &b);
        assert_eq!(both, merged(b.clone(), &a));
        assert_eq!(merged(a.clone(), &a), a);
        assert_eq!(merged(both.clone(), &c), merged(a.clone(), &merged(b.clone(), &c)));
        assert!(both.lacks(&a).is_empty() && both.lacks(&b).is_empty());
    }
}

#[test]
fn comments_stay_with_their_entries() {
    let mut policy = parse(EDITED).unwrap();
    assert_eq!(render(&policy, &[EDITED]), EDITED);

    policy.programs.values_mut().next().unwrap().pledge.insert(Pledge::Rpath);
    let grown = EDITED.replace("# always\n", "# always\n  \"rpath\",\n");
    assert_eq!(render(&policy, &[EDITED]), grown);
}

#[test]
fn comments_outlive_their_entries() {
    let text = render(&Policy::default(), &[EDITED]);
    for comment in ["# The server.", "# always", "# for the config", "# keep", "# The end."] {
        assert!(text.contains(comment), "{comment} is not in {text}");
    }
    assert_eq!(parse(&text).unwrap(), Policy::default());
}

#[test]
fn the_way_a_file_was_saved_does_not_matter() {
    let saved =
        format!("\u{feff}{}", EDITED.replace("\"inet\"", "'INET'").replace('\n', "\r\n\r\n"));
    let policy = parse(&saved).unwrap();
    assert_eq!(policy, parse(EDITED).unwrap());
    assert_eq!(render(&policy, &[&saved]), EDITED);
}

#[test]
fn errors_name_the_line_and_the_remedy() {
    for (from, to, expected) in [
        ("\"inet\"", "\"inte\"", "line 13: unknown pledge promise `inte`; did you mean `inet`?"),
        ("  \"read\",", "  \"raed\",", "line 23: unknown syscall `raed`; did you mean `read`?"),
        ("\"/etc/app#1\"", "\"etc\"", "line 18: the path `etc` must start with /, $HOME or $CWD"),
        ("# Secret.", "\"/etc//app#1\" = []", "is listed twice"),
        ("threadbox =", "threadbx =", "line 21: unknown field `threadbx`"),
        (
            "version = 1",
            "version = 7\nnew = 1",
            "format 7, and this tb reads formats up to 1; upgrade",
        ),
        ("# The server.", "[deny]\nptrace = \"1\"", "line 9: `1` is not an errno's name"),
        ("# The server.", "[deny]\n\"raed /a\" = \"EIO\"", "did you mean `read`?"),
        ("# The server.", "[deny]\nptrace = \"EIO\"\nPTRACE = \"EPERM\"", "is listed twice"),
        ("# The server.", "hide = [\"~/.ssh\"]", "must start with /, $HOME or $CWD"),
        ("# Secret.", "hide = [\"/a\"]", "move it above the first table"),
        ("launched = [", "launched = [\"/bin/cta\",", "no table of `programs` is for /bin/cta"),
        ("version = 1", "", "no `version`"),
        ("x86_64", "aarch64", "for the architecture `aarch64`"),
    ] {
        let error = parse(&EDITED.replace(from, to)).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_widened_path_is_not_listed_again() {
    let mut policy = parse(&EDITED.replace("/etc/app#1", "/etc/*")).unwrap();
    let before = policy.clone();
    policy.extend(parse(EDITED).unwrap());
    assert_eq!(policy, before);
}
