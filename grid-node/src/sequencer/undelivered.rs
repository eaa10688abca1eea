//! What has been put in a range of keys, or added to it, since the shards were last known to be up to date.
//!
//! A scan can lay that over what the shards already have, and need not wait for a round of delivery. A delete or an expiry
//! in its range does make it wait.

use std::collections::BTreeMap;

use bytes::Bytes;
use memchr::memmem::Finder;
use tallygrid_proto::v1::{Counter, Kind, ScanRequest, ScanResponse, Value};

use super::batch::{fields_with, unpack};
use super::{Action, Batch, CommitLog, weight};
use crate::layout::{shard_of, shards_in};
use crate::shard::{is_in_range, text};
use crate::wire::{Chunk, ReadPoint, ScanPoint};

/// Past any of these, delivery is the cheaper way, since it serves later readers too.
const SEARCHED_BYTES: usize = 16 << 20;
const VISITED_CHUNKS: usize = 8192;
const CHANGED_KEYS: usize = 4096;
const PUT_BYTES: usize = 1 << 20;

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
        let (mut puts, mut gains, mut field) = (BTreeMap::new(), BTreeMap::<_, i128>::new(), Batch::default());
        let batches = self.chunks.iter().flat_map(|chunk| (chunk.first_version..).zip(unpack(&chunk.batches)));
        for (version, batch) in batches {
            for encoded in fields_with(batch, &prefix) {
                field.read(encoded)?;
                let Some(step) = field.steps.pop().filter(|step| is_in_range(step.key, range)) else { continue };
                let other_kind = if step.is_for_counter() { Kind::Value } else { Kind::Counter };
                if range.kind() == other_kind || version <= delivered[shard_of(step.hash, delivered.len())] {
                    continue;
                }
                match step.action {
                    Action::Guard { .. } => {}
                    _ if puts.len() + gains.len() >= CHANGED_KEYS => return None,
                    Action::Put(value) => _ = puts.insert(step.key, value),
                    Action::Add(delta) => *gains.entry(step.key).or_default() += i128::from(delta),
                    Action::Delete | Action::DeleteCounter | Action::Expire(_) => return None,
                }
            }
        }
        if puts.values().map(|value| value.len()).sum::<usize>() > PUT_BYTES {
            return None;
        }
        // A put takes a deadline away, and a gain leaves it to the shard's row.
        let value = |(key, put)| Value { key: text(key), value: Some(Bytes::copy_from_slice(put)), expires_unix_ms: 0 };
        let counter = |(key, gain): (_, i128)| Counter {
            key: text(key),
            total: gain.to_string(),
            exists: true,
            expires_unix_ms: 0,
        };
        let (values, counters) = (puts.into_iter().map(value).collect(), gains.into_iter().map(counter).collect());
        let undelivered = ScanResponse { version: self.point.version, values, counters };
        Some(ScanPoint { point: Some(self.point), undelivered: Some(undelivered) })
    }
}
