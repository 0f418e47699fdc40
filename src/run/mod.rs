//! `tb run`.

mod advice;
mod prompt;

use std::{
    io::Write,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use tb_enforce::{Asker, Mechanism, Options, Sandbox, Trail, Witness};
use tb_policy::{Matter, PathPattern, Policy, Restrictions, Variables, text::Printable};
use tb_supervisor::{Ending, Invoker, Launch, Signals, Status};

pub(crate) use self::prompt::keep;
use self::{advice::Text, prompt::Prompt};
use crate::{
    FAILED_AROUND_PROGRAM,
    cli::{DEFAULT_POLICY, Enforcer, Recording, Run},
    collector::Collector,
    learn::allows_io_uring,
    sources,
    store::{self, Destination},
    terminal::{WARNING, counted, say, shown},
};

fn complain(enforcement: &Enforcement) -> Result<u8> {
    let (Enforcement { policy, launch, .. }, text) = (enforcement, enforcement.text());
    let sandbox = Sandbox::new(policy, enforcement.mechanism(), launch, Options::default())?;
    let (complainer, mut collector) = (sandbox.complainer()?, Collector::new(None, None)?);
    let recording = Recording { allow_io_uring: allows_io_uring(policy), ..Recording::quiet() };
    let ending = sources::launch(launch, &recording, &mut collector)?;
    let (mut observations, _) = collector.finish();
    let complaints = complainer(&mut observations);
    match complaints.len() {
        0 => say("nothing would have been refused"),
        count => say(format_args!("{} would have been refused:", counted(count, "thing"))),
    }
    for complaint in &complaints {
        let _ = writeln!(anstream::stderr(), "{}", text.explain(complaint));
    }
    let restrictions = &text.policy.restrictions;
    if !restrictions.hide.is_empty() || !restrictions.read_only.is_empty() {
        say("`hide` and `read_only` were neither applied nor checked");
    }
    observations.gaps().iter().for_each(|gap| {
        say(format_args!("{WARNING}this list is incomplete:{WARNING:#} {}", Printable(gap)))
    });
    Ok(if observations.gaps().is_empty() {
        ending.status.map_or(0, Status::code)
    } else {
        FAILED_AROUND_PROGRAM
    })
}

/// A shell's wildcard stands for itself here, and so would leave open what it was meant to cover.
fn refuse_other_wildcards(
    Restrictions { deny, log, hide, read_only }: &Restrictions,
) -> Result<()> {
    let variables = Invoker::variables(Invoker::find()?.as_ref());
    let of_rules = deny.keys().chain(log).filter_map(|matter| match matter {
        Matter::Path(_, path) => Some(path),
        _ => None,
    });
    for path in of_rules.chain(hide).chain(read_only) {
        let is_there = || {
            let named = variables.expand(&path.tree().unwrap_or(path.clone()));
            named.is_some_and(|it| {
                tb_enforce::matches(&it).iter().any(|file| file.symlink_metadata().is_ok())
            })
        };
        let has_wildcard =
            |name: &str| name != PathPattern::RANDOM_NAME && name.contains(['?', '[', '{']);
        ensure!(
            !path.as_str().split('/').any(has_wildcard) || is_there(),
            "the restriction on {} names no file, and the only wildcard is `*`; use that, or list each path",
            Printable(path)
        );
    }
    Ok(())
}

/// The policy with the command line's restrictions, and its text. Those, and asking, need no file.
fn read_policy(arguments: &Run) -> Result<(Policy, String)> {
    let Run { policy, ask, hide, read_only, mechanism, .. } = arguments;
    let only_restricts = policy.path == Path::new(DEFAULT_POLICY)
        && mechanism.is_none()
        && !(hide.is_empty() && read_only.is_empty());
    let is_missing = policy.path.symlink_metadata().is_err();
    let is_blank =
        || is_missing || std::fs::read(&policy.path).is_ok_and(|it| it.trim_ascii().is_empty());
    let (mut policy, text) = match (only_restricts && is_missing) || (*ask && is_blank()) {
        true => <_>::default(),
        false => store::read_usable(&policy.path, true)?,
    };
    refuse_other_wildcards(&policy.restrictions)?;
    let restrictions = &mut policy.restrictions;
    for (option, paths, entries) in [
        ("--hide", hide, &mut restrictions.hide),
        ("--read-only", read_only, &mut restrictions.read_only),
    ] {
        for path in paths {
            // A misspelt path would leave the real one open.
            let real = path.canonicalize().with_context(|| format!("{option} {}", shown(path)))?;
            // The links on the way are to be kept too, and a pattern cannot hold `..`.
            let typed: PathBuf = std::path::absolute(path)?.components().collect();
            let goes_up = typed.components().any(|part| part == Component::ParentDir);
            entries.insert(Variables::default().generalise(if goes_up { &real } else { &typed }));
        }
    }
    Ok((policy, text))
}

/// The audit trail, if the policy has `log` rules: `chosen`, or else a file beside the policy's.
fn open_trail(policy: &Policy, path: &Path, chosen: Option<&Path>) -> Result<Option<Trail>> {
    if policy.restrictions.log.is_empty() {
        ensure!(
            chosen.is_none(),
            "--audit has nothing to write; add a rule such as  log = [\"execve\"]  to {}",
            shown(path)
        );
        return Ok(None);
    }
    let file = chosen.map_or_else(|| path.with_extension("audit.jsonl"), Path::to_owned);
    let remedy =
        || format!("cannot write the audit trail {}; name another with --audit", shown(&file));
    Trail::open(&file).map(Some).with_context(remedy)
}

/// A policy that has been read, and the command to run under it.
pub(crate) struct Enforcement {
    arguments: Run,
    policy: Policy,
    text: String,
    pub(crate) launch: Launch,
}

impl Enforcement {
    pub(crate) fn new(arguments: Run) -> Result<Self> {
        let (policy, text) = read_policy(&arguments)?;
        let invoker = Invoker::find()?.filter(|_| !arguments.as_root);
        let launch = Launch { command: arguments.command.clone(), invoker };
        Ok(Self { arguments, policy, text, launch })
    }

    fn mechanism(&self) -> Mechanism {
        match self.arguments.mechanism {
            None => Mechanism::SeccompAndLandlock,
            Some(Enforcer::Seccomp) => Mechanism::Seccomp,
            Some(Enforcer::Pledge) => Mechanism::Pledge,
            Some(Enforcer::Threadbox) => Mechanism::Threadbox,
        }
    }

    fn text(&self) -> Text<'_> {
        let (path, text, policy) = (&self.arguments.policy.path, &self.text, &self.policy);
        Text { path, text, policy, has_explained: false }
    }

    /// With `--ask` and no `asker`, the questions are put at the plain terminal.
    pub(crate) fn run(
        &self,
        signals: &Signals,
        asker: Option<Arc<dyn Asker>>,
        witness: Option<&mut dyn Witness>,
    ) -> Result<Ending> {
        let (Run { ask, audit, .. }, mut text) = (&self.arguments, self.text());
        // Enforcing needs no root, and tb acts on files only as the program's own user.
        let invoker = self.launch.invoker.clone().map(Invoker::assume).transpose()?;
        let launch = Launch { invoker, command: self.launch.command.clone() };
        let destination = (*ask && asker.is_none()).then(|| Destination::new(text.path, None));
        let prompt = destination.transpose()?.map(Prompt::new).map(Arc::new);
        let options = Options {
            asker: asker.or(prompt.clone().map(|prompt| prompt as _)),
            trail: open_trail(&self.policy, text.path, audit.as_deref())?,
            protected: ask.then(|| text.path.to_owned()).into_iter().collect(),
        };
        let sandbox = Sandbox::new(&self.policy, self.mechanism(), &launch, options)?;
        let ending = sandbox.run(&launch, signals, &mut text, witness);
        prompt.iter().for_each(|prompt| prompt.close());
        let ending = ending?;
        if ending.status == Some(Status::Killed(Signal::SIGSYS as u8))
            && !text.has_explained
            && !ask
        {
            say(format_args!(
                "{WARNING}violation:{WARNING:#} a seccomp filter killed the program; inside another sandbox \
                 tb cannot name the call, so try the command outside"
            ));
        }
        Ok(ending)
    }
}

pub(crate) fn run(arguments: Run) -> Result<u8> {
    let enforcement = Enforcement::new(arguments)?;
    if enforcement.arguments.complain {
        return complain(&enforcement);
    }
    Ok(enforcement.run(&Signals::hold()?, None, None)?.status.map_or(0, Status::code))
}
