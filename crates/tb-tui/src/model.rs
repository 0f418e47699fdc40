//! Takes in events and the user's commands, and says when it is time for a new snapshot.

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use tb_learn::Observations;
use tb_policy::{Policy, event::Event};

use crate::{
    Save, Snapshot,
    activity::{self, Activity},
    decisions::{Decision, Decisions},
};

/// How long something new waits for what comes with it, such as its thread's name and its stack.
const SETTLING: Duration = Duration::from_millis(25);
/// A trace plays in this many steps, each of this long.
const PLAYING: (usize, Duration) = (150, Duration::from_millis(100));
/// The model rests this many times as long as a snapshot took.
const REST: u32 = 3;

pub enum Input {
    Event(Event),
    /// The policy's file has been changed and now holds this, or could not be.
    Policy(Result<Box<Policy>, String>),
    /// The source has ended, in these words.
    Ended(String),
    Command(Command),
}

pub enum Command {
    Decide(Box<Decision>),
    Undo,
    Save,
    TogglePause,
    /// To this many of a trace's events.
    Seek(usize),
    Quit,
}

pub struct Setup {
    pub policy: Option<Policy>,
    /// Whether the program runs under the policy.
    pub is_enforced: bool,
    /// A whole recording, to be played.
    pub trace: Option<Vec<Event>>,
    pub save: Save,
}

pub struct Model {
    observations: Observations,
    /// What is shown while a live recording is paused.
    frozen: Option<Observations>,
    trace: Option<Vec<Event>>,
    played: usize,
    is_playing: bool,
    decisions: Decisions,
    save: Save,
    is_enforced: bool,
    activity: Activity,
    ending: Option<String>,
    reply: (u64, Option<Result<String, String>>),
    /// The latest position that anything was first done at.
    position: u64,
}

impl Model {
    pub fn new(Setup { policy, is_enforced, trace, save }: Setup) -> Self {
        let (observations, frozen, activity, ending, reply) = <_>::default();
        let (decisions, played, is_playing, position) = (Decisions::new(policy), 0, false, 0);
        let mut model = Self {
            observations,
            frozen,
            trace,
            played,
            is_playing,
            decisions,
            save,
            is_enforced,
            activity,
            ending,
            reply,
            position,
        };
        model.seek(usize::MAX);
        model
    }

    fn seek(&mut self, to: usize) {
        let Some(trace) = &self.trace else { return };
        let to = to.min(trace.len());
        if to < self.played {
            (self.observations, self.played) = (Observations::default(), 0);
        }
        trace[self.played..to].iter().for_each(|event| self.observations.add(event.clone()));
        (self.played, self.is_playing) = (to, self.is_playing && to < trace.len());
    }

    pub(crate) fn carry_out(&mut self, command: Command) {
        let reply = match command {
            Command::Decide(decision) => Some(Ok(self.decisions.add(*decision))),
            Command::Undo => Some(Ok(self.decisions.undo())),
            Command::Save => {
                let mut observations = crate::snapshot::programs_own(&self.observations);
                let (learned, evidence) = (observations.learn().policy, observations.evidence());
                Some(self.decisions.save(&mut self.save, &learned, &evidence))
            }
            Command::TogglePause => {
                match self.trace.as_ref().map(Vec::len) {
                    Some(length) => {
                        self.seek(if self.played == length { 0 } else { self.played });
                        self.is_playing = !self.is_playing;
                    }
                    None if self.frozen.is_some() => self.frozen = None,
                    None => self.frozen = Some(self.observations.clone()),
                }
                None
            }
            Command::Seek(to) => {
                self.seek(to);
                None
            }
            Command::Quit => None,
        };
        self.reply = (self.reply.0 + 1, reply);
    }

    /// Returns how soon the input should show.
    pub(crate) fn take(&mut self, input: Input) -> Duration {
        match input {
            Input::Event(event) => {
                let is_repeat = match &event {
                    Event::Performed { tally, .. } => {
                        let latest = self.position;
                        self.position = latest.max(tally.first);
                        tally.first <= latest && (tally.count > 1 || tally.last > tally.first)
                    }
                    _ => false,
                };
                self.observations.add(event);
                if is_repeat { activity::PERIOD } else { SETTLING }
            }
            Input::Policy(policy) => {
                match policy {
                    Ok(policy) => self.decisions.saved = Some(*policy),
                    Err(why) => self.reply.1 = Some(Err(why)),
                }
                SETTLING
            }
            Input::Ended(words) => {
                self.ending = Some(words);
                Duration::ZERO
            }
            Input::Command(command) => {
                self.carry_out(command);
                Duration::ZERO
            }
        }
    }

    pub(crate) fn snapshot(&mut self, now: Instant) -> Snapshot {
        let shown = self.frozen.as_ref().unwrap_or(&self.observations).clone();
        let mut snapshot =
            Snapshot::of(shown, self.decisions.in_force().as_ref(), self.is_enforced);
        self.activity.update(&mut snapshot.rows, now);
        Snapshot {
            unsaved: self.decisions.len(),
            is_paused: self.frozen.is_some() || (self.trace.is_some() && !self.is_playing),
            replay: self.trace.as_ref().map(|trace| (self.played, trace.len())),
            ending: self.ending.clone(),
            reply: self.reply.clone(),
            ..snapshot
        }
    }

    pub fn observations(&self) -> &Observations {
        &self.observations
    }

    /// Calls `refresh` whenever there is something to show, until the user quits or nobody can send
    /// any more. `refresh` says when it wants to be called again even if nothing comes.
    pub fn run(
        &mut self,
        inputs: &Receiver<Input>,
        mut refresh: impl FnMut(&mut Self) -> Option<Duration>,
    ) {
        let (mut due, mut rested) = (Some(Instant::now()), Instant::now());
        loop {
            let now = Instant::now();
            if due.is_some_and(|due| due <= now) {
                due = refresh(self).map(|again| now + again);
                rested = Instant::now() + now.elapsed() * REST;
                due = due.map(|due| due.max(rested));
            }
            let wait =
                due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            let first = match inputs.recv_timeout(wait) {
                Ok(input) => input,
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => {
                    refresh(self);
                    return;
                }
            };
            let mut soonest = Duration::MAX;
            for input in [first].into_iter().chain(inputs.try_iter().take(1 << 16)) {
                if let Input::Command(Command::Quit) = input {
                    return;
                }
                soonest = soonest.min(self.take(input));
            }
            let wanted = Instant::now() + soonest;
            let wanted = if soonest.is_zero() { wanted } else { wanted.max(rested) };
            due = Some(due.map_or(wanted, |due| due.min(wanted)));
        }
    }

    /// Moves a trace on if it is playing. Returns when its next step is due.
    pub(crate) fn advance(&mut self) -> Option<Duration> {
        let (steps, pause) = PLAYING;
        let trace = self.trace.as_ref().filter(|_| self.is_playing)?;
        self.seek(self.played + trace.len().div_ceil(steps));
        Some(pause)
    }

    pub(crate) fn is_fading(&self) -> bool {
        self.activity.is_fading()
    }
}
