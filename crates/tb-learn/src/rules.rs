//! The tables in which each mechanism's rules are written: a call takes the first row that names
//! it and whose conditions all hold.

use foldhash::HashMap;
use tb_abi::{promise::HARMLESS_PRCTLS, spec::whom};
use tb_policy::{
    Syscall,
    event::{Address, Operation, Target},
    filter::Test,
    signature::{Field, Signature, Source},
};

#[derive(Clone, Copy)]
pub(crate) enum When {
    /// The field has one of these bits.
    Has(Field, i32),
    Lacks(Field, i32),
    Is(Field, &'static [i64]),
    /// The call makes or uses a socket of one of these families.
    Family(&'static [i32]),
    Datagram,
    /// The call names an address.
    Addressed,
    Port(u16),
    /// The address is a Unix socket's path.
    SocketPath,
    /// The first operand is a descriptor, and not a path.
    OnDescriptor,
    /// The first operand is not a socket, so the call failed.
    NoSocket,
}

impl When {
    /// Tests on registers, of which any one makes the condition hold. `None` if there are none such.
    /// `own` has the caller's ids, as far as they are known.
    pub(crate) fn as_tests(self, call: Syscall, own: &[u32]) -> Option<Vec<Test>> {
        let test = |field, mask: i32, value: i32| match Signature::of(call)
            .values
            .iter()
            .find(|(known, _)| *known == field)?
            .1
        {
            Source::Bits(argument, recorded) => {
                Some(Test { argument, mask: mask as u32 & recorded, value: value as u32 })
            }
            Source::Present(argument) if value == 0 => Some(Test { argument, mask: !0, value: 0 }),
            _ => None,
        };
        match self {
            Self::Has(field, bits) => (0..32)
                .map(|bit| 1 << bit)
                .filter(|bit| bits & bit != 0)
                .map(|bit| test(field, bit, bit))
                .collect(),
            Self::Lacks(field, bits) => Some(vec![test(field, bits, 0)?]),
            Self::Is(Field::Whom, values) => {
                let ids = values
                    .iter()
                    .flat_map(|&value| if value == i64::from(whom::ZERO) { &[0] } else { own });
                Some(ids.map(|&id| Test::equals(0, id)).collect())
            }
            Self::Is(field, values) => {
                values.iter().map(|&value| test(field, !0, value as i32)).collect()
            }
            Self::Family(families) => {
                families.iter().map(|&family| test(Field::Family, !0, family)).collect()
            }
            Self::Datagram => Some(vec![test(Field::Type, !0, libc::SOCK_DGRAM)?]),
            _ => None,
        }
    }

    fn holds(self, operation: &Operation) -> bool {
        let value = |field| operation.value(field).unwrap_or(0);
        match self {
            Self::Has(field, bits) => value(field) & bits as u32 != 0,
            Self::Lacks(field, bits) => value(field) & bits as u32 == 0,
            Self::Is(field, values) => values.iter().any(|&known| known as u32 == value(field)),
            Self::Family(families) => {
                operation.family().is_some_and(|family| families.contains(&family.into()))
            }
            Self::Datagram => {
                let kind =
                    operation.socket(0).map_or(value(Field::Type), |socket| socket.kind.into());
                kind == libc::SOCK_DGRAM as u32
            }
            Self::Addressed => operation.address().is_some(),
            Self::Port(port) => {
                matches!(operation.address(), Some(Address::Internet(to)) if to.port() == port)
            }
            Self::SocketPath => matches!(operation.address(), Some(Address::Unix(_))),
            Self::OnDescriptor => matches!(operation.targets.first(), Some(Target::Descriptor(_))),
            Self::NoSocket => operation.socket(0).is_none(),
        }
    }
}

/// Lists constants of any integer type.
macro_rules! values {
    ($($value:expr),* $(,)?) => { &[$($value as i64),*] };
}
pub(crate) use values;

/// Calls, conditions, and what follows from them.
pub(crate) type TableRow<T> = (&'static str, &'static [When], T);

pub(crate) struct Table<T: 'static>(HashMap<&'static str, Vec<&'static TableRow<T>>>);

impl<T> Table<T> {
    pub(crate) fn new(rules: &'static [TableRow<T>]) -> Self {
        let mut by_name = HashMap::<_, Vec<_>>::default();
        for rule in rules {
            for name in rule.0.split_whitespace() {
                debug_assert!(Syscall::find(name, false).is_some(), "{name} is not a syscall");
                by_name.entry(name).or_default().push(rule);
            }
        }
        Self(by_name)
    }

    pub(crate) fn find(&self, operation: &Operation) -> Option<&'static T> {
        let holds =
            |(_, conditions, _): &&TableRow<T>| conditions.iter().all(|when| when.holds(operation));
        self.0.get(operation.name())?.iter().copied().find(holds).map(|(.., result)| result)
    }
}

pub(crate) const OPENS: &str = "open openat openat2";
pub(crate) const CLONES: &str = "clone clone3";
pub(crate) const SIGNALS: &str = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo";
pub(crate) const SENDS: &str = "sendto sendmsg sendmmsg";
pub(crate) const SET_IDS: &str =
    "setuid setgid setreuid setregid setresuid setresgid setfsuid setfsgid setgroups capset";
/// `O_TMPFILE` less the `O_DIRECTORY` that is part of it.
pub(crate) const TMPFILE: i32 = libc::O_TMPFILE & !libc::O_DIRECTORY;
pub(crate) const INTERNET: When = When::Family(&[libc::AF_INET, libc::AF_INET6]);
pub(crate) const UNIX: When = When::Family(&[libc::AF_UNIX]);
pub(crate) const ON_CALLER: When = When::Is(Field::Whom, values![whom::CALLER]);
pub(crate) const NOT_ON_OTHER: When = When::Is(Field::Whom, values![whom::CALLER, whom::ZERO]);

pub(crate) const HARMLESS_PRCTL: When = When::Is(Field::Request, &{
    let mut options = [0; HARMLESS_PRCTLS.len()];
    let mut index = 0;
    while index < options.len() {
        options[index] = HARMLESS_PRCTLS[index] as i64;
        index += 1;
    }
    options
});

/// Every way to take one test from each list.
pub(crate) fn combinations(lists: Vec<Vec<Test>>) -> Vec<Vec<Test>> {
    lists.into_iter().fold(vec![Vec::new()], |so_far, choices| {
        so_far
            .iter()
            .flat_map(|tests| choices.iter().map(move |&test| [&tests[..], &[test]].concat()))
            .collect()
    })
}

#[cfg(test)]
impl When {
    /// In words, as a condition on these calls.
    pub(crate) fn describe(self, calls: &str) -> String {
        use tb_policy::constants::{CLONE_FLAGS, OPEN_FLAGS, PRCTLS, spell};
        let flags = |bits: i32| {
            let group = if calls == OPENS { OPEN_FLAGS } else { CLONE_FLAGS };
            (0..32)
                .map(|bit| 1 << bit)
                .filter(|bit| bits as u32 & bit != 0)
                .map(|bit| spell(group, bit))
                .collect::<Vec<_>>()
                .join(", ")
        };
        match self {
            Self::Has(_, bits) => format!("with any of {}", flags(bits)),
            Self::Lacks(Field::Sets, _) => "only asking".to_owned(),
            Self::Lacks(_, bits) => format!("with none of {}", flags(bits)),
            Self::Is(Field::Whom, _) => "on the caller itself".to_owned(),
            Self::Is(_, options) => options
                .iter()
                .map(|&option| spell(PRCTLS, option as u32))
                .collect::<Vec<_>>()
                .join(", "),
            Self::Family([libc::AF_UNIX]) => "AF_UNIX".to_owned(),
            Self::SocketPath => "to a path".to_owned(),
            _ => unreachable!("no table in the book has it"),
        }
    }
}
