use std::collections::{BTreeMap, BTreeSet};

use tallygrid_proto::v1::MemberState::{self, Active, Draining, Leaving};
use tonic::{Code, Status};

use super::*;
use crate::raft::Machine;
use crate::raft::tests::{Saver, encoded};

fn member(number: u32, zone: &str) -> Member {
    let address = format!("10.0.0.{number}:7400");
    Member { number, folder: fastrand::u64(..), address, zone: zone.into(), state: Active.into() }
}

fn founded(zones: &[&str]) -> Catalog {
    settled(Catalog::found(7, (1..).zip(zones).map(|(number, zone)| member(number, zone)).collect(), 8, 4))
}

fn changed(catalog: &Catalog, change: impl FnOnce(&mut Catalog) -> Result<(), Status>) -> Result<Catalog, Status> {
    let mut next = Catalog { version: catalog.version + 1, ..catalog.clone() };
    change(&mut next).map(|()| next)
}

fn settled(mut catalog: Catalog) -> Catalog {
    for (code, placement) in catalog.placements.clone() {
        catalog.settle(GroupPath::from_code(code), placement.moving_since);
    }
    catalog.tidy(|_| u64::MAX);
    catalog
}

fn joined(catalog: &Catalog, zone: &str) -> Catalog {
    changed(catalog, |next| next.admit(&member(catalog.last_node + 1, zone), false, |_| true)).unwrap()
}

fn set(catalog: &Catalog, node: u32, state: MemberState, silent: &[u32]) -> Result<Catalog, Status> {
    changed(catalog, |next| next.set_state(node, state, |node| !silent.contains(&node)))
}

fn voters(catalog: &Catalog) -> BTreeSet<(u32, u64)> {
    catalog.placements.iter().flat_map(|(code, placement)| placement.voters.iter().map(|id| (*code, *id))).collect()
}

/// The most that one active node has of the shards' first `places` voters, less the least.
fn shard_imbalance(catalog: &Catalog, places: usize) -> usize {
    let shards = || catalog.groups().filter(|group| matches!(group.id, GroupId::Shard(_)));
    let ids = || shards().flat_map(|group| catalog.placement(group).unwrap().voters.iter().take(places));
    let active = catalog.members.iter().filter(|member| member.state() == Active);
    let loads: Vec<usize> = active.map(|member| ids().filter(|id| number_of(**id) == member.number).count()).collect();
    loads.iter().max().unwrap() - loads.iter().min().unwrap()
}

#[test]
fn a_new_node_takes_its_share_and_nothing_else_moves() {
    let mut catalog = founded(&["", "", ""]);
    for number in 4..=9 {
        let next = settled(joined(&catalog, ""));
        assert!(shard_imbalance(&next, 3) <= 1 && shard_imbalance(&next, 1) <= 2);
        // At five nodes the two vital groups grow from three voters to five.
        let arrivals = &voters(&next) - &voters(&catalog);
        let elsewhere = arrivals.iter().filter(|(_, id)| number_of(*id) != number).count();
        assert_eq!(elsewhere, if number == 5 { 2 } else { 0 }, "node {number}");
        catalog = next;
    }
}

