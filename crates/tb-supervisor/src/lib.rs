//! Starts and supervises a program as if tb were not there.

pub mod filter;
mod launch;
mod signals;
mod user;

pub use launch::{Child, Launch, LaunchError, Status, open_pidfd};
pub use signals::{Signals, Stop};
pub use user::Invoker;
