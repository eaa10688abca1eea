//! The whole pipeline. Meters are read hourly, and some hours arrive late or twice. In the end every total must equal
//! a sum made here, and every basket copy must hold what the others do. Meanwhile, no offset of analysis may go back.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use tallygrid_client::{Client, Error};
use tallygrid_pipeline::metering::{PROGRESS_PREFIX, stored};
use tallygrid_proto::v1::metering_service_client::MeteringServiceClient;
use tallygrid_proto::v1::sharding_service_client::ShardingServiceClient;
use tallygrid_proto::v1::{
    AnalysisProgress, CatchUpRequest, DescribeShardingRequest, ImportMetersRequest, IngestRequest, ListReadingsRequest,
    MeterRow, Reading, RollupRequest, VerifyRequest,
};
use tonic::{Response, Status, Streaming};

use super::{Actor, Load, Workload};
use crate::history::{Anomaly, Answer, Request};

/// The roles of each of the pipeline's processes. Every role has two, so that one can take over.
pub const SERVICES: [&[&str]; 4] = [&["analysis"], &["analysis"], OTHER_ROLES, OTHER_ROLES];
/// The first so many run analysis.
pub const ANALYSIS_SERVICES: u32 = 2;
const OTHER_ROLES: &[&str] = &["ingest", "enrichment", "router", "writer"];

const METERS: u32 = 24;
const GROUPS: u32 = 4;
/// 2001-01-01T00:00:00Z.
const FIRST_SECOND: i64 = 978_307_200;
/// The most hours that are held back at once.
const LATE_HOURS: usize = 8;
/// A call weighs as much as this many operations of the other workloads.
const OPS_PER_CALL: u32 = 3;
const QUERY_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn run(load: &Load) -> Result<()> {
    tokio::select! {
        outcome = feed_and_check(load) => outcome,
        problem = offset_going_back(load) => problem.map(|problem| load.report(Anomaly::new("offset went back", problem, []))),
    }
}

/// Returns only if one does. Analysis may then never catch up, so that the totals would not be compared.
async fn offset_going_back(load: &Load) -> Result<String> {
    let (client, mut offsets) = (load.client(0).await?, BTreeMap::new());
    let mut watch = client.watch(PROGRESS_PREFIX, None).await?;
    loop {
        let batch = match watch.next().await {
            Err(Error::TooOld(_)) => {
                watch = client.watch(PROGRESS_PREFIX, None).await?;
                continue;
            }
            batch => batch?,
        };
        for put in batch.puts {
            let AnalysisProgress { offset, .. } = stored::decode(&put.value)?;
            if let Some(before) = offsets.insert(put.key.clone(), offset).filter(|before| *before > offset) {
                return Ok(format!("`{}` went from {before} to {offset} at version {}", put.key, batch.version));
            }
        }
    }
}

async fn feed_and_check(load: &Load) -> Result<()> {
    let client = load.connect(&load.services[ANALYSIS_SERVICES as usize..]).await?;
    let row = |meter| MeterRow { meter: name(meter), cells: vec![group(meter)] };
    let request =
        ImportMetersRequest { columns: vec!["group".into()], rows: (0..METERS).map(row).collect(), dry_run: false };
    client.call(|channel| async { MeteringServiceClient::new(channel).import_meters(request.clone()).await }).await?;

    let mut actor = Actor::new(load, Workload::Metering, 0);
    let (mut hours, mut late) = (0, Vec::new());
    while let Some(_step) = actor.next_step().await {
        let hour = match actor.random.u8(..20) {
            0 if !late.is_empty() => late.swap_remove(actor.random.usize(..late.len())),
            1 if hours > 0 => actor.random.u32(..hours),
            choice => {
                if choice == 2 && late.len() < LATE_HOURS {
                    late.push(hours);
                    hours += 1;
                }
                hours += 1;
                hours - 1
            }
        };
        ingest(&mut actor, &client, hour).await?;
    }
    load.healed.cancelled().await;
    for hour in late {
        ingest(&mut actor, &client, hour).await?;
    }
    let catch_up = |channel| async { MeteringServiceClient::new(channel).catch_up(CatchUpRequest::default()).await };
    client.call_within(QUERY_TIMEOUT, catch_up).await?;

    let problems = [
        ("wrong total", check_totals(&client, hours).await?),
        ("wrong readings", check_readings(&client, hours).await?),
        ("totals differ from baskets", check_rebuild(&client).await?),
        ("basket copies differ", check_copies(&client, hours).await?),
    ];
    for (kind, problem) in problems {
        problem.inspect(|problem| load.report(Anomaly::new(kind, problem, [])));
    }
    Ok(())
}

fn name(meter: u32) -> String {
    format!("meter-{meter}")
}

fn group(meter: u32) -> String {
    format!("group-{}", meter % GROUPS)
}

/// A register that grows unevenly, and never so unevenly that a reading is in doubt.
fn register(meter: u32, hour: u32) -> i64 {
    i64::from(1_000_000 + hour * (10 + meter) + (hour * 7 + meter) % 5)
}

