//! The states of a partition's series, packed into pages, and the way back. No I/O.
//!
//! A put for each reading would cost more than the rest of the pipeline. So a state that merely moved along its tail is
//! not saved: reading the stream again from the last snapshot repeats that. Any other change is saved with the batch that
//! makes it.

use std::ops::Range;

use tallygrid_proto::v1::series_state::State as Stored;
use tallygrid_proto::v1::{BookedMark, RegisterTail, SeriesState, SeriesStates};

use super::books::{Books, Mark, Series, State};
use crate::metering::record::Record;
use crate::metering::rules::{Point, Tail};
use crate::name_table::NameTable;

/// A page closes at this size, well within the grid's limit for a value.
const PAGE_BYTES: usize = 512 << 10;
/// The most that a state takes besides its name.
const STATE_BYTES: usize = 50;

/// Pages of what has changed since the last call, and of the series at some places.
pub fn save(books: &mut Books, places: Range<u32>) -> Vec<SeriesStates> {
    let mut changed =
        Vec::from_iter(std::mem::take(&mut books.desk.unsaved).into_iter().filter(|place| !places.contains(place)));
    changed.sort_unstable();
    paginate(books, changed.into_iter().chain(places))
}

fn paginate(books: &Books, places: impl Iterator<Item = u32>) -> Vec<SeriesStates> {
    let (mut pages, mut states, mut bytes) = (Vec::new(), Vec::new(), 0);
    let (mut places, offset) = (places.peekable(), books.mark.offset);
    while let Some(place) = places.next() {
        let (name, Series { state, rows, .. }) = (books.series.name(place), &books.series[place]);
        states.push(SeriesState { series: name.into(), rows: (*rows).into(), state: store(*state) });
        bytes += name.len() + STATE_BYTES;
        if bytes >= PAGE_BYTES || places.peek().is_none() {
            pages.push(SeriesStates { offset, states: std::mem::take(&mut states) });
            bytes = 0;
        }
    }
    pages
}

/// Books being put together again: first every page in order, then every record since the snapshot.
#[derive(Default)]
pub struct Recovery {
    series: NameTable<Series>,
    /// For each series, the offset that its page was saved at.
    saved: Vec<u64>,
}

impl Recovery {
    pub fn add_page(&mut self, page: SeriesStates) {
        for SeriesState { series, rows, state } in page.states {
            let saved = || Series::new(load(state), rows as u32);
            let place = self.series.find_or_add(&series, saved);
            self.series[place] = saved();
            self.saved.resize(self.series.places().len(), 0);
            self.saved[place as usize] = page.offset;
        }
    }

    pub fn add_record(&mut self, record: &Record) {
        for (name, rows) in record.series() {
            if let Some(place) = self.series.find(name).filter(|place| self.saved[*place as usize] <= rows[0].offset) {
                let series = &mut self.series[place];
                series.rows = series.rows.saturating_add(rows.len() as u32);
                if let State::Current(tail) = &mut series.state {
                    *tail = rows.iter().fold(*tail, Tail::after);
                }
            }
        }
    }

    pub fn finish(self, mark: Mark) -> Books {
        Books::restore(mark, self.series)
    }
}

fn store(state: State) -> Option<Stored> {
    match state {
        State::Current(Tail::Register { last: Point { time, value }, ceiling }) => {
            Some(Stored::Register(RegisterTail { time, value, ceiling: (ceiling < i64::MAX).then_some(ceiling) }))
        }
        State::Current(Tail::Interval { end }) => Some(Stored::IntervalEnd(end)),
        State::Current(Tail::Empty | Tail::Doubtful) => None,
        State::Pending(Mark { change, offset }) => Some(Stored::Pending(BookedMark { change, offset })),
    }
}

fn load(stored: Option<Stored>) -> State {
    match stored {
        Some(Stored::Register(RegisterTail { time, value, ceiling })) => {
            State::Current(Tail::Register { last: Point { time, value }, ceiling: ceiling.unwrap_or(i64::MAX) })
        }
        Some(Stored::IntervalEnd(end)) => State::Current(Tail::Interval { end }),
        Some(Stored::Pending(BookedMark { change, offset })) => State::Pending(Mark { change, offset }),
        None => State::Current(Tail::Doubtful),
    }
}
