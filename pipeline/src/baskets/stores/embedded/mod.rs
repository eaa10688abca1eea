//! The embedded store: a small log-structured tree for each basket, on RocksDB.
//!
//! A write only appends to each series' bytes in a [`Buffer`]. It needs no log, since the stream keeps every record
//! until a sync has written the buffers out as [segments](segment), together with the ledger. Segments of like size are
//! merged in the background. So RocksDB sees one key for every 4 KiB, and a series lies in a few places.

mod buffer;
mod files;
mod segment;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::{Mutex, RwLock};
use tallygrid_proto::v1::{BasketLedger, ReadBasketResponse};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::{Page, Store};
use crate::baskets::codec;
use crate::baskets::rows::Rows;
use buffer::Buffer;
use files::Files;
use segment::{Segment, least, take};

/// Few, since reads of a basket wait while its share is added.
const RUN_ROWS: u32 = 40_000;
/// While rows arrive, this many segments of like size are merged.
const MERGE_WIDTH: usize = 6;
/// At rest, a segment is merged with the smaller ones once they come to this fraction of it.
const SETTLED_RATIO: u64 = 16;
/// Shorter runs are encoded afresh when they are merged, which saves about 15 bytes on each.
const SHORT_RUN_BYTES: usize = 128;
const PAGE_BYTES: usize = 1 << 20;
/// The most series that one page of a scan takes from a buffer.
const BUFFERED_SERIES: usize = 16_384;

struct Embedded(Arc<Trees>);

struct Trees {
    files: Files,
    baskets: RwLock<BTreeMap<String, Arc<RwLock<Tree>>>>,
    /// Locked through a write, so that a sync cuts between writes.
    ledger: Mutex<Option<BasketLedger>>,
    syncing: Mutex<()>,
    merging: Mutex<()>,
}

#[derive(Default)]
struct Tree {
    buffer: Buffer,
    /// The buffer that is being written out.
    frozen: Arc<Buffer>,
    /// Oldest first, so that readings that came in order need no sorting.
    segments: Vec<Segment>,
}

pub async fn open(folder: PathBuf) -> Result<(Arc<dyn Store>, Option<BasketLedger>)> {
    let (files, mut segments) = spawn_blocking(|| Files::open(folder)).await??;
    segments.sort_by_key(|segment| segment.origin);
    let ledger = files.ledger()?;
    let mut baskets: BTreeMap<String, Arc<RwLock<Tree>>> = BTreeMap::new();
    for basket in ledger.iter().flat_map(|ledger| ledger.baskets.keys()) {
        baskets.insert(basket.clone(), Arc::default());
    }
    for segment in segments {
        baskets.entry(segment.basket.clone()).or_default().write().segments.push(segment);
    }
    let (syncing, merging) = Default::default();
    let trees = Trees { files, baskets: baskets.into(), ledger: ledger.clone().into(), syncing, merging };
    Ok((Arc::new(Embedded(trees.into())), ledger))
}

impl Embedded {
    async fn run<T: Send + 'static>(&self, work: impl FnOnce(&Trees) -> Result<T> + Send + 'static) -> Result<T> {
        let trees = self.0.clone();
        spawn_blocking(move || work(&trees)).await?
    }
}

#[tonic::async_trait]
impl Store for Embedded {
    async fn create(&self, basket: &str) -> Result<()> {
        self.0.baskets.write().entry(basket.into()).or_default();
        Ok(())
    }

    async fn remove(&self, basket: &str) -> Result<()> {
        let basket = basket.to_owned();
        self.run(move |trees| trees.remove(&basket)).await
    }

    async fn write(&self, rows: Vec<Rows>, ledger: &BasketLedger) -> Result<()> {
        let ledger = ledger.clone();
        self.run(move |trees| trees.write(&rows, ledger)).await
    }

    async fn sync(&self) -> Result<()> {
        self.run(Trees::sync).await
    }

    async fn tidy(&self, idle: bool) -> Result<bool> {
        // A long merge must not keep the process from stopping.
        let abandoned = CancellationToken::new();
        let _when_dropped = abandoned.clone().drop_guard();
        self.run(move |trees| trees.merge_once(idle, &abandoned)).await
    }

    async fn read(&self, basket: &str, after: String, only: Vec<String>) -> Result<ReadBasketResponse> {
        let tree = self.0.tree(basket)?;
        self.run(move |trees| if only.is_empty() { trees.scan(&tree, &after) } else { trees.find(&tree, &after, only) })
            .await
    }

