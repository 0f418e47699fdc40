//! "Does this policy cover that?", one permission at a time.

use std::{borrow::Borrow, collections::BTreeSet, fmt};

use crate::{
    Access, Endpoint, Host, PathPattern, Paths, Pledge, Policy, Program, Promise, Right, Rule,
    secret,
};

/// One permission of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grant<'a> {
    Pledge(Pledge),
    Network(&'a Endpoint),
    Path(&'a PathPattern, Access),
    Right(&'a str, Right),
    Promise(&'a str, Promise),
    Syscall(&'a str, Rule),
    RuntimePath(&'a PathPattern, Access),
    RuntimeSyscall(Rule),
}

impl<'a> Grant<'a> {
    pub fn file(self) -> Option<(&'a PathPattern, Access)> {
        match self {
            Self::Path(path, access) | Self::RuntimePath(path, access) => Some((path, access)),
            _ => None,
        }
    }
}

impl fmt::Display for Grant<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Pledge(promise) => write!(formatter, "pledge {promise}"),
            Self::Network(endpoint) => write!(formatter, "{endpoint}"),
            Self::Path(path, access) => write!(formatter, "{access} {path}"),
            Self::Right(descriptor, right) => write!(formatter, "{right} on {descriptor}"),
            Self::Promise(thread, promise) => {
                write!(formatter, "promise {promise} in thread {thread}")
            }
            Self::Syscall(thread, call) => write!(formatter, "syscall {call} in thread {thread}"),
            Self::RuntimePath(path, access) => write!(formatter, "{access} {path} by the runtime"),
            Self::RuntimeSyscall(call) => write!(formatter, "syscall {call} in the loader"),
        }
    }
}

/// The patterns that hold a `*`, each with a value, by the text before their first.
pub struct Starred<'a, V> {
    by_start: foldhash::HashMap<&'a str, Vec<(&'a str, V)>>,
    start_lengths: BTreeSet<usize>,
}

impl<'a, V> Starred<'a, V> {
    pub fn new(entries: impl IntoIterator<Item = (&'a str, V)>) -> Self {
        let mut by_start = foldhash::HashMap::<_, Vec<_>>::default();
        for (pattern, value) in entries {
            if let Some((start, _)) = pattern.split_once('*') {
                by_start.entry(start.trim_end_matches('?')).or_default().push((pattern, value));
            }
        }
        Self { start_lengths: by_start.keys().map(|start| start.len()).collect(), by_start }
    }

    /// Those that cover `path`.
    pub fn around(&self, path: &str) -> impl Iterator<Item = &(&'a str, V)> {
        let starts = self.start_lengths.range(..=path.len()).filter_map(|&end| path.get(..end));
        let near = starts.filter_map(|start| self.by_start.get(start)).flatten();
        near.filter(move |(pattern, _)| PathPattern::spelling_covers(pattern, path))
    }
}

/// Answers questions about a list of paths without going through all of it.
pub struct PathIndex<'a> {
    paths: &'a Paths,
    starred: Starred<'a, &'a BTreeSet<Access>>,
}

impl<'a> PathIndex<'a> {
    pub fn new(paths: &'a Paths) -> Self {
        let entries = paths.iter().map(|(path, access)| (path.as_str(), access));
        Self { paths, starred: Starred::new(entries) }
    }

    pub fn covers(&self, path: &PathPattern, wanted: Access) -> bool {
        self.has_own_entry(path, wanted) || self.has_wider_entry(path, wanted, |_| true)
    }

    /// The same for a file that was there before the run, which no temporary name stands for. `made`
    /// is the policy's [`Policy::made`].
    pub fn covers_older(&self, made: &Paths, path: &PathPattern, wanted: Access) -> bool {
        self.has_own_entry(path, wanted)
            || self.has_wider_entry(path, wanted, |entry| !is_temporary(made, entry))
    }

    /// The same for an entry of a run, of which `made` has the policy's and then the run's.
    pub fn covers_in_run(&self, made: &[Paths; 2], path: &PathPattern, wanted: Access) -> bool {
        let [own, runs] = made;
        // A starred name may be one that a person gave for an output, but a random one is not.
        let is_made = |entry: &str| {
            is_temporary(runs, path)
                || (comes_and_goes(runs, path).is_some()
                    && !entry.contains(PathPattern::RANDOM_NAME))
        };
        self.has_own_entry(path, wanted)
            || self
                .has_wider_entry(path, wanted, |entry| !is_temporary(own, entry) || is_made(entry))
    }

    fn has_own_entry(&self, path: &PathPattern, wanted: Access) -> bool {
        self.paths.get(path).is_some_and(|held| held.iter().any(|held| held.includes(wanted)))
    }

