//! `tb watch` without a screen: a line for each new event.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io::{self, Write},
    mem::{Discriminant, discriminant},
    sync::mpsc::Receiver,
};

use serde_json::json;
use tb_learn::Observation;
use tb_policy::{Gap, Policy, Syscall, text::Printable};
use tb_tui::{Fault, Input, Judge, Model};

use crate::{terminal::joined, why::cause_json};

pub(super) struct Lines {
    pub(super) out: Box<dyn Write + Send>,
    pub(super) is_json: bool,
    pub(super) policy: Option<Policy>,
    pub(super) is_enforced: bool,
}

/// An event's position, its call and whether it is the loader's, with the fault that it was printed
/// with. A violation is printed again when it turns out to have been a kill.
type Judged = HashMap<(u64, Syscall, bool), Option<Discriminant<Fault>>>;

#[derive(Default)]
struct Printed {
    judged: Judged,
    /// Hashes of what lines said. A call that has slept reads the same when it returns.
    said: HashSet<u64>,
    gaps: BTreeSet<Gap>,
}

fn line(observation: &Observation, fault: Option<&Fault>, is_json: bool) -> String {
    let cause = observation.cause();
    if is_json {
        let mut object = cause_json(observation.program, &cause);
        object["violation"] = fault.map(ToString::to_string).into();
        return object.to_string();
    }
    let program = observation.program.file_name();
    let who = format!("{program}[{}]", observation.thread.unwrap_or("loader"));
    let promises = joined(&cause.needs.promises);
    let site = cause.site().map_or(String::new(), |site| format!("  at {site}"));
    let fault = fault.map_or(String::new(), |fault| format!("  VIOLATION ({fault})"));
    Printable(format!("{who:<24} {promises:<9} {}{site}{fault}", cause.call)).to_string()
}

impl Lines {
    fn print_new(
        &mut self,
        model: &Model,
        Printed { judged, said, gaps }: &mut Printed,
    ) -> io::Result<()> {
        let mut observations = model.observations().clone();
        let (census, mut lines) = (observations.census(), Vec::new());
        let judge = Judge::new(self.policy.as_ref(), &census, self.is_enforced);
        observations.each(|it| {
            let key = (it.tally.first, it.operation.call, it.thread.is_none());
            let undeclared = Some(discriminant(&Fault::Undeclared(Vec::new())));
            if judged.get(&key).is_none_or(|before| *before == undeclared) {
                let fault = judge.fault(&it);
                let kind = fault.as_ref().map(discriminant);
                judged.insert(key, kind);
                let words = (it.program, it.thread, it.call(), kind);
                if said.insert(BuildHasherDefault::<DefaultHasher>::new().hash_one(words)) {
                    lines.push(((key.0, key.2), line(&it, fault.as_ref(), self.is_json)));
                }
            }
        });
        lines.sort_by_key(|(order, _)| *order);
        let mut text: String = lines.into_iter().map(|(_, line)| line + "\n").collect();
        for gap in observations.gaps().difference(gaps) {
            text += &match self.is_json {
                true => format!("{}\n", json!({ "incomplete": gap.to_string() })),
                false => format!("the recording is incomplete: {}\n", Printable(gap)),
            };
        }
        gaps.clone_from(observations.gaps());
        self.out.write_all(text.as_bytes()).and_then(|()| self.out.flush())
    }

    /// Prints until the source has ended. Returns whether the recording was complete.
    pub(super) fn run(
        mut self,
        mut model: Model,
        inputs: &Receiver<Input>,
        on_error: impl Fn(),
    ) -> io::Result<bool> {
        let (mut printed, mut result) = (Printed::default(), Ok(()));
        model.run(inputs, |model| {
            if result.is_ok() {
                result = self.print_new(model, &mut printed).inspect_err(|_| on_error());
            }
            None
        });
        result.map(|()| printed.gaps.is_empty())
    }
}
