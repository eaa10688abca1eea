//! The records of the stream `readings`.
//!
//! A record holds rows of one load, grouped by series, each series once and its rows in order of time:
//!
//! ```text
//! format (1)  load  length of names  names, end to end
//! for each series:   length of name  number of rows
//!   for each row:    seconds * 16 + kind  time  value
//! ```
//!
//! Numbers are varints. A time is the zigzag difference from the row before, and a value from the series' row before.

use std::ops::Range;

use anyhow::{Context, Error, Result, bail, ensure};
use bytes::Bytes;

use super::calendar::{EARLIEST, TIMES};
use super::row::{Row, RowKind};
use super::rules::SILENCE_SECONDS;
use super::{decimal, names};
use crate::varint;

pub const STREAM: &str = "readings";

const FORMAT: u8 = 1;
const KIND_BITS: u32 = 4;
const TYPICAL_ROW_BYTES: usize = 8;
const CUT_SHORT: &str = "a record is cut short";

/// Builds one record.
#[derive(Default)]
pub struct RecordWriter {
    names: String,
    rows: Vec<u8>,
    time: i64,
}

impl RecordWriter {
    pub fn with_capacity(name_bytes: usize, rows: usize) -> Self {
        Self {
            names: String::with_capacity(name_bytes),
            rows: Vec::with_capacity(2 * TYPICAL_ROW_BYTES * rows),
            time: 0,
        }
    }

    /// Adds a series that the record does not hold yet. Its rows are in order of time; their offset and load are ignored.
    pub fn push(&mut self, series: &str, rows: &[Row]) {
        self.names.push_str(series);
        varint::put(series.len() as u64, &mut self.rows);
        varint::put(rows.len() as u64, &mut self.rows);
        let mut value = 0;
        for row in rows {
            varint::put(u64::from(row.seconds) << KIND_BITS | row.kind as u64, &mut self.rows);
            encode_difference(&mut self.time, row.time, &mut self.rows);
            encode_difference(&mut value, row.value, &mut self.rows);
        }
    }

    pub fn finish(self, load: u32) -> Bytes {
        let mut record = Vec::with_capacity(16 + self.names.len() + self.rows.len());
        record.push(FORMAT);
        varint::put(load.into(), &mut record);
        varint::put(self.names.len() as u64, &mut record);
        record.extend_from_slice(self.names.as_bytes());
        record.extend_from_slice(&self.rows);
        record.into()
    }
}

/// Reads one record, series by series, without allocating.
pub struct RecordReader<'a> {
    names: &'a str,
    rest: &'a [u8],
    rows: Vec<Row>,
    offset: u64,
    load: u32,
    /// That of the last row read.
    time: i64,
}

impl<'a> RecordReader<'a> {
    pub fn new(record: &'a [u8], offset: u64) -> Result<Self> {
        let [FORMAT, rest @ ..] = record else { bail!("the record at offset {offset} has an unknown format") };
        let mut rest = rest;
        let load = varint::take(&mut rest).context(CUT_SHORT)?.try_into()?;
        let names_bytes = varint::take(&mut rest).context(CUT_SHORT)? as usize;
        let (names, rest) = rest.split_at_checked(names_bytes).context(CUT_SHORT)?;
        ensure!(memchr::memchr(0, names).is_none(), "a record has a name with a NUL");
        Ok(Self { names: str::from_utf8(names)?, rest, rows: Vec::new(), offset, load, time: 0 })
    }

    /// The next series and its rows, of which there is at least one.
    #[inline]
    pub fn next_series(&mut self) -> Result<Option<(&'a str, &[Row])>> {
        if self.rest.is_empty() {
            return Ok(None);
        }
        self.rows.clear();
        let series = self.read_series().map_err(Error::msg)?;
        Ok(Some((series, &self.rows)))
    }

    /// Adds the next series' rows to `self.rows`.
    #[inline(always)]
    fn read_series(&mut self) -> Result<&'a str, &'static str> {
        let mut rest = self.rest;
        let name_bytes = varint::take(&mut rest).ok_or(CUT_SHORT)? as usize;
        let (series, names) = self.names.split_at_checked(name_bytes).ok_or("a record lacks a name")?;
        let count = varint::take(&mut rest).ok_or(CUT_SHORT)?;
        if count == 0 || series.is_empty() {
            return Err("a record has a series without rows or a name");
        }
        let (mut earliest, mut value) = (EARLIEST, 0_i64);
        for _ in 0..count {
            let tag = varint::take(&mut rest).ok_or(CUT_SHORT)?;
            let kind = RowKind::from_number((tag % (1 << KIND_BITS)) as u8).ok_or("a row has an unknown kind")?;
            let time = self.time.wrapping_add(varint::take_signed(&mut rest).ok_or(CUT_SHORT)?);
            value = value.wrapping_add(varint::take_signed(&mut rest).ok_or(CUT_SHORT)?);
            let row =
                Row { time, value, offset: self.offset, load: self.load, seconds: (tag >> KIND_BITS) as u32, kind };
            if !is_possible(&row, earliest) {
                return Err("a record has a row that ingest would refuse");
            }
            self.rows.push(row);
            (self.time, earliest) = (time, time);
        }
        (self.names, self.rest) = (names, rest);
        Ok(series)
    }
}

