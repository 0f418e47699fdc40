//! `tb why`.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    io::{self, Write},
    net::IpAddr,
    path::Path,
};

use anyhow::{Context, Result, anyhow};
use serde_json::json;
use tb_learn::seccomp::Plan;
use tb_policy::{
    Access, PathPattern, Pledge, Policy, Promise, Right, Rule, Variables,
    evidence::{Cause, Evidence, Frame},
    grant::Grant,
    text::Printable,
};
use tb_supervisor::Invoker;

use crate::{
    cli::Why,
    store,
    terminal::{BOLD, DIM, counted, shown},
};

/// How many of a thread's causes are printed without `--all`.
const SHOWN: usize = 6;

/// One meaning of the user's word.
enum Subject {
    Promise(Promise),
    Pledge(Pledge),
    Call(Rule),
    Right(Right),
    Access(Access),
    /// A file, or a directory with all that is beneath it.
    Path(PathPattern),
    /// A part of an endpoint.
    Address(String),
}

/// A file as a policy would spell it. It need not exist any more.
fn spelled(word: &OsStr, variables: &Variables) -> Option<PathPattern> {
    let text = word.to_string_lossy();
    if text.starts_with('$') || text.contains('*') {
        return text.parse().ok();
    }
    let path = std::path::absolute(word).ok()?;
    let in_real_directory = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    let is_per_process = path.starts_with("/proc");
    let real = path.canonicalize().ok().or_else(in_real_directory).filter(|_| !is_per_process);
    Some(variables.generalise(&real.unwrap_or(path)))
}

fn subjects(word: &OsStr, variables: &Variables) -> Vec<Subject> {
    let text = word.to_string_lossy();
    // `rpath` is a promise of both, and pledge's adds nothing to Threadbox's.
    let promise = text.parse().map(Subject::Promise).ok().filter(|_| text != "unix");
    let named = [
        promise.or_else(|| text.parse().map(Subject::Pledge).ok()),
        text.parse().map(Subject::Call).ok(),
        text.parse().map(Subject::Right).ok(),
    ];
    let mut subjects: Vec<_> = named.into_iter().flatten().collect();
    subjects.extend(text.parse().map(Subject::Access).ok().filter(|_| subjects.is_empty()));
    if subjects.is_empty() {
        let is_address = text.parse::<IpAddr>().is_ok()
            || text.rsplit(':').next().is_some_and(|port| port.parse::<u16>().is_ok());
        let may_be_file = !is_address || text.contains('/') || Path::new(word).exists();
        subjects.extend(spelled(word, variables).filter(|_| may_be_file).map(Subject::Path));
        subjects.push(Subject::Address(text.into_owned()));
    }
    subjects
}

fn overlap(asked: &PathPattern, used: &PathPattern) -> bool {
    let beneath = format!("{}/*", asked.as_str().trim_end_matches('/'));
    asked.covers(used)
        || used.covers(asked)
        || PathPattern::spelling_covers(&beneath, used.as_str())
}

fn has_part(text: &str, part: &str) -> bool {
    let place = text.rsplit(' ').next().unwrap_or(text);
    let (host, port) = place.rsplit_once(':').unwrap_or((place, ""));
    [text, place, host, port].contains(&part) || part.strip_prefix(':') == Some(port)
}

impl Subject {
    fn is_caused_by(&self, Cause { needs, call, .. }: &Cause) -> bool {
        match self {
            Self::Promise(promise) => needs.promises.contains(promise),
            Self::Pledge(promise) => needs.pledges.contains(promise),
            Self::Call(rule) => needs.rule.is_some_and(|own| rule.covers(own)),
            Self::Right(right) => needs.rights.values().any(|rights| rights.contains(right)),
            Self::Access(access) => needs.paths.iter().any(|own| own.access == *access),
            Self::Path(path) => {
                needs.paths.iter().any(|own| overlap(path, &own.path) || own.entry == *path)
            }
            Self::Address(part) => needs.endpoint.as_ref().is_some_and(|own| {
                has_part(&own.to_string(), part) || call.split(' ').any(|word| has_part(word, part))
            }),
        }
    }

