//! `tb show`.

use std::{
    fmt::Display,
    io::{self, Write},
};

use anyhow::Result;
use tb_learn::{remedy, seccomp::Plan, unveil::unveils};
use tb_policy::{
    PathPattern, Paths, Policy, Program, Promise, Restrictions, Syscall, Thread, text::Printable,
};

use crate::{
    cli::{Mechanism, Show},
    json, store,
    terminal::{BOLD, DIM, WARNING, counted, joined, table, wrapped},
};

pub(crate) fn heading(
    out: &mut dyn Write,
    path: &PathPattern,
    program: &Program,
) -> io::Result<()> {
    let sizes = [
        counted(program.syscalls().len(), "syscall"),
        counted(program.paths.len(), "path"),
        counted(program.descriptors.len(), "descriptor"),
    ];
    let partial = if program.start_up_unseen { ", start-up not seen" } else { "" };
    writeln!(out, "{BOLD}{}{BOLD:#}  {DIM}{}{partial}{DIM:#}", Printable(path), sizes.join(", "))
}

pub(crate) fn promises(thread: &Thread) -> String {
    if thread.threadbox.is_empty() { "(none)".to_owned() } else { joined(&thread.threadbox) }
}

pub(crate) fn pledge_line(out: &mut dyn Write, program: &Program) -> io::Result<()> {
    writeln!(out, "  pledge \"{}\"", joined(&program.pledge))?;
    if let Some(narrowed) = &program.pledge_after_start_up {
        let ends: Vec<&str> = program.start_up_ends.iter().map(String::as_str).collect();
        writeln!(
            out,
            "  pledge \"{}\"  {DIM}{}{DIM:#}",
            joined(narrowed),
            Printable(ends.join(", and "))
        )?;
    }
    if program.beyond_pledge.is_empty() {
        return Ok(());
    }
    writeln!(
        out,
        "  {WARNING}no pledge promise allows:{WARNING:#} {}",
        Printable(joined(&program.beyond_pledge))
    )
}

fn section(out: &mut dyn Write, title: &str) -> io::Result<()> {
    writeln!(out, "\n {BOLD}{title}{BOLD:#}")
}

fn threadbox(out: &mut dyn Write, program: &Program) -> io::Result<()> {
    section(out, "Threadbox")?;
    let rows = program.threads.iter().map(|(name, thread)| {
        let ways_out = Promise::ways_out(&thread.threadbox)
            .map(Promise::word)
            .collect::<Vec<_>>()
            .join(" and ");
        [
            name.clone(),
            promises(thread),
            if ways_out.is_empty() {
                ways_out
            } else {
                format!("(a way out of the sandbox: {ways_out})")
            },
        ]
    });
    table(out, None, rows)?;
    if program.beyond_threadbox.is_empty() {
        return Ok(());
    }
    writeln!(
        out,
        "  {WARNING}no promise allows:{WARNING:#} {}",
        Printable(joined(&program.beyond_threadbox))
    )
}

fn pledge(out: &mut dyn Write, program: &Program) -> io::Result<()> {
    section(out, "pledge and unveil")?;
    pledge_line(out, program)?;
    let list = unveils(program);
    let rows = list
        .entries
        .iter()
        .map(|(path, letters)| ["unveil".to_owned(), letters.clone(), path.to_string()]);
    table(
        out,
        None,
        rows.chain(
            list.left_out
                .iter()
                .map(|path| ["left out".to_owned(), String::new(), path.to_string()]),
        ),
    )
}

fn capsicum(out: &mut dyn Write, program: &Program) -> io::Result<()> {
    section(out, "Capsicum")?;
    let rows = program.descriptors.iter().map(|(name, rights)| {
        [name.clone(), if rights.is_empty() { "(none)".to_owned() } else { joined(rights) }]
    });
    table(out, None, rows)?;
    for point in &program.capsicum.enter {
        writeln!(out, "  cap_enter {}", Printable(point))?;
    }
    table(
        out,
        None,
        program
            .capsicum
            .later
            .iter()
            .map(|later| [format!("later: {later}"), remedy(later).to_owned()]),
    )
}

