//! Threadbox as a BPF LSM. `cargo xtask probes` builds it; for other targets the crate is empty.
#![cfg(target_arch = "bpf")]
#![no_std]

mod hooks;
mod sandbox;
