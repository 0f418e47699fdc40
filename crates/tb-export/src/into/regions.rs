//! The lines between a `tb:begin` and a `tb:end` comment, which are tb's to write.

use std::ops::Range;

use tree_sitter::Node;

use super::{
    Edit, SourceError, Update,
    syntax::{Source, ancestors, line},
};
use crate::{Format, Language, Request, export, statements};

/// The word that marks a region as one format's, and the function to call.
const FORMATS: [(&str, Format, &str); 3] = [
    ("seccomp", Format::Seccomp, "tb_seccomp"),
    ("pledge", Format::Pledge, "tb_pledge"),
    ("capsicum", Format::Capsicum, "tb_capsicum"),
];

pub(super) struct Region<'a> {
    begin: Node<'a>,
    /// With none, it is for whichever is exported.
    format: Option<Format>,
    pub(super) inside: Range<usize>,
    indent: &'a [u8],
}

/// The whole line or lines that a comment is on, if it is alone there, and their indentation.
fn own_line<'a>(source: &Source<'a>, comment: Node) -> Option<(Range<usize>, &'a [u8])> {
    let (bytes, start) = (source.bytes, comment.start_byte());
    let end = start + source.text(comment).trim_ascii_end().len();
    let first = bytes[..start].iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
    let last =
        bytes[end..].iter().position(|&byte| byte == b'\n').map_or(bytes.len(), |at| end + at + 1);
    let indent =
        bytes[first..start].strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes[first..start]);
    [indent, &bytes[end..last]]
        .iter()
        .all(|it| it.trim_ascii().is_empty())
        .then_some((first..last, indent))
}

pub(super) fn find<'a>(source: &'a Source) -> Result<Vec<Region<'a>>, SourceError> {
    let (mut regions, mut open) = (Vec::new(), None::<Region>);
    for comment in source.nodes().filter(|node| node.is_extra() && node.kind().ends_with("comment"))
    {
        let text = String::from_utf8_lossy(source.text(comment)).to_ascii_lowercase();
        let mut words = text.trim().trim_matches(['/', '*', '#']).split_whitespace();
        let Some(marker @ ("tb:begin" | "tb:end")) = words.next() else { continue };
        let refuse = |why: &str| SourceError::At(line(comment), format!("{marker} {why}"));
        let (lines, indent) =
            own_line(source, comment).ok_or_else(|| refuse("shares its line; give it its own"))?;
        match (marker, open.take()) {
            ("tb:begin", None) => {
                let named = words.next().map(|word| {
                    let known = FORMATS.iter().find(|(name, ..)| *name == word);
                    known.ok_or_else(|| {
                        refuse("may be followed only by seccomp, pledge or capsicum")
                    })
                });
                let format = named.transpose()?.map(|&(_, format, _)| format);
                open =
                    Some(Region { begin: comment, format, inside: lines.end..lines.end, indent });
            }
            ("tb:begin", Some(_)) => {
                return Err(refuse("is inside another region; end that with tb:end first"));
            }
            (_, Some(region)) => {
                regions.push(Region { inside: region.inside.start..lines.start, ..region })
            }
            (_, None) => return Err(refuse("has no tb:begin before it; add one")),
        }
    }
    match open {
        Some(region) => Err(SourceError::At(
            line(region.begin),
            "tb:begin has no tb:end after it; add one".into(),
        )),
        None => Ok(regions),
    }
}

/// Keeps formatters off the code, so that they and `--check` agree.
fn unformatted(code: &str, language: Language) -> String {
    if language == Language::C {
        return format!("// clang-format off\n{code}// clang-format on\n");
    }
    let is_item = |line: &str| line.starts_with("pub fn ") || line.starts_with("mod ");
    let skip = |line| if is_item(line) { "#[rustfmt::skip]\n#[allow(dead_code)]\n" } else { "" };
    code.split_inclusive('\n').flat_map(|line| [skip(line), line]).collect()
}

/// Outside a function, the code defines functions. Inside one, it puts the sandbox on there.
fn code(
    request: &Request,
    source: &Source,
    region: &Region,
    notes: &mut Vec<String>,
) -> Result<String, SourceError> {
    let (language, refuse) =
        (source.language, |why: &str| SourceError::At(line(region.begin), why.to_owned()));
    if matches!(language, Language::Python | Language::Java) {
        return Err(refuse(
            "regions are for C and Rust; use `tb run`, or `tb export threadbox --into`",
        ));
    }
    let is_in_function = ancestors(region.begin)
        .any(|it| matches!(it.kind(), "function_definition" | "function_item"));
    let request = Request { language: Some(language), ..*request };
    let exported = if is_in_function && language == Language::C {
        statements(&request)?
    } else {
        export(&request)?
    };
    notes.extend(exported.notes);
    let code = unformatted(&String::from_utf8_lossy(&exported.bytes), language);
    let calls = FORMATS
        .iter()
        .filter(|(_, it, _)| *it == request.format && is_in_function && language == Language::Rust);
    Ok(calls.fold(code, |code, (name, _, function)| {
        format!("{code}{function}().expect(\"{name} failed\");\n")
    }))
}

pub(super) fn fill(
    request: &Request,
    source: &Source,
    regions: &[Region],
    update: &mut Update,
) -> Result<Vec<Edit>, SourceError> {
    let mut wanted = regions.iter().filter(|it| it.format.is_none_or(|its| its == request.format));
    let Some(region) = wanted.next() else { return Ok(Vec::new()) };
    if let Some(second) = wanted.next() {
        let why =
            "this is a second region for one format; give each its own, as in `tb:begin pledge`";
        return Err(SourceError::At(line(second.begin), why.to_owned()));
    }
    source.require_sound(region.begin)?;
    update.places += 1;
    let is_crlf = source.bytes[..region.inside.start].ends_with(b"\r\n");
    let mut text = Vec::new();
    for line in code(request, source, region, &mut update.notes)?.lines() {
        let indent = if line.is_empty() { &[] } else { region.indent };
        text.extend([indent, line.as_bytes(), if is_crlf { b"\r\n" } else { b"\n" }].concat());
    }
    Ok(vec![(region.inside.clone(), text)])
}
