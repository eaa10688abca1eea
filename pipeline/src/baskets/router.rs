//! The router: it reads the stream from where a server stands, and sends that server the rows of its baskets.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures::future::try_join_all;
use tallygrid_client::Error;
use tallygrid_proto::v1::{Basket, WriteBasketsRequest};
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use super::config::{Sharding, copy_on, spread};
use super::homes::{Homes, Known};
use super::ledger;
use super::month::Month;
use super::placement::open_period;
use super::rows::Rows;
use super::servers::{Servers, demand};
use crate::compute::compute;
use crate::metering::names::split_series;
use crate::metering::record::{Record, RecordReader, RecordWriter, STREAM};
use crate::runtime::{Backoff, Pull, Rejected, Run, Stage};

/// A run is sized for the rows that its server asks for, going by the run before, within these bounds.
const FIRST_RUN_BYTES: usize = 1 << 20;
const LONGEST_RUN_BYTES: usize = 20 << 20;
/// How often a router with nothing to send looks whether its server has restarted, or skipped ahead.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Router {
    pub servers: Servers,
    pub homes: Arc<Homes>,
    pub stage: Stage,
}

/// A server's rows from some records, or what must be settled before they can be routed.
#[derive(Debug, Default)]
pub struct Routed {
    pub rows: Vec<Rows>,
    /// Those of the records, this server's or not.
    pub count: usize,
    pub unopened: BTreeSet<Month>,
    /// Meters with no basket yet, by their period's position.
    pub homeless: BTreeMap<usize, BTreeSet<String>>,
}

impl Router {
    /// Feeds one partition to every server that has no router of its own.
    pub async fn feed_others(&self, partition: u32) -> Result<()> {
        let others = |sharding: &Sharding| -> Vec<String> {
            sharding
                .config
                .servers
                .iter()
                .filter(|(_, server)| !server.own_router)
                .map(|(name, _)| name.clone())
                .collect()
        };
        let mut configs = self.servers.directory.subscribe();
        loop {
            let fed = others(&configs.borrow_and_update());
            let feeds = try_join_all(fed.iter().map(|server| self.feed(server, partition)));
            tokio::select! {
                Err(error) = feeds => return Err(error),
                _ = configs.wait_for(|sharding| others(sharding) != fed) => {}
            }
        }
    }

    /// Feeds one partition to one server, for ever. While the server is away it waits, and holds up no other.
    pub async fn feed(&self, server: &str, partition: u32) -> Result<()> {
        let mut backoff = Backoff::default();
        loop {
            if let Some(writer) = self.servers.local(server) {
                writer.opened().await;
            }
            if let Some((offset, run_rows)) = self.position(server, partition).await {
                self.feed_from(server, partition, offset, run_rows).await?;
            }
            backoff.pause().await;
        }
    }

    /// Returns once the server is not where this router expects it to be.
    async fn feed_from(&self, server: &str, partition: u32, mut offset: u64, run_rows: usize) -> Result<()> {
        let (mut pull, mut run_bytes) = (self.stage.pull(STREAM, partition, offset), FIRST_RUN_BYTES);
        loop {
            let moved = async {
                sleep(RECHECK_INTERVAL).await;
                while self.position(server, partition).await == Some((offset, run_rows)) {
                    sleep(RECHECK_INTERVAL).await;
                }
            };
            let run = tokio::select! {
                () = moved => return Ok(()),
                run = next_run(&mut pull, run_bytes) => match run {
                    // The server will notice, and skip ahead.
                    Err(Error::TooOld(_)) => return Ok(()),
                    run => run?,
                },
            };
            let Some(rows) = self.send(server, partition, &run).instrument(run.span.clone()).await? else {
                return Ok(());
            };
            run_bytes = (bytes(&run) * run_rows / rows.max(1)).min(LONGEST_RUN_BYTES);
            offset = run.end();
        }
    }

    /// The number of rows in the run, or `None` if the server did not take it.
    async fn send(&self, server: &str, partition: u32, run: &Run) -> Result<Option<usize>> {
        let started = Instant::now();
        let (sharding, routed) = self.route(server, partition, run).await?;
        self.stage.record(routed.count, routed.rows.iter().map(Rows::count).sum(), started.elapsed());
        let request = WriteBasketsRequest {
            server: server.into(),
            config_version: sharding.version(),
            partition,
            from_offset: run.offset,
            to_offset: run.end(),
            stream_bytes: bytes(run) as u64,
            baskets: Vec::new(),
        };
        let written = self.servers.write(request, routed.rows).await;
        Ok(written
            .inspect_err(|status| tracing::debug!(server, "not written: {}", status.message()))
            .ok()
            .map(|()| routed.count))
    }

