//! The pipelines go on where they were.

use anyhow::Context;
use futures::TryStreamExt;
use tallygrid_client::Client;
use tallygrid_cluster::databases::Database;
use tallygrid_pipeline::tweets::{Remote, made_up};
use tallygrid_proto::v1::{Tweet, TweetUser};
use tokio::io::AsyncWriteExt;
use tokio::time::{Duration, sleep, timeout};

use super::*;

async fn send_tweets(cluster: &Cluster, numbers: Range<u64>) -> Result<u64> {
    Ok(Remote(cluster.client()).send(numbers.flat_map(made_up::messages).map(Into::into).collect()).await?)
}

/// What a node's store holds once it has reached an offset.
async fn tweets(cluster: &Cluster, node: u32, offset: u64) -> Result<(Vec<Tweet>, Vec<TweetUser>)> {
    let store = Remote(Client::new([cluster.address(node)])?);
    timeout(Duration::from_secs(120), store.stored(offset)).await??;
    Ok((store.tweets(0).try_concat().await?, store.users(0).try_concat().await?))
}

/// Leaves tweets that only the stores have.
async fn load_into_tweet_stores(cluster: &Cluster, count: u64) -> Result<()> {
    let (end, stream) = (send_tweets(cluster, 0..count).await?, cluster.client().partition("tweets", 0));
    eventually("the stream is trimmed", async || stream.describe().await.is_ok_and(|now| now.start_offset == end))
        .await;
    Ok(())
}

/// Feeds an hour of readings at a time, from before a backup begins until it has ended, and returns the next hour.
async fn back_up_during_ingest(cluster: &Cluster, mut hour: u64) -> Result<(String, u64)> {
    let mut feed = cluster.command(&["ingest", "-"]).stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
    let mut pipe = feed.stdin.take().context("no pipe")?;
    pipe.write_all(HEADER.as_bytes()).await?;
    let first_fed = hour as usize;
    let backup = async {
        let has_begun = async || table(cluster, "readings m0").await.is_ok_and(|rows| rows.len() > first_fed);
        eventually("the feed has begun", has_begun).await;
        back_up(cluster).await
    };
    let feeding = async {
        loop {
            hour += 1;
            pipe.write_all(readings(0..METERS, hour - 1..hour).as_bytes()).await?;
            sleep(Duration::from_millis(10)).await;
        }
    };
    let backup = tokio::select! { outcome = backup => outcome, outcome = feeding => outcome }?;
    Ok((backup, hour))
}

async fn goes_on_in_another_system(source: Builder, target: Builder, baskets: &str) -> Result<()> {
    let source = source.start().await?;
    table(&source, "baskets set --baskets 3").await?;
    std::fs::write(path(&source, "level.csv"), "meter,district\nm0,d0\n")?;
    source.run(&["meters", "import", &path(&source, "level.csv")]).await?;
    table(&source, baskets).await?;
    load_into_baskets(&source, 60).await?;
    load_into_tweet_stores(&source, 1100).await?;
    source.run(&["pause", "tweet-split"]).await?;
    let tweets_end = send_tweets(&source, 1050..1150).await?;
    let (backup, fed_hours) = back_up_during_ingest(&source, 60).await?;
    source.run(&["resume", "tweet-split"]).await?;
    let expected_tweets = tweets(&source, 1, tweets_end).await?;
    assert_eq!(expected_tweets.0.len(), 1150);
    source.down().await?;

    let target = target.start().await?;
    let held = table(&target, &format!("restore {backup}")).await?;
    assert!(held[0][4].parse::<u64>()? >= 60 * METERS && held[0][5] == "1100", "{held:?}");
    target.run(&["verify"]).await?;
    for node in 1..=target.size() {
        assert!(tweets(&target, node, tweets_end).await? == expected_tweets, "the tweets of node {node} differ");
    }

    // Each meter gets just the readings that it lacks, so a lost one would stay lost.
    let (days, mut rest) = (fed_hours / 24 + 1, String::new());
    let used = table(&target, "rollup meter year").await?;
    for meter in 0..METERS {
        let years = used.iter().filter(|row| row[0] == format!("m{meter}"));
        let last_hour = years.map(|row| row[2].parse::<u64>().unwrap()).sum::<u64>() / (meter + 1);
        assert!((59..fed_hours).contains(&last_hour), "m{meter} is at hour {last_hour} of {fed_hours}");
        rest += &readings(meter..meter + 1, last_hour + 1..days * 24 + 1);
    }
    ingest(&target, &rest).await?;
    assert_totals(&target, days).await?;
    assert_eq!(table(&target, "readings m7").await?.len() as u64, days * 24 + 1);
    assert_eq!(table(&target, "loads").await?.len(), 3);

    // A correction needs the history in the restored baskets. It moves 1 from the second day to the first.
    ingest(&target, &format!("m1,{},{}\n", FIRST_HOUR + 24 * 3600, 24 * 2 + 1)).await?;
    let totals = table(&target, "rollup district day --member d1").await?;
    assert_eq!([&totals[0][2], &totals[1][2], &totals[2][2]], ["10081", "10079", "10080"]);
    Ok(())
}

