//! The metering services through their gRPC API.

use fastrand::Rng;
use tallygrid_client::{Batch, Client, KeyRange};
use tallygrid_pipeline::metering::decimal::{self, ONE};
use tallygrid_proto::transport::{Channel, channel};
use tallygrid_proto::v1::analysis_service_client::AnalysisServiceClient;
use tallygrid_proto::v1::metering_service_client::MeteringServiceClient;
use tallygrid_proto::v1::*;
use tonic::{Code, Response, Streaming};

use crate::harness::*;

/// 2024-03-01T00:00:00Z.
const START: i64 = 1_709_251_200;
const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;

struct Metering(MeteringServiceClient<Channel>);

impl Metering {
    fn at(address: &str) -> Result<Self> {
        Ok(Self(MeteringServiceClient::new(channel(address)?)))
    }

    /// Takes meters, Unix times and whole values.
    async fn ingest(&mut self, load: u32, readings: impl IntoIterator<Item = (String, i64, i64)>) -> Result<()> {
        let mut columns = ReadingColumns::default();
        for (meter, time, value) in readings {
            columns.meters.extend([&meter, "\n"]);
            columns.times.push(time);
            columns.millionths.push(value * ONE);
        }
        let response = self.0.ingest(IngestRequest { readings: vec![], columns: vec![columns], load }).await?;
        assert_eq!(response.get_ref().refused, []);
        Ok(())
    }

    /// Takes the columns after `meter`, and rows that start with the meter, all separated by commas.
    async fn import(&mut self, columns: &str, rows: impl IntoIterator<Item = String>) -> Result<ImportMetersResponse> {
        let split = |text: &str| text.split(',').map(String::from).collect::<Vec<_>>();
        let rows = rows.into_iter().map(|row| split(&row)).map(|mut cells| MeterRow { meter: cells.remove(0), cells });
        let request = ImportMetersRequest { columns: split(columns), rows: rows.collect(), dry_run: false };
        Ok(self.0.import_meters(request).await?.into_inner())
    }

    async fn catch_up(&mut self) -> Result<()> {
        assert_eq!(self.0.catch_up(CatchUpRequest { wait_ms: 60_000 }).await?.get_ref().behind, "");
        Ok(())
    }

    async fn rollup(&mut self, level: &str, window: &str, within: Option<Within>) -> Result<Vec<Total>> {
        let request = RollupRequest { level: level.into(), window: window.into(), within, ..RollupRequest::default() };
        rows(self.0.rollup(request).await?, |page| page.totals).await
    }

    async fn total(&mut self) -> Result<i64> {
        Ok(sum(self.rollup("all", "year", None).await?.iter().map(|row| &row.total)))
    }

    async fn differences(&mut self, repair: bool) -> Result<Vec<CounterDifference>> {
        Ok(self.0.verify(VerifyRequest { repair }).await?.into_inner().differences)
    }
}

async fn rows<P, R>(response: Response<Streaming<P>>, of_page: fn(P) -> Vec<R>) -> Result<Vec<R>> {
    let (mut pages, mut rows) = (response.into_inner(), Vec::new());
    while let Some(page) = pages.message().await? {
        rows.extend(of_page(page));
    }
    Ok(rows)
}

fn sum<'a>(totals: impl Iterator<Item = &'a String>) -> i64 {
    totals.filter(|total| !total.is_empty()).map(|total| decimal::parse(total.as_bytes()).unwrap()).sum()
}

fn text(time: i64) -> String {
    jiff::Timestamp::from_second(time).unwrap().to_string()
}

/// One reading of each of 50 meters, which use one unit an hour.
fn round(hour: i64) -> impl Iterator<Item = (String, i64, i64)> {
    (0..50).map(move |meter| (format!("m{meter}"), START + hour * HOUR, 1000 + hour))
}

