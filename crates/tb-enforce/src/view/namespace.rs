//! Makes a user and a mount namespace in a short-lived child, and keeps them for the program.

use std::{
    ffi::{CStr, CString},
    fmt,
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::{fs::OpenOptionsExt, net::UnixStream},
};

use libc::{AT_FDCWD, AT_RECURSIVE, MOUNT_ATTR_NODEV, MOUNT_ATTR_RDONLY};
use nix::{
    errno::Errno,
    mount::{MsFlags, mount},
    sched::{CloneFlags, setns, unshare},
    sys::wait::waitpid,
    unistd::{Pid, chdir, fchdir, getegid, geteuid},
};
use tb_policy::text::Printable;

use super::ViewError;

const BOTH: i32 = libc::CLONE_NEWUSER | libc::CLONE_NEWNS;
const NOTHING: Option<&CStr> = None;

pub(super) enum Change {
    ReadOnly(CString),
    HideDirectory(CString),
    HideFile(CString),
    /// Keeps directories from being renamed.
    Pin(Vec<CString>),
    /// Keeps a symbolic link from being replaced.
    PinLink(CString),
    /// Looks the working directory up again, through the new mounts.
    Enter(CString),
    /// Mounts that come from a more privileged namespace can be neither undone nor looked under.
    Lock,
}

impl fmt::Display for Change {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (verb, path) = match self {
            Self::ReadOnly(path)
            | Self::HideDirectory(path)
            | Self::HideFile(path)
            | Self::PinLink(path) => ("mount on", path),
            Self::Enter(path) => ("enter", path),
            Self::Pin(_) | Self::Lock => return formatter.write_str("lock the mounts"),
        };
        write!(formatter, "{verb} {}", Printable(path.to_string_lossy()))
    }
}

fn bind(from: &CStr, onto: &CStr) -> nix::Result<()> {
    mount(Some(from), onto, NOTHING, MsFlags::MS_BIND | MsFlags::MS_REC, NOTHING)
}

/// Sets attributes on a mount and those beneath it, and keeps new mounts from turning up there.
fn restrict(path: &CStr, attr_set: u64) -> nix::Result<()> {
    let change =
        libc::mount_attr { attr_set, attr_clr: 0, propagation: libc::MS_PRIVATE, userns_fd: 0 };
    let (path, size) = (path.as_ptr(), size_of_val(&change));
    // SAFETY: the kernel only reads the path and `change`.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_mount_setattr, AT_FDCWD, path, AT_RECURSIVE, &change, size)
    })
    .map(drop)
}

/// Mounts a copy of `path` on it, after `meanwhile`. A link there is not followed.
fn mount_on_itself(path: &CStr, meanwhile: impl FnOnce() -> nix::Result<()>) -> nix::Result<()> {
    let copying = libc::OPEN_TREE_CLONE | (AT_RECURSIVE | libc::AT_SYMLINK_NOFOLLOW) as u32;
    let (at, itself, flags) = (path.as_ptr(), c"".as_ptr(), libc::MOVE_MOUNT_F_EMPTY_PATH);
    // SAFETY: the kernel only reads the paths.
    unsafe {
        let copy = Errno::result(libc::syscall(libc::SYS_open_tree, AT_FDCWD, at, copying))?;
        meanwhile()?;
        Errno::result(libc::syscall(libc::SYS_move_mount, copy, itself, AT_FDCWD, at, flags))?;
    }
    Ok(())
}

/// A directory cannot be renamed while anything is mounted on it, wherever that is. Mounting in
/// place would stop files moving across it, so the mounts are stacked out of sight, under /proc.
fn pin(directories: &[CString]) -> nix::Result<()> {
    const STACK: &CStr = c"/proc";
    mount_on_itself(STACK, || directories.iter().try_for_each(|directory| bind(directory, STACK)))
}

