//! What a basket server needs of its database, and the three that provide it.

mod clickhouse;
#[cfg(test)]
mod conformance;
mod embedded;
mod postgres;
mod table;

use std::sync::Arc;

use anyhow::Result;
use tallygrid_proto::v1::{BasketLedger, ReadBasketResponse, SeriesRows};

use super::rows::Rows;
use crate::store::StoreUrl;

/// One writer's use of a database. After any error the writer opens the store afresh, and goes on from its ledger.
#[tonic::async_trait]
pub trait Store: Send + Sync {
    /// Makes room for a basket, unless it is there.
    async fn create(&self, basket: &str) -> Result<()>;

    /// Deletes a basket, if it is there.
    async fn remove(&self, basket: &str) -> Result<()>;

    /// Adds rows, and replaces the ledger by one whose serial is one more. The rows can be read on return.
    ///
    /// After a crash the store has some write's ledger and all rows up to it. It may have later rows only if writing
    /// them again adds nothing.
    async fn write(&self, rows: Vec<Rows>, ledger: &BasketLedger) -> Result<()>;

    /// Makes every write that has returned survive a crash.
    async fn sync(&self) -> Result<()> {
        Ok(())
    }

    /// Does a piece of background work, and says whether there was any. `idle` means that no rows are arriving.
    async fn tidy(&self, _idle: bool) -> Result<bool> {
        Ok(false)
    }

    /// A page of the series after `after`, in byte order: all of them, or those in `only` (sorted) if it is not empty.
    async fn read(&self, basket: &str, after: String, only: Vec<String>) -> Result<ReadBasketResponse>;

    /// The serial of the ledger that the database has now, if it is one that can be restored under an open store.
    async fn serial(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// The size of write that suits it, when there is a backlog.
    fn run_rows(&self) -> u32;

    /// How many series the next sync will write out.
    fn unsynced_series(&self) -> u64 {
        0
    }

    fn free_bytes(&self) -> Option<u64> {
        None
    }
}

/// A store, and its ledger unless it is new.
pub async fn open(url: &StoreUrl) -> Result<(Arc<dyn Store>, Option<BasketLedger>)> {
    match url {
        StoreUrl::Embedded(folder) => embedded::open(folder.clone()).await,
        StoreUrl::Postgres(url) => postgres::open(url).await,
        StoreUrl::ClickHouse(url) => clickhouse::open(url).await,
    }
}

/// The answer to a read, as it fills. It ends with the series that takes it past `BYTES`.
#[derive(Default)]
struct Page<const BYTES: usize> {
    series: Vec<SeriesRows>,
    bytes: usize,
}

impl<const BYTES: usize> Page<BYTES> {
    fn push(&mut self, series: String, rows: Vec<u8>) {
        if !rows.is_empty() {
            self.bytes += series.len() + rows.len();
            self.series.push(SeriesRows { series, rows: rows.into() });
        }
    }

    fn is_full(&self) -> bool {
        self.bytes >= BYTES
    }

    /// `cut` says that the store stopped short of the end for a reason of its own.
    fn finish(self, cut: bool) -> ReadBasketResponse {
        ReadBasketResponse { more: cut || self.is_full(), series: self.series }
    }
}
