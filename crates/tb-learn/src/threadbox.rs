//! Which Threadbox promises an operation needs. A call that is not listed needs none.

use std::sync::LazyLock;

use libc::*;
use tb_abi::promise::{Action, Promises};
use tb_policy::{event::Operation, signature::Field};

use crate::rules::{
    CLONES, HARMLESS_PRCTL, NOT_ON_OTHER, ON_CALLER, OPENS, Rule, SENDS, SET_IDS, SIGNALS, TMPFILE,
    Table, When::*,
};

enum Does {
    These(&'static [Action]),
    /// Uses whichever of its operands are sockets, and does these too.
    UsesSockets(&'static [Action]),
}

#[rustfmt::skip]
const RULES: &[Rule<Does>] = {
    use {Action::*, Does::*, Field::*};
    &[
        (OPENS, &[Has(Flags, O_PATH)], These(&[])),
        (OPENS, &[Has(Flags, O_ACCMODE)], These(&[OpenToWrite])),
        (OPENS, &[Has(Flags, O_CREAT | O_TRUNC | TMPFILE)], These(&[OpenToRead, ChangeFiles])),
        (OPENS, &[], These(&[OpenToRead])),
        ("creat", &[], These(&[OpenToWrite])),
        ("open_by_handle_at", &[], These(&[OpenToRead, OpenToWrite])),
        ("mkdir mkdirat mknod mknodat rmdir unlink unlinkat symlink symlinkat link linkat rename \
          renameat renameat2 truncate chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat \
          utime utimes futimesat utimensat setxattr lsetxattr fsetxattr setxattrat removexattr \
          lremovexattr fremovexattr removexattrat file_setattr", &[], These(&[ChangeFiles])),

        ("bind", &[SocketPath], UsesSockets(&[ChangeFiles])),
        (SENDS, &[], UsesSockets(&[])),
        ("socket socketpair bind connect listen accept accept4 shutdown getsockname getpeername \
          getsockopt setsockopt recvfrom recvmsg recvmmsg read readv preadv2 write writev pwritev2 \
          sendfile splice", &[], UsesSockets(&[])),
        ("shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl mq_open \
          mq_unlink", &[], These(&[UseSharedIpc])),

        (CLONES, &[Has(Flags, CLONE_THREAD)], These(&[StartThread])),
        ("clone clone3 fork vfork", &[], These(&[StartProcess])),
        ("execve execveat", &[], These(&[Execute])),
        (SIGNALS, &[ON_CALLER], These(&[])),
        (SIGNALS, &[], These(&[ControlProcess])),
        ("prctl", &[HARMLESS_PRCTL], These(&[])),
        ("prlimit64", &[NOT_ON_OTHER, Lacks(Sets, 1)], These(&[])),
        ("prctl prlimit64 setrlimit setpriority ioprio_set sched_setaffinity sched_setscheduler \
          sched_setparam sched_setattr pidfd_send_signal pidfd_getfd ptrace process_vm_readv \
          process_vm_writev process_madvise kcmp", &[], These(&[ControlProcess])),

        ("getpgid getsid", &[NOT_ON_OTHER], These(&[])),
        ("getpgid getsid setpgid setsid", &[], These(&[ChangeIdentity])),
        (SET_IDS, &[], These(&[ChangeIdentity])),
    ]
};

static TABLE: LazyLock<Table<Does>> = LazyLock::new(|| Table::new(RULES));

pub(crate) fn needs(operation: &Operation) -> Promises {
    let (actions, families) = match TABLE.find(operation) {
        None => return Promises::NONE,
        Some(Does::These(actions)) => (actions, [None; 2]),
        Some(Does::UsesSockets(actions)) => {
            (actions, [operation.family(), operation.socket(1).map(|socket| socket.family)])
        }
    };
    let all = actions.iter().copied().chain(families.into_iter().flatten().map(Action::UseSocket));
    all.fold(Promises::NONE, |promises, action| promises.with(action.needs()))
}
