//! What a node does for a keyspace's keys unasked: it has those deleted that have expired, and has the keyspace stop
//! growing while its memory is full. Both only propose, and the sequencer decides, so no replica acts on its own clock
//! or its own settings.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tonic::Status;

use super::Grid;
use crate::host::PATIENCE;
use crate::layout::GroupId;
use crate::shard::Shard;
use crate::wire::sequencer_command::Command;
use crate::wire::{MemoryReport, Sweep};

const TICK: Duration = Duration::from_millis(200);
/// Between sweeps, while keys are due.
const SWEEP_PAUSE: Duration = Duration::from_millis(10);
/// A full node says so this often. One that has been silent for one to two of `REPORT_AGE` is taken to be gone.
const REPORT_INTERVAL: Duration = Duration::from_secs(2);
const REPORT_AGE: Duration = Duration::from_secs(10);

pub fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}

impl Grid {
    pub(super) async fn keep_keys(self: Arc<Self>) -> anyhow::Result<()> {
        tokio::join!(self.sweep_expired(), self.report_memory(), self.age_memory_reports());
        Ok(())
    }

    fn leads(&self, group: GroupId) -> bool {
        self.host.replica(group.within(self.keyspace.number)).is_some_and(|replica| replica.is_leader())
    }

    async fn sweep_expired(&self) {
        loop {
            let led = (0..self.shards.len()).filter(|shard| self.leads(GroupId::Shard(*shard as u32)));
            let sweeps = join_all(led.map(|shard| timeout(PATIENCE, self.sweep(shard)))).await;
            sleep(if sweeps.iter().any(|swept| matches!(swept, Ok(Ok(true)))) { SWEEP_PAUSE } else { TICK }).await;
        }
    }

    /// Proposes the deletion of a shard's first expired keys, and says whether there were any.
    async fn sweep(&self, shard: usize) -> Result<bool, Status> {
        let due_after = |last_write| {
            let due = move |shard: &mut Shard| (shard.version >= last_write).then(|| shard.due(unix_ms()));
            self.shards[shard].when(due)
        };
        if due_after(0).await.is_none() {
            return Ok(false);
        }
        // The version of a shard that is seldom written may be too old for the sequencer to check against.
        let point = self.read_point(1 << shard).await?;
        let Some(sweep) = due_after(point.last_writes[shard]).await else { return Ok(false) };
        let sweep = Sweep { version: sweep.version.max(point.version), ..sweep };
        self.propose_to_sequencer(Command::Sweep(sweep)).await.map(|_| true)
    }

    async fn report_memory(&self) {
        let mut usage = self.capacity.usage();
        // Nothing is said at the start, when the replicas are still empty. What was said before a restart ages out.
        let (mut reported, mut reported_at) = (Some(0), Instant::now());
        loop {
            let (mut bytes, mut held) = (0, 0);
            for (index, shard) in (0..).zip(&self.shards) {
                if self.host.replica(GroupId::Shard(index).within(self.keyspace.number)).is_some() {
                    bytes += shard.when(|shard| Some(shard.bytes() as u64)).await;
                    held |= 1 << index;
                }
            }
            usage.set(bytes);
            let full_shards = if self.capacity.is_full() { held } else { 0 };
            if reported != Some(full_shards) || (full_shards != 0 && reported_at.elapsed() >= REPORT_INTERVAL) {
                if full_shards != 0 && reported == Some(0) {
                    let limit_bytes = self.capacity.memory_bytes;
                    tracing::warn!(limit_bytes, "the node's memory is full, so puts and increments are refused");
                }
                let report = Command::Memory(MemoryReport { node: self.host.number, full_shards });
                reported = self.propose_to_sequencer(report).await.ok().map(|_| full_shards);
                reported_at = Instant::now();
            }
            sleep(TICK).await;
        }
    }

    async fn age_memory_reports(&self) {
        loop {
            sleep(REPORT_AGE).await;
            if self.leads(GroupId::Sequencer) && !self.sequencer.lock().log.head.full_nodes.is_empty() {
                // A failure is made up for by the next one.
                let _ = self.propose_to_sequencer(Command::AgeMemoryReports(true)).await;
            }
        }
    }
}
