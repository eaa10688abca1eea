//! `demo tweets` and `tweets bench`: a local cluster that reads made-up tweets from a replay server in this process.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use futures::TryStreamExt;
use indicatif::HumanCount;
use tallygrid_cluster::Cluster;
use tallygrid_cluster::databases::Database;
use tallygrid_pipeline::tweets::{Remote, Replay, Settings, made_up};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::rows::Row;
use crate::output::Cell;
use crate::{Global, stages};

const DEMO_TWEETS: u64 = 14_000;
/// With bursts of ten times this, the demonstration's feed lasts five seconds.
const DEMO_RATE: f64 = 1000.0;

#[derive(Args)]
pub struct BenchArgs {
    /// Tweets for the embedded store. PostgreSQL gets a fifth as many in batches, and a fiftieth one by one
    #[arg(long, value_name = "N", default_value_t = 500_000, value_parser = clap::value_parser!(u64).range(50..))]
    tweets: u64,
    /// Nodes on this machine, each with a store of its own
    #[arg(long, value_name = "N", default_value_t = 1)]
    nodes: u32,
    /// Also start a PostgreSQL server, which must be installed, and measure that
    #[arg(long)]
    postgres: bool,
}

/// A cluster that is ready, and has a feed to read.
struct Trial {
    cluster: Cluster,
    tweets: u64,
    started: Instant,
    _feed: AbortOnDropHandle<Result<()>>,
}

impl Trial {
    async fn start(
        nodes: u32,
        tweets: u64,
        rate: Option<f64>,
        batch_size: usize,
        store: Option<&Database>,
    ) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let config =
            format!("[tweets]\nsources = ['http://{}/tweets/1']\nbatch_size = {batch_size}", listener.local_addr()?);
        let store = store.into_iter().flat_map(|database| ["--tweet-store", database.url()]);
        let cluster =
            Cluster::builder(std::env::current_exe()?).nodes(nodes).config(config).args(store).start().await?;
        let feed = Replay { messages: None, count: Some(tweets), rate, burst: 10.0 }.serve(listener);
        Ok(Self { cluster, tweets, started: Instant::now(), _feed: AbortOnDropHandle::new(tokio::spawn(feed)) })
    }

    /// Waits for every node's store, checks that it has each tweet of the feed, and returns how long storing took.
    async fn finish(&self) -> Result<Duration> {
        let stores =
            self.cluster.addresses().into_iter().map(|address| tallygrid_client::Client::new([address]).map(Remote));
        let stores = stores.collect::<Result<Vec<_>, _>>()?;
        let last_id = (made_up::FIRST_ID + self.tweets - 1) as i64;
        for store in &stores {
            store.stored(self.tweets + self.tweets / made_up::TWEETS_FOR_A_CRASH).await?;
            // A feed that is opened again repeats itself, so the offset alone does not say that the end has come.
            while store.tweets(last_id).try_concat().await?.is_empty() {
                store.stored(store.stored(0).await?.offset + 1).await?;
            }
        }
        let took = self.started.elapsed();
        for store in &stores {
            let count = store.tweets(0).try_fold(0, async |count, page| Ok(count + page.len() as u64)).await?;
            ensure!(count == self.tweets, "the feed had {} tweets, but a store has {count}", self.tweets);
        }
        Ok(took)
    }
}

pub async fn demo(global: &Global) -> Result<()> {
    let trial = Trial::start(1, DEMO_TWEETS, Some(DEMO_RATE), Settings::default().batch_size, None).await?;
    let client = trial.cluster.client();
    eprintln!("A server is reading {DEMO_RATE} made-up tweets a second, and then a burst of ten times that.");
    eprintln!("One message in {} crashes a worker.\n", made_up::TWEETS_FOR_A_CRASH);
    let took = trial.finish().await?;

    let mut rows = global.rows(tallygrid_proto::v1::Tweet::COLUMNS);
    for number in 0..3 {
        rows.write(Remote(client.clone()).tweet((made_up::FIRST_ID + number) as i64).await?.cells())?;
    }
    rows.finish()?;
    eprintln!();
    let mut processes = stages::processes(client, took * 2).await?;
    processes.iter_mut().for_each(|(_, process)| process.stages.retain(|stats| stats.stage.starts_with("tweet")));
    stages::show(global, &processes)?;
    eprintln!("\nAll {} tweets were stored, each once, in {took:.1?}.", HumanCount(DEMO_TWEETS));
    Ok(())
}

pub async fn bench(BenchArgs { tweets, nodes, postgres }: BenchArgs, global: &Global) -> Result<()> {
    let batch_size = Settings::default().batch_size;
    let runs = [("embedded", batch_size, tweets), ("postgres", batch_size, tweets / 5), ("postgres", 1, tweets / 50)];
    let mut rows = global.rows(&["store", "batch_size", "tweets", "seconds", "per_second"]);
    for (store, batch_size, tweets) in runs.into_iter().filter(|(store, ..)| postgres || *store == "embedded") {
        let database = if store == "postgres" { Some(Database::postgres().await?) } else { None };
        let seconds =
            Trial::start(nodes, tweets, None, batch_size, database.as_ref()).await?.finish().await?.as_secs_f64();
        let (per_second, seconds) = ((tweets as f64 / seconds) as u64, Cell::number(format!("{seconds:.2}")));
        rows.write([store.into(), batch_size.into(), tweets.into(), seconds, per_second.into()])?;
    }
    rows.finish()
}
