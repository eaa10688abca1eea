//! Times as files write them.

use std::str::FromStr;

use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::tz::Offset;

use super::choice::{Choice, Fault};
use crate::metering::calendar::DAY;
use crate::metering::decimal;

const DAY_FIRST: usize = 0;
const MONTH_FIRST: usize = 1;
const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
const UNKNOWN: Fault = Fault::Invalid("is not a time in a known form (--time-format describes others)");
const NO_SUCH_TIME: Fault = Fault::Invalid("is no such time");

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Written {
    /// Unix seconds.
    Instant(i64),
    /// What a wall clock showed, in seconds since it showed 1970-01-01 00:00.
    Local(i64),
}

/// What `--time-format` says.
#[derive(Debug, Clone)]
pub enum TimeFormat {
    DayFirst,
    MonthFirst,
    /// Days since 1899-12-30, which is how a spreadsheet writes a date that has lost its format.
    Spreadsheet,
    Strptime(String),
}

impl FromStr for TimeFormat {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "day-first" => Ok(Self::DayFirst),
            "month-first" => Ok(Self::MonthFirst),
            "spreadsheet" => Ok(Self::Spreadsheet),
            _ if text.contains('%') => Ok(Self::Strptime(text.into())),
            _ => Err("expected day-first, month-first, spreadsheet, or a pattern such as '%d/%m/%y %H:%M'"),
        }
    }
}

#[derive(Default)]
pub struct TimeReader {
    format: Option<TimeFormat>,
    pub order: Choice,
}

impl TimeReader {
    pub fn new(format: Option<&TimeFormat>) -> Self {
        let order = match format {
            Some(TimeFormat::DayFirst) => Some(DAY_FIRST),
            Some(TimeFormat::MonthFirst) => Some(MONTH_FIRST),
            _ => None,
        };
        Self { format: format.cloned(), order: Choice::given(order) }
    }

    pub fn recognises(text: &[u8]) -> bool {
        !matches!(Self::default().read(text), Err(Fault::Invalid(_)))
    }

    /// Fractions of a second are dropped.
    pub fn read(&mut self, text: &[u8]) -> Result<Written, Fault> {
        const MISFIT: Fault = Fault::Invalid("does not fit --time-format");
        match &self.format {
            Some(TimeFormat::Strptime(pattern)) => return by_pattern(pattern, text).ok_or(MISFIT),
            Some(TimeFormat::Spreadsheet) => return by_day_number(text).ok_or(MISFIT),
            _ => {}
        }
        let mut rest = Scanner(text);
        let midnight = match rest.digits() {
            (year, 4) => {
                let month = rest.date_gap().month().ok_or(UNKNOWN)?.0;
                date(year, month, rest.date_gap().number(2).ok_or(UNKNOWN)?)?
            }
            (day, 8) => date(day / 10_000, day / 100 % 100, day % 100)?,
            (_, 12 | 14) => {
                rest = Scanner(&text[8..]);
                let day = Scanner(&text[..8]).digits().0;
                date(day / 10_000, day / 100 % 100, day % 100)?
            }
            (count, digits @ (9 | 10 | 13 | 16 | 19)) => {
                rest.fraction();
                let seconds = count / 10_i64.pow(digits.saturating_sub(10) as u32);
                return if rest.0.is_empty() { Ok(Written::Instant(seconds)) } else { Err(UNKNOWN) };
            }
            (_, 5) => return Err(Fault::Invalid("looks like a count of days: give --time-format spreadsheet")),
            (_, 0..=2) => {
                rest = Scanner(text);
                self.year_last(&mut rest)?
            }
            _ => return Err(UNKNOWN),
        };
        let local = midnight + rest.time_of_day()?;
        Ok(rest.offset()?.map_or(Written::Local(local), |offset| Written::Instant(local - offset)))
    }

    fn year_last(&mut self, rest: &mut Scanner) -> Result<i64, Fault> {
        let (first, first_is_named) = rest.month().ok_or(UNKNOWN)?;
        let (second, second_is_named) = rest.date_gap().month().ok_or(UNKNOWN)?;
        let year = match rest.date_gap().digits() {
            (year, 4) => year,
            (year, 2) if self.order.chosen().is_some() => 2000 + year,
            (_, 2) => return Err(Fault::Invalid("has no full year: give --time-format day-first or month-first")),
            _ => return Err(UNKNOWN),
        };
        let under = |order| if order == DAY_FIRST { date(year, second, first) } else { date(year, first, second) };
        match (first_is_named, second_is_named) {
            (false, false) => self.order.read(under),
            (false, true) => under(DAY_FIRST),
            (true, false) => under(MONTH_FIRST),
            (true, true) => Err(UNKNOWN),
        }
    }

    pub fn describe(&self) -> Option<&str> {
        match &self.format {
            Some(TimeFormat::Strptime(pattern)) => Some(pattern),
            Some(TimeFormat::Spreadsheet) => Some("days since 1899-12-30"),
            _ => self.order.chosen().map(|order| if order == DAY_FIRST { "day first" } else { "month first" }),
        }
    }
}

fn date(year: i64, month: i64, day: i64) -> Result<i64, Fault> {
    let date = Date::new(year as i16, month as i8, day as i8).map_err(|_| NO_SUCH_TIME)?;
    local_seconds(date.into()).ok_or(NO_SUCH_TIME)
}

fn local_seconds(clock: DateTime) -> Option<i64> {
    Some(Offset::UTC.to_timestamp(clock).ok()?.as_second())
}

