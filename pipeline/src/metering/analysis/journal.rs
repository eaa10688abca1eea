//! A partition's books in the grid: taking them over, and committing to them.
//!
//! A run commits its increments, its pages and its progress as one batch, guarded on the progress, so nothing is counted
//! twice or by two owners. What does not fit that batch is first put under numbers that the progress does not cover yet,
//! where it means nothing. The batch then makes it count, and the increments among it are applied in further batches.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use tallygrid_client::{Batch, Client, KeyRange, Partition};
use tallygrid_proto::limits::{RECORD_OVERHEAD_BYTES, STREAM_CAPACITY_BYTES};
use tallygrid_proto::planted::planted;
use tallygrid_proto::v1::{AnalysisProgress, TotalIncrements};
use tonic::Status;

use super::books::{Books, Mark};
use super::clerk::{Clerk, Entry, part_bytes};
use super::pages::{self, Recovery};
use super::{RUN_BYTES, STAGE};
use crate::compute::compute;
use crate::fence::Fence;
use crate::metering::ledger::increments;
use crate::metering::record::{Record, STREAM};
use crate::metering::stored;

/// A batch takes no more once it has this much, which leaves room for one more part or page.
const BATCH_BYTES: usize = 5 << 20;
/// A snapshot is taken after this much of the stream for each series, so that snapshots cost a small share of the work,
const STREAM_BYTES_PER_SERIES: usize = 1024;
/// but within these bounds: all since the last snapshot stays in the stream, and is read again by the next owner.
const SNAPSHOT_STREAM_BYTES: (usize, usize) = (8 << 20, STREAM_CAPACITY_BYTES as usize / 2);
/// One is also taken after this many further pages,
const SNAPSHOT_PAGES: usize = 1024;
/// or when the pages hold this many states for each series.
const SNAPSHOT_STATES_PER_SERIES: usize = 4;
/// Each commit saves this many series of a snapshot,
const SNAPSHOT_SHARE: u32 = 1500;
/// or more if it would otherwise take over this many commits.
const SNAPSHOT_COMMITS: u32 = 32;
/// How long the stream is given to show a record that the totals include.
const REPLAY_WAIT: Duration = Duration::from_secs(5);

pub const PROGRESS_PREFIX: &str = "metering/progress/";
pub const PAGES_PREFIX: &str = "metering/analysis/";

pub struct Journal {
    fence: Fence,
    stream: Partition,
    prefix: String,
    progress: AnalysisProgress,
    /// The keys of the pages that count.
    pages: Vec<String>,
    snapshot: Option<Snapshot>,
    /// The states that have been saved since the last snapshot began.
    states: usize,
    /// How many pages were left when it ended.
    snapshot_pages: usize,
    stream_bytes: usize,
}

/// A snapshot under way. It saves every series again, a share with each commit, so that no one commit keeps the grid's
/// readers waiting. Then the pages and the records from before it began can go.
struct Snapshot {
    offset: u64,
    old_pages: usize,
    /// The series that it has yet to save. Newer ones were saved when they were added.
    places: Range<u32>,
}

/// The progress of some partitions, all at one version.
pub async fn read_progress(grid: &Client, partitions: Range<u32>) -> Result<Vec<AnalysisProgress>, Status> {
    // A scan, since a read would wait for the shards to get the increments that came with the progress.
    let stored: BTreeMap<_, _> = grid.list_values(&KeyRange::prefix(PROGRESS_PREFIX)).await?.1.into_iter().collect();
    partitions.map(|partition| decode_progress(stored.get(&progress_key(partition)).map(AsRef::as_ref))).collect()
}