    fn run_rows(&self) -> u32 {
        RUN_ROWS
    }

    fn unsynced_series(&self) -> u64 {
        self.0.baskets.read().values().map(|tree| tree.read().buffer.series() as u64).sum()
    }

    fn free_bytes(&self) -> Option<u64> {
        self.0.files.free_bytes()
    }
}

impl Trees {
    fn tree(&self, basket: &str) -> Result<Arc<RwLock<Tree>>> {
        self.baskets.read().get(basket).cloned().with_context(|| format!("the store has no basket {basket}"))
    }

    fn write(&self, rows: &[Rows], ledger: BasketLedger) -> Result<()> {
        let trees = rows.iter().map(|rows| self.tree(&rows.basket)).collect::<Result<Vec<_>>>()?;
        let mut current = self.ledger.lock();
        for (tree, rows) in trees.iter().zip(rows) {
            tree.write().buffer.add(rows);
        }
        *current = Some(ledger);
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        let _syncing = self.syncing.lock();
        let mut frozen = Vec::new();
        let ledger = {
            let ledger = self.ledger.lock();
            for (basket, shared) in self.baskets.read().iter() {
                let mut tree = shared.write();
                // Its rows would be lost, and the ledger would say that they are stored.
                ensure!(tree.frozen.is_empty(), "an earlier sync failed");
                if !tree.buffer.is_empty() {
                    tree.frozen = Arc::new(std::mem::take(&mut tree.buffer));
                    frozen.push((basket.clone(), shared.clone(), tree.frozen.clone()));
                }
            }
            ledger.clone()
        };
        let stage = |(basket, _, buffer): &(String, _, Arc<Buffer>)| {
            self.files.stage(basket, |out| {
                buffer
                    .sorted("", usize::MAX)
                    .into_iter()
                    .try_for_each(|(series, rows)| out.push(series.as_bytes(), rows))
            })
        };
        let segments = frozen.iter().map(stage).collect::<Result<Vec<_>>>()?;
        self.files.commit(&segments, &[], ledger.as_ref())?;
        for ((_, tree, _), segment) in frozen.iter().zip(segments) {
            let mut tree = tree.write();
            tree.frozen = Arc::default();
            tree.segments.push(segment);
        }
        Ok(())
    }

    fn remove(&self, basket: &str) -> Result<()> {
        let _alone = (self.merging.lock(), self.syncing.lock());
        let Some(tree) = self.baskets.write().remove(basket) else { return Ok(()) };
        let segments = tree.read().segments.clone();
        self.files.commit(&[], &segments, None)?;
        self.files.delete(&segments)
    }

    fn merge_once(&self, idle: bool, abandoned: &CancellationToken) -> Result<bool> {
        let _merging = self.merging.lock();
        let due = |tree: &Arc<RwLock<Tree>>| Some((tree.clone(), due_for_merging(tree.read().segments.clone(), idle)?));
        let Some((tree, old)) = self.baskets.read().values().filter_map(due).max_by_key(|(_, old)| old.len()) else {
            return Ok(false);
        };
        let new = self.files.stage(&old[0].basket, |out| {
            let mut cursors = self.files.cursors(&old, false);
            cursors.iter_mut().try_for_each(|cursor| cursor.seek(b""))?;
            let (mut series, mut bytes, mut rows) = (Vec::new(), Vec::new(), Vec::new());
            while let Some(next) = least(&cursors) {
                ensure!(!abandoned.is_cancelled(), "the merge was abandoned");
                next.clone_into(&mut series);
                bytes.clear();
                let runs = take(&mut cursors, &series, &mut bytes)?;
                if runs > 1 && bytes.len() < runs * SHORT_RUN_BYTES {
                    rows.clear();
                    codec::decode(&bytes, &mut rows)?;
                    codec::settle(&mut rows, 0..u64::MAX);
                    bytes = codec::encode(&rows);
                }
                out.push(&series, &bytes)?;
            }
            Ok(())
        })?;
        let new = Segment { origin: old[0].origin, ..new };
        self.files.commit(std::slice::from_ref(&new), &old, None)?;
        {
            let segments = &mut tree.write().segments;
            segments.retain(|segment| !old.contains(segment));
            segments.push(new);
            segments.sort_by_key(|segment| segment.origin);
        }
        self.files.delete(&old)?;
        Ok(true)
    }

