//! Breaks the cluster, round after round, and requires it to recover from each.

use std::fmt::{self, Display};
use std::fs;
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::future::{join_all, try_join_all};
use tallygrid_client::{Batch, Client};
use tallygrid_cluster::{Cluster, Fault, FaultKind, Round, SEQUENCER, Schedule};
use tokio::time::{sleep, timeout};

use crate::history::Episode;
use crate::machine::Machine;
use crate::workloads::{ANALYSIS_SERVICES, Load};
use crate::{Plan, replicas};

/// What a node whose data cannot be trusted must tell its operator.
const REMEDY: &str = "--replace";
/// Longer than a pipeline's lease and than a client's wait for a silent node.
const LONG_PAUSE: Duration = Duration::from_secs(6);
/// How long to wait for the load to push the log past a node that is down.
const PURGE_PATIENCE: Duration = Duration::from_secs(5);
/// Longer than a node keeps trying to commit a batch.
const NODE_PATIENCE: Duration = Duration::from_secs(3);
const MOMENT: Duration = Duration::from_millis(300);
/// How far a cluster grows before it shrinks again.
pub const EXTRA_NODES: u32 = 2;
const FILLER_KEYS: usize = 16;
const MOST_FILLER_BYTES: u64 = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);

/// The cluster's own faults, and those that only the suite causes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Cluster(FaultKind),
    /// Three of the cluster's faults, each added while the last still holds. A majority may be lost.
    Mixed,
    LongPause,
    /// A node stays down until the log has been purged past it.
    Lag,
    /// The same, and it comes back to a cluster that takes no writes.
    QuietLag,
    ClockSkew,
    FullDisk,
    /// Every process at once.
    PowerLoss,
    MinorityPowerLoss,
    Damage,
    Wipe,
    /// A node is replaced, and one of the cluster's faults strikes while it joins.
    Replace,
    /// Two nodes join, or two of any are removed, and one of the cluster's faults strikes while their replicas move.
    Resize,
    /// A node is cut off, asked to remove the others, and then drained and taken back by them.
    IsolatedRemoval,
    RollingRestart,
    KillService,
    PauseAnalysis,
}

impl Kind {
    const OWN: [(&str, Self); 16] = [
        ("mixed", Self::Mixed),
        ("long-pause", Self::LongPause),
        ("lag", Self::Lag),
        ("quiet-lag", Self::QuietLag),
        ("clock-skew", Self::ClockSkew),
        ("full-disk", Self::FullDisk),
        ("power-loss", Self::PowerLoss),
        ("minority-power-loss", Self::MinorityPowerLoss),
        ("damage", Self::Damage),
        ("wipe", Self::Wipe),
        ("replace", Self::Replace),
        ("resize", Self::Resize),
        ("isolated-removal", Self::IsolatedRemoval),
        ("rolling-restart", Self::RollingRestart),
        ("kill-service", Self::KillService),
        ("pause-analysis", Self::PauseAnalysis),
    ];

    pub fn named() -> impl Iterator<Item = (&'static str, Self)> {
        FaultKind::NAMED.into_iter().map(|(name, kind)| (name, Self::Cluster(kind))).chain(Self::OWN)
    }

    pub fn needs_machine(self) -> bool {
        matches!(self, Self::ClockSkew | Self::FullDisk | Self::PowerLoss | Self::MinorityPowerLoss)
    }

    pub fn needs_services(self) -> bool {
        matches!(self, Self::KillService | Self::PauseAnalysis)
    }

    /// Whether the cluster must go on without one of its nodes.
    pub fn needs_three_nodes(self) -> bool {
        matches!(self, Self::Lag | Self::QuietLag | Self::Damage | Self::Wipe | Self::Replace | Self::IsolatedRemoval)
    }
}

impl Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(Self::named().find(|(_, kind)| kind == self).ok_or(fmt::Error)?.0)
    }
}

impl FromStr for Kind {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(Self::named().find(|(known, _)| *known == name).context("no such fault")?.1)
    }
}

pub struct Nemesis<'a> {
    cluster: &'a Cluster,
    load: &'a Load,
    plan: &'a Plan,
    /// The one node whose files have been tampered with. It may find out at any later time.
    suspect: Option<u32>,
    filler_bytes: usize,
    /// What this round has done.
    deeds: Vec<String>,
}