impl Journal {
    /// Shuts out any earlier owner, finishes its last run, and recovers its books.
    pub async fn take_over(grid: &Client, partition: u32, owner: &str) -> Result<(Self, Books)> {
        let fence = Fence::read(grid, progress_key(partition)).await?.unguarded_if(planted("unguarded-offset"));
        let progress =
            AnalysisProgress { owner: owner.into(), tenure: fastrand::u64(..), ..decode_progress(fence.value())? };
        let (stream, prefix) = (grid.partition(STREAM, partition), format!("{PAGES_PREFIX}{partition}/"));
        let (pages, snapshot, states, snapshot_pages, stream_bytes) = Default::default();
        let mut journal =
            Self { fence, stream, prefix, progress, pages, snapshot, states, snapshot_pages, stream_bytes };
        journal.write(Batch::new()).await?;

        let (mut recovery, mut outbox, mut leftovers) = (Recovery::default(), VecDeque::new(), Batch::new());
        for (key, value) in grid.list_values(&KeyRange::prefix(&journal.prefix)).await?.1 {
            let (kind, number) = key[journal.prefix.len()..].split_once('/').unwrap_or_default();
            if number.parse::<u64>()? >= journal.progress.next_page {
                if leftovers.delete(&key).encoded_len() >= BATCH_BYTES {
                    journal.write(std::mem::take(&mut leftovers)).await?;
                }
            } else if kind == "outbox" {
                outbox.push_back((key, stored::decode(&value)?));
            } else {
                let page: tallygrid_proto::v1::SeriesStates = stored::decode(&value)?;
                journal.states += page.states.len();
                journal.pages.push(key);
                compute(|| recovery.add_page(page));
            }
        }
        if !leftovers.is_empty() {
            journal.write(leftovers).await?;
        }
        journal.empty_outbox(outbox).await?;
        journal.replay(&mut recovery).await?;
        let books = recovery.finish(Mark { change: journal.progress.change, offset: journal.progress.offset });
        Ok((journal, books))
    }

    /// Notes a record that the books have taken, at the size that the stream counts it for.
    pub fn note_record(&mut self, bytes: usize) {
        self.stream_bytes += bytes + RECORD_OVERHEAD_BYTES as usize;
    }

    /// Commits all that the books have done since the last call.
    pub async fn commit(&mut self, books: &mut Books, clerk: &Clerk) -> Result<()> {
        let share = self.next_share(books);
        let (parts, pages) = compute(|| (books.desk.ledger.drain(), pages::save(books, share)));
        let booked = books.booked();
        let mut next = AnalysisProgress {
            offset: books.mark.offset,
            change: books.mark.change,
            pending: books.pending() as u64,
            booked_offset: booked.offset,
            booked_change: booked.change,
            ..self.progress.clone()
        };

        let mut batch = Batch::new();
        let ended = self.snapshot.take_if(|snapshot| snapshot.places.is_empty());
        if let Some(snapshot) = &ended {
            self.pages.drain(..snapshot.old_pages).for_each(|key| _ = batch.delete(&key));
            self.snapshot_pages = self.pages.len() + pages.len();
            next.replay_offset = snapshot.offset;
        }
        let (mut outbox, mut early) = (VecDeque::new(), Batch::new());
        let (mut included, mut included_bytes) = (Vec::new(), 0);
        for part in parts {
            if batch.encoded_len() + included_bytes < BATCH_BYTES {
                included_bytes += part_bytes(&part);
                included.push(part);
            } else {
                let key = self.number("outbox", &mut next);
                self.put_early(&mut early, &key, stored::encode(&part)).await?;
                outbox.push_back((key, part));
            }
        }
        for page in pages {
            let key = self.number("states", &mut next);
            if batch.encoded_len() + included_bytes < BATCH_BYTES {
                batch.put(&key, stored::encode(&page));
            } else {
                self.put_early(&mut early, &key, stored::encode(&page)).await?;
            }
            self.pages.push(key);
            self.states += page.states.len();
        }
        if !early.is_empty() {
            self.write(early).await?;
        }

        self.progress = AnalysisProgress { outbox: outbox.len() as u32, ..next };
        let parts = Arc::<[_]>::from(included);
        let commit = |batch| clerk.commit(Entry { batch, parts: parts.clone() });
        self.fence.commit_by(batch, stored::encode(&self.progress), commit).await?;
        self.empty_outbox(outbox).await?;
        if ended.is_some() {
            self.release_stream().await?;
        }
        Ok(())
    }

