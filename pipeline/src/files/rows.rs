//! Turns a row into its readings.

use foldhash::HashMap;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::columns::{Columns, cell, joined, meter_id};
use super::interval::Length;
use super::names::{self, shown, tidy};
use super::options::{Interval, ReadingOptions, Stamp};
use super::spelling::Spelling;
use super::split::Row;
use super::time::Written;
use super::zone::{Clock, NO_ZONE, RepeatedHours, Shown, Stamped};
use crate::metering::calendar::{DAY, EARLIEST};
use crate::metering::catalog::QUANTITIES;
use crate::metering::names::{QUANTITY_BYTES, check_label, hash_meter};

pub struct Reading<'a> {
    pub line: u64,
    pub meter: &'a str,
    pub quantity: &'a str,
    /// Unix seconds. For an interval, its end.
    pub time: i64,
    /// The length of an interval; 0 for a register.
    pub seconds: u32,
    pub millionths: i64,
    pub(super) meter_hash: u64,
    /// Counts the file's quantities from 0.
    pub(super) quantity_number: usize,
}

impl Reading<'_> {
    /// Tells the file's series apart.
    pub(super) fn series(&self) -> u64 {
        self.meter_hash.wrapping_add(self.quantity_number as u64)
    }
}

pub enum Event<'a> {
    Reading(&'a Reading<'a>),
    /// A row without a value, which is a missing reading.
    Empty,
    /// A line, and why it cannot be loaded.
    Refused(u64, String),
    /// More text is about to be read, of which so many bytes have been. A silent pipe gives one now and then.
    Pause(u64),
}

pub struct RowReader {
    pub columns: Columns,
    pub spelling: Spelling,
    /// `None` for registers, for rows that give their end, and until it has been detected.
    pub length: Option<Length>,
    pub repeated_hours: RepeatedHours,
    pub saw_local_time: bool,
    pub clock: Option<Clock>,
    stamp: Option<Stamp>,
    latest: i64,
    first_line: Option<u64>,
    quantities: Quantities,
    time_text: Vec<u8>,
}

impl RowReader {
    pub fn new(columns: Columns, options: &ReadingOptions) -> Self {
        let given = options.quantity.as_deref().map(|label| tidy(label).into_owned());
        Self {
            spelling: Spelling::new(options.text.time_format.as_ref(), options.text.decimal),
            length: if let Some(Interval::Given(length)) = options.interval { Some(length) } else { None },
            repeated_hours: RepeatedHours::default(),
            saw_local_time: false,
            clock: options.text.timezone.clone().map(Clock::new),
            stamp: options.stamp,
            latest: 0,
            first_line: None,
            quantities: Quantities { given, stored: options.stored_quantities.clone(), ..Quantities::default() },
            time_text: Vec::new(),
            columns,
        }
    }

    pub fn set_now(&mut self, now: Timestamp) {
        self.latest = now.as_second() + DAY;
    }

    pub fn quantities(&self) -> &[String] {
        &self.quantities.labels
    }

    /// Shows a row's time and values to the spelling.
    pub fn learn(&mut self, line: u64, row: Row) {
        if let Ok(text) = joined(row, &self.columns.time, &mut self.time_text) {
            _ = self.spelling.time(line, text);
        }
        for text in self.columns.values.iter().filter_map(|(column, _)| row.get(*column)) {
            _ = self.spelling.number(line, text);
        }
    }

    /// Gives an event for each value column, or one for a row whose time cannot be read.
    pub fn read(&mut self, line: u64, row: Row, id: &mut String, emit: &mut impl FnMut(Event)) {
        if *self.first_line.get_or_insert(line) == line && self.is_row_of_units(row) {
            return;
        }
        let times = self.written(line, row, false).and_then(|time| {
            Ok((time, if self.columns.end.is_empty() { None } else { Some(self.written(line, row, true)?) }))
        });
        let (time, end) = match times {
            Ok(times) => times,
            Err(cause) => return emit(Event::Refused(line, cause)),
        };
        for at in 0..self.columns.values.len() {
            if let Err(cause) = self.read_value(line, row, at, (time, end), id, emit) {
                emit(Event::Refused(line, cause));
            }
        }
    }

    /// Some exports put a row of units below the header. It has no meter, no time and no number.
    fn is_row_of_units(&self, row: Row) -> bool {
        let cells = |columns: &[usize]| columns.iter().filter_map(|&column| row.get(column)).collect::<Vec<_>>();
        let values = cells(&self.columns.values.iter().map(|&(column, _)| column).collect::<Vec<_>>());
        cells(&self.columns.meter).iter().all(|cell| matches!(cell, [] | [b'-']))
            && !cells(&self.columns.time).concat().iter().any(u8::is_ascii_digit)
            && values.iter().all(|cell| matches!(cell.first(), None | Some(b'A'..=b'z' | b'(')))
    }

