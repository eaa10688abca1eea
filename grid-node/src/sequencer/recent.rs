//! The last write to each key that was written above the commit log's floor, and perhaps to some others. It is an index
//! of that log, so checkpoints leave it out.
//!
//! Keys are known by a 64-bit hash. A collision can fail a guard that should hold, and never the reverse.

use foldhash::HashMap;
use tallygrid_proto::planted::planted;

use super::{Action, Batch};
use crate::verdict::{Verdict, mix};

#[derive(Default)]
pub struct RecentWrites {
    versions: HashMap<u64, u64>,
    len_after_pruning: usize,
}

/// Stands for any expiry of a key.
fn expiry_slot(slot: u64) -> u64 {
    mix(slot, 1)
}

/// Stands for what can take an existing deadline away, besides a write to a value. Increments and expiries that keep a
/// deadline are not among that, so a counter expires however busy it is.
fn deadline_slot(slot: u64) -> u64 {
    mix(slot, 2)
}

impl RecentWrites {
    /// What is at or below the floor differs between replicas, so `version` must not be under it.
    pub fn is_written_since(&self, slot: u64, version: u64) -> bool {
        self.versions.get(&slot).is_some_and(|written| *written > version)
    }

    /// Whether a key that had a deadline at `version`, which is not under the floor, surely has the same one now.
    pub fn keeps_deadline(&self, slot: u64, counter: bool, version: u64) -> bool {
        !self.is_written_since(deadline_slot(slot), version) && (counter || !self.is_written_since(slot, version))
    }

    /// The verdict on the first guard that does not hold.
    pub fn check(&self, batch: &Batch, floor: u64, version: u64) -> Option<Verdict> {
        let guards = batch.steps.iter().map_while(|step| match step.action {
            Action::Guard { since, .. } => Some((step.slot(), since)),
            _ => None,
        });
        (0..).zip(guards).find_map(|(position, (slot, since))| {
            if since > version {
                Some(Verdict::GuardAhead(position))
            } else if [slot, expiry_slot(slot)].into_iter().any(|slot| self.is_written_since(slot, since.max(floor))) {
                Some(Verdict::GuardFailed(position))
            } else {
                (since < floor).then_some(Verdict::GuardTooOld(position))
            }
        })
    }

    pub fn record(&mut self, batch: &Batch, version: u64) {
        for step in &batch.steps {
            match step.action {
                Action::Guard { .. } => continue,
                Action::Add(_) if planted("increments-pass-guards") => continue,
                Action::Add(_) | Action::Put(_) | Action::Delete => {}
                Action::DeleteCounter => self.mark(deadline_slot(step.slot()), version),
                Action::Expire(expiry) => {
                    self.mark(expiry_slot(step.slot()), version);
                    if !expiry.keep_existing {
                        self.mark(deadline_slot(step.slot()), version);
                    }
                    continue;
                }
            }
            self.versions.insert(step.slot(), version);
        }
    }

    /// Apart from `record`, so that the insert which every write takes is inlined there.
    #[cold]
    fn mark(&mut self, slot: u64, version: u64) {
        *self.versions.entry(slot).or_default() = version;
    }

    /// Only when the table has doubled, so that the cost per write is constant.
    pub fn prune(&mut self, floor: u64) {
        if self.versions.len() > 2 * self.len_after_pruning {
            self.versions.retain(|_, written| *written > floor);
            self.len_after_pruning = self.versions.len();
        }
    }
}
