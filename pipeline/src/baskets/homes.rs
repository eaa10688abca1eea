//! Which basket a meter has in a period that hashes by a dictionary level.
//!
//! The dictionary changes, and routing must not. So the first router to meet a meter in a period records its basket in
//! the grid, at `baskets/home/<from month>/<meter>`, and the meter keeps it for the period wherever it moves.

use anyhow::{Context, Result};
use foldhash::HashMap;
use parking_lot::RwLock;
use tallygrid_client::{Batch, Client, Error};
use tallygrid_proto::v1::BasketPeriod;

use super::config::spread;
use super::month;
use crate::metering::catalog::Catalog;
use crate::metering::dictionary::{placement_at, profiles};

/// Keeps a batch of the longest ids within the grid's limit.
const METERS_PER_BATCH: usize = 5000;

/// By a period's first month, then by meter: the basket's position in the period.
pub type Known = HashMap<String, HashMap<Box<str>, usize>>;

pub struct Homes {
    grid: Client,
    /// Stays empty until a meter needs a home.
    catalog: Catalog,
    pub known: RwLock<Known>,
}

impl Homes {
    pub fn new(grid: Client) -> Self {
        Self { catalog: Catalog::new(grid.clone()), grid, known: RwLock::default() }
    }

    /// Each meter's basket, or `None` if it has no rows in the period.
    pub async fn find(&self, period: &BasketPeriod, meters: &[&str]) -> Result<Vec<Option<usize>>> {
        for meters in self.unknown(period, meters).chunks(METERS_PER_BATCH) {
            self.load(period, meters).await?;
        }
        let known = self.known.read();
        let known = known.get(&period.from_month);
        Ok(meters.iter().map(|meter| known?.get(*meter).copied()).collect())
    }

    /// Gives a basket to each meter that has none.
    pub async fn settle(&self, period: &BasketPeriod, meters: &[&str]) -> Result<()> {
        self.catalog.refresh().await?;
        for meters in meters.chunks(METERS_PER_BATCH) {
            let members = self.members(period, meters)?;
            self.record(period, meters, &members).await?;
        }
        Ok(())
    }

    /// The members of the period's level that the meters are in at its end, as far as the dictionary knows now.
    fn members(&self, period: &BasketPeriod, meters: &[&str]) -> Result<Vec<String>> {
        let (dictionary, end) = (self.catalog.dictionary(), *month::seconds(&month::months(period)?).end());
        let levels = &dictionary.layout(dictionary.change()).levels;
        let level = levels.iter().position(|level| *level == period.level).context("the dictionary lacks the level")?;
        let enriched = dictionary.enrich(meters, dictionary.change());
        Ok(profiles(&enriched).map(|profile| placement_at(profile, end).members[level].clone()).collect())
    }

    async fn record(&self, period: &BasketPeriod, meters: &[&str], members: &[String]) -> Result<()> {
        loop {
            let (read_at, stored) = self.load(period, meters).await?;
            let (mut batch, mut placed) = (Batch::new(), Vec::new());
            for ((meter, member), _) in meters.iter().zip(members).zip(stored).filter(|(_, stored)| stored.is_none()) {
                let (key, basket) = (key(period, meter), basket_of(period, meter, member));
                batch.guard(&key, read_at).put(&key, basket.to_string());
                placed.push((*meter, basket));
            }
            let committed = if batch.is_empty() { Ok(read_at) } else { self.grid.commit(batch).await };
            match committed {
                Ok(_) => {
                    self.remember(period, placed);
                    return Ok(());
                }
                Err(Error::GuardFailed(_) | Error::TooOld(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn unknown<'a>(&self, period: &BasketPeriod, meters: &[&'a str]) -> Vec<&'a str> {
        let known = self.known.read();
        let known = known.get(&period.from_month);
        meters.iter().copied().filter(|meter| known.is_none_or(|known| !known.contains_key(*meter))).collect()
    }

    async fn load(&self, period: &BasketPeriod, meters: &[&str]) -> Result<(u64, Vec<Option<usize>>)> {
        let keys: Vec<String> = meters.iter().map(|meter| key(period, meter)).collect();
        let snapshot = self.grid.read(&keys, &[]).await?;
        let parse = |value: &[u8]| {
            let basket = str::from_utf8(value).ok().and_then(|text| text.parse().ok());
            basket.filter(|basket| *basket < period.baskets.len()).context("a meter's recorded basket is damaged")
        };
        let stored = snapshot.values.iter().map(|value| value.as_deref().map(parse).transpose());
        let stored = stored.collect::<Result<Vec<_>>>()?;
        self.remember(period, meters.iter().zip(&stored).filter_map(|(meter, basket)| Some((*meter, (*basket)?))));
        Ok((snapshot.version, stored))
    }

    fn remember<'a>(&self, period: &BasketPeriod, homes: impl IntoIterator<Item = (&'a str, usize)>) {
        let mut known = self.known.write();
        let homes = homes.into_iter().map(|(meter, basket)| (meter.into(), basket));
        known.entry(period.from_month.clone()).or_default().extend(homes);
    }
}

fn key(period: &BasketPeriod, meter: &str) -> String {
    format!("baskets/home/{}/{meter}", period.from_month)
}

/// A member's meters share a basket, unless it is pinned: then they spread over its own.
fn basket_of(period: &BasketPeriod, meter: &str, member: &str) -> usize {
    let is_own = |at: &usize| period.baskets[*at].member == member;
    let own: Vec<usize> = (period.basket_count as usize..period.baskets.len()).filter(is_own).collect();
    if own.is_empty() { spread(member, period.basket_count) } else { own[spread(meter, own.len() as u32)] }
}
