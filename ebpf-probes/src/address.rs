//! Socket addresses and message headers.

use bytemuck::{Pod, Zeroable};
use tb_abi::wire::form;

use crate::{
    kernel::{Memory, read_user},
    maps::shared,
    path::{hash_place, start_of_path},
    scratch::checked_once,
};

const AF_UNIX: u16 = 1;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const LONGEST_ADDRESS: u64 = 110;
/// The high byte of the first port that Linux hands to clients.
const EPHEMERAL_PORTS: u8 = 0x80;

/// A 64-bit program's `struct msghdr`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Message {
    pub(crate) name: u64,
    pub(crate) name_length: u32,
    data: [u32; 5],
    control: u64,
    control_length: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Control {
    length: u64,
    level: u32,
    kind: u32,
}

impl Message {
    #[inline(always)]
    pub(crate) fn carries_descriptors(&self) -> bool {
        const SOL_SOCKET: u32 = 1;
        const SCM_RIGHTS: u32 = 1;
        let mut at = 0;
        // A timestamp, credentials, a security label and a pidfd can come first.
        for _ in 0..5 {
            if at >= self.control_length {
                break;
            }
            let Some(control) = read_user::<Control>(self.control + at) else { break };
            if control.level == SOL_SOCKET && control.kind == SCM_RIGHTS {
                return true;
            }
            at += control.length.wrapping_add(7) & !7;
        }
        false
    }
}

/// The address is in kernel memory.
pub(crate) const IN_KERNEL: u32 = 1;
/// The address is where a datagram goes, which for a server is a new client each time.
pub(crate) const IS_DESTINATION: u32 = 2;

checked_once! {
    /// Makes the second operand a socket address, less the bytes that mean nothing.
    fn note_address(scratch; address: u64, length: u32, flags: u32) {
        const TARGET: u32 = 2;
        if address == 0 || length < 2 {
            return None;
        }
        let memory = if flags & IN_KERNEL == 0 { Memory::User } else { Memory::Kernel };
        let given = core::hint::black_box(u64::from(length)).min(LONGEST_ADDRESS) as usize;
        let text = scratch.free_text()?;
        if !memory.copy(address, &mut text[..given]) {
            scratch.unreadable();
            return None;
        }
        let family = u16::from_ne_bytes([text[0], text[1]]);
        let first_byte = text[2];
        let is_path = family == AF_UNIX && given > 2 && first_byte != 0;
        let kept = match family {
            AF_INET | AF_INET6 if flags & IS_DESTINATION != 0 && first_byte >= EPHEMERAL_PORTS => 2,
            AF_INET => 8,
            AF_INET6 => 24,
            AF_UNIX if is_path => {
                let path_length = memory.copy_string(address + 2, &mut text[2..=LONGEST_ADDRESS as usize]);
                path_length.map_or(given, |length| length as usize + 1)
            }
            AF_UNIX => given,
            _ => 2,
        };
        scratch.keep_text(TARGET, kept.min(given) as u32);
        scratch.target(TARGET).form = form::ADDRESS;
        if is_path {
            *scratch.place(TARGET) = start_of_path(first_byte);
            hash_place(scratch, TARGET);
            scratch.mix(shared()?.link_changes.into());
        }
    }
}
