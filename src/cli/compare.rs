//! The options of `tb diff` and `tb check`.

use clap::Args;

#[derive(Args)]
pub(crate) struct Diff {}

#[derive(Args)]
pub(crate) struct Check {}
