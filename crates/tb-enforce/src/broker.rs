//! Decides when to act on files for the program: where a Landlock rule could not be bound or would take in secrets.
//!
//! The broker reads a path once, decides on its own copy, and reaches the file by that copy with no
//! symbolic link followed. What it does not take on goes on to Landlock.

use std::{
    fs::File,
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use foldhash::HashSet;
use nix::{errno::Errno, fcntl::OFlag, sys::stat::Mode};
use tb_learn::accesses;
use tb_policy::{
    Access, PathPattern, Paths, Syscall,
    event::{Address, Operation, Target},
    filter::Test,
    grant::{PathIndex, comes_and_goes, is_temporary},
    signature::{Field, Usage},
};
use tb_supervisor::{Call, Task, Verdict};
use tb_trace::rootless::as_seen_by;

use crate::{
    Sandbox,
    acts::{self, Act, act_of},
    callers::Callers,
    calls::is_exec,
    errand::{Errand, Job, terminal_of},
    files::{Ruled, right_for},
    spelled,
    view::View,
};

pub(crate) struct Broker<'a> {
    sandbox: &'a Sandbox<'a>,
    all: PathIndex<'a>,
    /// The entries that are the broker's to serve.
    own: PathIndex<'a>,
    /// Files that a temporary name would stand for, had they not been there before the run.
    older: HashSet<PathBuf>,
    pub(crate) ruled: Ruled,
    view: Option<&'a View>,
    /// Of the files as the program sees them.
    root: Arc<File>,
    pub(crate) callers: Callers,
}

/// The entries of `paths` that can have no Landlock rule.
pub(crate) fn own_entries(
    paths: &Paths,
    is_needed_by_children: impl Fn(&PathPattern) -> bool,
) -> Paths {
    let is_own = |pattern: &PathPattern| {
        let is_starred = pattern.tree().as_ref().unwrap_or(pattern).literal().is_none();
        comes_and_goes(paths, pattern).is_some()
            || is_starred
            || (pattern.as_str().starts_with("/proc/self/") && is_needed_by_children(pattern))
    };
    let is_served = |kind: &Access| is_enforced(*kind) && *kind != Access::Execute;
    let own = paths.iter().filter(|(it, access)| access.iter().any(is_served) && is_own(it));
    own.map(|(pattern, access)| (pattern.clone(), access.clone())).collect()
}

/// Whether Landlock holds this kind of access to paths.
pub(crate) fn is_enforced(access: Access) -> bool {
    !matches!(access, Access::Stat | Access::Attributes | Access::Connect)
}

fn open_flags(operation: &Operation) -> Option<i32> {
    let flags = operation.value(Field::Flags).filter(|_| operation.name().starts_with("open"));
    flags.map(|flags| flags as i32)
}

/// Whether a path is another process's memory, which Landlock keeps from the program and not from tb.
fn pries(path: &Path, process: Task) -> bool {
    path.starts_with("/proc")
        && ["mem", "environ"].iter().any(|name| path.ends_with(name))
        && !path.starts_with(format!("/proc/{process}"))
}

impl<'a> Broker<'a> {
    pub(crate) fn new(
        sandbox: &'a Sandbox,
        view: Option<&'a View>,
        callers: Callers,
    ) -> io::Result<Self> {
        let paths = &sandbox.paths;
        let older = paths
            .keys()
            .filter(|&pattern| is_temporary(paths, pattern))
            .filter_map(|pattern| comes_and_goes(paths, pattern))
            .flat_map(crate::lookup::matches)
            .collect();
        let root = match view {
            Some(view) => view.root().try_clone()?,
            None => File::options().read(true).custom_flags(libc::O_PATH).open("/")?,
        };
        Ok(Self {
            sandbox,
            all: PathIndex::new(paths),
            own: PathIndex::new(&sandbox.brokered),
            older,
            ruled: Ruled::default(),
            view,
            root: root.into(),
            callers,
        })
    }

