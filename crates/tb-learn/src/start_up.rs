//! Where a program's start-up ends, and what it still needs of global namespaces after that.

use std::{collections::BTreeSet, sync::LazyLock};

use tb_policy::{
    Access, Capsicum, Pledge,
    event::{Object, Operation, Tally, Target},
};

use crate::{
    capsicum::Holder,
    network,
    paths::Needs,
    rules::{NOT_ON_OTHER, Rule, SENDS, SIGNALS, Table, When::*},
    runtime::Behaviour,
    spelling::Speller,
};

/// An operation of the program's threads, and the behaviour of libc's that it is part of, if any.
pub(crate) type Step<'a> = (&'a Operation, Tally, Option<&'static Behaviour>);

const WAITS: &str = "accept accept4 epoll_wait epoll_pwait epoll_pwait2";
const INPUTS: &str = "read readv recvfrom recvmsg recvmmsg splice";
const TRANSFERS: &str =
    "read readv pread64 write writev pwrite64 copy_file_range sendfile getdents64";

fn is_among(names: &str, operation: &Operation) -> bool {
    names.split(' ').any(|name| name == operation.name())
}

fn takes_outside_input(operation: &Operation) -> bool {
    let is_outside = operation
        .descriptor(0)
        .is_some_and(|from| from.stream.is_some() || matches!(from.object, Object::Socket(_)));
    is_among(WAITS, operation) || (is_outside && is_among(INPUTS, operation))
}

/// Start-up ends when the program first takes input from outside, or else first moves any data.
pub(crate) fn end<'a>(steps: &[Step<'a>]) -> Option<(&'a Operation, u64)> {
    let first = |test: &dyn Fn(&Operation) -> bool| {
        let own =
            steps.iter().filter(|(operation, _, behaviour)| behaviour.is_none() && test(operation));
        own.map(|&(operation, tally, _)| (operation, tally.first))
            .min_by_key(|&(_, position)| position)
    };
    first(&takes_outside_input).or_else(|| {
        first(&|operation| is_among(TRANSFERS, operation) && operation.descriptor(0).is_some())
    })
}

/// Such as `read of stdin`.
pub(crate) fn describe(operation: &Operation, speller: &Speller) -> String {
    let object = match operation.targets.first() {
        Some(Target::Descriptor(descriptor)) => Holder::of(descriptor).name(speller),
        Some(Target::Path(path, _)) if operation.succeeded() => speller.name(path).to_string(),
        _ => return operation.name().to_owned(),
    };
    format!("{} of {object}", operation.name())
}

/// Calls that capability mode refuses, other than those that name a path, and what they do.
#[rustfmt::skip]
const GLOBAL: &[Rule<Option<&str>>] = &[
    ("bind connect", &[Addressed], Some("use")),
    (SENDS, &[Addressed], Some("use")),
    (SIGNALS, &[NOT_ON_OTHER], None),
    (SIGNALS, &[], Some("signal another process")),
    ("fchdir chdir chroot getcwd", &[], Some("use the working directory")),
    ("setpgid setgroups ptrace mount umount2 shmget semget msgget settimeofday clock_settime", &[], Some("administer")),
];

/// How each later use starts, and what a port to FreeBSD does instead.
const REMEDIES: &[(&str, &str)] = &[
    (
        "read ",
        "open its directory before cap_enter and use openat, or use Casper's system.fileargs",
    ),
    (
        "write ",
        "open its directory before cap_enter and use openat, or use Casper's system.fileargs",
    ),
    ("change ", "open its directory before cap_enter, and use the *at calls on that"),
    ("run ", "open the program before cap_enter, and use fexecve"),
    ("reach ", "open its directory before cap_enter, and use connectat"),
    ("bind ", "bind before cap_enter, or use Casper's system.net (cap_bind)"),
    ("connect ", "connect before cap_enter, or use Casper's system.net (cap_connect)"),
    ("signal ", "start the process with pdfork, and use pdkill"),
    ("use the working", "keep a directory descriptor in its place"),
    ("look up users", "use Casper's system.pwd and system.grp"),
    ("look up hosts", "use Casper's system.net (cap_getaddrinfo)"),
];

/// What to do about one of [`Capsicum::later`].
pub fn remedy(later_use: &str) -> &'static str {
    REMEDIES
        .iter()
        .find(|(start, _)| later_use.starts_with(start))
        .map_or("do it before cap_enter", |(_, remedy)| remedy)
}

fn verb(access: Access) -> &'static str {
    match access {
        Access::Stat | Access::List | Access::Read => "read",
        Access::Write => "write",
        Access::Create | Access::Remove | Access::Attributes => "change",
        Access::Execute => "run",
        Access::Connect => "reach",
    }
}

enum Use {
    Paths,
    Address,
    Other(String),
}

fn global_use((operation, _, behaviour): &Step) -> Option<Use> {
    static TABLE: LazyLock<Table<Option<&str>>> = LazyLock::new(|| Table::new(GLOBAL));
    match (behaviour.map(|known| known.pledge), TABLE.find(operation).copied().flatten()) {
        (Some([Pledge::Getpw]), _) => Some(Use::Other("look up users".into())),
        (Some([Pledge::Dns]), _) => Some(Use::Other("look up hosts".into())),
        (Some(_), _) => None,
        (_, Some("use")) => Some(Use::Address),
        (_, Some("administer")) => Some(Use::Other(format!("call {}", operation.name()))),
        (_, Some(what)) => Some(Use::Other(what.into())),
        // A look-up that fails is no worse off in capability mode.
        _ => (operation.succeeded()
            && operation.targets.iter().any(|target| matches!(target, Target::Path(_, None))))
        .then_some(Use::Paths),
    }
}

/// `cap_enter` can come after the last global use, or else at the end of start-up.
pub(crate) fn capsicum(
    steps: &[Step],
    end: Option<(&Operation, u64)>,
    speller: &Speller,
    chosen_ports: bool,
) -> Capsicum {
    let uses: Vec<_> = steps.iter().filter_map(|step| Some((step, global_use(step)?))).collect();
    let is_late = |tally: &Tally| end.is_some_and(|(_, position)| tally.last >= position);
    let (mut later, mut paths) = (BTreeSet::new(), Needs::default());
    for ((operation, ..), kind) in uses.iter().filter(|((_, tally, _), _)| is_late(tally)) {
        match kind {
            Use::Other(what) => later.extend([what.clone()]),
            Use::Address | Use::Paths => {
                later.extend(
                    network::endpoint(operation, chosen_ports).map(|endpoint| endpoint.to_string()),
                );
                paths.add(operation);
            }
        }
    }
    for (path, access) in paths.entries(speller) {
        later.extend(access.into_iter().map(|access| format!("{} {path}", verb(access))));
    }

    let last = uses.iter().max_by_key(|((_, tally, _), _)| (tally.last, tally.first));
    let enter = match (end.filter(|_| !later.is_empty()), last) {
        (Some((operation, _)), _) => format!("before the first {}", describe(operation, speller)),
        (_, Some((_, Use::Other(what)))) => format!("after it has had to {what}"),
        (_, Some(((operation, ..), _))) => {
            format!("after the last {}", describe(operation, speller))
        }
        _ => "at the start".to_owned(),
    };
    Capsicum { enter: [enter].into(), later }
}
