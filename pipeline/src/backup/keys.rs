//! Copying a keyspace's keys while they change: a scan and a watch, each spooled to a file.

use std::path::Path;

use anyhow::{Result, bail};
use prost::Message;
use tallygrid_client::{Batch, Client, Error, KeyRange, Scan};
use tallygrid_proto::v1::backup_key::Content;
use tallygrid_proto::v1::{BackupKey, BackupKeys, CommittedBatch, Kind, WatchResponse};

use super::file::{Reader, Writer};
use super::roll::{Id, Stretches, roll_forward};
use crate::{metering, runtime, tweets};

/// A frame closes once it has this much.
pub const FRAME_BYTES: usize = 1 << 20;
/// For the keys that changed during the scan. More of them take further passes over the spooled changes.
const CHANGED_KEYS_BYTES: usize = 256 << 20;
/// How often the copy starts, if its watch keeps falling out of the grid's log.
const ATTEMPTS: usize = 5;

/// Whether a key is about the system that it is in. It is neither backed up nor replaced.
pub fn stays_with_system(row: &BackupKey) -> bool {
    let is_value = matches!(row.content, Some(Content::Value(_)));
    is_value && (row.key.starts_with(runtime::KEY_PREFIX) || row.key == tweets::backup::STREAM_ID_KEY)
}

/// A pass over all values and then all counters. It goes on at a newer version if it loses its node or its version.
pub struct Scanner<'a> {
    grid: &'a Client,
    /// Not set at the end.
    next: Option<Id>,
    open: Option<Open>,
    stretches: Stretches,
}

enum Open {
    Values(Scan<bytes::Bytes>),
    Counters(Scan<i128>),
}

impl<'a> Scanner<'a> {
    pub fn new(grid: &'a Client) -> Self {
        Self { grid, next: Some((Kind::Value, String::new())), open: None, stretches: Stretches::default() }
    }

    pub async fn next_page(&mut self) -> Result<Option<Vec<BackupKey>>> {
        while let Some((kind, start)) = self.next.clone() {
            let mut open = match self.open.take() {
                Some(open) => open,
                None => self.open_at(kind, start).await?,
            };
            let page = match &mut open {
                Open::Values(scan) => rows(scan, Content::Value).await,
                Open::Counters(scan) => rows(scan, |total| Content::Total(total.to_string())).await,
            };
            match page {
                Ok(Some(page)) => {
                    self.open = Some(open);
                    if let Some(last) = page.last() {
                        self.next = Some((kind, format!("{}\0", last.key)));
                        return Ok(Some(page));
                    }
                }
                Ok(None) => self.next = (kind == Kind::Value).then_some((Kind::Counter, String::new())),
                Err(Error::TooOld(cause) | Error::Unavailable(cause) | Error::Overloaded(cause)) => {
                    tracing::debug!("scanning on: {cause}")
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(None)
    }

    async fn open_at(&mut self, kind: Kind, start: String) -> Result<Open> {
        let range = KeyRange { start, ..KeyRange::default() };
        let open = match kind {
            Kind::Counter => Open::Counters(self.grid.scan_counters(&range).await?),
            _ => Open::Values(self.grid.scan_values(&range).await?),
        };
        let (Open::Values(Scan { version, .. }) | Open::Counters(Scan { version, .. })) = open;
        self.stretches.0.push(((kind, range.start), version));
        Ok(open)
    }
}

async fn rows<T>(scan: &mut Scan<T>, content: fn(T) -> Content) -> Result<Option<Vec<BackupKey>>, Error> {
    let row = |(key, stored, deadline): (_, _, Option<u64>)| BackupKey {
        key,
        content: Some(content(stored)),
        expires_unix_ms: deadline.unwrap_or(0),
    };
    Ok(scan.next_page_with_deadlines().await?.map(|page| page.into_iter().map(row).collect()))
}

/// A scan, and all that changed from its beginning until a little after `version`.
pub struct Spooled {
    rows: std::fs::File,
    changes: std::fs::File,
    stretches: Stretches,
    version: u64,
}

impl Spooled {
    /// Copies the keys to unnamed files in `folder`. `cut` runs once their version is fixed.
    pub async fn copy<T>(grid: &Client, folder: &Path, cut: impl AsyncFn() -> Result<T>) -> Result<(Self, T)> {
        for _ in 0..ATTEMPTS {
            match Self::try_copy(grid, folder, &cut).await {
                Err(error) if matches!(error.downcast_ref(), Some(Error::TooOld(_))) => {
                    tracing::warn!("the backup fell behind the grid's writes, and copies the keys again");
                }
                outcome => return outcome,
            }
        }
        bail!("the grid is written to faster than this machine can follow: run the backup on a faster or nearer one")
    }

    async fn try_copy<T>(grid: &Client, folder: &Path, cut: impl AsyncFn() -> Result<T>) -> Result<(Self, T)> {
        let spool = || Writer::new(tempfile::tempfile_in(folder)?);
        let (mut rows, mut changes, mut watch) = (spool()?, spool()?, grid.watch("", None).await?);
        // Deleting this key, which never exists, tells the watch where to stop.
        let last_word = format!("{}backup/{:016x}", runtime::KEY_PREFIX, fastrand::u64(..));
        let scan = async {
            let mut scanner = Scanner::new(grid);
            while let Some(keys) = scanner.next_page().await? {
                rows.write(&BackupKeys { keys })?;
            }
            let (version, _) = grid.get(&last_word).await?;
            let cut = cut().await?;
            let mut batch = Batch::new();
            batch.delete(&last_word);
            grid.commit(batch).await?;
            anyhow::Ok((scanner.stretches, version, cut))
        };
        let follow = async {
            let (mut frame, mut bytes) = (WatchResponse::default(), 0);
            loop {
                let batch = watch.next().await?;
                if batch.deletes.contains(&last_word) {
                    return changes.write(&frame);
                }
                bytes += frame.batches.push_mut(batch).encoded_len();
                if bytes >= FRAME_BYTES {
                    changes.write(&std::mem::take(&mut frame))?;
                    bytes = 0;
                }
            }
        };
        let ((stretches, version, cut), ()) = tokio::try_join!(scan, follow)?;
        Ok((Self { rows: rows.finish()?, changes: changes.finish()?, stretches, version }, cut))
    }

    /// Emits every key as of the one version, in order.
    pub fn emit(&self, emit: impl FnMut(BackupKey) -> Result<()>) -> Result<()> {
        // The streams end after the version, so their last records may name loads and quantities from after it.
        let counts = |batch: &CommittedBatch| batch.version <= self.version || metering::backup::introduces(batch);
        let batches = || {
            let batches = Reader::new(&self.changes)?.items(|frame: WatchResponse| frame.batches);
            Ok(batches.filter(|batch| batch.as_ref().ok().is_none_or(counts)))
        };
        let rows = Reader::new(&self.rows)?.items(|frame: BackupKeys| frame.keys);
        roll_forward(rows, &self.stretches, batches, CHANGED_KEYS_BYTES, emit)
    }
}
