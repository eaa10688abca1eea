//! What the processes of a pipeline tell each other through the grid: leases, paused stages, and restores.
//!
//! A process has one watch and one lease, however many stages it runs. One that is alone writes nothing.

use std::collections::BTreeSet;
use std::time::Duration;

use parking_lot::Mutex;
use tallygrid_client::{Batch, Client, Error, KeyRange};
use tallygrid_proto::v1::CommittedBatch;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

use super::Restore;
use super::leases::{Lease, Peers};

pub const PREFIX: &str = "runtime/";
const LEASES: &str = "runtime/lease/";
const PAUSED: &str = "runtime/paused/";
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// The grid may be stopping too, and a lease runs out by itself.
const LEAVE_PATIENCE: Duration = Duration::from_millis(200);

pub struct Coordinator {
    instance: String,
    grid: Client,
    /// The names of the work that this process takes a share of.
    shares: watch::Sender<BTreeSet<String>>,
    /// `None` until the grid has answered.
    pub view: watch::Sender<Option<View>>,
    pub on_restore: Mutex<Vec<Box<dyn Fn() + Send>>>,
}

#[derive(Clone)]
pub struct View {
    pub peers: Peers,
    pub paused: BTreeSet<String>,
    pub restore: Option<Restore>,
}

impl View {
    pub fn is_restoring(&self) -> bool {
        self.restore.is_some_and(|restore| !restore.done)
    }
}

impl Coordinator {
    pub fn new(instance: &str, grid: Client) -> Self {
        let (shares, view, on_restore) = Default::default();
        Self { instance: instance.into(), grid, shares, view, on_restore }
    }

    pub fn instance(&self) -> &str {
        &self.instance
    }

    pub fn share_in(&self, work: &str) {
        self.shares.send_if_modified(|shares| shares.insert(work.into()));
    }

    pub async fn set_paused(&self, stage: &str, paused: bool) -> Result<(), Error> {
        let (key, mut batch) = (format!("{PAUSED}{stage}"), Batch::new());
        if paused {
            batch.put(&key, "")
        } else {
            batch.delete(&key)
        };
        self.grid.commit(batch).await?;
        // So that the caller, on asking this process next, finds it done.
        let mut views = self.view.subscribe();
        let applied = views.wait_for(|view| view.as_ref().is_some_and(|view| view.paused.contains(stage) == paused));
        let _ = timeout(RENEWAL_INTERVAL, applied).await;
        Ok(())
    }

    pub async fn run(&self) -> anyhow::Result<()> {
        let (version, mut view) = self.read_view().await?;
        let mut changes = self.grid.watch(PREFIX, Some(version)).await?;
        let mut shares = self.shares.subscribe();
        let incarnation = fastrand::u64(..);
        let mut renewal_due = Instant::now() + RENEWAL_INTERVAL;
        let mut must_renew = true;
        let mut batch = Batch::new();
        loop {
            if self.view.borrow().as_ref().is_some_and(|before| before.restore != view.restore) {
                self.on_restore.lock().iter().for_each(|forget| forget());
                must_renew = true;
            }
            self.view.send_replace(Some(view.clone()));
            if must_renew {
                let lease = Lease { incarnation, shares: shares.borrow_and_update().clone(), restore: view.restore };
                batch.put(&lease_key(&self.instance), serde_json::to_vec(&lease)?);
                self.grid.commit(std::mem::take(&mut batch)).await?;
                renewal_due = Instant::now() + RENEWAL_INTERVAL;
            }
            must_renew = tokio::select! {
                biased;
                change = changes.next() => self.apply(&mut view, change?),
                _ = shares.changed() => true,
                () = sleep_until(renewal_due), if !view.peers.is_empty() => {
                    for instance in view.peers.renewed() {
                        tracing::info!(instance, "a lease ran out");
                        batch.delete(&lease_key(&instance));
                    }
                    true
                }
            };
        }
    }

    pub async fn leave(&self) {
        if self.view.borrow().is_some() {
            let mut batch = Batch::new();
            batch.delete(&lease_key(&self.instance));
            let _ = timeout(LEAVE_PATIENCE, self.grid.commit(batch)).await;
        }
    }

    async fn read_view(&self) -> anyhow::Result<(u64, View)> {
        let (version, rows) = self.grid.list_values(&KeyRange::prefix(PREFIX)).await?;
        let leases = rows.iter().filter_map(|(key, value)| self.peer_lease(key, value));
        let paused = rows.iter().filter_map(|(key, _)| key.strip_prefix(PAUSED)).map(String::from).collect();
        let restore = rows.iter().find(|(key, _)| key == Restore::KEY).and_then(|(_, value)| Restore::parse(value));
        Ok((version, View { peers: Peers::found(leases), paused, restore }))
    }

    /// Returns whether this process must renew its lease at once.
    fn apply(&self, view: &mut View, change: CommittedBatch) -> bool {
        let mut must_renew = false;
        for key in &change.deletes {
            if let Some(instance) = key.strip_prefix(LEASES) {
                must_renew |= instance == self.instance;
                view.peers.left(instance);
            } else if let Some(stage) = key.strip_prefix(PAUSED) {
                view.paused.remove(stage);
            } else if key == Restore::KEY {
                view.restore = None;
            }
        }
        for put in &change.puts {
            if let Some((instance, lease)) = self.peer_lease(&put.key, &put.value) {
                must_renew |= view.peers.heard(&instance, lease);
            } else if let Some(stage) = put.key.strip_prefix(PAUSED) {
                view.paused.insert(stage.into());
            } else if put.key == Restore::KEY {
                view.restore = Restore::parse(&put.value);
            }
        }
        must_renew
    }

    fn peer_lease(&self, key: &str, value: &[u8]) -> Option<(String, Lease)> {
        parse_lease(key, value).filter(|(instance, _)| *instance != self.instance)
    }
}

/// The processes that hold a lease. One that has died stays until another notices.
pub async fn instances(grid: &Client) -> Result<Vec<String>, Error> {
    Ok(leases(grid).await?.into_iter().map(|(instance, _)| instance).collect())
}

/// As [`instances`], each with its lease.
pub async fn leases(grid: &Client) -> Result<Vec<(String, Lease)>, Error> {
    let (_, rows) = grid.list_values(&KeyRange::prefix(LEASES)).await?;
    Ok(rows.iter().filter_map(|(key, value)| parse_lease(key, value)).collect())
}

fn parse_lease(key: &str, value: &[u8]) -> Option<(String, Lease)> {
    Some((key.strip_prefix(LEASES)?.into(), serde_json::from_slice(value).ok()?))
}

fn lease_key(instance: &str) -> String {
    format!("{LEASES}{instance}")
}
