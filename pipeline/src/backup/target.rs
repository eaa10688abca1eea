//! Whether a running keyspace can take a backup. Nothing here changes it.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tallygrid_client::Client;
use tallygrid_proto::keyspace::DEFAULT_KEYSPACE;
use tallygrid_proto::v1::GetStatsRequest;
use tallygrid_proto::v1::backup_key::Content;
use tallygrid_proto::v1::stage_service_client::StageServiceClient;
use tokio::time::Instant;

use super::Contents;
use super::keys::{Scanner, stays_with_system};
use crate::runtime::{self, Backoff};
use crate::{baskets, metering, tweets};

/// How long the pipeline's processes have to finish starting.
const START_PATIENCE: Duration = Duration::from_secs(10);
const STATS_PATIENCE: Duration = Duration::from_secs(1);
const STORING_STAGES: [&str; 2] = [baskets::WRITER_STAGE, tweets::SINK_STAGE];

pub async fn check_partitions(grid: &Client, contents: &Contents) -> Result<()> {
    let (saved, here) = (contents.keyspace.partitions, grid.status().await?.partitions);
    let remedy = match grid.keyspace() {
        DEFAULT_KEYSPACE => format!("start an empty system with `partitions = {saved}` in its config"),
        _ => "drop the keyspace, and the restore creates it".into(),
    };
    ensure!(saved == here, "the backup's streams have {saved} partitions, and these have {here}: {remedy}");
    Ok(())
}

/// A keyspace is empty if it has only what pipelines write when they start.
pub async fn check_empty(grid: &Client, contents: &Contents) -> Result<()> {
    let refusal =
        |found: String| format!("it is not empty: it has {found}. Restore into a system on empty data folders");
    let (mut scanner, mut start) = (Scanner::new(grid), metering::backup::Start::default());
    while let Some(page) = scanner.next_page().await? {
        for row in page.iter().filter(|row| !stays_with_system(row)) {
            let is_from_start = match &row.content {
                Some(Content::Value(_)) if row.key == baskets::backup::CONFIG_KEY => true,
                Some(Content::Value(value)) => start.includes(&row.key, value),
                _ => false,
            };
            ensure!(is_from_start, refusal(format!("the key `{}`", row.key)));
        }
    }
    for (stream, _, extent) in grid.streams().await? {
        ensure!(extent.end_offset == 0, refusal(format!("records in the stream `{stream}`")));
    }
    contents.metering_settings.as_ref().map_or(Ok(()), |saved| start.check_agrees(saved))
}

/// Waits a while for the stores that the backup needs. Unless a restore `has_begun`, they must be empty.
pub async fn check_stores(grid: &Client, contents: &Contents, has_begun: bool) -> Result<()> {
    let check = async || {
        check_none_waits(grid).await?;
        if let Some(sharding) = &contents.sharding {
            baskets::backup::check_room(grid, sharding, contents.has_had_readings).await?;
        }
        tweets::backup::Stores::find(grid, contents.has_tweet_store).await
    };
    let (deadline, mut backoff) = (Instant::now() + START_PATIENCE, Backoff::default());
    let tweet_stores = loop {
        match check().await {
            Err(_) if Instant::now() < deadline => backoff.pause().await,
            outcome => break outcome?,
        }
    };
    if has_begun { Ok(()) } else { tweet_stores.check_empty().await }
}

/// A store that its process refuses never joins the system, so only the process can say why.
async fn check_none_waits(grid: &Client) -> Result<()> {
    for address in runtime::instances(grid).await? {
        let ask = |channel| async { StageServiceClient::new(channel).get_stats(GetStatsRequest::default()).await };
        // The lease may be that of a process that is gone.
        let Ok(stats) = grid.at([&address], STATS_PATIENCE)?.call(ask).await else { continue };
        let mut storing = stats.stages.iter().filter(|stage| STORING_STAGES.contains(&stage.stage.as_str()));
        if let Some(stage) = storing.find(|stage| !stage.waiting.is_empty()) {
            bail!("the process at {address} cannot use its store: {}", stage.waiting);
        }
    }
    Ok(())
}
