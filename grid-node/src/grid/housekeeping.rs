//! A node's slow chores: taking its place in each group, returning disk space, and letting old scans go.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::{Instant, sleep, timeout};

use super::Grid;
use crate::disk::{Database, blocking};
use crate::raft::Group;
use crate::wire::call::Body;

/// How long the other founders leave a group's first election to the node that is meant to lead it.
const FIRST_LEADER_WAIT: Duration = Duration::from_secs(2);
const ADOPTION_PAUSE: Duration = Duration::from_millis(200);
const LINK_POLL: Duration = Duration::from_millis(5);
/// A scan keeps its version for one to two of these after each page.
const SCAN_LEASE: Duration = Duration::from_secs(15);
const DISK_CHORE_INTERVAL: Duration = Duration::from_secs(2);
/// A database is compacted once it has had this much written to it, and then next to nothing for `QUIET_TIME`, which is
/// longer than an idle group waits for its checkpoint.
const COMPACT_AFTER_BYTES: u64 = 32 << 20;
const QUIET_BYTES: u64 = 1 << 20;
const QUIET_TIME: Duration = Duration::from_secs(40);

impl Grid {
    pub(super) async fn keep_house(self: Arc<Self>) -> anyhow::Result<()> {
        let places = try_join_all(self.groups.values().map(|group| self.take_place(group)));
        let fatal = async { Err::<(), _>(anyhow::anyhow!("{}", self.fatal.wait().await)) };
        tokio::try_join!(places, fatal, self.age_scans(), look_after(&self.disk.log), look_after(&self.disk.state))
            .map(drop)
    }

    /// Founds the group or, on a node that replaces a lost one, asks its leader for that one's place until it has it.
    async fn take_place(&self, group: &Group) -> anyhow::Result<()> {
        let placement = self.placement(group.id)?;
        let is_voter = placement.voters.contains(&self.number);
        if !self.layout.founders.contains(&self.id) {
            while !group.is_member(is_voter) {
                if let Err(status) = self.ask_leader(group.id, Body::Adopt(self.id)).await {
                    tracing::debug!(group = %group.id, cause = status.message(), "not adopted yet");
                }
                sleep(ADOPTION_PAUSE).await;
            }
        } else if placement.voters[0] == self.number {
            // A first election that finds no link open would be lost, and cost a whole timeout.
            let links_open = async {
                while !placement.voters[1..].iter().all(|voter| self.peers.is_linked(*voter)) {
                    sleep(LINK_POLL).await;
                }
            };
            let _ = timeout(FIRST_LEADER_WAIT / 2, links_open).await;
            group.found(placement, &self.layout.founders).await?;
        } else if is_voter {
            sleep(FIRST_LEADER_WAIT).await;
            group.found(placement, &self.layout.founders).await?;
        }
        Ok(())
    }

    /// The first group in which this node does not have its full place yet.
    pub fn still_joining(&self) -> Option<&Group> {
        let is_voter =
            |group: &Group| self.placement(group.id).is_ok_and(|placement| placement.voters.contains(&self.number));
        self.groups.values().find(|group| !group.is_member(is_voter(group)))
    }

    async fn age_scans(&self) -> anyhow::Result<()> {
        loop {
            sleep(SCAN_LEASE).await;
            self.shards.iter().for_each(|shard| shard.lock().age_pins());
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
        if written - compacted > COMPACT_AFTER_BYTES && last_busy.elapsed() > QUIET_TIME {
            compacted = written;
            tokio::task::spawn_blocking(move || database.compact()).await?;
        } else if written > std::mem::replace(&mut marked, written) {
            blocking(move || database.sync_mark()).await?;
        }
    }
}
