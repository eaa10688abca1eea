//! Feeds readings at a steady rate, and times their way to the totals and two queries meanwhile.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use tallygrid_client::Watch;
use tallygrid_pipeline::metering::decimal::ONE;
use tallygrid_pipeline::metering::names::partition_of;
use tallygrid_pipeline::metering::record::STREAM;
use tallygrid_proto::v1::{
    ImportMetersRequest, IngestRequest, ListReadingsRequest, MeterRow, ReadingColumns, RollupRequest,
};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::workload::{LEVELS, Workload};
use crate::Global;
use crate::metering::{Metering, next, rpc};
use crate::output::Cell;

/// 2020-01-01T00:00:00Z.
const START: i64 = 1_577_836_800;
const HOUR: i64 = 3600;
const CALLS_PER_SECOND: u32 = 40;
const QUERY_PAUSE: Duration = Duration::from_millis(20);
/// Each partition is a member of a level of its own, so that its totals show how far it has got.
const PARTITION_TOTALS: &str = "totals/partition/year/";

/// For one partition, how many readings it had at each time.
type Counts = Vec<(i64, Instant)>;

struct Feed {
    metering: Metering,
    /// Each meter's id and partition, in the order of their turns.
    meters: Vec<(String, usize)>,
    turn: usize,
}

pub async fn run(per_second: u32, seconds: u32, other_threads: Handle, global: &Global) -> Result<()> {
    let client = global.client()?;
    let metering = Metering::new(client.clone());
    let system = metering.describe().await?;
    let mut is_empty = system.levels.is_empty();
    for partition in 0..system.partitions {
        is_empty &= client.partition(STREAM, partition).describe().await?.end_offset == 0;
    }
    ensure!(is_empty, "this adds 100,000 made-up meters: run it on an empty system");
    let mut feed = Feed::prepare(metering.clone(), system.partitions).await?;
    let meter = feed.meters[0].0.clone();
    let mut watch = client.watch(PARTITION_TOTALS, None).await?;

    let no_counts = vec![Counts::new(); system.partitions as usize];
    let (mut acknowledged, counted) = (no_counts.clone(), RefCell::new(no_counts));
    // Whoever asks is another user than the feed, with a connection and a thread of their own.
    let fed = CancellationToken::new();
    let asker = {
        let _there = other_threads.enter();
        Metering::new(global.client()?)
    };
    let asking = other_threads.spawn(ask(asker, meter, fed.clone()));
    let (started, mut took) = (Instant::now(), Duration::ZERO);
    let feeding = async {
        let mut counts = vec![0; acknowledged.len()];
        for call in 0..seconds * CALLS_PER_SECOND {
            sleep_until(started + Duration::from_secs(call.into()) / CALLS_PER_SECOND).await;
            feed.send(per_second.div_ceil(CALLS_PER_SECOND) as usize, &mut counts).await?;
            acknowledged.iter_mut().zip(&counts).for_each(|(times, count)| times.push((*count, Instant::now())));
        }
        took = started.elapsed();
        metering.catch_up().await?;
        while !counted
            .borrow()
            .iter()
            .map(|times| times.last().map_or(0, |(count, _)| *count))
            .eq(counts.iter().copied())
        {
            ensure!(started.elapsed() < took + Duration::from_secs(60), "the totals differ from what was acknowledged");
            sleep(QUERY_PAUSE).await;
        }
        Ok(counts.iter().sum::<i64>())
    };
    let readings = tokio::select! {
        readings = feeding => readings?,
        Err(error) = follow(&mut watch, &counted) => return Err(error),
    };
    fed.cancel();
    let [year, month] = asking.await??;

    let mut totals = Histogram::<u64>::new(3)?;
    for (acknowledged, counted) in acknowledged.iter().zip(&*counted.borrow()) {
        for (count, at) in acknowledged.iter().filter(|(count, _)| *count > 0) {
            let (_, seen) = counted[counted.partition_point(|(counted, _)| counted < count)];
            totals.record(seen.saturating_duration_since(*at).as_micros() as u64)?;
        }
    }
    let mut rows = global.rows(&["measure", "p50_ms", "p99_ms", "samples", "readings_per_second"]);
    for (name, times) in [("acknowledgement to total", totals), ("a member's year", year), ("a meter's month", month)] {
        let [p50, p99] = [0.5, 0.99].map(|quantile| super::milliseconds(&times, quantile));
        let rate = Cell::number(format!("{:.0}", readings as f64 / took.as_secs_f64()));
        rows.write([name.into(), p50, p99, Cell::number(times.len()), rate])?;
    }
    rows.finish()
}

