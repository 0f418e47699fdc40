//! The options of `tb export`.

use std::path::PathBuf;

use clap::Args;
use tb_export::{Format, Language};

use super::PolicyOption;

#[derive(Args)]
pub(crate) struct Export {
    #[arg(value_enum, ignore_case = true)]
    pub(crate) format: Format,
    #[command(flatten)]
    pub(crate) policy: PolicyOption,
    /// The program to export, by path or file name; the default is the launched one
    #[arg(long)]
    pub(crate) program: Option<String>,
    /// The language of code; the default is C, or with --into that of each file's extension
    #[arg(long, value_enum, ignore_case = true)]
    pub(crate) lang: Option<Language>,
    /// Update these files: the promises in Threadbox calls, or what is between tb:begin and tb:end
    #[arg(long, value_name = "SOURCE", num_args = 1..)]
    pub(crate) into: Vec<PathBuf>,
    /// Change nothing; print the diff, and exit with 1 if there is one
    #[arg(long, requires = "into")]
    pub(crate) check: bool,
}
