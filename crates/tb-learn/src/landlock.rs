//! A tree's paths and ports as Landlock takes them.

use std::{collections::BTreeSet, path::PathBuf};

use tb_policy::{Access, Direction, Host, PathPattern, Paths, Program, Variables};

/// Landlock's rights, by the kernel's names and bits, and the access that gives each.
#[rustfmt::skip]
pub const RIGHTS: &[(&str, u64, &[Access])] = {
    use Access::*;
    &[
        ("execute", 1, &[Execute]),
        ("write_file", 1 << 1, &[Write]),
        // The kernel opens a program for reading when it runs it.
        ("read_file", 1 << 2, &[Read, Execute]),
        ("read_dir", 1 << 3, &[Read, List]),
        ("remove_dir", 1 << 4, &[Remove]),
        ("remove_file", 1 << 5, &[Remove]),
        ("make_char", 1 << 6, &[]),
        ("make_dir", 1 << 7, &[Create]),
        ("make_reg", 1 << 8, &[Create]),
        ("make_sock", 1 << 9, &[Create]),
        ("make_fifo", 1 << 10, &[Create]),
        ("make_block", 1 << 11, &[]),
        ("make_sym", 1 << 12, &[Create]),
        // It lets a file move between directories, and only where it gains nothing.
        ("refer", 1 << 13, &[Stat, List, Read, Write, Create, Remove]),
        ("truncate", TRUNCATE, &[Write]),
    ]
};
pub const TRUNCATE: u64 = 1 << 14;
pub const OF_FILE: u64 = 0b111 | TRUNCATE;
const READ_DIR: u64 = 1 << 3;

/// What a rule is bound to.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    File,
    /// A directory that is named for itself.
    Directory,
    Tree,
}

pub fn rights(access: &BTreeSet<Access>, scope: Scope) -> u64 {
    let given = RIGHTS.iter().filter(|(.., by)| by.iter().any(|kind| access.contains(kind)));
    let all = given.fold(0, |all, (_, bit, _)| all | bit);
    match scope {
        Scope::File => all & OF_FILE,
        Scope::Directory => all & READ_DIR,
        Scope::Tree => all,
    }
}

#[derive(Debug, thiserror::Error)]
pub enum PathError {
    #[error("the policy has {0}, and that variable has no value here; set HOME to a directory")]
    Unset(PathPattern),
    #[error(
        "{pattern} would take in {} from here, which the policy does not list; \
         run from another directory, or list that path too if the program may have it",
        tb_policy::text::Printable(.secret.display())
    )]
    Secret { pattern: PathPattern, secret: PathBuf },
}

/// The tree's paths with their variables put in. It refuses a directory that would then take in a
/// secret which `exists` and is not listed itself.
pub fn expand(
    tree: &Program,
    variables: &Variables,
    exists: impl Fn(&PathBuf) -> bool,
) -> Result<Paths, PathError> {
    let (all, mut paths) = (tree.all_paths(), Paths::new());
    for (pattern, access) in &all {
        paths
            .entry(variables.expand(pattern).ok_or_else(|| PathError::Unset(pattern.clone()))?)
            .or_default()
            .extend(access);
    }
    let is_listed = |secret: &PathBuf| {
        let spelled = Variables::default().generalise(secret);
        paths.contains_key(&spelled) || paths.contains_key(format!("{spelled}/*").as_str())
    };
    for (pattern, _) in
        all.iter().filter(|(_, access)| access.iter().any(|&kind| kind > Access::List))
    {
        let Some(directory) =
            variables.expand(pattern).and_then(|expanded| expanded.tree()?.literal())
        else {
            continue;
        };
        let is_whole = ["/", "/etc"].iter().any(|whole| directory.as_os_str() == *whole)
            || variables.home.as_ref() == Some(&directory);
        let whole = (is_whole && pattern.as_str().starts_with("$CWD")).then(|| directory.clone());
        let mut inside =
            variables.secrets_around(&directory).filter(|secret| secret.starts_with(&directory));
        if let Some(secret) = inside.find(|secret| exists(secret) && !is_listed(secret)).or(whole) {
            return Err(PathError::Secret { pattern: pattern.clone(), secret });
        }
    }
    Ok(paths)
}

/// The TCP ports that may be used in a direction, or `None` for any.
pub fn ports(tree: &Program, direction: Direction) -> Option<BTreeSet<u16>> {
    let endpoints = tree.network.iter().filter(|endpoint| endpoint.direction == direction);
    endpoints
        .filter_map(
            |endpoint| if let Host::Tcp(_, port) = endpoint.host { Some(port) } else { None },
        )
        .collect()
}
