//! Past each limit a caller is refused with a reason, nothing is lost, and the node goes on.

use futures::future::{join_all, try_join_all};
use futures::{StreamExt, stream};
use prost::Message;
use tallygrid_client::{Batch, Client, Error, KeyRange};
use tallygrid_proto::EncodedBatches;
use tallygrid_proto::limits::{MESSAGE_BATCHES, REQUEST_BYTES, VALUE_BYTES};
use tallygrid_proto::transport::{self, is_transient};
use tallygrid_proto::v1::grid_service_client::GridServiceClient;
use tallygrid_proto::v1::{CommitRequest, Kind, Put, ReadRequest, Reason, ScanRequest, WatchRequest};
use tallygrid_tests::replicas;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::{Service, http};

use crate::grid::{count, increment, stub};
use crate::harness::*;

async fn put(client: &Client, key: &str, bytes: usize) -> Result<u64, Error> {
    let mut batch = Batch::new();
    batch.put(key, vec![1; bytes]);
    client.commit(batch).await
}

/// Repeats a call until it has an answer that is not about a busy machine.
async fn settled<T>(mut call: impl AsyncFnMut() -> Result<T, Status>) -> Result<T, Reason> {
    loop {
        match call().await {
            Err(status) if is_transient(&status) && Reason::of(&status) == Reason::Unspecified => {}
            answer => return answer.map_err(|status| Reason::of(&status)),
        }
    }
}

#[tokio::test]
async fn one_full_node_stops_growth_but_not_reads_or_deletes() -> Result<()> {
    // Only node 3 starts again under the small limit, and the others must refuse all the same.
    let cluster = cluster(3).grid_only().start().await?;
    std::fs::write(cluster.folder().join("config.toml"), "memory_bytes = 500_000")?;
    cluster.kill(3).await?;
    cluster.heal().await?;
    let (client, mut stored) = (cluster.client(), Vec::new());
    eventually("the grid is full", async || {
        let key = format!("key/{:05}", stored.len());
        match put(&client, &key, 50_000).await {
            Ok(_) => stored.push(key),
            Err(Error::Full(_)) => return true,
            Err(error) => panic!("{error}"),
        }
        false
    })
    .await;
    assert!(stored.len() >= 8);
    let refused = increment(&client, "n", 1).await?;
    let send = async |node| settled(async || stub(&cluster, node).commit(refused.clone()).await).await.map(drop);
    assert_eq!(join_all([1, 2, 3].map(send)).await, [Err(Reason::MemoryFull); 3]);

    let (_, rows) = client.list_values(&KeyRange::default()).await?;
    assert!(rows.iter().map(|(key, _)| key).eq(&stored));
    let mut batch = Batch::new();
    stored[1..].iter().for_each(|key| _ = batch.delete(key));
    client.commit(batch).await?;
    eventually("writes are taken again", async || put(&client, "after", 10).await.is_ok()).await;
    // A refusal is final, so that no late copy of the request can make it untrue.
    assert_eq!(send(1).await, Err(Reason::MemoryFull));
    replicas::converge(&cluster).await
}

#[tokio::test]
async fn a_flood_that_cannot_be_served_is_refused_and_applies_once_when_sent_again() -> Result<()> {
    let cluster = cluster(3).grid_only().start().await?;
    let client = cluster.client();
    let puts = vec![Put { key: "large".into(), value: vec![0; VALUE_BYTES].into() }];
    let request = CommitRequest { puts, ..increment(&client, "n", 1).await? };
    let requests: Vec<_> = (1..=80).map(|sequence| CommitRequest { sequence, ..request.clone() }).collect();

    // Without a quorum nothing leaves the queue, which has room for 31 of these.
    try_join_all([2, 3].map(|node| cluster.kill(node))).await?;
    eventually("some are refused", async || {
        let send = async |request: &CommitRequest| stub(&cluster, 1).commit(request.clone()).await.unwrap_err();
        let failures = join_all(requests.iter().map(send)).await;
        assert!(failures.iter().all(is_transient));
        failures.iter().any(|status| Reason::of(status) == Reason::Overloaded)
    })
    .await;

    cluster.heal().await?;
    let commit = async |request: &CommitRequest| {
        client.call(|channel| async { GridServiceClient::new(channel).commit(request.clone()).await }).await
    };
    for some in requests.chunks(8) {
        try_join_all(some.iter().map(commit)).await?;
    }
    assert_eq!(count(&client, "n").await?, 80);
    Ok(())
}

