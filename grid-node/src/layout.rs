//! Which groups a cluster has, which nodes hold them, and which shard holds a key.

use std::fmt;
use std::hash::{Hash, Hasher};

use hashring::HashRing;
use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

use crate::wire::{Layout, Placement};

/// A set of shards is a `u64`.
pub const MAX_SHARDS: u32 = 64;
pub const MAX_PARTITIONS: u32 = 64;
pub const MAX_NODES: usize = 64;
const REPLICAS: usize = 3;
/// All writes stop without the sequencer, so it has more voters where there are nodes for them.
const SEQUENCER_VOTERS: usize = 5;
const RING_POINTS_PER_NODE: u32 = 64;

/// A Raft group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum GroupId {
    Sequencer,
    Shard(u32),
    Partition(u32),
}

impl GroupId {
    /// The group's number on disk and on the wire.
    pub fn code(self) -> u32 {
        match self {
            Self::Sequencer => 0,
            Self::Shard(index) => 0x1000 | index,
            Self::Partition(index) => 0x2000 | index,
        }
    }

    pub fn from_code(code: u32) -> Self {
        match code >> 12 {
            0 => Self::Sequencer,
            1 => Self::Shard(code & 0xfff),
            _ => Self::Partition(code & 0xfff),
        }
    }
}

impl fmt::Display for GroupId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sequencer => write!(out, "sequencer"),
            Self::Shard(index) => write!(out, "shard-{index}"),
            Self::Partition(index) => write!(out, "partition-{index}"),
        }
    }
}

/// A Raft id that has never been used, for the node with this number.
pub fn fresh_id(number: u32) -> u64 {
    fastrand::u64(1..1 << 47) << 16 | u64::from(number)
}

pub fn number_of(id: u64) -> u32 {
    (id & 0xffff) as u32
}

pub fn key_hash(key: &[u8]) -> u64 {
    xxh3_64(key)
}

/// The shard of a key with this hash. Stored data depends on it.
pub fn shard_of(key_hash: u64, shards: usize) -> usize {
    ((u128::from(key_hash) * shards as u128) >> 64) as usize
}

/// The shards in a set.
pub fn shards_in(mut set: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as usize);
        set &= set.wrapping_sub(1);
        lowest
    })
}

impl Layout {
    /// Places the groups of a new cluster. The result is stored, so a later release may place them otherwise.
    pub fn propose(nodes: u32, shards: u32, partitions: u32) -> Self {
        let mut ring = HashRing::new();
        ring.batch_add(
            (1..=nodes).flat_map(|node| (0..RING_POINTS_PER_NODE).map(move |point| RingPoint(node, point))).collect(),
        );

        let everyone: Vec<u32> = (1..=nodes).collect();
        let (voters, learners) = everyone.split_at(everyone.len().min(SEQUENCER_VOTERS));
        // Every node follows the sequencer, so that it can serve watches itself.
        let mut placements =
            vec![Placement { group: GroupId::Sequencer.code(), voters: voters.into(), learners: learners.into() }];
        for group in (0..shards).map(GroupId::Shard).chain((0..partitions).map(GroupId::Partition)) {
            let mut voters = Vec::new();
            for RingPoint(node, _) in
                ring.get_with_replicas(&RingPoint(0, group.code()), ring.len() - 1).unwrap_or_default()
            {
                if voters.len() < REPLICAS && !voters.contains(&node) {
                    voters.push(node);
                }
            }
            placements.push(Placement { group: group.code(), voters, learners: Vec::new() });
        }
        Self { founders: Vec::new(), shards, partitions, placements }
    }

    /// Tells this cluster from any other.
    pub fn cluster_id(&self) -> u64 {
        xxh3_64(&Self { founders: self.founders.clone(), ..Self::default() }.encode_to_vec())
    }
}

impl Placement {
    pub fn holds(&self, node: u32) -> bool {
        self.voters.contains(&node) || self.learners.contains(&node)
    }
}

/// A node and one of its points. It hashes as fixed bytes, so that founders on different platforms agree.
#[derive(Debug, Clone)]
struct RingPoint(u32, u32);

impl Hash for RingPoint {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&self.0.to_le_bytes());
        state.write(&self.1.to_le_bytes());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_shard_and_partition_has_three_distinct_replicas() {
        for nodes in [1, 2, 3, 5, 9] {
            let layout = Layout::propose(nodes, 8, 4);
            assert_eq!(layout.placements[0].voters.len(), nodes.min(5) as usize);
            assert!((1..=nodes).all(|node| layout.placements[0].holds(node)));
            for placement in &layout.placements[1..] {
                assert_eq!(placement.voters.iter().collect::<BTreeSet<_>>().len(), nodes.min(3) as usize);
            }
        }
    }

    #[test]
    fn five_nodes_all_get_shards() {
        let layout = Layout::propose(5, 8, 0);
        assert!((1..=5).all(|node| layout.placements[1..].iter().any(|placement| placement.holds(node))));
    }

    #[test]
    fn a_keys_shard_never_changes() {
        assert_eq!(key_hash(b""), 0x2d06_8005_38d3_94c2); // xxh3's published value
        assert_eq!([0, u64::MAX / 8 + 1, u64::MAX].map(|hash| shard_of(hash, 8)), [0, 1, 7]);
    }
}
