//! A program's paths as OpenBSD's `unveil` takes them.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use tb_policy::{Access, PathPattern, Program, Variables};

const LETTERS: [(char, &[Access]); 4] = [
    ('r', &[Access::Stat, Access::List, Access::Read]),
    ('w', &[Access::Write, Access::Attributes, Access::Connect]),
    ('x', &[Access::Execute]),
    ('c', &[Access::Create, Access::Remove]),
];

/// OpenBSD holds this many names, and as many directories. An entry takes at most one of each.
const MAX_ENTRIES: usize = 128;
const LINUX_ONLY: [&str; 2] = ["/proc", "/sys"];

#[derive(Default)]
pub struct Unveils {
    /// Each path with its letters.
    pub entries: Vec<(PathPattern, String)>,
    /// Directories that are unveiled whole, where the policy has less.
    pub widened: BTreeSet<PathPattern>,
    /// Paths that OpenBSD has no counterpart of, or that did not fit.
    pub left_out: BTreeSet<PathPattern>,
}

fn above(path: &str) -> impl Iterator<Item = &str> {
    path.rmatch_indices('/')
        .map(|(end, _)| if end == 0 { "/" } else { &path[..end] })
        .filter(move |above| *above != path)
}

fn holds_secrets(directory: &str) -> bool {
    let variables = Variables { home: Some("/home/user".into()), cwd: Some("/work".into()) };
    let expanded = variables.expand(&PathPattern::from_spelling(directory));
    expanded.is_none_or(|path| variables.secrets_around(Path::new(path.as_str())).next().is_some())
}

type Entries = BTreeMap<PathPattern, BTreeSet<Access>>;

/// Joins entries in their directories, the deepest first, until there are few enough.
fn fold_to_fit(entries: &mut Entries, widened: &mut BTreeSet<PathPattern>) {
    let depth = |path: &str| path.matches('/').count();
    let deepest = entries.keys().map(|path| depth(path.as_str())).max().unwrap_or(0);
    for level in (1..=deepest).rev() {
        let mut groups = BTreeMap::<String, Vec<PathPattern>>::new();
        for path in entries.keys().filter(|path| depth(path.as_str()) >= level) {
            let directory = above(path.as_str()).find(|directory| depth(directory) < level);
            directory.into_iter().for_each(|directory| {
                groups.entry(directory.to_owned()).or_default().push(path.clone())
            });
        }
        let mut groups: Vec<_> = groups
            .into_iter()
            .filter(|(directory, group)| group.len() > 1 && !holds_secrets(directory))
            .collect();
        groups.sort_by_key(|(_, group)| std::cmp::Reverse(group.len()));
        for (directory, group) in groups {
            if entries.len() <= MAX_ENTRIES {
                return;
            }
            let (directory, access) = (
                PathPattern::from_spelling(directory),
                group.iter().filter_map(|path| entries.remove(path)).flatten().collect::<Vec<_>>(),
            );
            entries.entry(directory.clone()).or_default().extend(access);
            widened.insert(directory);
        }
    }
}

pub fn unveils(program: &Program) -> Unveils {
    let (mut result, mut entries) = (Unveils::default(), Entries::new());
    for (path, access) in &program.paths {
        if LINUX_ONLY.iter().any(|top| Path::new(path.as_str()).starts_with(top)) {
            result.left_out.insert(path.clone());
            continue;
        }
        // `unveil` has no patterns, and a directory always stands for all that is beneath it.
        let fixed = path.fixed_part();
        if fixed != *path && Some(&fixed) != path.tree().as_ref() {
            result.widened.insert(fixed.clone());
        }
        entries.entry(fixed).or_default().extend(access);
    }
    // A directory that was only passed through must not unveil its whole tree.
    let passed_through = |path: &PathPattern| {
        entries[path] == [Access::Stat].into() && program.paths.contains_key(path)
    };
    let parents = entries
        .keys()
        .flat_map(|path| above(path.as_str()))
        .filter_map(|parent| entries.get_key_value(parent));
    let passed: BTreeSet<PathPattern> = parents
        .map(|(parent, _)| parent)
        .filter(|parent| passed_through(parent))
        .cloned()
        .collect();
    entries.retain(|path, _| !passed.contains(path));

    fold_to_fit(&mut entries, &mut result.widened);
    result.widened.retain(|directory| entries.contains_key(directory));
    for (path, own) in &entries {
        // The most specific entry wins, so each repeats the letters of those above it.
        let inherited: BTreeSet<Access> = above(path.as_str())
            .filter_map(|parent| entries.get(parent))
            .flatten()
            .copied()
            .collect();
        let letters = |held: &BTreeSet<Access>| -> String {
            LETTERS
                .iter()
                .filter(|(_, kinds)| kinds.iter().any(|kind| held.contains(kind)))
                .map(|(letter, _)| letter)
                .collect()
        };
        match letters(&(own | &inherited)) {
            same if same == letters(&inherited) => {}
            _ if result.entries.len() == MAX_ENTRIES => drop(result.left_out.insert(path.clone())),
            letters => result.entries.push((path.clone(), letters)),
        }
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_list_is_folded_to_fit_and_keeps_out_of_secrets() {
        let mut program = Program::default();
        let files = (0..400).map(|number| format!("/srv/{}/{}/file", number / 10, number % 10));
        for path in files.chain(["$HOME/a".into(), "$HOME/b".into(), "/srv/0/0/log".into()]) {
            let access = if path.ends_with("log") { Access::Write } else { Access::Read };
            program.paths.insert(PathPattern::from_spelling(path), [access].into());
        }
        let Unveils { entries, widened, left_out } = unveils(&program);
        assert!(entries.len() <= MAX_ENTRIES && left_out.is_empty() && !widened.is_empty());
        for path in program.paths.keys().map(PathPattern::as_str) {
            assert!(
                entries.iter().any(|(entry, _)| Path::new(path).starts_with(entry.as_str())),
                "{path}"
            );
        }
        assert!(entries.iter().all(|(entry, _)| !["$HOME", "/"].contains(&entry.as_str())));
    }
}
