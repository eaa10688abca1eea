//! Servers that die, lose their disks, or come back with less than they had.

use tallygrid_cluster::databases::{Database, PASSWORD};

use super::*;

const PAIR: [&[&str]; 2] = [&["router", "writer", "--server-name", "a"], &["router", "writer", "--server-name", "b"]];

#[tokio::test]
async fn a_server_that_lost_its_disk_is_rebuilt_and_with_no_whole_copy_a_read_fails() -> Result<()> {
    let cluster = services(&PAIR).start().await?;
    let feed = Feed::of(&cluster, 200);
    feed.hours(20..30).await?;
    feed.trimmed().await?;

    cluster.kill(2).await?;
    std::fs::remove_dir_all(cluster.data_folder(2))?;
    feed.hours([31, 3]).await?;
    feed.check().await?;

    // The empty server is up and follows the stream, but the only whole copy is away.
    cluster.kill(3).await?;
    cluster.restart(2).await?;
    let refusal = feed.check().await.unwrap_err().to_string();
    assert!(refusal.contains("a: it has yet to copy some rows"), "{refusal}");

    cluster.restart(3).await?;
    feed.stored().await;
    assert_eq!(settled(&cluster, 2).await?, BTreeMap::from([("a".into(), feed.rows()), ("b".into(), feed.rows())]));
    cluster.kill(3).await?;
    Ok(feed.check().await?)
}

#[tokio::test]
async fn a_dead_server_does_not_stop_ingest_and_catches_up_from_the_other_copy() -> Result<()> {
    let cluster = services(&PAIR).start().await?;
    let names = (0..).map(|number| format!("{number:0500}"));
    let feed = Feed::new(&cluster, names.filter(|meter| partition_of(meter, PARTITIONS) == 0).take(4000));
    feed.hour(0).await?;
    feed.trimmed().await?;

    cluster.kill(2).await?;
    let capacity = feed.partitions[0].describe().await?.capacity_bytes;
    for hour in 1..=(capacity / (4000 * 500) + 5).cast_signed() {
        feed.hour(hour).await?;
        feed.partitions[0].hold("analysis", u64::MAX).await?;
    }
    assert!(feed.partitions[0].describe().await?.start_offset > 1, "the stream has moved on without the server");

    cluster.restart(2).await?;
    cluster.wait_ready().await?;
    feed.stored().await;
    settled(&cluster, 2).await?;
    cluster.kill(3).await?;
    Ok(feed.check().await?)
}

async fn comes_back_from_an_old_backup(database: Database) -> Result<()> {
    let cluster = services(&[PAIR[0], &["router", "writer", "--store", database.url()]]).start().await?;
    let feed = Feed::of(&cluster, 50);
    feed.hours(0..3).await?;
    feed.stored().await;
    database.back_up().await?;
    feed.hours(22..26).await?;
    feed.trimmed().await?;

    // While the database is away the other server goes on.
    database.kill()?;
    feed.hour(4).await?;
    feed.check().await?;
    let away = baskets(&cluster, 2, "servers").await?;

    database.restore().await?;
    feed.hour(5).await?;
    let is_rebuilt = async || settled(&cluster, 2).await.is_ok_and(|rows| rows.values().eq(&[feed.rows(); 2]));
    eventually("both servers have every row", is_rebuilt).await;
    cluster.kill(2).await?;
    feed.check().await?;

    let config = feed.grid.get("baskets/config").await?.1.unwrap();
    let seen = format!("{away:?} {config:?} {}", std::fs::read_to_string(cluster.log(3))?);
    assert!(seen.contains("@127.0.0.1") && !seen.contains(PASSWORD), "{seen}");
    Ok(())
}

#[tokio::test]
async fn postgres_that_comes_back_from_an_old_backup_is_rebuilt() -> Result<()> {
    comes_back_from_an_old_backup(Database::postgres().await?).await
}

#[tokio::test]
async fn clickhouse_that_comes_back_from_an_old_backup_is_rebuilt() -> Result<()> {
    comes_back_from_an_old_backup(Database::clickhouse().await?).await
}

