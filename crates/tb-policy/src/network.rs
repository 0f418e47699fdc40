//! Network addresses as a policy spells them: `connect tcp 127.0.0.1:5432`.

use std::{fmt, net::IpAddr, str::FromStr};

use crate::{
    text::Printable,
    words::{BadWord, serde_as_text, vocabulary},
};

/// Linux hands out ports from here up.
pub const FIRST_EPHEMERAL_PORT: u16 = 32768;

vocabulary! {
    Direction, "network action" {
        Bind = "bind",
        /// Connecting, or sending a datagram.
        Connect = "connect",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Host {
    /// `None` stands for any address, or any port.
    Tcp(Option<IpAddr>, Option<u16>),
    Udp(Option<IpAddr>, Option<u16>),
    /// A Unix socket that has no path. Those with one are among a program's paths.
    Abstract(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Endpoint {
    pub direction: Direction,
    pub host: Host,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (transport, address, port) = match &self.host {
            Host::Tcp(address, port) => ("tcp", address, port),
            Host::Udp(address, port) => ("udp", address, port),
            Host::Abstract(name) => return write!(formatter, "{} unix @{name}", self.direction),
        };
        let address = match address {
            Some(IpAddr::V6(address)) => format!("[{address}]"),
            Some(address) => address.to_string(),
            None => "*".to_owned(),
        };
        let port = port.map_or("*".to_owned(), |port| port.to_string());
        write!(formatter, "{} {transport} {address}:{port}", self.direction)
    }
}

fn or_any<T: FromStr>(text: &str) -> Option<Option<T>> {
    if text == "*" { Some(None) } else { text.parse().ok().map(Some) }
}

fn parse_host(text: &str) -> Option<Host> {
    let (transport, place) = text.trim_start().split_once(' ')?;
    let make = match transport.to_ascii_lowercase().as_str() {
        "unix" => return Some(Host::Abstract(place.trim_start().strip_prefix('@')?.to_owned())),
        "tcp" => Host::Tcp,
        "udp" => Host::Udp,
        _ => return None,
    };
    let (address, port) = place.trim().rsplit_once(':')?;
    Some(make(or_any(address.trim_matches(['[', ']']))?, or_any(port)?))
}

impl FromStr for Endpoint {
    type Err = BadWord;

    fn from_str(text: &str) -> Result<Self, BadWord> {
        let (direction, host) = text.trim_start().split_once(' ').unwrap_or((text, ""));
        let host = parse_host(host).ok_or_else(|| {
            BadWord(format!(
                "cannot read `{}`; write it like `bind tcp 127.0.0.1:8080`, `connect udp *:53` \
                 or `connect unix @name`",
                Printable(text)
            ))
        })?;
        Ok(Self { direction: direction.parse()?, host })
    }
}

serde_as_text!(Endpoint);
