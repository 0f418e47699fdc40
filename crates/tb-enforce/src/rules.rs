//! A policy's `deny` and `log` rules, made ready for a run. They go ahead of all that it grants.

use std::collections::BTreeSet;

use libc::*;
use tb_learn::endpoint;
use tb_policy::{
    Access, Direction, Endpoint, Errno, Host, Matter, PathPattern, Paths, Restrictions, Variables,
    event::{Address, Operation},
    file::STAGING_PREFIX,
    filter::{NO_SUCH_CALL, NOTIFY, Test, Verdicts, fail},
    signature::{Operand, Signature, Usage},
    twins::{self, Case, fits, in_each_abi},
};
use tb_supervisor::Call;

use crate::{
    Error, Options, acts, spelled,
    zones::{Barriers, Zone},
};

/// With these a program could type into its terminal: an answer to tb, or a command for the shell.
const TYPING: [u64; 2] = [TIOCSTI, TIOCLINUX];
/// Landlock does not see the ports of these.
const UNSEEN_PROTOCOLS: [i32; 2] = [IPPROTO_MPTCP, 256];
const AF_SMC: u32 = 43;
const SENDING: [&str; 3] = ["sendto", "sendmsg", "sendmmsg"];

#[derive(Default)]
pub(crate) struct Rules {
    refused: Vec<(Case, u32)>,
    logged: Vec<Case>,
    /// Calls whose paths or addresses tb must see.
    watched: Vec<Case>,
    pub(crate) watch_paths: bool,
    pub(crate) barriers: Barriers,
    denied_ports: Vec<(Endpoint, Errno)>,
    logged_zones: Vec<Zone>,
    logged_endpoints: Vec<Endpoint>,
}

/// The calls that can need one of these kinds of access to a path.
fn path_calls(kinds: &BTreeSet<Access>) -> Vec<Case> {
    let has = |wanted: &[Access]| wanted.iter().any(|kind| kinds.contains(kind));
    let changes = has(&[Access::Write, Access::Create, Access::Remove]);
    let mut cases = Vec::new();
    for call in tb_policy::Syscall::all() {
        let signature = Signature::of(call);
        let is_wanted = |operand: &Operand| match operand {
            Operand::Path { usage: Usage::Open, .. } => has(&[Access::Read, Access::List]),
            Operand::Path { usage: Usage::Execute, .. } => has(&[Access::Execute]),
            Operand::Path { usage: Usage::Inspect, .. } => has(&[Access::Stat]),
            Operand::Path { usage: Usage::Attributes, .. } => has(&[Access::Attributes]),
            Operand::Address { .. } | Operand::Destination { .. } | Operand::Message(_)
                if call.native_name() != "bind" =>
            {
                has(&[Access::Connect])
            }
            _ => false,
        };
        let flags = [("open", 1), ("openat", 2)].into_iter().find(|it| it.0 == call.native_name());
        match flags {
            _ if call.native_name() == "openat2" => {}
            _ if signature.operands.iter().any(is_wanted) => cases.push((call, Vec::new())),
            Some((_, argument)) if changes => {
                let with =
                    |bit| (call, vec![Test { argument, mask: bit as u32, value: bit as u32 }]);
                cases.extend([O_WRONLY, O_RDWR, O_CREAT, O_TRUNC].map(with));
            }
            _ if changes && acts::act_of(call).is_some() => cases.push((call, Vec::new())),
            _ => {}
        }
    }
    cases
}

fn endpoint_calls(endpoint: &Endpoint) -> Vec<Case> {
    let is_tcp = matches!(endpoint.host, Host::Tcp(..));
    let sends = SENDING.into_iter().filter(|_| !is_tcp && endpoint.direction == Direction::Connect);
    sends.chain([endpoint.direction.word()]).flat_map(|name| in_each_abi(name, &[])).collect()
}

