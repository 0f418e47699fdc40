//! `tb export --into`. Every file is changed, or none.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use similar::TextDiff;
use tb_export::{
    Format, Language, Request,
    into::{MAX_SOURCE_BYTES, Update, update},
};
use tempfile::TempPath;

use crate::{
    store,
    terminal::{say, shown},
};

struct Source<'a> {
    name: &'a Path,
    /// With links followed, so that a link stays a link.
    resolved: PathBuf,
    before: Vec<u8>,
    update: Update,
}

impl<'a> Source<'a> {
    fn read(request: &Request, name: &'a Path) -> Result<Self> {
        let resolved = name.canonicalize()?;
        ensure!(resolved.is_file(), "it is not a regular file; name the source files themselves");
        let language =
            request.language.or_else(|| Language::of_extension(name.extension()?.to_str()?));
        let language =
            language.context("its name does not say its language; give that with --lang")?;
        let mut before = Vec::new();
        let size = File::open(&resolved)?.take(MAX_SOURCE_BYTES + 1).read_to_end(&mut before)?;
        ensure!(
            size as u64 <= MAX_SOURCE_BYTES,
            "it is over {} MiB, the limit for source",
            MAX_SOURCE_BYTES >> 20
        );
        Ok(Self { name, resolved, update: update(request, language, &before)?, before })
    }

    fn diff(&self) -> String {
        let [before, after] =
            [&self.before, &self.update.bytes].map(|it| String::from_utf8_lossy(it));
        let name = shown(self.name).to_string();
        TextDiff::from_lines(&before, &after).unified_diff().header(&name, &name).to_string()
    }

    /// A file beside it, with its owner and mode, that is ready to take its place.
    fn stage(&self, bytes: &[u8]) -> io::Result<TempPath> {
        let new = store::stage(&self.resolved, bytes, (0o666, None))?;
        new.as_file().sync_data()?;
        Ok(new.into_temp_path())
    }
}

fn write(stale: &[&Source]) -> Result<()> {
    let cannot =
        |source: &Source| format!("cannot write {}, so no file was changed", shown(source.name));
    let stage =
        |source: &&Source| source.stage(&source.update.bytes).with_context(|| cannot(source));
    let staged: Vec<_> = stale.iter().map(stage).collect::<Result<_>>()?;
    for (index, (source, new)) in stale.iter().zip(staged).enumerate() {
        if let Err(failure) = new.persist(&source.resolved) {
            for done in &stale[..index] {
                let restore = || anyhow::Ok(done.stage(&done.before)?.persist(&done.resolved)?);
                restore().with_context(|| {
                    format!("{} was changed, and the rest could not be", shown(done.name))
                })?;
            }
            return Err(failure.error).with_context(|| cannot(source));
        }
    }
    stale.iter().for_each(|source| say(format_args!("updated {}", shown(source.name))));
    Ok(())
}

pub(super) fn run(request: &Request, names: &[PathBuf], only_checks: bool) -> Result<u8> {
    let (mut sources, mut seen) = (Vec::new(), BTreeSet::new());
    for name in names {
        let source = Source::read(request, name).with_context(|| shown(name).to_string())?;
        sources.extend(seen.insert(source.resolved.clone()).then_some(source));
    }
    let missing = match request.format {
        Format::Threadbox => "call to Threadbox; `tb export threadbox` prints calls to start from",
        _ => "region for this format; add the comment lines `// tb:begin` and `// tb:end`",
    };
    ensure!(sources.iter().any(|source| source.update.places > 0), "the source has no {missing}");

    let notes: BTreeSet<_> = sources.iter().flat_map(|source| &source.update.notes).collect();
    notes.iter().for_each(|note| say(format_args!("note: {note}")));
    for Source { name, update, .. } in &sources {
        update
            .remarks
            .iter()
            .for_each(|(line, it)| say(format_args!("{}:{line}: {it}", shown(name))));
    }
    let stale: Vec<_> = sources.iter().filter(|it| it.before != it.update.bytes).collect();
    if stale.is_empty() {
        say("nothing to update");
    } else if only_checks {
        // A reader that has seen enough must not turn stale source into success.
        let _ =
            stale.iter().try_for_each(|source| io::stdout().write_all(source.diff().as_bytes()));
        say("the source is stale; run this without --check to update it");
        return Ok(1);
    }
    write(&stale).map(|()| 0)
}
