//! A store as a consumer of the stream.
//!
//! Each store takes the whole stream under a hold of its own, so the embedded stores of a cluster are full copies of
//! each other. One that needs records that are already trimmed, because it is new or was away too long, first copies
//! another store's rows. It then replays from an offset that the other had passed: the last copy of a row wins, so
//! replaying too much does no harm.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt};
use tallygrid_client::{Batch, Client, Error, Partition};

use super::store::{Rows, Store};
use super::{PARTITION, Remote, STREAM};
use crate::runtime::Runtime;

/// Names the stream of this grid, so that a store never takes an offset in another grid's for its own.
pub const STREAM_ID_KEY: &str = "tweets/stream";
/// Starts the name of every store.
pub const NAME_PREFIX: &str = "tweet-store-";
/// How often to look whether the stream is full because of a store that is gone.
const EVICTION_INTERVAL: Duration = Duration::from_secs(5);
const PEER_PATIENCE: Duration = Duration::from_secs(3);

pub struct Consumer {
    runtime: Runtime,
    stream: Partition,
    pub store: Arc<dyn Store>,
    /// The store's name as a consumer, and as leased work.
    pub name: String,
    /// Below this offset the store lacks rows that the stream no longer has.
    whole_from: AtomicU64,
}

impl Consumer {
    pub async fn register(runtime: &Runtime, store: Arc<dyn Store>, store_id: &str) -> Result<Self> {
        let name = format!("{NAME_PREFIX}{store_id}");
        let stream = runtime.grid().partition(STREAM, PARTITION);
        let whole_from = stream.hold(&name, 0).await?.into();
        Ok(Self { runtime: runtime.clone(), stream, store, name, whole_from })
    }

    /// The store's offset, unless it is not fit to be read.
    pub async fn offset(&self) -> Result<u64> {
        let offset = self.store.offset().await?;
        ensure!(offset >= self.whole_from.load(Relaxed), "the tweet store is being rebuilt");
        Ok(offset)
    }

    /// Lets the stream forget the records before `offset`, which the store has.
    pub async fn hold(&self, offset: u64) -> Result<()> {
        self.store.sync().await?;
        self.stream.hold(&self.name, offset).await?;
        Ok(())
    }

    /// The offset to read from, after filling any gap between the store and the stream.
    pub async fn resume(&self) -> Result<u64> {
        let mut held = self.stream.hold(&self.name, 0).await?;
        let offset = self.store.offset().await?;
        let extent = self.stream.describe().await?;
        ensure!(offset <= extent.end_offset, "the tweet store is ahead of the stream, so the grid has lost data");
        // The store went back, as to a backup, but a slower one has kept the records. A hold cannot itself move back.
        if (extent.start_offset..held).contains(&offset) {
            self.stream.release(&self.name).await?;
            held = self.stream.hold(&self.name, 0).await?;
        }
        self.whole_from.store(held, Relaxed);
        if offset >= held {
            return Ok(offset);
        }
        let others: Vec<String> =
            extent.holds.into_keys().filter(|name| name.starts_with(NAME_PREFIX) && *name != self.name).collect();
        if others.is_empty() {
            tracing::warn!("no store has the tweets of offsets {offset} to {held}; going on without them");
        } else if let Some(peer) = self.peer_with(held).await {
            tracing::info!("copying the tweet store of another process");
            self.copy(&peer, offset).await.context("cannot copy another tweet store")?;
        } else {
            bail!(
                "this store lacks tweets that only {} has. Start the process with that store, or give them up with \
                 `tallygrid tweets forget STORE`",
                others.join(" or ")
            );
        }
        self.write(offset..held, Rows::default()).await?;
        Ok(held)
    }

    async fn peer_with(&self, offset: u64) -> Option<Remote> {
        for address in self.runtime.peers() {
            let Ok(peer) = self.runtime.grid().at([address], PEER_PATIENCE).map(Remote) else { continue };
            if peer.stored(0).await.is_ok_and(|store| store.offset >= offset) {
                return Some(peer);
            }
        }
        None
    }

    /// Leaves the store's offset where it is, so that a copy that is cut short is made again.
    async fn copy(&self, peer: &Remote, offset: u64) -> Result<()> {
        let tweets = peer.tweets(0).map_ok(|tweets| Rows { tweets, users: Vec::new() });
        let users = peer.users(0).map_ok(|users| Rows { tweets: Vec::new(), users });
        tweets.chain(users).err_into().try_for_each(|rows| self.write(offset..offset, rows)).await
    }

    /// Writes rows of a backup. With an offset, they are the last.
    pub async fn import(&self, rows: Rows, offset: Option<u64>) -> Result<()> {
        let current = self.store.offset().await?;
        self.write(current..offset.unwrap_or(current), rows).await?;
        // Every page, since the restore would not send one again that a power cut took.
        self.store.sync().await
    }

    async fn write(&self, offsets: std::ops::Range<u64>, rows: Rows) -> Result<()> {
        ensure!(self.store.write(offsets, Arc::new(rows)).await?, "another process is writing to the tweet store");
        Ok(())
    }

    /// While the stream is nearly full, releases the holds of stores that are behind this one and that no live
    /// process runs. They copy this one when they return. It ends only with an error.
    pub async fn evict_absent_stores(&self) -> Result<()> {
        loop {
            tokio::time::sleep(EVICTION_INTERVAL).await;
            let extent = self.stream.describe().await?;
            let is_nearly_full = extent.retained_bytes > extent.capacity_bytes / 4 * 3;
            let own = extent.holds.get(&self.name).copied().unwrap_or(0);
            for (name, held) in extent.holds.iter().filter(|(name, _)| name.starts_with(NAME_PREFIX)) {
                if is_nearly_full && *held < own && self.runtime.peers_sharing(name).is_empty() {
                    tracing::warn!("{name} is gone and the tweet stream is filling; it will be rebuilt if it returns");
                    self.stream.release(name).await?;
                }
            }
        }
    }
}

pub async fn stream_id(grid: &Client) -> Result<String> {
    loop {
        let (version, id) = grid.get(STREAM_ID_KEY).await?;
        if let Some(id) = id {
            return Ok(String::from_utf8(id.into())?);
        }
        let mut batch = Batch::new();
        batch.guard(STREAM_ID_KEY, version).put(STREAM_ID_KEY, super::store::random_id());
        match grid.commit(batch).await {
            Ok(_) | Err(Error::GuardFailed(_)) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
