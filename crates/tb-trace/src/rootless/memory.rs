//! The arguments of a call that a live task is making.

use std::{io, path::PathBuf};

use bytemuck::Pod;
use tb_abi::spec::effect;
use tb_policy::event::{Descriptor, Object, Role};
use tb_supervisor::{Call, proc};

use super::{freshness::Freshness, sockets::Sockets};
use crate::{
    arguments::{Arguments, role_given_by},
    process::{Link, Process, Slot},
    running::linked_file,
};

const PATH_MAX: usize = 4096;
const LONGEST_ADDRESS: usize = 110;
const MAX_CONTROL_BYTES: u64 = 4096;
/// The kernel's own limits.
const MAX_MESSAGES: u64 = 1024;
const MAX_DESCRIPTORS: u64 = 1 << 20;

pub(super) struct Live<'a> {
    pub(super) call: &'a Call,
    /// The caller's thread id, as it sees it.
    pub(super) tid: u32,
    pub(super) process: &'a mut Process,
    pub(super) sockets: &'a mut Sockets,
    pub(super) freshness: &'a Freshness,
    /// Set when the kernel refuses tb a look at the process.
    pub(super) was_refused: bool,
}

impl Live<'_> {
    fn argument(&self, index: u8) -> u64 {
        self.call.arguments[usize::from(index)]
    }

    fn allowed<T>(&mut self, result: Result<T, impl Into<io::Error>>) -> Option<T> {
        let refusal =
            |error: io::Error| self.was_refused |= error.kind() == io::ErrorKind::PermissionDenied;
        result.map_err(Into::into).map_err(refusal).ok()
    }

    fn bytes(&mut self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        if length > 0 {
            self.allowed(proc::read_memory(self.call.task, address, &mut bytes))?;
        }
        Some(bytes)
    }

    fn value<T: Pod>(&mut self, address: u64) -> Option<T> {
        let mut value = T::zeroed();
        self.allowed(proc::read_memory(
            self.call.task,
            address,
            bytemuck::bytes_of_mut(&mut value),
        ))?;
        Some(value)
    }

    fn socket_address(&mut self, address: u64, length: u64) -> Option<Vec<u8>> {
        self.bytes(
            address,
            if address == 0 { 0 } else { (length as u32 as usize).min(LONGEST_ADDRESS) },
        )
    }

    pub(super) fn link(&mut self, descriptor: i32) -> Option<(Link, String)> {
        let entry = format!("/proc/{}/fd/{descriptor}", self.call.task);
        let link = self.allowed(crate::running::descriptor_link(&entry))?;
        Some((Link::parse(link.as_os_str().as_encoded_bytes()), entry))
    }

    pub(super) fn look_up(&mut self, descriptor: i32) -> Option<Descriptor> {
        let slot = self.process.descriptors.get(&descriptor).cloned().unwrap_or_default();
        if let Some(object) = slot.object.filter(|_| slot.epoch == self.freshness.epoch) {
            return Some(Descriptor { stream: slot.stream, object });
        }
        let object = match self.link(descriptor)? {
            (Link::Other(object), _) => object,
            (Link::Socket(inode), entry) => {
                Object::Socket(self.sockets.find(inode, &entry, role_given_by(self.call.syscall)))
            }
        };
        let may_change = matches!(object, Object::Socket(socket) if socket.used_as(Role::Client) != socket && socket.role == Role::Fresh);
        if !may_change && self.freshness.may_keep(self.process, descriptor) {
            let known = Slot {
                stream: slot.stream,
                object: Some(object.clone()),
                epoch: self.freshness.epoch,
            };
            self.process.descriptors.insert(descriptor, known);
        }
        Some(Descriptor { stream: slot.stream, object })
    }
}

fn has_rights(mut control: &[u8]) -> bool {
    while let Some(header) = control.first_chunk::<16>() {
        let [length, _, level, kind]: [i32; 4] = bytemuck::cast(*header);
        if (level, kind) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
            return true;
        }
        control = control.get((length.max(16) as usize).next_multiple_of(8)..).unwrap_or_default();
    }
    false
}

impl Arguments for Live<'_> {
    fn number(&mut self, index: u8) -> Option<u32> {
        Some(self.argument(index) as u32)
    }

    fn word(&mut self, index: u8) -> Option<u64> {
        Some(self.argument(index))
    }

    fn is_present(&mut self, index: u8) -> Option<bool> {
        Some(self.argument(index) != 0)
    }

    fn pointed_bits(&mut self, index: u8) -> Option<u32> {
        self.value(self.argument(index))
    }

    fn string(&mut self, index: u8) -> Option<Vec<u8>> {
        match self.argument(index) {
            0 => Some(Vec::new()),
            address => self.allowed(proc::read_string(self.call.task, address, PATH_MAX)),
        }
    }

    fn buffer(&mut self, index: u8, limit: usize) -> Option<Vec<u8>> {
        self.bytes(self.argument(index), (self.argument(index + 1) as usize).min(limit))
    }

    fn address(&mut self, pointer: u8, length: u8) -> Option<Vec<u8>> {
        self.socket_address(self.argument(pointer), self.argument(length))
    }

    fn message(&mut self, index: u8, item: usize) -> Option<(Vec<u8>, bool)> {
        let at = self.argument(index).wrapping_add((item * size_of::<libc::mmsghdr>()) as u64);
        let [name, name_length, _, _, control, control_length]: [u64; 6] = self.value(at)?;
        let control = self.bytes(control, control_length.min(MAX_CONTROL_BYTES) as usize)?;
        Some((self.socket_address(name, name_length)?, has_rights(&control)))
    }

    fn message_count(&mut self) -> usize {
        self.argument(2).min(MAX_MESSAGES) as usize
    }

    fn descriptor(&mut self, index: u8) -> Option<Descriptor> {
        self.look_up(self.argument(index) as i32)
    }

    fn watched(&mut self, effect: u8) -> Vec<Descriptor> {
        let descriptors: Vec<i32> = if effect == effect::POLL {
            let list = self
                .bytes(self.argument(0), self.argument(1).min(MAX_DESCRIPTORS) as usize * 8)
                .unwrap_or_default();
            list.as_chunks::<8>()
                .0
                .iter()
                .map(|&entry| bytemuck::cast::<_, [i32; 2]>(entry)[0])
                .collect()
        } else if let limit @ ..=16 = self.argument(0) as i32 {
            (0..limit).collect()
        } else {
            let open =
                proc::descriptors(self.call.task).into_iter().map(|descriptor| descriptor as i32);
            open.filter(|&descriptor| descriptor < self.argument(0) as i32).collect()
        };
        descriptors.into_iter().filter_map(|descriptor| self.look_up(descriptor)).collect()
    }

    fn start(&mut self, is_absolute: bool) -> Option<PathBuf> {
        if std::mem::replace(&mut self.process.epoch, self.freshness.epoch) != self.freshness.epoch
        {
            (self.process.cwd, self.process.root) = (None, None);
        }
        let (known, name) =
            if is_absolute { (&self.process.root, "root") } else { (&self.process.cwd, "cwd") };
        if known.is_none() {
            let found = self.allowed(linked_file(&format!("/proc/{}/{name}", self.call.task)));
            *(if is_absolute { &mut self.process.root } else { &mut self.process.cwd }) = found;
        }
        if is_absolute { self.process.root.clone() } else { self.process.cwd.clone() }
    }

    fn is_caller(&mut self, id: u32) -> bool {
        id == self.tid || id == self.process.pids[0]
    }
}
