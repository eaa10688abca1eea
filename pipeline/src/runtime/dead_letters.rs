//! The messages that a stage could not handle. They are kept in the grid under their offsets, so a replay adds none.

use anyhow::Result;
use bytes::Bytes;
use prost::Message;
use tallygrid_client::{Batch, Client, Error, KeyRange};
use tallygrid_proto::v1::DeadLetter;

use super::Stage;

const PREFIX: &str = "dead-letters/";
/// For each stage and partition. Older ones are deleted.
const KEPT_LETTERS: usize = 10_000;
/// A stage looks for letters to delete after its first, and then after every this many.
const TRIM_INTERVAL_LETTERS: u64 = 2_500;
const EXCERPT_BYTES: usize = 1024;
/// Keeps a batch under the grid's limit.
const LETTERS_IN_BATCH: usize = 2_000;

/// A record that a stage gives up on.
pub struct Rejected {
    pub offset: u64,
    pub record: Bytes,
    pub cause: anyhow::Error,
}

impl Stage {
    /// Adds records to the dead-letter list. Call it before the stage's offset passes them.
    pub async fn dead_letters(&self, partition: u32, rejected: &[Rejected]) -> Result<()> {
        let grid = &self.0.process.grid;
        let prefix = format!("{PREFIX}{}/{partition:05}/", self.name());
        for rejected in rejected.chunks(LETTERS_IN_BATCH) {
            let mut batch = Batch::new();
            for Rejected { offset, record, cause } in rejected {
                let mut cause = format!("{cause:#}");
                cause.truncate(cause.floor_char_boundary(EXCERPT_BYTES));
                tracing::debug!(offset, cause, "dead letter");
                let excerpt = record.slice(..record.len().min(EXCERPT_BYTES));
                let letter = DeadLetter { stage: self.name().into(), partition, offset: *offset, cause, excerpt };
                batch.put(&format!("{prefix}{offset:020}"), letter.encode_to_vec());
            }
            grid.commit(batch).await?;
            let (before, after) = self.0.metrics.lock().add_dead_letters(rejected.len());
            if before.div_ceil(TRIM_INTERVAL_LETTERS) != after.div_ceil(TRIM_INTERVAL_LETTERS) {
                delete_oldest(grid, &KeyRange::prefix(&prefix), KEPT_LETTERS).await?;
            }
        }
        Ok(())
    }
}

/// The keys of one stage's letters, or of all if the name is empty.
pub fn range(stage: &str) -> KeyRange {
    KeyRange::prefix(if stage.is_empty() { PREFIX.into() } else { format!("{PREFIX}{stage}/") })
}

/// Deletes all but the last `kept` letters of a range, and returns how many that was.
pub async fn delete_oldest(grid: &Client, range: &KeyRange, kept: usize) -> Result<usize, Error> {
    let (_, letters) = grid.list_values(range).await?;
    let oldest = &letters[..letters.len().saturating_sub(kept)];
    for letters in oldest.chunks(LETTERS_IN_BATCH) {
        let mut batch = Batch::new();
        for (key, _) in letters {
            batch.delete(key);
        }
        grid.commit(batch).await?;
    }
    Ok(oldest.len())
}
