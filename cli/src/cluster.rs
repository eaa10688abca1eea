//! `tallygrid cluster`: a local cluster, and ways to break it.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{Args, Subcommand};
use tallygrid_cluster::{Cluster, Fault, FaultKind, Schedule, leader_of, parse_duration};
use tallygrid_proto::v1::{Replica, StatusResponse};

use crate::Global;
use crate::connect::DEFAULT_ADDRESS;
use crate::grid::nodes;
use crate::output::Cell;
use crate::serve::{Config, stop_requests};

#[derive(Args)]
#[command(after_help = "K is a node's number, or `leader` for the node that orders writes.")]
pub struct Command {
    #[command(subcommand)]
    action: Action,
    /// The cluster's folder
    #[arg(long, global = true, env = "TALLYGRID_CLUSTER", value_name = "DIR", default_value = "tallygrid-cluster")]
    data: PathBuf,
}

#[derive(Subcommand)]
enum Action {
    /// Start the nodes in the background, and return when they are ready
    Up(Up),
    /// Show each node, the groups that it leads, its lag and its faults
    Status,
    #[command(flatten)]
    Change(Change),
}

#[derive(Args)]
struct Up {
    /// How many nodes [default: as many as the folder holds, or 3]
    #[arg(long, value_name = "N")]
    nodes: Option<u32>,
    /// Node 1 listens here, and each further node on the next port [default: as before, or 127.0.0.1:7400]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// A TOML file of settings [default: the one that the cluster last had]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Run the grid without the pipeline
    #[arg(long)]
    grid_only: bool,
}

#[derive(Subcommand)]
enum Change {
    /// Stop every node; the data stays
    Down,
    /// Kill a node with SIGKILL
    Kill { k: Target },
    /// Start a node on the data that it has, killing it first if it runs
    Restart { k: Target },
    /// Freeze a node with SIGSTOP
    Pause { k: Target },
    /// Let a paused node go on
    Resume { k: u32 },
    /// Delete a node's data, and start a new node in its place
    Replace { k: Target },
    /// Start one more node, and return when it has its share
    Add,
    /// Move everything off a node, and forget it
    Remove { k: Target },
    /// Restart every node in turn with SIGTERM, each once the one before is ready
    Roll,
    /// Cut the links between nodes
    Partition {
        /// Such as 1,2/3. A node on two sides is a bridge (1,2/2,3); nodes left out form a side of their own (leader)
        sides: String,
        /// Lose only the messages from the first side to the second
        #[arg(long)]
        one_way: bool,
    },
    /// Delay the messages between a node and its peers
    Slow {
        k: Target,
        /// The delay each way
        #[arg(long, default_value = "100ms", value_parser = parse_duration)]
        by: Duration,
    },
    /// Keep clients from reaching a node, while its peers still can
    CutClients { k: Target },
    /// Lose a node's replies to clients, after their calls have had their effect
    DropReplies {
        k: Target,
        /// The share of replies to lose, from 0 to 1
        #[arg(long, default_value_t = 1.0)]
        share: f64,
    },
    /// End every fault, restart killed nodes, and return when all are ready
    Heal,
    /// Cause and heal random faults for a time
    Chaos {
        /// For how long
        #[arg(long, default_value = "1m", value_parser = parse_duration)]
        duration: Duration,
        /// Repeats an earlier schedule [default: random]
        #[arg(long)]
        seed: Option<u64>,
        /// Any of kill, kill-all, pause, partition, one-way, bridge, slow, cut-clients, drop-replies [default: all]
        #[arg(long, value_delimiter = ',')]
        faults: Vec<FaultKind>,
    },
}

#[derive(Clone, Copy)]
enum Target {
    Number(u32),
    Leader,
}

impl FromStr for Target {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim() {
            "leader" => Ok(Self::Leader),
            text => text
                .parse()
                .map(Self::Number)
                .ok()
                .with_context(|| format!("`{text}` is not a node's number or `leader`")),
        }
    }
}

impl Target {
    async fn number(self, cluster: &Cluster) -> Result<u32> {
        match self {
            Self::Number(number) => Ok(number),
            Self::Leader => cluster.leader().await,
        }
    }
}

pub async fn run(Command { action, data }: Command, global: &Global) -> Result<()> {
    match action {
        Action::Up(up) => {
            let cluster = start(up, &data).await?;
            eprintln!("Ready. To let commands use every node: export TALLYGRID_ADDR={}", cluster.addresses().join(","));
            show(&cluster, global).await
        }
        Action::Status => show(&Cluster::attach(data)?, global).await,
        Action::Change(change) => apply(change, &Cluster::attach(data)?).await,
    }
}

async fn start(up: Up, folder: &Path) -> Result<Cluster> {
    let earlier = Cluster::attach(folder).ok();
    let first_address = earlier
        .as_ref()
        .map_or(DEFAULT_ADDRESS, |cluster| cluster.node_addresses().next().map_or(DEFAULT_ADDRESS, String::as_str));
    let mut builder = Cluster::builder(std::env::current_exe()?).folder(folder).detached();
    builder = builder.listen(up.listen.map_or_else(|| first_address.parse(), Ok)?);
    if let Some(nodes) = up.nodes.or(earlier.as_ref().map(Cluster::size)) {
        builder = builder.nodes(nodes);
    }
    if let Some(path) = &up.config {
        Config::load(Some(path))?;
        builder = builder.config(std::fs::read_to_string(path)?);
    }
    if up.grid_only {
        builder = builder.grid_only();
    }
    let interrupted = stop_requests(false)?;
    interrupted.run_until_cancelled(builder.start()).await.context("interrupted; nothing is left running")?
}

