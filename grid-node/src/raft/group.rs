//! This node's replica of one group.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use openraft::async_runtime::WatchReceiver;
use openraft::metrics::RaftServerMetrics;
use openraft::raft::TransferLeaderRequest;
use openraft::{Config, Instant as _, LogIdOptionExt, LogIndexOptionExt, RaftMetrics, ReadPolicy, SnapshotPolicy};
use prost::Message;
use tallygrid_proto::planted::planted;
use tallygrid_proto::v1::Replica;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::Status;

use super::log_store::LogStore;
use super::network::Network;
use super::pace::Pace;
use super::state_machine::StateMachine;
use super::{Cell, Checkpoint, Command, Machine, Meta, Raft, Snapshot, Types};
use crate::disk::{Disk, blocking};
use crate::layout::{GroupPath, number_of};
use crate::peer::{Failure, Peers};
use crate::wire::{self, Row};

/// One timer drives the heartbeats of all groups, so that they share messages and wake-ups. Three fit in a lease,
/// and more would only cost an idle node CPU.
pub const TICK: Duration = Duration::from_millis(140);
/// A follower supports nobody else for this long after hearing from its leader. It campaigns after that and a further
/// election timeout, or at once if its link to the leader is broken.
const LEASE_MS: u64 = 450;
const SHORTEST_ELECTION_TIMEOUT_MS: u64 = 250;
/// A leader whose node answers pings is only slow, as it is when a disk stalls, and keeps its group for this long.
const SLOW_LEADER_GRACE: Duration = Duration::from_secs(5);
pub const REPLICATED_ENTRIES: u64 = 1024;

pub struct Group {
    pub path: GroupPath,
    /// As users know it.
    pub name: String,
    pub raft_id: u64,
    pub checkpoint: Checkpoint,
    /// Cancelled before the replica stops, for good or with its node.
    pub retired: CancellationToken,
    pub(super) raft: Raft,
    pub(super) cell: Arc<Cell<dyn Machine>>,
    pub(super) pace: Arc<Pace>,
    /// Whether the catalog wants it gone. The group may have dropped it already, and would not say so.
    is_leaving: AtomicBool,
    machine_users: TaskTracker,
}

