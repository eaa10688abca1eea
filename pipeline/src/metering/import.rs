//! Checks a table of meters, and adds what is new in it to the dictionary.

use std::collections::hash_map::Entry;

use foldhash::{HashMap, HashMapExt};
use tallygrid_proto::v1::{
    DictionaryChange, DictionaryRow, ImportMetersRequest, ImportMetersResponse, MeterRow, RefusedRow,
};
use tokio::task::block_in_place;
use tonic::Status;

use super::calendar::Calendar;
use super::catalog::Catalog;
use super::dictionary::{
    ALL, BEHAVIOURS, Dictionary, FROM, METER, MULTIPLIER, NET, QUANTITY, RESERVED, RESETS, ROLLOVER,
};
use super::{decimal, names};

const ROWS: usize = 1_000_000;
const LEVELS: usize = 16;
/// A change closes at this size, well within the grid's limit for a value.
const CHANGE_BYTES: usize = 768 << 10;

pub async fn import(catalog: &Catalog, request: ImportMetersRequest) -> Result<ImportMetersResponse, Status> {
    let calendar = catalog.outline().await?.calendar;
    let dry_run = request.dry_run;
    let (changes, response) = block_in_place(|| changes(&catalog.dictionary(), &calendar, request))?;
    for change in changes.into_iter().filter(|_| !dry_run) {
        catalog.append(|dictionary| check_levels(dictionary, &change.columns).map(|()| Some(change.clone()))).await?;
    }
    Ok(response)
}

/// The changes that a table makes to a dictionary.
pub fn changes(
    dictionary: &Dictionary,
    calendar: &Calendar,
    request: ImportMetersRequest,
) -> Result<(Vec<DictionaryChange>, ImportMetersResponse), Status> {
    if request.rows.len() > ROWS {
        return Err(Status::invalid_argument(format!(
            "{} rows are over the limit of {ROWS} a call",
            request.rows.len()
        )));
    }
    check_levels(dictionary, &request.columns)?;
    check_columns(&request.columns).map_err(Status::invalid_argument)?;
    let columns: Vec<String> = request.columns.iter().filter(|column| *column != FROM).cloned().collect();

    let mut response = ImportMetersResponse::default();
    let checked: Vec<_> = request.rows.into_iter().map(|row| check_row(&request.columns, row, calendar)).collect();
    let (mut listed, mut changes, mut room_bytes) = (HashMap::new(), Vec::new(), 0_usize);
    for (index, row) in (0..).zip(&checked) {
        let row = row.as_ref().map_err(String::clone).and_then(|row| match listed.entry((&row.meter, row.from)) {
            Entry::Vacant(first) => Ok(Some(*first.insert(row))),
            Entry::Occupied(first) if *first.get() == row => Ok(None),
            Entry::Occupied(_) => Err("the meter is listed before with other cells: give each row a `from`".into()),
        });
        match row {
            Err(cause) => response.refused.push(RefusedRow { index, cause }),
            Ok(Some(row)) if !dictionary.holds(&columns, row) => {
                if room_bytes == 0 {
                    changes.push(DictionaryChange { columns: columns.clone(), ..DictionaryChange::default() });
                    room_bytes = CHANGE_BYTES;
                }
                room_bytes = room_bytes.saturating_sub(prost::encoding::message::encoded_len(1, row));
                let last = changes.len() - 1;
                changes[last].rows.push(row.clone());
                response.changed += 1;
            }
            Ok(_) => response.unchanged += 1,
        }
    }
    Ok((changes, response))
}

fn check_levels(dictionary: &Dictionary, columns: &[String]) -> Result<(), Status> {
    let known = &dictionary.layout(dictionary.change()).levels;
    let new = columns.iter().filter(|column| !RESERVED.contains(&column.as_str()) && !known.contains(column));
    match known.len() + new.count() {
        ..=LEVELS => Ok(()),
        levels => Err(Status::invalid_argument(format!("that makes {levels} levels, over the limit of {LEVELS}"))),
    }
}

fn check_columns(columns: &[String]) -> Result<(), String> {
    for (at, column) in columns.iter().enumerate() {
        names::check_label("name of a level", column, names::LEVEL_BYTES)?;
        if ["", ALL, METER].contains(&column.as_str()) {
            return Err(format!("a level cannot be named `{column}`"));
        } else if columns[..at].contains(column) {
            return Err(format!("there are two columns named `{column}`"));
        }
    }
    Ok(())
}

/// Gives each cell one spelling, so that a row that says nothing new can be told.
fn check_row(columns: &[String], row: MeterRow, calendar: &Calendar) -> Result<DictionaryRow, String> {
    names::check_meter(&row.meter)?;
    if row.cells.len() != columns.len() {
        return Err(format!("the row has {} cells for {} columns", row.cells.len(), columns.len()));
    }
    let mut checked = DictionaryRow { meter: row.meter, from: None, cells: Vec::with_capacity(columns.len()) };
    let mut behaviours = Vec::new();
    for (column, cell) in columns.iter().zip(row.cells) {
        let cell = match (column.as_str(), cell.as_str()) {
            (FROM, time) => {
                checked.from = (!time.is_empty()).then(|| calendar.parse_time(time)).transpose()?;
                continue;
            }
            (_, "") | (NET | RESETS, "false") => String::new(),
            (NET | RESETS, "true") => cell,
            (NET | RESETS, _) => return Err(format!("`{column}` is `{cell:.64}`, not true or false")),
            (ROLLOVER | MULTIPLIER, _) => match decimal::parse(cell.as_bytes()) {
                Ok(number @ 1..) => decimal::format(number),
                Ok(_) => return Err(format!("the {column} `{cell:.64}` is not above 0")),
                Err(error) => return Err(format!("the {column} `{cell:.64}` {error}")),
            },
            (QUANTITY, _) => names::check_label(column, &cell, names::QUANTITY_BYTES).map(|()| cell)?,
            _ => names::check_label(column, &cell, names::MEMBER_BYTES).map(|()| cell)?,
        };
        behaviours.extend(BEHAVIOURS.into_iter().filter(|name| name == column && !cell.is_empty()));
        checked.cells.push(cell);
    }
    match behaviours[..] {
        [first, second, ..] => Err(format!("`{first}` and `{second}` each say what a fall means: give only one")),
        _ => Ok(checked),
    }
}
