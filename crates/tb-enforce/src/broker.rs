//! Decides when to act on files for the program: where a Landlock rule could not be bound or would take in secrets.
//!
//! The broker reads a path once, decides on its own copy, and reaches the file by that copy with no
//! symbolic link followed. What it does not take on goes on to Landlock.

use std::path::{Path, PathBuf};

use nix::sys::stat::{self, Mode};
use tb_learn::accesses;
use tb_policy::{
    Access, PathPattern, Paths, Syscall, Variables, event::Operation, filter::Test,
    grant::PathIndex, signature::Field,
};
use tb_supervisor::{Call, Verdict, proc::TaskStatus};
use tb_trace::rootless::as_seen_by;

use crate::acts::{Act, act_of, bind, perform};

pub(crate) struct Broker<'a> {
    variables: &'a Variables,
    listed: &'a Paths,
    all: PathIndex<'a>,
    /// The entries that are the broker's to serve.
    own: Paths,
    /// Files that a temporary name would stand for, had they not been there before the run.
    older: foldhash::HashSet<PathBuf>,
    /// The entries that hold for those too.
    lasting: Paths,
}

/// The outermost entry that the program makes or removes by name, of `pattern` and those it is in.
pub(crate) fn comes_and_goes<'a>(
    paths: &'a Paths,
    pattern: &PathPattern,
) -> Option<&'a PathPattern> {
    let text = pattern.as_str();
    let around = text.match_indices('/').map(|(end, _)| &text[..end]).chain([text]);
    around.filter(|part| !part.ends_with("/*")).find_map(|part| {
        let (entry, held) = paths.get_key_value(part)?;
        (held.contains(&Access::Create) || held.contains(&Access::Remove)).then_some(entry)
    })
}

/// Whether an entry is for a temporary name. Its `*` stands only for what the run itself makes.
pub(crate) fn is_temporary(paths: &Paths, pattern: &PathPattern) -> bool {
    comes_and_goes(paths, pattern)
        .is_some_and(|entry| entry.literal().is_none() && paths[entry].contains(&Access::Create))
}

fn spelled(path: &Path) -> PathPattern {
    Variables::default().generalise(path)
}

impl<'a> Broker<'a> {
    /// `is_needed_by_children` is asked about paths in `/proc/self`.
    pub(crate) fn new(
        paths: &'a Paths,
        variables: &'a Variables,
        is_needed_by_children: impl Fn(&PathPattern) -> bool,
    ) -> Self {
        let is_own = |pattern: &PathPattern| {
            let text = pattern.as_str();

            let is_starred = pattern.tree().as_ref().unwrap_or(pattern).literal().is_none();
            comes_and_goes(paths, pattern).is_some()
                || is_starred
                || (text.starts_with("/proc/self/") && is_needed_by_children(pattern))
        };
        let is_visible_to_landlock = |access: &&std::collections::BTreeSet<Access>| {
            access.iter().any(|kind| {
                !matches!(
                    kind,
                    Access::Stat | Access::Attributes | Access::Connect | Access::Execute
                )
            })
        };
        let own = paths
            .iter()
            .filter(|(pattern, access)| is_visible_to_landlock(access) && is_own(pattern));
        let own = own.map(|(pattern, access)| (pattern.clone(), access.clone())).collect();
        let (temporary, lasting): (Paths, Paths) =
            paths.clone().into_iter().partition(|(pattern, _)| is_temporary(paths, pattern));
        let older = temporary
            .keys()
            .filter_map(|pattern| comes_and_goes(paths, pattern))
            .flat_map(crate::files::matches)
            .collect();
        Self { variables, listed: paths, all: PathIndex::new(paths), own, older, lasting }
    }

    pub(crate) fn is_needed(&self) -> bool {
        !self.own.is_empty()
    }

    /// Whether a call that meets these tests must come to the broker.
    pub(crate) fn handles(&self, (call, tests): (Syscall, &[Test])) -> bool {
        let serves = |kinds: &[Access]| {
            self.own.values().any(|held| kinds.iter().any(|kind| held.contains(kind)))
        };
        let only_reads = |test: &Test| {
            test.value == 0 && test.mask & libc::O_CREAT as u32 != 0 && test.mask & 3 == 3
        };
        match act_of(call) {
            None => false,
            Some((Act::Open, _)) if tests.iter().any(only_reads) => {
                serves(&[Access::Read, Access::List])
            }
            Some((Act::Open, _)) => {
                serves(&[Access::Read, Access::List, Access::Write, Access::Create])
            }
            Some(_) => serves(&[Access::Write, Access::Create, Access::Remove]),
        }
    }