fn config(name: &str) -> Config {
    Config {
        cluster_name: name.into(),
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
        (path, name): (GroupPath, &str),
        raft_id: u64,
        cell: Arc<Cell<dyn Machine>>,
        disk: &Disk,
        peers: Arc<Peers>,
        retired: CancellationToken,
    ) -> anyhow::Result<Self> {
        let (checkpoint, machine_users) = (Checkpoint::new(path, disk.state.clone(), disk.bulk), TaskTracker::new());
        let machine = StateMachine::open(name, cell.clone(), checkpoint.clone(), &machine_users).await?;
        let pace = Arc::<Pace>::default();
        let network = Network { group: path, peers, pace: pace.clone() };
        let log = LogStore::open(path, disk.clone())?;
        let raft = Raft::new(raft_id, Arc::new(config(name)), network, log, machine).await?;
        let (name, is_leaving) = (name.into(), false.into());
        Ok(Self { path, name, raft_id, checkpoint, retired, raft, cell, pace, is_leaving, machine_users })
    }

    /// Keeps this replica from campaigning by its own timer, or lets it again.
    pub fn allow_campaigns(&self, is_allowed: bool) {
        self.raft.runtime_config().elect(is_allowed);
    }

    /// Campaigns now, unless the group has a leader.
    pub async fn campaign(&self) {
        let _ = self.raft.trigger().elect(true).await;
    }

    /// The number of the node that this replica takes for the leader.
    pub fn leader(&self) -> Option<u32> {
        self.with_server(|server| server.current_leader.map(number_of))
    }

    pub fn is_leader(&self) -> bool {
        self.with_server(|server| server.state.is_leader())
    }

    /// Waits for a leader that `wanted` accepts.
    pub async fn led_by(&self, wanted: impl Fn(u32) -> bool) {
        self.until(|server| server.current_leader.is_some_and(|leader| wanted(number_of(leader)))).await;
    }

    /// Waits until this replica leads, and then works for as long as it does.
    pub async fn when_leading<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.until(|server| server.state.is_leader()).await;
        tokio::select! {
            done = work => Some(done),
            () = self.until(|server| !server.state.is_leader()) => None,
        }
    }

    /// As far as it knows.
    pub fn is_voter(&self) -> bool {
        self.with_server(|server| server.membership_config.voter_ids().any(|id| id == self.raft_id))
    }

    /// Whether it is certain to be a voter, and any lost replica that it replaces is gone.
    pub fn has_joined(&self) -> bool {
        let members = self.with_server(|server| server.committed_membership_config.clone());
        members.voter_ids().filter(|id| number_of(*id) == number_of(self.raft_id)).eq([self.raft_id])
    }

    pub fn is_leaving(&self) -> bool {
        self.is_leaving.load(Relaxed)
    }

    pub fn set_leaving(&self, is_leaving: bool) {
        self.is_leaving.store(is_leaving, Relaxed);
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

    pub async fn append(&self, request: wire::AppendEntries) -> Result<Bytes, Failure> {
        let result = self.raft.append_entries(request.into()).await.map_err(|error| failure(&error, None))?;
        Ok(wire::Appended::from(result).encode_to_vec().into())
    }

    pub async fn vote(&self, request: wire::RequestVote, peers: &Peers) -> Result<Bytes, Failure> {
        if request.pre_vote && self.trusts_its_leader(peers) {
            return Err(Status::unavailable("the leader is alive").into());
        }
        let response = match request.pre_vote {
            true => self.raft.pre_vote(request.into()).await,
            false => self.raft.vote(request.into()).await,
        };
        Ok(wire::Voted::from(response.map_err(|error| failure(&error, None))?).encode_to_vec().into())
    }

    fn trusts_its_leader(&self, peers: &Peers) -> bool {
        let metrics = self.metrics();
        let (Some(leader), Some(contact)) = (metrics.current_leader, metrics.last_leader_contact) else {
            // This replica may be the leader itself.
            return metrics.last_quorum_acked.is_some_and(|acked| acked.elapsed() < SLOW_LEADER_GRACE);
        };
        // A node that has been away in the meantime may have come back as a follower.
        let silence = contact.elapsed();
        let is_alive = peers.heard_for(number_of(leader)) > silence;
        // After a stall of its own, this node has yet to read what the leader has sent.
        let is_unread = peers.has_stalled() && peers.is_linked(number_of(leader));
        silence < SLOW_LEADER_GRACE && (is_alive || is_unread)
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
        let is_candidate = |id: &u64| *id != self.raft_id && peers.is_linked(number_of(*id));
        let matched = |id: &u64| metrics.replication.as_ref().and_then(|all| all.get(id).copied());
        let successor = metrics.membership_config.voter_ids().filter(is_candidate).max_by_key(matched);
        if let Some(successor) = successor.filter(|_| metrics.state.is_leader()) {
            self.hand_over_to(successor).await;
        }
    }

    /// Returns the next leader, which may be another.
    pub async fn hand_over_to(&self, successor: u64) -> Option<u64> {
        let vote = self.with_server(|server| server.vote);
        self.raft.trigger().transfer_leader(successor).await.ok()?;
        self.until(|server| server.vote != vote && server.current_leader.is_some()).await;
        self.with_server(|server| server.current_leader)
    }

    pub async fn stop(&self) {
        self.retired.cancel();
        let _ = self.raft.shutdown().await;
    }

    /// Stops the replica for good and frees its memory. Nothing of it writes to the disk afterwards.
    pub async fn retire(&self) -> std::io::Result<()> {
        tracing::debug!(group = self.name, "retiring a replica");
        self.stop().await;
        self.machine_users.close();
        self.machine_users.wait().await;
        let cell = self.cell.clone();
        blocking(move || cell.refill(|_| Ok(Meta::default()))).await
    }

    pub fn term(&self) -> u64 {
        self.with_server(|server| server.vote.leader_id.term)
    }

    pub fn describe(&self, with_digest: bool) -> Replica {
        let metrics = self.metrics();
        let state = self.cell.state.lock();
        Replica {
            group: self.name.clone(),
            keyspace: String::new(),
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

    pub(super) fn with_server<T>(&self, read: impl FnOnce(&RaftServerMetrics<Types>) -> T) -> T {
        read(&self.raft.server_metrics().borrow_watched())
    }

    async fn until(&self, holds: impl Fn(&RaftServerMetrics<Types>) -> bool) {
        let mut server = self.raft.server_metrics();
        while !holds(&server.borrow_and_update()) {
            if server.changed().await.is_err() {
                // The replica has stopped, and whatever waits for it is about to be dropped.
                std::future::pending::<()>().await;
            }
        }
    }
}

/// `leader` is set if the error says to ask the leader, and holds it if it is known.
pub(super) fn failure(error: &impl std::fmt::Display, leader: Option<Option<u64>>) -> Failure {
    match leader {
        Some(leader) => Failure::NotLeader(leader.map(number_of)),
        None => Status::unavailable(error.to_string()).into(),
    }
}
