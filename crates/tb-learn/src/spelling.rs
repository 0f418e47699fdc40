//! Spells paths so that they hold for the next run too, and say what Landlock really grants.
//!
//! A Landlock rule binds to an inode. So a file that the tree creates, replaces or removes can be
//! granted only through a directory that outlasts it. Where that directory holds secrets, the
//! policy names the file, and `tb run` acts on it for the program.

use std::{
    cell::RefCell,
    ffi::OsStr,
    path::{Path, PathBuf},
};

use foldhash::{HashMap, HashSet};
use tb_policy::{Access, PathPattern, Variables, event::Operation, signature::Field, text::escape};

use crate::{access::accesses, names};

/// Directories whose entries are numbered anew on each host or for each session.
const NUMBERED: &[&str] =
    &["/dev/pts", "/sys/fs/cgroup", "/sys/devices/system/cpu", "/sys/devices/system/node"];
/// Nothing is created in these, whatever flags an open has, and each is too wide to grant whole.
const KERNEL_FILES: &[&str] = &["/dev", "/proc", "/sys"];
const SHARED_MEMORY: &str = "/dev/shm";

#[derive(Default)]
struct Life {
    is_created: bool,
    is_removed: bool,
    /// Created with O_EXCL, or as a directory or a link.
    is_new: bool,
    /// Opened as `mkstemp` does, or made under a name like `mkdtemp`'s.
    is_temporary: bool,
}

pub(crate) struct Speller<'a> {
    variables: &'a Variables,
    volatile: HashMap<&'a OsStr, Life>,
    executed: HashSet<&'a OsStr>,
    foldable: RefCell<HashMap<PathBuf, bool>>,
}

pub(crate) fn is_kernel_file(path: &Path) -> bool {
    KERNEL_FILES.iter().any(|top| path.starts_with(top)) && !path.starts_with(SHARED_MEMORY)
}

fn name_of(path: &Path) -> String {
    escape(path.file_name().unwrap_or_default().as_encoded_bytes())
}

fn beneath(directory: &PathPattern, rest: &str) -> PathPattern {
    PathPattern::from_spelling(format!("{}/{rest}", directory.as_str().trim_end_matches('/')))
}

fn open_flags(operation: &Operation) -> i32 {
    operation.value(Field::Flags).filter(|_| operation.name().starts_with("open")).unwrap_or(0)
        as i32
}

/// Whether an operation opens a file as `mkstemp` does, or makes a directory like `mkdtemp`'s.
pub(crate) fn makes_temporary(operation: &Operation) -> bool {
    let has = |bits| open_flags(operation) & bits == bits;
    has(libc::O_EXCL | libc::O_RDWR)
        || has(libc::O_TMPFILE)
        // `mkdir -p` fails on each directory that is there, whatever it is called.
        || (operation.name().starts_with("mkdir") && operation.succeeded()
            && operation.paths().any(|(path, _)| names::looks_random(&name_of(path))))
}

pub(crate) fn is_named_by_hash(path: &Path) -> bool {
    names::is_hash(&name_of(path))
}

impl<'a> Speller<'a> {
    /// `operations` are those of the whole tree.
    pub(crate) fn new(
        variables: &'a Variables,
        operations: impl Iterator<Item = &'a Operation>,
    ) -> Self {
        let (mut volatile, mut executed) = (HashMap::<_, Life>::default(), HashSet::default());
        for operation in operations.filter(|operation| operation.succeeded()) {
            let flags = open_flags(operation);
            let is_mkdir = operation.name().starts_with("mkdir");
            for (path, access) in accesses(operation) {
                executed.extend(access.contains(&Access::Execute).then_some(path.as_os_str()));
                let (creates, removes) =
                    (access.contains(&Access::Create), access.contains(&Access::Remove));
                if creates || removes {
                    let life = volatile.entry(path.as_os_str()).or_default();
                    life.is_created |= creates;
                    life.is_removed |= removes && !creates;
                    life.is_new |= is_mkdir
                        || operation.name().starts_with("symlink")
                        || flags & libc::O_EXCL != 0;
                    life.is_temporary |= makes_temporary(operation);
                }
            }
        }
        Self { variables, volatile, executed, foldable: RefCell::default() }
    }

    /// Whether everything beneath a directory may be granted for the sake of some of it.
    pub(crate) fn may_fold(&self, directory: &Path) -> bool {
        if let Some(&known) = self.foldable.borrow().get(directory) {
            return known;
        }
        let is_too_wide = is_kernel_file(directory) && !directory.starts_with("/sys/devices");
        let may = !is_too_wide && self.variables.secrets_around(directory).next().is_none();
        self.foldable.borrow_mut().insert(directory.to_owned(), may);
        may
    }

