//! Backups of running systems, restored into others.

mod faults;
mod keys;
mod pipelines;

use std::ops::Range;
use std::process::Stdio;

use tallygrid_client::KeyRange;
use tokio_util::bytes::Bytes;

use crate::harness::*;

const PARTITIONS: u32 = 2;
const METERS: u64 = 40;
/// 2024-12-30T00:00Z, so that a few days of readings fall in two periods of baskets.
const FIRST_HOUR: u64 = 1_735_516_800;
const HEADER: &str = "meter,time,value\n";

fn system(nodes: u32, config: &str) -> Builder {
    cluster(nodes).config(format!("partitions = {PARTITIONS}\n{config}"))
}

fn path(cluster: &Cluster, name: &str) -> String {
    cluster.folder().join(name).display().to_string()
}

async fn back_up(cluster: &Cluster) -> Result<String> {
    let path = path(cluster, "backup");
    cluster.run(&["backup", &path]).await.map(|_| path)
}

async fn assert_refused(cluster: &Cluster, args: &[&str], cause: &str) {
    let refusal = cluster.run(args).await.expect_err(cause).to_string();
    assert!(refusal.contains(cause), "{refusal}");
}

/// Meter `m` uses `m + 1` an hour.
fn readings(meters: Range<u64>, hours: Range<u64>) -> String {
    let row = |meter: u64, hour: u64| format!("m{meter},{},{}\n", FIRST_HOUR + hour * 3600, hour * (meter + 1));
    hours.flat_map(|hour| meters.clone().map(move |meter| row(meter, hour))).collect()
}

async fn ingest(cluster: &Cluster, rows: &str) -> Result<()> {
    let path = path(cluster, "readings.csv");
    std::fs::write(&path, format!("{HEADER}{rows}"))?;
    cluster.run(&["ingest", &path, "--wait"]).await.map(drop)
}

/// Puts even meters in one district and odd ones in another, and loads the hours before `hours`. The stream is then
/// made to drop those, so that only the baskets have them.
async fn load_into_baskets(cluster: &Cluster, hours: u64) -> Result<()> {
    let meters: String = (0..METERS).map(|meter| format!("m{meter},d{}\n", meter % 2)).collect();
    std::fs::write(path(cluster, "meters.csv"), format!("meter,district\n{meters}"))?;
    cluster.run(&["meters", "import", &path(cluster, "meters.csv")]).await?;
    ingest(cluster, &readings(0..METERS, 0..hours)).await?;
    for partition in (0..PARTITIONS).map(|number| cluster.client().partition("readings", number)) {
        // Analysis lets go after 8 MiB. These records become dead letters.
        let ballast = || partition.append(vec![Bytes::from(vec![0xff; 5 << 20])]);
        let end = ballast().await?;
        ballast().await?;
        eventually("the stream is trimmed", async || {
            partition.describe().await.is_ok_and(|now| now.start_offset >= end)
        })
        .await;
    }
    Ok(())
}

/// Checks that the totals match the baskets, and are those of every meter's readings up to a midnight.
async fn assert_totals(cluster: &Cluster, days: u64) -> Result<()> {
    cluster.run(&["verify"]).await?;
    let daily =
        |district: u64| (0..METERS).filter(|meter| meter % 2 == district).map(|meter| 24 * (meter + 1)).sum::<u64>();
    let expected = (0..2).flat_map(|district| (0..days).map(move |_| format!("d{district} {}", daily(district))));
    let totals = table(cluster, "rollup district day").await?;
    assert_eq!(Vec::from_iter(totals.iter().map(|row| format!("{} {}", row[0], row[2]))), Vec::from_iter(expected));
    Ok(())
}