fn by_day_number(text: &[u8]) -> Option<Written> {
    const UNIX_EPOCH: i64 = 25_569;
    let millionths = decimal::parse(str::from_utf8(text).ok()?.replace(',', ".").as_bytes()).ok()?;
    Some(Written::Local(decimal::scale(millionths, DAY, decimal::ONE) as i64 - UNIX_EPOCH * DAY))
}

fn by_pattern(pattern: &str, text: &[u8]) -> Option<Written> {
    let parts = BrokenDownTime::parse(pattern, text).ok()?;
    if parts.offset().is_some() || parts.timestamp().is_some() {
        return Some(Written::Instant(parts.to_timestamp().ok()?.as_second()));
    }
    let time = if parts.hour().is_some() { parts.to_time().ok()? } else { Time::midnight() };
    let local = local_seconds(parts.to_date().ok()?.to_datetime(time))?;
    // A pattern that spells out the Z of UTC still means UTC.
    Some(if text.ends_with(b"Z") && pattern.ends_with('Z') { Written::Instant(local) } else { Written::Local(local) })
}

struct Scanner<'a>(&'a [u8]);

impl Scanner<'_> {
    fn take(&mut self, most: usize, wanted: impl Fn(u8) -> bool) -> &[u8] {
        let length = self.0.iter().take(most).take_while(|&&byte| wanted(byte)).count();
        let taken;
        (taken, self.0) = self.0.split_at(length);
        taken
    }

    fn word(&mut self, word: &str) -> bool {
        let found = self.0.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word.as_bytes()));
        self.0 = &self.0[if found { word.len() } else { 0 }..];
        found
    }

    fn some_digits(&mut self, most: usize) -> (i64, usize) {
        let digits = self.take(most, |byte| byte.is_ascii_digit());
        let add = |number: i64, digit: &u8| number.saturating_mul(10).saturating_add(i64::from(digit - b'0'));
        (digits.iter().fold(0, add), digits.len())
    }

    /// A number, and how many digits it had.
    fn digits(&mut self) -> (i64, usize) {
        self.some_digits(usize::MAX)
    }

    fn number(&mut self, most_digits: usize) -> Option<i64> {
        let (number, digits) = self.some_digits(most_digits);
        (digits > 0).then_some(number)
    }

    fn fraction(&mut self) {
        if matches!(self.0, [b'.' | b',', b'0'..=b'9', ..]) {
            self.0 = &self.0[1..];
            self.digits();
        }
    }

    fn date_gap(&mut self) -> &mut Self {
        self.take(2, |byte| matches!(byte, b'-' | b'/' | b'.' | b' ' | b','));
        self
    }

    fn spaces(&mut self) -> &mut Self {
        self.take(usize::MAX, |byte| byte == b' ');
        self
    }

    /// A number of two digits, or a month's English name; and whether it was a name.
    fn month(&mut self) -> Option<(i64, bool)> {
        self.number(2).map(|number| (number, false)).or_else(|| {
            let name = self.take(9, |byte| byte.is_ascii_alphabetic());
            let starts =
                |month: &&str| month.as_bytes().get(..name.len()).is_some_and(|it| it.eq_ignore_ascii_case(name));
            MONTHS.iter().position(starts).filter(|_| name.len() >= 3).map(|month| (month as i64 + 1, true))
        })
    }

    fn time_of_day(&mut self) -> Result<i64, Fault> {
        self.take(3, |byte| matches!(byte, b'T' | b't' | b' ' | b',' | b'_'));
        let Some(mut hour) = self.number(2) else { return Ok(0) };
        let mut next = || {
            self.take(1, |byte| matches!(byte, b':' | b'.'));
            self.some_digits(2)
        };
        // A lone number after a date may count hours or half hours, from 0 or from 1.
        let ((minute, 2), (second, 0 | 2)) = (next(), next()) else { return Err(UNKNOWN) };
        self.fraction();
        if matches!(self.spaces().0, [b'a' | b'A' | b'p' | b'P', b'm' | b'M', ..]) {
            if !(1..=12).contains(&hour) {
                return Err(NO_SUCH_TIME);
            }
            hour = hour % 12 + if self.take(2, |_| true)[0].eq_ignore_ascii_case(&b'p') { 12 } else { 0 };
        }
        let seconds = hour * 3600 + minute * 60 + second;
        if minute < 60 && second < 60 && seconds <= DAY { Ok(seconds) } else { Err(NO_SUCH_TIME) }
    }

    /// Seconds east of Greenwich. This must be the end of the text.
    fn offset(&mut self) -> Result<Option<i64>, Fault> {
        let mut offset = (self.spaces().word("Z") || self.word("UTC") || self.word("GMT")).then_some(0);
        if let [sign @ (b'+' | b'-'), rest @ ..] = self.0 {
            self.0 = rest;
            let hours = self.number(2).filter(|&hours| hours <= 14).ok_or(UNKNOWN)?;
            self.word(":");
            // Other minutes would be the end of a range, such as 00:00-00:15, which is not an offset.
            let minutes = Some(self.number(2).unwrap_or(0)).filter(|&it| it == 0 || hours >= 2 && it < 60);
            offset = Some((hours * 3600 + minutes.ok_or(UNKNOWN)? * 60) * if *sign == b'-' { -1 } else { 1 });
        }
        if self.0.is_empty() || offset.is_some() && matches!(self.0, [b'[', .., b']']) {
            Ok(offset)
        } else {
            Err(UNKNOWN)
        }
    }
}
