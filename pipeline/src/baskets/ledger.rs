//! What a server holds, and the rules by which that changes. No I/O.
//!
//! A server has every row of its baskets below its offsets, except in their gaps. A gap opens when it takes on a basket
//! that is older than its offsets, or when the stream is trimmed past them, and is then copied from another server.
//! So migration, widening, a lost disk and a lost hold are all one case.
//!
//! Offsets are one number for each partition. A missing one is 0.

use tallygrid_proto::v1::{Basket, BasketGap, BasketLedger, HeldBasket};

use super::changes::Reports;
use super::config::{Sharding, copy_on, staying};

pub const FORMAT: u32 = 1;

pub fn offset(offsets: &[u64], partition: usize) -> u64 {
    offsets.get(partition).copied().unwrap_or(0)
}

pub fn has_passed(offsets: &[u64], others: &[u64]) -> bool {
    others.iter().enumerate().all(|(partition, other)| offset(offsets, partition) >= *other)
}

/// Whether the server has the basket with no gap, and knows of its copy. One that is behind on the config may still have
/// an earlier copy, which it is about to delete.
pub fn is_whole(ledger: &BasketLedger, basket: &Basket) -> bool {
    copy_on(basket, &ledger.server).is_some_and(|copy| copy.added_version <= ledger.config_version)
        && ledger.baskets.get(&basket.id).is_some_and(|held| held.gaps.is_empty())
}

/// Whether the server has the basket, with no gap between two offsets.
pub fn is_whole_between(ledger: &BasketLedger, basket: &str, from: &[u64], to: &[u64]) -> bool {
    let overlaps = |gap: &BasketGap| {
        (0..to.len()).any(|at| offset(&gap.from, at).max(offset(from, at)) < offset(&gap.to, at).min(to[at]))
    };
    ledger.baskets.get(basket).is_some_and(|held| !held.gaps.iter().any(overlaps))
}

/// Takes on and gives up baskets as a newer config says, and returns those taken on.
pub fn adopt(ledger: &mut BasketLedger, sharding: &Sharding) -> Vec<String> {
    let mut old = std::mem::take(&mut ledger.baskets);
    let mut taken = Vec::new();
    for period in sharding.open_periods() {
        for basket in period.baskets.iter().filter(|basket| copy_on(basket, &ledger.server).is_some()) {
            let held = old.remove(&basket.id).unwrap_or_else(|| {
                taken.push(basket.id.clone());
                // No record is passed until all its periods are open. So a newer period has no rows below the offsets.
                let has_past = period.opened_version <= ledger.config_version;
                let gaps = has_past.then(|| gap(&[], &ledger.offsets)).flatten().into_iter().collect();
                HeldBasket { rows: 0, taken_version: sharding.version(), gaps }
            });
            ledger.baskets.insert(basket.id.clone(), held);
        }
    }
    ledger.dropping.extend(old.into_keys());
    ledger.config_version = sharding.version();
    taken
}

/// Jumps over records that the stream no longer has. The ledger must have adopted a config that was read after they
/// were trimmed, since that one lists all their periods.
pub fn skip_to(ledger: &mut BasketLedger, sharding: &Sharding, offsets: &[u64]) {
    let to = furthest([&*ledger.offsets, offsets]);
    for period in sharding.open_periods() {
        // Another copy may have skipped the same records, and then could not say that they held none of its rows.
        let from = furthest([&*ledger.offsets, &period.first_offsets]);
        for basket in &period.baskets {
            ledger.baskets.entry(basket.id.clone()).and_modify(|held| held.gaps.extend(gap(&from, &to)));
        }
    }
    ledger.offsets = to;
}

/// The greatest offset of each partition.
pub fn furthest<'a>(all: impl IntoIterator<Item = &'a [u64]>) -> Vec<u64> {
    all.into_iter().fold(Vec::new(), |most, offsets| {
        (0..most.len().max(offsets.len())).map(|at| offset(&most, at).max(offset(offsets, at))).collect()
    })
}

fn gap(from: &[u64], to: &[u64]) -> Option<BasketGap> {
    (!has_passed(from, to)).then(|| BasketGap { from: from.into(), to: to.into(), after: String::new() })
}

/// How far a server's hold on a partition can be moved for it: as far as each of its baskets is durable on another
/// server that keeps it. The config must have been read after the reports.
pub fn spared_offset(sharding: &Sharding, reports: &Reports, server: &str, partition: usize) -> u64 {
    let durable = |other: &str| reports.get(other).filter(|_| other != server)?.durable.as_ref();
    let reach = |ledgers: Vec<&BasketLedger>| {
        ledgers.iter().map(|ledger| offset(&ledger.offsets, partition)).max().unwrap_or(0)
    };
    let of_baskets = sharding
        .baskets()
        .filter(|basket| copy_on(basket, server).is_some())
        .map(|basket| reach(staying(basket).filter_map(durable).filter(|ledger| is_whole(ledger, basket)).collect()));
    // Records that no server has passed may belong to periods that are not open yet.
    of_baskets.fold(reach(reports.keys().filter_map(|other| durable(other)).collect()), u64::min)
}