/// The endpoint of an operation, with its real address.
fn exact_endpoint(operation: &Operation) -> Option<Endpoint> {
    let mut found = endpoint(operation, false)?;
    if let (Host::Tcp(address, _) | Host::Udp(address, _), Some(Address::Internet(at))) =
        (&mut found.host, operation.address())
    {
        *address = Some(at.ip());
    }
    Some(found)
}

impl Rules {
    /// `asks_about_files` makes tb see every call on one.
    pub(crate) fn new(
        restrictions: &Restrictions,
        options: &Options,
        asks_about_files: bool,
        granted: &Paths,
        variables: &Variables,
    ) -> Result<Self, Error> {
        let mut rules = Self::default();
        let own_files = options.own_files().map(|file| Matter::Path(Access::Write, spelled(&file)));
        // A file is replaced by one that is written beside it.
        let staged = options.protected.iter().filter_map(|file| {
            let real = file.canonicalize().or_else(|_| std::path::absolute(file)).ok()?;
            let start = spelled(&real.with_file_name(STAGING_PREFIX));
            Some(Matter::Path(Access::Write, PathPattern::from_spelling(format!("{start}*"))))
        });
        let own_files: Vec<_> = own_files.chain(staged).collect();
        let forbidden = Errno(EACCES as u16);
        for (matter, &errno) in
            restrictions.deny.iter().chain(own_files.iter().zip(std::iter::repeat(&forbidden)))
        {
            rules.deny(matter, errno, variables)?;
        }
        for matter in &restrictions.log {
            match matter {
                Matter::Call(rule) => rules.logged.extend(twins::cases(*rule)),
                Matter::Path(access, path) => {
                    rules.logged_zones.extend(Zone::all(*access, path, variables)?)
                }
                Matter::Network(endpoint) => {
                    rules.watched.extend(endpoint_calls(endpoint));
                    rules.logged_endpoints.push(endpoint.clone());
                    if let Host::Tcp(..) = endpoint.host {
                        rules.close_ways_round_ports(endpoint.direction);
                    }
                }
            }
        }

        let mut kinds = BTreeSet::from_iter(rules.barriers.watched(granted));
        for zone in &rules.logged_zones {
            // A file could be moved out of sight.
            kinds.extend(zone.kinds.iter().chain(zone.is_guarded().then_some(&Access::Remove)));
        }
        if asks_about_files {
            kinds.extend([Access::Read, Access::Write, Access::Execute]);
            rules.watched.extend(in_each_abi("connect", &[]));
        }
        rules.watched.extend(path_calls(&kinds));
        rules.watch_paths = !kinds.is_empty();
        let is_asking = options.asker.is_some();
        if is_asking || *restrictions != Restrictions::default() {
            let typing =
                TYPING.map(|request| in_each_abi("ioctl", &[Test::equals(1, request as u32)]));
            rules.refuse(typing.concat(), fail(EPERM));
        }
        if is_asking || !restrictions.deny.is_empty() || !restrictions.log.is_empty() {
            let refused = rules.refused.iter().map(|(case, _)| case);
            let opaque = twins::opaque(refused.chain(&rules.logged).chain(&rules.watched));
            rules.refuse([opaque, in_each_abi("io_uring_setup", &[])].concat(), NO_SUCH_CALL);
        }
        Ok(rules)
    }

    fn refuse(&mut self, cases: Vec<Case>, action: u32) {
        self.refused.extend(cases.into_iter().map(|case| (case, action)));
    }

    /// Landlock and `connect` see no port of these. Programs fall back from them all.
    pub(crate) fn close_ways_round_ports(&mut self, direction: Direction) {
        let protocols = UNSEEN_PROTOCOLS.map(|it| Test::equals(2, it as u32));
        for test in protocols.into_iter().chain([Test::equals(0, AF_SMC)]) {
            self.refuse(in_each_abi("socket", &[test]), fail(EPROTONOSUPPORT));
        }
        let mut fast_opens = twins::cases(tb_policy::Rule::spelled("connect"));
        fast_opens.retain(|(call, _)| {
            direction == Direction::Connect && SENDING.contains(&call.native_name())
        });
        self.refuse(fast_opens, fail(EOPNOTSUPP));
    }

