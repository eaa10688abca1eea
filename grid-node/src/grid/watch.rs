//! Watches, served response by response from any replica of the sequencer. A watcher holds nothing but its
//! version, so a slow one costs no memory: it is told when it has fallen out of the commit log.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use memchr::memmem::Finder;
use tallygrid_proto::v1::{CommittedBatch, Expiry, Increment, Put, Reason, WatchRequest, WatchResponse};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tonic::Status;

use super::{Grid, check_bounds};
use crate::bounded::up_to;
use crate::layout::GroupId;
use crate::peer::{Failure, decode_reply};
use crate::sequencer::{Action, Batch, CommitLog, each_batch, weight};
use crate::shard::text;
use crate::wire::{Chunk, WatchStep, call::Body};

/// A watch that has nothing to send says so this often, having checked that its node is not cut off.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
/// The longest that a healthy replica takes over one response.
pub const WATCH_STEP_TIME: Duration = PROGRESS_INTERVAL.saturating_mul(2);
/// The rest that a watch takes after batches that were not for it, so that a busy grid does not wake it for each.
const NO_MATCH_PAUSE: Duration = Duration::from_millis(10);
/// The batches that a watch looks through at a time.
const STRIDE_BYTES: usize = 512 << 10;

/// One response in the making.
struct Step<'a> {
    grid: &'a Grid,
    prefix: Finder<'a>,
    through_version: u64,
}

impl Grid {
    pub async fn watch(
        self: Arc<Self>,
        request: WatchRequest,
    ) -> Result<impl Stream<Item = Result<WatchResponse, Status>>, Status> {
        check_bounds(&[&request.prefix])?;
        let latest = self.read_point(0).await?.version;
        let through_version = request.after_version.unwrap_or(latest);
        if through_version > latest {
            return Err(Reason::VersionAhead
                .status(format!("the grid has not reached version {through_version}: it is at {latest}")));
        }
        let step = WatchStep { prefix: request.prefix, after_version: through_version, is_first: true };
        let first = self.ask_for_step(step.clone()).await?;
        let rest = stream::try_unfold((self, WatchStep { is_first: false, ..step }), |(grid, step)| async move {
            let response = grid.ask_for_step(step.clone()).await?;
            let next = WatchStep { after_version: response.through_version, ..step };
            Ok(Some((response, (grid, next))))
        });
        Ok(stream::iter([Ok(first)]).chain(rest))
    }

    async fn ask_for_step(&self, step: WatchStep) -> Result<WatchResponse, Status> {
        decode_reply(self.ask_any_replica(GroupId::Sequencer, Body::Watch(step)).await?)
    }

    pub(super) async fn watch_here(&self, request: WatchStep) -> Result<WatchResponse, Failure> {
        let through_version = request.after_version;
        let mut step = Step { grid: self, prefix: Finder::new(&request.prefix), through_version };
        if !request.is_first {
            return Ok(step.next().await?);
        }
        step.stride(&self.sequencer.lock().log).transpose()?;
        Ok(WatchResponse { batches: Vec::new(), through_version })
    }
}

impl Step<'_> {
    async fn next(&mut self) -> Result<WatchResponse, Status> {
        let (mut batches, deadline) = (Vec::new(), Instant::now() + PROGRESS_INTERVAL);
        while batches.is_empty() && Instant::now() < deadline {
            let Ok(chunks) =
                timeout_at(deadline, self.grid.sequencer.when(|sequencer| self.stride(&sequencer.log))).await
            else {
                self.check_replica().await?;
                break;
            };
            let chunks = chunks?;
            chunks.iter().for_each(|chunk| self.collect(chunk, &mut batches));
            if batches.is_empty() && chunks.iter().map(weight).sum::<usize>() < STRIDE_BYTES {
                sleep(NO_MATCH_PAUSE).await;
            }
            tokio::task::consume_budget().await;
        }
        Ok(WatchResponse { batches, through_version: self.through_version })
    }

    /// Silence is news only from a replica that keeps up. Otherwise the watcher is better off at another.
    async fn check_replica(&self) -> Result<(), Status> {
        let latest = self.grid.read_point(0).await?.version;
        let caught_up = self.grid.sequencer.when(|sequencer| (sequencer.log.head.version >= latest).then_some(()));
        timeout(PROGRESS_INTERVAL, caught_up).await.map_err(|_| Status::unavailable("this node is behind"))
    }

    /// The next chunks, or `None` if there are none yet.
    fn stride(&self, log: &CommitLog) -> Option<Result<Vec<Chunk>, Status>> {
        if self.through_version < log.head.floor {
            let (from, floor) = (self.through_version, log.head.floor);
            return Some(Err(Reason::VersionTooOld.status(format!(
                "the batches after version {from} are compacted up to {floor}: scan, then watch after the scan's version"
            ))));
        }
        let chunks: Vec<Chunk> =
            log.after(self.through_version).take_while(up_to(STRIDE_BYTES, weight)).cloned().collect();
        (!chunks.is_empty()).then_some(Ok(chunks))
    }

    fn collect(&mut self, chunk: &Chunk, batches: &mut Vec<CommittedBatch>) {
        let after = std::mem::replace(&mut self.through_version, chunk.last_version);
        // Far quicker than reading the batches, and most chunks have nothing for most watches.
        if self.prefix.find(&chunk.batches).is_none() {
            return;
        }
        each_batch(chunk, &mut Batch::default(), |version, batch| {
            let mut part = CommittedBatch::default();
            for step in batch.steps.iter().filter(|step| version > after && step.key.starts_with(self.prefix.needle()))
            {
                let key = text(step.key);
                match step.action {
                    Action::Guard { .. } => {}
                    Action::Delete => part.deletes.push(key),
                    Action::DeleteCounter => part.counter_deletes.push(key),
                    Action::Put(value) => part.puts.push(Put { key, value: Bytes::copy_from_slice(value) }),
                    Action::Add(delta) => part.increments.push(Increment { key, delta }),
                    Action::Expire(expiry) => part.expiries.push(Expiry {
                        key,
                        counter: expiry.counter,
                        at_unix_ms: expiry.deadline(chunk.unix_ms),
                        after_ms: None,
                        keep_existing: expiry.keep_existing,
                    }),
                }
            }
            if part != CommittedBatch::default() {
                batches.push(CommittedBatch { version, expired: batch.is_sweep(), ..part });
            }
        });
    }
}
