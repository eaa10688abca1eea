//! Rows on their way into a basket.

use anyhow::Result;
use tallygrid_proto::v1::{BasketRows, SeriesRows};

use super::codec;
use crate::metering::row::Row;

/// Rows for one basket, grouped by series with no allocation for each. A series may come more than once, but its rows
/// of one instant and record are together, in their order of arrival.
#[derive(Debug, Default, Clone)]
pub struct Rows {
    pub basket: String,
    names: String,
    /// Where each group's name and rows end.
    ends: Vec<(u32, u32)>,
    rows: Vec<Row>,
}

impl Rows {
    pub fn new(basket: &str) -> Self {
        Self { basket: basket.into(), ..Self::default() }
    }

    /// With room for the rows of about this much of the stream.
    pub fn with_room(basket: &str, stream_bytes: usize) -> Self {
        const TYPICAL_SERIES_BYTES: usize = 32;
        let series = stream_bytes / TYPICAL_SERIES_BYTES;
        let (ends, rows) = (Vec::with_capacity(series), Vec::with_capacity(series));
        Self { basket: basket.into(), names: String::with_capacity(stream_bytes), ends, rows }
    }

    #[inline]
    pub fn push(&mut self, series: &str, rows: &[Row]) {
        if !rows.is_empty() {
            self.names.push_str(series);
            rows.iter().for_each(|row| self.rows.push(*row));
            self.ends.push((self.names.len() as u32, self.rows.len() as u32));
        }
    }

    pub fn count(&self) -> usize {
        self.rows.len()
    }

    pub fn groups(&self) -> impl Iterator<Item = (&str, &[Row])> {
        self.ends.iter().scan((0, 0), |starts, &(name_end, rows_end)| {
            let ends = (name_end as usize, rows_end as usize);
            let starts = std::mem::replace(starts, ends);
            Some((&self.names[starts.0..ends.0], &self.rows[starts.1..ends.1]))
        })
    }

    pub fn to_wire(&self) -> BasketRows {
        let group = |(series, rows): (&str, _)| SeriesRows { series: series.into(), rows: codec::encode(rows).into() };
        BasketRows { basket: self.basket.clone(), series: self.groups().map(group).collect() }
    }

    pub fn from_wire(wire: &BasketRows) -> Result<Self> {
        let (mut all, mut rows) = (Self::new(&wire.basket), Vec::new());
        for group in &wire.series {
            rows.clear();
            codec::decode(&group.rows, &mut rows)?;
            all.push(&group.series, &rows);
        }
        Ok(all)
    }
}
