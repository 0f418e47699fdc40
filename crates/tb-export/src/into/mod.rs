//! Brings a source file up to date with a policy, and changes nothing else in it.

mod calls;
mod literal;
mod regions;
mod syntax;

use std::{collections::BTreeSet, ops::Range};

use tb_policy::{
    Policy, Promise,
    text::{Printable, escape},
};

use self::syntax::Source;
use crate::{Error, Format, Language, Request, choose};

/// The largest source file that tb edits.
pub const MAX_SOURCE_BYTES: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error("line {0}: {1}")]
    At(usize, String),
    #[error("it is not text in UTF-8 or the like; save it as UTF-8")]
    Binary,
    #[error(
        "--into is for threadbox, seccomp, pledge and capsicum; send this format to a file with >"
    )]
    Format,
    #[error(transparent)]
    Export(#[from] Error),
}

#[derive(Default)]
pub struct Update {
    pub bytes: Vec<u8>,
    /// How many calls or regions the file has, whether or not they changed.
    pub places: usize,
    /// What was left alone, each with its line.
    pub remarks: Vec<(usize, String)>,
    /// What the format could not say.
    pub notes: Vec<String>,
}

/// Bytes of the source, and what takes their place.
type Edit = (Range<usize>, Vec<u8>);

impl Language {
    pub fn of_extension(extension: &str) -> Option<Self> {
        Some(match &*extension.to_ascii_lowercase() {
            "c" | "h" => Self::C,
            "rs" => Self::Rust,
            "py" | "pyw" => Self::Python,
            "java" => Self::Java,
            _ => return None,
        })
    }
}

/// What was learned under a label, in the programs that have it, if they agree.
fn learned(request: &Request, label: &[u8]) -> Result<Option<BTreeSet<Promise>>, Error> {
    let Policy { programs, .. } = request.policy;
    let chosen = request.program.map(|_| choose(request)).transpose()?;
    let (row, pool) = (escape(label), String::from_utf8_lossy(label));
    let mut found = programs
        .iter()
        .filter(|(path, _)| chosen.is_none_or(|(it, _)| it == *path))
        .filter_map(|(path, program)| {
            // The exported call for a pool of threads has the pool's `*` in its label.
            let own = program.threads.get(&row).or_else(|| program.threads.get(&*pool))?;
            let forked = program.threads.get(&tb_learn::forked_row(&row));
            Some((path, forked.map_or(own.threadbox.clone(), |it| &it.threadbox | &own.threadbox)))
        });
    let Some((first, promises)) = found.next() else { return Ok(None) };
    match found.find(|(_, others)| *others != promises) {
        Some((second, _)) => {
            Err(Error::WhichProgram(format!("{first}, {second}, which differ on `{row}`")))
        }
        None => Ok(Some(promises)),
    }
}

fn update_calls(
    request: &Request,
    source: &Source,
    update: &mut Update,
) -> Result<Vec<Edit>, SourceError> {
    let mut edits = Vec::new();
    for call in calls::find(source) {
        source.require_sound(call.node)?;
        update.places += 1;
        let mut leave = |why: String| {
            update
                .remarks
                .push((syntax::line(call.node), format!("{why}, so the call is left alone")));
        };
        let Some(label) = call.label.filter(|label| !label.is_empty()) else {
            leave("it has no label in a plain string".to_owned());
            continue;
        };
        let shown = Printable(escape(&label));
        let Some(promises) = learned(request, &label)? else {
            leave(format!("the label \"{shown}\" was never seen running"));
            continue;
        };
        let words = tb_policy::text::joined(promises.iter());
        let Some(literal) = call.promises else {
            leave(format!("\"{shown}\" needs \"{words}\", but its promises are no plain string"));
            continue;
        };
        // Another order or spelling of the same promises is the author's to keep.
        let written = String::from_utf8_lossy(&literal.value);
        let written: Result<BTreeSet<Promise>, _> =
            written.split_whitespace().map(str::parse).collect();
        if written.ok() != Some(promises) {
            edits.push(literal.rewritten(&words));
        }
    }
    Ok(edits)
}

/// The file as it should be. `request.language` is ignored.
pub fn update(request: &Request, language: Language, bytes: &[u8]) -> Result<Update, SourceError> {
    if request.format.is_from_outside() || request.format == Format::Firecracker {
        return Err(SourceError::Format);
    }
    let (source, mut update) = (Source::parse(language, bytes)?, Update::default());
    let regions = regions::find(&source)?;
    source.require_valid(|at| regions.iter().any(|region| region.inside.contains(&at)))?;
    let mut edits = match request.format {
        Format::Threadbox => update_calls(request, &source, &mut update)?,
        _ => regions::fill(request, &source, &regions, &mut update)?,
    };
    edits.sort_by_key(|(range, _)| range.start);
    let mut done = 0;
    for (range, text) in edits {
        update.bytes.extend(bytes[done..range.start].iter().chain(&text));
        done = range.end;
    }
    update.bytes.extend(&bytes[done..]);
    Ok(update)
}
