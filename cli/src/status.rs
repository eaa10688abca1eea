//! `tallygrid status`.

use anyhow::bail;
use tallygrid_cluster::Readiness;
use tallygrid_pipeline::runtime::Restore;

use crate::Global;

pub async fn run(global: &Global) -> anyhow::Result<()> {
    let ask = |channel| async { Readiness::ask(channel).await.map(tonic::Response::new) };
    let Readiness { grid, obstacle } = global.client()?.call(ask).await?;
    if let Some(obstacle) = obstacle {
        bail!("not ready: {obstacle}");
    }
    // A node without a pipeline does not know of restores.
    if grid.is_some() && Restore::is_under_way(&global.client()?).await? {
        bail!("not ready: {}", Restore::UNDER_WAY);
    }
    let mut rows = global.rows(&["state", "nodes", "shards", "partitions"]);
    rows.write([
        "ready".into(),
        grid.as_ref().map(|grid| grid.members.len()).into(),
        grid.as_ref().map(|grid| grid.shards).into(),
        grid.as_ref().map(|grid| grid.partitions).into(),
    ])?;
    rows.finish()
}
