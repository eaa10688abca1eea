//! The commands that change what counts. Each returns once the totals show it.

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use tallygrid_proto::v1::{Act, AddWindowRequest, ListLoadsRequest, SettleRequest, VerifyRequest, VoidLoadRequest};

use super::queries::name;
use super::service::{Metering, rpc};
use crate::Global;
use crate::output::Cell;

#[derive(Subcommand)]
#[command(after_help = "Each act gets a number, and `tallygrid loads void` undoes it.")]
pub enum Settle {
    /// The step that ends at this reading is real: book it
    Accept(Subject),
    /// The verdict on this reading stands: stop listing it
    Dismiss(Subject),
    /// This reading is wrong: it no longer counts, even if it is loaded again
    Void(Subject),
    /// This reading has another value
    Correct {
        #[command(flatten)]
        subject: Subject,
        /// The right value
        #[arg(long, allow_negative_numbers = true)]
        value: String,
    },
    /// The register was replaced at this time
    Swap {
        #[command(flatten)]
        subject: Subject,
        /// The last value of the old register
        #[arg(long, value_name = "VALUE", allow_negative_numbers = true)]
        old: String,
        /// The first value of the new one
        #[arg(long, value_name = "VALUE", allow_negative_numbers = true)]
        new: String,
    },
}

#[derive(Args)]
pub struct Subject {
    #[arg(value_parser = name)]
    meter: String,
    /// As `exceptions` and `readings` print it, or a local time. For an interval, its end
    time: String,
    /// Why; it stays on record
    #[arg(long)]
    reason: String,
    /// Needed only if the meter has readings of several quantities
    #[arg(long, value_name = "Q", value_parser = name)]
    quantity: Option<String>,
}

impl Settle {
    pub async fn run(self, metering: &Metering, global: &Global) -> Result<()> {
        let (act, Subject { meter, time, reason, quantity }, (value, new_value)) = match self {
            Self::Accept(subject) => (Act::Accept, subject, Default::default()),
            Self::Dismiss(subject) => (Act::Dismiss, subject, Default::default()),
            Self::Void(subject) => (Act::Void, subject, Default::default()),
            Self::Correct { subject, value } => (Act::Correct, subject, (value, String::new())),
            Self::Swap { subject, old, new } => (Act::Swap, subject, (old, new)),
        };
        let quantity = quantity.unwrap_or_default();
        let request =
            SettleRequest { meter, quantity, act: act.into(), time, value, new_value, reason, id: fastrand::u64(1..) };
        let load = metering.write(request, rpc!(settle)).await?.load;
        metering.catch_up().await?;
        let mut rows = global.rows(&["load"]);
        rows.write([load.into()])?;
        rows.finish()
    }
}

#[derive(Args)]
pub struct Loads {
    #[command(subcommand)]
    void: Option<VoidLoad>,
}

#[derive(Subcommand)]
enum VoidLoad {
    /// Take back a whole load, or undo an act; its rows stay on record
    Void {
        load: u32,
        /// Why; it stays on record
        #[arg(long)]
        reason: String,
    },
}

impl Loads {
    pub async fn run(self, metering: &Metering, global: &Global) -> Result<()> {
        if let Some(VoidLoad::Void { load, reason }) = self.void {
            let voided =
                metering.write(VoidLoadRequest { load, reason, id: fastrand::u64(1..) }, rpc!(void_load)).await?;
            metering.catch_up().await?;
            let mut rows = global.rows(&["voided", "meters", "rows"]);
            rows.write([load.into(), voided.meters.into(), voided.rows.into()])?;
            return rows.finish();
        }
        let loads = metering.call(ListLoadsRequest {}, rpc!(list_loads)).await?.loads;
        let mut rows = global.rows(&["load", "time", "description", "reason", "voided_by"]);
        for row in loads {
            let voided_by = Some(row.voided_by).filter(|&act| act > 0);
            rows.write([
                row.load.into(),
                row.time.into(),
                row.description.into(),
                row.reason.into(),
                voided_by.into(),
            ])?;
        }
        rows.finish()
    }
}

#[derive(Args)]
pub struct Windows {
    #[command(subcommand)]
    add: Option<AddWindow>,
}

#[derive(Subcommand)]
enum AddWindow {
    /// Keep totals for another window, and fill it from the stored readings
    Add {
        /// `hour`, or a fixed length from 5m to 366d
        window: String,
    },
}

impl Windows {
    pub async fn run(self, metering: &Metering, global: &Global) -> Result<()> {
        if let Some(AddWindow::Add { window }) = self.add {
            metering.write(AddWindowRequest { window }, rpc!(add_window)).await?;
            metering.catch_up().await?;
        }
        let system = metering.describe().await?;
        let mut rows = global.rows(&["window", "timezone"]);
        system.windows.iter().try_for_each(|window| rows.write([window.into(), Cell::from(&system.timezone)]))?;
        rows.finish()
    }
}

#[derive(Args)]
pub struct Verify {
    /// Set the totals that differ to their rebuilt values
    #[arg(long)]
    repair: bool,
}

impl Verify {
    pub async fn run(self, metering: &Metering, global: &Global) -> Result<()> {
        let found = metering.call(VerifyRequest { repair: self.repair }, rpc!(verify)).await?;
        let mut rows = global.rows(&["key", "stored", "rebuilt"]);
        for row in &found.differences {
            rows.write([Cell::from(&row.key), Cell::number(&row.stored), Cell::number(&row.rebuilt)])?;
        }
        if found.difference_count > 0 || global.format != crate::output::Format::Table {
            rows.finish()?;
        }
        let checked = format!("{} counters, rebuilt from {} meters", found.counters, found.meters);
        match found.difference_count {
            0 => eprintln!("no difference in {checked}"),
            count => {
                ensure!(self.repair, "{count} of {checked}, differ; `tallygrid verify --repair` sets them right");
                eprintln!("repaired {count} of {checked}");
            }
        }
        Ok(())
    }
}
