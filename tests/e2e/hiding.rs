//! `--hide`, `--read-only` and `deny` rules, alone and in layers.

use std::{fs, net::TcpListener, process::Command};

use crate::{
    enforcing::learned,
    support::{Ran, Scratch, TB, UNPRIVILEGED, fixture, run, succeed},
};

pub(crate) const HEAD: &str = "version = 1\narchitecture = \"x86_64\"\n";
const KEY: &str = "home/.ssh/key";
const EPERM: i32 = 1;
const ENOENT: i32 = 2;
const EACCES: i32 = 13;
const ENOSYS: i32 = 38;
const STOPPED: i32 = 128 + 31;

/// A directory with `./tb`, `./reach` and a key, in which commands run as root or as its owner.
pub(crate) struct Home(pub(crate) Scratch, &'static [&'static str]);

impl Home {
    pub(crate) fn new(user: &'static [&'static str]) -> Self {
        let scratch = Scratch::new();
        scratch.share(&fixture("reach"));
        if fs::hard_link(TB, scratch.path("tb")).is_err() {
            scratch.share(TB);
        }
        scratch.write(KEY, "secret");
        scratch.write("home/.ssh/pub", "public");
        scratch.write("home/notes", "public");
        succeed(&mut scratch.command(&["chown", "-R", "1:1", "home"]));
        Self(scratch, user)
    }

    pub(crate) fn each() -> [Self; 2] {
        [Self::new(&UNPRIVILEGED), Self::new(&[])]
    }

    pub(crate) fn command(&self, words: &[&str]) -> Command {
        self.0.command(&[self.1, &["./tb", "run"], words].concat())
    }

    pub(crate) fn run(&self, words: &[&str]) -> Ran {
        run(&mut self.command(words))
    }

    pub(crate) fn shell(&self, options: &[&str], script: &str) -> Ran {
        self.run(&[options, &["--", "sh", "-ec", script]].concat())
    }

    /// Makes the policy one with only these lines.
    pub(crate) fn restrict(&self, lines: &str) {
        self.0.write("tb.toml", [HEAD, lines].concat());
    }

    /// Each way reads a file that is in reach, and none reads the key.
    fn keeps_key(&self, options: &[&str]) {
        let reach = |way: &str, path: &str| {
            let ran = self.run(&[options, &["--", "./reach", way, path, "home/made"]].concat());
            let _ = fs::remove_file(self.0.path("home/made"));
            ran
        };
        let whole = |name: &str| self.0.path(name).display().to_string();
        for way in
            "open symlink link openat mmap root handle child compat unmount rename".split(' ')
        {
            self.0.write("home/open/file", "public");
            succeed(&mut self.0.command(&["chown", "-R", "1:1", "home/open"]));
            assert_eq!(reach(way, &whole("home/open/file")).expect(0).stdout, "public", "{way}");
            let ran = reach(way, &whole(KEY));
            assert!(ran.stdout.is_empty() && (1..99).contains(&ran.code), "{way}: {}", ran.stderr);
        }
        for (way, path) in
            [("open", "home/open/../.ssh/key"), ("openat2", KEY), ("parent", &whole(KEY))]
        {
            let ran = reach(way, path);
            assert!(ran.stdout.is_empty() && (1..99).contains(&ran.code), "{way}: {}", ran.stderr);
        }
        for moved in ["home", "home/.ssh"] {
            self.shell(options, &format!("mv {moved} {moved}-moved")).expect(1);
        }
        assert_eq!(self.0.read(KEY), "secret");
    }
}

/// Adds lines to a policy, ahead of its programs.
pub(crate) fn add_to_policy(scratch: &Scratch, lines: &str) {
    let text = scratch.read("tb.toml");
    scratch.write("tb.toml", text.replacen("\n[programs", &format!("\n{lines}\n[programs"), 1));
}

#[test]
fn a_hidden_file_stays_out_of_reach() {
    for home in Home::each() {
        home.keeps_key(&["--hide", "home/.ssh"]);
        home.keeps_key(&["--hide", KEY]);
        let inherit = "exec \"$@\" 3< home";
        let with_directory = |path| {
            let words = ["./tb", "run", "--hide", "home/.ssh", "./reach", "inherited", path];
            run(home.0.command(&["sh", "-c", inherit, "sh"]).args(home.1).args(words))
        };
        assert_eq!(with_directory("notes").expect(0).stdout, "public");
        with_directory(".ssh/key").expect(ENOENT);
    }
}

