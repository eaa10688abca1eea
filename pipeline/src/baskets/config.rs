//! The sharding config: what it says about a series, and how it is kept in the grid.

use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use prost::Message;
use tallygrid_client::{Batch, Client, Error};
use tallygrid_proto::v1::{Basket, BasketCopy, BasketPeriod, ShardingConfig};
use tokio::sync::watch;
use xxhash_rust::xxh3::xxh3_64;

use super::month;

pub const FORMAT: u32 = 1;
pub const KEY: &str = "baskets/config";

/// One version of the config. The default is version 0, from before any server has started.
#[derive(Default)]
pub struct Sharding {
    pub config: ShardingConfig,
    /// The seconds of each period.
    seconds: Vec<RangeInclusive<i64>>,
}

impl Sharding {
    pub fn new(config: ShardingConfig) -> Result<Self> {
        let seconds = config.periods.iter().map(|period| Ok(month::seconds(&month::months(period)?)));
        Ok(Self { seconds: seconds.collect::<Result<_>>()?, config })
    }

    pub fn version(&self) -> u64 {
        self.config.version
    }

    /// The position of the open period that holds a time, and its seconds.
    pub fn period_at(&self, time: i64) -> Option<(usize, RangeInclusive<i64>)> {
        let at = self.seconds.partition_point(|seconds| *seconds.end() < time);
        let seconds = self.seconds.get(at).filter(|seconds| seconds.contains(&time))?;
        is_open(&self.config.periods[at]).then(|| (at, seconds.clone()))
    }

    pub fn open_periods(&self) -> impl Iterator<Item = &BasketPeriod> {
        self.config.periods.iter().filter(|period| is_open(period))
    }

    pub fn baskets(&self) -> impl Iterator<Item = &Basket> {
        baskets(&self.config)
    }

    pub fn basket(&self, id: &str) -> Option<&Basket> {
        self.baskets().find(|basket| basket.id == id)
    }

    /// Whether there are servers enough for a basket.
    pub fn is_staffed(&self) -> bool {
        let servers = self.config.servers.values().filter(|server| server.group.is_empty() && !server.drained);
        self.version() > 0 && servers.count() >= self.config.copies as usize
    }
}

pub fn is_open(period: &BasketPeriod) -> bool {
    period.opened_version > 0
}

pub fn baskets(config: &ShardingConfig) -> impl Iterator<Item = &Basket> {
    config.periods.iter().flat_map(|period| &period.baskets)
}

pub fn copy_on<'a>(basket: &'a Basket, server: &str) -> Option<&'a BasketCopy> {
    basket.copies.iter().find(|copy| copy.server == server)
}

/// The servers whose copies are not leaving.
pub fn staying(basket: &Basket) -> impl Iterator<Item = &str> {
    basket.copies.iter().filter(|copy| !copy.leaving).map(|copy| copy.server.as_str())
}

/// Which of `count` baskets a name falls in. Stored rows depend on it, so it never changes.
#[inline]
pub fn spread(name: &str, count: u32) -> usize {
    (xxh3_64(name.as_bytes()) as u32 % count) as usize
}

/// The config in the grid, and the newest version of it that this process has seen.
#[derive(Clone)]
pub struct Directory {
    pub grid: Client,
    newest: watch::Sender<Arc<Sharding>>,
}

impl Directory {
    pub fn new(grid: Client) -> Self {
        Self { grid, newest: watch::Sender::default() }
    }

    pub fn current(&self) -> Arc<Sharding> {
        self.newest.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Sharding>> {
        self.newest.subscribe()
    }

    /// Includes every change that was made before the call.
    pub async fn refresh(&self) -> Result<Arc<Sharding>> {
        Ok(self.load().await?.1)
    }

    pub async fn at_least(&self, version: u64) -> Result<Arc<Sharding>> {
        let current = self.current();
        if current.version() >= version { Ok(current) } else { self.refresh().await }
    }

    /// Keeps [`Directory::current`] fresh.
    pub async fn follow(&self) -> Result<()> {
        loop {
            let mut watch = self.grid.watch(KEY, Some(self.load().await?.0)).await?;
            match watch.next().await {
                Ok(_) | Err(Error::TooOld(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Applies `edit` to the newest config, by a guarded write, unless it changes nothing. `edit` sees the version that
    /// its result will have, and may run several times.
    pub async fn update(&self, mut edit: impl FnMut(&mut ShardingConfig) -> Result<()>) -> Result<Arc<Sharding>> {
        loop {
            let (read_at, old) = self.load().await?;
            let Some(new) = edited(&old.config, &mut edit)? else { return Ok(old) };
            let mut batch = Batch::new();
            batch.guard(KEY, read_at).put(KEY, new.encode_to_vec());
            let new = Sharding::new(new)?;
            match self.grid.commit(batch).await {
                Ok(_) => return Ok(self.remember(new)),
                Err(Error::GuardFailed(_) | Error::TooOld(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    async fn load(&self) -> Result<(u64, Arc<Sharding>)> {
        let (read_at, stored) = self.grid.get(KEY).await?;
        let config = decode(&stored.unwrap_or_default())?;
        Ok((read_at, self.remember(Sharding::new(config)?)))
    }

    fn remember(&self, sharding: Sharding) -> Arc<Sharding> {
        let sharding = Arc::new(sharding);
        self.newest.send_if_modified(|newest| {
            let is_newer = sharding.version() > newest.version();
            if is_newer {
                *newest = sharding.clone();
            }
            is_newer
        });
        sharding
    }
}

pub fn decode(stored: &[u8]) -> Result<ShardingConfig> {
    let config = ShardingConfig::decode(stored).context("the sharding config is damaged")?;
    ensure!(config.format <= FORMAT, "the sharding config was written by a newer tallygrid");
    Ok(config)
}

/// The next version of a config, or `None` if `edit` changes nothing.
pub fn edited(
    old: &ShardingConfig,
    edit: impl FnOnce(&mut ShardingConfig) -> Result<()>,
) -> Result<Option<ShardingConfig>> {
    let unchanged = ShardingConfig { version: old.version + 1, ..old.clone() };
    let mut new = unchanged.clone();
    edit(&mut new)?;
    Ok((new != unchanged).then_some(new))
}
