//! Acts: checked against a meter's history, then sent down the stream like any reading.

use tallygrid_proto::v1::{Act, SettleRequest, SettleResponse, VoidLoadRequest, VoidLoadResponse};
use tonic::Status;

use super::{History, Query, Scope};
use crate::metering::calendar::now;
use crate::metering::dictionary::placement_at;
use crate::metering::ingest::check_time;
use crate::metering::loads::check_reason;
use crate::metering::packer::Packers;
use crate::metering::row::{Row, RowKind};
use crate::metering::rules::{Standing, standings};
use crate::metering::{decimal, names};

pub fn settle(query: &Query, request: SettleRequest) -> Result<SettleResponse, Status> {
    let SettleRequest { meter, quantity, .. } = &request;
    names::check_meter(meter).map_err(Status::invalid_argument)?;
    check_reason(&request.reason)?;
    let time = query.outline.calendar.parse_time(&request.time).map_err(Status::invalid_argument)?;
    check_time(time, now()).map_err(Status::invalid_argument)?;

    // Each series that the request could mean, and the act's rows for it.
    let mut candidates = Vec::new();
    query.walk_as_of(stored_offsets(query)?, &query.scope(meter, None)?, |history| {
        let label = names::split_series(history.series).1;
        if ["", label, &placement_at(history.profile, time - 1).quantity].contains(&quantity.as_str()) {
            candidates.push((history.series.to_owned(), rows(&request, time, &history)));
        }
        Ok(())
    })?;
    if candidates.iter().any(|(_, rows)| rows.is_ok()) {
        candidates.retain(|(_, rows)| rows.is_ok());
    } else {
        candidates.truncate(1);
    }
    if candidates.len() > 1 {
        let labels: Vec<_> =
            candidates.iter().map(|(series, _)| format!("`{}`", names::split_series(series).1)).collect();
        return Err(Status::invalid_argument(format!("name the quantity: `{meter}` has {}", labels.join(" and "))));
    }
    let no_readings = || Status::not_found(format!("the meter `{meter}` has no such readings"));
    let (series, rows) = candidates.pop().ok_or_else(no_readings)?;
    let rows = rows?;

    let act = request.act().as_str_name().trim_start_matches("ACT_").to_lowercase();
    let description = format!("{act} {meter} at {}", query.time(time));
    let load = query.wait(query.sources.loads.begin_act(description, request.reason, request.id))?;
    append(query, load, rows.into_iter().map(|row| (series.as_str(), row)))?;
    Ok(SettleResponse { load })
}

pub fn void_load(query: &Query, request: VoidLoadRequest) -> Result<VoidLoadResponse, Status> {
    let VoidLoadRequest { load, reason, id } = request;
    check_reason(&reason)?;
    if load == 0 {
        return Err(Status::invalid_argument("loads are numbered from 1"));
    }
    query.wait(query.sources.loads.check_exists(load))?;
    let (mut voids, mut rows) = (Vec::new(), 0);
    // As stored, so that the void holds whichever series the dictionary joins.
    query.read_histories(stored_offsets(query)?, &Scope::default(), |page| {
        for (series, history) in page {
            let mut brought = history.iter().filter(|row| row.load == load);
            if let Some(first) = brought.next() {
                let void = Row { time: first.time, value: load.into(), kind: RowKind::VoidLoad, ..Row::default() };
                voids.push((series, void));
                rows += 1 + brought.count() as u64;
            }
        }
        Ok(())
    })?;
    let act = query.wait(query.sources.loads.begin_act(format!("void load {load}"), reason, id))?;
    append(query, act, voids.iter().map(|(series, row)| (series.as_str(), *row)))?;
    query.wait(query.sources.loads.finish_void(act, load))?;
    Ok(VoidLoadResponse { meters: voids.len() as u64, rows })
}

/// The rows of an act, if it makes sense for this series.
fn rows(request: &SettleRequest, time: i64, history: &History) -> Result<Vec<Row>, Status> {
    let row = |kind, value| Row { time, value, kind, ..Row::default() };
    let number = |name, text: &str| {
        decimal::parse(text.as_bytes())
            .map_err(|error| Status::invalid_argument(format!("the {name} `{text:.64}` {error}")))
    };
    let missing = |what| Status::not_found(format!("the meter `{}` has no {what} at {}", history.meter, request.time));
    // The version that counts, or else the last.
    let reading = || {
        let here = history.rows.iter().zip(standings(history.rows)).filter(|(row, _)| {
            row.time == time && matches!(row.kind, RowKind::Register | RowKind::Interval | RowKind::Correct)
        });
        here.max_by_key(|(_, standing)| *standing == Standing::Counts)
            .map(|(row, _)| row)
            .ok_or_else(|| missing("reading"))
    };
    let exception = || {
        let exceptions = history.derive().exceptions(history.profile);
        exceptions.into_iter().find(|exception| exception.reading.time == time)
    };
    Ok(match request.act() {
        Act::Unspecified => return Err(Status::invalid_argument("the request names no act")),
        Act::Accept => match exception() {
            Some(found) if found.verdict.can_be_accepted() && (found.size >= 0 || found.verdict.is_booked()) => {
                vec![row(RowKind::Accept, found.reading.value)]
            }
            Some(found) => {
                return Err(Status::failed_precondition(format!(
                    "this {} has no step to accept: dismiss it, void or correct the reading, or declare a swap",
                    found.verdict.name()
                )));
            }
            // An accepted leap may be no exception any more, and the call must be safe to repeat.
            None if history.rows.iter().any(|row| row.time == time && row.kind == RowKind::Accept) => {
                vec![row(RowKind::Accept, reading()?.value)]
            }
            None => return Err(missing("exception")),
        },
        Act::Dismiss => vec![row(RowKind::Dismiss, exception().ok_or_else(|| missing("exception"))?.reading.value)],
        Act::Void => reading().map(|_| vec![row(RowKind::Void, 0)])?,
        Act::Correct => {
            vec![Row { seconds: reading()?.seconds, ..row(RowKind::Correct, number("value", &request.value)?) }]
        }
        Act::Swap if history.rows.iter().all(|row| row.kind != RowKind::Register) => {
            return Err(Status::failed_precondition(format!("the meter `{}` has no register to swap", history.meter)));
        }
        Act::Swap => vec![
            row(RowKind::SwapOld, number("last old value", &request.value)?),
            row(RowKind::SwapNew, number("first new value", &request.new_value)?),
        ],
    })
}

/// The end of the stream: an act must see all that was acknowledged before it, whether analysis has or not.
fn stored_offsets(query: &Query) -> Result<Vec<u64>, Status> {
    query.wait(query.sources.stream.ends())
}

fn append<'a>(query: &Query, load: u32, rows: impl Iterator<Item = (&'a str, Row)>) -> Result<(), Status> {
    let partitions = query.wait(query.sources.stream.partitions())?.len();
    let mut packers = Packers::new(partitions, load, "");
    rows.for_each(|(series, row)| packers.push_series(names::split_series(series).0, series, row));
    query.wait(query.sources.stream.append(packers.finish()))
}