async fn apply(change: Change, cluster: &Cluster) -> Result<()> {
    let fault = match change {
        Change::Kill { k } => Fault::Kill(k.number(cluster).await?),
        Change::Pause { k } => Fault::Pause(k.number(cluster).await?),
        Change::Partition { sides, one_way } => partition(cluster, &sides, one_way).await?,
        Change::Slow { k, by } => Fault::Slow { node: k.number(cluster).await?, delay: by },
        Change::CutClients { k } => Fault::CutClients(k.number(cluster).await?),
        Change::DropReplies { k, share } => Fault::DropReplies { node: k.number(cluster).await?, share },
        Change::Down => return cluster.down().await,
        Change::Restart { k } => return cluster.restart(k.number(cluster).await?).await,
        Change::Resume { k } => return cluster.resume(k).await,
        Change::Replace { k } => {
            cluster.replace(k.number(cluster).await?).await?;
            return cluster.wait_ready().await;
        }
        Change::Add => {
            let node = cluster.add_node().await?;
            eprintln!("Node {node} is at {}.", cluster.address(node));
            return cluster.wait_ready().await.and(cluster.wait_for_moves().await);
        }
        Change::Remove { k } => return remove(cluster, k.number(cluster).await?).await,
        Change::Roll => return cluster.roll().await,
        Change::Heal => return heal(cluster).await,
        Change::Chaos { duration, seed, faults } => return chaos(cluster, duration, seed, faults).await,
    };
    cluster.inject(fault.clone()).await?;
    eprintln!("In force: {fault}");
    Ok(())
}

async fn remove(cluster: &Cluster, node: u32) -> Result<()> {
    cluster.expect_to_leave(node, true)?;
    if let Err(error) = nodes::remove(&cluster.client(), &[], node).await {
        return cluster.expect_to_leave(node, false).and(Err(error));
    }
    cluster.wait_for_moves().await
}

async fn heal(cluster: &Cluster) -> Result<()> {
    cluster.heal().await?;
    cluster.wait_ready().await
}

async fn partition(cluster: &Cluster, text: &str, one_way: bool) -> Result<Fault> {
    let mut sides = Vec::new();
    for side in text.split('/') {
        let mut nodes = Vec::new();
        for target in side.split(',') {
            nodes.push(target.parse::<Target>()?.number(cluster).await?);
        }
        sides.push(nodes);
    }
    Ok(match (one_way, sides.as_slice()) {
        (false, _) => Fault::Partition(sides),
        (true, [from]) => Fault::OneWay {
            from: from.clone(),
            to: cluster.nodes().into_iter().filter(|node| !from.contains(node)).collect(),
        },
        (true, [from, to]) => Fault::OneWay { from: from.clone(), to: to.clone() },
        (true, _) => bail!("a one-way partition has two sides, such as 1/2,3"),
    })
}

async fn chaos(cluster: &Cluster, duration: Duration, seed: Option<u64>, mut kinds: Vec<FaultKind>) -> Result<()> {
    if kinds.is_empty() {
        kinds.extend(FaultKind::NAMED.map(|(_, kind)| kind));
    }
    let seed = seed.unwrap_or_else(|| fastrand::u32(..).into());
    eprintln!("Seed {seed}. Ctrl-C heals and stops.");
    let started = std::time::Instant::now();
    let tell = |fault: &Fault| eprintln!("{:7.1} s  {fault}", started.elapsed().as_secs_f64());
    let faults = cluster.chaos(Schedule::new(seed, &kinds), duration, tell);
    match stop_requests(false)?.run_until_cancelled(faults).await {
        Some(ended) => ended,
        None => heal(cluster).await,
    }
}

async fn show(cluster: &Cluster, global: &Global) -> Result<()> {
    let (statuses, faults) = (cluster.statuses(false).await, cluster.faults()?);
    let mut rows = global.rows(&["node", "address", "pid", "state", "lag", "leads", "faults"]);
    for node in cluster.nodes() {
        let status = statuses.iter().find(|status| status.node == node);
        let state = match status {
            Some(status) if status.ready => "ready",
            Some(_) => "not ready",
            None if !cluster.is_running(node) => "down",
            None if faults.contains(&Fault::Pause(node)) => "paused",
            None => "silent",
        };
        let replicas = || status.iter().flat_map(|status| &status.replicas);
        let leads: Vec<&str> = replicas()
            .map(|replica| &*replica.group)
            .filter(|group| leader_of(&statuses, group) == Some(node))
            .collect();
        let faults: Vec<String> =
            faults.iter().filter(|fault| fault.nodes().contains(&node)).map(Fault::to_string).collect();
        rows.write([
            node.into(),
            cluster.address(node).into(),
            cluster.process_id(node).map_or(Cell::Empty, Cell::number),
            state.into(),
            status.map(|_| replicas().map(|replica| lag(replica, &statuses)).sum::<u64>()).into(),
            leads.join(" ").into(),
            faults.join("; ").into(),
        ])?;
    }
    rows.finish()
}

/// How many entries the furthest replica of the group has applied that this one has not.
fn lag(replica: &Replica, statuses: &[StatusResponse]) -> u64 {
    let peers = statuses.iter().flat_map(|status| &status.replicas).filter(|peer| peer.group == replica.group);
    peers.map(|peer| peer.applied.saturating_sub(replica.applied)).max().unwrap_or(0)
}
