//! The commands that only read.

use anyhow::Result;
use clap::Args;
use tallygrid_client::Error;
use tallygrid_pipeline::files::{level_name, tidy};
use tallygrid_pipeline::metering::decimal;
use tallygrid_proto::v1::{
    BillRequest, ListExceptionsRequest, ListMetersRequest, ListReadingsRequest, ListSilentMetersRequest, MeterBill,
    RollupRequest, TopMetersRequest, Within,
};

use super::service::{Metering, next, rpc};
use crate::Global;
use crate::output::{Cell, Rows};

/// A meter, member or quantity, spelled as it would be if it came from a file.
pub fn name(text: &str) -> Result<String, !> {
    Ok(tidy(text).into())
}

fn level(text: &str) -> Result<String, !> {
    Ok(level_name(text))
}

fn within(text: &str) -> Result<Within, &'static str> {
    let (level, member) = text.split_once('=').ok_or("expected a level and its member, such as district=north")?;
    Ok(Within { level: level_name(level), member: tidy(member).into() })
}

/// A decimal from the server, where empty text means that there is none.
fn number(text: &str) -> Cell<'static> {
    if text.is_empty() { Cell::Empty } else { Cell::number(text) }
}

/// A ratio, rounded down to thousandths so that less than whole never shows as whole.
fn ratio(part: i64, whole: i64) -> Cell<'static> {
    let thousandths = (i128::from(part) * 1000).checked_div(whole.into());
    thousandths.map_or(Cell::Empty, |thousandths| Cell::number(decimal::format(thousandths * 1000)))
}

#[derive(Args)]
struct Range {
    /// From this date or time on
    #[arg(long, value_name = "DATE", default_value_t, hide_default_value = true)]
    from: String,
    /// Up to this date or time, which is left out
    #[arg(long, value_name = "DATE", default_value_t, hide_default_value = true)]
    to: String,
}

#[derive(Args)]
struct Scope {
    /// Only the meters under this member, such as district=north
    #[arg(long, value_name = "LEVEL=MEMBER", value_parser = within)]
    within: Option<Within>,
}

#[derive(Args)]
#[command(
    after_help = "`coverage` is the meter-time behind a total, in whole periods: 23 meters without a gap give 23."
)]
pub struct Rollup {
    /// A column of the dictionary, `all` or `meter`
    #[arg(value_parser = level)]
    level: String,
    /// day, week, month, year, or one that was added
    #[arg(value_parser = level)]
    window: String,
    /// Only this member, or this meter
    #[arg(long, value_name = "M", value_parser = name)]
    member: Option<String>,
    #[command(flatten)]
    range: Range,
    #[command(flatten)]
    scope: Scope,
    /// Keep running, and print each row again when it changes
    #[arg(long)]
    follow: bool,
}

impl Rollup {
    pub async fn run(self, metering: &Metering, global: &Global) -> Result<()> {
        let Self { level, window, member, range: Range { from, to }, scope: Scope { within }, follow } = self;
        let request = RollupRequest { level, window, member: member.unwrap_or_default(), from, to, within, follow };
        let mut rows = global.rows(&["member", "period", "total", "quantity", "coverage"]);
        let mut pages = metering.call(request.clone(), rpc!(rollup)).await?;
        let mut has_rows = false;
        loop {
            let totals = match next(&mut pages).await {
                Ok(Some(page)) => page.totals,
                Ok(None) | Err(Error::Unavailable(_) | Error::TooOld(_)) if follow => {
                    pages = metering.call(request.clone(), rpc!(rollup)).await?;
                    eprintln!("the connection broke; starting again from the totals as they stand");
                    continue;
                }
                Ok(None) => break,
                Err(error) => return Err(error.into()),
            };
            has_rows |= !totals.is_empty();
            for row in totals {
                let is_gone = row.covered_seconds == 0 && row.total == "0" && follow;
                let total = if is_gone { Cell::Empty } else { number(&row.total) };
                let coverage = ratio(row.covered_seconds, row.period_seconds);
                rows.write([row.member.into(), row.period.into(), total, row.quantity.into(), coverage])?;
            }
            if follow {
                rows.flush()?;
            }
        }
        if !has_rows {
            eprintln!("no totals match: a period without data has no row");
        }
        rows.finish()
    }
}