    async fn route(&self, server: &str, partition: u32, run: &Run) -> Result<(Arc<Sharding>, Routed)> {
        let (directory, mut records) = (&self.servers.directory, run.records.clone());
        loop {
            let sharding = directory.current();
            let routed = compute(|| route(&sharding, &self.homes.known.read(), server, run.offset, &records));
            let Ok(routed) = routed else {
                self.stage.dead_letters(partition, &blank_undecodable(run.offset, &mut records)).await?;
                continue;
            };
            if routed.unopened.is_empty() && routed.homeless.is_empty() {
                return Ok((sharding, routed));
            }
            if !routed.unopened.is_empty() {
                drop(directory.subscribe().wait_for(|sharding| sharding.is_staffed()).await);
                let reports = self.servers.reports(&[], Duration::ZERO).await;
                let months = &routed.unopened;
                directory
                    .update(|config| months.iter().try_for_each(|month| open_period(config, *month, &reports)))
                    .await?;
            }
            for (period, meters) in &routed.homeless {
                let meters: Vec<&str> = meters.iter().map(String::as_str).collect();
                self.homes.settle(&sharding.config.periods[*period], &meters).await?;
            }
        }
    }

    /// The server's offset, and how many rows it likes in a run. This process's config is then no older than its.
    async fn position(&self, server: &str, partition: u32) -> Option<(u64, usize)> {
        let report = self.servers.report(demand(server, &[], Duration::ZERO), false).await.ok()?;
        let ledger = report.ledger?;
        self.servers.directory.at_least(ledger.config_version).await.ok()?;
        Some((ledger::offset(&ledger.offsets, partition as usize), report.run_rows as usize))
    }
}

/// About `size` bytes of records, if that many are waiting. It may take several fetches.
async fn next_run(pull: &mut Pull, size: usize) -> Result<Run, Error> {
    let mut run = pull.next(size as u32).await?;
    while pull.is_behind() && bytes(&run) < size / 4 * 3 {
        run.records.extend(pull.next((size - bytes(&run)) as u32).await?.records);
    }
    Ok(run)
}

fn bytes(run: &Run) -> usize {
    run.records.iter().map(Bytes::len).sum()
}

/// Puts an empty record in the place of each that does not decode, just as analysis skips it whole.
fn blank_undecodable(offset: u64, records: &mut [Bytes]) -> Vec<Rejected> {
    let reject = |(record, offset): (&mut Bytes, u64)| {
        let cause = Record::decode(record, offset).err()?;
        Some(Rejected { offset, record: std::mem::replace(record, RecordWriter::default().finish(0)), cause })
    };
    records.iter_mut().zip(offset..).filter_map(reject).collect()
}

/// Picks a server's rows out of consecutive records. The same records always give each basket the same rows.
/// Fails only if a record does not decode.
pub fn route(sharding: &Sharding, homes: &Known, server: &str, offset: u64, records: &[Bytes]) -> Result<Routed> {
    let periods = &sharding.config.periods;
    let mut routed = Routed::default();
    // For each period that has come up, the rows of each basket that the server has.
    let mut outputs: Vec<Vec<Option<Rows>>> = vec![Vec::new(); periods.len()];
    let mut last_period: Option<(usize, std::ops::RangeInclusive<i64>)> = None;
    let mut room: usize = records.iter().map(Bytes::len).sum();
    for (record, offset) in records.iter().zip(offset..) {
        let mut reader = RecordReader::new(record, offset)?;
        while let Some((series, mut rest)) = reader.next_series()? {
            routed.count += rest.len();
            let meter = split_series(series).0;
            while let Some(first) = rest.first() {
                if !last_period.as_ref().is_some_and(|(_, seconds)| seconds.contains(&first.time)) {
                    last_period = sharding.period_at(first.time);
                }
                let Some((at, seconds)) = &last_period else {
                    routed.unopened.insert(Month::of(first.time));
                    rest = &rest[1..];
                    continue;
                };
                let (period, outputs) = (&periods[*at], &mut outputs[*at]);
                let rows;
                (rows, rest) = rest.split_at(rest.iter().take_while(|row| seconds.contains(&row.time)).count());
                if outputs.is_empty() {
                    // Only the first period gets room ahead, since the records may span hundreds.
                    let share = std::mem::take(&mut room) / period.baskets.len();
                    let output = |basket: &Basket| copy_on(basket, server).map(|_| Rows::with_room(&basket.id, share));
                    outputs.extend(period.baskets.iter().map(output));
                }
                let basket = match period.level.as_str() {
                    "" => Some(spread(meter, period.basket_count)),
                    _ => homes.get(&period.from_month).and_then(|homes| homes.get(meter)).copied(),
                };
                match basket.map(|basket| &mut outputs[basket]) {
                    Some(Some(output)) => output.push(series, rows),
                    Some(None) => {}
                    None => drop(routed.homeless.entry(*at).or_default().insert(meter.into())),
                }
            }
        }
    }
    routed.rows = outputs.into_iter().flatten().flatten().filter(|rows| rows.count() > 0).collect();
    Ok(routed)
}