    fn find(&self, tree: &RwLock<Tree>, after: &str, mut only: Vec<String>) -> Result<ReadBasketResponse> {
        only.retain(|series| series.as_str() > after);
        let (mut cursors, buffered) = {
            let tree = tree.read();
            let buffered: Vec<_> = only.iter().map(|series| tree.buffered(series)).collect();
            (self.files.cursors(&tree.segments, true), buffered)
        };
        let mut page = Page::<PAGE_BYTES>::default();
        for (series, buffered) in only.into_iter().zip(buffered) {
            let mut rows = Vec::new();
            for cursor in &mut cursors {
                cursor.seek(series.as_bytes())?;
                if let Some((_, found)) = cursor.entry().filter(|(name, _)| *name == series.as_bytes()) {
                    rows.extend_from_slice(found);
                }
            }
            rows.extend_from_slice(&buffered);
            page.push(series, rows);
            if page.is_full() {
                break;
            }
        }
        Ok(page.finish(false))
    }

    fn scan(&self, tree: &RwLock<Tree>, after: &str) -> Result<ReadBasketResponse> {
        let (mut cursors, (buffered, cut)) = {
            let tree = tree.read();
            (self.files.cursors(&tree.segments, false), tree.buffered_after(after))
        };
        let successor = [after.as_bytes(), &[0]].concat();
        cursors.iter_mut().try_for_each(|cursor| cursor.seek(&successor))?;
        let (mut page, mut buffered) = (Page::<PAGE_BYTES>::default(), buffered.into_iter().peekable());
        // Past the last of a cut list, the buffers may have series that are not at hand.
        while !page.is_full() && (!cut || buffered.peek().is_some()) {
            let in_buffer = buffered.peek().map(|(series, _)| series.as_bytes());
            let Some(series) = least(&cursors).into_iter().chain(in_buffer).min() else { break };
            let (series, mut rows) = (str::from_utf8(series)?.to_owned(), Vec::new());
            take(&mut cursors, series.as_bytes(), &mut rows)?;
            rows.extend(buffered.next_if(|(name, _)| *name == series).map(|(_, rows)| rows).unwrap_or_default());
            page.push(series, rows);
        }
        Ok(page.finish(cut))
    }
}

impl Tree {
    fn buffered(&self, series: &str) -> Vec<u8> {
        [self.frozen.rows(series), self.buffer.rows(series)].concat()
    }

    /// About a page of the first buffered series after `after`, and whether there may be more.
    fn buffered_after(&self, after: &str) -> (Vec<(String, Vec<u8>)>, bool) {
        let sorted = [&*self.frozen, &self.buffer].map(|buffer| buffer.sorted(after, BUFFERED_SERIES));
        let mut names: Vec<&str> = sorted.iter().flatten().map(|(series, _)| *series).collect();
        names.sort();
        names.dedup();
        let (mut found, mut bytes) = (Vec::new(), 0);
        for series in names {
            let rows = self.buffered(series);
            bytes += series.len() + rows.len();
            found.push((series.to_owned(), rows));
            if found.len() == BUFFERED_SERIES || bytes >= PAGE_BYTES {
                return (found, true);
            }
        }
        (found, false)
    }
}

/// The segments of a basket that are worth merging now.
fn due_for_merging(mut segments: Vec<Segment>, idle: bool) -> Option<Vec<Segment>> {
    segments.sort_by_key(|segment| segment.bytes);
    let (ratio, width) = if idle { (SETTLED_RATIO, 2) } else { (1, MERGE_WIDTH) };
    // The largest segment that those below it outweigh, and all of those. A row's segment so grows with every merge.
    let mut below = 0;
    let mut count = 0;
    for (at, segment) in segments.iter().enumerate() {
        if segment.bytes <= below * ratio {
            count = at + 1;
        }
        below += segment.bytes;
    }
    segments.truncate(count);
    segments.sort_by_key(|segment| segment.origin);
    (count >= width).then_some(segments)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merging_keeps_segments_few_and_rewrites_each_row_few_times() {
        const SYNCS: u64 = 10_000;
        let (mut segments, mut rewritten) = (Vec::new(), 0);
        for number in 0..SYNCS {
            segments.push(Segment { number, bytes: 100, ..Segment::default() });
            while let Some(old) = due_for_merging(segments.clone(), false) {
                segments.retain(|segment| !old.contains(segment));
                let bytes = old.iter().map(|segment| segment.bytes).sum();
                segments.push(Segment { number: old[0].number, bytes, ..Segment::default() });
                rewritten += bytes;
            }
            assert!(segments.len() <= 16, "{} segments", segments.len());
        }
        assert!(rewritten <= 10 * 100 * SYNCS, "{rewritten} bytes were rewritten");
    }
}
