//! Cuts text into rows of cells. A row without quotes, which is nearly every row, is not copied.

use std::collections::BTreeMap;
use std::ops::Range;

use memchr::{memchr, memchr_iter, memchr2, memchr3};
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::names::header_key;

/// The cells of the row that was split last.
#[derive(Default)]
pub struct Cells {
    ranges: Vec<Range<usize>>,
    /// Whether the ranges lie in `unquoted`, and not in the text.
    copied: bool,
    unquoted: Vec<u8>,
}

/// How the row at the start of some text ended.
pub struct Split {
    /// Its bytes, with the first byte of its line end.
    pub length: usize,
    pub lines: u64,
    pub fault: Option<String>,
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    bytes: &'a [u8],
    ranges: &'a [Range<usize>],
}

impl<'a> Row<'a> {
    /// A cell without the spaces around it.
    pub fn get(&self, column: usize) -> Option<&'a [u8]> {
        self.ranges.get(column).map(|range| self.bytes[range.clone()].trim_ascii())
    }

    pub fn cells(self) -> impl DoubleEndedIterator<Item = &'a [u8]> + ExactSizeIterator {
        self.ranges.iter().map(|range| self.bytes[range.clone()].trim_ascii())
    }

    /// The number of cells up to the last that holds something.
    pub fn width(&self) -> usize {
        self.cells().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1)
    }
}

impl Cells {
    /// The row, given the same text as the split was.
    pub fn row<'a>(&'a self, text: &'a [u8]) -> Row<'a> {
        Row { bytes: if self.copied { &self.unquoted } else { text }, ranges: &self.ranges }
    }

    /// Splits the first row of CSV text. `None` if more text is needed, which the `last` text never says.
    pub fn split_csv(&mut self, text: &[u8], separator: u8, last: bool) -> Option<Split> {
        self.ranges.clear();
        let (mut start, mut word) = (0, 0);
        let end = 'row: loop {
            if word >= text.len() {
                break last.then_some(text.len())?;
            }
            let mut marks = suspects(&text[word..], separator);
            while marks != 0 {
                let at = word + marks.trailing_zeros() as usize / 8;
                match text[at] {
                    b'\n' | b'\r' | b'"' => break 'row at,
                    byte if byte == separator => self.ranges.push(std::mem::replace(&mut start, at + 1)..at),
                    _ => {}
                }
                marks &= marks - 1;
            }
            word += size_of::<u64>();
        };
        self.copied = text.get(end) == Some(&b'"');
        if self.copied {
            self.ranges.clear();
            return self.split_quoted(text, separator, last);
        }
        self.ranges.push(start..end);
        Some(Split { length: text.len().min(end + 1), lines: 1, fault: None })
    }

    fn split_quoted(&mut self, text: &[u8], separator: u8, last: bool) -> Option<Split> {
        self.unquoted.clear();
        let (mut at, mut lines) = (0, 1);
        let after_spaces = |at: usize| at + text[at..].iter().take_while(|&&byte| byte == b' ').count();
        loop {
            let start = self.unquoted.len();
            at = after_spaces(at);
            let quoted = text.get(at) == Some(&b'"');
            // Each turn takes the text between two quotes, so a doubled quote makes two turns.
            while text.get(at) == Some(&b'"') {
                let Some(length) = memchr(b'"', &text[at + 1..]) else {
                    return if last { stray_quote(text) } else { None };
                };
                let inside = &text[at + 1..at + 1 + length];
                lines += memchr_iter(b'\n', inside).count() as u64;
                self.unquoted.extend(inside);
                at += length + 2;
                self.unquoted.extend(text.get(at).filter(|&&byte| byte == b'"'));
            }
            at = after_spaces(at);
            let rest = memchr3(separator, b'\n', b'\r', &text[at..]).or(last.then_some(text.len() - at))?;
            if quoted && rest > 0 {
                return stray_quote(text);
            }
            self.unquoted.extend(&text[at..at + rest]);
            at += rest;
            // Exports write long ids as ="0123" to keep a spreadsheet from rounding them.
            let guard = usize::from(matches!(self.unquoted[start..], [b'=', b'"', .., b'"']));
            self.ranges.push(start + 2 * guard..self.unquoted.len() - guard);
            if text.get(at) != Some(&separator) {
                return Some(Split { length: text.len().min(at + 1), lines, fault: None });
            }
            at += 1;
        }
    }

    /// Splits the first line of JSON Lines, with a cell for each of `keys`, to which it adds any new one.
    pub fn split_json(&mut self, text: &[u8], keys: &mut Keys, last: bool) -> Option<Split> {
        let end = memchr2(b'\n', b'\r', text).or(last.then_some(text.len()))?;
        self.copied = true;
        self.unquoted.clear();
        self.ranges.clear();
        self.ranges.resize(keys.names.len(), 0..0);
        let mut fault = None;
        if !text[..end].trim_ascii().is_empty() {
            let mut parser = serde_json::Deserializer::from_slice(&text[..end]);
            let parsed = parser.deserialize_map(Object { cells: self, keys }).and_then(|()| parser.end());
            fault = parsed.err().map(|error| format!("not a JSON object (character {})", error.column()));
        }
        Some(Split { length: text.len().min(end + 1), lines: 1, fault })
    }
}

