//! Resolves a path that a program named, as the kernel did.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use foldhash::{HashMap, HashSet};
use tb_policy::{
    event::Operation,
    signature::{Field, Usage},
};

use crate::tree::hash;

/// The kernel's own limit.
const MAX_LINKS: u32 = 40;
const MAX_CACHED: usize = 1 << 14;

/// Follows symbolic links. It runs shortly after the call, so it remembers the links that the
/// traced tree made, which may be gone again by then.
#[derive(Default)]
pub(crate) struct Resolver {
    made: BTreeMap<Vec<u8>, Vec<u8>>,
    /// Hashes of their contents, by which they are known under other names too.
    made_contents: HashSet<u64>,
    /// For each directory on a path so far: its contents, if it is a link.
    known: HashMap<OsString, Option<Vec<u8>>>,
    /// The run is long over, so the ends of paths are no more likely to change than directories.
    is_after_run: bool,
    /// The calls being resolved came after this. A link that is younger, and is not one that the tree
    /// is known to have made, is taken to have come after them.
    pub(crate) calls_since: Option<SystemTime>,
}

/// The two paths of a rename that succeeded.
pub(crate) struct Move<'a> {
    from: &'a Path,
    to: &'a Path,
    is_exchange: bool,
}

impl<'a> Move<'a> {
    pub(crate) fn of(operation: &'a Operation) -> Option<Self> {
        let mut paths = operation.paths().filter(|_| operation.succeeded());
        let ((from, Usage::RenameFrom), (to, _)) = (paths.next()?, paths.next()?) else {
            return None;
        };
        let flags = operation.value(Field::Flags).unwrap_or(0);
        Some(Self { from, to, is_exchange: flags & libc::RENAME_EXCHANGE != 0 })
    }

    /// Where what was at `path` is now, if it has moved.
    pub(crate) fn apply(&self, path: &Path) -> Option<PathBuf> {
        let carry =
            |from, to: &Path| Some(to.iter().chain(path.strip_prefix(from).ok()?).collect());
        carry(self.from, self.to).or_else(|| carry(self.to, self.from).filter(|_| self.is_exchange))
    }
}

fn read_link(path: &Path) -> Option<Vec<u8>> {
    // What links in /proc lead to depends on who looks.
    let rest = path.as_os_str().as_bytes().strip_prefix(b"/proc/");
    let is_own_view = rest.is_some_and(|rest| !matches!(rest, b"mounts" | b"net"));
    (!is_own_view).then(|| path.read_link().ok())?.map(|link| link.into_os_string().into_vec())
}

impl Resolver {
    pub(crate) fn after_run() -> Self {
        Self { is_after_run: true, ..Self::default() }
    }

    /// Resolves `text` from the directory `start`, which for an absolute path is the caller's root.
    pub(crate) fn resolve(&mut self, start: &Path, text: &[u8], follow_last: bool) -> PathBuf {
        let root = if text.starts_with(b"/") { start } else { Path::new("/") };
        let mut path = PathBuf::with_capacity(start.as_os_str().len() + 1 + text.len());
        path.push(start);
        self.walk(root, &mut path, text, follow_last, &mut 0);
        path
    }

    fn walk(
        &mut self,
        root: &Path,
        path: &mut PathBuf,
        text: &[u8],
        follow_last: bool,
        links: &mut u32,
    ) {
        let mut names = text.split(|&byte| byte == b'/').filter(|name| !name.is_empty()).peekable();
        while let Some(name) = names.next() {
            match name {
                b"." => {}
                b".." if path == root => {}
                b".." => drop(path.pop()),
                _ => {
                    path.push(OsStr::from_bytes(name));
                    let is_last = names.peek().is_none();
                    let link = if is_last && !follow_last {
                        None
                    } else {
                        self.link(path, !is_last || self.is_after_run)
                    };
                    if let Some(link) = link.filter(|_| *links < MAX_LINKS) {
                        *links += 1;
                        path.pop();
                        if link.starts_with(b"/") {
                            root.clone_into(path);
                        }
                        self.walk(root, path, &link, true, links);
                    }
                }
            }
        }
    }

    fn link(&mut self, path: &Path, is_stable: bool) -> Option<Vec<u8>> {
        if let Some(link) = self.made.get(path.as_os_str().as_bytes()) {
            return Some(link.clone());
        }
        if let Some(known) = self.known.get(path.as_os_str()).filter(|_| is_stable) {
            return known.clone();
        }
        let link = read_link(path);
        if link.as_ref().is_some_and(|contents| self.is_too_young(path, contents)) {
            return None;
        }
        if self.known.len() == MAX_CACHED {
            self.known.clear();
        }
        self.known.extend(is_stable.then(|| (path.into(), link.clone())));
        link
    }

