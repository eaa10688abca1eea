//! Totals as the grid holds them, once or live.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use foldhash::HashMap;
use tallygrid_client::{Error, KeyRange};
use tallygrid_proto::v1::{RollupRequest, RollupResponse, Total};
use tokio::time::{Instant, timeout_at};
use tonic::Status;

use super::{PAGE_ROWS, Pages, Sources, level_place, overlap, send};
use crate::metering::calendar::{Calendar, DAY, Window};
use crate::metering::catalog::Outline;
use crate::metering::decimal;
use crate::metering::dictionary::ALL;
use crate::metering::totals::{self, Sum, TotalKey};

/// A live view is sent no more often than this.
const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);

/// A member, the start of a period, and a quantity: the order of a rollup's rows.
pub type Cell = (String, i64, String);

/// Which totals are asked for.
pub struct Selection {
    pub calendar: Calendar,
    pub window: Window,
    /// Whole periods.
    pub range: Range<i64>,
}

impl Selection {
    pub fn new(outline: &Outline, request: &RollupRequest) -> Result<Self, Status> {
        let calendar = outline.calendar.clone();
        let window = request.window.parse().map_err(Status::invalid_argument)?;
        let range = calendar.parse_range(&request.from, &request.to).map_err(Status::invalid_argument)?;
        let range = calendar.period(window, range.start).start..calendar.period(window, range.end - 1).end;
        Ok(Self { calendar, window, range })
    }

    pub fn total(&self, (member, start, quantity): Cell, sum: Sum) -> Total {
        Total {
            member,
            period: self.calendar.label(self.window, start),
            quantity,
            total: decimal::format(sum.amount),
            covered_seconds: sum.seconds,
            period_seconds: self.calendar.period(self.window, start).end - start,
        }
    }
}

/// The selected counters of one level.
pub struct Counters {
    pub selection: Selection,
    pub sums: BTreeMap<Cell, Sum>,
    level_prefix: String,
    keys: KeyRange,
    periods: HashMap<String, Option<Range<i64>>>,
}

impl Counters {
    pub fn new(outline: &Outline, request: &RollupRequest) -> Result<Self, Status> {
        let RollupRequest { level, member, .. } = request;
        if level != ALL {
            level_place(outline, level)?;
        }
        let selection = Selection::new(outline, request)?;
        let Selection { calendar, window, range } = &selection;
        if !outline.layout.windows.contains(&window.to_string()) {
            let kept = outline.layout.windows.join(", ");
            return Err(Status::failed_precondition(format!(
                "totals are kept by {kept}: add the window `{window}` first"
            )));
        }
        let level_prefix = totals::level_prefix(level, *window);
        let keys = match member.as_str() {
            "" if level != ALL => KeyRange::prefix(&level_prefix),
            _ => {
                let prefix = totals::member_prefix(level, *window, if member.is_empty() { ALL } else { member });
                // A day's margin, since labels are out of order where the clocks go back.
                let bound = |time| format!("{prefix}{}", calendar.label(*window, time));
                KeyRange { start: bound(range.start - DAY), end: bound(range.end + DAY), prefix, limit: 0 }
            }
        };
        Ok(Self { selection, sums: BTreeMap::new(), level_prefix, keys, periods: HashMap::default() })
    }

    /// Reads the sums afresh, and returns their version.
    pub async fn read(&mut self, sources: &Sources) -> Result<u64, Status> {
        let (version, counters) = sources.grid.list_counters(&self.keys).await?;
        self.sums.clear();
        for page in counters.chunks(PAGE_ROWS) {
            page.iter().for_each(|(key, total)| _ = self.add(key, *total));
            tokio::task::consume_budget().await;
        }
        self.sums.retain(|_, sum| sum.seconds != 0);
        Ok(version)
    }

    /// Adds to a counter, and returns its cell if it is selected.
    fn add(&mut self, key: &str, delta: i128) -> Option<Cell> {
        let TotalKey { member, period, quantity, is_coverage } =
            TotalKey::parse(key.strip_prefix(&self.level_prefix)?)?;
        let Selection { calendar, window, range } = &self.selection;
        let period = self.periods.entry(period.into()).or_insert_with(|| calendar.labelled(*window, period));
        let cell = (member, period.as_ref().filter(|period| !overlap(period, range).is_empty())?.start, quantity);
        *self.sums.entry(cell.clone()).or_default() +=
            if is_coverage { Sum { amount: 0, seconds: delta as i64 } } else { Sum { amount: delta, seconds: 0 } };
        Some(cell)
    }

    async fn send(&self, cells: impl IntoIterator<Item = Cell>, pages: &Pages<RollupResponse>) -> Result<(), Status> {
        let total = |cell| {
            let sum = self.sums.get(&cell).copied().unwrap_or_default();
            self.selection.total(cell, sum)
        };
        let mut cells = cells.into_iter().peekable();
        loop {
            let totals = cells.by_ref().take(PAGE_ROWS).map(total).collect();
            send(pages, RollupResponse { totals }).await?;
            if cells.peek().is_none() {
                return Ok(());
            }
        }
    }
}

pub async fn rollup(sources: &Sources, request: &RollupRequest, pages: &Pages<RollupResponse>) -> Result<(), Status> {
    // Levels and windows are only ever added, so a request that this process's dictionary accepts needs no newer one.
    let mut counters = match sources.catalog.known_outline().and_then(|outline| Counters::new(&outline, request)) {
        Ok(counters) => counters,
        Err(_) => Counters::new(&sources.catalog.outline().await?, request)?,
    };
    loop {
        // When a watch has fallen behind, rows that have gone meanwhile must be sent too.
        let mut cells: BTreeSet<Cell> = counters.sums.keys().cloned().collect();
        let version = counters.read(sources).await?;
        cells.extend(counters.sums.keys().cloned());
        counters.send(cells, pages).await?;
        if !request.follow {
            return Ok(());
        }
        follow(sources, &mut counters, version, pages).await?;
    }
}

/// Sends rows as they change, and returns when the counters must be read again.
async fn follow(
    sources: &Sources,
    counters: &mut Counters,
    version: u64,
    pages: &Pages<RollupResponse>,
) -> Result<(), Status> {
    let mut watch = match sources.grid.watch(&counters.keys.prefix, Some(version)).await {
        Err(Error::TooOld(_)) => return Ok(()),
        watch => watch?,
    };
    loop {
        let (mut changed, due) = (BTreeSet::new(), Instant::now() + FOLLOW_INTERVAL);
        while Instant::now() < due
            && let Ok(batch) = timeout_at(due, watch.next()).await
        {
            let batch = match batch {
                Ok(batch) if batch.counter_deletes.is_empty() => batch,
                Ok(_) | Err(Error::TooOld(_)) => return Ok(()),
                Err(error) => return Err(error.into()),
            };
            changed.extend(batch.increments.iter().filter_map(|add| counters.add(&add.key, add.delta.into())));
        }
        if !changed.is_empty() {
            counters.send(changed, pages).await?;
        }
    }
}
