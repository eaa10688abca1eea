//! Commands on the stages of any pipeline: `stats`, `pause`, `resume` and `dead-letters`.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Subcommand;
use futures::future::join_all;
use tallygrid_client::{Client, Error};
use tallygrid_proto::v1::stage_service_client::StageServiceClient;
use tallygrid_proto::v1::{
    ClearDeadLettersRequest, GetReadinessRequest, GetStatsRequest, GetStatsResponse, ListDeadLettersRequest,
    SetPausedRequest, StageStats,
};

use crate::Global;
use crate::output::{Cell, printable};

/// For a process that another says is alive.
const PEER_PATIENCE: Duration = Duration::from_secs(2);
const COLUMNS: [&str; 19] = [
    "stage",
    "instance",
    "in",
    "out",
    "lag",
    "queue",
    "pool",
    "batches",
    "batch_mean",
    "batch_p99",
    "mean_ms",
    "p75_ms",
    "p90_ms",
    "p95_ms",
    "p99_ms",
    "crashes",
    "recent_crashes",
    "dead_letters",
    "state",
];

#[derive(Subcommand)]
pub enum Command {
    /// Show the figures of every stage in every process
    Stats {
        /// How far back recent_crashes looks, such as 30s or 2h
        #[arg(long, value_name = "TIME", default_value = "1m", value_parser = tallygrid_cluster::parse_duration)]
        window: Duration,
    },
    /// Pause a stage in every process; its backlog waits in the stream
    Pause { stage: String },
    /// Resume a paused stage
    Resume { stage: String },
    /// Show the messages that stages could not handle
    DeadLetters {
        /// Only this stage's
        #[arg(long)]
        stage: Option<String>,
        /// Forget them instead
        #[arg(long)]
        clear: bool,
    },
}

pub async fn run(command: Command, global: &Global) -> Result<()> {
    let client = global.client()?;
    match command {
        Command::Stats { window } => show(global, &processes(client, window).await?),
        Command::Pause { stage } => set_paused(client, SetPausedRequest { stage, paused: true }).await,
        Command::Resume { stage } => set_paused(client, SetPausedRequest { stage, paused: false }).await,
        Command::DeadLetters { stage, clear: false } => dead_letters(global, &client, stage.unwrap_or_default()).await,
        Command::DeadLetters { stage, clear: true } => {
            let request = &ClearDeadLettersRequest { stage: stage.unwrap_or_default() };
            let clear = |channel| async { StageServiceClient::new(channel).clear_dead_letters(request.clone()).await };
            eprintln!("{} dead letters forgotten", client.call(clear).await?.cleared);
            Ok(())
        }
    }
}

/// The figures of the first process that answers, and of those that it knows.
pub async fn processes(client: Client, window: Duration) -> Result<Vec<(Client, GetStatsResponse)>> {
    let request = GetStatsRequest { window_seconds: window.as_secs() };
    let ask = async |client: Client| {
        let stats =
            client.call(|channel| async move { StageServiceClient::new(channel).get_stats(request).await }).await?;
        Ok::<_, Error>((client, stats))
    };
    let first = ask(client).await?;
    let peers = first.1.peers.clone();
    let answers = join_all(peers.iter().map(async |peer| ask(first.0.at([peer], PEER_PATIENCE)?).await)).await;
    let mut processes = vec![first];
    for (peer, answer) in peers.iter().zip(answers) {
        match answer {
            Ok(process) => processes.push(process),
            Err(_) => eprintln!("{} does not answer, and is left out", printable(peer)),
        }
    }
    Ok(processes)
}

/// Why processes of the pipeline are not ready, as far as they answer.
pub async fn obstacles(client: &Client) -> Vec<String> {
    let get_stats = |channel| async { StageServiceClient::new(channel).get_stats(GetStatsRequest::default()).await };
    let Ok(GetStatsResponse { instance, peers, .. }) = client.call(get_stats).await else { return Vec::new() };
    let get_readiness =
        |channel| async { StageServiceClient::new(channel).get_readiness(GetReadinessRequest {}).await };
    let ask = async |address: String| {
        let process = if address == instance { client.clone() } else { client.at([&address], PEER_PATIENCE).ok()? };
        let obstacle = process.call(get_readiness).await.ok()?.obstacle?;
        Some(format!("{address} is not ready: {obstacle}"))
    };
    join_all([instance.clone()].into_iter().chain(peers).map(ask)).await.into_iter().flatten().collect()
}

pub fn show(global: &Global, processes: &[(Client, GetStatsResponse)]) -> Result<()> {
    let mut stages: Vec<_> = processes
        .iter()
        .flat_map(|(_, process)| process.stages.iter().map(|stats| (stats, &process.instance)))
        .collect();
    stages.sort_by_key(|(stats, instance)| (&stats.stage, *instance));
    let mut rows = global.rows(&COLUMNS);
    stages.into_iter().try_for_each(|(stats, instance)| rows.write(cells(stats, instance)))?;
    rows.finish()
}

fn cells<'a>(stats: &'a StageStats, instance: &'a str) -> [Cell<'a>; COLUMNS.len()] {
    let (size, time) = (stats.batch_size.unwrap_or_default(), stats.execution_seconds.unwrap_or_default());
    let millis = |seconds: f64| Cell::number(format!("{:.3}", seconds * 1e3));
    [
        (&stats.stage).into(),
        instance.into(),
        stats.messages_in.into(),
        stats.messages_out.into(),
        stats.lag.into(),
        stats.queue_depth.into(),
        stats.pool_size.into(),
        stats.batches.into(),
        Cell::number(format!("{:.1}", size.mean)),
        Cell::number(size.p99),
        millis(time.mean),
        millis(time.p75),
        millis(time.p90),
        millis(time.p95),
        millis(time.p99),
        stats.crashes.into(),
        stats.recent_crashes.into(),
        stats.dead_letters.into(),
        match (stats.paused, stats.waiting.as_str()) {
            (true, _) => "paused".into(),
            (false, "") => "running".into(),
            (false, cause) => format!("waiting: {cause}").into(),
        },
    ]
}

async fn set_paused(client: Client, request: SetPausedRequest) -> Result<()> {
    let processes = processes(client, Duration::ZERO).await?;
    let (client, _) = processes
        .iter()
        .find(|(_, process)| process.stages.iter().any(|stats| stats.stage == request.stage))
        .with_context(|| {
            let names: BTreeSet<_> =
                processes.iter().flat_map(|(_, process)| &process.stages).map(|stats| &*stats.stage).collect();
            format!("no stage is named `{}`; there are {}", request.stage, Vec::from_iter(names).join(", "))
        })?;
    client.call(|channel| async { StageServiceClient::new(channel).set_paused(request.clone()).await }).await?;
    Ok(())
}

async fn dead_letters(global: &Global, client: &Client, stage: String) -> Result<()> {
    let request = &ListDeadLettersRequest { stage };
    let mut pages = client
        .call(|channel| async { StageServiceClient::new(channel).list_dead_letters(request.clone()).await })
        .await?;
    let mut rows = global.rows(&["stage", "partition", "offset", "cause", "excerpt"]);
    while let Some(page) = pages.message().await.map_err(Error::from)? {
        for letter in page.letters {
            let excerpt = Cell::Text(String::from_utf8_lossy(&letter.excerpt));
            rows.write([
                letter.stage.into(),
                letter.partition.into(),
                letter.offset.into(),
                letter.cause.into(),
                excerpt,
            ])?;
        }
    }
    rows.finish()
}