#[tokio::test]
async fn a_backup_of_three_nodes_during_ingest_goes_on_in_one_with_other_settings() -> Result<()> {
    let source = system(3, "shards = 3\nwindows = ['hour']");
    goes_on_in_another_system(source, system(1, "shards = 1\nwindows = ['6h', '12h']"), "baskets set --hash-by meter")
        .await
}

#[tokio::test]
async fn a_backup_of_one_node_during_ingest_goes_on_in_three_with_more_shards() -> Result<()> {
    goes_on_in_another_system(system(1, "shards = 2"), system(3, "shards = 5"), "baskets set --hash-by district").await
}

#[tokio::test]
async fn a_database_that_is_ahead_of_the_backup_is_refused_and_an_empty_one_is_filled() -> Result<()> {
    let (old, new) = tokio::try_join!(Database::postgres(), Database::postgres())?;
    let source = system(1, "").args(["--store", old.url()]).start().await?;
    load_into_baskets(&source, 25).await?;
    load_into_tweet_stores(&source, 30).await?;
    let backup = back_up(&source).await?;
    ingest(&source, &readings(0..METERS, 25..49)).await?;
    source.down().await?;

    // The process is never ready with the old database, so it is not one of the cluster's.
    let grid = system(1, "").grid_only().start().await?;
    let roles = "service ingest enrichment analysis router writer tweets --listen 127.0.0.1:0 --server-name node-1";
    let (data, config) = (path(&grid, "service"), path(&grid, "service.toml"));
    std::fs::write(&config, "copies = 1")?;
    let options = ["--data", &data, "--config", &config, "--store", old.url()];
    let mut service = grid.command(&Vec::from_iter(roles.split(' ').chain(options))).stderr(Stdio::null()).spawn()?;
    let is_noticed = async || {
        let refusal = grid.run(&["restore", &backup]).await.expect_err("the database is ahead").to_string();
        refusal.contains("is ahead of the streams") && refusal.contains("give an empty store")
    };
    eventually("the restore names the database and the remedy", is_noticed).await;
    service.kill().await?;

    let target = system(1, "").args(["--tweet-store", old.url()]).start().await?;
    assert_refused(&target, &["restore", &backup], "may be ahead of the backup: give an empty database").await;

    let target = system(1, "").args(["--store", new.url()]).start().await?;
    target.run(&["restore", &backup]).await?;
    assert_totals(&target, 1).await?;
    assert_eq!(tweets(&target, 1, 30).await?.0.len(), 30);
    ingest(&target, &readings(0..METERS, 25..49)).await?;
    assert_totals(&target, 2).await
}
