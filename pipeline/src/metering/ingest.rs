//! Checks readings, packs them into records, and appends those to the stream.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures::future::try_join_all;
use tallygrid_client::{Client, Error, Partition};
use tallygrid_proto::v1::{IngestRequest, IngestResponse, Reading, ReadingColumns, ReadingKind, RefusedRow};
use tokio::sync::OnceCell;
use tonic::Status;

use super::calendar::{Calendar, DAY, EARLIEST, HOUR};
use super::packer::Packers;
use super::record::STREAM;
use super::row::{Row, RowKind};
use super::rules::SILENCE_SECONDS;
use super::{decimal, names};

pub const STAGE: &str = "ingest";

const CALL_READINGS: usize = 1_000_000;
/// With one more record, an append stays within the grid's limit.
const APPEND_BYTES: usize = 4 << 20;

/// The partitions of the stream `readings`.
pub struct Stream {
    grid: Client,
    partitions: OnceCell<Vec<Partition>>,
}

impl Stream {
    pub fn new(grid: Client) -> Self {
        Self { grid, partitions: OnceCell::new() }
    }

    pub async fn partitions(&self) -> Result<&[Partition], Error> {
        let open = async || {
            let count = self.grid.status().await?.partitions;
            Ok::<_, Error>((0..count).map(|number| self.grid.partition(STREAM, number)).collect())
        };
        Ok(self.partitions.get_or_try_init(open).await?)
    }

    /// Where each partition ends.
    pub async fn ends(&self) -> Result<Vec<u64>, Error> {
        let extents = try_join_all(self.partitions().await?.iter().map(Partition::describe)).await?;
        Ok(extents.iter().map(|extent| extent.end_offset).collect())
    }

    /// Appends each partition's records in order.
    pub async fn append(&self, records: Vec<Vec<Bytes>>) -> Result<(), Error> {
        let appends = self.partitions().await?.iter().zip(records).map(|(partition, records)| async move {
            let mut records = records.into_iter().peekable();
            while records.peek().is_some() {
                let mut bytes = 0;
                let next = || records.next_if(|_| bytes < APPEND_BYTES).inspect(|record| bytes += record.len());
                let taken = std::iter::from_fn(next).collect();
                partition.append(taken).await?;
            }
            Ok(())
        });
        try_join_all(appends).await.map(drop)
    }
}

/// What readings are checked against.
pub struct Checks<'a> {
    pub calendar: &'a Calendar,
    pub local_times: bool,
    pub now: i64,
}

/// A request, ready for the stream.
pub struct Packed {
    /// For each partition.
    pub records: Vec<Vec<Bytes>>,
    pub quantities: Vec<String>,
    pub response: IngestResponse,
}

pub fn count(request: &IngestRequest) -> usize {
    request.readings.len() + request.columns.iter().map(|columns| columns.times.len()).sum::<usize>()
}

pub fn pack(request: &IngestRequest, checks: &Checks, partitions: u32) -> Result<Packed, Status> {
    let count = count(request);
    if count > CALL_READINGS {
        return Err(Status::invalid_argument(format!("{count} readings are over the limit of {CALL_READINGS} a call")));
    }
    let records = vec![Vec::new(); partitions as usize];
    let mut packed = Packed { records, quantities: Vec::new(), response: IngestResponse::default() };

    let mut gathered: BTreeMap<(i32, &str), (ReadingColumns, Vec<u32>)> = BTreeMap::new();
    for (index, reading) in (0..).zip(&request.readings) {
        match parse(reading, checks) {
            Ok(Some((time, value))) => {
                let (columns, indexes) = gathered.entry((reading.kind, &reading.quantity)).or_default();
                columns.meters.extend([&reading.meter, "\n"]);
                columns.times.push(time);
                columns.millionths.push(value);
                columns.seconds.push(reading.seconds);
                indexes.push(index);
            }
            Ok(None) => packed.response.empty += 1,
            Err(cause) => packed.response.refused.push(RefusedRow { index, cause }),
        }
    }
    for ((kind, quantity), (columns, indexes)) in gathered {
        let columns = ReadingColumns { kind, quantity: quantity.into(), ..columns };
        packed.add(&columns, request.load, checks.now, |at| indexes[at]).map_err(Status::invalid_argument)?;
    }
    let mut first = request.readings.len();
    for columns in &request.columns {
        packed.add(columns, request.load, checks.now, |at| (first + at) as u32).map_err(Status::invalid_argument)?;
        first += columns.times.len();
    }
    packed.response.refused.sort_by_key(|refused| refused.index);
    Ok(packed)
}

