//! The RocksDB database under the embedded store.
//!
//! The family `blocks` holds the segments, each ingested as a file of its own and never compacted. The default family
//! holds the ledger and lists the segments that count, so one synced batch commits rows and offsets together.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result};
use prost::Message;
use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, Cache, ColumnFamily, DB, IngestExternalFileOptions, Options, ReadOptions,
    WriteBatch, WriteOptions,
};
use tallygrid_proto::v1::BasketLedger;

use super::segment::{BLOCK_BYTES, Cursor, Segment, SegmentWriter, first_key};
use crate::store::rocksdb_options;

const BLOCKS: &str = "blocks";
const LEDGER_KEY: &[u8] = b"ledger";
const SEGMENT_PREFIX: &[u8] = b"segment/";
const CACHE_BYTES: usize = 64 << 20;
/// RocksDB reserves this much disk for its log, and the log takes only ledgers.
const WRITE_BUFFER_BYTES: usize = 256 << 10;

pub struct Files {
    db: DB,
    block_options: Options,
    /// Where segments are written, before they are ingested.
    staging: PathBuf,
    next_number: AtomicU64,
}

impl Files {
    /// Also returns the segments that count. Any others are left from a crash, and are deleted.
    pub fn open(folder: PathBuf) -> Result<(Self, Vec<Segment>)> {
        let mut table = BlockBasedOptions::default();
        table.set_block_size(BLOCK_BYTES / 2);
        table.set_block_cache(&Cache::new_lru_cache(CACHE_BYTES));
        // Otherwise the indexes stay in memory, which then grows with the readings.
        table.set_cache_index_and_filter_blocks(true);
        table.set_index_type(BlockBasedIndexType::TwoLevelIndexSearch);
        let mut block_options = rocksdb_options();
        block_options.set_block_based_table_factory(&table);
        block_options.set_disable_auto_compactions(true);
        let mut options = rocksdb_options();
        options.set_write_buffer_size(WRITE_BUFFER_BYTES);
        options.set_db_write_buffer_size(WRITE_BUFFER_BYTES * 2);
        options.set_manifest_preallocation_size(WRITE_BUFFER_BYTES);

        fs::create_dir_all(&folder)?;
        let families = [("default", options.clone()), (BLOCKS, block_options.clone())];
        let db = DB::open_cf_with_opts(&options, &folder, families)?;
        let staging = folder.join("staging");
        if staging.exists() {
            fs::remove_dir_all(&staging)?;
        }
        fs::create_dir(&staging)?;

        let listed = db.prefix_iterator(SEGMENT_PREFIX).map(|entry| Ok(Segment::decode(&*entry?.1)?));
        let segments = listed.collect::<Result<Vec<_>>>()?;
        let files = Self { db, block_options, staging, next_number: 0.into() };
        let mut next = 0;
        for segment in &segments {
            files.delete_files(next, segment.number)?;
            next = segment.number + 1;
        }
        files.delete_files(next, u64::MAX)?;
        files.next_number.store(next, Relaxed);
        Ok((files, segments))
    }

    pub fn ledger(&self) -> Result<Option<BasketLedger>> {
        Ok(self.db.get(LEDGER_KEY)?.map(|bytes| BasketLedger::decode(&*bytes)).transpose()?)
    }

    /// Writes a segment, which does not count until it is committed.
    pub fn stage(&self, basket: &str, fill: impl FnOnce(&mut SegmentWriter) -> Result<()>) -> Result<Segment> {
        let number = self.next_number.fetch_add(1, Relaxed);
        let mut writer = SegmentWriter::create(&self.block_options, &self.staged_path(number), number)?;
        fill(&mut writer)?;
        Ok(Segment { number, basket: basket.into(), bytes: writer.finish()?, origin: number })
    }

    /// Atomically and durably adds staged segments, stops counting others, and replaces the ledger.
    pub fn commit(&self, added: &[Segment], removed: &[Segment], ledger: Option<&BasketLedger>) -> Result<()> {
        if !added.is_empty() {
            let mut options = IngestExternalFileOptions::default();
            options.set_move_files(true);
            let paths = added.iter().map(|segment| self.staged_path(segment.number)).collect();
            self.db.ingest_external_file_cf_opts(self.blocks(), &options, paths)?;
        }
        let key = |segment: &Segment| [SEGMENT_PREFIX, &first_key(segment.number)].concat();
        let mut batch = WriteBatch::default();
        added.iter().for_each(|segment| batch.put(key(segment), segment.encode_to_vec()));
        removed.iter().for_each(|segment| batch.delete(key(segment)));
        if let Some(ledger) = ledger {
            batch.put(LEDGER_KEY, ledger.encode_to_vec());
        }
        let mut synced = WriteOptions::default();
        synced.set_sync(true);
        Ok(self.db.write_opt(batch, &synced)?)
    }

    /// Frees the space of segments that no longer count.
    pub fn delete(&self, segments: &[Segment]) -> Result<()> {
        segments.iter().try_for_each(|segment| self.delete_files(segment.number, segment.number + 1))
    }

    /// `cached` is for look-ups. A pass over everything would only push out what they need.
    pub fn cursors(&self, segments: &[Segment], cached: bool) -> Vec<Cursor<'_>> {
        let cursor = |segment: &Segment| {
            let mut options = ReadOptions::default();
            options.set_iterate_upper_bound(first_key(segment.number + 1));
            options.fill_cache(cached);
            Cursor::new(self.db.raw_iterator_cf_opt(self.blocks(), options), segment.number)
        };
        segments.iter().map(cursor).collect()
    }

    pub fn free_bytes(&self) -> Option<u64> {
        let disk = nix::sys::statvfs::statvfs(&self.staging).ok()?;
        Some(disk.blocks_available() as u64 * disk.fragment_size() as u64)
    }

    fn delete_files(&self, from: u64, to: u64) -> Result<()> {
        if from == to {
            return Ok(());
        }
        self.db.delete_file_in_range_cf(self.blocks(), first_key(from), first_key(to)).context("deleting segments")
    }

    fn staged_path(&self, number: u64) -> PathBuf {
        self.staging.join(format!("{number}.sst"))
    }

    fn blocks(&self) -> &ColumnFamily {
        self.db.cf_handle(BLOCKS).expect("the family is made when the database opens")
    }
}
