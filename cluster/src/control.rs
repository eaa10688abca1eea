//! Starts, stops and breaks the processes of a cluster.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use futures::future::{join_all, try_join_all};
use nix::sys::signal::Signal;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tallygrid_proto::transport;
use tallygrid_proto::v1::fault_service_client::FaultServiceClient;
use tokio::time::{sleep, timeout};

use crate::{CONFIG_FILE, Cluster, FAULTS_FILE, Fault, PATIENCE, POLL, STOP_PATIENCE, fault};

impl Cluster {
    /// The faults in force.
    pub fn faults(&self) -> Result<Vec<Fault>> {
        self.change_file(FAULTS_FILE, |faults: &mut Vec<Fault>| faults.clone())
    }

    /// Adds a fault to those in force. It has taken hold when this returns.
    pub async fn inject(&self, fault: Fault) -> Result<()> {
        fault.validate(&self.nodes(), &self.processes())?;
        if let Fault::Pause(number) = fault {
            self.ensure_running(number)?;
        }
        self.change_faults(|faults| {
            faults.retain(|other| {
                *other != fault && !matches!((&fault, other), (Fault::Kill(a), Fault::Pause(b)) if a == b)
            });
            faults.push(fault.clone());
        })?;
        match fault {
            Fault::Kill(number) => self.end(number, Signal::SIGKILL).await,
            Fault::Pause(number) => self.process(number).signal(Signal::SIGSTOP),
            _ => self.tell_all().await,
        }
    }

    pub async fn kill(&self, number: u32) -> Result<()> {
        self.inject(Fault::Kill(number)).await
    }

    pub async fn pause(&self, number: u32) -> Result<()> {
        self.inject(Fault::Pause(number)).await
    }

    pub async fn resume(&self, number: u32) -> Result<()> {
        Fault::Pause(number).validate(&self.nodes(), &self.processes())?;
        self.ensure_running(number)?;
        self.process(number).signal(Signal::SIGCONT)?;
        self.change_faults(|faults| faults.retain(|fault| *fault != Fault::Pause(number)))?;
        self.tell(number).await
    }

    /// Kills a process if it is running, and starts it on the data that it has. Returns once it listens, which may be
    /// before it is ready.
    pub async fn restart(&self, number: u32) -> Result<()> {
        self.kill(number).await?;
        self.start(number, &[]).await
    }

    /// A rolling restart: stops each node in turn with SIGTERM, starts it, and waits until the cluster is ready.
    pub async fn roll(&self) -> Result<()> {
        for node in self.nodes() {
            self.ensure_running(node)?;
            self.end(node, Signal::SIGTERM).await?;
            self.start(node, &[]).await?;
            self.wait_ready().await?;
        }
        Ok(())
    }

    /// Kills a node, deletes its data, and starts a new one in its place, which copies the data from the others.
    pub async fn replace(&self, node: u32) -> Result<()> {
        ensure!(self.nodes().contains(&node), "there is no node {node}");
        ensure!(self.size() >= 3, "with fewer than three nodes, the others cannot replace one");
        self.kill(node).await?;
        if self.data_folder(node).exists() {
            fs::remove_dir_all(self.data_folder(node))?;
        }
        self.start(node, &["--replace"]).await
    }

    /// Ends every fault but kills and pauses.
    pub async fn mend_network(&self) -> Result<()> {
        self.change_faults(|faults| faults.retain(|fault| matches!(fault, Fault::Kill(_) | Fault::Pause(_))))?;
        self.tell_all().await
    }

    /// Ends every fault: mends the network, resumes paused processes and restarts killed ones. One that stopped by
    /// itself is an error, since that is never to go unnoticed.
    pub async fn heal(&self) -> Result<()> {
        self.mend_network().await?;
        let undo = async |fault: &Fault| match *fault {
            Fault::Kill(number) => self.restart(number).await,
            Fault::Pause(number) => self.resume(number).await,
            _ => Ok(()),
        };
        // All of them, even if one fails: a restart that is dropped halfway would leave its node untold.
        join_all(self.faults()?.iter().map(undo)).await.into_iter().collect::<Result<()>>()?;
        self.processes().into_iter().try_for_each(|number| self.ensure_running(number))
    }

