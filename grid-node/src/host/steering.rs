//! What a group's leader does to bring its group to the placement that the catalog gives it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{Host, PATIENCE};
use crate::layout::number_of;
use crate::peer::Failure;
use crate::raft::Group;

const MOVING_PAUSE: Duration = Duration::from_millis(50);
const SETTLED_PAUSE: Duration = Duration::from_secs(1);
/// How long a leader keeps a group that another node is meant to lead, and how long that node must have been well. A
/// node that keeps crashing then gets none, and one that is stopping gets none back.
const TENURE: Duration = Duration::from_secs(5);
/// A hand-over that fails costs an election, so the tenure doubles with each, up to this.
const LONGEST_TENURE: Duration = Duration::from_secs(600);

impl Host {
    pub(super) async fn steer(self: Arc<Self>, replica: Arc<Group>) -> anyhow::Result<()> {
        let mut tenure = TENURE;
        loop {
            let Some(successor) = replica.when_leading(self.steer_as_leader(&replica, tenure)).await else { continue };
            let has_taken_over =
                timeout(PATIENCE, replica.hand_over_to(successor)).await.is_ok_and(|leader| leader == Some(successor));
            tenure = if has_taken_over { TENURE } else { LONGEST_TENURE.min(2 * tenure) };
        }
    }

    /// Ends with the replica that should take over.
    async fn steer_as_leader(&self, replica: &Group, tenure: Duration) -> u64 {
        let (since, mut catalogs) = (Instant::now(), self.identity.catalogs());
        loop {
            let placement = catalogs.borrow_and_update().placement(replica.path).cloned().unwrap_or_default();
            if placement.is_moving() || !replica.has_only(&placement.voters) {
                if let Ok(Err(failure)) = timeout(2 * PATIENCE, self.take_a_step(replica)).await {
                    tracing::debug!(group = replica.name, ?failure, "cannot move yet");
                }
                sleep(MOVING_PAUSE).await;
                continue;
            }
            let meant = placement.voters[0];
            let is_due = since.elapsed() >= tenure && self.peers.heard_for(number_of(meant)) >= TENURE;
            if meant != replica.raft_id && is_due && replica.level_replicas().await.contains(&meant) {
                return meant;
            }
            let _ = timeout(SETTLED_PAUSE, catalogs.changed()).await;
        }
    }

    async fn take_a_step(&self, replica: &Group) -> Result<(), Failure> {
        // In this order, so that a leader that wakes from a pause cannot undo a move with a catalog from before it.
        let members = replica.members();
        let catalog = self.latest_catalog().await?;
        let Some(placement) = catalog.placement(replica.path) else { return Ok(()) };
        if replica.step_towards(&members, &placement.voters).await? && placement.is_moving() {
            self.settled.lock().insert(replica.path, placement.moving_since);
        }
        Ok(())
    }
}