    /// Lets the stream drop what the last snapshot covers.
    pub async fn release_stream(&self) -> Result<()> {
        self.stream.hold(STAGE, self.progress.replay_offset).await?;
        Ok(())
    }

    /// Whether it needs further commits, even if the books do not.
    pub fn is_amid_snapshot(&self) -> bool {
        self.snapshot.is_some()
    }

    /// The places of the series that the next commit saves for a snapshot. Begins one if that is due.
    fn next_share(&mut self, books: &Books) -> Range<u32> {
        let series = books.series.places().end;
        if self.snapshot.is_none() && self.needs_snapshot(series as usize) {
            self.snapshot =
                Some(Snapshot { offset: books.mark.offset, old_pages: self.pages.len(), places: 0..series });
            (self.states, self.stream_bytes) = (0, 0);
        }
        let Some(Snapshot { places, .. }) = &mut self.snapshot else { return 0..0 };
        let end = places.end.min(places.start + SNAPSHOT_SHARE.max(series / SNAPSHOT_COMMITS));
        std::mem::replace(&mut places.start, end)..end
    }

    fn needs_snapshot(&self, series: usize) -> bool {
        let (least, most) = SNAPSHOT_STREAM_BYTES;
        self.stream_bytes >= (series * STREAM_BYTES_PER_SERIES).clamp(least, most)
            || self.pages.len() >= self.snapshot_pages + SNAPSHOT_PAGES
            || self.states > series * SNAPSHOT_STATES_PER_SERIES
    }

    fn number(&self, kind: &str, next: &mut AnalysisProgress) -> String {
        next.next_page += 1;
        format!("{}{kind}/{:020}", self.prefix, next.next_page - 1)
    }

    async fn put_early(&mut self, early: &mut Batch, key: &str, value: Vec<u8>) -> Result<()> {
        if early.put(key, value).encoded_len() >= BATCH_BYTES {
            self.write(std::mem::take(early)).await?;
        }
        Ok(())
    }

    async fn empty_outbox(&mut self, mut outbox: VecDeque<(String, TotalIncrements)>) -> Result<()> {
        ensure!(outbox.len() == self.progress.outbox as usize, "the outbox under {} is damaged", self.prefix);
        while !outbox.is_empty() {
            let mut batch = Batch::new();
            while let Some((key, part)) = outbox.pop_front_if(|_| batch.encoded_len() < BATCH_BYTES) {
                batch.delete(&key);
                increments(&part).for_each(|(key, delta)| _ = batch.add(key, delta));
            }
            self.progress.outbox = outbox.len() as u32;
            self.write(batch).await?;
        }
        Ok(())
    }

    async fn replay(&mut self, recovery: &mut Recovery) -> Result<()> {
        let (mut offset, end) = (self.progress.replay_offset, self.progress.offset);
        while offset < end {
            let records = self.stream.fetch(offset, RUN_BYTES, REPLAY_WAIT).await?.records;
            ensure!(!records.is_empty(), "the stream lacks the record at offset {offset}, which the totals include");
            for bytes in records.iter().take((end - offset) as usize) {
                // One that does not decode was a dead letter the first time.
                compute(|| Record::decode(bytes, offset).map(|record| recovery.add_record(&record)).ok());
                self.note_record(bytes.len());
                offset += 1;
            }
        }
        Ok(())
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        Ok(self.fence.commit(batch, stored::encode(&self.progress)).await?)
    }
}

fn progress_key(partition: u32) -> String {
    format!("{PROGRESS_PREFIX}{partition}")
}

fn decode_progress(value: Option<&[u8]>) -> Result<AnalysisProgress, Status> {
    value.map_or(Ok(AnalysisProgress::default()), stored::decode)
}
