//! Changes a group's voters, one safe step at a time. Any leader can go on from wherever another left off.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use openraft::raft::Precondition;
use openraft::type_config::alias::StoredMembershipOf;
use openraft::{ChangeMembers, EmptyNode, Instant as _};
use tokio::time::sleep;

use super::group::failure;
use super::{Group, Membership, Types};
use crate::peer::Failure;

/// A replica is level if it has, within this time, all that was committed, and has answered within the next.
const LEVEL_WITHIN: Duration = Duration::from_millis(100);
const ANSWERED_WITHIN: Duration = Duration::from_millis(500);

pub type Members = Arc<StoredMembershipOf<Types>>;

#[derive(Debug, PartialEq)]
enum Step {
    AddLearners(BTreeSet<u64>),
    SetVoters,
    DropLearners(BTreeSet<u64>),
    Wait,
    Done,
}

fn next_step(members: &Membership, wanted: &BTreeSet<u64>, level: &BTreeSet<u64>) -> Step {
    let (nodes, voters): (BTreeSet<u64>, BTreeSet<u64>) =
        (members.nodes().map(|(id, _)| *id).collect(), members.voter_ids().collect());
    if !wanted.is_subset(&nodes) {
        Step::AddLearners(wanted - &nodes)
    } else if members.get_joint_config()[..] != *std::slice::from_ref(wanted) {
        // Commits need the new voters from the moment of the change, so it waits until they would not be held up.
        let is_safe = (wanted - &voters).is_subset(level) && 2 * (wanted & level).len() > wanted.len();
        if is_safe { Step::SetVoters } else { Step::Wait }
    } else if nodes != *wanted {
        Step::DropLearners(&nodes - wanted)
    } else {
        Step::Done
    }
}

impl Group {
    /// The latest in its log, committed or not.
    pub fn members(&self) -> Members {
        self.with_server(|server| server.membership_config.clone())
    }

    pub fn has_only(&self, voters: &[u64]) -> bool {
        next_step(self.members().membership(), &voters.iter().copied().collect(), &BTreeSet::new()) == Step::Done
    }

    /// As the leader: the replicas that keep up with it, itself among them.
    pub async fn level_replicas(&self) -> BTreeSet<u64> {
        let committed = self.metrics().local_committed;
        sleep(LEVEL_WITHIN).await;
        let metrics = self.metrics();
        let answered = |id: &u64| Some(metrics.heartbeat.as_ref()?.get(id)?.as_ref()?.elapsed());
        let has_it =
            metrics.replication.iter().flatten().filter(|(_, matched)| matched.is_some() && **matched >= committed);
        let level = has_it.map(|(id, _)| *id).filter(|id| answered(id).is_some_and(|ago| ago < ANSWERED_WITHIN));
        level.chain([self.raft_id]).collect()
    }

    /// As the leader, takes the next step if the group still has these members. Returns whether it has arrived, so that
    /// no other replica will be needed again.
    pub async fn step_towards(&self, members: &Members, voters: &[u64]) -> Result<bool, Failure> {
        let wanted: BTreeSet<u64> = voters.iter().copied().collect();
        let mut step = next_step(members.membership(), &wanted, &BTreeSet::new());
        if step == Step::Wait {
            step = next_step(members.membership(), &wanted, &self.level_replicas().await);
        }
        let change = match step {
            Step::AddLearners(ids) => ChangeMembers::AddNodes(ids.into_iter().map(|id| (id, EmptyNode {})).collect()),
            Step::SetVoters => ChangeMembers::ReplaceAllVoters(wanted),
            Step::DropLearners(ids) => ChangeMembers::RemoveNodes(ids),
            Step::Wait => return Ok(false),
            // A leader that has removed itself is about to pass the group on, and must not be erased before.
            Step::Done if !wanted.contains(&self.raft_id) => return Ok(false),
            Step::Done => {
                self.confirm().await?;
                let is_final = |server: &openraft::metrics::RaftServerMetrics<Types>| {
                    server.membership_config == *members && server.committed_membership_config == *members
                };
                return Ok(self.with_server(is_final));
            }
        };
        tracing::debug!(group = self.name, ?change, "changing the members");
        let unchanged = Precondition::LastMembershipLogId { last_membership_log_id: *members.log_id() };
        match self.raft.change_membership_if(change, false, [unchanged]).await {
            Ok(_) => Ok(false),
            Err(error) => Err(failure(&error, None)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(configs: &[&[u64]], learners: &[u64], wanted: &[u64], level: &[u64]) -> Step {
        let set = |ids: &[u64]| ids.iter().copied().collect::<BTreeSet<u64>>();
        let members = Membership::new_with_defaults(configs.iter().map(|ids| set(ids)).collect(), set(learners));
        next_step(&members, &set(wanted), &set(level))
    }

    #[test]
    fn a_newcomer_learns_then_votes_and_an_interrupted_move_is_finished_or_turned_back() {
        assert_eq!(step(&[&[1, 2, 3]], &[], &[1, 2, 4], &[1, 2, 3]), Step::AddLearners([4].into()));
        assert_eq!(step(&[&[1, 2, 3]], &[4], &[1, 2, 4], &[1, 2, 3]), Step::Wait);
        assert_eq!(step(&[&[1, 2, 3]], &[4], &[1, 2, 4], &[1, 4]), Step::SetVoters);
        assert_eq!(step(&[&[1, 2, 3], &[1, 2, 4]], &[], &[1, 2, 4], &[1, 2]), Step::SetVoters);
        assert_eq!(step(&[&[1, 2, 3], &[1, 2, 4]], &[], &[1, 2, 3], &[1, 2]), Step::SetVoters);
        assert_eq!(step(&[&[1, 2, 3]], &[4], &[1, 2, 3], &[]), Step::DropLearners([4].into()));
        assert_eq!(step(&[&[1, 2, 4]], &[], &[1, 2, 4], &[]), Step::Done);
    }

    #[test]
    fn a_voter_is_not_let_go_while_the_rest_would_have_no_quorum() {
        assert_eq!(step(&[&[1, 2, 3]], &[], &[1, 2], &[1, 3]), Step::Wait);
        assert_eq!(step(&[&[1, 2, 3]], &[], &[1, 2], &[1, 2]), Step::SetVoters);
    }
}
