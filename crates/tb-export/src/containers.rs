//! Seccomp profiles for OCI runtimes, and for Kubernetes' Security Profiles Operator.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tb_learn::seccomp::Plan;
use tb_policy::{Rule, filter::Test};

use crate::{Export, NO_PATHS, Subject, code::slug};

/// What runc and crun do after they load the filter, whether or not they set no_new_privs first.
const LAUNCHER: &str = "execve close close_range openat(O_RDONLY) openat(O_WRONLY) openat2 read write fstat newfstatat \
    statx fstatfs getdents64 getpid fcntl(F_GETFD) fcntl(F_SETFD) fcntl(F_GETFL) fcntl(F_SETFL) fcntl(F_DUPFD_CLOEXEC) \
    futex nanosleep sched_yield epoll_ctl epoll_pwait tgkill rt_sigreturn mmap(data) madvise";
/// What they do besides when it is off, as it is by default in Docker and Kubernetes.
const PRIVILEGED_LAUNCHER: &str = "capget capset prctl(PR_SET_KEEPCAPS) prctl(PR_CAPBSET_READ) prctl(PR_CAPBSET_DROP) \
    prctl(PR_CAP_AMBIENT) prctl(PR_SET_PDEATHSIG) prctl(PR_GET_PDEATHSIG) setgroups setgid setuid setresgid setresuid chdir \
    getcwd getppid faccessat2 fchown pselect6";

fn arguments(tests: &[Test]) -> Value {
    let each = |test: &Test| json!({ "index": test.argument, "value": test.mask, "valueTwo": test.value, "op": "SCMP_CMP_MASKED_EQ" });
    tests.iter().map(each).collect()
}

fn plan(subject: &mut Subject) -> Plan {
    let plan = subject.plan(subject.program.rules());
    let plan = subject.imply(plan, LAUNCHER, "the container runtime needs it");
    let plan = subject.imply(
        plan,
        PRIVILEGED_LAUNCHER,
        "the container runtime needs it unless noNewPrivileges is set",
    );
    let added =
        plan.implied.iter().filter(|(_, reason)| reason.starts_with("the container")).count();
    subject.note(format!("{added} rules are added for the container runtime, each labelled"));
    subject.note(NO_PATHS);
    plan
}

fn name(rule: Rule) -> String {
    rule.call.name_in_own_abi()
}

/// Each entry of `syscalls`, with what it is for.
fn entries(plan: &Plan) -> Vec<(String, Value)> {
    let (mut whole, mut narrowed) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for (rule, reason) in plan.allowed() {
        let label = reason.map_or("observed".to_owned(), |reason| format!("implied: {reason}"));
        if !rule.is_narrowed() {
            whole.entry((reason.is_some(), label)).or_default().push(name(rule));
        } else if !plan.allows(rule.call.into()) {
            let entry = json!({ "names": [name(rule)], "action": "SCMP_ACT_ALLOW", "args": arguments(&rule.tests()) });
            narrowed.push((format!("{rule}, {label}"), entry));
        }
    }
    let whole = whole
        .into_iter()
        .map(|((_, label), names)| (label, json!({ "names": names, "action": "SCMP_ACT_ALLOW" })));
    whole.chain(narrowed).collect()
}

fn architectures(subject: &mut Subject) -> Value {
    if !subject.program.syscalls().iter().any(|call| call.is_compat()) {
        return json!(["SCMP_ARCH_X86_64"]);
    }
    subject.note("a rule holds for every architecture, so each call is allowed in both its 32-bit and its 64-bit form");
    json!(["SCMP_ARCH_X86_64", "SCMP_ARCH_X86"])
}

pub(crate) fn oci(mut subject: Subject) -> Export {
    let (plan, architectures) = (plan(&mut subject), architectures(&mut subject));
    let labelled = entries(&plan).into_iter().map(|(label, mut entry)| {
        entry["comment"] = label.into();
        entry
    });
    let profile = json!({
        "comment": subject.heading("").lines().map(str::trim).collect::<Vec<_>>().join(" "),
        "defaultAction": "SCMP_ACT_ERRNO",
        "defaultErrnoRet": libc::ENOSYS,
        "architectures": architectures,
        "syscalls": labelled.collect::<Value>(),
    });
    subject.finish(format!("{profile:#}\n"))
}

pub(crate) fn kubernetes(mut subject: Subject) -> Export {
    const LONGEST_NAME: usize = 60;
    let (plan, architectures) = (plan(&mut subject), architectures(&mut subject));
    let mut entries = entries(&plan);
    // The default errno cannot be set here, and libc falls back only from ENOSYS.
    let newer = plan
        .separate_refusals()
        .filter(|refusal| refusal.errno == libc::ENOSYS)
        .map(|refusal| name(refusal.call.into()));
    let refusal = json!({ "names": newer.collect::<Value>(), "action": "SCMP_ACT_ERRNO", "errnoRet": libc::ENOSYS });
    entries.push(("refused so that callers fall back".to_owned(), refusal));

    let mut name = slug(subject.name.file_name(), "-");
    name.truncate(LONGEST_NAME);
    let name = json!(
        Some(name.trim_end_matches('-')).filter(|name| !name.is_empty()).unwrap_or("program")
    );
    let mut text = subject.heading("#");
    text += "apiVersion: security-profiles-operator.x-k8s.io/v1beta1\nkind: SeccompProfile\n";
    text += &format!(
        "metadata:\n  name: {name}\nspec:\n  defaultAction: SCMP_ACT_ERRNO\n  architectures: {architectures}\n  syscalls:\n"
    );
    for (label, entry) in entries {
        text += &format!("    # {label}\n");
        for (index, (key, value)) in entry.as_object().into_iter().flatten().enumerate() {
            text += &format!(
                "    {} {key}: {}\n",
                if index == 0 { '-' } else { ' ' },
                value.to_string().replace(',', ", ").replace("\":", "\": ")
            );
        }
    }
    subject.finish(text)
}
