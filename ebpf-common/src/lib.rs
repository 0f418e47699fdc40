//! What tb's kernel programs share. For other targets the crate is empty.
#![cfg(target_arch = "bpf")]
#![no_std]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "core has no atomic add for BPF")]

pub mod kernel;
pub mod storage;

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects this loop, so a program that can panic does not load.
    loop {}
}
