//! Data in every format that a release has written still opens, whole. `tests/formats/make` wrote the archives.

use std::fs;
use std::process::Command;

use tallygrid_client::KeyRange;
use tempfile::TempDir;

use crate::harness::*;

const CONFIG: &str = include_str!("../../../docs/example/config.toml");

/// A folder for a cluster of one node, with the archive's `data` as that node's and its `backup` beside it.
fn unpack(format: u32) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    let (archive, node) =
        (format!("{}/formats/{format}.tar.gz", env!("CARGO_MANIFEST_DIR")), folder.path().join("node-1"));
    fs::create_dir(&node)?;
    assert!(
        Command::new("tar").args(["--extract", "--gzip", "--file", &archive]).current_dir(node).status()?.success()
    );
    Ok(folder)
}

async fn rows(cluster: &Cluster, command: &str) -> Result<String> {
    Ok(lines(cluster, command).await?.join(" "))
}

async fn first_record(cluster: &Cluster, stream: &str, partition: u32) -> Result<Vec<u8>> {
    Ok(cluster.client().partition(stream, partition).fetch(0, 0, Default::default()).await?.records.concat())
}

async fn assert_whole(cluster: &Cluster) -> Result<()> {
    for keyspace in ["default", "north"] {
        let rows = async |command| rows(cluster, &format!("{command} --keyspace {keyspace}")).await;
        assert_eq!(rows("kv get greeting").await?, format!("greeting,hello {keyspace}"));
        assert_eq!(rows("kv count huge small").await?, "huge,360000000000000000000 small,-40");
        let client = cluster.client().in_keyspace(keyspace);
        let lasting = client.scan_values(&KeyRange::prefix("lasting")).await?.next_page_with_deadlines().await?;
        assert_eq!(lasting, Some(vec![("lasting".into(), "yes".into(), Some(32_472_144_000_000))]));
        let events = client.partition("events", 0);
        assert_eq!(events.fetch(1, 0, Default::default()).await?.records, ["second", "third"]);
        assert_eq!(events.describe().await?.holds["reader"], 1);
    }
    eventually("the tweet is listed", async || {
        rows(cluster, "tweets list").await.is_ok_and(|all| all.contains("good news"))
    })
    .await;
    assert_eq!(first_record(cluster, "bulky", 0).await?, [b'0'; 60_000]);
    let totals = "centre,2024-02,2,,0.172 centre,2024-03,25.9,,1.676 harbour,2024-03,66.6,,1";
    assert_eq!(rows(cluster, "rollup district month").await?, totals);
    let readings = rows(cluster, "readings W-201").await?;
    assert!(["310.4", "352.9", "377"].iter().all(|value| readings.contains(value)), "{readings}");
    cluster.run(&["verify"]).await?;
    Ok(())
}

#[tokio::test]
async fn a_data_folder_of_the_first_format_opens() -> Result<()> {
    let folder = unpack(1)?;
    let cluster = cluster(1).folder(folder.path()).config(CONFIG).start().await?;
    assert_eq!(rows(&cluster, "kv count late").await?, "late,1");
    assert_eq!(first_record(&cluster, "late", 1).await?, [b'0'; 60_000]);
    assert_whole(&cluster).await
}

#[tokio::test]
async fn a_backup_of_the_first_format_restores() -> Result<()> {
    let (folder, cluster) = (unpack(1)?, cluster(1).config(CONFIG).start().await?);
    cluster.run(&["restore", &folder.path().join("node-1/backup").to_string_lossy()]).await?;
    assert_whole(&cluster).await
}
