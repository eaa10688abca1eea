//! The Rust client of tallygrid.
//!
//! ```no_run
//! # async fn example() -> Result<(), tallygrid_client::Error> {
//! use tallygrid_client::{Batch, Client};
//!
//! let client = Client::new(["127.0.0.1:7400", "127.0.0.1:7401", "127.0.0.1:7402"])?;
//! let mut batch = Batch::new();
//! batch.add("stock/apples", -3).add("sold/apples", 3).put("order/17", "paid");
//! client.commit(batch).await?;
//! let snapshot = client.read(&["order/17"], &["stock/apples", "sold/apples"]).await?;
//! # Ok(()) }
//! ```
//!
//! Every call moves on to the next address when a node fails, and is sent again, with the same request id, until it has
//! an answer or the client's patience runs out. Clone a client rather than making another: the commits of all clones
//! share one stream, and their reads share calls.

mod batch;
mod cluster;
mod commit;
mod error;
mod nodes;
mod read;
mod shared_reads;
mod stream;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use tallygrid_proto::v1::cluster_service_client::ClusterServiceClient;
use tallygrid_proto::v1::stream_service_server::StreamService;
use tallygrid_proto::v1::{StatusRequest, StatusResponse};
use tonic::Status;

pub use batch::{Batch, Expiry};
pub use error::Error;
pub use read::{KeyRange, Scan, Snapshot, Stored};
pub use stream::Partition;
pub use tallygrid_proto::transport::{Channel, Connector};
pub use watch::Watch;

use commit::Committer;
use nodes::Nodes;
use shared_reads::SharedReads;

/// How long a call keeps trying, unless [`Client::with_patience`] says otherwise.
pub const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);

/// A connection to a grid, through any of its nodes.
#[derive(Clone)]
pub struct Client {
    nodes: Arc<Nodes>,
    committer: Committer,
    shared_reads: Arc<SharedReads>,
    /// The first node's service, if that node is in this process.
    own_streams: Option<Arc<dyn StreamService>>,
}

impl Client {
    /// A client of the nodes at these `host:port` addresses. It connects on first use, and needs a tokio runtime.
    pub fn new(addresses: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, Error> {
        Self::with_patience(addresses, DEFAULT_PATIENCE)
    }

    /// As [`Client::new`], with calls that give up after `patience`.
    pub fn with_patience(
        addresses: impl IntoIterator<Item = impl AsRef<str>>,
        patience: Duration,
    ) -> Result<Self, Error> {
        Self::with_connector(addresses, Connector::default(), patience)
    }

    /// As [`Client::with_patience`], with the connector's TLS settings, token and keyspace.
    pub fn with_connector(
        addresses: impl IntoIterator<Item = impl AsRef<str>>,
        connector: Connector,
        patience: Duration,
    ) -> Result<Self, Error> {
        Nodes::new(addresses, connector, patience).map(Self::over)
    }

    fn over(nodes: Nodes) -> Self {
        let nodes = Arc::new(nodes);
        let (committer, shared_reads) = (Committer::spawn(nodes.clone()), SharedReads::spawn(nodes.clone()).into());
        Self { committer, shared_reads, nodes, own_streams: None }
    }

    /// A client of other servers, with this one's TLS settings, token and keyspace.
    pub fn at(&self, addresses: impl IntoIterator<Item = impl AsRef<str>>, patience: Duration) -> Result<Self, Error> {
        Self::with_connector(addresses, self.connector().clone(), patience)
    }

    /// A client of another keyspace, over the same connections. It has a commit stream of its own, so keep it.
    pub fn in_keyspace(&self, name: &str) -> Self {
        Self { own_streams: self.own_streams.clone(), ..Self::over(self.nodes.in_keyspace(name)) }
    }

    /// For a client whose first address is a node in the same process. Records then pass to and from it without a
    /// socket.
    pub fn with_own_streams(self, streams: Arc<dyn StreamService>) -> Self {
        Self { own_streams: Some(streams), ..self }
    }

    pub fn keyspace(&self) -> &str {
        self.connector().keyspace()
    }

    pub fn connector(&self) -> &Connector {
        &self.nodes.connector
    }

    /// Applies a batch, whole and once, and returns its version.
    ///
    /// Nothing was applied if this fails, unless the error [`is_unknown`](Error::is_unknown). Dropping the future also
    /// leaves the outcome unknown.
    pub async fn commit(&self, batch: Batch) -> Result<u64, Error> {
        Ok(self.committer.commit(batch).await?.0)
    }

    /// The view of the first node that answers.
    pub async fn status(&self) -> Result<StatusResponse, Error> {
        self.call(|channel| async { ClusterServiceClient::new(channel).status(StatusRequest::default()).await }).await
    }

    /// Makes a call to any service that the nodes offer, with this client's failover and patience. The call must be
    /// safe to repeat, and answer within five seconds.
    pub async fn call<T, F>(&self, call: impl FnMut(Channel) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<tonic::Response<T>, Status>>,
    {
        self.call_within(nodes::ATTEMPT_TIMEOUT, call).await
    }

    /// As [`Client::call`], for a call that may take as long as `attempt_timeout` on a healthy node.
    pub async fn call_within<T, F>(&self, attempt_timeout: Duration, call: impl FnMut(Channel) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<tonic::Response<T>, Status>>,
    {
        self.nodes.call(attempt_timeout, call).await
    }
}
