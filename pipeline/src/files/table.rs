//! The rows of CSV or JSON Lines below their header, in a buffer of fixed size.

use std::io::{ErrorKind, Read};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::header::{self, HEAD_ROWS, Header};
use super::input::Input;
use super::names::{header_key, shown};
use super::split::{Cells, Keys, Row};

/// The longest row, with any line breaks in its cells.
pub const ROW_BYTES: usize = 1 << 20;
/// Small enough for the text to be still in the processor's cache when it is split.
const READ_BYTES: usize = 128 << 10;
/// How long a slow pipe has to show more than the rows that already hold a header.
const HEAD_PATIENCE: Duration = Duration::from_millis(100);

enum Syntax {
    Csv(Header),
    JsonLines(Keys),
}

pub enum Step<'a> {
    /// A row that is not blank, and its line.
    Row(u64, Row<'a>),
    /// A line that cannot be cut into the table's columns, and why.
    Bad(u64, String),
    /// The text in memory has run out. A silent pipe gives one of these now and then.
    Pause,
    End,
}

pub struct Table {
    syntax: Syntax,
    text: Buffer,
    cells: Cells,
}

struct Buffer {
    input: Input,
    bytes: Vec<u8>,
    start: usize,
    end: usize,
    ended: bool,
    lines: u64,
    after_carriage_return: bool,
    /// Whether the caller has been told of the read that comes next.
    paused: bool,
}

