//! The dictionary as the grid keeps it, a log of numbered changes, and this process's copy of it.

use std::sync::Arc;

use anyhow::Result;
use parking_lot::{RecursiveRwLock, RecursiveRwLockReadGuard};
use tallygrid_client::{Batch, Client, Error, KeyRange};
use tallygrid_proto::v1::{DictionaryChange, TotalsLayout};
use tokio::sync::{Mutex, watch};
use tokio::task::block_in_place;
use tonic::Status;

use super::calendar::{Calendar, Window};
use super::dictionary::Dictionary;
use super::settings::Settings;
use super::stored;

pub const PREFIX: &str = "metering/changes/";
const WINDOWS: usize = 16;
pub const QUANTITIES: usize = 4096;

pub struct Catalog {
    grid: Client,
    /// With this kind of lock, a read does not queue behind a writer, who may be waiting for a long query.
    dictionary: RecursiveRwLock<Dictionary>,
    newest: watch::Sender<u32>,
    /// Keeps a large change from being fetched by every call that is waiting for it.
    fetching: Mutex<()>,
}

/// The dictionary's outline as of one change.
pub struct Outline {
    pub change: u32,
    pub layout: Arc<TotalsLayout>,
    pub calendar: Calendar,
}

impl Catalog {
    pub fn new(grid: Client) -> Self {
        Self { grid, dictionary: RecursiveRwLock::default(), newest: watch::Sender::new(0), fetching: Mutex::default() }
    }

    /// This process's copy, which may be behind.
    pub fn dictionary(&self) -> RecursiveRwLockReadGuard<'_, Dictionary> {
        self.dictionary.read()
    }

    /// Returns once the copy holds a change after this one.
    pub async fn passed(&self, change: u32) {
        // It cannot fail: `self` is the sender.
        let _ = self.newest.subscribe().wait_for(|newest| *newest > change).await;
    }

    /// Empties the copy, since a restore replaces the log that it was made from.
    pub fn forget(&self) {
        *self.dictionary.write() = Dictionary::default();
        self.newest.send_replace(0);
    }

    /// Keeps the copy fresh.
    pub async fn follow(&self) -> Result<()> {
        let mut changes = self.grid.watch(PREFIX, None).await?;
        loop {
            self.refresh().await?;
            changes.next().await?;
        }
    }

    /// Fetches every change that was answered before the call, and returns the version of the grid that they are from.
    pub async fn refresh(&self) -> Result<u64, Status> {
        // A scan, since a read would wait for its shard to get the writes to all other keys.
        let newer = async |limit| {
            let start = key(self.dictionary().change() + 1);
            self.grid.list_values(&KeyRange { start, limit, ..KeyRange::prefix(PREFIX) }).await
        };
        let (version, first) = newer(1).await?;
        if first.is_empty() {
            return Ok(version);
        }
        let _alone = self.fetching.lock().await;
        let (version, changes) = newer(0).await?;
        for (_, change) in changes {
            let change = stored::decode(&change)?;
            block_in_place(|| self.dictionary.write().apply(change));
        }
        self.newest.send_replace(self.dictionary().change());
        Ok(version)
    }

    /// As of the newest change in the grid.
    pub async fn outline(&self) -> Result<Outline, Status> {
        self.refresh().await?;
        self.known_outline()
    }

    /// As of the newest change in the copy.
    pub fn known_outline(&self) -> Result<Outline, Status> {
        let dictionary = self.dictionary();
        let change @ 1.. = dictionary.change() else { return Err(Status::unavailable("metering is still starting")) };
        let layout = dictionary.layout(change);
        Ok(Outline { change, calendar: Calendar::new(&layout.timezone).map_err(Status::data_loss)?, layout })
    }

    /// Adds the change that `next` makes of the newest dictionary, if any. It is asked again if another gets in first.
    pub async fn append(
        &self,
        mut next: impl FnMut(&Dictionary) -> Result<Option<DictionaryChange>, Status>,
    ) -> Result<(), Status> {
        loop {
            let version = self.refresh().await?;
            let mut batch = Batch::new();
            {
                let dictionary = self.dictionary();
                let Some(change) = next(&dictionary)? else { return Ok(()) };
                // The copy may be newer than `version`, and then this key was absent at `version` too.
                let key = key(dictionary.change() + 1);
                batch.guard(&key, version).put(&key, stored::encode(&change));
            }
            match self.grid.commit(batch).await {
                Ok(_) => return self.refresh().await.map(drop),
                Err(Error::GuardFailed(_) | Error::TooOld(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Stores the settings of a new system, or what they add to an old one. FAILED_PRECONDITION if they contradict it.
    pub async fn adopt(&self, settings: &Settings) -> Result<(), Status> {
        self.append(|dictionary| settings.change(dictionary).map_err(Status::failed_precondition)).await?;
        for window in settings.windows().map_err(Status::failed_precondition)? {
            self.add_window(window).await?;
        }
        Ok(())
    }

    pub async fn add_window(&self, window: Window) -> Result<(), Status> {
        self.append(|dictionary| {
            let layout = dictionary.layout(dictionary.change());
            let windows = missing("windows", &layout.windows, &window.to_string(), WINDOWS)?;
            Ok(windows.map(|windows| DictionaryChange { windows, ..DictionaryChange::default() }))
        })
        .await
    }

    /// Lists a label before any reading comes with it, so that a meter's series can be found from its id.
    pub async fn add_quantity(&self, quantity: &str) -> Result<(), Status> {
        if quantity.is_empty() || self.dictionary().quantities().iter().any(|known| known == quantity) {
            return Ok(());
        }
        self.append(|dictionary| {
            let quantities = missing("quantities", dictionary.quantities(), quantity, QUANTITIES)?;
            Ok(quantities.map(|quantities| DictionaryChange { quantities, ..DictionaryChange::default() }))
        })
        .await
    }
}

fn missing(what: &str, names: &[String], name: &str, limit: usize) -> Result<Option<Vec<String>>, Status> {
    if names.iter().any(|known| known == name) {
        Ok(None)
    } else if names.len() < limit {
        Ok(Some(vec![name.into()]))
    } else {
        Err(Status::failed_precondition(format!("there is no room for `{name}`: the limit is {limit} {what}")))
    }
}

pub fn key(change: u32) -> String {
    format!("{PREFIX}{change:010}")
}