fn seccomp(out: &mut dyn Write, program: &Program, in_full: bool) -> io::Result<()> {
    section(out, "seccomp")?;
    let observed = program.rules();
    wrapped(out, 2, &observed)?;
    if observed.contains(&Syscall::named("io_uring_setup").into()) {
        writeln!(
            out,
            "  {WARNING}io_uring is allowed, and its work goes round this filter.{WARNING:#}"
        )?;
    }
    if !in_full {
        return Ok(());
    }
    section(out, "implied")?;
    table(
        out,
        None,
        Plan::new(observed)
            .implied
            .into_iter()
            .map(|(call, reason)| [call.to_string(), reason.to_owned()]),
    )?;
    for (name, thread) in &program.threads {
        section(out, &format!("thread {}", Printable(name)))?;
        wrapped(out, 2, &thread.syscalls)?;
    }
    section(out, "loader")?;
    wrapped(out, 2, &program.runtime.syscalls)
}

fn paths(out: &mut dyn Write, title: &str, paths: &Paths) -> io::Result<()> {
    if paths.is_empty() {
        return Ok(());
    }
    section(out, title)?;
    table(out, None, paths.iter().map(|(path, access)| [joined(access), path.to_string()]))
}

fn overview(out: &mut dyn Write, program: &Program) -> io::Result<()> {
    threadbox(out, program)?;
    section(out, "pledge")?;
    pledge_line(out, program)?;
    paths(out, "paths", &program.paths)?;
    if !program.network.is_empty() {
        section(out, "network")?;
        table(out, None, program.network.iter().map(|endpoint| [endpoint.to_string()]))?;
    }
    capsicum(out, program)?;
    seccomp(out, program, false)?;
    paths(out, "paths of the loader and libc", &program.runtime.paths)
}

fn restrictions(out: &mut dyn Write, restrictions: &Restrictions) -> io::Result<()> {
    let Restrictions { deny, log, hide, read_only } = restrictions;
    if *restrictions == Restrictions::default() {
        return Ok(());
    }
    let row = |verb: &str, what: &dyn Display| [verb.to_owned(), what.to_string()];
    let rows = (hide.iter().map(|path| row("hide", path)))
        .chain(read_only.iter().map(|path| row("read-only", path)))
        .chain(deny.iter().map(|(matter, errno)| row("deny", &format!("{matter} ({errno})"))))
        .chain(log.iter().map(|matter| row("log", matter)));
    writeln!(out, "{BOLD}Restrictions{BOLD:#}  {DIM}for every program, ahead of any grant{DIM:#}")?;
    table(out, None, rows)?;
    writeln!(out)
}

fn print(out: &mut dyn Write, policy: &Policy, mechanism: Option<Mechanism>) -> io::Result<()> {
    for reason in &policy.incomplete {
        writeln!(out, "{WARNING}This policy is incomplete:{WARNING:#} {}.\n", Printable(reason))?;
    }
    restrictions(out, &policy.restrictions)?;
    for (index, (path, program)) in policy.programs_in_order().enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        heading(out, path, program)?;
        match mechanism {
            None => overview(out, program),
            Some(Mechanism::Seccomp) => seccomp(out, program, true),
            Some(Mechanism::Pledge) => pledge(out, program),
            Some(Mechanism::Capsicum) => capsicum(out, program),
            Some(Mechanism::Threadbox) => threadbox(out, program),
        }?;
    }
    Ok(())
}

pub(crate) fn run(arguments: &Show) -> Result<()> {
    let (policy, _) = store::read(&arguments.policy.path)?;
    let mut text = Vec::new();
    if arguments.json {
        serde_json::to_writer_pretty(&mut text, &json::Report::of(&policy))?;
        text.push(b'\n');
    } else {
        print(&mut text, &policy, arguments.mechanism)?;
    }
    Ok(anstream::stdout().write_all(&text)?)
}
