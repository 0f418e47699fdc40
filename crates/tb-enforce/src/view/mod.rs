//! The files as the program sees them: some hidden, and some read-only.

mod namespace;

use std::{
    collections::BTreeSet,
    ffi::CString,
    fs::{self, File},
    io::{
        self,
        ErrorKind::{NotADirectory, NotFound},
    },
    os::{
        fd::{AsRawFd, BorrowedFd},
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Path, PathBuf},
};

use nix::{
    errno::Errno,
    fcntl::{F_GETFD, F_GETFL, OFlag, fcntl},
    sys::stat::Mode,
    unistd::{AccessFlags, Whence, access, geteuid, lseek},
};
use tb_policy::{PathPattern, Restrictions, Variables, text::Printable};
use tb_supervisor::proc;

use self::namespace::{Change, Namespace};
use crate::{
    Error, acts,
    lookup::{links_on_the_way, matches},
};

#[derive(Debug, thiserror::Error)]
pub enum ViewError {
    #[error(
        "hiding files and making them read-only need user and mount namespaces, and tb cannot {step}: {}; \
         they may be turned off (user.max_user_namespaces, kernel.unprivileged_userns_clone, AppArmor), \
         or ruled out by a container or a sandbox around tb, so allow them or use a `deny` rule", .errno.desc()
    )]
    Unavailable { step: String, errno: Errno },
    #[error("cannot make {} read-only, as there is no such file; make it, or take it off the list", Printable(.0))]
    Missing(PathPattern),
    #[error("cannot tell what {} is: {}; fix that, or take it off the list", Printable(.0), .1)]
    Unseen(PathPattern, io::Error),
    #[error("{0} is hidden, and the working directory is in it; run from elsewhere")]
    HoldsCwd(String),
    #[error(
        "the program would inherit {1} as descriptor {0}, which leads round the mounts; close it first"
    )]
    Inherited(u32, String),
}

pub(crate) struct View {
    namespace: Namespace,
    /// The paths that are mounted on.
    covered: Vec<PathBuf>,
}

fn shown(path: &Path) -> String {
    Printable(path.display()).to_string()
}

/// The files that a pattern stands for now, with links followed. `DIRECTORY/*` is the directory.
/// The links on the way go in `links`.
fn files(
    pattern: &PathPattern,
    variables: &Variables,
    links: &mut BTreeSet<PathBuf>,
) -> Result<Vec<PathBuf>, Error> {
    let expanded = crate::expand(pattern, variables)?;
    let named = expanded.tree().unwrap_or(expanded);
    // What tb may not look at could be there all the same, and its owner can lift that.
    let unless_missing = |result: io::Result<PathBuf>| match result {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory) => None,
        result => Some(result.map_err(|error| ViewError::Unseen(pattern.clone(), error))),
    };
    if let Some(top) = named.fixed_part().literal().filter(|_| named.literal().is_none()) {
        unless_missing(top.read_dir().map(|_| top)).transpose()?;
    }
    let found = matches(&named);
    links.extend(found.iter().flat_map(|path| links_on_the_way(path)));
    let real = found.iter().filter_map(|path| unless_missing(path.canonicalize()));
    Ok(real.collect::<Result<_, _>>()?)
}

fn outermost(mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
    paths.sort();
    paths.dedup_by(|inner, outer| inner.starts_with(outer));
    paths
}

fn can_be_renamed(directory: &Path) -> bool {
    directory.parent().is_some_and(|parent| {
        access(parent, AccessFlags::W_OK).is_ok()
            || parent.metadata().is_ok_and(|metadata| metadata.uid() == geteuid().as_raw())
    })
}

fn c_path(path: &Path) -> CString {
    CString::new(path.as_os_str().as_bytes()).unwrap_or_default()
}