    pub(crate) fn is_needed(&self) -> bool {
        !self.sandbox.brokered.is_empty() || self.sandbox.rules.watch_paths
    }

    /// Whether it makes every call on a path, so that what is asked about or logged is what is done.
    pub(crate) fn takes_all(&self) -> bool {
        self.sandbox.asks_about_files() || self.sandbox.rules.log_paths()
    }

    /// Whether a call that meets these tests must come to the broker, for the sake of its own entries.
    pub(crate) fn handles(&self, (call, tests): (Syscall, &[Test])) -> bool {
        let serves = |kinds: &[Access]| {
            self.sandbox.brokered.values().any(|held| kinds.iter().any(|kind| held.contains(kind)))
        };
        let only_reads = |test: &Test| {
            test.value == 0 && test.mask & libc::O_CREAT as u32 != 0 && test.mask & 3 == 3
        };
        match act_of(call) {
            None => false,
            Some((Act::Open, _)) if tests.iter().any(only_reads) => {
                serves(&[Access::Read, Access::List])
            }
            Some((Act::Open, _)) => {
                serves(&[Access::Read, Access::List, Access::Write, Access::Create])
            }
            Some(_) => serves(&[Access::Write, Access::Create, Access::Remove]),
        }
    }

    pub(crate) fn grants(&self, path: &Path, access: Access) -> bool {
        let Sandbox { mechanism, variables, paths, .. } = self.sandbox;
        if !mechanism.limits_paths() {
            return true;
        }
        let pattern = spelled(path);
        // A `*` in a name never stands for a secret.
        let is_secret = || {
            variables
                .secrets_around(path)
                .any(|secret| path.starts_with(&secret) && !self.names(&secret))
        };
        let is_older = path.ancestors().any(|part| self.older.contains(part));
        let is_listed = self.all.covers(&pattern, access)
            && (!is_older || self.all.covers_older(paths, &pattern, access))
            && (paths.contains_key(&pattern) || !is_secret());
        is_listed || self.ruled.give(path, access)
    }

    fn names(&self, secret: &Path) -> bool {
        let inside = format!("{}/", spelled(secret));
        let after = (std::ops::Bound::Included(inside.as_str()), std::ops::Bound::Unbounded);
        let first = self.sandbox.paths.range::<str, _>(after).next();
        first.is_some_and(|(first, _)| first.as_str().starts_with(&inside))
    }

    /// Why a path leads to nothing, if it does not.
    fn miss(&self, call: &Call, path: &Path) -> Option<Errno> {
        let (path, flags) =
            (as_seen_by(path, call.task, call.task), OFlag::O_PATH | OFlag::O_NOFOLLOW);
        let failure = acts::open(&self.root, &path, flags, Mode::empty()).err();
        failure.filter(|errno| matches!(errno, Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES))
    }

    /// Makes an operation name the file that it is really about, and need no more than it does.
    pub(crate) fn clarify(&self, call: &Call, operation: &mut Operation) {
        let flags = open_flags(operation);
        let follows = flags.map_or(is_exec(call.syscall), |flags| flags & libc::O_NOFOLLOW == 0);
        let Some(Target::Path(path, _)) = operation.targets.first_mut() else { return };
        if follows && self.sandbox.rules.watch_paths && path.starts_with("/proc") {
            let real = as_seen_by(path, call.task, call.task).canonicalize();
            real.into_iter()
                .filter(|real| !real.starts_with("/proc"))
                .for_each(|real| *path = real);
        }
        // O_CREAT does nothing to a file that is there.
        let path = path.clone();
        if flags.is_some_and(|flags| flags & (libc::O_CREAT | libc::O_EXCL) == libc::O_CREAT)
            && self.sandbox.rules.watch_paths
            && self.miss(call, &path).is_none()
        {
            operation.values[0] &= !libc::O_CREAT as u32;
        }
    }

