//! The calls that do what a call does. A rule that denies or logs one holds for them all.

use libc::*;

use crate::{Rule, Syscall, filter::Test};

/// Calls that differ only in how their arguments are given.
#[rustfmt::skip]
const TWINS: &[&str] = &[
    "open openat", "execve execveat", "mkdir mkdirat", "mknod mknodat", "link linkat", "symlink symlinkat",
    "rename renameat renameat2", "readlink readlinkat", "access faccessat faccessat2", "chdir fchdir",
    "stat lstat newfstatat statx", "chmod fchmod fchmodat fchmodat2", "chown lchown fchown fchownat",
    "utime utimes futimesat utimensat", "truncate ftruncate", "getdents getdents64",
    "setxattr lsetxattr fsetxattr setxattrat", "removexattr lremovexattr fremovexattr removexattrat",
    "getxattr lgetxattr fgetxattr getxattrat", "listxattr llistxattr flistxattr listxattrat",
    "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal",
    "read readv pread64 preadv preadv2", "write writev pwrite64 pwritev pwritev2",
    "accept accept4", "sendto sendmsg sendmmsg", "recvfrom recvmsg recvmmsg",
    "mprotect pkey_mprotect", "pipe pipe2", "dup dup2 dup3", "fork vfork",
    "setuid setreuid setresuid", "setgid setregid setresgid", "mount fsmount move_mount",
    "init_module finit_module", "kexec_load kexec_file_load", "settimeofday clock_settime",
    "uname olduname oldolduname", "inotify_init inotify_init1", "eventfd eventfd2",
    "epoll_create epoll_create1", "signalfd signalfd4",
];

const fn bits(argument: u8, mask: i32, value: i32) -> Test {
    Test { argument, mask: mask as u32, value: value as u32 }
}

/// A rule, and another call that does the same when these tests hold.
const ALSO: &[(&str, &str, &[Test])] = &[
    ("openat(O_WRONLY)", "creat", &[]),
    ("unlink", "unlinkat", &[bits(2, AT_REMOVEDIR, 0)]),
    ("rmdir", "unlinkat", &[bits(2, AT_REMOVEDIR, AT_REMOVEDIR)]),
    ("unlinkat", "unlink", &[]),
    ("unlinkat", "rmdir", &[]),
    ("fork", "clone", &[bits(0, CLONE_THREAD, 0)]),
    ("clone(process)", "clone", &[bits(0, CLONE_THREAD, 0)]),
    ("clone(process)", "fork", &[]),
    ("clone(process)", "vfork", &[]),
    ("unshare", "clone", &[bits(0, CLONE_NEWUSER, CLONE_NEWUSER)]),
    ("connect", "sendto", &[bits(3, MSG_FASTOPEN, MSG_FASTOPEN)]),
    ("connect", "sendmsg", &[bits(2, MSG_FASTOPEN, MSG_FASTOPEN)]),
    ("connect", "sendmmsg", &[bits(3, MSG_FASTOPEN, MSG_FASTOPEN)]),
];

/// Calls whose arguments no filter can see, and what each can do. They are made to seem absent.
#[rustfmt::skip]
const OPAQUE: &[(&str, &str)] = &[
    ("openat2", "open openat creat"),
    ("open_by_handle_at", "open openat"),
    ("clone3", "clone"),
    ("i386:mmap", "mmap"),
    ("i386:socketcall", "socket socketpair bind connect listen accept sendto recvfrom shutdown \
        getsockopt setsockopt getsockname getpeername"),
    ("i386:ipc", "semget semop semctl semtimedop shmget shmat shmdt shmctl msgget msgsnd msgrcv msgctl"),
];

/// A call, and tests on it.
pub type Case = (Syscall, Vec<Test>);

pub fn fits((syscall, tests): &Case, call: Syscall, arguments: [u64; 6]) -> bool {
    *syscall == call
        && tests.iter().all(|test| test.holds(arguments[usize::from(test.argument)] as u32))
}

pub fn in_each_abi(name: &str, tests: &[Test]) -> Vec<Case> {
    let calls = Syscall::all().filter(|call| call.native_name() == name);
    calls.map(|call| (call, tests.to_vec())).collect()
}

