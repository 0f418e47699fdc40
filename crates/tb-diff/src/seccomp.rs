//! Comparing with a seccomp profile, which knows only syscalls and holds for a whole tree.

use std::collections::{BTreeMap, BTreeSet};

use tb_learn::seccomp::Plan;
use tb_policy::{Limits, Policy, Rule, Syscall, grant::Grant};

use crate::{
    Change, Error, Kind, Mechanism, Options, Profile, Side,
    arguments::{Arguments, Pattern},
    finding::Draft,
    hazard,
};

fn covers(call: Syscall, held: &Arguments, wanted: &Arguments) -> Result<bool, Error> {
    held.covers(wanted).map_err(|_| Error::Tangled(call))
}

fn allows(profile: &Profile, rule: Rule) -> Result<bool, Error> {
    let wanted = Arguments::any_of([Pattern::needed_for(rule)]);
    let stand_in = tb_learn::seccomp::stand_in(rule);
    Ok(match stand_in.filter(|_| profile.hides(rule.call)) {
        Some(older) => allows(profile, older)?,
        None => covers(rule.call, &profile.arguments(rule.call, true), &wanted)?,
    })
}

/// What `policy` lists and `profile` does not allow.
fn beyond_profile<'a>(
    profile: &Profile,
    policy: &'a Policy,
    change: Change,
) -> Result<Vec<Draft<'a>>, Error> {
    let (limits, mut drafts) = (Limits::new(&policy.restrictions), Vec::new());
    for (path, program) in policy.programs_in_order() {
        for grant in program.grants().filter(|&grant| limits.against(grant).is_none()) {
            if let Grant::Syscall(_, rule) | Grant::RuntimeSyscall(rule) = grant
                && !allows(profile, rule)?
            {
                drafts.push(Draft::of(change, path, grant));
            }
        }
    }
    Ok(drafts)
}

/// What a filter for the whole tree allows.
fn arguments_by_call(policy: &Policy, change: Change) -> BTreeMap<Syscall, Arguments> {
    let rules: BTreeSet<Rule> = policy.programs.values().flat_map(|it| it.rules()).collect();
    let mut all = BTreeMap::<_, Arguments>::new();
    // No profile should be told to drop a `clone3` that the program makes.
    let clone3 = Syscall::named("clone3");
    let kept = change == Change::Shrank && rules.iter().any(|rule| rule.call == clone3);
    let plan = Plan::new(rules);
    for rule in plan.allowed().map(|(rule, _)| rule).chain(kept.then(|| clone3.into())) {
        all.entry(rule.call).or_default().allowed.push(Pattern::allowed_by(rule));
    }
    for rule in Limits::new(&policy.restrictions).calls {
        all.entry(rule.call).or_default().denied.push(Pattern::allowed_by(rule));
    }
    all
}

/// What `profile` may allow and `held` does not.
fn beyond_side<'a>(held: Side, profile: &Profile, change: Change) -> Result<Vec<Draft<'a>>, Error> {
    let mut listed = match held {
        Side::Policy(policy) => arguments_by_call(policy, change),
        Side::Profile(other) => Syscall::all().map(|it| (it, other.arguments(it, false))).collect(),
    };
    let (mut drafts, mut reported) = (Vec::new(), BTreeSet::new());
    for call in Syscall::all().collect::<BTreeSet<_>>() {
        let (held, wanted) =
            (listed.remove(&call).unwrap_or_default(), profile.arguments(call, false));
        // One line of a profile holds for both forms of a call.
        let name = call.name_in_own_abi();
        if !covers(call, &held, &wanted)? && reported.insert(name) {
            let is_new = covers(call, &Arguments::default(), &held)?;
            let what =
                format!("syscall {call}{}", if is_new { "" } else { " with other arguments" });
            let draft = Draft::new(change, Kind::Syscall, None, what);
            drafts.push(draft.with_hazard(hazard::of_rule(call.into())));
        }
    }
    Ok(drafts)
}

/// One side or both is a profile.
pub(crate) fn drafts<'a>(
    old: Side<'a>,
    new: Side<'a>,
    options: Options,
) -> Result<Vec<Draft<'a>>, Error> {
    if let Some(other) = options.mechanism.filter(|&it| it != Mechanism::Seccomp) {
        return Err(Error::NotInProfile(other));
    }
    if matches!(new, Side::Policy(policy) if policy.only_restricts()) {
        return Ok(vec![crate::restrictions::everything_else()]);
    }
    let mut drafts = Vec::new();
    for (held, wanted, change) in [(old, new, Change::Grew), (new, old, Change::Shrank)] {
        drafts.extend(match (held, wanted) {
            (_, Side::Profile(profile)) => beyond_side(held, profile, change)?,
            (Side::Profile(profile), Side::Policy(policy)) => {
                beyond_profile(profile, policy, change)?
            }
            (Side::Policy(_), Side::Policy(_)) => unreachable!("they are compared in full"),
        });
    }
    Ok(drafts)
}
