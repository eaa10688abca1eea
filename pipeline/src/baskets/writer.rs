//! A basket server's answers to writes, reads and reports. What it does unasked is in [`upkeep`](super::upkeep).

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::{Mutex, RwLock};
use tallygrid_proto::v1::{
    BasketDemand, BasketLedger, BasketPage, BasketServerReport, ReadBasketRequest, ReadBasketResponse,
    WriteBasketsRequest,
};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::ledger::{self, has_passed};
use super::rows::Rows;
use super::stores::Store;
use super::transfer;
use crate::runtime::Stage;
use crate::store::unavailable;

/// A store is synced once it has taken this much of one partition, which is half of what that can hold,
const SYNC_BYTES: u64 = 128 << 20;
/// or this many rows for each series, since a sync costs far more for a series than for a row,
const SYNC_ROWS_PER_SERIES: u64 = 12;
/// within these bounds. A write waits for the sync at twice as much.
const SYNC_ROWS: (u64, u64) = (3_000_000, 12_000_000);
/// A database that takes longer to give its serial counts as away.
const STORE_PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// How long a write waits for the server to adopt the config that it was routed by.
const ADOPTION_WAIT: Duration = Duration::from_secs(1);

/// One server. It has a session while its store is open.
pub struct Writer {
    pub name: String,
    stage: Stage,
    /// Or why there is none.
    session: watch::Sender<Result<Arc<Session>, String>>,
}

/// An open store. Any failure of the store ends the session, and the next starts from the store's own ledger.
pub struct Session {
    pub store: Arc<dyn Store>,
    /// Describes what can be read.
    pub ledger: watch::Sender<Arc<BasketLedger>>,
    pub durable: RwLock<Arc<BasketLedger>>,
    pub sync_due: Notify,
    writing: tokio::sync::Mutex<()>,
    syncing: tokio::sync::Mutex<()>,
    unsynced: Mutex<Unsynced>,
    broken: CancellationToken,
    cause: Mutex<Option<String>>,
}

/// What a store has taken since its last sync began.
#[derive(Default)]
struct Unsynced {
    rows: u64,
    /// By partition.
    stream_bytes: BTreeMap<u32, u64>,
}

impl Writer {
    pub fn new(name: String, stage: Stage) -> Self {
        Self { name, stage, session: watch::Sender::new(Err("it is starting".into())) }
    }

    pub fn set_session(&self, session: Result<Arc<Session>, String>) {
        self.session.send_modify(|current| *current = session);
    }

    /// Returns once the store is open.
    pub async fn opened(&self) {
        drop(self.session.subscribe().wait_for(Result::is_ok).await);
    }

    /// Whether or not the server gets as far as the demand within its wait.
    pub async fn report(&self, demand: &BasketDemand, sync: bool) -> Result<BasketServerReport, Status> {
        let session = self.session()?;
        let ledger = Some(BasketLedger::clone(&*session.reach(demand).await));
        if sync {
            session.sync().await.map_err(unavailable)?;
        }
        let durable = Some(BasketLedger::clone(&session.durable.read()));
        let (free_bytes, run_rows) = (session.store.free_bytes(), session.store.run_rows());
        Ok(BasketServerReport { away: String::new(), ledger, durable, free_bytes, run_rows })
    }

    /// Stores a run, if it is the next one and was routed by the server's own version of the config. That check is
    /// what fences off a router that is stale, or that has a rival.
    pub async fn write(&self, run: &WriteBasketsRequest, rows: Vec<Rows>) -> Result<(), Status> {
        self.stage.unpaused().await;
        let session = self.session()?;
        let wait_ms = ADOPTION_WAIT.as_millis() as u32;
        session.reach(&BasketDemand { config_version: run.config_version, wait_ms, ..BasketDemand::default() }).await;
        let count: usize = rows.iter().map(Rows::count).sum();
        let advance = |ledger: &mut BasketLedger| {
            let is_current = ledger.config_version == run.config_version && run.to_offset > run.from_offset;
            let offset = ledger.offsets.get_mut(run.partition as usize).filter(|offset| **offset == run.from_offset);
            offset.filter(|_| is_current).map(|offset| *offset = run.to_offset).is_some()
        };
        let accepted = self.stage.measure(count, session.change(rows, Some(run), advance)).await;
        let refusal = || Status::aborted("the server is at another offset or version of the sharding config");
        accepted.map_err(unavailable)?.then_some(()).ok_or_else(refusal)
    }

    pub async fn read(&self, request: ReadBasketRequest) -> Result<ReadBasketResponse, Status> {
        let ReadBasketRequest { demand, basket, after, series } = request;
        if !series.is_sorted_by(|a, b| a < b) {
            return Err(Status::invalid_argument("the series are not in byte order, each once"));
        }
        let (demand, session) = (demand.unwrap_or_default(), self.session()?);
        let before = session.reach(&demand).await;
        if !meets(&before, &demand) {
            return Err(Status::unavailable("it is behind"));
        }
        let taken = |ledger: &BasketLedger| ledger.baskets.get(&basket).map(|held| held.taken_version);
        if !ledger::is_whole_between(&before, &basket, &demand.from, &demand.to) {
            let cause = if taken(&before).is_some() { "it has yet to copy some rows" } else { "it lacks the basket" };
            return Err(Status::unavailable(cause));
        }
        let page = session.until_ended(session.store.read(&basket, after, series)).await.map_err(unavailable)?;
        // The basket may have been dropped during the read, or the database restored before it.
        session.check(before.serial).await.map_err(unavailable)?;
        let is_still_held = taken(&session.current()) == taken(&before);
        is_still_held.then_some(page).ok_or_else(|| Status::unavailable("it has given up the basket"))
    }

