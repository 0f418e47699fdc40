//! Calls that a good run may not show, and that a correct run can need.

use std::collections::BTreeSet;

use tb_policy::Syscall;

/// The calls, the calls of which one must have been seen (if any), and the reason.
const IMPLIED: &[(&str, &str, &str)] = &[
    ("exit exit_group", "", "any thread or process may end"),
    ("restart_syscall", "", "the kernel makes it when a sleep is stopped and resumed"),
    ("rt_sigreturn", "rt_sigaction", "a signal handler ends with it"),
    ("clock_gettime gettimeofday", "", "the vDSO falls back to it on some hosts"),
];

/// What a program that was `seen` to make these calls needs besides, each with its reason.
pub fn implied_by(seen: &BTreeSet<Syscall>) -> Vec<(Syscall, &'static str)> {
    let calls = |names: &'static str| names.split_whitespace().map(Syscall::named);
    let applies = |(_, after, _): &&(_, &'static str, _)| {
        after.is_empty() || calls(after).any(|call| seen.contains(&call))
    };
    let each = IMPLIED
        .iter()
        .filter(applies)
        .flat_map(|&(names, _, reason)| calls(names).map(move |call| (call, reason)));
    let mut implied: Vec<_> = each.filter(|(call, _)| !seen.contains(call)).collect();
    implied.sort_unstable();
    implied
}
