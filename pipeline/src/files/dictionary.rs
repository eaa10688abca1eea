//! A dictionary file: a row for each meter, with its members and the facts declared about it.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use foldhash::HashMap;
use jiff::Timestamp;
use tallygrid_proto::v1::MeterRow;
use unicode_normalization::UnicodeNormalization;

use super::columns::{METER, meter_id, title};
use super::input::Input;
use super::names::{self, header_key, shown};
use super::options::TextOptions;
use super::readings::needs_a_flag;
use super::spelling::Spelling;
use super::split::Row;
use super::table::{Step, Table};
use super::time::Written;
use super::zone::{Clock, NO_ZONE, Shown};
use crate::metering::decimal;
use crate::metering::dictionary::{FROM, MULTIPLIER, NET, RESERVED, RESETS, ROLLOVER};

/// A dictionary in the form that `ImportMeters` takes.
pub struct DictionaryFile {
    /// How the text was understood.
    format: String,
    pub columns: Vec<String>,
    pub rows: Vec<MeterRow>,
    /// The line of each row.
    pub lines: Vec<u64>,
    pub refused: Vec<(u64, String)>,
}

struct CellReader {
    spelling: Spelling,
    clock: Option<Clock>,
}

impl DictionaryFile {
    /// Reads every column but the `ignored` ones.
    pub fn read(input: Input, options: &TextOptions, ignored: &[String]) -> Result<Self> {
        let mut table = Table::open(input, &METER.wanted(&options.meter_columns))?;
        let meter = METER.find(&table, &options.meter_columns)?;
        let spelling = Spelling::new(options.time_format.as_ref(), options.decimal);
        let mut reader = CellReader { spelling, clock: options.timezone.clone().map(Clock::new) };

        // The first pass learns the spelling, and all the keys of JSON Lines.
        let mut names = Vec::new();
        loop {
            if names.len() < table.names().len() {
                names = table.names().iter().map(|name| header_key(name)).collect();
            }
            match table.step()? {
                Step::Row(line, row) => names.iter().zip(row.cells()).for_each(|(name, cell)| {
                    _ = reader.read(line, name, cell);
                }),
                Step::End => break,
                Step::Bad(..) | Step::Pause => {}
            }
        }
        reader.spelling.settle(table.reserves_commas())?;
        let ignored = ignored.iter().map(|name| table.column(name)).collect::<Result<Vec<_>>>()?;
        let is_read =
            |(column, name): &(usize, String)| !name.is_empty() && !meter.contains(column) && !ignored.contains(column);
        let columns: Vec<(usize, String)> = names.into_iter().enumerate().filter(is_read).collect();
        for (column, _) in &columns {
            table.named(&title(&table, *column))?;
        }
        ensure!(!columns.is_empty(), "a dictionary needs a named column besides the meter's: {}", table.list_columns());

        let level = |&(column, _): &(usize, String)| level_name(&title(&table, column));
        let (format, columns_named) = (table.describe(), columns.iter().map(level).collect());
        let mut file =
            Self { format, columns: columns_named, rows: Vec::new(), lines: Vec::new(), refused: Vec::new() };
        let from = columns.iter().position(|(_, name)| name == FROM);
        let mut first_rows = HashMap::default();
        table.rewind(true)?;
        loop {
            match table.step()? {
                Step::Row(line, row) => match reader.read_row(line, row, &meter, &columns) {
                    Ok(row) => {
                        let key = (row.meter.clone(), from.map(|from| row.cells[from].clone()));
                        let first = *first_rows.entry(key).or_insert(file.rows.len());
                        if file.rows.get(first).is_some_and(|first| first.cells != row.cells) {
                            let (meter, first) = (shown(&row.meter), file.lines[first]);
                            let cause = format!("{meter} has another row on line {first}; a move needs a `from` time");
                            file.refused.push((line, cause));
                        } else {
                            file.rows.push(row);
                            file.lines.push(line);
                        }
                    }
                    Err(cause) if needs_a_flag(&cause) => bail!("line {line}: {cause}"),
                    Err(cause) => file.refused.push((line, cause)),
                },
                Step::Bad(line, cause) => file.refused.push((line, cause)),
                Step::Pause => {}
                Step::End => return Ok(file),
            }
        }
    }

