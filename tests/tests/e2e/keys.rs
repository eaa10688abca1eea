//! Conditions, returned totals and expiry, through a bare stub, the Rust client and the command line.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use tallygrid_client::{Batch, Client, Error, Expiry, KeyRange, Stored};
use tallygrid_proto::v1::condition::Test;
use tallygrid_proto::v1::grid_service_client::GridServiceClient;
use tallygrid_proto::v1::{CommitRequest, Condition, Kind, OpenSessionRequest, Reason, ScanRequest};
use tallygrid_proto::{EncodedBatch, transport};
use tallygrid_tests::replicas;

use crate::grid::{count, grid, increment, stub};
use crate::harness::*;

const HOUR: Duration = Duration::from_hours(1);

async fn commit(client: &Client, build: impl FnOnce(&mut Batch) -> &mut Batch) -> Result<u64, Error> {
    let mut batch = Batch::new();
    build(&mut batch);
    client.commit(batch).await
}

#[tokio::test]
async fn a_scan_straight_after_increments_has_them_in_order_across_pages_and_within_its_limit() -> Result<()> {
    let cluster = grid(3).await?;
    let (client, mut random, mut model) = (cluster.client(), fastrand::Rng::with_seed(1), BTreeMap::new());
    // The first round fills more than a page of each shard.
    for (round, size) in [15_000].into_iter().chain([60; 20]).enumerate() {
        let mut batch = Batch::new();
        for _ in 0..size {
            let (key, delta) = (format!("n/{}", random.u32(..30_000)), [0, -1, i64::MAX][random.usize(..3)]);
            batch.add(&key, delta);
            *model.entry(key).or_insert(0) += i128::from(delta);
        }
        batch.add("a", 1).add("n/last", 1).add("z", 1);
        *model.entry("n/last".into()).or_insert(0) += 1;
        let version = client.commit(batch).await?;
        let (start, limit) = (["", "n/2"][round % 2], [0, 0, 700][round % 3]);
        let range = KeyRange { start: start.into(), limit, ..KeyRange::prefix("n/") };
        let mut expected = Vec::from_iter(model.range(range.start.clone()..).map(|(key, total)| (key.clone(), *total)));
        expected.truncate(if limit == 0 { usize::MAX } else { limit as usize });
        assert!(client.list_counters(&range).await? == (version, expected), "round {round}");
    }
    commit(&client, |batch| batch.put("both/v", "1")).await?;
    for total in 1..=20 {
        commit(&client, |batch| batch.add("both/a", 1)).await?;
        let both = ScanRequest { kind: Kind::Both.into(), prefix: "both/".into(), ..ScanRequest::default() };
        let page = stub(&cluster, 1).scan(both).await?.into_inner().message().await?.unwrap();
        assert_eq!((page.values.len(), page.counters.len(), &page.counters[0].total), (1, 1, &total.to_string()));
    }
    Ok(())
}

#[tokio::test]
async fn a_scan_straight_after_puts_has_the_latest_of_each_before_the_counters_of_the_same_names() -> Result<()> {
    let cluster = grid(3).await?;
    let (client, mut random) = (cluster.client(), fastrand::Rng::with_seed(2));
    let (mut values, mut counters) = (BTreeMap::new(), BTreeMap::new());
    // The first round fills more than a page of each shard.
    for (round, size) in [15_000].into_iter().chain([60; 20]).enumerate() {
        let mut batch = Batch::new();
        for turn in 0..size {
            let key = format!("n/{}", random.u32(..[30_000, 40][turn % 2]));
            let value = format!("n/{round}/{turn}");
            batch.put(&key, &value).add(&key, 1);
            values.insert(key.clone(), Stored::Value(value.into()));
            *counters.entry(key).or_insert(0) += 1;
        }
        client.commit(batch).await?;
        let limit = [0, 700, values.len() + 700][round % 3];
        let totals = counters.iter().map(|(key, total)| (key.clone(), Stored::Counter(*total)));
        let expected = values.clone().into_iter().chain(totals).take(if limit == 0 { usize::MAX } else { limit });
        let range = KeyRange { limit: limit as u64, ..KeyRange::prefix("n/") };
        let (mut scan, mut found) = (client.scan_kind(Kind::Both, &range).await?, Vec::new());
        while let Some(page) = scan.next_page().await? {
            found.extend(page);
        }
        assert!(expected.eq(found), "round {round}");
    }
    Ok(())
}

