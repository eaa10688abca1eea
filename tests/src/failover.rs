//! Measures how long writes stop when the leader dies.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use tallygrid_client::Batch;
use tallygrid_cluster::Cluster;
use tokio::time::sleep;

use crate::replicas;

/// Kills the leader again and again. Returns, shortest first, the times from just before each kill until a client that
/// was connected to it had a new batch committed.
pub async fn failover_times(binary: &Path, nodes: u32, kills: u32) -> Result<Vec<Duration>> {
    let cluster = Cluster::builder(binary).nodes(nodes).grid_only().start().await?;
    let mut batch = Batch::new();
    batch.add("failovers", 1);
    let mut times = Vec::new();
    for _ in 0..kills {
        let client = cluster.client();
        // A node that has only just started or been elected would make the next election unusually quick or slow.
        sleep(Duration::from_millis(fastrand::u64(1000..1500))).await;
        let leader = cluster.leader().await?;
        // The first answer tells the client who leads, and the second comes from there.
        client.commit(batch.clone()).await?;
        client.commit(batch.clone()).await?;
        let started = Instant::now();
        cluster.kill(leader).await?;
        client.commit(batch.clone()).await?;
        times.push(started.elapsed());
        cluster.heal().await?;
        cluster.wait_ready().await?;
        replicas::converge(&cluster).await?;
    }
    times.sort();
    Ok(times)
}
