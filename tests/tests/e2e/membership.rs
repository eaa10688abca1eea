//! Growing, shrinking and moving a running cluster, and its keyspaces.

use std::collections::BTreeSet;
use std::process::Stdio;

use futures::future::try_join_all;
use tallygrid_client::{Batch, Client, Error};
use tallygrid_cluster::leader_of;
use tallygrid_proto::v1::MemberState;
use tokio::process::{Child, Command};
use tonic::Code;

use crate::harness::*;

const KEYS: usize = 40;

fn keys() -> Vec<String> {
    (0..KEYS).map(|key| format!("key/{key}")).collect()
}

/// Adds to keys on every shard, and appends a record.
async fn write(client: &Client, delta: i64) -> Result<()> {
    let mut batch = Batch::new();
    keys().iter().for_each(|key| _ = batch.add(key, delta));
    client.commit(batch).await?;
    client.partition("events", 0).append(vec![delta.to_string().into()]).await?;
    Ok(())
}

/// The sum of the deltas written, and how many there were.
async fn written(client: &Client) -> Result<(i128, u64)> {
    let keys = keys();
    let totals = client.read(&[], &keys.iter().map(String::as_str).collect::<Vec<_>>()).await?.counters;
    assert!(totals.iter().all(|total| *total == totals[0]), "{totals:?}");
    Ok((totals[0].unwrap_or(0), client.partition("events", 0).describe().await?.end_offset))
}

async fn members(cluster: &Cluster) -> Result<Vec<u32>> {
    Ok(cluster.client().status().await?.members.iter().map(|member| member.node).collect())
}

/// A node that the local cluster does not manage.
fn node(args: &[&str], data: &std::path::Path) -> Result<Child> {
    node_at("127.0.0.1:0", args, data)
}

fn node_at(address: &str, args: &[&str], data: &std::path::Path) -> Result<Child> {
    let mut command = Command::new(binary());
    command.args(["node", "--listen", address]).args(args).arg("--data").arg(data);
    Ok(command.stderr(Stdio::piped()).kill_on_drop(true).spawn()?)
}

async fn last_words(node: Child) -> Result<String> {
    let output = node.wait_with_output().await?;
    assert!(!output.status.success());
    Ok(String::from_utf8(output.stderr)?)
}

#[tokio::test]
async fn one_node_grows_into_three_which_then_outlive_it() -> Result<()> {
    // Small checkpoints, so that the newcomers need snapshots.
    let cluster = cluster(1).grid_only().config("checkpoint_bytes = 512").start().await?;
    for _ in 0..30 {
        write(&cluster.client(), 1).await?;
    }
    assert_eq!([cluster.add_node().await?, cluster.add_node().await?], [2, 3]);
    cluster.wait_for_moves().await?;
    eventually("leaderships have spread", async || {
        let statuses = cluster.statuses(false).await;
        let leaders: BTreeSet<_> = (0..8).filter_map(|shard| leader_of(&statuses, &format!("shard-{shard}"))).collect();
        leaders.len() == 3
    })
    .await;

    cluster.kill(1).await?;
    write(&cluster.client(), 5).await?;
    assert_eq!(written(&cluster.client()).await?, (35, 31));

    let refusal = cluster.run(&["nodes", "remove", "2"]).await.unwrap_err();
    assert!(refusal.to_string().contains("no quorum while node 1 does not answer"), "{refusal}");
    cluster.expect_to_leave(1, true)?;
    cluster.run(&["nodes", "remove", "1"]).await?;
    assert_eq!(members(&cluster).await?, [2, 3]);

    // It comes back knowing nothing of this, and must leave without harm.
    cluster.restart(1).await?;
    eventually("the removed node has stopped", async || !cluster.is_running(1)).await;
    assert!(last_words(node(&[], &cluster.data_folder(1))?).await?.contains("node 1 was removed from its cluster"));
    assert_eq!(written(&cluster.client()).await?, (35, 31));
    Ok(())
}

#[tokio::test]
async fn a_removal_finishes_by_itself_after_every_node_is_killed() -> Result<()> {
    let cluster = cluster(4).grid_only().start().await?;
    write(&cluster.client(), 7).await?;
    // With one of its destinations frozen it cannot finish before the kill.
    cluster.pause(4).await?;
    let client = Client::new([cluster.address(2)])?;
    cluster.expect_to_leave(1, true)?;
    client.remove_node(1).await?;
    assert_eq!(client.status().await?.members[0].state(), MemberState::Leaving);
    try_join_all(cluster.nodes().into_iter().map(|node| cluster.kill(node))).await?;

    cluster.heal().await?;
    cluster.wait_for_moves().await?;
    assert_eq!(members(&cluster).await?, [2, 3, 4]);
    assert_eq!(written(&cluster.client()).await?, (7, 1));
    Ok(())
}

#[tokio::test]
async fn a_drained_node_holds_nothing_still_serves_and_gets_its_share_back() -> Result<()> {
    let cluster = cluster(4).grid_only().start().await?;
    let through_first = Client::new([cluster.address(1)])?;
    let mut watch = through_first.watch("key/0", None).await?;
    write(&through_first, 1).await?;
    cluster.run(&["nodes", "drain", "1"]).await?;
    eventually("its replicas are gone", async || cluster.status(1, false).await.unwrap().replicas.is_empty()).await;
    write(&through_first, 2).await?;
    assert_eq!(written(&through_first).await?, (3, 2));

    cluster.run(&["nodes", "undrain", "1"]).await?;
    cluster.restart(1).await?;
    write(&through_first, 4).await?;
    assert!(cluster.status(1, false).await?.replicas.len() >= 8);
    assert_eq!(written(&through_first).await?, (7, 3));
    for delta in [1, 2, 4] {
        assert_eq!(watch.next().await?.increments[0].delta, delta);
    }
    Ok(())
}

