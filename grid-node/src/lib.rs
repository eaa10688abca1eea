//! A node of the grid. It knows nothing of meters or tweets.
//!
//! There are three kinds of Raft group: the [`sequencer`] orders batches, [`shard`]s hold the keys, and [`partition`]s
//! hold streams. Each is a pure state machine. [`raft`] hosts them on the node's [`disk`] and its [`peer`] links,
//! [`grid`] takes requests through them, and [`api`] offers that over gRPC. ARCHITECTURE.md follows a batch through.

#![allow(rustdoc::private_intra_doc_links)]

mod api;
mod bounded;
mod disk;
mod founding;
mod grid;
mod layout;
mod metrics;
mod partition;
mod peer;
mod raft;
mod sequencer;
mod sessions;
mod shard;
mod verdict;
mod wire;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use prometheus_client::registry::Registry;
use tallygrid_proto::limits::MESSAGE_BYTES;
use tallygrid_proto::transport::Connector;
use tallygrid_proto::v1::cluster_service_server::ClusterServiceServer;
use tallygrid_proto::v1::grid_service_server::GridServiceServer;
use tallygrid_proto::v1::stream_service_server::StreamServiceServer;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tonic::service::RoutesBuilder;

pub use peer::{LinkFault, LinkFaults};

use api::Api;
use disk::Disk;
use founding::Founding;
use grid::{Grid, GridHandle};
use layout::{MAX_NODES, MAX_PARTITIONS, MAX_SHARDS};
use metrics::Metrics;
use wire::peer_service_server::PeerServiceServer;

/// How long a stopping node waits for others to take over its leaderships.
const HAND_OVER_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Debug, Clone)]
pub struct NodeConfig {
    pub data: PathBuf,
    /// This node's place in `members`, from 1.
    pub number: u32,
    /// The `host:port` of node 1, 2, ... Addresses may change between starts; their number may not.
    pub members: Vec<String>,
    /// With an empty data folder, take the place of the lost node that had this number.
    pub replace: bool,
    /// These two count only when the cluster is founded.
    pub shards: u32,
    pub partitions: u32,
    /// The log that a partition writes between checkpoints. The sequencer writes four times as much, a shard half.
    pub checkpoint_bytes: u64,
    pub links: LinkFaults,
    /// Makes the connections to other nodes.
    pub connector: Connector,
}

impl NodeConfig {
    pub fn new(data: PathBuf, number: u32, members: Vec<String>) -> Self {
        Self {
            data,
            number,
            members,
            replace: false,
            shards: 8,
            partitions: 4,
            checkpoint_bytes: 16 << 20,
            links: LinkFaults::default(),
            connector: Connector::default(),
        }
    }

    fn check(&self) -> anyhow::Result<()> {
        let nodes = self.members.len();
        ensure!((1..=MAX_NODES).contains(&nodes), "a cluster has 1 to {MAX_NODES} nodes, not {nodes}");
        ensure!(
            (1..=nodes).contains(&(self.number as usize)),
            "there is no node {} among {nodes} members",
            self.number
        );
        ensure!((1..=MAX_SHARDS).contains(&self.shards), "a cluster has 1 to {MAX_SHARDS} shards, not {}", self.shards);
        ensure!(
            (1..=MAX_PARTITIONS).contains(&self.partitions),
            "a cluster has 1 to {MAX_PARTITIONS} partitions, not {}",
            self.partitions
        );
        ensure!(!self.replace || nodes > 2, "a lost node can be replaced only where the others are a majority");
        Ok(())
    }
}

/// A node whose data is open. Serve its services, then [`run`](Node::run) it.
pub struct Node {
    config: NodeConfig,
    disk: Disk,
    founding: Arc<Founding>,
    metrics: Metrics,
    handle: GridHandle,
}

impl Node {
    pub fn open(config: NodeConfig) -> anyhow::Result<Self> {
        config.check()?;
        let metrics = Metrics::default();
        let disk = Disk::open(&config.data, &metrics)?;
        let founding = Arc::new(Founding::open(&config, &disk)?);
        Ok(Self { config, disk, founding, metrics, handle: GridHandle::default() })
    }

    pub fn add_services(&self, routes: &mut RoutesBuilder) {
        let api = Api { grid: self.handle.clone() };
        let peers = peer::Service {
            founding: self.founding.clone(),
            grid: self.handle.clone(),
            faults: self.config.links.clone(),
        };
        routes
            .add_service(GridServiceServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
            .add_service(StreamServiceServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
            .add_service(ClusterServiceServer::new(api))
            .add_service(PeerServiceServer::new(peers).max_decoding_message_size(peer::FRAME_BYTES));
    }

    pub fn register_metrics(&self, registry: &mut Registry) {
        self.metrics.register(registry, self.handle.clone());
    }

    /// Runs until `stop`, or until a fatal error in any group, after which the process must exit.
    pub async fn run(self, stop: CancellationToken) -> anyhow::Result<()> {
        let result = self.run_grid(stop).await;
        self.handle.stop();
        result
    }

    async fn run_grid(&self, stop: CancellationToken) -> anyhow::Result<()> {
        let Some(place) = stop.run_until_cancelled(self.founding.settle(&self.config, &self.disk)).await else {
            return Ok(());
        };
        let mut tasks = JoinSet::new();
        let grid = Grid::start(&self.config, place?, self.disk.clone(), self.metrics.clone(), &mut tasks).await?;
        self.handle.started(grid.clone());
        tracing::info!(
            node = grid.number,
            nodes = grid.addresses.len(),
            replicas = grid.groups.len(),
            "the grid node has started"
        );

        if let Some(Some(ended)) = stop.run_until_cancelled(tasks.join_next()).await {
            return ended?;
        }
        let _ = tokio::time::timeout(HAND_OVER_TIMEOUT, grid.hand_over()).await;
        self.handle.stop();
        tasks.shutdown().await;
        futures::future::join_all(grid.groups.values().map(raft::Group::stop)).await;
        Ok(())
    }
}
