//! The Landlock ruleset.

use std::{
    fs::{self, File},
    os::fd::{OwnedFd, RawFd},
    path::{Path, PathBuf},
};

use landlock::{
    AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, NetPort, PathBeneath, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr,
};
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use tb_learn::landlock::{RIGHTS, Scope, TRUNCATE, ports, rights};
use tb_policy::{Access, Direction, PathPattern, Paths, Pledge, Rule, Variables, grant::PathIndex};
use tb_supervisor::Task;
use tb_trace::rootless::as_seen_by;

use crate::{Error, Mechanism, Sandbox};

pub(crate) struct Ruleset {
    rules: RulesetCreated,
    pub(crate) descriptor: OwnedFd,
    handled: u64,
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

/// The files that there are for a pattern now.
pub(crate) fn matches(pattern: &PathPattern) -> Vec<PathBuf> {
    if let Some(path) = pattern.literal() {
        return vec![path];
    }
    let fixed = pattern.fixed_part();
    let rest = pattern.as_str()[fixed.as_str().len()..].trim_start_matches('/');
    let wanted: Vec<&str> = rest.split('/').collect();
    wanted.iter().fold(fixed.literal().into_iter().collect(), |found: Vec<PathBuf>, name| {
        let entries = found
            .iter()
            .filter_map(|directory| fs::read_dir(directory).ok())
            .flatten()
            .filter_map(Result::ok);
        let fits = |entry: &fs::DirEntry| {
            PathPattern::spelling_covers(
                name,
                &tb_policy::text::escape(entry.file_name().as_encoded_bytes()),
            )
        };
        entries.filter(fits).map(|entry| entry.path()).collect()
    })
}

impl Ruleset {
    /// Refuses if the kernel cannot enforce a part of the policy that seccomp does not already.
    pub(crate) fn new(sandbox: &Sandbox) -> Result<Self, Error> {
        let abi = abi().unwrap_or(0);
        let allows = |rule| sandbox.calls.plan.allows(Rule::spelled(rule));
        let can_truncate = ["truncate", "openat", "open", "openat2"].into_iter().any(allows)
            || sandbox.calls.promises.as_ref().is_some_and(|promises| {
                promises.contains(&Pledge::Fattr) && promises.contains(&Pledge::Wpath)
            });
        let limits_ports = sandbox.mechanism != Mechanism::Pledge;
        let can_use_tcp = ["socket(AF_INET, SOCK_STREAM)", "socket(AF_INET6, SOCK_STREAM)"]
            .into_iter()
            .any(allows);
        for (least, is_needed, part, need) in [
            (2, true, "the policy's paths", "Landlock ABI 2 (Linux 5.19)"),
            (3, can_truncate, "which files may be truncated", "Landlock ABI 3 (Linux 6.2)"),
            (
                4,
                limits_ports && can_use_tcp,
                "the policy's TCP ports",
                "Landlock ABI 4 (Linux 6.7)",
            ),
        ] {
            if is_needed && abi < least {
                return Err(Error::Kernel { part, need });
            }
        }

        // Where seccomp rules out truncating by name, truncating needs the right to write. Leaving
        // it unhandled then spares every open a walk up to the root.
        let handled = RIGHTS.iter().fold(0, |all, (_, bit, _)| all | bit)
            & if can_truncate { !0 } else { !TRUNCATE };
        let directions =
            [(Direction::Bind, AccessNet::BindTcp), (Direction::Connect, AccessNet::ConnectTcp)];
        let limited = directions.into_iter().filter(|_| limits_ports && abi >= 4);
        let limited: Vec<_> = limited
            .filter_map(|(direction, right)| Some((right, ports(&sandbox.tree, direction)?)))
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
            rules,
            handled,
            descriptor: descriptor
                .ok_or(Error::Kernel { part: "the policy's paths", need: "Landlock" })?,
        })
    }

    /// Adds a rule for each path that exists. `process` is the one that `/proc/self` stands for.
    pub(crate) fn allow(
        &mut self,
        paths: &Paths,
        process: Task,
        variables: &Variables,
    ) -> Result<(), Error> {
        let index = PathIndex::new(paths);
        let is_near_secret = |path: &Path| variables.secrets_around(path).next().is_some();
        let open = |path: &Path| {
            let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC);
            match openat2(AT_FDCWD, path, how.resolve(ResolveFlag::RESOLVE_NO_SYMLINKS)) {
                // A link is followed unless it leads to a secret, or an earlier run could have planted it.
                Err(nix::Error::ELOOP) => {
                    let can_be_made = |part: &Path| {
                        index.covers(&Variables::default().generalise(part), Access::Create)
                    };
                    let real = path.canonicalize().ok().filter(|real| {
                        !is_near_secret(real) && !path.ancestors().any(can_be_made)
                    })?;
                    openat2(AT_FDCWD, &real, how).ok().map(File::from)
                }
                opened => opened.ok().map(File::from),
            }
        };
        for (pattern, access) in paths {
            let tree = pattern.tree();
            let named = tree.as_ref().unwrap_or(pattern);
            let is_starred = named.literal().is_none();
            // What processes there are changes all the time, so those are the broker's.
            if (is_starred && named.as_str().starts_with("/proc/"))
                || crate::broker::is_temporary(paths, pattern)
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
                let rights =
                    BitFlags::<AccessFs>::from_bits_truncate(rights(access, scope) & self.handled);
                if !rights.is_empty() {
                    (&mut self.rules).add_rule(PathBeneath::new(file, rights))?;
                }
            }
        }
        Ok(())
    }
}
