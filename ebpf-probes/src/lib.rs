//! tb's recording probes. `cargo xtask probes` builds them; for other targets the crate is empty.
//!
//! A call is recorded when it returns, so that one tracepoint gives its arguments, its outcome and
//! the file that it opened, and its strings are resident. The scheduler's tracepoints cover calls
//! that sleep, replace the program or end the thread.
#![cfg(target_arch = "bpf")]
#![no_std]

mod address;
mod arguments;
mod calls;
mod descriptor;
mod exec;
mod lifecycle;
mod lsm;
mod maps;
mod path;
mod report;
mod roll;
mod scratch;
mod stack;

use ebpf_common::kernel;