#[tokio::test]
async fn late_readings_corrections_swaps_and_moves_leave_nothing_for_verify_to_find() -> Result<()> {
    let cluster = cluster(1).config("timezone = 'Europe/Madrid'").start().await?;
    let mut api = Metering::at(cluster.address(1))?;
    let random = &mut Rng::with_seed(5);
    api.ingest(0, round(0)).await?;
    for turn in 1..120 {
        let (meter, time) = (format!("m{}", random.u32(..50)), START + random.i64(0..turn * 9) * HOUR);
        let load = api.0.begin_load(BeginLoadRequest { description: format!("turn {turn}") }).await?.get_ref().load;
        api.ingest(load, round(turn * 9).filter(|_| random.u32(..10) > 0)).await?;
        match random.u32(..8) {
            0 | 1 => api.ingest(load, round((time - START) / HOUR)).await?,
            2 | 3 => api.ingest(load, [(meter, time, random.i64(0..3000))]).await?,
            4 => {
                let (value, new_value, reason) = ("2500".into(), "900".into(), "replaced".into());
                let swap = SettleRequest { meter, time: text(time), value, new_value, reason, ..Default::default() };
                api.0.settle(SettleRequest { act: Act::Swap.into(), ..swap }).await?;
            }
            5 => {
                _ = api
                    .0
                    .void_load(VoidLoadRequest { load: random.u32(1..=load), reason: "wrong".into(), id: 0 })
                    .await?
            }
            _ => {
                let (group, city) = (random.u32(..4), random.u32(..2));
                api.import("group,city,from", [format!("{meter},g{group},c{city},{}", text(time))]).await?;
            }
        }
        if turn == 60 {
            api.0.add_window(AddWindowRequest { window: "hour".into() }).await?;
            cluster.kill(1).await?;
            cluster.restart(1).await?;
            cluster.wait_ready().await?;
            api = Metering::at(cluster.address(1))?;
        }
    }
    api.catch_up().await?;
    assert_eq!(api.differences(false).await?, []);

    let total = api.total().await?;
    assert!(total > 40_000 * ONE);
    for (level, window) in [("all", "hour"), ("group", "week"), ("city", "day"), ("meter", "month")] {
        assert_eq!(sum(api.rollup(level, window, None).await?.iter().map(|row| &row.total)), total, "{level} {window}");
    }
    for month in api.rollup("city", "month", None).await? {
        let within = Some(Within { level: "city".into(), member: month.member.clone() });
        let groups = api.rollup("group", "month", within.clone()).await?;
        let parts = groups.iter().filter(|row| row.period == month.period).map(|row| &row.total);
        assert_eq!(decimal::format(sum(parts)), month.total);

        let to = if month.period == "2024-03" { "2024-04-01" } else { "" };
        let request = BillRequest { from: month.period, to: to.into(), meter: String::new(), within };
        let bills = rows(api.0.bill(request).await?, |page| page.bills).await?;
        assert_eq!(decimal::format(sum(bills.iter().map(|bill| &bill.total))), month.total);
        assert_eq!(bills.iter().map(|bill| bill.covered_seconds).sum::<i64>(), month.covered_seconds);
    }
    Ok(())
}

#[tokio::test]
async fn verify_finds_and_repairs_a_changed_a_lost_and_an_invented_counter() -> Result<()> {
    let cluster = cluster(1).start().await?;
    let mut api = Metering::at(cluster.address(1))?;
    api.ingest(0, round(0).chain(round(2))).await?;
    api.catch_up().await?;

    let keys = ["totals/all/day/all/2024-03-01", "totals/all/month/all/2024-03", "totals/all/year/all/1999"];
    let mut damage = Batch::new();
    damage.add(keys[0], 1).delete_counter(keys[1]).add(keys[2], 7);
    cluster.client().commit(damage).await?;

    let found = api.differences(true).await?;
    let found: Vec<_> = found.iter().map(|found| [&*found.key, &found.stored, &found.rebuilt]).collect();
    assert_eq!(found, [[keys[0], "100000001", "100000000"], [keys[1], "0", "100000000"], [keys[2], "7", "0"]]);
    assert_eq!(api.differences(false).await?, []);
    Ok(())
}

#[tokio::test]
async fn stages_in_processes_of_their_own_count_once_while_instances_pause_and_die() -> Result<()> {
    let services =
        [&["ingest", "router", "writer"][..], &["enrichment"], &["enrichment"], &["analysis"], &["analysis"]];
    let builder = cluster(1).grid_only().config("copies = 1");
    let cluster =
        services.iter().fold(builder, |builder, roles| builder.service(roles.iter().copied())).start().await?;
    let mut api = Metering::at(cluster.address(2))?;
    let mut analysis = AnalysisServiceClient::new(channel(cluster.address(6))?);
    let mut owns_some = async |instance| {
        let progress = analysis.list_progress(ListProgressRequest {}).await.unwrap().into_inner();
        progress.partitions.iter().any(|partition| partition.owner == cluster.address(instance))
    };
    eventually("both analyses own partitions", async || owns_some(5).await && owns_some(6).await).await;
    api.import("city", (0..50).map(|meter| format!("m{meter},Oslo"))).await?;
    api.ingest(0, (0..10).flat_map(round)).await?;

    // The paused instance wakes up with records and books that its successor has overtaken.
    cluster.pause(5).await?;
    api.ingest(0, (12..20).flat_map(round)).await?;
    api.catch_up().await?;
    cluster.resume(5).await?;
    cluster.kill(3).await?;
    api.ingest(0, [10, 11, 20].into_iter().flat_map(round)).await?;
    api.import("city", ["m0,Lima".into()]).await?;
    api.catch_up().await?;

    let cities = api.rollup("city", "day", None).await?;
    assert_eq!(
        cities.iter().map(|row| [&*row.member, &row.total]).collect::<Vec<_>>(),
        [["Lima", "20"], ["Oslo", "980"]]
    );
    assert_eq!(api.differences(false).await?, []);
    Ok(())
}

