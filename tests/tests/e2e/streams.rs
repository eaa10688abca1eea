//! The `streams` command.

use std::process::Stdio;

use anyhow::Context;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::harness::*;

async fn streams(cluster: &Cluster, command: &str) -> Result<Vec<String>> {
    lines(cluster, &format!("streams {command}")).await
}

#[tokio::test]
async fn records_are_appended_followed_held_and_trimmed() -> Result<()> {
    let cluster = cluster(1).grid_only().start().await?;
    streams(&cluster, "append orders a b c").await?;
    streams(&cluster, "append orders other --partition 1").await?;
    assert_eq!(streams(&cluster, "read orders").await?, ["0,a", "1,b", "2,c"]);
    assert_eq!(streams(&cluster, "read orders --from 1 --limit 1").await?, ["1,b"]);
    assert_eq!(streams(&cluster, "list").await?, ["orders,0,0,3,195,0", "orders,1,0,1,69,0"]);

    let mut follower = cluster.command(&["streams", "read", "orders", "--from", "3", "--follow", "--format", "csv"]);
    let mut follower = follower.stdout(Stdio::piped()).spawn()?;
    let mut shown = BufReader::new(follower.stdout.take().context("no pipe")?).lines();
    let mut feed =
        cluster.command(&["streams", "append", "orders"]).stdin(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut pipe = feed.stdin.take().context("no pipe")?;
    pipe.write_all(b"d\r\n\xff\nunfinished").await?;
    for line in ["offset,record", "3,d", "4,\\xff"] {
        assert_eq!(shown.next_line().await?.as_deref(), Some(line));
    }
    drop(pipe);
    assert!(feed.wait().await?.success());
    assert_eq!(shown.next_line().await?.as_deref(), Some("5,unfinished"));

    streams(&cluster, "hold orders slow 2").await?;
    streams(&cluster, "hold orders fast 5").await?;
    assert_eq!(streams(&cluster, "describe orders").await?, ["0,2,6,fast,5,1", "0,2,6,slow,2,4", "1,0,1,,,"]);
    streams(&cluster, "release orders slow").await?;
    assert_eq!(streams(&cluster, "read orders").await?, ["5,unfinished"]);

    let mistakes = [
        ("read orders --from 0", "is trimmed"),
        ("release orders slow", "no consumer `slow`"),
        ("describe order", "has had no record"),
        ("append orders x --partition 999", "no partition 999"),
    ];
    for (command, cause) in mistakes {
        let refusal = streams(&cluster, command).await.expect_err(command).to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
    Ok(())
}