#[test]
fn all_else_is_as_usual() {
    for (home, user) in Home::each().into_iter().zip(["1", "0"]) {
        let script =
            "echo new > home/new; mkdir home/dir; ln home/new home/dir/twin; ln home/new up
            cp /bin/cat home; home/cat home/dir/twin home/notes; ls home/.ssh; id -u; exit 7";
        let ran = home.shell(&["--hide", "home/.ssh"], script).expect(7);
        assert_eq!((&*ran.stdout, &*ran.stderr), (&*format!("new\npublic{user}\n"), ""));
        assert_eq!(home.0.read("home/new"), "new\n");
        assert!(!home.0.path("tb.toml").exists());
    }
}

#[test]
fn a_read_only_path_cannot_be_changed() {
    for home in Home::each() {
        home.restrict("read_only = [\"$HOME\"]\nhide = [\"$HOME/.ssh/k*\", \"$HOME/.aws\"]");
        let ran = home.shell(&[], "cat home/notes home/.ssh/pub; echo > beside").expect(0);
        assert_eq!(ran.stdout, "publicpublic");
        home.run(&["./reach", "open", KEY]).expect(EACCES);
        for change in [
            "echo > home/notes",
            "touch home/new",
            "rm home/notes",
            "chmod 0 home/notes",
            "ln home/notes twin",
            "mv home away",
            "./reach unmount $HOME/notes; echo > home/notes",
        ] {
            assert_ne!(home.shell(&[], change).code, 0, "{change}");
        }
        let mut given = home.command(&["sh", "-c", "cat; echo > /dev/stdin"]);
        let ran = run(given.stdin(fs::File::open(home.0.path("home/notes")).unwrap()));
        assert_eq!(ran.says("Read-only").stdout, "public");
        let inside = ["../tb", "run", "--read-only", ".", "touch", "new"];
        let mut inside = home.0.command(&[home.1, &inside].concat());
        run(inside.current_dir(home.0.path("home"))).expect(1).says("Read-only");
        assert_eq!(home.0.read("home/notes"), "public");
    }
}

#[test]
fn a_link_on_the_way_stays_too() {
    let home = Home::new(&UNPRIVILEGED);
    let links = "ln -s notes home/second; ln -s second home/first";
    succeed(home.0.command(&UNPRIVILEGED).args(["sh", "-c", links]));
    for lines in ["read_only = [\"$HOME/first\"]", "[deny]\n\"write $HOME/first\" = \"EPERM\""] {
        home.restrict(lines);
        assert_eq!(home.shell(&[], "cat home/first; touch home/new").expect(0).stdout, "public");
        for change in ["echo > home/first", "rm home/first", "mv home/new home/second"] {
            assert_ne!(home.shell(&[], change).code, 0, "{change}");
        }
    }
    home.restrict("hide = [\"$HOME/.ssh/key\"]");
    home.shell(&["--hide", "home/first"], "chmod 0 home/.ssh; rm home/first").expect(1);
    home.shell(&[], "chmod 700 home/.ssh; cat home/.ssh/key").expect(125).says("cannot tell");
}

#[test]
fn tb_refuses_what_it_cannot_keep() {
    let home = Home::new(&[]);
    home.run(&["--hide", "home/.shh", "true"]).expect(125).says("--hide home/.shh: No such file");
    home.run(&["--hide", ".", "true"]).expect(125).says("working directory");
    home.run(&["-p", "tpyo.toml", "--hide", KEY, "true"]).expect(125).says("no policy");
    // The limit is that of the test's own namespace.
    let without =
        "echo 0 > /proc/sys/user/max_user_namespaces && ./tb run --hide input.txt touch ran";
    run(&mut home.0.command(&["unshare", "-Ur", "sh", "-c", without]))
        .expect(125)
        .says("need user and mount namespaces");
    for (lines, cause) in [
        ("read_only = [\"$HOME/.profile\"]", "no such file"),
        ("[deny]\n\"stat $HOME/notes\" = \"EPERM\"", "cannot deny `stat $HOME/notes`"),
        ("[deny]\n\"connect udp *:53\" = \"EPERM\"", "only TCP ports"),
        ("[deny]\n\"unlink\" = \"EPREM\"", "did you mean `EPERM`"),
    ] {
        home.restrict(lines);
        home.run(&["touch", "ran"]).expect(125).says(cause);
    }
    assert!(!home.0.path("ran").exists());
}

