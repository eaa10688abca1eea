//! Finds the separator and the header among the first lines of CSV, below any title rows.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::names::header_key;
use super::split::Cells;
use super::time::TimeReader;

/// The header is looked for among this many rows.
pub const HEAD_ROWS: usize = 200;
/// The earlier wins a tie: commas also turn up in numbers.
const SEPARATORS: [u8; 4] = *b"\t;|,";

pub struct Header {
    pub separator: u8,
    /// For a file without a header, as many empty names as it has columns.
    pub names: Vec<String>,
    /// The lines before the first row of data.
    pub lines: u64,
}

struct HeadRow {
    cells: Vec<String>,
    /// The lines of the file before this row, and up to its end.
    lines: (u64, u64),
}

impl HeadRow {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    /// For each cell, whether it starts with a digit.
    fn numeric(&self) -> impl Iterator<Item = bool> {
        self.cells.iter().map(|cell| cell.starts_with(|first: char| first.is_ascii_digit()))
    }

    fn header(&self, separator: u8) -> Header {
        let width = self.cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
        Header { separator, names: self.cells[..width].to_vec(), lines: self.lines.1 }
    }
}

/// The fullest row that has, for each of the `wanted` columns, one of the names that it may go by.
pub fn by_names(head: &[u8], last: bool, wanted: &[Vec<String>]) -> Option<Header> {
    let names_all = |row: &HeadRow| {
        let keys: Vec<String> = row.cells.iter().map(|cell| header_key(cell)).collect();
        !wanted.is_empty() && wanted.iter().all(|names| names.iter().any(|name| keys.contains(&header_key(name))))
    };
    let rows = SEPARATORS.iter().flat_map(|&separator| rows(head, last, separator).map(move |row| (separator, row)));
    let best = rows.filter(|(_, row)| names_all(row)).min_by_key(|(_, row)| Reverse(row.filled()));
    best.map(|(separator, row)| row.header(separator))
}

/// The first row that is as full as rows usually are, under the separator that gives most rows the same width.
pub fn by_shape(head: &[u8], last: bool) -> Option<Header> {
    let usual_width = |separator| {
        let mut rows_by_width = BTreeMap::new();
        for row in rows(head, last, separator) {
            *rows_by_width.entry(row.filled()).or_insert(0) += usize::from(row.filled() > 1);
        }
        rows_by_width.into_iter().max_by_key(|&(_, rows)| rows).map(|(width, rows)| (separator, width, rows))
    };
    let (separator, width, _) =
        SEPARATORS.into_iter().filter_map(usual_width).min_by_key(|&(.., rows)| Reverse(rows))?;
    let mut rows = rows(head, last, separator).skip_while(|row| row.filled() < width);
    let first = rows.next()?;
    let is_like_next =
        rows.next().is_some_and(|next| first.numeric().any(|is| is) && first.numeric().eq(next.numeric()));
    if is_like_next || first.cells.iter().any(|cell| TimeReader::recognises(cell.as_bytes())) {
        return Some(Header { separator, names: vec![String::new(); first.cells.len()], lines: first.lines.0 });
    }
    Some(first.header(separator))
}

fn rows(mut head: &[u8], last: bool, separator: u8) -> impl Iterator<Item = HeadRow> {
    let (mut cells, mut lines) = (Cells::default(), 0);
    let next_row = move || {
        let split = cells.split_csv(head, separator, last).filter(|split| split.length > 0)?;
        let text = |cell| String::from_utf8_lossy(cell).trim().to_owned();
        let cells = if split.fault.is_none() { cells.row(head).cells().map(text).collect() } else { Vec::new() };
        head = &head[split.length + usize::from(head[split.length - 1..].starts_with(b"\r\n"))..];
        lines += split.lines;
        Some(HeadRow { cells, lines: (lines - split.lines, lines) })
    };
    std::iter::from_fn(next_row).take(HEAD_ROWS).filter(|row| row.filled() > 0)
}
