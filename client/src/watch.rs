use std::collections::VecDeque;

use tallygrid_proto::v1::{CommittedBatch, WatchRequest, WatchResponse};
use tokio::time::timeout;
use tonic::{Response, Status, Streaming};

use crate::nodes::{ATTEMPT_TIMEOUT, Retry, grid, no_answer};
use crate::{Client, Error};

/// Committed batches in order, with no gap or repeat, also across the failure of a node.
pub struct Watch {
    client: Client,
    prefix: String,
    through_version: u64,
    received: VecDeque<CommittedBatch>,
    /// The open call and the position of its node.
    responses: Option<(usize, Streaming<WatchResponse>)>,
}

impl Client {
    /// Follows changes to the keys under `prefix`, after a version or else from now.
    pub async fn watch(&self, prefix: &str, after_version: Option<u64>) -> Result<Watch, Error> {
        let (through_version, responses) = self.open_watch(prefix, after_version).await?;
        let responses = Some((self.nodes.current().0, responses));
        Ok(Watch { client: self.clone(), prefix: prefix.into(), through_version, received: VecDeque::new(), responses })
    }

    async fn open_watch(
        &self,
        prefix: &str,
        after_version: Option<u64>,
    ) -> Result<(u64, Streaming<WatchResponse>), Error> {
        let open = |channel| async move {
            let mut responses =
                grid(channel).watch(WatchRequest { prefix: prefix.into(), after_version }).await?.into_inner();
            let first = responses.message().await?.ok_or_else(ended)?;
            Ok(Response::new((first.through_version, responses)))
        };
        self.call(open).await
    }
}

impl Watch {
    /// Waits for the next batch that touches the prefix. Safe to cancel, and to call again after an error.
    ///
    /// [`Error::TooOld`] means that the watch fell too far behind: list the keys, then watch after that version.
    pub async fn next(&mut self) -> Result<CommittedBatch, Error> {
        loop {
            if let Some(batch) = self.received.pop_front() {
                return Ok(batch);
            }
            let Some((at, responses)) = &mut self.responses else {
                let (_, responses) = self.client.open_watch(&self.prefix, Some(self.through_version)).await?;
                self.responses = Some((self.client.nodes.current().0, responses));
                continue;
            };
            // A healthy node reports progress every second.
            let response = timeout(ATTEMPT_TIMEOUT, responses.message()).await.unwrap_or_else(|_| Err(no_answer()));
            match response.and_then(|response| response.ok_or_else(ended)) {
                Ok(response) => {
                    self.through_version = response.through_version;
                    self.received.extend(response.batches);
                }
                Err(status) => {
                    let at = *at;
                    self.responses = None;
                    self.client.nodes.before_retry(&mut Retry::new(), at, status).await?;
                }
            }
        }
    }
}

fn ended() -> Status {
    Status::unavailable("the node ended the watch")
}
