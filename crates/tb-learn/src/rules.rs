//! The tables in which each mechanism's rules are written: a call takes the first row that names
//! it and whose conditions all hold.

use foldhash::HashMap;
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
    pub(crate) fn as_tests(self, call: Syscall) -> Option<Vec<Test>> {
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
pub(crate) type Rule<T> = (&'static str, &'static [When], T);

pub(crate) struct Table<T: 'static>(HashMap<&'static str, Vec<&'static Rule<T>>>);

impl<T> Table<T> {
    pub(crate) fn new(rules: &'static [Rule<T>]) -> Self {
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
            |(_, conditions, _): &&Rule<T>| conditions.iter().all(|when| when.holds(operation));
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
pub(crate) const ON_CALLER: When = When::Is(Field::Whom, values![tb_abi::spec::whom::CALLER]);
pub(crate) const NOT_ON_OTHER: When =
    When::Is(Field::Whom, values![tb_abi::spec::whom::CALLER, tb_abi::spec::whom::ZERO]);

/// The `prctl` options that only ask, name the thread or its memory, or tighten a sandbox.
pub(crate) const HARMLESS_PRCTL: When = {
    use libc::*;
    const PR_GET_AUXV: i32 = 0x4155_5856;
    When::Is(
        Field::Request,
        values![
            PR_SET_NAME,
            PR_GET_NAME,
            PR_SET_VMA,
            PR_GET_SECCOMP,
            PR_SET_SECCOMP,
            PR_GET_NO_NEW_PRIVS,
            PR_SET_NO_NEW_PRIVS,
            PR_CAPBSET_READ,
            PR_GET_DUMPABLE,
            PR_GET_PDEATHSIG,
            PR_GET_KEEPCAPS,
            PR_GET_SECUREBITS,
            PR_GET_TIMERSLACK,
            PR_GET_THP_DISABLE,
            PR_GET_TID_ADDRESS,
            PR_GET_AUXV,
        ],
    )
};
