//! What a range of keys has gained since the shards were last known to be up to date.
//!
//! Increments commute, so a scan can take what the shards already have and add these, and need not wait for a round of
//! delivery. Any other change to its range does make it wait.

use std::collections::BTreeMap;

use memchr::memmem::Finder;
use tallygrid_proto::v1::{Kind, ScanRequest};

use super::{Action, Batch, CommitLog, each_batch, weight};
use crate::layout::{shard_of, shards_in};
use crate::shard::{is_in_range, text};
use crate::wire::{Chunk, ReadPoint, ScanPoint};

/// Past any of these, delivery is the cheaper way, since it serves later readers too.
const SEARCHED_BYTES: usize = 16 << 20;
const VISITED_CHUNKS: usize = 8192;
const GAINING_COUNTERS: usize = 4096;

pub struct Undelivered {
    /// With each shard's last delivered write.
    point: ReadPoint,
    chunks: Vec<Chunk>,
    pub bytes: usize,
}

impl Undelivered {
    /// Takes only references, so that the search needs no lock.
    pub fn of(log: &CommitLog) -> Option<Self> {
        let (delivered, mut chunks, mut bytes) = (&log.head.delivered, Vec::new(), 0);
        let behind = delivered.iter().zip(&log.head.last_writes).filter(|(delivered, last)| delivered < last);
        let start = behind.map(|(delivered, _)| *delivered).min().unwrap_or(log.head.version);
        for (visited, chunk) in log.after(start).enumerate() {
            if shards_in(chunk.shards).any(|shard| delivered[shard] < chunk.last_version) {
                bytes += weight(chunks.push_mut(chunk.clone()));
            }
            if bytes > SEARCHED_BYTES || visited >= VISITED_CHUNKS {
                return None;
            }
        }
        Some(Self { point: ReadPoint { version: log.head.version, last_writes: delivered.clone() }, chunks, bytes })
    }

    /// `None` if the scan must wait for delivery.
    pub fn scan_point(self, range: &ScanRequest) -> Option<ScanPoint> {
        let (prefix, delivered) = (Finder::new(&range.prefix), &self.point.last_writes);
        let (mut gains, mut batch, mut must_wait) = (BTreeMap::<&[u8], i128>::new(), Batch::default(), false);
        for chunk in self.chunks.iter().filter(|chunk| prefix.find(&chunk.batches).is_some()) {
            each_batch(chunk, &mut batch, |version, batch| {
                for step in batch.steps.iter().filter(|step| is_in_range(step.key, range)) {
                    let other_kind = if step.is_for_counter() { Kind::Value } else { Kind::Counter };
                    if range.kind() == other_kind || version <= delivered[shard_of(step.hash, delivered.len())] {
                        continue;
                    }
                    match step.action {
                        Action::Guard { .. } => {}
                        Action::Add(delta) if gains.len() < GAINING_COUNTERS => {
                            *gains.entry(step.key).or_default() += i128::from(delta)
                        }
                        _ => must_wait = true,
                    }
                }
            });
            if must_wait {
                return None;
            }
        }
        let gains = gains.into_iter().map(|(key, gain)| (text(key), gain.into())).collect();
        Some(ScanPoint { point: Some(self.point), gains })
    }
}
