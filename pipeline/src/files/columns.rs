//! Which columns of a table hold the meter, the time and the value.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};

use super::names::{self, shown, tidy};
use super::options::ReadingOptions;
use super::split::Row;
use super::table::Table;
use crate::metering::names::check_meter;

/// A part that columns play, and the names that it goes by when no flag gives it, best first.
pub struct Role {
    name: &'static str,
    usual: &'static [&'static str],
    advice: &'static str,
}

pub const METER: Role = Role { name: "meter", usual: &["meter", "meter id"], advice: "give --meter-column" };
const READING_METER: Role = Role { advice: "give --meter-column, or --meter if all rows are of one meter", ..METER };
const TIME: Role =
    Role { name: "time", usual: &["time", "timestamp", "datetime", "date"], advice: "give --time-column" };
const VALUE: Role = Role { name: "value", usual: &["value"], advice: "give --value-column" };
const QUANTITY_NAMES: [&str; 3] = ["quantity", "register", "unit"];

impl Role {
    /// The names that the header must hold, for [`Table::open`].
    pub fn wanted(&self, given: &[String]) -> Vec<Vec<String>> {
        if given.is_empty() {
            return vec![self.usual.iter().map(|&name| name.into()).collect()];
        }
        given.iter().filter(|name| name.parse::<usize>().is_err()).map(|name| vec![name.clone()]).collect()
    }

    pub fn find(&self, table: &Table, given: &[String]) -> Result<Vec<usize>> {
        if !given.is_empty() {
            return find_all(table, given);
        }
        let column = self.usual.iter().find_map(|name| table.named(name).transpose()).transpose()?;
        let missing = || format!("there is no column `{}`: {}; {}", self.name, table.list_columns(), self.advice);
        Ok(vec![column.with_context(missing)?])
    }
}

fn find_all(table: &Table, given: &[String]) -> Result<Vec<usize>> {
    given.iter().map(|name| table.column(name)).collect()
}

pub struct Columns {
    /// What `--meter` gave.
    pub fixed_meter: Option<String>,
    pub meter: Vec<usize>,
    pub time: Vec<usize>,
    pub end: Vec<usize>,
    pub quantity: Vec<usize>,
    /// Each value column, with its name if there are several.
    pub values: Vec<(usize, Option<String>)>,
}

impl Columns {
    pub fn wanted(options: &ReadingOptions) -> Vec<Vec<String>> {
        [TIME.wanted(&options.time_columns), VALUE.wanted(&options.value_columns)].concat()
    }

    pub fn find(table: &Table, options: &ReadingOptions) -> Result<Self> {
        let meter = match READING_METER.find(table, &options.text.meter_columns) {
            _ if options.meter.is_some() => Vec::new(),
            // The names of several value columns can do for ids.
            Err(_) if options.text.meter_columns.is_empty() && options.value_columns.len() > 1 => Vec::new(),
            found => found?,
        };
        let mut time = TIME.find(table, &options.time_columns)?;
        if options.time_columns.is_empty()
            && let (Some(date), Some(time_of_day)) = (table.named("date")?, table.named("time")?)
        {
            time = vec![date, time_of_day];
        }
        let end = find_all(table, &options.end_columns)?;
        let values = VALUE.find(table, &options.value_columns)?;
        let mut used = [&meter[..], &time, &values].concat();
        used.sort_unstable();
        ensure!(used.windows(2).all(|two| two[0] != two[1]), "one column is given twice, or for two purposes");

        let mut quantity = find_all(table, &options.quantity_columns)?;
        if quantity.is_empty() && options.quantity.is_none() {
            for name in QUANTITY_NAMES {
                let is_free = |column: &usize| meter.first() != Some(column) && !values.contains(column);
                quantity.extend(table.named(name)?.filter(is_free));
            }
        }
        let named = |&column: &usize| (column, (values.len() > 1).then(|| title(table, column)));
        let fixed_meter = options.meter.as_deref().map(|meter| tidy(meter).into_owned());
        Ok(Self { fixed_meter, meter, time, end, quantity, values: values.iter().map(named).collect() })
    }

    /// The columns that play no part.
    pub fn unused(&self, table: &Table) -> Vec<usize> {
        let used = [&self.meter[..], &self.time, &self.end, &self.quantity].concat();
        let is_unused = |column: &usize| !used.contains(column) && self.values.iter().all(|(it, _)| it != column);
        (0..table.names().len()).filter(is_unused).collect()
    }
}

/// A column's name, or its number if it has none.
pub fn title(table: &Table, column: usize) -> String {
    let name = tidy(&table.names()[column]);
    if name.is_empty() { (column + 1).to_string() } else { name.split_whitespace().collect::<Vec<_>>().join(" ") }
}

pub fn cell<'a>(row: Row<'a>, column: usize) -> Result<&'a [u8], String> {
    row.get(column).ok_or_else(|| format!("the row ends before column {}", column + 1))
}

/// The cells of these columns, with a space between them.
pub fn joined<'a>(row: Row<'a>, columns: &[usize], buffer: &'a mut Vec<u8>) -> Result<&'a [u8], String> {
    if let &[column] = columns {
        return cell(row, column);
    }
    buffer.clear();
    for &column in columns {
        let cell = cell(row, column)?;
        buffer.extend((!buffer.is_empty() && !cell.is_empty()).then_some(b' '));
        buffer.extend(cell);
    }
    Ok(buffer)
}

/// A meter's id: `first`, the cells of `columns` and `last`, with a slash between them.
pub fn meter_id<'a>(
    row: Row<'a>,
    (first, columns, last): (Option<&'a str>, &[usize], Option<&'a str>),
    buffer: &'a mut String,
) -> Result<Cow<'a, str>, String> {
    let id = match (first, columns, last) {
        (None, &[column], None) => names::read(cell(row, column)?)?,
        (Some(id), [], None) | (None, [], Some(id)) => id.into(),
        _ => {
            buffer.clear();
            let cells = columns.iter().map(|&column| names::read(cell(row, column)?));
            let fixed = |part: Option<&'a str>| part.map(|part| Ok(Cow::from(part)));
            for part in fixed(first).into_iter().chain(cells).chain(fixed(last)) {
                let part = part?;
                check_id(&part)?;
                // Escaped, so that `a/b` with `c` is another meter than `a` with `b/c`.
                if part.contains(['/', '\\']) {
                    buffer.push_str(&part.replace('\\', r"\\").replace('/', r"\/"));
                } else {
                    buffer.push_str(&part);
                }
                buffer.push('/');
            }
            buffer[..buffer.len() - 1].into()
        }
    };
    check_id(&id)?;
    Ok(id)
}

fn check_id(id: &str) -> Result<(), String> {
    if let [b'1'..=b'9', b'.' | b',', .., b'E', b'+', b'0'..=b'9', b'0'..=b'9'] = id.as_bytes() {
        return Err(format!("the meter's id {} has been rounded by a spreadsheet: export it as text", shown(id)));
    }
    check_meter(id)
}
