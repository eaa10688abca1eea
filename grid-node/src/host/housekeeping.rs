//! A node's slow chores: returning disk space, and letting old scans go.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Host;
use crate::disk::{Database, blocking};

/// A scan keeps its version for one to two of these after each page.
const SCAN_LEASE: Duration = Duration::from_secs(15);
const DISK_CHORE_INTERVAL: Duration = Duration::from_secs(2);
/// A database is compacted once it has had this much written to it, and then next to nothing for `QUIET_TIME`, which is
/// longer than an idle group waits for its checkpoint.
const COMPACT_AFTER_BYTES: u64 = 32 << 20;
const QUIET_BYTES: u64 = 1 << 20;
const QUIET_TIME: Duration = Duration::from_secs(40);

impl Host {
    pub(super) async fn keep_house(self: Arc<Self>) -> anyhow::Result<()> {
        tokio::try_join!(self.age_scans(), look_after(&self.disk.log), look_after(&self.disk.state)).map(drop)
    }

    async fn age_scans(&self) -> anyhow::Result<()> {
        loop {
            sleep(SCAN_LEASE).await;
            self.grids().iter().for_each(|grid| grid.age_scans());
        }
    }
}

async fn look_after(database: &Arc<Database>) -> anyhow::Result<()> {
    let (mut marked, mut compacted) = (0, 0);
    let (mut last_busy, mut written_when_busy) = (Instant::now(), 0);
    loop {
        sleep(DISK_CHORE_INTERVAL).await;
        let (database, written) = (database.clone(), database.written_bytes());
        if written - written_when_busy > QUIET_BYTES {
            (last_busy, written_when_busy) = (Instant::now(), written);
        }
        if last_busy.elapsed() > QUIET_TIME {
            let database = database.clone();
            blocking(move || database.release_spare()).await?;
        }
        if written - compacted > COMPACT_AFTER_BYTES && last_busy.elapsed() > QUIET_TIME {
            compacted = written;
            tokio::task::spawn_blocking(move || database.compact()).await?;
        } else if written > std::mem::replace(&mut marked, written) {
            blocking(move || database.sync_mark()).await?;
        }
    }
}
