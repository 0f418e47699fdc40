//! `tb check`.

pub(crate) fn run(_arguments: crate::cli::Check) -> anyhow::Result<u8> {
    anyhow::bail!("`tb check` is not built yet")
}
