//! Changing the sharding config from the command line.

use tallygrid_cluster::databases::Database;
use tallygrid_pipeline::store::PostgresUrl;
use tallygrid_proto::transport::channel;
use tallygrid_proto::v1::WriteBasketsRequest;
use tallygrid_proto::v1::basket_writer_service_client::BasketWriterServiceClient;
use tonic::Code;

use super::*;

async fn version(cluster: &Cluster, process: u32) -> Result<u64> {
    Ok(baskets(cluster, process, "config").await?[0][1].parse()?)
}

#[tokio::test]
async fn a_plan_changes_nothing_and_applies_only_to_the_version_that_it_was_made_for() -> Result<()> {
    let cluster = cluster(1).start().await?;
    let (change, before) = ("period 2024-07 2024-12 --baskets 2", version(&cluster, 1).await?);
    let plan = baskets(&cluster, 1, &format!("{change} --plan")).await?;
    assert!(plan[0][0].contains("period 2024-07 to 2024-12: 2 baskets"), "{plan:?}");
    assert_eq!(version(&cluster, 1).await?, before);

    baskets(&cluster, 1, "set --baskets 3").await?;
    let refusal = baskets(&cluster, 1, &format!("{change} --if-version {before}")).await.unwrap_err();
    assert!(refusal.to_string().contains(&format!("at version {}", before + 1)), "{refusal}");
    assert_eq!(baskets(&cluster, 1, &format!("{change} --if-version {}", before + 1)).await?, plan);

    let feed = Feed::of(&cluster, 30);
    feed.hours([0, 24]).await?;
    feed.check().await?;
    let ids: Vec<_> = baskets(&cluster, 1, "list").await?.into_iter().map(|copy| copy[0].clone()).collect();
    assert_eq!(
        ids.join(" "),
        "2024-07-2024-12-0 2024-07-2024-12-1 2025-01-2025-12-0 2025-01-2025-12-1 2025-01-2025-12-2"
    );
    assert!(baskets(&cluster, 1, change).await.unwrap_err().to_string().contains("strand"));
    Ok(())
}

#[tokio::test]
async fn a_writer_refuses_a_run_that_was_routed_by_an_older_config_or_is_not_the_next() -> Result<()> {
    let cluster = services(&[&["writer", "--server-name", "a"]]).config("copies = 1").start().await?;
    let stale = version(&cluster, 2).await?;
    baskets(&cluster, 2, "set --baskets 3").await?;
    let write = async |config_version, from_offset| {
        let (server, to_offset) = ("a".into(), from_offset + 1);
        let run = WriteBasketsRequest { server, config_version, from_offset, to_offset, ..Default::default() };
        let mut writer = BasketWriterServiceClient::new(channel(cluster.address(2)).unwrap());
        writer.write_baskets(run).await.map(drop).map_err(|status| status.code())
    };
    eventually("the writer takes a run of the new version", async || write(stale + 1, 0).await.is_ok()).await;
    assert_eq!(write(stale, 1).await, Err(Code::Aborted));
    assert_eq!(write(stale + 1, 0).await, Err(Code::Aborted));
    assert_eq!(write(stale + 1, 1).await, Ok(()));
    Ok(())
}