    /// Stores a page of a backup, once the server has found that it lacks the rows before the demand's offsets.
    pub async fn import(&self, demand: &BasketDemand, page: &BasketPage) -> Result<(), Status> {
        self.stage.unpaused().await;
        let session = self.session()?;
        if !meets(&*session.reach(demand).await, demand) {
            return Err(Status::unavailable("it is behind"));
        }
        let is_stored = transfer::import(&session, page, &demand.to).await.map_err(unavailable)?;
        is_stored.then_some(()).ok_or_else(|| Status::aborted("the page does not follow what the server has"))
    }

    fn session(&self) -> Result<Arc<Session>, Status> {
        self.session.borrow().clone().map_err(Status::unavailable)
    }
}

impl Session {
    pub fn new(store: Arc<dyn Store>, ledger: BasketLedger) -> Self {
        let ledger = Arc::new(ledger);
        Self {
            store,
            durable: ledger.clone().into(),
            ledger: watch::Sender::new(ledger),
            sync_due: Notify::new(),
            writing: Default::default(),
            syncing: Default::default(),
            unsynced: Mutex::default(),
            broken: CancellationToken::new(),
            cause: None.into(),
        }
    }

    pub fn current(&self) -> Arc<BasketLedger> {
        self.ledger.borrow().clone()
    }

    /// Stores rows together with an edit of the ledger. Does nothing, and returns false, if `edit` returns false or the
    /// server lacks one of the baskets. `run` is where in the stream they are from, if they are.
    pub async fn change(
        &self,
        rows: Vec<Rows>,
        run: Option<&WriteBasketsRequest>,
        edit: impl FnOnce(&mut BasketLedger) -> bool,
    ) -> Result<bool> {
        if self.syncs_owed() >= 2 {
            self.sync().await?;
        }
        let _writing = self.writing.lock().await;
        let mut ledger = BasketLedger::clone(&self.current());
        let mut count = 0;
        for rows in &rows {
            let Some(held) = ledger.baskets.get_mut(&rows.basket) else { return Ok(false) };
            held.rows += rows.count() as u64;
            count += rows.count() as u64;
        }
        if !edit(&mut ledger) {
            return Ok(false);
        }
        ledger.serial += 1;
        self.vital(self.store.write(rows, &ledger)).await?;
        self.ledger.send_replace(ledger.into());
        self.unsynced.lock().rows += count;
        if let Some(run) = run {
            *self.unsynced.lock().stream_bytes.entry(run.partition).or_default() += run.stream_bytes;
        }
        if self.syncs_owed() >= 1 {
            self.sync_due.notify_one();
        }
        Ok(true)
    }

    /// Makes all that can be read durable.
    pub async fn sync(&self) -> Result<()> {
        let _syncing = self.syncing.lock().await;
        let ledger = self.current();
        if ledger.serial > self.durable.read().serial {
            *self.unsynced.lock() = Unsynced::default();
            self.vital(self.store.sync()).await?;
            *self.durable.write() = ledger;
        }
        Ok(())
    }

    /// Fails, and ends the session, if the database hangs, or no longer has the write with this serial.
    pub async fn check(&self, serial: u64) -> Result<()> {
        let checked = async {
            let stored =
                timeout(STORE_PATIENCE, self.store.serial()).await.context("the database does not answer")??;
            ensure!(stored.is_none_or(|stored| stored >= serial), "the database has gone back to an earlier state");
            Ok(())
        };
        checked.await.inspect_err(|error| self.end(error))
    }

    /// Waits for the session to break, and says why.
    pub async fn ended(&self) -> anyhow::Error {
        self.broken.cancelled().await;
        anyhow!(self.cause.lock().clone().unwrap_or_else(|| "a write was cut off".into()))
    }

    pub fn end(&self, cause: &anyhow::Error) {
        self.cause.lock().get_or_insert_with(|| format!("{cause:#}"));
        self.broken.cancel();
    }

    /// How many times over the store has taken enough for a sync.
    fn syncs_owed(&self) -> u64 {
        let enough_rows = (self.store.unsynced_series() * SYNC_ROWS_PER_SERIES).clamp(SYNC_ROWS.0, SYNC_ROWS.1);
        let Unsynced { rows, stream_bytes } = &*self.unsynced.lock();
        stream_bytes.values().map(|bytes| bytes / SYNC_BYTES).fold(rows / enough_rows, u64::max)
    }

    /// Ends the session unless `work` succeeds: if it fails or is dropped, only the store knows what it holds.
    async fn vital(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        let cut_off = self.broken.clone().drop_guard();
        self.until_ended(work).await.inspect_err(|error| self.end(error))?;
        cut_off.disarm();
        Ok(())
    }

    /// Keeps a database that hangs from holding its callers.
    async fn until_ended<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            cause = self.ended() => Err(cause),
            outcome = work => outcome,
        }
    }

    /// The ledger once it meets the demand, or when the wait is over.
    async fn reach(&self, demand: &BasketDemand) -> Arc<BasketLedger> {
        if demand.wait_ms > 0 {
            let wait = LONGEST_WAIT.min(Duration::from_millis(demand.wait_ms.into()));
            let mut ledgers = self.ledger.subscribe();
            drop(timeout(wait, ledgers.wait_for(|ledger| meets(ledger, demand))).await);
        }
        self.current()
    }
}

fn meets(ledger: &BasketLedger, demand: &BasketDemand) -> bool {
    ledger.config_version >= demand.config_version && has_passed(&ledger.offsets, &demand.to)
}
