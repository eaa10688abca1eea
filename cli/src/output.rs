//! Writes results row by row as a table, CSV or JSON. Whatever a cell holds stays text: it cannot steer a terminal or
//! run in a spreadsheet.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::io::{self, BufWriter, IsTerminal, Stdout, Write};

use clap::ValueEnum;
use unicode_width::UnicodeWidthStr;

/// A table's columns are sized to this many rows. Later rows are written as they come.
const MEASURED_ROWS: usize = 1000;
/// A longer cell pushes its neighbours aside, instead of widening every row.
const WIDEST_COLUMN: usize = 80;
const BUFFER_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Csv,
    Json,
}

/// One value of a row. Strings, integers and options of them convert with `into`.
#[derive(Debug, Clone)]
pub enum Cell<'a> {
    Text(Cow<'a, str>),
    Number(String),
    Empty,
}

impl Cell<'_> {
    /// A number with exactly the digits that it displays. One that is not a plain decimal, such as NaN, is text.
    pub fn number(number: impl Display) -> Self {
        let digits = number.to_string();
        if is_decimal(&digits) { Self::Number(digits) } else { Self::Text(digits.into()) }
    }

    fn as_str(&self) -> &str {
        match self {
            Self::Text(text) => text,
            Self::Number(digits) => digits,
            Self::Empty => "",
        }
    }
}

impl<'a> From<&'a str> for Cell<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text.into())
    }
}

impl<'a> From<&'a String> for Cell<'a> {
    fn from(text: &'a String) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Cell<'_> {
    fn from(text: String) -> Self {
        Self::Text(text.into())
    }
}

impl<T: Into<Self>> From<Option<T>> for Cell<'_> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Empty, Into::into)
    }
}

macro_rules! integer_cells {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Cell<'_> {
            fn from(number: $integer) -> Self {
                Self::number(number)
            }
        }
    )*};
}
integer_cells!(u32, u64, usize, i64, i128);

/// A value that is not UTF-8 is shown with its other bytes escaped.
pub fn shown(value: &[u8]) -> Cell<'_> {
    str::from_utf8(value).map_or_else(|_| value.escape_ascii().to_string().into(), Cell::from)
}

/// Whoever was reading the output has had enough, as `head` does. The command ends quietly.
#[derive(Debug)]
pub struct ClosedPipe;

impl Display for ClosedPipe {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for ClosedPipe {}

/// A result under way. It takes the same memory however many rows it has, and must be ended with [`Rows::finish`].
pub struct Rows<W: Write = Stdout> {
    out: BufWriter<W>,
    layout: Layout,
    columns: Vec<String>,
    started: bool,
}

enum Layout {
    Table(Table),
    Csv { to_terminal: bool },
    Json,
}

impl Rows {
    pub fn to_stdout(format: Format, columns: &[impl AsRef<str>]) -> Self {
        Self::new(io::stdout(), io::stdout().is_terminal(), format, columns)
    }
}

impl<W: Write> Rows<W> {
    fn new(out: W, to_terminal: bool, format: Format, columns: &[impl AsRef<str>]) -> Self {
        let columns: Vec<String> = columns.iter().map(|name| name.as_ref().into()).collect();
        let layout = match format {
            Format::Table => Layout::Table(Table::new(&columns)),
            Format::Csv => Layout::Csv { to_terminal },
            Format::Json => Layout::Json,
        };
        Self { out: BufWriter::with_capacity(BUFFER_BYTES, out), layout, columns, started: false }
    }

