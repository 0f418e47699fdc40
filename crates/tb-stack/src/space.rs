//! Where a process has its code.

use std::{
    cell::OnceCell,
    ops::Range,
    path::{Path, PathBuf},
    rc::Rc,
};

use crate::{Locator, module::Module};

/// What is known of where a file is mapped.
enum Anchor {
    /// These addresses hold the file from this offset.
    Mapped(Range<u64>, u64),
    FirstCode(u64),
    Entry(u64),
}

struct Mapping {
    path: PathBuf,
    anchor: Anchor,
    /// Most libraries are never on a stack, and so never opened.
    module: OnceCell<Option<Rc<Module>>>,
}

#[derive(Clone, Default)]
pub struct Space(Vec<Rc<Mapping>>);

impl Space {
    /// That of a new program: its executable with the address of its first code, and its loader with
    /// the address of its entry point.
    pub fn of_program((executable, code): (&Path, u64), loader: Option<(&Path, u64)>) -> Self {
        let mut space = Self::default();
        space.push(executable, Anchor::FirstCode(code));
        loader.into_iter().for_each(|(loader, entry)| space.push(loader, Anchor::Entry(entry)));
        space
    }

    fn push(&mut self, path: &Path, anchor: Anchor) {
        self.0.push(Rc::new(Mapping { path: path.to_owned(), anchor, module: OnceCell::new() }));
    }

    pub fn map(&mut self, path: &Path, addresses: Range<u64>, offset: u64) {
        self.0.retain(|old| match &old.anchor {
            Anchor::Mapped(old, _) => old.start < addresses.start || old.end > addresses.end,
            _ => true,
        });
        self.push(path, Anchor::Mapped(addresses, offset));
    }

    /// The module that holds an address, and the address as that was linked.
    pub(crate) fn find(&self, address: u64, locator: &mut Locator) -> Option<(Rc<Module>, u64)> {
        self.0.iter().rev().find_map(|mapping| {
            let mut module =
                || mapping.module.get_or_init(|| locator.module(&mapping.path)).as_ref();
            let linked = match &mapping.anchor {
                Anchor::Mapped(range, _) if !range.contains(&address) => return None,
                Anchor::Mapped(range, offset) => {
                    module()?.address_of(offset.checked_add(address - range.start)?)?
                }
                Anchor::FirstCode(at) => {
                    module()?.first_code().wrapping_add(address.wrapping_sub(*at))
                }
                Anchor::Entry(at) => module()?.entry.wrapping_add(address.wrapping_sub(*at)),
            };
            module().filter(|it| it.offset_of(linked).is_some()).map(|it| (it.clone(), linked))
        })
    }
}
