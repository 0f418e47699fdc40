//! The parts of file names that differ from run to run.

/// `mkstemp` ends a name with this many random characters, and others with up to `LONGEST`.
const SHORTEST: usize = 6;
const LONGEST: usize = 10;
/// Python's.
const MEDIUM: usize = 8;
const HASH_DIGITS: usize = 16;

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

fn runs(name: &str, of: fn(u8) -> bool) -> impl DoubleEndedIterator<Item = &str> {
    // Every cut is next to an ASCII character.
    let chunks = name.as_bytes().chunk_by(move |&a, &b| of(a) == of(b));
    chunks.map(|chunk| str::from_utf8(chunk).unwrap_or_default())
}

pub(crate) fn is_hash(run: &str) -> bool {
    run.len() >= HASH_DIGITS && run.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether a directory is one of many that a hash picks between, as in `.git/objects`.
pub(crate) fn is_hashed(name: &str) -> bool {
    (name.len() == 2
        && name.bytes().all(|byte| byte.is_ascii_hexdigit())
        && !matches!(name, "db" | "de" | "ca" | "cd"))
        || is_hash(name)
}

/// Puts `*` for the hash that cargo gives each build of a test, and of a build script's directory.
pub(crate) fn without_build_hashes(path: &str) -> String {
    let general = |name: &str| match name.rsplit_once('-') {
        Some((stem, hash)) if hash.len() == HASH_DIGITS && is_hash(hash) => format!("{stem}-*"),
        _ => name.to_owned(),
    };
    path.split('/').map(general).collect::<Vec<_>>().join("/")
}

pub(crate) fn looks_random(name: &str) -> bool {
    let mixes = |run: &str| {
        [u8::is_ascii_digit, u8::is_ascii_uppercase]
            .iter()
            .any(|class| run.as_bytes()[1..].iter().any(class))
    };
    runs(name, is_word).any(|run| run.len() >= SHORTEST && is_word(run.as_bytes()[0]) && mixes(run))
}

/// Whether a name that is made as temporary ones are is more likely a fixed one, as a lock's is.
pub(crate) fn seems_fixed(name: &str) -> bool {
    let left = without_random_part(name).bytes().filter(|&byte| is_word(byte)).count();
    !looks_random(name) && !name.starts_with('#') && (name.contains("lock") || left < 2)
}

/// Whether nothing of a temporary name is the same next time, as with Python's first and Perl's.
pub(crate) fn is_all_random(name: &str) -> bool {
    let is_pythons = name.len() == MEDIUM && !name.bytes().any(|byte| byte.is_ascii_uppercase());
    name.bytes().all(is_word) && (is_pythons || name.len() == LONGEST)
}

fn without_uuid(name: &str) -> String {
    const SHAPE: &[u8] = b"........-....-....-....-............";
    let fits = |(byte, &shape): (&u8, &u8)| {
        if shape == b'-' { *byte == b'-' } else { byte.is_ascii_hexdigit() }
    };
    let start =
        name.as_bytes().windows(SHAPE.len()).position(|part| part.iter().zip(SHAPE).all(fits));
    start.filter(|_| name.len() > SHAPE.len()).map_or(name.to_owned(), |start| {
        format!("{}*{}", &name[..start], &name[start + SHAPE.len()..])
    })
}

/// Puts `*` for each hexadecimal number of at least this many digits.
fn without_hex(name: &str, digits: usize) -> String {
    let is_number = |run: &str| run.len() >= digits && run.as_bytes()[0].is_ascii_hexdigit();
    runs(name, |byte| byte.is_ascii_hexdigit())
        .map(|run| if is_number(run) { "*" } else { run })
        .collect()
}

/// Puts `*` for the random part of a name that is known to have one. It goes by length alone, so
/// that a part which happens to look like a word goes too.
pub(crate) fn without_random_part(name: &str) -> String {
    // The kernel shows a file that has no name by its inode.
    if name.strip_prefix('#').is_some_and(|inode| inode.parse::<u64>().is_ok()) {
        return "#*".to_owned();
    }
    if without_uuid(name) != name {
        return without_numbers(name);
    }
    // What follows a long number may be random too.
    if let Some((start, _)) =
        without_hex(name, LONGEST + 1).split_once('*').filter(|(start, _)| !start.is_empty())
    {
        return format!("{start}*");
    }
    let mut parts: Vec<String> = runs(name, is_word).map(str::to_owned).collect();
    let is_alone = parts.len() == 1;
    let is_long_word = |part: &&mut String| part.len() >= SHORTEST && is_word(part.as_bytes()[0]);
    let Some((index, part)) =
        parts.iter_mut().enumerate().rev().find(|(_, part)| is_long_word(part))
    else {
        return without_numbers(name);
    };
    let kept = match part.len() {
        _ if is_hash(part) => 0,
        MEDIUM if index > 0 => 0,
        LONGEST => 0,
        length if length < LONGEST => length - SHORTEST,
        length => part
            .find(|character: char| character.is_ascii_digit())
            .filter(|&at| part[at..].bytes().all(|byte| byte.is_ascii_digit()))
            .unwrap_or(length)
            .min(length - MEDIUM),
    };
    // A bare `*` would stand for the whole directory.
    if kept > 0 || !is_alone {
        part.replace_range(kept.., "*");
    }
    parts.concat()
}

/// Puts `*` for the numbers and hashes in a short-lived file's name.
pub(crate) fn without_numbers(name: &str) -> String {
    let unhashed = without_hex(&without_uuid(name), MEDIUM);
    let is_number = |run: &str| run.len() > 1 && run.as_bytes()[0].is_ascii_digit();
    let starred: String = runs(&unhashed, |byte| byte.is_ascii_digit())
        .map(|run| if is_number(run) { "*" } else { run })
        .collect();
    let general: String = runs(&starred, |byte| byte == b'*')
        .map(|run| if run.starts_with('*') { "*" } else { run })
        .collect();
    if general == "*" { name.to_owned() } else { general }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hexadecimal_numbers_go_whole() {
        assert_eq!(without_random_part(".#lk0x000055ecdf41a4e0.vm.29110"), ".#lk0x*");
        assert_eq!(without_random_part(".app-0123456789ab.y8EMuI"), ".app-*");
        assert_eq!(without_numbers(".s.tmpec0e12f2"), ".s.tmp*");
    }

    #[test]
    fn neighbouring_numbers_get_one_star() {
        const UUID: &str = "f81d4fae-7dec-11d0-a765-00a0c91e6bf6";
        assert_eq!(without_numbers(&format!("job42{UUID}.tmp")), "job*.tmp");
        assert!(!without_numbers(&format!("1700000000{UUID}")).starts_with('*'));
    }

    #[test]
    fn random_names_of_one_maker_come_out_the_same() {
        let mut random = fastrand::Rng::with_seed(10);
        for (before, length, after, general) in [
            ("cc", 6, ".s", "cc*.s"),
            ("sed", 6, "", "sed*"),
            ("tmp.", 10, "", "tmp.*"),
            ("tmp", 8, "", "tmp*"),
            (".history.", 6, "", ".history.*"),
            ("app-", 8, ".json", "app-*.json"),
        ] {
            for _ in 0..500 {
                let part: String = (0..length).map(|_| random.alphanumeric()).collect();
                assert_eq!(without_random_part(&format!("{before}{part}{after}")), general);
            }
        }
        assert_eq!(without_numbers("temp-1673.rdb"), "temp-*.rdb");
        assert_eq!(without_random_part("index.lock"), "index.lock");
        for nameless in ["#7", "#4096", "#12345678901"] {
            assert!(without_random_part(nameless) == "#*" && !seems_fixed(nameless));
        }
        assert_eq!(without_numbers(".c.f81d4fae-7dec-11d0-a765-00a0c91e6bf6"), ".c.*");
        assert!([".mylock", ".config.lock", ".bash_lock", ".cached"].into_iter().all(seems_fixed));
    }
}