/// A bit in the place of each of the first eight bytes that may be a separator, a quote or a line end. Cells are so short
/// that a call to `memchr` for each would cost more than the search.
#[inline]
fn suspects(text: &[u8], separator: u8) -> u64 {
    let each = |byte| u64::from_le_bytes([byte; 8]);
    let below = |word: u64, bound| word.wrapping_sub(each(bound)) & !word & each(0x80);
    match text.first_chunk().copied().map(u64::from_le_bytes) {
        Some(word) => below(word, b'"' + 1) | below(word ^ each(separator), 1),
        None => each(0x80) & ((1 << (8 * text.len())) - 1),
    }
}

/// Gives up one line only, so that a stray quote cannot swallow the rows after it.
fn stray_quote(text: &[u8]) -> Option<Split> {
    let length = memchr2(b'\n', b'\r', text).map_or(text.len(), |end| end + 1);
    Some(Split { length, lines: 1, fault: Some("a quote is not closed at the end of its cell".into()) })
}

/// The keys of JSON Lines, as columns in the order in which they first appeared.
#[derive(Default)]
pub struct Keys {
    pub names: Vec<String>,
    columns: BTreeMap<String, usize>,
}

impl Keys {
    /// Keys beyond this many are not read.
    const MOST: usize = 10_000;

    fn column(&mut self, key: String) -> Option<usize> {
        if let Some(&column) = self.columns.get(&key) {
            return Some(column);
        }
        if self.columns.len() == Self::MOST {
            return None;
        }
        let wanted = header_key(&key);
        let column = self.names.iter().position(|name| header_key(name) == wanted).unwrap_or_else(|| {
            self.names.push(key.clone());
            self.names.len() - 1
        });
        self.columns.insert(key, column);
        Some(column)
    }
}

struct Object<'a> {
    cells: &'a mut Cells,
    keys: &'a mut Keys,
}

impl<'de> Visitor<'de> for Object<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let Cells { ranges, unquoted, .. } = self.cells;
        // Raw values, since a number must not pass through a float.
        while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
            let Some(column) = self.keys.column(key) else { continue };
            let start = unquoted.len();
            match value.get() {
                "null" => {}
                text if text.starts_with('"') => {
                    unquoted.extend(serde_json::from_str::<String>(text).map_err(serde::de::Error::custom)?.bytes())
                }
                other => unquoted.extend(other.bytes()),
            }
            ranges.resize(self.keys.names.len(), 0..0);
            ranges[column] = start..unquoted.len();
        }
        Ok(())
    }
}
