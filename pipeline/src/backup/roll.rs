//! Rolling a copy of keys forward to one version. No I/O.
//!
//! A scan that outlives its version goes on at a newer one, so its stretches differ in age. Each key gets the changes
//! that were committed after its own stretch was read.

use std::collections::BTreeMap;

use anyhow::Result;
use bytes::Bytes;
use tallygrid_proto::v1::backup_key::Content;
use tallygrid_proto::v1::{BackupKey, CommittedBatch, Kind};

/// What a changed key takes in memory besides its name and its changes.
const ENTRY_BYTES: usize = 256;

/// Values sort before counters.
pub type Id = (Kind, String);

pub fn id(row: &BackupKey) -> Id {
    (if matches!(row.content, Some(Content::Total(_))) { Kind::Counter } else { Kind::Value }, row.key.clone())
}

/// Where each stretch of a scan starts, in order, and its version.
#[derive(Debug, Default)]
pub struct Stretches(pub Vec<(Id, u64)>);

impl Stretches {
    fn version_of(&self, id: &Id) -> u64 {
        self.0[..self.0.partition_point(|(start, _)| start <= id)].last().map_or(0, |(_, version)| *version)
    }
}

enum Change {
    Delete,
    Put(Bytes),
    Add(i128),
    Expire { unix_ms: u64, keep_existing: bool },
}

fn changes_in(batch: CommittedBatch) -> impl Iterator<Item = (Id, Change)> {
    let deletes = batch.deletes.into_iter().map(|key| ((Kind::Value, key), Change::Delete));
    let counter_deletes = batch.counter_deletes.into_iter().map(|key| ((Kind::Counter, key), Change::Delete));
    // A copy, since a slice would keep all of its frame in memory.
    let puts = batch.puts.into_iter().map(|put| ((Kind::Value, put.key), Change::Put(put.value.to_vec().into())));
    let adds = batch.increments.into_iter().map(|add| ((Kind::Counter, add.key), Change::Add(add.delta.into())));
    let expiries = batch.expiries.into_iter().map(|expiry| {
        let change = Change::Expire { unix_ms: expiry.at_unix_ms, keep_existing: expiry.keep_existing };
        ((if expiry.counter { Kind::Counter } else { Kind::Value }, expiry.key), change)
    });
    deletes.chain(counter_deletes).chain(puts).chain(adds).chain(expiries)
}

/// One key's changes, folded into a few that have the same effect.
#[derive(Default)]
struct Changes(Vec<Change>);

impl Changes {
    fn push(&mut self, change: Change) {
        match (&change, &mut self.0[..]) {
            (Change::Delete | Change::Put(_), _) => self.0 = vec![change],
            // The counter exists from its first increment on, and deadlines do not touch its total.
            (Change::Add(delta), [.., Change::Add(sum)] | [.., Change::Add(sum), Change::Expire { .. }]) => {
                *sum += delta
            }
            (Change::Expire { keep_existing: false, .. }, [.., last @ Change::Expire { .. }]) => *last = change,
            (Change::Expire { unix_ms: fallback, .. }, [.., Change::Expire { unix_ms, .. }]) => {
                *unix_ms = if *unix_ms == 0 { *fallback } else { *unix_ms };
            }
            _ => self.0.push(change),
        }
    }

    fn bytes(&self) -> usize {
        if let Some(Change::Put(value)) = self.0.first() { value.len() } else { 0 }
    }

    fn apply(self, key: String, row: Option<BackupKey>) -> Result<Option<BackupKey>> {
        let (mut content, mut expires_unix_ms) = row.map_or((None, 0), |row| (row.content, row.expires_unix_ms));
        for change in self.0 {
            match change {
                Change::Delete => (content, expires_unix_ms) = (None, 0),
                Change::Put(value) => (content, expires_unix_ms) = (Some(Content::Value(value)), 0),
                Change::Add(delta) => {
                    let before: i128 = if let Some(Content::Total(total)) = &content { total.parse()? } else { 0 };
                    content = Some(Content::Total(before.wrapping_add(delta).to_string()));
                }
                Change::Expire { keep_existing, .. } if content.is_none() || keep_existing && expires_unix_ms > 0 => {}
                Change::Expire { unix_ms, .. } => expires_unix_ms = unix_ms,
            }
        }
        Ok(content.is_some().then_some(BackupKey { key, content, expires_unix_ms }))
    }
}

/// Emits `rows`, which are in order, as they are after `batches`. Those are read once for each `memory_bytes` of changed
/// keys.
pub fn roll_forward<B: Iterator<Item = Result<CommittedBatch>>>(
    rows: impl Iterator<Item = Result<BackupKey>>,
    stretches: &Stretches,
    mut batches: impl FnMut() -> Result<B>,
    memory_bytes: usize,
    mut emit: impl FnMut(BackupKey) -> Result<()>,
) -> Result<()> {
    let mut rows = rows.map(|row| row.map(|row| (id(&row), row))).peekable();
    let mut start = Some((Kind::Value, String::new()));
    while let Some(from) = start {
        let changed;
        (changed, start) = gather(batches()?, stretches, &from, memory_bytes)?;
        for (id, changes) in changed {
            let mut scanned = None;
            while let Some(row) = rows.next_if(|row| !row.as_ref().is_ok_and(|(next, _)| *next > id)) {
                match row? {
                    (next, row) if next == id => scanned = Some(row),
                    (_, row) => emit(row)?,
                }
            }
            changes.apply(id.1, scanned)?.map_or(Ok(()), &mut emit)?;
        }
    }
    rows.try_for_each(|row| emit(row?.1))
}

