//! Where a program's start-up ends, and what it still needs of global namespaces after that.
//!
//! Only the order within one thread is the same on every run. So the point is found in the first
//! thread, and whatever other threads and children do counts as coming after it.

use std::{collections::BTreeSet, sync::LazyLock};

use tb_policy::{
    Access, Capsicum, Pledge,
    event::{Object, Operation, Tally, Target},
};

use crate::{
    capsicum::Holder,
    network,
    paths::PathUses,
    rules::{NOT_ON_OTHER, SENDS, SIGNALS, Table, TableRow, When::*},
    runtime::Behaviour,
    spelling::Speller,
};

/// An operation of one of the program's threads.
pub(crate) struct Step<'a> {
    pub(crate) operation: &'a Operation,
    /// When it was done, if that was by the first thread of the program's only run.
    pub(crate) when: Option<Tally>,
    /// The behaviour of libc's that it is part of, if any.
    pub(crate) behaviour: Option<&'static Behaviour>,
}

const WAITS: &str = "accept accept4 epoll_wait epoll_pwait epoll_pwait2";
const INPUTS: &str = "read readv recvfrom recvmsg recvmmsg splice";

fn takes_outside_input(step: &Step) -> bool {
    let is_among = |names: &str| names.split(' ').any(|name| name == step.operation.name());
    let is_outside = step.operation.descriptor(0).is_some_and(|from| match from.object {
        Object::Socket(socket) => i32::from(socket.family) != libc::AF_NETLINK,
        _ => from.stream.is_some(),
    });
    step.behaviour.is_none() && (is_among(WAITS) || (is_outside && is_among(INPUTS)))
}

/// A point in the first thread.
#[derive(Clone, Copy)]
pub(crate) enum Point<'a> {
    Start,
    Before(&'a Operation, u64),
    After(&'a Operation, u64),
}

impl<'a> Point<'a> {
    /// Start-up ends when the program first takes input from outside, or else when it has opened
    /// all that it is going to.
    pub(crate) fn end_of_start_up(steps: &[Step<'a>]) -> Self {
        let input = Self::ordered(steps, takes_outside_input).min_by_key(|&(_, first)| first);
        input.map_or_else(
            || Self::after_global_uses(steps),
            |(operation, first)| Self::Before(operation, first),
        )
    }

    fn after_global_uses(steps: &[Step<'a>]) -> Self {
        let last =
            Self::ordered(steps, |step| global_use(step).is_some()).max_by_key(|&(_, first)| first);
        last.map_or(Self::Start, |(operation, first)| Self::After(operation, first))
    }

    fn ordered(
        steps: &[Step<'a>],
        is_wanted: fn(&Step) -> bool,
    ) -> impl Iterator<Item = (&'a Operation, u64)> {
        steps
            .iter()
            .filter(move |step| is_wanted(step))
            .filter_map(|step| Some((step.operation, step.when?.first)))
    }

    pub(crate) fn precedes(self, step: &Step) -> bool {
        match (self, step.when) {
            (Self::After(_, position), Some(when)) if when.first == position => false,
            (Self::Before(_, position) | Self::After(_, position), Some(when)) => {
                when.last >= position
            }
            _ => true,
        }
    }

    pub(crate) fn describe(self, speller: &Speller) -> String {
        match self {
            Self::Start => "at the start".to_owned(),
            Self::Before(operation, _) => {
                format!("before the first {}", describe(operation, speller))
            }
            Self::After(operation, _) => format!("after the last {}", describe(operation, speller)),
        }
    }
}

/// Such as `read of stdin`.
fn describe(operation: &Operation, speller: &Speller) -> String {
    let object = match operation.targets.first() {
        Some(Target::Descriptor(descriptor)) => Holder::of(descriptor).name(speller),
        Some(Target::Path(path, _)) if operation.succeeded() => speller.name(path).to_string(),
        _ => return operation.name().to_owned(),
    };
    format!("{} of {object}", operation.name())
}

/// Calls that capability mode refuses, other than those that name a path, and what they do.
#[rustfmt::skip]
const GLOBAL: &[TableRow<Option<&str>>] = &[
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

fn global_use(Step { operation, behaviour, .. }: &Step) -> Option<Use> {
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
    end: Point,
    speller: &Speller,
    chosen_ports: bool,
) -> Capsicum {
    let uses: Vec<_> = steps.iter().filter_map(|step| Some((step, global_use(step)?))).collect();
    let is_first_thread_done =
        !uses.iter().any(|(step, _)| step.when.is_some() && end.precedes(step));
    let enter = if is_first_thread_done { Point::after_global_uses(steps) } else { end };

    let (mut later, mut paths) = (BTreeSet::new(), PathUses::default());
    for (Step { operation, .. }, kind) in uses.into_iter().filter(|(step, _)| enter.precedes(step))
    {
        match kind {
            Use::Other(what) => later.extend([what]),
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
    Capsicum { enter: [enter.describe(speller)].into(), later }
}
