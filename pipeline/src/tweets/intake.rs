//! The way in: messages from sources and from gRPC are appended to the stream as they came.

use std::sync::Arc;

use bytes::Bytes;
use tallygrid_client::{Batch, Client, Error, Partition};
use xxhash_rust::xxh3::xxh3_64;

use super::{Location, PARTITION, STREAM};
use crate::runtime::{Backoff, Runtime, Stage};

#[derive(Clone)]
pub struct Intake {
    stage: Stage,
    grid: Client,
    stream: Arc<Partition>,
}

impl Intake {
    pub fn new(runtime: &Runtime) -> Self {
        Self {
            stage: runtime.stage("tweet-intake"),
            grid: runtime.grid().clone(),
            stream: Arc::new(runtime.grid().partition(STREAM, PARTITION)),
        }
    }

    /// Makes messages durable, and returns the offset after the last.
    pub async fn append(&self, messages: Vec<Bytes>) -> Result<u64, Error> {
        let count = messages.len();
        Ok(self.stage.measure(count, self.stream.append(messages)).await? + count as u64)
    }

    /// Reads a source, in one of the processes that are given it.
    pub fn follow(&self, source: Location) {
        let name = format!("tweet-source-{:016x}", xxh3_64(format!("{source:?}").as_bytes()));
        let (intake, read_key) = (self.clone(), format!("tweets/read/{name}"));
        self.stage.own(name, move || intake.clone().read(source.clone(), read_key.clone()));
    }

    /// Reads a feed for ever, and each edition of a file once: its old copies must not replace newer ones whenever a
    /// process restarts. `read_key` holds the edition that was last read to its end.
    async fn read(self, source: Location, read_key: String) -> anyhow::Result<()> {
        let mut backoff = Backoff::default();
        loop {
            let input = self.stage.patiently(|| source.open()).await;
            let (is_feed, edition) = (input.is_feed, input.edition.clone().map(Bytes::from));
            if edition.is_some() && self.grid.get(&read_key).await?.1 == edition {
                tracing::info!("{source} has been read before, and has not changed");
                return Ok(());
            }
            match input.forward(|messages| self.insist(messages)).await {
                Ok(()) if !is_feed => {
                    let mut batch = Batch::new();
                    batch.put(&read_key, edition.unwrap_or_default());
                    self.grid.commit(batch).await?;
                    return Ok(());
                }
                Ok(()) => tracing::warn!("{source} ended; connecting again"),
                Err(error) => tracing::warn!("{source} broke; opening it again: {error:#}"),
            }
            backoff.pause().await;
        }
    }

    /// A feed cannot send a message again, so this outlasts a full stream or a lost quorum. A message that lands twice
    /// gives the same rows.
    async fn insist(&self, messages: Vec<Bytes>) -> anyhow::Result<()> {
        self.stage.patiently(|| async { Ok(self.append(messages.clone()).await?) }).await;
        Ok(())
    }
}
