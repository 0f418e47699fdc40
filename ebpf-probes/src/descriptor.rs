//! Descriptors. One is known by the kernel object behind it, so copies made by `dup`, `fork` and
//! inheritance need no tracking. Only the standard streams do, since they can share one terminal.

use tb_abi::{
    layout::Field,
    maps::{FOLLOWED_DESCRIPTORS, Streams, Thread},
    spec::effect,
    wire::{form, role},
};

use crate::{
    kernel::{Memory, Typed, opaque, read, read_field},
    path::{Dentry, place_of_file},
    scratch::{Scratch, checked_once},
};

const S_IFMT: u16 = 0o170_000;
const S_IFSOCK: u16 = 0o140_000;
const S_IFIFO: u16 = 0o010_000;
const IPPROTO_TCP: u16 = 6;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const TCP_CLOSE: u8 = 7;
const TCP_LISTEN: u8 = 10;
const F_DUPFD: u64 = 0;
const F_DUPFD_CLOEXEC: u64 = 1030;
const CLOSE_RANGE_CLOEXEC: u64 = 4;

/// The current task's `struct file` for a descriptor, or 0.
#[inline(always)]
pub(crate) fn file_at(descriptor: u32) -> u64 {
    let table = Typed::current_task().follow(Field::TaskFiles).follow(Field::FilesTable);
    if descriptor >= table.get(Field::TableSize) {
        return 0;
    }
    read(table.get::<u64>(Field::TableFiles) + u64::from(descriptor) * 8)
}

/// Which standard stream a descriptor is a copy of: 1 to 3, or 0.
#[inline(always)]
fn stream_of(streams: &Streams, descriptor: u32, file: u64) -> u8 {
    let origin = streams.origins.get(descriptor as usize).map_or(0, opaque);
    if streams.files[usize::from(origin.wrapping_sub(1)) % 4] == file {
        return origin;
    }
    // A copy that another thread made, or one with a high number.
    let is_copy = |&stream: &u8| {
        let index = usize::from(stream - 1);
        streams.files[index] == file && streams.origins[index] == stream
    };
    [2, 3, 1].into_iter().find(is_copy).unwrap_or(0)
}

#[inline(always)]
pub(crate) fn note_standard_streams(streams: &mut Streams) {
    streams.origins = [0; FOLLOWED_DESCRIPTORS];
    for index in 0..3 {
        streams.files[index] = file_at(index as u32);
        streams.origins[index] = index as u8 + 1;
    }
}

/// Follows the standard streams through a call that copied or closed descriptors.
#[inline(always)]
pub(crate) fn follow_streams(scratch: &Scratch, thread: &mut Thread) -> Option<()> {
    let streams = &mut thread.streams;
    let [first, second, third] = [0, 1, 2].map(|index| scratch.argument(index) as u32 as u64);
    let copy = scratch.result as usize;
    match scratch.spec.effect {
        effect::FCNTL if second != F_DUPFD && second != F_DUPFD_CLOEXEC => {}
        effect::FCNTL | effect::DUPLICATE => {
            let stream = stream_of(streams, first as u32, file_at(first as u32));
            *streams.origins.get_mut(copy)? = stream;
        }
        effect::CLOSE => *streams.origins.get_mut(first as usize)? = 0,
        effect::CLOSE_RANGE if third & CLOSE_RANGE_CLOEXEC == 0 => {
            // Copies are checked against their file on use, so only the originals matter.
            for index in 0..3 {
                if (first..=second).contains(&index) {
                    streams.origins[index as usize] = 0;
                }
            }
        }
        _ => {}
    }
    None
}

/// Makes a target the kernel's `struct socket` at `socket`.
#[inline(always)]
pub(crate) fn note_socket(scratch: &mut Scratch, index: u32, socket: u64) {
    let sock: u64 = read_field(socket, Field::SocketSock);
    let family: u16 = read_field(sock, Field::SockFamily);
    let protocol: u16 = read_field(sock, Field::SockProtocol);
    let socket_type: u8 = read_field(sock, Field::SockType);
    let mut role = role::FRESH;
    if protocol == IPPROTO_TCP && matches!(family, AF_INET | AF_INET6) {
        // An accepted socket keeps its listener's backlog.
        role = match read_field::<u32>(sock, Field::SockBacklog) {
            0 => match read_field(sock, Field::SockState) {
                TCP_LISTEN => role::SERVER,
                TCP_CLOSE => role::FRESH,
                _ => role::CLIENT,
            },
            _ => role::SERVER,
        };
    }
    let target = scratch.target(index);
    (target.form, target.is_descriptor, target.role) = (form::SOCKET, 1, role);
    (target.family, target.socket_type, target.protocol) = (family, socket_type, protocol);
    let kind = u64::from(family) << 32 | u64::from(protocol) << 16 | u64::from(socket_type) << 8;
    scratch.mix(kind | u64::from(role));
}

/// Makes a target the open `file`. Sockets and pipes count by their kind, so that a server's
/// connections are repeats of one another.
#[inline(always)]
pub(crate) fn note_open_file(scratch: &mut Scratch, index: u32, file: u64) -> Option<()> {
    let place = place_of_file(file);
    let dentry = Dentry::at(place.dentry);
    scratch.target(index).is_descriptor = 1;
    if dentry.parent == place.dentry {
        match read_field::<u16>(dentry.inode, Field::InodeMode) & S_IFMT {
            S_IFSOCK => {
                note_socket(scratch, index, read_field(file, Field::FilePrivate));
                return None;
            }
            S_IFIFO => {
                scratch.target(index).form = form::PIPE;
                scratch.mix(S_IFIFO.into());
                return None;
            }
            _ => {
                // Each eventfd, epoll and the like has a dentry of its own, but one name.
                let mut name = [0u64; 2];
                Memory::Kernel.copy_string(dentry.name, bytemuck::bytes_of_mut(&mut name));
                scratch.mix(name[0]);
                scratch.mix(name[1]);
            }
        }
    } else {
        scratch.mix(place.dentry);
        scratch.mix(dentry.name_hash ^ dentry.inode);
    }
    scratch.mix(place.mount);
    scratch.target(index).form = form::FILE;
    *scratch.place(index) = place;
    None
}

checked_once! {
    /// Makes a target the object behind a descriptor, if it is open.
    fn note_descriptor(scratch, &mut thread; index: u32, descriptor: u32) {
        let file = file_at(descriptor);
        if index == 0 && scratch.is_unfinished() {
            thread.blocked_file = file;
        }
        // Another thread may have closed or replaced the descriptor while this one slept on it.
        // What it was then is already recorded.
        let replaced = index == 0 && thread.blocked_file != 0 && thread.blocked_file != file;
        if file != 0 && !replaced {
            let stream = stream_of(&thread.streams, descriptor, file);
            scratch.target(index).stream = stream;
            scratch.mix(u64::from(index) << 8 | u64::from(stream));
            note_open_file(scratch, index, file);
        }
    }
}
