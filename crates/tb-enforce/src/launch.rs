//! Puts a sandbox's mounts, Landlock rules and filter on a program, and serves it.

use std::os::fd::AsRawFd;

use nix::{
    errno::Errno,
    sys::{prctl, signal::Signal},
    unistd::{Pid, geteuid},
};
use tb_abi::promise::Promises;
use tb_policy::{
    Syscall,
    filter::{ALLOW, Filter, KILL, NOTIFY, Test, Verdicts, fail},
    twins::in_each_abi,
};
use tb_supervisor::{
    Ending, Launch, LaunchError, Signals, Supervisor, Tracing,
    filter::{LAUNCH_KEY, install, install_with_listener},
    proc::TaskStatus,
};
use tb_threadbox::filters;

use crate::{
    Error, Mechanism, Reporter, Sandbox, Witness,
    broker::Broker,
    callers::Callers,
    files::{self, Ruleset},
    guard::Guard,
    view::View,
    witness::Witnessed,
};

const NEW_LISTENER: u32 = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as u32;

/// Whether tb is both filtered and traced, as it is under another tb.
fn is_supervised() -> bool {
    let own = TaskStatus::own();
    ["Seccomp", "TracerPid"].iter().all(|field| own.number(field) > Some(0))
}

impl Sandbox<'_> {
    /// What calls get before the restrictions are put on.
    pub(crate) fn granted(
        &self,
        brokered: impl Fn((Syscall, &[Test])) -> bool,
        violation: u32,
    ) -> Verdicts {
        match self.mechanism {
            Mechanism::Threadbox => filters::supervised(Promises::NONE),
            Mechanism::Nothing => {
                let mut verdicts = Verdicts::new(ALLOW);
                verdicts.hide_newer_calls();
                verdicts
            }
            _ => self.calls.verdicts(brokered, violation),
        }
    }

    /// `launch` is the action for the exec that starts the program.
    fn compile(&self, mut verdicts: Verdicts, launch: u32) -> Result<Filter, Error> {
        self.rules.overrule(&mut verdicts);
        let key: Vec<_> = (3..).zip(*LAUNCH_KEY).map(|(at, part)| Test::equals(at, part)).collect();
        verdicts.add_first(Syscall::named("execve"), &key, launch);
        let filter = verdicts.compile();
        if filter.0.len() > libc::BPF_MAXINSNS as usize {
            Err(Error::FilterTooLong)
        } else {
            Ok(filter)
        }
    }

    fn filter_with_listener(&self, broker: &Broker) -> Result<Filter, Error> {
        let refereed = self.calls.has_threadbox.then(|| filters::supervised(Promises::NONE));
        let needs_referee = |call| refereed.as_ref().is_some_and(|it| it.may_stop(call));
        let mut verdicts =
            self.granted(|case| broker.handles(case) || needs_referee(case.0), NOTIFY);
        // Were tb killed, the program could otherwise listen in its place, and let its own calls by.
        let listens = [Test { argument: 1, mask: NEW_LISTENER, value: NEW_LISTENER }];
        for (call, tests) in in_each_abi("seccomp", &listens) {
            if verdicts.verdict(call, [0; 6]) == ALLOW {
                verdicts.add_first(call, &tests, fail(libc::EBUSY));
            }
        }
        for (call, tests) in broker.callers.telling.iter().filter(|_| broker.is_needed()) {
            verdicts.add_first(*call, tests, NOTIFY);
        }
        self.compile(verdicts, NOTIFY)
    }

    /// The first part of the sandbox that a filter cannot enforce by itself.
    fn need_for_listener(&self, is_witnessed: bool) -> Option<&'static str> {
        let parts = [
            (self.options.asker.is_some(), "asking"),
            (is_witnessed, "watching"),
            (self.options.trail.is_some(), "`log` rules"),
            (self.rules.need_listener(), "`deny` rules on paths and ports"),
            (self.mechanism == Mechanism::Threadbox || self.calls.has_threadbox, "Threadbox"),
            (!self.brokered.is_empty(), "the paths that its broker serves"),
        ];
        parts.into_iter().find_map(|(is_there, part)| is_there.then_some(part))
    }

    fn tracing(&self, broker: &Broker, is_witnessed: bool) -> Tracing {
        let waits = broker.is_needed()
            || self.calls.has_threadbox
            || self.rules.need_listener()
            || self.options.asker.is_some();
        let traces_itself = self.tree.syscalls().iter().any(|call| call.native_name() == "ptrace");
        match self.mechanism {
            Mechanism::Threadbox => Tracing::Always,
            _ if is_witnessed || self.asks_about_files() => Tracing::Always,
            _ if waits && !traces_itself => Tracing::WherePermitted,
            _ => Tracing::Never,
        }
    }

    /// Runs the program until its whole tree has exited.
    pub fn run(
        &self,
        launch: &Launch,
        signals: &Signals,
        reporter: &mut dyn Reporter,
        witness: Option<&mut dyn Witness>,
    ) -> Result<Ending, Error> {
        let restrictions = &self.policy.restrictions;
        if !restrictions.log.is_empty() && self.options.trail.is_none() {
            return Err(Error::NoTrail);
        }
        let view = View::new(restrictions, &self.variables)?;
        // Even with no paths to limit, Landlock keeps the program out of tb and other processes.
        let needs_landlock = self.mechanism.limits_paths()
            || !restrictions.deny.is_empty()
            || self.options.trail.is_some()
            || self.options.asker.is_some();
        let ruleset = needs_landlock.then(|| Ruleset::new(self)).transpose()?;
        let is_own_user = launch.invoker.as_ref().is_none_or(|user| user.uid == geteuid());
        let mut broker = Broker::new(self, view.as_ref(), Callers::new(is_own_user))
            .map_err(LaunchError::from)?;

        let need = self.need_for_listener(witness.is_some());
        let plain = need.is_none().then(|| self.compile(self.granted(|_| false, KILL), ALLOW));
        // With nothing to say, tb leaves the one listener to a sandbox inside.
        let listens = need.is_some() || self.mechanism != Mechanism::Nothing;
        let listening = listens.then(|| self.filter_with_listener(&broker));
        let (plain, listening) = (plain.transpose()?, listening.transpose()?);
        let ruleset_descriptor = ruleset.as_ref().map(|ruleset| ruleset.descriptor.as_raw_fd());
        let tb = Pid::this();
        let prepare = || {
            view.iter().try_for_each(View::enter)?;
            launch.become_user()?;
            // Until its exec the child shares the listener, and so would wait for ever on a dead tb.
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            (Pid::parent() == tb).then_some(()).ok_or(Errno::ESRCH)?;
            prctl::set_no_new_privs()?;
            ruleset_descriptor.map_or(Ok(()), files::restrict_self)?;
            match (listening.as_ref().map_or(Err(Errno::EBUSY), install_with_listener), &plain) {
                (Err(Errno::EBUSY), Some(plain)) => install(plain).map(|()| None),
                (listener, _) => listener.map(Some),
            }
        };
        let tracing = self.tracing(&broker, witness.is_some());
        let explain = |error| match (error, need) {
            (LaunchError::ListenerTaken, Some(need)) => Error::Nested(need),
            (LaunchError::Untraceable(_), Some(need)) if is_supervised() => Error::Nested(need),
            (error, _) => error.into(),
        };
        // SAFETY: `prepare` only makes syscalls.
        let supervisor =
            unsafe { Supervisor::launch(launch, signals, tracing, prepare) }.map_err(explain)?;
        // The child waits, and only now is it known whose `/proc/self` is meant.
        let task = supervisor.launched().unwrap_or_default();
        let (ruled, _open_for_child) = ruleset.map(|it| it.fill(task)).transpose()?.unzip();
        broker.ruled = ruled.unwrap_or_default();

        let mut guard = Guard::new(self, broker, reporter);
        let ending = match witness {
            None => supervisor.run(&mut guard),
            Some(witness) => {
                witness.launched(task);
                supervisor.run(&mut Witnessed { guard, witness, is_launching: false })
            }
        };
        ending.map_err(explain)
    }
}