#[tokio::test]
async fn a_step_too_big_for_one_batch_is_counted_once_though_the_server_dies_among_its_parts() -> Result<()> {
    let cluster = cluster(1).config("windows = ['hour']").start().await?;
    let mut api = Metering::at(cluster.address(1))?;
    api.import("building", [format!("m,{}", "a long name ".repeat(30))]).await?;
    api.catch_up().await?;

    let grid = cluster.client();
    let mut outbox = grid.watch("metering/analysis/", None).await?;
    api.ingest(0, [("m".into(), START - 1000 * DAY, 10), ("m".into(), START, 19)]).await?;
    while !outbox.next().await?.puts.iter().any(|put| put.key.contains("/outbox/")) {}
    cluster.kill(1).await?;
    cluster.restart(1).await?;
    cluster.wait_ready().await?;

    let mut api = Metering::at(cluster.address(1))?;
    api.catch_up().await?;
    let hours = api.rollup("building", "hour", None).await?;
    assert_eq!((hours.len(), sum(hours.iter().map(|row| &row.total)), api.total().await?), (24_000, 9 * ONE, 9 * ONE));
    let (_, stored) = grid.list_values(&KeyRange::prefix("metering/analysis/")).await?;
    assert!(stored.iter().all(|(key, _)| key.contains("/states/")));
    Ok(())
}

#[tokio::test]
async fn totals_go_on_while_the_baskets_are_away_and_late_readings_count_when_they_return() -> Result<()> {
    let builder = cluster(1).grid_only().config("copies = 1");
    let cluster = builder.service(["ingest", "enrichment", "analysis"]).service(["router", "writer"]).start().await?;
    let mut api = Metering::at(cluster.address(2))?;
    api.ingest(0, round(1)).await?;
    api.catch_up().await?;

    cluster.kill(3).await?;
    api.ingest(0, round(0).take(1)).await?;
    api.ingest(0, round(2)).await?;
    eventually("the other meters are counted", async || api.total().await.unwrap() == 49 * ONE).await;
    assert!(api.0.catch_up(CatchUpRequest { wait_ms: 1 }).await?.get_ref().behind.contains("1 meters"));

    cluster.restart(3).await?;
    api.catch_up().await?;
    assert_eq!(api.total().await?, 51 * ONE);
    Ok(())
}

#[tokio::test]
async fn a_level_can_be_asked_for_at_once_from_a_process_that_missed_its_import() -> Result<()> {
    let cluster = cluster(1).service(["ingest"]).start().await?;
    let (mut api, mut other) = (Metering::at(cluster.address(1))?, Metering::at(cluster.address(2))?);
    api.ingest(0, round(0).chain(round(1))).await?;
    api.catch_up().await?;
    assert_eq!(other.total().await?, 50 * ONE);

    cluster.pause(2).await?;
    api.import("street", ["m0,high".into()]).await?;
    api.catch_up().await?;
    // The call is waiting in its socket when the process wakes.
    let (streets, resumed) = tokio::join!(other.rollup("street", "year", None), cluster.resume(2));
    resumed?;
    let streets: Vec<_> = streets?.into_iter().map(|row| format!("{} {}", row.member, row.total)).collect();
    assert_eq!(streets, ["high 1", "unassigned 49"]);
    Ok(())
}

