//! Compares the replicas of every Raft group.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tallygrid_cluster::Cluster;
use tallygrid_proto::v1::{Replica, StatusResponse};

const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);

/// Waits until each group has been seen with all of its voters at one position. Fails at once if two replicas at the
/// same position hold different data.
pub async fn converge(cluster: &Cluster) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    let mut agreed = BTreeSet::new();
    loop {
        let statuses = cluster.statuses(true).await;
        let mut behind = Vec::new();
        for (group, replicas) in by_group(&statuses) {
            if agree(group, &replicas)? {
                agreed.insert(group.to_owned());
            } else if !agreed.contains(group) {
                let applied: Vec<_> = replicas.iter().map(|(node, replica)| (node, replica.applied)).collect();
                behind.push(format!("{group} has (node, applied) {applied:?}"));
            }
        }
        if behind.is_empty() && statuses.len() == cluster.nodes().len() {
            return Ok(());
        }
        cluster.nodes().into_iter().try_for_each(|node| cluster.ensure_running(node))?;
        ensure!(Instant::now() < deadline, "replicas have not caught up after {PATIENCE:?}: {}", behind.join("; "));
        tokio::time::sleep(POLL).await;
    }
}

/// The sum of every group's term, which each election raises.
pub async fn terms(cluster: &Cluster) -> u64 {
    let statuses = cluster.statuses(false).await;
    by_group(&statuses).values().filter_map(|replicas| replicas.iter().map(|(_, replica)| replica.term).max()).sum()
}

/// Whether a group's log has been purged past all that `stopped` had, so that it can only catch up from a checkpoint.
pub async fn has_purged_past(cluster: &Cluster, stopped: &StatusResponse, group: &str) -> bool {
    let had = stopped.replicas.iter().find(|replica| replica.group == group).map_or(0, |replica| replica.appended);
    let statuses = cluster.statuses(false).await;
    by_group(&statuses).get(group).is_some_and(|replicas| replicas.iter().all(|(_, replica)| replica.purged > had))
}

fn by_group(statuses: &[StatusResponse]) -> BTreeMap<&str, Vec<(u32, &Replica)>> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for status in statuses {
        status
            .replicas
            .iter()
            .for_each(|replica| groups.entry(&*replica.group).or_default().push((status.node, replica)));
    }
    groups
}

fn agree(group: &str, replicas: &[(u32, &Replica)]) -> Result<bool> {
    for (node, replica) in replicas {
        for (other_node, other) in replicas.iter().filter(|(_, other)| other.applied == replica.applied) {
            let applied = replica.applied;
            ensure!(
                other.digest == replica.digest,
                "{group} differs on nodes {node} and {other_node} after {applied} entries"
            );
        }
    }
    let first = replicas[0].1;
    Ok(replicas.iter().all(|(_, replica)| replica.applied == first.applied && replica.voters.len() == replicas.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lag_is_waited_for_and_a_difference_is_not() {
        let replica = |applied, digest| Replica { applied, digest, voters: vec![1, 2], ..Replica::default() };
        let compare = |a, b| agree("shard-0", &[(1, &a), (2, &b)]).ok();
        assert_eq!(compare(replica(5, 7), replica(5, 7)), Some(true));
        assert_eq!(compare(replica(5, 7), replica(4, 8)), Some(false));
        assert_eq!(compare(replica(5, 7), replica(5, 8)), None);
        assert!(!agree("shard-0", &[(1, &replica(5, 7))]).unwrap(), "a voter is missing");
    }
}