    fn written(&mut self, line: u64, row: Row, of_end: bool) -> Result<Stamped, String> {
        let text = joined(row, if of_end { &self.columns.end } else { &self.columns.time }, &mut self.time_text)?;
        let written = self.spelling.time(line, text)?;
        let is_local = matches!(written, Written::Local(_));
        self.saw_local_time |= is_local;
        let mut first_pass_end = None;
        let shown_at = match (written, &mut self.clock) {
            (Written::Instant(instant), _) => Shown::Once(instant),
            (Written::Local(local), Some(clock)) => match clock.instants(local) {
                // An interval can end at the very moment at which the clocks jump.
                Shown::Never(instant) if (of_end || self.stamp == Some(Stamp::End)) && clock.jumps_at(local) => {
                    Shown::Once(instant)
                }
                Shown::Once(instant) if self.stamp == Some(Stamp::End) => {
                    first_pass_end = clock.first_pass_end(local);
                    Shown::Once(instant)
                }
                shown_at => shown_at,
            },
            (Written::Local(_), None) => return Err(format!("the time {} {NO_ZONE}", shown(text))),
        };
        let (earlier, later) = match shown_at {
            Shown::Once(instant) => (first_pass_end.unwrap_or(instant), instant),
            Shown::Twice(earlier, later) => (earlier, later),
            Shown::Never(_) => return Err(format!("the time {} is no such time: the clocks skip it", shown(text))),
        };
        match earlier {
            ..EARLIEST => Err(format!("the time {} is before 1900", shown(text))),
            _ if earlier > self.latest => Err(format!("the time {} is over a day in the future", shown(text))),
            _ => Ok(Stamped { earlier, later, is_local, closes_hour: first_pass_end.is_some() }),
        }
    }

    fn read_value(
        &mut self,
        line: u64,
        row: Row,
        at: usize,
        (stamped, end): (Stamped, Option<Stamped>),
        id: &mut String,
        emit: &mut impl FnMut(Event),
    ) -> Result<(), String> {
        let (column, name) = &self.columns.values[at];
        let meter = meter_id(row, (self.columns.fixed_meter.as_deref(), &self.columns.meter, name.as_deref()), id)?;
        let quantity_number = self.quantities.number(row, &self.columns, at)?;
        let quantity = &self.quantities.labels[quantity_number];
        let meter_hash = hash_meter(&meter);
        let time = stamped.earlier;
        let mut reading =
            Reading { line, meter: &meter, quantity, time, seconds: 0, millionths: 0, meter_hash, quantity_number };

        let text = cell(row, *column)?;
        let value = (!text.is_empty()).then(|| self.spelling.number(line, text));
        // A row without a good value still takes its turn in the repeated hour.
        if stamped.earlier != stamped.later {
            let value = value.clone().and_then(Result::ok);
            reading.time = self.repeated_hours.choose(reading.series(), stamped, value);
        }
        let Some(value) = value else {
            emit(Event::Empty);
            return Ok(());
        };
        reading.millionths = value?;

        let other_end = match (end, self.length) {
            (Some(end), _) => Some(if end.earlier > reading.time { end.earlier } else { end.later }),
            (None, Some(length)) => {
                let zone = self.clock.as_ref().map_or(&UTC, |clock| &clock.zone);
                let sign = if self.stamp == Some(Stamp::End) { -1 } else { 1 };
                Some(length.from(reading.time, sign, zone, stamped.is_local).ok_or("the interval is out of range")?)
            }
            (None, None) => None,
        };
        if let Some(other) = other_end {
            let (start, end) =
                if self.stamp == Some(Stamp::End) { (other, reading.time) } else { (reading.time, other) };
            let seconds = u32::try_from(end - start).ok().filter(|&seconds| seconds > 0);
            (reading.time, reading.seconds) = (end, seconds.ok_or("the interval does not end after it starts")?);
        }
        emit(Event::Reading(&reading));
        Ok(())
    }
}

static UTC: TimeZone = TimeZone::UTC;

#[derive(Default)]
struct Quantities {
    given: Option<String>,
    /// Their spelling wins, so that files which differ in case continue one series.
    stored: Vec<String>,
    labels: Vec<String>,
    /// For each value column, the number that goes with the text of the quantity columns.
    numbers: Vec<HashMap<Vec<u8>, usize>>,
    text: Vec<u8>,
}

impl Quantities {
    fn number(&mut self, row: Row, columns: &Columns, value: usize) -> Result<usize, String> {
        if columns.quantity.is_empty() && columns.values.len() == 1 && !self.labels.is_empty() {
            return Ok(0);
        }
        self.numbers.resize_with(columns.values.len(), HashMap::default);
        let text = joined(row, &columns.quantity, &mut self.text)?;
        if let Some(&number) = self.numbers[value].get(text) {
            return Ok(number);
        }
        let named = names::quantity(text)?;
        let parts = [self.given.as_deref(), columns.values[value].1.as_deref(), Some(&*named)];
        let label = parts.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" ");
        check_label("quantity", &label, QUANTITY_BYTES)?;
        if self.numbers[value].len() == QUANTITIES {
            return Err(format!("the file names over {QUANTITIES} quantities: give --quantity"));
        }
        let number = self.labels.iter().position(|known| known.eq_ignore_ascii_case(&label)).unwrap_or_else(|| {
            self.labels
                .push(self.stored.iter().find(|known| known.eq_ignore_ascii_case(&label)).cloned().unwrap_or(label));
            self.labels.len() - 1
        });
        self.numbers[value].insert(text.into(), number);
        Ok(number)
    }
}
