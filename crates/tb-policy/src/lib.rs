//! tb's vocabulary: the events that every recorder yields, and the [`Policy`] of which every
//! mechanism's policy is a view.

pub mod constants;
mod describe;
pub mod event;
pub mod evidence;
pub mod file;
pub mod filter;
mod gap;
pub mod grant;
mod limits;
mod network;
mod pattern;
mod policy;
mod raw_path;
mod restriction;
mod rule;
mod secret;
pub mod signature;
mod syscall;
pub mod text;
pub mod twins;
mod words;

pub use gap::Gap;
pub use limits::Limits;
pub use network::{Direction, Endpoint, FIRST_EPHEMERAL_PORT, Host};
pub use pattern::{PathPattern, Variables};
pub use policy::{Capsicum, Paths, Policy, Program, Runtime, Thread};
pub use restriction::{Errno, Matter, Restrictions};
pub use rule::Rule;
pub use syscall::{ARCHITECTURE, Syscall};
pub use words::{Access, BadWord, Pledge, Promise, Right, RightKind};
