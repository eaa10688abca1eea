//! The stage that turns readings into totals, and their only writer.
//!
//! [`books`] holds the logic and [`journal`] makes it durable, through the [`clerk`]. This module runs one partition: it
//! feeds the books with records, dictionary changes and histories, and decides when to commit.

mod books;
mod clerk;
mod journal;
mod pages;
mod rederive;
#[cfg(test)]
mod tests;

use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use tallygrid_proto::v1::analysis_service_server::AnalysisService;
use tallygrid_proto::v1::{ListProgressRequest, ListProgressResponse};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep_until};
use tonic::{Request, Response, Status};
use tracing::Instrument;

use books::Books;
pub use clerk::Clerk;
use clerk::Turn;
use journal::Journal;
pub use journal::{PAGES_PREFIX, PROGRESS_PREFIX, read_progress};
use rederive::{Rederived, Slice};

use super::enrichment::{Enricher, Enrichment};
use super::record::{Record, STREAM};
use crate::baskets::Reader;
use crate::compute::compute;
use crate::runtime::{Rejected, Run, Runtime, Stage};

pub const STAGE: &str = "analysis";

const RUN_BYTES: u32 = 4 << 20;
/// The books are committed at once when this many cells wait.
const LEDGER_CELLS: usize = 100_000;
/// While a slice is out, no more records are read once this many rows wait for it.
const ARRIVED_ROWS: usize = 1_000_000;
/// A slice is followed by a pause in step with its size, which keeps deriving again to a small share of the machine while
/// readings pour in,
const PAUSE_PER_ROW: Duration = Duration::from_micros(12);
/// unless none has come for this long.
const QUIET: Duration = Duration::from_millis(200);
/// After the baskets could not be read.
const HISTORY_RETRY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Analysis {
    pub runtime: Runtime,
    pub stage: Stage,
    pub baskets: Reader,
    pub enrichment: Option<Enrichment>,
    pub clerk: Clerk,
}

#[tonic::async_trait]
impl AnalysisService for Analysis {
    async fn list_progress(&self, _: Request<ListProgressRequest>) -> Result<Response<ListProgressResponse>, Status> {
        let grid = self.runtime.grid();
        let partitions = read_progress(grid, 0..grid.status().await?.partitions).await?;
        Ok(Response::new(ListProgressResponse { partitions }))
    }
}

impl Analysis {
    /// Runs a partition until something fails. All that it holds in memory is then dropped, and read again from the grid.
    pub async fn run(self, partition: u32) -> Result<()> {
        let enricher = Enricher::find(self.enrichment.clone(), &self.runtime, &self.stage).await;
        self.baskets.registered().await;
        let (journal, mut books) = Journal::take_over(self.runtime.grid(), partition, self.runtime.instance()).await?;
        journal.release_stream().await?;
        if books.mark.change == 0 {
            books.change(&enricher.changes_after(0).await?);
        }
        let now = Instant::now();
        let pace = Pace { turn: Some(self.clerk.next_turn()), next_slice: now, earliest_slice: now, last_record: now };
        Owner { analysis: self, partition, enricher, journal, books, pace }.run().await
    }
}

struct Owner {
    analysis: Analysis,
    partition: u32,
    enricher: Enricher,
    journal: Journal,
    books: Books,
    pace: Pace,
}

struct Pace {
    /// Set while the books have something to commit.
    turn: Option<Turn>,
    next_slice: Instant,
    earliest_slice: Instant,
    last_record: Instant,
}

impl Pace {
    fn due(&self) -> Option<Instant> {
        self.turn.as_ref().map(|turn| turn.due)
    }

    fn slice_due(&self) -> Instant {
        self.next_slice.min(self.last_record + QUIET).max(self.earliest_slice)
    }
}

