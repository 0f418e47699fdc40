//! A program's paths as OpenBSD's `unveil` takes them.

use tb_policy::{Access, PathPattern, Program};

const LETTERS: [(char, &[Access]); 4] = [
    ('r', &[Access::Stat, Access::Read]),
    ('w', &[Access::Write, Access::Attributes, Access::Connect]),
    ('x', &[Access::Execute]),
    ('c', &[Access::Create, Access::Remove]),
];

/// Each path with its letters.
pub fn unveils(program: &Program) -> impl Iterator<Item = (&PathPattern, String)> {
    program.paths.iter().map(|(path, held)| {
        let needed =
            LETTERS.iter().filter(|(_, kinds)| kinds.iter().any(|kind| held.contains(kind)));
        (path, needed.map(|(letter, _)| letter).collect())
    })
}
