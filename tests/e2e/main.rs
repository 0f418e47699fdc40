//! End-to-end tests of the `tb` binary. They need root, to load eBPF programs and to be other users.

mod asking;
mod audit;
mod bindings;
mod bsd;
mod checking;
mod conformance;
mod diffing;
mod enforcing;
mod everyday;
mod exports;
mod files;
mod hiding;
mod into;
mod policies;
mod process;
mod real_programs;
mod recorder;
mod rootless;
mod saved;
mod stress;
mod studies;
mod support;
mod terminal;
mod threadbox;
mod watching;
mod why;
