//! `tb completions` and `tb man`, both made from the command line's own definitions.

use std::{io::Write, path::Path};

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::{cli::Cli, terminal::shown};

pub(crate) fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tb", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

pub(crate) fn pages(directory: &Path) -> Result<()> {
    let write = |()| clap_mangen::generate_to(Cli::command(), directory);
    std::fs::create_dir_all(directory)
        .and_then(write)
        .with_context(|| format!("cannot write in {}", shown(directory)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/book/src/options.md");

    fn describe(command: &mut clap::Command, page: &mut String) {
        for inner in command.get_subcommands_mut().filter(|it| it.get_name() != "help") {
            let help = inner.clone().term_width(96).render_help();
            let help: Vec<_> =
                help.to_string().lines().map(|line| line.trim_end().to_owned()).collect();
            *page += &format!(
                "\n## {}\n\n```text\n{}\n```\n",
                inner.get_bin_name().unwrap(),
                help.join("\n")
            );
            describe(inner, page);
        }
    }

    #[test]
    fn the_books_options_are_these() {
        let mut page =
            "# Options\n\nThis page is generated from the command line's definitions.\n".to_owned();
        let mut command = Cli::command();
        command.build();
        describe(&mut command, &mut page);
        if std::env::var_os("INSTA_UPDATE").is_some() {
            std::fs::write(PAGE, &page).unwrap();
        }
        assert_eq!(
            std::fs::read_to_string(PAGE).unwrap(),
            page,
            "run the tests with INSTA_UPDATE=always"
        );
    }
}