impl<'a> Nemesis<'a> {
    pub fn new(cluster: &'a Cluster, load: &'a Load, plan: &'a Plan) -> Self {
        let filler_bytes = plan.checkpoint_bytes.min(MOST_FILLER_BYTES) as usize;
        Self { cluster, load, plan, suspect: None, filler_bytes, deeds: Vec::new() }
    }

    /// Fails if a process stops without cause, or the cluster does not recover.
    pub async fn run(&mut self) -> Result<()> {
        let plan = self.plan;
        let (kinds, duration) = (plan.fault_kinds()?, plan.duration);
        let least_rounds = if plan.every_fault { kinds.len() } else { 0 };
        let cluster = self.cluster;
        let is_resized = || plan.every_fault && cluster.size() != plan.nodes;
        for (number, mut round) in Schedule::new(plan.seed, &kinds).enumerate() {
            sleep(round.calm).await;
            if self.load.now() >= duration && number >= least_rounds && !is_resized() {
                break;
            }
            let leader = self.cluster.current_leader().await;
            let from = self.load.now();
            let broken = self.cause(&mut round, leader).await;
            let to = self.load.now();
            let recovered = if broken.is_ok() { self.recover().await } else { broken };
            let description = format!("{}: {}", round.kind, std::mem::take(&mut self.deeds).join("; "));
            let episode = Episode { from, to, recovered: self.load.now(), description: description.clone() };
            self.load.history.lock().faults.push(episode);
            recovered.with_context(|| format!("after the fault at {:.1} s ({description})", from.as_secs_f64()))?;
            self.suspect.take_if(|_| round.kind == Kind::Replace);
        }
        sleep(duration.saturating_sub(self.load.now())).await;
        if kinds.contains(&Kind::ClockSkew) {
            // Keys expire by their leaders' clocks, so a cluster is not healed while those are wrong.
            cluster.processes().into_iter().try_for_each(|number| Machine::of(cluster, number).set_clock_skew(0))?;
        }
        self.recover().await
    }

    async fn cause(&mut self, round: &mut Round<Kind>, leader: Option<u32>) -> Result<()> {
        let cluster = self.cluster;
        let nodes = &cluster.nodes();
        let (victims, _) = round.victims(nodes, leader);
        let service = round.random.choice(cluster.services());
        let machines = || victims.iter().map(|node| Machine::of(cluster, *node));
        match round.kind {
            Kind::Cluster(kind) => self.inject(round.faults(kind, nodes, leader)).await?,
            Kind::Mixed => {
                for (_, kind) in round.random.choose_multiple(FaultKind::NAMED, 3) {
                    self.inject(round.faults(kind, nodes, leader)).await?;
                    sleep(round.lasts / 3).await;
                }
                return Ok(());
            }
            Kind::LongPause => {
                self.inject([Fault::Pause(victims[0])]).await?;
                round.lasts = LONG_PAUSE;
            }
            Kind::Lag | Kind::QuietLag => return self.lag(victims[0], round.kind == Kind::QuietLag).await,
            Kind::ClockSkew => {
                // The clocks stay wrong until the next such round, or the end of the run.
                for number in cluster.processes() {
                    let seconds = round.random.i64(-9..=9) * 10i64.pow(round.random.u32(..6));
                    Machine::of(cluster, number).set_clock_skew(seconds)?;
                    self.deeds.push(format!("{number} by {seconds} s"));
                }
            }
            Kind::FullDisk => {
                machines().try_for_each(|machine| machine.set_disk_full(true))?;
                sleep(round.lasts).await;
                // A node may stop when it cannot write, and must start again once there is room.
                self.inject(victims.iter().copied().map(Fault::Kill)).await?;
                return machines().try_for_each(|machine| machine.set_disk_full(false));
            }
            Kind::PowerLoss => self.cut_power(&cluster.processes(), round).await?,
            Kind::MinorityPowerLoss => self.cut_power(&victims, round).await?,
            Kind::Damage | Kind::Wipe => return self.tamper(victims[0], round).await,
            Kind::Replace => {
                // If it is killed before it has joined, it asks to be replaced again.
                let node = *self.suspect.get_or_insert(victims[0]);
                cluster.replace(node).await?;
                self.deeds.push(format!("replace {node}"));
                self.strike_soon(round, leader).await?;
            }
            Kind::Resize => {
                self.resize(round, leader).await?;
                self.strike_soon(round, leader).await?;
            }
            Kind::IsolatedRemoval => self.remove_in_isolation(victims[0]).await?,
            Kind::RollingRestart => {
                self.clear_suspicion().await?;
                return cluster.roll().await;
            }
            Kind::KillService => self.inject(service.map(Fault::Kill)).await?,
            Kind::PauseAnalysis => {
                self.pause_with_work_in_hand(cluster.services().start + round.random.u32(..ANALYSIS_SERVICES)).await?;
                round.lasts = LONG_PAUSE;
            }
        }
        sleep(round.lasts).await;
        Ok(())
    }

