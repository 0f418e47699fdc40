//! The paths that `deny` and `log` rules are about.
//!
//! Landlock can only grant. So a grant that takes in a denied path is given piecemeal to what lies
//! beside the way there, and the broker serves what that leaves out. The kernel thus holds every
//! denial, and all that tb decides on reading a path is which errno the program gets.

use std::path::{Path, PathBuf};

use landlock::AccessFs::{self, *};
use tb_learn::accesses;
use tb_policy::{
    Access, Errno, Matter, PathPattern, Paths, Variables, event::Operation, signature::Usage,
    text::escape,
};

use crate::{
    Error,
    lookup::{end_of, links_on_the_way, matches},
};

const MAKING: u64 = MakeChar as u64
    | MakeDir as u64
    | MakeReg as u64
    | MakeSock as u64
    | MakeFifo as u64
    | MakeBlock as u64
    | MakeSym as u64;
const REMOVING: u64 = RemoveDir as u64 | RemoveFile as u64;

/// What a rule on one kind of access is about, and the Landlock rights that denying it withholds.
const KINDS: &[(Access, &[Access], u64)] = {
    use Access::*;
    &[
        (Read, &[Read, List, Execute], ReadFile as u64 | ReadDir as u64),
        // Replacing a file is a way to write it.
        (Write, &[Write, Create, Remove], WriteFile as u64 | Truncate as u64),
        (Create, &[Create], MAKING),
        (Remove, &[Remove], REMOVING),
        (Execute, &[Execute], AccessFs::Execute as u64),
    ]
};

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// A directory on the way to a zone.
    Above,
    Within,
    Apart,
}

/// A path and all that is beneath it.
pub(crate) struct Zone {
    names: Vec<String>,
    pub(crate) kinds: &'static [Access],
    rights: u64,
}

fn names_of(pattern: &PathPattern) -> Vec<String> {
    pattern.as_str().split('/').filter(|name| !name.is_empty()).map(str::to_owned).collect()
}

/// The pattern with links followed, as far as it exists and has no `*`.
fn resolved(pattern: &PathPattern) -> Option<Vec<String>> {
    let fixed = pattern.fixed_part().literal()?;
    let (real, part) = fixed.ancestors().find_map(|it| Some((it.canonicalize().ok()?, it)))?;
    let rest = names_of(pattern).split_off(part.iter().count() - 1);
    Some([names_of(&crate::spelled(&real)), rest].concat())
}

impl Zone {
    /// The pattern's own zone, and then one for what each link that it names leads to.
    pub(crate) fn all(
        access: Access,
        pattern: &PathPattern,
        variables: &Variables,
    ) -> Result<Vec<Self>, Error> {
        let expanded = crate::expand(pattern, variables)?;
        // A link in a directory is no part of it.
        let named = matches(&expanded.tree().unwrap_or(expanded.clone()));
        let targets = named
            .into_iter()
            .filter(|it| it.is_symlink())
            .map(|link| crate::spelled(&end_of(link)));
        let zone = |pattern: PathPattern| {
            Self::at(access, resolved(&pattern).unwrap_or_else(|| names_of(&pattern)))
        };
        Ok([expanded.clone()].into_iter().chain(targets).map(zone).collect())
    }

    fn at(access: Access, names: Vec<String>) -> Self {
        match KINDS.iter().find(|(kind, ..)| *kind == access) {
            // With these, it could be moved or linked out from under the rule.
            Some(&(_, kinds, rights)) => Self { names, kinds, rights: rights | MAKING | REMOVING },
            None => {
                let kinds = Access::ALL.iter().find(|kind| **kind == access);
                Self { names, kinds: kinds.map_or(&[], std::slice::from_ref), rights: 0 }
            }
        }
    }

    /// Whether Landlock holds its kinds of access to paths.
    pub(crate) fn is_guarded(&self) -> bool {
        self.rights != 0
    }

