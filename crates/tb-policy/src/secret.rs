//! Files that no grant may take in unless the program itself used them.

use std::path::{Path, PathBuf};

use crate::{PathPattern, Variables};

const SYSTEM: &[&str] = &[
    "/boot",
    "/dev/mem",
    "/etc/gshadow",
    "/etc/letsencrypt",
    "/etc/shadow",
    "/etc/ssh",
    "/etc/ssl/private",
    "/etc/sudoers",
    "/proc/kcore",
    "/run/credentials",
    "/run/secrets",
];

const IN_HOME: &[&str] = &[
    ".aws",
    ".azure",
    ".bash_history",
    ".cargo/credentials.toml",
    ".config/gcloud",
    ".config/gh",
    ".config/google-chrome",
    ".docker/config.json",
    ".git-credentials",
    ".gnupg",
    ".kube",
    ".local/share/keyrings",
    ".mozilla",
    ".netrc",
    ".npmrc",
    ".password-store",
    ".pgpass",
    ".pypirc",
    ".ssh",
];

impl Variables {
    /// Each directory around `path` that takes in no secret, as a whole and the narrowest first.
    pub fn trees_around(&self, path: &PathPattern) -> Vec<PathPattern> {
        let text = path.as_str().trim_end_matches("/*");
        let tops = text
            .rmatch_indices('/')
            .map(|(end, _)| &text[..end])
            .filter(|top| !top.is_empty() && !top.contains('*'));
        let is_harmless = |top: &&str| {
            let directory =
                self.expand(&PathPattern::from_spelling(*top)).and_then(|it| it.literal());
            directory.is_some_and(|directory| self.secrets_around(&directory).next().is_none())
        };
        tops.take_while(is_harmless)
            .map(|top| PathPattern::from_spelling(format!("{top}/*")))
            .collect()
    }

    /// The secrets that are in `path`, or that it is or is in.
    pub fn secrets_around(&self, path: &Path) -> impl Iterator<Item = PathBuf> {
        let others = path.starts_with("/home").then(|| path.iter().take(3).collect::<PathBuf>());
        let homes = self.home.clone().into_iter().chain(others).chain([PathBuf::from("/root")]);
        let homes = homes.filter(move |home| home.starts_with(path) || path.starts_with(home));
        let personal = homes.flat_map(|home| IN_HOME.iter().map(move |name| home.join(name)));
        let all = SYSTEM.iter().map(PathBuf::from).chain(personal);
        all.filter(move |secret| secret.starts_with(path) || path.starts_with(secret))
    }
}

/// The secret that a policy's spelling of a path is, or is in.
pub(crate) fn around_spelling(path: &str) -> Option<&str> {
    let (names, rest) = path.strip_prefix("$HOME/").map_or((SYSTEM, path), |rest| (IN_HOME, rest));
    let mut afters = names.iter().filter_map(|name| rest.strip_prefix(name));
    let after = afters.find(|after| after.is_empty() || after.starts_with('/'))?;
    Some(&path[..path.len() - after.len()])
}
