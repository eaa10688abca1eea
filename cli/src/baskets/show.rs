//! The sharding config and the servers' reports, as tables.

use anyhow::Result;
use tallygrid_proto::v1::{Basket, BasketCopy, DescribeShardingResponse, HeldBasket, ShardingConfig};

use crate::Global;

/// One copy, as the config and its server see it.
pub struct CopyView<'a> {
    pub basket: &'a Basket,
    pub copy: &'a BasketCopy,
    pub held: Option<&'a HeldBasket>,
    pub state: &'static str,
}

const COMPLETE: &str = "complete";

pub fn views(sharding: &DescribeShardingResponse) -> Vec<CopyView<'_>> {
    let periods = sharding.config.iter().flat_map(|config| &config.periods);
    let mut views = Vec::new();
    for basket in periods.flat_map(|period| &period.baskets) {
        for copy in &basket.copies {
            let report = sharding.servers.get(&copy.server).filter(|report| report.ledger.is_some());
            let held = report.and_then(|report| report.ledger.as_ref()?.baskets.get(&basket.id));
            let durable = report.and_then(|report| report.durable.as_ref()?.baskets.get(&basket.id));
            let is_whole = [held, durable].iter().all(|held| held.is_some_and(|held| held.gaps.is_empty()));
            let state = match report {
                None => "away",
                Some(_) if copy.leaving => "leaving",
                Some(_) if is_whole => COMPLETE,
                Some(_) => "copying",
            };
            views.push(CopyView { basket, copy, held, state });
        }
    }
    views
}

pub fn copies(sharding: &DescribeShardingResponse, global: &Global) -> Result<()> {
    let mut rows = global.rows(&["basket", "server", "state", "rows", "from"]);
    for CopyView { basket, copy, held, state } in views(sharding) {
        let (id, server, from) = (basket.id.as_str(), copy.server.as_str(), copy.from.as_str());
        rows.write([id.into(), server.into(), state.into(), held.map(|held| held.rows).into(), from.into()])?;
    }
    rows.finish()
}

/// What is still under way, if anything.
pub fn progress(sharding: &DescribeShardingResponse) -> Option<String> {
    let views = views(sharding);
    let pending: Vec<_> = views.iter().filter(|view| view.state != COMPLETE).collect();
    let CopyView { basket, copy, state, .. } = pending.first()?;
    let count = |view: &CopyView| view.held.map_or(0, |held| held.rows);
    let fullest = |basket: &Basket| views.iter().filter(|view| view.basket.id == basket.id).map(count).max();
    let to_copy: u64 = pending.iter().map(|view| fullest(view.basket).unwrap_or(0) - count(view)).sum();
    Some(format!("{} copies and {to_copy} rows to go; {} on {}: {state}", pending.len(), basket.id, copy.server))
}

pub fn servers(sharding: &DescribeShardingResponse, global: &Global) -> Result<()> {
    let mut rows = global.rows(&["server", "address", "store", "group", "baskets", "rows", "free_bytes", "state"]);
    let views = views(sharding);
    for (name, server) in sharding.config.iter().flat_map(|config| &config.servers) {
        let report = sharding.servers.get(name).cloned().unwrap_or_default();
        let state = match &report.ledger {
            None => format!("away: {}", report.away),
            Some(_) => if server.drained { "drained" } else { "up" }.into(),
        };
        rows.write([
            name.as_str().into(),
            server.address.as_str().into(),
            server.store.as_str().into(),
            server.group.as_str().into(),
            views.iter().filter(|view| view.copy.server == *name).count().into(),
            report.ledger.map(|ledger| ledger.baskets.values().map(|held| held.rows).sum::<u64>()).into(),
            report.free_bytes.into(),
            state.into(),
        ])?;
    }
    rows.finish()
}

pub fn config(config: &ShardingConfig, global: &Global) -> Result<()> {
    let mut rows = global.rows(&["setting", "value"]);
    rows.write(["version".into(), config.version.into()])?;
    for (setting, value) in tallygrid_pipeline::baskets::settings_in_words(config) {
        rows.write([setting.into(), value.into()])?;
    }
    rows.finish()
}