impl Owner {
    async fn run(mut self) -> Result<()> {
        // As streams, so that a call in flight outlives a turn of the loop.
        let pull = self.analysis.stage.pull(STREAM, self.partition, self.books.mark.offset);
        let mut runs = pin!(stream::unfold(pull, |mut pull| async { Some((pull.next(RUN_BYTES).await, pull)) }));
        let enricher = &self.enricher.clone();
        let mut changes = pin!(stream::try_unfold(self.books.mark.change, |after| async move {
            enricher.changes_after(after).await.map(|changes| Some((changes.clone(), changes.change)))
        }));
        let mut slice_out = JoinSet::new();
        loop {
            let due = self.pace.due();
            tokio::select! {
                biased;
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => self.commit().await?,
                Some(changes) = changes.next(), if slice_out.is_empty() => {
                    self.books.change(&changes?);
                    self.take_turn();
                }
                Some(returned) = slice_out.join_next() => self.finish_slice(returned?)?,
                () = sleep_until(self.pace.slice_due()), if slice_out.is_empty() && self.books.pending() > 0 => {
                    let slice = self.books.cut_slice();
                    let task = rederive(self.analysis.clone(), enricher.clone(), self.partition, slice);
                    slice_out.spawn(task.in_current_span());
                }
                Some(run) = runs.next(), if self.books.arrived_rows() < ARRIVED_ROWS => {
                    let run = run?;
                    self.take(&run).instrument(run.span.clone()).await?;
                }
            }
            self.commit_if_due().await?;
        }
    }

    async fn take(&mut self, run: &Run) -> Result<()> {
        let (started, mut rows) = (Instant::now(), 0);
        // The run gives way to a round that was already waiting for this partition.
        let mut awaited = self.pace.due();
        for (offset, bytes) in (run.offset..).zip(&run.records) {
            let record = match Record::decode(bytes, offset) {
                Ok(record) => record,
                Err(cause) => {
                    let rejected = Rejected { offset, record: bytes.clone(), cause };
                    self.analysis.stage.dead_letters(self.partition, &[rejected]).await?;
                    Record::default()
                }
            };
            let strangers = compute(|| self.books.take(&record));
            if !strangers.is_empty() {
                let names = strangers.iter().map(|(name, _)| name.to_string()).collect();
                let enriched = self.enricher.enrich(names, self.books.mark.change).await?;
                compute(|| self.books.admit(strangers, &enriched))?;
            }
            self.journal.note_record(bytes.len());
            rows += record.rows();
            self.take_turn();
            if awaited.take_if(|due| *due <= Instant::now()).is_some() || self.is_ledger_full() {
                self.commit().await?;
            }
        }
        self.analysis.stage.record(rows, rows, started.elapsed());
        self.pace.last_record = Instant::now();
        Ok(())
    }

    fn finish_slice(&mut self, returned: Result<(Slice, Rederived)>) -> Result<()> {
        match returned {
            Ok((slice, rederived)) => {
                self.pace.next_slice = Instant::now() + PAUSE_PER_ROW.mul_f64(slice.cost_in_rows() as f64);
                self.take_turn();
                compute(|| self.books.finish_slice(slice, rederived))
            }
            Err(error) => {
                tracing::warn!(pending = self.books.pending(), "meters wait for their history: {error:#}");
                self.pace.earliest_slice = Instant::now() + HISTORY_RETRY;
                self.books.abandon_slice();
                Ok(())
            }
        }
    }

    fn is_ledger_full(&self) -> bool {
        self.books.desk.ledger.cells() >= LEDGER_CELLS
    }

    fn take_turn(&mut self) {
        self.pace.turn.get_or_insert_with(|| self.analysis.clerk.next_turn());
    }

    /// A timer is only as fine as a millisecond, which a commit that is already due need not wait for.
    async fn commit_if_due(&mut self) -> Result<()> {
        let is_due = self.pace.due().is_some_and(|due| due <= Instant::now() || self.is_ledger_full());
        if is_due { self.commit().await } else { Ok(()) }
    }

    async fn commit(&mut self) -> Result<()> {
        self.journal.commit(&mut self.books, &self.analysis.clerk).await?;
        self.pace.turn = self.journal.is_amid_snapshot().then(|| self.analysis.clerk.next_turn());
        Ok(())
    }
}

async fn rederive(analysis: Analysis, enricher: Enricher, partition: u32, slice: Slice) -> Result<(Slice, Rederived)> {
    let names = slice.names();
    let histories = analysis.baskets.histories(partition, &names, slice.mark.offset).await?;
    let new = enricher.enrich(names, slice.mark.change).await?;
    let unchanged = slice.old_change == slice.mark.change;
    let old = if unchanged { new.clone() } else { enricher.enrich(slice.names(), slice.old_change).await? };
    Ok(spawn_blocking(move || {
        let rederived = slice.rederive(histories, old, new);
        (slice, rederived)
    })
    .await?)
}
