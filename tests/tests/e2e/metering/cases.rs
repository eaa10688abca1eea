//! The small inputs of `cases.toml`, each on a fresh system.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use futures::{StreamExt, stream};
use serde::Deserialize;

use super::*;

const SYSTEMS_AT_ONCE: usize = 3;

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
struct Case {
    timezone: Option<String>,
    meters: Option<String>,
    hourly: Vec<toml::Value>,
    files: Vec<String>,
    bad_rows: bool,
    meters_after: Option<String>,
    expect: BTreeMap<String, Vec<String>>,
}

async fn check(mut case: Case) -> Result<()> {
    let cluster = cluster(1).config(format!("timezone = '{}'", case.timezone.as_deref().unwrap_or("UTC")));
    let cluster = cluster.start().await?;
    if let Some(table) = &case.meters {
        import(&cluster, table).await?;
    }
    if case.files.is_empty() {
        case.files.push(hourly("m", &case.hourly));
    }
    for rows in &case.files {
        let outcome = ingest(&cluster, rows).await;
        ensure!(outcome.is_err() == case.bad_rows, "ingest gave {outcome:?}");
    }
    if let Some(table) = &case.meters_after {
        import(&cluster, table).await?;
    }
    ensure!(!case.expect.is_empty(), "it expects nothing");
    for (query, right) in &case.expect {
        let got = totals(&cluster, query).await?;
        ensure!(got == *right, "{query}: got {got:?}, not {right:?}");
    }
    Ok(())
}

#[tokio::test]
async fn every_case_gives_its_totals() -> Result<()> {
    let cases: BTreeMap<String, Case> = toml::from_str(include_str!("cases.toml"))?;
    let outcomes = stream::iter(cases).map(async |(name, case)| check(case).await.context(name));
    let outcomes: Vec<_> = outcomes.buffer_unordered(SYSTEMS_AT_ONCE).collect().await;
    let failures: Vec<_> = outcomes.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
