//! The metering commands. Each is one call, or a few, of `MeteringService`.

mod acts;
mod import;
mod ingest;
mod load;
mod queries;
mod service;

use anyhow::Result;
use clap::Subcommand;

pub use import::send_dictionary;
pub use load::{Load, Report};
pub use service::Metering;
pub(crate) use service::{next, rpc};

use crate::Global;

#[derive(Subcommand)]
pub enum Command {
    /// Import or list the dictionary of meters, and find the silent ones
    #[command(subcommand)]
    Meters(Meters),
    /// Load readings from CSV or JSON Lines
    Ingest(Box<ingest::Args>),
    /// Totals by member and period
    Rollup(queries::Rollup),
    /// Every stored version of one meter's readings, and whether it counts
    Readings(queries::Readings),
    /// Each meter's consumption in a period
    Bill(queries::Bill),
    /// The meters that used most
    Top(queries::Top),
    /// What was set aside or looks wrong and is not settled, largest first
    Exceptions(queries::Exceptions),
    /// Settle an exception, correct a reading or declare a swap
    #[command(subcommand)]
    Settle(acts::Settle),
    /// List the loads and acts, or void one
    Loads(acts::Loads),
    /// List the windows that totals are kept for, or add one
    Windows(acts::Windows),
    /// Rebuild all totals from the stored readings, and compare them with the grid
    Verify(acts::Verify),
}

#[derive(Subcommand)]
pub enum Meters {
    /// Add rows to the dictionary: a column `meter`, then one for each level, such as group, district and city
    Import(Box<import::Args>),
    /// What the dictionary says of some meters, or of all
    List(queries::List),
    /// Meters without a recent reading, by member
    Silent(queries::Silent),
}

pub async fn run(command: Command, global: &Global) -> Result<()> {
    let metering = &Metering::new(global.client()?);
    match command {
        Command::Meters(Meters::Import(args)) => import::run(*args, metering, global).await,
        Command::Meters(Meters::List(query)) => query.run(metering, global).await,
        Command::Meters(Meters::Silent(query)) => query.run(metering, global).await,
        Command::Ingest(args) => ingest::run(*args, metering, global).await,
        Command::Rollup(query) => query.run(metering, global).await,
        Command::Readings(query) => query.run(metering, global).await,
        Command::Bill(query) => query.run(metering, global).await,
        Command::Top(query) => query.run(metering, global).await,
        Command::Exceptions(query) => query.run(metering, global).await,
        Command::Settle(act) => act.run(metering, global).await,
        Command::Loads(act) => act.run(metering, global).await,
        Command::Windows(act) => act.run(metering, global).await,
        Command::Verify(act) => act.run(metering, global).await,
    }
}