    /// Asks every process to stop, and kills any that does not. The data stays.
    pub async fn down(&self) -> Result<()> {
        let stop = async |number| {
            self.process(number).signal(Signal::SIGCONT)?;
            if self.end(number, Signal::SIGTERM).await.is_err() {
                self.end(number, Signal::SIGKILL).await?;
            }
            anyhow::Ok(())
        };
        try_join_all(self.processes().into_iter().map(stop)).await?;
        self.change_faults(|faults| *faults = self.processes().into_iter().map(Fault::Kill).collect())
    }

    pub(crate) async fn start(&self, number: u32, further_args: &[&str]) -> Result<()> {
        self.spawn(number, further_args, self.ownership.is_none())?;
        self.change_faults(|faults| faults.retain(|fault| *fault != Fault::Kill(number)))?;
        self.tell(number).await?;
        self.ensure_running(number)
    }

    pub(crate) fn spawn(&self, number: u32, further_args: &[&str], detached: bool) -> Result<()> {
        let (layout, address, members) = (&self.layout, self.address(number), self.addresses().join(","));
        // Otherwise whoever has the port would be taken for this process, and be sent its faults.
        TcpListener::bind(address).with_context(|| format!("node {number} cannot listen on {address}"))?;
        let mut command = self.bare_command();
        let origin = if self.roster().has_changed { "--join" } else { "--members" };
        match self.services().position(|service| service == number) {
            Some(service) => command.arg("service").args(&layout.service_args[service]).args(["--addr", &members]),
            None => command
                .arg(if layout.grid_only { "node" } else { "up" })
                .args([origin, &members, "--number", &number.to_string(), "--allow-faults"])
                .args(&layout.node_args),
        };
        command.args(["--listen", address]).args(further_args).args((!detached).then_some("--stop-with-stdin"));
        command.arg("--data").arg(self.data_folder(number)).arg("--config").arg(self.folder.join(CONFIG_FILE));
        // The nodes share this machine's cores. A thread for every core in each would mostly wake and displace the others.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        command.env("TOKIO_WORKER_THREADS", cores.div_ceil(self.size() as usize).to_string());
        command.envs(layout.env.iter().cloned());
        self.process(number).spawn(command, detached)
    }

    /// Signals a process, and waits until it has let go of its files and its port.
    pub(crate) async fn end(&self, number: u32, signal: Signal) -> Result<()> {
        let process = self.process(number);
        if !process.is_running() {
            return Ok(());
        }
        process.signal(signal)?;
        let deadline = Instant::now() + if signal == Signal::SIGKILL { PATIENCE } else { STOP_PATIENCE };
        while process.is_running() || TcpListener::bind(self.address(number)).is_err() {
            ensure!(Instant::now() < deadline, "node {number} is still running after {signal}");
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn tell_all(&self) -> Result<()> {
        try_join_all(self.nodes().into_iter().map(|node| self.tell(node))).await.map(drop)
    }

    /// Sends a node its part of the faults. One that is down or paused is told when it comes back.
    async fn tell(&self, node: u32) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while self.nodes().contains(&node) && self.is_running(node) {
            let faults = self.faults()?;
            if faults.contains(&Fault::Pause(node)) {
                break;
            }
            let mut client = FaultServiceClient::new(transport::channel(self.address(node))?);
            match timeout(PATIENCE, client.set_faults(fault::settings_of(node, &self.nodes(), &faults))).await {
                Ok(Ok(_)) => break,
                _ if Instant::now() > deadline => bail!("node {node} does not answer"),
                _ => sleep(POLL).await,
            }
        }
        Ok(())
    }

    pub(crate) fn change_faults(&self, change: impl FnOnce(&mut Vec<Fault>)) -> Result<()> {
        self.change_file(FAULTS_FILE, change)
    }

    /// Reads and changes one of the cluster's files, under a lock that other programs on this cluster take too.
    pub(crate) fn change_file<T: Serialize + DeserializeOwned, R>(
        &self,
        name: &str,
        change: impl FnOnce(&mut T) -> R,
    ) -> Result<R> {
        let mut file = File::options().read(true).append(true).open(self.folder.join(name))?;
        file.lock()?;
        let mut before = String::new();
        file.read_to_string(&mut before)?;
        let mut content = serde_json::from_str(&before).with_context(|| format!("{name} is damaged"))?;
        let result = change(&mut content);
        let after = serde_json::to_string(&content)?;
        if after != before {
            file.set_len(0)?;
            file.write_all(after.as_bytes())?;
        }
        file.unlock()?;
        Ok(result)
    }
}
