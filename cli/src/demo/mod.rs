//! `tallygrid demo`: the whole system on this machine, with its leader killed midway.

mod city;
mod live;

use std::collections::BTreeMap;
use std::io::{self, Cursor};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use indicatif::HumanCount;
use tallygrid_cluster::Cluster;
use tallygrid_pipeline::files::{DictionaryFile, Input, ReadingOptions, ReadingsFile, TextOptions};
use tallygrid_pipeline::metering::decimal;
use tallygrid_proto::v1::{RollupRequest, Total};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use crate::Global;
use crate::metering::{Load, Metering, Report, next, rpc, send_dictionary};
use crate::output::Cell;
use crate::serve::stop_requests;
use city::{City, Simulation, Truth};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    other: Option<Other>,
    /// The meters of the simulated city
    #[arg(long, default_value_t = 2000, value_parser = 1..=1_000_000)]
    meters: i64,
    /// The days of hourly readings
    #[arg(long, default_value_t = 14, value_parser = 1..=730)]
    days: i64,
    /// Afterwards keep the cluster up and the city running, to be watched on the console, until Ctrl-C
    #[arg(long)]
    keep: bool,
}

#[derive(clap::Subcommand)]
enum Other {
    /// Score and store a bursty feed of made-up tweets instead
    Tweets,
}

pub async fn run(args: Args, global: &Global) -> Result<()> {
    let city = City { meters: args.meters as usize, days: args.days as i32 };
    let stop = stop_requests(false)?;
    let demo = async {
        match args.other {
            Some(Other::Tweets) => crate::tweets::trial::demo(global).await.map(|()| None),
            None => meter_a_city(city, global).await.map(Some),
        }
    };
    match stop.run_until_cancelled(demo).await.context("interrupted")?? {
        Some((cluster, simulation)) if args.keep => {
            stop.run_until_cancelled(live::keep_running(&cluster, simulation)).await.unwrap_or(Ok(()))
        }
        Some(_) => {
            eprintln!("To watch the city go on, and break the cluster yourself, add --keep.");
            Ok(())
        }
        None => Ok(()),
    }
}

/// The address of the console on a node that neither leads nor is meant to, and so is not the next to be killed.
async fn console(cluster: &Cluster) -> Result<String> {
    let (leader, keyspaces) = (cluster.leader().await?, cluster.client().keyspaces().await?);
    let mut followers = keyspaces.iter().flat_map(|keyspace| keyspace.sequencer_nodes.iter().skip(1));
    let follower = followers.find(|node| **node != leader).context("the sequencer has no follower")?;
    Ok(format!("http://{}/", cluster.address(*follower)))
}

async fn meter_a_city(city: City, global: &Global) -> Result<(Cluster, Simulation)> {
    let config = format!("timezone = '{}'", city::ZONE);
    let cluster = Cluster::builder(std::env::current_exe()?).nodes(3).config(config).start().await?;
    eprintln!("Three nodes are up, at {}.", cluster.addresses().join(", "));
    eprintln!("The console is at {}", console(&cluster).await?);
    let metering = Metering::new(cluster.client());

    let dictionary = Input::pipe(Cursor::new(city.dictionary()), None);
    let dictionary = DictionaryFile::read(dictionary, &TextOptions::default(), &[])?;
    send_dictionary(&metering, dictionary, false, &Report::new("dictionary", None)).await?;

    eprintln!("Streaming {} days of hourly readings from {} meters.", city.days, HumanCount(city.meters as u64));
    let started = Instant::now();
    let (simulation, loaded) = stream(city, &cluster, &metering).await?;
    let truth = &simulation.truth;
    metering.catch_up().await?;
    let [loaded, late, repeated, zeros] = [loaded, truth.late, truth.repeated, truth.zeros].map(HumanCount);
    let took = started.elapsed();
    eprintln!("{loaded} readings in {took:.1?}: {late} came late, {repeated} came twice, {zeros} were false zeros.\n");

    let mut rows = global.rows(&["district", "week", "kWh"]);
    for total in rollup(&metering, "district", "week").await? {
        rows.write([total.member.into(), total.period.into(), Cell::number(total.total)])?;
    }
    rows.finish()?;
    check(&metering, truth).await?;
    eprintln!("\nAll {} daily totals equal the simulator's own sums, exactly.", HumanCount(truth.used.len() as u64));
    Ok((cluster, simulation))
}

/// Pipes the simulator into the loader, and returns it with the number of readings stored.
async fn stream(city: City, cluster: &Cluster, metering: &Metering) -> Result<(Simulation, u64)> {
    let (from_city, to_loader) = io::pipe()?;
    let (halfway, killed) = (CancellationToken::new(), CancellationToken::new());
    let report = Arc::new(Report::new("city", None));
    let simulator = spawn_blocking({
        let (halfway, killed) = (halfway.clone(), killed.clone());
        move || {
            city.simulate(to_loader, || {
                halfway.cancel();
                Handle::current().block_on(killed.cancelled());
            })
        }
    });
    let loading = async { send(&begin_load(metering).await?, Input::pipe(from_city, None), &report).await };
    let killed = killed.drop_guard();
    let killing = async {
        let _lets_the_city_go_on = killed;
        halfway.cancelled().await;
        while report.loaded.load(Relaxed) == 0 {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        let leader = cluster.leader().await?;
        cluster.kill(leader).await?;
        report.say(&format!("Killed node {leader}, the leader, with SIGKILL. The stream goes on."));
        Ok(())
    };
    tokio::try_join!(loading, killing)?;
    Ok((simulator.await??, report.loaded.load(Relaxed)))
}

async fn begin_load(metering: &Metering) -> Result<Load> {
    Load::begin(metering, metering.describe().await?.partitions, "the simulated city").await
}

async fn send(load: &Load, readings: Input, report: &Arc<Report>) -> Result<()> {
    let file = spawn_blocking(|| ReadingsFile::survey(readings, &ReadingOptions::default())).await??;
    load.send(file, report, CancellationToken::new()).await
}

async fn rollup(metering: &Metering, level: &str, window: &str) -> Result<Vec<Total>> {
    let request = RollupRequest { level: level.into(), window: window.into(), ..RollupRequest::default() };
    let (mut pages, mut totals) = (metering.call(request, rpc!(rollup)).await?, Vec::new());
    while let Some(page) = next(&mut pages).await? {
        totals.extend(page.totals);
    }
    Ok(totals)
}

async fn check(metering: &Metering, truth: &Truth) -> Result<()> {
    let mut stored = BTreeMap::new();
    for level in ["block", "district", "all"] {
        let totals = rollup(metering, level, "day").await?;
        stored.extend(totals.into_iter().map(|row| ((level, row.member, row.period), row.total)));
    }
    for (key @ (_, member, day), &watt_hours) in &truth.used {
        let (used, total) = (decimal::format(watt_hours * 1000), stored.remove(key).unwrap_or("nothing".into()));
        ensure!(total == used, "{member} used {used} kWh on {day}, but the grid has {total}");
    }
    ensure!(stored.is_empty(), "the grid has {} totals for which nothing was used", stored.len());
    Ok(())
}
