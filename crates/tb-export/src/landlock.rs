//! Paths and TCP ports in the TOML of Landlock Config.

use std::collections::{BTreeMap, BTreeSet};

use tb_learn::landlock::{RIGHTS, Scope, expand, ports, rights};
use tb_policy::{Access, Direction};

use crate::{Error, Export, Request, Subject};

fn names(bits: u64) -> toml::Value {
    RIGHTS
        .iter()
        .filter(|(_, bit, _)| bits & bit != 0)
        .map(|(name, ..)| *name)
        .collect::<Vec<_>>()
        .into()
}

pub(crate) fn config(mut subject: Subject, request: &Request) -> Result<Export, Error> {
    let paths =
        expand(&subject.program, request.variables, |secret| (request.look_up)(secret).is_some())?;
    let mut by_rights = BTreeMap::<u64, BTreeSet<String>>::new();
    for (pattern, access) in &paths {
        let tree = pattern.tree();
        let comes_and_goes = tree.is_none()
            && (access.contains(&Access::Create) || access.contains(&Access::Remove));
        let path = tree
            .as_ref()
            .unwrap_or(pattern)
            .literal()
            .filter(|path| !comes_and_goes && !path.starts_with("/proc/self"));
        let scope = match path.as_ref().and_then(request.look_up) {
            _ if tree.is_some() => Scope::Tree,
            Some(true) => Scope::Directory,
            _ if access.contains(&Access::List) => Scope::Directory,
            _ => Scope::File,
        };
        match (
            rights(access, scope),
            path.and_then(|path| path.into_os_string().into_string().ok()),
        ) {
            (0, _) if !comes_and_goes => {}
            // In this format, `$` starts a variable.
            (rights, Some(path)) => {
                by_rights.entry(rights).or_default().insert(path.replace('$', "$$"));
            }
            (_, None) => subject.note(format!(
                "{pattern} is left out: no rule can be bound to it, and only `tb run` can serve it"
            )),
        }
    }

    let directions = [(Direction::Bind, "bind_tcp"), (Direction::Connect, "connect_tcp")];
    let (mut handled, mut port_rules) = (Vec::new(), String::new());
    for (direction, right) in directions {
        let Some(ports) = ports(&subject.program, direction) else {
            subject.note(format!(
                "any TCP port is open to {direction}, as the policy has a `*` for one"
            ));
            continue;
        };
        handled.push(right);
        if !ports.is_empty() {
            port_rules += &format!(
                "\n[[net_port]]\nallowed_access = [\"{right}\"]\nport = {:?}\n",
                Vec::from_iter(ports)
            );
        }
    }
    subject.note("Landlock sees neither syscalls nor hosts, so those are not limited");

    let mut text = subject.heading("#")
        + &format!("abi = 4\n\n[[ruleset]]\nhandled_access_fs = {}\n", names(!0));
    if !handled.is_empty() {
        text += &format!("handled_access_net = {}\n", toml::Value::from(handled));
    }
    for (rights, paths) in by_rights {
        let paths: String = paths
            .into_iter()
            .map(|path| format!("  {},\n", serde_json::Value::from(path)))
            .collect();
        text += &format!(
            "\n[[path_beneath]]\nallowed_access = {}\nparent = [\n{paths}]\n",
            names(rights)
        );
    }
    Ok(subject.finish(text + &port_rules))
}
