//! `tb merge`.

use anyhow::Result;
use tb_policy::Policy;
use tb_supervisor::Invoker;

use crate::{
    cli::Merge,
    store::{self, Destination},
    terminal::{counted, say, shown},
};

pub(crate) fn run(arguments: &Merge) -> Result<()> {
    let destination = Destination::new(&arguments.output.path, Invoker::find()?.as_ref())?;
    let _lock = destination.lock();
    let existing = destination.read()?;
    let (mut union, mut texts) = (Policy::default(), vec![existing.text]);
    for input in &arguments.inputs {
        let (policy, text) = store::read(input)?;
        if !policy.is_complete() {
            say(format_args!("{} is incomplete, and so the union is too", shown(input)));
        }
        union.merge(policy);
        texts.push(text);
    }
    // The output is part of the union, so that nothing in it is lost.
    union.merge(existing.policy.unwrap_or_default());
    destination.write(&union, &texts)?;
    say(format_args!(
        "wrote {} with {}",
        shown(&destination.name),
        counted(union.programs.len(), "program")
    ));
    Ok(())
}