    /// Adds a row, which has one cell for each column.
    pub fn write<'a>(&mut self, row: impl AsRef<[Cell<'a>]>) -> anyhow::Result<()> {
        let row = row.as_ref();
        assert_eq!(row.len(), self.columns.len(), "a row has one cell for each column");
        self.write_row(row).map_err(output_error)
    }

    /// Shows the rows so far at once, for a result that has no end.
    pub fn flush(&mut self) -> anyhow::Result<()> {
        if let Layout::Table(table) = &mut self.layout {
            table.write_held(&mut self.out).map_err(output_error)?;
        }
        self.out.flush().map_err(output_error)
    }

    pub fn finish(mut self) -> anyhow::Result<()> {
        self.write_end().map_err(output_error)
    }

    fn write_row(&mut self, row: &[Cell]) -> io::Result<()> {
        let is_first = self.start()?;
        match &mut self.layout {
            Layout::Table(table) => table.add(&mut self.out, row),
            Layout::Csv { to_terminal } => write_csv(&mut self.out, row, *to_terminal),
            Layout::Json => {
                self.out.write_all(if is_first { b"\n" } else { b",\n" })?;
                write_json(&mut self.out, &self.columns, row)
            }
        }
    }

    fn write_end(&mut self) -> io::Result<()> {
        let is_empty = self.start()?;
        match &mut self.layout {
            Layout::Table(table) => table.write_held(&mut self.out)?,
            Layout::Csv { .. } => {}
            Layout::Json => self.out.write_all(if is_empty { b"]\n" } else { b"\n]\n" })?,
        }
        self.out.flush()
    }

    /// Writes what comes before the first row, and says whether that was still to do.
    fn start(&mut self) -> io::Result<bool> {
        if std::mem::replace(&mut self.started, true) {
            return Ok(false);
        }
        let header: Vec<Cell> = self.columns.iter().map(Cell::from).collect();
        match &mut self.layout {
            Layout::Table(table) => table.add(&mut self.out, &header)?,
            Layout::Csv { to_terminal } => write_csv(&mut self.out, &header, *to_terminal)?,
            Layout::Json => self.out.write_all(b"[")?,
        }
        Ok(true)
    }
}

pub fn output_error(error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe => ClosedPipe.into(),
        _ => anyhow::Error::new(error).context("cannot write the result"),
    }
}

struct Table {
    /// Each column's width, and whether it holds numbers, which align to the right.
    columns: Vec<(usize, bool)>,
    held: Vec<Vec<String>>,
    rows: usize,
}

impl Table {
    fn new(columns: &[String]) -> Self {
        Self { columns: vec![(0, false); columns.len()], held: Vec::new(), rows: 0 }
    }

    fn add(&mut self, out: &mut impl Write, row: &[Cell]) -> io::Result<()> {
        let texts: Vec<String> = row.iter().map(|cell| printable(cell.as_str()).into_owned()).collect();
        self.rows += 1;
        let is_measured = self.rows <= MEASURED_ROWS;
        if is_measured {
            for (((width, numeric), text), cell) in self.columns.iter_mut().zip(&texts).zip(row) {
                *width = text.width().clamp(*width, WIDEST_COLUMN);
                *numeric |= matches!(cell, Cell::Number(_));
            }
        }
        self.held.push(texts);
        if is_measured { Ok(()) } else { self.write_held(out) }
    }

    fn write_held(&mut self, out: &mut impl Write) -> io::Result<()> {
        for row in self.held.drain(..) {
            let mut owed = 0;
            for (text, &(width, numeric)) in row.iter().zip(&self.columns) {
                let padding = width.saturating_sub(text.width());
                let (before, after) = if numeric { (padding, 0) } else { (0, padding) };
                // Spaces wait for text to follow them, so that no line ends in any.
                owed += before;
                if !text.is_empty() {
                    write!(out, "{:1$}{text}", "", std::mem::take(&mut owed))?;
                }
                owed += after + 2;
            }
            writeln!(out)?;
        }
        Ok(())
    }
}

fn write_csv(out: &mut impl Write, row: &[Cell], to_terminal: bool) -> io::Result<()> {
    for (at, cell) in row.iter().enumerate() {
        if at > 0 {
            out.write_all(b",")?;
        }
        let mut text = if to_terminal { printable(cell.as_str()) } else { cell.as_str().into() };
        if text.trim_start().starts_with(['=', '+', '-', '@']) && !is_decimal(&text) {
            text.to_mut().insert(0, '\'');
        }
        // Some spreadsheets also split at semicolons and tabs, where a formula could start.
        if text.contains([',', '"', '\n', '\r', ';', '\t']) || (text.is_empty() && row.len() == 1) {
            text = format!("\"{}\"", text.replace('"', "\"\"")).into();
        }
        out.write_all(text.as_bytes())?;
    }
    writeln!(out)
}

