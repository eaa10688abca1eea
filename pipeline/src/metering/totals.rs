//! The counters that hold totals, and how a step is spread over them.
//!
//! ```text
//! totals/<level>/<window>/<member>/<period>[/<quantity>]            millionths
//! totals/<level>/<window>/<member>/<period>[/<quantity>]:seconds    the meter-time that they cover
//! ```
//!
//! In names, `%`, `/` and `:` are written `%25`, `%2F` and `%3A`.

use std::ops::{AddAssign, Range};
use std::str::FromStr;

use super::calendar::Window;
use super::names::{escape, unescape};
use super::rules::Step;

pub const PREFIX: &str = "totals/";
pub const COVERAGE_SUFFIX: &str = ":seconds";

/// What the keys of a level's totals start with.
pub fn level_prefix(level: &str, window: Window) -> String {
    format!("{PREFIX}{}/{window}/", escape(level))
}

/// What the keys of a member's totals start with. The period follows.
pub fn member_prefix(level: &str, window: Window, member: &str) -> String {
    format!("{}{}/", level_prefix(level, window), escape(member))
}

/// What follows the period.
pub fn quantity_suffix(quantity: &str) -> String {
    if quantity.is_empty() { String::new() } else { format!("/{}", escape(quantity)) }
}

/// An amount as increments, which have 64 bits where a total has 128. None for 0.
pub fn deltas(mut amount: i128) -> impl Iterator<Item = i64> {
    std::iter::from_fn(move || {
        let delta = amount.clamp((-i64::MAX).into(), i64::MAX.into());
        amount -= delta;
        (delta != 0).then_some(delta as i64)
    })
}

/// What follows a level's prefix in a key.
pub struct TotalKey<'a> {
    pub member: String,
    pub period: &'a str,
    pub quantity: String,
    pub is_coverage: bool,
}

impl<'a> TotalKey<'a> {
    pub fn parse(rest: &'a str) -> Option<Self> {
        let total = rest.strip_suffix(COVERAGE_SUFFIX);
        let (member, rest) = total.unwrap_or(rest).split_once('/')?;
        let (period, quantity) = rest.split_once('/').unwrap_or((rest, ""));
        Some(Self { member: unescape(member), period, quantity: unescape(quantity), is_coverage: total.is_some() })
    }
}

/// Consumption in millionths, and the meter-time that it covers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Sum {
    pub amount: i128,
    pub seconds: i64,
}

impl Sum {
    /// The same, as sums whose amounts each fit an increment.
    pub fn pieces(self) -> impl Iterator<Item = Self> {
        let mut amounts = deltas(self.amount).map(i128::from);
        let first = Self { amount: amounts.next().unwrap_or(0), ..self };
        [first].into_iter().chain(amounts.map(|amount| Self { amount, seconds: 0 }))
    }
}

impl AddAssign for Sum {
    fn add_assign(&mut self, other: Self) {
        self.amount += other.amount;
        self.seconds += other.seconds;
    }
}

/// When a step's consumption is taken to have happened.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Attribution {
    /// Evenly over its time.
    #[default]
    Spread,
    /// All in its last second.
    End,
}

impl Attribution {
    /// The time over which a step is booked.
    #[inline]
    pub fn time(self, step: &Step) -> Range<i64> {
        match self {
            Self::Spread => step.start..step.end,
            Self::End => step.end - 1..step.end,
        }
    }

    /// What is booked in a part of that time. Totals and bills both come from here, which is why they agree.
    #[inline]
    pub fn part(self, step: &Step, multiplier: i64, time: Range<i64>) -> Sum {
        let Some(amount) = step.multiplied(multiplier) else { return Sum::default() };
        let start = if self == Self::End { step.start } else { time.start };
        Sum { amount: (step.share(amount, time.end) - step.share(amount, start)).into(), seconds: time.end - start }
    }
}

impl FromStr for Attribution {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "spread" => Ok(Self::Spread),
            "end" => Ok(Self::End),
            _ => Err(format!("`{name}` is not an attribution: use spread or end")),
        }
    }
}
