//! The tweet pipeline, through the command line, gRPC and HTTP.

mod faults;
mod sample;

use std::ops::Range;
use std::time::Duration;

use anyhow::Context;
use futures::TryStreamExt;
use serde_json::{Value, json};
use tallygrid_client::{Client, KeyRange};
use tallygrid_cluster::databases::Database;
use tallygrid_pipeline::store::PostgresUrl;
use tallygrid_pipeline::tweets::{Location, Remote, made_up};
use tallygrid_proto::v1::{Tweet, TweetUser};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use crate::harness::*;

const FEED: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n";
const LEXICON: &str = "good\t3\nnot good\t-2\n";
/// Tweet 1 comes twice, and so do users 10 and 20.
const EVENTS: &str = r#"event: "message"

data: {"message": {"tweet": {"id": 1, "text": "good", "favorite_count": 1, "user": {"id": 10, "followers_count": 1}}}}

event: "message"

data: {"message": panic}

data: {"id": 3, "text": "=1+1", "user": {"id": 20, "screen_name": "old"}}

data: {"limit": {"track": 7}}

data: {"message": {"tweet": {"id": 9007199254740993, "text": "RT: not good\u0000 'x'", "lang": "en",
data: "created_at": "Sat Jan 23 20:19:00 +0000 2016", "user": {"id": 20, "screen_name": "new", "friends_count": 5},
data: "retweeted_status": {"id": 1, "text": "not…", "extended_tweet": {"full_text": "Not good, but good"},
data: "favorite_count": 3, "retweet_count": 2, "user": {"id": 10, "followers_count": 20, "friends_count": 4, "statuses_count": 8}}}}}

"#;

/// Answers each connection with the next response, in small pieces, and then closes it. Returns the server's URL.
async fn serve(responses: Vec<String>) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/tweets/1", listener.local_addr()?);
    tokio::spawn(async move {
        for response in responses {
            let mut connection = BufReader::new(listener.accept().await?.0);
            while connection.read_line(&mut String::new()).await? > "\r\n".len() {}
            for piece in response.as_bytes().chunks(101) {
                connection.write_all(piece).await?;
            }
        }
        std::future::pending::<Result<()>>().await
    });
    Ok(url)
}

