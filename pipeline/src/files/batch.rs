//! Gathers readings into ingest calls.

use std::mem::replace;

use tallygrid_proto::v1::{IngestRequest, ReadingColumns, ReadingKind};

use super::options::Kind;
use super::rows::Reading;
use crate::metering::names::partition_of_hash;

/// A call closes at this many bytes, about 37,000 readings with ids of 36 bytes.
const CALL_BYTES: usize = 2 << 20;
/// What a reading takes besides its meter's id.
const READING_BYTES: usize = 21;
const MOST_LANES: u32 = 8;

/// One call, and the line of the file that each of its readings came from.
pub struct Call {
    pub lane: usize,
    pub request: IngestRequest,
    pub lines: Vec<u64>,
}

/// A meter keeps to one lane, so a caller that has one call in flight for each lane keeps every meter's order. Lanes
/// follow the stream's partitions, which makes a call one large append.
pub struct Lanes {
    lanes: Vec<Lane>,
    partitions: u32,
    kind: ReadingKind,
    load: u32,
}

#[derive(Default, Clone)]
struct Lane {
    /// By the number of the quantity.
    quantities: Vec<(ReadingColumns, Vec<u64>)>,
    bytes: usize,
}

impl Lanes {
    pub fn new(partitions: u32, kind: Kind, load: u32) -> Self {
        let kind = match kind {
            Kind::Register => ReadingKind::Register,
            Kind::Interval => ReadingKind::Interval,
            Kind::Power => ReadingKind::Power,
        };
        Self { lanes: vec![Lane::default(); partitions.clamp(1, MOST_LANES) as usize], partitions, kind, load }
    }

    pub fn count(&self) -> usize {
        self.lanes.len()
    }

    /// Returns a call if this reading fills one.
    pub fn add(&mut self, reading: &Reading) -> Option<Call> {
        let at = (partition_of_hash(reading.meter_hash, self.partitions) % MOST_LANES) as usize;
        let lane = &mut self.lanes[at];
        if lane.quantities.len() <= reading.quantity_number {
            lane.quantities.resize_with(reading.quantity_number + 1, Default::default);
        }
        let (columns, lines) = &mut lane.quantities[reading.quantity_number];
        if lines.is_empty() {
            (columns.kind, columns.quantity) = (self.kind.into(), reading.quantity.into());
        }
        columns.meters.push_str(reading.meter);
        columns.meters.push('\n');
        columns.times.push(reading.time);
        columns.millionths.push(reading.millionths);
        if self.kind != ReadingKind::Register {
            columns.seconds.push(reading.seconds);
        }
        lines.push(reading.line);
        lane.bytes += reading.meter.len() + READING_BYTES;
        if lane.bytes >= CALL_BYTES { self.take(at) } else { None }
    }

    /// The call that a lane holds so far, if any.
    pub fn take(&mut self, lane: usize) -> Option<Call> {
        self.lanes[lane].bytes = 0;
        let filled = self.lanes[lane].quantities.iter_mut().filter(|(_, lines)| !lines.is_empty());
        let (columns, lines): (Vec<_>, Vec<_>) = filled.map(|(columns, lines)| hand_over(columns, lines)).unzip();
        let request = IngestRequest { readings: Vec::new(), columns, load: self.load };
        (!lines.is_empty()).then(|| Call { lane, request, lines: lines.concat() })
    }
}

/// Leaves room for as much again, so that the next call is not copied as it grows.
fn hand_over(columns: &mut ReadingColumns, lines: &mut Vec<u64>) -> (ReadingColumns, Vec<u64>) {
    let room = ReadingColumns {
        meters: String::with_capacity(columns.meters.len()),
        times: Vec::with_capacity(lines.len()),
        millionths: Vec::with_capacity(lines.len()),
        ..ReadingColumns::default()
    };
    (replace(columns, room), replace(lines, Vec::with_capacity(lines.len())))
}
