//! Lays out a cluster's folder and starts it.

use std::fs;
use std::net::SocketAddr;
use std::path::{self, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::ports::{BLOCK_PORTS, PortBlock};
use crate::roster::{ROSTER_FILE, Roster};
use crate::{CONFIG_FILE, Cluster, FAULTS_FILE, LAYOUT_FORMAT, Layout, Ownership};

/// The most nodes in a local cluster.
pub const MOST_NODES: u32 = 15;

/// A cluster to be started. By default it has three nodes, a temporary folder and free loopback ports.
#[must_use]
pub struct Builder {
    layout: Layout,
    nodes: u32,
    folder: Option<PathBuf>,
    first_address: Option<SocketAddr>,
    config: Option<String>,
    detached: bool,
}

impl Cluster {
    /// A cluster that runs this `tallygrid` binary.
    pub fn builder(binary: impl Into<PathBuf>) -> Builder {
        let layout = Layout { format: LAYOUT_FORMAT, binary: binary.into(), ..Layout::default() };
        Builder { layout, nodes: 3, folder: None, first_address: None, config: None, detached: false }
    }
}

impl Builder {
    pub fn nodes(self, nodes: u32) -> Self {
        Self { nodes, ..self }
    }

    /// Keeps data and logs in this folder, which stays afterwards. A stopped cluster in it starts again.
    pub fn folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// Node 1 listens here, and each further node on the next port.
    pub fn listen(self, address: SocketAddr) -> Self {
        Self { first_address: Some(address), ..self }
    }

    /// The text of the config file.
    pub fn config(self, toml: impl Into<String>) -> Self {
        Self { config: Some(toml.into()), ..self }
    }

    /// The nodes run the grid without the pipeline.
    pub fn grid_only(mut self) -> Self {
        self.layout.grid_only = true;
        self
    }

    /// Further arguments for every node, such as `--store`.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.layout.node_args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Adds a process that runs `tallygrid service` with these arguments. Services are numbered after the nodes, and
    /// are killed, paused and restarted like them.
    pub fn service(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.layout.service_args.push(args.into_iter().map(Into::into).collect());
        self
    }

    /// Sets a variable in every process. Each runs in its own [`Cluster::process_folder`].
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.layout.env.push((name.into(), value.into()));
        self
    }

    /// The processes outlive this one, until [`Cluster::down`].
    pub fn detached(self) -> Self {
        Self { detached: true, ..self }
    }

    /// Starts every process, and returns once the cluster is ready. Nothing is left running if this fails.
    pub async fn start(self) -> Result<Cluster> {
        let detached = self.detached;
        let mut cluster = self.lay_out()?;
        for number in cluster.processes() {
            cluster.spawn(number, &[], detached)?;
        }
        cluster.wait_ready().await?;
        if detached {
            cluster.ownership = None;
        }
        Ok(cluster)
    }

    fn lay_out(self) -> Result<Cluster> {
        let Self { mut layout, nodes, folder, first_address, config, detached } = self;
        ensure!((1..=MOST_NODES).contains(&nodes), "a local cluster has 1 to {MOST_NODES} nodes");
        ensure!(
            !detached || (folder.is_some() && first_address.is_some()),
            "a detached cluster needs a folder and an address"
        );
        let processes = nodes as usize + layout.service_args.len();
        ensure!(processes < BLOCK_PORTS.into(), "a local cluster has fewer than {BLOCK_PORTS} processes");

        let mut ownership = Ownership::default();
        let first = match first_address {
            Some(address) => address,
            None => ownership.ports.insert(PortBlock::reserve()?).first,
        };
        let fits = first.port() != 0 && first.port().checked_add(processes as u16 - 1).is_some();
        ensure!(fits, "{processes} ports in a row cannot start at {first}");
        let ports = (first.port()..=u16::MAX).take(usize::from(BLOCK_PORTS) - 1);
        layout.addresses = ports.map(|port| SocketAddr::new(first.ip(), port).to_string()).collect();
        layout.founders = nodes;
        let mut roster = Roster::founded(nodes, layout.service_args.len() as u32);
        if layout.binary.components().count() > 1 {
            layout.binary = path::absolute(&layout.binary)?;
        }

        let folder = match folder {
            Some(folder) => path::absolute(folder)?,
            None => ownership.folder.insert(tempfile::Builder::new().prefix("tallygrid-").tempdir()?).path().into(),
        };
        fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
        if Layout::path(&folder).exists() {
            let earlier = Cluster::attach(&folder)?;
            let is_up = earlier.processes().into_iter().any(|number| earlier.is_running(number));
            ensure!(!is_up, "the cluster in {} is already up; stop it with `tallygrid cluster down`", folder.display());
            let had = earlier.nodes().len();
            ensure!(had == nodes as usize, "{} holds a cluster of {had} nodes, not {nodes}", folder.display());
            if earlier.roster().has_changed {
                (layout.founders, roster) = (earlier.layout.founders, earlier.roster());
            }
        }
        // Without a new config, a cluster that starts again keeps the one that it had.
        if config.is_some() || !folder.join(CONFIG_FILE).exists() {
            fs::write(folder.join(CONFIG_FILE), config.unwrap_or_default())?;
        }
        fs::write(folder.join(FAULTS_FILE), "[]")?;
        fs::write(folder.join(ROSTER_FILE), serde_json::to_string(&roster)?)?;
        fs::write(Layout::path(&folder), serde_json::to_string_pretty(&layout)?)?;
        Ok(Cluster { folder, layout, ownership: Some(ownership) })
    }
}