    fn place(&self, path: &Path) -> Place {
        let mut names = path.iter().skip(1);
        for wanted in &self.names {
            let Some(name) = names.next() else { return Place::Above };
            if !PathPattern::spelling_covers(wanted, &escape(name.as_encoded_bytes())) {
                return Place::Apart;
            }
        }
        Place::Within
    }

    /// Whether the operation does to the zone what the rule is about, or takes a file across its edge.
    pub(crate) fn is_touched_by(&self, operation: &Operation) -> bool {
        let is_used = accesses(operation).any(|(path, access)| {
            access.iter().any(|kind| self.kinds.contains(kind)) && self.place(path) == Place::Within
        });
        let mut ends = operation.paths();
        let is_crossed = match (ends.next(), ends.next()) {
            (Some((from, Usage::RenameFrom | Usage::LinkFrom)), Some((to, _))) => {
                self.place(from) != self.place(to) || self.place(from) == Place::Above
            }
            _ => false,
        };
        is_used || (is_crossed && self.is_guarded())
    }

    /// Whether one of these entries would give a right that the zone withholds.
    fn cuts_into(&self, paths: &Paths) -> bool {
        paths.iter().any(|(pattern, access)| {
            let given = tb_learn::landlock::rights(access, tb_learn::landlock::Scope::Tree);
            let top = pattern.fixed_part().literal().unwrap_or_default();
            given & self.rights != 0 && self.place(&top) != Place::Apart
        })
    }
}

/// The zones that are denied.
#[derive(Default)]
pub(crate) struct Barriers(Vec<(Zone, Errno)>);

impl Barriers {
    pub(crate) fn add(
        &mut self,
        (access, pattern): (Access, &PathPattern),
        errno: Errno,
        variables: &Variables,
    ) -> Result<(), Error> {
        let zones = Zone::all(access, pattern, variables)?;
        if !zones[0].is_guarded() {
            let remedy = "the kernel cannot hold that to a path; deny `read` or `write`, or list the path under `hide` or `read_only`";
            return Err(Error::Undeniable {
                matter: Matter::Path(access, pattern.clone()),
                remedy,
            });
        }
        self.0.extend(zones.into_iter().map(|zone| (zone, errno)));
        // Were a link on the way replaced, the path would lead elsewhere.
        let way = crate::expand(pattern, variables)?.fixed_part().literal().unwrap_or_default();
        let keep =
            |link: PathBuf| (Zone::at(Access::Remove, names_of(&crate::spelled(&link))), errno);
        self.0.extend(links_on_the_way(&way).into_iter().map(keep));
        Ok(())
    }

    pub(crate) fn errno(&self, operation: &Operation) -> Option<Errno> {
        self.0.iter().find(|(zone, _)| zone.is_touched_by(operation)).map(|&(_, errno)| errno)
    }

    /// The kinds of access that tb must see: to give an errno, or to serve what Landlock cannot.
    pub(crate) fn watched(&self, granted: &Paths) -> Vec<Access> {
        let needs_tb = |(zone, errno): &&(Zone, Errno)| {
            i32::from(errno.0) != libc::EACCES || zone.cuts_into(granted)
        };
        let zones = self.0.iter().filter(needs_tb);
        zones
            .flat_map(|(zone, _)| [zone.kinds, &[Access::Create, Access::Remove]].concat())
            .collect()
    }

    fn rights_where(&self, holds: impl Fn(&Zone) -> bool) -> u64 {
        self.0.iter().filter(|(zone, _)| holds(zone)).fold(0, |all, (zone, _)| all | zone.rights)
    }

    /// Every right that is withheld somewhere.
    pub(crate) fn rights(&self) -> u64 {
        self.rights_where(|_| true)
    }

    /// The rights that a rule for `path` must not have, and those of them that its entries may.
    pub(crate) fn withheld(&self, path: &Path) -> (u64, u64) {
        let [above, within] = [Place::Above, Place::Within]
            .map(|place| self.rights_where(|zone| zone.place(path) == place));
        (above | within, above & !within)
    }
}
