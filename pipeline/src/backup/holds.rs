//! Keeping streams from being trimmed while a backup needs them. The holds are leased, so a backup that dies loses them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tallygrid_client::{Client, Partition};
use tallygrid_proto::v1::{BackupStream, DescribeResponse};
use tokio::time::{sleep, timeout};

use crate::{baskets, tweets};

const LEASE: Duration = Duration::from_secs(60);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
/// After this, the leases are left to run out.
const RELEASE_PATIENCE: Duration = Duration::from_secs(10);
const CALLS_IN_FLIGHT: usize = 32;

pub struct Holds<'a> {
    grid: &'a Client,
    consumer: String,
    /// By stream and partition.
    held: Mutex<BTreeMap<(String, u32), Held>>,
}

/// A partition, and its extent from when it was first held.
type Held = (Arc<Partition>, DescribeResponse);

impl<'a> Holds<'a> {
    pub fn new(grid: &'a Client) -> Self {
        Self { grid, consumer: format!("backup-{:08x}", fastrand::u32(..)), held: Mutex::default() }
    }

    /// Holds those of the wanted streams that are not held yet.
    pub async fn add(&self, is_wanted: impl Fn(&str) -> bool) -> Result<()> {
        for (stream, partition, extent) in self.grid.streams().await? {
            if is_wanted(&stream) && !self.held.lock().contains_key(&(stream.clone(), partition)) {
                let handle = self.grid.partition(&stream, partition);
                let start_offset = handle.hold_for(&self.consumer, 0, LEASE).await?;
                let extent = DescribeResponse { start_offset, ..extent };
                self.held.lock().insert((stream, partition), (handle.into(), extent));
            }
        }
        Ok(())
    }

    /// The first record that is held.
    pub fn start(&self, stream: &str, partition: u32) -> u64 {
        self.held.lock().get(&(stream.into(), partition)).map_or(0, |(_, extent)| extent.start_offset)
    }

    /// Every stream, from where it is held to where it ends now. Consumers stand where they did when it was first held,
    /// so none has passed an offset that a later version of the keys records. A newer stream's stand at its beginning.
    pub async fn cut(&self) -> Result<Vec<BackupStream>> {
        let streams = self.grid.streams().await?;
        let held = self.held.lock();
        let cut = |(stream, partition, now): (String, u32, DescribeResponse)| {
            let before = held.get(&(stream.clone(), partition)).map(|(_, extent)| extent.clone()).unwrap_or_default();
            let is_lasting = |name: &String| {
                !now.leases.contains_key(name)
                    && !baskets::backup::is_server(&stream, name)
                    && !tweets::backup::is_store(&stream, name)
            };
            let consumers = now.holds.keys().filter(|name| is_lasting(name));
            let holds = consumers.map(|name| (name.clone(), before.holds.get(name).copied().unwrap_or(0))).collect();
            let (start_offset, end_offset) = (before.start_offset, now.end_offset);
            let extent = Some(DescribeResponse { start_offset, end_offset, holds, ..DescribeResponse::default() });
            BackupStream { stream, partition, extent }
        };
        Ok(streams.into_iter().map(cut).collect())
    }

    /// Runs `work` with the leases renewed, and then releases the holds.
    pub async fn during<T>(&self, work: impl Future<Output = T>) -> T {
        let renew = async {
            loop {
                sleep(RENEWAL_INTERVAL).await;
                // A hold that is lost shows when the records are read.
                self.for_each(async |held| drop(held.hold_for(&self.consumer, 0, LEASE).await)).await;
            }
        };
        let outcome = tokio::select! {
            outcome = work => outcome,
            never = renew => never,
        };
        let _ = timeout(RELEASE_PATIENCE, self.for_each(async |held| drop(held.release(&self.consumer).await))).await;
        outcome
    }

    async fn for_each(&self, call: impl AsyncFn(Arc<Partition>)) {
        let held: Vec<_> = self.held.lock().values().map(|(handle, _)| handle.clone()).collect();
        stream::iter(held).for_each_concurrent(CALLS_IN_FLIGHT, |handle| call(handle)).await;
    }
}
