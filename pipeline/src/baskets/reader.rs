//! Whole histories of series, from whichever copies can give them.
//!
//! A read names stream offsets, and gives exactly the rows from before them, or fails. It never comes back short.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures::future::{select_ok, try_join_all};
use parking_lot::Mutex;
use tallygrid_client::Client;
use tallygrid_proto::v1::{BasketDemand, BasketPeriod, ReadBasketRequest, ReadBasketResponse, SeriesRows};
use tokio::time::Instant;
use tonic::Status;

use super::codec;
use super::config::{Directory, Sharding, spread};
use super::homes::Homes;
use super::ledger::{self, has_passed};
use super::servers::{Servers, demand};
use crate::metering::names::{partition_of, split_series};
use crate::metering::row::Row;
use crate::runtime::Backoff;

/// How long a read keeps going round a basket's copies.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long each copy is given to catch up, before the next is asked.
const COPY_WAIT: Duration = Duration::from_millis(200);
const REPORT_WAIT: Duration = Duration::from_secs(1);
/// How long a server that failed is asked last.
const DISTRUST: Duration = Duration::from_secs(10);
/// A page of a scan ends with the series that takes it past this.
const PAGE_ROWS: usize = 100_000;

/// Why the baskets cannot give a complete answer now.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ReadError(String);

impl From<anyhow::Error> for ReadError {
    fn from(error: anyhow::Error) -> Self {
        Self(format!("{error:#}"))
    }
}

impl From<ReadError> for Status {
    fn from(error: ReadError) -> Self {
        Self::unavailable(error.0)
    }
}

#[derive(Clone)]
pub struct Reader {
    servers: Servers,
    pub(super) homes: Arc<Homes>,
    /// Every period with rows before these offsets is in the directory's config.
    known_through: Arc<Mutex<Vec<u64>>>,
    failures: Arc<Mutex<BTreeMap<String, Instant>>>,
}

impl Reader {
    /// A reader that reaches every server over gRPC.
    pub fn new(grid: Client) -> Self {
        Self::over(Servers::new(Directory::new(grid), &[]))
    }

    pub(super) fn over(servers: Servers) -> Self {
        let homes = Homes::new(servers.directory.grid.clone()).into();
        Self { servers, homes, known_through: Arc::default(), failures: Arc::default() }
    }

    /// Returns once enough basket servers hold the stream. Until then, no other consumer may move its hold.
    pub async fn registered(&self) {
        let (directory, mut backoff) = (&self.servers.directory, Backoff::default());
        let mut configs = directory.subscribe();
        let poll = async {
            while !directory.refresh().await.is_ok_and(|sharding| sharding.is_staffed()) {
                backoff.pause().await;
            }
        };
        tokio::select! {
            biased;
            _ = configs.wait_for(|sharding| sharding.is_staffed()) => {}
            () = poll => {}
        }
    }

    /// Waits about a second for the records before `offsets`, one for each partition, to be stored: on every server
    /// that answers, and so that every basket can be read. Otherwise says who is behind.
    pub async fn wait(&self, offsets: &[u64]) -> Result<(), ReadError> {
        self.sharding_through(offsets, REPORT_WAIT).await?;
        let reports = self.servers.reports(offsets, REPORT_WAIT).await;
        let ledgers = || reports.values().filter_map(|report| report.ledger.as_ref());
        if let Some(behind) = ledgers().find(|ledger| !has_passed(&ledger.offsets, offsets)) {
            return Err(ReadError(format!("the basket server {} is behind", behind.server)));
        }
        for basket in self.servers.directory.refresh().await?.baskets() {
            if !ledgers().any(|ledger| ledger::is_whole_between(ledger, &basket.id, &[], offsets)) {
                let servers: Vec<_> = basket.copies.iter().map(|copy| copy.server.as_str()).collect();
                return Err(ReadError(format!("basket {} waits for {}", basket.id, servers.join(" or "))));
            }
        }
        Ok(())
    }

