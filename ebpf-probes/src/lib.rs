//! tb's recording probes. `cargo xtask probes` builds them; for other targets the crate is empty.
//!
//! A call is recorded when it returns, so that one tracepoint gives its arguments, its outcome and
//! the file that it opened, and its strings are resident. The scheduler's tracepoints cover calls
//! that sleep, replace the program or end the thread.
#![cfg(target_arch = "bpf")]
#![no_std]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "core has no atomic add for BPF")]

mod address;
mod arguments;
mod calls;
mod descriptor;
mod exec;
mod kernel;
mod lifecycle;
mod lsm;
mod maps;
mod path;
mod report;
mod scratch;

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects this loop, so a program that can panic does not load.
    loop {}
}
