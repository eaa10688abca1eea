//! One meter's rows, each with what became of it.

use std::collections::BTreeSet;

use tallygrid_proto::v1::{ListReadingsRequest, StoredReading};
use tonic::Status;

use super::{Emit, Query};
use crate::metering::dictionary::placement_at;
use crate::metering::row::{Row, RowKind};
use crate::metering::rules::{Exception, Point, Standing, standings};
use crate::metering::{decimal, names};

pub fn list(query: &Query, request: &ListReadingsRequest, emit: Emit<StoredReading>) -> Result<(), Status> {
    names::check_meter(&request.meter).map_err(Status::invalid_argument)?;
    let range = query.range(&request.from, &request.to)?;
    query.walk(&query.scope(&request.meter, None)?, |history| {
        let exceptions = history.derive().exceptions(history.profile);
        let judged = history.rows.iter().zip(standings(history.rows));
        let shown: Vec<_> =
            judged.filter(|(row, standing)| range.contains(&row.time) && *standing != Standing::Copy).collect();
        let loads: BTreeSet<u32> = shown.iter().map(|(row, _)| row.load).filter(|load| *load > 0).collect();
        let notes = query.wait(query.sources.loads.notes(&Vec::from_iter(loads)))?;
        shown.into_iter().try_for_each(|(row, standing)| {
            let has_value = !matches!(row.kind, RowKind::Void | RowKind::VoidLoad);
            emit(StoredReading {
                time: query.time(row.time),
                value: if has_value { decimal::format(row.value) } else { String::new() },
                quantity: placement_at(history.profile, row.time - 1).quantity.clone(),
                kind: row.kind.name().into(),
                seconds: row.seconds,
                status: status(row, standing, &exceptions).into(),
                load: row.load,
                note: notes.get(&row.load).cloned().unwrap_or_default(),
            })
        })
    })
}

fn status(row: &Row, standing: Standing, exceptions: &[Exception]) -> &'static str {
    match (standing, row.kind) {
        (Standing::Voided, _) => "voided",
        (Standing::Replaced, _) => "replaced",
        (_, RowKind::Accept | RowKind::Dismiss | RowKind::Void | RowKind::VoidLoad) => "counts",
        _ => {
            let later = &exceptions[exceptions.partition_point(|exception| exception.reading.time < row.time)..];
            let mut here = later.iter().take_while(|exception| exception.reading.time == row.time);
            here.find(|exception| exception.reading == Point::from(row)).map_or("counts", |found| found.verdict.name())
        }
    }
}
