//! A syscall, narrowed by its arguments: `socket(AF_INET, SOCK_STREAM)`, `mmap(data)`.

use std::{fmt, str::FromStr};

use libc::*;

use crate::{
    Syscall,
    constants::{self, Group, UNKNOWN},
    event::Operation,
    filter::Test,
    words::{BadWord, serde_as_text},
};

/// A name, and the argument, mask and value of each test. A call is the first case that it meets.
type Cases = &'static [(&'static str, &'static [(u8, i32, i32)])];

#[derive(Clone, Copy)]
enum Form {
    Cases(Cases),
    Constant(u8, Group),
    /// A family, a type and, unless it is the usual one, a protocol.
    Socket,
}

macro_rules! open_cases {
    ($flags:literal) => {
        Form::Cases(&[
            ("O_RDONLY", &[($flags, O_ACCMODE | O_CREAT | O_TRUNC, O_RDONLY)]),
            ("O_WRONLY", &[($flags, O_ACCMODE, O_WRONLY)]),
            ("O_RDWR", &[($flags, O_ACCMODE, O_RDWR)]),
            ("O_RDONLY|O_CREAT", &[($flags, O_ACCMODE | O_TRUNC, O_RDONLY)]),
        ])
    };
}

const NAMESPACES: i32 = tb_abi::promise::NAMESPACES as i32;

/// What glibc passes for a thread, and for `posix_spawn`. It falls back to `clone` for both.
const LIBC_THREAD: i32 = CLONE_VM
    | CLONE_FS
    | CLONE_FILES
    | CLONE_SIGHAND
    | CLONE_THREAD
    | CLONE_SYSVSEM
    | CLONE_SETTLS
    | CLONE_PARENT_SETTID
    | CLONE_CHILD_CLEARTID;
const LIBC_SPAWN: i32 = CLONE_VM | CLONE_VFORK;

#[rustfmt::skip]
const FORMS: &[(&str, Form)] = &[
    ("open", open_cases!(1)),
    ("openat", open_cases!(2)),
    ("socket", Form::Socket),
    ("socketpair", Form::Socket),
    ("ioctl", Form::Constant(1, constants::IOCTLS)),
    ("fcntl", Form::Constant(1, constants::FCNTLS)),
    ("prctl", Form::Constant(0, constants::PRCTLS)),
    ("mmap", Form::Cases(&[
        ("data", &[(2, PROT_EXEC, 0)]),
        ("file_code", &[(2, PROT_EXEC | PROT_WRITE, PROT_EXEC), (3, MAP_ANONYMOUS, 0)]),
        ("any_code", &[(2, PROT_EXEC, PROT_EXEC)]),
    ])),
    ("mprotect", PROTECTING),
    ("pkey_mprotect", PROTECTING),
    ("clone", Form::Cases(&[
        ("thread", &[(0, CLONE_THREAD | NAMESPACES, CLONE_THREAD)]),
        ("process", &[(0, CLONE_THREAD | NAMESPACES, 0)]),
    ])),
    // No filter can see these flags: the cases say which `clone` stands in for the call.
    ("clone3", Form::Cases(&[("thread", &[(0, !0, LIBC_THREAD)]), ("process", &[(0, !0, LIBC_SPAWN)])])),
    ("kill", Form::Cases(&[("probe", &[(1, !0, 0)])])),
    // The signal is not recorded, so only a person or an implied rule gives this case.
    ("tgkill", Form::Cases(&[("SIGABRT", &[(2, !0, SIGABRT)])])),
];

const PROTECTING: Form =
    Form::Cases(&[("data", &[(2, PROT_EXEC, 0)]), ("code", &[(2, PROT_EXEC, PROT_EXEC)])]);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rule {
    pub call: Syscall,
    /// A case's index, a constant, or a socket's three numbers. `None` allows any arguments.
    narrowing: Option<[u32; 3]>,
}

fn form(call: Syscall) -> Option<Form> {
    let found =
        FORMS.iter().find(|(name, _)| *name == call.native_name() && !call.has_unread_arguments());
    found.map(|&(_, form)| form)
}

