//! Commits the work of a process's partitions together.
//!
//! Every partition has meters of nearly every member, so each of its commits moves nearly every open total. In rounds,
//! with one batch for all partitions, the grid takes each increment once and not once for each of them.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashMapExt};
use parking_lot::Mutex;
use tallygrid_client::{Batch, Client, Error};
use tallygrid_proto::limits::BATCH_BYTES;
use tallygrid_proto::v1::TotalIncrements;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use crate::compute::compute;
use crate::metering::ledger::increments;
use crate::metering::totals::deltas;

/// A round is followed by a pause in step with its size. More readings then share the next one's increments.
const PAUSE_PER_INCREMENT: Duration = Duration::from_micros(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(45);
/// How long a round waits for partitions that have something to commit. One that misses it gets a round of its own.
const GATHERING: Duration = Duration::from_millis(8);
/// A larger entry is committed alone.
const ENTRY_BYTES: usize = 2 << 20;
/// Further partitions wait to hand theirs in.
const WAITING_ENTRIES: usize = 64;

#[derive(Clone)]
pub struct Clerk {
    rounds: Arc<Rounds>,
    entries: mpsc::Sender<(Entry, Reply)>,
}

struct Rounds {
    grid: Client,
    next: Mutex<Instant>,
    /// Each [`Turn`] holds a reference.
    expected: Arc<()>,
}

/// One partition's atomic batch, with its increments apart.
#[derive(Clone, Default)]
pub struct Entry {
    pub batch: Batch,
    pub parts: Arc<[TotalIncrements]>,
}

type Reply = oneshot::Sender<Result<u64, Error>>;

/// When a partition is to commit. While it lives, a round waits a little for that partition.
pub struct Turn {
    pub due: Instant,
    _expected: Arc<()>,
}

impl Clerk {
    pub fn spawn(grid: Client) -> Self {
        let rounds = Arc::new(Rounds { grid, next: Instant::now().into(), expected: Arc::default() });
        let (entries, waiting) = mpsc::channel(WAITING_ENTRIES);
        tokio::spawn(rounds.clone().run(waiting));
        Self { rounds, entries }
    }

    pub fn next_turn(&self) -> Turn {
        Turn { due: *self.rounds.next.lock(), _expected: self.rounds.expected.clone() }
    }

    /// As [`Client::commit`]. The guards of other partitions have no bearing on the outcome.
    pub async fn commit(&self, entry: Entry) -> Result<u64, Error> {
        if entry.bytes() > ENTRY_BYTES {
            return self.rounds.commit(&[entry], Instant::now()).await;
        }
        let stopped = || Error::Unknown("the runtime has stopped".into());
        let (reply, outcome) = oneshot::channel();
        self.entries.send((entry, reply)).await.map_err(|_| stopped())?;
        outcome.await.map_err(|_| stopped())?
    }
}

impl Rounds {
    async fn run(self: Arc<Self>, mut waiting: mpsc::Receiver<(Entry, Reply)>) {
        while let Some((first, reply)) = waiting.recv().await {
            let (started, mut entries, mut replies) = (Instant::now(), vec![first], vec![reply]);
            while entries.len() < Arc::strong_count(&self.expected) - 1
                && entries.iter().map(Entry::bytes).sum::<usize>() + 2 * ENTRY_BYTES <= BATCH_BYTES
                && let Ok(Some((entry, reply))) = timeout_at(started + GATHERING, waiting.recv()).await
            {
                entries.push(entry);
                replies.push(reply);
            }
            let outcome = self.commit(&entries, started).await;
            let is_disputed = entries.len() > 1 && matches!(outcome, Err(Error::GuardFailed(_) | Error::TooOld(_)));
            for (entry, reply) in entries.into_iter().zip(replies) {
                drop(reply.send(if is_disputed { self.commit(&[entry], started).await } else { outcome.clone() }));
            }
        }
    }

    async fn commit(&self, entries: &[Entry], started: Instant) -> Result<u64, Error> {
        let (batch, increments) = compute(|| join(entries));
        {
            // A late partition does not move the next round, and so falls into step again.
            let mut next = self.next.lock();
            if started >= *next {
                *next = started + PAUSE_PER_INCREMENT.mul_f64(increments as f64).min(LONGEST_PAUSE);
            }
        }
        self.grid.commit(batch).await
    }
}

impl Entry {
    /// The most that it adds to a batch.
    pub fn bytes(&self) -> usize {
        self.batch.encoded_len() + self.parts.iter().map(part_bytes).sum::<usize>()
    }
}

/// The most that a part adds to a batch.
pub fn part_bytes(part: &TotalIncrements) -> usize {
    /// Three tags, two lengths and a delta, less the line feed after the key.
    const INCREMENT_BYTES: usize = 16;
    part.keys.len() + INCREMENT_BYTES * part.deltas.len()
}

/// One batch that does what all the entries do, and the number of totals that it moves.
fn join(entries: &[Entry]) -> (Batch, usize) {
    let parts = || entries.iter().flat_map(|entry| &*entry.parts);
    let mut places = HashMap::with_capacity(parts().map(|part| part.deltas.len()).max().unwrap_or(0));
    // In the order in which they came, which compresses far better than a hash table's.
    let mut sums: Vec<(&str, i128)> = Vec::new();
    for (key, delta) in parts().flat_map(increments) {
        let place = *places.entry(key).or_insert_with(|| {
            sums.push((key, 0));
            sums.len() - 1
        });
        sums[place].1 += i128::from(delta);
    }
    let mut batch = Batch::new();
    entries.iter().for_each(|entry| _ = batch.append(&entry.batch));
    for &(key, sum) in &sums {
        deltas(sum).for_each(|delta| _ = batch.add(key, delta));
    }
    (batch, sums.len())
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use tallygrid_proto::v1::CommitRequest;

    use super::*;

    #[test]
    fn joined_entries_keep_every_guard_and_add_up_past_64_bits() {
        let entry = |name: &str, deltas: [i64; 3]| {
            let mut batch = Batch::new();
            batch.guard(name, 7).put(name, "progress");
            Entry {
                batch,
                parts: [TotalIncrements { keys: format!("all\nbig\n{name}\n"), deltas: deltas.into() }].into(),
            }
        };
        let entries = [entry("a", [1, i64::MAX, i64::MIN + 1]), entry("b", [2, 5, 4])];
        assert!(join(&entries[..1]).0.encoded_len() <= entries[0].bytes());
        let joined = CommitRequest::decode(&*join(&entries).0.into_request(1, 1)).unwrap();
        assert_eq!(Vec::from_iter(joined.guards.iter().map(|guard| &*guard.key)), ["a", "b"]);
        assert_eq!(Vec::from_iter(joined.puts.iter().map(|put| &*put.key)), ["a", "b"]);
        assert_eq!(
            Vec::from_iter(joined.increments.iter().map(|add| (&*add.key, add.delta))),
            [("all", 3), ("big", i64::MAX), ("big", 5), ("a", i64::MIN + 1), ("b", 4)]
        );
    }
}