impl View {
    /// `None` if there is nothing to hide or to keep from change.
    pub(crate) fn new(rules: &Restrictions, variables: &Variables) -> Result<Option<Self>, Error> {
        let (mut hidden, mut read_only) = (Vec::new(), Vec::new());
        let mut links = BTreeSet::new();
        for pattern in &rules.hide {
            hidden.extend(files(pattern, variables, &mut links)?);
        }
        for pattern in &rules.read_only {
            match files(pattern, variables, &mut links)? {
                // The program could make it.
                none if none.is_empty() => Err(ViewError::Missing(pattern.clone()))?,
                found => read_only.extend(found),
            }
        }
        let (hidden, read_only) = (outermost(hidden), outermost(read_only));
        let mut covered = [&hidden[..], &read_only].concat();
        if covered.is_empty() {
            return Ok(None);
        }
        let cwd = variables.cwd.as_deref().unwrap_or(Path::new("/"));
        if let Some(around) = hidden.iter().find(|path| cwd.starts_with(path)) {
            Err(ViewError::HoldsCwd(shown(around)))?;
        }

        let hide = |path: &PathBuf| match path.is_dir() {
            true => Change::HideDirectory(c_path(path)),
            false => Change::HideFile(c_path(path)),
        };
        // Were one of these renamed, the next run would not find what it has to protect.
        let is_in = |paths: &[PathBuf], path: &Path| paths.iter().any(|top| path.starts_with(top));
        let is_loose = |path: &Path| can_be_renamed(path) && !is_in(&covered, path);
        links.retain(|link| is_loose(link));
        let above = covered.iter().chain(&links).flat_map(|path| path.ancestors().skip(1));
        let pinned = BTreeSet::from_iter(above).into_iter().filter(|it| is_loose(it)).map(c_path);
        let changes: Vec<_> = (read_only.iter().map(|path| Change::ReadOnly(c_path(path))))
            .chain(hidden.iter().map(hide))
            .chain(links.iter().map(|link| Change::PinLink(c_path(link))))
            .chain([Change::Pin(pinned.collect())])
            .chain(is_in(&read_only, cwd).then(|| Change::Enter(c_path(cwd))))
            .chain([Change::Lock])
            .collect();
        covered.extend(links);
        let view = Self { namespace: Namespace::new(&changes)?, covered };
        for descriptor in proc::descriptors(std::process::id()) {
            view.bring_in(descriptor, |path| is_in(&read_only, path))?;
        }
        Ok(Some(view))
    }

    /// An inherited directory leads to the mounts outside, and an inherited file can be opened again
    /// for writing there. So each is swapped for the same file as it is seen from inside.
    fn bring_in(&self, number: u32, is_read_only: impl Fn(&Path) -> bool) -> Result<(), ViewError> {
        let link = format!("/proc/self/fd/{number}");
        let (Ok(path), Ok(before)) = (fs::read_link(&link), fs::metadata(&link)) else {
            return Ok(());
        };
        // SAFETY: one that is inherited stays open, and of any other only the flags are read.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number as i32) };
        let flags = OFlag::from_bits_truncate(fcntl(descriptor, F_GETFL).unwrap_or(0));
        let is_input =
            before.is_file() && before.nlink() > 0 && !flags.intersects(OFlag::O_ACCMODE);
        let leads_out = before.is_dir() || (is_input && is_read_only(&path));
        if fcntl(descriptor, F_GETFD) != Ok(0) || !leads_out {
            return Ok(());
        }
        let is_same = |file: &File| {
            file.metadata().is_ok_and(|it| (it.dev(), it.ino()) == (before.dev(), before.ino()))
        };
        let inside = acts::open(self.root(), &path, flags, Mode::empty()).map(File::from).ok();
        let inside = inside.filter(is_same).ok_or(ViewError::Inherited(number, shown(&path)))?;
        let _ = lseek(descriptor, 0, Whence::SeekCur).map(|at| lseek(&inside, at, Whence::SeekSet));
        // SAFETY: the call takes no pointers, and nothing in tb owns an inherited descriptor.
        Errno::result(unsafe { libc::dup2(inside.as_raw_fd(), descriptor.as_raw_fd()) })
            .map(drop)
            .map_err(|_| ViewError::Inherited(number, shown(&path)))
    }

    pub(crate) fn root(&self) -> &File {
        &self.namespace.root
    }

    /// Whether the program cannot rename or remove a path. tb, which is outside, could.
    pub(crate) fn holds_in_place(&self, path: &Path) -> bool {
        self.covered.iter().any(|covered| covered.starts_with(path))
    }

    /// It allocates nothing, so a forked child may call it.
    pub(crate) fn enter(&self) -> nix::Result<()> {
        self.namespace.enter()
    }
}
