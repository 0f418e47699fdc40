//! Makes a release, and tries each way of installing tb.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{root, target_directory};

const TARGET: &str = "x86_64-unknown-linux-gnu";
/// Each shell, and where under `share` it looks for completions.
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "bash-completion/completions/tb"),
    ("fish", "fish/vendor_completions.d/tb.fish"),
    ("zsh", "zsh/site-functions/_tb"),
];

/// Learns and enforces a policy, away from the checkout.
fn main_job(shell: &Shell, tb: &Path) -> Result<()> {
    let scratch = shell.create_temp_dir()?;
    let _inside = shell.push_dir(scratch.path());
    ["known", "other"].into_iter().try_for_each(|file| shell.write_file(file, file))?;
    cmd!(shell, "{tb} learn -- cat known").ignore_stderr().read()?;
    ensure!(cmd!(shell, "{tb} run -- cat known").read()? == "known", "the policy does not run");
    let other = cmd!(shell, "{tb} run -- cat other").ignore_stderr().read();
    ensure!(other.is_err(), "the policy refuses nothing");
    Ok(())
}

/// `source` has the options of `cargo install` that say what to build.
pub(crate) fn install(shell: &Shell, source: &[&str]) -> Result<()> {
    let prefix = shell.create_temp_dir()?;
    let (prefix, target) = (prefix.path(), target_directory());
    cmd!(shell, "cargo install -q --locked --root {prefix} --target-dir {target} {source...}")
        .run()?;
    main_job(shell, &prefix.join("bin/tb"))
}

pub(crate) fn run(shell: &Shell) -> Result<()> {
    install(shell, &["--path", "."])?;
    install(shell, &["--git", &format!("file://{}", root().display()), "tb"])?;

    cmd!(shell, "cargo build -q --locked --release --target {TARGET}")
        .env("RUSTFLAGS", "-Ctarget-feature=+crt-static -Cstrip=symbols")
        .run()?;
    let name = format!("tb-{}-x86_64-linux", env!("CARGO_PKG_VERSION"));
    let out = target_directory().join("dist");
    let (tb, share) = (out.join(&name).join("bin/tb"), out.join(&name).join("share"));
    shell.remove_path(&out)?;
    let built = target_directory().join(TARGET).join("release/tb");
    cmd!(shell, "install -D {built} {tb}").run()?;
    ensure!(!cmd!(shell, "readelf -dl {tb}").read()?.contains(".so"), "tb is not static");
    main_job(shell, &tb)?;

    cmd!(shell, "{tb} man {share}/man/man1").run()?;
    for (kind, file) in COMPLETIONS {
        shell.write_file(share.join(file), cmd!(shell, "{tb} completions {kind}").read()?)?;
    }
    let documents = ["README.md", "CHANGELOG.md", "LICENSE-APACHE", "LICENSE-GPL2", "LICENSE-MIT"];
    cmd!(shell, "install -Dm644 -t {share}/doc/tb {documents...}").run()?;
    Ok(cmd!(shell, "tar -czf {out}/{name}.tar.gz --owner=0 --group=0 -C {out} {name}").run()?)
}
