//! The catalog: a cluster's nodes and keyspaces, and where each group's replicas belong.
//!
//! It says only what is wanted. Each group's leader brings its group there, so a change that has been recorded finishes
//! whatever crashes. Everything here is pure: `host/` proposes the changes and acts on them.

mod changes;
mod machine;
mod plan;
#[cfg(test)]
mod tests;

use tallygrid_proto::keyspace::DEFAULT_KEYSPACE;

pub use changes::{MAX_NODES, check_shape, check_zone};
pub use machine::Register;

use crate::layout::{DEFAULT_KEYSPACE_NUMBER, GroupId, GroupPath, number_of};
use crate::wire::{Catalog, Keyspace, Member, Placement};

impl Catalog {
    pub fn found(cluster: u64, members: Vec<Member>, shards: u32, partitions: u32) -> Self {
        let number = DEFAULT_KEYSPACE_NUMBER;
        let mut catalog = Self {
            cluster,
            version: 1,
            last_node: members.len() as u32,
            members,
            keyspaces: vec![Keyspace { number, name: DEFAULT_KEYSPACE.into(), shards, partitions, dropped_at: 0 }],
            last_keyspace: number,
            placements: Default::default(),
        };
        catalog.place();
        catalog
    }

    pub fn member(&self, number: u32) -> Option<&Member> {
        self.members.iter().find(|member| member.number == number)
    }

    pub fn member_with_folder(&self, folder: u64) -> Option<&Member> {
        self.members.iter().find(|member| member.folder == folder)
    }

    pub fn live_keyspaces(&self) -> impl Iterator<Item = &Keyspace> {
        self.keyspaces.iter().filter(|keyspace| keyspace.dropped_at == 0)
    }

    pub fn keyspace(&self, number: u32) -> Option<&Keyspace> {
        self.live_keyspaces().find(|keyspace| keyspace.number == number)
    }

    pub fn placement(&self, group: GroupPath) -> Option<&Placement> {
        self.placements.get(&group.code())
    }

    /// The groups that have a replica on a node, with its id.
    pub fn replicas_on(&self, node: u32) -> impl Iterator<Item = (GroupPath, u64)> {
        let replica = move |(code, placement): (&u32, &Placement)| {
            Some((GroupPath::from_code(*code), placement.replica_on(node)?))
        };
        self.placements.iter().filter_map(replica)
    }

    pub fn moving_groups(&self) -> u32 {
        self.placements.values().filter(|placement| placement.is_moving()).count() as u32
    }

    /// A group as users know it.
    pub fn name_of(&self, group: GroupPath) -> String {
        match self.keyspace(group.keyspace).filter(|keyspace| keyspace.number != DEFAULT_KEYSPACE_NUMBER) {
            Some(keyspace) => format!("{}/{}", keyspace.name, group.id),
            None => group.id.to_string(),
        }
    }

    fn groups(&self) -> impl Iterator<Item = GroupPath> {
        std::iter::once(GroupPath::CATALOG).chain(self.live_keyspaces().flat_map(Keyspace::groups))
    }
}

impl Keyspace {
    pub fn groups(&self) -> impl Iterator<Item = GroupPath> {
        let parts = (0..self.shards).map(GroupId::Shard).chain((0..self.partitions).map(GroupId::Partition));
        std::iter::once(GroupId::Sequencer).chain(parts).map(|id| id.within(self.number))
    }
}

impl Placement {
    /// The voters, then those that are leaving.
    pub fn replicas(&self) -> impl Iterator<Item = u64> {
        self.voters.iter().chain(&self.leaving).copied()
    }

    pub fn replica_on(&self, node: u32) -> Option<u64> {
        self.replicas().find(|id| number_of(*id) == node)
    }

    pub fn is_moving(&self) -> bool {
        self.moving_since != 0
    }
}