/// The rule, and the same for each call that differs only in how its arguments are given.
fn of(rule: Rule) -> Vec<Rule> {
    let text = rule.to_string();
    let narrowing = text.find('(').map_or("", |start| &text[start..]);
    // The filter can see what the older call is asked.
    let name = match rule.call.native_name() {
        "clone3" if rule.is_narrowed() => "clone",
        "" => return vec![rule],
        name => name,
    };
    let group = TWINS.iter().find(|group| group.split(' ').any(|twin| twin == name));
    let spell =
        |twin| ["", "i386:"].iter().find_map(|abi| format!("{abi}{twin}{narrowing}").parse().ok());
    group.unwrap_or(&name).split(' ').filter_map(spell).collect()
}

/// The rules that a denial of `rule` leaves nothing of.
pub fn ruled_out_by(rule: Rule) -> Vec<Rule> {
    const FORKS: [&str; 2] = ["clone(process)", "clone3(process)"];
    let cases = cases(rule);
    let whole =
        cases.iter().filter(|(_, tests)| tests.is_empty()).map(|(call, _)| Rule::from(*call));
    let denies_forks = cases.iter().any(|(call, tests)| {
        call.native_name() == "clone" && tests[..] == [bits(0, CLONE_THREAD, 0)]
    });
    let forks = FORKS.into_iter().filter(|_| denies_forks).map(Rule::spelled);
    of(rule).into_iter().chain([rule]).chain(whole).chain(forks).collect()
}

/// Every way to do what `rule` is about, but for the opaque ones.
pub fn cases(rule: Rule) -> Vec<Case> {
    if rule.call.native_name().is_empty() {
        return vec![(rule.call, Vec::new())];
    }
    let twins = of(rule);
    let same = twins.iter().flat_map(|twin| {
        let mut tests = twin.tests();
        // A family and a type take in every protocol, such as MPTCP for TCP.
        tests.retain(|test| twin.family().is_none() || test.argument != 2 || test.value != 0);
        in_each_abi(twin.call.native_name(), &tests)
    });
    let also = ALSO.iter().filter(|(of, ..)| twins.iter().any(|it| it.covers(Rule::spelled(of))));
    same.chain(also.flat_map(|(_, name, tests)| in_each_abi(name, tests))).collect()
}

/// The calls by which a program could do one of `cases` unseen.
pub fn opaque<'a>(cases: impl Iterator<Item = &'a Case> + Clone) -> Vec<Case> {
    let can_do = |(_, does): &&(&str, &str)| {
        cases.clone().any(|(call, _)| does.split_whitespace().any(|it| it == call.native_name()))
    };
    let each = |(name, _): &(&str, &str)| match name.starts_with("i386:") {
        true => vec![(Rule::spelled(name).call, Vec::new())],
        false => in_each_abi(name, &[]),
    };
    OPAQUE.iter().filter(can_do).flat_map(each).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn calls(rule: &str) -> Vec<String> {
        cases(Rule::spelled(rule)).iter().map(|(call, _)| call.to_string()).collect()
    }

    #[test]
    fn each_twin_takes_in_the_others() {
        for group in TWINS {
            let found = calls(group.split(' ').next().unwrap());
            let is_found =
                |twin: &str| found.iter().any(|it| it.trim_start_matches("i386:") == twin);
            assert!(group.split(' ').all(is_found), "{group}: {found:?}");
        }
    }

    #[test]
    fn denying_fork_rules_out_the_clones_that_fork() {
        let is_out = |rule| ruled_out_by(Rule::spelled("fork")).contains(&Rule::spelled(rule));
        assert!(
            is_out("vfork")
                && is_out("clone3(process)")
                && !is_out("clone(thread)")
                && !is_out("clone")
        );
    }

    #[test]
    fn a_narrowed_rule_stays_narrow() {
        assert!(calls("open(O_WRONLY)").contains(&"i386:creat".to_owned()));
        assert_eq!(calls("openat(O_RDONLY)"), ["open", "i386:open", "openat", "i386:openat"]);
        assert_eq!(
            cases(Rule::spelled("open(O_RDWR)"))[2].1,
            Rule::spelled("openat(O_RDWR)").tests()
        );
    }
}
