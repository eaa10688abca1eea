//! The changes that can be made to a catalog. Each works on a copy that already has the next version, and changes
//! nothing when it has been made before.

use std::net::SocketAddr;

use tallygrid_proto::keyspace;
use tallygrid_proto::v1::MemberState;
use tonic::Status;

use crate::layout::{
    DEFAULT_KEYSPACE_NUMBER, GroupPath, LAST_NUMBER, MAX_PARTITIONS, MAX_SHARDS, number_of, replica_id,
};
use crate::wire::{Catalog, Keyspace, Member};

pub const MAX_NODES: usize = 64;
/// Each group costs its nodes heartbeats, and a tail of its log in memory.
const MAX_GROUPS: usize = 1024;
const ZONE_BYTES: usize = 63;

impl Catalog {
    /// Makes a node a member: a new one or, with `replace`, in the place of a lost one.
    pub fn admit(&mut self, newcomer: &Member, replace: bool, is_heard: impl Fn(u32) -> bool) -> Result<(), Status> {
        if self.member_with_folder(newcomer.folder).is_some() {
            return Ok(());
        }
        check_zone(&newcomer.zone)?;
        let is_namesake = |member: &&Member| match newcomer.number {
            0 => member.address == newcomer.address,
            number => member.number == number,
        };
        let namesake = self.members.iter().find(is_namesake).map(|member| member.number);
        self.check_address(namesake, &newcomer.address)?;
        match namesake {
            Some(number) if !replace => {
                return refuse(format!(
                    "the cluster knows node {number} with other data than this folder holds, and would lose writes if \
                     it voted without them. Point it at its old folder or, if that is lost, start it with --replace to \
                     rebuild it from the other nodes"
                ));
            }
            Some(number) if is_heard(number) => {
                return refuse(format!("node {number} is running: stop it before it is replaced"));
            }
            Some(number) => self.replace(Member { number, ..newcomer.clone() }),
            None if replace => return refuse("there is no node to replace: none has this number or address"),
            None => self.add(newcomer)?,
        }
        self.place();
        Ok(())
    }

    fn check_address(&self, owner: Option<u32>, address: &str) -> Result<(), Status> {
        for Member { number, address: other, .. } in self.members.iter().filter(|other| Some(other.number) != owner) {
            if other == address {
                return refuse(format!("node {number} has the address {address}"));
            }
            if is_loopback(other) && !is_loopback(address) {
                return refuse(format!(
                    "node {number} is known as {other}, where {address} could not reach it: restart it with --advertise"
                ));
            }
        }
        Ok(())
    }

    fn add(&mut self, newcomer: &Member) -> Result<(), Status> {
        let number = if newcomer.number == 0 { self.last_node + 1 } else { newcomer.number };
        if self.members.len() >= MAX_NODES {
            return refuse(format!("a cluster has at most {MAX_NODES} nodes"));
        }
        if !(self.last_node + 1..=LAST_NUMBER).contains(&number) {
            let last = self.last_node;
            return refuse(format!("a new node needs a number above {last} and up to {LAST_NUMBER}, not {number}"));
        }
        self.last_node = number;
        self.members.push(Member { number, state: MemberState::Active.into(), ..newcomer.clone() });
        Ok(())
    }

    fn replace(&mut self, newcomer: Member) {
        let is_lost = |id: &u64| number_of(*id) == newcomer.number;
        for placement in self.placements.values_mut() {
            placement.leaving.retain(|id| !is_lost(id));
            if let Some(lost) = placement.voters.iter_mut().find(|id| is_lost(id)) {
                (*lost, placement.moving_since) = (replica_id(self.version, newcomer.number), self.version);
            }
        }
        if let Some(member) = self.members.iter_mut().find(|member| member.number == newcomer.number) {
            let zone = if newcomer.zone.is_empty() { std::mem::take(&mut member.zone) } else { newcomer.zone };
            *member = Member { state: member.state, zone, ..newcomer };
        }
    }

    /// Records the address and zone that a member has started with.
    pub fn relocate(&mut self, own: &Member) {
        let Some(member) = self.members.iter_mut().find(|member| member.folder == own.folder) else { return };
        member.address.clone_from(&own.address);
        if std::mem::replace(&mut member.zone, own.zone.clone()) != own.zone {
            self.place();
        }
    }

    /// Drains a node, removes it, or makes it active again.
    pub fn set_state(&mut self, node: u32, state: MemberState, is_heard: impl Fn(u32) -> bool) -> Result<(), Status> {
        let before = self.clone();
        match self.members.iter_mut().find(|member| member.number == node) {
            Some(member) => member.set_state(state),
            None if state == MemberState::Leaving && (1..=self.last_node).contains(&node) => return Ok(()),
            None => return Err(Status::not_found(format!("the cluster has no node {node}"))),
        }
        if !self.members.iter().any(|member| member.state() == MemberState::Active) {
            return refuse(format!("node {node} is the last active node, so its replicas have nowhere to go"));
        }
        self.place();
        if state == MemberState::Active {
            return Ok(());
        }
        let changed = self.placements.iter().zip(before.placements.values());
        for ((code, new), old) in changed.filter(|((_, new), _)| new.moving_since == self.version) {
            // The voters of a group that was moving already are not yet those that it rests on.
            for voters in [(!old.is_moving()).then_some(&old.voters), Some(&new.voters)].into_iter().flatten() {
                let silent: Vec<u32> = voters.iter().map(|id| number_of(*id)).filter(|node| !is_heard(*node)).collect();
                if 2 * silent.len() >= voters.len() {
                    let group = self.name_of(GroupPath::from_code(*code));
                    let silent = silent.iter().map(u32::to_string).collect::<Vec<_>>().join(" and ");
                    return refuse(format!("{group} would have no quorum while node {silent} does not answer"));
                }
            }
        }
        Ok(())
    }

