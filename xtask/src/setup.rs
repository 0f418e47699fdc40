//! Installs tools: Debian's packages with apt, and the rest in a cache directory.

use std::{env, path::PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{guest, probes, root, target_directory};

/// A command or file that shows that a package's job is done, and the package.
const PACKAGES: &[(&str, &str)] = &[
    ("/usr/lib/llvm-22/lib/libPolly.a", "libpolly-22-dev"),
    ("/usr/lib/llvm-22/include/llvm", "llvm-22-dev"),
    ("/usr/bin/busybox", "busybox-static"),
    ("/usr/share/doc/python3-venv", "python3-venv"),
    ("/usr/sbin/modprobe", "kmod"),
    ("/usr/sbin/nginx", "nginx-light"),
    ("/usr/bin/time", "time"),
    ("/usr/sbin/bpftool", "bpftool"),
    ("/usr/sbin/runc", "runc"),
    ("/usr/include/seccomp.h", "libseccomp-dev"),
    ("/bin/kill", "procps"),
    ("bwrap", "bubblewrap"),
    ("nc.openbsd", "netcat-openbsd"),
    ("/usr/bin/node", "nodejs"),
    ("/usr/bin/sqlite3", "sqlite3"),
    ("shasum", "perl"),
    ("systemd-analyze", "systemd"),
    ("bpftrace", "bpftrace"),
    ("cpio", "cpio"),
    ("gcc", "build-essential"),
    ("git", "git"),
    ("go", "golang-go"),
    ("javac", "default-jdk-headless"),
    ("make", "make"),
    ("mvn", "maven"),
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("redis-server", "redis-server"),
    ("shellcheck", "shellcheck"),
    ("strace", "strace"),
    ("sudo", "sudo"),
    ("tmux", "tmux"),
    ("xz", "xz-utils"),
];

/// What the case studies import.
const STUDY_PACKAGES: [&str; 2] = ["flask", "pyyaml"];

/// Where tools and kernels are kept between checkouts.
pub(crate) fn cache() -> Result<PathBuf> {
    let home = || env::home_dir().map(|home| home.join(".cache"));
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(home);
    Ok(base.context("set HOME or XDG_CACHE_HOME")?.join("tb-xtask"))
}

pub(crate) fn has(tool: &str) -> bool {
    // Joining an absolute path yields that path.
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .any(|directory| directory.join(tool).exists())
}

/// What to put before a command that needs root.
pub(crate) fn as_root(shell: &Shell) -> Result<Option<&'static str>> {
    Ok((cmd!(shell, "id -u").read()? != "0").then_some("sudo"))
}

pub(crate) fn update_apt(shell: &Shell) -> Result<()> {
    let sudo = as_root(shell)?;
    Ok(cmd!(shell, "env {sudo...} apt-get update -qq").run()?)
}

pub(crate) fn packages(shell: &Shell) -> Result<()> {
    let missing: Vec<&str> =
        PACKAGES.iter().filter(|(sign, _)| !has(sign)).map(|(_, package)| *package).collect();
    if !missing.is_empty() {
        update_apt(shell)?;
        let sudo = as_root(shell)?;
        let install = cmd!(
            shell,
            "env {sudo...} env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends {missing...}"
        );
        install.run().context("the tests' tools are installed with apt, as on Debian 12")?;
    }
    Ok(())
}

