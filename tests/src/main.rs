//! The chaos suite's command.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Parser, Subcommand};
use tallygrid_cluster::parse_duration;
use tallygrid_tests::{NO_RECOVERY, PLANTED_BUGS, Plan, Run, SCENARIOS, Scenario, Verdict, failover_times};
use tempfile::TempDir;

/// How many seeds a planted bug may take to show.
const PLANTED_SEEDS: u64 = 5;

/// Runs clients against a local tallygrid cluster, breaks it, and checks every answer. Exits 1 on any anomaly.
#[derive(Parser)]
#[command(name = "chaos")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Where each run leaves a folder with its report, histories and logs
    #[arg(long, global = true, value_name = "DIR", default_value = "target/chaos")]
    out: PathBuf,
    /// The cargo profile to build tallygrid with, unless TALLYGRID_BINARY names a binary
    #[arg(long, global = true, default_value = "dev")]
    profile: String,
}

#[derive(Subcommand)]
enum Command {
    /// One run, with any workloads and faults
    Run {
        #[command(flatten)]
        plan: Plan,
        /// Switch on one of the bugs that `list` shows
        #[arg(long, value_name = "NAME", value_parser = PLANTED_BUGS.iter().map(|bug| bug.name).collect::<Vec<_>>())]
        planted_bug: Option<String>,
    },
    /// Run named scenarios
    Scenarios(Selection),
    /// Switch on planted bugs one by one, and fail unless each is caught
    Planted(Selection),
    /// List the scenarios and planted bugs
    List,
    /// Measure how long writes stop when the leader is killed
    Failover {
        #[arg(long, default_value_t = 3)]
        nodes: u32,
        #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
        kills: u32,
    },
}

#[derive(Args)]
struct Selection {
    /// Which ones [default: all]
    names: Vec<String>,
    /// For each, or longer until all of its faults have come up
    #[arg(long, default_value = "10s", value_parser = parse_duration)]
    duration: Duration,
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

impl Selection {
    fn plans(&self, known: &[Scenario]) -> Result<Vec<(&'static str, Plan)>> {
        let find = |name: &String| {
            known.iter().find(|known| known.name == name).with_context(|| format!("`chaos list` shows no {name}"))
        };
        let chosen = if self.names.is_empty() {
            known.iter().collect()
        } else {
            self.names.iter().map(find).collect::<Result<Vec<_>>>()?
        };
        let plan = |scenario: &Scenario| {
            Ok((
                scenario.name,
                Plan {
                    duration: self.duration,
                    every_fault: true,
                    seed: self.seed,
                    ..Plan::from_options(scenario.options)?
                },
            ))
        };
        chosen.into_iter().map(plan).collect()
    }
}

/// A copy of the binary, which no later build can change in the middle of a run.
struct Binary {
    path: PathBuf,
    _folder: TempDir,
}

impl Binary {
    fn build(profile: &str, with_bugs: bool) -> Result<Self> {
        let build = |features| tallygrid_tests::binary(&["--profile", profile, "--features", features]);
        let built = build(if with_bugs { "tallygrid/planted-bugs" } else { "" })?;
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("tallygrid");
        std::fs::copy(&built, &path).with_context(|| format!("cannot copy {}", built.display()))?;
        if with_bugs {
            // So that the binary left in the target folder is one without them.
            build("")?;
        }
        Ok(Self { path, _folder: folder })
    }

    async fn run(&self, plan: &Plan, folder: &Path, planted_bug: Option<&str>) -> Result<Verdict> {
        Run { plan, binary: &self.path, folder, planted_bug }.execute().await
    }
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    tokio::select! {
        passed = execute(Cli::parse()) => Ok(if passed? { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
        // Dropping the run removes its processes and temporary files.
        _ = tokio::signal::ctrl_c() => anyhow::bail!("interrupted"),
    }
}

async fn execute(Cli { command, out, profile }: Cli) -> Result<bool> {
    let mut passed = true;
    let mut judge = |name: &str, verdict: Verdict| {
        let is_clean = verdict.anomalies().next().is_none();
        println!("{} {name}: {verdict}", if is_clean { "passed" } else { "FAILED" });
        passed &= is_clean;
    };
    match command {
        Command::Run { plan, planted_bug } => {
            let name = format!("nodes-{}-seed-{}", plan.nodes, plan.seed);
            let binary = Binary::build(&profile, planted_bug.is_some())?;
            judge(&name, binary.run(&plan, &out.join(&name), planted_bug.as_deref()).await?);
        }
        Command::Scenarios(selection) => {
            let (plans, binary) = (selection.plans(SCENARIOS)?, Binary::build(&profile, false)?);
            for (name, plan) in plans {
                judge(name, binary.run(&plan, &out.join(name), None).await?);
            }
        }
        Command::Planted(selection) => {
            let (plans, binary) = (selection.plans(PLANTED_BUGS)?, Binary::build(&profile, true)?);
            for (bug, plan) in plans {
                passed &= catch(&binary, bug, plan, &out.join(bug)).await?;
            }
        }
        Command::List => {
            for (title, scenarios) in [("Scenarios", SCENARIOS), ("Planted bugs", PLANTED_BUGS)] {
                println!("{title}:");
                scenarios.iter().for_each(|scenario| println!("  {:28}{}", scenario.name, scenario.about));
            }
        }
        Command::Failover { nodes, kills } => {
            let times = failover_times(&Binary::build(&profile, false)?.path, nodes, kills).await?;
            let [least, median, most] = [0, times.len() / 2, times.len() - 1].map(|at| times[at].as_secs_f64());
            println!(
                "Over {kills} kills, writes resumed after {least:.2} s at least, {median:.2} s at the median and {most:.2} s at most."
            );
        }
    }
    Ok(passed)
}

/// A bug counts as caught only by a wrong answer or wrong data, not by a cluster that merely fell over.
async fn catch(binary: &Binary, bug: &str, plan: Plan, folder: &Path) -> Result<bool> {
    for seed in (0..PLANTED_SEEDS).map(|further| plan.seed.wrapping_add(further)) {
        let verdict = binary.run(&Plan { seed, ..plan.clone() }, folder, Some(bug)).await?;
        if let Some(anomaly) =
            verdict.anomalies().find(|anomaly| ![NO_RECOVERY, "no outcome", "undecided"].contains(&anomaly.kind))
        {
            println!(
                "caught {bug} with seed {seed}: {}: {}\n  Report: {}",
                anomaly.kind,
                anomaly.explanation,
                verdict.report.display()
            );
            return Ok(true);
        }
    }
    println!("MISSED {bug} with {PLANTED_SEEDS} seeds");
    Ok(false)
}