    /// Whether an entry other than the path's own covers it, of those that `counts` is true of.
    pub fn has_wider_entry(
        &self,
        path: &PathPattern,
        wanted: Access,
        counts: impl Fn(&str) -> bool,
    ) -> bool {
        let text = path.as_str();
        // A `*` in a name never stands for a secret.
        let reaches = |pattern: &str| {
            let top = pattern.trim_end_matches("/*");
            !top.contains('*') || secret::around_spelling(text).is_none_or(|it| top.starts_with(it))
        };
        let above = || text.match_indices('/').map(|(end, _)| &text[..end]);
        let allows = |held: &BTreeSet<Access>| held.iter().any(|held| held.includes(wanted));
        // Whoever may list a directory may list those beneath it.
        let is_listed = || {
            let lists = |spelling: &str| self.paths.get(spelling).is_some_and(allows);
            above().any(|directory| {
                lists(if directory.is_empty() { "/" } else { directory })
                    && text != "/"
                    && !text.ends_with("/*")
            }) || self
                .starred
                .around(&format!("{text}/*"))
                .any(|&(pattern, held)| pattern != text && allows(held) && counts(pattern))
        };
        self.starred.around(text).any(|&(pattern, held)| {
            pattern != text && allows(held) && reaches(pattern) && counts(pattern)
        }) || (wanted <= Access::List && is_listed())
    }
}

impl Endpoint {
    /// Every endpoint that covers this one, itself included.
    pub(crate) fn and_wider(&self) -> Vec<Self> {
        let each = |make: fn(_, _) -> Host, address, port| {
            [(address, port), (None, port), (address, None), (None, None)]
                .map(|(address, port)| Self {
                    direction: self.direction,
                    host: make(address, port),
                })
                .into()
        };
        match self.host {
            Host::Tcp(address, port) => each(Host::Tcp, address, port),
            Host::Udp(address, port) => each(Host::Udp, address, port),
            Host::Abstract(_) => vec![self.clone()],
        }
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.direction == other.direction
            && match (&self.host, &other.host) {
                (Host::Tcp(address, port), Host::Tcp(their_address, their_port))
                | (Host::Udp(address, port), Host::Udp(their_address, their_port)) => {
                    (address.is_none() || address == their_address)
                        && (port.is_none() || port == their_port)
                }
                (mine, theirs) => mine == theirs,
            }
    }
}

pub fn allows(rules: &BTreeSet<Rule>, wanted: Rule) -> bool {
    rules
        .range(Rule::from(wanted.call)..)
        .take_while(|rule| rule.call == wanted.call)
        .any(|rule| rule.covers(wanted))
}

/// The outermost entry that the program makes or removes by name, of `pattern` and those it is in.
pub fn comes_and_goes<'a>(
    paths: &'a Paths,
    pattern: &(impl Borrow<str> + ?Sized),
) -> Option<&'a PathPattern> {
    let text = pattern.borrow();
    let around = text.match_indices('/').map(|(end, _)| &text[..end]).chain([text]);
    around.filter(|part| !part.ends_with("/*")).find_map(|part| {
        let (entry, held) = paths.get_key_value(part)?;
        (held.contains(&Access::Create) || held.contains(&Access::Remove)).then_some(entry)
    })
}

/// Whether an entry is for a temporary name. Its `*` stands only for what the run itself makes.
pub fn is_temporary(paths: &Paths, pattern: &(impl Borrow<str> + ?Sized)) -> bool {
    comes_and_goes(paths, pattern)
        .is_some_and(|entry| entry.as_str().contains('*') && paths[entry].contains(&Access::Create))
}

/// Takes out of `paths` whatever is `covered`.
pub fn drop_covered(paths: &mut Paths, covered: impl Fn(&PathPattern, Access) -> bool) {
    paths.retain(|path, access| {
        access.retain(|&access| !covered(path, access));
        !access.is_empty()
    });
}

fn each_access(paths: &Paths) -> impl Iterator<Item = (&PathPattern, Access)> {
    paths.iter().flat_map(|(path, access)| access.iter().map(move |&access| (path, access)))
}