    fn is_granted_by(&self, grant: Grant) -> bool {
        match (self, grant) {
            (Self::Promise(asked), Grant::Promise(_, promise)) => *asked == promise,
            (Self::Pledge(asked), Grant::Pledge(promise)) => *asked == promise,
            (Self::Call(asked), Grant::Syscall(_, rule) | Grant::RuntimeSyscall(rule)) => {
                asked.covers(rule) || rule.covers(*asked)
            }
            (Self::Right(asked), Grant::Right(_, right)) => *asked == right,
            (Self::Path(asked), Grant::Path(path, _) | Grant::RuntimePath(path, _)) => {
                overlap(asked, path)
            }
            (Self::Access(asked), _) => grant.file().is_some_and(|(_, access)| *asked == access),
            (Self::Address(part), Grant::Network(endpoint)) => {
                has_part(&endpoint.to_string(), part)
            }
            _ => false,
        }
    }
}

/// Causes that have one site, or none and one call's name, are one entry.
struct Entry<'a> {
    first: &'a Cause,
    others: usize,
    count: u64,
}

fn entries<'a>(causes: impl Iterator<Item = &'a Cause>, is_folded: bool) -> Vec<Entry<'a>> {
    let mut entries = indexmap::IndexMap::<_, Entry>::new();
    for (index, cause) in causes.enumerate() {
        let key = (
            cause.site(),
            cause.needs.rule.map(|rule| rule.call),
            if is_folded { 0 } else { index },
        );
        let entry = entries.entry(key).and_modify(|entry| entry.others += 1);
        entry.or_insert(Entry { first: cause, others: 0, count: 0 }).count += cause.count;
    }
    entries.into_values().collect()
}

fn print_thread(out: &mut dyn Write, causes: &[&Cause], all: bool) -> io::Result<()> {
    match &causes[0].thread {
        Some(name) => writeln!(out, "  thread {BOLD}{}{BOLD:#}", Printable(name))?,
        None => writeln!(out, "  the loader")?,
    }
    let entries = entries(causes.iter().copied(), !all);
    for Entry { first, others, count } in entries.iter().take(if all { usize::MAX } else { SHOWN })
    {
        let alike = if *others > 0 { format!("  and {others} like it") } else { String::new() };
        let count = counted(*count as usize, "call");
        writeln!(out, "    {}{DIM}{alike}  ({count}){DIM:#}", Printable(&first.call))?;
        let Some(site) = first.site() else { continue };
        writeln!(out, "      at {BOLD}{}{BOLD:#}", Printable(site))?;
        let frames = first.stack.iter().flat_map(|stack| stack.0.iter());
        for caller in
            frames.skip_while(|frame| *frame != site).skip(1).filter(|it| all && it.is_own)
        {
            writeln!(out, "      {DIM}from {}{DIM:#}", Printable(caller))?;
        }
    }
    match entries.len().saturating_sub(SHOWN) {
        more if more > 0 && !all => {
            writeln!(out, "    {DIM}and {more} more; --all lists them{DIM:#}")
        }
        _ => Ok(()),
    }
}

/// What the policy says of something that no kept cause explains.
fn unexplained(policy: &Policy, evidence: &Evidence, subjects: &[Subject]) -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    for (path, program) in &policy.programs {
        let granted =
            program.grants().filter(|&grant| subjects.iter().any(|it| it.is_granted_by(grant)));
        let causes = evidence.0.get(path).map_or(&[][..], Vec::as_slice);
        lines.extend(granted.map(|grant| match causes.iter().find(|it| it.explains(grant)) {
            Some(cause) => format!("{path} has {grant}, but for {}", cause.call),
            None => format!("{path} has {grant}, and no cause of that is kept"),
        }));
        for (rule, reason) in Plan::new(program.rules()).implied {
            let is_asked =
                |subject: &Subject| matches!(subject, Subject::Call(asked) if asked.covers(rule));
            lines.extend(
                subjects.iter().any(is_asked).then(|| format!("{rule} is implied: {reason}")),
            );
        }
    }
    lines
}