/// The protocol that a socket of this kind has when none is asked for.
fn usual_protocol(family: u32, kind: u32) -> u32 {
    match (family as i32, kind as i32) {
        (AF_INET | AF_INET6, SOCK_STREAM) => IPPROTO_TCP as u32,
        (AF_INET | AF_INET6, SOCK_DGRAM) => IPPROTO_UDP as u32,
        _ => 0,
    }
}

fn test((argument, mask, value): (u8, i32, i32)) -> Test {
    Test { argument, mask: mask as u32, value: value as u32 }
}

impl From<Syscall> for Rule {
    fn from(call: Syscall) -> Self {
        Self { call, narrowing: None }
    }
}

impl Rule {
    /// A rule that the code spells out.
    ///
    /// # Panics
    /// If it is not one.
    pub fn spelled(text: &str) -> Self {
        text.parse().unwrap_or_else(|error| panic!("{error}"))
    }

    /// The narrowest rule that allows an operation.
    pub fn of(operation: &Operation) -> Self {
        let known = |index| operation.argument(index).filter(|&value| value != UNKNOWN);
        let narrow = |form| match form {
            Form::Cases(cases) => {
                let holds = |&spec: &(u8, i32, i32)| {
                    known(spec.0).is_some_and(|value| test(spec).holds(value))
                };
                Some([cases.iter().position(|(_, tests)| tests.iter().all(holds))? as u32, 0, 0])
            }
            Form::Constant(index, _) => Some([known(index)?, 0, 0]),
            Form::Socket => {
                let (family, kind, protocol) = (known(0)?, known(1)?, known(2)?);
                Some([
                    family,
                    kind,
                    if protocol == usual_protocol(family, kind) { 0 } else { protocol },
                ])
            }
        };
        Self { call: operation.call, narrowing: form(operation.call).and_then(narrow) }
    }

    pub fn is_narrowed(self) -> bool {
        self.narrowing.is_some()
    }

    /// What a filter must check, all of it.
    pub fn tests(self) -> Vec<Test> {
        let exactly = Test::equals;
        match form(self.call).zip(self.narrowing) {
            None => Vec::new(),
            Some((Form::Cases(cases), [index, ..])) => {
                cases[index as usize].1.iter().copied().map(test).collect()
            }
            Some((Form::Constant(argument, _), [value, ..])) => vec![exactly(argument, value)],
            Some((Form::Socket, [family, kind, protocol])) => {
                // One test must pass both 0 and the usual protocol's own number.
                let usual = Test { mask: !usual_protocol(family, kind), ..exactly(2, 0) };
                vec![
                    exactly(0, family),
                    Test { mask: 0xf, ..exactly(1, kind) },
                    if protocol == 0 { usual } else { exactly(2, protocol) },
                ]
            }
        }
    }

    /// Whether this allows whatever `other` does.
    pub fn covers(self, other: Self) -> bool {
        let is_implied = |mine: &Test, theirs: &Test| {
            mine.argument == theirs.argument
                && mine.mask & !theirs.mask == 0
                && mine.holds(theirs.value)
        };
        self.call == other.call
            && self
                .tests()
                .iter()
                .all(|mine| other.tests().iter().any(|theirs| is_implied(mine, theirs)))
    }