#[tokio::test]
async fn bad_rows_are_refused_by_place_and_cause_while_the_rest_is_stored() -> Result<()> {
    let cluster = cluster(1).start().await?;
    let mut api = Metering::at(cluster.address(1))?;
    let rows = [
        ("m", "2024-03-05T01:00:00Z", "1.5", ""),
        ("m", "2024-03-05T02:00:00Z", "", ""),
        ("m", "2024-03-05T03:00:00Z", "1,5", "not a number"),
        ("m", "2024-03-05 04:00", "2", "no time zone"),
        ("m", "2999-01-01T00:00:00Z", "2", "future"),
        ("m", "2024-02-30T00:00:00Z", "2", "not a time"),
        ("a\nb", "2024-03-05T01:00:00Z", "2", "control character"),
        ("m", "2024-03-05T06:00:00+01:00", "25e-1", ""),
    ];
    let reading = |(meter, time, value, _): (&str, &str, &str, &str)| Reading {
        meter: meter.into(),
        time: time.into(),
        value: value.into(),
        ..Reading::default()
    };
    let request = IngestRequest { readings: rows.map(reading).into(), ..IngestRequest::default() };
    let IngestResponse { stored, empty, refused } = api.0.ingest(request.clone()).await?.into_inner();
    assert_eq!((stored, empty, refused.len()), (2, 1, 5));
    assert!(refused.iter().zip(2..).all(|(row, at)| row.index == at && row.cause.contains(rows[at as usize].3)));

    let uneven =
        ReadingColumns { meters: "m\nn\n".into(), times: vec![START], millionths: vec![1], ..Default::default() };
    let uneven = api.0.ingest(IngestRequest { columns: vec![uneven], ..request.clone() }).await;
    assert_eq!(uneven.unwrap_err().code(), Code::InvalidArgument);
    assert_eq!(api.0.ingest(IngestRequest { load: 9, ..request }).await.unwrap_err().code(), Code::NotFound);

    let table = ["m,Oslo,", "m,Lima,", "n,Oslo,0", "o,Oslo"].map(String::from);
    let imported = api.import("city,multiplier", table.clone()).await?;
    assert_eq!((imported.changed, imported.refused.iter().map(|row| row.index).collect()), (1, vec![1, 2, 3]));
    assert_eq!(api.import("city,multiplier", table).await?.changed, 0);
    api.catch_up().await?;
    assert_eq!(api.total().await?, ONE);
    Ok(())
}

#[tokio::test]
async fn an_act_that_is_sent_twice_is_undone_by_one_void() -> Result<()> {
    let cluster = cluster(1).start().await?;
    let mut api = Metering::at(cluster.address(1))?;
    api.ingest(0, round(0).chain(round(1))).await?;
    let (meter, time, value, reason) = ("m0".into(), text(START + HOUR), "1011".into(), "misread".into());
    let act = SettleRequest { meter, time, value, reason, act: Act::Correct.into(), id: 7, ..Default::default() };
    let load = api.0.settle(act.clone()).await?.get_ref().load;
    assert_eq!(api.0.settle(act).await?.get_ref().load, load);
    api.catch_up().await?;
    assert_eq!(api.total().await?, 60 * ONE);

    api.0.void_load(VoidLoadRequest { load, reason: "read well".into(), id: 8 }).await?;
    api.catch_up().await?;
    assert_eq!(api.total().await?, 50 * ONE);
    let loads = api.0.list_loads(ListLoadsRequest {}).await?.into_inner().loads;
    assert_eq!(loads.iter().map(|load| load.voided_by).collect::<Vec<_>>(), [2, 0]);
    Ok(())
}

#[tokio::test]
async fn a_record_that_does_not_decode_is_a_dead_letter_and_stops_nothing() -> Result<()> {
    let cluster = cluster(1).config("partitions = 1").start().await?;
    let (mut api, grid): (_, Client) = (Metering::at(cluster.address(1))?, cluster.client());
    api.ingest(0, round(1)).await?;
    grid.partition("readings", 0).append(vec!["not a record".into()]).await?;
    api.ingest(0, round(2).chain(round(0))).await?;
    api.catch_up().await?;
    assert_eq!(api.total().await?, 100 * ONE);
    assert_eq!(grid.list_values(&KeyRange::prefix("dead-letters/analysis/")).await?.1.len(), 1);
    Ok(())
}

#[tokio::test]
async fn a_server_does_not_start_with_another_zone_than_its_data() -> Result<()> {
    let cluster = cluster(1).config("timezone = 'Europe/Madrid'").start().await?;
    let (config, data) = (cluster.folder().join("oslo.toml"), cluster.folder().join("oslo"));
    std::fs::write(&config, "timezone = 'Europe/Oslo'")?;
    let (config, data) = (config.to_string_lossy(), data.to_string_lossy());
    let refusal =
        cluster.run(&["service", "ingest", "--listen", "127.0.0.1:0", "--config", &config, "--data", &data]).await;
    assert!(refusal.unwrap_err().to_string().contains("created with \"Europe/Madrid\""));
    Ok(())
}
