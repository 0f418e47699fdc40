//! Threadbox's rules as seccomp filters.

use tb_abi::{
    promise::{Action, NSCD_SOCKET_TYPE, Promises},
    threadbox::{OPTION, answer},
};
use tb_learn::threadbox::{Demand, filter_cases};
use tb_policy::{
    Syscall,
    filter::{ALLOW, NO_SUCH_CALL, NOTIFY, Test, Verdicts, fail},
};

/// Marks the traps that are Threadbox's. The low byte has the promises that are lacking.
pub(crate) const TRAP_MARK: u32 = 0x7b00;

/// No filter can see these calls' flags, or a ring's work. Programs fall back from all three.
pub const ABSENT: [&str; 3] = ["clone3", "openat2", "io_uring_setup"];

pub const DECLARATION: [Test; 1] = [Test::equals(0, OPTION)];
/// How glibc makes its socket for the name-service cache, which it does without.
pub const NSCD_SOCKET: [Test; 2] =
    [Test::equals(0, libc::AF_UNIX as u32), Test::equals(1, NSCD_SOCKET_TYPE)];

fn verdicts(
    first: &[(&str, &[Test], u32)],
    own: &[u32],
    verdict: impl Fn(Demand) -> u32,
) -> Verdicts {
    let mut verdicts = Verdicts::new(ALLOW);
    verdicts.hide_newer_calls();
    verdicts
        .for_other_abis(verdict(Demand { all: Action::Administer.needs(), uses_socket: false }));
    ABSENT.iter().for_each(|name| verdicts.add(Syscall::named(name), &[], NO_SUCH_CALL));
    first
        .iter()
        .for_each(|&(name, tests, action)| verdicts.add(Syscall::named(name), tests, action));
    filter_cases(own).for_each(|(call, tests, demand)| verdicts.add(call, &tests, verdict(demand)));
    verdicts
}

/// For one thread, which has the `own` ids and no children. A violation traps.
pub(crate) fn plain(promises: Promises, own: &[u32]) -> Verdicts {
    let trap = |lacking: Promises| libc::SECCOMP_RET_TRAP | TRAP_MARK | u32::from(lacking.0);
    let nscd = if promises.contains(Promises::IPC) { ALLOW } else { fail(libc::EACCES) };
    let first = [
        ("prctl", &DECLARATION[..], fail(answer::ALREADY_DECLARED)),
        ("socket", &NSCD_SOCKET, nscd),
        // With another handler for the trap, the process would outlive a violation.
        ("rt_sigaction", &[Test::equals(0, libc::SIGSYS as u32)], fail(libc::EINVAL)),
    ];
    verdicts(&first, own, |demand| match demand.lacking(promises) {
        Promises::NONE => ALLOW,
        lacking => trap(lacking),
    })
}

/// For one thread that has no children. It asks only about what is lacking, since a trap cannot be
/// reported while libc blocks signals, as it does around `clone`.
pub(crate) fn watched(promises: Promises) -> Verdicts {
    let first = [("prctl", &DECLARATION[..], NOTIFY), ("exit", &[], NOTIFY)];
    verdicts(
        &first,
        &[],
        |demand| if demand.lacking(promises) == Promises::NONE { ALLOW } else { NOTIFY },
    )
}

/// For a thread and all that descend from it, any of which may declare promises of its own. So it
/// asks about every call that needs one, except that with `net` or `ipc` open sockets are free.
pub fn supervised(promises: Promises) -> Verdicts {
    let naming = [Test::equals(0, libc::PR_SET_NAME as u32)];
    let first =
        [("prctl", &DECLARATION[..], NOTIFY), ("prctl", &naming, NOTIFY), ("exit", &[], NOTIFY)];
    verdicts(&first, &[], |demand| {
        if demand.all == Promises::NONE && demand.lacking(promises) == Promises::NONE {
            ALLOW
        } else {
            NOTIFY
        }
    })
}