#[derive(Args)]
#[command(after_help = "The time of an interval is its end, and `seconds` is its length.")]
pub struct Readings {
    #[arg(value_parser = name)]
    meter: String,
    #[command(flatten)]
    range: Range,
}

impl Readings {
    pub async fn run(self, metering: &Metering, global: &Global) -> Result<()> {
        let Self { meter, range: Range { from, to } } = self;
        let mut pages = metering.call(ListReadingsRequest { meter, from, to }, rpc!(list_readings)).await?;
        let mut rows = global.rows(&["time", "value", "quantity", "kind", "seconds", "status", "load", "note"]);
        while let Some(page) = next(&mut pages).await? {
            for row in page.readings {
                rows.write([
                    row.time.into(),
                    number(&row.value),
                    row.quantity.into(),
                    row.kind.into(),
                    Some(row.seconds).filter(|&seconds| seconds > 0).into(),
                    row.status.into(),
                    Some(row.load).filter(|&load| load > 0).into(),
                    row.note.into(),
                ])?;
            }
        }
        rows.finish()
    }
}

#[derive(Args)]
#[command(after_help = "`interpolated` says which of opening and closing lies between two readings. `exceptions` \
                        counts those that touch the period and are not settled.")]
pub struct Bill {
    /// The first day of the period
    #[arg(long, value_name = "DATE")]
    from: String,
    /// The day after its last
    #[arg(long, value_name = "DATE")]
    to: String,
    /// Only this meter
    #[arg(long, value_name = "ID", value_parser = name)]
    meter: Option<String>,
    #[command(flatten)]
    scope: Scope,
}

const BILL_COLUMNS: [&str; 9] =
    ["meter", "total", "quantity", "opening", "closing", "interpolated", "covered_hours", "exceptions", "problem"];

fn write_bill(rows: &mut Rows, bill: MeterBill) -> Result<()> {
    let interpolated = match (bill.opening_interpolated, bill.closing_interpolated) {
        (true, true) => "both",
        (true, false) => "opening",
        (false, true) => "closing",
        (false, false) => "",
    };
    rows.write([
        bill.meter.into(),
        number(&bill.total),
        bill.quantity.into(),
        number(&bill.opening),
        number(&bill.closing),
        interpolated.into(),
        ratio(bill.covered_seconds, 3600),
        bill.exceptions.into(),
        bill.problem.into(),
    ])
}

impl Bill {
    pub async fn run(self, metering: &Metering, global: &Global) -> Result<()> {
        let Self { from, to, meter, scope: Scope { within } } = self;
        // A bill must not miss readings that are stored and not yet counted.
        metering.catch_up().await?;
        let request = BillRequest { from, to, meter: meter.unwrap_or_default(), within };
        let mut pages = metering.call(request, rpc!(bill)).await?;
        let mut rows = global.rows(&BILL_COLUMNS);
        while let Some(page) = next(&mut pages).await? {
            page.bills.into_iter().try_for_each(|bill| write_bill(&mut rows, bill))?;
        }
        rows.finish()
    }
}

#[derive(Args)]
pub struct Top {
    #[command(flatten)]
    range: Range,
    #[command(flatten)]
    scope: Scope,
    /// How many, for each quantity
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = 1..=100_000)]
    limit: i64,
}

impl Top {
    pub async fn run(self, metering: &Metering, global: &Global) -> Result<()> {
        let Self { range: Range { from, to }, scope: Scope { within }, limit } = self;
        let top = metering.call(TopMetersRequest { from, to, within, limit: limit as u32 }, rpc!(top_meters)).await?;
        let mut rows = global.rows(&BILL_COLUMNS);
        top.bills.into_iter().try_for_each(|bill| write_bill(&mut rows, bill))?;
        rows.finish()
    }
}