    /// For each of some distinct series of one partition, its rows from before an offset, in order of time and then of
    /// arrival.
    pub async fn histories(
        &self,
        partition: u32,
        names: &[impl AsRef<str> + Sync],
        before_offset: u64,
    ) -> Result<Vec<Vec<Row>>, ReadError> {
        let mut offsets = vec![0; partition as usize];
        offsets.push(before_offset);
        let sharding = self.sharding_through(&offsets, PATIENCE).await?;
        let mut sorted: Vec<(&str, usize)> = names.iter().map(AsRef::as_ref).zip(0..).collect();
        sorted.sort_unstable();
        let mut reads = Vec::new();
        for period in sharding.open_periods() {
            let shares = period.baskets.iter().zip(self.share_out(period, &sorted).await?);
            for (basket, share) in shares.filter(|(_, share)| !share.is_empty()) {
                reads.push(self.find(&basket.id, share, &offsets));
            }
        }
        let mut histories = vec![Vec::new(); names.len()];
        for (at, found) in try_join_all(reads).await?.into_iter().flatten() {
            codec::decode(&found.rows, &mut histories[at])?;
        }
        histories.iter_mut().for_each(|rows| codec::settle(rows, 0..before_offset));
        Ok(histories)
    }

    /// Goes through every series that has rows before `offsets`, which has one for each partition.
    pub async fn scan(&self, offsets: Vec<u64>) -> Result<Scan, ReadError> {
        let sharding = self.sharding_through(&offsets, PATIENCE).await?;
        let source = |basket: String| Source { basket, series: VecDeque::new(), after: Some(String::new()) };
        let sources = sharding.baskets().map(|basket| source(basket.id.clone())).collect();
        Ok(Scan { reader: self.clone(), offsets, sources })
    }

