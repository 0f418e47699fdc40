//! Paths as a policy spells them.

use std::{
    borrow::Borrow,
    ffi::OsString,
    fmt,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    str::FromStr,
};

use crate::{
    text::{Printable, escape, unescape},
    words::{BadWord, serde_as_text},
};

const HOME: &str = "$HOME";
const CWD: &str = "$CWD";

/// Directories that mean the same wherever a program is started, so no variable stands for them.
const FIXED_DIRECTORIES: &[&str] = &[
    "/",
    "/dev",
    "/etc",
    "/proc",
    "/run",
    "/sys",
    "/tmp",
    "/usr",
    "/usr/bin",
    "/usr/lib",
    "/usr/local",
    "/usr/sbin",
    "/usr/share",
    "/var",
];

/// What `$HOME` and `$CWD` stand for, as resolved paths.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Variables {
    pub home: Option<PathBuf>,
    pub cwd: Option<PathBuf>,
}

impl Variables {
    /// Puts in the value of a pattern's variable. `None` means that it has none.
    pub fn expand(&self, pattern: &PathPattern) -> Option<PathPattern> {
        let mut variables = [(HOME, &self.home), (CWD, &self.cwd)].into_iter();
        let Some((rest, value)) =
            variables.find_map(|(name, value)| Some((pattern.0.strip_prefix(name)?, value)))
        else {
            return Some(pattern.clone());
        };
        let top = escape(value.as_ref()?.as_os_str().as_bytes());
        Some(PathPattern(if top == "/" && !rest.is_empty() { rest.to_owned() } else { top + rest }))
    }

    /// Spells `path` with the variable that covers most of it.
    pub fn generalise(&self, path: &Path) -> PathPattern {
        let bytes = path.as_os_str().as_bytes();
        let covering =
            [(HOME, &self.home), (CWD, &self.cwd)].into_iter().filter_map(|(name, value)| {
                let value = value.as_deref()?.as_os_str();
                let rest = bytes.strip_prefix(value.as_bytes())?;
                let is_whole = rest.first().is_none_or(|&next| next == b'/');
                (is_whole && !FIXED_DIRECTORIES.iter().any(|fixed| *fixed == value))
                    .then_some((name, rest))
            });
        let (name, rest) = covering.min_by_key(|(_, rest)| rest.len()).unwrap_or(("", bytes));
        PathPattern(name.to_owned() + &escape(rest))
    }
}

/// An absolute path, or one that starts with `$HOME` or `$CWD`. A `*` stands for any run of
/// characters in one name, and a final `/*` for everything beneath a directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PathPattern(String);

impl PathPattern {
    /// Stands for a name that is random throughout: six or more letters, digits and `_`.
    pub const RANDOM_NAME: &str = "?*";

