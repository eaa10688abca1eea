//! The states of a partition's series, packed into pages, and the way back. No I/O.
//!
//! A put for each reading would cost more than the rest of the pipeline. So a state that merely moved along its tail is
//! not saved: reading the stream again from the last snapshot repeats that. Any other change is saved with the batch that
//! makes it.

use std::sync::Arc;

use foldhash::HashMap;
use tallygrid_proto::v1::series_state::State as Stored;
use tallygrid_proto::v1::{BookedMark, RegisterTail, SeriesState, SeriesStates};

use super::books::{Books, Mark, Series, State};
use crate::metering::record::Record;
use crate::metering::rules::{Point, Tail};

/// A page closes at this size, well within the grid's limit for a value.
const PAGE_BYTES: usize = 512 << 10;
/// The most that a state takes besides its name.
const STATE_BYTES: usize = 50;

/// Pages of what has changed since the last call, or of everything.
pub fn save(books: &mut Books, everything: bool) -> Vec<SeriesStates> {
    let unsaved = books.take_unsaved();
    let offset = books.mark.offset;
    if everything {
        paginate(offset, books.series().iter())
    } else {
        paginate(offset, unsaved.iter().map(|name| (name, &books.series()[name])))
    }
}

fn paginate<'a>(offset: u64, series: impl Iterator<Item = (&'a Arc<str>, &'a Series)>) -> Vec<SeriesStates> {
    let (mut pages, mut states, mut bytes) = (Vec::new(), Vec::new(), 0);
    let mut series = series.peekable();
    while let Some((name, Series { state, rows, .. })) = series.next() {
        states.push(SeriesState { series: name.to_string(), rows: (*rows).into(), state: store(*state) });
        bytes += name.len() + STATE_BYTES;
        if bytes >= PAGE_BYTES || series.peek().is_none() {
            pages.push(SeriesStates { offset, states: std::mem::take(&mut states) });
            bytes = 0;
        }
    }
    pages
}

/// Books being put together again: first every page in order, then every record since the snapshot.
#[derive(Default)]
pub struct Recovery {
    /// Each series, and the offset that its page was saved at.
    series: HashMap<Arc<str>, (Series, u64)>,
}

impl Recovery {
    pub fn add_page(&mut self, page: SeriesStates) {
        for SeriesState { series, rows, state } in page.states {
            self.series.insert(series.into(), (Series::new(load(state), rows as u32), page.offset));
        }
    }

    pub fn add_record(&mut self, record: &Record) {
        for (name, rows) in record.series() {
            if let Some((series, _)) = self.series.get_mut(name).filter(|(_, saved)| *saved <= rows[0].offset) {
                series.rows = series.rows.saturating_add(rows.len() as u32);
                if let State::Current(tail) = &mut series.state {
                    *tail = rows.iter().fold(*tail, Tail::after);
                }
            }
        }
    }

    pub fn finish(self, mark: Mark) -> Books {
        Books::restore(mark, self.series.into_iter().map(|(name, (series, _))| (name, series)).collect())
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
