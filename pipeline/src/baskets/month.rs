//! Months in UTC, which is all the calendar that sharding needs.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Result};
use jiff::Timestamp;
use jiff::civil::date;
use jiff::tz::Offset;
use tallygrid_proto::v1::BasketPeriod;

/// Counted from January of the year 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Month(pub u32);

impl Month {
    /// The first and last months also stand for all time before and after them.
    pub const FIRST: Self = Self(0);
    pub const LAST: Self = Self(9999 * 12 + 11);

    pub const fn january(year: u32) -> Self {
        Self(year * 12)
    }

    pub fn of(time: i64) -> Self {
        let Ok(instant) = Timestamp::from_second(time) else { return if time < 0 { Self::FIRST } else { Self::LAST } };
        let civil = Offset::UTC.to_datetime(instant);
        Self((i32::from(civil.year()) * 12 + i32::from(civil.month()) - 1).max(0).cast_unsigned())
    }

    /// Unix seconds.
    fn start(self) -> i64 {
        let day = date((self.0 / 12) as i16, (self.0 % 12 + 1) as i8, 1);
        day.duration_since(date(1970, 1, 1)).as_secs()
    }
}

/// The Unix seconds that fall in some months.
pub fn seconds(months: &RangeInclusive<Month>) -> RangeInclusive<i64> {
    let (from, to) = (*months.start(), *months.end());
    let first = if from == Month::FIRST { i64::MIN } else { from.start() };
    first..=if to == Month::LAST { i64::MAX } else { Month(to.0 + 1).start() - 1 }
}

pub fn months(period: &BasketPeriod) -> Result<RangeInclusive<Month>> {
    Ok(period.from_month.parse()?..=period.to_month.parse()?)
}

impl FromStr for Month {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |(year, month): (&str, &str)| Some((year.parse::<u32>().ok()?, month.parse::<u32>().ok()?));
        let parts = text.split_once('-').and_then(parse).filter(|parts| matches!(parts, (0..=9999, 1..=12)));
        let (year, month) = parts.with_context(|| format!("`{text}` is not a month such as 2024-01"))?;
        Ok(Self(year * 12 + month - 1))
    }
}

impl fmt::Display for Month {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:04}-{:02}", self.0 / 12, self.0 % 12 + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_second_lies_in_the_month_that_it_is_said_to() {
        let new_year = 1_704_067_200;
        assert_eq!([new_year - 1, new_year].map(|time| Month::of(time).to_string()), ["2023-12", "2024-01"]);
        for time in [i64::MIN, -70_000_000_000, -1, 0, new_year - 1, new_year, 253_402_300_799, i64::MAX] {
            let month = Month::of(time);
            assert!(seconds(&(month..=month)).contains(&time), "{time}");
            assert_eq!(month.to_string().parse::<Month>().unwrap(), month);
        }
    }
}
