//! Says what a sandbox has refused, and what in the policy's file would allow it.

use std::{io::Write, path::Path};

use tb_enforce::{Complaint, Remedy, Reporter, Violation};
use tb_policy::{PathPattern, Policy, file::key, text::Printable};
use tb_threadbox::notice::Notice;

use crate::terminal::{BOLD, WARNING, counted, joined, say, shown};

/// A policy file, for pointing into.
pub(super) struct Text<'a> {
    pub(super) path: &'a Path,
    pub(super) text: &'a str,
    pub(super) policy: &'a Policy,
    pub(super) has_explained: bool,
}

impl Text<'_> {
    /// Says where `line` goes: in a table of `program`, and in a list of that table if one is named.
    fn advice(
        &self,
        line: &str,
        program: &PathPattern,
        table: &[&str],
        list: Option<&str>,
    ) -> String {
        let keys = ["programs", program.as_str()].into_iter().chain(table.iter().copied()).map(key);
        let header = format!("[{}]", keys.collect::<Vec<_>>().join("."));
        let mut lines = (1..)
            .zip(self.text.lines().map(str::trim))
            .skip_while(|(_, line)| !line.starts_with(&header));
        let start = lines.next();
        let mut own = lines.take_while(|(_, line)| !line.starts_with('['));
        let of_list =
            list.and_then(|list| own.find(|(_, line)| line.split([' ', '=']).next() == Some(list)));
        let place = of_list.or(start).map_or(String::new(), |(number, _)| format!(":{number}"));
        let within = list.map_or(String::new(), |list| format!("{} in ", Printable(list)));
        format!(
            "  to allow it, add  {BOLD}{}{BOLD:#}  to {within}{} ({}{place})",
            Printable(line),
            Printable(header),
            shown(self.path)
        )
    }

    pub(super) fn explain(&self, complaint: &Complaint) -> String {
        let (program, thread, deed, advice) = match complaint {
            Complaint::Call(Violation { program, thread, rule, remedy }) => {
                let (words, table, list): (Vec<String>, &[&str], _) = match remedy {
                    Remedy::Rule => (vec![rule.to_string()], &["threads", thread], "syscalls"),
                    Remedy::Pledges(promises) => {
                        (promises.iter().map(ToString::to_string).collect(), &[], "pledge")
                    }
                    Remedy::Promises(promises) => (
                        promises.iter().map(ToString::to_string).collect(),
                        &["threads", thread],
                        "threadbox",
                    ),
                };
                let advice = match words.is_empty() {
                    true => format!("  no {list} promise allows it"),
                    false => self.advice(
                        &joined(words.iter().map(|word| format!("\"{word}\","))),
                        program,
                        table,
                        Some(list),
                    ),
                };
                (program, thread, format!("called {rule}"), advice)
            }
            Complaint::Denied { program, thread, operation } => (
                program,
                thread,
                format!("called {operation}"),
                format!("  a rule in [deny] refuses it ({})", shown(self.path)),
            ),
            Complaint::Port { program, thread, endpoint } => (
                program,
                thread,
                format!("tried to {endpoint}"),
                self.advice(&format!("\"{endpoint}\","), program, &[], Some("network")),
            ),
            Complaint::Path { program, thread, path, access } => {
                let (words, entry) =
                    (joined(access.iter().map(|kind| format!("\"{kind}\","))), key(path.as_str()));
                let advice = match self
                    .policy
                    .programs
                    .get(program)
                    .is_some_and(|its| its.paths.contains_key(path))
                {
                    true => self.advice(&words, program, &["paths"], Some(&entry)),
                    false => self.advice(
                        &format!("{entry} = [{}]", words.trim_end_matches(',')),
                        program,
                        &["paths"],
                        None,
                    ),
                };
                (program, thread, format!("needed {} on {path}", joined(access)), advice)
            }
        };
        format!(
            "thread {BOLD}{}{BOLD:#} of {} {}\n{advice}",
            Printable(thread),
            Printable(program),
            Printable(deed)
        )
    }
}

impl Reporter for Text<'_> {
    fn violation(&mut self, violation: Violation) {
        self.has_explained = true;
        say(format_args!(
            "{WARNING}violation:{WARNING:#} {}",
            self.explain(&Complaint::Call(violation))
        ));
    }

    fn notice(&mut self, notice: Notice) {
        self.has_explained |= notice.is_violation;
        let _ = writeln!(std::io::stderr(), "{notice}");
    }

    fn outlived(&mut self, processes: usize) {
        say(format_args!(
            "the program left {} running; tb stays with them until Ctrl-C",
            counted(processes, "task")
        ));
    }
}
