//! The figures of every stage in every process. The page works out rates from one answer to the next.

use std::sync::Arc;

use anyhow::Result;
use futures::future::join_all;
use jiff::Timestamp;
use serde_json::{Value, json};
use tallygrid_pipeline::runtime::stage_json;
use tallygrid_proto::v1::GetStatsRequest;
use tallygrid_proto::v1::stage_service_client::StageServiceClient;

use super::View;
use super::reach::{Reach, promptly};

const RECENT_CRASHES: GetStatsRequest = GetStatsRequest { window_seconds: 60 };

pub async fn survey(reach: Arc<Reach>, view: View) -> Result<Value> {
    let addresses = reach.processes(&view.keyspace).await?;
    Ok(json!({"processes": join_all(addresses.iter().map(|address| process(&reach, address, &view.keyspace))).await}))
}

async fn process(reach: &Reach, address: &str, keyspace: &str) -> Value {
    let get_stats = |channel| async { StageServiceClient::new(channel).get_stats(RECENT_CRASHES).await };
    match promptly(async { reach.client(address, keyspace)?.call(get_stats).await }).await {
        Ok(stats) => json!({
            "address": address,
            "time_ms": Timestamp::now().as_millisecond(),
            "stages": Vec::from_iter(stats.stages.iter().map(stage_json)),
        }),
        Err(error) => json!({"address": address, "error": error.to_string()}),
    }
}
