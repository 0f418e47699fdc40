//! What a person has ruled out, and how that differs between two policies.

use std::collections::BTreeSet;

use tb_policy::{
    Access, Matter, PathPattern, Restrictions, Rule,
    grant::{Grant, Starred},
};

use crate::{Change, Hazard, Kind, finding::Draft};

/// Paths that each take in what is beneath them.
struct Trees<'a> {
    all: &'a BTreeSet<PathPattern>,
    starred: Starred<'a, ()>,
}

impl<'a> Trees<'a> {
    fn new(all: &'a BTreeSet<PathPattern>) -> Self {
        Self { all, starred: Starred::new(all.iter().map(|path| (path.as_str(), ()))) }
    }

    fn around(&self, path: &PathPattern) -> Option<&'a str> {
        let text = Some(path.as_str()).filter(|_| !self.all.is_empty())?;
        let above = text.match_indices('/').map(|(end, _)| &text[..end.max(1)]);
        above.chain([text]).find_map(|top| {
            let starred = || self.starred.around(top).next().map(|(pattern, ())| *pattern);
            self.all.get(top).map(PathPattern::as_str).or_else(starred)
        })
    }
}

pub(crate) fn denied_calls(restrictions: &Restrictions) -> impl Iterator<Item = Rule> {
    // Calls sort first.
    let call = |matter: &Matter| if let Matter::Call(rule) = matter { Some(*rule) } else { None };
    restrictions.deny.keys().map_while(call)
}

pub(crate) struct Limits<'a> {
    restrictions: &'a Restrictions,
    calls: BTreeSet<Rule>,
    paths: Starred<'a, Access>,
    hidden: Trees<'a>,
    read_only: Trees<'a>,
}

impl<'a> Limits<'a> {
    pub(crate) fn new(restrictions: &'a Restrictions) -> Self {
        let paths = restrictions.deny.keys().filter_map(|matter| match matter {
            Matter::Path(access, path) => Some((path.as_str(), *access)),
            _ => None,
        });
        Self {
            restrictions,
            calls: denied_calls(restrictions).collect(),
            paths: Starred::new(paths),
            hidden: Trees::new(&restrictions.hide),
            read_only: Trees::new(&restrictions.read_only),
        }
    }

    fn denies(&self, matter: &Matter) -> bool {
        let is_listed = |matter: &Matter| self.restrictions.deny.contains_key(matter);
        match matter {
            Matter::Call(rule) => crate::held::allows(&self.calls, *rule),
            Matter::Network(endpoint) => {
                endpoint.and_wider().into_iter().any(|wider| is_listed(&Matter::Network(wider)))
            }
            Matter::Path(access, path) => {
                is_listed(matter) || self.paths.around(path.as_str()).any(|(_, its)| its == access)
            }
        }
    }

    /// The key of the policy that rules all of a permission out, if one does.
    pub(crate) fn against(&self, grant: Grant) -> Option<&'static str> {
        let denial = |matter: &dyn Fn() -> Matter| {
            (!self.restrictions.deny.is_empty() && self.denies(&matter())).then_some("deny")
        };
        match grant {
            Grant::Syscall(_, rule) | Grant::RuntimeSyscall(rule) => denial(&|| Matter::Call(rule)),
            Grant::Network(endpoint) => denial(&|| Matter::Network(endpoint.clone())),
            Grant::Path(path, access) | Grant::RuntimePath(path, access) => {
                let changes = (Access::Write..=Access::Attributes).contains(&access);
                denial(&|| Matter::Path(access, path.clone()))
                    .or_else(|| self.hidden.around(path).map(|_| "hide"))
                    .or_else(|| {
                        self.read_only.around(path).filter(|_| changes).map(|_| "read_only")
                    })
            }
            Grant::Pledge(_) | Grant::Right(..) | Grant::Promise(..) => None,
        }
    }

    /// The entries of `other` that rule out something which these do not.
    fn lacking(&self, other: &Restrictions) -> Vec<String> {
        let denials = other.deny.keys().filter(|matter| !self.denies(matter));
        let is_shown = |path: &&PathPattern| self.hidden.around(path).is_none();
        let read_only = other.read_only.iter().filter(is_shown);
        let read_only = read_only.filter(|path| self.read_only.around(path).is_none());
        (denials.map(|matter| format!("deny {matter}")))
            .chain(other.hide.iter().filter(is_shown).map(|path| format!("hide {path}")))
            .chain(read_only.map(|path| format!("read_only {path}")))
            .collect()
    }
}

pub(crate) fn drafts<'a>(old: &Restrictions, new: &Restrictions) -> Vec<Draft<'a>> {
    let draft = |change, kind, what| Draft::new(change, kind, None, what);
    let lifted = Limits::new(new).lacking(old).into_iter().map(|entry| {
        draft(Change::Grew, Kind::Restriction, format!("no more {entry}"))
            .with_hazard(Some(Hazard::Restriction))
    });
    let added = Limits::new(old).lacking(new).into_iter();
    let added = added.map(|entry| draft(Change::Shrank, Kind::Restriction, format!("now {entry}")));
    let errnos = old.deny.iter().filter_map(|(matter, before)| {
        let after = new.deny.get(matter).filter(|&after| after != before)?;
        let what = format!("deny {matter} with {after}, and not {before}");
        Some(draft(Change::Changed, Kind::Restriction, what))
    });
    let logs = old.log.symmetric_difference(&new.log).map(|matter| {
        let when = if new.log.contains(matter) { "now" } else { "no more" };
        draft(Change::Changed, Kind::Log, format!("{when} log {matter}"))
    });
    lifted.chain(added).chain(errnos).chain(logs).collect()
}
