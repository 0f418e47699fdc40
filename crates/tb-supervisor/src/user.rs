//! The user behind `sudo`.

use std::{
    env,
    ffi::{CString, OsString},
    io,
    path::PathBuf,
};

use nix::unistd::{self, Gid, Uid, User};
use tb_policy::Variables;

/// The user who ran tb through `sudo`. The program runs as them, and tb's files are theirs.
#[derive(Clone, Debug)]
pub struct Invoker {
    pub uid: Uid,
    pub gid: Gid,
    groups: Vec<Gid>,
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

    /// The same user, for a tb that has already become them.
    pub fn assumed(self) -> Self {
        Self { is_assumed: true, ..self }
    }

    /// Gives up root for good. It allocates nothing, so a forked child may call it.
    pub(crate) fn assume(&self) -> nix::Result<()> {
        if self.is_assumed {
            return Ok(());
        }
        unistd::setgroups(&self.groups)?;
        unistd::setresgid(self.gid, self.gid, self.gid)?;
        unistd::setresuid(self.uid, self.uid, self.uid)?;
        // Changing user hides a process from that user, and tb must see its own child.
        nix::sys::prctl::set_dumpable(true)
    }
}
