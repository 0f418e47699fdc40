//! Which permissions are the risky ones.

use std::{collections::BTreeSet, sync::LazyLock};

use tb_policy::{Access, Pledge, Promise, Rule, Syscall, grant::Grant};

/// Riskiest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hazard {
    Exec,
    Network,
    WritableCode,
    IoUring,
    Ptrace,
    Privilege,
    Restriction,
    WayOut,
    Ipc,
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Risk {
    Low,
    Medium,
    High,
}

impl Risk {
    pub const fn word(self) -> &'static str {
        ["low", "medium", "high"][self as usize]
    }
}

impl Hazard {
    pub const fn word(self) -> &'static str {
        match self {
            Self::Exec => "exec",
            Self::Network => "network",
            Self::WritableCode => "executable-memory",
            Self::IoUring => "io_uring",
            Self::Ptrace => "ptrace",
            Self::Privilege => "privilege",
            Self::Restriction => "restriction",
            Self::WayOut => "way-out",
            Self::Ipc => "ipc",
            Self::Write => "write",
        }
    }

    pub(crate) fn risk(self) -> Risk {
        if self < Self::WayOut { Risk::High } else { Risk::Medium }
    }
}

/// A rule has the hazard of the first row that covers it.
#[rustfmt::skip]
const CALLS: &[(&str, Option<Hazard>)] = {
    use Hazard::*;
    &[
        ("mmap(data) mmap(file_code) mprotect(data) pkey_mprotect(data) open(O_RDONLY) openat(O_RDONLY)", None),
        ("clone(thread) clone(process) clone3(thread) clone3(process) fork vfork", Some(WayOut)),
        ("execve execveat", Some(Exec)),
        ("socket connect bind listen accept accept4", Some(Network)),
        ("mmap mprotect pkey_mprotect", Some(WritableCode)),
        ("io_uring_setup io_uring_enter io_uring_register", Some(IoUring)),
        ("ptrace process_vm_readv process_vm_writev pidfd_getfd", Some(Ptrace)),
        ("clone clone3 unshare setuid setgid setreuid setregid setresuid setresgid setfsuid setfsgid setgroups \
          capset open_by_handle_at userfaultfd keyctl add_key request_key ioctl(TIOCSTI)", Some(Privilege)),
        ("socketpair shmget shmat msgget semget mq_open", Some(Ipc)),
        ("open openat openat2 creat truncate unlink unlinkat rename renameat renameat2 link linkat symlink \
          symlinkat mkdir mkdirat rmdir mknod mknodat chmod fchmodat chown lchown fchownat", Some(Write)),
    ]
};

pub(crate) fn of_rule(mut rule: Rule) -> Option<Hazard> {
    static ROWS: LazyLock<Vec<(Rule, Option<Hazard>)>> = LazyLock::new(|| {
        let listed = CALLS
            .iter()
            .flat_map(|&(names, hazard)| names.split_whitespace().map(move |name| (name, hazard)));
        let forbidden = tb_learn::threadbox::forbidden_calls().into_iter();
        let all = listed.chain(forbidden.map(|name| (name, Some(Hazard::Privilege))));
        all.map(|(name, hazard)| (Rule::spelled(name), hazard)).collect()
    });
    if rule.family() == Some(libc::AF_UNIX as u32) {
        return Some(Hazard::Ipc);
    }
    rule.call = Syscall::find(rule.call.native_name(), false)?;
    ROWS.iter().find(|(row, _)| row.covers(rule))?.1
}

pub(crate) fn of(grant: Grant) -> Option<Hazard> {
    use Hazard::*;
    Some(match grant {
        Grant::Syscall(_, rule) | Grant::RuntimeSyscall(rule) => return of_rule(rule),
        Grant::Network(_) => Network,
        Grant::Promise(_, promise) => match promise {
            Promise::Proc => Exec,
            Promise::Net => Network,
            Promise::Id => Privilege,
            Promise::Threading => WayOut,
            Promise::Ipc => Ipc,
            Promise::Wpath => Write,
            Promise::Rpath => return None,
        },
        Grant::Pledge(promise) => match promise {
            Pledge::Exec => Exec,
            Pledge::Inet | Pledge::Dns | Pledge::Mcast => Network,
            Pledge::ProtExec => WritableCode,
            Pledge::Id | Pledge::Settime | Pledge::Dpath => Privilege,
            Pledge::Proc => WayOut,
            Pledge::Unix | Pledge::Sendfd | Pledge::Recvfd => Ipc,
            Pledge::Wpath | Pledge::Cpath | Pledge::Fattr | Pledge::Chown => Write,
            _ => return None,
        },
        Grant::Path(_, access) | Grant::RuntimePath(_, access) => match access {
            Access::Execute => Exec,
            Access::Connect => Ipc,
            Access::Write | Access::Create | Access::Remove | Access::Attributes => Write,
            Access::Stat | Access::List | Access::Read => return None,
        },
        Grant::Right(..) => return None,
    })
}

pub(crate) fn way_out(grant: Grant) -> Option<&'static str> {
    let Grant::Promise(_, promise) = grant else { return None };
    let is_one = Promise::ways_out(&BTreeSet::from([promise])).next().is_some();
    is_one.then_some("a way out of the sandbox: what the thread starts is not sandboxed")
}