/// A reading's time and value, or `None` if it is missing.
fn parse(reading: &Reading, checks: &Checks) -> Result<Option<(i64, i64)>, String> {
    let Reading { meter, time, value, .. } = reading;
    names::check_meter(meter)?;
    if !checks.local_times && time.parse::<jiff::Timestamp>().is_err() {
        checks.calendar.parse_time(time)?;
        return Err(format!("`{time:.64}` has no offset, and no time zone is configured"));
    }
    let time = checks.calendar.parse_time(time)?;
    if value.is_empty() {
        return Ok(None);
    }
    Ok(Some((time, decimal::parse(value.as_bytes()).map_err(|error| format!("`{value:.64}` {error}"))?)))
}

impl Packed {
    fn add(
        &mut self,
        columns: &ReadingColumns,
        load: u32,
        now: i64,
        index: impl Fn(usize) -> u32,
    ) -> Result<(), String> {
        let ReadingColumns { meters, times, millionths, seconds, quantity, .. } = columns;
        let kind =
            ReadingKind::try_from(columns.kind).map_err(|_| format!("{} is not a kind of reading", columns.kind))?;
        names::check_label("quantity", quantity, names::QUANTITY_BYTES)?;
        let uneven = || "the columns differ in length, or the last meter's id lacks its line feed".to_owned();
        if millionths.len() != times.len() || !seconds.is_empty() && seconds.len() != times.len() {
            return Err(uneven());
        }

        let mut packers = Packers::new(self.records.len(), load, quantity);
        let (mut line_ends, mut start) = (memchr::memchr_iter(b'\n', meters.as_bytes()), 0);
        let stored_before = self.response.stored;
        for (at, (&time, &value)) in times.iter().zip(millionths).enumerate() {
            let end = line_ends.next().ok_or_else(uneven)?;
            let meter = &meters[std::mem::replace(&mut start, end + 1)..end];
            match names::check_meter(meter)
                .and_then(|()| row(kind, time, value, seconds.get(at).copied().unwrap_or(0), now))
            {
                Ok(row) => {
                    packers.push(meter, row);
                    self.response.stored += 1;
                }
                Err(cause) => self.response.refused.push(RefusedRow { index: index(at), cause }),
            }
        }
        if start != meters.len() {
            return Err(uneven());
        }
        self.records.iter_mut().zip(packers.finish()).for_each(|(records, more)| records.extend(more));
        if self.response.stored > stored_before {
            self.quantities.push(quantity.clone());
        }
        Ok(())
    }
}

#[inline]
fn row(kind: ReadingKind, time: i64, value: i64, seconds: u32, now: i64) -> Result<Row, String> {
    check_time(time, now)?;
    let (kind, value) = match (kind, i64::from(seconds)) {
        (ReadingKind::Unspecified | ReadingKind::Register, 0) => (RowKind::Register, value.into()),
        (ReadingKind::Unspecified | ReadingKind::Register, _) => {
            return Err("a register's reading has no length".into());
        }
        (ReadingKind::Interval, 1..=SILENCE_SECONDS) => (RowKind::Interval, value.into()),
        (ReadingKind::Power, 1..=SILENCE_SECONDS) => (RowKind::Interval, decimal::scale(value, seconds.into(), HOUR)),
        _ => return Err("an interval lasts from a second to five years".into()),
    };
    if value.abs() > decimal::MAX.into() {
        return Err(format!("the value {}", decimal::DecimalError::TooLarge));
    }
    Ok(Row { time, value: value as i64, seconds, kind, ..Row::default() })
}

#[inline]
pub fn check_time(time: i64, now: i64) -> Result<(), String> {
    match time {
        ..EARLIEST => Err("the time is before 1900".into()),
        _ if time > now + DAY => Err("the time is over a day in the future".into()),
        _ => Ok(()),
    }
}