#[test]
fn whatever_is_changed_groups_span_the_zones_and_no_replica_is_lost_or_comes_back() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut catalog = founded(&["a", "a", "b"][..random.usize(1..=3)]);
        let mut deleted = BTreeSet::new();
        let replicas = |catalog: &Catalog| -> BTreeSet<(u32, u64)> {
            catalog.placements.iter().flat_map(|(code, group)| group.replicas().map(|id| (*code, id))).collect()
        };
        for _ in 0..25 {
            let (node, choice) = (random.u32(1..=catalog.last_node), random.u8(..8));
            let next = match choice {
                0 | 1 => Ok(joined(&catalog, ["a", "b", "c"][random.usize(..3)])),
                2 => set(&catalog, node, [Active, Draining, Leaving][random.usize(..3)], &[]),
                3 => changed(&catalog, |next| next.create_keyspace(&format!("k{}", random.u8(..3)), 2, 1)),
                4 => changed(&catalog, |next| next.drop_keyspace(random.u32(1..=next.last_keyspace))),
                5 => changed(&catalog, |next| next.admit(&member(node, "c"), true, |_| false)),
                _ => Ok(settled(catalog.clone())),
            };
            let Ok(next) = next else { continue };
            let gone = &replicas(&catalog) - &replicas(&next);
            assert!(choice >= 4 || gone.is_empty(), "a replica went before its group had settled");
            deleted.extend(gone);
            assert!(deleted.is_disjoint(&replicas(&next)), "an id was used again");

            let active = next.members.iter().filter(|member| member.state() == Active);
            let zones: BTreeMap<u32, &str> = active.map(|member| (member.number, &*member.zone)).collect();
            assert_eq!(next.placements.len(), next.groups().count());
            for placement in next.placements.values() {
                let nodes: BTreeSet<u32> = placement.replicas().map(number_of).collect();
                assert_eq!(nodes.len(), placement.replicas().count(), "two replicas share a node");
                assert!(placement.voters.len() >= zones.len().min(3));
                let spanned: BTreeSet<&str> = placement.voters.iter().map(|id| zones[&number_of(*id)]).collect();
                assert_eq!(spanned, zones.values().copied().collect());
            }
            let mut again = Catalog { version: next.version + 1, ..next.clone() };
            again.place();
            assert_eq!(again.placements, next.placements);
            catalog = next;
        }
    }
}

#[test]
fn a_step_that_would_lose_a_quorum_is_refused() {
    let three = founded(&["", "", ""]);
    assert!(set(&three, 2, Leaving, &[3]).unwrap_err().message().contains("no quorum while node 3"));
    let two = settled(set(&three, 3, Leaving, &[3]).unwrap());
    assert_eq!(two.members.len(), 2);
    assert!(set(&two, 2, Leaving, &[2]).is_err(), "the two cannot agree on it");
    assert!(set(&founded(&[""]), 1, Draining, &[]).unwrap_err().message().contains("last active node"));
}

#[test]
fn a_wiped_node_comes_back_only_as_a_replacement_with_fresh_ids() {
    let catalog = founded(&["a", "b", "c"]);
    for wiped in [member(2, ""), Member { number: 0, ..member(2, "") }] {
        let admit = |replace, is_heard| changed(&catalog, |next| next.admit(&wiped, replace, |_| is_heard));
        assert!(admit(false, false).unwrap_err().message().contains("--replace"));
        assert!(admit(true, true).unwrap_err().message().contains("is running"));
        let next = admit(true, false).unwrap();
        assert_eq!(next.member(2).unwrap().zone, "b");
        assert!(next.replicas_on(2).zip(catalog.replicas_on(2)).all(|(new, old)| new.0 == old.0 && new.1 != old.1));
        assert_eq!(changed(&next, |again| again.admit(&wiped, true, |_| true)).unwrap().placements, next.placements);
    }
}

#[test]
fn a_dropped_keyspace_keeps_its_name_until_every_node_knows() {
    let create = |catalog: &Catalog, shards| changed(catalog, |next| next.create_keyspace("east", shards, 0));
    let created = create(&founded(&["", "", ""]), 2).unwrap();
    assert_eq!(create(&created, 3).unwrap_err().code(), Code::AlreadyExists);
    let mut dropped = changed(&created, |next| next.drop_keyspace(2)).unwrap();
    let version = dropped.version;
    dropped.tidy(|node| version - u64::from(node == 3));
    assert_eq!(create(&dropped, 2).unwrap_err().code(), Code::Unavailable);
    dropped.tidy(|_| version);
    let late_copy = changed(&create(&dropped, 2).unwrap(), |next| next.drop_keyspace(2)).unwrap();
    assert_eq!(late_copy.keyspace(3).unwrap().name, "east");
}

#[test]
fn of_two_changes_to_one_version_the_first_stands() {
    let (base, mut register) = (founded(&["", "", ""]), Register::default());
    let (first, second) = (joined(&base, "a"), joined(&base, "b"));
    for proposal in [&first, &second, &joined(&joined(&second, ""), "")] {
        assert_eq!(register.apply(encoded(proposal)).unwrap(), encoded(&first));
    }
    assert_eq!(Saver::new().save_and_restore(&mut register).catalog, first);
}
