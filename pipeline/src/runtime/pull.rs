//! Reading a stream partition at the reader's own pace.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use tallygrid_client::{Error, Partition};
use tokio::time::timeout;
use tracing::Span;

use super::Stage;

/// Long, since an idle reader costs one call each time. A record ends the wait at once.
const FETCH_WAIT: Duration = Duration::from_secs(5);
/// Figures are wanted most when the grid is in trouble, so they do not wait long for it.
const LAG_PATIENCE: Duration = Duration::from_millis(500);

/// A reader of one partition. Nothing is fetched until it is asked for.
pub struct Pull {
    stage: Stage,
    number: u32,
    position: Arc<Position>,
    next_offset: u64,
}

/// How far a reader has got, for its stage's lag.
pub(super) struct Position {
    partition: Partition,
    /// The first record that the reader has not finished with.
    offset: AtomicU64,
    end_offset: AtomicU64,
}

/// Consecutive records of a partition.
pub struct Run {
    pub partition: u32,
    /// The first record's offset.
    pub offset: u64,
    pub records: Vec<Bytes>,
    /// Carries the partition and the offset. Do the run's work inside it.
    pub span: Span,
}

impl Run {
    /// The offset after the last record.
    pub fn end(&self) -> u64 {
        self.offset + self.records.len() as u64
    }

    /// The same records as runs of at most `size`.
    pub fn chunks(&self, size: usize) -> impl Iterator<Item = Run> {
        let offsets = (self.offset..).step_by(size);
        self.records.chunks(size).zip(offsets).map(|(records, offset)| Run::new(self.partition, offset, records.into()))
    }

    fn new(partition: u32, offset: u64, records: Vec<Bytes>) -> Self {
        Self { partition, offset, records, span: tracing::info_span!("run", partition, offset) }
    }
}

impl Position {
    /// Asks the grid where the partition ends, since a reader that is paused or stuck does not know.
    pub async fn lag(&self) -> u64 {
        if let Ok(Ok(extent)) = timeout(LAG_PATIENCE, self.partition.describe()).await {
            self.end_offset.fetch_max(extent.end_offset, Relaxed);
        }
        self.end_offset.load(Relaxed).saturating_sub(self.offset.load(Relaxed))
    }
}

impl Stage {
    /// Reads a partition from `offset` on. What it has not read counts as this stage's lag until it is dropped.
    pub fn pull(&self, stream: &str, partition: u32, offset: u64) -> Pull {
        let position = Arc::new(Position {
            partition: self.0.process.grid.partition(stream, partition),
            offset: offset.into(),
            end_offset: offset.into(),
        });
        let mut positions = self.0.positions.lock();
        positions.retain(|position| position.strong_count() > 0);
        positions.push(Arc::downgrade(&position));
        Pull { stage: self.clone(), number: partition, position, next_offset: offset }
    }
}

impl Pull {
    /// Waits for at least one record, and returns about `max_bytes` at most. Also waits while the stage is paused.
    /// Safe to cancel.
    pub async fn next(&mut self, max_bytes: u32) -> Result<Run, Error> {
        let offset = self.next_offset;
        self.position.offset.store(offset, Relaxed);
        loop {
            self.stage.unpaused().await;
            let fetched = self.position.partition.fetch(offset, max_bytes, FETCH_WAIT).await?;
            self.position.end_offset.fetch_max(fetched.end_offset, Relaxed);
            // The pause may have come during the wait.
            if !fetched.records.is_empty() && !self.stage.is_paused() {
                let run = Run::new(self.number, offset, fetched.records);
                self.next_offset = run.end();
                return Ok(run);
            }
        }
    }

    /// Whether the last fetch left records waiting.
    pub fn is_behind(&self) -> bool {
        self.next_offset < self.position.end_offset.load(Relaxed)
    }

    /// The partition, for moving a hold.
    pub fn partition(&self) -> &Partition {
        &self.position.partition
    }
}
