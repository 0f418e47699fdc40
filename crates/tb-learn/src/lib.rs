//! Derives a minimal policy from events. It needs no kernel and no root.

mod capsicum;
mod derive;
pub mod implied;
mod network;
mod observations;
mod paths;
mod pledge;
mod rules;
mod runtime;
mod threadbox;
pub mod unveil;

pub use derive::Learned;
pub use observations::{Observations, UNNAMED};
