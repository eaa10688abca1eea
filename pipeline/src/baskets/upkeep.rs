//! What a basket server does unasked: it opens its store, joins the config and follows it, syncs, and tends its hold on
//! the stream.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::try_join_all;
use tallygrid_client::Partition;
use tallygrid_proto::v1::change_sharding_request::Change;
use tallygrid_proto::v1::{
    Basket, BasketCopy, BasketLedger, BasketServer, DescribeResponse, SetShardingDefaults, ShardingConfig,
};
use tokio::time::{Instant, sleep, timeout};

use super::changes::{self, Reports, baskets_mut};
use super::config::{self, Sharding};
use super::servers::Servers;
use super::writer::{Session, Writer};
use super::{ledger, stores, transfer};
use crate::metering::ANALYSIS_STAGE;
use crate::metering::record::STREAM;
use crate::runtime::{Condition, Stage};
use crate::store::StoreUrl;

const DEFAULT_PERIOD_MONTHS: u32 = 12;
/// Spreads evenly over two, three or six servers.
const DEFAULT_BASKET_COUNT: u32 = 6;
pub const CONSUMER_PREFIX: &str = "baskets/";
/// The longest that a write stays only in memory and in the stream.
const SYNC_INTERVAL: Duration = Duration::from_secs(5);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// A server whose hold has stood still for this long, in a partition that is three quarters full, has it moved.
const STALLED: Duration = Duration::from_secs(10);
/// After this long without a write, the store settles into its most compact form.
const IDLE: Duration = Duration::from_secs(5);

pub fn consumer(server: &str) -> String {
    format!("{CONSUMER_PREFIX}{server}")
}

#[derive(Clone)]
pub struct Upkeep {
    pub writer: Arc<Writer>,
    pub servers: Servers,
    pub url: StoreUrl,
    /// What the config is to say about this server.
    pub entry: BasketServer,
    /// For the config, if this server is the first, or the second of a grid that has grown.
    pub copies: u32,
    pub opened: Condition,
}

/// One session's upkeep.
struct Tender<'a> {
    upkeep: &'a Upkeep,
    session: Arc<Session>,
    partitions: Vec<Partition>,
    consumer: String,
}

impl Upkeep {
    /// Runs one session. Returns `Ok` if the server is removed from the config.
    pub async fn run(&self, stage: &Stage) -> Result<()> {
        let away = |error: &anyhow::Error| self.writer.set_session(Err(format!("{error:#}")));
        let tender = stage.patiently(|| async { self.open().await.inspect_err(away) }).await;
        tender.run().await.inspect_err(away).with_context(|| format!("basket server {}", self.writer.name))?;
        self.writer.set_session(Err("it has been removed".into()));
        Ok(())
    }