#[derive(Args)]
#[command(
    after_help = "Readings that were set aside: zero, dip, spike, overlap. Steps that book nothing: fall, leap, \
                        gap, too-large. Booked, but far above the meter's usual rate: high.\n\
                        `tallygrid settle` takes an exception's meter and time."
)]
pub struct Exceptions {
    /// Only this meter
    #[arg(long, value_name = "ID", value_parser = name)]
    meter: Option<String>,
    #[command(flatten)]
    range: Range,
    #[command(flatten)]
    scope: Scope,
    /// How many
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = 1..=100_000)]
    limit: i64,
}

impl Exceptions {
    pub async fn run(self, metering: &Metering, global: &Global) -> Result<()> {
        let Self { meter, range: Range { from, to }, scope: Scope { within }, limit } = self;
        metering.catch_up().await?;
        let request = ListExceptionsRequest { from, to, meter: meter.unwrap_or_default(), within, limit: limit as u32 };
        let found = metering.call(request, rpc!(list_exceptions)).await?;
        let columns = ["meter", "time", "kind", "size", "value", "previous_value", "previous_time", "quantity"];
        let mut rows = global.rows(&columns);
        for row in &found.exceptions {
            rows.write([
                Cell::from(&row.meter),
                Cell::from(&row.time),
                Cell::from(&row.kind),
                number(&row.size),
                number(&row.value),
                number(&row.previous_value),
                Cell::from(&row.previous_time),
                Cell::from(&row.quantity),
            ])?;
        }
        rows.finish()?;
        if found.count > found.exceptions.len() as u64 {
            eprintln!("these are the largest {} of {}; --limit shows more", found.exceptions.len(), found.count);
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct Silent {
    /// Meters with no reading from this date or time on [default: a day before the newest reading of any meter]
    #[arg(long, value_name = "DATE")]
    since: Option<String>,
    /// The level whose members are shown [default: the dictionary's first]
    #[arg(long, value_parser = level)]
    level: Option<String>,
    #[command(flatten)]
    scope: Scope,
}

impl Silent {
    pub async fn run(self, metering: &Metering, global: &Global) -> Result<()> {
        let (since, level) = (self.since.unwrap_or_default(), self.level.unwrap_or_default());
        let request = ListSilentMetersRequest { since, level, within: self.scope.within };
        let mut pages = metering.call(request, rpc!(list_silent_meters)).await?;
        let mut rows = global.rows(&["member", "meter", "last_reading"]);
        while let Some(page) = next(&mut pages).await? {
            for row in page.meters {
                let last = Some(row.last_time).filter(|time| !time.is_empty());
                rows.write([Cell::from(row.member), row.meter.into(), last.into()])?;
            }
        }
        rows.finish()
    }
}

#[derive(Args)]
pub struct List {
    #[arg(value_name = "METER", value_parser = name)]
    meters: Vec<String>,
}

impl List {
    pub async fn run(self, metering: &Metering, global: &Global) -> Result<()> {
        let levels = metering.describe().await?.levels;
        let facts = ["from", "quantity", "multiplier", "rollover", "net", "resets"].map(String::from);
        let mut rows = global.rows(&[&["meter".into()], &levels[..], &facts].concat());
        let mut pages = metering.call(ListMetersRequest { meters: self.meters }, rpc!(list_meters)).await?;
        while let Some(page) = next(&mut pages).await? {
            for row in page.meters {
                let mut cells = vec![Cell::from(row.meter)];
                cells.extend(row.members.into_iter().take(levels.len()).map(Cell::from));
                cells.extend([row.from.into(), row.quantity.into(), number(&row.multiplier), number(&row.rollover)]);
                cells.extend([row.net, row.resets].map(|is_set| is_set.then_some("true").into()));
                rows.write(cells)?;
            }
        }
        rows.finish()
    }
}