#[tokio::test]
async fn stalled_watchers_and_scans_harm_no_one_and_are_counted() -> Result<()> {
    let cluster = cluster(1).grid_only().start().await?;
    let (client, grid) = (cluster.client(), stub(&cluster, 1));
    let open = async |prefix: &str| {
        let request = WatchRequest { prefix: prefix.into(), after_version: None };
        settled(async || grid.clone().watch(request.clone()).await).await
    };
    let (mut stalled, mut keen) = (open("").await.unwrap().into_inner(), client.watch("", None).await?);
    // More than the commit log and the connection's buffers hold together.
    for number in 0..60 {
        let version = put(&client, &format!("key/{}", number % 30), VALUE_BYTES).await?;
        assert_eq!(keen.next().await?.version, version);
    }
    let mut versions = Vec::new();
    let ending = loop {
        match stalled.message().await {
            Ok(response) => versions.extend(response.unwrap().batches.iter().map(|batch| batch.version)),
            Err(status) => break Reason::of(&status),
        }
    };
    assert_eq!((ending, versions.len() < 30), (Reason::VersionTooOld, true));
    assert!(versions.iter().copied().eq(1..=versions.len() as u64));

    let mut watches = try_join_all((1..1024).map(|_| open("none"))).await.unwrap();
    assert_eq!(open("none").await.err(), Some(Reason::TooManyWatches));
    let scan = ScanRequest { kind: Kind::Value.into(), ..ScanRequest::default() };
    let _unread = settled(async || grid.clone().scan(scan.clone()).await).await.unwrap();
    assert_eq!(put(&client, "key/0", 1).await?, keen.next().await?.version);
    watches.pop();
    eventually("a watch's slot is free again", async || open("none").await.is_ok()).await;
    Ok(())
}

#[tokio::test]
async fn answers_that_nobody_takes_are_bounded_and_keep_no_small_read_out() -> Result<()> {
    let cluster = cluster(1).grid_only().start().await?;
    let (client, mut channel) = (cluster.client(), transport::channel(cluster.address(1))?);
    put(&client, "k", VALUE_BYTES).await?;
    let large = ReadRequest { values: vec!["k".into(); 40], counters: Vec::new() };
    // A stub would read the answer, so these calls are framed by hand.
    let framed = String::from_utf8([vec![0; 4], large.encode_length_delimited_to_vec()].concat())?;
    let mut unread = Vec::new();
    while unread.len() < 6 {
        let request = http::Request::post("/tallygrid.v1.GridService/Read").header("content-type", "application/grpc");
        std::future::poll_fn(|context| channel.poll_ready(context)).await.unwrap();
        let response = channel.call(request.body(Body::new(framed.clone()))?).await.unwrap();
        unread.extend((!response.headers().contains_key("grpc-status")).then_some(response));
    }
    let grid = stub(&cluster, 1).max_decoding_message_size(usize::MAX);
    let read = async || settled(async || grid.clone().read(large.clone()).await).await.map(drop);
    eventually("there is no room for a seventh", async || read().await == Err(Reason::TooManyReads)).await;
    assert_eq!(count(&client, "n").await?, 0);
    unread.pop();
    eventually("there is room again", async || read().await.is_ok()).await;
    Ok(())
}

#[tokio::test]
async fn requests_and_answers_that_are_too_large_are_refused_by_name() -> Result<()> {
    let cluster = cluster(1).grid_only().start().await?;
    let (client, grid) = (cluster.client(), stub(&cluster, 1));
    assert_eq!(put(&client, "", 1).await.unwrap_err().reason(), Reason::BadKey);
    assert_eq!(put(&client, "k", VALUE_BYTES + 1).await.unwrap_err().reason(), Reason::ValueTooLarge);
    put(&client, "k", VALUE_BYTES).await?;
    assert_eq!(client.read(&["k"; 65], &[]).await.unwrap_err().reason(), Reason::AnswerTooLarge);
    let mut batch = Batch::new();
    (0..65).for_each(|_| _ = batch.if_exists("k", true));
    assert_eq!(client.commit(batch).await.unwrap_err().reason(), Reason::AnswerTooLarge);

    let huge = ReadRequest { values: vec!["k".repeat(REQUEST_BYTES)], counters: Vec::new() };
    assert_eq!(settled(async || grid.clone().read(huge.clone()).await).await.err(), Some(Reason::RequestTooLarge));
    let messages = [1, MESSAGE_BATCHES + 1].map(|count| EncodedBatches { batches: vec![Default::default(); count] });
    let answers: Vec<_> = grid.clone().commit_stream(stream::iter(messages)).await?.into_inner().collect().await;
    let [Ok(first), Err(second)] = &answers[..] else { panic!("{answers:?}") };
    assert_eq!((&*first.outcomes[0].reason, Reason::of(second)), ("ID_MISSING", Reason::RequestTooLarge));
    assert_eq!(client.get("k").await?.1.unwrap().len(), VALUE_BYTES);
    Ok(())
}

#[tokio::test]
async fn an_open_loop_beyond_any_machine_commits_exactly_what_it_was_told() -> Result<()> {
    let cluster = cluster(1).grid_only().start().await?;
    let bench = "--format json bench batch --per-second 100000000 --clients 2 --seconds 1";
    // It holds the counters against the answers itself.
    let report = cluster.run(&bench.split(' ').collect::<Vec<_>>()).await?;
    let [report] = serde_json::from_str::<[serde_json::Value; 1]>(&report)?;
    assert!(report["unsent"].as_u64() > report["committed"].as_u64(), "{report}");
    Ok(())
}