    /// Numbers of 0 stand for those of the default keyspace.
    pub fn create_keyspace(&mut self, name: &str, shards: u32, partitions: u32) -> Result<(), Status> {
        keyspace::check_name(name).map_err(Status::invalid_argument)?;
        let existing = self.keyspaces.iter().find(|keyspace| keyspace.name == name);
        let model = existing.or(self.keyspace(DEFAULT_KEYSPACE_NUMBER)).cloned().unwrap_or_default();
        let or = |given, other| if given == 0 { other } else { given };
        let (shards, partitions) = (or(shards, model.shards), or(partitions, model.partitions));
        check_shape(shards, partitions)?;
        match existing {
            Some(old) if old.dropped_at != 0 => {
                return Err(Status::unavailable(format!(
                    "the name `{name}` is free once every node has heard that its keyspace was dropped: start or remove \
                     the nodes that are down"
                )));
            }
            Some(old) if (old.shards, old.partitions) == (shards, partitions) => return Ok(()),
            Some(Keyspace { shards, partitions, .. }) => {
                return Err(Status::already_exists(format!(
                    "the keyspace `{name}` exists, with {shards} shards and {partitions} partitions"
                )));
            }
            None if self.last_keyspace == LAST_NUMBER => {
                return refuse(format!("a cluster can create {LAST_NUMBER} keyspaces in all"));
            }
            None => self.last_keyspace += 1,
        }
        self.keyspaces.push(Keyspace {
            number: self.last_keyspace,
            name: name.into(),
            shards,
            partitions,
            dropped_at: 0,
        });
        if self.groups().count() > MAX_GROUPS {
            return refuse(format!(
                "a cluster has at most {MAX_GROUPS} groups: its catalog, sequencers, shards and partitions"
            ));
        }
        self.place();
        Ok(())
    }

    pub fn drop_keyspace(&mut self, number: u32) -> Result<(), Status> {
        if number == DEFAULT_KEYSPACE_NUMBER {
            return refuse("the default keyspace cannot be dropped");
        }
        if !(1..=self.last_keyspace).contains(&number) {
            return Err(Status::not_found(format!("there is no keyspace with the id {number}")));
        }
        let is_meant = |keyspace: &&mut Keyspace| keyspace.number == number && keyspace.dropped_at == 0;
        if let Some(keyspace) = self.keyspaces.iter_mut().find(is_meant) {
            keyspace.dropped_at = self.version;
            self.place();
        }
        Ok(())
    }

    /// Records that a group has the voters that it was given at a version.
    pub fn settle(&mut self, group: GroupPath, moving_since: u64) {
        if let Some(placement) = self.placements.get_mut(&group.code()).filter(|now| now.moving_since == moving_since) {
            (placement.leaving, placement.founders, placement.moving_since) = (Vec::new(), Vec::new(), 0);
        }
    }

    /// Forgets the leaving nodes that hold nothing, and the dropped keyspaces that no node can still be serving.
    pub fn tidy(&mut self, version_in_effect_on: impl Fn(u32) -> u64) {
        let is_needed = |member: &Member| {
            member.state() != MemberState::Leaving
                || self.placements.values().any(|placement| placement.replica_on(member.number).is_some())
        };
        self.members.retain(is_needed);
        let everywhere = self.members.iter().map(|member| version_in_effect_on(member.number)).min().unwrap_or(0);
        self.keyspaces.retain(|keyspace| keyspace.dropped_at == 0 || keyspace.dropped_at > everywhere);
    }
}

pub fn check_shape(shards: u32, partitions: u32) -> Result<(), Status> {
    for (count, most, parts) in [(shards, MAX_SHARDS, "shards"), (partitions, MAX_PARTITIONS, "partitions")] {
        if !(1..=most).contains(&count) {
            return Err(Status::invalid_argument(format!("a keyspace has 1 to {most} {parts}, not {count}")));
        }
    }
    Ok(())
}

pub fn check_zone(zone: &str) -> Result<(), Status> {
    match zone.len() <= ZONE_BYTES {
        true => Ok(()),
        false => Err(Status::invalid_argument(format!("a zone's name has at most {ZONE_BYTES} bytes"))),
    }
}

fn is_loopback(address: &str) -> bool {
    address.starts_with("localhost:") || address.parse::<SocketAddr>().is_ok_and(|address| address.ip().is_loopback())
}

fn refuse(reason: impl Into<String>) -> Result<(), Status> {
    Err(Status::failed_precondition(reason))
}
