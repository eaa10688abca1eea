//! Where tweets and users end up.

mod embedded;
mod postgres;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail};
use tallygrid_proto::v1::{Tweet, TweetUser};

use super::status::Status;
use crate::store::StoreUrl;

/// The layout of what is stored. A store with another number is refused.
const FORMAT: u8 = 1;

/// Two tables, and the offset in the stream that they have reached.
#[tonic::async_trait]
pub trait Store: Send + Sync {
    /// Comes before any other call. Makes the tables if need be, and returns the store's lasting id. A store that
    /// followed another stream until now keeps its rows, and starts this one at offset 0.
    async fn attach(&self, stream_id: &str) -> Result<String>;

    async fn offset(&self) -> Result<u64>;

    /// Replaces rows and moves the offset to the range's end, together. Does nothing, and returns false, unless the
    /// store is at the range's start.
    async fn write(&self, offsets: Range<u64>, rows: Arc<Rows>) -> Result<bool>;

    /// Makes earlier writes survive a power cut. Until then, the stream keeps their records.
    async fn sync(&self) -> Result<()>;

    /// Up to `limit` tweets from an id on, by rising id.
    async fn tweets(&self, start_id: i64, limit: usize) -> Result<Vec<Tweet>>;

    async fn users(&self, start_id: i64, limit: usize) -> Result<Vec<TweetUser>>;
}

/// The rows of one write. No id comes twice.
#[derive(Debug, Default)]
pub struct Rows {
    pub tweets: Vec<Tweet>,
    pub users: Vec<TweetUser>,
}

impl Rows {
    /// The last copy of each tweet and each user.
    pub fn latest(statuses: impl DoubleEndedIterator<Item = Status>) -> Self {
        let (mut tweets, mut users): (Vec<_>, Vec<_>) =
            statuses.rev().map(|status| (status.tweet, status.user)).unzip();
        tweets.sort_by_cached_key(|tweet| tweet.id);
        tweets.dedup_by_key(|tweet| tweet.id);
        users.sort_by_cached_key(|user| user.id);
        users.dedup_by_key(|user| user.id);
        Self { tweets, users }
    }
}

/// A server is not contacted yet.
pub fn open(url: &StoreUrl) -> Result<Arc<dyn Store>> {
    Ok(match url {
        StoreUrl::Embedded(folder) => Arc::new(embedded::Embedded::open(folder)?),
        StoreUrl::Postgres(url) => Arc::new(postgres::Postgres::new(url.clone())),
        StoreUrl::ClickHouse(_) => bail!("tweets are stored in RocksDB or PostgreSQL, not in {url}"),
    })
}

pub fn random_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}
