//! A basket as a SQL table: what the stores that keep one have in common.

use anyhow::{Context, Result};
use tallygrid_proto::v1::ReadBasketResponse;

use super::Page;
use crate::baskets::codec;
use crate::baskets::rows::Rows;
use crate::metering::names::{series, split_series};
use crate::metering::row::{Row, RowKind};

/// One page of a scan takes about this many rows from the database.
pub const SCAN_ROWS: usize = 100_000;
/// Large, since the database has done the work for all that a full page leaves out.
const PAGE_BYTES: usize = 16 << 20;

/// A line of a table. Its key is its meter, quantity, time, offset and ordinal.
pub struct Line<'a> {
    pub meter: &'a str,
    pub quantity: &'a str,
    pub row: Row,
    /// Counts the rows of one series, instant and record, in their order of arrival.
    pub ordinal: u32,
}

pub fn lines(rows: &Rows) -> impl Iterator<Item = Line<'_>> {
    rows.groups().flat_map(|(series, rows)| {
        let (meter, quantity) = split_series(series);
        let instants = rows.chunk_by(|a, b| (a.time, a.offset) == (b.time, b.offset));
        instants
            .flat_map(move |rows| (0..).zip(rows).map(move |(ordinal, &row)| Line { meter, quantity, row, ordinal }))
    })
}

pub fn kind(name: &str) -> Result<RowKind> {
    let mut kinds = (0..).map_while(RowKind::from_number);
    kinds.find(|kind| kind.name() == name).with_context(|| format!("a stored row has the unknown kind `{name}`"))
}

/// Gathers lines, in the order of their key, into a page.
#[derive(Default)]
pub struct Gather {
    page: Page<PAGE_BYTES>,
    meter: String,
    quantity: String,
    rows: Vec<Row>,
}

impl Gather {
    /// Returns false, and leaves the line out, once the page is full.
    pub fn push(&mut self, meter: &str, quantity: &str, row: Row) -> bool {
        if meter != self.meter || quantity != self.quantity {
            self.close_series();
            if self.page.is_full() {
                return false;
            }
            meter.clone_into(&mut self.meter);
            quantity.clone_into(&mut self.quantity);
        }
        self.rows.push(row);
        true
    }

    pub fn finish(mut self, cut: bool) -> ReadBasketResponse {
        self.close_series();
        self.page.finish(cut)
    }

    fn close_series(&mut self) {
        self.page.push(series(&self.meter, &self.quantity).into(), codec::encode(&self.rows));
        self.rows.clear();
    }
}
