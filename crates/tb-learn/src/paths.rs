//! Gathers the paths that operations need into a policy's entries.

use std::{collections::BTreeMap, ffi::OsStr, path::Path};

use foldhash::{HashSet, fast::RandomState};
use indexmap::IndexSet;
use tb_policy::{
    Access, PathPattern, Paths, Policy,
    event::Operation,
    grant::{PathIndex, drop_covered, is_temporary},
    signature::Usage,
};

use crate::{
    access::accesses,
    spelling::{Folds, Speller},
};

#[derive(Default)]
pub(crate) struct PathUses<'a> {
    by_access: BTreeMap<Access, IndexSet<&'a OsStr, RandomState>>,
    /// Each rename or link from one directory to another.
    moves: Vec<(&'a Path, &'a Path)>,
}

/// A rename or a link between two entries of a policy.
pub(crate) struct Move {
    pub(crate) from: PathPattern,
    pub(crate) to: PathPattern,
}

impl<'a> PathUses<'a> {
    /// A failed call grants no path.
    pub(crate) fn add(&mut self, operation: &'a Operation) {
        if operation.succeeded() {
            for (path, access) in accesses(operation) {
                access.iter().for_each(|&access| {
                    _ = self.by_access.entry(access).or_default().insert(path.as_os_str())
                });
            }
            let mut paths = operation.paths();
            if let (Some((from, Usage::RenameFrom | Usage::LinkFrom)), Some((to, _))) =
                (paths.next(), paths.next())
            {
                self.moves.extend((from.parent() != to.parent()).then_some((from, to)));
            }
        }
    }

    pub(crate) fn moves(&self, speller: &Speller) -> impl Iterator<Item = Move> {
        self.moves.iter().filter_map(|&(from, to)| {
            let source = speller.anchor(from).or_else(|| speller.lasting_directory(from, from))?;
            Some(Move { from: speller.tree(source), to: speller.name(to) })
        })
    }

    pub(crate) fn entries(&self, speller: &Speller) -> Paths {
        let mut entries = Paths::new();
        for (&access, paths) in &self.by_access {
            let paths = || paths.iter().map(Path::new);
            // A directory of programs is too much to grant for running some of them.
            let folds = Folds::of(paths().filter(|_| access != Access::Execute), speller);
            let mut trees = HashSet::default();
            for path in paths() {
                let directory = [folds.around(path), speller.anchor(path)]
                    .into_iter()
                    .flatten()
                    .min_by_key(|top| top.as_os_str().len());
                let pattern = match directory {
                    Some(directory) if !trees.insert(directory.as_os_str()) => continue,
                    Some(directory) => speller.tree(directory),
                    None => speller.name(path),
                };
                entries.entry(pattern).or_default().insert(access);
            }
        }
        tidy(&mut entries);
        entries
    }
}

/// Drops what other entries, or other access to the same path, already cover.
pub(crate) fn tidy(entries: &mut Paths) {
    let all = entries.clone();
    let index = PathIndex::new(&all);
    drop_covered(entries, |path, access| {
        // Any other `*` in a name may be a temporary one, which stands for no file that lasts.
        let counts = |entry: &str| {
            !entry.trim_end_matches("/*").contains('*')
                || entry.starts_with("/proc/")
                || is_temporary(&all, path)
        };
        index.has_wider_entry(path, access, counts)
            || all[path].iter().any(|&other| other != access && other.includes(access))
    });
}

/// Landlock lets a file move only where it gains no access, so its source needs all that the
/// tree has at its destination.
pub(crate) fn allow_moves(policy: &mut Policy, moves: &[(PathPattern, Move)]) {
    const GAINED: [Access; 6] = [
        Access::List,
        Access::Read,
        Access::Write,
        Access::Create,
        Access::Remove,
        Access::Execute,
    ];
    let mut has_grown = !moves.is_empty();
    while std::mem::take(&mut has_grown) {
        let all = policy.tree().all_paths();
        let tree = PathIndex::new(&all);
        for (program, Move { from, to }) in moves {
            let gained = GAINED
                .into_iter()
                .filter(|&access| tree.covers(to, access) && !tree.covers(from, access));
            let Some(program) = policy.programs.get_mut(program) else { continue };
            for access in gained {
                has_grown |= program.paths.entry(from.clone()).or_default().insert(access);
            }
        }
        policy.programs.values_mut().for_each(|program| tidy(&mut program.paths));
    }
}
