//! Loads the DAIAD file into each kind of store and into a mix of them, and requires the same readings and bills.
//!
//! usage: store-check SHARED

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tallygrid_cluster::Cluster;
use tallygrid_cluster::databases::Database;
use tallygrid_pipeline::metering::decimal;

const COLUMNS: [&str; 6] =
    ["--meter-column", "user key", "--time-column", "datetime", "--value-column", "meter reading"];
/// Litres in all: the last reading less the first, over every meter.
const TOTAL: i64 = 7_719_091;
const PERIODS: [(&str, &str); 3] =
    [("2015-01-01", "2019-01-01"), ("2016-03-27", "2016-03-28"), ("2016-10-15", "2017-01-15")];

#[tokio::main]
async fn main() -> Result<()> {
    let data = PathBuf::from(std::env::args_os().nth(1).context("usage: store-check SHARED")?).join("metering/data");
    let (binary, folder) = (tallygrid_tests::binary(&["--release"])?, tempfile::tempdir()?);
    let readings = folder.path().join("daiad.csv");
    let unpacked = Command::new("xz").arg("-dc").arg(data.join("daiad_swm_trialA.csv.xz")).output().context("xz")?;
    fs::write(&readings, unpacked.stdout)?;

    let mut expected = None;
    for kinds in [&["rocksdb"][..], &["postgres"], &["clickhouse"], &["rocksdb", "postgres", "clickhouse"]] {
        let (mut databases, mut args) = (Vec::new(), Vec::new());
        for kind in kinds {
            let database = match *kind {
                "postgres" => Some(Database::postgres().await?),
                "clickhouse" => Some(Database::clickhouse().await?),
                _ => None,
            };
            args.push(format!("--store={}", database.as_ref().map_or("rocksdb:baskets", Database::url)));
            databases.push(database);
        }
        let cluster =
            Cluster::builder(&binary).nodes(1).config("timezone = 'Europe/Madrid'").args(args).start().await?;
        cluster.run(&["meters", "import", text(&data.join("daiad_meters.csv"))?, "--wait"]).await?;
        cluster.run(&[&["ingest", text(&readings)?, "--wait"][..], &COLUMNS].concat()).await?;
        let answers = answers(&cluster).await?;
        let lines: usize = answers.iter().map(|answer| answer.lines().count() - 1).sum();
        ensure!(*expected.get_or_insert_with(|| answers.clone()) == answers, "{kinds:?} differs from the first store");
        println!("{}: the same {lines} lines of readings and bills", kinds.join(" + "));
    }
    Ok(())
}

/// The bills for some periods, then every meter's readings.
async fn answers(cluster: &Cluster) -> Result<Vec<String>> {
    let mut answers = Vec::new();
    for (from, to) in PERIODS {
        answers.push(cluster.run(&["bill", "--from", from, "--to", to, "--format", "csv"]).await?);
    }
    let (whole, mut total) = (answers[0].clone(), 0);
    let mut bills = csv::Reader::from_reader(whole.as_bytes());
    let column = bills.headers()?.iter().position(|name| name == "total").context("a bill has no total")?;
    for bill in bills.records() {
        let bill = bill?;
        total += decimal::parse(bill[column].as_bytes()).ok().context("a bill's total is no number")?;
        answers.push(cluster.run(&["readings", &bill[0], "--format", "csv"]).await?);
    }
    ensure!(total == TOTAL * decimal::ONE, "the bills add up to {total} millionths, and not to {TOTAL}");
    Ok(answers)
}

fn text(path: &Path) -> Result<&str> {
    path.to_str().context("a path is not UTF-8")
}
