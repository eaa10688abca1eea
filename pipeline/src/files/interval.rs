//! The length of interval readings: as given, or as the gaps between a meter's rows show it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use jiff::civil::Time;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Span, Timestamp};

use crate::metering::calendar::{DAY, HOUR};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Length {
    Seconds(i64),
    /// Of the calendar, so 23 to 25 hours each.
    Days(i64),
    Months(i64),
}

impl FromStr for Length {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let length = |span: Span| {
            let months = i64::from(span.get_years()) * 12 + i64::from(span.get_months());
            let days = i64::from(span.get_weeks() * 7 + span.get_days());
            let seconds = SignedDuration::try_from(span.years(0).months(0).weeks(0).days(0)).ok()?.as_secs();
            match (months, days, seconds) {
                (1..=12, 0, 0) => Some(Self::Months(months)),
                (0, 1..=366, 0) => Some(Self::Days(days)),
                (0, 0, 1..) if seconds <= 366 * DAY => Some(Self::Seconds(seconds)),
                _ => None,
            }
        };
        text.parse().ok().and_then(length).ok_or("expected auto, or a length up to a year, such as 30m, 1h, 1d or 1mo")
    }
}

impl Display for Length {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Seconds(seconds) => write!(f, "{:#}", SignedDuration::from_secs(seconds)),
            Self::Days(days) => write!(f, "{days}d"),
            Self::Months(months) => write!(f, "{months}mo"),
        }
    }
}

impl Length {
    /// The instant this far after `time`, or before it if `sign` is -1. Days and months are those of the zone if the
    /// time was written as a local one or is midnight there, and otherwise those of UTC.
    pub fn from(self, time: i64, sign: i64, zone: &TimeZone, is_local: bool) -> Option<i64> {
        let span = match self {
            Self::Seconds(seconds) => return Some(time + sign * seconds),
            Self::Days(days) => Span::new().days(sign * days),
            Self::Months(months) => Span::new().months(sign * months),
        };
        let instant = Timestamp::from_second(time).ok()?;
        let zone = if is_local || zone.to_datetime(instant).time() == Time::midnight() { zone } else { &TimeZone::UTC };
        Some(zone.to_timestamp(zone.to_datetime(instant).checked_add(span).ok()?).ok()?.as_second())
    }

    fn of_gap(seconds: i64) -> Self {
        match (seconds + HOUR) / DAY {
            days if days == 0 || (seconds - days * DAY).abs() > HOUR => Self::Seconds(seconds),
            28..=31 => Self::Months(1),
            days => Self::Days(days.min(366)),
        }
    }

    /// The gap that is usual between the times of a series, which must be the same for every series that shows one.
    pub fn detect(mut series_and_times: Vec<(u64, i64)>) -> Result<Self> {
        const ASK: &str = "give --interval, such as 30m";
        /// A series with fewer gaps of one length says too little to contradict the others.
        const TELLING_GAPS: usize = 5;

        series_and_times.sort_unstable();
        series_and_times.dedup();
        let gaps = |times: &[(u64, i64)]| times.windows(2).map(|two| Self::of_gap(two[1].1 - two[0].1)).collect();
        let gaps: Vec<Vec<Self>> = series_and_times.chunk_by(|one, other| one.0 == other.0).map(gaps).collect();
        let (length, _) = usual(gaps.iter().flatten())
            .with_context(|| format!("the times do not show how long an interval is: {ASK}"))?;
        for (other, count) in gaps.iter().filter_map(|gaps| usual(gaps.iter())) {
            ensure!(
                other == length || count < TELLING_GAPS,
                "some meters have a row every {length} and others every {other}: load them apart, or {ASK}"
            );
        }
        Ok(length)
    }
}

/// The length that at least half of the gaps have, and how many have it.
fn usual<'a>(gaps: impl Iterator<Item = &'a Length>) -> Option<(Length, usize)> {
    let mut counts = BTreeMap::new();
    gaps.for_each(|&gap| *counts.entry(gap).or_insert(0) += 1);
    let all: usize = counts.values().sum();
    counts.into_iter().min_by_key(|&(_, count)| Reverse(count)).filter(|&(_, count)| 2 * count >= all)
}
