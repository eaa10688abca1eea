//! The rows of one series as bytes, on disk and between servers.
//!
//! A row is a byte of flags, then varints for what the row before does not predict:
//!
//! ```text
//! flags  [change in the step of time]  change in value  [change in offset]  [load  seconds  kind]
//! ```
//!
//! A meter that reports at a steady pace takes three to five bytes a row. The first row of a run is flagged to start
//! from nothing, so runs join by concatenation.

use std::ops::Range;

use anyhow::{Context, Result};

use crate::metering::row::{Row, RowKind};
use crate::varint::{put, put_signed, take, take_signed};

const START: u8 = 1;
const NEW_STEP: u8 = 2;
const NEW_OFFSET: u8 = 4;
const NEW_SOURCE: u8 = 8;
/// Few meters resolve millionths, so the change in value is given in the largest of these units that divides it.
const THOUSANDS: u8 = 16;
const MILLIONS: u8 = 32;

/// One run, written row by row.
pub struct Encoder {
    last: Row,
    step: i64,
    bytes: Vec<u8>,
}

impl Encoder {
    pub fn for_rows(expected: usize) -> Self {
        Self { last: Row::default(), step: 0, bytes: Vec::with_capacity(16 + 5 * expected) }
    }

    #[inline]
    pub fn push(&mut self, row: &Row) {
        let Self { last, step, bytes } = self;
        let flags_at = bytes.len();
        let mut flags = if flags_at == 0 { START } else { 0 };
        bytes.push(0);
        let new_step = row.time.wrapping_sub(last.time);
        if new_step != *step {
            flags |= NEW_STEP;
            put_signed(new_step.wrapping_sub(*step), bytes);
        }
        *step = if flags_at == 0 { 0 } else { new_step };
        let (unit, change) = match row.value.wrapping_sub(last.value) {
            change if change % 1_000_000 == 0 => (MILLIONS, change / 1_000_000),
            change if change % 1000 == 0 => (THOUSANDS, change / 1000),
            change => (0, change),
        };
        put_signed(change, bytes);
        if row.offset != last.offset {
            flags |= NEW_OFFSET;
            put_signed(row.offset.wrapping_sub(last.offset).cast_signed(), bytes);
        }
        if (row.load, row.seconds, row.kind) != (last.load, last.seconds, last.kind) {
            flags |= NEW_SOURCE;
            put(row.load.into(), bytes);
            put(row.seconds.into(), bytes);
            bytes.push(row.kind as u8);
        }
        bytes[flags_at] = flags | unit;
        *last = *row;
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

pub fn encode(rows: &[Row]) -> Vec<u8> {
    let mut encoder = Encoder::for_rows(rows.len());
    for row in rows {
        encoder.push(row);
    }
    encoder.bytes
}

/// Appends the rows of any number of runs.
pub fn decode(bytes: &[u8], rows: &mut Vec<Row>) -> Result<()> {
    decode_runs(bytes, rows).context("stored rows are damaged")
}

fn decode_runs(mut bytes: &[u8], rows: &mut Vec<Row>) -> Option<()> {
    let (mut row, mut step) = (Row::default(), 0_i64);
    rows.reserve(bytes.len() / 4);
    while let Some(&flags) = bytes.split_off_first() {
        if flags & START != 0 {
            (row, step) = (Row::default(), 0);
        }
        if flags & NEW_STEP != 0 {
            step = step.wrapping_add(take_signed(&mut bytes)?);
        }
        row.time = row.time.wrapping_add(step);
        if flags & START != 0 {
            step = 0;
        }
        let unit = match flags & (THOUSANDS | MILLIONS) {
            0 => 1,
            THOUSANDS => 1000,
            _ => 1_000_000,
        };
        row.value = row.value.wrapping_add(take_signed(&mut bytes)?.wrapping_mul(unit));
        if flags & NEW_OFFSET != 0 {
            row.offset = row.offset.wrapping_add_signed(take_signed(&mut bytes)?);
        }
        if flags & NEW_SOURCE != 0 {
            row.load = take(&mut bytes)?.try_into().ok()?;
            row.seconds = take(&mut bytes)?.try_into().ok()?;
            row.kind = RowKind::from_number(*bytes.split_off_first()?)?;
        }
        rows.push(row);
    }
    Some(())
}

/// Keeps the rows from some offsets, and puts them in order of time and then of arrival. Rows of one instant and record
/// are always stored together and in order, so a stable sort keeps them so.
pub fn settle(rows: &mut Vec<Row>, offsets: Range<u64>) {
    rows.retain(|row| offsets.contains(&row.offset));
    rows.sort_by_key(|row| (row.time, row.offset));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_of_the_first_format_are_written_and_read() {
        let row = |time, value, offset| Row { time, value, offset, load: 3, ..Row::default() };
        let void = Row { kind: RowKind::Void, seconds: 9, ..row(20, 2_005_001, 8) };
        let rows = [row(10, 2_000_000, 7), row(15, 2_005_000, 7), void];
        let bytes = [47, 20, 4, 14, 3, 0, 0, 18, 10, 10, 12, 2, 2, 3, 9, 4];
        assert_eq!(encode(&rows), bytes);
        let mut read = Vec::new();
        decode(&bytes, &mut read).unwrap();
        assert_eq!(read, rows);
        assert!(decode(&bytes[..15], &mut read).is_err());
    }

    #[test]
    fn any_runs_joined_end_to_end_read_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut number = || {
            let choices = [0, i64::MIN, i64::MAX, random.i64(..), random.i64(-9..9) * 1000, random.i64(..) >> 40];
            random.choice(choices).unwrap()
        };
        let mut row = || Row {
            time: number(),
            value: number(),
            offset: number() as u64,
            load: number() as u32,
            seconds: number() as u32,
            kind: RowKind::from_number(number() as u8).unwrap_or_default(),
        };
        let rows: Vec<Row> = (0..5000).map(|_| row()).collect();
        let mut read = Vec::new();
        decode(&rows.chunks(7).flat_map(encode).collect::<Vec<_>>(), &mut read).unwrap();
        assert_eq!(read, rows);
    }
}
