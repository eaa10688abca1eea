//! Copying a keyspace's keys while they change: a scan and a watch, each spooled to a file.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail};
use prost::Message;
use tallygrid_client::{Batch, Client, Error, KeyRange, Scan, Stored, Watch};
use tallygrid_proto::v1::backup_key::Content;
use tallygrid_proto::v1::{BackupKey, BackupKeys, CommittedBatch, Kind, WatchResponse};

use super::file::{Reader, Writer};
use super::roll::{Id, Stretches, id, roll_forward};
use crate::{metering, runtime, tweets};

/// A frame closes once it has this much.
pub const FRAME_BYTES: usize = 1 << 20;
/// For the keys that changed during the scan. More of them take further passes over the spooled changes.
const CHANGED_KEYS_BYTES: usize = 256 << 20;
/// How often each way of copying is tried.
const ROUNDS: usize = 3;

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
    open: Option<(Kind, Scan<Stored>)>,
    stretches: Stretches,
}

impl<'a> Scanner<'a> {
    pub fn new(grid: &'a Client) -> Self {
        Self { grid, next: Some((Kind::Value, String::new())), open: None, stretches: Stretches::default() }
    }

    pub async fn next_page(&mut self) -> Result<Option<Vec<BackupKey>>> {
        while self.next.is_some() {
            let (kind, scan) = self.open().await?;
            let is_only_values = *kind == Kind::Value;
            match scan.next_page_with_deadlines().await {
                Ok(Some(page)) => {
                    let page: Vec<BackupKey> = page.into_iter().map(row).collect();
                    if let Some((kind, last)) = page.last().map(id) {
                        self.next = Some((kind, last + "\0"));
                        return Ok(Some(page));
                    }
                }
                Ok(None) => (self.open, self.next) = (None, is_only_values.then_some((Kind::Counter, String::new()))),
                Err(Error::TooOld(cause) | Error::Unavailable(cause) | Error::Overloaded(cause)) => {
                    tracing::debug!("scanning on at a newer version: {cause}");
                    self.open = None;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(None)
    }

    async fn open(&mut self) -> Result<&mut (Kind, Scan<Stored>)> {
        if let Some(open) = self.open.take() {
            return Ok(self.open.insert(open));
        }
        let (kind, start) = self.next.clone().context("the scan has ended")?;
        let asked = if self.stretches.0.is_empty() { Kind::Both } else { kind };
        let scan = self.grid.scan_kind(asked, &KeyRange { start: start.clone(), ..KeyRange::default() }).await?;
        self.stretches.0.push(((kind, start), scan.version));
        Ok(self.open.insert((asked, scan)))
    }
}

fn row((key, stored, deadline): (String, Stored, Option<u64>)) -> BackupKey {
    let content = match stored {
        Stored::Value(value) => Content::Value(value),
        Stored::Counter(total) => Content::Total(total.to_string()),
    };
    BackupKey { key, content: Some(content), expires_unix_ms: deadline.unwrap_or(0) }
}

/// How to get all keys at one version. Each way has a load that defeats it, and the other way's is different.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    /// One scan. Shards remember what it needs, unless very many different keys change, or its node fails.
    OneScan,
    /// Any number of scans, rolled forward by a watch of everything, which must keep up with the writers.
    Following,
}

/// A scan, and the changes that it needs, up to a little after `version`.
pub struct Spooled {
    rows: File,
    changes: File,
    stretches: Stretches,
    version: u64,
}

impl Spooled {
    /// Copies the keys to unnamed files in `folder`. `cut` runs once their version is fixed.
    pub async fn copy<T>(grid: &Client, folder: &Path, cut: impl AsyncFn() -> Result<T>) -> Result<(Self, T)> {
        for way in [Way::OneScan, Way::Following].repeat(ROUNDS) {
            match Self::try_copy(grid, folder, way, &cut).await {
                Err(error) if matches!(error.downcast_ref(), Some(Error::TooOld(_))) => {
                    tracing::info!("copying the keys again: {error}");
                }
                outcome => return outcome,
            }
        }
        bail!("the keys change faster than this machine can copy them: run the backup on a faster or nearer one")
    }

    async fn try_copy<T>(
        grid: &Client,
        folder: &Path,
        way: Way,
        cut: impl AsyncFn() -> Result<T>,
    ) -> Result<(Self, T)> {
        let spool = || Writer::new(tempfile::tempfile_in(folder)?);
        let watched = if way == Way::Following { "" } else { metering::backup::KEY_PREFIX };
        let (mut rows, mut changes, watch) = (spool()?, spool()?, grid.watch(watched, None).await?);
        // Deleting this key, which never exists, tells the watch where to stop.
        let last_word = format!("{}backup/{:016x}", metering::backup::KEY_PREFIX, fastrand::u64(..));
        let cut_and_stop = async || {
            let (cut, mut batch) = (cut().await?, Batch::new());
            batch.delete(&last_word);
            anyhow::Ok(grid.commit(batch).await.map(|_| cut)?)
        };
        let mut scanner = Scanner::new(grid);
        let copy = async {
            let first_version = scanner.open().await?.1.version;
            let scan = async {
                while let Some(keys) = scanner.next_page().await? {
                    rows.write(&BackupKeys { keys })?;
                    if way == Way::OneScan && scanner.stretches.0.len() > 1 {
                        break;
                    }
                }
                let is_usable = way == Way::Following || scanner.stretches.0.len() == 1;
                anyhow::Ok(is_usable.then_some(()).ok_or(Error::TooOld("the scan lost its version".into()))?)
            };
            if way == Way::OneScan {
                return tokio::try_join!(scan, cut_and_stop()).map(|((), cut)| (first_version, cut));
            }
            scan.await?;
            Ok((grid.get(&last_word).await?.0, cut_and_stop().await?))
        };
        let ((version, cut), ()) = tokio::try_join!(copy, spool_changes(watch, &last_word, &mut changes))?;
        Ok((Self { rows: rows.finish()?, changes: changes.finish()?, stretches: scanner.stretches, version }, cut))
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

async fn spool_changes(mut watch: Watch, last_word: &String, spool: &mut Writer) -> Result<()> {
    let (mut frame, mut bytes) = (WatchResponse::default(), 0);
    loop {
        let batch = watch.next().await?;
        if batch.deletes.contains(last_word) {
            return spool.write(&frame);
        }
        bytes += frame.batches.push_mut(batch).encoded_len();
        if bytes >= FRAME_BYTES {
            spool.write(&std::mem::take(&mut frame))?;
            bytes = 0;
        }
    }
}
