//! Baskets into a backup and out of it.
//!
//! A backup has each basket once, whatever stores it was in. A restore places the baskets on the servers that it finds.
//! Those see the stream start beyond their offsets, and so have gaps, which the backup's pages fill.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::try_join_all;
use tallygrid_client::{Client, DEFAULT_PATIENCE};
use tallygrid_proto::v1::basket_writer_service_client::BasketWriterServiceClient;
use tallygrid_proto::v1::{BasketPage, ImportBasketRequest, ReadBasketRequest, SeriesRows, ShardingConfig};

use super::changes::{Reports, baskets_mut, check_staffing};
use super::config::{self, Directory, Sharding, is_open};
use super::placement::Placer;
use super::reader::next_after;
use super::servers::{self, STORE_TIMEOUT, Servers, demand};
use super::upkeep::CONSUMER_PREFIX;
use super::{Reader, codec, ledger, transfer};
use crate::metering::record::STREAM;

pub const CONFIG_KEY: &str = config::KEY;
/// How long a server is given, in one call, to notice where the stream starts.
const CATCH_UP_WAIT: Duration = Duration::from_secs(5);

/// Whether a stream's consumer is a basket server.
pub fn is_server(stream: &str, consumer: &str) -> bool {
    stream == STREAM && consumer.starts_with(CONSUMER_PREFIX)
}

/// A stored config, without anything about its system's servers.
pub fn unplaced(stored: &[u8]) -> Result<ShardingConfig> {
    let mut config = config::decode(stored)?;
    config.servers.clear();
    baskets_mut(&mut config).for_each(|basket| basket.copies.clear());
    Ok(config)
}

/// Emits the rows from before `offsets`, basket by basket, each page from any copy that has it.
pub async fn export(
    grid: &Client,
    config: &ShardingConfig,
    offsets: &[u64],
    mut emit: impl FnMut(BasketPage) -> Result<()>,
) -> Result<()> {
    if offsets.iter().all(|offset| *offset == 0) {
        return Ok(());
    }
    let reader = Reader::new(grid.clone());
    for basket in config::baskets(config) {
        let mut next = Some(String::new());
        while let Some(after) = next {
            let request = ReadBasketRequest { basket: basket.id.clone(), after: after.clone(), ..Default::default() };
            let page = reader.read_any_copy(request, demand("", offsets, Duration::ZERO), DEFAULT_PATIENCE).await?;
            next = next_after(&page);
            let mut series = Vec::new();
            for stored in page.series {
                let rows = transfer::between(&stored, &[], offsets)?;
                series.extend((!rows.is_empty()).then(|| SeriesRows { rows: codec::encode(&rows).into(), ..stored }));
            }
            emit(BasketPage { basket: basket.id.clone(), after, through: next.clone(), series })?;
        }
    }
    Ok(())
}

pub fn count_rows(page: &BasketPage) -> Result<u64> {
    let mut rows = Vec::new();
    page.series.iter().try_fold(0, |count, series| {
        rows.clear();
        codec::decode(&series.rows, &mut rows).map(|()| count + rows.len() as u64)
    })
}

/// Fails unless the system's servers all answer, and are enough for a backup's baskets.
pub async fn check_room(grid: &Client, saved: &ShardingConfig, has_readings: bool) -> Result<()> {
    let servers = Servers::new(Directory::new(grid.clone()), &[]);
    let mut config = servers.directory.refresh().await?.config.clone();
    let reports = servers.reports(&[], Duration::ZERO).await;
    if let Some((name, report)) = reports.iter().find(|(_, report)| report.ledger.is_none()) {
        bail!("the basket server {name} at {} is away: {}", config.servers[name].address, report.away);
    }
    let needs_server = has_readings || !saved.periods.is_empty() || !saved.pins.is_empty();
    ensure!(config.format > 0 || !needs_server, "the backup has baskets, and no basket server runs: start one");
    place(&mut config, saved, &reports)
}

/// Takes a backup's settings and periods into a config, unless that has been done. The number of copies stays.
fn place(config: &mut ShardingConfig, saved: &ShardingConfig, reports: &Reports) -> Result<()> {
    if config.format == 0 {
        return Ok(());
    }
    if config.periods.iter().any(is_open) {
        return Ok(());
    }
    (config.period_months, config.basket_count) = (saved.period_months, saved.basket_count);
    (config.level, config.pins, config.periods) = (saved.level.clone(), saved.pins.clone(), saved.periods.clone());
    check_staffing(config)?;
    for period in config.periods.iter_mut().filter(|period| is_open(period)) {
        period.opened_version = config.version;
    }
    let space = servers::space(reports);
    let (mut placer, copies) = (Placer::new(config, &space), config.copies);
    baskets_mut(config).try_for_each(|basket| placer.widen(basket, copies, ""))
}

/// The baskets of a restore, on their way to their servers.
pub struct Import<'a> {
    servers: Servers,
    sharding: std::sync::Arc<Sharding>,
    clients: BTreeMap<String, Client>,
    /// The backup has the rows from before these.
    offsets: &'a [u64],
}

impl<'a> Import<'a> {
    pub async fn begin(grid: &Client, saved: Option<&ShardingConfig>, offsets: &'a [u64]) -> Result<Self> {
        let servers = Servers::new(Directory::new(grid.clone()), &[]);
        servers.directory.refresh().await?;
        let reports = servers.reports(&[], Duration::ZERO).await;
        let place = |config: &mut ShardingConfig| saved.map_or(Ok(()), |saved| place(config, saved, &reports));
        let sharding = servers.directory.update(place).await?;
        if saved.is_some() && sharding.config.format == 0 {
            tracing::warn!("no basket server runs, so the backup's defaults for baskets are left out");
        }
        let mut clients = BTreeMap::new();
        for (name, server) in &sharding.config.servers {
            clients.insert(name.clone(), grid.at([&server.address], DEFAULT_PATIENCE)?);
        }
        Ok(Self { servers, sharding, clients, offsets })
    }

    /// Sends a page to every copy of its basket.
    pub async fn import(&self, page: &BasketPage) -> Result<()> {
        let basket =
            self.sharding.basket(&page.basket).with_context(|| format!("no basket is named {}", page.basket))?;
        let send = async |server: &str| {
            let import = |channel| {
                let mut demand = demand(server, self.offsets, CATCH_UP_WAIT);
                demand.config_version = self.sharding.version();
                let request = ImportBasketRequest { demand: Some(demand), page: Some(page.clone()) };
                async { BasketWriterServiceClient::new(channel).import_basket(request).await }
            };
            let imported = self.clients[server].call_within(STORE_TIMEOUT, import).await;
            imported.with_context(|| format!("cannot store the basket {} on {server}", basket.id))
        };
        try_join_all(basket.copies.iter().map(|copy| send(&copy.server))).await.map(drop)
    }

    /// Makes the rows durable, and fails unless every copy is whole.
    pub async fn finish(self) -> Result<()> {
        if self.offsets.iter().all(|offset| *offset == 0) {
            return Ok(());
        }
        for server in self.clients.keys() {
            let report = self.servers.report(demand(server, &[], Duration::ZERO), true).await;
            let durable = report.with_context(|| format!("cannot sync {server}"))?.durable.unwrap_or_default();
            for basket in self.sharding.baskets().filter(|basket| config::copy_on(basket, server).is_some()) {
                let is_whole = ledger::is_whole(&durable, basket) && ledger::has_passed(&durable.offsets, self.offsets);
                ensure!(is_whole, "{server} lacks rows of the basket {}", basket.id);
            }
        }
        Ok(())
    }
}
