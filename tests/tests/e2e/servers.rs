//! Starting and stopping servers, and the `cluster` command.

use std::net::TcpListener;
use std::panic::AssertUnwindSafe;
use std::process::{Output, Stdio};

use futures::FutureExt;
use serde_json::Value;
use tallygrid_client::Batch;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;

use crate::harness::*;

async fn tallygrid(args: &[&str]) -> Result<Output> {
    Ok(Command::new(binary()).args(args).kill_on_drop(true).output().await?)
}

fn complaint(output: &Output) -> String {
    assert!(!output.status.success());
    String::from_utf8_lossy(&output.stderr).into()
}

#[tokio::test]
async fn a_server_stops_cleanly_on_ctrl_c_and_sigterm_and_when_its_starter_is_gone() -> Result<()> {
    for signal in [Some("-INT"), Some("-TERM"), None] {
        let folder = tempfile::tempdir()?;
        let mut server = Command::new(binary());
        server
            .args(["up", "--listen", "127.0.0.1:0", "--log-format", "json", "--stop-with-stdin"])
            .current_dir(&folder);
        let mut server = server.stdin(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut log = BufReader::new(server.stderr.take().unwrap()).lines();
        let address = loop {
            let line: Value = serde_json::from_str(&log.next_line().await?.expect("it logs its address"))?;
            if line["fields"]["message"] == "listening" {
                break line["fields"]["address"].as_str().unwrap().to_owned();
            }
        };
        eventually("it is ready", async || tallygrid(&["status", "--addr", &address]).await.unwrap().status.success())
            .await;

        let stdin = server.stdin.take();
        match signal {
            Some(signal) => drop(
                Command::new("sh").args(["-c", &format!("kill {signal} {}", server.id().unwrap())]).status().await?,
            ),
            None => drop(stdin),
        }
        let mut last_words = String::new();
        log.into_inner().read_to_string(&mut last_words).await?;
        let status = server.wait().await?;
        assert!(status.success(), "{signal:?}: {status}: {last_words}");
    }
    Ok(())
}

#[tokio::test]
async fn openraft_logs_only_if_the_filter_names_it() -> Result<()> {
    for (filter, is_heard) in [("info", false), ("warn,openraft=info", true)] {
        let cluster = cluster(1).grid_only().args(["--log", filter]).start().await?;
        let log = std::fs::read_to_string(cluster.log(1))?;
        assert_eq!(log.contains("openraft"), is_heard, "{filter}: {log}");
    }
    Ok(())
}

#[tokio::test]
async fn a_local_cluster_leaves_the_stores_in_the_environment_alone() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut bench = Command::new(binary());
    for variable in ["TALLYGRID_STORE", "TALLYGRID_TWEET_STORE"] {
        bench.env(variable, format!("rocksdb:{}", folder.path().join(variable).display()));
    }
    let output = bench.args(["tweets", "bench", "--tweets", "50"]).kill_on_drop(true).output().await?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(std::fs::read_dir(&folder)?.count(), 0);
    Ok(())
}

#[tokio::test]
async fn a_server_that_cannot_start_says_why() -> Result<()> {
    let (folder, taken) = (tempfile::tempdir()?, TcpListener::bind("127.0.0.1:0")?);
    let (data, address) = (folder.path().to_str().unwrap(), &taken.local_addr()?.to_string());
    let said = complaint(&tallygrid(&["up", "--data", data, "--listen", address]).await?);
    assert!(said.contains(&format!("cannot listen on {address}")), "{said}");

    let error = cluster(3).config("shard = 4").start().await.err().expect("the key is misspelt");
    assert!(error.to_string().contains("unknown field `shard`"), "{error}");
    Ok(())
}

#[tokio::test]
async fn with_no_server_a_client_names_the_command_that_starts_one() -> Result<()> {
    let cluster = cluster(1).grid_only().start().await?;
    cluster.down().await?;
    let output = cluster.command(&["status"]).output().await?;
    assert_eq!(output.status.code(), Some(4));
    assert!(complaint(&output).contains("tallygrid up"));
    Ok(())
}

#[tokio::test]
async fn a_panic_leaves_nothing_running_even_if_paused() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let cluster = cluster(3).grid_only().folder(folder.path()).start().await?;
    cluster.pause(2).await?;
    let test = AssertUnwindSafe(async move { panic!("{} nodes are running", cluster.size()) });
    assert!(test.catch_unwind().await.is_err());
    let left = Cluster::attach(&folder)?;
    assert!(
        left.nodes().into_iter().all(|node| !left.is_running(node) && TcpListener::bind(left.address(node)).is_ok())
    );
    Ok(())
}

#[tokio::test]
async fn cutting_clients_off_breaks_their_open_streams_and_spares_the_node() -> Result<()> {
    let cluster = cluster(3).grid_only().start().await?;
    let leader = cluster.leader().await?;
    let patience = std::time::Duration::from_secs(3);
    let confined = tallygrid_client::Client::with_patience([cluster.address(leader)], patience)?;
    let mut batch = Batch::new();
    batch.add("n", 1);
    confined.commit(batch.clone()).await?;

    cluster.inject(Fault::CutClients(leader)).await?;
    assert!(confined.commit(batch.clone()).await.unwrap_err().is_unknown());
    cluster.client().commit(batch).await?;
    assert_eq!(cluster.client().read(&[], &["n"]).await?.counters, [Some(2)]);
    Ok(())
}

#[tokio::test]
async fn the_cluster_command_starts_breaks_heals_and_stops_a_cluster() -> Result<()> {
    // This one only lends its folder and ports, and cleans up if the test fails.
    let owner = cluster(3).grid_only().start().await?;
    owner.down().await?;
    let run = async |line: &str| {
        let args = ["cluster", "--format", "json", "--data", owner.folder().to_str().unwrap()];
        owner.run(&args.into_iter().chain(line.split(' ')).collect::<Vec<_>>()).await
    };
    let column = async |name: &str| -> Vec<String> {
        let rows: Vec<Value> = serde_json::from_str(&run("status").await.unwrap()).unwrap();
        rows.iter().map(|row| row[name].as_str().unwrap().into()).collect()
    };

    run("up --grid-only").await?;
    assert_eq!(column("address").await, owner.addresses());
    assert!(run("up").await.unwrap_err().to_string().contains("already up"));
    assert!(run("kill 4").await.unwrap_err().to_string().contains("no node 4"));

    run("kill 1").await?;
    run("pause 2").await?;
    assert_eq!(column("state").await, ["down", "paused", "not ready"]);
    run("resume 2").await?;
    run("partition 1/2,3").await?;
    run("restart 1").await?;
    run("slow 3 --by 5ms").await?;
    assert_eq!(column("faults").await[2], "partition 1/2,3; slow 3 --by 5ms");
    eventually("only the majority is ready", async || column("state").await == ["not ready", "ready", "ready"]).await;

    run("kill leader").await?;
    run("heal").await?;
    assert_eq!(column("faults").await, ["", "", ""]);
    run("chaos --duration 1ms --seed 3").await?;
    eventually("one node leads", async || column("leads").await.join(" ").matches("sequencer").count() == 1).await;

    run("pause 3").await?;
    run("down").await?;
    assert_eq!(column("state").await, ["down"; 3]);
    Ok(())
}
