//! What a pattern or a path leads to on this machine, now.

use std::{
    fs,
    path::{Path, PathBuf},
};

use tb_policy::PathPattern;

/// Where each symbolic link is that a look-up of `path` follows.
pub(crate) fn links_on_the_way(path: &Path) -> Vec<PathBuf> {
    let (mut links, mut ways) = (Vec::new(), vec![path.to_owned()]);
    while let Some(way) = ways.pop() {
        let found = way.ancestors().filter_map(|part| {
            let (text, directory) = (part.read_link().ok()?, part.parent()?.canonicalize().ok()?);
            Some((directory.join(part.file_name()?), directory.join(text)))
        });
        for (link, leads_to) in found {
            if !links.contains(&link) {
                links.push(link);
                ways.push(leads_to);
            }
        }
    }
    links
}

/// The files that there are for a pattern now.
pub fn matches(pattern: &PathPattern) -> Vec<PathBuf> {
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

/// What a link leads to in the end, whether or not that is there.
pub(crate) fn end_of(link: PathBuf) -> PathBuf {
    const MAX_LINKS: usize = 40;
    let follow = |link: &PathBuf| {
        let next = link.parent()?.join(link.read_link().ok()?);
        let in_real_directory =
            || Some(next.parent()?.canonicalize().ok()?.join(next.file_name()?));
        in_real_directory().or_else(|| next.canonicalize().ok()).or(Some(next))
    };
    std::iter::successors(Some(link), follow).take(MAX_LINKS).last().unwrap_or_default()
}
