//! Runs the commands of the book and the README, each page's in one directory and in order.
//!
//! The words after a block's language say what it is: `file=NAME` is written to a file, `no_run` is
//! passed over, and each line of an `output` must be in what the commands before it printed.

use std::{fs, path::Path};

use crate::support::{FIXTURE_SOURCES, Scratch, TB, fixture, run, succeed};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn pages() -> Vec<std::path::PathBuf> {
    let book = fs::read_dir(format!("{ROOT}/docs/book/src")).unwrap().map(|it| it.unwrap().path());
    let book = book.filter(|page| page.extension().is_some_and(|end| end == "md"));
    book.chain([Path::new(ROOT).join("README.md")]).collect()
}

fn follow(page: &Path) -> usize {
    let (scratch, text) = (Scratch::new(), fs::read_to_string(page).unwrap());
    for file in ["home/.ssh/key", "home/.bashrc"] {
        scratch.write(file, "");
    }
    succeed(&mut scratch.command(&["cp", "-r", FIXTURE_SOURCES, "fixtures"]));
    succeed(&mut scratch.command(&["cp", &fixture("threads"), "app"]));
    let path = format!("{}:/usr/bin:/bin", Path::new(TB).parent().unwrap().display());
    let (mut printed, mut commands) = (String::new(), 0);
    for block in text.split("\n```").skip(1).step_by(2) {
        let (kind, body) = block.split_once('\n').unwrap();
        match kind.split_once(' ') {
            None if kind == "sh" => {
                let mut shell = scratch.command(&["sh", "-ec", body]);
                let ran = run(shell
                    .env("PATH", &path)
                    .env("PYTHONPATH", crate::bindings::built("TB_PYTHON_PACKAGES")));
                (printed, commands) = (ran.stdout + &ran.stderr, commands + 1);
                assert_eq!(ran.code, 0, "{}:\n{body}\n{printed}", page.display());
            }
            Some((_, "output")) => body.lines().for_each(|line| {
                assert!(
                    printed.contains(line),
                    "{}: `{line}` is not in:\n{printed}",
                    page.display()
                );
            }),
            Some((_, tag)) if let Some(name) = tag.strip_prefix("file=") => {
                scratch.write(name, format!("{body}\n"))
            }
            Some((_, tag)) => assert_eq!(tag, "no_run", "{}", page.display()),
            None => {}
        }
    }
    commands
}

#[test]
fn its_commands_run() {
    let has_commands =
        |page: &&std::path::PathBuf| fs::read_to_string(page).unwrap().contains("```sh\n");
    assert!(pages().iter().filter(has_commands).map(|page| follow(page)).sum::<usize>() >= 20);
}

#[test]
fn its_links_lead_somewhere() {
    for page in pages() {
        let text = fs::read_to_string(&page).unwrap();
        for link in text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let target = fs::read_to_string(target).unwrap_or_else(|_| panic!("{page:?}: {link}"));
            let mut headings =
                target.lines().filter_map(|line| line.trim_start_matches('#').strip_prefix(' '));
            let is_it = |heading: &str| {
                heading.to_lowercase().replace(' ', "-").replace([',', '`'], "") == anchor
            };
            assert!(anchor.is_empty() || headings.any(is_it), "{page:?}: {link}");
        }
    }
}
