use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use tallygrid_proto::keyspace;
use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::metadata::MetadataMap;

use super::Host;
use crate::grid::Grid;

/// How long a call waits for a node that is starting.
const START_WAIT: Duration = Duration::from_millis(500);

/// The services' way to the node, which they are offered before it has started and after it has stopped.
#[derive(Clone, Default)]
pub struct HostHandle {
    host: Arc<SetOnce<Arc<Host>>>,
    stopped: CancellationToken,
}

impl HostHandle {
    pub fn started(&self, host: Arc<Host>) {
        let _ = self.host.set(host);
    }

    pub fn stop(&self) {
        self.stopped.cancel();
    }

    pub fn now(&self) -> Option<Arc<Host>> {
        self.host.get().cloned()
    }

    pub async fn get(&self) -> Result<Arc<Host>, Status> {
        if self.stopped.is_cancelled() {
            return Err(stopping());
        }
        match self.now() {
            Some(host) => Ok(host),
            None => tokio::time::timeout(START_WAIT, self.host.wait()).await.cloned().map_err(|_| {
                Status::unavailable(
                    "the node is starting: it reads its data, or at its first start waits for the other nodes",
                )
            }),
        }
    }

    /// The keyspace that a call names.
    pub async fn grid(&self, metadata: &MetadataMap) -> Result<Arc<Grid>, Status> {
        let name = keyspace::named_by(metadata.get(keyspace::HEADER).map(|name| name.as_bytes()))?;
        self.get().await?.grid(name).await
    }

    /// For a call that may wait long, so that it does not keep the server from closing.
    pub async fn unless_stopped<T>(&self, call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
        self.stopped.run_until_cancelled(call).await.unwrap_or_else(|| Err(stopping()))
    }

    /// Ends a streaming answer when the node stops, so that no caller keeps the server from closing.
    pub fn until_stopped<T: Send + 'static>(
        &self,
        messages: impl Stream<Item = Result<T, Status>> + Send + 'static,
    ) -> BoxStream<'static, Result<T, Status>> {
        let stopped = self.stopped.clone();
        let farewell =
            stream::once(async move { stopped.is_cancelled().then(|| Err(stopping())) }).filter_map(std::future::ready);
        messages.take_until(self.stopped.clone().cancelled_owned()).chain(farewell).boxed()
    }
}

pub fn stopping() -> Status {
    Status::unavailable("the node is stopping")
}