    async fn open(&self) -> Result<Tender<'_>> {
        let (name, directory) = (&self.writer.name, &self.servers.directory);
        let (store, stored) = stores::open(&self.url).await.with_context(|| format!("cannot open {}", self.url))?;
        let status = directory.grid.status().await?;
        let partitions: Vec<_> =
            (0..status.partitions).map(|number| directory.grid.partition(STREAM, number)).collect();
        if let Some(stored) = &stored {
            ensure!(stored.format <= ledger::FORMAT, "{} was written by a newer tallygrid", self.url);
            let extents = try_join_all(partitions.iter().map(Partition::describe)).await?;
            let ends: Vec<u64> = extents.iter().map(|extent| extent.end_offset).collect();
            ensure!(
                ledger::has_passed(&ends, &stored.offsets),
                "{} is ahead of the streams: it is from another grid, or from a later time than this one was restored \
                 to. Set it aside, and give an empty store in its place, which a restore or the other copies fill",
                self.url
            );
            let grid = directory.refresh().await?.config.grid;
            ensure!(stored.grid == grid, "{} holds the baskets of another grid: give an empty store", self.url);
            ensure!(stored.server == *name, "{} holds the baskets of the server {}", self.url, stored.server);
        }
        let consumer = consumer(name);
        // A server holds the stream before the config names it, so whoever sees it there can let records go.
        let hold = |consumer| try_join_all(partitions.iter().map(move |partition| partition.hold(consumer, 0)));
        // The stream's other consumer comes first, so that nothing is trimmed before it has started.
        hold(ANALYSIS_STAGE).await?;
        let holds = hold(&consumer).await?;
        if stored.is_none() && holds.iter().any(|offset| *offset > 0) {
            // It would store the rows from now on under the name of the store that has the earlier ones.
            let is_sole = |basket: &Basket| matches!(&basket.copies[..], [copy] if copy.server == *name);
            let has_sole_copy = directory.refresh().await?.baskets().any(is_sole);
            ensure!(!has_sole_copy, "{} is empty, but {name} has the only copy of a basket: give its store", self.url);
        }
        let sharding = directory.update(|config| self.join(config, stored.as_ref(), status.members.len())).await?;
        let ledger = stored.unwrap_or_else(|| BasketLedger {
            format: ledger::FORMAT,
            grid: sharding.config.grid,
            server: name.clone(),
            offsets: vec![0; partitions.len()],
            ..BasketLedger::default()
        });
        Ok(Tender { upkeep: self, session: Session::new(store, ledger).into(), partitions, consumer })
    }

    fn join(&self, config: &mut ShardingConfig, stored: Option<&BasketLedger>, nodes: usize) -> Result<()> {
        if config.format == 0 {
            (config.format, config.grid, config.copies) = (config::FORMAT, fastrand::u64(1..), self.copies);
            (config.period_months, config.basket_count) = (DEFAULT_PERIOD_MONTHS, DEFAULT_BASKET_COUNT);
        }
        // A server that was given up for lost may have the last copy. So its rows go as any do, once others have them.
        if let Some(stored) = stored.filter(|stored| !config.servers.contains_key(&stored.server)) {
            let (server, added_version) = (stored.server.clone(), config.version);
            let copy = BasketCopy { server, from: String::new(), leaving: true, added_version };
            let held = baskets_mut(config).filter(|basket| stored.baskets.contains_key(&basket.id));
            held.for_each(|basket| basket.copies.push(copy.clone()));
        }
        let is_second = config.servers.len() == 1 && !config.servers.contains_key(&self.writer.name);
        let entry = config.servers.entry(self.writer.name.clone()).or_default();
        *entry = BasketServer { drained: entry.drained, ..self.entry.clone() };
        // One copy was all that a lone node could keep, and is too few for the cluster that it has grown into.
        if is_second && nodes > 1 && config.copies == 1 && self.copies > 1 {
            let two_copies =
                Change::Defaults(SetShardingDefaults { copies: Some(2), ..SetShardingDefaults::default() });
            let mut widened = config.clone();
            match changes::apply(&mut widened, &two_copies, &Reports::new()) {
                Ok(()) => *config = widened,
                Err(error) => tracing::warn!("baskets stay at one copy: {error:#}"),
            }
        }
        Ok(())
    }
}

