//! `tallygrid bench`: a load generator that checks its own totals.

mod offered;
mod readings;
mod unary;
mod workload;

use std::cell::{Cell as Shared, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::{Args, Subcommand, value_parser};
use futures::{StreamExt, TryStreamExt, stream};
use hdrhistogram::Histogram;
use tallygrid_client::{Client, KeyRange};
use tallygrid_proto::v1::ReadRequest;
use tokio::task::{JoinSet, LocalSet};

use crate::Global;
use crate::output::Cell;
use unary::Stub;
use workload::{ADDED_PER_BATCH, TOTALS_PER_BATCH, Workload};

const MAX_IN_FLIGHT: u32 = 65_536;
/// Well within a listener's backlog.
const CONNECTING_AT_ONCE: usize = 32;

#[derive(Subcommand)]
pub enum Command {
    /// Commit batches of one put and twelve increments, then check that the counters hold exactly those
    Batch {
        #[command(flatten)]
        load: Load,
        /// Batches that each caller keeps in flight
        #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
        depth: u32,
        /// Make each caller a plain unary stub on its own connection, instead of sharing one Rust client
        #[arg(long, conflicts_with = "depth")]
        unary: bool,
        /// Offer this many batches a second whatever the answers, each caller on a stream and connection of its own
        #[arg(long, value_name = "RATE", conflicts_with_all = ["depth", "unary"], value_parser = value_parser!(u32).range(1..))]
        per_second: Option<u32>,
    },
    /// Read the counters that `bench batch` writes
    Read {
        #[command(flatten)]
        load: Load,
        /// Counters in each read
        #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=TOTALS_PER_BATCH as i64))]
        keys: u32,
        /// Make each caller a plain unary stub on its own connection, instead of sharing one Rust client
        #[arg(long)]
        unary: bool,
    },
    /// On an empty system, feed readings at a steady rate, and time their totals and two queries meanwhile
    Readings {
        #[arg(long, default_value_t = 500_000, value_parser = value_parser!(u32).range(1..=10_000_000))]
        per_second: u32,
        #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..=300))]
        seconds: u32,
    },
}

#[derive(Args)]
pub struct Load {
    /// Concurrent callers
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u32).range(1..=i64::from(MAX_IN_FLIGHT)))]
    clients: u32,
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    seconds: u32,
    /// What its keys start with. They stay in the grid, and nothing else may add to them meanwhile
    #[arg(long, default_value = "bench/")]
    prefix: String,
}

/// The callers of one run, who take turns from one counter.
struct Run {
    workload: Workload,
    started: Shared<Instant>,
    duration: Duration,
    turns: Shared<usize>,
    microseconds: RefCell<Histogram<u64>>,
}

impl Run {
    fn new(load: &Load) -> anyhow::Result<Rc<Self>> {
        Ok(Rc::new(Self {
            workload: Workload::new(&load.prefix),
            started: Instant::now().into(),
            duration: Duration::from_secs(load.seconds.into()),
            turns: 0.into(),
            microseconds: Histogram::new(3)?.into(),
        }))
    }

    /// Starts the clock, and lets each caller make one call after another until the time is up.
    async fn drive<C>(self: &Rc<Self>, callers: impl IntoIterator<Item = C>) -> anyhow::Result<()>
    where
        C: AsyncFnMut(&Workload, usize) -> anyhow::Result<()> + 'static,
    {
        self.started.set(Instant::now());
        let mut tasks = JoinSet::new();
        for mut call in callers {
            let run = self.clone();
            tasks.spawn_local(async move {
                let mut now = Instant::now();
                while now < run.started.get() + run.duration {
                    call(&run.workload, run.turns.replace(run.turns.get() + 1)).await?;
                    let called = std::mem::replace(&mut now, Instant::now());
                    run.microseconds.borrow_mut().record((now - called).as_micros() as u64)?;
                }
                anyhow::Ok(())
            });
        }
        tasks.join_all().await.into_iter().collect()
    }

    fn report(&self, global: &Global) -> anyhow::Result<()> {
        let (seconds, calls) = (self.started.get().elapsed().as_secs_f64(), self.turns.get());
        let milliseconds = |quantile| milliseconds(&self.microseconds.borrow(), quantile);
        let mut rows = global.rows(&["per_second", "p50_ms", "p99_ms", "calls", "seconds"]);
        let (rate, seconds) =
            (Cell::number(format!("{:.0}", calls as f64 / seconds)), Cell::number(format!("{seconds:.2}")));
        rows.write([rate, milliseconds(0.5), milliseconds(0.99), Cell::number(calls), seconds])?;
        rows.finish()
    }
}

