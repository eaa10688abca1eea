//! From the stream to the store:
//!
//! ```text
//!                  ┌─► sentiment ────────┐
//! stream ─► split ─┼─► tweet engagement ─┼─► aggregator ─► sink ─► store: rows and offset together
//!    ▲             └─► user engagement ──┘        │
//!    └──────────────────── credit ────────────────┘
//! ```
//!
//! The steps share nothing but queues. A run is pulled only against a credit, which comes back when the sink has taken
//! an earlier one, so a slow or absent store leaves the backlog in the stream. If a step fails, all are dropped and
//! start again from the store's offset.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use tokio::sync::{Semaphore, watch};

use super::aggregator::{Aggregator, Figures, Part};
use super::consumer::Consumer;
use super::scores::{Lexicon, tweet_engagement, user_engagement};
use super::status::{Status, split};
use super::store::Rows;
use super::{PARTITION, SINK_STAGE, STREAM};
use crate::runtime::{BatchLimit, Done, Job, PoolSize, Receiver, Runtime, Sender, Stage};

const FETCH_BYTES: u32 = 1 << 20;
/// Records in one job for a worker.
const RUN_RECORDS: usize = 128;
/// Runs between the stream and the sink's queue.
const CREDITS: usize = 16;
/// A store is synced, and the stream trimmed, at most this often.
const HOLD_INTERVAL: Duration = Duration::from_millis(250);

type Parts = Sender<(u64, Part)>;
type Scorer = Sender<Job<Vec<Status>>>;

pub struct Flow {
    split: Stage,
    sentiment: Stage,
    tweet_engagement: Stage,
    user_engagement: Stage,
    aggregator: Stage,
    pub sink: Stage,
    lexicon: Arc<Lexicon>,
    workers: PoolSize,
    batch: BatchLimit,
}

impl Flow {
    pub fn new(runtime: &Runtime, lexicon: Lexicon, workers: PoolSize, batch: BatchLimit) -> Self {
        Self {
            split: runtime.stage("tweet-split"),
            sentiment: runtime.stage("tweet-sentiment"),
            tweet_engagement: runtime.stage("tweet-engagement"),
            user_engagement: runtime.stage("tweet-user-engagement"),
            aggregator: runtime.stage("tweet-aggregator"),
            sink: runtime.stage(SINK_STAGE),
            lexicon: Arc::new(lexicon),
            workers,
            batch,
        }
    }

    /// Carries the stream into the store from `offset` on. It ends only with an error.
    pub async fn run(&self, consumer: &Consumer, offset: u64) -> Result<()> {
        let credits = Semaphore::new(CREDITS);
        let (to_aggregator, parts) = self.aggregator.queue(CREDITS);
        let (to_sink, scored) = self.sink.queue(self.batch.size);
        let (stored, to_hold) = watch::channel(offset);

        let lexicon = self.lexicon.clone();
        let sentiment = move |status: &Status| Some(lexicon.sentiment(&status.tweet.text));
        let (to_sentiment, sentiment) = self.scorer(&self.sentiment, sentiment, Part::Sentiment, &to_aggregator);
        let (to_tweet, of_tweet) =
            self.scorer(&self.tweet_engagement, tweet_engagement, Part::TweetEngagement, &to_aggregator);
        let (to_user, of_user) =
            self.scorer(&self.user_engagement, user_engagement, Part::UserEngagement, &to_aggregator);

        tokio::try_join!(
            self.split(offset, &credits, [to_sentiment, to_tweet, to_user], &to_aggregator),
            sentiment,
            of_tweet,
            of_user,
            self.aggregate(offset, parts, to_sink, &credits),
            self.write(consumer, scored, stored),
            self.hold(consumer, to_hold),
        )?;
        Ok(())
    }

    async fn split(&self, offset: u64, credits: &Semaphore, scorers: [Scorer; 3], aggregator: &Parts) -> Result<()> {
        let (jobs, mut pool) = self.split.pool(self.workers, |message: &Bytes| split(message));
        let pulling = async {
            let mut pull = self.split.pull(STREAM, PARTITION, offset);
            loop {
                let fetched = pull.next(FETCH_BYTES).await?;
                for run in fetched.chunks(RUN_RECORDS) {
                    credits.acquire().await?.forget();
                    let messages = run.records[..].into();
                    jobs.submit(Arc::new(run), messages).await?;
                }
            }
        };
        let fanning_out = async {
            loop {
                let Done { run, outputs } = pool.next().await?;
                let statuses: Arc<[_]> = outputs.into_iter().map(Option::unwrap_or_default).collect();
                for scorer in &scorers {
                    scorer.submit(run.clone(), statuses.clone()).await?;
                }
                aggregator.send((run.offset, Part::Statuses(statuses)), run.records.len()).await?;
            }
        };
        tokio::select! {
            failure = pulling => failure,
            failure = fanning_out => failure,
        }
    }

    /// A pool that works out one figure, and the future that passes its results on.
    fn scorer(
        &self,
        stage: &Stage,
        figure: impl Fn(&Status) -> Option<f64> + Clone + Send + 'static,
        part: fn(Figures) -> Part,
        aggregator: &Parts,
    ) -> (Scorer, impl Future<Output = Result<()>>) {
        let worker = move |statuses: &Vec<Status>| Ok(statuses.iter().map(&figure).collect());
        let (jobs, mut pool) = stage.pool(self.workers, worker);
        (jobs, async move {
            loop {
                let Done { run, outputs } = pool.next().await?;
                aggregator.send((run.offset, part(outputs)), 0).await?;
            }
        })
    }

    async fn aggregate(
        &self,
        offset: u64,
        mut parts: Receiver<(u64, Part)>,
        sink: Sender<Vec<Status>>,
        credits: &Semaphore,
    ) -> Result<()> {
        let mut aggregator = Aggregator::new(offset);
        while let Some((offset, part)) = parts.next().await {
            self.aggregator.unpaused().await;
            aggregator.add(offset, part);
            let mut started = Instant::now();
            while let Some(records) = aggregator.pop() {
                self.aggregator.record(records.len(), records.len(), started.elapsed());
                for statuses in records {
                    sink.send(statuses, 1).await?;
                }
                credits.add_permits(1);
                started = Instant::now();
            }
        }
        Ok(())
    }

    /// Every record reaches the sink, a dead letter as no tweets, so counting them gives the offset.
    async fn write(
        &self,
        consumer: &Consumer,
        mut scored: Receiver<Vec<Status>>,
        stored: watch::Sender<u64>,
    ) -> Result<()> {
        while let Some(records) = scored.next_batch(self.batch).await {
            let (from, count) = (*stored.borrow(), records.len());
            let offsets = from..from + count as u64;
            let rows = Arc::new(Rows::latest(records.into_iter().flatten()));
            let write = || self.sink.measure(count, consumer.store.write(offsets.clone(), rows.clone()));
            ensure!(self.sink.patiently(write).await, "the store is no longer at offset {from}");
            stored.send_replace(offsets.end);
        }
        Ok(())
    }

    async fn hold(&self, consumer: &Consumer, mut stored: watch::Receiver<u64>) -> Result<()> {
        loop {
            let offset = *stored.borrow_and_update();
            consumer.hold(offset).await?;
            tokio::time::sleep(HOLD_INTERVAL).await;
            stored.changed().await?;
        }
    }
}
