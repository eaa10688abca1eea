//! How much a node takes on, over all of its keyspaces. Past any of these limits it refuses, and evicts nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tallygrid_proto::slots::Slots;
use tallygrid_proto::v1::Reason;

use crate::memory;

#[derive(Debug)]
pub struct Capacity {
    /// What the keys of its shard replicas may take.
    pub memory_bytes: u64,
    used_bytes: AtomicU64,
    pub(crate) watches: Slots,
    pub(crate) scans: Slots,
    /// Searches of undelivered batches. A scan that finds none free waits for delivery instead.
    pub(crate) searches: Slots,
    pub(crate) reads: Slots,
    /// The reads that are made for batches, which wait their turn so as to leave room for others.
    pub(crate) observations: Slots,
    pub(crate) read_bytes: Slots,
    pub(crate) commit_streams: Slots,
    /// Callers whose batches wait for room in a keyspace's queue.
    pub(crate) waiting_commits: Slots,
}

impl Capacity {
    /// By default keys may take half of the machine's memory, or of the cgroup's. The rest is for logs, queues,
    /// checkpoints and the pipelines.
    pub fn new(memory_bytes: Option<u64>) -> Arc<Self> {
        Arc::new(Self {
            memory_bytes: memory_bytes.or_else(|| Some(memory::usable_bytes()? / 2)).unwrap_or(u64::MAX / 2),
            used_bytes: 0.into(),
            watches: Slots::new(1024, "watches", Reason::TooManyWatches),
            scans: Slots::new(128, "scans", Reason::TooManyReads),
            searches: Slots::new(4, "searches", Reason::TooManyReads),
            reads: Slots::new(4096, "reads", Reason::TooManyReads),
            observations: Slots::new(1024, "reads for conditions", Reason::Overloaded),
            read_bytes: Slots::new(256 << 20, "bytes of reads", Reason::TooManyReads),
            commit_streams: Slots::new(1024, "commit streams", Reason::Overloaded),
            waiting_commits: Slots::new(32, "callers that wait to commit", Reason::Overloaded),
        })
    }

    /// An estimate of what the keys take.
    pub fn used_bytes(&self) -> u64 {
        self.used_bytes.load(Relaxed)
    }

    pub(crate) fn is_full(&self) -> bool {
        self.used_bytes() >= self.memory_bytes
    }

    pub(crate) fn usage(&self) -> Usage<'_> {
        Usage { capacity: self, bytes: 0 }
    }
}

/// One keyspace's part of a node's memory, which counts until this is dropped.
pub(crate) struct Usage<'a> {
    capacity: &'a Capacity,
    bytes: u64,
}

impl Usage<'_> {
    pub fn set(&mut self, bytes: u64) {
        self.capacity.used_bytes.fetch_add(bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes)), Relaxed);
    }
}

impl Drop for Usage<'_> {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keyspaces_fill_a_node_together() {
        let capacity = Capacity::new(Some(100));
        let (mut first, mut second) = (capacity.usage(), capacity.usage());
        first.set(90);
        first.set(60);
        assert!(!capacity.is_full());
        second.set(40);
        assert!(capacity.is_full());
        drop(first);
        assert_eq!(capacity.used_bytes(), 40);
    }

    #[test]
    fn the_default_limit_comes_from_the_machine() {
        assert!((1 << 20..1 << 50).contains(&Capacity::new(None).memory_bytes));
    }
}