    /// From text that is already spelled as a policy spells it.
    pub fn from_spelling(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn file_name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    /// The directory of a pattern that stands for everything beneath one.
    pub fn tree(&self) -> Option<Self> {
        self.0.strip_suffix("/*").map(|top| Self(if top.is_empty() { "/" } else { top }.to_owned()))
    }

    /// The file that it names, unless it holds a `*` or a variable.
    pub fn literal(&self) -> Option<PathBuf> {
        let bytes =
            unescape(&self.0).filter(|_| self.0.starts_with('/') && !self.0.contains('*'))?;
        Some(OsString::from_vec(bytes).into())
    }

    /// The deepest directory that holds all that it stands for, if it has a `*`, or else itself.
    pub fn fixed_part(&self) -> Self {
        let Some((fixed, _)) = self.0.split_once('*') else { return self.clone() };
        Self(
            fixed
                .rsplit_once('/')
                .map_or("/", |(top, _)| if top.is_empty() { "/" } else { top })
                .to_owned(),
        )
    }

    /// Whether every path that `other` stands for is one that this stands for.
    pub fn covers(&self, other: &Self) -> bool {
        Self::spelling_covers(&self.0, &other.0)
    }

    pub fn spelling_covers(pattern: &str, other: &str) -> bool {
        let (fixed, is_tree) =
            pattern.strip_suffix("/*").map_or((pattern, false), |top| (top, true));
        let mut theirs = other.split('/');
        fixed.split('/').all(|name| theirs.next().is_some_and(|their| name_covers(name, their)))
            && match theirs.next() {
                Some(_) => is_tree,
                None => !is_tree && !other.ends_with("/*"),
            }
    }
}

/// Whether `pattern`, in which `*` stands for any run of characters, covers `name`.
fn name_covers(pattern: &str, name: &str) -> bool {
    if pattern == PathPattern::RANDOM_NAME {
        let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        return name == pattern || (is_word && name.len() >= 6);
    }
    let Some((start, middle)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = middle.rsplit_once('*').unwrap_or(("", middle));
    let between = name.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
    between.is_some_and(|between| {
        middle.split('*').try_fold(between, |rest, piece| Some(rest.split_once(piece)?.1)).is_some()
    })
}

impl Borrow<str> for PathPattern {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

impl FromStr for PathPattern {
    type Err = BadWord;

    fn from_str(text: &str) -> Result<Self, BadWord> {
        let refuse = |why| Err(BadWord(format!("the path `{}` {why}", Printable(text))));
        let mut names = text.split('/');
        let start = names.next().unwrap_or_default();
        if text.is_empty() || !["", HOME, CWD].contains(&start) {
            return refuse("must start with /, $HOME or $CWD");
        }
        if text.trim_end_matches('/').trim_end_matches("/**").contains("**") {
            return refuse(
                "has `**`; a `*` stands for part of one name, and only a final `/*` goes deeper",
            );
        }
        let mut tidy = start.to_owned();
        for name in names.filter(|name| !matches!(*name, "" | ".")) {
            tidy.push('/');
            for (index, piece) in name.split('*').enumerate() {
                let Some(bytes) = unescape(piece) else {
                    return refuse(r"has a \ that does not start \xNN; write a backslash as \x5c");
                };
                if bytes.contains(&b'/') || bytes.contains(&0) || (bytes == b".." && piece == name)
                {
                    return refuse(
                        r"has `..`, \x00 or \x2f in it; write the path that it leads to",
                    );
                }
                tidy.extend((index > 0 && !tidy.ends_with('*')).then_some('*'));
                tidy.push_str(&escape(&bytes));
            }
        }
        Ok(Self(if tidy.is_empty() { "/".to_owned() } else { tidy }))
    }
}

serde_as_text!(PathPattern);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_variable_stands_for_whole_names() {
        let variables = Variables { home: Some("/home/a".into()), cwd: Some("/home/a/src".into()) };
        let spell = |path: &str| variables.generalise(Path::new(path)).0;
        assert_eq!(spell("/home/a/src/x"), "$CWD/x");
        assert_eq!(spell("/home/a/srcs"), "$HOME/srcs");
        assert_eq!(spell("/home/ab/*"), r"/home/ab/\x2a");
        let at_root = Variables { home: None, cwd: Some("/usr".into()) };
        assert_eq!(at_root.generalise(Path::new("/usr/lib")).0, "/usr/lib");
    }

    #[test]
    fn stars_cover_names_and_trees() {
        for (pattern, path, covered) in [
            ("/a/*", "/a/b/c", true),
            ("/a/*", "/a", false),
            ("/a/*", "/ab", false),
            ("/a", "/a/b", false),
            ("/a/*/c", "/a/b/c", true),
            ("/a/*/c", "/a/b/b/c", false),
            ("/a/t*.o", "/a/tmp*.o", true),
            ("/a/tmp*.o", "/a/t*.o", false),
            ("/a/x*x", "/a/x", false),
            ("/*", "$HOME/a", false),
            ("/a/?*", "/a/x_9fQk2z", true),
            ("/a/?*", "/a/.profile", false),
            ("/a/?*", "/a/bin", false),
        ] {
            assert_eq!(PathPattern::spelling_covers(pattern, path), covered, "{pattern} {path}");
        }
    }

    #[test]
    fn typed_paths_are_tidied_or_refused() {
        assert_eq!("/a//b/./**/".parse::<PathPattern>().unwrap().0, "/a/b/*");
        for bad in [
            "",
            "a",
            "~/a",
            "$HOMES/a",
            "/a/../b",
            r"/a/\x2e\x2e",
            r"/a\b",
            r"/a\x2fb",
            "/**/a",
            "/a**",
        ] {
            assert!(bad.parse::<PathPattern>().is_err(), "{bad}");
        }
    }
}
