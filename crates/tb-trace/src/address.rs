//! Reads a `struct sockaddr`.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use tb_policy::event::Address;

/// `resolve` makes a Unix socket's path absolute.
pub(crate) fn parse(bytes: &[u8], resolve: impl FnOnce(&[u8]) -> PathBuf) -> Option<Address> {
    let (family, rest) = bytes.split_first_chunk()?;
    let family = u16::from_ne_bytes(*family);
    let internet = |address: Option<IpAddr>| {
        let port = u16::from_be_bytes(*rest.first_chunk()?);
        Some(Address::Internet(SocketAddr::new(address?.to_canonical(), port)))
    };
    let address = match (i32::from(family), rest) {
        (libc::AF_INET, _) => internet(bytes_at::<4>(rest, 2).map(IpAddr::from)),
        (libc::AF_INET6, _) => internet(bytes_at::<16>(rest, 6).map(IpAddr::from)),
        (libc::AF_UNIX, [0, name @ ..]) => Some(Address::Abstract(name.to_vec())),
        (libc::AF_UNIX, [_, ..]) => {
            Some(Address::Unix(resolve(rest.split(|&byte| byte == 0).next()?)))
        }
        _ => None,
    };
    Some(address.unwrap_or(Address::Family(family)))
}

fn bytes_at<const N: usize>(bytes: &[u8], start: usize) -> Option<[u8; N]> {
    bytes.get(start..)?.first_chunk().copied()
}
