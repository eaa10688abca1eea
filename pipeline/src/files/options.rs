//! What a user can say about a file.

use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use encoding_rs::Encoding;
use jiff::fmt::temporal::DateTimeParser;
use jiff::tz::TimeZone;

use super::interval::Length;
use super::number::DecimalMark;
use super::sense::MayFall;
use super::time::TimeFormat;

/// What applies to readings and dictionaries alike.
#[derive(Args, Clone, Default)]
pub struct TextOptions {
    /// The column with the meter's id, by name or number; several are joined, as in a/b [default: meter]
    #[arg(long = "meter-column", value_name = "C")]
    pub meter_columns: Vec<String>,
    /// The zone of local times, such as Europe/Madrid or +01:00 [default: the server's, if it is configured with one]
    #[arg(long, value_name = "Z", value_parser = zone, allow_hyphen_values = true)]
    pub timezone: Option<TimeZone>,
    /// day-first, month-first, spreadsheet (days since 1899-12-30), or a strptime pattern [default: as the file shows]
    #[arg(long, value_name = "F")]
    pub time_format: Option<TimeFormat>,
    /// The decimal mark, point or comma [default: as the file shows]
    #[arg(long, value_name = "MARK")]
    pub decimal: Option<DecimalMark>,
    /// Such as windows-1252 [default: UTF-8, or what a byte-order mark says]
    #[arg(long, value_name = "E", value_parser = encoding)]
    pub encoding: Option<&'static Encoding>,
}

fn zone(name: &str) -> Result<TimeZone, &'static str> {
    DateTimeParser::new().parse_time_zone(name).map_err(|_| "expected a zone such as Europe/Madrid, UTC or +01:00")
}

fn encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label(label.as_bytes()).ok_or("expected a name such as windows-1252, latin1 or utf-16le")
}

#[derive(Args, Clone, Default)]
pub struct ReadingOptions {
    #[command(flatten)]
    pub text: TextOptions,
    /// The meter that all rows belong to, for a file without a meter column
    #[arg(long, value_name = "ID", conflicts_with = "meter_columns")]
    pub meter: Option<String>,
    /// The column with the time; several, such as a date and a time, are joined [default: time]
    #[arg(long = "time-column", value_name = "C")]
    pub time_columns: Vec<String>,
    /// The column with the value; each of several is a meter and a quantity of its own [default: value]
    #[arg(long = "value-column", value_name = "C")]
    pub value_columns: Vec<String>,
    /// What the values measure, such as "kWh import". Different quantities are never added together
    #[arg(long, value_name = "Q")]
    pub quantity: Option<String>,
    /// A column that names the quantity [default: any called quantity, register or unit, unless --quantity is given]
    #[arg(long = "quantity-column", value_name = "C")]
    pub quantity_columns: Vec<String>,
    /// What a value is
    #[arg(long, value_enum, default_value_t)]
    pub kind: Kind,
    /// The length of an interval, such as 30m, 1h, 1d or 1mo [default: auto]
    #[arg(long, value_name = "LENGTH|auto")]
    pub interval: Option<Interval>,
    /// Which end of its interval a row's time is
    #[arg(long, value_enum)]
    pub stamp: Option<Stamp>,
    /// The column with each interval's end, in place of --interval and --stamp; several are joined
    #[arg(long = "end-column", value_name = "C", conflicts_with_all = ["interval", "stamp"])]
    pub end_columns: Vec<String>,
    /// Load values that do not look like their --kind, or that mostly contradict each other
    #[arg(long)]
    pub force: bool,
    #[arg(skip)]
    pub may_fall: Option<Arc<MayFall>>,
    /// The labels that the system has already.
    #[arg(skip)]
    pub stored_quantities: Vec<String>,
}

impl ReadingOptions {
    pub fn check(&self) -> Result<()> {
        let has_ends = self.stamp.is_some() || !self.end_columns.is_empty();
        if self.kind == Kind::Register {
            let message = "--interval, --stamp and --end-column need --kind interval or --kind power";
            ensure!(!has_ends && self.interval.is_none(), message);
        } else {
            ensure!(has_ends, "say which end of its interval a row's time is: give --stamp start or --stamp end");
        }
        Ok(())
    }
}

#[derive(ValueEnum, Debug, Clone, Copy, Default, PartialEq)]
pub enum Kind {
    /// The state of a counter that grows
    #[default]
    Register,
    /// The amount used in an interval
    Interval,
    /// The mean power in an interval; totals are power times hours
    Power,
}

#[derive(ValueEnum, Debug, Clone, Copy, PartialEq)]
pub enum Stamp {
    Start,
    End,
}

#[derive(Clone, Copy)]
pub enum Interval {
    Auto,
    Given(Length),
}

impl FromStr for Interval {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "auto" { Ok(Self::Auto) } else { text.parse().map(Self::Given) }
    }
}
