//! Tweet stores into a backup and out of it.
//!
//! The rows are read while they change. That does no harm: they include every message before the stream's start, and
//! the restored stores replay from there, where the last copy of a row wins.

use std::collections::BTreeMap;
use std::pin::pin;

use anyhow::{Context, Result, anyhow, ensure};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use tallygrid_client::{Client, DEFAULT_PATIENCE};
use tallygrid_proto::v1::ImportTweetsRequest;
use tallygrid_proto::v1::tweet_service_client::TweetServiceClient;
use tokio::time::timeout;

use super::consumer::NAME_PREFIX;
pub use super::consumer::STREAM_ID_KEY;
use super::{PARTITION, Remote, STREAM};
use crate::runtime;

/// Whether a stream's consumer is a tweet store.
pub fn is_store(stream: &str, consumer: &str) -> bool {
    stream == STREAM && consumer.starts_with(NAME_PREFIX)
}

/// Emits the rows of a store that has every message before `start`, unless the stream still has them all.
pub async fn export(grid: &Client, start: u64, mut emit: impl FnMut(ImportTweetsRequest) -> Result<()>) -> Result<()> {
    if start == 0
        || !grid.partition(STREAM, PARTITION).describe().await?.holds.keys().any(|name| is_store(STREAM, name))
    {
        return Ok(());
    }
    let store = Stores::find(grid, true).await?.first_with(start).await?;
    let tweets = store.tweets(0).map_ok(|tweets| ImportTweetsRequest { tweets, ..ImportTweetsRequest::default() });
    let users = store.users(0).map_ok(|users| ImportTweetsRequest { users, ..ImportTweetsRequest::default() });
    let mut pages = pin!(tweets.chain(users));
    while let Some(rows) = pages.try_next().await.context("cannot read the tweet store")? {
        emit(rows)?;
    }
    emit(ImportTweetsRequest { offset: Some(start), ..ImportTweetsRequest::default() })
}

/// A system's tweet stores by name, each through the processes that run it.
pub struct Stores(BTreeMap<String, Remote>);

impl Stores {
    /// Gives none unless they are needed, and then at least one.
    pub async fn find(grid: &Client, are_needed: bool) -> Result<Self> {
        let mut addresses = BTreeMap::<String, Vec<String>>::new();
        for (address, lease) in runtime::leases(grid).await?.into_iter().filter(|_| are_needed) {
            for store in lease.shares.into_iter().filter(|work| work.starts_with(NAME_PREFIX)) {
                addresses.entry(store).or_default().push(address.clone());
            }
        }
        ensure!(!are_needed || !addresses.is_empty(), "there are stored tweets, and no process runs a tweet store");
        let remote = |(store, addresses)| Ok((store, Remote(grid.at(addresses, DEFAULT_PATIENCE)?)));
        addresses.into_iter().map(remote).collect::<Result<_>>().map(Self)
    }

    async fn first_with(self, offset: u64) -> Result<Remote> {
        let mut causes = Vec::new();
        for (name, store) in self.0 {
            match timeout(DEFAULT_PATIENCE, store.stored(offset)).await {
                Ok(Ok(_)) => return Ok(store),
                Ok(Err(error)) => causes.push(format!("{name}: {error}")),
                Err(_) => causes.push(format!("{name}: it is behind")),
            }
        }
        Err(anyhow!("no tweet store can be read ({})", causes.join("; ")))
    }

    /// A store keeps its rows when it is given to a new system, so these may be from after the backup.
    pub async fn check_empty(&self) -> Result<()> {
        for (name, store) in &self.0 {
            ensure!(
                pin!(store.tweets(0)).try_next().await?.is_none(),
                "{name} has tweets already, so it may be ahead of the backup: give an empty database or schema in its \
                 place, and the restore fills that"
            );
        }
        Ok(())
    }

    pub async fn import(&self, rows: &ImportTweetsRequest) -> Result<()> {
        let send = async |(name, store): (&String, &Remote)| {
            let import = |channel| async { TweetServiceClient::new(channel).import_tweets(rows.clone()).await };
            store.0.call_within(DEFAULT_PATIENCE, import).await.with_context(|| format!("cannot write to {name}"))
        };
        try_join_all(self.0.iter().map(send)).await.map(drop)
    }
}
