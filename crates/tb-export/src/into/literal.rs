//! The values of string literals.

use std::ops::Range;

use tree_sitter::Node;

use super::{
    Edit,
    syntax::{Source, children},
};
use crate::Language;

pub(super) struct Literal {
    pub(super) value: Vec<u8>,
    /// What is between its quotes, or the whole of several literals that are joined.
    range: Range<usize>,
    is_joined: bool,
}

/// The bytes that an escape sequence, less its backslash, stands for.
fn unescape(sequence: &str, gives_bytes: bool) -> Option<Vec<u8>> {
    const SHORT: [(&str, u8); 9] = [
        ("n", b'\n'),
        ("t", b'\t'),
        ("r", b'\r'),
        ("a", 7),
        ("b", 8),
        ("f", 12),
        ("v", 11),
        ("e", 27),
        ("s", b' '),
    ];
    let character = |code: u32| match code {
        // Python's stand-ins for bytes that are not UTF-8.
        0xdc80..=0xdcff => Some(vec![code as u8]),
        _ => Some(char::from_u32(code)?.to_string().into_bytes()),
    };
    let unit =
        |code: u32| if gives_bytes { Some(vec![code.try_into().ok()?]) } else { character(code) };
    let hex = || u32::from_str_radix(sequence[1..].trim_matches(['u', '{', '}']), 16).ok();
    match sequence.as_bytes().first()? {
        b'\n' | b'\r' => Some(Vec::new()),
        b'\\' | b'"' | b'\'' | b'?' => Some(sequence.into()),
        b'0'..=b'7' => unit(u32::from_str_radix(sequence, 8).ok()?),
        b'x' => unit(hex()?),
        b'u' | b'U' => character(hex()?),
        _ => SHORT.iter().find(|(name, _)| *name == sequence).map(|&(_, byte)| vec![byte]),
    }
}

impl Literal {
    /// `None` for anything but a constant string.
    pub(super) fn of(source: &Source, node: Node) -> Option<Self> {
        match node.kind() {
            "concatenated_string" => {
                let part = |part| Some(Self::single(source, part)?.value);
                let parts: Option<Vec<_>> = children(node).into_iter().map(part).collect();
                Some(Self { value: parts?.concat(), range: node.byte_range(), is_joined: true })
            }
            _ => Self::single(source, node),
        }
    }

    fn single(source: &Source, node: Node) -> Option<Self> {
        let parts = children(node);
        let range = match (node.kind(), &parts[..]) {
            ("string" | "string_literal", [open, .., close]) => open.end_byte()..close.start_byte(),
            ("raw_string_literal", [content]) => content.byte_range(),
            _ => return None,
        };
        let (mut value, mut done) = (Vec::new(), range.start);
        let gives_bytes = matches!(source.language, Language::C | Language::Rust);
        for part in parts.iter().flat_map(|&part| [vec![part], children(part)].concat()) {
            match part.kind() {
                "escape_sequence" => {
                    value.extend(&source.bytes[done..part.start_byte()]);
                    value.extend(unescape(
                        str::from_utf8(&source.text(part)[1..]).ok()?,
                        gives_bytes,
                    )?);
                    done = part.end_byte();
                }
                "interpolation" | "escape_interpolation" | "multiline_string_fragment" => {
                    return None;
                }
                _ => {}
            }
        }
        value.extend(&source.bytes[done..range.end]);
        Some(Self { value, range, is_joined: false })
    }

    /// `text` needs no escapes.
    pub(super) fn rewritten(self, text: &str) -> Edit {
        (self.range, if self.is_joined { format!("\"{text}\"").into() } else { text.into() })
    }
}
