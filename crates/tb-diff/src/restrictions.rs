//! How what a person has ruled out differs between two policies.

use tb_policy::{Limits, Restrictions};

use crate::{Change, Hazard, Kind, finding::Draft};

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

/// The growth of a policy that has come to have only restrictions.
pub(crate) fn everything_else<'a>() -> Draft<'a> {
    let what = "everything, as a policy with only restrictions limits nothing else".to_owned();
    Draft::new(Change::Grew, Kind::Restriction, None, what).with_hazard(Some(Hazard::Restriction))
}
