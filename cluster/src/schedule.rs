//! Seeded random faults.

use std::fmt::{self, Display};
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use tokio::time::{Instant, sleep};

use crate::{Cluster, Fault};

const FAULT_MS: Range<u64> = 200..2500;
const CALM_MS: Range<u64> = 100..1200;

/// A family of faults to draw from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FaultKind {
    Kill,
    KillAll,
    Pause,
    Partition,
    OneWay,
    Bridge,
    Slow,
    CutClients,
    DropReplies,
}

impl FaultKind {
    pub const NAMED: [(&str, Self); 9] = [
        ("kill", Self::Kill),
        ("kill-all", Self::KillAll),
        ("pause", Self::Pause),
        ("partition", Self::Partition),
        ("one-way", Self::OneWay),
        ("bridge", Self::Bridge),
        ("slow", Self::Slow),
        ("cut-clients", Self::CutClients),
        ("drop-replies", Self::DropReplies),
    ];
}

impl Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(Self::NAMED.iter().find(|(_, kind)| kind == self).ok_or(fmt::Error)?.0)
    }
}

impl FromStr for FaultKind {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let known = Self::NAMED.iter().find(|(known, _)| *known == name);
        known.map(|(_, kind)| *kind).ok_or_else(|| format!("expected {}", Self::NAMED.map(|(name, _)| name).join(", ")))
    }
}

/// Rounds of faults. A seed fixes their kinds, sizes and lengths, and whether each aims at the leader; which node leads
/// at that moment is up to the cluster.
pub struct Schedule<K> {
    random: Rng,
    kinds: Vec<K>,
    /// The kinds still to come before any is repeated, so that a short run meets them all.
    deck: Vec<K>,
}

/// One fault, how long it lasts, and how long the cluster is then left alone.
pub struct Round<K> {
    pub kind: K,
    pub lasts: Duration,
    pub calm: Duration,
    /// For the round's own further choices.
    pub random: Rng,
}

impl<K: Clone> Schedule<K> {
    pub fn new(seed: u64, kinds: &[K]) -> Self {
        Self { random: Rng::with_seed(seed), kinds: kinds.into(), deck: Vec::new() }
    }
}

impl<K: Clone> Iterator for Schedule<K> {
    type Item = Round<K>;

    fn next(&mut self) -> Option<Round<K>> {
        if self.deck.is_empty() {
            self.deck.clone_from(&self.kinds);
            self.random.shuffle(&mut self.deck);
        }
        Some(Round {
            kind: self.deck.pop()?,
            lasts: Duration::from_millis(self.random.u64(FAULT_MS)),
            calm: Duration::from_millis(self.random.u64(CALM_MS)),
            random: self.random.fork(),
        })
    }
}

impl<K> Round<K> {
    /// A minority, or the only node, and the rest. Half of the time the leader is the first victim.
    pub fn victims(&mut self, nodes: &[u32], leader: Option<u32>) -> (Vec<u32>, Vec<u32>) {
        let mut order = nodes.to_vec();
        self.random.shuffle(&mut order);
        if self.random.bool() {
            order.sort_by_key(|node| Some(*node) != leader);
        }
        let rest = order.split_off(self.random.usize(1..=((order.len() - 1) / 2).max(1)));
        (order, rest)
    }

    pub fn faults(&mut self, kind: FaultKind, nodes: &[u32], leader: Option<u32>) -> Vec<Fault> {
        let (victims, rest) = self.victims(nodes, leader);
        let delay = Duration::from_millis(self.random.u64(5..200));
        let share = f64::from(self.random.u8(1..=5)) / 10.0;
        let each = |fault: &dyn Fn(u32) -> Fault| victims.iter().copied().map(fault).collect();
        match kind {
            FaultKind::Kill => each(&Fault::Kill),
            FaultKind::KillAll => nodes.iter().copied().map(Fault::Kill).collect(),
            FaultKind::Pause => each(&Fault::Pause),
            FaultKind::Partition => vec![Fault::Partition(vec![victims, rest])],
            FaultKind::OneWay if self.random.bool() => vec![Fault::OneWay { from: victims, to: rest }],
            FaultKind::OneWay => vec![Fault::OneWay { from: rest, to: victims }],
            FaultKind::Bridge => {
                vec![Fault::Partition(vec![victims.iter().chain(rest.first()).copied().collect(), rest])]
            }
            FaultKind::Slow => each(&|node| Fault::Slow { node, delay }),
            FaultKind::CutClients => each(&Fault::CutClients),
            FaultKind::DropReplies => nodes.iter().copied().map(|node| Fault::DropReplies { node, share }).collect(),
        }
    }
}

/// A length of time such as `250ms`, `90s` or `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let duration = text.parse::<jiff::SignedDuration>().ok().and_then(|duration| duration.try_into().ok());
    duration.ok_or_else(|| "expected a length of time such as 250ms, 90s or 30m".into())
}

impl Cluster {
    /// Causes and heals faults for about `duration`, and leaves the cluster healed. `tell` hears of each fault.
    pub async fn chaos(
        &self,
        schedule: Schedule<FaultKind>,
        duration: Duration,
        mut tell: impl FnMut(&Fault),
    ) -> Result<()> {
        let started = Instant::now();
        for mut round in schedule.take_while(|_| started.elapsed() < duration) {
            for fault in round.faults(round.kind, &self.nodes(), self.current_leader().await) {
                tell(&fault);
                self.inject(fault).await?;
            }
            sleep(round.lasts).await;
            self.heal().await?;
            sleep(round.calm).await;
        }
        self.wait_ready().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounds(seed: u64, nodes: u32, leader: Option<u32>) -> Vec<(FaultKind, Duration, Vec<Fault>)> {
        let nodes = &Vec::from_iter(1..=nodes);
        let schedule = Schedule::new(seed, &FaultKind::NAMED.map(|(_, kind)| kind)).take(FaultKind::NAMED.len());
        schedule.map(|mut round| (round.kind, round.lasts, round.faults(round.kind, nodes, leader))).collect()
    }

    #[test]
    fn a_seed_repeats_its_schedule_whoever_leads() {
        assert_eq!(rounds(1, 5, Some(2)), rounds(1, 5, Some(2)));
        assert_ne!(rounds(1, 5, Some(2)), rounds(2, 5, Some(2)));
        let timing = |leader| rounds(1, 5, leader).into_iter().map(|(kind, lasts, _)| (kind, lasts));
        assert!(timing(Some(2)).eq(timing(None)));
    }

    #[test]
    fn every_kind_comes_up_and_fits_any_size_of_cluster() {
        for (seed, nodes) in (0..200).zip((1..=7).cycle()) {
            let rounds = rounds(seed, nodes, Some(1));
            assert!(FaultKind::NAMED.iter().all(|(_, kind)| rounds.iter().any(|round| round.0 == *kind)));
            let nodes = &Vec::from_iter(1..=nodes);
            rounds.iter().flat_map(|round| &round.2).for_each(|fault| fault.validate(nodes, nodes).unwrap());
        }
    }
}
