//! Windows, their periods in a time zone, and times as text.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use jiff::civil::{Date, DateTime, ISOWeekDate, Time, Weekday};
use jiff::fmt::temporal::Pieces;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

const MINUTE: i64 = 60;
pub const HOUR: i64 = 60 * MINUTE;
pub const DAY: i64 = 24 * HOUR;
/// No reading is older: 1900-01-01T00:00:00Z.
pub const EARLIEST: i64 = -2_208_988_800;

/// The years 1000 to 8999, whose periods have labels that sort, and neighbours that exist.
pub const TIMES: Range<i64> = -30_610_224_000..221_845_392_000;
const FIXED_SECONDS: std::ops::RangeInclusive<i64> = 5 * MINUTE..=366 * DAY;
const UNITS: [(char, i64); 3] = [('d', DAY), ('h', HOUR), ('m', MINUTE)];

/// A way to cut time into periods.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Window {
    Hour,
    Day,
    Week,
    Month,
    Year,
    /// This many seconds, counted from 1970 in UTC.
    Fixed(i64),
}

impl FromStr for Window {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let named = [Self::Hour, Self::Day, Self::Week, Self::Month, Self::Year];
        let seconds = |(unit, seconds): (char, i64)| name.strip_suffix(unit)?.parse::<i64>().ok()?.checked_mul(seconds);
        let fixed = UNITS.into_iter().find_map(seconds).filter(|seconds| FIXED_SECONDS.contains(seconds));
        named.into_iter().find(|window| window.to_string() == name).or(fixed.map(Self::Fixed)).ok_or_else(|| {
            format!("`{name}` is not a window: use hour, day, week, month, year, or a length from 5m to 366d")
        })
    }
}

impl fmt::Display for Window {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Hour => out.write_str("hour"),
            Self::Day => out.write_str("day"),
            Self::Week => out.write_str("week"),
            Self::Month => out.write_str("month"),
            Self::Year => out.write_str("year"),
            Self::Fixed(seconds) => {
                let (unit, length) = UNITS.into_iter().find(|(_, length)| seconds % length == 0).unwrap_or(UNITS[2]);
                write!(out, "{}{unit}", seconds / length)
            }
        }
    }
}

/// The calendar of one time zone. Times are Unix seconds.
#[derive(Debug, Clone)]
pub struct Calendar {
    zone: TimeZone,
}

impl Calendar {
    pub fn new(zone: &str) -> Result<Self, String> {
        let unknown = |_| format!("`{zone}` is not a time zone: use a name such as Europe/Madrid");
        Ok(Self { zone: TimeZone::get(zone).map_err(unknown)? })
    }

    /// The zone's name as its database spells it.
    pub fn zone(&self) -> &str {
        self.zone.iana_name().unwrap_or("UTC")
    }

    /// The period that holds `time`.
    pub fn period(&self, window: Window, time: i64) -> Range<i64> {
        let time = time.clamp(TIMES.start, TIMES.end);
        let date = self.date(time);
        let (first, length) = match window {
            Window::Fixed(seconds) => {
                let start = time - time.rem_euclid(seconds);
                return start..start + seconds;
            }
            Window::Hour => return self.hour(time),
            Window::Day => (date, 1.day()),
            Window::Week => (date.saturating_sub(date.weekday().to_monday_zero_offset().days()), 1.week()),
            Window::Month => (date.first_of_month(), 1.month()),
            Window::Year => (date.first_of_year(), 1.year()),
        };
        self.midnight(first)..self.midnight(first.saturating_add(length))
    }

    /// The name of the period that holds `time`. Names sort by time, except within an hour that the clocks repeat.
    pub fn label(&self, window: Window, time: i64) -> String {
        let start = self.period(window, time).start;
        let format = match window {
            Window::Fixed(_) => return instant(start).to_string(),
            Window::Hour => return self.format_time(start),
            Window::Day => "%Y-%m-%d",
            Window::Week => "%G-W%V",
            Window::Month => "%Y-%m",
            Window::Year => "%Y",
        };
        self.date(start).strftime(format).to_string()
    }

    /// The period that a label names.
    pub fn labelled(&self, window: Window, label: &str) -> Option<Range<i64>> {
        let start = match window {
            Window::Fixed(_) | Window::Hour => label.parse::<Timestamp>().ok()?.as_second(),
            Window::Day => self.midnight(label.parse().ok()?),
            Window::Week => {
                let (year, week) = label.split_once("-W")?;
                self.midnight(ISOWeekDate::new(year.parse().ok()?, week.parse().ok()?, Weekday::Monday).ok()?.date())
            }
            Window::Month => self.midnight(format!("{label}-01").parse().ok()?),
            Window::Year => self.midnight(format!("{label}-01-01").parse().ok()?),
        };
        Some(self.period(window, start))
    }

