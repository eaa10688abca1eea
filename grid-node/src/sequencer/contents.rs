//! What keys hold at the commit point, for conditions and returned totals.
//!
//! The sequencer holds no keys. So the node that took a batch reads them at some version, and sends what it saw along
//! with the batch. The commit log has every write since, which brings that up to date. Writes in between therefore
//! cause no conflict, however many they are.

use foldhash::HashMap;
use tallygrid_proto::planted::planted;

use super::batch::{Key, Probe, Test, unpack};
use super::recent::RecentWrites;
use super::{Action, Batch, CommitLog, each_batch};
use crate::verdict::Verdict;
use crate::wire::{Fact, Observation, Total};

/// The writes to the keys that one log entry asks about, from its oldest observation on.
#[derive(Default)]
pub struct Trails<'a> {
    trails: HashMap<Key<'a>, Trail<'a>>,
}

#[derive(Default)]
struct Trail<'a> {
    /// The version of the last put or delete, and the value that it left.
    replaced: (u64, Option<&'a [u8]>),
    /// The version of each increment since then, and the sum of it and those before.
    sums: Vec<(u64, i128)>,
}

impl<'a> Trails<'a> {
    pub fn gather(packed: &'a [u8], observations: &[Observation], log: &'a CommitLog, recent: &RecentWrites) -> Self {
        let mut this = Self::default();
        if observations.is_empty() {
            return this;
        }
        let (batches, mut batch): (Vec<_>, _) = (unpack(packed).collect(), Batch::default());
        let mut oldest = log.head.version;
        for seen in observations.iter().filter(|seen| seen.version >= log.head.floor) {
            if batches.get(seen.batch as usize).is_some_and(|encoded| batch.admit(encoded).is_ok()) {
                this.trails.extend(batch.probes.iter().map(|probe| (probe.key, Trail::default())));
                if batch.probes.iter().any(|probe| recent.is_written_since(probe.key.0, seen.version)) {
                    oldest = oldest.min(seen.version);
                }
            }
        }
        for chunk in log.after(oldest).filter(|_| !planted("stale-observation")) {
            each_batch(chunk, &mut batch, |version, batch| this.record(batch, version));
        }
        this
    }

    #[inline]
    pub fn record(&mut self, batch: &Batch<'a>, version: u64) {
        if self.trails.is_empty() {
            return;
        }
        for step in &batch.steps {
            let Some(trail) = self.trails.get_mut(&Key(step.slot(), step.key)) else { continue };
            match step.action {
                Action::Guard { .. } | Action::Expire(_) => {}
                Action::Delete | Action::DeleteCounter => *trail = Trail { replaced: (version, None), sums: vec![] },
                Action::Put(value) => trail.replaced = (version, Some(value)),
                Action::Add(delta) => {
                    trail.sums.push((version, trail.sums.last().map_or(0, |(_, sum)| *sum) + i128::from(delta)))
                }
            }
        }
    }

    /// The verdict on the first condition that does not hold. The observation must be one that `gather` could use.
    pub fn check(&self, batch: &Batch<'a>, seen: &Observation) -> Option<Verdict> {
        let holds = |(probe, fact): (&Probe<'a>, &Fact)| {
            let total = || self.total(probe, fact, seen.version);
            match (probe.test, self.trails[&probe.key].replaced) {
                (Test::Value(test), (version, value)) if version > seen.version => test.holds(value),
                (Test::Value(_), _) => fact.holds,
                (Test::CounterExists(exists), _) => total().is_some() == exists,
                (Test::AtLeast(bound), _) => total().unwrap_or(0) >= bound.into(),
                (Test::AtMost(bound), _) => total().unwrap_or(0) <= bound.into(),
                (Test::Return, _) => true,
            }
        };
        let failed = batch.probes.iter().zip(&seen.facts).position(|asked| !holds(asked));
        failed.map(|position| Verdict::ConditionFailed(position as u64))
    }

    /// The totals that a batch asks for, as they are now.
    pub fn totals(&self, batch: &Batch<'a>, seen: &Observation) -> Vec<Total> {
        let asked = batch.probes.iter().zip(&seen.facts).filter(|(probe, _)| matches!(probe.test, Test::Return));
        asked.map(|(probe, fact)| self.total(probe, fact, seen.version).unwrap_or(0).into()).collect()
    }

    fn total(&self, probe: &Probe<'a>, fact: &Fact, seen_at: u64) -> Option<i128> {
        let Trail { replaced: (deleted_at, _), sums } = &self.trails[&probe.key];
        let seen = fact.total.filter(|_| *deleted_at <= seen_at).map(i128::from);
        let (before, since) = sums.split_at(sums.partition_point(|(version, _)| *version <= seen_at));
        let Some((_, sum)) = since.last() else { return seen };
        Some(seen.unwrap_or(0).wrapping_add(sum - before.last().map_or(0, |(_, sum)| *sum)))
    }
}

impl From<i128> for Total {
    fn from(total: i128) -> Self {
        let low = total as i64;
        Self { low, high: (total.wrapping_sub(low.into()) >> 64) as i64 }
    }
}

impl From<Total> for i128 {
    fn from(total: Total) -> Self {
        (Self::from(total.high) << 64).wrapping_add(total.low.into())
    }
}
