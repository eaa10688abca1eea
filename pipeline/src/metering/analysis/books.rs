//! One partition's series, and what is booked for each. No I/O and no clock.
//!
//! A series is *current* while its [`Tail`] takes its rows. The first row that the tail declines makes it *pending*: its
//! rows are then only counted, until it is derived again from its history and the difference is booked. So any number of
//! late, repeated or doubtful rows cost one derivation.
//!
//! A meter's series without a label and each of its series with one are *relatives*, which the dictionary may
//! [join](crate::metering::rules::join). A new series makes its relatives pending. While two may be joined, their tails
//! take no row, and a row for the one with a label makes both pending.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use foldhash::{HashMap, HashSet};
use tallygrid_proto::v1::{AwaitChangesResponse, EnrichResponse};

use super::rederive::{Rederived, Slice};
use crate::metering::ledger::{Ledger, Route};
use crate::metering::names;
use crate::metering::record::Record;
use crate::metering::row::Row;
use crate::metering::rules::{Step, Tail};
use crate::name_table::NameTable;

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
    pub series: NameTable<Series>,
    pub desk: Desk,
}

/// All that the work on one series touches besides that series.
#[derive(Default)]
pub struct Desk {
    pub ledger: Ledger,
    /// The series whose state has changed in a way that reading the stream again would not repeat.
    pub unsaved: HashSet<u32>,
    /// The place of each pending series, by the change that it is booked under and its name.
    pending: BTreeMap<(u32, String), u32>,
    /// How many of them are booked to each mark.
    pending_marks: BTreeMap<Mark, usize>,
    /// Slices sweep over the names in order, which is how baskets are cheapest to read. The next starts here.
    sweep: String,
    /// The rows that have come for the series of a slice since it was cut.
    arrivals: HashMap<u32, Vec<Row>>,
    arrived_rows: usize,
    /// The series of a slice for which a relative has had rows since it was cut.
    outdated: HashSet<u32>,
    /// Those of all series.
    labels: BTreeSet<String>,
    steps: Vec<Step>,
}

impl Series {
    pub fn new(state: State, rows: u32) -> Self {
        Self { state, rows, route: None }
    }
}

impl Books {
    pub fn restore(mark: Mark, mut series: NameTable<Series>) -> Self {
        let mut desk = Desk::default();
        for place in series.places() {
            desk.note_label(series.name(place));
            if let State::Pending(booked) = series[place].state {
                desk.suspend(&mut series, place, booked);
            }
        }
        desk.unsaved.clear();
        Self { mark, series, desk }
    }

    /// Every series is booked at least this far.
    pub fn booked(&self) -> Mark {
        self.desk.pending_marks.keys().next().copied().unwrap_or(self.mark)
    }

    pub fn pending(&self) -> usize {
        self.desk.pending.len()
    }

    pub fn arrived_rows(&self) -> usize {
        self.desk.arrived_rows
    }

    /// Takes the next record. Its strangers must be [admitted](Self::admit) before anything else is done.
    pub fn take<'a>(&mut self, record: &'a Record) -> Strangers<'a> {
        self.mark.offset += 1;
        if record.is_mixed() {
            // None of its rows may be booked before it is known whether a relative is new.
            return record.series().collect();
        }
        let mut strangers = Vec::new();
        let touch = |series: &Series| series.rows as u8 ^ u8::from(matches!(series.state, State::Pending(_)));
        self.series.look_up(record.series(), touch, |series, name, rows, place| {
            if !place.is_some_and(|place| self.desk.take(series, place, rows, self.mark.change)) {
                strangers.push((name, rows));
            }
        });
        strangers
    }

    pub fn admit(&mut self, strangers: Strangers, enriched: &EnrichResponse) -> Result<()> {
        let mut admitted = Vec::with_capacity(strangers.len());
        for ((name, rows), route) in strangers.into_iter().zip(self.desk.ledger.routes(enriched)?) {
            let place = self.series.find_or_add(name, || Series::new(State::Current(Tail::Empty), 0));
            self.series[place].route = Some(route);
            if self.series[place].rows == 0 {
                self.desk.introduce(&mut self.series, place, Mark { offset: rows[0].offset, ..self.mark });
            }
            admitted.push((place, rows));
        }
        for (place, rows) in admitted {
            self.desk.take(&mut self.series, place, rows, self.mark.change);
        }
        Ok(())
    }

    /// Moves on to a later dictionary. No slice may be out.
    pub fn change(&mut self, changes: &AwaitChangesResponse) {
        let meters: HashSet<&str> = changes.meters.iter().map(String::as_str).collect();
        for place in self.series.places() {
            let is_affected = changes.all_meters || meters.contains(names::split_series(self.series.name(place)).0);
            if is_affected && matches!(self.series[place].state, State::Current(_)) {
                self.desk.suspend(&mut self.series, place, self.mark);
            }
        }
        self.mark.change = changes.change;
    }

    /// The next pending series to derive again. Only one slice may be out at a time.
    pub fn cut_slice(&mut self) -> Slice {
        let old_change = self.booked().change;
        let mut slice = Slice { old_change, mark: self.mark, series: Vec::new(), relatives: Vec::new(), rows: 0 };
        let (first, from, end) =
            ((old_change, String::new()), (old_change, self.desk.sweep.clone()), (old_change + 1, String::new()));
        for ((_, name), &place) in self.desk.pending.range(&from..&end).chain(self.desk.pending.range(&first..&from)) {
            if slice.series.len() >= SLICE_SERIES || slice.rows >= SLICE_ROWS {
                self.desk.sweep = name.clone();
                break;
            }
            if let Series { state: State::Pending(booked), rows, .. } = self.series[place] {
                slice.series.push((name.clone(), booked.offset));
                slice.rows += u64::from(rows);
                self.desk.arrivals.insert(place, Vec::new());
            }
        }
        let arrivals = &self.desk.arrivals;
        let relatives = arrivals.keys().flat_map(|place| self.desk.relatives(&self.series, *place));
        for place in relatives.filter(|place| !arrivals.contains_key(place)).collect::<BTreeSet<_>>() {
            slice.relatives.push(self.series.name(place).into());
            slice.rows += u64::from(self.series[place].rows);
        }
        slice
    }

    /// Leaves the series of the slice that is out pending.
    pub fn abandon_slice(&mut self) {
        self.desk.arrivals.clear();
        self.desk.outdated.clear();
        self.desk.arrived_rows = 0;
    }

    /// Books what the slice that is out turned out to need, and then the rows that came meanwhile.
    pub fn finish_slice(&mut self, slice: Slice, rederived: Rederived) -> Result<()> {
        let desk = &mut self.desk;
        let routes = desk.ledger.routes(&rederived.old)?.into_iter().zip(desk.ledger.routes(&rederived.new)?);
        for (((name, offset), difference), (old, new)) in slice.series.into_iter().zip(rederived.series).zip(routes) {
            let place = desk.pending.remove(&(slice.old_change, name)).context("a series of a slice is not pending")?;
            desk.pending_marks.entry(Mark { change: slice.old_change, offset }).and_modify(|count| *count -= 1);
            desk.ledger.unbook(old, &difference.removed);
            desk.ledger.book(new, &difference.added);
            self.series[place] =
                Series { state: State::Current(difference.tail), rows: difference.rows, route: Some(new) };
            desk.unsaved.insert(place);
            if desk.outdated.remove(&place) {
                desk.suspend(&mut self.series, place, slice.mark);
            }
            for rows in desk.arrivals.remove(&place).unwrap_or_default().chunk_by(|a, b| a.offset == b.offset) {
                desk.add(&mut self.series, place, rows, self.mark.change);
            }
        }
        desk.pending_marks.retain(|_, count| *count > 0);
        desk.arrived_rows = 0;
        Ok(())
    }
}

