//! Code with which a program puts its own seccomp filter on.

use tb_learn::seccomp::Plan;
use tb_policy::{
    Program, Syscall,
    filter::{ALLOW, KILL, Test, fail},
};

use crate::{Export, Language, NO_PATHS, Subject, code::number};

/// A call, tests on it, its verdict, and what to say about it.
type Row = (Syscall, Vec<Test>, u32, String);

fn rows<'a>(
    plan: &Plan,
    refusals: impl Iterator<Item = &'a tb_learn::seccomp::Refusal>,
) -> Vec<Row> {
    let allowed = plan.allowed().map(|(rule, reason)| {
        (
            rule.call,
            rule.tests(),
            ALLOW,
            reason.map_or(rule.to_string(), |reason| format!("{rule}, implied: {reason}")),
        )
    });
    let refused = refusals.map(|refusal| {
        (
            refusal.call,
            refusal.tests.clone(),
            fail(refusal.errno),
            format!("{} fails: {}", refusal.call, refusal.reason),
        )
    });
    allowed.chain(refused).filter(|(call, ..)| !call.is_compat()).collect()
}

fn c(plan: &Plan) -> String {
    let line = |(call, tests, verdict, comment): Row| {
        let action = if verdict == ALLOW {
            "SCMP_ACT_ALLOW".to_owned()
        } else {
            format!("SCMP_ACT_ERRNO({})", verdict & 0xffff)
        };
        let each = tests.iter().map(|test| {
            format!(
                "{{{}, SCMP_CMP_MASKED_EQ, {}, {}}}",
                test.argument,
                number(test.mask),
                number(test.value)
            )
        });
        let list =
            if tests.is_empty() { "{0}".to_owned() } else { each.collect::<Vec<_>>().join(", ") };
        format!(
            "        {{{}, {action}, {}, {{{list}}}}}, // {comment}\n",
            call.number(),
            tests.len()
        )
    };
    let rules: String = rows(plan, plan.separate_refusals()).into_iter().map(line).collect();
    include_str!("templates/seccomp.c").replace("        @RULES@\n", &rules)
}

fn rust(plan: &Plan) -> String {
    let line = |(call, tests, verdict, comment): Row| {
        let action = if verdict == ALLOW {
            "ALLOW".to_owned()
        } else {
            format!("FAIL | {}", verdict & 0xffff)
        };
        let each = tests.iter().map(|test| {
            format!("({}, {}, {})", test.argument, number(test.mask), number(test.value))
        });
        format!(
            "        ({}, &[{}], {action}), // {comment}\n",
            call.number(),
            each.collect::<Vec<_>>().join(", ")
        )
    };
    let rules: String = rows(plan, plan.refusals.iter()).into_iter().map(line).collect();
    include_str!("templates/seccomp.rs.in").replace("        @RULES@\n", &rules)
}

/// `tree` is the program with those that it runs, which inherit the filter.
fn plan(subject: &mut Subject, tree: &Program) -> Plan {
    let own = subject.program.own_rules();
    let runs_others = own.iter().any(|rule| rule.call.native_name().starts_with("execve"));
    if runs_others {
        subject.note("the programs that it runs inherit the filter, so their calls and their loaders' are allowed too");
    }
    let plan = subject.plan(if runs_others { tree.rules() } else { own });
    if plan.observed.iter().any(|rule| rule.call.is_compat()) {
        subject.note("32-bit calls are denied, although the program made some");
    }
    subject.note(NO_PATHS);
    plan
}

/// C for the inside of a function, where no header can be included: the filter, compiled.
pub(crate) fn statements(mut subject: Subject, tree: &Program) -> Export {
    let plan = plan(&mut subject, tree);
    let listed = rows(&plan, std::iter::empty()).into_iter();
    let listed: String = listed.map(|(.., comment)| format!("// Allows {comment}.\n")).collect();
    let mut verdicts = plan.verdicts(KILL);
    verdicts.for_other_abis(KILL);
    let filter = verdicts.compile().0;
    let lines = filter.chunks(4).map(|chunk| {
        let each = chunk
            .iter()
            .map(|it| format!("{{{:#04x}, {}, {}, {}}},", it.code, it.jt, it.jf, number(it.k)));
        format!("        {}\n", each.collect::<Vec<_>>().join(" "))
    });
    let code = include_str!("templates/seccomp-statements.c")
        .replace("        @FILTER@\n", &lines.collect::<String>());
    let text = subject.heading("//") + &listed + &code;
    subject.finish(text)
}

pub(crate) fn code(mut subject: Subject, tree: &Program, language: Language) -> Export {
    let plan = plan(&mut subject, tree);
    let text =
        subject.heading("//") + &if language == Language::C { c(&plan) } else { rust(&plan) };
    subject.finish(text)
}
