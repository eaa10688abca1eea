//! What each meter used in a period.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::{HashSet, HashSetExt};
use tallygrid_proto::v1::{BillRequest, MeterBill, TopMetersRequest, TopMetersResponse};
use tonic::Status;

use super::exceptions::touches;
use super::ranking::{Ranking, ranked_rows};
use super::{Emit, History, Query, Scope};
use crate::metering::decimal;
use crate::metering::rules::Step;
use crate::metering::totals::{Attribution, Sum};

const DEFAULT_TOP: usize = 10;

pub fn bill(query: &Query, request: &BillRequest, emit: Emit<MeterBill>) -> Result<(), Status> {
    let range = query.range(&request.from, &request.to)?;
    let scope = query.scope(&request.meter, request.within.as_ref())?;
    let mut read = HashSet::new();
    query.walk(&scope, |history| {
        read.insert(history.meter.to_owned());
        bills(query, &history, &scope, &range).into_iter().try_for_each(|(_, bill)| emit(bill))
    })?;
    for (meter, profile) in query.listed_meters(&scope, false).into_iter().filter(|(meter, _)| !read.contains(&**meter))
    {
        if let Some((placement, _)) = scope.stays(&profile, &range).pop() {
            let (meter, quantity) = (meter.to_string(), placement.quantity.clone());
            emit(MeterBill { meter, quantity, problem: "it has never been read".into(), ..MeterBill::default() })?;
        }
    }
    Ok(())
}

pub fn top(query: &Query, request: &TopMetersRequest) -> Result<TopMetersResponse, Status> {
    let (range, limit) = (query.range(&request.from, &request.to)?, ranked_rows(request.limit, DEFAULT_TOP)?);
    let scope = query.scope("", request.within.as_ref())?;
    let mut rankings = BTreeMap::new();
    query.walk(&scope, |history| {
        for (sum, bill) in bills(query, &history, &scope, &range).into_iter().filter(|(sum, _)| sum.seconds > 0) {
            let ranking = rankings.entry(bill.quantity.clone()).or_insert_with(|| Ranking::new(limit));
            ranking.offer(Reverse(sum.amount), || bill);
        }
        Ok(())
    })?;
    Ok(TopMetersResponse { bills: rankings.into_values().flat_map(|ranking| ranking.rows.into_values()).collect() })
}

/// A series' use of one quantity.
#[derive(Default)]
struct Usage<'a> {
    sum: Sum,
    /// The time for which the series had this quantity.
    stays: Vec<Range<i64>>,
    /// The steps in which its coverage begins and ends, and when.
    first: Option<(&'a Step, i64)>,
    last: Option<(&'a Step, i64)>,
}

/// One for each quantity that the dictionary gives the series during the period.
fn bills(query: &Query, history: &History, scope: &Scope, range: &Range<i64>) -> Vec<(Sum, MeterBill)> {
    let derived = history.derive();
    let mut usages: BTreeMap<&str, Usage> = BTreeMap::new();
    for (placement, stay) in scope.stays(history.profile, range) {
        let usage = usages.entry(&placement.quantity).or_default();
        for (step, time) in query.booked_in(&derived.steps, stay.clone()) {
            usage
                .first
                .get_or_insert((step, if query.attribution == Attribution::End { step.start } else { time.start }));
            usage.last = Some((step, time.end));
            usage.sum += query.attribution.part(step, placement.multiplier, time);
        }
        usage.stays.push(stay);
    }

    let exceptions = derived.exceptions(history.profile);
    let bill = |(quantity, usage): (&str, Usage)| {
        let register = |edge: Option<(&Step, i64)>| {
            let (step, time) = edge?;
            Some((decimal::format(step.register_at(time)?), step.start < time && time < step.end))
        };
        let (opening, opening_interpolated) = register(usage.first).unwrap_or_default();
        let (closing, closing_interpolated) = register(usage.last).unwrap_or_default();
        let open = exceptions.iter().filter(|exception| usage.stays.iter().any(|stay| touches(exception, stay)));
        let bill = MeterBill {
            meter: history.meter.into(),
            quantity: quantity.into(),
            total: if usage.sum.seconds > 0 { decimal::format(usage.sum.amount) } else { String::new() },
            opening,
            closing,
            opening_interpolated,
            closing_interpolated,
            covered_seconds: usage.sum.seconds,
            exceptions: open.filter(|exception| !exception.settled).count() as u32,
            problem: problem(query, &usage, &derived.steps),
        };
        (usage.sum, bill)
    };
    usages.into_iter().map(bill).collect()
}

fn problem(query: &Query, usage: &Usage, steps: &[Step]) -> String {
    let (Some(first), Some(last)) = (steps.first(), steps.last()) else {
        return "it has no two readings that count".into();
    };
    let (start, end) = (usage.stays[0].start, usage.stays[usage.stays.len() - 1].end);
    let mut problems = Vec::new();
    if start > i64::MIN && first.start > start || first.start >= end {
        problems.push(format!("its readings begin at {}", query.time(first.start)));
    }
    if end < i64::MAX && last.end < end || last.end <= start {
        problems.push(format!("its readings end at {}", query.time(last.end)));
    }
    let spanned =
        usage.stays.iter().map(|stay| stay.end.min(last.end).saturating_sub(stay.start.max(first.start)).max(0));
    let has_gaps = query.attribution == Attribution::Spread && usage.sum.seconds < spanned.sum();
    if has_gaps || usage.sum.seconds == 0 && problems.is_empty() {
        problems.push("its readings leave a gap".into());
    }
    problems.join("; ")
}
