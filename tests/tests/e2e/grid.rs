//! The grid's promises, each through one known failure. The chaos suite searches for unknown ones.

use std::time::Duration;

use futures::future::try_join_all;
use tallygrid_client::{Batch, Client, Error, KeyRange};
use tallygrid_cluster::{SEQUENCER, leader_of};
use tallygrid_proto::transport::{self, Channel};
use tallygrid_proto::v1::grid_service_client::GridServiceClient;
use tallygrid_proto::v1::{CommitRequest, Increment, OpenSessionRequest, Put, ReadRequest};
use tallygrid_tests::replicas;
use tokio_util::sync::CancellationToken;
use tonic::Code;

use crate::harness::*;

const ACCOUNTS: usize = 16;

pub async fn grid(nodes: u32) -> Result<Cluster> {
    cluster(nodes).grid_only().config("checkpoint_bytes = 4096").start().await
}

pub fn stub(cluster: &Cluster, node: u32) -> GridServiceClient<Channel> {
    GridServiceClient::new(transport::channel(cluster.address(node)).unwrap())
}

fn after(node: u32) -> u32 {
    node % 3 + 1
}

async fn add_one(client: &Client, key: &str) -> Result<u64> {
    let mut batch = Batch::new();
    batch.add(key, 1).put(&format!("{key}/padding"), [0; 500]);
    Ok(client.commit(batch).await?)
}

/// The first request of a new session.
pub async fn increment(client: &Client, key: &str, delta: i64) -> Result<CommitRequest> {
    let open = |channel| async { GridServiceClient::new(channel).open_session(OpenSessionRequest {}).await };
    let (session, increments) = (client.call(open).await?.session, vec![Increment { key: key.into(), delta }]);
    Ok(CommitRequest { session, sequence: 1, increments, ..CommitRequest::default() })
}

pub async fn count(client: &Client, key: &str) -> Result<i128> {
    Ok(client.read(&[], &[key]).await?.counters[0].unwrap_or(0))
}

/// Moves amounts between accounts on all shards, and sums them, while `faults` runs.
async fn transfer_through(cluster: &Cluster, faults: impl Future<Output = Result<()>>) -> Result<()> {
    let (client, done) = (cluster.client(), CancellationToken::new());
    let accounts: Vec<String> = (0..ACCOUNTS).map(|number| format!("account/{number}")).collect();
    let transfer = async |seed| {
        let (mut random, mut moved) = (fastrand::Rng::with_seed(seed), [0; ACCOUNTS]);
        while !done.is_cancelled() {
            let (from, to, amount) = (random.usize(..ACCOUNTS), random.usize(..ACCOUNTS), random.i64(1..1000));
            let mut batch = Batch::new();
            batch.add(&accounts[from], -amount).add(&accounts[to], amount);
            client.commit(batch).await?;
            moved[from] -= i128::from(amount);
            moved[to] += i128::from(amount);
            let balances = client.read(&[], &accounts).await?.counters;
            assert_eq!(balances.iter().flatten().sum::<i128>(), 0, "{balances:?}");
        }
        anyhow::Ok(moved)
    };
    let (moved, ()) = tokio::try_join!(try_join_all((0..8).map(transfer)), async {
        let _done = done.drop_guard_ref();
        faults.await
    })?;
    let expected: Vec<i128> = (0..ACCOUNTS).map(|account| moved.iter().map(|moved| moved[account]).sum()).collect();
    let balances = client.read(&[], &accounts).await?.counters;
    assert_eq!(balances.into_iter().map(Option::unwrap_or_default).collect::<Vec<_>>(), expected);
    assert!(expected.iter().any(|balance| *balance != 0));
    replicas::converge(cluster).await
}

/// Kills these nodes, waits until the rest have committed and read something, and brings them back.
async fn go_without(cluster: &Cluster, nodes: &[u32]) -> Result<()> {
    try_join_all(nodes.iter().map(|node| cluster.kill(*node))).await?;
    add_one(&cluster.client(), "progress").await?;
    count(&cluster.client(), "progress").await?;
    cluster.heal().await?;
    cluster.wait_ready().await
}

#[tokio::test]
async fn transfers_always_sum_to_zero_while_leaders_are_killed() -> Result<()> {
    let cluster = grid(3).await?;
    transfer_through(&cluster, async {
        for group in [SEQUENCER, "shard-0", SEQUENCER, "shard-5"] {
            let leader = leader_of(&cluster.statuses(false).await, group);
            go_without(&cluster, &[leader.unwrap_or(1)]).await?;
        }
        Ok(())
    })
    .await
}