fn milliseconds(microseconds: &Histogram<u64>, quantile: f64) -> Cell<'static> {
    Cell::number(format!("{:.3}", microseconds.value_at_quantile(quantile) as f64 / 1e3))
}

pub fn run(command: Command, global: &Global) -> anyhow::Result<()> {
    let other_threads = tokio::runtime::Handle::current();
    // One thread, which leaves the other cores to the nodes when they share a machine.
    tokio::task::block_in_place(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        LocalSet::new().block_on(&runtime, async {
            match command {
                Command::Batch { load, per_second: Some(rate), .. } => offer(&load, rate, global).await,
                Command::Batch { load, depth, unary, per_second: None } => batches(&load, depth, unary, global).await,
                Command::Read { load, keys, unary } => reads(&load, keys as usize, unary, global).await,
                Command::Readings { per_second, seconds } => {
                    readings::run(per_second, seconds, other_threads, global).await
                }
            }
        })
    })
}

async fn batches(load: &Load, depth: u32, unary: bool, global: &Global) -> anyhow::Result<()> {
    let in_flight = load.clients.saturating_mul(depth);
    ensure!(in_flight <= MAX_IN_FLIGHT, "--clients times --depth is over the limit of {MAX_IN_FLIGHT}");
    let (client, run) = (global.client()?, Run::new(load)?);
    let before = sum(&client, &load.prefix).await?;
    if unary {
        let stubs = stubs(&client, load, global).await?;
        run.drive(
            stubs
                .into_iter()
                .map(|mut stub| async move |workload: &Workload, turn| stub.commit(workload.batch(turn)).await),
        )
        .await?;
    } else {
        let caller = |client: Client| {
            async move |workload: &Workload, turn| Ok(client.commit(workload.batch(turn)).await.map(drop)?)
        };
        run.drive(std::iter::repeat_n(client.clone(), in_flight as usize).map(caller)).await?;
    }
    check_sum(&client, load, before, run.turns.get() as u64, 0).await?;
    run.report(global)
}

async fn offer(load: &Load, per_second: u32, global: &Global) -> anyhow::Result<()> {
    let (client, run) = (global.client()?, Run::new(load)?);
    let before = sum(&client, &load.prefix).await?;
    let tally = offered::drive(&run, stubs(&client, load, global).await?, per_second).await?;
    check_sum(&client, load, before, tally.committed, tally.unknown).await?;
    offered::report(&run, &tally, per_second, global)
}

async fn stubs(client: &Client, load: &Load, global: &Global) -> anyhow::Result<Vec<Stub>> {
    let address = unary::best_address(client, &global.addr).await?;
    let stubs = stream::iter(0..load.clients).map(|_| Stub::connect(client.connector(), address));
    stubs.buffer_unordered(CONNECTING_AT_ONCE).try_collect().await
}

/// The clock runs until this has read the work back from every shard.
async fn check_sum(client: &Client, load: &Load, before: i128, committed: u64, unknown: u64) -> anyhow::Result<()> {
    let (added, expected) = (sum(client, &load.prefix).await? - before, ADDED_PER_BATCH * i128::from(committed));
    ensure!(
        (expected..=expected + ADDED_PER_BATCH * i128::from(unknown)).contains(&added),
        "the counters under `{}` rose by {added}, not by the {expected} that was committed",
        load.prefix
    );
    Ok(())
}

async fn reads(load: &Load, keys: usize, unary: bool, global: &Global) -> anyhow::Result<()> {
    let (client, run) = (global.client()?, Run::new(load)?);
    if unary {
        let caller = |mut stub: Stub| {
            async move |workload: &Workload, turn| {
                let counters = workload.totals(turn).take(keys).map(Into::into).collect();
                Ok(stub.grid.read(ReadRequest { values: Vec::new(), counters }).await.map(drop)?)
            }
        };
        run.drive(stubs(&client, load, global).await?.into_iter().map(caller)).await?;
    } else {
        let caller = |client: Client| {
            async move |workload: &Workload, turn| {
                Ok(client.read(&[], &workload.totals(turn).take(keys).collect::<Vec<_>>()).await.map(drop)?)
            }
        };
        run.drive(std::iter::repeat_n(client, load.clients as usize).map(caller)).await?;
    }
    run.report(global)
}

async fn sum(client: &Client, prefix: &str) -> anyhow::Result<i128> {
    Ok(client.list_counters(&KeyRange::prefix(prefix)).await?.1.into_iter().map(|(_, total)| total).sum())
}
