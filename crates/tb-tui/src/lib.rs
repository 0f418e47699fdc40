//! The live view. It sees events and policies, and never a back end.
//!
//! A [`Model`] takes events in on a thread of its own and makes a [`Snapshot`] now and then. The
//! screen only draws the latest, so that keys never wait for a busy program.

mod activity;
mod app;
mod console;
mod decisions;
mod draw;
mod judge;
mod keys;
mod model;
mod screen;
mod snapshot;
#[cfg(test)]
mod tests;

pub use console::Console;
pub use decisions::Save;
pub use judge::{Fault, Judge};
pub use model::{Input, Model, Setup};
pub use screen::{Question, Questions, Screen};
pub use snapshot::Snapshot;
