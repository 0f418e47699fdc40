//! A drop-in for a systemd service.

use std::collections::BTreeSet;

use tb_learn::landlock::{expand, ports};
use tb_policy::{Access, Direction, Rule, constants};

use crate::{Error, Export, Request, Subject};

/// A path as one word of a setting. The `-` lets it be missing.
fn word(path: &str) -> String {
    format!("\"-{}\"", path.replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%"))
}

fn setting<T: AsRef<str>>(name: &str, words: impl IntoIterator<Item = T>) -> String {
    const WORDS_A_LINE: usize = 8;
    let words: Vec<String> = words.into_iter().map(|word| word.as_ref().to_owned()).collect();
    words.chunks(WORDS_A_LINE).map(|line| format!("{name}={}\n", line.join(" "))).collect()
}

fn writable(subject: &mut Subject, request: &Request) -> Result<BTreeSet<String>, Error> {
    let mut words = BTreeSet::new();
    for (pattern, access) in
        expand(&subject.program, request.variables, |secret| (request.look_up)(secret).is_some())?
    {
        let changes = |kinds: &[Access]| kinds.iter().any(|kind| access.contains(kind));
        let Some(mut path) = pattern.fixed_part().literal().filter(|_| {
            changes(&[Access::Write, Access::Create, Access::Remove, Access::Attributes])
        }) else {
            continue;
        };
        if ["/dev", "/proc", "/sys"].iter().any(|kept| path.starts_with(kept)) {
            continue;
        }
        if pattern.literal().is_some() && changes(&[Access::Create, Access::Remove]) {
            path.pop();
        }
        if pattern.tree().and_then(|tree| tree.literal()).or(pattern.literal()).as_ref()
            != Some(&path)
        {
            subject
                .note(format!("all of {} is writable, for the sake of {pattern}", path.display()));
        }
        match path.to_str().filter(|path| !path.contains(char::is_control)) {
            Some(path) => words.extend([word(path)]),
            None => {
                subject.note(format!("{pattern} cannot be written in a unit, and is read-only"))
            }
        }
    }
    Ok(words)
}

pub(crate) fn unit(mut subject: Subject, request: &Request) -> Result<Export, Error> {
    let plan = subject.plan(subject.program.rules());
    let writable = writable(&mut subject, request)?;
    let is_compat = subject.program.syscalls().iter().any(|call| call.is_compat());
    let name = |rule: Rule| rule.call.name_in_own_abi();
    let observed: BTreeSet<String> = plan.observed.iter().copied().map(name).collect();
    let implied: BTreeSet<String> = plan
        .implied
        .iter()
        .map(|&(rule, _)| name(rule))
        .filter(|name| !observed.contains(name))
        .collect();
    let widened: BTreeSet<String> =
        plan.allowed().filter(|(rule, _)| rule.is_narrowed()).map(|(rule, _)| name(rule)).collect();
    subject.note(format!(
        "systemd has no rules on arguments, so these are allowed with any: {}",
        Vec::from_iter(widened).join(" ")
    ));
    subject.note("systemd always allows its @default calls, and every file stays readable and every port open to connect");

    let mut text = subject.heading("#") + "[Service]\nNoNewPrivileges=yes\n";
    text += if is_compat {
        "SystemCallArchitectures=native x86\n"
    } else {
        "SystemCallArchitectures=native\n"
    };
    text += &format!(
        "SystemCallErrorNumber=ENOSYS\n# Observed.\n{}# Implied.\n{}",
        setting("SystemCallFilter", observed),
        setting("SystemCallFilter", implied)
    );

    let sockets = plan.observed.iter().filter(|rule| rule.call.native_name() == "socket");
    let families = sockets.map(|rule| {
        Some(constants::spell(constants::FAMILIES, rule.family()?))
            .filter(|name| name.starts_with("AF_"))
    });
    if let Some(families) = families.collect::<Option<BTreeSet<_>>>() {
        text += &setting(
            "RestrictAddressFamilies",
            if families.is_empty() { ["none".to_owned()].into() } else { families },
        );
    }
    if let Some(ports) = ports(&subject.program, Direction::Bind) {
        text += "SocketBindDeny=tcp\n";
        text.extend(
            ports
                .into_iter()
                .filter(|&port| port != 0)
                .map(|port| format!("SocketBindAllow=tcp:{port}\n")),
        );
    }
    let allows_any = |rules: &[&str]| rules.iter().any(|rule| plan.allows(Rule::spelled(rule)));
    if !allows_any(&["mmap(any_code)", "mprotect(code)", "pkey_mprotect(code)", "shmat"]) {
        text += "MemoryDenyWriteExecute=yes\n";
    }
    if !allows_any(&["clone", "clone3", "unshare", "setns"]) {
        text += "RestrictNamespaces=yes\n";
    }
    text += "ProtectSystem=strict\n";
    text.extend(writable.into_iter().map(|word| format!("ReadWritePaths={word}\n")));
    Ok(subject.finish(text))
}
