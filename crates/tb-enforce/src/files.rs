//! The Landlock ruleset.

use std::{
    fs::{self, File},
    os::{
        fd::{AsRawFd, OwnedFd, RawFd},
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use landlock::{
    AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, NetPort, PathBeneath, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr,
};
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use tb_learn::landlock::{OF_FILE, RIGHTS, Scope, TRUNCATE, rights};
use tb_policy::{Access, Direction, Pledge, Rule, grant::PathIndex};
use tb_supervisor::Task;
use tb_trace::rootless::as_seen_by;

use crate::{Error, Sandbox, lookup::matches, spelled};

const REFER: u64 = AccessFs::Refer as u64;
const RUNNING: u64 = AccessFs::Execute as u64 | AccessFs::ReadFile as u64;

pub(crate) struct Ruleset<'a> {
    sandbox: &'a Sandbox<'a>,
    rules: RulesetCreated,
    pub(crate) descriptor: OwnedFd,
    handled: u64,
    ruled: Ruled,
}

/// The right that stands for a kind of access.
pub(crate) fn right_for(access: Access) -> u64 {
    (match access {
        Access::List => AccessFs::ReadDir,
        Access::Read => AccessFs::ReadFile,
        Access::Write => AccessFs::WriteFile,
        Access::Create => AccessFs::MakeReg,
        Access::Remove => AccessFs::RemoveFile,
        Access::Execute => AccessFs::Execute,
        Access::Stat | Access::Attributes | Access::Connect => return 0,
    }) as u64
}

/// The files that have a rule: where each was, which it is, and its rights.
#[derive(Default)]
pub(crate) struct Ruled(foldhash::HashMap<PathBuf, ((u64, u64), u64)>);

impl Ruled {
    /// Whether Landlock is sure to allow an access.
    pub(crate) fn give(&self, path: &Path, access: Access) -> bool {
        let is_of_directory = matches!(access, Access::Create | Access::Remove);
        path.ancestors().skip(is_of_directory.into()).any(|part| {
            self.0.get(part).is_some_and(|&(identity, rights)| {
                rights & right_for(access) != 0
                    && part.symlink_metadata().is_ok_and(|it| (it.dev(), it.ino()) == identity)
            })
        })
    }
}

fn handle(path: &Path) -> Option<File> {
    File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path).ok()
}

fn path_of(file: &File) -> Option<PathBuf> {
    fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
}

/// A handle on a file that no link leads to.
fn direct_handle(path: &Path) -> Option<File> {
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC);
    let how = how.resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    match openat2(AT_FDCWD, path, how) {
        // A file can lie deeper than one call can name.
        Err(nix::Error::ENAMETOOLONG) => {
            let top = File::open("/").ok()?;
            path.iter().try_fold(top, |above, name| openat2(above, name, how).ok().map(File::from))
        }
        // A sandbox around tb may take the call away.
        Err(nix::Error::ENOSYS) => handle(path)
            .filter(|file| path_of(file).is_some_and(|real| real == path) && !path.is_symlink()),
        opened => opened.ok().map(File::from),
    }
}

/// The kernel's version of Landlock.
pub fn abi() -> nix::Result<i64> {
    // SAFETY: with this flag, the call reads nothing and returns the version.
    nix::Error::result(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0, 0, 1) })
}

/// It allocates nothing, so a forked child may call it.
pub(crate) fn restrict_self(ruleset: RawFd) -> nix::Result<()> {
    // SAFETY: the call takes no pointers.
    nix::Error::result(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset, 0) })
        .map(drop)
}

impl<'a> Ruleset<'a> {
    /// Refuses if the kernel cannot enforce a part of the policy that seccomp does not already.
    pub(crate) fn new(sandbox: &'a Sandbox) -> Result<Self, Error> {
        let (abi, limits_paths) = (abi().unwrap_or(0), sandbox.mechanism.limits_paths());
        let withheld = sandbox.rules.barriers.rights();
        let is_asking = sandbox.options.asker.is_some();
        let allows = |rule| is_asking || sandbox.calls.plan.allows(Rule::spelled(rule));
        let can_truncate = ["truncate", "openat", "open", "openat2"].into_iter().any(allows)
            || sandbox.calls.promises.as_ref().is_some_and(|promises| {
                promises.contains(&Pledge::Fattr) && promises.contains(&Pledge::Wpath)
            });
        let can_truncate = if limits_paths { can_truncate } else { withheld & TRUNCATE != 0 };
        let can_use_tcp = sandbox.calls.can_use_tcp();
        let needs_ports =
            (sandbox.mechanism.limits_ports() && can_use_tcp) || sandbox.rules.deny_ports();
        let first = if limits_paths { "the policy's paths" } else { "`deny` and `log` rules" };
        for (least, is_needed, part, need) in [
            (2, true, first, "Landlock ABI 2 (Linux 5.19)"),
            (3, can_truncate, "which files may be truncated", "Landlock ABI 3 (Linux 6.2)"),
            (4, needs_ports, "the policy's TCP ports", "Landlock ABI 4 (Linux 6.7)"),
        ] {
            if is_needed && abi < least {
                return Err(Error::Kernel { part, need });
            }
        }

        // Where seccomp rules out truncating by name, truncating needs the right to write. Leaving
        // it unhandled then spares every open a walk up to the root.
        let all = RIGHTS.iter().fold(0, |all, (_, bit, _)| all | bit);
        let handled = if limits_paths { all } else { withheld | REFER }
            & if can_truncate { !0 } else { !TRUNCATE };
        let directions =
            [(Direction::Bind, AccessNet::BindTcp), (Direction::Connect, AccessNet::ConnectTcp)];
        let limited = directions.into_iter().filter(|_| abi >= 4);
        let limited: Vec<_> = limited
            .filter_map(|(direction, right)| {
                Some((right, sandbox.rules.ports(sandbox.granted_ports(direction), direction)?))
            })
            .collect();
        let mut attributes =
            landlock::Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        attributes = attributes.handle_access(BitFlags::<AccessFs>::from_bits_truncate(handled))?;
        for (right, _) in &limited {
            attributes = attributes.handle_access(*right)?;
        }
        let mut rules = attributes.create()?;
        for (right, ports) in limited {
            for port in ports {
                rules = rules.add_rule(NetPort::new(port, right))?;
            }
        }
        let descriptor = rules.try_clone().ok().and_then(Into::into);
        Ok(Self {
            sandbox,
            ruled: Ruled::default(),
            rules,
            handled,
            descriptor: descriptor
                .ok_or(Error::Kernel { part: "the policy's paths", need: "Landlock" })?,
        })
    }

