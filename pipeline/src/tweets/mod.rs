//! The tweet pipeline: it loads a bursty feed into a database without ever overrunning it.
//!
//! `intake` makes messages durable in a stream, as they came. `flow` splits, scores and stores them at the store's
//! pace, and `consumer` keeps the store's place in the stream. Rows are replaced by id, in stream order, together with
//! the offset, so no crash or repeat changes what the store ends up with.

mod aggregator;
pub(crate) mod backup;
mod consumer;
mod flow;
mod frames;
mod input;
mod intake;
pub mod made_up;
mod remote;
mod replay;
mod scores;
mod service;
mod status;
mod store;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tallygrid_client::Client;
use tallygrid_proto::limits::BATCH_BYTES;
use tallygrid_proto::v1::tweet_service_server::TweetServiceServer;
use tonic::service::RoutesBuilder;

pub use input::{Input, Location};
pub use remote::Remote;
pub use replay::Replay;

use crate::runtime::{BatchLimit, PoolSize, Runtime};
use crate::store::StoreUrl;
use consumer::Consumer;
use flow::Flow;
use intake::Intake;
use scores::Lexicon;
use service::Service;

pub(crate) const STREAM: &str = "tweets";
/// The last copy of a tweet or a user counts, which takes one order over all messages.
pub(crate) const PARTITION: u32 = 0;
pub(crate) const SINK_STAGE: &str = "tweet-sink";
const LEXICON_BYTES: usize = 64 << 20;
const LARGEST_BATCH: usize = 100_000;
const LONGEST_BATCH_MS: u64 = 3_600_000;
const MOST_WORKERS: usize = 1024;

/// The `[tweets]` table of the config file.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub sources: Vec<Location>,
    /// `term<TAB>score` lines, in place of the built-in lexicon.
    pub lexicon: Option<Location>,
    /// A write to the store takes this many messages, or those that came within `batch_ms` of the first.
    pub batch_size: usize,
    pub batch_ms: u64,
    /// Bounds on each pool.
    pub min_workers: usize,
    pub max_workers: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self { sources: Vec::new(), lexicon: None, batch_size: 128, batch_ms: 200, min_workers: 1, max_workers: 8 }
    }
}

impl Settings {
    fn limits(&self) -> Result<(PoolSize, BatchLimit)> {
        ensure!((1..=LARGEST_BATCH).contains(&self.batch_size), "tweets.batch_size must be 1 to {LARGEST_BATCH}");
        ensure!(self.batch_ms <= LONGEST_BATCH_MS, "tweets.batch_ms must be {LONGEST_BATCH_MS} at most");
        ensure!(
            (self.min_workers.max(1)..=MOST_WORKERS).contains(&self.max_workers),
            "tweets.max_workers must be 1 to {MOST_WORKERS}, and no less than tweets.min_workers"
        );
        let batch = BatchLimit { size: self.batch_size, time: Duration::from_millis(self.batch_ms) };
        Ok((PoolSize { min: self.min_workers, max: self.max_workers }, batch))
    }

    async fn lexicon(&self) -> Result<Lexicon> {
        let Some(location) = &self.lexicon else { return Ok(Lexicon::vader()) };
        let lexicon = location.open().await?.text(LEXICON_BYTES).await.and_then(|text| Lexicon::parse(&text));
        lexicon.with_context(|| format!("cannot use {location} as a lexicon"))
    }
}

/// Starts the pipeline. Neither the grid nor a database server need be up yet.
pub async fn start(runtime: &Runtime, settings: &Settings, store: &StoreUrl, routes: &mut RoutesBuilder) -> Result<()> {
    let (workers, batch) = settings.limits()?;
    for source in &settings.sources {
        if let Location::File(path) = source {
            ensure!(
                !path.metadata().with_context(|| format!("cannot open {source}"))?.is_dir(),
                "{source} is a folder"
            );
        }
    }
    let flow = Arc::new(Flow::new(runtime, settings.lexicon().await?, workers, batch));
    let (store, intake, consumer) = (store::open(store)?, Intake::new(runtime), Arc::new(OnceLock::new()));
    let service = Service { runtime: runtime.clone(), intake: intake.clone(), consumer: consumer.clone() };
    routes.add_service(TweetServiceServer::new(service).max_decoding_message_size(BATCH_BYTES));
    settings.sources.iter().for_each(|source| intake.follow(source.clone()));

    let (runtime, ready) = (runtime.clone(), runtime.condition("the tweet store"));
    flow.sink.clone().supervise(move || {
        let (runtime, flow, store, consumer, ready) =
            (runtime.clone(), flow.clone(), store.clone(), consumer.clone(), ready.clone());
        async move {
            let stream_id = consumer::stream_id(runtime.grid()).await?;
            // The stream can take a load while a database server is away.
            let attach = || async { store.attach(&stream_id).await.inspect_err(|_| ready.met()) };
            let store_id = flow.sink.patiently(attach).await;
            let registered = Arc::new(Consumer::register(&runtime, store, &store_id).await?);
            consume(flow, consumer.get_or_init(|| registered).clone());
            ready.met();
            Ok(())
        }
    });
    Ok(())
}

/// Processes that share a store take turns to fill it.
fn consume(flow: Arc<Flow>, consumer: Arc<Consumer>) {
    flow.sink.clone().own(consumer.name.clone(), move || {
        let (flow, consumer) = (flow.clone(), consumer.clone());
        async move {
            let offset = flow.sink.patiently(|| consumer.resume()).await;
            tokio::try_join!(flow.run(&consumer, offset), consumer.evict_absent_stores()).map(drop)
        }
    });
}

/// Stops keeping the stream for a store that will not return.
pub async fn forget_store(grid: &Client, name: &str) -> Result<()> {
    let stream = grid.partition(STREAM, PARTITION);
    let known: Vec<String> = stream.describe().await?.holds.into_keys().collect();
    ensure!(known.iter().any(|known| known == name), "there is no store `{name}`, only: {}", known.join(", "));
    Ok(stream.release(name).await?)
}