#[tokio::test]
async fn callers_of_one_client_each_read_their_own_writes_beside_bad_reads_and_a_failover() -> Result<()> {
    let cluster = grid(3).await?;
    let (client, done) = (cluster.client(), CancellationToken::new());
    let write_and_read = async |caller: usize| {
        let (key, mut turn) = (format!("caller/{caller}"), 0);
        while !done.is_cancelled() {
            turn += 1;
            let (value, mut batch) = (format!("{caller} {turn}"), Batch::new());
            batch.add(&key, caller as i64).put(&key, &value);
            let version = client.commit(batch).await?;
            let (values, counters) = (caller % 3, caller % 4);
            let snapshot = client.read(&vec![&key; values], &vec![&key; counters]).await?;
            assert_eq!(snapshot.values, vec![Some(value.into()); values]);
            assert_eq!(snapshot.counters, vec![Some(turn * caller as i128); counters]);
            assert!(snapshot.version >= version);
            if caller == turn as usize % 64 {
                std::assert_matches!(client.get("").await, Err(Error::Refused(_)));
            }
        }
        anyhow::Ok(())
    };
    tokio::try_join!(try_join_all((0..48).map(write_and_read)), async {
        let _done = done.drop_guard_ref();
        go_without(&cluster, &[cluster.leader().await?]).await
    })?;
    assert!(count(&client, "caller/1").await? > 1);
    Ok(())
}

#[tokio::test]
async fn five_nodes_hold_three_replicas_of_each_shard_and_outlive_their_leader() -> Result<()> {
    let cluster = grid(5).await?;
    for replica in cluster.statuses(false).await.iter().flat_map(|status| &status.replicas) {
        assert_eq!(
            replica.voters.len(),
            if [SEQUENCER, "catalog"].contains(&&*replica.group) { 5 } else { 3 },
            "{}",
            replica.group
        );
    }
    transfer_through(&cluster, async {
        go_without(&cluster, &[cluster.leader().await?]).await?;
        go_without(&cluster, &[cluster.leader().await?]).await
    })
    .await
}

#[tokio::test]
async fn a_shard_without_a_quorum_turns_writes_away_once_its_outbox_is_full_and_loses_none() -> Result<()> {
    let cluster = cluster(5).grid_only().start().await?;
    let (client, statuses) = (cluster.client(), cluster.statuses(false).await);
    let shard = statuses.iter().flat_map(|status| &status.replicas).find(|replica| replica.group == "shard-0").unwrap();
    try_join_all(shard.voters[..2].iter().map(|node| cluster.kill(*node))).await?;

    let put = |number| Put { key: format!("large/{number}"), value: vec![0; 64 << 10].into() };
    let mut request = CommitRequest { puts: (0..64).map(put).collect(), ..increment(&client, "accepted", 1).await? };
    eventually("the outbox is full", async || match stub(&cluster, shard.voters[2]).commit(request.clone()).await {
        Ok(_) => {
            request.sequence += 1;
            false
        }
        Err(status) => status.code() == Code::ResourceExhausted,
    })
    .await;

    cluster.heal().await?;
    client.call(|channel| async { GridServiceClient::new(channel).commit(request.clone()).await }).await?;
    assert_eq!(count(&client, "accepted").await?, request.sequence.into());
    replicas::converge(&cluster).await
}

#[tokio::test]
async fn everything_comes_back_from_disk_after_all_nodes_are_killed() -> Result<()> {
    let cluster = grid(3).await?;
    let (client, range) = (cluster.client(), KeyRange::prefix("key/"));
    let partition = client.partition("events", 1);
    for number in 0..100u8 {
        add_one(&client, &format!("key/{}", number % 40)).await?;
        partition.append(vec![vec![number; 100].into()]).await?;
    }
    let before = (client.list_values(&range).await?.1, client.list_counters(&range).await?.1);
    assert_eq!(before.1.iter().map(|(_, total)| total).sum::<i128>(), 100);

    try_join_all(cluster.nodes().into_iter().map(|node| cluster.kill(node))).await?;
    cluster.heal().await?;

    assert_eq!((client.list_values(&range).await?.1, client.list_counters(&range).await?.1), before);
    assert_eq!(partition.describe().await?.end_offset, 100);
    assert_eq!(partition.fetch(0, 1 << 20, Duration::ZERO).await?.records[0], vec![0; 100]);
    Ok(())
}

#[tokio::test]
async fn a_node_behind_the_purged_log_catches_up_with_no_further_write() -> Result<()> {
    let cluster = grid(3).await?;
    let (client, laggard) = (cluster.client(), after(cluster.leader().await?));
    let had = cluster.status(laggard, false).await?;
    cluster.kill(laggard).await?;
    let mut written = 0;
    eventually("the log is purged", async || {
        written += try_join_all((0..50).map(|_| add_one(&client, "hot"))).await.unwrap().len() as i128;
        replicas::has_purged_past(&cluster, &had, SEQUENCER).await
    })
    .await;

    cluster.restart(laggard).await?;
    replicas::converge(&cluster).await?;

    // With another node gone, nothing commits unless the laggard takes part.
    cluster.kill(after(laggard)).await?;
    add_one(&client, "hot").await?;
    assert_eq!(count(&client, "hot").await?, written + 1);
    Ok(())
}

