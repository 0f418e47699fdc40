//! Which Threadbox promises a call needs: the one table of the learner and of every seccomp
//! enforcer. A call that is not listed needs none.

use std::{collections::BTreeSet, sync::LazyLock};

use libc::*;
use tb_abi::promise::{Action, NAMESPACES, Promises};
use tb_policy::{Syscall, event::Operation, filter::Test, signature::Field};

use crate::rules::{
    CLONES, HARMLESS_PRCTL, NOT_ON_OTHER, ON_CALLER, OPENS, SENDS, SET_IDS, SIGNALS, TMPFILE,
    Table, TableRow, UNIX, When::*, combinations,
};

enum Does {
    These(&'static [Action]),
    /// Uses the socket that is its first operand, and does these too.
    UsesSocket(&'static [Action]),
    /// Uses whichever of its operands are sockets.
    MayUseSockets,
}

const SOCKETS: &str = "socket socketpair";

#[rustfmt::skip]
const RULES: &[TableRow<Does>] = {
    use {Action::*, Does::*, Field::*};
    &[
        (OPENS, &[Has(Flags, O_PATH)], These(&[])),
        (OPENS, &[Has(Flags, O_ACCMODE)], These(&[OpenToWrite])),
        (OPENS, &[Has(Flags, O_CREAT | O_TRUNC | TMPFILE)], These(&[OpenToRead, ChangeFiles])),
        (OPENS, &[], These(&[OpenToRead])),
        ("creat", &[], These(&[OpenToWrite])),
        ("open_by_handle_at", &[], These(&[OpenToRead, OpenToWrite])),
        ("mkdir mkdirat mknod mknodat rmdir unlink unlinkat symlink symlinkat link linkat rename \
          renameat renameat2 truncate ftruncate chmod fchmod fchmodat fchmodat2 chown fchown lchown \
          fchownat utime utimes futimesat utimensat setxattr lsetxattr fsetxattr setxattrat \
          removexattr lremovexattr fremovexattr removexattrat file_setattr", &[], These(&[ChangeFiles])),

        (SOCKETS, &[UNIX], These(&[UseSocket(AF_UNIX as u16)])),
        (SOCKETS, &[], These(&[UseSocket(AF_INET as u16)])),
        ("bind", &[SocketPath], UsesSocket(&[ChangeFiles])),
        (SENDS, &[], UsesSocket(&[])),
        ("bind connect listen accept accept4 shutdown getsockname getpeername getsockopt setsockopt \
          recvfrom recvmsg recvmmsg", &[], UsesSocket(&[])),
        ("read readv preadv2 write writev pwritev2 sendfile splice", &[], MayUseSockets),
        ("shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl mq_open \
          mq_unlink", &[], These(&[UseSharedIpc])),

        (CLONES, &[Has(Flags, NAMESPACES as i32)], These(&[Administer])),
        (CLONES, &[Has(Flags, CLONE_THREAD)], These(&[StartThread])),
        ("clone clone3 fork vfork", &[], These(&[StartProcess])),
        ("execve execveat", &[], These(&[Execute])),
        (SIGNALS, &[ON_CALLER], These(&[])),
        (SIGNALS, &[], These(&[ControlProcess])),
        ("prctl", &[HARMLESS_PRCTL], These(&[])),
        ("prlimit64", &[NOT_ON_OTHER, Lacks(Sets, 1)], These(&[])),
        ("prctl prlimit64 setrlimit setpriority ioprio_set sched_setaffinity sched_setscheduler \
          sched_setparam sched_setattr pidfd_send_signal pidfd_getfd ptrace process_vm_readv \
          process_vm_writev process_madvise", &[], These(&[ControlProcess])),

        ("getpgid getsid", &[NOT_ON_OTHER], These(&[])),
        ("getpgid getsid setpgid setsid", &[], These(&[ChangeIdentity])),
        (SET_IDS, &[], These(&[ChangeIdentity])),

        ("unshare", &[Lacks(Flags, NAMESPACES as i32)], These(&[])),
        ("unshare setns mount umount2 pivot_root chroot open_tree open_tree_attr move_mount fsopen fsmount fspick \
          mount_setattr bpf perf_event_open init_module finit_module delete_module kexec_load \
          kexec_file_load reboot swapon swapoff acct iopl ioperm settimeofday clock_settime sethostname \
          setdomainname io_uring_enter io_uring_register", &[], These(&[Administer])),
    ]
};

static TABLE: LazyLock<Table<Does>> = LazyLock::new(|| Table::new(RULES));

fn needs_of(actions: impl IntoIterator<Item = Action>) -> Promises {
    actions.into_iter().fold(Promises::NONE, |promises, action| promises.with(action.needs()))
}

pub fn needs(operation: &Operation) -> Promises {
    let Some(does) = TABLE.find(operation) else { return Promises::NONE };
    let uses_sockets = !matches!(does, Does::These(_));
    let sockets =
        [0, 1].into_iter().filter_map(|index| operation.socket(index).filter(|_| uses_sockets));
    does.demand().all.with(needs_of(sockets.map(|socket| Action::UseSocket(socket.family))))
}

/// What a call needs, as far as its registers tell.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    pub all: Promises,
    /// It uses a socket of some family, and so needs `net` or `ipc`.
    pub uses_socket: bool,
}

impl Does {
    fn demand(&self) -> Demand {
        let actions = if let Self::These(actions) | Self::UsesSocket(actions) = self {
            *actions
        } else {
            &[]
        };
        Demand {
            all: needs_of(actions.iter().copied()),
            uses_socket: matches!(self, Self::UsesSocket(_)),
        }
    }
}

impl Demand {
    pub fn of(operation: &Operation) -> Self {
        match operation.call.is_compat() {
            // Their arguments are elsewhere, or laid out otherwise.
            true => Self { all: Action::Administer.needs(), uses_socket: false },
            false => TABLE.find(operation).map(Does::demand).unwrap_or_default(),
        }
    }

