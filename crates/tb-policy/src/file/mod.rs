//! `tb.toml`: reading it, and writing it again without losing anybody's comments.

mod comments;
mod read;
mod write;

pub use read::{ReadError, parse};
pub use write::{key, render};

/// The version of the format that this tb writes.
pub const VERSION: i64 = 1;

/// The largest policy file that tb reads.
pub const MAX_BYTES: u64 = 256 << 20;

/// How the name starts under which a file is written, before it takes its place.
pub const STAGING_PREFIX: &str = ".tb-";