#[tokio::test]
async fn rivals_for_one_counter_each_get_their_own_total_and_never_oversell() -> Result<()> {
    let cluster = grid(3).await?;
    commit(&cluster.client(), |batch| batch.add("stock", 150)).await?;
    let buy = async |client: Client| {
        let mut left = Vec::new();
        loop {
            let mut batch = Batch::new();
            batch.if_at_least("stock", 1).add("stock", -1).add("sold", 1);
            match client.commit_returning(batch, &["stock", "sold"]).await {
                Ok((version, totals)) => left.push((version, totals.unwrap())),
                Err(Error::ConditionFailed(_)) => return Ok(left),
                Err(error) => return Err(error),
            }
        }
    };
    let fail_over = async {
        let client = cluster.client();
        eventually("some are sold", async || count(&client, "sold").await.unwrap() > 0).await;
        cluster.kill(cluster.leader().await?).await
    };
    let (sales, killed) = tokio::join!(try_join_all((0..12).map(|_| buy(cluster.client()))), fail_over);
    killed?;
    let mut sales = sales?.concat();
    sales.sort();
    let totals: Vec<_> = sales.into_iter().map(|(_, totals)| totals).collect();
    assert_eq!(totals, (1..=150).map(|sold| vec![150 - sold, sold]).collect::<Vec<_>>());
    Ok(())
}

#[tokio::test]
async fn a_conditional_batch_that_is_sent_again_gets_its_first_answer_after_a_restart() -> Result<()> {
    let cluster = grid(3).await?;
    let client = cluster.client();
    let conditions = vec![Condition { key: "n".into(), test: Some(Test::CounterExists(false)) }];
    let first = CommitRequest { conditions, return_counters: vec!["n".into()], ..increment(&client, "n", 5).await? };
    let second = CommitRequest { sequence: 2, ..first.clone() };
    let send = async |request: &CommitRequest| {
        client.call(|channel| async { GridServiceClient::new(channel).commit(request.clone()).await }).await
    };
    let answer = send(&first).await?;
    assert_eq!(answer.totals, ["5"]);
    assert_eq!(send(&second).await.unwrap_err().reason(), Reason::ConditionFailed);

    // The second would now commit and the first fail, or return another total, if either were run again.
    commit(&client, |batch| batch.add("n", 1)).await?;
    try_join_all(cluster.nodes().into_iter().map(|node| cluster.kill(node))).await?;
    cluster.heal().await?;
    assert_eq!(send(&first).await?, answer);
    commit(&client, |batch| batch.delete_counter("n")).await?;
    eventually("each node repeats the refusal", async || {
        let mut stubs: Vec<_> = cluster.nodes().into_iter().map(|node| stub(&cluster, node)).collect();
        let answers = join_all(stubs.iter_mut().map(|stub| stub.commit(second.clone()))).await;
        answers.into_iter().all(|answer| Reason::of(&answer.unwrap_err()) == Reason::ConditionFailed)
    })
    .await;
    assert_eq!(client.read(&[], &["n"]).await?.counters, [None]);
    Ok(())
}