impl Program {
    /// Every permission, the broadest kinds first.
    pub fn grants(&self) -> impl Iterator<Item = Grant<'_>> {
        let threads = || self.threads.iter();
        let promises = threads().flat_map(|(name, thread)| {
            thread.threadbox.iter().map(|&promise| Grant::Promise(name, promise))
        });
        let syscalls = threads().flat_map(|(name, thread)| {
            thread.syscalls.iter().map(|&call| Grant::Syscall(name, call))
        });
        let rights = self
            .descriptors
            .iter()
            .flat_map(|(name, rights)| rights.iter().map(|&right| Grant::Right(name, right)));
        promises
            .chain(self.pledge.iter().copied().map(Grant::Pledge))
            .chain(self.network.iter().map(Grant::Network))
            .chain(each_access(&self.paths).map(|(path, access)| Grant::Path(path, access)))
            .chain(syscalls)
            .chain(rights)
            .chain(
                each_access(&self.runtime.paths)
                    .map(|(path, access)| Grant::RuntimePath(path, access)),
            )
            .chain(self.runtime.syscalls.iter().copied().map(Grant::RuntimeSyscall))
    }

    pub fn covers_endpoint(&self, endpoint: &Endpoint) -> bool {
        endpoint.and_wider().iter().any(|wider| self.network.contains(wider))
    }

    /// The permissions of `other` that this does not cover.
    fn lacks<'a>(&self, other: &'a Self, made: &[Paths; 2]) -> Vec<Grant<'a>> {
        let (paths, runtime_paths) =
            (PathIndex::new(&self.paths), PathIndex::new(&self.runtime.paths));
        let thread = |name: &str| self.threads.get(name);
        let is_covered = |grant: &Grant| match *grant {
            Grant::Pledge(promise) => self.pledge.contains(&promise),
            Grant::Network(endpoint) => self.covers_endpoint(endpoint),
            Grant::Path(path, access) => paths.covers_in_run(made, path, access),
            Grant::Right(name, right) => {
                self.descriptors.get(name).is_some_and(|held| held.contains(&right))
            }
            Grant::Promise(name, promise) => {
                thread(name).is_some_and(|held| held.threadbox.contains(&promise))
            }
            Grant::Syscall(name, call) => {
                thread(name).is_some_and(|held| allows(&held.syscalls, call))
            }
            Grant::RuntimePath(path, access) => {
                [&runtime_paths, &paths].iter().any(|it| it.covers_in_run(made, path, access))
            }
            Grant::RuntimeSyscall(call) => allows(&self.runtime.syscalls, call),
        };
        other.grants().filter(|grant| !is_covered(grant)).collect()
    }
}

/// What one program needs beyond a policy.
#[derive(Debug)]
pub struct Growth<'a> {
    pub program: &'a PathPattern,
    pub is_new: bool,
    pub grants: Vec<Grant<'a>>,
}

impl Policy {
    /// The entries that any of its programs creates or removes. One may make a file for another.
    pub fn made(&self) -> Paths {
        let lists = self.programs.values().flat_map(|it| [&it.paths, &it.runtime.paths]);
        let mut made = Paths::new();
        for (path, access) in lists.flat_map(each_access) {
            if matches!(access, Access::Create | Access::Remove) {
                made.entry(path.clone()).or_default().insert(access);
            }
        }
        made
    }

    /// What `other` allows that this does not.
    pub fn lacks<'a>(&self, other: &'a Self) -> Vec<Growth<'a>> {
        let made = [self.made(), other.made()];
        let growth = other.programs_in_order().map(|(path, wanted)| {
            let held = self.program_for(path).map(|(_, held)| held);
            let grants =
                held.map_or_else(|| wanted.grants().collect(), |held| held.lacks(wanted, &made));
            Growth { program: path, is_new: held.is_none(), grants }
        });
        growth.filter(|growth| growth.is_new || !growth.grants.is_empty()).collect()
    }

    /// Adds a new run's needs, less the paths and addresses that a wider entry already covers.
    pub fn extend(&mut self, mut run: Self) {
        let made = [self.made(), run.made()];
        for (path, mut wanted) in std::mem::take(&mut run.programs) {
            let known = self.program_for(&path);
            if let Some((_, held)) = known {
                let (own, runtime) =
                    (PathIndex::new(&held.paths), PathIndex::new(&held.runtime.paths));
                drop_covered(&mut wanted.paths, |path, access| {
                    own.covers_in_run(&made, path, access)
                });
                drop_covered(&mut wanted.runtime.paths, |path, access| {
                    [&own, &runtime].iter().any(|it| it.covers_in_run(&made, path, access))
                });
                wanted.network.retain(|endpoint| !held.covers_endpoint(endpoint));
            }
            let name = known.map_or(&path, |(name, _)| name).clone();
            let launched = run.launched.take(&path).map(|_| name.clone()).into_iter().collect();
            self.merge(Self { launched, programs: [(name, wanted)].into(), ..Self::default() });
        }
        self.merge(run);
    }
}
