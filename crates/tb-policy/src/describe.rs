//! An operation in words: `connect tcp client 127.0.0.1:80 (ECONNREFUSED)`.

use std::path::Path;

use libc::*;

use crate::{
    Errno, PathPattern, Rule,
    event::{Address, Descriptor, Object, Operation, Outcome, Role, Socket, Target},
    text::escape,
};

const FAMILIES: &[(i32, &str)] =
    &[(AF_UNIX, "unix"), (AF_NETLINK, "netlink"), (AF_PACKET, "packet"), (AF_VSOCK, "vsock")];

impl Socket {
    pub const TCP_FRESH: &str = "tcp socket";
    pub const TCP_SERVER: &str = "tcp server";
    pub const TCP_CLIENT: &str = "tcp client";

    pub fn name(self) -> String {
        let family = i32::from(self.family);
        match (family, i32::from(self.kind), self.role) {
            (AF_INET | AF_INET6, SOCK_STREAM, Role::Server) => Self::TCP_SERVER.into(),
            (AF_INET | AF_INET6, SOCK_STREAM, Role::Client) => Self::TCP_CLIENT.into(),
            (AF_INET | AF_INET6, SOCK_STREAM, Role::Fresh) => Self::TCP_FRESH.into(),
            (AF_INET | AF_INET6, SOCK_DGRAM, _) => "udp socket".into(),
            (AF_INET | AF_INET6, ..) => "raw socket".into(),
            _ => match FAMILIES.iter().find(|(known, _)| *known == family) {
                Some((_, name)) => format!("{name} socket"),
                None => format!("socket of family {family}"),
            },
        }
    }
}

impl Operation {
    /// `spell` gives a file's name.
    pub fn describe(&self, spell: impl Fn(&Path) -> PathPattern) -> String {
        let descriptor = |Descriptor { stream, object }: &Descriptor| match (stream, object) {
            (Some(stream), _) => stream.name().to_owned(),
            (_, Object::File(path)) => spell(path).to_string(),
            (_, Object::Pipe) => "pipe".to_owned(),
            (_, Object::Socket(socket)) => socket.name(),
            (_, Object::Anonymous(kind)) => kind.clone(),
        };
        let mut words = vec![Rule::of(self).to_string()];
        // The rest of an exec's targets are its script and its loader.
        let shown = if self.name().starts_with("execve") { 1 } else { 2 };
        words.extend(self.targets.iter().take(shown).filter_map(|target| {
            Some(match target {
                Target::None | Target::Address(Address::Family(_)) => return None,
                Target::Descriptor(held) => descriptor(held),
                Target::Path(path, _) | Target::Address(Address::Unix(path)) => {
                    spell(path).to_string()
                }
                Target::Address(Address::Internet(at)) => at.to_string(),
                Target::Address(Address::Abstract(name)) => format!("@{}", escape(name)),
            })
        }));
        words.extend(self.through_ring.then(|| "through io_uring".to_owned()));
        // Larger numbers are the answers to a Threadbox declaration, and the kernel's own.
        if let Outcome::Failed(errno @ ..=Errno::LAST) = self.outcome {
            words.push(format!("({})", Errno(errno)));
        }
        words.join(" ")
    }
}