impl Desk {
    /// As [`Desk::add`], for rows that have just come.
    #[inline]
    fn take(&mut self, table: &mut NameTable<Series>, place: u32, rows: &[Row], change: u32) -> bool {
        let is_known = self.add(table, place, rows, change);
        if !self.labels.is_empty()
            && let State::Pending(_) = table[place].state
            && let Some(unlabelled) = unlabelled_relative(table, place)
            && matches!(table[unlabelled].state, State::Current(Tail::Doubtful) | State::Pending(_))
        {
            self.outdate(table, unlabelled, Mark { change, offset: rows[0].offset });
        }
        is_known
    }

    /// Takes all of a series' rows in one record, or returns false if it is a stranger.
    #[inline]
    fn add(&mut self, table: &mut NameTable<Series>, place: u32, rows: &[Row], change: u32) -> bool {
        let series = &mut table[place];
        match (&mut series.state, series.route) {
            (State::Current(_), None) => return false,
            (State::Current(tail), Some(route)) => {
                self.steps.clear();
                match tail.extended(rows, self.ledger.behaviour(route), &mut self.steps) {
                    Some(extended) => {
                        *tail = extended;
                        self.ledger.book(route, &self.steps);
                    }
                    None => self.suspend(table, place, Mark { change, offset: rows[0].offset }),
                }
            }
            (State::Pending(_), _) => {
                if let Some(arrivals) = self.arrivals.get_mut(&place) {
                    arrivals.extend_from_slice(rows);
                    self.arrived_rows += rows.len();
                }
            }
        }
        table[place].rows = table[place].rows.saturating_add(rows.len() as u32);
        true
    }

    /// Notes a series whose first rows come after a mark.
    fn introduce(&mut self, table: &mut NameTable<Series>, place: u32, mark: Mark) {
        self.unsaved.insert(place);
        self.note_label(table.name(place));
        for relative in self.relatives(table, place) {
            self.outdate(table, relative, mark);
            self.outdate(table, place, mark);
        }
    }

    fn note_label(&mut self, series: &str) {
        let (_, label) = names::split_series(series);
        if !label.is_empty() && !self.labels.contains(label) {
            self.labels.insert(label.into());
        }
    }

    fn relatives(&self, table: &NameTable<Series>, place: u32) -> Vec<u32> {
        match names::split_series(table.name(place)) {
            (meter, "") => self.labels.iter().filter_map(|label| table.find(&names::series(meter, label))).collect(),
            _ => unlabelled_relative(table, place).into_iter().collect(),
        }
    }

    /// Has a series derived again, for what comes after a mark. If it is current, it must be booked to there.
    fn outdate(&mut self, table: &mut NameTable<Series>, place: u32, mark: Mark) {
        match table[place].state {
            State::Current(_) => self.suspend(table, place, mark),
            State::Pending(_) => self.outdated.extend(self.arrivals.contains_key(&place).then_some(place)),
        }
    }

    #[cold]
    fn suspend(&mut self, table: &mut NameTable<Series>, place: u32, booked: Mark) {
        table[place].state = State::Pending(booked);
        self.pending.insert((booked.change, table.name(place).into()), place);
        *self.pending_marks.entry(booked).or_default() += 1;
        self.unsaved.insert(place);
    }
}

fn unlabelled_relative(table: &NameTable<Series>, place: u32) -> Option<u32> {
    let (meter, label) = names::split_series(table.name(place));
    if label.is_empty() { None } else { table.find(meter) }
}
