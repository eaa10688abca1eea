//! A node of the grid. It knows nothing of meters or tweets.
//!
//! A keyspace has three kinds of Raft group: the [`sequencer`] orders batches, [`shard`]s hold the keys, and
//! [`partition`]s hold streams. A fourth, the [`catalog`], says which nodes and keyspaces there are. Each is a pure
//! state machine. [`raft`] runs them on the node's [`disk`] and its [`peer`] links, the [`host`] keeps the replicas
//! that the catalog gives it, [`grid`] takes a keyspace's requests through them, and [`api`] offers that over gRPC.
//! ARCHITECTURE.md follows a batch through.

#![allow(rustdoc::private_intra_doc_links)]

mod api;
mod bounded;
mod capacity;
mod catalog;
mod disk;
mod founding;
mod grid;
mod host;
mod identity;
mod layout;
mod memory;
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

use anyhow::{Context, anyhow, ensure};
use prometheus_client::registry::Registry;
use tallygrid_proto::limits::MESSAGE_BYTES;
use tallygrid_proto::transport::Connector;
use tallygrid_proto::v1::cluster_service_server::ClusterServiceServer;
use tallygrid_proto::v1::grid_service_server::GridServiceServer;
use tallygrid_proto::v1::stream_service_server::{StreamService, StreamServiceServer};
use tokio_util::sync::CancellationToken;
use tonic::service::RoutesBuilder;

pub use capacity::Capacity;
pub use peer::{LinkFault, LinkFaults};

use api::Api;
use catalog::MAX_NODES;
use disk::{Bulk, Disk};
use host::{Host, HostHandle};
use identity::StoredIdentity;
use metrics::Metrics;
use wire::peer_service_server::PeerServiceServer;

#[derive(Debug, Clone)]
pub struct NodeConfig {
    pub data: PathBuf,
    /// The `host:port` at which other nodes reach this one. It may change between starts.
    pub address: String,
    /// Whether that is only a guess, which must not take the place of the address that the cluster knows.
    pub is_address_guessed: bool,
    /// If not given, the one that the node had before.
    pub zone: Option<String>,
    /// If not given, the one that the folder has or the cluster gives it.
    pub number: Option<u32>,
    /// The addresses of nodes 1, 2, ..., with which an empty folder founds a cluster. Without any, it founds one alone.
    pub members: Vec<String>,
    /// Addresses in the cluster that an empty folder joins instead. Later starts look for moved nodes in both lists.
    pub seeds: Vec<String>,
    /// With an empty folder, take the place of the lost node that had this number or address.
    pub replace: bool,
    /// Those of the default keyspace. They count only when the cluster is founded.
    pub shards: u32,
    pub partitions: u32,
    /// The log that a partition writes between checkpoints. The sequencer writes four times as much, a shard half.
    pub checkpoint_bytes: u64,
    /// Shared by all keyspaces.
    pub capacity: Arc<Capacity>,
    pub links: LinkFaults,
    /// Makes the connections to other nodes.
    pub connector: Connector,
}

impl NodeConfig {
    pub fn new(data: PathBuf, address: String) -> Self {
        Self {
            data,
            address,
            is_address_guessed: false,
            zone: None,
            number: None,
            members: Vec::new(),
            seeds: Vec::new(),
            replace: false,
            shards: 8,
            partitions: 4,
            checkpoint_bytes: 16 << 20,
            capacity: Capacity::new(None),
            links: LinkFaults::default(),
            connector: Connector::default(),
        }
    }

    fn check(&self) -> anyhow::Result<()> {
        let (nodes, number) = (self.members.len(), self.number.unwrap_or(1) as usize);
        ensure!(nodes <= MAX_NODES, "a cluster has 1 to {MAX_NODES} nodes, not {nodes}");
        let is_founder = (1..=nodes.max(1)).contains(&number);
        ensure!(is_founder || nodes == 0 && !self.seeds.is_empty(), "there is no node {number} among {nodes} members");
        ensure!(
            !self.replace || nodes > 2 || !self.seeds.is_empty(),
            "a lost node can be replaced only where the others are a majority"
        );
        for address in self.members.iter().chain(&self.seeds).chain([&self.address]) {
            self.connector.channel(address)?;
        }
        let checks = catalog::check_shape(self.shards, self.partitions);
        checks
            .and(catalog::check_zone(self.zone.as_deref().unwrap_or("")))
            .map_err(|status| anyhow!("{}", status.message()))
    }
}

