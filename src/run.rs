//! `tb run`.

use std::{collections::BTreeSet, io::Write, path::Path};

use anyhow::Result;
use tb_enforce::{Complaint, Mechanism, Remedy, Reporter, Sandbox, Violation};
use tb_learn::Observations;
use tb_policy::{PathPattern, event::Event, file::key, text::Printable};
use tb_supervisor::{Invoker, Launch, Signals, Status};
use tb_threadbox::notice::Notice;
use tb_trace::Sink;

use crate::{
    FAILED_AROUND_PROGRAM,
    cli::{Enforcer, Run},
    sources, store,
    terminal::{BOLD, WARNING, counted, joined, say, shown},
};

/// A policy file, for pointing into.
struct Text<'a> {
    path: &'a Path,
    text: &'a str,
    policy: &'a tb_policy::Policy,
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

    fn explain(&self, complaint: &Complaint) -> String {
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
        say(format_args!(
            "{WARNING}violation:{WARNING:#} {}",
            self.explain(&Complaint::Call(violation))
        ));
    }

    fn notice(&mut self, notice: Notice) {
        let _ = writeln!(std::io::stderr(), "{notice}");
    }

    fn outlived(&mut self, processes: usize) {
        say(format_args!(
            "the program left {} running; tb stays with them until Ctrl-C",
            counted(processes, "task")
        ));
    }
}

#[derive(Default)]
struct Recording(Observations, BTreeSet<tb_policy::Gap>);

impl Sink for Recording {
    fn event(&mut self, event: Event) {
        if let Event::Gap(gap) = &event {
            self.1.insert(gap.clone());
        }
        self.0.add(event);
    }
}

fn complain(sandbox: &Sandbox, launch: Launch, text: &Text) -> Result<u8> {
    let mut recording = Recording::default();
    let ending = sources::launch(&launch, &crate::cli::Recording::quiet(), &mut recording)?;
    let complaints = sandbox.complaints(&mut recording.0);
    match complaints.len() {
        0 => say("nothing would have been refused"),
        count => say(format_args!("{} would have been refused:", counted(count, "thing"))),
    }
    for complaint in &complaints {
        let _ = writeln!(anstream::stderr(), "{}", text.explain(complaint));
    }
    recording.1.iter().for_each(|gap| {
        say(format_args!("{WARNING}this list is incomplete:{WARNING:#} {}", Printable(gap)))
    });
    Ok(if recording.1.is_empty() {
        ending.status.map_or(0, Status::code)
    } else {
        FAILED_AROUND_PROGRAM
    })
}

pub(crate) fn run(arguments: Run) -> Result<u8> {
    let path = &arguments.policy.path;
    let (policy, text) = store::read_usable(path, true)?;
    let mechanism = match arguments.mechanism {
        None => Mechanism::SeccompAndLandlock,
        Some(Enforcer::Seccomp) => Mechanism::Seccomp,
        Some(Enforcer::Pledge) => Mechanism::Pledge,
        Some(Enforcer::Threadbox) => Mechanism::Threadbox,
    };
    let launch = Launch {
        command: arguments.command,
        invoker: Invoker::find()?.filter(|_| !arguments.as_root),
    };
    let (sandbox, mut text) =
        (Sandbox::new(&policy, mechanism, &launch)?, Text { path, text: &text, policy: &policy });
    if arguments.complain {
        return complain(&sandbox, launch, &text);
    }
    // Enforcing needs no root, and tb acts on files only as the program's own user.
    launch.become_user()?;
    let launch = Launch { invoker: launch.invoker.map(Invoker::assumed), ..launch };
    Ok(sandbox.run(&launch, &Signals::hold()?, &mut text)?.status.map_or(0, Status::code))
}
