//! What kind of socket a live process's descriptor is.

use foldhash::HashMap;
use tb_policy::event::{Role, Socket};

use crate::process::{socket, socket_of_protocol};

/// More sockets than a tree keeps open. Past this, the older half is forgotten.
const MAX_REMEMBERED: usize = 1 << 17;

/// The sockets that the tree was seen to make, by inode.
#[derive(Default)]
pub(super) struct Sockets {
    recent: HashMap<u64, Socket>,
    older: HashMap<u64, Socket>,
}

impl Sockets {
    pub(super) fn remember(&mut self, inode: u64, socket: Socket) {
        if self.recent.len() == MAX_REMEMBERED / 2 {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(inode, socket);
    }

    /// `link` is the descriptor's entry in `/proc`. If `role` is given, the socket takes it.
    pub(super) fn find(&mut self, inode: u64, link: &str, role: Option<Role>) -> Socket {
        let known = self.recent.get(&inode).or(self.older.get(&inode)).copied();
        let found =
            known.or_else(|| protocol_of(link)).unwrap_or(socket(libc::AF_UNSPEC as u32, 0));
        let Some(role) = role else { return found };
        self.remember(inode, found.used_as(role));
        found.used_as(role)
    }
}

/// Containers often refuse `pidfd_getfd`, and this needs no copy of the descriptor.
fn protocol_of(link: &str) -> Option<Socket> {
    let mut name = [0u8; 32];
    let length = rustix::fs::getxattr(link, "system.sockprotoname", &mut name).ok()?;
    socket_of_protocol(name[..length].strip_suffix(b"\0")?)
}
