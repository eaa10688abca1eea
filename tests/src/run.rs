//! One run: start a cluster, load it and break it, heal it, and judge what the clients saw.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tallygrid_cluster::Cluster;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::check::{Finding, check};
use crate::history::{Anomaly, History};
use crate::nemesis::{EXTRA_NODES, Kind, Nemesis};
use crate::workloads::{Load, SERVICES};
use crate::{Plan, edn, machine, replicas, report};

/// How long clients have, on a healed cluster, to resolve their writes and read the final state.
const SETTLE_PATIENCE: Duration = Duration::from_secs(120);
/// How long they then have to record that they could not.
const ABANDON_PATIENCE: Duration = Duration::from_secs(3);
const REPORT: &str = "report.html";

/// The kind of anomaly that stands for a process that stopped, or a cluster that did not recover.
pub const NO_RECOVERY: &str = "no recovery";

pub struct Run<'a> {
    pub plan: &'a Plan,
    pub binary: &'a Path,
    /// Gets the report, the histories and each process's log. It must be new, or hold an earlier run.
    pub folder: &'a Path,
    /// A bug to switch on, in a binary that has them.
    pub planted_bug: Option<&'a str>,
}

pub struct Verdict {
    pub history: History,
    pub findings: Vec<Finding>,
    /// In all groups, while the clients ran.
    pub elections: u64,
    /// The command that repeats the run.
    pub command: String,
    pub report: PathBuf,
}

impl Run<'_> {
    /// Fails only if the run cannot be set up. What the cluster does wrong is in the verdict.
    pub async fn execute(&self) -> Result<Verdict> {
        let (plan, folder) = (self.plan, &path::absolute(self.folder)?);
        let cluster = self.start_cluster(folder).await?;
        let services: Vec<String> = cluster.services().map(|number| cluster.address(number).into()).collect();
        let first_terms = replicas::terms(&cluster).await;
        let most_nodes = plan.nodes + if plan.fault_kinds()?.contains(&Kind::Resize) { EXTRA_NODES } else { 0 };
        let nodes: Vec<String> = cluster.node_addresses().take(most_nodes as usize).cloned().collect();
        let load = Arc::new(Load::new((&nodes, &services), plan.seed, plan.clients, plan.tick())?);
        let mut workloads: JoinSet<_> = plan.workloads.iter().map(|workload| workload.run(load.clone())).collect();

        let mut nemesis = Nemesis::new(&cluster, &load, plan);
        let mut recovery = nemesis.run().await;
        let elections = replicas::terms(&cluster).await.saturating_sub(first_terms);
        load.stop.cancel();
        load.healed.cancel();
        if timeout(SETTLE_PATIENCE, finish(&mut workloads, &load)).await.is_err() {
            load.abandon.cancel();
            let _ = timeout(ABANDON_PATIENCE, finish(&mut workloads, &load)).await;
            recovery = recovery.and(Err(anyhow!("clients still waited {SETTLE_PATIENCE:?} after healing")));
        }
        if let Err(error) = recovery {
            load.report(Anomaly::new(NO_RECOVERY, format!("{error:#}"), []));
        } else if let Err(error) = replicas::converge(&cluster).await {
            load.report(Anomaly::new("replicas differ", format!("{error:#}"), []));
        }
        if plan.faults == Some(Vec::new()) && elections > 0 {
            load.report(Anomaly::new("election without a fault", format!("there were {elections}"), []));
        }
        let data: Vec<PathBuf> = cluster.processes().into_iter().map(|number| cluster.data_folder(number)).collect();
        drop(cluster);

        let history = std::mem::take(&mut *load.history.lock());
        let bug = self.planted_bug.map(|bug| format!(" --planted-bug {bug}")).unwrap_or_default();
        let command = format!("cargo run --bin chaos -- run {plan}{bug}");
        let verdict = Verdict { findings: check(&history), history, elections, command, report: folder.join(REPORT) };
        fs::write(&verdict.report, report::page(plan, &verdict))?;
        for workload in &plan.workloads {
            let ops = verdict.history.ops.iter().filter(|op| op.workload == *workload);
            edn::export(ops, File::create(folder.join(format!("{workload}.edn")))?)?;
        }
        if verdict.anomalies().next().is_none() {
            data.iter().filter(|folder| folder.exists()).try_for_each(fs::remove_dir_all)?;
        }
        Ok(verdict)
    }

    async fn start_cluster(&self, folder: &Path) -> Result<Cluster> {
        let kinds = self.plan.fault_kinds()?;
        let cluster_folder = folder.join("cluster");
        if fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some()) {
            let earlier = Cluster::attach(&cluster_folder).ok().filter(|_| folder.join(REPORT).exists());
            let earlier = earlier.with_context(|| format!("{} holds something other than a run", folder.display()))?;
            ensure!(
                !earlier.processes().into_iter().any(|number| earlier.is_running(number)),
                "a run is using {}",
                folder.display()
            );
            fs::remove_dir_all(folder)?;
        }
        fs::create_dir_all(folder)?;
        fs::write(folder.join(REPORT), "This run has not finished.")?;

        let config = format!("checkpoint_bytes = {}", self.plan.checkpoint_bytes);
        let mut builder =
            Cluster::builder(self.binary).nodes(self.plan.nodes).grid_only().folder(cluster_folder).config(config);
        if self.plan.has_services() {
            builder = SERVICES.iter().fold(builder, |builder, roles| builder.service(roles.iter().copied()));
        }
        if kinds.iter().any(|kind| kind.needs_machine()) {
            builder = builder.env("LD_PRELOAD", machine::build_preload(folder)?.to_string_lossy());
        }
        if let Some(bug) = self.planted_bug {
            builder = builder.env("TALLYGRID_PLANTED_BUG", bug);
        }
        builder.start().await
    }
}

async fn finish(workloads: &mut JoinSet<Result<()>>, load: &Load) {
    while let Some(ended) = workloads.join_next().await {
        if let Err(error) = ended.map_err(anyhow::Error::from).and_then(|ended| ended) {
            load.report(Anomaly::new(NO_RECOVERY, format!("{error:#}"), []));
        }
    }
}

impl Verdict {
    pub fn anomalies(&self) -> impl Iterator<Item = &Anomaly> {
        self.findings.iter().flat_map(|finding| &finding.anomalies)
    }

    pub fn answered(&self) -> usize {
        self.history.ops.iter().filter(|op| op.is_answered()).count()
    }
}

/// A line of figures, then the first anomaly of each checker.
impl Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (faults, anomalies) = (self.history.faults.len(), self.anomalies().count());
        write!(
            f,
            "{} operations, {faults} faults, {} elections, {anomalies} anomalies",
            self.answered(),
            self.elections
        )?;
        for anomaly in self.findings.iter().filter_map(|finding| finding.anomalies.first()) {
            write!(f, "\n  {anomaly}")?;
        }
        if anomalies > 0 {
            write!(f, "\n  Repeat it with: {}", self.command)?;
        }
        write!(f, "\n  Report: {}", self.report.display())
    }
}
