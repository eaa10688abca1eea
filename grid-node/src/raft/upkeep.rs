//! What each replica does on the node's timer: heartbeats, quick elections, checkpoints and purges.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use openraft::LogIdOptionExt;
use openraft::errors::Fatal;
use tokio::time::{Instant, MissedTickBehavior, interval};

use super::group::TICK;
use super::{Group, Types};
use crate::layout::{GroupId, GroupPath, number_of};
use crate::peer::Peers;

/// A group that writes little is checkpointed after this long, which frees its log and its trimmed records.
const CHECKPOINT_AGE: Duration = Duration::from_secs(30);
/// How many checkpoints' worth of log a leader keeps for a follower that is away. Past that, it sends a snapshot.
const CHECKPOINTS_KEPT_FOR_ABSENT: usize = 4;
/// How much log it keeps for one that answers. Installing a large snapshot takes a while, and is of no use if the
/// entries after it are gone by then.
const BYTES_KEPT_FOR_PRESENT: u64 = 4 << 30;

/// Looks after the groups until one of them fails.
pub async fn keep_up(groups: impl Fn() -> Vec<Arc<Group>>, peers: &Peers, checkpoint_bytes: u64) -> anyhow::Result<()> {
    let mut replicas: BTreeMap<GroupPath, Upkeep> = BTreeMap::new();
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        peers.ping();
        replicas.retain(|_, replica| !replica.group.retired.is_cancelled());
        for group in groups() {
            let replica = replicas.entry(group.path).or_insert_with(|| Upkeep::new(group, checkpoint_bytes));
            if let Err(error) = replica.tick(peers).await
                && !replica.group.retired.is_cancelled()
            {
                return Err(error).with_context(|| format!("{} has failed", replica.group.name));
            }
        }
    }
}

struct Upkeep {
    group: Arc<Group>,
    checkpoint_bytes: u64,
    last_checkpoint: Instant,
    /// The ends of the checkpoints whose log is not yet purged, oldest first.
    unpurged: VecDeque<u64>,
    leader: Option<u64>,
}

impl Upkeep {
    fn new(group: Arc<Group>, checkpoint_bytes: u64) -> Self {
        let checkpoint_bytes = match group.path.id {
            // Its checkpoint holds the latest batches over again, so it should be well apart from the next.
            GroupId::Sequencer => checkpoint_bytes.saturating_mul(4),
            // Its entries are the slowest to replay, byte for byte.
            GroupId::Shard(_) => checkpoint_bytes / 2,
            GroupId::Partition(_) | GroupId::Catalog => checkpoint_bytes,
        };
        Self { group, checkpoint_bytes, last_checkpoint: Instant::now(), unpurged: VecDeque::new(), leader: None }
    }

    async fn tick(&mut self, peers: &Peers) -> Result<(), Fatal<Types>> {
        let (group, trigger) = (&self.group, self.group.raft.trigger());
        let metrics = group.metrics();
        metrics.running_state?;
        if metrics.current_leader != std::mem::replace(&mut self.leader, metrics.current_leader) {
            tracing::debug!(
                group = group.name,
                term = metrics.current_term,
                leader = self.leader.map(number_of),
                "leader changed"
            );
        }

        if metrics.state.is_leader() {
            group.pace.set_followers(metrics.membership_config.voter_ids().filter(|id| *id != group.raft_id));
            trigger.tick().await?;
        } else if self.leader.is_some_and(|leader| leader != group.raft_id && !peers.is_linked(number_of(leader))) {
            // A pre-vote, which harms nobody if the leader is alive after all.
            trigger.elect(true).await?;
        }

        // A busy machine is asked again at the next tick.
        let unsaved_bytes = group.cell.state.try_lock().map_or(0, |state| state.unsaved_bytes);
        if unsaved_bytes > self.checkpoint_bytes
            || (unsaved_bytes > 0 && self.last_checkpoint.elapsed() > CHECKPOINT_AGE)
        {
            self.last_checkpoint = Instant::now();
            trigger.snapshot().await?;
        }

        let checkpointed = metrics.snapshot.next_index();
        if checkpointed > self.unpurged.back().copied().unwrap_or(metrics.purged.next_index()) {
            self.unpurged.push_back(checkpointed);
        }
        let Some(&end) = self.unpurged.front() else { return Ok(()) };
        let is_waited_for = |follower: &u64| match peers.is_heard(number_of(*follower)) {
            true => (self.unpurged.len() as u64).saturating_mul(self.checkpoint_bytes) <= BYTES_KEPT_FOR_PRESENT,
            false => self.unpurged.len() <= CHECKPOINTS_KEPT_FOR_ABSENT,
        };
        let replication = metrics.replication.iter().flatten();
        let behind = replication.filter(|(_, matched)| matched.next_index() < end).map(|(follower, _)| *follower);
        if !behind.clone().any(|follower| is_waited_for(&follower)) {
            behind
                .filter(|follower| peers.is_heard(number_of(*follower)))
                .for_each(|follower| group.pace.abandon(follower));
            self.unpurged.pop_front();
            trigger.purge_log(end - 1).await?;
        }
        Ok(())
    }
}
