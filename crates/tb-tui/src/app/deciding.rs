//! What allowing a violation adds to the policy.

use tb_learn::Lack;
use tb_policy::{PathPattern, Policy, Program};

use super::App;
use crate::{Fault, Snapshot, decisions::Decision, model::Command, snapshot::Violation};

fn addition(program: &PathPattern, grant: Program) -> Policy {
    Policy { programs: [(program.clone(), grant)].into(), ..Policy::default() }
}

impl App {
    /// The violation that a decision is about, or what to say if there is none.
    fn violation(&self) -> Result<&Violation, String> {
        let violations = self.violations();
        violations.get(self.violation_index(&violations)).copied().ok_or_else(|| {
            match self.snapshot.has_policy {
                true => "There is no violation".to_owned(),
                false => "There is no policy yet; s saves the one so far".to_owned(),
            }
        })
    }

    pub(super) fn allowance(&self) -> Result<Decision, String> {
        let Violation { row: (program, thread), fault, cause, grant, .. } = self.violation()?;
        let words = match (fault, thread) {
            (Fault::NewProgram, _) => format!("Allowed all that {program} has done"),
            (Fault::RuledOut(key), _) => {
                return Err(format!(
                    "That wins over any grant; edit {key} in {}",
                    self.policy_name
                ));
            }
            (Fault::Lacks(_), Some(thread)) => format!("Allowed {} for {thread}", cause.call),
            (Fault::Lacks(_), None) => format!("Allowed {} for the loader", cause.call),
            _ if !self.snapshot.has_policy => {
                return Err(
                    "The program declares that itself; change its permissions call".to_owned()
                );
            }
            _ => format!(
                "Allowed {} in the policy; the program's own permissions call must change too",
                cause.call
            ),
        };
        Ok(Decision { words, addition: addition(program, grant.clone()) })
    }

    pub(super) fn allowance_of_all(&self) -> Result<Decision, String> {
        self.violation()?;
        let Snapshot { learned, violations, .. } = &*self.snapshot;
        let mut all = Policy { programs: learned.programs.clone(), ..Policy::default() };
        violations.iter().for_each(|it| all.extend(addition(&it.row.0, it.grant.clone())));
        Ok(Decision { words: "Allowed all that has been done so far".to_owned(), addition: all })
    }

    pub(super) fn widenings(&self) -> Result<Vec<Decision>, String> {
        let Violation { row: (program, _), fault, grant, .. } = self.violation()?;
        let lacks = if let Fault::Lacks(lacks) = fault { &lacks[..] } else { &[] };
        let needs: Vec<_> = lacks
            .iter()
            .filter_map(|it| if let Lack::Path(need) = it { Some(need) } else { None })
            .collect();
        let first = needs.first().ok_or("This violation is not about a path")?;
        let access: Vec<_> =
            needs.iter().filter(|it| it.entry == first.entry).map(|it| it.access).collect();
        let kinds = access.iter().map(|kind| kind.word()).collect::<Vec<_>>().join(" ");
        let widen = |tree: PathPattern| {
            let mut grant = grant.clone();
            grant.paths.remove(&first.entry);
            grant.paths.entry(tree.clone()).or_default().extend(&access);
            Decision {
                words: format!("Allowed {kinds} {tree}"),
                addition: addition(program, grant),
            }
        };
        let choices: Vec<_> =
            self.snapshot.variables.trees_around(&first.entry).into_iter().map(widen).collect();
        let none =
            || format!("Every directory around {} holds secrets; a allows it alone", first.entry);
        if choices.is_empty() { Err(none()) } else { Ok(choices) }
    }

    pub(super) fn decide(&mut self, decision: Result<Decision, String>) {
        match decision {
            Ok(decision) => {
                self.send(Command::Decide(decision.into()));
                self.last_decision = self.commands_sent;
            }
            Err(why) => self.message = Some(Err(why)),
        }
    }
}