    /// The path's outermost part that the tree creates, replaces or removes.
    pub(crate) fn volatile_top<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        path.ancestors()
            .filter(|part| {
                !self.volatile.is_empty() && self.volatile.contains_key(part.as_os_str())
            })
            .last()
    }

    pub(crate) fn tree(&self, directory: &Path) -> PathPattern {
        beneath(&self.name(directory), "*")
    }

    /// The path, with `*` for the parts of it that will be others next time.
    pub(crate) fn name(&self, path: &Path) -> PathPattern {
        if self.executed.contains(path.as_os_str()) { self.program(path) } else { self.file(path) }
    }

    /// The name of an executable, which holds for its next build too.
    pub(crate) fn program(&self, path: &Path) -> PathPattern {
        let name =
            PathPattern::from_spelling(names::without_build_hashes(self.file(path).as_str()));
        // A bare `*` would stand for every program in the directory.
        name.tree().map_or(name, |directory| beneath(&directory, PathPattern::RANDOM_NAME))
    }

    fn file(&self, path: &Path) -> PathPattern {
        if path.as_os_str().as_encoded_bytes().starts_with(b"/proc/") {
            let spelled = self.variables.generalise(path);
            let is_id =
                |name: &str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_digit());
            let names: Vec<&str> = spelled
                .as_str()
                .split('/')
                .map(|name| if is_id(name) { "*" } else { name })
                .collect();
            // A final `/*` would be all of /proc, and listing it lists a process's directory too.
            let length = if names == ["", "proc", "*"] { 2 } else { names.len() };
            return PathPattern::from_spelling(names[..length].join("/"));
        }
        let Some(lasting) = self.volatile_top(path).and_then(Path::parent) else {
            return self.variables.generalise(path);
        };
        let mut parts: Vec<String> = path
            .ancestors()
            .take_while(|part| *part != lasting)
            .map(|part| self.general_name(part))
            .collect();
        parts.reverse();
        beneath(&self.variables.generalise(lasting), &parts.join("/"))
    }

    fn general_name(&self, path: &Path) -> String {
        let name = name_of(path);
        // A `*` must not cut an escaped byte in two.
        match self.volatile.get(path.as_os_str()).filter(|_| !name.contains('\\')) {
            Some(life)
                if life.is_temporary
                    && names::is_all_random(&name)
                    && path.parent().is_some_and(|above| self.may_fold(above)) =>
            {
                "*".to_owned()
            }
            Some(life) if life.is_temporary && life.is_removed && names::is_all_random(&name) => {
                PathPattern::RANDOM_NAME.to_owned()
            }
            Some(life)
                if (life.is_temporary || (life.is_new && life.is_removed))
                    && !names::seems_fixed(&name) =>
            {
                names::without_random_part(&name)
            }
            Some(life) if life.is_created && life.is_removed => names::without_numbers(&name),
            _ => name,
        }
    }

    /// The directory through which a path must be granted, if there is one and it may be.
    pub(crate) fn anchor<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        let numbered = || {
            path.ancestors()
                .skip(1)
                .find(|above| NUMBERED.iter().any(|known| *known == above.as_os_str()))
        };
        match self.volatile_top(path) {
            Some(top) => self.lasting_directory(top, path),
            None => is_kernel_file(path).then(numbered)?,
        }
    }

    /// The outermost directory between the parents of `top` and of `path` that may be granted whole.
    pub(crate) fn lasting_directory<'p>(&self, top: &'p Path, path: &'p Path) -> Option<&'p Path> {
        let mut lasting = top.parent()?;
        while names::is_hashed(&name_of(lasting))
            && lasting.parent().is_some_and(|above| self.may_fold(above))
        {
            lasting = lasting.parent()?;
        }
        let between = path.ancestors().skip(1).take_while(|above| above.starts_with(lasting));
        between.filter(|above| self.may_fold(above)).last()
    }
}

/// From this many entries that are used alike, a directory is granted whole.
const MANY: usize = 12;

/// The directories in which so many of `paths` lie that they are granted whole.
pub(crate) struct Folds<'a>(HashSet<&'a OsStr>);

impl<'a> Folds<'a> {
    pub(crate) fn of(paths: impl Iterator<Item = &'a Path>, speller: &Speller) -> Self {
        let (mut seen, mut entries) = (HashSet::default(), HashMap::<&OsStr, usize>::default());
        for path in paths {
            for entry in path.ancestors().take_while(|entry| seen.insert(entry.as_os_str())) {
                entry
                    .parent()
                    .into_iter()
                    .for_each(|directory| *entries.entry(directory.as_os_str()).or_default() += 1);
            }
        }
        let is_folded = |&(directory, count): &(&OsStr, usize)| {
            count >= MANY && speller.may_fold(Path::new(directory))
        };
        Self(entries.into_iter().filter(is_folded).map(|(directory, _)| directory).collect())
    }

    /// The outermost of them that `path` is in.
    pub(crate) fn around<'p>(&self, path: &'p Path) -> Option<&'p Path> {
        path.ancestors()
            .skip(1)
            .filter(|above| !self.0.is_empty() && self.0.contains(above.as_os_str()))
            .last()
    }
}