/// The changes to as many keys from `from` on as fit, and the first key that did not.
fn gather(
    batches: impl Iterator<Item = Result<CommittedBatch>>,
    stretches: &Stretches,
    from: &Id,
    memory_bytes: usize,
) -> Result<(BTreeMap<Id, Changes>, Option<Id>)> {
    let (mut changed, mut until, mut bytes) = (BTreeMap::<Id, Changes>::new(), None, 0);
    for batch in batches {
        let batch = batch?;
        let version = batch.version;
        for (id, change) in changes_in(batch) {
            if id < *from || until.as_ref().is_some_and(|until| id >= *until) || version <= stretches.version_of(&id) {
                continue;
            }
            let changes = changed.entry(id).or_insert_with_key(|(_, key)| {
                bytes += ENTRY_BYTES + key.len();
                Changes::default()
            });
            bytes -= changes.bytes();
            changes.push(change);
            bytes += changes.bytes();
            while bytes > memory_bytes
                && changed.len() > 1
                && let Some((id, changes)) = changed.pop_last()
            {
                bytes -= ENTRY_BYTES + id.1.len() + changes.bytes();
                until = Some(id);
            }
        }
    }
    Ok((changed, until))
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use tallygrid_proto::v1::{Expiry, Increment, Put};

    use super::*;

    const KEYS: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

    /// The grid's rules, one step at a time: each key's content and deadline.
    #[derive(Default)]
    struct Grid {
        values: BTreeMap<String, (Bytes, u64)>,
        counters: BTreeMap<String, (i128, u64)>,
        log: Vec<CommittedBatch>,
    }

    impl Grid {
        fn commit_any(&mut self, random: &mut Rng) {
            let mut batch = CommittedBatch { version: self.log.len() as u64 + 1, ..CommittedBatch::default() };
            for _ in 0..random.usize(1..4) {
                let key = random.choice(KEYS).unwrap().to_owned();
                match random.u8(..12) {
                    0 => batch.deletes.push(key),
                    1 => batch.counter_deletes.push(key),
                    2 => batch.puts.push(Put { key, value: vec![random.u8(..); random.usize(..300)].into() }),
                    3..9 => batch.expiries.push(Expiry {
                        key,
                        counter: random.bool(),
                        at_unix_ms: random.u64(..3),
                        after_ms: None,
                        keep_existing: random.bool(),
                    }),
                    _ => batch.increments.push(Increment { key, delta: random.i64(..) }),
                }
            }
            self.values.retain(|key, _| !batch.deletes.contains(key));
            self.counters.retain(|key, _| !batch.counter_deletes.contains(key));
            self.values.extend(batch.puts.iter().map(|put| (put.key.clone(), (put.value.clone(), 0))));
            for Increment { key, delta } in &batch.increments {
                self.counters.entry(key.clone()).or_default().0 += i128::from(*delta);
            }
            for Expiry { key, counter, at_unix_ms, keep_existing, .. } in &batch.expiries {
                let deadline = match counter {
                    true => self.counters.get_mut(key).map(|(_, deadline)| deadline),
                    false => self.values.get_mut(key).map(|(_, deadline)| deadline),
                };
                if let Some(deadline) = deadline.filter(|deadline| !keep_existing || **deadline == 0) {
                    *deadline = *at_unix_ms;
                }
            }
            self.log.push(batch);
        }

        fn rows(&self) -> Vec<BackupKey> {
            let row = |key: &String, content, expires_unix_ms| BackupKey {
                key: key.clone(),
                content: Some(content),
                expires_unix_ms,
            };
            let values = self.values.iter().map(|(key, (value, at))| row(key, Content::Value(value.clone()), *at));
            let counters = self.counters.iter().map(|(key, (sum, at))| row(key, Content::Total(sum.to_string()), *at));
            values.chain(counters).collect()
        }
    }

    #[test]
    fn a_scan_in_stretches_of_any_age_rolls_forward_to_the_grid_as_it_is_in_any_memory() -> Result<()> {
        for seed in 0..500 {
            let (mut random, mut grid) = (Rng::with_seed(seed), Grid::default());
            let (mut scanned, mut stretches, mut snapshot) = (Vec::new(), Stretches::default(), Vec::new());
            for next in [Kind::Value, Kind::Counter].into_iter().flat_map(|kind| KEYS.map(|key| (kind, key.into()))) {
                (0..random.usize(..20)).for_each(|_| grid.commit_any(&mut random));
                if stretches.0.is_empty() || random.bool() {
                    stretches.0.push((next.clone(), grid.log.len() as u64));
                    snapshot = grid.rows();
                }
                scanned.extend(snapshot.iter().filter(|row| id(row) == next).cloned().map(Ok));
            }
            let (batches, mut rolled) = (|| Ok(grid.log.iter().cloned().map(Ok)), Vec::new());
            roll_forward(scanned.into_iter(), &stretches, batches, random.usize(..5000), |row| {
                rolled.push(row);
                Ok(())
            })?;
            assert_eq!(rolled, grid.rows(), "seed {seed}");
        }
        Ok(())
    }
}
