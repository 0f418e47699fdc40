//! Everything that CI runs.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{dist, guest, probes, setup};

pub(crate) fn run(shell: &Shell) -> Result<()> {
    setup::tools(shell)?;
    cmd!(shell, "cargo fmt --all --check").run()?;
    cmd!(
        shell,
        "cargo clippy -q --locked --workspace --all-targets --test guest --test large -- -Dwarnings"
    )
    .run()?;
    let deny = setup::rust_tool(shell, "cargo-deny", "0.19.0")?;
    cmd!(shell, "{deny} --locked --workspace check licenses bans sources").run()?;
    let (mdbook, book) =
        (setup::rust_tool(shell, "mdbook", "0.5.2")?, crate::target_directory().join("book"));
    cmd!(shell, "{mdbook} build docs/book --dest-dir {book}").run()?;
    let python = setup::python_tools(shell)?;
    cmd!(shell, "{python}/ruff check -q .").run()?;
    cmd!(shell, "{python}/ruff format -q --check .").run()?;
    cmd!(shell, "{python}/mypy --strict bindings/python/threadbox fixtures").run()?;
    probes::lint(shell)?;
    probes::build(shell, true)?;

    crate::build_fixtures(shell)?;
    // A background job ignores SIGINT, which the tests of Ctrl-C would inherit.
    let mut tests =
        cmd!(shell, "env --default-signal cargo test --locked --workspace --no-fail-fast")
            .env("TB_ZIG", python.join("python-zig"))
            .envs(setup::validators(shell)?)
            .envs(setup::libraries(shell)?);
    if let Some(sudo) = setup::as_root(shell)? {
        // Loading eBPF needs root. Building does not.
        let runner = format!("{sudo} --preserve-env --preserve-env=PATH");
        tests = tests.env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER", runner);
    }
    tests.run()?;
    dist::install(shell, &["--path", ".", "--debug"])?;
    guest::run(shell, None, None)
}
