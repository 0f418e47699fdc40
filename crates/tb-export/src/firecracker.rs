//! One filter for each thread, in the JSON of Firecracker's seccompiler.

use serde_json::{Map, Value, json};
use tb_learn::seccomp::Plan;
use tb_policy::{Rule, filter::Test};

use crate::{Export, NO_PATHS, Subject};

fn entry(rule: Rule, comment: Option<&str>) -> Value {
    let argument = |test: &Test| {
        let operator =
            if test.mask == !0 { json!("eq") } else { json!({ "masked_eq": test.mask }) };
        json!({ "index": test.argument, "type": "dword", "op": operator, "val": test.value })
    };
    let mut entry = json!({ "syscall": rule.call.to_string() });
    if rule.is_narrowed() {
        entry["args"] = rule.tests().iter().map(argument).collect();
    }
    let comment = [
        rule.is_narrowed().then(|| rule.to_string()),
        comment.map(|reason| format!("implied: {reason}")),
    ];
    if comment.iter().any(Option::is_some) {
        entry["comment"] = comment.into_iter().flatten().collect::<Vec<_>>().join(", ").into();
    }
    entry
}

pub(crate) fn filters(mut subject: Subject) -> Export {
    const CLONE3: &str = "wider than the policy: this format cannot give clone3 ENOSYS, and no filter can see its flags";
    let mut filters = Map::new();
    for (name, thread) in subject.program.threads.clone() {
        let mut plan = subject.without_denied(Plan::for_thread(&subject.program, &name));
        if thread
            .syscalls
            .iter()
            .any(|rule| rule.call.native_name() == "clone3" && subject.is_open(rule.call.into()))
        {
            plan.imply("clone3", CLONE3);
            subject.note(format!("thread {name} may call clone3 with any flags, and the threads that it starts inherit its filter"));
        }
        let is_expressible =
            |rule: &Rule| !rule.call.is_compat() && !rule.call.native_name().is_empty();
        let (rules, others): (Vec<_>, Vec<_>) =
            plan.allowed().partition(|(rule, _)| is_expressible(rule));
        others.into_iter().for_each(|(rule, _)| {
            subject.note(format!("{rule} cannot be written in this format, and is denied"))
        });
        // A call may not be listed both whole and with arguments.
        let rules = rules
            .into_iter()
            .filter(|(rule, _)| !rule.is_narrowed() || !plan.allows(rule.call.into()));
        let filter: Value = rules.map(|(rule, reason)| entry(rule, reason)).collect();
        filters.insert(
            name,
            json!({ "default_action": "trap", "filter_action": "allow", "filter": filter }),
        );
    }
    subject.note("a newer call that libc tries first is trapped like any other, where tb would give it ENOSYS");
    subject.note(NO_PATHS);
    subject.finish(format!("{:#}\n", Value::from(filters)))
}