    async fn inject(&mut self, faults: impl IntoIterator<Item = Fault>) -> Result<()> {
        let can_happen = |fault: &Fault| !matches!(fault, Fault::Pause(number) if !self.cluster.is_running(*number));
        let faults: Vec<Fault> = faults.into_iter().filter(can_happen).collect();
        self.deeds.extend(faults.iter().map(Fault::to_string));
        try_join_all(faults.into_iter().map(|fault| self.cluster.inject(fault))).await.map(drop)
    }

    /// One of the cluster's faults, while a change of members is under way.
    async fn strike_soon(&mut self, round: &mut Round<Kind>, leader: Option<u32>) -> Result<()> {
        sleep(MOMENT.mul_f64(round.random.f64())).await;
        let (_, kind) = FaultKind::NAMED[round.random.usize(..FaultKind::NAMED.len())];
        self.inject(round.faults(kind, &self.cluster.nodes(), leader)).await
    }

    async fn resize(&mut self, round: &mut Round<Kind>, leader: Option<u32>) -> Result<()> {
        self.clear_suspicion().await?;
        let (cluster, mut staying) = (self.cluster, self.cluster.nodes());
        let is_growing = cluster.size() == self.plan.nodes;
        for _ in 0..EXTRA_NODES {
            if is_growing {
                self.deeds.push(format!("add {}", cluster.add_node().await?));
            } else {
                let node = round.victims(&staying, leader).0[0];
                staying.retain(|other| *other != node);
                self.deeds.push(format!("remove {node}"));
                ask_until_heard(async || cluster.remove_node(node).await).await?;
            }
        }
        Ok(())
    }

    async fn remove_in_isolation(&mut self, node: u32) -> Result<()> {
        self.clear_suspicion().await?;
        let cluster = self.cluster;
        let others: Vec<u32> = cluster.nodes().into_iter().filter(|other| *other != node).collect();
        self.inject([Fault::Partition(vec![vec![node]])]).await?;
        let isolated = Client::with_patience([cluster.address(node)], Duration::ZERO)?;
        for answer in join_all(others.iter().map(|other| isolated.remove_node(*other))).await {
            ensure!(answer.is_err(), "node {node} removed another while it was cut off");
        }
        let majority = Client::new(others.iter().map(|other| cluster.address(*other)))?;
        ask_until_heard(async || Ok(majority.drain_node(node).await.map(drop)?)).await?;
        sleep(MOMENT).await;
        majority.undrain_node(node).await?;
        self.deeds.push(format!("drain and undrain {node}"));
        Ok(())
    }

    /// A node that may stop at any time is replaced before a change that needs it.
    async fn clear_suspicion(&mut self) -> Result<()> {
        let Some(node) = self.suspect.take() else { return Ok(()) };
        self.deeds.push(format!("replace {node}"));
        self.replace(node).await
    }

    /// Freezes a service while it holds a batch that the grid has not had, which it sends as soon as it wakes. A pause at
    /// a random moment would hardly ever find it so.
    async fn pause_with_work_in_hand(&mut self, service: u32) -> Result<()> {
        self.cluster.pause(service).await?;
        sleep(MOMENT).await; // records gather
        self.inject([Fault::Partition(self.cluster.nodes().into_iter().map(|node| vec![node]).collect())]).await?;
        sleep(3 * MOMENT).await; // the leaders' leases end, so none takes a write
        self.cluster.resume(service).await?;
        sleep(3 * MOMENT).await; // it fetches the records, which takes no quorum, books them, and cannot commit
        self.inject([Fault::Pause(service)]).await?;
        sleep(NODE_PATIENCE).await;
        self.cluster.mend_network().await
    }

