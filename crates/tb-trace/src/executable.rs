//! What an executable file says about itself.

use std::{
    ffi::OsStr,
    fs::File,
    io::Read,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::{Path, PathBuf},
};

use elf::{ElfStream, endian::AnyEndian};

pub enum Kind {
    /// With its interpreter.
    Script(PathBuf),
    /// With its loader.
    Dynamic(PathBuf),
    Static,
}

/// Opening anything but a regular file could block, or have effects.
fn open(path: &Path) -> Option<File> {
    path.is_file().then(|| File::open(path).ok())?
}

fn first_word(bytes: &[u8]) -> Option<PathBuf> {
    let word = bytes.split(|byte| b" \t\n\0".contains(byte)).find(|word| !word.is_empty())?;
    Some(OsStr::from_bytes(word).into())
}

pub fn kind(path: &Path) -> Option<Kind> {
    let mut file = open(path)?;
    let mut head = [0; 256];
    let length = file.read(&mut head).ok()?;
    if let Some(line) = head[..length].strip_prefix(b"#!") {
        return first_word(line).map(Kind::Script);
    }
    let elf = ElfStream::<AnyEndian, _>::open_stream(&file).ok()?;
    let Some(loader) = elf.segments().iter().find(|segment| segment.p_type == elf::abi::PT_INTERP)
    else {
        return Some(Kind::Static);
    };
    let length = file.read_at(&mut head, loader.p_offset).ok()?;
    first_word(&head[..length]).map(Kind::Dynamic)
}

pub fn is_go(path: &Path) -> bool {
    let elf = open(path).and_then(|file| ElfStream::<AnyEndian, _>::open_stream(file).ok());
    elf.is_some_and(|mut elf| {
        elf.section_header_by_name(".go.buildinfo").is_ok_and(|section| section.is_some())
    })
}

/// An executable, and then the interpreters and the loader that starting it takes, each with its kind.
pub fn chain(first: PathBuf) -> impl Iterator<Item = (PathBuf, Option<Kind>)> {
    /// The kernel's limit: a file, five interpreters and a loader.
    const LONGEST: usize = 7;
    let with_kind = |file: PathBuf| (kind(&file), file);
    let next = move |(kind, _): &(Option<Kind>, PathBuf)| match kind.as_ref()? {
        Kind::Script(next) | Kind::Dynamic(next) => {
            Some(with_kind(next.canonicalize().unwrap_or_else(|_| next.clone())))
        }
        Kind::Static => None,
    };
    std::iter::successors(Some(with_kind(first)), next)
        .take(LONGEST)
        .map(|(kind, file)| (file, kind))
}
