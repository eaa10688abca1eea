//! The servers: `up`, `node` and `service`. Each is one process on one port, with a grid node, pipeline roles or both.

mod access;
mod browser;
mod config;
mod connections;
mod faults;
mod gate;
mod guard;
mod handshakes;
mod keyring;
mod member;
mod port;
mod roles;
mod standard;
mod throttle;

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Subcommand, ValueEnum};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use prometheus_client::registry::Registry;
use tallygrid_client::Client;
use tallygrid_node::{LinkFaults, Node, NodeConfig};
use tallygrid_pipeline::runtime::{Runtime, metrics_routes};
use tallygrid_proto::keyspace::DEFAULT_KEYSPACE;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::service::{Routes, RoutesBuilder};

use crate::Global;
use crate::connect::DEFAULT_ADDRESS;
pub use config::Config;
use faults::Faults;
use member::Member;
use port::Port;
pub use port::bind;
use roles::{PipelineArgs, Role, Roles};

/// How long a stopping pipeline has to hand its partitions over. Without a quorum it cannot, and its leases run out.
const HANDOVER: Duration = Duration::from_secs(1);

#[derive(Subcommand)]
pub enum Command {
    /// Run everything in one process, in the foreground
    Up {
        #[command(flatten)]
        server: Server,
        #[command(flatten)]
        member: Member,
        #[command(flatten)]
        pipeline: PipelineArgs,
    },
    /// Run one node of the grid, without the pipeline
    Node {
        #[command(flatten)]
        server: Server,
        #[command(flatten)]
        member: Member,
    },
    /// Run parts of the pipeline, on the grid that --addr names
    #[command(mut_arg("listen", |listen| listen.required(true)))]
    Service {
        #[arg(required = true, value_name = "ROLE")]
        roles: Vec<Role>,
        #[command(flatten)]
        server: Server,
        #[command(flatten)]
        pipeline: PipelineArgs,
    },
}

#[derive(Args)]
pub struct Server {
    /// Where to keep data
    #[arg(long, value_name = "DIR", default_value = "tallygrid-data")]
    data: PathBuf,
    /// Where to serve gRPC and HTTP [default: this node's address in --members, or 127.0.0.1:7400]
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// The address at which others reach this process [default: the one in --members, or that it listens on]
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// A TOML file of settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Listen beyond loopback without TLS and tokens
    #[arg(long)]
    insecure: bool,
    /// Stop when standard input closes, as it does when the program that started this one ends
    #[arg(long, hide = true)]
    stop_with_stdin: bool,
}

pub async fn run(command: Command, global: &Global) -> Result<()> {
    allow_more_open_files();
    match command {
        Command::Up { server, member, pipeline } => {
            let mut process = Process::bind(server, member.address()?, global).await?;
            let grid = process.add_node(member).await?;
            process.add_pipeline(Role::value_variants(), &pipeline, grid.clone()).await?;
            process.run(grid).await
        }
        Command::Node { server, member } => {
            let mut process = Process::bind(server, member.address()?, global).await?;
            let grid = process.add_node(member).await?;
            process.run(grid).await
        }
        Command::Service { roles, server, pipeline } => {
            let mut process = Process::bind(server, None, global).await?;
            let grid = process.port.client(&global.addr)?;
            process.add_pipeline(&roles, &pipeline, grid.clone()).await?;
            process.run(grid).await
        }
    }
}