#[test]
fn a_denied_file_stays_out_of_reach() {
    for home in Home::each() {
        home.restrict("[deny]\n\"read $HOME/.ssh/key\" = \"ENOENT\"");
        home.keeps_key(&[]);
        home.run(&["./reach", "root", &home.0.path(KEY).display().to_string()]).expect(ENOENT);
        home.run(&["./reach", "ring", "-"]).expect(ENOSYS);
        home.run(&["./reach", "take", "-"]).expect(EPERM);
        let beside =
            "cd home/.ssh; echo new > a; mkdir d; mv a d/b; ln -s d/b c; cat c pub; rm -r c d; ls";
        assert_eq!(home.shell(&[], beside).expect(0).stdout, "new\npublickey\npub\n");
    }
}

#[test]
fn a_denial_follows_the_links_that_it_names() {
    let home = Home::new(&UNPRIVILEGED);
    home.0.write(
        "tb.toml",
        format!("{HEAD}[deny]\n'read $CWD/*.key' = 'EACCES'\n'write $CWD/later' = 'EACCES'\n"),
    );
    succeed(&mut home.0.command(&[
        "sh",
        "-c",
        "ln -s home/notes a.key && ln -s home/absent later",
    ]));
    home.shell(&[], "cat home/.ssh/pub; : > home/other").expect(0);
    home.shell(&[], "cat a.key").expect(1).says("Permission denied");
    home.shell(&[], ": > later").expect(2).says("Permission denied");
}

#[test]
fn a_wildcard_that_tb_lacks_is_refused() {
    let home = Home::new(&[]);
    for (path, why) in [("$CWD/**/.env", "has `**`"), ("$HOME/note?", "the only wildcard is `*`")] {
        home.0.write("tb.toml", format!("{HEAD}hide = ['{path}']"));
        home.shell(&[], ":").expect(125).says(why);
    }
}

#[test]
fn no_race_opens_a_denied_file() {
    let home = Home::new(&UNPRIVILEGED);
    home.restrict("[deny]\n\"read $HOME/.ssh/key\" = \"EPERM\"");
    // Landlock has a rule for the first, and the broker opens the second.
    for script in [
        "./reach race home/.ssh/pub home/.ssh/key",
        "cat home/notes > home/.ssh/new; ./reach race home/.ssh/new home/.ssh/key",
        "./reach swap home/.ssh/new home/.ssh/key",
    ] {
        let counts = home.shell(&[], script).expect(0).stdout;
        assert!(counts.ends_with(" secret 0\n") && !counts.starts_with("public 0"), "{counts}");
    }
}

#[test]
fn a_denial_wins_under_every_mechanism_and_survives_learning() {
    let scratch = learned(&["read", "unrelated.txt"]);
    add_to_policy(&scratch, "[deny]\n\"read $CWD/unrelated.txt\" = \"EACCES\" # mine\n");
    scratch.learn(&["./variant", "read", "unrelated.txt"]);
    scratch.tb(&["learn", "--", "./variant", "socket"]).expect(0);
    scratch.write(
        "more.toml",
        [HEAD, "[deny]\n\"socket(AF_INET, SOCK_STREAM)\" = \"EPERM\""].concat(),
    );
    scratch.tb(&["merge", "tb.toml", "more.toml", "-p", "tb.toml"]).expect(0);
    assert!(scratch.read("tb.toml").contains("= \"EACCES\" # mine"));
    for options in [&[][..], &["--as", "seccomp"], &["--as", "pledge"], &["--as", "threadbox"]] {
        let variant =
            |more: &[&str]| scratch.tb(&[&["run"], options, &["./variant"], more].concat());
        variant(&["read", "input.txt"]).expect(0);
        variant(&["read", "unrelated.txt"]).expect(EACCES);
        variant(&["socket"]).expect(12);
    }
    scratch.tb(&["run", "--complain", "./variant", "socket"]).expect(0).says("[deny] refuses it");
    assert!(scratch.tb(&["show"]).stdout.contains("deny  read $CWD/unrelated.txt (EACCES)"));
    let shown: serde_json::Value =
        serde_json::from_str(&scratch.tb(&["show", "--json"]).stdout).unwrap();
    assert_eq!(shown["deny"][0]["errno"], "EPERM");
}

#[test]
fn a_denied_call_is_denied_in_its_other_forms() {
    let home = Home::new(&UNPRIVILEGED);
    home.restrict(
        "[deny]\n\"open(O_WRONLY)\" = \"EROFS\"\nunlink = \"EBUSY\"\nexecveat = \"E2BIG\"",
    );
    assert_eq!(home.run(&["cat", "home/notes"]).expect(0).stdout, "public");
    home.run(&["./reach", "creat", "new"]).expect(30);
    home.run(&["./reach", "openat2", "home/notes"]).expect(ENOSYS);
    home.run(&["./reach", "take", "-"]).expect(EPERM);
    home.shell(&[], "echo > new").says("Read-only");
    home.run(&["rm", "home/notes"]).expect(1).says("busy");
    home.shell(&[], "/bin/true").says("too long");

    home.restrict("[deny]\n\"write $HOME/notes\" = \"EROFS\"\n\"execute /bin/ls\" = \"EPERM\"");
    home.shell(&[], "cat home/notes > home/copy; mv home/copy home/other").expect(0);
    for change in
        ["echo >> home/notes", "rm home/notes", "mv home/other home/notes", "ln home/notes twin"]
    {
        home.shell(&[], change).says("Read-only");
    }
    home.shell(&[], "/usr/bin/ls").says("not permitted");
    assert_eq!(home.0.read("home/notes"), "public");
}