fn time(hour: u32) -> String {
    jiff::Timestamp::from_second(FIRST_SECOND + i64::from(hour) * 3600).expect("a time in range").to_string()
}

async fn ingest(actor: &mut Actor<'_>, client: &Client, hour: u32) -> Result<()> {
    let reading = |meter| Reading {
        meter: name(meter),
        time: time(hour),
        value: register(meter, hour).to_string(),
        ..Reading::default()
    };
    let request = IngestRequest { readings: (0..METERS).map(reading).collect(), ..IngestRequest::default() };
    let invoked = actor.load.now();
    let response =
        client.call(|channel| async { MeteringServiceClient::new(channel).ingest(request.clone()).await }).await?;
    ensure!(response.stored == u64::from(METERS), "readings were refused: {:?}", response.refused);
    actor.record(0, invoked, Request::Bulk(METERS as usize), Answer::Done(hour.into()));
    actor.unpaid_ops = OPS_PER_CALL;
    Ok(())
}

async fn check_totals(client: &Client, hours: u32) -> Result<Option<String>> {
    for (window, period_length) in [("day", "2001-01-01".len()), ("year", "2001".len())] {
        let mut expected: BTreeMap<(String, String), i64> = BTreeMap::new();
        for (hour, meter) in (1..hours).flat_map(|hour| (0..METERS).map(move |meter| (hour, meter))) {
            let period = time(hour - 1)[..period_length].to_owned();
            *expected.entry((group(meter), period)).or_default() += register(meter, hour) - register(meter, hour - 1);
        }
        let request = RollupRequest { level: "group".into(), window: window.into(), ..RollupRequest::default() };
        let rollup =
            |channel| async { pages(MeteringServiceClient::new(channel).rollup(request.clone()).await?).await };
        for total in client.call_within(QUERY_TIMEOUT, rollup).await?.into_iter().flat_map(|page| page.totals) {
            let right = expected.remove(&(total.member.clone(), total.period.clone()));
            if right.map(|right| right.to_string()) != Some(total.total.clone()) {
                return Ok(Some(format!(
                    "{} used {} in {}, where the readings give {right:?}",
                    total.member, total.total, total.period
                )));
            }
        }
        if let Some(((member, period), _)) = expected.first_key_value() {
            return Ok(Some(format!("{member} has no total for {period}")));
        }
    }
    Ok(None)
}

async fn check_readings(client: &Client, hours: u32) -> Result<Option<String>> {
    for meter in 0..METERS {
        let request = ListReadingsRequest { meter: name(meter), ..ListReadingsRequest::default() };
        let list =
            |channel| async { pages(MeteringServiceClient::new(channel).list_readings(request.clone()).await?).await };
        let stored = client.call_within(QUERY_TIMEOUT, list).await?.into_iter().flat_map(|page| page.readings);
        let stored: Vec<String> = stored.map(|reading| reading.value).collect();
        if !(0..hours).map(|hour| register(meter, hour).to_string()).eq(stored.iter().cloned()) {
            return Ok(Some(format!(
                "the {} stored readings of {} are not the {hours} that were acknowledged",
                stored.len(),
                name(meter)
            )));
        }
    }
    Ok(None)
}

async fn check_rebuild(client: &Client) -> Result<Option<String>> {
    let verify = |channel| async { MeteringServiceClient::new(channel).verify(VerifyRequest::default()).await };
    Ok(client.call_within(QUERY_TIMEOUT, verify).await?.differences.first().map(|difference| format!("{difference:?}")))
}

/// Every basket is on two servers or more, each with as many rows.
async fn check_copies(client: &Client, hours: u32) -> Result<Option<String>> {
    let describe =
        |channel| async { ShardingServiceClient::new(channel).describe_sharding(DescribeShardingRequest {}).await };
    let mut copies: BTreeMap<String, Vec<u64>> = BTreeMap::new();
    for ledger in client.call(describe).await?.servers.into_values().filter_map(|server| server.ledger) {
        ledger.baskets.into_iter().for_each(|(basket, held)| copies.entry(basket).or_default().push(held.rows));
    }
    let uneven = copies.iter().find(|(_, rows)| rows.len() < 2 || rows.iter().any(|count| *count != rows[0]));
    let rows: u64 = copies.values().map(|rows| rows[0]).sum();
    let too_few = (rows < u64::from(hours * METERS)).then(|| format!("the baskets hold only {rows} rows"));
    Ok(uneven.map(|(basket, rows)| format!("the copies of {basket} have {rows:?} rows")).or(too_few))
}

async fn pages<T>(response: Response<Streaming<T>>) -> Result<Response<Vec<T>>, Status> {
    let (mut stream, mut pages) = (response.into_inner(), Vec::new());
    while let Some(page) = stream.message().await? {
        pages.push(page);
    }
    Ok(Response::new(pages))
}
