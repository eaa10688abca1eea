//! Totals that no counter holds: those of single meters, and the parts of one member's totals.

use std::collections::{BTreeMap, BTreeSet};

use tallygrid_proto::v1::{RollupRequest, Total};
use tonic::Status;

use super::counters::{Cell, Counters, Selection};
use super::{Emit, Query, Scope, level_place};
use crate::metering::dictionary::{ALL, METER};
use crate::metering::totals::Sum;

pub fn rollup(query: &Query, request: &RollupRequest, emit: Emit<Total>) -> Result<(), Status> {
    if request.follow {
        return Err(Status::invalid_argument("only whole members can be followed, not meters or parts of a member"));
    }
    let by_meter = request.level == METER;
    let level = (!by_meter && request.level != ALL).then(|| level_place(&query.outline, &request.level)).transpose()?;
    let scope = query.scope(if by_meter { &request.member } else { "" }, request.within.as_ref())?;
    let selection = Selection::new(&query.outline, request)?;
    let mut emit_all = |sums: &mut BTreeMap<Cell, Sum>| {
        let wanted =
            |((member, ..), sum): &(Cell, Sum)| sum.seconds != 0 && ["", member].contains(&request.member.as_str());
        std::mem::take(sums).into_iter().filter(wanted).try_for_each(|(cell, sum)| emit(selection.total(cell, sum)))
    };

    if let Some(children) = level.and_then(|level| whole_children(query, &scope, level))
        && let Ok(mut counters) = Counters::new(&query.outline, request)
    {
        query.wait(counters.read(&query.sources))?;
        counters.sums.retain(|(member, ..), _| children.contains(member));
        return emit_all(&mut counters.sums);
    }

    let mut sums: BTreeMap<Cell, Sum> = BTreeMap::new();
    query.walk(&scope, |history| {
        if by_meter && sums.first_key_value().is_some_and(|((meter, ..), _)| meter != history.meter) {
            emit_all(&mut sums)?;
        }
        let steps = history.derive().steps;
        for (placement, stay) in scope.stays(history.profile, &selection.range) {
            let member = level.map_or(if by_meter { history.meter } else { ALL }, |level| &placement.members[level]);
            let (mut period, mut sum) = (0..0, &mut Sum::default());
            for (step, mut time) in query.booked_in(&steps, stay) {
                while !time.is_empty() {
                    if !period.contains(&time.start) {
                        period = selection.calendar.period(selection.window, time.start);
                        sum = sums.entry((member.into(), period.start, placement.quantity.clone())).or_default();
                    }
                    let until = time.end.min(period.end);
                    *sum += query.attribution.part(step, placement.multiplier, time.start..until);
                    time.start = until;
                }
            }
        }
        Ok(())
    })?;
    emit_all(&mut sums)
}

/// The members of a level that are in the scope, provided that none of them is ever outside it. Their counters are then
/// the answer.
fn whole_children(query: &Query, scope: &Scope, level: usize) -> Option<BTreeSet<String>> {
    let dictionary = query.sources.catalog.dictionary();
    // The empty id stands for the meters that the dictionary does not name.
    let enriched = dictionary.enrich(dictionary.meters().map(|meter| &**meter).chain([""]), query.outline.change);
    let (mut inside, mut outside) = (BTreeSet::new(), BTreeSet::new());
    for placement in enriched.profiles.iter().flat_map(|profile| &profile.placements) {
        if scope.admits(placement) { &mut inside } else { &mut outside }.insert(placement.members[level].clone());
    }
    (scope.meter.is_none() && inside.is_disjoint(&outside)).then_some(inside)
}
