//! `tallygrid ingest`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use tallygrid_client::Error;
use tallygrid_pipeline::files::{Event, Input, Reading, ReadingOptions, ReadingsFile};
use tallygrid_pipeline::metering::decimal;
use tokio::runtime::Handle;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use super::load::{Load, Report};
use super::service::{Metering, configured_zone};
use crate::Global;
use crate::output::{Cell, Rows, printable};

/// The readings of each file that a dry run shows.
const SHOWN_READINGS: u64 = 5;
/// How long the rows already read have to be stored after Ctrl-C.
const INTERRUPT_PATIENCE: Duration = Duration::from_secs(2);
const INTERRUPTED: i32 = 130;

#[derive(clap::Args)]
#[command(after_help = "Loading a file again changes nothing, so a load that was cut off can simply be run again.")]
pub struct Args {
    /// CSV or JSON Lines, perhaps gzipped; `-` is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Return once totals and baskets have the readings, and not as soon as they are safely stored
    #[arg(long)]
    wait: bool,
    /// Show how each file is understood and count its rows, without storing anything
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    options: ReadingOptions,
}

pub async fn run(mut args: Args, metering: &Metering, global: &Global) -> Result<()> {
    args.options.check()?;
    // A dry run can do without a server.
    let system = match metering.describe().await {
        Err(Error::NoServer(_)) if args.dry_run => None,
        system => Some(system?),
    };
    if let Some(system) = &system {
        args.options.text.timezone = args.options.text.timezone.or(configured_zone(system)?);
        let (metering, runtime) = (metering.clone(), Handle::current());
        args.options.may_fall = Some(Arc::new(move |meters| runtime.block_on(metering.may_fall(meters))));
    }

    let stop = stop_on_interrupt();
    let mut ingest = Ingest {
        metering,
        partitions: system.filter(|_| !args.dry_run).map(|system| system.partitions),
        counts: None,
        global,
        refused: 0,
        stop: stop.clone(),
    };
    let mut failures = Vec::new();
    for path in &args.files {
        if ingest.partitions.is_some() {
            args.options.stored_quantities = metering.describe().await?.quantities;
        }
        if let Err(error) = ingest.file(path, &args.options).await.with_context(|| name(path)) {
            let ends_all = stop.is_cancelled() || error.is::<Error>();
            failures.push(error);
            if ends_all {
                break;
            }
        }
    }
    let has_loaded = ingest.counts.is_some() && !args.dry_run;
    let shown = ingest.counts.map(Rows::finish);
    if args.wait && has_loaded && !stop.is_cancelled() && !failures.iter().any(|error| error.is::<Error>()) {
        metering.catch_up().await?;
    }
    if let Some(last) = failures.pop() {
        failures.iter().for_each(|error| eprintln!("error: {}", printable(&format!("{error:#}"))));
        return Err(last);
    }
    ensure!(ingest.refused == 0, refusals(ingest.refused, args.dry_run));
    shown.unwrap_or(Ok(()))
}

pub fn refusals(rows: u64, dry_run: bool) -> String {
    match (rows, dry_run) {
        (1, true) => "1 row would be refused".into(),
        (_, true) => format!("{rows} rows would be refused"),
        (1, false) => "1 row was refused; the rest are loaded".into(),
        (_, false) => format!("{rows} rows were refused; the rest are loaded"),
    }
}

pub fn name(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.display().to_string() }
}

/// Ctrl-C is how a live feed ends, so it leaves time to store what has been read and to print the counts.
fn stop_on_interrupt() -> CancellationToken {
    let stop = CancellationToken::new();
    let stopper = stop.clone();
    tokio::spawn(async move {
        if tokio::signal::ctrl_c().await.is_ok() {
            stopper.cancel();
            tokio::time::sleep(INTERRUPT_PATIENCE).await;
            std::process::exit(INTERRUPTED);
        }
    });
    stop
}

struct Ingest<'a> {
    metering: &'a Metering,
    global: &'a Global,
    /// `None` in a dry run.
    partitions: Option<u32>,
    /// Begun with the first file that gets past its survey.
    counts: Option<Rows>,
    refused: u64,
    stop: CancellationToken,
}

impl Ingest<'_> {
    async fn file(&mut self, path: &Path, options: &ReadingOptions) -> Result<()> {
        let file = block_in_place(|| ReadingsFile::survey(Input::open(path, options.text.encoding)?, options))?;
        let report = Arc::new(Report::new(&name(path), file.input().progress().1));
        let (number, outcome) = match self.partitions {
            Some(partitions) => {
                let load = Load::begin(self.metering, partitions, &name(path)).await?;
                (Some(load.number), load.send(file, &report, self.stop.clone()).await)
            }
            None => {
                report.say(&name(path));
                let zone = options.text.timezone.as_ref().unwrap_or(const { &TimeZone::UTC });
                (None, block_in_place(|| rehearse(file, zone, &report, &self.stop)))
            }
        };
        let [loaded, empty, refused] =
            [&report.loaded, &report.empty, &report.refused].map(|count| count.load(Relaxed));
        self.refused += refused;
        let counts =
            self.counts.get_or_insert_with(|| self.global.rows(&["file", "load", "loaded", "empty", "refused"]));
        counts.write([Cell::from(name(path)), number.into(), loaded.into(), empty.into(), refused.into()])?;
        match (outcome, number) {
            (Err(error), Some(load)) if !error.is::<Error>() && !self.stop.is_cancelled() && loaded > 0 => {
                bail!("{error:#}\nThe readings before that are stored; `tallygrid loads void {load}` takes them back.")
            }
            (outcome, _) => outcome,
        }
    }
}

fn rehearse(mut file: ReadingsFile, zone: &TimeZone, report: &Report, stop: &CancellationToken) -> Result<()> {
    let tell = |topic: &str, finding: &str| report.say(&format!("  {topic:<9} {finding}"));
    file.describe().iter().for_each(|(topic, finding)| tell(topic, finding));
    let mut loaded = 0;
    let outcome = file.read(|event| {
        match event {
            Event::Reading(reading) if loaded < SHOWN_READINGS => {
                tell(&format!("line {}", reading.line), &describe(reading, zone)?)
            }
            Event::Pause(_) => ensure!(!stop.is_cancelled(), "interrupted"),
            _ => {}
        }
        loaded += u64::from(matches!(event, Event::Reading(_)));
        report.note(&event);
        Ok(())
    });
    report.loaded.store(loaded, Relaxed);
    outcome
}

fn describe(reading: &Reading, zone: &TimeZone) -> Result<String> {
    let time = |second| {
        Timestamp::from_second(second).map(|instant| instant.display_with_offset(zone.to_offset(instant)).to_string())
    };
    let when = match reading.seconds {
        0 => format!("at {}", time(reading.time)?),
        seconds => format!("from {} to {}", time(reading.time - i64::from(seconds))?, time(reading.time)?),
    };
    let Reading { meter, millionths, quantity, .. } = reading;
    Ok(format!("{meter} {when}: {} {quantity}", decimal::format(*millionths)).trim_end().into())
}
