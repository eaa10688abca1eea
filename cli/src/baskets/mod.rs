//! `tallygrid baskets`: showing and changing where raw readings are stored.

pub mod show;
mod tenants;

use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use indicatif::ProgressBar;
use tallygrid_client::{Client, Error};
use tallygrid_proto::v1::change_sharding_request::Change;
use tallygrid_proto::v1::sharding_service_client::ShardingServiceClient;
use tallygrid_proto::v1::{
    BasketPin, ChangeShardingRequest, ChangeShardingResponse, DescribeShardingRequest, DescribeShardingResponse,
    DrainServer, MigrateBasket, RebuildServer, ResizePeriod, SetBasketPeriod, SetBasketPin, SetShardingDefaults,
};

pub use tenants::Tenants;

use crate::Global;
use crate::output::printable;

const POLL: Duration = Duration::from_millis(200);

#[derive(Subcommand)]
pub enum Command {
    /// List every copy of every basket, with its server, rows and state
    List,
    /// List the servers, with their stores, baskets and free space
    Servers,
    /// Show the sharding config: its version, defaults, pins and periods
    Config,
    /// Wait until no basket is being copied or removed, showing progress
    Wait,
    /// Change the defaults
    Set {
        /// The least number of servers for a basket; raising it widens those that have fewer
        #[arg(long)]
        copies: Option<u32>,
        /// The length of a period that is made for a month that none covers
        #[arg(long)]
        months: Option<u32>,
        /// The basket count of such a period
        #[arg(long)]
        baskets: Option<u32>,
        /// `meter`, or a dictionary level whose members are kept together, in periods that open from now on
        #[arg(long, value_name = "LEVEL")]
        hash_by: Option<String>,
        #[command(flatten)]
        how: How,
    },
    /// Plan a period that holds no readings yet, in place of any planned ones that it overlaps
    Period {
        /// Its first month, such as 2025-01
        from: String,
        /// Its last month
        to: String,
        /// Its basket count; 0 only removes planned periods
        #[arg(long)]
        baskets: u32,
        #[command(flatten)]
        how: How,
    },
    /// Give a member, such as a city, baskets of its own on a group of servers, in periods that open from now on
    Pin {
        member: String,
        /// The servers that were started with this --group
        group: String,
        /// How many baskets it has in a period
        #[arg(long, default_value_t = 1)]
        baskets: u32,
        #[command(flatten)]
        how: How,
    },
    /// Remove a pin, for periods that open from now on
    Unpin {
        member: String,
        #[command(flatten)]
        how: How,
    },
    /// Move a copy of a basket from one server to another
    Migrate {
        basket: String,
        from: String,
        to: String,
        #[command(flatten)]
        how: How,
    },
    /// Move all baskets off a server, and give it no new ones
    Drain {
        server: String,
        /// Let it have new baskets again instead
        #[arg(long)]
        undo: bool,
        #[command(flatten)]
        how: How,
    },
    /// Forget a server that is lost or drained, and rebuild its baskets on others
    Rebuild {
        server: String,
        #[command(flatten)]
        how: How,
    },
    /// Put each basket of a period on more servers
    Widen(Resize),
    /// Put each basket of a period on fewer servers, once those that stay are verified
    Thin(Resize),
}

#[derive(Args)]
pub struct Resize {
    /// Any month of the period, such as 2024-01
    month: String,
    /// How many servers each basket is to be on
    #[arg(long)]
    copies: u32,
    #[command(flatten)]
    how: How,
}

#[derive(Args)]
pub struct How {
    /// Show the steps, and change nothing
    #[arg(long, conflicts_with = "wait")]
    plan: bool,
    /// Refuse unless the config is still at this version
    #[arg(long, value_name = "VERSION")]
    if_version: Option<u64>,
    /// Return once the rows have moved, showing progress
    #[arg(long)]
    wait: bool,
}

pub async fn run(command: Command, global: &Global) -> Result<()> {
    use Command::*;
    let client = global.client()?;
    let (wanted, how) = match command {
        List => return show::copies(&describe(&client).await?, global),
        Servers => return show::servers(&describe(&client).await?, global),
        Config => return show::config(&describe(&client).await?.config.unwrap_or_default(), global),
        Wait => return wait(&client).await,
        Set { copies, months: period_months, baskets: basket_count, hash_by: level, how } => {
            (Change::Defaults(SetShardingDefaults { copies, period_months, basket_count, level }), how)
        }
        Period { from: from_month, to: to_month, baskets: basket_count, how } => {
            (Change::Period(SetBasketPeriod { from_month, to_month, basket_count }), how)
        }
        Pin { member, group, baskets: basket_count, how } => {
            (Change::Pin(SetBasketPin { member, pin: Some(BasketPin { group, basket_count }) }), how)
        }
        Unpin { member, how } => (Change::Pin(SetBasketPin { member, pin: None }), how),
        Migrate { basket, from, to, how } => (Change::Migrate(MigrateBasket { basket, from, to }), how),
        Drain { server, undo, how } => (Change::Drain(DrainServer { server, undo }), how),
        Rebuild { server, how } => (Change::Rebuild(RebuildServer { server }), how),
        Widen(Resize { month, copies, how }) => (Change::Widen(ResizePeriod { month, copies }), how),
        Thin(Resize { month, copies, how }) => (Change::Thin(ResizePeriod { month, copies }), how),
    };
    let request = ChangeShardingRequest { plan_only: how.plan, if_version: how.if_version, change: Some(wanted) };
    let outcome = change(&client, request).await?;
    let mut rows = global.rows(&["step"]);
    outcome.steps.iter().try_for_each(|step| rows.write([step.as_str().into()]))?;
    rows.finish()?;
    match (outcome.steps.is_empty(), how.plan) {
        (true, _) => eprintln!("Nothing to change."),
        (false, true) => eprintln!("Not applied. To apply it, replace --plan by --if-version {}.", outcome.version),
        (false, false) => eprintln!("The sharding config is at version {}.", outcome.version),
    }
    if how.wait { wait(&client).await } else { Ok(()) }
}

async fn change(client: &Client, request: ChangeShardingRequest) -> Result<ChangeShardingResponse, Error> {
    client.call(|channel| async { ShardingServiceClient::new(channel).change_sharding(request.clone()).await }).await
}

async fn describe(client: &Client) -> Result<DescribeShardingResponse, Error> {
    let call =
        |channel| async { ShardingServiceClient::new(channel).describe_sharding(DescribeShardingRequest {}).await };
    client.call(call).await
}

async fn wait(client: &Client) -> Result<()> {
    let spinner = ProgressBar::new_spinner();
    while let Some(progress) = show::progress(&describe(client).await?) {
        spinner.set_message(printable(&progress).into_owned());
        spinner.tick();
        tokio::time::sleep(POLL).await;
    }
    spinner.finish_and_clear();
    Ok(())
}