    /// Says which columns were taken for levels, so that a misspelled fact does not pass for one unseen.
    pub fn describe(&self) -> String {
        let list = |facts: bool| {
            let names = self.columns.iter().map(String::as_str).filter(|name| RESERVED.contains(name) == facts);
            Some(names.collect::<Vec<_>>().join(", ")).filter(|list| !list.is_empty()).unwrap_or("none".into())
        };
        format!("{}; levels: {}; declared facts: {}", self.format, list(false), list(true))
    }

    /// Members of one level that may be one name typed in two ways: the level, and both spellings. Names are taken
    /// exactly, so each gets totals of its own.
    pub fn lookalikes(&self) -> Vec<[&str; 3]> {
        let mut found = Vec::new();
        for (at, level) in self.columns.iter().enumerate().filter(|(_, name)| !RESERVED.contains(&name.as_str())) {
            let members: BTreeSet<&str> = self.rows.iter().map(|row| row.cells[at].as_str()).collect();
            let mut by_likeness = HashMap::default();
            for member in members {
                let likeness = member.nfkc().collect::<String>().trim_end_matches(['.', ',', ';']).to_lowercase();
                found.extend(by_likeness.insert(likeness, member).map(|other| [level.as_str(), other, member]));
            }
        }
        found
    }
}

/// Levels are named in lower case, so that `City` in one file is `city` in the next.
pub fn level_name(name: &str) -> String {
    names::tidy(name).to_lowercase()
}

impl CellReader {
    fn read_row(
        &mut self,
        line: u64,
        row: Row,
        meter: &[usize],
        columns: &[(usize, String)],
    ) -> Result<MeterRow, String> {
        let meter = meter_id(row, (None, meter, None), &mut String::new())?.into_owned();
        let is_total = ["total", "totals", "sum"].iter().any(|word| meter.eq_ignore_ascii_case(word));
        if is_total && row.cells().skip(1).all(|cell| !cell.iter().any(u8::is_ascii_alphabetic)) {
            return Err("this looks like a row of totals, and not like a meter".into());
        }
        let cell = |(column, name): &(usize, String)| self.read(line, name, super::columns::cell(row, *column)?);
        Ok(MeterRow { meter, cells: columns.iter().map(cell).collect::<Result<_, _>>()? })
    }

    fn read(&mut self, line: u64, column: &str, cell: &[u8]) -> Result<String, String> {
        match column {
            _ if cell.is_empty() => Ok(String::new()),
            FROM => self.instant(line, cell).map(|instant| instant.to_string()),
            ROLLOVER | MULTIPLIER => self.spelling.number(line, cell).map(decimal::format),
            NET | RESETS => match &cell.to_ascii_lowercase()[..] {
                b"true" | b"yes" | b"y" | b"1" => Ok("true".into()),
                b"false" | b"no" | b"n" | b"0" => Ok("false".into()),
                _ => Err(format!("{} under `{column}` is neither true nor false", shown(cell))),
            },
            _ => names::read(cell).map(String::from),
        }
    }

    fn instant(&mut self, line: u64, cell: &[u8]) -> Result<Timestamp, String> {
        let fault = |end: &str| format!("the time {} {end}", shown(cell));
        let second = match self.spelling.time(line, cell)? {
            Written::Instant(instant) => instant,
            Written::Local(local) => {
                let clock = self.clock.as_mut().ok_or_else(|| fault(NO_ZONE))?;
                match clock.instants(local) {
                    Shown::Once(instant) => instant,
                    Shown::Never(instant) if clock.jumps_at(local) => instant,
                    Shown::Never(_) => return Err(fault("is no such time: the clocks skip it")),
                    Shown::Twice(..) => return Err(fault("comes twice that night: write it with its offset")),
                }
            }
        };
        Timestamp::from_second(second).map_err(|_| fault("is no such time"))
    }
}