    /// The errno of an operation that would fail whatever the policy granted.
    pub(crate) fn futile(&self, call: &Call, operation: &Operation) -> Option<Errno> {
        let must_be_new = open_flags(operation).is_some_and(|flags| flags & libc::O_EXCL != 0);
        let usages = operation.paths().map(|(_, usage)| usage).chain([Usage::Create]);
        accesses(operation).zip(usages).find_map(|((path, access), usage)| {
            let makes = access.contains(&Access::Create);
            match self.miss(call, path) {
                None if makes && (must_be_new || usage == Usage::Create) => {
                    Some(if operation.name() == "bind" { Errno::EADDRINUSE } else { Errno::EEXIST })
                }
                Some(Errno::ENOENT) if makes => self.miss(call, path.parent()?),
                miss => miss,
            }
        })
    }

    fn needs(operation: &Operation) -> Vec<(PathBuf, &'static [Access])> {
        // A file that has no name is listed as the kernel shows it.
        let is_nameless =
            open_flags(operation).is_some_and(|it| it & libc::O_TMPFILE == libc::O_TMPFILE);
        let name = |path: &Path| if is_nameless { path.join("#0") } else { path.to_owned() };
        accesses(operation).map(|(path, access)| (name(path), access)).collect()
    }

    /// What an operation needs that neither the policy grants, nor `also`.
    pub(crate) fn lacks(
        &self,
        call: &Call,
        operation: &Operation,
        also: impl Fn(&Path, Access) -> bool,
    ) -> Vec<(PathBuf, Access)> {
        let has = |path: &Path, kind| self.grants(path, kind) || also(path, kind);
        let needs = Self::needs(operation);
        let mut lacks: Vec<(PathBuf, Access)> = match operation.files().next() {
            Some(file) if is_exec(call.syscall) => {
                let files = crate::files_to_run(file.to_owned());
                files.into_iter().map(|file| (file, Access::Execute)).collect()
            }
            _ if self.nameless(call, operation).is_some() => Vec::new(),
            _ => (needs.iter())
                .flat_map(|(path, access)| access.iter().map(|&kind| (path.clone(), kind)))
                .collect(),
        };
        // As under Landlock, what is moved or linked must gain nothing by it.
        if let [(from, _), (to, _)] = &needs[..]
            && (!has(from, Access::Create)
                || self.sandbox.variables.secrets_around(from).next().is_some())
        {
            for kind in [Access::Read, Access::Write, Access::Execute] {
                let gains = |from: &Path, to: &Path| has(to, kind) && !has(from, kind);
                lacks.extend(gains(from, to).then(|| (from.clone(), kind)));
                let is_directory = from.symlink_metadata().is_ok_and(|it| it.is_dir());
                let gains_inside = gains(&from.join("x"), &to.join("x"));
                let is_told = is_directory || !self.sandbox.asks_about_files();
                lacks.extend((gains_inside && is_told).then(|| (from.join("x"), kind)));
            }
        }
        lacks.retain(|(path, kind)| is_enforced(*kind) && !has(path, *kind));
        lacks
    }

    /// The descriptor behind `/proc/self/fd/N`. Once an operation is clear, that has no other name.
    fn nameless(&self, call: &Call, operation: &Operation) -> Option<u64> {
        let path = open_flags(operation).and(operation.paths().next())?.0;
        let number = path.strip_prefix("/proc/self/fd").ok()?.to_str()?.parse().ok();
        number.filter(|_| self.takes_all() && act_of(call.syscall).is_some())
    }

    /// Whether the policy grants an operation, and Landlock would refuse it.
    fn must_serve(&self, call: &Call, operation: &Operation) -> bool {
        let (barriers, needs) = (&self.sandbox.rules.barriers, Self::needs(operation));
        let is_own = |path: &Path, kind| {
            let is_withheld =
                || barriers.rights() & right_for(kind) != 0 && !self.ruled.give(path, kind);
            self.own.covers(&spelled(path), kind) || is_withheld()
        };
        // What has no rule of its own would seem to gain by moving to where there is one.
        let is_moved_in =
            needs.len() == 2 && barriers.rights() != 0 && is_own(&needs[0].0, Access::Remove);
        (is_moved_in
            || needs.iter().any(|(path, access)| access.iter().any(|&it| is_own(path, it))))
            && self.lacks(call, operation, |_, _| false).is_empty()
    }

