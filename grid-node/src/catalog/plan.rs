//! Decides where replicas and leaders belong: over as many zones as there are, then evenly, moving as few as it can.
//!
//! Each kind of group is balanced by itself, since a sequencer, a shard and a partition load a node differently.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use hashring::HashRing;
use tallygrid_proto::v1::MemberState;

use crate::layout::{DEFAULT_KEYSPACE_NUMBER, GroupId, GroupPath, number_of, replica_id};
use crate::wire::{Catalog, Placement};

const REPLICAS: usize = 3;
/// For the two groups that the whole cluster rests on. Other sequencers have three, so that they can spread out.
const VITAL_REPLICAS: usize = 5;
const RING_POINTS_PER_NODE: u32 = 16;

impl Catalog {
    /// Brings the placements into line with the members and keyspaces.
    pub(super) fn place(&mut self) {
        let active = self.members.iter().filter(|member| member.state() == MemberState::Active);
        let zones: BTreeMap<u32, &str> = active.map(|member| (member.number, &*member.zone)).collect();
        let mut ring = HashRing::new();
        let points = |node: &u32| std::iter::repeat(*node).zip(0..RING_POINTS_PER_NODE);
        ring.batch_add(zones.keys().flat_map(points).map(|(node, point)| RingPoint(node, point)).collect());

        let mut kinds: [Vec<Draft>; 4] = Default::default();
        for group in self.groups() {
            let kind = match group.id {
                GroupId::Sequencer => 0,
                GroupId::Shard(_) => 1,
                GroupId::Partition(_) => 2,
                GroupId::Catalog => 3,
            };
            kinds[kind].push(Draft::new(group, self.placement(group), &zones, &ring));
        }
        for drafts in &mut kinds {
            spread_replicas(drafts, &zones);
            spread_leaders(drafts);
        }
        let mut old = std::mem::take(&mut self.placements);
        for draft in kinds.into_iter().flatten() {
            let code = draft.group.code();
            self.placements.insert(code, moved(old.remove(&code), &draft.nodes, self.version));
        }
    }
}

/// One group's nodes in the making.
struct Draft {
    group: GroupPath,
    /// The first is to lead.
    nodes: Vec<u32>,
    size: usize,
    /// Every active node, in the order in which this group takes equally good ones.
    liking: Vec<u32>,
}

impl Draft {
    fn new(group: GroupPath, old: Option<&Placement>, zones: &BTreeMap<u32, &str>, ring: &HashRing<RingPoint>) -> Self {
        let is_vital = [GroupPath::CATALOG, GroupId::Sequencer.within(DEFAULT_KEYSPACE_NUMBER)].contains(&group);
        let size = if is_vital && zones.len() >= VITAL_REPLICAS { VITAL_REPLICAS } else { REPLICAS.min(zones.len()) };
        let mut liking: Vec<u32> = zones.keys().copied().collect();
        // Clients try their first address first, so the default sequencer begins on the first node.
        if !is_vital {
            let round = ring.get_with_replicas(&RingPoint(0, group.code()), ring.len() - 1).unwrap_or_default();
            liking.sort_by_cached_key(|node| round.iter().position(|point| point.0 == *node));
        }
        liking.sort_by_key(|node| old.is_none_or(|old| old.replica_on(*node).is_none()));
        let voters = old.iter().flat_map(|old| &old.voters).map(|id| number_of(*id));
        Self { group, nodes: voters.filter(|node| zones.contains_key(node)).collect(), size, liking }
    }

    fn outsiders(&self) -> impl Iterator<Item = u32> {
        self.liking.iter().copied().filter(|node| !self.nodes.contains(node))
    }
}

/// How much each node has been given.
#[derive(Default)]
struct Loads(BTreeMap<u32, isize>);

impl Loads {
    fn of<'a>(nodes: impl Iterator<Item = &'a u32>) -> Self {
        let mut loads = Self::default();
        nodes.for_each(|node| *loads.0.entry(*node).or_default() += 1);
        loads
    }

    fn get(&self, node: u32) -> isize {
        self.0.get(&node).copied().unwrap_or(0)
    }

    fn add(&mut self, node: u32, change: isize) {
        *self.0.entry(node).or_default() += change;
    }

    /// Below zero if moving one unit makes the two more even.
    fn cost_of_moving(&self, from: u32, to: u32) -> isize {
        self.get(to) + 1 - self.get(from)
    }
}

