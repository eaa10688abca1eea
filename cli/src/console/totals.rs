//! One member's totals over time, and those of its largest parts at the next level down.
//!
//! Totals stay exact decimal text. Floating point only ranks the parts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};
use tallygrid_pipeline::metering::{ALL, METER};
use tallygrid_proto::v1::{RollupRequest, Total, Within};

use super::View;
use super::reach::Reach;
use crate::metering::{Metering, next, rpc};

const SHOWN_PERIODS: usize = 36;
const SHOWN_PARTS: usize = 100;
const DEFAULT_WINDOW: &str = "day";

pub async fn survey(reach: Arc<Reach>, view: View) -> Result<Value> {
    let Some((metering, system)) = reach.metering(&view.keyspace).await? else { return Ok(json!({"absent": true})) };
    let View { level, member, window, quantity, back, .. } = view;
    let level = if level.is_empty() { ALL.into() } else { level };
    let window = if window.is_empty() { DEFAULT_WINDOW.into() } else { window };

    let whole =
        RollupRequest { level: level.clone(), member: member.clone(), window: window.clone(), ..Default::default() };
    anyhow::ensure!(level == ALL || !member.is_empty(), "the level `{level}` needs a member");
    let mut series = Vec::new();
    rollup(&metering, whole, |total| series.push(total)).await?;
    let quantities: BTreeSet<String> = series.iter().map(|total| total.quantity.clone()).collect();
    let quantity = quantities.get(&quantity).or(quantities.first()).cloned().unwrap_or_default();
    series.retain(|total| total.quantity == quantity);
    let end = series.len().saturating_sub(usize::from(back) * SHOWN_PERIODS);
    let start = end.saturating_sub(SHOWN_PERIODS);

    let mut parts = Largest::default();
    let finer = finer_level(&system.levels, &level);
    if let (Some(finer), Some(first)) = (finer, series[start..end].first()) {
        let request = RollupRequest {
            level: finer.into(),
            window: window.clone(),
            from: first.period.clone(),
            to: series.get(end).map(|total| total.period.clone()).unwrap_or_default(),
            within: (level != ALL).then_some(Within { level, member }),
            ..Default::default()
        };
        let add = |total: Total| {
            if total.quantity == quantity {
                parts.add(total);
            }
        };
        rollup(&metering, request, add).await?;
        parts.trim();
    }
    Ok(json!({
        "timezone": system.timezone,
        "windows": system.windows,
        "window": window,
        "quantities": quantities,
        "quantity": quantity,
        "periods": Vec::from_iter(series[start..end].iter().map(|row| json!({"period": row.period, "total": row.total}))),
        "has_earlier": start > 0,
        "part_level": finer,
        "part_count": parts.count,
        "parts": parts.parts,
    }))
}

async fn rollup(metering: &Metering, request: RollupRequest, mut take: impl FnMut(Total)) -> Result<()> {
    let mut pages = metering.call(request, rpc!(rollup)).await?;
    while let Some(page) = next(&mut pages).await? {
        page.totals.into_iter().for_each(&mut take);
    }
    Ok(())
}

/// The dictionary lists its levels finest first.
fn finer_level<'a>(levels: &'a [String], level: &str) -> Option<&'a str> {
    let downwards = [ALL].into_iter().chain(levels.iter().rev().map(String::as_str)).chain([METER]);
    downwards.skip_while(|name| *name != level).nth(1)
}

#[derive(Serialize)]
struct Part {
    member: String,
    sum: f64,
    /// By period.
    totals: BTreeMap<String, String>,
}

/// The members with the largest sums, in bounded memory. Each member's rows come together.
#[derive(Default)]
struct Largest {
    parts: Vec<Part>,
    count: u64,
}

impl Largest {
    fn add(&mut self, Total { member, period, total, .. }: Total) {
        if self.parts.last().is_none_or(|part| part.member != member) {
            if self.parts.len() == 2 * SHOWN_PARTS {
                self.trim();
            }
            self.parts.push(Part { member, sum: 0.0, totals: BTreeMap::new() });
            self.count += 1;
        }
        if let Some(part) = self.parts.last_mut() {
            part.sum += total.parse::<f64>().unwrap_or_default();
            part.totals.insert(period, total);
        }
    }

    fn trim(&mut self) {
        self.parts.sort_by(|a, b| b.sum.abs().total_cmp(&a.sum.abs()));
        self.parts.truncate(SHOWN_PARTS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_parts_are_kept_whole_whatever_their_order() {
        let mut sizes: Vec<usize> = (0..1000).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut sizes);
        let mut largest = Largest::default();
        for (size, period) in sizes.iter().flat_map(|size| [(size, "2024"), (size, "2025")]) {
            let (member, total) = (format!("m{size}"), size.to_string());
            largest.add(Total { member, period: period.into(), total, ..Default::default() });
        }
        largest.trim();
        let sums: Vec<_> = largest.parts.iter().map(|part| part.sum as usize).collect();
        assert_eq!(sums, Vec::from_iter((0..1000).rev().take(SHOWN_PARTS).map(|size| 2 * size)));
        assert_eq!(largest.count, 1000);
    }
}
