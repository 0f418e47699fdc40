//! Arguments and results as strace writes them.

use std::net::IpAddr;

use memchr::memmem;
use tb_policy::{constants, event::Outcome};

use super::line::leading_number;

/// Where the `"…"` or `<…>` that `text` starts with ends.
fn end_of_quoted(text: &[u8]) -> usize {
    let (mut at, mut depth, mut brackets) = (1, 1, 0);
    if let Some(end) =
        memchr::memchr3(if text[0] == b'"' { b'"' } else { b'>' }, b'\\', b'<', &text[1..])
        && matches!((text[0], text[1], text[end + 1]), (b'"', _, b'"') | (b'<', b'/', b'>'))
    {
        return end + 2;
    }
    // With -yy, a socket's ends are joined by `->` inside brackets.
    let is_path = text.get(1) == Some(&b'/');
    while let Some(&byte) = text.get(at) {
        at += 1;
        match (text[0], byte) {
            (_, b'\\') => at += 1,
            (b'"', b'"') => break,
            (b'<', b'[') if !is_path => brackets += 1,
            (b'<', b']') if !is_path => brackets -= 1,
            (b'<', b'<') if brackets == 0 => depth += 1,
            (b'<', b'>') if brackets == 0 && depth == 1 => break,
            (b'<', b'>') if brackets == 0 => depth -= 1,
            _ => {}
        }
    }
    at.min(text.len())
}

/// The comma-separated items of a list, of which nested ones stay whole. Only what is asked for is
/// read, since the program's own output may follow it.
pub(super) fn items(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (mut at, mut depth) = (0, 0usize);
        while let Some(&byte) = text.get(at) {
            match byte {
                b'"' => at += end_of_quoted(&text[at..]) - 1,
                b'<' if text.get(at + 1) == Some(&b'<') => at += 1,
                b'<' => at += end_of_quoted(&text[at..]) - 1,
                b'(' | b'[' | b'{' => depth += 1,
                b')' | b']' | b'}' if depth > 0 => depth -= 1,
                b',' | b')' | b']' | b'}' if depth == 0 => break,
                _ => {}
            }
            at += 1;
        }
        let item = text[..at].trim_ascii();
        text = text[at..].strip_prefix(b",").unwrap_or_default();
        (!item.is_empty()).then_some(item)
    })
}

/// The items of a `[…]` or a `{…}`.
pub(super) fn members(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    items(if matches!(text, [b'[' | b'{', ..]) { &text[1..] } else { &[] })
}

pub(super) fn member<'a>(text: &'a [u8], name: &str) -> Option<&'a [u8]> {
    members(text).find_map(|member| member.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
}

fn digits(text: &[u8], radix: u32, most: usize) -> (u64, &[u8]) {
    let values = text.iter().take(most).map_while(|&byte| char::from(byte).to_digit(radix));
    let (number, count) = values.fold((0u64, 0), |(number, count), digit| {
        (number.wrapping_mul(radix.into()).wrapping_add(digit.into()), count + 1)
    });
    (number, &text[count..])
}

/// Undoes C's escapes.
pub(super) fn unescape(mut text: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    while let Some(at) = memchr::memchr(b'\\', text) {
        bytes.extend(&text[..at]);
        let byte;
        (byte, text) = match &text[at + 1..] {
            [b'x', rest @ ..] => digits(rest, 16, 2),
            rest @ [b'0'..=b'7', ..] => digits(rest, 8, 3),
            [letter, rest @ ..] => (
                b"abtnvfr"
                    .iter()
                    .position(|known| known == letter)
                    .map_or((*letter).into(), |index| 7 + index as u64),
                rest,
            ),
            [] => (b'\\'.into(), &[][..]),
        };
        bytes.push(byte as u8);
    }
    bytes.extend(text);
    bytes
}

/// A string's bytes, and whether strace cut it short.
pub(super) fn string(text: &[u8]) -> Option<(Vec<u8>, bool)> {
    let (quoted, rest) = text.starts_with(b"\"").then(|| text.split_at(end_of_quoted(text)))?;
    Some((unescape(quoted[1..].strip_suffix(b"\"")?), rest.starts_with(b"...")))
}

