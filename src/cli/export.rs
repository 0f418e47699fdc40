//! The options of `tb export`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::PolicyOption;

#[derive(Args)]
pub(crate) struct Export {
    #[arg(value_enum, ignore_case = true)]
    pub(crate) format: ExportFormat,
    #[command(flatten)]
    pub(crate) policy: PolicyOption,
    /// The program to export, by path or file name; the default is the launched one
    #[arg(long)]
    pub(crate) program: Option<String>,
    /// The language of code; the default is C, or with --into that of each file's extension
    #[arg(long, value_enum, ignore_case = true)]
    pub(crate) lang: Option<Lang>,
    /// Update these files: the promises in Threadbox calls, or what is between tb:begin and tb:end
    #[arg(long, value_name = "SOURCE", num_args = 1..)]
    pub(crate) into: Vec<PathBuf>,
    /// Change nothing; print the diff, and exit with 1 if there is one
    #[arg(long, requires = "into")]
    pub(crate) check: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum ExportFormat {
    /// A seccomp profile for Docker, Podman and runc
    Oci,
    /// A SeccompProfile for the Security Profiles Operator
    Kubernetes,
    /// A drop-in for a service
    Systemd,
    /// A compiled filter for `bwrap --seccomp`
    Bpf,
    /// A filter for each thread, for seccompiler
    Firecracker,
    /// Paths and ports, as Landlock Config
    Landlock,
    /// Code, in C on libseccomp or in Rust
    Seccomp,
    /// Code for OpenBSD, in C or Rust
    Pledge,
    /// Code for FreeBSD, in C
    Capsicum,
    /// The call for each thread, in C, Rust, Python or Java
    Threadbox,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Lang {
    C,
    Rust,
    Python,
    Java,
}