impl Tender<'_> {
    async fn run(&self) -> Result<()> {
        let Upkeep { writer, servers, opened, .. } = self.upkeep;
        self.adopt(&servers.directory.current()).await?;
        // A store that is given baskets must not look new after a crash.
        self.session.sync().await?;
        writer.set_session(Ok(self.session.clone()));
        opened.met();
        let outcome = tokio::select! {
            error = self.session.ended() => Err(error),
            outcome = self.follow() => outcome,
            outcome = self.watch_store() => outcome,
            outcome = self.sync() => outcome,
            outcome = self.tidy() => outcome,
            outcome = transfer::fill(&self.session, servers) => outcome,
            outcome = transfer::retire(&self.session, servers) => outcome,
        };
        self.session.end(&anyhow::anyhow!("its store is closed"));
        outcome?;
        try_join_all(self.partitions.iter().map(|partition| partition.release(&self.consumer))).await?;
        Ok(())
    }

    /// Follows the config and watches the stream, until the config no longer names this server.
    async fn follow(&self) -> Result<()> {
        let mut configs = self.upkeep.servers.directory.subscribe();
        let mut stalls = BTreeMap::new();
        let mut watch = tokio::time::interval(WATCH_INTERVAL);
        watch.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let sharding = configs.borrow_and_update().clone();
            if !self.adopt(&sharding).await? {
                return Ok(());
            }
            tokio::select! {
                _ = configs.changed() => {}
                _ = watch.tick() => {
                    // Reads go on while the grid is away.
                    if let Err(error) = self.watch_stream(&mut stalls).await {
                        tracing::debug!("cannot tend the stream: {error:#}");
                    }
                }
            }
        }
    }

    /// Returns false, and deletes nothing, if the config has forgotten this server.
    async fn adopt(&self, sharding: &Sharding) -> Result<bool> {
        if !sharding.config.servers.contains_key(&self.upkeep.writer.name) {
            return Ok(false);
        }
        let session = &self.session;
        self.drop_baskets().await?;
        let mut trial = BasketLedger::clone(&session.current());
        if trial.config_version > sharding.version() {
            bail!("the store is newer than the grid's sharding config");
        } else if trial.config_version < sharding.version() {
            for basket in ledger::adopt(&mut trial, sharding) {
                session.store.create(&basket).await?;
            }
            self.edit(|ledger| drop(ledger::adopt(ledger, sharding))).await?;
        }
        self.drop_baskets().await.map(|()| true)
    }

    async fn drop_baskets(&self) -> Result<()> {
        let ledger = self.session.current();
        if ledger.dropping.is_empty() {
            return Ok(());
        }
        // After a crash, the ledger must not claim what has been deleted.
        self.session.sync().await?;
        for basket in &ledger.dropping {
            self.session.store.remove(basket).await?;
        }
        self.edit(|ledger| ledger.dropping.clear()).await
    }

    async fn edit(&self, edit: impl FnOnce(&mut BasketLedger)) -> Result<()> {
        let always = |ledger: &mut BasketLedger| {
            edit(ledger);
            true
        };
        self.session.change(Vec::new(), None, always).await.map(drop)
    }

    async fn watch_store(&self) -> Result<()> {
        loop {
            sleep(WATCH_INTERVAL).await;
            self.session.check(self.session.current().serial).await?;
        }
    }

    async fn watch_stream(&self, stalls: &mut Stalls) -> Result<()> {
        let extents = try_join_all(self.partitions.iter().map(Partition::describe)).await?;
        let starts: Vec<u64> = extents.iter().map(|extent| extent.start_offset).collect();
        let is_held = extents.iter().all(|extent| extent.holds.contains_key(&self.consumer));
        if !is_held || !ledger::has_passed(&self.session.current().offsets, &starts) {
            self.rejoin().await?;
        }
        for (partition, extent) in extents.iter().enumerate() {
            for server in stalled(stalls, partition, extent) {
                self.spare(&server, partition, extent.holds[&consumer(&server)]).await?;
            }
        }
        Ok(())
    }

    /// Goes on from where the server's hold stands, and leaves what lies before to be copied from other servers.
    async fn rejoin(&self) -> Result<()> {
        let holds = try_join_all(self.partitions.iter().map(|partition| partition.hold(&self.consumer, 0))).await?;
        let sharding = self.upkeep.servers.directory.refresh().await?;
        if !self.adopt(&sharding).await? {
            return Ok(());
        }
        if !self.session.current().baskets.is_empty() {
            tracing::warn!(
                server = self.upkeep.writer.name,
                "the stream has moved on: earlier rows will come from other copies, or from the restore"
            );
        }
        self.edit(|ledger| ledger::skip_to(ledger, &sharding, &holds)).await
    }

    /// Moves a stalled server's hold, as far as other servers have its baskets. Unlike releasing the hold, that is safe
    /// however late the call arrives.
    async fn spare(&self, server: &str, partition: usize, held: u64) -> Result<()> {
        let servers = &self.upkeep.servers;
        let reports = servers.reports(&[], Duration::ZERO).await;
        let offset = ledger::spared_offset(&*servers.directory.refresh().await?, &reports, server, partition);
        if offset > held {
            tracing::warn!(server, partition, "the stream is filling up: moving on without this basket server");
            self.partitions[partition].hold(&consumer(server), offset).await?;
        }
        Ok(())
    }

    /// Syncs the store, and lets the stream go as far as is durable.
    async fn sync(&self) -> Result<()> {
        let mut held = vec![0; self.partitions.len()];
        loop {
            drop(timeout(SYNC_INTERVAL, self.session.sync_due.notified()).await);
            self.session.sync().await?;
            let durable = self.session.durable.read().clone();
            let due =
                self.partitions.iter().zip(&durable.offsets).zip(&mut held).filter(|((_, to), held)| **to > **held);
            let moves = due.map(|((partition, to), held)| async {
                partition.hold(&self.consumer, *to).await.map(|offset| *held = offset)
            });
            if let Err(error) = try_join_all(moves.collect::<Vec<_>>()).await {
                tracing::debug!("cannot move the hold: {error}");
            }
        }
    }

    async fn tidy(&self) -> Result<()> {
        let mut last_write = (0, Instant::now());
        loop {
            let serial = self.session.current().serial;
            if serial != last_write.0 {
                last_write = (serial, Instant::now());
            }
            if !self.session.store.tidy(last_write.1.elapsed() >= IDLE).await? {
                sleep(WATCH_INTERVAL).await;
            }
        }
    }
}

/// For each partition and consumer, its hold and since when it has stood there with records waiting.
type Stalls = BTreeMap<(usize, String), (u64, Instant)>;

/// The servers that keep a nearly full partition from being trimmed, and make no progress.
fn stalled(stalls: &mut Stalls, partition: usize, extent: &DescribeResponse) -> Vec<String> {
    let is_filling = extent.retained_bytes >= extent.capacity_bytes / 4 * 3;
    let mut servers = Vec::new();
    for (consumer, &offset) in &extent.holds {
        let Some(server) = consumer.strip_prefix(CONSUMER_PREFIX) else { continue };
        let stall = stalls.entry((partition, server.into())).or_insert((offset, Instant::now()));
        if stall.0 != offset || offset == extent.end_offset {
            *stall = (offset, Instant::now());
        }
        if is_filling && offset <= extent.start_offset && stall.1.elapsed() >= STALLED {
            servers.push(server.into());
        }
    }
    servers
}
