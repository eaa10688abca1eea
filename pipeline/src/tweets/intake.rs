//! The way in: messages from sources and from gRPC are appended to the stream as they came.

use std::sync::Arc;

use bytes::Bytes;
use tallygrid_client::{Error, Partition};
use xxhash_rust::xxh3::xxh3_64;

use super::{Location, PARTITION, STREAM};
use crate::runtime::{Backoff, Runtime, Stage};

#[derive(Clone)]
pub struct Intake {
    stage: Stage,
    stream: Arc<Partition>,
}

impl Intake {
    pub fn new(runtime: &Runtime) -> Self {
        Self { stage: runtime.stage("tweet-intake"), stream: Arc::new(runtime.grid().partition(STREAM, PARTITION)) }
    }

    /// Makes messages durable, and returns the offset after the last.
    pub async fn append(&self, messages: Vec<Bytes>) -> Result<u64, Error> {
        let count = messages.len();
        Ok(self.stage.measure(count, self.stream.append(messages)).await? + count as u64)
    }

    /// Reads a source, in one of the processes that are given it: a file once, and a feed for ever.
    pub fn follow(&self, source: Location) {
        let intake = self.clone();
        self.stage.own(format!("tweet-source-{:016x}", xxh3_64(format!("{source:?}").as_bytes())), move || {
            let (intake, source) = (intake.clone(), source.clone());
            async move {
                let mut backoff = Backoff::default();
                loop {
                    let input = intake.stage.patiently(|| source.open()).await;
                    let is_feed = input.is_feed;
                    match input.forward(|messages| intake.insist(messages)).await {
                        Ok(()) if !is_feed => return Ok(()),
                        Ok(()) => tracing::warn!("{source} ended; connecting again"),
                        Err(error) => tracing::warn!("{source} broke; opening it again: {error:#}"),
                    }
                    backoff.pause().await;
                }
            }
        });
    }

    /// A feed cannot send a message again, so this outlasts a full stream or a lost quorum. A message that lands twice
    /// gives the same rows.
    async fn insist(&self, messages: Vec<Bytes>) -> anyhow::Result<()> {
        self.stage.patiently(|| async { Ok(self.append(messages.clone()).await?) }).await;
        Ok(())
    }
}
