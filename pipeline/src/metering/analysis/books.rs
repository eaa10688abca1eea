//! One partition's series, and what is booked for each. No I/O and no clock.
//!
//! A series is *current* while its [`Tail`] takes its rows. The first row that the tail declines makes it *pending*: its
//! rows are then only counted, until it is derived again from its history and the difference is booked. So any number of
//! late, repeated or doubtful rows cost one derivation.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use tallygrid_proto::v1::{AwaitChangesResponse, EnrichResponse};

use super::rederive::{Rederived, Slice};
use crate::metering::ledger::{Ledger, Route};
use crate::metering::names;
use crate::metering::record::Record;
use crate::metering::row::Row;
use crate::metering::rules::{Step, Tail};

/// A slice closes at either of these.
const SLICE_SERIES: usize = 4096;
const SLICE_ROWS: u64 = 250_000;

/// A point in a partition's life: the records before `offset`, placed as of `change`. Both only grow.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    pub change: u32,
    pub offset: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Current(Tail),
    /// Booked this far.
    Pending(Mark),
}

pub struct Series {
    pub state: State,
    /// How long its history is.
    pub rows: u32,
    /// Not known until enrichment has been asked.
    route: Option<Route>,
}

/// The series of a record that enrichment must place before they can be booked.
pub type Strangers<'a> = Vec<(&'a str, &'a [Row])>;

#[derive(Default)]
pub struct Books {
    /// Where every current series is booked to.
    pub mark: Mark,
    pub ledger: Ledger,
    series: HashMap<Arc<str>, Series>,
    /// The longest waiting first.
    pending: BTreeSet<(Mark, Arc<str>)>,
    /// The rows that have come for the series of a slice since it was cut.
    arrivals: HashMap<Arc<str>, Vec<Row>>,
    arrived_rows: usize,
    /// The series whose state has changed in a way that reading the stream again would not repeat.
    unsaved: HashSet<Arc<str>>,
    steps: Vec<Step>,
}

impl Series {
    pub fn new(state: State, rows: u32) -> Self {
        Self { state, rows, route: None }
    }
}

impl Books {
    pub fn restore(mark: Mark, series: HashMap<Arc<str>, Series>) -> Self {
        let pending = series.iter().filter_map(|(name, series)| match series.state {
            State::Pending(mark) => Some((mark, name.clone())),
            State::Current(_) => None,
        });
        Self { mark, pending: pending.collect(), series, ..Self::default() }
    }

    /// Every series is booked at least this far.
    pub fn booked(&self) -> Mark {
        self.pending.first().map_or(self.mark, |(mark, _)| *mark)
    }

    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    pub fn arrived_rows(&self) -> usize {
        self.arrived_rows
    }

    pub fn series(&self) -> &HashMap<Arc<str>, Series> {
        &self.series
    }

    pub fn take_unsaved(&mut self) -> HashSet<Arc<str>> {
        std::mem::take(&mut self.unsaved)
    }

    /// Takes the next record. Its strangers must be [admitted](Self::admit) before anything else is done.
    pub fn take<'a>(&mut self, record: &'a Record) -> Strangers<'a> {
        self.mark.offset += 1;
        record.series().filter(|(name, rows)| !self.add(name, rows)).collect()
    }

    pub fn admit(&mut self, strangers: Strangers, enriched: &EnrichResponse) -> Result<()> {
        for ((name, rows), route) in strangers.into_iter().zip(self.ledger.routes(enriched)?) {
            let series = self.series.entry(name.into()).or_insert(Series::new(State::Current(Tail::Empty), 0));
            series.route = Some(route);
            if series.rows == 0 {
                self.unsaved.insert(self.name(name));
            }
            self.add(name, rows);
        }
        Ok(())
    }

    /// Moves on to a later dictionary. No slice may be out.
    pub fn change(&mut self, changes: &AwaitChangesResponse) {
        let meters: HashSet<&str> = changes.meters.iter().map(String::as_str).collect();
        let affected = |name: &&Arc<str>| changes.all_meters || meters.contains(names::split_series(name).0);
        for name in self.series.keys().filter(affected).cloned().collect::<Vec<_>>() {
            if matches!(self.series[&name].state, State::Current(_)) {
                self.suspend(&name, self.mark);
            }
        }
        self.mark.change = changes.change;
    }

    /// The series that have been pending longest. Only one slice may be out at a time.
    pub fn cut_slice(&mut self) -> Slice {
        let mut slice = Slice { old_change: self.booked().change, mark: self.mark, series: Vec::new(), rows: 0 };
        for (mark, name) in self.pending.iter().take_while(|(mark, _)| mark.change == slice.old_change) {
            slice.series.push((name.clone(), mark.offset));
            slice.rows += u64::from(self.series[name].rows);
            self.arrivals.insert(name.clone(), Vec::new());
            if slice.series.len() >= SLICE_SERIES || slice.rows >= SLICE_ROWS {
                break;
            }
        }
        slice
    }

    /// Leaves the series of the slice that is out pending.
    pub fn abandon_slice(&mut self) {
        self.arrivals.clear();
        self.arrived_rows = 0;
    }

    /// Books what the slice that is out turned out to need, and then the rows that came meanwhile.
    pub fn finish_slice(&mut self, slice: Slice, rederived: Rederived) -> Result<()> {
        let routes = self.ledger.routes(&rederived.old)?.into_iter().zip(self.ledger.routes(&rederived.new)?);
        for (((name, offset), difference), (old, new)) in slice.series.into_iter().zip(rederived.series).zip(routes) {
            self.ledger.unbook(old, &difference.removed);
            self.ledger.book(new, &difference.added);
            self.pending.remove(&(Mark { change: slice.old_change, offset }, name.clone()));
            let series = Series { state: State::Current(difference.tail), rows: difference.rows, route: Some(new) };
            self.series.insert(name.clone(), series);
            for rows in self.arrivals.remove(&name).unwrap_or_default().chunk_by(|a, b| a.offset == b.offset) {
                self.add(&name, rows);
            }
            self.unsaved.insert(name);
        }
        self.arrived_rows = 0;
        Ok(())
    }

    /// Takes all of a series' rows in one record, or returns false if it is a stranger.
    #[inline]
    fn add(&mut self, name: &str, rows: &[Row]) -> bool {
        let Some(series) = self.series.get_mut(name) else { return false };
        let mut declined = false;
        match (&mut series.state, series.route) {
            (State::Current(_), None) => return false,
            (State::Current(tail), Some(route)) => {
                self.steps.clear();
                match tail.extended(rows, self.ledger.behaviour(route), &mut self.steps) {
                    Some(extended) => {
                        *tail = extended;
                        self.ledger.book(route, &self.steps);
                    }
                    None => declined = true,
                }
            }
            (State::Pending(_), _) => {
                if let Some(arrivals) = self.arrivals.get_mut(name) {
                    arrivals.extend_from_slice(rows);
                    self.arrived_rows += rows.len();
                }
            }
        }
        series.rows = series.rows.saturating_add(rows.len() as u32);
        if declined {
            self.suspend(name, Mark { offset: rows[0].offset, ..self.mark });
        }
        true
    }

    #[cold]
    fn suspend(&mut self, name: &str, booked: Mark) {
        let name = self.name(name);
        self.series.entry(name.clone()).and_modify(|series| series.state = State::Pending(booked));
        self.pending.insert((booked, name.clone()));
        self.unsaved.insert(name);
    }

    /// The shared copy of a series' name.
    fn name(&self, name: &str) -> Arc<str> {
        self.series.get_key_value(name).map_or_else(|| name.into(), |(shared, _)| shared.clone())
    }
}
