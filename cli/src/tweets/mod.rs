//! `tallygrid tweets`.

mod rows;
pub mod trial;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use futures::{Stream, TryStreamExt};
use tallygrid_client::Error;
use tallygrid_pipeline::tweets::{self, Location, Remote, Replay};

use crate::Global;
use rows::Row;

#[derive(Subcommand)]
pub enum Command {
    /// Send files of Server-Sent Events or JSON Lines to the tweet stream
    Load {
        /// A file, a URL, or - for standard input
        #[arg(required = true, value_name = "FILE")]
        inputs: Vec<Location>,
        /// Return only once the store has them
        #[arg(long)]
        wait: bool,
    },
    /// Show tweets, by rising id
    List(Selection),
    /// Show users, by rising id
    Users(Selection),
    /// Serve a feed of tweets at /tweets/1, /tweets/2 and so on
    Replay(ReplayArgs),
    /// Measure how fast a local server of its own stores made-up tweets
    Bench(trial::BenchArgs),
    /// Stop keeping tweets for a store that will not return
    Forget {
        /// The store's name, as an error or the log gave it
        store: String,
    },
}

#[derive(Args)]
pub struct Selection {
    /// Look up these, instead of listing all
    #[arg(value_name = "ID", conflicts_with_all = ["start", "limit"])]
    ids: Vec<i64>,
    /// Start at this id
    #[arg(long, value_name = "ID", default_value_t = 0)]
    start: i64,
    /// Show no more than this many
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
}

#[derive(Args)]
pub struct ReplayArgs {
    /// Events or JSON Lines to serve [default: made-up tweets of about 2 KB]
    file: Option<Location>,
    /// Where to serve them
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7450")]
    listen: String,
    /// Listen beyond loopback, where anyone can read the feed
    #[arg(long)]
    insecure: bool,
    /// Tweets a second on each connection, or 0 for as many as the reader takes
    #[arg(long, value_name = "N", default_value_t = 100)]
    rate: u32,
    /// Every fifth second has this many times the rate
    #[arg(long, value_name = "TIMES", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    burst: u32,
    /// Fall silent after this many
    #[arg(long, value_name = "N")]
    count: Option<u64>,
}

pub async fn run(command: Command, global: &Global) -> Result<()> {
    let remote = Remote(global.client()?);
    match command {
        Command::Load { inputs, wait } => load(&remote, &inputs, wait).await,
        Command::List(selection) => {
            show(global, &selection, remote.tweets(selection.start), |id| remote.tweet(id)).await
        }
        Command::Users(selection) => {
            show(global, &selection, remote.users(selection.start), |id| remote.user(id)).await
        }
        Command::Replay(args) => replay(args).await,
        Command::Bench(args) => trial::bench(args, global).await,
        Command::Forget { store } => tweets::forget_store(&remote.0, &store).await,
    }
}

async fn load(remote: &Remote, inputs: &[Location], wait: bool) -> Result<()> {
    let (sent, end_offset) = (&AtomicU64::new(0), &AtomicU64::new(0));
    for location in inputs {
        let send = |messages: Vec<_>| async move {
            let count = messages.len() as u64;
            end_offset.store(remote.send(messages).await?, Relaxed);
            sent.fetch_add(count, Relaxed);
            Ok(())
        };
        let forwarded = location.open().await?.forward(send).await;
        forwarded
            .with_context(|| format!("stopped in {location}, after {sent:?} messages in all; loading again is safe"))?;
    }
    if wait {
        let stored = remote.stored(end_offset.load(Relaxed)).await;
        stored.with_context(|| format!("the stream has all {sent:?} messages, but the store does not yet"))?;
    }
    eprintln!("{sent:?} messages {}", if wait { "handled" } else { "accepted" });
    Ok(())
}

async fn show<T: Row, F: Future<Output = Result<T, Error>>>(
    global: &Global,
    selection: &Selection,
    pages: impl Stream<Item = Result<Vec<T>, Error>>,
    look_up: impl Fn(i64) -> F,
) -> Result<()> {
    let mut rows = global.rows(T::COLUMNS);
    for id in &selection.ids {
        rows.write(look_up(*id).await?.cells())?;
    }
    let mut wanted = if selection.ids.is_empty() { selection.limit.unwrap_or(usize::MAX) } else { 0 };
    let mut pages = pin!(pages);
    while wanted > 0
        && let Some(page) = pages.try_next().await?
    {
        page.iter().take(wanted).try_for_each(|row| rows.write(row.cells()))?;
        wanted = wanted.saturating_sub(page.len());
    }
    rows.finish()
}

async fn replay(ReplayArgs { file, listen, insecure, rate, burst, count }: ReplayArgs) -> Result<()> {
    let mut messages = None;
    if let Some(file) = file {
        let (input, mut all) = (file.open().await?, Vec::new());
        ensure!(!input.is_feed, "{file} is a feed, which has no end to replay up to");
        let keep = |messages| {
            all.extend(messages);
            async { Ok(()) }
        };
        input.forward(keep).await.with_context(|| format!("cannot read {file}"))?;
        messages = Some(Arc::from(all));
    }
    let listener = crate::serve::bind(&listen, insecure, "give it --insecure if anyone may read the feed").await?;
    println!("http://{}/tweets/1", listener.local_addr()?);
    let replay = Replay { messages, count, rate: (rate > 0).then_some(rate.into()), burst: burst.into() };
    tokio::select! {
        failure = replay.serve(listener) => failure,
        interrupted = tokio::signal::ctrl_c() => Ok(interrupted?),
    }
}
