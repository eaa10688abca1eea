//! What is usual for a meter.

/// The steps on each side that show what is usual.
pub const NEARBY: usize = 24;
/// Fewer than this show nothing.
const ENOUGH: usize = 3;

/// An amount and the seconds that it took.
pub type Rate = (u64, i64);

/// Whether the rate at `at` is over `factor` times each one nearby but for `peers`, or `None` if there are too few to tell.
pub fn stands_out(rates: &[Rate], at: usize, factor: u32, peers: usize) -> Option<bool> {
    let (amount, seconds) = rates[at];
    let nearby = rates[at.saturating_sub(NEARBY)..at].iter().rev().chain(rates[at + 1..].iter().take(NEARBY));
    let far_above = |&(usual, usual_seconds): &Rate| {
        i128::from(amount) * i128::from(usual_seconds) > i128::from(usual) * i128::from(seconds * i64::from(factor))
    };
    (rates.len() > ENOUGH).then(|| nearby.filter(|rate| !far_above(rate)).nth(peers).is_none())
}
