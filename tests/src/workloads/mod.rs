//! The clients of a run. They use only the public API, and record all that they ask and are told.

mod ballast;
mod caller;
mod expiry;
mod keys;
mod metering;
mod streams;
mod watch;

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use fastrand::Rng;
use parking_lot::Mutex;
use tallygrid_client::{Client, Error};
use tallygrid_proto::transport::{self, Channel};
use tokio::sync::{RwLock, RwLockReadGuard};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::history::{Anomaly, Answer, History, Op, Request};
pub use metering::{ANALYSIS_SERVICES, SERVICES};

/// Longer than any fault and the recovery from it, so that the Rust client resolves every outcome.
const CLIENT_PATIENCE: Duration = Duration::from_secs(150);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Workload {
    /// Increments of one hot counter, each with a delta of its own
    Counters,
    /// Amounts moved between counters on different shards, some under guards
    Transfers,
    /// Values that are read, then written under guards
    Registers,
    /// Lists that grow under guards, as Elle checks them
    ListAppend,
    /// Puts, deletes and increments, followed by watchers
    Watch,
    /// Producers and consumers on stream partitions
    Streams,
    /// Late and repeated readings through the whole pipeline, whose services run as processes of their own
    Metering,
    /// As many 1 KiB writes as the grid takes, whatever the rate
    Ballast,
    /// Batches under conditions on values and counters, which return totals
    Conditions,
    /// Keys that expire, some of which are reprieved at about their deadlines
    Expiry,
}

impl Workload {
    /// Those that need nothing but the grid, and keep to the rate.
    pub const GRID: [Self; 8] = [
        Self::Counters,
        Self::Transfers,
        Self::Registers,
        Self::ListAppend,
        Self::Watch,
        Self::Streams,
        Self::Conditions,
        Self::Expiry,
    ];

    pub fn uses_families(self) -> bool {
        !matches!(self, Self::Streams | Self::Metering | Self::Ballast | Self::Expiry)
    }

    /// Runs until [`Load::stop`], and then, once the cluster is [healed](Load::healed), looks at the final state.
    pub async fn run(self, load: Arc<Load>) -> Result<()> {
        let done = match self {
            Self::Watch => watch::run(&load).await,
            Self::Streams => streams::run(&load).await,
            Self::Metering => metering::run(&load).await,
            Self::Ballast => ballast::run(&load).await,
            Self::Expiry => expiry::run(&load).await,
            _ => keys::run(&load, self).await,
        };
        done.with_context(|| format!("the workload {self}"))
    }
}

impl Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// What the clients of a run share.
pub struct Load {
    pub history: Mutex<History>,
    /// Clients begin no further step.
    pub stop: CancellationToken,
    /// The faults are over.
    pub healed: CancellationToken,
    /// Clients stop waiting for answers.
    pub abandon: CancellationToken,
    /// Each step holds this for reading, so holding it for writing makes the clients quiet.
    pub gate: RwLock<()>,
    nodes: Vec<String>,
    channels: Vec<Channel>,
    services: Vec<String>,
    seed: u64,
    /// For each workload.
    clients: u32,
    /// The time that a client takes over one operation, to keep to the rate.
    tick: Duration,
    started: Instant,
}

impl Load {
    /// `addresses` are those of the nodes, and those of the pipeline's services.
    pub fn new(addresses: (&[String], &[String]), seed: u64, clients: u32, tick: Duration) -> Result<Self> {
        Ok(Self {
            history: Mutex::default(),
            stop: CancellationToken::new(),
            healed: CancellationToken::new(),
            abandon: CancellationToken::new(),
            gate: RwLock::default(),
            nodes: addresses.0.into(),
            channels: addresses.0.iter().map(|address| transport::channel(address)).collect::<Result<_, _>>()?,
            services: addresses.1.into(),
            seed,
            clients,
            tick,
            started: Instant::now(),
        })
    }

    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn report(&self, anomaly: Anomaly) {
        self.history.lock().anomalies.push(anomaly);
    }

    /// A Rust client that starts with one of the nodes.
    async fn client(&self, first: u32) -> Result<Client> {
        let nodes = self.nodes.iter().cycle().skip(first as usize).take(self.nodes.len());
        self.connect(nodes).await
    }

    /// A client that has never had an answer gives up within seconds, so this waits for its first.
    async fn connect(&self, addresses: impl IntoIterator<Item = &String>) -> Result<Client> {
        let client = Client::with_patience(addresses, CLIENT_PATIENCE)?;
        while matches!(client.status().await, Err(Error::NoServer(_))) && !self.abandon.is_cancelled() {}
        Ok(client)
    }
}

/// One client's identity, random choices and pace.
struct Actor<'a> {
    load: &'a Load,
    workload: Workload,
    number: u32,
    random: Rng,
    unpaid_ops: u32,
    last_number: i64,
}

impl<'a> Actor<'a> {
    /// Leaves room for this many clients in each workload.
    const CLIENTS: u32 = 1000;

    fn new(load: &'a Load, workload: Workload, index: u32) -> Self {
        let number = workload as u32 * Self::CLIENTS + index;
        let random = Rng::with_seed(Rng::with_seed(load.seed).u64(..) ^ Rng::with_seed(number.into()).u64(..));
        Self { load, workload, number, random, unpaid_ops: 0, last_number: index.into() }
    }

    /// Waits for the next step, or returns `None` when there is to be none. Clients wake on the same ticks, so they
    /// collide however low the rate is.
    async fn next_step(&mut self) -> Option<RwLockReadGuard<'a, ()>> {
        let Load { started, tick, stop, gate, .. } = self.load;
        let ticks =
            started.elapsed().div_duration_f64(*tick).floor() + f64::from(std::mem::take(&mut self.unpaid_ops).max(1));
        stop.run_until_cancelled(sleep_until(*started + tick.mul_f64(ticks))).await?;
        stop.run_until_cancelled(gate.read()).await
    }

    /// A number that no other client of the workload uses.
    fn unique_number(&mut self) -> i64 {
        self.last_number += i64::from(Self::CLIENTS);
        self.last_number
    }

    /// Records an operation that has just ended.
    fn record(&mut self, family: u32, invoked: Duration, request: Request, answer: Answer) -> Op {
        let op = Op {
            client: self.number,
            workload: self.workload,
            family,
            invoked,
            completed: self.load.now(),
            request,
            answer,
        };
        self.load.history.lock().ops.push(op.clone());
        self.unpaid_ops += 1;
        op
    }
}