    async fn cut_power(&mut self, numbers: &[u32], round: &mut Round<Kind>) -> Result<()> {
        self.inject(numbers.iter().copied().map(Fault::Kill)).await?;
        let lose = |number: &u32| Machine::of(self.cluster, *number).lose_unsynced(&mut round.random);
        let lost = numbers.iter().map(lose).sum::<Result<u64>>()?;
        self.deeds.push(format!("{lost} unsynced bytes lost"));
        // A node that is back before the others have missed it resumes in its old term.
        if round.random.bool() {
            round.lasts = Duration::ZERO;
        }
        Ok(())
    }

    async fn lag(&mut self, node: u32, is_quiet: bool) -> Result<()> {
        let had = self.cluster.status(node, false).await.unwrap_or_default();
        self.inject([Fault::Kill(node)]).await?;
        let deadline = Instant::now() + PURGE_PATIENCE;
        while Instant::now() < deadline {
            if replicas::has_purged_past(self.cluster, &had, SEQUENCER).await {
                self.deeds.push("the log was purged past it".into());
                break;
            }
            // The clients alone may be too slow for that. Nothing rests on whether this gets through.
            let _ = timeout(PURGE_PATIENCE, self.write_filler()).await;
            sleep(2 * POLL).await;
        }
        if is_quiet && self.suspect.is_none_or(|suspect| suspect == node) {
            let _quiet =
                timeout(PATIENCE, self.load.gate.write()).await.context("writes are stuck while one node is down")?;
            self.recover().await?;
            replicas::converge(self.cluster).await?;
        }
        Ok(())
    }

    /// Writes about a checkpoint's worth to the sequencer, most shards and a partition.
    async fn write_filler(&self) -> Result<()> {
        let (client, filler) = (self.cluster.client(), vec![0; self.filler_bytes]);
        let mut batch = Batch::new();
        for key in 0..FILLER_KEYS {
            batch.put(&format!("chaos/filler/{key}"), &filler[..filler.len() / 4]);
        }
        client.commit(batch).await?;
        let partition = client.partition("filler", 0);
        partition.hold("nobody", partition.append(vec![filler.into()]).await?).await?;
        Ok(())
    }

    /// Damages or wipes a node's data, and starts it as if nothing had happened.
    async fn tamper(&mut self, victim: u32, round: &mut Round<Kind>) -> Result<()> {
        let node = *self.suspect.get_or_insert(victim);
        self.inject([Fault::Kill(node)]).await?;
        if round.kind == Kind::Damage {
            self.deeds.push(Machine::of(self.cluster, node).damage_a_file(&mut round.random)?);
        } else {
            fs::remove_dir_all(self.cluster.data_folder(node))?;
        }
        if self.cluster.restart(node).await.is_ok() {
            sleep(round.lasts).await;
        }
        let deadline = Instant::now() + PATIENCE;
        while round.kind == Kind::Wipe && self.cluster.is_running(node) {
            ensure!(Instant::now() < deadline, "node {node} was wiped, and runs on under its old id");
            sleep(POLL).await;
        }
        Ok(())
    }

    /// Heals, and waits until all is ready. Only the suspect may have stopped, and only if it named the remedy.
    async fn recover(&mut self) -> Result<()> {
        let cluster = self.cluster;
        let Err(error) = self.heal().await else { return Ok(()) };
        let Some((node, Err(last_words))) = self.suspect.map(|node| (node, cluster.ensure_running(node))) else {
            bail!(error)
        };
        ensure!(last_words.to_string().contains(REMEDY), "a damaged node did not name the remedy: {last_words}");
        self.deeds.push(format!("{node} stopped and was replaced"));
        self.suspect = None;
        self.replace(node).await
    }

    async fn heal(&self) -> Result<()> {
        self.cluster.heal().await?;
        self.cluster.wait_ready().await?;
        self.cluster.wait_for_moves().await
    }

    async fn replace(&self, node: u32) -> Result<()> {
        self.cluster.replace(node).await?;
        self.heal().await?;
        // Until the new node holds everything, a further fault could cost a majority.
        let _quiet = timeout(PATIENCE, self.load.gate.write()).await.context("writes are stuck after a replacement")?;
        replicas::converge(self.cluster).await
    }
}

/// A change is refused while a node that it needs has not been heard, as happens for a moment after any fault.
async fn ask_until_heard(change: impl AsyncFn() -> Result<()>) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match change().await {
            Err(error) if error.to_string().contains("no quorum") && Instant::now() < deadline => sleep(POLL).await,
            answer => return answer,
        }
    }
}