/// The usual soft limit is below the connections that a server admits, and a node that cannot open a file must stop.
fn allow_more_open_files() {
    let raised =
        getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(error) = raised {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}

/// A server being put together.
struct Process {
    data: PathBuf,
    config: Config,
    port: Port,
    /// Where others reach it.
    address: String,
    stop: CancellationToken,
    routes: RoutesBuilder,
    node: Option<GridNode>,
    runtime: Option<Runtime>,
}

struct GridNode {
    node: Node,
    faults: Option<LinkFaults>,
}

impl Process {
    async fn bind(server: Server, address: Option<String>, global: &Global) -> Result<Self> {
        let stop = stop_requests(server.stop_with_stdin)?;
        let config = Config::load(server.config.as_deref())?;
        let address = server.advertise.or(address);
        let listen = server.listen.as_deref().or(address.as_deref()).unwrap_or(DEFAULT_ADDRESS).to_owned();
        let port = Port::open(&listen, address, server.insecure, global).await?;
        let address = port.address.clone();
        let mut routes = RoutesBuilder::default();
        standard::add_services(&mut routes, port.connector.channel(&port.own_address)?)?;
        Ok(Self { data: server.data, config, port, address, stop, routes, node: None, runtime: None })
    }

    /// Returns a client of the grid that turns to this node first.
    async fn add_node(&mut self, member: Member) -> Result<Client> {
        let allows_faults = member.allow_faults;
        let defaults = member.configure(NodeConfig::new(self.data.join("grid"), self.address.clone()));
        let config = NodeConfig {
            is_address_guessed: self.port.is_address_guessed,
            connector: self.port.connector.in_keyspace(DEFAULT_KEYSPACE),
            shards: self.config.shards.unwrap_or(defaults.shards),
            partitions: self.config.partitions.unwrap_or(defaults.partitions),
            checkpoint_bytes: self.config.checkpoint_bytes.unwrap_or(defaults.checkpoint_bytes),
            capacity: tallygrid_node::Capacity::new(self.config.memory_bytes),
            ..defaults
        };
        if allows_faults {
            self.port.check_faults_allowed()?;
        }
        let faults = allows_faults.then(|| config.links.clone());
        let node =
            self.stop.run_until_cancelled(Node::open(config)).await.context("stopped before it had joined")??;
        node.add_services(&mut self.routes);
        let addresses = [vec![self.address.clone()], node.other_addresses()].concat();
        let grid = self.port.client(&addresses)?.with_own_streams(node.streams());
        self.node = Some(GridNode { node, faults });
        Ok(grid)
    }

    async fn add_pipeline(&mut self, roles: &[Role], args: &PipelineArgs, grid: Client) -> Result<()> {
        let runtime = self.runtime.insert(Runtime::new(&self.address, grid, self.stop.clone()));
        runtime.add_services(&mut self.routes);
        let name =
            self.node.as_ref().map_or_else(|| self.address.clone(), |grid| format!("node-{}", grid.node.number()));
        let is_alone = self.node.as_ref().is_some_and(|grid| grid.node.other_addresses().is_empty());
        Roles { roles, args, config: &self.config, data: &self.data, name, is_alone }
            .start(runtime, &mut self.routes)
            .await
    }

    /// Serves until asked to stop. The pipeline stops first, since it needs the grid to do so.
    async fn run(self, grid: Client) -> Result<()> {
        let mut registry = Registry::default();
        self.node.iter().for_each(|grid| grid.node.register_metrics(&mut registry));
        self.port.register_metrics(&mut registry);
        let metrics = metrics_routes(self.runtime.clone(), registry);
        let console = crate::console::routes(&self.address, grid);
        let mut routes = Routes::from(self.routes.routes().into_axum_router().merge(metrics).merge(console));
        if let Some(GridNode { faults: Some(links), .. }) = &self.node {
            routes = Faults::install(routes, links.clone());
        }
        tracing::info!(address = %self.port.bound, data = %self.data.display(), "listening");
        let server = self.port.serve(routes, self.runtime.is_some());

        let pipeline_stopped = CancellationToken::new();
        let pipeline = async {
            self.stop.cancelled().await;
            tracing::info!("stopping");
            if let Some(runtime) = &self.runtime {
                let _ = timeout(HANDOVER, runtime.stopped()).await;
            }
            pipeline_stopped.cancel();
            Ok(())
        };
        let grid = async {
            match self.node {
                // It also ends when it has been removed from its cluster.
                Some(GridNode { node, .. }) => {
                    node.run(pipeline_stopped.clone()).await.inspect(|()| self.stop.cancel())
                }
                None => Ok(()),
            }
        };
        tokio::select! {
            stopped = async { tokio::try_join!(pipeline, grid) } => stopped.and_then(|_| self.runtime.as_ref().map_or(Ok(()), Runtime::outcome)),
            failure = server => failure,
        }
    }
}

/// A token that Ctrl-C or SIGTERM cancels.
pub fn stop_requests(with_stdin: bool) -> io::Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        let (mut signals, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move { signals.recv().await.inspect(|()| stop.cancel()) });
    }
    if with_stdin {
        let stop = stop.clone();
        std::thread::spawn(move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            stop.cancel();
        });
    }
    Ok(stop)
}