fn write_json(out: &mut impl Write, columns: &[String], row: &[Cell]) -> io::Result<()> {
    for (at, (name, cell)) in columns.iter().zip(row).enumerate() {
        out.write_all(if at == 0 { b"{" } else { b"," })?;
        write_json_string(out, name)?;
        out.write_all(b":")?;
        match cell {
            Cell::Text(text) => write_json_string(out, text)?,
            Cell::Number(digits) => out.write_all(digits.as_bytes())?,
            Cell::Empty => out.write_all(b"null")?,
        }
    }
    out.write_all(b"}")
}

/// JSON itself lets DEL and the C1 controls through.
fn write_json_string(out: &mut impl Write, text: &str) -> io::Result<()> {
    let quoted = serde_json::to_string(text)?;
    out.write_all(escape_controls(&quoted, |control| format!("\\u{:04x}", u32::from(control))).as_bytes())
}

/// The text with its control characters spelled out, for anything of a user's that is printed to a terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    escape_controls(text, |control| control.escape_default().to_string())
}

fn escape_controls(text: &str, escape: fn(char) -> String) -> Cow<'_, str> {
    // The two ranges are the overrides and isolates of text direction, which reorder the rest of a line.
    let is_control = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_control) {
        return text.into();
    }
    text.chars().map(|c| if is_control(c) { escape(c) } else { c.into() }).collect()
}

fn is_decimal(text: &str) -> bool {
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    unsigned.splitn(2, '.').all(|digits| !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(format: Format, to_terminal: bool, rows: &[[Cell; 2]]) -> String {
        let mut out = Vec::new();
        let mut writer = Rows::new(&mut out, to_terminal, format, &["name", "total"]);
        rows.iter().for_each(|row| writer.write(row).unwrap());
        writer.finish().unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_table_aligns_by_what_the_terminal_shows() {
        let rows = [["東京都".into(), Cell::number("-1.5")], ["a".into(), Cell::Empty]];
        assert_eq!(render(Format::Table, true, &rows), "name    total\n東京都   -1.5\na\n");
    }

    #[test]
    fn a_long_table_keeps_every_row_in_order() {
        let rows: Vec<_> = (0..3 * MEASURED_ROWS).map(|n| ["a".into(), n.into()]).collect();
        let table = render(Format::Table, false, &rows);
        assert!(table.lines().skip(1).map(|line| line[1..].trim().parse()).eq((0..rows.len()).map(Ok)));
    }

    #[test]
    fn a_spreadsheet_sees_formulas_as_text_and_negative_numbers_as_numbers() {
        let rows =
            [["=1+1".into(), Cell::number("-2.5")], [" @a,\"b\"".into(), "-3".into()], ["-1+1".into(), Cell::Empty]];
        assert_eq!(render(Format::Csv, false, &rows), "name,total\n'=1+1,-2.5\n\"' @a,\"\"b\"\"\",-3\n'-1+1,\n");
    }

    #[test]
    fn no_control_character_reaches_a_terminal() {
        let rows = [["a\x1b[2J\u{9b}\x7f\r\u{202e}".into(), Cell::Empty]];
        for format in [Format::Table, Format::Csv, Format::Json] {
            let text = render(format, true, &rows);
            assert!(text.chars().all(|c| c == '\n' || (' '..='~').contains(&c)), "{text:?}");
        }
    }

    #[test]
    fn json_keeps_text_and_every_digit() {
        let rows = [["a\u{9b}\n".into(), i128::MAX.into()], [Cell::number(f64::NAN), Cell::Empty]];
        let json = render(Format::Json, false, &rows);
        assert!(json.contains(&format!("\"total\":{}}}", i128::MAX)));
        let parsed: serde_json::Value = serde_json::from_str(&json).unwrap();
        assert_eq!(parsed[0]["name"], "a\u{9b}\n");
        assert_eq!(parsed[1], serde_json::json!({"name": "NaN", "total": null}));
    }

    #[test]
    fn an_empty_result_is_still_well_formed() {
        assert_eq!(render(Format::Csv, false, &[]), "name,total\n");
        assert_eq!(render(Format::Json, false, &[]), "[]\n");
    }

    #[test]
    fn a_closed_pipe_is_told_apart_from_other_errors() {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        assert!(Rows::new(writer, false, Format::Csv, &["name"]).finish().unwrap_err().is::<ClosedPipe>());
    }
}
