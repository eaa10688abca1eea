//! A running node: the replicas that the catalog gives it, and the paths by which a call reaches the right one.

mod catalogs;
mod handle;
mod housekeeping;
mod replicas;
mod route;
mod steering;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, join_all, ready};
use parking_lot::{Mutex, RwLock};
use prost::Message;
use tokio::sync::{SetOnce, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::Status;

pub use handle::{HostHandle, stopping};
pub use route::{PATIENCE, limited};

use crate::NodeConfig;
use crate::catalog::Register;
use crate::disk::Disk;
use crate::grid::Grid;
use crate::identity::StoredIdentity;
use crate::layout::GroupPath;
use crate::metrics::Metrics;
use crate::peer::{Caller, Failure, Peers};
use crate::raft::{Cell, Group, keep_up};
use crate::wire::{Catalog, call::Body};

/// How long a stopping node waits for others to take over its leaderships.
const HAND_OVER_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Host {
    pub number: u32,
    pub config: Arc<NodeConfig>,
    pub disk: Disk,
    pub peers: Arc<Peers>,
    pub metrics: Metrics,
    identity: Arc<StoredIdentity>,
    /// The version of the catalog that `grids` and `replicas` follow.
    in_effect: watch::Sender<u64>,
    /// Every keyspace, by number, whether or not it has a replica here.
    grids: RwLock<BTreeMap<u32, Arc<Grid>>>,
    replicas: RwLock<BTreeMap<GroupPath, Arc<Group>>>,
    register: Arc<Cell<Register>>,
    leader_hints: route::LeaderHints,
    /// The groups led here that have finished a move, with the version that began it, until the catalog knows.
    settled: Mutex<BTreeMap<GroupPath, u64>>,
    /// Ends every task.
    stopped: CancellationToken,
    fatal: SetOnce<String>,
}

impl Host {
    /// Restores this node's replicas.
    pub async fn start(
        config: Arc<NodeConfig>,
        identity: Arc<StoredIdentity>,
        disk: Disk,
        metrics: Metrics,
    ) -> anyhow::Result<Arc<Self>> {
        let (number, catalog) = (identity.number(), identity.catalog());
        let caller = Caller {
            cluster: catalog.cluster,
            number,
            faults: config.links.clone(),
            connector: config.connector.clone(),
        };
        let host = Arc::new(Self {
            number,
            peers: Arc::new(Peers::new(caller)),
            config,
            disk,
            metrics,
            identity,
            in_effect: watch::Sender::new(0),
            grids: RwLock::default(),
            replicas: RwLock::default(),
            register: Cell::new(Register::default()),
            leader_hints: Mutex::default(),
            settled: Mutex::default(),
            stopped: CancellationToken::new(),
            fatal: SetOnce::new(),
        });
        if !host.put_into_effect(&catalog).await? {
            let folder = host.config.data.display();
            anyhow::bail!("node {number} was removed from its cluster. To join one as a new node, empty {folder}");
        }
        Ok(host)
    }

    /// Ends when the node has been removed from its cluster, or with a fatal error.
    pub async fn run(self: &Arc<Self>) -> anyhow::Result<()> {
        let ticked = self.clone();
        self.spawn(&self.stopped, async move {
            keep_up(|| ticked.replicas(), &ticked.peers, ticked.config.checkpoint_bytes).await
        });
        self.spawn(&self.stopped, self.clone().keep_house());
        self.spawn(&self.stopped, self.clone().tend_catalog());
        tokio::select! {
            removed = self.follow_catalogs() => removed,
            cause = self.fatal.wait() => Err(anyhow!("{cause}")),
        }
    }

    /// Passes on this node's leaderships, so that its stopping costs no election timeout.
    pub async fn hand_over(&self) {
        let replicas = self.replicas();
        let _ = timeout(HAND_OVER_TIMEOUT, join_all(replicas.iter().map(|group| group.hand_over(&self.peers)))).await;
    }

    pub async fn stop(&self) {
        self.stopped.cancel();
        join_all(self.replicas().iter().map(|replica| replica.stop())).await;
    }

    /// Runs a task until a token is cancelled. Its failure ends the node.
    pub fn spawn(
        self: &Arc<Self>,
        until: &CancellationToken,
        task: impl Future<Output = anyhow::Result<()>> + Send + 'static,
    ) {
        let host = self.clone();
        let running = tokio::spawn(until.clone().run_until_cancelled_owned(task));
        tokio::spawn(async move {
            if let Err(error) = running.await.unwrap_or_else(|panic| Some(Err(panic.into()))).unwrap_or(Ok(())) {
                host.fail(format!("{error:#}"));
            }
        });
    }

    /// Stops the node, and gives the answer that sends the caller elsewhere.
    pub fn fail(&self, cause: impl ToString) -> Status {
        let _ = self.fatal.set(cause.to_string());
        Status::unavailable(cause.to_string())
    }

    /// The latest that this node has heard of.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.identity.catalog()
    }

    pub fn version_in_effect(&self) -> u64 {
        *self.in_effect.borrow()
    }

    pub fn grids(&self) -> Vec<Arc<Grid>> {
        self.grids.read().values().cloned().collect()
    }

    pub async fn grid(&self, keyspace: &str) -> Result<Arc<Grid>, Status> {
        let find = || self.grids.read().values().find(|grid| grid.keyspace.name == keyspace).cloned();
        if let Some(grid) = find() {
            return Ok(grid);
        }
        // It may have been created a moment ago, through another node.
        let version = self.latest_catalog().await?.version;
        let mut in_effect = self.in_effect.subscribe();
        timeout(PATIENCE, in_effect.wait_for(|in_effect| *in_effect >= version).map(drop))
            .await
            .map_err(|_| Status::unavailable("this node is behind"))?;
        find().ok_or_else(|| Status::not_found(format!("there is no keyspace `{keyspace}`")))
    }

    pub fn replicas(&self) -> Vec<Arc<Group>> {
        self.replicas.read().values().cloned().collect()
    }

    pub fn replica(&self, group: GroupPath) -> Option<Arc<Group>> {
        self.replicas.read().get(&group).cloned()
    }

    /// The local replica of a group, if it is the one with the id `to`. An id of 0 stands for any.
    pub fn replica_called(&self, group: GroupPath, to: u64) -> Result<Arc<Group>, Status> {
        let replica = self.replica(group).filter(|replica| to == 0 || to == replica.raft_id);
        replica.ok_or_else(|| Status::unavailable(format!("node {} has no such replica of {}", self.number, group.id)))
    }

    /// What this node does with a call, its own or another's. `to` is the id of the replica meant, or 0 for any.
    pub fn answer(&self, group: GroupPath, to: u64, body: Body) -> BoxFuture<'_, Result<Bytes, Failure>> {
        if let Body::Catalog(false) = body {
            return ready(Ok(self.catalog().encode_to_vec().into())).boxed();
        }
        let replica = match self.replica_called(group, to) {
            Ok(replica) => replica,
            Err(status) => return ready(Err(status.into())).boxed(),
        };
        match body {
            Body::Append(request) => async move { replica.append(request).await }.boxed(),
            Body::Vote(request) => async move { replica.vote(request, &self.peers).await }.boxed(),
            Body::Transfer(request) => async move { replica.take_over(request).await.map(|()| Bytes::new()) }.boxed(),
            Body::Propose(command) => async move { limited(command.len(), replica.propose(command)).await }.boxed(),
            Body::Confirm(_) => async move { limited(0, replica.confirm()).await.map(|()| Bytes::new()) }.boxed(),
            body => self.read_state(replica, body).boxed(),
        }
    }

    async fn read_state(&self, replica: Arc<Group>, body: Body) -> Result<Bytes, Failure> {
        let grid = self.grids.read().get(&replica.path.keyspace).cloned();
        let read = async {
            match grid {
                _ if !replica.is_voter() => Err(Status::unavailable("this replica has yet to catch up").into()),
                Some(grid) => grid.answer(&replica, body).await,
                None if replica.path == GroupPath::CATALOG => {
                    limited(0, replica.confirm()).await?;
                    Ok(self.register.lock().catalog.encode_to_vec().into())
                }
                None => Err(Status::unavailable("the keyspace is being dropped").into()),
            }
        };
        // A retired replica's machine is emptied, so what was read counts only if that had not begun by its end.
        let answer = replica.retired.run_until_cancelled(read).await.filter(|_| !replica.retired.is_cancelled());
        answer.unwrap_or_else(|| Err(Status::unavailable("this replica has moved to another node").into()))
    }
}
