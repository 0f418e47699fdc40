//! How busy each row has been lately.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::snapshot::{Row, RowKey};

pub(crate) const PERIOD: Duration = Duration::from_millis(500);
/// The calls of each period, the latest last.
pub(crate) type History = [u64; 16];

#[derive(Default)]
pub(crate) struct Activity {
    rows: HashMap<RowKey, (u64, History)>,
    period_began: Option<Instant>,
}

impl Activity {
    pub(crate) fn update(&mut self, rows: &mut [Row], now: Instant) {
        let began = self.period_began.get_or_insert(now);
        let passed = now.duration_since(*began).div_duration_f32(PERIOD) as u32;
        *began += PERIOD * passed;
        let mut known = std::mem::take(&mut self.rows);
        for row in rows {
            let (calls, old) = known.remove(&row.key).unwrap_or_default();
            row.history = std::array::from_fn(|at| *old.get(at + passed as usize).unwrap_or(&0));
            row.history[old.len() - 1] += row.calls.saturating_sub(calls);
            self.rows.insert(row.key.clone(), (row.calls, row.history));
        }
    }

    pub(crate) fn is_fading(&self) -> bool {
        self.rows.values().any(|(_, history)| *history != History::default())
    }
}