impl Change {
    /// It allocates nothing.
    fn make(&self) -> nix::Result<()> {
        match self {
            // Only what is not yet a mount needs one of its own.
            Self::ReadOnly(path) => restrict(path, MOUNT_ATTR_RDONLY)
                .or_else(|_| bind(path, path).and_then(|()| restrict(path, MOUNT_ATTR_RDONLY))),
            Self::HideDirectory(path) => {
                mount(Some(c"tb"), &**path, Some(c"tmpfs"), MsFlags::MS_RDONLY, Some(c"mode=555"))
            }
            // Not even root can open a device on such a mount.
            Self::HideFile(path) => bind(c"/dev/null", path)
                .and_then(|()| restrict(path, MOUNT_ATTR_RDONLY | MOUNT_ATTR_NODEV)),
            Self::Pin(directories) if directories.is_empty() => Ok(()),
            Self::Pin(directories) => pin(directories),
            Self::PinLink(path) => mount_on_itself(path, || Ok(())),
            Self::Enter(path) => chdir(&**path),
            Self::Lock => unshare(CloneFlags::from_bits_retain(BOTH)),
        }
    }
}

pub(super) struct Namespace {
    user: File,
    mounts: File,
    cwd: File,
    pub(super) root: File,
}

/// Every id stays itself if tb may arrange that, and otherwise its own do.
fn map_ids(maker: Pid) -> io::Result<()> {
    for (map, own) in [("uid_map", geteuid().as_raw()), ("gid_map", getegid().as_raw())] {
        let unchanged = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [first, _, count] => format!("{first} {first} {count}\n"),
            _ => String::new(),
        };
        let all: String =
            fs::read_to_string(format!("/proc/self/{map}"))?.lines().map(unchanged).collect();
        fs::write(format!("/proc/{maker}/{map}"), all).or_else(|_| {
            fs::write(format!("/proc/{maker}/setgroups"), "deny")?;
            fs::write(format!("/proc/{maker}/{map}"), format!("{own} {own} 1"))
        })?;
    }
    Ok(())
}

fn unavailable(step: impl ToString) -> impl FnOnce(io::Error) -> ViewError {
    move |error| ViewError::Unavailable {
        step: step.to_string(),
        errno: Errno::from_raw(error.raw_os_error().unwrap_or(libc::EPERM)),
    }
}

impl Namespace {
    pub(super) fn new(changes: &[Change]) -> Result<Self, ViewError> {
        let (ours, mut theirs) = UnixStream::pair().map_err(unavailable("make them"))?;
        // SAFETY: this is a fork, and the child makes only plain syscalls until it exits.
        let maker = unsafe { libc::syscall(libc::SYS_clone, BOTH | libc::SIGCHLD, 0, 0, 0, 0) };
        let maker =
            Errno::result(maker).map_err(io::Error::from).map_err(unavailable("make them"))?;
        if maker == 0 {
            drop(ours);
            // It makes each change when told to, answers with the errno, and lasts until tb hangs up.
            let mut changes = changes.iter();
            while let (Ok(()), Some(change)) = (theirs.read_exact(&mut [0]), changes.next()) {
                let _ = theirs.write_all(&[change.make().err().map_or(0, |errno| errno as u8)]);
            }
            // SAFETY: it ends the child without running the parent's exit handlers.
            unsafe { libc::_exit(0) }
        }
        drop(theirs);
        let maker = Pid::from_raw(maker as i32);
        let namespace = Self::direct(maker, ours, changes);
        let _ = waitpid(maker, None);
        namespace
    }

    fn direct(maker: Pid, mut line: UnixStream, changes: &[Change]) -> Result<Self, ViewError> {
        let keep = |name: &str, flags| {
            let path = format!("/proc/{maker}/{name}");
            File::options()
                .read(true)
                .custom_flags(flags)
                .open(path)
                .map_err(unavailable("join them"))
        };
        map_ids(maker).map_err(unavailable("map its user into them"))?;
        let user = keep("ns/user", 0)?;
        for change in changes {
            let mut errno = [0];
            let answered = line.write_all(&[0]).and_then(|()| line.read_exact(&mut errno));
            answered
                .and_then(|()| match errno {
                    [0] => Ok(()),
                    [errno] => Err(io::Error::from_raw_os_error(errno.into())),
                })
                .map_err(unavailable(change))?;
        }
        let (cwd, root) = (keep("cwd", libc::O_PATH)?, keep("root", libc::O_PATH)?);
        Ok(Self { user, mounts: keep("ns/mnt", 0)?, cwd, root })
    }

    pub(super) fn enter(&self) -> nix::Result<()> {
        for namespace in [&self.user, &self.mounts] {
            setns(namespace, CloneFlags::empty())?;
        }
        fchdir(&self.cwd)
    }
}
