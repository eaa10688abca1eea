//! A basket's newest rows, in memory and already encoded.

use foldhash::HashMap;

use crate::baskets::codec::Encoder;
use crate::baskets::rows::Rows;

#[derive(Default)]
pub struct Buffer {
    series: HashMap<Box<str>, Encoder>,
}

impl Buffer {
    pub fn is_empty(&self) -> bool {
        self.series.is_empty()
    }

    pub fn add(&mut self, rows: &Rows) {
        for (series, rows) in rows.groups() {
            let encoder = match self.series.get_mut(series) {
                Some(encoder) => encoder,
                None => self.series.entry(series.into()).or_default(),
            };
            for row in rows {
                encoder.push(row);
            }
        }
    }

    pub fn rows(&self, series: &str) -> &[u8] {
        self.series.get(series).map_or(&[], Encoder::bytes)
    }

    /// The first `limit` series after `after`, in byte order.
    pub fn sorted(&self, after: &str, limit: usize) -> Vec<(&str, &[u8])> {
        let all = self.series.iter().map(|(series, rows)| (&**series, rows.bytes()));
        let mut series: Vec<_> = all.filter(|(series, _)| *series > after).collect();
        if series.len() > limit {
            series.select_nth_unstable_by_key(limit, |(series, _)| *series);
            series.truncate(limit);
        }
        series.sort_unstable_by_key(|(series, _)| *series);
        series
    }
}
