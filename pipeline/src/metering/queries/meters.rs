//! Lists of meters: what the dictionary says of them, and which have fallen silent.

use std::collections::BTreeMap;

use tallygrid_proto::v1::{ListMetersRequest, ListSilentMetersRequest, ListedMeter, MeterPlacement, SilentMeter};
use tonic::Status;

use super::{Emit, Query, Scope, level_place};
use crate::metering::calendar::{DAY, now};
use crate::metering::decimal;
use crate::metering::dictionary::{ALL, placement_at};
use crate::metering::row::RowKind;
use crate::metering::rules::{Standing, standings};

pub fn list(query: &Query, request: &ListMetersRequest, emit: Emit<ListedMeter>) -> Result<(), Status> {
    let mut meters: Vec<Option<&String>> = request.meters.iter().map(Some).collect();
    meters.sort_unstable();
    meters.dedup();
    meters.extend(meters.is_empty().then_some(None));
    let scopes = meters.into_iter().map(|meter| Scope { meter: meter.cloned(), within: None });
    for (meter, profile) in scopes.flat_map(|scope| query.listed_meters(&scope, false)) {
        for MeterPlacement { from, members, quantity, multiplier, rollover, net, resets } in profile.placements.clone()
        {
            emit(ListedMeter {
                meter: meter.to_string(),
                from: if from == i64::MIN { String::new() } else { query.time(from) },
                members,
                quantity,
                multiplier: decimal::format(multiplier),
                rollover: if rollover == 0 { String::new() } else { decimal::format(rollover) },
                net,
                resets,
            })?;
        }
    }
    Ok(())
}

pub fn silent(query: &Query, request: &ListSilentMetersRequest, emit: Emit<SilentMeter>) -> Result<(), Status> {
    let level = match request.level.as_str() {
        "" => (!query.outline.layout.levels.is_empty()).then_some(0),
        ALL => None,
        level => Some(level_place(&query.outline, level)?),
    };
    let since = query.range(&request.since, "")?.start;
    let (scope, now) = (query.scope("", request.within.as_ref())?, now());

    // Each meter's last reading, by the member that it is under now.
    let mut last_times: BTreeMap<(String, String), Option<i64>> = BTreeMap::new();
    let mut note = |meter: &str, placement: &MeterPlacement, time: Option<i64>| {
        if scope.admits(placement) {
            let member = level.map_or(ALL, |level| &placement.members[level]);
            let last = last_times.entry((member.into(), meter.into())).or_default();
            *last = time.max(*last);
        }
    };
    let mut newest = None;
    // The whole fleet sets the default, or a member that has fallen silent as one would never show.
    let everyone = Scope::default();
    query.walk(if request.since.is_empty() { &everyone } else { &scope }, |history| {
        let last = history.rows.iter().zip(standings(history.rows)).rev().find(|(row, standing)| {
            *standing != Standing::Voided && matches!(row.kind, RowKind::Register | RowKind::Interval)
        });
        let time = last.map(|(row, _)| row.time);
        newest = newest.max(time);
        note(history.meter, placement_at(history.profile, now), time);
        Ok(())
    })?;
    query
        .listed_meters(&scope, false)
        .iter()
        .for_each(|(meter, profile)| note(meter, placement_at(profile, now), None));

    let since = if request.since.is_empty() { newest.unwrap_or(now) - DAY } else { since };
    last_times.into_iter().filter(|(_, last)| *last < Some(since)).try_for_each(|((member, meter), last)| {
        emit(SilentMeter { member, meter, last_time: last.map(|time| query.time(time)).unwrap_or_default() })
    })
}
