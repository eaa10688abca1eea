//! `tallygrid meters import`.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use tallygrid_pipeline::files::{DictionaryFile, Input, TextOptions};
use tallygrid_proto::v1::{ImportMetersRequest, MeterRow};
use tokio::task::block_in_place;

use super::ingest::{name, refusals};
use super::load::Report;
use super::service::{Metering, configured_zone, rpc};
use crate::Global;
use crate::output::Cell;

/// A call closes once its rows hold about this much.
const CALL_BYTES: usize = 8 << 20;
/// What a cell takes besides its text.
const CELL_BYTES: usize = 8;
const LOOKALIKES_SHOWN: usize = 10;

#[derive(clap::Args)]
#[command(after_help = "These columns are facts, not levels: from, rollover, multiplier, net, resets, quantity.")]
pub struct Args {
    /// CSV or JSON Lines, perhaps gzipped; `-` is standard input
    file: PathBuf,
    /// Return once the totals have moved to match
    #[arg(long)]
    wait: bool,
    /// Check the rows, without storing anything
    #[arg(long)]
    dry_run: bool,
    /// A column that is not a level, such as an address
    #[arg(long = "ignore-column", value_name = "C")]
    ignored_columns: Vec<String>,
    #[command(flatten)]
    options: TextOptions,
}

pub async fn run(mut args: Args, metering: &Metering, global: &Global) -> Result<()> {
    args.options.timezone = args.options.timezone.or(configured_zone(&metering.describe().await?)?);
    let name = name(&args.file);
    let read =
        || DictionaryFile::read(Input::open(&args.file, args.options.encoding)?, &args.options, &args.ignored_columns);
    let file = block_in_place(read).with_context(|| name.clone())?;
    let report = Report::new(&name, None);
    report.say(&format!("{name}: {}", file.describe()));
    for [level, one, other] in file.lookalikes().into_iter().take(LOOKALIKES_SHOWN) {
        report.say(&format!(
            "warning: `{one}` and `{other}` are two members of {level}. If they are one, spell them alike and import again"
        ));
    }
    let sent = send_dictionary(metering, file, args.dry_run, &report).await;
    let (changed, unchanged) = sent.with_context(|| name.clone())?;
    let refused = report.refused.load(Relaxed);
    drop(report);
    if args.wait && !args.dry_run {
        metering.catch_up().await?;
    }
    let mut counts = global.rows(&["file", "changed", "unchanged", "refused"]);
    counts.write([Cell::from(name), changed.into(), unchanged.into(), refused.into()])?;
    let shown = counts.finish();
    ensure!(refused == 0, refusals(refused, args.dry_run));
    shown
}

/// Returns how many rows told something new, and how many did not.
pub async fn send_dictionary(
    metering: &Metering,
    file: DictionaryFile,
    dry_run: bool,
    report: &Report,
) -> Result<(u64, u64)> {
    file.refused.iter().for_each(|(line, cause)| report.refuse(*line, cause));
    let (mut changed, mut unchanged, mut refused) = (0, 0, Vec::new());
    // A meter's rows travel together, so that the server sees those that contradict each other.
    let mut unsent: Vec<_> = file.lines.into_iter().zip(file.rows).collect();
    unsent.sort_by(|(_, a), (_, b)| a.meter.cmp(&b.meter));
    let mut unsent = unsent.into_iter().peekable();
    while unsent.peek().is_some() {
        let (mut lines, mut rows, mut bytes) = (Vec::new(), Vec::<MeterRow>::new(), 0);
        while let Some((line, row)) =
            unsent.next_if(|(_, row)| bytes < CALL_BYTES || rows.last().is_some_and(|last| last.meter == row.meter))
        {
            bytes += row.cells.iter().chain([&row.meter]).map(|cell| cell.len() + CELL_BYTES).sum::<usize>();
            lines.push(line);
            rows.push(row);
        }
        let request = ImportMetersRequest { columns: file.columns.clone(), rows, dry_run };
        let answer = metering.write(request, rpc!(import_meters)).await?;
        refused.extend(answer.refused.into_iter().map(|row| (lines[row.index as usize], row.cause)));
        changed += answer.changed;
        unchanged += answer.unchanged;
    }
    refused.sort();
    refused.iter().for_each(|(line, cause)| report.refuse(*line, cause));
    Ok((changed, unchanged))
}