/// The directory that holds ruff, mypy, zig, check-jsonschema and a Python that has Flask.
pub(crate) fn python_tools(shell: &Shell) -> Result<PathBuf> {
    let environment = cache()?.join("python");
    if !environment.join("bin/pip").exists() {
        cmd!(shell, "python3 -m venv --clear {environment}").run()?;
    }
    cmd!(
        shell,
        "{environment}/bin/pip install -q ruff mypy ziglang check-jsonschema types-PyYAML {STUDY_PACKAGES...}"
    )
    .env("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    .run()?;
    Ok(environment.join("bin"))
}

/// A tool that is written in Rust. conda-forge has it built, which saves minutes.
pub(crate) fn rust_tool(shell: &Shell, name: &str, version: &str) -> Result<PathBuf> {
    let prefix = cache()?.join(format!("{name}-{version}"));
    let tool = prefix.join("bin").join(name);
    let built = cmd!(shell, "micromamba create -qy -p {prefix} -c conda-forge {name}={version}");
    if !tool.exists() && (!has("micromamba") || built.ignore_stdout().run().is_err()) {
        cmd!(shell, "cargo install -q --locked --debug {name} --version {version} --root {prefix}")
            .run()?;
    }
    Ok(tool)
}

/// Builds the Threadbox libraries as their users do. Returns the variables that lead tests to them.
pub(crate) fn libraries(shell: &Shell) -> Result<[(&'static str, PathBuf); 3]> {
    let pip = python_tools(shell)?.join("pip");
    let _quiet = shell.push_env("PIP_DISABLE_PIP_VERSION_CHECK", "1");
    // Each tool starts cargo in a directory of its own, where a relative path would mislead it.
    let _target = shell.push_env("CARGO_TARGET_DIR", target_directory());
    cmd!(shell, "make --silent -C bindings/c").run()?;
    cmd!(shell, "mvn --quiet --batch-mode --file bindings/java package").run()?;

    let wheels = shell.create_temp_dir()?;
    let wheels = wheels.path();
    cmd!(shell, "{pip} wheel -q --wheel-dir {wheels} ./bindings/python").run()?;
    let wheel = &shell.read_dir(wheels)?;
    cmd!(shell, "{pip} install -q --force-reinstall {wheel...}").run()?;
    // The tests' unprivileged user may not reach the cache, so they give it a copy of these.
    let packages = target_directory().join("python");
    shell.remove_path(&packages)?;
    cmd!(shell, "{pip} install -q --target {packages} {wheel...} {STUDY_PACKAGES...}").run()?;
    Ok([
        ("TB_C_LIBRARY", target_directory().join("c")),
        ("TB_JAR", root().join("bindings/java/target/threadbox.jar")),
        ("TB_PYTHON_PACKAGES", packages),
    ])
}

/// Installs what judges tb's reports and workflow. Returns the variables that lead tests to it.
pub(crate) fn validators(shell: &Shell) -> Result<[(&'static str, PathBuf); 3]> {
    // Debian 12's Go builds this version.
    const ACTIONLINT: &str = "github.com/rhysd/actionlint/cmd/actionlint@v1.7.1";
    let directory = cache()?.join("validators");
    let (actionlint, schema) =
        (directory.join("actionlint"), directory.join("vendor/serde-sarif/src/schema.json"));
    if !actionlint.exists() {
        cmd!(shell, "go install {ACTIONLINT}").env("GOBIN", &directory).run()?;
    }
    if !schema.exists() {
        // This crate carries SARIF's schema.
        let manifest = "[workspace]\n[package]\nname = 'schema'\nedition = '2024'\n\
                        [lib]\npath = 'lib.rs'\n[dependencies]\nserde-sarif = '=0.8.0'\n";
        shell.write_file(directory.join("Cargo.toml"), manifest)?;
        let vendor = "vendor --quiet --respect-source-config --manifest-path".split(' ');
        cmd!(shell, "cargo {vendor...} {directory}/Cargo.toml {directory}/vendor")
            .ignore_stdout()
            .run()?;
    }
    Ok([
        ("TB_ACTIONLINT", actionlint),
        ("TB_SARIF_SCHEMA", schema),
        ("TB_CHECK_JSONSCHEMA", python_tools(shell)?.join("check-jsonschema")),
    ])
}

pub(crate) fn everything(shell: &Shell) -> Result<()> {
    tools(shell)?;
    validators(shell)?;
    libraries(shell).map(drop)
}

/// All but what is built from this checkout.
pub(crate) fn tools(shell: &Shell) -> Result<()> {
    packages(shell)?;
    probes::Toolchain::install(shell)?;
    guest::SERIES.into_iter().try_for_each(|series| guest::kernel(shell, series).map(drop))
}
