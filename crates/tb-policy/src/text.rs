//! Turns bytes that a traced program chose into text, and back.

use std::fmt::{self, Write};

/// Characters that reorder or control a terminal and that neither TOML nor JSON would escape.
fn is_treacherous(character: char) -> bool {
    matches!(character, '\u{7f}'..='\u{9f}' | '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn push_hex(text: &mut impl Write, bytes: &[u8]) -> fmt::Result {
    bytes.iter().try_for_each(|byte| write!(text, "\\x{byte:02x}"))
}

/// Spells `bytes` for a policy: `\`, `*` and anything that is not plain UTF-8 become `\xNN`.
pub fn escape(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    // Writing to a `String` cannot fail.
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if matches!(character, '\\' | '*') || is_treacherous(character) {
                let _ = push_hex(&mut text, character.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                text.push(character);
            }
        }
        let _ = push_hex(&mut text, chunk.invalid());
    }
    text
}

/// Undoes [`escape`]. Returns `None` for a `\` that does not start `\xNN`.
pub fn unescape(text: &str) -> Option<Vec<u8>> {
    let mut pieces = text.split('\\');
    let mut bytes = pieces.next()?.as_bytes().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.strip_prefix('x')?.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        bytes.extend(rest.as_bytes());
    }
    Some(bytes)
}

/// Displays text on one line, with nothing that a terminal would act on.
pub struct Printable<T>(pub T);

impl<T: fmt::Display> fmt::Display for Printable<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let raw = self.0.to_string();
        let mut safe = String::with_capacity(raw.len());
        for character in raw.chars() {
            if character.is_control() || is_treacherous(character) {
                push_hex(&mut safe, character.encode_utf8(&mut [0; 4]).as_bytes())?;
            } else {
                safe.push(character);
            }
        }
        formatter.pad(&safe)
    }
}

/// "1 path", "2 paths".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn joined<T: fmt::Display>(words: impl IntoIterator<Item = T>) -> String {
    words.into_iter().map(|word| word.to_string()).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_survive_escaping() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let pool = b"\\x*2a\n\x1b\xff\xc2\x9b\xe2\x80\xae/";
            let bytes: Vec<u8> =
                (0..random.usize(..12)).map(|_| pool[random.usize(..pool.len())]).collect();
            let text = escape(&bytes);
            assert!(!text.contains('*'));
            assert_eq!(unescape(&text).as_ref(), Some(&bytes));
            assert_eq!(unescape(&Printable(&text).to_string()), Some(bytes));
        }
    }

    #[test]
    fn escape_codes_do_not_reach_a_terminal() {
        assert_eq!(Printable("a\x1b[2J\né\u{202e}").to_string(), r"a\x1b[2J\x0aé\xe2\x80\xae");
    }
}
