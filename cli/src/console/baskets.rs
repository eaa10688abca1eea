//! Baskets by server.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use tallygrid_proto::v1::DescribeShardingRequest;
use tallygrid_proto::v1::sharding_service_client::ShardingServiceClient;

use super::View;
use super::reach::Reach;
use crate::baskets::show::{CopyView, views};

pub async fn survey(reach: Arc<Reach>, view: View) -> Result<Value> {
    let describe =
        |channel| async { ShardingServiceClient::new(channel).describe_sharding(DescribeShardingRequest {}).await };
    let Some((_, sharding)) = reach.first_to_answer(&view.keyspace, describe).await? else {
        return Ok(json!({"servers": []}));
    };
    let copies = views(&sharding);
    let basket = |copy: &CopyView| json!({"id": copy.basket.id, "state": copy.state, "rows": copy.held.map_or(0, |held| held.rows)});
    let servers = sharding.config.iter().flat_map(|config| &config.servers).map(|(name, server)| {
        let report = sharding.servers.get(name);
        json!({
            "name": name,
            "store": server.store,
            "group": server.group,
            "drained": server.drained,
            "away": report.filter(|report| report.ledger.is_none()).map(|report| &report.away),
            "free_bytes": report.and_then(|report| report.free_bytes),
            "baskets": Vec::from_iter(copies.iter().filter(|view| view.copy.server == *name).map(basket)),
        })
    });
    Ok(json!({"servers": Vec::from_iter(servers)}))
}
