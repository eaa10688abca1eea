//! Asks the nodes how they are.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use tallygrid_proto::transport::{self, Channel};
use tallygrid_proto::v1::cluster_service_client::ClusterServiceClient;
use tallygrid_proto::v1::stage_service_client::StageServiceClient;
use tallygrid_proto::v1::{GetReadinessRequest, StatusRequest, StatusResponse};
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Response, Status};

use crate::{Cluster, Fault, PATIENCE, POLL};

/// A node that has no quorum says so well within this.
const STATUS_TIMEOUT: Duration = Duration::from_secs(5);
pub const SEQUENCER: &str = "sequencer";

impl Cluster {
    /// One node's own view, with a digest of each replica if asked.
    pub async fn status(&self, node: u32, digests: bool) -> Result<StatusResponse> {
        ensure!(!self.faults()?.contains(&Fault::Pause(node)), "node {node} is paused");
        let mut client = ClusterServiceClient::new(transport::channel(self.address(node))?);
        let answer = timeout(STATUS_TIMEOUT, client.status(StatusRequest { digests })).await;
        let answer = answer.ok().and_then(Result::ok).with_context(|| format!("node {node} does not answer"))?;
        Ok(answer.into_inner())
    }

    /// The views of the nodes that answer.
    pub async fn statuses(&self, digests: bool) -> Vec<StatusResponse> {
        join_all(self.nodes().into_iter().map(|node| self.status(node, digests))).await.into_iter().flatten().collect()
    }

    /// The node that orders writes, as soon as there is one.
    pub async fn leader(&self) -> Result<u32> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(leader) = self.current_leader().await {
                return Ok(leader);
            }
            ensure!(Instant::now() < deadline, "the cluster has no leader");
            sleep(POLL).await;
        }
    }

    /// The node that orders writes just now.
    pub async fn current_leader(&self) -> Option<u32> {
        leader_of(&self.statuses(false).await, SEQUENCER)
    }

    /// Waits until every process that has not been killed, paused or removed says that it is ready.
    pub async fn wait_ready(&self) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        let faults = self.faults()?;
        let is_spared = |&number: &u32| {
            !faults.contains(&Fault::Kill(number))
                && !faults.contains(&Fault::Pause(number))
                && !self.is_leaving(number)
        };
        let spared: Vec<u32> = self.processes().into_iter().filter(is_spared).collect();
        for &number in &spared {
            while let Err(reason) = self.check_ready(number).await {
                spared.iter().try_for_each(|&number| self.ensure_running(number))?;
                if Instant::now() > deadline {
                    bail!("node {number} is not ready after {PATIENCE:?}: {reason}");
                }
                sleep(POLL).await;
            }
        }
        spared.iter().try_for_each(|&number| self.ensure_running(number))
    }

    async fn check_ready(&self, number: u32) -> Result<()> {
        let readiness = timeout(STATUS_TIMEOUT, Readiness::ask(transport::channel(self.address(number))?)).await;
        match readiness.ok().and_then(Result::ok).context("it does not answer")?.obstacle {
            Some(obstacle) => bail!(obstacle),
            None => Ok(()),
        }
    }
}

/// Whether a server can take a load, be it a node, a service or both.
pub struct Readiness {
    /// The view of its node, if it runs one.
    pub grid: Option<StatusResponse>,
    /// Why it is not ready.
    pub obstacle: Option<String>,
}

impl Readiness {
    pub async fn ask(channel: Channel) -> Result<Self, Status> {
        let grid = if_offered(ClusterServiceClient::new(channel.clone()).status(StatusRequest::default()).await)?;
        let pipeline = if_offered(StageServiceClient::new(channel).get_readiness(GetReadinessRequest {}).await)?;
        let obstacle = match (&grid, pipeline) {
            (None, None) => Some("this is not a tallygrid server".into()),
            (Some(grid), _) if !grid.ready => Some(grid.reason.clone()),
            (_, pipeline) => pipeline.and_then(|pipeline| pipeline.obstacle),
        };
        Ok(Self { grid, obstacle })
    }
}

fn if_offered<T>(answer: Result<Response<T>, Status>) -> Result<Option<T>, Status> {
    match answer {
        Err(status) if status.code() == Code::Unimplemented => Ok(None),
        answer => Ok(Some(answer?.into_inner())),
    }
}

/// The node that leads a group: of those that claim to, the one that the most others follow in the latest term.
pub fn leader_of(statuses: &[StatusResponse], group: &str) -> Option<u32> {
    let views = || statuses.iter().flat_map(|status| status.replicas.iter().map(|replica| (status.node, replica)));
    let views = || views().filter(|(_, replica)| replica.group == group);
    let followers = |leader| views().filter(|(_, replica)| replica.leader == leader).count();
    let claims = views().filter(|(node, replica)| replica.leader == *node);
    claims.max_by_key(|(node, replica)| (replica.term, followers(*node))).map(|(node, _)| node)
}
