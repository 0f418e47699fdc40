//! Puts text from the traced program into source code, where it stays text.

/// A C string literal.
pub(crate) fn c_string(bytes: &[u8]) -> String {
    let spell = |&byte: &u8| match byte {
        // Two question marks can start a trigraph.
        b'"' | b'\\' | b'?' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{}\"", bytes.iter().map(spell).collect::<String>())
}

/// A Rust byte-string literal.
pub(crate) fn rust_bytes(bytes: &[u8]) -> String {
    format!("b\"{}\"", bytes.escape_ascii())
}

/// A part of an identifier or a resource's name, with `separator` between its words.
pub(crate) fn slug(text: &str, separator: &str) -> String {
    let words = text
        .split(|character: char| !character.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join(separator).to_ascii_lowercase()
}

/// A number as it is best read.
pub(crate) fn number(value: u32) -> String {
    if value < 10 { value.to_string() } else { format!("{value:#x}") }
}
