//! Brings committed batches to the shards. It runs on the sequencer's leader, so batches are split and summed once.
//!
//! Nothing here is needed for safety. A run is made of committed batches and names the one before it, so whatever a
//! deposed leader still sends is either next or ignored.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use tokio::time::{Instant, MissedTickBehavior, interval};
use tonic::Status;

use super::Grid;
use crate::bounded::up_to;
use crate::layout::{GroupId, shards_in};
use crate::raft::Group;
use crate::sequencer::runs::{self, Order};
use crate::sequencer::weight;
use crate::verdict::only_result;
use crate::wire::sequencer_command::Command;
use crate::wire::{Chunk, SequencerHead, ShardCommand, ShardVersions, call::Body};

/// Batches that nobody reads wait until there are this many, or for this long. The more, the more increments to one
/// key are summed; the fewer, the sooner a reader is answered.
const LINGER_BYTES: usize = 4 << 20;
const LINGER: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(100);
/// The batches that one round takes.
const ROUND_BYTES: usize = 16 << 20;
/// A round of more is made away from the runtime's workers.
const INLINE_ROUND_BYTES: usize = 128 << 10;

/// The versions that readers are waiting for, by shard.
pub struct Demand {
    cuts: Mutex<Vec<BTreeSet<u64>>>,
    raised: Notify,
}

impl Demand {
    pub fn new(shards: usize) -> Self {
        Self { cuts: Mutex::new(vec![BTreeSet::new(); shards]), raised: Notify::new() }
    }

    /// Asks for a set of shards to get their last writes now, in runs that end there.
    pub fn cut(&self, shards: u64, head: &SequencerHead) {
        let mut cuts = self.cuts.lock();
        for shard in shards_in(shards).filter(|shard| head.last_writes.get(*shard) > head.delivered.get(*shard)) {
            cuts[shard].insert(head.last_writes[shard]);
            self.raised.notify_one();
        }
    }
}

/// What is known of one shard.
#[derive(Clone, Default)]
struct Progress {
    applied: u64,
    is_being_sent: bool,
    /// It should be sent what it lacks, whether or not a reader waits.
    is_due: bool,
}

impl Grid {
    pub async fn deliver(self: Arc<Self>, sequencer: Arc<Group>) -> anyhow::Result<()> {
        loop {
            sequencer.when_leading(self.deliver_as_leader()).await.transpose()?;
        }
    }

    async fn deliver_as_leader(self: &Arc<Self>) -> anyhow::Result<()> {
        let mut shards = vec![Progress::default(); self.shards.len()];
        let (mut sending, mut trimming) = (JoinSet::<(usize, Result<u64, Status>)>::new(), JoinSet::new());
        let mut last_round = (Instant::now(), 0);
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(sent) = sending.join_next() => {
                    for sent in std::iter::once(sent).chain(std::iter::from_fn(|| sending.try_join_next())) {
                        let (shard, applied) = sent?;
                        shards[shard].is_being_sent = false;
                        shards[shard].applied = shards[shard].applied.max(applied.unwrap_or(0));
                    }
                }
                () = self.demand.raised.notified() => {}
                _ = ticks.tick() => {
                    if let Some(version) = self.is_round_due(last_round) {
                        last_round = (Instant::now(), version);
                        shards.iter_mut().for_each(|shard| shard.is_due = true);
                    }
                    trimming.try_join_next().transpose()?;
                    if let Some(trim) = trimming.is_empty().then(|| self.trim(&shards)).flatten() {
                        trimming.spawn(trim);
                    }
                }
            }
            // Shards go together unless a reader waits, since one pass over the batches then serves them all.
            let (chunks, orders) = self.plan(&mut shards);
            if chunks.is_empty() {
                continue;
            }
            let is_small = chunks.iter().map(weight).sum::<usize>() <= INLINE_ROUND_BYTES;
            let build = move || {
                let runs = runs::build(&chunks, &orders).into_iter().enumerate().filter(|(_, runs)| !runs.is_empty());
                runs.map(|(shard, runs)| (shard, ShardCommand { runs }.encode_to_vec())).collect::<Vec<_>>()
            };
            for (shard, command) in if is_small { build() } else { tokio::task::spawn_blocking(build).await? } {
                shards[shard].is_being_sent = true;
                let grid = self.clone();
                let send =
                    async move { grid.ask_leader(GroupId::Shard(shard as u32), Body::Propose(command.into())).await };
                sending.spawn(send.map(move |reply| (shard, reply.and_then(only_result))));
            }
        }
    }

    /// The latest version, if enough has been committed or enough time has passed since a round began.
    fn is_round_due(&self, (began, version): (Instant, u64)) -> Option<u64> {
        let log = &self.sequencer.lock().log;
        let bytes: usize = log.after(version).take_while(up_to(LINGER_BYTES, weight)).map(weight).sum();
        (bytes >= LINGER_BYTES || began.elapsed() >= LINGER).then_some(log.head.version)
    }

    /// The batches for the next round, and which shards take which.
    fn plan(&self, shards: &mut [Progress]) -> (Vec<Chunk>, Vec<Option<Order>>) {
        let log = &self.sequencer.lock().log;
        let mut cuts = self.demand.cuts.lock();
        let order = |(index, shard): (usize, &mut Progress)| {
            shard.applied = shard.applied.max(log.head.delivered[index]);
            cuts[index].retain(|cut| *cut > shard.applied);
            let is_wanted = !shard.is_being_sent && (std::mem::take(&mut shard.is_due) || !cuts[index].is_empty());
            (is_wanted && shard.applied < log.head.last_writes[index])
                .then(|| Order { after: shard.applied, cuts: cuts[index].clone() })
        };
        let orders: Vec<Option<Order>> = shards.iter_mut().enumerate().map(order).collect();
        let Some(start) = orders.iter().flatten().map(|order| order.after).min() else { return (Vec::new(), orders) };

        let (mut chunks, mut bytes) = (Vec::new(), 0);
        for chunk in log.after(start).filter(|chunk| runs::takers(chunk, &orders) != 0) {
            if bytes >= ROUND_BYTES {
                // There is more than a round can take, so the rest does not linger.
                shards.iter_mut().for_each(|shard| shard.is_due = true);
                break;
            }
            bytes += weight(chunk);
            chunks.push(chunk.clone());
        }
        (chunks, orders)
    }

    /// Tells the sequencer what the shards have, if that is news. A failure is made up for by the next one.
    fn trim(self: &Arc<Self>, shards: &[Progress]) -> Option<impl Future<Output = ()> + use<>> {
        let versions: Vec<u64> = shards.iter().map(|shard| shard.applied).collect();
        let is_news =
            versions.iter().zip(&self.sequencer.lock().log.head.delivered).any(|(applied, known)| applied > known);
        let grid = self.clone();
        is_news.then_some(async move {
            drop(grid.propose_to_sequencer(Command::Delivered(ShardVersions { versions })).await)
        })
    }
}
