//! The committed batches that are still needed, kept once for two uses.
//!
//! The latest ones, up to a byte limit, serve watches and say how old a guard may be. A shard's outbox is those that
//! touch it and that it is not yet known to have applied, however old they are.

use std::collections::BTreeMap;
use std::io;
use std::ops::Bound::{Excluded, Included, Unbounded};

use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

use crate::disk::decode;
use crate::layout::shards_in;
use crate::raft::Changes;
use crate::verdict::mix;
use crate::wire::{Chunk, SequencerHead};

/// The first bytes of its rows in a checkpoint. The head sorts first, since restoring a chunk needs it.
pub const HEAD_ROW: u8 = b'a';
pub const CHUNK_ROW: u8 = b'c';

/// These decide verdicts, so all replicas must have the same.
#[derive(Clone, Copy)]
pub struct Limits {
    pub window_bytes: usize,
    /// Batches that touch a shard are turned away while its outbox holds this much.
    pub outbox_bytes: usize,
    /// How many returned totals are remembered for batches that are sent again.
    pub returned_totals: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { window_bytes: 32 << 20, outbox_bytes: 64 << 20, returned_totals: 1 << 18 }
    }
}

pub struct CommitLog {
    pub limits: Limits,
    pub head: SequencerHead,
    /// By last version.
    chunks: BTreeMap<u64, Chunk>,
    /// The weight of the chunks above the floor.
    window_bytes: usize,
    outbox_bytes: Vec<usize>,
    saved_version: u64,
    /// The saved chunks that have gone since.
    dropped: Vec<u64>,
}

pub fn weight(chunk: &Chunk) -> usize {
    const OVERHEAD_BYTES: usize = 128;
    OVERHEAD_BYTES + chunk.batches.len()
}

impl CommitLog {
    pub fn new(shards: usize, limits: Limits) -> Self {
        let head = SequencerHead { last_writes: vec![0; shards], delivered: vec![0; shards], ..Default::default() };
        let outbox_bytes = vec![0; shards];
        Self {
            limits,
            head,
            chunks: BTreeMap::new(),
            window_bytes: 0,
            outbox_bytes,
            saved_version: 0,
            dropped: Vec::new(),
        }
    }

    pub fn shards(&self) -> usize {
        self.outbox_bytes.len()
    }

    /// The set of shards whose outbox is full.
    pub fn backlogged_shards(&self) -> u64 {
        self.outbox_bytes.iter().rev().fold(0, |set, bytes| set << 1 | u64::from(*bytes >= self.limits.outbox_bytes))
    }

    /// The chunks with batches after a version.
    pub fn after(&self, version: u64) -> impl Iterator<Item = &Chunk> {
        self.chunks.range((Excluded(version), Unbounded)).map(|(_, chunk)| chunk)
    }

    pub fn push(&mut self, chunk: Chunk) {
        self.head.version = chunk.last_version;
        shards_in(chunk.shards).for_each(|shard| self.head.last_writes[shard] = chunk.last_version);
        self.insert(chunk);
        while self.window_bytes > self.limits.window_bytes {
            let Some((floor, bytes)) =
                self.after(self.head.floor).next().map(|oldest| (oldest.last_version, weight(oldest)))
            else {
                break;
            };
            self.head.floor = floor;
            self.window_bytes -= bytes;
            self.drop_if_unneeded(floor);
        }
    }

    /// Trims a shard's outbox.
    pub fn delivered(&mut self, shard: usize, version: u64) {
        let (before, version) = (self.head.delivered[shard], version.min(self.head.last_writes[shard]));
        if version <= before {
            return;
        }
        self.head.delivered[shard] = version;
        let mut below_floor = Vec::new();
        for (last_version, chunk) in self.chunks.range((Excluded(before), Included(version))) {
            if chunk.shards >> shard & 1 == 1 {
                self.outbox_bytes[shard] -= weight(chunk);
                below_floor.extend((*last_version <= self.head.floor).then_some(*last_version));
            }
        }
        below_floor.into_iter().for_each(|last_version| self.drop_if_unneeded(last_version));
    }

    /// Adds a chunk that the head already counts.
    pub fn insert(&mut self, chunk: Chunk) {
        if chunk.last_version > self.head.floor {
            self.window_bytes += weight(&chunk);
        }
        for shard in shards_in(chunk.shards).filter(|shard| chunk.last_version > self.head.delivered[*shard]) {
            self.outbox_bytes[shard] += weight(&chunk);
        }
        self.chunks.insert(chunk.last_version, chunk);
    }

    /// For a chunk at or below the floor.
    fn drop_if_unneeded(&mut self, last_version: u64) {
        if shards_in(self.chunks[&last_version].shards).all(|shard| self.head.delivered[shard] >= last_version) {
            self.chunks.remove(&last_version);
            self.dropped.extend((last_version <= self.saved_version).then_some(last_version));
        }
    }

    pub fn write_changes(&mut self, changes: &mut Changes) {
        changes.put(&[&[HEAD_ROW]], &self.head.encode_to_vec());
        // As a range wherever that is possible, since only that frees the files of bulky rows.
        let oldest = self.chunks.first_key_value().map_or(self.head.version + 1, |(version, _)| *version);
        if !self.dropped.is_empty() {
            changes.delete_range(&[&[CHUNK_ROW]], &[&[CHUNK_ROW], &oldest.to_be_bytes()]);
        }
        for version in self.dropped.drain(..).filter(|version| *version > oldest) {
            changes.delete(&[&[CHUNK_ROW], &version.to_be_bytes()]);
        }
        let chunks: Vec<Chunk> = self.after(self.saved_version).cloned().collect();
        changes.later(move |changes| {
            let row = |chunk: &Chunk| {
                ([&[CHUNK_ROW][..], &chunk.last_version.to_be_bytes()].concat(), chunk.encode_to_vec().into())
            };
            changes.put_all(chunks.len(), chunks.iter().map(weight).sum(), chunks.iter().map(row));
        });
        self.saved_version = self.head.version;
    }

    pub fn restore_head(&mut self, stored: &[u8]) -> io::Result<()> {
        self.head = decode(stored)?;
        self.saved_version = self.head.version;
        Ok(())
    }

    pub fn digest(&self) -> u64 {
        let head =
            self.outbox_bytes.iter().fold(xxh3_64(&self.head.encode_to_vec()), |hash, bytes| mix(hash, *bytes as u64));
        self.chunks.values().fold(head, |hash, chunk| mix(mix(hash, chunk.last_version), xxh3_64(&chunk.batches)))
    }
}

/// Visits the batches of a chunk with their versions.
pub fn each_batch<'a>(chunk: &'a Chunk, batch: &mut super::Batch<'a>, mut visit: impl FnMut(u64, &super::Batch<'a>)) {
    for (version, encoded) in (chunk.first_version..).zip(super::batch::unpack(&chunk.batches)) {
        batch.read(encoded).expect("a batch is read before it commits");
        visit(version, batch);
    }
}
