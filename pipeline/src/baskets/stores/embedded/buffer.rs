//! A basket's newest rows, in memory and already encoded.

use crate::baskets::codec::Encoder;
use crate::baskets::rows::Rows;
use crate::name_table::NameTable;

/// A series starts with room for this many.
const FIRST_ROWS: usize = 9;

#[derive(Default)]
pub struct Buffer(NameTable<Encoder>);

impl Buffer {
    pub fn is_empty(&self) -> bool {
        self.0.places().is_empty()
    }

    pub fn series(&self) -> usize {
        self.0.places().len()
    }

    pub fn add(&mut self, rows: &Rows) {
        let touch = |encoder: &Encoder| encoder.bytes().last().copied().unwrap_or(0);
        self.0.look_up(rows.groups(), touch, |table, series, rows, place| {
            let place = place.unwrap_or_else(|| table.find_or_add(series, || Encoder::for_rows(FIRST_ROWS)));
            let encoder = &mut table[place];
            rows.iter().for_each(|row| encoder.push(row));
        });
    }

    pub fn rows(&self, series: &str) -> &[u8] {
        self.0.find(series).map_or(&[], |place| self.0[place].bytes())
    }

    /// The first `limit` series after `after`, in byte order.
    pub fn sorted(&self, after: &str, limit: usize) -> Vec<(&str, &[u8])> {
        // Most comparisons end at this number, without a look at the name.
        let start = |name: &str| name.bytes().chain([0; 8]).take(8).fold(0, |start, byte| start << 8 | u64::from(byte));
        let all =
            self.0.places().map(|place| (self.0.name(place), self.0[place].bytes())).filter(|(name, _)| *name > after);
        let mut series: Vec<_> = all.map(|(name, rows)| (start(name), name, rows)).collect();
        if series.len() > limit {
            series.select_nth_unstable(limit);
            series.truncate(limit);
        }
        series.sort_unstable();
        series.into_iter().map(|(_, name, rows)| (name, rows)).collect()
    }
}
