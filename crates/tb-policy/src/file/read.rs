//! Reads a policy file.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use serde::{Deserialize, de::IgnoredAny};
use toml::{
    Spanned,
    de::{DeTable, Deserializer},
};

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
    #[error("it is JSON, and only `tb diff` and `tb check` read OCI profiles; name a tb policy")]
    Json,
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
    launched: Vec<Spanned<PathPattern>>,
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

/// Lists that a person may add at the end of a file, where TOML puts them in the last table.
const OF_POLICY: [&str; 3] = ["hide", "read_only", "log"];

/// Refuses a key that is out of place in the table called `name`, or spelled twice, when only one
/// would be kept.
fn check_keys(source: &str, table: &DeTable, name: &str) -> Result<(), ReadError> {
    let mut seen = foldhash::HashSet::default();
    for (key, value) in table {
        if !name.is_empty() && OF_POLICY.contains(&&**key.get_ref()) && value.get_ref().is_array() {
            let message = format!(
                "`{}` is for the whole policy; move it above the first table",
                key.get_ref()
            );
            return Err(invalid(source, Some(key.span()), &message));
        }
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
            check_keys(source, inner, key.get_ref())?;
        }
    }
    Ok(())
}

pub fn parse(source: &str) -> Result<Policy, ReadError> {
    let explain = |error: toml::de::Error| invalid(source, error.span(), error.message());
    if source.trim_start().starts_with('{') {
        return Err(ReadError::Json);
    }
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

    check_keys(source, table.get_ref(), "")?;
    let file = File::deserialize(Deserializer::from(table)).map_err(explain)?;
    if !file.architecture.eq_ignore_ascii_case(ARCHITECTURE) {
        return Err(ReadError::Architecture(file.architecture));
    }
    let File { incomplete, launched, hide, read_only, log, deny, programs, .. } = file;
    let restrictions = Restrictions { deny, log, hide, read_only };
    let mut policy = Policy { incomplete, launched: BTreeSet::new(), restrictions, programs };
    for entry in launched {
        let Some((name, _)) = policy.program_for(entry.get_ref()) else {
            let message = format!(
                "no table of `programs` is for {}; correct it, or take it out",
                entry.get_ref()
            );
            return Err(invalid(source, Some(entry.span()), &message));
        };
        policy.launched.insert(name.clone());
    }
    Ok(policy)
}
