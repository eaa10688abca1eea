//! Metering through the command line, as its users meet it.

mod cases;
mod guide;
mod loading;
mod working_day;

use std::fs;

use crate::harness::*;

const HEADER: &str = "meter,time,value";

/// Writes a file into the cluster's folder, and returns its path.
fn file(cluster: &Cluster, name: &str, text: &str) -> Result<String> {
    let path = cluster.folder().join(name);
    fs::write(&path, text)?;
    Ok(path.display().to_string())
}

/// One reading an hour from 2024-03-05T00:00Z, without a header.
fn hourly(meter: &str, values: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    (0..).zip(values).map(|(hour, value)| format!("{meter},{},{value}\n", 1_709_596_800 + hour * 3600)).collect()
}

async fn ingest(cluster: &Cluster, rows: &str) -> Result<String> {
    let path = file(cluster, "readings.csv", &format!("{HEADER}\n{rows}"))?;
    cluster.run(&["ingest", &path, "--wait"]).await
}

async fn import(cluster: &Cluster, table: &str) -> Result<String> {
    cluster.run(&["meters", "import", &file(cluster, "meters.csv", table)?, "--wait"]).await
}

/// Runs a command whose arguments hold no spaces, and returns these columns of each row, joined by commas.
async fn ask(cluster: &Cluster, command: &str, columns: &str) -> Result<Vec<String>> {
    let answer = answer(cluster, command).await?;
    let mut table = csv::Reader::from_reader(answer.as_bytes());
    let header = table.headers()?.clone();
    let place = |name| header.iter().position(|column| column == name).expect("the answer has the column");
    let places: Vec<usize> = columns.split(',').map(place).collect();
    table
        .records()
        .map(|row| Ok(row.map(|row| places.iter().map(|&at| &row[at]).collect::<Vec<_>>().join(","))?))
        .collect()
}

async fn totals(cluster: &Cluster, query: &str) -> Result<Vec<String>> {
    ask(cluster, &format!("rollup {query}"), "member,period,total").await
}
