//! Which permissions a policy's restrictions rule out.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Access, Matter, PathPattern, Restrictions, Rule,
    grant::{Grant, Starred, allows},
    twins,
};

/// Paths that each take in what is beneath them.
struct Trees<'a> {
    all: BTreeSet<&'a str>,
    starred: Starred<'a, ()>,
}

impl<'a> Trees<'a> {
    fn new(paths: impl IntoIterator<Item = &'a PathPattern>) -> Self {
        let all: BTreeSet<_> = paths.into_iter().map(PathPattern::as_str).collect();
        Self { starred: Starred::new(all.iter().map(|&path| (path, ()))), all }
    }

    fn hold(&self, path: &PathPattern) -> bool {
        let text = path.as_str();
        let above = text.match_indices('/').map(|(end, _)| &text[..end.max(1)]);
        let is_top = |top| self.all.contains(top) || self.starred.around(top).next().is_some();
        !self.all.is_empty() && above.chain([text]).any(is_top)
    }
}

/// Whether denying one kind of access denies another.
fn takes_in(denied: Access, other: Access) -> bool {
    use Access::*;
    denied == other || matches!((denied, other), (Read, List | Execute) | (Write, Create | Remove))
}

pub struct Limits<'a> {
    restrictions: &'a Restrictions,
    /// The calls that are denied, with their twins.
    pub calls: BTreeSet<Rule>,
    /// Those to which each kind of access is denied.
    paths: BTreeMap<Access, Trees<'a>>,
    hidden: Trees<'a>,
    read_only: Trees<'a>,
}

impl<'a> Limits<'a> {
    pub fn new(restrictions: &'a Restrictions) -> Self {
        let paths = |access| {
            Trees::new(restrictions.deny.keys().filter_map(move |matter| match matter {
                Matter::Path(denied, path) if takes_in(*denied, access) => Some(path),
                _ => None,
            }))
        };
        // Calls sort first.
        let call =
            |matter: &Matter| if let Matter::Call(rule) = matter { Some(*rule) } else { None };

        Self {
            restrictions,
            calls: restrictions.deny.keys().map_while(call).flat_map(twins::ruled_out_by).collect(),
            paths: Access::ALL.iter().map(|&access| (access, paths(access))).collect(),
            hidden: Trees::new(&restrictions.hide),
            read_only: Trees::new(&restrictions.read_only),
        }
    }

    fn denies(&self, matter: &Matter) -> bool {
        let is_listed = |matter: &Matter| self.restrictions.deny.contains_key(matter);
        match matter {
            Matter::Call(rule) => allows(&self.calls, *rule),
            Matter::Network(endpoint) => {
                endpoint.and_wider().into_iter().any(|wider| is_listed(&Matter::Network(wider)))
            }
            Matter::Path(access, path) => self.paths[access].hold(path),
        }
    }

    /// The key of the policy that rules all of a permission out, if one does.
    pub fn against(&self, grant: Grant) -> Option<&'static str> {
        let denial = |matter: &dyn Fn() -> Matter| {
            (!self.restrictions.deny.is_empty() && self.denies(&matter())).then_some("deny")
        };
        match grant {
            Grant::Syscall(_, rule) | Grant::RuntimeSyscall(rule) => denial(&|| Matter::Call(rule)),
            Grant::Network(endpoint) => denial(&|| Matter::Network(endpoint.clone())),
            Grant::Path(path, access) | Grant::RuntimePath(path, access) => {
                let changes = (Access::Write..=Access::Attributes).contains(&access);
                denial(&|| Matter::Path(access, path.clone()))
                    .or(self.hidden.hold(path).then_some("hide"))
                    .or((changes && self.read_only.hold(path)).then_some("read_only"))
            }
            Grant::Pledge(_) | Grant::Right(..) | Grant::Promise(..) => None,
        }
    }

    /// The entries of `other` that rule out something which these do not.
    pub fn lacking(&self, other: &Restrictions) -> Vec<String> {
        let denials = other.deny.keys().filter(|matter| !self.denies(matter));
        let is_shown = |path: &&PathPattern| !self.hidden.hold(path);
        let read_only = other.read_only.iter().filter(is_shown);
        let read_only = read_only.filter(|path| !self.read_only.hold(path));
        (denials.map(|matter| format!("deny {matter}")))
            .chain(other.hide.iter().filter(is_shown).map(|path| format!("hide {path}")))
            .chain(read_only.map(|path| format!("read_only {path}")))
            .collect()
    }
}