fn spread_replicas(drafts: &mut [Draft], zones: &BTreeMap<u32, &str>) {
    // How many of a group's nodes, other than one, are in a node's zone.
    let neighbours = |draft: &Draft, node: u32, besides: u32| {
        draft.nodes.iter().filter(|other| **other != besides && zones[other] == zones[&node]).count().cast_signed()
    };
    let mut loads = Loads::of(drafts.iter().flat_map(|draft| &draft.nodes));
    for draft in &mut *drafts {
        while draft.nodes.len() != draft.size {
            let burden = |node: &u32| (neighbours(draft, *node, *node), loads.get(*node));
            if draft.nodes.len() < draft.size {
                let Some(lightest) = draft.outsiders().min_by_key(burden) else { break };
                draft.nodes.push(lightest);
                loads.add(lightest, 1);
            } else if let Some(heaviest) = draft.nodes.iter().copied().max_by_key(burden) {
                draft.nodes.retain(|node| *node != heaviest);
                loads.add(heaviest, -1);
            }
        }
    }
    loop {
        let moves = drafts.iter().enumerate().flat_map(|(at, draft)| {
            // Followers first, since moving one costs no change of leader.
            draft.nodes.iter().rev().flat_map(move |from| draft.outsiders().map(move |to| (at, *from, to)))
        });
        let cost = |&(at, from, to): &(usize, u32, u32)| {
            let crowding = neighbours(&drafts[at], to, from) - neighbours(&drafts[at], from, from);
            (crowding, loads.cost_of_moving(from, to))
        };
        let Some((at, from, to)) = moves.min_by_key(cost).filter(|best| cost(best) < (0, 0)) else { return };
        drafts[at].nodes.retain(|node| *node != from);
        drafts[at].nodes.push(to);
        loads.add(from, -1);
        loads.add(to, 1);
    }
}

fn spread_leaders(drafts: &mut [Draft]) {
    let mut loads = Loads::of(drafts.iter().filter_map(|draft| draft.nodes.first()));
    loop {
        let moves = (0..drafts.len()).flat_map(|at| (1..drafts[at].nodes.len()).map(move |place| (at, place)));
        let cost = |&(at, place): &(usize, usize)| loads.cost_of_moving(drafts[at].nodes[0], drafts[at].nodes[place]);
        // Among equals the newest group, which has the least to lose by a change.
        let best = moves.min_by_key(|choice| (cost(choice), Reverse(choice.0)));
        let Some((at, place)) = best.filter(|best| cost(best) < 0) else { return };
        loads.add(drafts[at].nodes[0], -1);
        loads.add(drafts[at].nodes[place], 1);
        drafts[at].nodes.swap(0, place);
    }
}

/// A placement on these nodes, as of a version. A replica that one of them still has is kept.
fn moved(old: Option<Placement>, nodes: &[u32], version: u64) -> Placement {
    let id_on = |node: &u32| old.as_ref().and_then(|old| old.replica_on(*node)).unwrap_or(replica_id(version, *node));
    let voters: Vec<u64> = nodes.iter().map(id_on).collect();
    let Some(old) = old else {
        return Placement { founders: voters.clone(), voters, leaving: Vec::new(), moving_since: version };
    };
    let is_same = voters.len() == old.voters.len() && voters.iter().all(|id| old.voters.contains(id));
    Placement {
        leaving: old.replicas().filter(|id| !voters.contains(id)).collect(),
        moving_since: if is_same { old.moving_since } else { version },
        voters,
        founders: old.founders,
    }
}

/// A node and one of its points. It hashes as fixed bytes, so that every platform proposes the same.
#[derive(Debug, Clone)]
struct RingPoint(u32, u32);

impl Hash for RingPoint {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&self.0.to_le_bytes());
        state.write(&self.1.to_le_bytes());
    }
}
