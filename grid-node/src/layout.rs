//! How groups and replicas are numbered, and which shard holds a key.

use std::fmt;

use xxhash_rust::xxh3::xxh3_64;

/// A set of shards is a `u64`.
pub const MAX_SHARDS: u32 = 64;
pub const MAX_PARTITIONS: u32 = 64;
/// Nodes and keyspaces are numbered in 16 bits.
pub const LAST_NUMBER: u32 = 0xffff;
pub const DEFAULT_KEYSPACE_NUMBER: u32 = 1;

/// A Raft group, within its keyspace.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum GroupId {
    Sequencer,
    Shard(u32),
    Partition(u32),
    /// There is one, in no keyspace.
    Catalog,
}

/// A Raft group, within the cluster.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupPath {
    pub keyspace: u32,
    pub id: GroupId,
}

impl GroupId {
    pub const fn within(self, keyspace: u32) -> GroupPath {
        GroupPath { keyspace, id: self }
    }
}

impl GroupPath {
    pub const CATALOG: Self = GroupId::Catalog.within(0);

    /// The group's number on disk and on the wire.
    pub fn code(self) -> u32 {
        let within = match self.id {
            GroupId::Sequencer => 0,
            GroupId::Shard(index) => 0x1000 | index,
            GroupId::Partition(index) => 0x2000 | index,
            GroupId::Catalog => 0x3000,
        };
        self.keyspace << 16 | within
    }

    pub fn from_code(code: u32) -> Self {
        let id = match code >> 12 & 0xf {
            0 => GroupId::Sequencer,
            1 => GroupId::Shard(code & 0xfff),
            2 => GroupId::Partition(code & 0xfff),
            _ => GroupId::Catalog,
        };
        id.within(code >> 16)
    }
}

impl fmt::Display for GroupId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sequencer => write!(out, "sequencer"),
            Self::Shard(index) => write!(out, "shard-{index}"),
            Self::Partition(index) => write!(out, "partition-{index}"),
            Self::Catalog => write!(out, "catalog"),
        }
    }
}

/// The Raft id of a replica that this version of the catalog places on a node. One that is deleted and placed there
/// again gets another, since it has forgotten its votes.
pub fn replica_id(catalog_version: u64, node: u32) -> u64 {
    catalog_version << 16 | u64::from(node)
}

/// The version of the catalog that placed a replica.
pub fn placed_at(id: u64) -> u64 {
    id >> 16
}

/// The number of a replica's node.
pub fn number_of(id: u64) -> u32 {
    id as u32 & LAST_NUMBER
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_keys_shard_never_changes() {
        assert_eq!(key_hash(b""), 0x2d06_8005_38d3_94c2); // xxh3's published value
        assert_eq!([0, u64::MAX / 8 + 1, u64::MAX].map(|hash| shard_of(hash, 8)), [0, 1, 7]);
    }

    #[test]
    fn a_groups_code_never_changes() {
        let paths = [GroupPath::CATALOG, GroupId::Sequencer.within(1), GroupId::Partition(63).within(LAST_NUMBER)];
        assert_eq!(paths.map(GroupPath::code), [0x3000, 0x1_0000, 0xffff_203f]);
        assert_eq!(paths.map(|path| GroupPath::from_code(path.code())), paths);
    }
}
