//! Nodes and Raft groups, put together from every node's own view.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::future::join_all;
use serde_json::{Value, json};
use tallygrid_proto::v1::{Member, Replica, StatusResponse};

use super::View;
use super::reach::{Reach, promptly};
use crate::grid::nodes::departure;

/// The replicas of one group, by node.
type Replicas<'a> = BTreeMap<u32, &'a Replica>;

pub async fn survey(reach: Arc<Reach>, _: View) -> Result<Value> {
    let mut members = reach.members.lock().clone();
    if members.is_empty() {
        members = promptly(reach.grid.status()).await.context("no node has said who the members are")?.members;
    }
    let ask = async |member: &Member| promptly(reach.client(&member.address, reach.grid.keyspace())?.status()).await;
    let answers = join_all(members.iter().map(ask)).await;
    let statuses: Vec<&StatusResponse> = answers.iter().flatten().collect();
    // If nobody answers, the next survey starts from the grid's client again.
    let best_informed = statuses.iter().copied().max_by_key(|status| status.catalog_version);
    *reach.members.lock() = best_informed.map(|status| status.members.clone()).unwrap_or_default();

    let nodes: Vec<_> = members.iter().zip(&answers).map(|(member, answer)| node(member, answer)).collect();
    let mut groups: BTreeMap<&str, Replicas> = BTreeMap::new();
    for status in statuses {
        for replica in &status.replicas {
            groups.entry(&replica.group).or_default().insert(status.node, replica);
        }
    }
    let groups: Vec<_> = groups.iter().map(|(name, replicas)| group(name, replicas)).collect();
    Ok(json!({
        "server": reach.address,
        "keyspace": reach.grid.keyspace(),
        "moving_groups": best_informed.map(|status| status.moving_groups),
        "nodes": nodes,
        "groups": groups,
    }))
}

fn node(member: &Member, answer: &Result<StatusResponse>) -> Value {
    let (health, reason) = match answer {
        Ok(status) if status.ready => ("ready", String::new()),
        Ok(status) => ("not ready", status.reason.clone()),
        Err(error) => ("silent", error.to_string()),
    };
    let state = departure(member);
    let Member { node, address, zone, .. } = member;
    json!({"node": node, "address": address, "zone": zone, "state": state, "health": health, "reason": reason})
}

fn group(name: &str, replicas: &Replicas) -> Value {
    let newest = newest(replicas);
    let front = replicas.values().map(|replica| replica.applied).max().unwrap_or(0);
    let describe = |(node, replica): (&u32, &&Replica)| {
        (node.to_string(), json!({"follows": replica.leader, "behind": front - replica.applied}))
    };
    json!({
        "keyspace": newest.map(|replica| &replica.keyspace),
        "name": name,
        "leader": leader(replicas),
        "term": newest.map(|replica| replica.term),
        "voters": newest.map(|replica| &replica.voters),
        "replicas": Value::Object(replicas.iter().map(describe).collect()),
    })
}

fn newest<'a>(replicas: &Replicas<'a>) -> Option<&'a Replica> {
    replicas.values().copied().max_by_key(|replica| (replica.term, replica.appended))
}

/// The node that claims to lead, if most voters agree. One that is cut off goes on claiming it, so that is not enough.
fn leader(replicas: &Replicas) -> Option<u32> {
    let is_followed = |(node, claim): &(&u32, &&Replica)| {
        let agrees = |voter| replicas.get(voter).is_some_and(|view| (view.leader, view.term) == (**node, claim.term));
        claim.leader == **node && 2 * claim.voters.iter().filter(|voter| agrees(*voter)).count() > claim.voters.len()
    };
    replicas.iter().filter(is_followed).max_by_key(|(_, claim)| claim.term).map(|(node, _)| *node)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each view is a node, the leader that it follows, and its term.
    fn leader_given(views: &[(u32, u32, u64)]) -> Option<u32> {
        let replica =
            |&(node, leader, term)| (node, Replica { leader, term, voters: vec![1, 2, 3], ..Default::default() });
        let replicas: Vec<_> = views.iter().map(replica).collect();
        leader(&replicas.iter().map(|(node, replica)| (*node, replica)).collect())
    }

    #[test]
    fn a_leader_is_shown_only_while_it_answers_and_a_majority_follows_it() {
        assert_eq!(leader_given(&[(1, 1, 4), (2, 1, 4)]), Some(1));
        assert_eq!(leader_given(&[(2, 1, 4), (3, 1, 4)]), None, "it is dead, and they have not noticed");
        assert_eq!(leader_given(&[(1, 1, 4)]), None, "its followers are dead");
        assert_eq!(leader_given(&[(1, 1, 4), (2, 3, 5), (3, 3, 5)]), Some(3), "it is cut off");
    }
}