pub(super) fn literal(text: &[u8]) -> Option<u64> {
    match text {
        [b'-', rest @ ..] => {
            literal(rest.first().filter(|next| next.is_ascii_digit()).and(Some(rest))?)
                .map(u64::wrapping_neg)
        }
        [b'0', b'x', rest @ ..] => Some(digits(rest, 16, 16).0),
        [b'0', rest @ ..] => Some(digits(rest, 8, 22).0),
        _ => leading_number(text).map(|(number, _)| number),
    }
}

fn leading_name(text: &[u8]) -> &[u8] {
    &text[..text.iter().take_while(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_')).count()]
}

/// A number, a constant, or several joined by `|`. The program's own output may follow it.
pub(super) fn number(text: &[u8]) -> Option<u32> {
    /// tb knows every one of these, so any other has been garbled.
    const ALL_KNOWN: [&[u8]; 2] = [b"O_", b"PROT_"];
    /// Of these, it knows all that policies depend on.
    const BITS: [&[u8]; 6] = [b"AT_", b"MAP_", b"CLONE_", b"SOCK_", b"S_I", b"SIG"];

    let (mut text, mut value) = (text.strip_prefix(b"flags=").unwrap_or(text), None);
    loop {
        let name = leading_name(text);
        let is_among = |starts: &[&[u8]]| starts.iter().any(|start| name.starts_with(start));
        let term =
            match literal(text).map(|number| number as u32).or_else(|| constants::value_of(name)) {
                None if name.is_empty() || is_among(&ALL_KNOWN) => return None,
                None if is_among(&BITS) => Some(0),
                term => term,
            };
        value = term.map(|bits| bits | value.unwrap_or(0)).or(value);
        let rest = &text[text
            .iter()
            .take_while(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(byte))
            .count()..];
        // Requests that share a number are joined by ` or `.
        match rest.strip_prefix(b"|").or_else(|| rest.strip_prefix(b" or ")) {
            Some(next) => text = next,
            None => return Some(value.unwrap_or(constants::UNKNOWN)),
        }
    }
}

/// A descriptor, and what `-y` says is behind it.
pub(super) fn descriptor(text: &[u8]) -> Option<(i32, Option<&[u8]>)> {
    let Some(start) = memchr::memchr(b'<', text) else { return Some((number(text)? as i32, None)) };
    let inside = text[start..][..end_of_quoted(&text[start..])][1..].strip_suffix(b">");
    // With -yy, a device's numbers follow its path.
    let link = inside.map(|inside| &inside[..memchr::memchr(b'<', inside).unwrap_or(inside.len())]);
    Some((number(&text[..start])? as i32, link))
}

fn between<'a>(text: &'a [u8], before: &str, after: u8) -> Option<&'a str> {
    let rest = &text[memmem::find(text, before.as_bytes())? + before.len()..];
    str::from_utf8(&rest[..memchr::memchr(after, rest)?]).ok()
}

/// The bytes of the `sockaddr` that strace decoded. It is empty for NULL.
pub(super) fn socket_address(text: &[u8]) -> Option<Vec<u8>> {
    if text.starts_with(b"NULL") {
        return Some(Vec::new());
    }
    let family = number(member(text, "sa_family")?)? as u16;
    let mut bytes = family.to_ne_bytes().to_vec();
    if let Some(path) = member(text, "sun_path") {
        bytes.extend(path.starts_with(b"@").then_some(0));
        bytes.extend(string(path.strip_prefix(b"@").unwrap_or(path))?.0);
    } else if let Some(port) = between(text, "_port=htons(", b')') {
        bytes.extend(port.parse::<u16>().ok()?.to_be_bytes());
        let quoted = &text[memchr::memchr(b'"', text)?..];
        match str::from_utf8(&string(quoted)?.0).ok()?.parse().ok()? {
            IpAddr::V4(address) => bytes.extend(address.octets()),
            IpAddr::V6(address) => bytes.extend([0; 4].into_iter().chain(address.octets())),
        }
    }
    Some(bytes)
}

/// What follows a call's `=`: its outcome, and the number that it returned.
pub(super) fn result(text: &[u8]) -> (Outcome, u32) {
    match text {
        [b'?', ..] => (Outcome::Unknown, 0),
        _ if text.starts_with(b"-1 ENOSYS") => (Outcome::Failed(libc::ENOSYS as u16), 0),
        // No policy depends on which other error it was.
        _ if text.starts_with(b"-1 ") => (Outcome::Failed(libc::EIO as u16), 0),
        _ => (Outcome::Succeeded, literal(text).unwrap_or(0) as u32),
    }
}
