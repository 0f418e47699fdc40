//! `tb diff`.

pub(crate) fn run(_arguments: crate::cli::Diff) -> anyhow::Result<u8> {
    anyhow::bail!("`tb diff` is not built yet")
}