    fn deny(&mut self, matter: &Matter, errno: Errno, variables: &Variables) -> Result<(), Error> {
        match matter {
            Matter::Call(rule) => self.refuse(twins::cases(*rule), fail(errno.0.into())),
            Matter::Path(access, path) => self.barriers.add((*access, path), errno, variables)?,
            Matter::Network(endpoint @ Endpoint { host: Host::Tcp(None, _), .. }) => {
                self.watched.extend(endpoint_calls(endpoint));
                self.denied_ports.push((endpoint.clone(), errno));
                self.close_ways_round_ports(endpoint.direction);
            }
            Matter::Network(_) => {
                let remedy = "the kernel can hold only TCP ports; deny a port on every address, as in `connect tcp *:25`, or the socket, as in `socket(AF_INET, SOCK_DGRAM)`";
                return Err(Error::Undeniable { matter: matter.clone(), remedy });
            }
        }
        Ok(())
    }

    /// Puts the rules ahead of all that `verdicts` has.
    pub(crate) fn overrule(&self, verdicts: &mut Verdicts) {
        let logged = self.logged.iter().map(|case| (case, NOTIFY));
        let refused = self.refused.iter().map(|(case, action)| (case, *action));
        let all = logged.chain(refused).chain(self.watched.iter().map(|case| (case, NOTIFY)));
        all.rev().for_each(|((call, tests), action)| verdicts.add_first(*call, tests, action));
    }

    pub(crate) fn need_listener(&self) -> bool {
        !self.logged.is_empty() || !self.watched.is_empty()
    }

    /// The filter's action for a call that is refused whatever it names.
    pub(crate) fn refusal(&self, call: &Call) -> Option<u32> {
        self.refused
            .iter()
            .find(|(case, _)| fits(case, call.syscall, call.arguments))
            .map(|&(_, action)| action)
    }

    pub(crate) fn concern(&self, call: &Call) -> bool {
        self.logged.iter().chain(&self.watched).any(|case| fits(case, call.syscall, call.arguments))
    }

    /// The errno for an operation on a path or a port that is denied.
    pub(crate) fn denial(&self, operation: &Operation) -> Option<Errno> {
        let of_port = || {
            let wanted = exact_endpoint(operation)?;
            self.denied_ports.iter().find(|(denied, _)| denied.covers(&wanted)).map(|it| it.1)
        };
        self.barriers.errno(operation).or_else(of_port)
    }

    /// `granted`, less the ports that are denied. `None` stands for all.
    pub(crate) fn ports(
        &self,
        granted: Option<BTreeSet<u16>>,
        direction: Direction,
    ) -> Option<BTreeSet<u16>> {
        let denied = || self.denied_ports.iter().filter(|(it, _)| it.direction == direction);
        let mut ports = granted.or_else(|| denied().next().map(|_| (0..=u16::MAX).collect()))?;
        ports.retain(|&port| {
            let wanted = Endpoint { direction, host: Host::Tcp(None, Some(port)) };
            !denied().any(|(it, _)| it.covers(&wanted))
        });
        Some(ports)
    }

    pub(crate) fn are_about_paths(&self) -> bool {
        self.barriers.rights() != 0 || self.need_listener()
    }

    pub(crate) fn deny_ports(&self) -> bool {
        !self.denied_ports.is_empty()
    }

    pub(crate) fn log_paths(&self) -> bool {
        self.logged_zones.iter().any(|zone| zone.is_guarded() && zone.kinds != [Access::Execute])
    }

    pub(crate) fn log(&self, call: &Call, operation: &Operation) -> bool {
        self.logged.iter().any(|case| fits(case, call.syscall, call.arguments))
            || self.logged_zones.iter().any(|zone| zone.is_touched_by(operation))
            || exact_endpoint(operation)
                .is_some_and(|wanted| self.logged_endpoints.iter().any(|it| it.covers(&wanted)))
    }
}