fn frame_json(frame: &Frame) -> serde_json::Value {
    let (file, line) = frame.source.as_ref().map(|it| (&it.file, it.line)).unzip();
    let Frame { module, offset, function, .. } = frame;
    json!({ "file": file, "line": line, "function": function, "module": module, "offset": offset })
}

pub(crate) fn cause_json(program: &PathPattern, cause: &Cause) -> serde_json::Value {
    let stack = cause.stack.iter().flat_map(|stack| stack.0.iter());
    json!({
        "program": program,
        "thread": cause.thread,
        "call": cause.call,
        "count": cause.count,
        "syscall": cause.needs.rule.map(|rule| rule.call),
        "promises": cause.needs.promises,
        "site": cause.site().map(frame_json),
        "stack": stack.map(frame_json).collect::<Vec<_>>(),
    })
}

/// A word that is nothing that tb knows, and names no file, is more likely misspelt.
fn misspelling(word: &OsStr) -> Option<anyhow::Error> {
    let text = word.to_str().filter(|_| !Path::new(word).exists())?;
    let is_word = text.bytes().all(|byte| byte.is_ascii_alphabetic() || b"_(), ".contains(&byte));
    let errors = [
        text.parse::<Promise>().err()?,
        text.parse::<Pledge>().err()?,
        text.parse::<Rule>().err()?,
    ];
    let near = errors.into_iter().find(|error| error.to_string().contains("did you mean"));
    let unknown =
        || anyhow!("`{}` is no promise, syscall, right, file or address", Printable(text));
    (is_word && text.parse::<Right>().is_err() && text.parse::<Access>().is_err())
        .then(|| near.map_or_else(unknown, Into::into))
}

pub(crate) fn run(Why { policy, what, all, json }: &Why) -> Result<()> {
    let (path, (policy, _)) = (&policy.path, store::read(&policy.path)?);
    let evidence = store::read_evidence(path)?.with_context(|| {
        let missing = store::evidence_path(path);
        format!("there is no evidence at {}; `tb learn -- COMMAND` writes it", shown(&missing))
    })?;
    let subjects = subjects(what, &Invoker::variables(Invoker::find()?.as_ref()));
    let mut programs: Vec<(_, Vec<&Cause>)> = Vec::new();
    for (program, causes) in &evidence.0 {
        let is_asked = |cause: &&Cause| subjects.iter().any(|subject| subject.is_caused_by(cause));
        let mut causes: Vec<_> = causes.iter().filter(is_asked).collect();
        causes.sort_by_key(|cause| (cause.thread.is_none(), &cause.thread));
        programs.extend((!causes.is_empty()).then_some((program, causes)));
    }
    programs.sort_by_key(|(program, _)| !policy.launched.contains(*program));
    if let Some(error) = misspelling(what).filter(|_| programs.is_empty()) {
        return Err(error);
    }

    let mut text = Vec::new();
    if *json {
        let each = programs
            .iter()
            .flat_map(|(it, causes)| causes.iter().map(|cause| cause_json(it, cause)));
        writeln!(text, "{:#}", json!({ "version": 1, "causes": each.collect::<Vec<_>>() }))?;
    } else if programs.is_empty() {
        let lines = unexplained(&policy, &evidence, &subjects);
        lines.iter().try_for_each(|line| writeln!(text, "{}.", Printable(line)))?;
        if lines.is_empty() {
            writeln!(text, "Nothing in {} needed {}.", shown(path), Printable(what.display()))?;
        }
    } else {
        for (program, causes) in &programs {
            writeln!(text, "{BOLD}{}{BOLD:#}", Printable(program))?;
            for of_thread in causes.chunk_by(|one, other| one.thread == other.thread) {
                print_thread(&mut text, of_thread, *all)?;
            }
        }
    }
    Ok(anstream::stdout().write_all(&text)?)
}
