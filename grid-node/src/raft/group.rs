//! This node's replica of one group.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{InitializeError, RaftError};
use openraft::metrics::RaftServerMetrics;
use openraft::raft::TransferLeaderRequest;
use openraft::type_config::alias::WatchReceiverOf;
use openraft::{
    ChangeMembers, Config, EmptyNode, LogIdOptionExt, LogIndexOptionExt, RaftMetrics, ReadPolicy, SnapshotPolicy,
};
use prost::Message;
use tallygrid_proto::planted::planted;
use tallygrid_proto::v1::Replica;
use tonic::Status;

use super::log_store::LogStore;
use super::network::Network;
use super::pace::Pace;
use super::state_machine::StateMachine;
use super::{Cell, Checkpoint, Command, Machine, Raft, Snapshot, Types};
use crate::disk::Disk;
use crate::layout::{GroupId, number_of};
use crate::peer::{Failure, Peers};
use crate::wire::{self, Placement, Row};

/// One timer drives the heartbeats of all groups, so that they share messages and wake-ups.
pub const TICK: Duration = Duration::from_millis(100);
/// A follower supports nobody else for this long after hearing from its leader. It campaigns after that and a further
/// election timeout, or at once if its link to the leader is broken.
const LEASE_MS: u64 = 450;
const SHORTEST_ELECTION_TIMEOUT_MS: u64 = 250;
pub const REPLICATED_ENTRIES: u64 = 1024;

#[derive(Clone)]
pub struct Group {
    pub id: GroupId,
    pub checkpoint: Checkpoint,
    pub(super) raft: Raft,
    pub(super) cell: Arc<Cell<dyn Machine>>,
    pub(super) pace: Arc<Pace>,
    pub(super) node: u64,
}

fn config(group: GroupId) -> Config {
    Config {
        cluster_name: group.to_string(),
        enable_tick: false,
        // Under a tick, so that every tick finds a heartbeat due.
        heartbeat_interval: TICK.as_millis() as u64 * 3 / 4,
        election_timeout_min: SHORTEST_ELECTION_TIMEOUT_MS,
        election_timeout_max: LEASE_MS,
        // A node that comes back from a partition or a pause must not depose a healthy leader.
        enable_pre_vote: Some(true),
        // A leader that can send but not hear goes quiet in turns, so that the others can elect.
        quorum_loss_probe_interval: Some(2 * LEASE_MS + 100),
        max_payload_entries: REPLICATED_ENTRIES,
        // Followers write an entry while the leader does.
        broadcast_submitted_on_append: Some(true),
        // Checkpoints and purges go by bytes, which openraft does not count: see upkeep.rs.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        // A failed call costs next to nothing, and a node that is back should hear soon.
        backoff: Some("20ms 50ms 100ms 200ms".into()),
        ..Config::default()
    }
}

impl Group {
    pub async fn start(
        id: GroupId,
        node: u64,
        cell: Arc<Cell<dyn Machine>>,
        disk: &Disk,
        peers: Arc<Peers>,
    ) -> anyhow::Result<Self> {
        let checkpoint = Checkpoint::new(id, disk.state.clone());
        let machine = StateMachine::open(id, cell.clone(), checkpoint.clone()).await?;
        let pace = Arc::<Pace>::default();
        let network = Network { group: id, peers, pace: pace.clone() };
        let raft = Raft::new(node, Arc::new(config(id)), network, LogStore::open(id, disk.clone())?, machine).await?;
        Ok(Self { id, checkpoint, raft, cell, pace, node })
    }