    fn job(
        &self,
        call: &Call,
        operation: &Operation,
        link_text: Vec<u8>,
        process: Task,
    ) -> Result<Job, i32> {
        let copy = |descriptor| {
            tb_supervisor::proc::copy_descriptor(process, descriptor).map_err(|it| it as i32)
        };
        if let Some(descriptor) = self.nameless(call, operation) {
            return copy(descriptor).map(Job::Reopen);
        }
        if let Some(&Address::Internet(address)) = operation.address() {
            return Ok(Job::OnPort { socket: copy(call.arguments[0])?, address });
        }
        let (act, position) = act_of(call.syscall).ok_or(libc::EACCES)?;
        let mut paths: Vec<PathBuf> = accesses(operation)
            .map(|(path, _)| as_seen_by(path, process, call.task).into())
            .collect();
        let is_held = |path: &PathBuf| self.view.is_some_and(|view| view.holds_in_place(path));
        match (act, &paths[..]) {
            // The path is empty, or tb may not read it.
            (_, []) => return Err(libc::ENOENT),
            (_, [path, ..]) if pries(path, process) => return Err(libc::EACCES),
            (Act::Rename | Act::Remove | Act::RemoveDirectory, _) if paths.iter().any(is_held) => {
                return Err(libc::EBUSY);
            }
            (Act::Open, [path]) if path == "/dev/tty" => {
                paths[0] = terminal_of(call.task).ok_or(libc::ENXIO)?;
            }
            (Act::Bind, [path]) => {
                let can_be_swapped = self.view.is_some()
                    || self.sandbox.asks_about_files()
                    || path.ancestors().skip(1).any(|above| self.grants(above, Access::Remove));
                let (socket, path) = (copy(call.arguments[0])?, path.clone());
                return Ok(Job::BindPath { socket, path, can_be_swapped });
            }
            _ => {}
        }
        Ok(Job::OnPaths { act, paths, argument: call.arguments[position], link_text })
    }

    /// How tb is to make a call that is allowed, or else its verdict. `on_port` says that it is for a
    /// TCP port that Landlock would refuse.
    pub(crate) fn errand(
        &self,
        call: &Call,
        operation: &Operation,
        link_text: Vec<u8>,
        on_port: bool,
    ) -> Result<Errand, Verdict> {
        // Landlock lets anybody have a bare handle, and one cannot be handed in.
        let is_handle = open_flags(operation).is_some_and(|flags| flags & libc::O_PATH != 0);
        let is_on_path = act_of(call.syscall).is_some_and(|(act, _)| match act {
            Act::Bind => matches!(operation.address(), Some(Address::Unix(_))),
            _ => !is_handle,
        });
        if !on_port && !(is_on_path && (self.takes_all() || self.must_serve(call, operation))) {
            return Err(Verdict::Continue);
        }
        const MAKING: i32 = libc::O_CREAT | (libc::O_TMPFILE & !libc::O_DIRECTORY);
        let is_plain = open_flags(operation).is_some_and(|flags| flags & MAKING == 0)
            && !operation.files().any(|path| path.starts_with("/proc"));
        let Some(caller) = self.callers.find(call.task, is_plain) else {
            let is_alone = self.sandbox.asks_about_files();
            return Err(if is_alone { Verdict::Fail(libc::EACCES) } else { Verdict::Continue });
        };
        let job = self.job(call, operation, link_text, caller.process).map_err(Verdict::Fail)?;
        let (operation, root) = (operation.clone(), self.root.clone());
        Ok(Errand { job, operation, caller, root, is_last_word: self.takes_all() })
    }
}