fn document(body: &str) -> String {
    format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

async fn rows(cluster: &Cluster, command: &[&str]) -> Result<Value> {
    Ok(serde_json::from_str(&cluster.run(&[command, &["--format", "json"]].concat()).await?)?)
}

fn column(rows: &Value, name: &str) -> Value {
    rows.as_array().into_iter().flatten().map(|row| row[name].clone()).collect()
}

async fn get(url: String) -> Result<String> {
    url.parse::<Location>()?.open().await?.text(1 << 20).await
}

/// One stage's figures in one process.
async fn figures(cluster: &Cluster, process: u32, stage: &str) -> Result<Value> {
    let all: Value = serde_json::from_str(&get(format!("http://{}/metrics.json", cluster.address(process))).await?)?;
    all["stages"].as_array().into_iter().flatten().find(|row| row["stage"] == stage).cloned().context("no such stage")
}

fn remote(cluster: &Cluster, process: u32) -> Result<Remote> {
    Ok(Remote(Client::new([cluster.address(process)])?))
}

/// Sends made-up tweets, and returns the offset after them.
async fn send(remote: &Remote, numbers: Range<u64>) -> Result<u64> {
    Ok(remote.send(numbers.flat_map(made_up::messages).map(Into::into).collect()).await?)
}

/// All that a store holds once it has reached an offset.
async fn contents(remote: &Remote, offset: u64) -> Result<(Vec<Tweet>, Vec<TweetUser>)> {
    tokio::time::timeout(Duration::from_secs(120), remote.stored(offset)).await??;
    Ok((remote.tweets(0).try_concat().await?, remote.users(0).try_concat().await?))
}

fn assert_first_made_up(tweets: &[Tweet], count: u64) {
    let ids = tweets.iter().map(|tweet| tweet.id as u64 - made_up::FIRST_ID);
    assert!(ids.eq(0..count), "{} tweets are stored, and they are not the {count} accepted", tweets.len());
}

/// The server refuses once, then breaks off in the middle of an event, and then sends everything.
async fn check_a_feed(store: &[&str]) -> Result<()> {
    let broken = format!("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nfff\r\n{}", &EVENTS[..60]);
    let feed = serve(vec!["HTTP/1.1 503 Busy\r\n\r\n".into(), broken, format!("{FEED}{EVENTS}")]).await?;
    let lexicon = serve(vec![document(LEXICON)]).await?;
    let cluster = cluster(1).args([&["--source", &feed, "--lexicon", &lexicon], store].concat()).start().await?;
    remote(&cluster, 1)?.stored(5).await?;

    let tweets = rows(&cluster, &["tweets", "list"]).await?;
    assert_eq!(column(&tweets, "id"), json!(["1", "3", "9007199254740993"]));
    assert_eq!(column(&tweets, "text"), json!(["Not good, but good", "=1+1", "RT: not good\u{fffd} 'x'"]));
    assert_eq!(column(&tweets, "sentiment"), json!([0.25, 0, -0.5]));
    assert_eq!(column(&tweets, "engagement"), json!([0.25, null, null]));
    assert_eq!(column(&tweets, "retweet_of"), json!([null, null, "1"]));
    assert_eq!(column(&tweets, "created_at"), json!([null, null, "2016-01-23T20:19:00Z"]));
    let users = rows(&cluster, &["tweets", "users"]).await?;
    assert_eq!(column(&users, "screen_name"), json!(["", "new"]));
    assert_eq!(column(&users, "engagement"), json!([2, null]));

    assert_eq!(rows(&cluster, &["tweets", "list", "3"]).await?, json!([tweets[1]]));
    assert_eq!(rows(&cluster, &["tweets", "list", "--start", "2", "--limit", "1"]).await?, json!([tweets[1]]));
    assert!(cluster.run(&["tweets", "users", "11"]).await.unwrap_err().to_string().contains("there is no user 11"));

    let letters = rows(&cluster, &["dead-letters"]).await?;
    assert_eq!(column(&letters, "offset"), json!([1, 3]));
    assert_eq!(column(&letters, "cause"), json!(["panicked: the message ordered a crash", "the tweet has no id"]));

    let file = cluster.folder().join("events");
    std::fs::write(&file, EVENTS)?;
    cluster.run(&["tweets", "load", &file.to_string_lossy(), "--wait"]).await?;
    assert_eq!(rows(&cluster, &["tweets", "list"]).await?, tweets);
    assert_eq!(rows(&cluster, &["tweets", "users"]).await?, users);
    cluster.run(&["dead-letters", "--clear"]).await?;
    assert_eq!(rows(&cluster, &["dead-letters"]).await?, json!([]));
    Ok(())
}

#[tokio::test]
async fn a_feed_that_breaks_gives_the_latest_rows_in_the_embedded_store() -> Result<()> {
    check_a_feed(&[]).await
}

#[tokio::test]
async fn a_feed_that_breaks_gives_the_latest_rows_in_postgres() -> Result<()> {
    let database = Database::postgres().await?;
    check_a_feed(&["--tweet-store", database.url()]).await
}

#[tokio::test]
async fn a_pause_outlasts_a_restart_and_the_figures_show_its_backlog() -> Result<()> {
    let cluster = cluster(1).start().await?;
    assert!(cluster.run(&["pause", "tweet"]).await.unwrap_err().to_string().contains("tweet-split"));
    cluster.run(&["pause", "tweet-split"]).await?;
    let end = send(&remote(&cluster, 1)?, 0..1000).await?;
    cluster.kill(1).await?;
    cluster.restart(1).await?;
    cluster.wait_ready().await?;
    let split = async || figures(&cluster, 1, "tweet-split").await;
    eventually("the backlog shows", async || split().await.is_ok_and(|split| split["lag"] == 1001)).await;
    assert_eq!((&split().await?["paused"], &split().await?["messages_in"]), (&json!(1), &json!(0)));

    cluster.run(&["resume", "tweet-split"]).await?;
    assert_first_made_up(&contents(&remote(&cluster, 1)?, end).await?.0, 1000);
    let text = get(format!("http://{}/metrics", cluster.address(1))).await?;
    for line in [
        r#"tallygrid_stage_messages_out_total{stage="tweet-split"} 1000"#,
        r#"tallygrid_stage_crashes_total{stage="tweet-split"} 1"#,
        r#"tallygrid_stage_messages_in_total{stage="tweet-sink"} 1001"#,
        r#"tallygrid_stage_lag{stage="tweet-split"} 0"#,
    ] {
        assert!(text.lines().any(|found| found == line), "{line} is not in\n{text}");
    }
    let stats = rows(&cluster, &["stats", "--window", "1h"]).await?;
    let row = |stage| stats.as_array().into_iter().flatten().find(|row| row["stage"] == stage).context("no such stage");
    assert_eq!(row("tweet-split")?["recent_crashes"], 1);
    assert!(row("tweet-sink")?["batch_p99"].as_u64().is_some_and(|size| (2..=128).contains(&size)));
    Ok(())
}

#[tokio::test]
async fn a_store_that_is_lost_is_rebuilt_from_another() -> Result<()> {
    let cluster = cluster(1).service(["tweets"]).start().await?;
    let (first, second) = (remote(&cluster, 1)?, remote(&cluster, 2)?);
    let lost = second.stored(0).await?.store;
    let end = send(&first, 0..1500).await?;
    let stream = cluster.client().partition("tweets", 0);
    eventually("the stream is trimmed", async || stream.describe().await.is_ok_and(|it| it.start_offset == end)).await;

    cluster.kill(2).await?;
    std::fs::remove_dir_all(cluster.data_folder(2))?;
    cluster.run(&["tweets", "forget", &lost]).await?;
    let end = send(&first, 1500..1600).await?;
    cluster.restart(2).await?;
    cluster.wait_ready().await?;
    let rebuilt = contents(&second, end).await?;
    assert_first_made_up(&rebuilt.0, 1600);
    assert!(rebuilt == contents(&first, end).await?);
    Ok(())
}

#[tokio::test]
async fn a_store_that_is_gone_does_not_fill_the_stream_and_catches_up_when_it_returns() -> Result<()> {
    let cluster = cluster(1).service(["tweets"]).start().await?;
    let (first, second) = (remote(&cluster, 1)?, remote(&cluster, 2)?);
    cluster.kill(2).await?;
    send(&first, 0..100).await?;
    // More than the stream holds.
    for _ in 0..44 {
        first.send(vec![vec![b'x'; 1 << 20].into(); 6]).await?;
    }
    let end = send(&first, 100..200).await?;
    cluster.restart(2).await?;
    cluster.wait_ready().await?;
    assert_first_made_up(&contents(&second, end).await?.0, 200);
    Ok(())
}

#[tokio::test]
async fn a_database_that_comes_back_empty_is_filled_again() -> Result<()> {
    let database = Database::postgres().await?;
    // The second store is away throughout, so the stream keeps every record.
    let cluster = cluster(1).args(["--tweet-store", database.url()]).service(["tweets"]).start().await?;
    cluster.kill(2).await?;
    let (store, stream) = (remote(&cluster, 1)?, cluster.client().partition("tweets", 0));
    let end = send(&store, 0..200).await?;
    let name = store.stored(end).await?.store;
    eventually("the hold moves", async || stream.describe().await.is_ok_and(|it| it.holds[&name] == end)).await;

    let sql = database.url().parse::<PostgresUrl>()?.connect().await?;
    sql.batch_execute("DROP TABLE tweets, users, tweet_store").await?;
    let end = send(&store, 200..300).await?;
    assert_first_made_up(&contents(&store, end).await?.0, 300);
    Ok(())
}

#[tokio::test]
async fn a_restart_reads_a_source_file_again_only_if_it_has_changed() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, EVENTS)?;
    let cluster = cluster(1).args(["--source", &file.path().to_string_lossy()]).start().await?;
    let (grid, marks) = (cluster.client(), KeyRange::prefix("tweets/read/"));
    eventually("the file is read", async || grid.list_values(&marks).await.is_ok_and(|it| it.1.len() == 1)).await;
    cluster.kill(1).await?;
    cluster.restart(1).await?;
    let log = || std::fs::read_to_string(cluster.log(1)).unwrap_or_default();
    eventually("the file is skipped", async || log().contains("has been read before")).await;
    assert_eq!(grid.partition("tweets", 0).describe().await?.end_offset, 5);

    cluster.kill(1).await?;
    std::fs::write(&file, r#"{"id": 3, "text": "newer", "user": {"id": 20}}"#)?;
    cluster.restart(1).await?;
    cluster.wait_ready().await?;
    assert_eq!(contents(&remote(&cluster, 1)?, 6).await?.0[1].text, "newer");
    Ok(())
}