    /// The address family that a `socket` rule is for.
    pub fn family(self) -> Option<u32> {
        matches!(form(self.call)?, Form::Socket).then_some(self.narrowing?[0])
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let arguments = match form(self.call).zip(self.narrowing) {
            None => return self.call.fmt(formatter),
            Some((Form::Cases(cases), [index, ..])) => cases[index as usize].0.to_owned(),
            Some((Form::Constant(_, group), [value, ..])) => constants::spell(group, value),
            Some((Form::Socket, [family, kind, protocol])) => {
                let names = [
                    constants::spell(constants::FAMILIES, family),
                    constants::spell(constants::SOCKET_TYPES, kind),
                ];
                names
                    .into_iter()
                    .chain((protocol != 0).then(|| protocol.to_string()))
                    .collect::<Vec<_>>()
                    .join(", ")
            }
        };
        write!(formatter, "{}({arguments})", self.call)
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

fn constant(group: Group, kind: &str, word: &str) -> Result<u32, BadWord> {
    let named =
        group.iter().find(|(name, _)| name.eq_ignore_ascii_case(word)).map(|&(_, value)| value);
    let hex = || u32::from_str_radix(word.to_ascii_lowercase().strip_prefix("0x")?, 16).ok();
    let found = named.or_else(hex).or_else(|| word.parse().ok());
    found.ok_or_else(|| BadWord::unknown(kind, word, group.iter().map(|(name, _)| *name)))
}

impl FromStr for Rule {
    type Err = BadWord;

    fn from_str(text: &str) -> Result<Self, BadWord> {
        let Some((name, inside)) =
            text.trim().strip_suffix(')').and_then(|text| text.split_once('('))
        else {
            return text.parse::<Syscall>().map(Self::from);
        };
        let (call, inside) = (name.parse()?, inside.replace(' ', ""));
        let narrowing = match (form(call), &inside.split(',').collect::<Vec<_>>()[..]) {
            (None, _) => {
                return Err(BadWord(format!(
                    "tb has no rules on the arguments of {call}; write `{call}`"
                )));
            }
            (Some(Form::Cases(cases)), _) => {
                let index = cases.iter().position(|(case, _)| case.eq_ignore_ascii_case(&inside));
                let unknown = || {
                    BadWord::unknown(
                        &format!("case of {call}"),
                        &inside,
                        cases.iter().map(|(case, _)| *case),
                    )
                };
                [index.ok_or_else(unknown)? as u32, 0, 0]
            }
            (Some(Form::Constant(_, group)), _) => {
                [constant(group, &format!("request of {call}"), &inside)?, 0, 0]
            }
            (Some(Form::Socket), [family, kind, protocol @ ..]) if protocol.len() <= 1 => [
                constant(constants::FAMILIES, "address family", family)?,
                constant(constants::SOCKET_TYPES, "socket type", kind)?,
                protocol
                    .first()
                    .map_or(Ok(0), |protocol| constant(&[], "protocol number", protocol))?,
            ],
            _ => {
                return Err(BadWord(format!(
                    "{call} takes a family and a type, as in `{call}(AF_INET, SOCK_STREAM)`"
                )));
            }
        };
        Ok(Self { call, narrowing: Some(narrowing) })
    }
}

serde_as_text!(Rule);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        event::Outcome,
        signature::{Signature, Source},
    };

    #[test]
    fn a_rule_allows_the_call_that_it_was_made_from_and_reads_back() {
        let mut random = fastrand::Rng::with_seed(8);
        for _ in 0..5000 {
            let call = Syscall::named(FORMS[random.usize(..FORMS.len())].0);
            let mut arguments = [(); 6].map(|()| random.u32(..) >> random.u32(12..32));
            let mut operation = Operation::bare(call, Outcome::Succeeded);
            for (value, (_, source)) in operation.values.iter_mut().zip(Signature::of(call).values)
            {
                *value = match *source {
                    Source::Bits(index, mask) | Source::PointedBits(index, mask) => {
                        arguments[usize::from(index)] & mask
                    }
                    Source::Present(index) => (arguments[usize::from(index)] != 0).into(),
                    _ => 0,
                };
            }
            let rule = Rule::of(&operation);
            assert_eq!(Rule::spelled(&rule.to_string()), rule);
            assert!(rule.covers(rule) && Rule::from(call).covers(rule));
            for test in rule.tests() {
                let argument = &mut arguments[usize::from(test.argument)];
                assert!(test.holds(*argument), "{rule} for {arguments:?}");
            }
        }
    }

    #[test]
    fn wider_cases_cover_narrower_ones() {
        let covers = |wide, narrow| Rule::spelled(wide).covers(Rule::spelled(narrow));
        assert!(
            covers("mmap(any_code)", "mmap(file_code)")
                && !covers("mmap(file_code)", "mmap(any_code)")
        );
        assert!(
            covers("openat(O_RDONLY|O_CREAT)", "openat(o_rdonly)")
                && !covers("openat(O_RDWR)", "openat")
        );
    }
}
