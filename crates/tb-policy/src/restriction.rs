//! What a person adds to a policy and learning never does. It holds for the whole tree.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use crate::{
    Access, BadWord, Direction, Endpoint, PathPattern, Rule, text::Printable, words::serde_as_text,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Restrictions {
    /// A denial wins over any grant.
    pub deny: BTreeMap<Matter, Errno>,
    /// What goes in the audit trail.
    pub log: BTreeSet<Matter>,
    pub hide: BTreeSet<PathPattern>,
    pub read_only: BTreeSet<PathPattern>,
}

impl Restrictions {
    /// Of two errnos for one matter the lower stays, so that the order of merging does not count.
    pub fn merge(&mut self, Self { deny, log, hide, read_only }: Self) {
        for (matter, errno) in deny {
            self.deny.entry(matter).and_modify(|held| *held = errno.min(*held)).or_insert(errno);
        }
        self.log.extend(log);
        self.hide.extend(hide);
        self.read_only.extend(read_only);
    }
}

/// What a `deny` or `log` rule is about: `execve`, `read $HOME/notes/*` or `connect tcp *:25`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Matter {
    Call(Rule),
    Path(Access, PathPattern),
    Network(Endpoint),
}

impl fmt::Display for Matter {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Call(rule) => rule.fmt(formatter),
            Self::Path(access, path) => write!(formatter, "{access} {path}"),
            Self::Network(endpoint) => endpoint.fmt(formatter),
        }
    }
}

impl FromStr for Matter {
    type Err = BadWord;

    fn from_str(text: &str) -> Result<Self, BadWord> {
        let words = text.trim().split_once(' ').map(|(verb, rest)| (verb, rest.trim_start()));
        match words.filter(|(verb, rest)| !verb.contains('(') && !rest.is_empty()) {
            None => text.parse().map(Self::Call),
            Some((verb, rest))
                if verb.parse::<Direction>().is_ok() && !rest.starts_with(['/', '$']) =>
            {
                text.parse().map(Self::Network)
            }
            Some((verb, path)) => Ok(Self::Path(verb.parse()?, path.parse()?)),
        }
    }
}

serde_as_text!(Matter);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Errno(pub u16);

impl Errno {
    /// Those above this are the kernel's own, and no program is meant to see them.
    pub(crate) const LAST: u16 = libc::EHWPOISON as u16;

    fn name(self) -> Option<&'static str> {
        syscalls::Errno::new(self.0.into()).name()
    }
}

impl fmt::Display for Errno {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.name() {
            Some(name) => formatter.write_str(name),
            None => write!(formatter, "errno {}", self.0),
        }
    }
}

impl FromStr for Errno {
    type Err = BadWord;

    fn from_str(text: &str) -> Result<Self, BadWord> {
        let all =
            || (1..=Self::LAST).filter_map(|number| Some((Self(number), Self(number).name()?)));
        match all().find(|(_, name)| name.eq_ignore_ascii_case(text.trim())) {
            Some((errno, _)) => Ok(errno),
            None if text.trim().starts_with(['E', 'e']) => {
                Err(BadWord::unknown("errno", text, all().map(|(_, name)| name)))
            }
            None => Err(BadWord(format!(
                "`{}` is not an errno's name; write one such as EACCES",
                Printable(text)
            ))),
        }
    }
}

serde_as_text!(Errno);