    fn is_too_young(&self, link: &Path, contents: &[u8]) -> bool {
        self.calls_since.is_some_and(|since| {
            let born = link.symlink_metadata().and_then(|it| it.created());
            born.is_ok_and(|born| (since..=SystemTime::now()).contains(&born))
                && !self.made_contents.contains(&hash(contents))
        })
    }

    /// Lets changes that others make to directories show.
    pub(crate) fn forget_directories(&mut self) {
        self.known.clear();
    }

    /// Takes in what an operation did to links. `link_text` is a new link's contents.
    pub(crate) fn note(&mut self, operation: &Operation, link_text: &[u8]) {
        if operation.targets.is_empty() || !operation.succeeded() {
            return;
        }
        if let Some(moved) = Move::of(operation) {
            return self.note_move(&moved);
        }
        for (path, usage) in operation.paths() {
            if matches!(usage, Usage::Create | Usage::Remove) {
                let key = path.as_os_str().as_bytes();
                self.known.remove(path.as_os_str());
                match operation.name().starts_with("symlink") {
                    true => {
                        self.made_contents.insert(hash(link_text));
                        self.made.insert(key.to_vec(), link_text.to_vec())
                    }
                    false => self.made.remove(key),
                };
            }
        }
    }

    fn note_move(&mut self, moved: &Move) {
        if !self.is_after_run {
            self.forget_directories();
        }
        let mut links = Vec::new();
        for top in [moved.from, moved.to].map(|path| path.as_os_str().as_bytes()) {
            links.extend(self.made.remove_entry(top));
            // `0` is the byte after `/`.
            links.extend(
                self.made.extract_if([top, b"/"].concat()..[top, b"0"].concat(), |_, _| true),
            );
        }
        for (path, contents) in links {
            let path = moved.apply(Path::new(OsStr::from_bytes(&path)));
            self.made.extend(path.map(|path| (path.into_os_string().into_vec(), contents)));
        }
    }
}

fn own_proc_path(path: &Path, own: &[u32]) -> Option<PathBuf> {
    path.as_os_str().as_bytes().strip_prefix(b"/proc/")?;
    let mut names = path.iter().skip(2);
    let pid = names.next()?.to_str()?.parse().ok()?;
    own.contains(&pid).then(|| Path::new("/proc/self").iter().chain(names).collect())
}

/// The operation with `/proc/self` for the `/proc` directory of a process with the `own` ids, if
/// that changes it.
pub(crate) fn with_own_proc(operation: &Operation, own: &[u32]) -> Option<Operation> {
    operation.files().find_map(|path| own_proc_path(path, own))?;
    let mut changed = operation.clone();
    for path in changed.files_mut() {
        if let Some(own) = own_proc_path(path, own) {
            *path = own;
        }
    }
    Some(changed)
}

#[cfg(test)]
mod tests {
    use tb_policy::{
        Syscall,
        event::{Outcome, Target},
    };

    use super::*;

    #[test]
    fn links_are_followed_as_the_kernel_follows_them() {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().canonicalize().unwrap();
        std::fs::create_dir_all(top.join("a/b")).unwrap();
        for (link, contents) in [("deep", "a/b"), ("rooted", "/a"), ("loop", "loop")] {
            std::os::unix::fs::symlink(contents, top.join(link)).unwrap();
        }
        let mut resolver = Resolver::default();
        assert_eq!(resolver.resolve(&top, b"deep/../x", true), top.join("a/x"));
        assert_eq!(resolver.resolve(&top, b"./deep", false), top.join("deep"));
        assert_eq!(resolver.resolve(&top, b"deep", true), top.join("a/b"));
        assert_eq!(resolver.resolve(&top, b"/../rooted/b", true), top.join("a/b"));
        assert_eq!(resolver.resolve(&top, b"loop", true), top.join("loop"));

        let on_link = |call| Operation {
            targets: vec![Target::Path(top.join("gone"), None)],
            ..Operation::bare(Syscall::named(call), Outcome::Succeeded)
        };
        resolver.note(&on_link("symlink"), b"a");
        assert_eq!(resolver.resolve(&top, b"gone/b", false), top.join("a/b"));
        resolver.note(&on_link("unlink"), b"");
        assert_eq!(resolver.resolve(&top, b"gone/b", false), top.join("gone/b"));
    }
}
