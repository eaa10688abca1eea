//! What can go wrong, and what that means for each node.

use std::fmt::{self, Display};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tallygrid_proto::v1::{FaultyLink, SetFaultsRequest};

const LONGEST_DELAY: Duration = Duration::from_secs(60);

/// A fault, which lasts until [`Cluster::heal`](crate::Cluster::heal). Nodes are numbered from 1.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    /// SIGKILL.
    Kill(u32),
    /// SIGSTOP.
    Pause(u32),
    /// Two nodes reach each other only if they share a side. A node on several sides is a bridge, and the nodes on none
    /// form a side of their own. Clients still reach every node.
    Partition(Vec<Vec<u32>>),
    /// Messages from some nodes to others are lost, while those going back arrive.
    OneWay { from: Vec<u32>, to: Vec<u32> },
    /// Messages between a node and its peers take this much longer, each way.
    Slow { node: u32, delay: Duration },
    /// Clients cannot reach a node, while its peers can.
    CutClients(u32),
    /// A share, from 0 to 1, of a node's replies to clients is lost after the call has had its effect.
    DropReplies { node: u32, share: f64 },
}

impl Fault {
    /// The nodes that it names.
    pub fn nodes(&self) -> Vec<u32> {
        match self {
            Self::Partition(sides) => sides.concat(),
            Self::OneWay { from, to } => [&from[..], to].concat(),
            Self::Kill(node)
            | Self::Pause(node)
            | Self::CutClients(node)
            | Self::Slow { node, .. }
            | Self::DropReplies { node, .. } => vec![*node],
        }
    }

    pub(crate) fn validate(&self, nodes: &[u32], processes: &[u32]) -> Result<()> {
        let known = if matches!(self, Self::Kill(_) | Self::Pause(_)) { processes } else { nodes };
        for node in self.nodes() {
            ensure!(known.contains(&node), "there is no node {node}: their numbers are {known:?}");
        }
        match self {
            Self::Slow { delay, .. } => ensure!(*delay <= LONGEST_DELAY, "a delay is at most {LONGEST_DELAY:?}"),
            Self::DropReplies { share, .. } => ensure!((0.0..=1.0).contains(share), "a share is between 0 and 1"),
            _ => {}
        }
        Ok(())
    }

    fn blocks(&self, sender: u32, receiver: u32) -> bool {
        match self {
            Self::Partition(sides) => {
                let is_listed = sides.iter().flatten().any(|node| [sender, receiver].contains(node));
                is_listed && !sides.iter().any(|side| side.contains(&sender) && side.contains(&receiver))
            }
            Self::OneWay { from, to } => from.contains(&sender) && to.contains(&receiver),
            _ => false,
        }
    }

    fn delay(&self, sender: u32, receiver: u32) -> Duration {
        match self {
            Self::Slow { node, delay } if [sender, receiver].contains(node) => *delay,
            _ => Duration::ZERO,
        }
    }
}

/// What one node must do for all of these faults to hold.
pub(crate) fn settings_of(node: u32, nodes: &[u32], faults: &[Fault]) -> SetFaultsRequest {
    let link = |peer| FaultyLink {
        peer,
        blocked: faults.iter().any(|fault| fault.blocks(node, peer)),
        delay_ms: faults.iter().map(|fault| fault.delay(node, peer).as_millis() as u32).max().unwrap_or(0),
    };
    let dropped_share = |fault: &Fault| match fault {
        Fault::DropReplies { node: faulty, share } if *faulty == node => Some(*share),
        _ => None,
    };
    let links = nodes.iter().copied().filter(|peer| *peer != node).map(link);
    SetFaultsRequest {
        links: links.filter(|link| link.blocked || link.delay_ms > 0).collect(),
        cut_clients: faults.contains(&Fault::CutClients(node)),
        drop_replies: faults.iter().rev().find_map(dropped_share).unwrap_or(0.0),
    }
}

/// As the `tallygrid cluster` command that causes it.
impl Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let side = |nodes: &Vec<u32>| nodes.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        match self {
            Self::Kill(node) => write!(f, "kill {node}"),
            Self::Pause(node) => write!(f, "pause {node}"),
            Self::Partition(sides) => write!(f, "partition {}", sides.iter().map(side).collect::<Vec<_>>().join("/")),
            Self::OneWay { from, to } => write!(f, "partition {}/{} --one-way", side(from), side(to)),
            Self::Slow { node, delay } => write!(f, "slow {node} --by {}ms", delay.as_millis()),
            Self::CutClients(node) => write!(f, "cut-clients {node}"),
            Self::DropReplies { node, share } => write!(f, "drop-replies {node} --share {share}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each of four nodes, the peers that it cannot send to.
    fn blocked(faults: &[Fault]) -> Vec<Vec<u32>> {
        let peers = |node| settings_of(node, &[1, 2, 3, 4], faults).links.into_iter().filter(|link| link.blocked);
        (1..=4).map(|node| peers(node).map(|link| link.peer).collect()).collect()
    }

    #[test]
    fn nodes_on_no_side_stay_together() {
        assert_eq!(blocked(&[Fault::Partition(vec![vec![2]])]), [vec![2], vec![1, 3, 4], vec![2], vec![2]]);
    }

    #[test]
    fn a_bridge_reaches_both_sides() {
        let bridge = Fault::Partition(vec![vec![1, 2], vec![2, 3, 4]]);
        assert_eq!(blocked(&[bridge]), [vec![3, 4], vec![], vec![1], vec![1]]);
    }

    #[test]
    fn one_way_faults_add_up_and_leave_the_way_back() {
        let faults = [Fault::OneWay { from: vec![1], to: vec![2] }, Fault::OneWay { from: vec![1, 3], to: vec![4] }];
        assert_eq!(blocked(&faults), [vec![2, 4], vec![], vec![4], vec![]]);
    }

    #[test]
    fn a_slow_node_is_slow_both_ways() {
        let faults = [Fault::Slow { node: 1, delay: Duration::from_millis(7) }];
        assert_eq!(settings_of(1, &[1, 2, 3], &faults).links.len(), 2);
        assert_eq!(settings_of(3, &[1, 2, 3], &faults).links, [FaultyLink { peer: 1, blocked: false, delay_ms: 7 }]);
    }
}
