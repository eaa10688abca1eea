//! Compares a basket writer with its database's own bulk load.
//!
//! Readings wait in the stream while the writer is paused. It is timed from its resumption until all can be read, with
//! the grid and the router at work beside it. The same rows are then exported, in their order of arrival and in the
//! database's binary format, and loaded from memory into empty twins of the tables, with one statement for each.

use std::path::Path;
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use futures::{SinkExt, TryStreamExt};
use tallygrid_cluster::Cluster;
use tallygrid_cluster::databases::Database;
use tallygrid_pipeline::baskets::Reader;
use tallygrid_pipeline::metering::names::partition_of;
use tallygrid_pipeline::metering::record::{RecordWriter, STREAM};
use tallygrid_pipeline::metering::row::Row;
use tallygrid_pipeline::store::{ClickHouse, PostgresUrl, StoreUrl};

const NEW_YEAR: i64 = 1_704_067_200;
const RECORD_ROWS: usize = 8192;
const COPY_MESSAGE_BYTES: usize = 64 << 10;

/// Times a basket writer against its database's own bulk load, on servers that it starts itself.
#[derive(Parser)]
struct Args {
    #[arg(long, default_value_t = 100_000)]
    meters: u64,
    /// Readings of each meter; they must all fit in the stream
    #[arg(long, default_value_t = 30)]
    hours: i64,
    #[arg(value_parser = ["postgres", "clickhouse"], default_values = ["postgres", "clickhouse"])]
    stores: Vec<String>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let (args, binary) = (Args::parse(), tallygrid_tests::binary(&["--release"])?);
    let rows = args.meters as f64 * args.hours as f64;
    println!("{:<12}{:>16}{:>20}{:>8}", "store", "writer, rows/s", "bulk load, rows/s", "ratio");
    for store in &args.stores {
        let database = if store == "postgres" { Database::postgres().await? } else { Database::clickhouse().await? };
        let (writer, tables) = time_writer(&binary, &database, &args).await?;
        let (bulk, loaded) = match database.url().parse()? {
            StoreUrl::Postgres(url) => time_postgres(&url, &tables).await?,
            StoreUrl::ClickHouse(url) => time_clickhouse(&url.client(), &tables).await?,
            StoreUrl::Embedded(_) => unreachable!("a database is a server"),
        };
        ensure!(loaded as f64 == rows, "the tables hold {loaded} rows of {rows}");
        let (writer, bulk) = (rows / writer.as_secs_f64(), rows / bulk.as_secs_f64());
        println!("{store:<12}{writer:>16.0}{bulk:>20.0}{:>7.0}%", 100.0 * writer / bulk);
    }
    Ok(())
}

/// Also returns the names of the tables.
async fn time_writer(binary: &Path, database: &Database, args: &Args) -> Result<(Duration, Vec<String>)> {
    let service = ["router", "writer", "--store", database.url()];
    let cluster = Cluster::builder(binary).nodes(1).grid_only().config("copies = 1").service(service).start().await?;
    let command =
        async |args: &[&str]| cluster.run(&[args, &["--addr", cluster.address(2), "--format", "csv"]].concat()).await;
    command(&["pause", "router"]).await?;

    let (grid, mut random) = (cluster.client(), fastrand::Rng::with_seed(1));
    let partitions = grid.status().await?.partitions;
    let meters: Vec<String> = (0..args.meters).map(|_| format!("{:036x}", random.u128(..))).collect();
    let mut offsets = Vec::new();
    for number in 0..partitions {
        let (partition, mut end) = (grid.partition(STREAM, number), 0);
        let mut meters: Vec<_> = meters.iter().filter(|meter| partition_of(meter, partitions) == number).collect();
        for hour in 0..args.hours {
            random.shuffle(&mut meters);
            for meters in meters.chunks(RECORD_ROWS) {
                let mut record = RecordWriter::default();
                for meter in meters {
                    let value = (hour * 1000 + random.i64(0..1000)) * 1000;
                    record.push(meter, &[Row { time: NEW_YEAR + hour * 3600, value, ..Row::default() }]);
                }
                end = partition.append(vec![record.finish(1)]).await? + 1;
            }
        }
        offsets.push(end);
    }
    let reader = Reader::new(grid);
    ensure!(command(&["baskets", "list"]).await?.lines().count() == 1, "the router did not pause");

    let started = Instant::now();
    command(&["resume", "router"]).await?;
    while reader.wait(&offsets).await.is_err() {
        cluster.ensure_running(2)?;
    }
    let took = started.elapsed();
    let copies = command(&["baskets", "list"]).await?;
    Ok((took, copies.lines().skip(1).filter_map(|line| line.split(',').next().map(String::from)).collect()))
}

async fn time_postgres(url: &PostgresUrl, tables: &[String]) -> Result<(Duration, u64)> {
    let (client, mut took, mut loaded) = (url.connect().await?, Duration::ZERO, 0);
    for table in tables {
        let export = format!("COPY (SELECT * FROM \"{table}\" ORDER BY time, md5(meter)) TO STDOUT (FORMAT binary)");
        let pieces: Vec<_> = client.copy_out(&export).await?.try_collect().await?;
        let mut data = prost::bytes::Bytes::from(pieces.concat());
        client
            .batch_execute(&format!("CREATE TABLE \"{table} twin\" (LIKE \"{table}\" INCLUDING ALL); CHECKPOINT"))
            .await?;
        let started = Instant::now();
        let mut copy = pin!(client.copy_in(&format!("COPY \"{table} twin\" FROM STDIN (FORMAT binary)")).await?);
        while !data.is_empty() {
            copy.send(data.split_to(COPY_MESSAGE_BYTES.min(data.len()))).await?;
        }
        loaded += copy.finish().await?;
        took += started.elapsed();
    }
    Ok((took, loaded))
}

async fn time_clickhouse(client: &ClickHouse, tables: &[String]) -> Result<(Duration, u64)> {
    let (mut took, mut loaded) = (Duration::ZERO, 0);
    for table in tables {
        // Otherwise the writer's merges would still be running against the bulk load.
        client.run(format!("OPTIMIZE TABLE `{table}` FINAL")).await?;
    }
    for table in tables {
        let data = client
            .run(format!("SELECT * FROM `{table}` ORDER BY unix_time, cityHash64(meter) FORMAT RowBinary"))
            .await?;
        client.run(format!("CREATE TABLE `{table} twin` AS `{table}`")).await?;
        let insert = [format!("INSERT INTO `{table} twin` FORMAT RowBinary\n").as_bytes(), &data].concat();
        let started = Instant::now();
        client.run(insert).await?;
        took += started.elapsed();
        loaded +=
            str::from_utf8(&client.run(format!("SELECT count() FROM `{table} twin`")).await?)?.trim().parse::<u64>()?;
    }
    Ok((took, loaded))
}
