//! Rebuilds every total from the baskets, and compares. Readings may keep coming, as long as there is a moment
//! with no meter pending and no commit under way.

use std::time::Duration;

use foldhash::{HashMap, HashMapExt};
use tallygrid_client::{Batch, KeyRange};
use tallygrid_proto::v1::{AnalysisProgress, CounterDifference, VerifyResponse};
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::{Query, Scope, Sources};
use crate::fence::Fence;
use crate::metering::analysis::read_progress;
use crate::metering::dictionary::profiles;
use crate::metering::ledger::{Ledger, increments};
use crate::metering::rules::derive;
use crate::metering::totals;

/// Every repair writes it, so that two at once cannot both correct the same difference.
const REPAIR_KEY: &str = "metering/repair";
const LISTED_DIFFERENCES: usize = 1000;
const REPAIR_BATCH_BYTES: usize = 4 << 20;
/// The ledger is drained when this many cells wait.
const LEDGER_CELLS: usize = 500_000;
const SETTLE_PATIENCE: Duration = Duration::from_secs(60);
const SETTLE_POLL: Duration = Duration::from_millis(10);

pub fn verify(query: &Query, repair: bool) -> Result<VerifyResponse, Status> {
    let sources = &*query.sources;
    let mut fence = query.wait(Fence::read(&sources.grid, REPAIR_KEY.into()))?;
    let busy = "analysis has not been at rest for a minute, or is not running: verify when readings come more slowly";
    let settled = async { timeout(SETTLE_PATIENCE, settled_totals(sources)).await };
    let (progress, stored) = query.wait(async { settled.await.map_err(|_| Status::failed_precondition(busy))? })?;
    query.wait(sources.catalog.refresh())?;

    // Each counter as stored, and as rebuilt.
    let mut counters: HashMap<String, (i128, i128)> = HashMap::with_capacity(stored.len());
    counters.extend(stored.into_iter().map(|(key, total)| (key, (total, 0))));
    let mut drain = |ledger: &mut Ledger| {
        for (key, delta) in ledger.drain().iter().flat_map(increments) {
            counters.entry(key.into()).or_default().1 += i128::from(delta);
        }
    };
    let (mut ledger, mut meters) = (Ledger::default(), 0);
    query.read_histories(
        progress.iter().map(|progress| progress.offset).collect(),
        &Scope::default(),
        |mut page| {
            let enriched = query.join(&mut page, progress[0].change);
            let routes = ledger.routes(&enriched).map_err(|error| Status::data_loss(error.to_string()))?;
            for (((_, rows), profile), route) in page.iter().zip(profiles(&enriched)).zip(routes) {
                ledger.book(route, &derive(rows, profile).steps);
                if ledger.cells() >= LEDGER_CELLS {
                    drain(&mut ledger);
                }
            }
            meters += page.len() as u64;
            Ok(())
        },
    )?;
    drain(&mut ledger);

    let mut differences: Vec<_> = counters.iter().filter(|(_, (stored, rebuilt))| stored != rebuilt).collect();
    differences.sort_unstable();
    if repair {
        query.wait(correct(&mut fence, differences.iter().map(|(key, (stored, rebuilt))| (*key, rebuilt - stored))))?;
    }
    let listed = differences.iter().take(LISTED_DIFFERENCES).map(|(key, (stored, rebuilt))| CounterDifference {
        key: key.to_string(),
        stored: stored.to_string(),
        rebuilt: rebuilt.to_string(),
    });
    let (counters, difference_count) = (counters.len() as u64, differences.len() as u64);
    Ok(VerifyResponse { meters, counters, difference_count, differences: listed.collect() })
}

/// All totals, at a moment when they are exactly the records before each partition's offset under one dictionary.
async fn settled_totals(sources: &Sources) -> Result<(Vec<AnalysisProgress>, Vec<(String, i128)>), Status> {
    let partitions = sources.stream.partitions().await?.len() as u32;
    loop {
        let progress = read_progress(&sources.grid, 0..partitions).await?;
        if progress.iter().all(|each| each.pending == 0 && each.outbox == 0 && each.change == progress[0].change)
            && progress[0].change > 0
        {
            let mut scan = sources.grid.scan_counters(&KeyRange::prefix(totals::PREFIX)).await?;
            // The scan's version lies between the two reads.
            if progress == read_progress(&sources.grid, 0..partitions).await? {
                let mut counters = Vec::new();
                while let Some(page) = scan.next_page().await? {
                    counters.extend(page);
                }
                return Ok((progress, counters));
            }
        }
        sleep(SETTLE_POLL).await;
    }
}

/// Adds what each counter lacks. That commutes with whatever analysis has added since.
async fn correct(fence: &mut Fence, shortfalls: impl Iterator<Item = (&String, i128)>) -> Result<(), Status> {
    let mut commit = async |batch| match fence.commit(batch, fastrand::u64(..).to_le_bytes().into()).await {
        Err(tallygrid_client::Error::GuardFailed(_)) => {
            Err(Status::aborted("another repair ran meanwhile: verify again"))
        }
        committed => Ok(committed?),
    };
    let mut batch = Batch::new();
    for (key, shortfall) in shortfalls {
        for delta in totals::deltas(shortfall) {
            if batch.add(key, delta).encoded_len() >= REPAIR_BATCH_BYTES {
                commit(std::mem::take(&mut batch)).await?;
            }
        }
    }
    if batch.is_empty() { Ok(()) } else { commit(batch).await }
}
