//! A running node: its replicas, and the paths by which any request reaches the right ones.

mod answer;
mod commit;
mod delivery;
mod handle;
mod housekeeping;
mod read;
mod route;
mod scan;
mod watch;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use futures::future::try_join_all;
use tokio::sync::SetOnce;
use tokio::task::JoinSet;
use tonic::Status;

pub use handle::GridHandle;

use crate::NodeConfig;
use crate::disk::Disk;
use crate::layout::{GroupId, number_of};
use crate::metrics::Metrics;
use crate::partition::Partition;
use crate::peer::{Caller, Peers};
use crate::raft::{Cell, Group, Machine, keep_up};
use crate::sequencer::{Limits, Sequencer};
use crate::shard::Shard;
use crate::wire::{Layout, Placement};

pub struct Grid {
    pub id: u64,
    pub number: u32,
    pub layout: Layout,
    pub addresses: Vec<String>,
    pub disk: Disk,
    /// The groups that have a replica here. The sequencer always has.
    pub groups: BTreeMap<GroupId, Group>,
    sequencer: Arc<Cell<Sequencer>>,
    /// One for each shard and partition. Those without a replica here stay empty.
    shards: Vec<Arc<Cell<Shard>>>,
    partitions: Vec<Arc<Cell<Partition>>>,
    peers: Arc<Peers>,
    leader_hints: route::LeaderHints,
    commits: commit::Queue,
    read_points: read::Queue,
    demand: delivery::Demand,
    metrics: Metrics,
    /// A disk error that a request met, which ends the node as one that Raft meets does.
    fatal: SetOnce<std::io::Error>,
}

impl Grid {
    /// Restores this node's replicas, and starts its tasks in `tasks`. A task ends only with a fatal error.
    pub async fn start(
        config: &NodeConfig,
        (id, layout): (u64, Layout),
        disk: Disk,
        metrics: Metrics,
        tasks: &mut JoinSet<anyhow::Result<()>>,
    ) -> anyhow::Result<Arc<Self>> {
        let number = number_of(id);
        let caller = Caller { cluster: layout.cluster_id(), number, faults: config.links.clone() };
        let peers = Arc::new(Peers::new(caller, config.connector.clone(), &config.members));
        let sequencer = Cell::new(Sequencer::new(layout.shards as usize, Limits::default()));
        let shards: Vec<_> = (0..layout.shards).map(|_| Cell::new(Shard::default())).collect();
        let partitions: Vec<_> = (0..layout.partitions).map(|_| Cell::new(Partition::default())).collect();

        let start = |placement: &Placement| {
            let group = GroupId::from_code(placement.group);
            let cell: Arc<Cell<dyn Machine>> = match group {
                GroupId::Sequencer => sequencer.clone(),
                GroupId::Shard(index) => shards[index as usize].clone(),
                GroupId::Partition(index) => partitions[index as usize].clone(),
            };
            let started = Group::start(group, id, cell, &disk, peers.clone());
            async move { anyhow::Ok((group, started.await.with_context(|| format!("cannot start {group}"))?)) }
        };
        let groups =
            try_join_all(layout.placements.iter().filter(|placement| placement.holds(number)).map(start)).await?;

        let (commits, waiting_commits) = commit::queue();
        let (read_points, waiting_reads) = read::queue();
        let grid = Arc::new(Self {
            id,
            number,
            addresses: config.members.clone(),
            disk,
            groups: groups.into_iter().collect(),
            demand: delivery::Demand::new(shards.len()),
            sequencer,
            shards,
            partitions,
            peers,
            leader_hints: route::LeaderHints::default(),
            commits,
            read_points,
            metrics,
            fatal: SetOnce::new(),
            layout,
        });
        let (linked, ticked, checkpoint_bytes) = (grid.clone(), grid.clone(), config.checkpoint_bytes);
        tasks.spawn(async move { linked.peers.run().await });
        tasks.spawn(async move { keep_up(ticked.groups.values(), &ticked.peers, checkpoint_bytes).await });
        tasks.spawn(grid.clone().pack_commits(waiting_commits));
        tasks.spawn(grid.clone().share_read_points(waiting_reads));
        tasks.spawn(grid.clone().deliver());
        tasks.spawn(grid.clone().keep_house());
        Ok(grid)
    }

    /// Passes on this node's leaderships, so that its stopping costs no election timeout.
    pub async fn hand_over(&self) {
        futures::future::join_all(self.groups.values().map(|group| group.hand_over(&self.peers))).await;
    }

    pub fn address(&self, node: u32) -> &str {
        &self.addresses[node as usize - 1]
    }

    /// The address of the sequencer's leader, as far as this node knows.
    pub fn leader_address(&self) -> &str {
        self.groups[&GroupId::Sequencer].leader().map_or("", |leader| self.address(leader))
    }

    /// The local replica of a group, if it is the one with the id `to`. An id of 0 stands for any.
    pub fn replica_called(&self, group: GroupId, to: u64) -> Result<&Group, Status> {
        let replica = self.groups.get(&group).filter(|_| to == 0 || to == self.id);
        replica
            .ok_or_else(|| Status::unavailable(format!("node {} does not have that replica of {group}", self.number)))
    }

    /// Stops the node, and gives the answer that sends the caller elsewhere.
    fn fail(&self, error: std::io::Error) -> Status {
        let status = Status::unavailable(error.to_string());
        let _ = self.fatal.set(error);
        status
    }

    fn placement(&self, group: GroupId) -> Result<&Placement, Status> {
        let placement = self.layout.placements.iter().find(|placement| placement.group == group.code());
        placement.ok_or_else(|| Status::invalid_argument(format!("the cluster has no {group}")))
    }
}
