//! `tallygrid status`.

use anyhow::bail;
use tallygrid_cluster::Readiness;

use crate::Global;

pub async fn run(global: &Global) -> anyhow::Result<()> {
    let ask = |channel| async { Readiness::ask(channel).await.map(tonic::Response::new) };
    let Readiness { grid, obstacle } = global.client()?.call(ask).await?;
    if let Some(obstacle) = obstacle {
        bail!("not ready: {obstacle}");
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