impl Feed {
    /// Stores the dictionary, each meter's first reading, and the year before for one of them.
    async fn prepare(metering: Metering, partitions: u32) -> Result<Self> {
        let (mut meters, mut rows) = (Vec::new(), Vec::new());
        for (number, meter) in Workload::new("").meters {
            let partition = partition_of(&meter, partitions);
            let members = LEVELS.iter().map(|(letter, members)| format!("{letter}{}", number % members));
            rows.push(MeterRow { meter: meter.clone(), cells: members.chain([partition.to_string()]).collect() });
            meters.push((meter, partition as usize));
        }
        let columns = ["group", "district", "city", "partition"].map(String::from).into();
        metering.write(ImportMetersRequest { columns, rows, dry_run: false }, rpc!(import_meters)).await?;

        let mut feed = Self { metering, meters, turn: 0 };
        let mut year = ReadingColumns::default();
        (-365 * 24..0).for_each(|hour| add(&mut year, &feed.meters[0].0, hour));
        feed.store(year).await?;
        feed.send(feed.meters.len(), &mut vec![0; partitions as usize]).await?;
        feed.metering.catch_up().await?;
        Ok(feed)
    }

    /// Sends the next readings, and counts them by partition.
    async fn send(&mut self, readings: usize, counts: &mut [i64]) -> Result<()> {
        let mut columns = ReadingColumns::default();
        for turn in self.turn..self.turn + readings {
            let (meter, partition) = &self.meters[turn % self.meters.len()];
            add(&mut columns, meter, (turn / self.meters.len()) as i64);
            counts[*partition] += 1;
        }
        self.turn += readings;
        self.store(columns).await
    }

    async fn store(&self, columns: ReadingColumns) -> Result<()> {
        let request = IngestRequest { columns: vec![columns], ..IngestRequest::default() };
        let refused = self.metering.write(request, rpc!(ingest)).await?.refused;
        ensure!(refused.is_empty(), "a reading was refused: {}", refused[0].cause);
        Ok(())
    }
}

/// Every meter uses one unit an hour.
fn add(columns: &mut ReadingColumns, meter: &str, hour: i64) {
    columns.meters.extend([meter, "\n"]);
    columns.times.push(START + hour * HOUR);
    columns.millionths.push((1_000_000 + hour) * ONE);
}

async fn follow(watch: &mut Watch, counted: &RefCell<Vec<Counts>>) -> Result<()> {
    loop {
        for increment in watch.next().await?.increments.iter().filter(|increment| !increment.key.contains(':')) {
            let (partition, _) = increment.key[PARTITION_TOTALS.len()..].split_once('/').unwrap_or_default();
            let times = &mut counted.borrow_mut()[partition.parse::<usize>()?];
            times.push((times.last().map_or(0, |(count, _)| *count) + increment.delta / ONE, Instant::now()));
        }
    }
}

/// The times of a member's year and of a meter's month.
async fn ask(metering: Metering, meter: String, stop: CancellationToken) -> Result<[Histogram<u64>; 2]> {
    let (mut year, mut month) = (Histogram::new(3)?, Histogram::new(3)?);
    let text = |text: &str| text.to_owned();
    // With no end, so that it has the days that are being added to.
    let (level, window, from) = (text("all"), text("day"), text("2019-01-01"));
    let days = RollupRequest { level, window, from, ..RollupRequest::default() };
    let readings = ListReadingsRequest { meter, from: text("2019-06-01"), to: text("2019-07-01") };
    while !stop.is_cancelled() {
        let (asked, mut rows) = (Instant::now(), 0);
        let mut pages = metering.call(days.clone(), rpc!(rollup)).await?;
        while let Some(page) = next(&mut pages).await? {
            rows += page.totals.len();
        }
        year.record(asked.elapsed().as_micros() as u64)?;
        ensure!(rows >= 365, "a year of days came to {rows} rows");

        let (asked, mut rows) = (Instant::now(), 0);
        let mut pages = metering.call(readings.clone(), rpc!(list_readings)).await?;
        while let Some(page) = next(&mut pages).await? {
            rows += page.readings.len();
        }
        month.record(asked.elapsed().as_micros() as u64)?;
        ensure!(rows == 30 * 24, "a month of hours came to {rows} rows");
        sleep(QUERY_PAUSE).await;
    }
    Ok([year, month])
}
