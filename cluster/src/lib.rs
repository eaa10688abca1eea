//! A local tallygrid cluster of real processes, made to be broken. It needs no root.
//!
//! ```no_run
//! # async fn example() -> anyhow::Result<()> {
//! use tallygrid_cluster::{Cluster, Fault};
//!
//! let cluster = Cluster::builder("tallygrid").nodes(3).start().await?;
//! let client = cluster.client();
//! let leader = cluster.leader().await?;
//! cluster.inject(Fault::Partition(vec![vec![leader]])).await?;
//! client.get("greeting").await?;
//! cluster.heal().await?;
//! # Ok(()) }
//! ```
//!
//! Dropping a cluster kills its processes, also in a panic, and they end by themselves if the program that started them
//! is killed. All that is known of a cluster is in its folder, so `tallygrid cluster` can act on the same one.

mod builder;
mod control;
pub mod databases;
mod fault;
mod observe;
mod ports;
mod process;
mod roster;
mod schedule;

use std::fs;
use std::ops::Range;
use std::path::{self, Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use tallygrid_client::Client;
use tempfile::TempDir;
use tokio::process::Command;

pub use builder::Builder;
pub use fault::Fault;
pub use observe::{Readiness, SEQUENCER, leader_of};
pub use schedule::{FaultKind, Round, Schedule, parse_duration};

use builder::MOST_NODES;
use ports::PortBlock;
use process::Process;

const CONFIG_FILE: &str = "config.toml";
const FAULTS_FILE: &str = "faults.json";
const LAYOUT_FORMAT: u32 = 1;
/// How long to wait for anything that a working cluster does in a second or two.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long a process has to stop by itself.
const STOP_PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(10);

/// A cluster on this machine. Its first nodes are numbered from 1, then its services, then the nodes that are added.
pub struct Cluster {
    folder: PathBuf,
    layout: Layout,
    /// Set if the processes end with this value.
    ownership: Option<Ownership>,
}

#[derive(Default)]
struct Ownership {
    folder: Option<TempDir>,
    ports: Option<PortBlock>,
}

/// How to start each process.
#[derive(Default, Serialize, Deserialize)]
struct Layout {
    format: u32,
    binary: PathBuf,
    /// How many nodes it began with.
    founders: u32,
    /// Those of the founders, then those of the services, then spare ones.
    addresses: Vec<String>,
    grid_only: bool,
    node_args: Vec<String>,
    service_args: Vec<Vec<String>>,
    env: Vec<(String, String)>,
}

impl Layout {
    fn path(folder: &Path) -> PathBuf {
        folder.join("cluster.json")
    }
}

impl Cluster {
    /// The cluster that was started in a folder. Dropping this leaves it running.
    pub fn attach(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = path::absolute(folder)?;
        let missing = || format!("no cluster in {}; start one with `tallygrid cluster up`", folder.display());
        let layout = fs::read(Layout::path(&folder)).with_context(missing)?;
        let layout: Layout = serde_json::from_slice(&layout).context("cluster.json is damaged")?;
        ensure!(layout.format == LAYOUT_FORMAT, "this cluster was made by a newer tallygrid");
        Ok(Self { folder, layout, ownership: None })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// How many nodes it has.
    pub fn size(&self) -> u32 {
        self.nodes().len() as u32
    }

    pub fn nodes(&self) -> Vec<u32> {
        self.roster().nodes.into_keys().collect()
    }

    pub fn services(&self) -> Range<u32> {
        self.layout.founders + 1..self.layout.founders + 1 + self.layout.service_args.len() as u32
    }

    /// The nodes, then the services.
    pub fn processes(&self) -> Vec<u32> {
        self.nodes().into_iter().chain(self.services()).collect()
    }

    /// The addresses of the nodes.
    pub fn addresses(&self) -> Vec<String> {
        self.roster().nodes.values().map(|seat| self.layout.addresses[seat.slot].clone()).collect()
    }

    /// Panics if there has never been such a process.
    pub fn address(&self, number: u32) -> &str {
        &self.layout.addresses[self.roster().nodes.get(&number).map_or(number as usize - 1, |seat| seat.slot)]
    }

    /// Holds a process's `log` and its `data`.
    pub fn process_folder(&self, number: u32) -> PathBuf {
        self.folder.join(format!("node-{number}"))
    }

    pub fn data_folder(&self, number: u32) -> PathBuf {
        self.process_folder(number).join("data")
    }

    pub fn log(&self, number: u32) -> PathBuf {
        self.process(number).log()
    }

    pub fn is_running(&self, number: u32) -> bool {
        self.process(number).is_running()
    }

    pub fn process_id(&self, number: u32) -> Option<i32> {
        self.process(number).id()
    }

    /// Fails, with the end of its log, if a process has stopped, other than a node that is being removed.
    pub fn ensure_running(&self, number: u32) -> Result<()> {
        let process = self.process(number);
        ensure!(
            process.is_running() || self.is_leaving(number),
            "node {number} has stopped; {} ends:\n{}",
            process.log().display(),
            process.last_words()?
        );
        Ok(())
    }

    /// A new client of all nodes.
    pub fn client(&self) -> Client {
        Client::new(self.addresses()).expect("the builder wrote valid addresses")
    }

    /// A `tallygrid` command that talks to this cluster.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::from(self.bare_command());
        command.args(args).env("TALLYGRID_ADDR", self.addresses().join(",")).kill_on_drop(true);
        command
    }

    /// Runs a `tallygrid` command against this cluster, and returns its standard output.
    pub async fn run(&self, args: &[&str]) -> Result<String> {
        let output = self.command(args).output().await?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "tallygrid {}: {}: {}", args.join(" "), output.status, complaint.trim());
        Ok(String::from_utf8(output.stdout)?)
    }

    /// The binary, without the settings that the user's environment holds for other clusters.
    fn bare_command(&self) -> std::process::Command {
        let mut command = std::process::Command::new(&self.layout.binary);
        for setting in ["SECURITY", "CA", "TOKEN", "TOKEN_FILE", "KEYSPACE", "STORE", "TWEET_STORE"] {
            command.env_remove(format!("TALLYGRID_{setting}"));
        }
        command
    }

    fn process(&self, number: u32) -> Process {
        Process { folder: self.process_folder(number) }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let Some(ownership) = &self.ownership else { return };
        for number in self.processes() {
            let _ = self.process(number).signal(Signal::SIGKILL);
        }
        let deadline = Instant::now() + STOP_PATIENCE;
        while self.processes().into_iter().any(|number| self.is_running(number)) && Instant::now() < deadline {
            std::thread::sleep(POLL);
        }
        if std::thread::panicking() && ownership.folder.is_some() {
            for number in self.processes() {
                eprintln!("the log of node {number} ends:\n{}", self.process(number).last_words().unwrap_or_default());
            }
        }
    }
}