    /// The series that each of a period's baskets may hold.
    async fn share_out<'a>(
        &self,
        period: &BasketPeriod,
        series: &[(&'a str, usize)],
    ) -> Result<Vec<Vec<(&'a str, usize)>>, ReadError> {
        let meters: Vec<&str> = series.iter().map(|(series, _)| split_series(series).0).collect();
        let baskets = match period.level.as_str() {
            "" => meters.iter().map(|meter| Some(spread(meter, period.basket_count))).collect(),
            _ => self.homes.find(period, &meters).await?,
        };
        let mut shares = vec![Vec::new(); period.baskets.len()];
        for (series, basket) in series.iter().zip(baskets) {
            basket.inspect(|&basket| shares[basket].push(*series));
        }
        Ok(shares)
    }

    /// Those of the sorted series that a basket has, each with the number that came with its name.
    async fn find(
        &self,
        basket: &str,
        series: Vec<(&str, usize)>,
        offsets: &[u64],
    ) -> Result<Vec<(usize, SeriesRows)>, ReadError> {
        let (mut rest, mut found) = (series.as_slice(), Vec::new());
        while !rest.is_empty() {
            let names = rest.iter().map(|(name, _)| (*name).into()).collect();
            let page = self.read(basket, String::new(), names, offsets).await?;
            for rows in page.series {
                let at = rest.iter().position(|(name, _)| *name == rows.series);
                let at =
                    at.ok_or_else(|| ReadError(format!("basket {basket} gave a series that was not asked for")))?;
                found.push((rest[at].1, rows));
                rest = &rest[at + 1..];
            }
            if !page.more {
                break;
            }
        }
        Ok(found)
    }

    async fn read(
        &self,
        basket: &str,
        after: String,
        series: Vec<String>,
        offsets: &[u64],
    ) -> Result<ReadBasketResponse, ReadError> {
        let request = ReadBasketRequest { demand: None, basket: basket.into(), after, series };
        self.read_any_copy(request, BasketDemand { to: offsets.into(), ..BasketDemand::default() }, PATIENCE).await
    }

    /// Asks a basket's servers in turn: one in this process first, others at random, and those that failed lately last.
    pub(super) async fn read_any_copy(
        &self,
        mut request: ReadBasketRequest,
        mut demand: BasketDemand,
        patience: Duration,
    ) -> Result<ReadBasketResponse, ReadError> {
        let (started, mut backoff, directory) = (Instant::now(), Backoff::default(), &self.servers.directory);
        let mut sharding = directory.current();
        loop {
            let copies = sharding.basket(&request.basket).into_iter().flat_map(|basket| &basket.copies);
            let mut servers: Vec<&String> = copies.map(|copy| &copy.server).collect();
            servers.sort_by_cached_key(|server| {
                let has_failed = self.failures.lock().get(*server).is_some_and(|at| at.elapsed() < DISTRUST);
                (has_failed, self.servers.local(server).is_none(), fastrand::u32(..))
            });
            let mut causes = Vec::new();
            for server in servers {
                (demand.server, demand.wait_ms) = (server.clone(), COPY_WAIT.as_millis() as u32);
                demand.config_version = sharding.version();
                request.demand = Some(demand.clone());
                match self.servers.read(request.clone()).await {
                    Ok(page) => return Ok(page),
                    Err(status) => causes.push(format!("{server}: {}", status.message())),
                }
                self.failures.lock().insert(server.clone(), Instant::now());
            }
            let tried = std::mem::replace(&mut sharding, directory.refresh().await?);
            if tried.version() == sharding.version() {
                if started.elapsed() >= patience {
                    let (basket, causes) = (&request.basket, causes.join("; "));
                    return Err(ReadError(format!("no complete copy of basket {basket} can be read ({causes})")));
                }
                backoff.pause().await;
            }
        }
    }

    /// A config that lists every period with rows before `offsets`. Any server that has passed them has adopted one.
    async fn sharding_through(&self, offsets: &[u64], wait: Duration) -> Result<Arc<Sharding>, ReadError> {
        let directory = &self.servers.directory;
        if has_passed(&self.known_through.lock(), offsets) {
            return Ok(directory.current());
        }
        let ask = async |server: &String, wait| {
            let report = self.servers.report(demand(server, offsets, wait), false).await;
            let ledger = report.map_err(|status| format!("{server}: {}", status.message()))?.ledger;
            ledger
                .filter(|ledger| has_passed(&ledger.offsets, offsets))
                .ok_or_else(|| format!("{server}: it is behind"))
        };
        let (started, mut backoff) = (Instant::now(), Backoff::default());
        let mut sharding = directory.at_least(1).await?;
        let ledger = loop {
            let mut servers: Vec<&String> = sharding.config.servers.keys().collect();
            // The race polls in order, and so starts no call if a server in this process is there already.
            servers.sort_by_key(|server| self.servers.local(server).is_none());
            let cause = match servers.is_empty() {
                true => "none has started".into(),
                false => match select_ok(servers.into_iter().map(|server| Box::pin(ask(server, REPORT_WAIT)))).await {
                    Ok((ledger, _)) => break ledger,
                    Err(cause) => cause,
                },
            };
            if started.elapsed() >= wait {
                return Err(ReadError(format!("no basket server has stored these readings yet ({cause})")));
            }
            backoff.pause().await;
            sharding = directory.refresh().await?;
        };
        let sharding = directory.at_least(ledger.config_version).await?;
        let mut known = self.known_through.lock();
        *known = ledger::furthest([&**known, &ledger.offsets]);
        Ok(sharding)
    }
}

/// The series that the next page of a basket starts after, if there is such a page.
pub(super) fn next_after(page: &ReadBasketResponse) -> Option<String> {
    page.series.last().filter(|_| page.more).map(|last| last.series.clone())
}

/// A pass over all series, in byte order. It holds one page of each basket at a time.
pub struct Scan {
    reader: Reader,
    offsets: Vec<u64>,
    sources: Vec<Source>,
}

struct Source {
    basket: String,
    series: VecDeque<SeriesRows>,
    /// Where the next page starts, if there is one.
    after: Option<String>,
}

impl Scan {
    /// The next series, each with its whole history as [`Reader::histories`] gives it, or `None` at the end. After an
    /// error, the call can be made again.
    pub async fn next_page(&mut self) -> Result<Option<Vec<(String, Vec<Row>)>>, ReadError> {
        let (mut page, mut count) = (Vec::new(), 0);
        while count < PAGE_ROWS {
            if self.sources.iter().any(Source::is_dry) {
                if !page.is_empty() {
                    break;
                }
                let dry = self.sources.iter_mut().filter(|source| source.is_dry());
                try_join_all(dry.map(|source| source.refill(&self.reader, &self.offsets)).collect::<Vec<_>>()).await?;
                continue;
            }
            let heads = self.sources.iter().filter_map(|source| source.series.front());
            let Some(series) = heads.map(|head| &head.series).min().cloned() else { break };
            let mut rows = Vec::new();
            for source in &mut self.sources {
                if let Some(found) = source.series.pop_front_if(|head| head.series == series) {
                    codec::decode(&found.rows, &mut rows)?;
                }
            }
            let partition = partition_of(&series, self.offsets.len() as u32);
            codec::settle(&mut rows, 0..ledger::offset(&self.offsets, partition as usize));
            if !rows.is_empty() {
                count += rows.len();
                page.push((series, rows));
            }
        }
        Ok((!page.is_empty()).then_some(page))
    }
}

impl Source {
    fn is_dry(&self) -> bool {
        self.series.is_empty() && self.after.is_some()
    }

    async fn refill(&mut self, reader: &Reader, offsets: &[u64]) -> Result<(), ReadError> {
        let page = reader.read(&self.basket, self.after.clone().unwrap_or_default(), Vec::new(), offsets).await?;
        self.after = next_after(&page);
        self.series = page.series.into();
        Ok(())
    }
}