    fn grants(&self, path: &Path, access: Access) -> bool {
        let pattern = spelled(path);
        // A `*` in a name never stands for a secret.
        let is_secret = || {
            self.variables
                .secrets_around(path)
                .any(|secret| path.starts_with(&secret) && !self.names(&secret))
        };
        let is_older = path.ancestors().any(|part| self.older.contains(part));
        self.all.covers(&pattern, access)
            && (!is_older || PathIndex::new(&self.lasting).covers(&pattern, access))
            && (self.listed.contains_key(&pattern) || !is_secret())
    }

    fn names(&self, secret: &Path) -> bool {
        let inside = format!("{}/", spelled(secret));
        self.listed
            .range::<str, _>((
                std::ops::Bound::Included(inside.as_str()),
                std::ops::Bound::Unbounded,
            ))
            .next()
            .is_some_and(|(first, _)| first.as_str().starts_with(&inside))
    }

    fn permits(&self, operation: &Operation) -> bool {
        let own = PathIndex::new(&self.own);
        // A file that has no name is listed as the kernel shows it.
        let flags = operation.value(Field::Flags).filter(|_| operation.name().starts_with("open"));
        let is_nameless =
            flags.is_some_and(|flags| flags as i32 & libc::O_TMPFILE == libc::O_TMPFILE);
        let needs: Vec<_> = accesses(operation)
            .map(|(path, access)| {
                (if is_nameless { path.join("#0") } else { path.to_owned() }, access)
            })
            .collect();
        let is_own = needs
            .iter()
            .any(|(path, access)| access.iter().any(|&kind| own.covers(&spelled(path), kind)));
        let is_granted = needs.iter().all(|(path, access)| {
            access.iter().all(|&kind| kind == Access::Stat || self.grants(path, kind))
        });
        // As under Landlock, what is moved or linked must gain nothing by it.
        let gains_nothing = |from: &Path, to: &Path| {
            let kinds = [Access::Read, Access::Write, Access::Execute];
            let pairs = [(from.to_owned(), to.to_owned()), (from.join("x"), to.join("x"))];
            let was_made_here = self.grants(from, Access::Create)
                && self.variables.secrets_around(from).next().is_none();
            was_made_here
                || pairs.iter().all(|(from, to)| {
                    kinds.iter().all(|&kind| !self.grants(to, kind) || self.grants(from, kind))
                })
        };
        is_own && is_granted && needs.windows(2).all(|pair| gains_nothing(&pair[0].0, &pair[1].0))
    }

    /// Makes a call that the policy grants and Landlock would refuse.
    pub(crate) fn serve(&self, call: &Call, operation: &Operation, link_text: &[u8]) -> Verdict {
        let Some((act, position)) = act_of(call.syscall).filter(|_| self.permits(operation)) else {
            return Verdict::Continue;
        };
        let (status, own) = (TaskStatus::of(call.task), TaskStatus::own());
        let is_same_user = ["Uid", "Gid", "Groups", "CapEff"]
            .iter()
            .all(|field| status.field(field) == own.field(field));
        let umask = status.field("Umask").and_then(|digits| u32::from_str_radix(digits, 8).ok());
        let Some((process, umask)) = status.number("Tgid").zip(umask).filter(|_| is_same_user)
        else {
            return Verdict::Continue;
        };

        let paths: Vec<_> =
            accesses(operation).map(|(path, _)| as_seen_by(path, process, call.task)).collect();
        let before = stat::umask(Mode::from_bits_truncate(umask));
        let (argument, second) = (call.arguments[position], paths.get(1).map(|second| &**second));
        let verdict = match act {
            Act::Bind => {
                let can_be_swapped =
                    paths[0].ancestors().skip(1).any(|above| self.grants(above, Access::Remove));
                bind(process, argument, &paths[0], can_be_swapped)
            }
            _ => perform(act, operation, (&paths[0], second), argument, link_text),
        };
        stat::umask(before);
        match verdict {
            // A link is in the way, which Landlock can judge.
            Err(nix::Error::ELOOP) => Verdict::Continue,
            verdict => verdict.unwrap_or_else(|errno| Verdict::Fail(errno as i32)),
        }
    }
}
