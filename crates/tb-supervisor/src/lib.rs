//! Starts and supervises a program as if tb were not there.
//!
//! A filter chain has one seccomp listener and a thread has one tracer, so everything that needs
//! either goes through the one [`Supervisor`].

pub mod filter;
mod interrupted;
mod launch;
mod listener;
pub mod proc;
mod session;
mod signals;
mod supervisor;
mod tracee;
mod tracer;
mod user;
mod waker;

pub use launch::{Child, Launch, LaunchError, Status};
pub use listener::{Listener, Request};
pub use signals::{Relay, Signals, Stop};
pub use supervisor::{Call, Ending, Entry, Observer, Supervisor, Task, Tracing, Verdict};
pub use tracee::{frame_registers, refuse_entered};
pub use user::{Invoker, account, set_thread_ids};