    /// Adds a rule for `file`. What a denial beneath it withholds goes to each of its entries in turn.
    fn grant(&mut self, file: File, rights: u64, is_policys: bool) -> Result<(), Error> {
        let Some(metadata) = file.metadata().ok().filter(|it| !it.is_symlink()) else {
            return Ok(());
        };
        let rights = rights & self.handled & if metadata.is_dir() { !0 } else { OF_FILE };
        let mut withheld = 0;
        if self.sandbox.rules.are_about_paths() {
            let Some(path) = path_of(&file) else { return Ok(()) };
            let (here, for_entries) = self.sandbox.rules.barriers.withheld(&path);
            let passed_on = for_entries & rights;
            withheld = here;
            let entries = (passed_on != 0).then(|| fs::read_dir(&path).ok()).flatten();
            for entry in entries.into_iter().flatten().flatten() {
                handle(&entry.path()).map_or(Ok(()), |it| self.grant(it, passed_on, is_policys))?;
            }
            if is_policys {
                let identity = (metadata.dev(), metadata.ino());
                self.ruled.0.entry(path).or_insert((identity, 0)).1 |= rights & !withheld;
            }
        }
        let rights = BitFlags::<AccessFs>::from_bits_truncate(rights & !withheld);
        if !rights.is_empty() {
            (&mut self.rules).add_rule(PathBeneath::new(file, rights))?;
        }
        Ok(())
    }

    /// Adds the rules. `process` is the one that `/proc/self` stands for.
    pub(crate) fn fill(mut self, process: Task) -> Result<(Ruled, OwnedFd), Error> {
        let everywhere = match self.sandbox.mechanism.limits_paths() {
            false => Some((!0, true)),
            // No right can be added later, and tb cannot run a file for the program. So tb alone
            // decides what is read and run.
            true => self.sandbox.asks_about_files().then_some((RUNNING, false)),
        };
        if let Some((root, (rights, is_policys))) = handle("/".as_ref()).zip(everywhere) {
            self.grant(root, rights, is_policys)?;
        }
        if self.sandbox.mechanism.limits_paths() {
            self.allow(process)?;
        }
        Ok((self.ruled, self.descriptor))
    }

    /// Adds a rule for each path that exists.
    fn allow(&mut self, process: Task) -> Result<(), Error> {
        let Sandbox { paths, variables, .. } = self.sandbox;
        let index = PathIndex::new(paths);
        let is_near_secret = |path: &Path| variables.secrets_around(path).next().is_some();
        let open = |path: &Path| {
            // A link is followed unless it leads to a secret, or an earlier run could have planted it.
            let can_be_made = |part: &Path| index.covers(&spelled(part), Access::Create);
            let may_follow =
                |real: &PathBuf| !is_near_secret(real) && !path.ancestors().any(can_be_made);
            direct_handle(path)
                .or_else(|| direct_handle(&path.canonicalize().ok().filter(may_follow)?))
        };
        for (pattern, access) in paths {
            let tree = pattern.tree();
            let named = tree.as_ref().unwrap_or(pattern);
            let is_starred = named.literal().is_none();
            // What processes there are changes all the time, so those are the broker's.
            if (is_starred && named.as_str().starts_with("/proc/"))
                || tb_policy::grant::is_temporary(paths, pattern)
            {
                continue;
            }
            // A link that a `*` stands for could lead anywhere.
            let fixed = named.fixed_part().literal().unwrap_or_default();
            let is_plain = |path: &PathBuf| {
                !is_near_secret(path)
                    && !path.ancestors().take_while(|part| *part != fixed).any(Path::is_symlink)
            };
            for path in matches(named).into_iter().filter(|path| !is_starred || is_plain(path)) {
                let Some(file) = open(&as_seen_by(&path, process, process)) else { continue };
                let scope = match file.metadata().is_ok_and(|metadata| metadata.is_dir()) {
                    false => Scope::File,
                    true if tree.is_some() => Scope::Tree,
                    true => Scope::Directory,
                };
                self.grant(file, rights(access, scope), true)?;
            }
        }
        Ok(())
    }
}
