//! What is set aside or looks wrong, largest first.

use std::cmp::Reverse;
use std::ops::Range;

use tallygrid_proto::v1::{ListExceptionsRequest, ListExceptionsResponse, MeterException};
use tonic::Status;

use super::Query;
use super::ranking::{Ranking, ranked_rows};
use crate::metering::decimal;
use crate::metering::dictionary::placement_at;
use crate::metering::rules::Exception;

const DEFAULT_EXCEPTIONS: usize = 100;

pub fn list(query: &Query, request: &ListExceptionsRequest) -> Result<ListExceptionsResponse, Status> {
    let range = query.range(&request.from, &request.to)?;
    let scope = query.scope(&request.meter, request.within.as_ref())?;
    let mut ranking = Ranking::new(ranked_rows(request.limit, DEFAULT_EXCEPTIONS)?);
    query.walk(&scope, |history| {
        let stays = scope.stays(history.profile, &range);
        let is_open =
            |exception: &Exception| !exception.settled && stays.iter().any(|(_, stay)| touches(exception, stay));
        for exception in history.derive().exceptions(history.profile).into_iter().filter(is_open) {
            let Exception { verdict, previous, reading, size, .. } = exception;
            let placement = placement_at(history.profile, reading.time - 1);
            let size = decimal::scale(size, placement.multiplier, decimal::ONE);
            ranking.offer(Reverse(size.abs()), || MeterException {
                meter: history.meter.into(),
                quantity: placement.quantity.clone(),
                time: query.time(reading.time),
                value: decimal::format(reading.value),
                kind: verdict.name().into(),
                size: decimal::format(size),
                previous_time: query.time(previous.time),
                previous_value: decimal::format(previous.value),
            });
        }
        Ok(())
    })?;
    Ok(ListExceptionsResponse { count: ranking.offered, exceptions: ranking.rows.into_values().collect() })
}

/// Whether the reading in question, or the time since the last one that counts, lies in a range.
pub fn touches(exception: &Exception, range: &Range<i64>) -> bool {
    exception.previous.time < range.end && exception.reading.time >= range.start
}