#[tokio::test]
async fn a_pinned_city_is_a_table_on_its_own_server_and_a_meter_that_moved_is_read_whole() -> Result<()> {
    let database = Database::postgres().await?;
    let cluster = cluster(1)
        .config("copies = 1")
        .service(["writer", "--group", "south", "--store", database.url()])
        .start()
        .await?;
    let import = async |table: &str| {
        let path = cluster.folder().join("meters.csv");
        std::fs::write(&path, table)?;
        cluster.run(&["meters", "import", path.to_str().unwrap(), "--wait"]).await
    };
    assert!(baskets(&cluster, 1, "set --hash-by city").await.unwrap_err().to_string().contains("no level `city`"));
    import("meter,city\nmeter-0,Cádiz\nmeter-1,Cádiz\nmeter-2,Lugo\nmeter-3,Lugo\nmeter-4,Lugo\n").await?;
    baskets(&cluster, 1, "set --hash-by city").await?;
    baskets(&cluster, 1, "pin Cádiz south").await?;

    let feed = Feed::of(&cluster, 5);
    feed.hour(0).await?;
    feed.stored().await;
    import("meter,city\nmeter-1,Lugo\n").await?;
    cluster.restart(1).await?;
    cluster.wait_ready().await?;
    feed.hours([1, 24]).await?;
    feed.stored().await;
    feed.check().await?;

    let copies = baskets(&cluster, 1, "list").await?;
    let filled = copies.iter().filter(|copy| copy[1] == "node-1" && copy[3] != "0").map(|copy| copy[3].as_str());
    assert_eq!(Vec::from_iter(filled), ["12", "8"], "in each year, Lugo's meters share one basket");
    let sql = database.url().parse::<PostgresUrl>()?.connect().await?;
    let lines = async |table: &str| {
        let query = format!(
            "SELECT string_agg(format('%s %s %s', meter, time AT TIME ZONE 'UTC', millionths), '; ' ORDER BY meter, time) \
             FROM \"{table}\" WHERE ordinal = 1"
        );
        anyhow::Ok(sql.query_one(&query, &[]).await?.get::<_, String>(0))
    };
    assert!(lines("2024-01-2024-12-Cádiz-0").await?.ends_with("meter-1 2024-12-31 01:00:00 5007"));
    assert_eq!(lines("2025-01-2025-12-Cádiz-0").await?, "meter-0 2025-01-01 00:00:00 120007");
    Ok(())
}

#[tokio::test]
async fn a_copy_is_not_removed_while_the_one_that_stays_lacks_a_row() -> Result<()> {
    let database = Database::postgres().await?;
    let servers = ["router", "writer", "--server-name", "a", "--store", "rocksdb:baskets", "--store", database.url()];
    let cluster = services(&[&servers]).start().await?;
    baskets(&cluster, 2, "set --baskets 1").await?;
    let feed = Feed::of(&cluster, 10);
    feed.hour(0).await?;
    feed.stored().await;

    let sql = database.url().parse::<PostgresUrl>()?.connect().await?;
    let table = "\"2024-01-2024-12-0\"";
    let which = format!("FROM {table} WHERE meter = 'meter-7' AND ordinal = 1");
    sql.batch_execute(&format!("CREATE TABLE taken AS SELECT * {which}; DELETE {which}")).await?;
    baskets(&cluster, 2, "set --copies 1").await?;
    baskets(&cluster, 2, "drain a").await?;
    let log = || std::fs::read_to_string(cluster.log(2)).unwrap_or_default();
    eventually("the difference is found", async || log().contains("the copies on a and a-postgres differ")).await;
    assert_eq!(baskets(&cluster, 2, "list").await?.iter().filter(|copy| copy[2] == "leaving").count(), 1);

    sql.batch_execute(&format!("INSERT INTO {table} SELECT * FROM taken")).await?;
    assert_eq!(settled(&cluster, 2).await?, BTreeMap::from([("a-postgres".into(), feed.rows())]));
    baskets(&cluster, 2, "rebuild a").await?;
    feed.hour(1).await?;
    feed.trimmed().await?;
    Ok(feed.check().await?)
}

#[tokio::test]
async fn the_system_is_not_ready_until_it_has_a_server_for_each_copy() -> Result<()> {
    let cluster = services(&[&["router", "writer"], &["writer"]]).start().await?;
    cluster.down().await?;
    for process in cluster.processes() {
        std::fs::remove_dir_all(cluster.data_folder(process))?;
    }
    for process in [1, 2] {
        cluster.restart(process).await?;
    }
    let is_waiting = async || {
        let status = cluster.command(&["status", "--addr", cluster.address(2)]).output().await.unwrap();
        String::from_utf8_lossy(&[status.stdout, status.stderr].concat())
            .contains("waiting for a basket server for each copy")
    };
    eventually("the router says what it waits for", is_waiting).await;
    cluster.restart(3).await?;
    cluster.wait_ready().await
}