#[tokio::test]
async fn a_batch_whose_reply_was_lost_counts_once_after_failover_and_restart() -> Result<()> {
    let cluster = grid(3).await?;
    let (client, leader) = (cluster.client(), cluster.leader().await?);
    let request = increment(&client, "once", 5).await?;

    cluster.inject(Fault::DropReplies { node: leader, share: 1.0 }).await?;
    eventually("the batch commits unheard", async || {
        assert_eq!(stub(&cluster, leader).commit(request.clone()).await.unwrap_err().code(), Code::Unavailable);
        count(&client, "once").await.unwrap() != 0
    })
    .await;

    let commit = |channel| async { GridServiceClient::new(channel).commit(request.clone()).await };
    cluster.kill(leader).await?;
    let version = client.call(commit).await?.version;
    try_join_all(cluster.nodes().into_iter().map(|node| cluster.kill(node))).await?;
    cluster.heal().await?;
    assert_eq!(client.call(commit).await?.version, version);
    assert_eq!(count(&client, "once").await?, 5);
    Ok(())
}

#[tokio::test]
async fn a_watch_and_a_stream_have_no_gap_or_repeat_as_each_node_dies() -> Result<()> {
    let cluster = grid(3).await?;
    let (writer, reader) = (cluster.client(), cluster.client());
    let (producer, consumer) = (writer.partition("events", 0), reader.partition("events", 0));
    let mut watch = reader.watch("watched", None).await?;
    for number in 0..30u8 {
        if number % 10 == 5 {
            cluster.heal().await?;
            cluster.kill(u32::from(number) / 10 + 1).await?;
        }
        let version = add_one(&writer, "watched").await?;
        add_one(&writer, "other").await?;
        let batch = watch.next().await?;
        assert_eq!((batch.version, batch.puts.len(), batch.increments.len()), (version, 1, 1));

        assert_eq!(producer.append(vec![vec![number].into()]).await?, u64::from(number));
        assert_eq!(consumer.fetch(number.into(), 1024, Duration::ZERO).await?.records, [vec![number]]);
    }
    Ok(())
}

#[tokio::test]
async fn a_leader_that_is_cut_off_serves_no_stale_read() -> Result<()> {
    let cluster = grid(3).await?;
    let leader = cluster.leader().await?;
    cluster.inject(Fault::Partition(vec![vec![leader]])).await?;
    add_one(&Client::new([cluster.address(after(leader))])?, "fresh").await?;

    let read = ReadRequest { counters: vec!["fresh".into()], ..ReadRequest::default() };
    assert_eq!(stub(&cluster, leader).read(read).await.unwrap_err().code(), Code::Unavailable);
    assert!(!cluster.status(leader, false).await?.ready);

    cluster.heal().await?;
    assert_eq!(count(&Client::new([cluster.address(leader)])?, "fresh").await?, 1);
    Ok(())
}

#[tokio::test]
async fn a_wiped_node_stops_and_names_the_remedy_which_works() -> Result<()> {
    let cluster = grid(3).await?;
    let client = cluster.client();
    add_one(&client, "kept").await?;
    replicas::converge(&cluster).await?;
    cluster.kill(1).await?;
    std::fs::remove_dir_all(cluster.data_folder(1))?;
    // It may stop before or after this returns.
    let _ = cluster.restart(1).await;
    eventually("the wiped node stops", async || !cluster.is_running(1)).await;
    assert!(cluster.ensure_running(1).unwrap_err().to_string().contains("--replace"));

    cluster.replace(1).await?;
    cluster.wait_ready().await?;
    cluster.kill(2).await?;
    add_one(&client, "kept").await?;
    assert_eq!(count(&client, "kept").await?, 2);
    Ok(())
}

/// Comparing replicas is worth only as much as their digests.
#[tokio::test]
async fn shards_at_one_version_have_the_same_digest_only_if_they_hold_the_same() -> Result<()> {
    let digest = async |(key, value, delta): (&str, &str, i64)| {
        let cluster = cluster(1).grid_only().config("shards = 1\npartitions = 1").start().await?;
        let (client, mut batch) = (cluster.client(), Batch::new());
        batch.put(key, value).add("n", delta);
        client.commit(batch).await?;
        count(&client, "n").await?;
        let replicas = cluster.status(1, true).await?.replicas;
        anyhow::Ok(replicas.iter().find(|replica| replica.group == "shard-0").unwrap().digest)
    };
    let contents = [("ab", "c", 1), ("ab", "c", 1), ("ax", "c", 1), ("ab", "x", 1), ("a", "bc", 1), ("ab", "c", -1)];
    let digests = try_join_all(contents.map(digest)).await?;
    assert_eq!(digests[0], digests[1]);
    assert!(!digests[2..].contains(&digests[0]), "{digests:?}");
    Ok(())
}
