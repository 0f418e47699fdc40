//! What tb's kernel programs and its user space both compile.
#![no_std]

pub mod layout;
pub mod maps;
pub mod promise;
pub mod spec;
pub mod threadbox;
pub mod wire;