#[tokio::test]
async fn a_node_is_removed_through_its_own_address_with_its_basket_server() -> Result<()> {
    let cluster = cluster(3).start().await?;
    cluster.expect_to_leave(1, true)?;
    cluster.run(&["nodes", "remove", "1", "--addr", cluster.address(1)]).await?;
    cluster.wait_for_moves().await?;
    let servers = cluster.run(&["baskets", "servers"]).await?;
    assert!(servers.contains("node-2") && !servers.contains("node-1"), "{servers}");

    // Another cluster at an address that the nodes were once given does not stop them.
    let (folder, old_address) = (tempfile::tempdir()?, cluster.node_addresses().next().unwrap());
    let _stranger = node_at(old_address, &[], folder.path())?;
    cluster.down().await?;
    let seeds = ["--join", old_address];
    let _second = node_at(cluster.address(2), &seeds, &cluster.data_folder(2))?;
    let _third = node_at(cluster.address(3), &seeds, &cluster.data_folder(3))?;
    write(&cluster.client(), 1).await
}

#[tokio::test]
async fn nodes_that_trade_addresses_find_each_other() -> Result<()> {
    let cluster = cluster(3).grid_only().start().await?;
    write(&cluster.client(), 9).await?;
    cluster.down().await?;
    let mut addresses = cluster.addresses();
    addresses.rotate_left(1);
    let start = |(number, address): (u32, &String)| {
        node_at(
            address,
            &["--members", &addresses.join(","), "--number", &number.to_string()],
            &cluster.data_folder(number),
        )
    };
    let _nodes = (1..).zip(&addresses).map(start).collect::<Result<Vec<_>>>()?;
    let recorded =
        async || Some(cluster.client().status().await.ok()?.members.into_iter().map(|member| member.address));
    eventually("the catalog has the new addresses", async || {
        recorded().await.is_some_and(|now| now.eq(addresses.clone()))
    })
    .await;
    assert_eq!(written(&cluster.client()).await?, (9, 1));
    Ok(())
}

#[tokio::test]
async fn a_keyspace_begins_without_the_node_that_was_to_lead_it() -> Result<()> {
    let cluster = cluster(3).grid_only().start().await?;
    let client = Client::new([cluster.address(1)])?;
    cluster.kill(2).await?;
    assert_eq!(client.create_keyspace("east", None, None).await?.sequencer_nodes[0], 2);
    write(&client.in_keyspace("east"), 1).await
}

#[tokio::test]
async fn copies_spread_over_zones_and_a_node_of_another_cluster_is_refused() -> Result<()> {
    let (ours, theirs) =
        tokio::try_join!(cluster(3).grid_only().args(["--zone", "north"]).start(), cluster(1).grid_only().start())?;
    let join = ["--join", ours.address(2), "--zone", "south"];
    theirs.kill(1).await?;
    assert!(last_words(node(&join, &theirs.data_folder(1))?).await?.contains("belongs to another cluster"));
    assert_eq!(members(&ours).await?, [1, 2, 3]);

    let folder = tempfile::tempdir()?;
    let mut south = node(&join, folder.path())?;
    let is_in_every_group = async || {
        let status = ours.status(1, false).await.unwrap();
        status.moving_groups == 0 && status.members.get(3).is_some_and(|south| south.replicas == 14 && south.heard)
    };
    eventually("the only node of its zone has a copy of everything", is_in_every_group).await;

    // On another port, and with no word of its cluster.
    let address = async || ours.status(1, false).await.unwrap().members[3].address.clone();
    let before = address().await;
    south.kill().await?;
    let _south = node(&[], folder.path())?;
    eventually("its new address is known", async || address().await != before && is_in_every_group().await).await;
    assert_eq!(ours.status(1, false).await?.members[3].zone, "south");
    Ok(())
}

#[tokio::test]
async fn keyspaces_share_nothing_and_a_dropped_one_stays_gone() -> Result<()> {
    let cluster = cluster(3).grid_only().start().await?;
    let (default, east) = (cluster.client(), Client::new([cluster.address(3)])?.in_keyspace("east"));
    std::assert_matches!(east.get("key").await, Err(Error::Refused(status)) if status.code() == Code::NotFound);
    let first = default.create_keyspace("east", Some(2), Some(1)).await?;
    write(&east, 2).await?;
    write(&default, 3).await?;
    write(&default, 3).await?;
    let statuses = cluster.statuses(false).await;
    assert_ne!(leader_of(&statuses, "east/sequencer"), None);
    assert_ne!(first.sequencer_nodes[0], default.keyspaces().await?[0].sequencer_nodes[0]);

    try_join_all(cluster.nodes().into_iter().map(|node| cluster.restart(node))).await?;
    assert_eq!([written(&east).await?, written(&default).await?], [(2, 1), (6, 2)]);

    // A node that misses the drop must not bring the old keys to the new keyspace.
    cluster.kill(3).await?;
    cluster.run(&["keyspaces", "drop", "east"]).await?;
    cluster.heal().await?;
    cluster.run(&["keyspaces", "create", "east"]).await?;
    default.drop_keyspace(&first).await?;
    assert_eq!([written(&east).await?, written(&default).await?], [(0, 0), (6, 2)]);
    assert!(cluster.run(&["keyspaces", "drop", "default"]).await.is_err());
    Ok(())
}
