//! Takes a call to a group's leader, or to any of its replicas. Every call is safe to repeat, so this does.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tallygrid_proto::transport::{is_transient, transfer_time};
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::Host;
use crate::grid::WATCH_STEP_TIME;
use crate::layout::{GroupPath, number_of};
use crate::peer::{Failure, Lane};
use crate::wire::{Call, call::Body};

/// After this a caller is told to try again, perhaps at another node. It outlasts an election.
pub const PATIENCE: Duration = Duration::from_millis(2500);
/// How long a node gets to answer when nothing else would tell that it is paused or cut off.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// Who last answered as the leader of each group that has no voter here.
pub type LeaderHints = Mutex<BTreeMap<GroupPath, u32>>;

impl Host {
    pub async fn ask_leader(&self, group: GroupPath, body: Body) -> Result<Bytes, Status> {
        let extra = extra_time(&body);
        let attempts = async {
            let (mut suggested, mut turn) = (None, 0);
            loop {
                let replica = self.replica(group).filter(|replica| !replica.is_leaving());
                let known = replica.as_ref().and_then(|replica| replica.leader());
                let hinted = || self.leader_hints.lock().get(&group).copied();
                let was_suggested = suggested.is_some();
                let node = match suggested.take().or(known).or_else(hinted) {
                    Some(node) => node,
                    None => {
                        let holders = self.holders(group)?;
                        turn += 1;
                        holders[(turn - 1) % holders.len()]
                    }
                };
                let superseded = async {
                    match replica.filter(|_| known == Some(node)) {
                        Some(replica) => replica.led_by(|leader| leader != node).await,
                        None => sleep(ATTEMPT_TIMEOUT + extra).await,
                    }
                };
                let answer = tokio::select! {
                    biased;
                    answer = self.ask(node, group, body.clone()) => answer,
                    () = superseded => Err(Failure::NotLeader(None)),
                };
                match answer {
                    Ok(reply) => {
                        if known.is_none() {
                            self.leader_hints.lock().insert(group, node);
                        }
                        return Ok(reply);
                    }
                    Err(Failure::Failed(status)) if !is_transient(&status) => return Err(status),
                    Err(Failure::NotLeader(Some(leader))) if !was_suggested => suggested = Some(leader),
                    Err(_) => {
                        self.leader_hints.lock().remove(&group);
                        sleep(RETRY_PAUSE).await;
                    }
                }
            }
        };
        timeout(PATIENCE + extra, attempts).await.unwrap_or_else(|_| {
            Err(Status::unavailable(format!("{} has no leader with a quorum", self.catalog().name_of(group))))
        })
    }

    /// Asks this node's replica if there is one, then the others.
    pub async fn ask_any_replica(&self, group: GroupPath, body: Body) -> Result<Bytes, Status> {
        let extra = extra_time(&body);
        let attempts = async {
            loop {
                let mut holders = self.holders(group)?;
                let is_here = self.replica(group).is_some_and(|replica| !replica.is_leaving());
                let own = holders.iter().position(|node| is_here && *node == self.number);
                // Always the same one, since only the replica that began a scan keeps its version.
                let first = own.unwrap_or(self.number as usize % holders.len());
                holders.rotate_left(first);
                for node in holders {
                    match timeout(ATTEMPT_TIMEOUT + extra, self.ask(node, group, body.clone())).await {
                        Ok(Ok(reply)) => return Ok(reply),
                        Ok(Err(Failure::Failed(status))) if !is_transient(&status) => return Err(status),
                        _ => {}
                    }
                }
                sleep(RETRY_PAUSE).await;
            }
        };
        timeout(PATIENCE + extra, attempts).await.unwrap_or_else(|_| {
            let group = self.catalog().name_of(group);
            Err(Status::unavailable(format!("no replica of {group} is up to date and within reach")))
        })
    }

    pub fn likely_leader(&self, group: GroupPath) -> Option<u32> {
        let known = self.replica(group).filter(|replica| !replica.is_leaving()).and_then(|replica| replica.leader());
        known.or_else(|| self.leader_hints.lock().get(&group).copied())
    }

    /// The nodes that have a replica of a group, the one that is meant to lead it first.
    fn holders(&self, group: GroupPath) -> Result<Vec<u32>, Status> {
        let holders = self.catalog().placement(group).map(|placement| placement.replicas().map(number_of).collect());
        holders.ok_or_else(|| Status::not_found("the keyspace has been dropped"))
    }

    async fn ask(&self, node: u32, group: GroupPath, body: Body) -> Result<Bytes, Failure> {
        if node == self.number {
            return self.answer(group, 0, body).await;
        }
        self.peers.call_by_any_way(node, lane(&body), Call::new(group, 0, body)).await
    }

    /// Passes on the call of a node that does not hear `node`.
    pub async fn relay(&self, node: u32, group: GroupPath, body: Body) -> Result<Bytes, Failure> {
        let unheard = || Status::unavailable(format!("node {node} does not answer")).into();
        if !self.peers.is_heard(node) {
            return Err(unheard());
        }
        let answer =
            timeout(PATIENCE + extra_time(&body), self.peers.call(node, lane(&body), Call::new(group, 0, body)));
        answer.await.unwrap_or_else(|_| Err(unheard()))
    }
}

/// For a call with this many bytes to a leader. One without a quorum would leave it waiting for ever.
pub async fn limited<T>(bytes: usize, call: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    timeout(PATIENCE + transfer_time(bytes), call).await.unwrap_or(Err(Failure::NotLeader(None)))
}

fn lane(body: &Body) -> Lane {
    if matches!(body, Body::ReadPoint(_) | Body::Confirm(_) | Body::Catalog(_)) { Lane::Control } else { Lane::Bulk }
}

/// How much longer than usual a call may rightly take.
fn extra_time(body: &Body) -> Duration {
    match body {
        Body::Propose(command) => transfer_time(command.len()),
        Body::Fetch(request) => Duration::from_millis(request.wait_ms.into()),
        Body::Watch(_) => WATCH_STEP_TIME,
        _ => Duration::ZERO,
    }
}