    /// The promises that a thread which has `held` uses by the call.
    pub fn used(self, held: Promises) -> Promises {
        let is_local = held.contains(Promises::IPC) && !held.contains(Promises::NET);
        let socket = if is_local { Promises::IPC } else { Promises::NET };
        if self.uses_socket { self.all.with(socket) } else { self.all }
    }

    pub fn lacking(self, held: Promises) -> Promises {
        self.used(held).without(held)
    }
}

/// The table as a filter takes it: a call has the demand of its first case whose tests hold. `own`
/// has the caller's ids, if the filter is for one thread alone.
pub fn filter_cases(own: &[u32]) -> impl Iterator<Item = (Syscall, Vec<Test>, Demand)> {
    RULES.iter().flat_map(move |(names, conditions, does)| {
        names.split_whitespace().map(Syscall::named).flat_map(move |call| {
            let each: Option<Vec<_>> =
                conditions.iter().map(|when| when.as_tests(call, own)).collect();
            each.map(combinations)
                .unwrap_or_default()
                .into_iter()
                .map(move |tests| (call, tests, does.demand()))
        })
    })
}

/// The calls that no promise allows, whatever their arguments.
pub fn forbidden_calls() -> BTreeSet<&'static str> {
    let rows = RULES.iter().filter(|(_, conditions, does)| {
        conditions.is_empty() && does.demand().all == Action::Administer.needs()
    });
    rows.flat_map(|(names, ..)| names.split_whitespace()).collect()
}

#[cfg(test)]
mod tests {
    use tb_policy::Promise;

    use super::*;

    #[test]
    fn the_books_table_is_this_one() {
        let mut page = "# Calls and their promises\n\nThis page is generated from the table that the learner and the seccomp enforcers use. A call takes\nthe first row that fits it, and one that has no row needs no promise.\n\n| Calls | When | Needs |\n|---|---|---|\n".to_owned();
        for (names, conditions, does) in RULES {
            let Demand { all, uses_socket } = does.demand();
            let mut needs: Vec<String> =
                Promise::each(all).map(|promise| format!("`{promise}`")).collect();
            needs.extend(all.contains(Promises::NEVER).then(|| "never allowed".to_owned()));
            needs.extend(
                uses_socket.then(|| "`ipc` for a Unix socket, `net` for any other".to_owned()),
            );
            needs.extend(
                matches!(does, Does::MayUseSockets).then(|| "the same, on a socket".to_owned()),
            );
            let when: Vec<String> = conditions.iter().map(|when| when.describe(names)).collect();
            let calls = names.split_whitespace().collect::<Vec<_>>().join(" ");
            page += &format!(
                "| `{calls}` | {} | {} |\n",
                when.join(", and "),
                if needs.is_empty() { "nothing".to_owned() } else { needs.join(", ") }
            );
        }
        crate::assert_book_has("threadbox-calls.md", &page);
    }
}
