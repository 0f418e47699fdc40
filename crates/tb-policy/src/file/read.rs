//! Reads a policy file.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use serde::{Deserialize, de::IgnoredAny};
use toml::de::{DeTable, Deserializer};

use super::VERSION;
use crate::{
    ARCHITECTURE, Errno, Matter, PathPattern, Policy, Program, Restrictions, text::Printable,
};

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("line {line}: {message}\n  {line} | {text}")]
    Invalid { line: usize, text: String, message: String },
    #[error(
        "it has no `version`, so it is not a tb policy; a policy starts with `version = {VERSION}`"
    )]
    NoVersion,
    #[error("it is in format {0}, and this tb reads formats up to {VERSION}; upgrade tb")]
    Newer(i64),
    #[error("it is for the architecture `{}`, and this tb is for {ARCHITECTURE}; learn one here", Printable(.0))]
    Architecture(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: IgnoredAny,
    architecture: String,
    #[serde(default)]
    incomplete: BTreeSet<String>,
    #[serde(default)]
    launched: BTreeSet<PathPattern>,
    #[serde(default)]
    hide: BTreeSet<PathPattern>,
    #[serde(default)]
    read_only: BTreeSet<PathPattern>,
    #[serde(default)]
    log: BTreeSet<Matter>,
    #[serde(default)]
    deny: BTreeMap<Matter, Errno>,
    #[serde(default)]
    programs: BTreeMap<PathPattern, Program>,
}

fn invalid(source: &str, span: Option<Range<usize>>, message: &str) -> ReadError {
    const SHOWN: usize = 160;
    let before = &source.as_bytes()[..span.map_or(0, |span| span.start.min(source.len()))];
    let line = before.iter().filter(|&&byte| byte == b'\n').count();
    let text: String =
        source.lines().nth(line).unwrap_or_default().trim().chars().take(SHOWN).collect();
    ReadError::Invalid {
        line: line + 1,
        text: Printable(text).to_string(),
        message: Printable(message).to_string(),
    }
}

/// Refuses two spellings of one key in the table called `name`, since only one of them would be kept.
fn check_spellings(source: &str, table: &DeTable, name: &str) -> Result<(), ReadError> {
    let mut seen = foldhash::HashSet::default();
    for (key, value) in table {
        let tidy = match name {
            "programs" | "paths" => {
                key.get_ref().parse().map(|it: PathPattern| it.to_string()).ok()
            }
            "deny" => key.get_ref().parse().map(|it: Matter| it.to_string()).ok(),
            _ => None,
        };
        if let Some(tidy) = tidy.and_then(|tidy| seen.replace(tidy)) {
            let message =
                format!("`{tidy}` is listed twice, spelled differently; join the entries");
            return Err(invalid(source, Some(key.span()), &message));
        }
        if let Some(inner) = value.get_ref().as_table() {
            check_spellings(source, inner, key.get_ref())?;
        }
    }
    Ok(())
}

pub fn parse(source: &str) -> Result<Policy, ReadError> {
    let explain = |error: toml::de::Error| invalid(source, error.span(), error.message());
    let table = DeTable::parse(source).map_err(explain)?;

    // The version comes first, as a newer file may hold anything.
    let version = table.get_ref().get("version").ok_or(ReadError::NoVersion)?;
    let number = version.get_ref().as_integer();
    match number.and_then(|number| i64::from_str_radix(number.as_str(), number.radix()).ok()) {
        Some(1..=VERSION) => {}
        Some(newer @ 2..) => return Err(ReadError::Newer(newer)),
        _ => {
            return Err(invalid(
                source,
                Some(version.span()),
                "the version must be a number from 1",
            ));
        }
    }

    check_spellings(source, table.get_ref(), "")?;
    let file = File::deserialize(Deserializer::from(table)).map_err(explain)?;
    if !file.architecture.eq_ignore_ascii_case(ARCHITECTURE) {
        return Err(ReadError::Architecture(file.architecture));
    }
    let File { incomplete, launched, hide, read_only, log, deny, programs, .. } = file;
    let restrictions = Restrictions { deny, log, hide, read_only };
    Ok(Policy { incomplete, launched, restrictions, programs })
}
