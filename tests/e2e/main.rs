//! End-to-end tests of the `tb` binary. They need root, to load eBPF programs and to be other users.

mod bindings;
mod bsd;
mod conformance;
mod enforcing;
mod everyday;
mod exports;
mod files;
mod policies;
mod process;
mod real_programs;
mod recorder;
mod rootless;
mod saved;
mod studies;
mod support;
mod threadbox;
