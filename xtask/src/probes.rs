//! Builds the eBPF objects, byte for byte the same in any checkout.

use std::{env, ffi::OsString, path::PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::{root, setup, target_directory};

/// Other versions give other bytes.
const RUST: &str = "1.95.0";
const LINKER: &str = "0.13.0";
const LLVM_BIN: &str = "/usr/lib/llvm-22/bin";
const TARGET: &str = "bpfel-unknown-none";
const LIBRARY: &str = "lib/rustlib/src/rust/library";

const FLAGS: [&str; 4] = [
    "--cfg=bpf_target_arch=\"x86_64\"",
    "-Ctarget-cpu=v3",
    "-Clink-arg=--btf",
    // Without this, clearing or moving a struct is a loop over its bytes.
    "-Clink-arg=--disable-expand-memcpy-in-order",
];

/// Each package of kernel programs, and where its object is committed.
const OBJECTS: &[(&str, &str)] = &[
    ("ebpf-probes", "crates/tb-trace/probes/x86_64.bpf.o"),
    ("kernel-lsm", "crates/tb-enforce/lsm/x86_64.bpf.o"),
];

pub(crate) struct Toolchain {
    /// What to put before `cargo` or `rustc`.
    selector: Vec<&'static str>,
    path: OsString,
    /// The source of `core`, which is built for BPF along with the probes.
    library: PathBuf,
}

fn library(shell: &Shell, selector: &[&str]) -> Result<PathBuf> {
    let in_sysroot =
        PathBuf::from(cmd!(shell, "env {selector...} rustc --print sysroot").read()?).join(LIBRARY);
    let prefix = setup::cache()?.join(format!("rust-src-{RUST}"));
    let places = [in_sysroot, prefix.join(LIBRARY)];
    let find = || places.iter().find(|place| place.exists()).cloned();
    if find().is_none()
        && cmd!(shell, "env {selector...} rustup component add rust-src").run().is_err()
    {
        // Where rustup cannot download, conda-forge has the same files.
        cmd!(shell, "micromamba create -qy -p {prefix} -c conda-forge --no-deps rust-src={RUST}")
            .run()?;
    }
    find().context("cannot find the rust-src component")
}

impl Toolchain {
    pub(crate) fn install(shell: &Shell) -> Result<Self> {
        setup::packages(shell)?;
        let is_default = cmd!(shell, "rustc --version").read()?.contains(RUST);
        let selector = if is_default { vec![] } else { vec!["rustup", "run", "--install", RUST] };
        let tools = setup::cache()?.join(format!("bpf-linker-{LINKER}"));
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path = env::join_paths(
            [tools.join("bin"), LLVM_BIN.into()].into_iter().chain(env::split_paths(&inherited)),
        )?;
        if !tools.join("bin/bpf-linker").exists() {
            cmd!(shell, "cargo install -q bpf-linker --version {LINKER} --no-default-features --features llvm-22 --root {tools}")
                .env("PATH", &path)
                .run()?;
        }
        Ok(Self { library: library(shell, &selector)?, selector, path })
    }

    /// Runs a cargo command on a package of kernel programs.
    fn cargo<'a>(&self, shell: &'a Shell, command: &str, package: &str) -> Result<Cmd<'a>> {
        let cargo_home = env::var_os("CARGO_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cargo")));
        let registries = shell.read_dir(cargo_home.context("set HOME")?.join("registry/src"))?;
        let sources = registries.iter().map(|registry| (registry.as_path(), "crates"));
        let remaps = sources.chain([(root(), "tb"), (&*self.library, "library")]);
        let mut flags = FLAGS.map(String::from).to_vec();
        flags.extend(
            remaps.map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display())),
        );
        let selector = &self.selector;
        Ok(cmd!(shell, "env {selector...} cargo {command} -q --locked -p {package} --profile probes --target {TARGET} -Zbuild-std=core")
            .env("PATH", &self.path)
            .env("RUSTC_BOOTSTRAP", "1")
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.library)
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))
    }
}

pub(crate) fn lint(shell: &Shell) -> Result<()> {
    let toolchain = Toolchain::install(shell)?;
    for package in OBJECTS.iter().map(|&(package, _)| package).chain(["ebpf-common"]) {
        toolchain.cargo(shell, "clippy", package)?.args(["--", "-Dwarnings"]).run()?;
    }
    Ok(())
}

pub(crate) fn build(shell: &Shell, only_check: bool) -> Result<()> {
    let toolchain = Toolchain::install(shell)?;
    for (package, committed) in OBJECTS {
        toolchain.cargo(shell, "build", package)?.run()?;
        let built =
            target_directory().join(format!("{TARGET}/probes/lib{}.so", package.replace('-', "_")));
        let stripped = built.with_extension("o");
        // Mangled names hold a hash of where the source of `core` happens to be.
        let symbols =
            cmd!(shell, "{LLVM_BIN}/llvm-nm --no-sort --just-symbol-name {built}").read()?;
        let mangled =
            symbols.lines().filter(|name| name.starts_with("_R") || name.starts_with("_ZN"));
        let renames =
            mangled.enumerate().map(|(index, name)| format!("--redefine-sym={name}=local_{index}"));
        cmd!(shell, "{LLVM_BIN}/llvm-objcopy --strip-debug {renames...} {built} {stripped}")
            .quiet()
            .run()?;
        let object = shell.read_binary_file(stripped)?;
        if shell.read_binary_file(committed).ok().as_ref() != Some(&object) {
            ensure!(!only_check, "{committed} is stale; run `cargo xtask probes` and commit it");
            shell.write_file(committed, object)?;
        }
    }
    Ok(())
}
