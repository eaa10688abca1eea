//! Turns committed batches into runs: each shard's part of them, with the changes to one key summed.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};

use bytes::Bytes;
use foldhash::HashMap;

use super::{Action, Batch, each_batch};
use crate::layout::{shard_of, shards_in};
use crate::wire::{Chunk, CounterChange, Run, ValueChange};

/// What one shard is to be sent.
pub struct Order {
    /// The shard has everything up to this version.
    pub after: u64,
    /// Versions that readers wait for. A run ends at each, since a shard cannot read from the middle of one.
    pub cuts: BTreeSet<u64>,
}

/// The runs for each shard that has an order. `chunks` must hold, from each order's start, every chunk that touches its
/// shard, up to some version.
pub fn build(chunks: &[Chunk], orders: &[Option<Order>]) -> Vec<Vec<Run>> {
    let mut sums: Vec<Sum> = orders
        .iter()
        .map(|order| Sum { after: order.as_ref().map_or(0, |order| order.after), ..Sum::default() })
        .collect();
    let mut runs = vec![Vec::new(); orders.len()];
    let mut batch = Batch::default();
    for chunk in chunks {
        let takers = takers(chunk, orders);
        each_batch(chunk, &mut batch, |_, batch| {
            for step in &batch.steps {
                let shard = shard_of(step.hash, orders.len());
                if takers >> shard & 1 == 1 {
                    sums[shard].add(Key(step.hash, step.key), step.action);
                }
            }
        });
        for shard in shards_in(takers) {
            let sum = &mut sums[shard];
            sum.versions = Some((sum.versions.map_or(chunk.first_version, |(first, _)| first), chunk.last_version));
            if orders[shard].as_ref().is_some_and(|order| order.cuts.contains(&chunk.last_version)) {
                runs[shard].extend(sum.finish());
            }
        }
    }
    runs.iter_mut().zip(&mut sums).for_each(|(runs, sum)| runs.extend(sum.finish()));
    runs
}

/// The set of shards whose orders call for a chunk.
pub fn takers(chunk: &Chunk, orders: &[Option<Order>]) -> u64 {
    let takes = |shard: &usize| orders[*shard].as_ref().is_some_and(|order| order.after < chunk.last_version);
    shards_in(chunk.shards).filter(takes).fold(0, |set, shard| set | 1 << shard)
}

/// A key, with the hash that it already has.
#[derive(PartialEq, Eq)]
struct Key<'a>(u64, &'a [u8]);

impl Hash for Key<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0);
    }
}

/// A run in the making.
#[derive(Default)]
struct Sum<'a> {
    after: u64,
    versions: Option<(u64, u64)>,
    values: HashMap<Key<'a>, Option<&'a [u8]>>,
    /// Whether the counter was deleted, and what has been added since.
    counters: HashMap<Key<'a>, (bool, Option<i128>)>,
}

impl<'a> Sum<'a> {
    fn add(&mut self, key: Key<'a>, action: Action<'a>) {
        match action {
            Action::Guard { .. } => {}
            Action::Delete => drop(self.values.insert(key, None)),
            Action::Put(value) => drop(self.values.insert(key, Some(value))),
            Action::DeleteCounter => drop(self.counters.insert(key, (true, None))),
            Action::Add(delta) => *self.counters.entry(key).or_default().1.get_or_insert(0) += i128::from(delta),
        }
    }

    fn finish(&mut self) -> Option<Run> {
        let (first_version, last_version) = self.versions.take()?;
        let values = sorted(&mut self.values)
            .map(|(key, value)| ValueChange { key, value: value.map(Bytes::copy_from_slice) })
            .collect();
        let counters =
            sorted(&mut self.counters).map(|(key, (deleted, delta))| CounterChange::new(key, deleted, delta)).collect();
        Some(Run {
            after: std::mem::replace(&mut self.after, last_version),
            first_version,
            last_version,
            values,
            counters,
        })
    }
}

/// In the order of a shard's tables, which makes the run quick to apply and to search.
fn sorted<'a, T>(changes: &mut HashMap<Key<'a>, T>) -> impl Iterator<Item = (Bytes, T)> + use<'a, T> {
    let mut changes: Vec<(&[u8], T)> = changes.drain().map(|(key, change)| (key.1, change)).collect();
    changes.sort_unstable_by_key(|(key, _)| *key);
    changes.into_iter().map(|(key, change)| (Bytes::copy_from_slice(key), change))
}

impl CounterChange {
    fn new(key: Bytes, deleted: bool, delta: Option<i128>) -> Self {
        let low = delta.map(|delta| delta as i64);
        let high = ((delta.unwrap_or(0) - i128::from(low.unwrap_or(0))) >> 64) as i64;
        Self { key, deleted, low, high }
    }

    pub fn delta(&self) -> Option<i128> {
        self.low.map(|low| (i128::from(self.high) << 64) + i128::from(low))
    }
}
