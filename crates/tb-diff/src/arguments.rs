//! Sets of syscall arguments, so that rules are compared by what they allow and not by their form.

use tb_policy::Rule;

/// How many patterns one question may look at before it is given up.
const BUDGET: usize = 2_000_000;

/// Arguments of which the bits in each mask have the given values.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Pattern([(u64, u64); 6]);

#[derive(Debug)]
pub(crate) struct Tangled;

impl Pattern {
    pub(crate) const ANY: Self = Self([(0, 0); 6]);

    /// `None` if no argument can match.
    pub(crate) fn masked(argument: usize, mask: u64, value: u64) -> Option<Self> {
        let mut pattern = Self::ANY;
        pattern.0[argument] = (mask, value);
        (value & !mask == 0).then_some(pattern)
    }

    /// What a rule allows.
    pub(crate) fn allowed_by(rule: Rule) -> Self {
        Self::of(rule, 0)
    }

    /// What a program that needs a rule passes: `int`s, whose upper halves are taken to be clear.
    pub(crate) fn needed_for(rule: Rule) -> Self {
        Self::of(rule, !0 << 32)
    }

    fn of(rule: Rule, clear: u64) -> Self {
        let mut pattern = Self::ANY;
        for test in rule.tests() {
            pattern.0[usize::from(test.argument)] =
                (u64::from(test.mask) | clear, test.value.into());
        }
        pattern
    }

    /// The values of an argument that are above `bound`, or below it: for each bit, those that first
    /// differ from it there.
    pub(crate) fn beyond(argument: usize, bound: u64, is_above: bool) -> Vec<Self> {
        let bits = (0..64).filter(|bit| (bound >> bit & 1 == 0) == is_above);
        bits.filter_map(|bit| Self::masked(argument, !0 << bit, (bound ^ 1 << bit) & !0 << bit))
            .collect()
    }

    /// What is in both.
    pub(crate) fn and(mut self, other: Self) -> Option<Self> {
        for ((mask, value), (their_mask, their_value)) in self.0.iter_mut().zip(other.0) {
            if (*value ^ their_value) & *mask & their_mask != 0 {
                return None;
            }
            (*mask, *value) = (*mask | their_mask, *value | their_value);
        }
        Some(self)
    }

    /// Its two halves, by a bit that `other` fixes and this leaves open.
    fn split(self, other: Self) -> Option<[Self; 2]> {
        let open = |argument: usize| other.0[argument].0 & !self.0[argument].0;
        let argument = (0..6).find(|&argument| open(argument) != 0)?;
        let bit = 1 << open(argument).ilog2();
        Some([0, bit].map(|value| {
            let mut half = self;
            half.0[argument] = (self.0[argument].0 | bit, self.0[argument].1 | value);
            half
        }))
    }
}

/// The arguments that match one of `allowed` and none of `denied`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Arguments {
    pub(crate) allowed: Vec<Pattern>,
    pub(crate) denied: Vec<Pattern>,
}

impl Arguments {
    pub(crate) fn any_of(allowed: impl IntoIterator<Item = Pattern>) -> Self {
        Self { allowed: allowed.into_iter().collect(), denied: Vec::new() }
    }

    /// Whether it holds all of `region` or none of it, or else a pattern that cuts through it.
    fn decide(&self, region: Pattern) -> Result<bool, Pattern> {
        let is_around = |pattern: &Pattern| region.split(*pattern).is_none();
        match (self.allowed.first(), self.denied.first()) {
            (None, _) => Ok(false),
            _ if self.denied.iter().any(is_around) => Ok(false),
            (_, Some(denied)) => Err(*denied),
            _ if self.allowed.iter().any(is_around) => Ok(true),
            (Some(allowed), None) => Err(*allowed),
        }
    }

    fn within(&self, region: Pattern) -> Self {
        let near = |patterns: &[Pattern]| {
            patterns.iter().copied().filter(|pattern| pattern.and(region).is_some()).collect()
        };
        Self { allowed: near(&self.allowed), denied: near(&self.denied) }
    }

    fn size(&self) -> usize {
        self.allowed.len() + self.denied.len()
    }

    pub(crate) fn covers(&self, wanted: &Self) -> Result<bool, Tangled> {
        self.covers_within(wanted, Pattern::ANY, &mut { BUDGET })
    }

    /// Each step fixes another bit, so it goes at most 384 deep.
    fn covers_within(
        &self,
        wanted: &Self,
        region: Pattern,
        budget: &mut usize,
    ) -> Result<bool, Tangled> {
        *budget = budget.checked_sub(self.size() + wanted.size()).ok_or(Tangled)?;
        let (held, wanted) = (self.within(region), wanted.within(region));
        let cut = match (held.decide(region), wanted.decide(region)) {
            (Ok(true), _) | (_, Ok(false)) => return Ok(true),
            (Ok(false), Ok(true)) => return Ok(false),
            (_, Err(cut)) | (Err(cut), _) => cut,
        };
        for half in region.split(cut).into_iter().flatten() {
            if !held.covers_within(&wanted, half, budget)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holds(set: &Arguments, first: u64, second: u64) -> bool {
        let matches = |Pattern(parts): &Pattern| {
            first & parts[0].0 == parts[0].1 && second & parts[1].0 == parts[1].1
        };
        set.allowed.iter().any(matches) && !set.denied.iter().any(matches)
    }

    #[test]
    fn covering_agrees_with_trying_every_value() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut patterns = |most| -> Vec<Pattern> {
            let count = random.usize(..=most);
            let mut part = |argument| {
                let mask = random.u64(..8) & random.u64(..8);
                Pattern::masked(argument, mask, random.u64(..8) & mask)
            };
            (0..count).filter_map(|_| part(0)?.and(part(1)?)).collect()
        };
        let mut covered = 0;
        for _ in 0..3000 {
            let [held, wanted] =
                [5, 2].map(|most| Arguments { allowed: patterns(most), denied: patterns(1) });
            let expected = (0..64).all(|both| {
                !holds(&wanted, both / 8, both % 8) || holds(&held, both / 8, both % 8)
            });
            assert_eq!(held.covers(&wanted).unwrap(), expected, "{held:?} {wanted:?}");
            covered += usize::from(expected);
        }
        assert!((500..2500).contains(&covered), "{covered}");
    }

    #[test]
    fn ranges_hold_what_is_in_them() {
        for bound in [0, 1, 38, 64, u64::MAX] {
            for value in (0..70).chain([u64::MAX - 1, u64::MAX]) {
                let is_in =
                    |above| holds(&Arguments::any_of(Pattern::beyond(0, bound, above)), value, 0);
                assert_eq!((is_in(true), is_in(false)), (value > bound, value < bound));
            }
        }
    }
}
