//! tb's vocabulary: the events that every recorder yields, and the [`Policy`] of which every
//! mechanism's policy is a view.

pub mod event;
pub mod file;
pub mod grant;
mod network;
mod pattern;
mod policy;
pub mod signature;
mod syscall;
pub mod text;
mod words;

pub use network::{Direction, Endpoint, Host};
pub use pattern::{PathPattern, Variables};
pub use policy::{Paths, Policy, Program, Runtime, Thread};
pub use syscall::{ARCHITECTURE, Syscall};
pub use words::{Access, BadWord, Pledge, Promise, Right};
