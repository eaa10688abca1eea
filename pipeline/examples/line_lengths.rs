//! A whole pipeline: counts the records of the stream `lines` by their length, exactly once. Run any number of copies,
//! each with a name of its own: `cargo run --example line_lengths -- NAME`.

use anyhow::Result;
use tallygrid_client::{Batch, Client};
use tallygrid_pipeline::runtime::{Runtime, Stage};
use tokio_util::sync::CancellationToken;

#[tokio::main]
async fn main() -> Result<()> {
    let name = std::env::args().nth(1).unwrap_or("first".into());
    let grid = Client::new([std::env::var("TALLYGRID_ADDR").unwrap_or("127.0.0.1:7400".into())])?;
    let runtime = Runtime::new(&name, grid.clone(), CancellationToken::new());
    let stage = runtime.stage("line-lengths");
    stage.clone().own_partitions(move |partition| count(stage.clone(), grid.clone(), partition));
    tokio::signal::ctrl_c().await?;
    runtime.stop_token().cancel();
    runtime.stopped().await;
    Ok(())
}

/// Starts again from the top after any error, and in another process after this one's death.
pub async fn count(stage: Stage, grid: Client, partition: u32) -> Result<()> {
    let offset_key = format!("lines/offset/{partition}");
    let (mut version, offset) = grid.get(&offset_key).await?;
    let offset = offset.map_or(Ok(0), |bytes| serde_json::from_slice(&bytes))?;
    let mut pull = stage.pull("lines", partition, offset);
    loop {
        let run = pull.next(64 << 10).await?;
        // The guard makes it exactly once: of two processes that read this run, only one can commit it.
        let mut batch = Batch::new();
        batch.guard(&offset_key, version).put(&offset_key, run.end().to_string());
        for line in &run.records {
            batch.add(&format!("lines/length/{}", line.len()), 1);
        }
        version = stage.measure(run.records.len(), grid.commit(batch)).await?;
        pull.partition().hold(stage.name(), run.end()).await?;
    }
}