impl Buffer {
    fn unread(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    fn is_full(&self) -> bool {
        self.end - self.start == ROW_BYTES
    }

    fn read_more(&mut self) -> Result<()> {
        self.bytes.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        match self.input.read(&mut self.bytes[self.end..ROW_BYTES.min(self.end + READ_BYTES)]) {
            Ok(0) => self.ended = true,
            Ok(length) => self.end += length,
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn find_syntax(&mut self, wanted: &[Vec<String>]) -> Result<Syntax> {
        let mut first_line = None;
        loop {
            self.read_more()?;
            let head = self.unread();
            let line_ends = memchr::memchr2_iter(b'\n', b'\r', head).take(2 * HEAD_ROWS).count();
            let complete = self.ended || self.is_full() || line_ends == 2 * HEAD_ROWS;
            let slow = line_ends > 0 && first_line.get_or_insert_with(Instant::now).elapsed() > HEAD_PATIENCE;
            if !(complete || slow && self.input.held_bytes().is_some()) {
                continue;
            }
            ensure!(line_ends > 0 || !self.is_full(), too_long(1));
            match head.trim_ascii_start() {
                [b'<', ..] => {
                    bail!("tallygrid reads CSV and JSON Lines, and this is XML, such as Green Button, or HTML")
                }
                [b'[', rest @ ..] if rest.trim_ascii_start().starts_with(b"{") => {
                    bail!("this is a JSON array: turn it into JSON Lines with `jq -c '.[]'`")
                }
                [] if complete => bail!("the file is empty"),
                [_, 0, _, 0, ..] => bail!("this looks like UTF-16 without a byte-order mark: give --encoding utf-16le"),
                _ => {}
            }
            if matches!(head.trim_ascii_start(), [b'{', ..])
                || head.split(|&byte| byte == b'\n').take(3).any(|line| line.starts_with(b"{\""))
            {
                return self.json_keys().map(Syntax::JsonLines);
            }
            let by_shape = || header::by_shape(head, self.ended).filter(|_| complete || wanted.is_empty());
            match header::by_names(head, self.ended, wanted).or_else(by_shape) {
                Some(header) => return Ok(Syntax::Csv(header)),
                None => ensure!(!complete, "the file holds no table"),
            }
        }
    }

    fn json_keys(&self) -> Result<Keys> {
        let (mut keys, mut cells, mut head) = (Keys::default(), Cells::default(), self.unread());
        let mut has_object = false;
        while let Some(split) = cells.split_json(head, &mut keys, self.ended).filter(|split| split.length > 0) {
            has_object |= split.fault.is_none() && cells.row(head).width() > 0;
            head = &head[split.length..];
        }
        ensure!(has_object, "this JSON does not have one object on each line: put it through `jq -c`");
        Ok(keys)
    }
}

fn too_long(line: u64) -> String {
    format!("line {line} is longer than the limit of {ROW_BYTES} bytes")
}

impl Table {
    /// `wanted` helps to tell the header from title rows: it has, for some columns, the names that each may go by.
    pub fn open(input: Input, wanted: &[Vec<String>]) -> Result<Self> {
        let bytes = vec![0; ROW_BYTES];
        let mut text = Buffer {
            input,
            bytes,
            start: 0,
            end: 0,
            ended: false,
            lines: 0,
            after_carriage_return: false,
            paused: false,
        };
        Ok(Self { syntax: text.find_syntax(wanted)?, text, cells: Cells::default() })
    }

    pub fn describe(&self) -> String {
        let Syntax::Csv(header) = &self.syntax else { return "JSON Lines".into() };
        let separators = match header.separator {
            b',' => "commas",
            b';' => "semicolons",
            b'\t' => "tabs",
            _ => "bars",
        };
        if self.has_header() {
            format!("CSV with {separators}, header on line {}", header.lines)
        } else {
            format!("CSV with {separators}, no header")
        }
    }

    fn has_header(&self) -> bool {
        self.names().iter().any(|name| !name.is_empty())
    }

    /// Whether the file's own syntax uses the comma, which makes a point in a number a decimal point.
    pub fn reserves_commas(&self) -> bool {
        matches!(self.syntax, Syntax::JsonLines(_) | Syntax::Csv(Header { separator: b',', .. }))
    }

    pub fn input(&self) -> &Input {
        &self.text.input
    }

    pub fn names(&self) -> &[String] {
        match &self.syntax {
            Syntax::Csv(header) => &header.names,
            Syntax::JsonLines(keys) => &keys.names,
        }
    }

    /// The column with this name, in any case or spacing.
    pub fn named(&self, name: &str) -> Result<Option<usize>> {
        let key = header_key(name);
        let mut matches = (0..self.names().len()).filter(|&column| header_key(&self.names()[column]) == key);
        match (matches.next(), matches.next()) {
            (Some(one), Some(other)) => bail!("columns {} and {} are both named {}", one + 1, other + 1, shown(name)),
            (column, _) => Ok(column),
        }
    }

    /// The column that a user gave by name, or by number from 1.
    pub fn column(&self, given: &str) -> Result<usize> {
        let numbered = given.parse().ok().filter(|number| (1..=self.names().len()).contains(number));
        let column = self.named(given)?.or(numbered.map(|number| number - 1));
        column.with_context(|| format!("there is no column {}: {}", shown(given), self.list_columns()))
    }

    pub fn list_columns(&self) -> String {
        const LISTED: usize = 40;
        if !self.has_header() {
            return format!("the file has no header, so its columns go by the numbers 1 to {}", self.names().len());
        }
        let names: Vec<_> = self.names().iter().take(LISTED).map(shown).collect();
        format!("the file has {}", names.join(", "))
    }

    /// Returns to the first row. After the `last` time, memory no longer grows with what a pipe gives.
    pub fn rewind(&mut self, last: bool) -> Result<()> {
        let text = &mut self.text;
        (text.start, text.end, text.ended, text.lines, text.after_carriage_return) = (0, 0, false, 0, false);
        text.input.rewind(last)
    }

    pub fn step(&mut self) -> Result<Step<'_>> {
        let Self { syntax, text, cells } = self;
        loop {
            if text.after_carriage_return && text.start < text.end {
                text.start += usize::from(text.bytes[text.start] == b'\n');
                text.after_carriage_return = false;
            }
            let (start, line) = (text.start, text.lines + 1);
            if start == text.end && text.ended {
                return Ok(Step::End);
            }
            let last = text.ended || text.is_full();
            let split = match syntax {
                Syntax::Csv(header) => cells.split_csv(text.unread(), header.separator, last),
                Syntax::JsonLines(keys) => cells.split_json(text.unread(), keys, last),
            };
            let Some(split) = split else {
                if !std::mem::replace(&mut text.paused, true) {
                    return Ok(Step::Pause);
                }
                text.paused = false;
                text.read_more()?;
                continue;
            };
            ensure!(split.length < ROW_BYTES, too_long(line));
            text.start += split.length;
            text.lines += split.lines;
            text.after_carriage_return = text.bytes[text.start - 1] == b'\r';

            let row = cells.row(&text.bytes[start..]);
            let width = row.width();
            match (&*syntax, split.fault) {
                (Syntax::Csv(header), _) if line <= header.lines => {}
                (_, Some(fault)) => return Ok(Step::Bad(line, fault)),
                _ if width == 0 => {}
                // Files that were joined end to end repeat their header.
                (Syntax::Csv(header), _) if is_header(row, &header.names) => {}
                (Syntax::Csv(Header { names, .. }), _) if width > names.len() => {
                    return Ok(Step::Bad(line, format!("{width} cells, where the table has {} columns", names.len())));
                }
                _ => break Ok(Step::Row(line, self.cells.row(&self.text.bytes[start..]))),
            }
        }
    }
}

fn is_header(row: Row, names: &[String]) -> bool {
    let same =
        |(cell, name): (&[u8], &String)| cell.strip_prefix("\u{feff}".as_bytes()).unwrap_or(cell) == name.as_bytes();
    row.cells().zip(names).all(same) && row.width() == names.len()
}
