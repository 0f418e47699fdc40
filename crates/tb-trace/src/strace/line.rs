//! The parts of one line of a log.

use memchr::memmem;
use tb_supervisor::Task;

/// How a line says whose it is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Owner {
    Unstated,
    /// `123 …`, in a file that only strace writes to.
    Bare(Task),
    /// `[pid 123] …`, on stderr.
    Bracketed(Task),
}

pub(super) enum Body<'a> {
    /// A name, and what follows its `(`.
    Call(&'a [u8], &'a [u8]),
    /// What follows `<... name resumed>`.
    Resumed(&'a [u8], &'a [u8]),
    Exit {
        was_killed: bool,
    },
    /// The thread of this id has replaced the line's by an exec.
    Superseded(Task),
    /// A task has switched to 32-bit calls, or back.
    Mode(Task, bool),
    /// A signal, a stack frame or another remark of strace's.
    Remark,
    Other,
}

/// How the text of a call ends.
pub(super) enum Tail<'a> {
    /// With the rest of its arguments, and what follows the `=`.
    Returned(&'a [u8], &'a [u8]),
    Unfinished(&'a [u8]),
    /// The program's own output has broken into the line.
    Open,
}

pub(super) fn leading_number<T: TryFrom<u64>>(text: &[u8]) -> Option<(T, &[u8])> {
    let (digits, rest) =
        text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count());
    let add = |number: u64, digit: &u8| number.checked_mul(10)?.checked_add((digit - b'0').into());
    let number = digits.iter().try_fold(0, add).filter(|_| !digits.is_empty())?;
    Some((number.try_into().ok()?, rest))
}

fn after(text: &[u8], byte: u8) -> Option<&[u8]> {
    Some(&text[memchr::memchr(byte, text)? + 1..])
}

/// An id, and the command name that `-Y` puts after it.
fn task(text: &[u8]) -> Option<(Task, &[u8])> {
    let (task, rest) = leading_number(text.trim_ascii_start())?;
    Some((task, if rest.starts_with(b"<") { after(rest, b'>')? } else { rest }))
}

pub(super) fn owner(line: &[u8]) -> (Owner, &[u8]) {
    let bracketed = || {
        let (task, rest) = task(line.strip_prefix(b"[pid ")?)?;
        Some((Owner::Bracketed(task), rest.strip_prefix(b"]")?))
    };
    let bare = || {
        task(line)
            .filter(|(_, rest)| rest.starts_with(b" "))
            .map(|(task, rest)| (Owner::Bare(task), rest))
    };
    bracketed().or_else(bare).unwrap_or((Owner::Unstated, line))
}

/// Where strace's own text starts, in a line that the program's output precedes.
pub(super) fn buried_start(line: &[u8]) -> Option<usize> {
    memmem::rfind(line, b"[pid ").filter(|&start| owner(&line[start..]).0 != Owner::Unstated)
}

/// Skips times, call numbers and instruction pointers.
fn skip_annotations(mut text: &[u8]) -> &[u8] {
    loop {
        text = text.trim_ascii_start();
        let rest = match text {
            [b'0'..=b'9', ..] => {
                let length =
                    text.iter().take_while(|byte| matches!(byte, b'0'..=b':' | b'.')).count();
                text[length..].strip_prefix(b" ")
            }
            [b'(', b'+', ..] => after(text, b')'),
            [b'[', ..] if !text.starts_with(b"[ Process") => after(text, b']'),
            _ => None,
        };
        let Some(rest) = rest else { return text };
        text = rest;
    }
}

fn word(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(
        text.iter().take_while(|byte| byte.is_ascii_alphanumeric() || b"_?".contains(byte)).count(),
    )
}

pub(super) fn body(text: &[u8]) -> Body<'_> {
    let text = skip_annotations(text);
    if let (name @ [_, ..], [b'(', rest @ ..]) = word(text) {
        return Body::Call(name, rest);
    }
    let resumed = || {
        let (name, rest) = word(text.strip_prefix(b"<... ")?);
        Some(Body::Resumed(name, rest.strip_prefix(b" resumed>")?))
    };
    let superseded =
        || Some(Body::Superseded(task(text.strip_prefix(b"+++ superseded by execve in pid ")?)?.0));
    let mode = || {
        let (task, rest) =
            task(text.strip_prefix(b"strace: ").unwrap_or(text).strip_prefix(b"[ Process PID=")?)?;
        Some(Body::Mode(task, rest.starts_with(b" runs in 32")))
    };
    resumed().or_else(superseded).or_else(mode).unwrap_or_else(|| match text {
        _ if text.starts_with(b"+++ exited with ") => Body::Exit { was_killed: false },
        _ if text.starts_with(b"+++ killed by ") => Body::Exit { was_killed: true },
        [] => Body::Remark,
        _ if [&b"--- "[..], b"> ", b"| ", b"* ", b"strace: "]
            .iter()
            .any(|start| text.starts_with(start)) =>
        {
            Body::Remark
        }
        _ => Body::Other,
    })
}

pub(super) fn tail(text: &[u8]) -> Tail<'_> {
    if let Some(before) = text.strip_suffix(b" ...>") {
        let start = memchr::memrchr(b'<', before).unwrap_or(0);
        if [&b"<unfinished"[..], b"<detached", b"<pid changed"]
            .iter()
            .any(|mark| before[start..].starts_with(mark))
        {
            return Tail::Unfinished(&before[..start]);
        }
    }
    let mut equals = memchr::memrchr_iter(b'=', text);
    let returned = equals.find_map(|at| {
        let arguments = text[..at].strip_suffix(b" ")?.trim_ascii_end().strip_suffix(b")")?;
        let result = text[at + 1..].strip_prefix(b" ")?;
        // A quote after it would mean that this is inside a string. Descriptors' paths can hold one.
        let plain = &result[..memchr::memchr(b'<', result).unwrap_or(result.len())];
        (matches!(result, [b'0'..=b'9' | b'-' | b'?', ..]) && !plain.contains(&b'"'))
            .then_some(Tail::Returned(arguments, result))
    });
    returned.unwrap_or(Tail::Open)
}