#[tokio::test]
async fn a_server_that_is_lost_for_good_is_rebuilt_on_the_others() -> Result<()> {
    let cluster = services(&[PAIR[0], PAIR[1], &["router", "writer", "--server-name", "c"]]).start().await?;
    let feed = Feed::of(&cluster, 100);
    feed.hours(22..26).await?;
    feed.trimmed().await?;
    assert!(baskets(&cluster, 2, "rebuild c").await.unwrap_err().to_string().contains("not lost"));

    cluster.kill(4).await?;
    feed.hour(0).await?;
    baskets(&cluster, 2, "rebuild c").await?;
    feed.trimmed().await?;
    assert_eq!(settled(&cluster, 2).await?, BTreeMap::from([("a".into(), feed.rows()), ("b".into(), feed.rows())]));
    cluster.kill(3).await?;
    Ok(feed.check().await?)
}

#[tokio::test]
async fn reads_go_round_a_database_that_hangs() -> Result<()> {
    let database = Database::clickhouse().await?;
    let cluster = services(&[PAIR[0], &["router", "writer", "--store", database.url()]]).start().await?;
    let feed = Feed::of(&cluster, 100);
    feed.hours([0, 24]).await?;
    feed.stored().await;
    database.freeze()?;
    feed.check().await?;
    let is_away = |servers: Vec<Vec<String>>| servers.iter().any(|server| server[7].starts_with("away"));
    eventually("the server says that it is away", async || baskets(&cluster, 2, "servers").await.is_ok_and(is_away))
        .await;
    Ok(())
}

#[tokio::test]
async fn a_server_that_was_given_up_for_lost_keeps_its_rows_until_others_have_them() -> Result<()> {
    let cluster = services(&[PAIR[0], PAIR[1], &["router", "writer", "--server-name", "c"]]).start().await?;
    baskets(&cluster, 2, "set --baskets 1").await?;
    baskets(&cluster, 2, "drain c").await?;
    let feed = Feed::of(&cluster, 20);
    feed.hour(0).await?;
    feed.trimmed().await?;
    baskets(&cluster, 3, "drain c --undo").await?;
    for process in [2, 4] {
        cluster.kill(process).await?;
    }
    baskets(&cluster, 3, "rebuild a").await?;

    // The copy that the rebuild relied on dies before it is read.
    cluster.kill(3).await?;
    for process in [2, 4] {
        cluster.restart(process).await?;
    }
    let is_rescued = |copies: Vec<Vec<String>>| copies.iter().any(|copy| copy[1..3] == ["c", "complete"]);
    eventually("c has copied from a", async || baskets(&cluster, 4, "list").await.is_ok_and(is_rescued)).await;
    Ok(feed.check().await?)
}

#[tokio::test]
async fn an_empty_store_is_refused_in_the_place_of_the_only_copy() -> Result<()> {
    let cluster = services(&PAIR[..1]).config("copies = 1").start().await?;
    let feed = Feed::of(&cluster, 20);
    feed.hour(0).await?;
    feed.trimmed().await?;
    cluster.kill(2).await?;
    let (data, aside) = (cluster.data_folder(2), cluster.folder().join("aside"));
    std::fs::rename(&data, &aside)?;
    cluster.restart(2).await?;
    feed.hour(1).await?;
    let log = || std::fs::read_to_string(cluster.log(2)).unwrap_or_default();
    eventually("the store is refused", async || log().contains("a has the only copy")).await;

    cluster.kill(2).await?;
    std::fs::remove_dir_all(&data)?;
    std::fs::rename(&aside, &data)?;
    cluster.restart(2).await?;
    feed.stored().await;
    Ok(feed.check().await?)
}

#[tokio::test]
async fn a_lone_node_that_gains_a_second_gives_it_a_copy_of_every_basket() -> Result<()> {
    let cluster = cluster(1).start().await?;
    let feed = Feed::of(&cluster, 10);
    feed.hour(0).await?;
    feed.stored().await;
    cluster.add_node().await?;
    let copies_on =
        |rows: &str, server: &str| rows.lines().filter(|row| row.contains(server) && row.contains("complete")).count();
    let is_copied = async || {
        let rows = cluster.run(&["baskets", "list", "--format", "csv"]).await.unwrap_or_default();
        [copies_on(&rows, "node-1"), copies_on(&rows, "node-2")] == [6, 6]
    };
    eventually("both nodes have all six baskets", is_copied).await;
    Ok(())
}