    /// Reads RFC 3339, or a local date or time. A date, or the label of a week, month or year, is its start.
    pub fn parse_time(&self, text: &str) -> Result<i64, String> {
        let time = match Pieces::parse(text) {
            Ok(pieces) => match (pieces.time(), pieces.to_numeric_offset()) {
                (None, _) => Some(self.midnight(pieces.date())),
                (Some(_), Some(_)) => text.parse().ok().map(Timestamp::as_second),
                (Some(time), None) => Some(self.local(pieces.date().to_datetime(time))?),
            },
            Err(_) => [Window::Week, Window::Month, Window::Year]
                .into_iter()
                .find_map(|window| Some(self.labelled(window, text)?.start)),
        };
        time.filter(|time| TIMES.contains(time))
            .ok_or_else(|| format!("`{text:.64}` is not a time such as 2024-03-05 or 2024-03-05T01:00:00Z"))
    }

    /// The times from `from` and before `to`, either of which may be empty for no bound.
    pub fn parse_range(&self, from: &str, to: &str) -> Result<Range<i64>, String> {
        let bound = |text: &str, open| if text.is_empty() { Ok(open) } else { self.parse_time(text) };
        let range = bound(from, i64::MIN)?..bound(to, i64::MAX)?;
        if range.is_empty() {
            return Err(format!("the period from {from} to {to} is empty: its end is not included"));
        }
        Ok(range)
    }

    /// RFC 3339, with the zone's offset.
    pub fn format_time(&self, time: i64) -> String {
        let local = instant(time).to_zoned_datetime(self.zone.clone());
        if local.offset().is_zero() { instant(time).to_string() } else { local.strftime("%FT%T%:z").to_string() }
    }

    fn local(&self, time: DateTime) -> Result<i64, String> {
        let unclear = |_| format!("the clocks of {} skip or repeat {time}: add its offset", self.zone());
        self.zone.to_ambiguous_timestamp(time).unambiguous().map(Timestamp::as_second).map_err(unclear)
    }

    /// A day starts at its first midnight, even if the clocks then go back into the day before.
    fn date(&self, time: i64) -> Date {
        let date = self.zone.to_datetime(instant(time)).date();
        date.tomorrow().ok().filter(|tomorrow| self.midnight(*tomorrow) <= time).unwrap_or(date)
    }

    fn midnight(&self, date: Date) -> i64 {
        self.zone.to_timestamp(date.to_datetime(Time::midnight())).map_or(TIMES.end, Timestamp::as_second)
    }

    /// A local hour. Some zones change their clocks by half of one, which cuts it short.
    fn hour(&self, time: i64) -> Range<i64> {
        let start = time - (time + i64::from(self.zone.to_offset(instant(time)).seconds())).rem_euclid(HOUR);
        let before = self.zone.preceding(instant(time + 1)).next().map(|change| change.timestamp().as_second());
        let after = self.zone.following(instant(time)).next().map(|change| change.timestamp().as_second());
        start.max(before.unwrap_or(i64::MIN))..(start + HOUR).min(after.unwrap_or(i64::MAX))
    }
}

/// The time by this machine's clock.
pub fn now() -> i64 {
    Timestamp::now().as_second()
}

fn instant(time: i64) -> Timestamp {
    Timestamp::from_second(time).unwrap_or(if time < 0 { Timestamp::MIN } else { Timestamp::MAX })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_tile_time_and_their_labels_name_them() {
        for zone in ["UTC", "Europe/Madrid", "Australia/Lord_Howe", "America/St_Johns", "Pacific/Apia", "Asia/Beirut"] {
            let calendar = Calendar::new(zone).unwrap();
            for window in ["hour", "day", "week", "month", "year", "7h"].map(|name| name.parse().unwrap()) {
                let mut period = calendar.period(window, calendar.parse_time("2010-10-01").unwrap());
                while period.end < 1_326_000_000 {
                    assert_eq!(calendar.period(window, period.end - 1), period, "{zone} {window}");
                    let label = calendar.label(window, period.start);
                    assert_eq!(calendar.labelled(window, &label), Some(period.clone()), "{zone} {label}");
                    let next = calendar.period(window, period.end);
                    assert_eq!(next.start, period.end, "{zone} {label}");
                    period = next;
                }
            }
        }
    }

    #[test]
    fn a_local_time_that_the_clocks_skip_or_repeat_needs_its_offset() {
        let calendar = Calendar::new("europe/madrid").unwrap();
        let read = |text| calendar.parse_time(text).map(|time| calendar.format_time(time));
        assert_eq!(read("2024-03-05 01:00").unwrap(), "2024-03-05T01:00:00+01:00");
        assert_eq!(read("2024-10-27T00:30:00Z").unwrap(), "2024-10-27T02:30:00+02:00");
        assert_eq!(read("2024-07").unwrap(), "2024-07-01T00:00:00+02:00");
        assert!(read("2024-10-27 02:30").unwrap_err().contains("Europe/Madrid skip or repeat"));
        assert!(read("2024-03-31 02:30").is_err() && read("2024-02-30").is_err() && read("9999-12-31").is_err());
    }

    #[test]
    fn a_fixed_window_has_one_name() {
        assert_eq!("120m".parse::<Window>().unwrap().to_string(), "2h");
        assert!(["1m", "0d", "-1h", "400d", "days", ""].iter().all(|name| name.parse::<Window>().is_err()));
    }
}
