//! `tallygrid status`.

use anyhow::ensure;

use crate::Global;
use crate::output::Cell;

pub async fn run(global: &Global) -> anyhow::Result<()> {
    let status = global.client()?.status().await?;
    ensure!(status.ready, "not ready: {}", status.reason);
    let mut rows = global.rows(&["state", "nodes", "shards", "partitions"]);
    rows.write(["ready".into(), status.members.len().into(), status.shards.into(), Cell::from(status.partitions)])?;
    rows.finish()
}
