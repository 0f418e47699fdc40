//! `tb run`.

mod prompt;

use std::{
    collections::BTreeSet,
    io::Write,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use tb_enforce::{Complaint, Mechanism, Options, Remedy, Reporter, Sandbox, Trail, Violation};
use tb_learn::Observations;
use tb_policy::{PathPattern, Policy, Variables, event::Event, file::key, text::Printable};
use tb_supervisor::{Invoker, Launch, Signals, Status};
use tb_threadbox::notice::Notice;
use tb_trace::Sink;

use self::prompt::Prompt;
use crate::{
    FAILED_AROUND_PROGRAM,
    cli::{DEFAULT_POLICY, Enforcer, Run},
    sources,
    store::{self, Destination},
    terminal::{BOLD, WARNING, counted, joined, say, shown},
};

/// A policy file, for pointing into.
struct Text<'a> {
    path: &'a Path,
    text: &'a str,
    policy: &'a Policy,
    has_explained: bool,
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
    let restrictions = &text.policy.restrictions;
    if !restrictions.hide.is_empty() || !restrictions.read_only.is_empty() {
        say("`hide` and `read_only` were neither applied nor checked");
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

/// The policy with the command line's restrictions, and its text. Those, and asking, need no file.
fn read_policy(arguments: &Run) -> Result<(Policy, String)> {
    let Run { policy, ask, hide, read_only, mechanism, .. } = arguments;
    let only_restricts = policy.path == Path::new(DEFAULT_POLICY)
        && mechanism.is_none()
        && !(hide.is_empty() && read_only.is_empty());
    let is_missing = policy.path.symlink_metadata().is_err();
    let is_blank =
        || is_missing || std::fs::read(&policy.path).is_ok_and(|it| it.trim_ascii().is_empty());
    let (mut policy, text) = match (only_restricts && is_missing) || (*ask && is_blank()) {
        true => <_>::default(),
        false => store::read_usable(&policy.path, true)?,
    };
    let restrictions = &mut policy.restrictions;
    for (option, paths, entries) in [
        ("--hide", hide, &mut restrictions.hide),
        ("--read-only", read_only, &mut restrictions.read_only),
    ] {
        for path in paths {
            // A misspelt path would leave the real one open.
            let real = path.canonicalize().with_context(|| format!("{option} {}", shown(path)))?;
            // The links on the way are to be kept too, and a pattern cannot hold `..`.
            let typed: PathBuf = std::path::absolute(path)?.components().collect();
            let goes_up = typed.components().any(|part| part == Component::ParentDir);
            entries.insert(Variables::default().generalise(if goes_up { &real } else { &typed }));
        }
    }
    Ok((policy, text))
}

/// The audit trail, if the policy has `log` rules: `chosen`, or else a file beside the policy's.
pub(crate) fn open_trail(
    policy: &Policy,
    path: &Path,
    chosen: Option<&Path>,
) -> Result<Option<Trail>> {
    if policy.restrictions.log.is_empty() {
        ensure!(
            chosen.is_none(),
            "--audit has nothing to write; add a rule such as  log = [\"execve\"]  to {}",
            shown(path)
        );
        return Ok(None);
    }
    let file = chosen.map_or_else(|| path.with_extension("audit.jsonl"), Path::to_owned);
    let remedy =
        || format!("cannot write the audit trail {}; name another with --audit", shown(&file));
    Trail::open(&file).map(Some).with_context(remedy)
}

pub(crate) fn run(arguments: Run) -> Result<u8> {
    let (policy, text) = read_policy(&arguments)?;
    let path = &arguments.policy.path;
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
    let mut text = Text { path, text: &text, policy: &policy, has_explained: false };
    if arguments.complain {
        let sandbox = Sandbox::new(&policy, mechanism, &launch, Options::default())?;
        return complain(&sandbox, launch, &text);
    }
    // Enforcing needs no root, and tb acts on files only as the program's own user.
    launch.become_user()?;
    let launch = Launch { invoker: launch.invoker.map(Invoker::assumed), ..launch };
    let destination = arguments.ask.then(|| Destination::new(path, None)).transpose()?;
    let prompt = destination.map(Prompt::new).map(Arc::new);
    let options = Options {
        asker: prompt.clone().map(|prompt| prompt as _),
        trail: open_trail(&policy, path, arguments.audit.as_deref())?,
        protected: arguments.ask.then(|| path.clone()).into_iter().collect(),
    };
    let sandbox = Sandbox::new(&policy, mechanism, &launch, options)?;
    let ending = sandbox.run(&launch, &Signals::hold()?, &mut text, None);
    prompt.iter().for_each(|prompt| prompt.close());
    let status = ending?.status;
    let is_filtered = status == Some(Status::Killed(Signal::SIGSYS as u8));
    if is_filtered && !text.has_explained && !arguments.ask {
        say(format_args!(
            "{WARNING}violation:{WARNING:#} a seccomp filter killed the program; inside another sandbox \
             tb cannot name the call, so try the command outside"
        ));
    }
    Ok(status.map_or(0, Status::code))
}
