//! What the user has allowed, until it is saved.

use tb_policy::{Policy, evidence::Evidence};

/// Adds to the policy file, and returns the policy that it then holds or why it was not written.
pub type Save = Box<dyn FnMut(&Policy, &Evidence) -> Result<Policy, String> + Send>;

/// Something to add to the policy, and that in words.
#[derive(Clone)]
pub struct Decision {
    pub(crate) words: String,
    pub(crate) addition: Policy,
}

#[derive(Default)]
pub(crate) struct Decisions {
    pub(crate) saved: Option<Policy>,
    unsaved: Vec<Decision>,
}

impl Decisions {
    pub(crate) fn new(saved: Option<Policy>) -> Self {
        Self { saved, unsaved: Vec::new() }
    }

    pub(crate) fn len(&self) -> usize {
        self.unsaved.len()
    }

    fn added_to(&self, mut policy: Policy) -> Policy {
        self.unsaved.iter().for_each(|decision| policy.extend(decision.addition.clone()));
        policy
    }

    pub(crate) fn in_force(&self) -> Option<Policy> {
        self.saved.clone().map(|saved| self.added_to(saved))
    }

    // Each of these returns what to tell the user.

    pub(crate) fn add(&mut self, decision: Decision) -> String {
        let words = format!("{}; u undoes it, and s saves", decision.words);
        self.unsaved.push(decision);
        words
    }

    pub(crate) fn undo(&mut self) -> String {
        self.unsaved
            .pop()
            .map_or("Nothing to undo".to_owned(), |it| format!("Undone: {}", it.words))
    }

    /// With no policy yet, it saves what has been `learned`.
    pub(crate) fn save(
        &mut self,
        save: &mut Save,
        learned: &Policy,
        evidence: &Evidence,
    ) -> Result<String, String> {
        let (addition, words) = match (&self.saved, learned.incomplete.first()) {
            (Some(_), _) if self.unsaved.is_empty() => {
                return Ok("Nothing to save; a allows a violation, and A all of them".to_owned());
            }
            (Some(_), _) => (Policy::default(), "Saved"),
            (None, Some(gap)) => {
                return Err(format!("Not saved, as the recording is incomplete: {gap}"));
            }
            (None, None) => {
                (learned.clone(), "Saved the policy so far; anything more is now a violation")
            }
        };
        let saved =
            save(&self.added_to(addition), evidence).map_err(|why| format!("Not saved: {why}"))?;
        *self = Self::new(Some(saved));
        Ok(words.to_owned())
    }
}
