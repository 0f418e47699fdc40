//! The user behind `sudo`.

use std::{
    env,
    ffi::{CString, OsString},
    io,
    path::PathBuf,
};

use nix::{
    errno::Errno,
    sys::prctl::set_dumpable,
    unistd::{self, Gid, Uid, User},
};
use tb_policy::Variables;

/// The user who ran tb through `sudo`. The program runs as them, and tb's files are theirs.
#[derive(Clone, Debug)]
pub struct Invoker {
    pub uid: Uid,
    pub gid: Gid,
    groups: Vec<u32>,
    account: Option<User>,
    is_assumed: bool,
}

/// A static glibc would load the host's name-service modules, which may be built for another.
#[cfg(target_feature = "crt-static")]
fn look_only_in_files() {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const libc::c_char, how: *const libc::c_char) -> i32;
    }
    for database in [c"passwd", c"group", c"initgroups"] {
        // SAFETY: both strings end in NUL.
        unsafe { __nss_configure_lookup(database.as_ptr(), c"files".as_ptr()) };
    }
}

pub fn account(uid: Uid) -> nix::Result<Option<User>> {
    #[cfg(target_feature = "crt-static")]
    look_only_in_files();
    User::from_uid(uid)
}

impl Invoker {
    /// `None` unless tb is root through somebody else's `sudo`.
    pub fn find() -> io::Result<Option<Self>> {
        let id = |name| env::var(name).ok()?.parse::<u32>().ok();
        let Some(uid) = id("SUDO_UID").filter(|&uid| uid != 0 && Uid::effective().is_root()) else {
            return Ok(None);
        };
        let account = account(uid.into())?;
        let own_group = account.as_ref().map_or(Gid::from_raw(uid), |account| account.gid);
        let gid = id("SUDO_GID").map_or(own_group, Gid::from_raw);
        let groups = match &account {
            Some(account) => unistd::getgrouplist(&CString::new(&*account.name)?, gid)?,
            None => vec![gid],
        };
        let groups = groups.into_iter().map(Gid::as_raw).collect();
        Ok(Some(Self { uid: uid.into(), gid, groups, account, is_assumed: false }))
    }

    /// `$HOME` and `$CWD` for a program that is started here, as `invoker` or else as tb's user.
    pub fn variables(invoker: Option<&Self>) -> Variables {
        let own_home = || env::var_os("HOME").map(PathBuf::from);
        let home = invoker.map_or_else(own_home, |user| Some(user.account.as_ref()?.dir.clone()));
        Variables {
            home: home.and_then(|home| home.canonicalize().ok()),
            cwd: env::current_dir().ok(),
        }
    }

    /// Undoes what `sudo` did to the environment, as far as that can be known.
    pub(crate) fn restore(&self, environment: &mut Vec<(OsString, OsString)>) {
        const OF_ROOT: [&str; 5] = ["HOME", "USER", "LOGNAME", "SHELL", "MAIL"];
        environment.retain(|(name, _)| {
            !name.as_encoded_bytes().starts_with(b"SUDO_")
                && !OF_ROOT.iter().any(|root| name == root)
        });
        if let Some(User { name, dir, shell, .. }) = self.account.clone() {
            let values = [dir.into(), name.clone().into(), name.into(), shell.into()];
            environment.extend(OF_ROOT.map(OsString::from).into_iter().zip(values));
        }
    }

    /// Gives up root for good, on all of tb's threads.
    pub fn assume(self) -> nix::Result<Self> {
        if !self.is_assumed {
            unistd::setgroups(&self.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
            unistd::setresgid(self.gid, self.gid, self.gid)?;
            unistd::setresuid(self.uid, self.uid, self.uid)?;
            // Changing user hides a process from that user, and tb must see its own child.
            set_dumpable(true)?;
        }
        Ok(Self { is_assumed: true, ..self })
    }

    /// The same in a forked child, where libc would wait for threads that only the parent has.
    pub(crate) fn assume_in_child(&self) -> nix::Result<()> {
        if self.is_assumed {
            return Ok(());
        }
        set_thread_ids([self.uid.as_raw(); 3], [self.gid.as_raw(); 3], &self.groups)?;
        set_dumpable(true)
    }
}

/// Sets the calling thread's real, effective and saved ids, where libc would set every thread's.
/// `u32::MAX` leaves one as it is.
pub fn set_thread_ids(user: [u32; 3], group: [u32; 3], groups: &[u32]) -> nix::Result<()> {
    // SAFETY: the kernel only reads the list, and the other calls take no pointers.
    unsafe {
        Errno::result(libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()))?;
        Errno::result(libc::syscall(libc::SYS_setresgid, group[0], group[1], group[2]))?;
        Errno::result(libc::syscall(libc::SYS_setresuid, user[0], user[1], user[2])).map(drop)
    }
}
