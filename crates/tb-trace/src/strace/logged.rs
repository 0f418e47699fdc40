//! The arguments of a call in a log.

use std::path::PathBuf;

use foldhash::HashMap;
use tb_abi::spec::effect;
use tb_policy::{
    Gap, Syscall,
    event::{Descriptor, Object, Role, Socket},
};
use tb_supervisor::Task;

use super::values::{self, items, member, members};
use crate::{
    arguments::{Arguments, role_given_by},
    process::{Link, Process, Slot, anonymous, socket, socket_of_protocol},
};

pub(super) struct Logged<'a> {
    pub(super) call: Syscall,
    pub(super) text: &'a [u8],
    pub(super) task: Task,
    pub(super) process: &'a mut Process,
    /// Sockets by inode, for logs whose order does not show which descriptor is which.
    pub(super) sockets: &'a HashMap<u64, Socket>,
    pub(super) blocked_on: Option<(i32, Slot)>,
    /// Set when the log does not say what a descriptor is, and the policy would depend on that.
    pub(super) gap: Option<Gap>,
    pub(super) has_used_cwd: bool,
}

impl<'a> Logged<'a> {
    pub(super) fn argument(&self, index: u8) -> Option<&'a [u8]> {
        match self.call.native_name() {
            // Its arguments are named, and not in order.
            "clone" => items(self.text).find(|item| item.starts_with(b"flags=")),
            _ => items(self.text).nth(index.into()),
        }
    }

    /// What an annotation says is behind a descriptor. Of a socket it may say no more than that.
    pub(super) fn annotated(&self, link: &[u8]) -> Option<Object> {
        let protocol = link.split(|&byte| byte == b':').next()?;
        if let Some(socket) = socket_of_protocol(protocol) {
            return Some(Object::Socket(socket));
        }
        match Link::parse(&values::unescape(link)) {
            Link::Other(object) => Some(object),
            Link::Socket(inode) => self.sockets.get(&inode).copied().map(Object::Socket),
        }
    }

    fn look_up(&mut self, text: &[u8]) -> Option<Descriptor> {
        let (number, link) = values::descriptor(text).filter(|(number, _)| *number >= 0)?;
        let annotated = link.and_then(|link| self.annotated(link));
        let (name, is_partial) = (self.call.native_name(), self.process.is_partial);
        let slot = self.process.descriptors.entry(number).or_default();
        if let (Some(Object::Socket(socket)), Some(role)) =
            (&mut slot.object, role_given_by(self.call))
        {
            *socket = socket.used_as(role);
        }
        let slot = self
            .blocked_on
            .as_ref()
            .filter(|(blocked, _)| *blocked == number)
            .map_or(&*slot, |(_, was)| was);
        let object = match (annotated, &slot.object, link) {
            (Some(Object::Socket(told)), Some(Object::Socket(known)), _)
                if told.family == known.family =>
            {
                Object::Socket(*known)
            }
            (Some(object), ..) => object,
            (None, Some(known @ Object::Socket(_)), _) | (None, Some(known), None) => known.clone(),
            // Standard streams that are sockets come from a local service manager.
            (None, _, Some(_)) if slot.stream.is_some() => {
                Object::Socket(socket(libc::AF_UNIX as u32, libc::SOCK_STREAM as u32))
            }
            (None, _, link) => {
                if link.is_some() {
                    self.gap = Some(Gap::UnknownSocket);
                } else if is_partial && slot.stream.is_none() && name != "close" {
                    self.gap = Some(Gap::UnknownSharing);
                }
                anonymous(b"inherited")
            }
        };
        if SOCKET_CALLS.contains(&name) && !matches!(object, Object::Socket(_)) {
            self.gap = Some(Gap::UnknownSocket);
        }
        Some(Descriptor { stream: slot.stream, object })
    }

    pub(super) fn socket_made(&mut self) -> Option<Socket> {
        match self.call.native_name() {
            "socket" | "socketpair" => Some(socket(self.number(0)?, self.number(1)?)),
            _ => match self.descriptor(0)?.object {
                Object::Socket(listener) => Some(listener.used_as(Role::Server)),
                _ => None,
            },
        }
    }
}

const SOCKET_CALLS: &[&str] =
    &["accept", "accept4", "bind", "connect", "listen", "recvfrom", "recvmsg", "sendmsg", "sendto"];

impl Arguments for Logged<'_> {
    fn number(&mut self, index: u8) -> Option<u32> {
        values::number(self.argument(index)?)
    }

    fn word(&mut self, index: u8) -> Option<u64> {
        values::literal(self.argument(index)?)
    }

    fn is_present(&mut self, index: u8) -> Option<bool> {
        self.argument(index).map(|text| text != b"0" && !text.starts_with(b"NULL"))
    }

    fn pointed_bits(&mut self, index: u8) -> Option<u32> {
        values::number(member(self.argument(index)?, "flags")?)
    }

    fn string(&mut self, index: u8) -> Option<Vec<u8>> {
        match self.argument(index)? {
            null if null.starts_with(b"NULL") => Some(Vec::new()),
            // A thread's name is marked as cut where the kernel cuts it too.
            text => values::string(text)
                .filter(|(bytes, is_cut)| {
                    !is_cut || (self.call.native_name() == "prctl" && bytes.len() >= 15)
                })
                .map(|(bytes, _)| bytes),
        }
    }

    fn buffer(&mut self, index: u8, _limit: usize) -> Option<Vec<u8>> {
        Some(values::string(self.argument(index)?)?.0)
    }

    fn address(&mut self, pointer: u8, _length: u8) -> Option<Vec<u8>> {
        values::socket_address(self.argument(pointer)?)
    }

    fn message(&mut self, index: u8, item: usize) -> Option<(Vec<u8>, bool)> {
        let header = match self.argument(index)? {
            list @ [b'[', ..] => member(members(list).nth(item)?, "msg_hdr")?,
            header => header,
        };
        let carries = |control| member(control, "cmsg_type") == Some(b"SCM_RIGHTS");
        let address = values::socket_address(member(header, "msg_name")?).unwrap_or_default();
        Some((
            address,
            member(header, "msg_control").is_some_and(|controls| members(controls).any(carries)),
        ))
    }

    fn message_count(&mut self) -> usize {
        /// Each is found from the start of the list, so this bounds the work.
        const MOST: usize = 64;
        self.argument(1).map_or(0, |list| {
            members(list).take(MOST).filter(|item| item.starts_with(b"{")).count()
        })
    }

    fn descriptor(&mut self, index: u8) -> Option<Descriptor> {
        self.look_up(self.argument(index)?)
    }

    fn watched(&mut self, effect: u8) -> Vec<Descriptor> {
        if effect == effect::POLL {
            let list = members(self.argument(0).unwrap_or_default());
            return list.filter_map(|entry| self.look_up(member(entry, "fd")?)).collect();
        }
        let limit = self.number(0).unwrap_or(0) as i32;
        let in_range = self.process.descriptors.iter().filter(|&(&number, _)| number < limit);
        let known = in_range.filter(|(_, slot)| slot.object.is_some() || slot.stream.is_some());
        known
            .map(|(_, slot)| Descriptor {
                stream: slot.stream,
                object: slot.object.clone().unwrap_or(Object::Pipe),
            })
            .collect()
    }

    fn start(&mut self, is_absolute: bool) -> Option<PathBuf> {
        self.has_used_cwd |= !is_absolute;
        if is_absolute { self.process.root.clone() } else { self.process.cwd.clone() }
    }

    fn is_caller(&mut self, id: u32) -> bool {
        id == self.task || self.process.pids.contains(&id)
    }
}
