//! Which instances are alive, and which of them owns a partition. No I/O and no clock.
//!
//! Every instance renews a lease in the grid, and watches the others renew theirs. It counts time in its own renewals,
//! so an outage of the grid, or a pause of this process, makes nobody look dead.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::Restore;

/// An instance is dead once it has been silent through this many renewals of ours.
const SILENT_RENEWALS: u32 = 3;

/// The value of a lease's key, as JSON.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lease {
    /// Differs each time that the instance joins.
    pub incarnation: u64,
    /// The names of the work that the instance takes a share of.
    pub shares: BTreeSet<String>,
    /// The state of the latest restore, as far as the instance has acted on it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restore: Option<Restore>,
}

/// The other instances.
#[derive(Debug, Clone, Default)]
pub struct Peers {
    /// Each lease, and our renewals since it was last heard.
    leases: BTreeMap<String, (Lease, u32)>,
}

impl Peers {
    /// From the leases found on joining. Live holders answer a newcomer at once, so these get one renewal to do it.
    pub fn found(leases: impl IntoIterator<Item = (String, Lease)>) -> Self {
        Self { leases: leases.into_iter().map(|(name, lease)| (name, (lease, SILENT_RENEWALS - 1))).collect() }
    }

    /// Notes a renewal, and says whether it is from a newcomer, who must be answered.
    pub fn heard(&mut self, instance: &str, lease: Lease) -> bool {
        let incarnation = lease.incarnation;
        self.leases.insert(instance.into(), (lease, 0)).is_none_or(|(before, _)| before.incarnation != incarnation)
    }

    pub fn left(&mut self, instance: &str) {
        self.leases.remove(instance);
    }

    /// Counts one of our periodic renewals, and returns the instances that are now dead.
    pub fn renewed(&mut self) -> Vec<String> {
        self.leases.values_mut().for_each(|(_, silence)| *silence += 1);
        self.leases.extract_if(.., |_, (_, silence)| *silence >= SILENT_RENEWALS).map(|(name, _)| name).collect()
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        self.leases.keys().cloned()
    }

    pub fn sharing(&self, work: &str) -> impl Iterator<Item = &str> {
        self.leases.iter().filter(move |(_, (lease, _))| lease.shares.contains(work)).map(|(name, _)| name.as_str())
    }

    pub fn is_empty(&self) -> bool {
        self.leases.is_empty()
    }

    /// Whether `instance`, which shares in `work`, owns a partition of it. Partitions are dealt out in turn, and the
    /// name of the work picks who gets the first.
    pub fn owns(&self, instance: &str, work: &str, partition: u32) -> bool {
        let rank = self.sharing(work).filter(|name| *name < instance).count() as u64;
        let turn = (xxh3_64(work.as_bytes()) >> 32) + u64::from(partition);
        turn % (self.sharing(work).count() as u64 + 1) == rank
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lease(work: &str) -> Lease {
        Lease { incarnation: 1, shares: [work.to_owned()].into(), restore: None }
    }

    #[test]
    fn each_partition_has_one_owner_and_shares_differ_by_one_at_most() {
        for count in 1..=5 {
            let names: Vec<String> = (0..count).map(|number| format!("host:{number}")).collect();
            let share = |me: &String| {
                let others = names.iter().filter(|name| *name != me).map(|name| (name.clone(), lease("count")));
                let peers = Peers::found(others.chain([("bystander".into(), lease("other"))]));
                (0..7).filter(|partition| peers.owns(me, "count", *partition)).collect::<Vec<_>>()
            };
            let shares: Vec<_> = names.iter().map(share).collect();
            let mut all = shares.concat();
            all.sort();
            assert_eq!(all, Vec::from_iter(0..7));
            assert!(shares.iter().all(|share| (7 / count..=7 / count + 1).contains(&share.len())));
        }
    }

    #[test]
    fn a_silent_peer_dies_and_one_that_renews_does_not() {
        let mut peers = Peers::default();
        assert!(peers.heard("quiet", lease("count")) && peers.heard("busy", lease("count")));
        let mut deaths = Vec::new();
        for _ in 0..4 {
            assert!(!peers.heard("busy", lease("count")));
            deaths.push(peers.renewed().join(","));
        }
        assert_eq!(deaths, ["", "", "quiet", ""]);
    }

    #[test]
    fn a_lease_left_behind_lasts_one_renewal_and_a_restarted_peer_is_a_newcomer() {
        let mut peers = Peers::found([("gone".into(), lease("count")), ("here".into(), lease("count"))]);
        assert!(peers.heard("here", Lease { incarnation: 2, ..lease("count") }));
        assert_eq!(peers.renewed(), ["gone"]);
    }
}
