//! The totals that the latest batches returned, so that a batch that is sent again gets the same ones.

use std::collections::BTreeMap;
use std::io;

use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

use crate::disk::decode;
use crate::raft::Changes;
use crate::verdict::mix;
use crate::wire::Totals;

/// The first byte of its rows in a checkpoint.
pub const ROW: u8 = b't';

#[derive(Default)]
pub struct Returned {
    by_version: BTreeMap<u64, Totals>,
    count: usize,
    /// The first and last versions in the last checkpoint.
    saved: Option<(u64, u64)>,
}

impl Returned {
    pub fn get(&self, version: u64) -> Option<&Totals> {
        self.by_version.get(&version)
    }

    /// Forgets the oldest, down to `limit` totals.
    pub fn remember(&mut self, totals: Totals, limit: usize) {
        self.count += totals.totals.len();
        self.by_version.insert(totals.version, totals);
        while self.count > limit {
            self.count -= self.by_version.pop_first().map_or(0, |(_, oldest)| oldest.totals.len());
        }
    }

    pub fn write_changes(&mut self, changes: &mut Changes) {
        let kept = self.by_version.keys().next().copied().zip(self.by_version.keys().next_back().copied());
        let saved = std::mem::replace(&mut self.saved, kept);
        let first_kept = kept.map_or(u64::MAX, |(first, _)| first);
        if let Some((first_saved, _)) = saved.filter(|(first, _)| *first < first_kept) {
            changes.delete_range(&[&[ROW], &first_saved.to_be_bytes()], &[&[ROW], &first_kept.to_be_bytes()]);
        }
        for (version, totals) in self.by_version.range(saved.map_or(0, |(_, last)| last + 1)..) {
            changes.put(&[&[ROW], &version.to_be_bytes()], &totals.encode_to_vec());
        }
    }

    pub fn restore(&mut self, stored: &[u8]) -> io::Result<()> {
        let totals: Totals = decode(stored)?;
        self.saved = Some((self.saved.map_or(totals.version, |(first, _)| first), totals.version));
        self.remember(totals, usize::MAX);
        Ok(())
    }

    pub fn digest(&self) -> u64 {
        self.by_version.values().fold(0, |hash, totals| mix(hash, xxh3_64(&totals.encode_to_vec())))
    }
}
