//! Takes a call to a group's leader, or to any of its replicas. Every call is safe to repeat, so this does.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tallygrid_proto::transport::{is_transient, transfer_time};
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::Grid;
use crate::layout::GroupId;
use crate::peer::{Failure, Lane};
use crate::wire::{Call, call::Body};

/// After this a caller is told to try again, perhaps at another node. It outlasts an election.
pub const PATIENCE: Duration = Duration::from_millis(2500);
/// How long a node gets to answer when nothing else would tell that it is paused or cut off.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// Who last answered as the leader of each group that has no replica here.
pub type LeaderHints = Mutex<BTreeMap<GroupId, u32>>;

impl Grid {
    pub async fn ask_leader(&self, group: GroupId, body: Body) -> Result<Bytes, Status> {
        let mut voters = self.placement(group)?.voters.iter().copied().cycle();
        let (replica, extra) = (self.groups.get(&group), extra_time(&body));
        let attempts = async {
            let mut suggested = None;
            loop {
                let known = replica.and_then(|replica| replica.leader());
                let hinted = || self.leader_hints.lock().get(&group).copied();
                let was_suggested = suggested.is_some();
                let node = suggested.take().or(known).or_else(hinted).or_else(|| voters.next()).unwrap_or(self.number);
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
        timeout(PATIENCE + extra, attempts)
            .await
            .unwrap_or_else(|_| Err(Status::unavailable(format!("{group} has no leader with a quorum"))))
    }

    /// Asks this node's replica if there is one, then the others.
    pub async fn ask_any_replica(&self, group: GroupId, body: Body) -> Result<Bytes, Status> {
        let (voters, extra) = (&self.placement(group)?.voters, extra_time(&body));
        let first =
            voters.iter().position(|node| *node == self.number).unwrap_or_else(|| fastrand::usize(..voters.len()));
        let attempts = async {
            for node in voters.iter().cycle().skip(first) {
                match timeout(ATTEMPT_TIMEOUT + extra, self.ask(*node, group, body.clone())).await {
                    Ok(Ok(reply)) => return Some(Ok(reply)),
                    Ok(Err(Failure::Failed(status))) if !is_transient(&status) => return Some(Err(status)),
                    _ => sleep(RETRY_PAUSE).await,
                }
            }
            None
        };
        let answer = timeout(PATIENCE + extra, attempts).await.ok().flatten();
        answer.unwrap_or_else(|| {
            Err(Status::unavailable(format!("no replica of {group} is up to date and within reach")))
        })
    }

    async fn ask(&self, node: u32, group: GroupId, body: Body) -> Result<Bytes, Failure> {
        if node == self.number {
            return self.answer(group, 0, body).await;
        }
        self.peers.call_by_any_way(node, lane(&body), Call::new(group, 0, body)).await
    }

    /// Passes on the call of a node that does not hear `node`.
    pub async fn relay(&self, node: u32, group: GroupId, body: Body) -> Result<Bytes, Failure> {
        let unheard = || Status::unavailable(format!("node {node} does not answer")).into();
        if !(1..=self.addresses.len() as u32).contains(&node) || !self.peers.is_heard(node) {
            return Err(unheard());
        }
        let answer =
            timeout(PATIENCE + extra_time(&body), self.peers.call(node, lane(&body), Call::new(group, 0, body)));
        answer.await.unwrap_or_else(|_| Err(unheard()))
    }
}

fn lane(body: &Body) -> Lane {
    if matches!(body, Body::ReadPoint(_) | Body::Confirm(_)) { Lane::Control } else { Lane::Bulk }
}

/// How much longer than usual a call may rightly take.
fn extra_time(body: &Body) -> Duration {
    match body {
        Body::Propose(command) => transfer_time(command.len()),
        Body::Fetch(request) => Duration::from_millis(request.wait_ms.into()),
        _ => Duration::ZERO,
    }
}
