//! Which addresses a program binds and connects to.

use std::net::SocketAddr;

use tb_policy::{
    Direction, Endpoint, FIRST_EPHEMERAL_PORT, Host,
    event::{Address, Operation},
    text::escape,
};

/// Whether the operation asks the kernel to choose a port to listen on.
pub(crate) fn binds_any_port(operation: &Operation) -> bool {
    operation.name() == "bind"
        && matches!(operation.address(), Some(Address::Internet(at)) if at.port() == 0)
}

/// A refused connection counts too, as the program must be able to find that out. `chosen_ports`
/// says that the tree let the kernel choose a port, which will be another next time.
pub fn endpoint(operation: &Operation, chosen_ports: bool) -> Option<Endpoint> {
    let direction = if operation.name() == "bind" { Direction::Bind } else { Direction::Connect };
    let host = |address, port| match i32::from(operation.socket(0)?.kind) {
        libc::SOCK_STREAM => Some(Host::Tcp(address, port)),
        libc::SOCK_DGRAM => Some(Host::Udp(address, port)),
        _ => None,
    };
    let internet = |at: &SocketAddr| {
        // Other addresses differ from host to host, and from one look-up to the next.
        let address = Some(at.ip()).filter(|ip| ip.is_loopback() || ip.is_unspecified());
        let varies =
            direction == Direction::Connect && chosen_ports && at.port() >= FIRST_EPHEMERAL_PORT;
        host(address, (!varies).then_some(at.port()))
    };
    let host = match operation.address()? {
        Address::Internet(at) => internet(at)?,
        Address::Abstract(name) => Host::Abstract(escape(name)),
        &Address::Family(family) if matches!(family.into(), libc::AF_INET | libc::AF_INET6) => {
            host(None, None)?
        }
        _ => return None,
    };
    Some(Endpoint { direction, host })
}