#[tokio::test]
async fn deadlines_outlive_every_node_and_a_watch_sees_the_keys_go() -> Result<()> {
    let cluster = grid(3).await?;
    let client = cluster.client();
    let version = commit(&client, |batch| {
        for key in ["soon", "later", "cleared"] {
            batch.put(key, "x").expire(key, Expiry::After(HOUR));
        }
        batch.add("n", 1).expire_counter("n", Expiry::AtUnixMs(1 << 60)).expire("absent", Expiry::After(HOUR))
    })
    .await?;
    let mut watch = client.watch("", Some(version - 1)).await?;
    let deadline = watch.next().await?.expiries[0].at_unix_ms;
    commit(&client, |batch| batch.put("cleared", "y").put("absent", "y").add("n", 1)).await?;
    let soon = Expiry::After(Duration::from_secs(1));
    commit(&client, |batch| batch.expire("soon", soon).add("busy", 1).expire_counter("busy", soon)).await?;

    try_join_all(cluster.nodes().into_iter().map(|node| cluster.kill(node))).await?;
    cluster.heal().await?;
    let mut expired = Vec::new();
    while expired.len() < 2 {
        // Increments leave a deadline as it is, and do not put the deletion off.
        let version = commit(&client, |batch| batch.add("busy", 1)).await?;
        loop {
            let batch = watch.next().await?;
            expired.extend([batch.deletes, batch.counter_deletes].concat().into_iter().map(|key| (key, batch.expired)));
            if batch.version == version {
                break;
            }
        }
    }
    expired.sort();
    assert_eq!(expired, [("busy".into(), true), ("soon".into(), true)]);

    let rows = client.scan_values(&KeyRange::default()).await?.next_page_with_deadlines().await?.unwrap();
    let deadlines: Vec<_> = rows.iter().map(|(key, _, deadline)| (key.as_str(), *deadline)).collect();
    assert_eq!(deadlines, [("absent", None), ("cleared", None), ("later", Some(deadline))]);
    let found = client.read(&[], &["n", "busy"]).await?;
    assert_eq!((found.counters[0], found.counter_deadlines), (Some(2), vec![Some(1 << 60), None]));
    replicas::converge(&cluster).await
}

#[tokio::test]
async fn the_command_line_reaches_conditions_totals_deadlines_and_ranges() -> Result<()> {
    let cluster = grid(1).await?;
    let kv = async |words: &str| answer(&cluster, &format!("kv {words}")).await;
    let refusal = async |words: &str| format!("{:#}", kv(words).await.unwrap_err());

    kv("put cart/17 apples --if-absent cart/17 --expire 2999-01-01T00:00Z").await?;
    assert_eq!(kv("add stock=5 --totals --if-counter-absent stock").await?, "key,value\nstock,5\n");
    assert_eq!(kv("get cart/17 --long").await?, "key,value,expires,version\ncart/17,apples,2999-01-01T00:00:00Z,2\n");
    let order = "batch --if-equals cart/17 apples --if-at-least stock=3 --if-unchanged cart/17=2 --put order/17 paid \
                 --put order/18 --open --delete cart/17 --add stock=-3 --total stock --window stock=7d";
    assert_eq!(kv(order).await?, "key,value\nstock,2\n");
    assert!(refusal(order).await.contains("guard 0 has changed: read it again (0 is on `cart/17`)"));
    assert!(refusal("delete order/17 --if-present order/17 --if-at-most stock=1").await.contains("condition 1 does"));
    assert!(refusal("batch --if-absent x").await.contains("changes nothing"));

    assert_eq!(kv("scan --from cart --to order/18").await?, "key,value\norder/17,paid\n");
    assert_eq!(kv("scan order/ --limit 1").await?, "key,value\norder/17,paid\n");
    assert!(kv("count stock --long").await?.contains("Z,3\n"));
    kv("batch --expire-counter stock=never --expire order/17=0s --expire order/18=0s").await?;
    eventually("the orders expire", async || kv("scan").await.unwrap() == "key,value\n").await;
    assert!(kv("scan --counters --long").await?.contains("stock,2,,"));
    Ok(())
}

#[tokio::test]
async fn a_batch_with_a_field_from_a_later_release_is_refused_and_not_applied_without_it() -> Result<()> {
    let cluster = cluster(1).grid_only().start().await?;
    let channel = transport::channel(cluster.address(1))?;
    let session =
        GridServiceClient::new(channel.clone()).open_session(OpenSessionRequest {}).await?.into_inner().session;
    let mut batch = Batch::new();
    batch.add("sold", 1);
    let field_100_is_1 = vec![0xa0, 0x06, 0x01];
    let request = tonic::Request::new(EncodedBatch([batch.into_request(session, 1), field_100_is_1].concat().into()));

    let mut stub = tonic::client::Grpc::new(channel);
    stub.ready().await?;
    let codec = tonic_prost::ProstCodec::<EncodedBatch, ()>::default();
    let answer = stub.unary(request, "/tallygrid.v1.GridService/Commit".parse()?, codec).await;
    assert_eq!(answer.unwrap_err().code(), tonic::Code::InvalidArgument);
    assert_eq!(cluster.client().read(&[], &["sold"]).await?.counters, [None]);
    Ok(())
}