/// A node whose data is open. Serve its services, then [`run`](Node::run) it.
pub struct Node {
    config: Arc<NodeConfig>,
    disk: Disk,
    identity: Arc<StoredIdentity>,
    metrics: Metrics,
    handle: HostHandle,
}

impl Node {
    /// An empty folder that was given seeds joins their cluster first, and waits for as long as that takes.
    pub async fn open(config: NodeConfig) -> anyhow::Result<Self> {
        config.check()?;
        let metrics = Metrics::default();
        let disk = Disk::open(&config.data, Bulk::new(config.checkpoint_bytes), &metrics)?;
        let identity = Arc::new(StoredIdentity::open(&config, disk.log.clone())?);
        disk.check_parcels().with_context(|| format!("cannot open the data in {}", config.data.display()))?;
        if identity.number() == 0 && !config.seeds.is_empty() {
            identity.learn(founding::join(&config, &identity, &config.seeds).await?).await?;
        }
        Ok(Self { config: Arc::new(config), disk, identity, metrics, handle: HostHandle::default() })
    }

    pub fn number(&self) -> u32 {
        Some(self.identity.number()).filter(|number| *number != 0).or(self.config.number).unwrap_or(1)
    }

    /// Where the cluster's other nodes are, as far as it knows yet.
    pub fn other_addresses(&self) -> Vec<String> {
        let (catalog, number) = (self.identity.catalog(), self.number());
        let others = catalog.members.iter().filter(|member| member.number != number).map(|member| &member.address);
        let mut addresses: Vec<String> = Vec::new();
        for address in self.config.members.iter().chain(others) {
            if *address != self.config.address && !addresses.contains(address) {
                addresses.push(address.clone());
            }
        }
        addresses
    }

    pub fn add_services(&self, routes: &mut RoutesBuilder) {
        let api = Api { host: self.handle.clone() };
        let peers =
            peer::Service { config: self.config.clone(), identity: self.identity.clone(), host: self.handle.clone() };
        routes
            .add_service(GridServiceServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
            .add_service(StreamServiceServer::new(api.clone()).max_decoding_message_size(MESSAGE_BYTES))
            .add_service(ClusterServiceServer::new(api))
            .add_service(PeerServiceServer::new(peers).max_decoding_message_size(peer::FRAME_BYTES));
    }

    /// Its stream service, for callers in the same process.
    pub fn streams(&self) -> Arc<dyn StreamService> {
        Arc::new(Api { host: self.handle.clone() })
    }

    pub fn register_metrics(&self, registry: &mut Registry) {
        self.metrics.register(registry, self.handle.clone());
    }

    /// Runs until `stop`, until the node is removed from its cluster, or until a fatal error in any group, after which
    /// the process must exit.
    pub async fn run(self, stop: CancellationToken) -> anyhow::Result<()> {
        let result = self.run_host(stop).await;
        self.handle.stop();
        result
    }

    async fn run_host(&self, stop: CancellationToken) -> anyhow::Result<()> {
        if self.identity.number() == 0 {
            let Some(catalog) = stop.run_until_cancelled(founding::found(&self.config, &self.identity)).await else {
                return Ok(());
            };
            self.identity.learn(catalog?).await?;
        }
        let host =
            Host::start(self.config.clone(), self.identity.clone(), self.disk.clone(), self.metrics.clone()).await?;
        self.handle.started(host.clone());
        let nodes = host.catalog().members.len();
        tracing::info!(node = host.number, nodes, replicas = host.replicas().len(), "the grid node has started");

        match stop.run_until_cancelled(host.run()).await {
            Some(ended) => ended?,
            None => host.hand_over().await,
        }
        self.handle.stop();
        host.stop().await;
        Ok(())
    }
}