    /// Writes the group's first membership and campaigns, unless the group has begun already.
    pub async fn found(&self, placement: &Placement, founders: &[u64]) -> anyhow::Result<()> {
        let ids =
            |numbers: &[u32]| numbers.iter().map(|number| founders[*number as usize - 1]).collect::<BTreeSet<u64>>();
        let membership = super::Membership::new_with_defaults(vec![ids(&placement.voters)], ids(&placement.learners));
        match self.raft.initialize(membership).await {
            Ok(()) | Err(RaftError::APIError(InitializeError::NotAllowed(_))) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// The number of the node that this replica takes for the leader.
    pub fn leader(&self) -> Option<u32> {
        self.server().borrow_watched().current_leader.map(number_of)
    }

    pub fn is_leader(&self) -> bool {
        self.server().borrow_watched().state.is_leader()
    }

    /// Waits for a leader that `wanted` accepts.
    pub async fn led_by(&self, wanted: impl Fn(u32) -> bool) {
        self.until(|server| server.current_leader.is_some_and(|leader| wanted(number_of(leader)))).await;
    }

    /// Whether this node has its full place in the group, as far as it knows.
    pub fn is_member(&self, as_voter: bool) -> bool {
        let server = self.server();
        let members = server.borrow_watched().committed_membership_config.clone();
        let mut namesakes = members.nodes().filter(|(id, _)| number_of(**id) == number_of(self.node));
        let is_alone = namesakes.next().is_some_and(|(id, _)| *id == self.node) && namesakes.next().is_none();
        is_alone && (!as_voter || members.voter_ids().any(|id| id == self.node))
    }

    /// Commits a command and returns its machine's reply. After a failure it may still commit.
    pub async fn propose(&self, command: Bytes) -> Result<Bytes, Failure> {
        match self.raft.client_write(Command::received(command)).await {
            Ok(response) => Ok(response.data),
            Err(error) => Err(failure(&error, error.forward_to_leader().map(|forward| forward.leader_id))),
        }
    }

    /// Returns once a quorum has confirmed this replica as the leader, and it has applied all that was committed.
    pub async fn confirm(&self) -> Result<(), Failure> {
        if planted("unconfirmed-read") && self.is_leader() {
            return Ok(());
        }
        match self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await {
            Ok(_) => Ok(()),
            Err(error) => Err(failure(&error, error.forward_to_leader().map(|forward| forward.leader_id))),
        }
    }

    /// As the leader, gives a new node the place of the lost one that had its number. Safe to repeat, and repeating it
    /// finishes one that was interrupted.
    pub async fn adopt(&self, newcomer: u64, as_voter: bool) -> Result<(), Failure> {
        let refused = |error: RaftError<Types, openraft::errors::ClientWriteError<Types>>| {
            failure(&error, error.forward_to_leader().map(|forward| forward.leader_id))
        };
        let is_lost = |id: &u64| number_of(*id) == number_of(newcomer) && *id != newcomer;
        self.raft.add_learner(newcomer, EmptyNode {}, true).await.map_err(refused)?;
        if as_voter {
            let voters =
                self.metrics().membership_config.voter_ids().filter(|id| !is_lost(id)).chain([newcomer]).collect();
            self.raft.change_membership(ChangeMembers::ReplaceAllVoters(voters), false).await.map_err(refused)?;
        }
        let lost: BTreeSet<u64> = self.metrics().membership_config.nodes().map(|(id, _)| *id).filter(is_lost).collect();
        if !lost.is_empty() {
            self.raft.change_membership(ChangeMembers::RemoveNodes(lost), false).await.map_err(refused)?;
        }
        Ok(())
    }

    pub async fn append(&self, request: wire::AppendEntries) -> Result<Bytes, Failure> {
        let result = self.raft.append_entries(request.into()).await.map_err(|error| failure(&error, None))?;
        Ok(wire::Appended::from(result).encode_to_vec().into())
    }

    pub async fn vote(&self, request: wire::RequestVote) -> Result<Bytes, Failure> {
        let response = match request.pre_vote {
            true => self.raft.pre_vote(request.into()).await,
            false => self.raft.vote(request.into()).await,
        };
        Ok(wire::Voted::from(response.map_err(|error| failure(&error, None))?).encode_to_vec().into())
    }

    pub async fn take_over(&self, request: wire::TransferLeader) -> Result<(), Failure> {
        let request = TransferLeaderRequest::new(
            request.from.unwrap_or_default().into(),
            request.to,
            request.last.map(Into::into),
        );
        let response = self.raft.handle_transfer_leader(request).await.map_err(|error| failure(&error, None))?;
        response.map_err(|error| failure(&error, None))
    }

    pub async fn install(&self, vote: wire::Vote, rows: Vec<Row>) -> Result<wire::Vote, Status> {
        let (meta, snapshot) = Snapshot::received(rows)?;
        let installed = self.raft.install_full_snapshot(vote.into(), openraft::Snapshot { meta, snapshot }).await;
        Ok(installed.map_err(|error| Status::unavailable(error.to_string()))?.vote.into())
    }

    /// If this replica leads, passes that on to the follower that has most of the log and can be reached.
    pub async fn hand_over(&self, peers: &Peers) {
        let metrics = self.metrics();
        let is_candidate = |id: &u64| *id != self.node && peers.is_linked(number_of(*id));
        let matched = |id: &u64| metrics.replication.as_ref().and_then(|all| all.get(id).copied());
        let successor = metrics.membership_config.voter_ids().filter(is_candidate).max_by_key(matched);
        if let Some(successor) = successor.filter(|_| metrics.state.is_leader())
            && self.raft.trigger().transfer_leader(successor).await.is_ok()
        {
            self.led_by(|leader| leader != number_of(self.node)).await;
        }
    }

    pub async fn stop(&self) {
        let _ = self.raft.shutdown().await;
    }

    pub fn describe(&self, with_digest: bool) -> Replica {
        let metrics = self.metrics();
        let state = self.cell.state.lock();
        Replica {
            group: self.id.to_string(),
            leader: metrics.current_leader.map_or(0, number_of),
            term: metrics.current_term,
            voters: metrics.membership_config.voter_ids().map(number_of).collect::<BTreeSet<_>>().into_iter().collect(),
            appended: metrics.last_log_index.next_index(),
            applied: state.meta.last_log_id.next_index(),
            checkpointed: metrics.snapshot.next_index(),
            purged: metrics.purged.next_index(),
            digest: if with_digest { state.machine.digest() } else { 0 },
        }
    }

    pub(super) fn metrics(&self) -> RaftMetrics<Types> {
        self.raft.metrics().borrow_watched().clone()
    }

    fn server(&self) -> WatchReceiverOf<Types, RaftServerMetrics<Types>> {
        self.raft.server_metrics()
    }

    async fn until(&self, holds: impl Fn(&RaftServerMetrics<Types>) -> bool) {
        let mut server = self.server();
        while !holds(&server.borrow_and_update()) {
            if server.changed().await.is_err() {
                // The group has stopped, and the node is about to.
                std::future::pending::<()>().await;
            }
        }
    }
}

/// `leader` is set if the error says to ask the leader, and holds it if it is known.
fn failure(error: &impl std::fmt::Display, leader: Option<Option<u64>>) -> Failure {
    match leader {
        Some(leader) => Failure::NotLeader(leader.map(number_of)),
        None => Status::unavailable(error.to_string()).into(),
    }
}