/// A whole record, for a reader that must take all of it or none.
#[derive(Default)]
pub struct Record<'a> {
    series: Vec<(&'a str, Range<u32>)>,
    rows: Vec<Row>,
    labels: usize,
}

impl<'a> Record<'a> {
    pub fn decode(record: &'a [u8], offset: u64) -> Result<Self> {
        let mut reader = RecordReader::new(record, offset)?;
        let expected = reader.rest.len() / TYPICAL_ROW_BYTES;
        let (mut series, labels) = (Vec::with_capacity(expected), names::count_labels(reader.names));
        reader.rows.reserve(expected);
        while !reader.rest.is_empty() {
            let start = reader.rows.len() as u32;
            series.push((reader.read_series().map_err(Error::msg)?, start..reader.rows.len() as u32));
        }
        Ok(Self { series, rows: reader.rows, labels })
    }

    pub fn series(&self) -> impl ExactSizeIterator<Item = (&'a str, &[Row])> {
        self.series.iter().map(|(name, rows)| (*name, &self.rows[rows.start as usize..rows.end as usize]))
    }

    /// Whether it has series both with and without a label, as only an act's may.
    pub fn is_mixed(&self) -> bool {
        self.labels != 0 && self.labels != self.series.len()
    }

    pub fn rows(&self) -> usize {
        self.rows.len()
    }
}

/// Anyone can append to a stream, and later stages rely on these bounds.
#[inline]
fn is_possible(row: &Row, earliest: i64) -> bool {
    (earliest..TIMES.end).contains(&row.time)
        && (-decimal::MAX..=decimal::MAX).contains(&row.value)
        && i64::from(row.seconds) <= SILENCE_SECONDS
        && !matches!((row.kind, row.seconds), (RowKind::Register, 1..) | (RowKind::Interval, 0))
}

#[inline]
fn encode_difference(last: &mut i64, next: i64, out: &mut Vec<u8>) {
    varint::put_signed(next.wrapping_sub(std::mem::replace(last, next)), out);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_the_first_format_is_written_and_read() {
        let row = |kind, time, value, seconds| Row { time, value, offset: 9, load: 3, seconds, kind };
        let first = [row(RowKind::Register, 10, 5, 0), row(RowKind::Void, 12, -1, 0)];
        let second = [row(RowKind::Interval, 11, 7, 4)];
        let mut writer = RecordWriter::default();
        writer.push("é", &first);
        writer.push("b", &second);
        let record = writer.finish(3);
        assert_eq!(*record, [1, 3, 3, 0xc3, 0xa9, b'b', 2, 2, 0, 20, 10, 4, 4, 11, 1, 1, 65, 1, 14]);

        let mut reader = RecordReader::new(&record, 9).unwrap();
        assert_eq!(reader.next_series().unwrap(), Some(("é", &first[..])));
        assert_eq!(reader.next_series().unwrap(), Some(("b", &second[..])));
        assert_eq!(reader.next_series().unwrap(), None);
        assert!(RecordReader::new(&record[..8], 9).unwrap().next_series().is_err());
    }

    #[test]
    fn a_record_that_ingest_could_not_have_written_does_not_decode() {
        let decodes = |series: &str, rows: &[Row]| {
            let mut writer = RecordWriter::default();
            writer.push(series, rows);
            Record::decode(&writer.finish(0), 0).is_ok()
        };
        let row = Row::default();
        assert!(decodes("m", &[row]) && !decodes("", &[row]) && !decodes("m\0", &[row]));
        assert!(!decodes("m", &[row, Row { time: -1, ..row }]));
        for odd in
            [Row { time: i64::MAX, ..row }, Row { value: i64::MIN, ..row }, Row { kind: RowKind::Interval, ..row }]
        {
            assert!(!decodes("m", &[odd]), "{odd:?}");
        }
    }
}
