//! Turns committed batches into runs: each shard's part of them, with the changes to one key summed.

use std::collections::BTreeSet;

use bytes::Bytes;
use foldhash::HashMap;

use super::batch::Key;
use super::{Action, Batch, each_batch};
use crate::layout::{shard_of, shards_in};
use crate::wire::{Chunk, CounterChange, DeadlineChange, Run, Total, ValueChange};

const LARGE_BATCH_STEPS: usize = 1024;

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
            // A batch of thousands of increments would make each table grow a dozen times.
            if batch.steps.len() >= LARGE_BATCH_STEPS {
                shards_in(takers).for_each(|shard| sums[shard].counters.reserve(batch.steps.len() / orders.len()));
            }
            for step in &batch.steps {
                let shard = shard_of(step.hash, orders.len());
                if takers >> shard & 1 == 1 {
                    sums[shard].add(Key(step.hash, step.key), step.action, chunk.unix_ms);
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

/// A run in the making.
#[derive(Default)]
struct Sum<'a> {
    after: u64,
    versions: Option<(u64, u64)>,
    values: HashMap<Key<'a>, Option<&'a [u8]>>,
    /// Whether the counter was deleted, and what has been added since.
    counters: HashMap<Key<'a>, (bool, Option<i128>)>,
    /// For values and for counters: the expiries of each key since its last put or delete.
    deadlines: [HashMap<Key<'a>, Vec<DeadlineChange>>; 2],
}

impl<'a> Sum<'a> {
    fn add(&mut self, key: Key<'a>, action: Action<'a>, unix_ms: u64) {
        match action {
            Action::Guard { .. } => {}
            Action::Delete => self.replace_value(key, None),
            Action::Put(value) => self.replace_value(key, Some(value)),
            Action::DeleteCounter => {
                self.counters.insert(key, (true, None));
                self.deadlines[1].remove(&key);
            }
            Action::Add(delta) => *self.counters.entry(key).or_default().1.get_or_insert(0) += i128::from(delta),
            Action::Expire(expiry) => {
                let exists = match expiry.counter {
                    true => self.counters.get(&key).map(|(_, delta)| delta.is_some()),
                    false => self.values.get(&key).map(Option::is_some),
                };
                if exists != Some(false) {
                    self.deadlines[usize::from(expiry.counter)].entry(key).or_default().push(DeadlineChange {
                        key: Bytes::copy_from_slice(key.1),
                        unix_ms: expiry.deadline(unix_ms),
                        keep_existing: expiry.keep_existing,
                        is_written: exists.is_some(),
                    });
                }
            }
        }
    }

    fn replace_value(&mut self, key: Key<'a>, value: Option<&'a [u8]>) {
        self.values.insert(key, value);
        self.deadlines[0].remove(&key);
    }

    fn finish(&mut self) -> Option<Run> {
        let (first_version, last_version) = self.versions.take()?;
        let values = sorted(&mut self.values)
            .map(|(key, value)| ValueChange { key, value: value.map(Bytes::copy_from_slice) })
            .collect();
        let counters =
            sorted(&mut self.counters).map(|(key, (deleted, delta))| CounterChange::new(key, deleted, delta)).collect();
        let [value_deadlines, counter_deadlines] =
            self.deadlines.each_mut().map(|changes| sorted(changes).flat_map(|(_, changes)| changes).collect());
        Some(Run {
            after: std::mem::replace(&mut self.after, last_version),
            first_version,
            last_version,
            values,
            counters,
            value_deadlines,
            counter_deadlines,
        })
    }
}

/// In the order of a shard's tables, which makes the run quick to apply and to search.
fn sorted<'a, T>(changes: &mut HashMap<Key<'a>, T>) -> impl Iterator<Item = (Bytes, T)> + use<'a, T> {
    let mut changes: Vec<(&[u8], T)> = changes.drain().map(|(key, change)| (key.1, change)).collect();
    changes.sort_by_cached_key(|(key, _)| (first_words(key), *key));
    changes.into_iter().map(|(key, change)| (Bytes::copy_from_slice(key), change))
}

/// Numbers that sort as the start of a key does. They settle most comparisons without a call to memcmp.
fn first_words(key: &[u8]) -> [u64; 3] {
    let (mut words, length) = ([[0; 8]; 3], key.len().min(24));
    words.as_flattened_mut()[..length].copy_from_slice(&key[..length]);
    words.map(u64::from_be_bytes)
}

impl CounterChange {
    fn new(key: Bytes, deleted: bool, delta: Option<i128>) -> Self {
        let Total { low, high } = delta.unwrap_or(0).into();
        Self { key, deleted, low: delta.map(|_| low), high }
    }

    pub fn delta(&self) -> Option<i128> {
        self.low.map(|low| Total { low, high: self.high }.into())
    }
}
