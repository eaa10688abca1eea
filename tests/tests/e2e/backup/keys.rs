//! Backups of a grid without pipelines.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use futures::future::try_join_all;
use tallygrid_client::{Batch, Client, Expiry};
use tokio::io::{AsyncReadExt, copy};
use tokio::net::{TcpListener, TcpStream};

use super::*;

const WRITERS: u64 = 8;
const BALLAST_KEYS: usize = 12;
/// In the year 2096.
const FAR_OFF_MS: u64 = 4_000_000_000_000;

/// A way to a node that breaks each connection after a third of the ballast. Returns its address, and counts the breaks.
async fn unreliable_way(node: &str, breaks: Arc<AtomicU32>) -> Result<String> {
    let (listener, node, limit) =
        (TcpListener::bind("127.0.0.1:0").await?, node.to_owned(), (BALLAST_KEYS as u64 / 3) << 20);
    let address = listener.local_addr()?.to_string();
    tokio::spawn(async move {
        while let (Ok((caller, _)), Ok(node)) = (listener.accept().await, TcpStream::connect(&node).await) {
            let ((mut calls, mut to_caller), (answers, mut to_node)) = (caller.into_split(), node.into_split());
            let (mut answers, breaks) = (answers.take(limit), breaks.clone());
            tokio::spawn(async move {
                tokio::select! {
                    _ = copy(&mut calls, &mut to_node) => {}
                    _ = copy(&mut answers, &mut to_caller) => {}
                }
                breaks.fetch_add((answers.limit() == 0).into(), Relaxed);
            });
        }
    });
    Ok(address)
}

/// Each step appends a record, and then moves 1 between two counters and notes its number in a value.
async fn write_for_ever(grid: &Client, writer: u64) -> Result<String> {
    let stream = grid.partition(&format!("log-{writer}"), 1);
    for step in 1_u64.. {
        stream.append(vec![step.to_string().into()]).await?;
        let mut batch = Batch::new();
        batch.add(&format!("a/{writer}"), -1).add(&format!("z/{writer}"), 1);
        batch.delete(&format!("a/{writer}/{}", step - 1)).put(&format!("a/{writer}/{step}"), "");
        batch.put(&format!("z/{writer}"), step.to_string());
        batch.expire(&format!("z/{writer}"), Expiry::AtUnixMs(FAR_OFF_MS + step));
        batch.expire_counter(&format!("z/{writer}"), Expiry::AtUnixMs(FAR_OFF_MS - step));
        grid.commit(batch).await?;
        stream.hold("reader", step - 1).await?;
    }
    unreachable!()
}

#[tokio::test]
async fn keys_that_change_during_a_scan_are_restored_at_one_version() -> Result<()> {
    restores_at_one_version(false).await
}

#[tokio::test]
async fn keys_that_change_during_a_scan_that_keeps_breaking_are_restored_at_one_version() -> Result<()> {
    restores_at_one_version(true).await
}

async fn restores_at_one_version(breaking: bool) -> Result<()> {
    let source = system(1, "shards = 4").grid_only().start().await?;
    let grid = source.client();
    for number in 0..BALLAST_KEYS {
        let mut batch = Batch::new();
        batch.put(&format!("m/{number}"), vec![number as u8; 1 << 20]);
        batch.add("m/large", i64::MAX).add("m/small", i64::MIN).add("m/zero", 0);
        grid.commit(batch).await?;
    }
    let (backup, breaks) = (path(&source, "backup"), Arc::new(AtomicU32::new(0)));
    let way =
        if breaking { unreliable_way(source.address(1), breaks.clone()).await? } else { source.address(1).into() };
    let backing_up = async {
        let have_begun = async || {
            grid.streams().await.is_ok_and(|streams| {
                streams.iter().filter(|(.., extent)| extent.start_offset > 0).count() == WRITERS as usize
            })
        };
        eventually("every writer has begun", have_begun).await;
        source.run(&["backup", &backup, "--addr", &way]).await
    };
    let writing = try_join_all((0..WRITERS).map(|writer| write_for_ever(&grid, writer)));
    tokio::select! { outcome = backing_up => outcome?, Err(error) = writing => return Err(error) };
    assert_eq!(breaks.load(Relaxed) >= 3, breaking);
    assert!(grid.streams().await?.iter().all(|(.., extent)| extent.holds.len() == 1), "the backup has left a hold");

    let target = system(1, "shards = 1").grid_only().start().await?;
    target.run(&["restore", &backup]).await?;
    let (restored, ballast) = (target.client(), KeyRange::prefix("m/"));
    assert!(restored.list_values(&ballast).await?.1 == grid.list_values(&ballast).await?.1);
    let totals = restored.read(&[], &["m/large", "m/small", "m/zero"]).await?.counters;
    assert_eq!(totals, [i64::MAX, i64::MIN, 0].map(|delta| Some(i128::from(delta) * BALLAST_KEYS as i128)));
    for writer in 0..WRITERS {
        let (first, last) = (format!("a/{writer}"), format!("z/{writer}"));
        let snapshot = restored.read(&[&last], &[&first, &last]).await?;
        let step: u64 = str::from_utf8(snapshot.values[0].as_deref().unwrap_or_default())?.parse()?;
        assert_eq!(snapshot.counters, [Some(-i128::from(step)), Some(step.into())]);
        assert_eq!(
            restored.list_values(&KeyRange::prefix(&first)).await?.1,
            [(format!("{first}/{step}"), Bytes::new())]
        );
        let only_last = KeyRange::prefix(&last);
        let value = restored.scan_values(&only_last).await?.next_page_with_deadlines().await?.unwrap_or_default();
        let counter = restored.scan_counters(&only_last).await?.next_page_with_deadlines().await?.unwrap_or_default();
        assert_eq!((value[0].2, counter[0].2), (Some(FAR_OFF_MS + step), Some(FAR_OFF_MS - step)));

        let stream = restored.partition(&format!("log-{writer}"), 1);
        let extent = stream.describe().await?;
        assert!(extent.holds["reader"] < step && step <= extent.end_offset, "step {step} is outside {extent:?}");
        assert_eq!(stream.fetch(step - 1, 1, Default::default()).await?.records, [step.to_string()]);
        assert_eq!(stream.append(vec!["next".into()]).await?, extent.end_offset);
    }
    Ok(())
}

#[tokio::test]
async fn every_keyspace_is_backed_up_and_created_again_unless_one_is_named() -> Result<()> {
    let source = system(1, "").grid_only().start().await?;
    source.client().create_keyspace("shop", Some(1), Some(3)).await?;
    for keyspace in ["default", "shop"] {
        source.run(&["kv", "put", "name", keyspace, "--keyspace", keyspace]).await?;
    }
    source.run(&["streams", "append", "orders", "first", "--partition", "2", "--keyspace", "shop"]).await?;
    let backup = back_up(&source).await?;
    let only = table(&source, &format!("backup {} --keyspace shop", path(&source, "shop"))).await?;
    assert_eq!(only, [["shop", "3", "1", "1", "0", "0"]]);

    let target = system(1, "").grid_only().start().await?;
    target.run(&["restore", &backup, "--keyspace", "shop"]).await?;
    assert_eq!(table(&target, "streams read orders --partition 2 --keyspace shop").await?, [["0", "first"]]);
    assert_eq!(table(&target, "kv get name").await?, [["name", ""]]);
    target.run(&["restore", &backup]).await?;
    for keyspace in ["default", "shop"] {
        assert_eq!(table(&target, &format!("kv get name --keyspace {keyspace}")).await?, [["name", keyspace]]);
    }
    Ok(())
}
