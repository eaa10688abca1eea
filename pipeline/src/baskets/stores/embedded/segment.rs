//! A segment: series of one basket in byte order, in one immutable SST file.
//!
//! A key is the segment's number and the last name in its block. A block is entries of
//! `length of name, length of rows, name, rows`, with lengths as varints, and never splits a series.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use prost::encoding::{decode_varint, encode_varint};
use rocksdb::{DBRawIterator, Options, SstFileWriter};

/// Small, since looking up one series reads a whole block of each segment.
pub const BLOCK_BYTES: usize = 4096;
/// Nobody waits for a segment, so its writer lets other threads have the core this often.
const BLOCKS_PER_TURN: u64 = 32;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Segment {
    #[prost(uint64, tag = "1")]
    pub number: u64,
    #[prost(string, tag = "2")]
    pub basket: String,
    #[prost(uint64, tag = "3")]
    pub bytes: u64,
    /// The number of the first segment that held any of its rows.
    #[prost(uint64, tag = "4")]
    pub origin: u64,
}

/// Below every key of a segment, and above every key of those before it.
pub fn first_key(number: u64) -> [u8; 8] {
    number.to_be_bytes()
}

pub struct SegmentWriter<'a> {
    file: SstFileWriter<'a>,
    /// The key of the open block.
    key: Vec<u8>,
    block: Vec<u8>,
    blocks: u64,
}

impl<'a> SegmentWriter<'a> {
    pub fn create(options: &'a Options, path: &Path, number: u64) -> Result<Self> {
        let file = SstFileWriter::create(options);
        file.open(path)?;
        Ok(Self { file, key: first_key(number).into(), block: Vec::new(), blocks: 0 })
    }

    pub fn push(&mut self, series: &[u8], rows: &[u8]) -> Result<()> {
        if self.block.len() + rows.len() > BLOCK_BYTES {
            self.close_block()?;
        }
        encode_varint(series.len() as u64, &mut self.block);
        encode_varint(rows.len() as u64, &mut self.block);
        self.block.extend_from_slice(series);
        self.block.extend_from_slice(rows);
        self.key.truncate(size_of::<u64>());
        self.key.extend_from_slice(series);
        Ok(())
    }

    /// Syncs the file, and returns its size.
    pub fn finish(mut self) -> Result<u64> {
        self.close_block()?;
        self.file.finish()?;
        Ok(self.file.file_size())
    }

    fn close_block(&mut self) -> Result<()> {
        if !self.block.is_empty() {
            self.file.put(&self.key, &self.block)?;
            self.block.clear();
            self.blocks += 1;
            if self.blocks.is_multiple_of(BLOCKS_PER_TURN) {
                std::thread::yield_now();
            }
        }
        Ok(())
    }
}

/// Moves forward through one segment. It keeps the file readable even if the segment is merged away meanwhile.
pub struct Cursor<'a> {
    blocks: DBRawIterator<'a>,
    number: u64,
    started: bool,
    /// Where in its block the current entry's name and rows are. `None` at the end.
    entry: Option<(Range<usize>, Range<usize>)>,
}

impl<'a> Cursor<'a> {
    /// `blocks` must be bounded to the segment.
    pub fn new(blocks: DBRawIterator<'a>, number: u64) -> Self {
        Self { blocks, number, started: false, entry: None }
    }

    /// The current series and its rows.
    pub fn entry(&self) -> Option<(&[u8], &[u8])> {
        let (name, rows) = self.entry.clone()?;
        self.blocks.value().map(|block| (&block[name], &block[rows]))
    }

    /// Moves to the first series at or after `series`, unless it is there or beyond.
    pub fn seek(&mut self, series: &[u8]) -> Result<()> {
        let is_past_block = self.blocks.key().is_some_and(|key| &key[size_of::<u64>()..] < series);
        if !self.started || is_past_block {
            self.started = true;
            self.blocks.seek([&first_key(self.number), series].concat());
            self.enter_block()?;
        }
        if let (Some(entry), Some(block)) = (&mut self.entry, self.blocks.value()) {
            while &block[entry.0.clone()] < series {
                *entry = entry_at(block, entry.1.end)?;
            }
        }
        Ok(())
    }

    pub fn advance(&mut self) -> Result<()> {
        let (Some(entry), Some(block)) = (&mut self.entry, self.blocks.value()) else { return Ok(()) };
        if entry.1.end < block.len() {
            *entry = entry_at(block, entry.1.end)?;
            return Ok(());
        }
        self.blocks.next();
        self.enter_block()
    }

    fn enter_block(&mut self) -> Result<()> {
        self.blocks.status()?;
        self.entry = self.blocks.value().map(|block| entry_at(block, 0)).transpose()?;
        Ok(())
    }
}

#[inline]
fn entry_at(block: &[u8], at: usize) -> Result<(Range<usize>, Range<usize>)> {
    let mut rest = &block[at..];
    let (name_bytes, rows_bytes) = (decode_varint(&mut rest)? as usize, decode_varint(&mut rest)? as usize);
    let name = block.len() - rest.len();
    let (rows, end) = (name + name_bytes, name + name_bytes + rows_bytes);
    (end <= block.len()).then_some((name..rows, rows..end)).context("a block of the store is damaged")
}

/// The least series that any of the cursors is at.
pub fn least<'a>(cursors: &'a [Cursor]) -> Option<&'a [u8]> {
    cursors.iter().filter_map(|cursor| Some(cursor.entry()?.0)).min()
}

/// Appends the rows of those cursors that are at `series`, moves them past it, and returns how many they were.
pub fn take(cursors: &mut [Cursor], series: &[u8], out: &mut Vec<u8>) -> Result<usize> {
    let mut found = 0;
    for cursor in cursors {
        if let Some((_, rows)) = cursor.entry().filter(|(name, _)| *name == series) {
            out.extend_from_slice(rows);
            cursor.advance()?;
            found += 1;
        }
    }
    Ok(found)
}