#[test]
fn a_denied_port_cannot_be_reached() {
    let (home, servers) =
        (Home::new(&UNPRIVILEGED), [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()));
    let [open, denied] = servers.each_ref().map(|it| it.local_addr().unwrap().port().to_string());
    home.restrict(&format!("[deny]\n\"connect tcp *:{denied}\" = \"ENETDOWN\""));
    home.run(&["./reach", "connect", &open]).expect(0);
    home.run(&["./reach", "connect", &denied]).expect(100);
    home.run(&["./reach", "connect", &denied, "262"]).expect(93);
}

#[test]
fn hiding_holds_under_a_learned_policy_and_its_broker() {
    let scratch = learned(&["write", "home/made.txt"]);
    let write = |options: &[&str]| {
        scratch.tb(&[&["run"], options, &["./variant", "write", "home/made.txt"]].concat())
    };
    write(&["--hide", "unrelated.txt"]).expect(0);
    write(&["--read-only", "home"]).expect(12);
    write(&["--hide", "home/made.txt"]).expect(EACCES);
    scratch.tb(&["run", "--hide", "input.txt", "./variant"]).expect(99);
    scratch.tb(&["run", "--hide", "home", "./variant", "socket"]).expect(STOPPED).says("socket(");
}

#[test]
fn layers_of_mounts_only_narrow() {
    for home in Home::each() {
        let both = ["--hide", KEY, "./tb", "run", "--hide", "home/notes", "./reach", "unmount"];
        let read =
            |name: &str| home.run(&[&both[..], &[home.0.path(name).to_str().unwrap()]].concat());
        assert_eq!(read("home/.ssh/pub").expect(0).stdout, "public");
        read(KEY).expect(EACCES);
        read("home/notes").expect(EACCES);
    }
}

#[test]
fn an_inner_policy_only_narrows() {
    let scratch = learned(&["read", "unrelated.txt"]);
    let nested = |inner: &[&str], more: &[&str]| {
        scratch.tb(&[&["run", "-p", "outer.toml", TB, "run"], inner, &["./variant"], more].concat())
    };
    scratch.write("outer.toml", [HEAD, "[deny]\n\"read $CWD/unrelated.txt\" = \"EPERM\""].concat());
    nested(&[], &[]).expect(0);
    nested(&[], &["read", "unrelated.txt"]).expect(12);
    nested(&[], &["socket"]).expect(STOPPED).says("violation");
    nested(&["--as", "seccomp"], &["exec"]).expect(STOPPED);
    // The outer broker would make this file for any other program.
    nested(&[], &["write", "new.txt"]).expect(EACCES);
    nested(&["--as", "seccomp"], &["write", "new.txt"]).expect(0);
    nested(&["--ask"], &[]).expect(125).says("needs its own for asking");
    nested(&["--hide", "home"], &[]).expect(125).says("a sandbox around tb");

    // An outer layer that only hides leaves the listener to the inner one.
    let hidden = ["run", "-p", "outer.toml", TB, "run", "./variant"];
    scratch.write("outer.toml", [HEAD, "hide = [\"$CWD/unrelated.txt\"]"].concat());
    scratch.tb(&[&hidden[..], &["read", "unrelated.txt"]].concat()).expect(EACCES);
    scratch.tb(&[&hidden[..], &["socket"]].concat()).expect(STOPPED).says("called socket(");
}

#[test]
fn a_learned_policy_can_hold_another() {
    let scratch = learned(&[]);
    let inner = [TB, "run", "./variant"];
    scratch.tb(&[&["learn", "-p", "outer.toml", "--"], &inner[..]].concat()).expect(0);
    let nested =
        |more: &[&str]| scratch.tb(&[&["run", "-p", "outer.toml"], &inner[..], more].concat());
    assert_eq!(nested(&[]).expect(0).stdout, "done\n");
    nested(&["read", "tb.toml"]).expect(EACCES);
    nested(&["exec"]).expect(STOPPED);
}
