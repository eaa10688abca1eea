//! Taking a backup.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use prost::Message;
use tallygrid_client::{Client, Error};
use tallygrid_proto::v1::backup_key::Content;
use tallygrid_proto::v1::backup_part::Part;
use tallygrid_proto::v1::{BackupEnd, BackupKeys, BackupKeyspace, BackupPart, BackupRecords, BackupStream};
use tokio_util::sync::CancellationToken;

use super::Contents;
use super::file::{MAGIC, Writer};
use super::holds::Holds;
use super::keys::{FRAME_BYTES, Spooled, stays_with_system};
use crate::runtime::Restore;
use crate::{baskets, tweets};

const INTERRUPTED: &str = "interrupted: no backup was written";

/// Backs up each client's keyspace. The file appears whole or not at all, and only its owner can read it.
pub async fn take(keyspaces: &[Client], path: &Path, stop: &CancellationToken) -> Result<Vec<Contents>> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    check_replaceable(path)?;
    let partial = tempfile::Builder::new().prefix("tallygrid-backup-").suffix(".partial").tempfile_in(folder);
    let (file, partial) = partial.with_context(|| format!("cannot write in {}", folder.display()))?.into_parts();
    let mut output = Output { writer: Writer::new(file)?, folder, stop, contents: Contents::default() };
    let mut contents = Vec::new();
    for grid in keyspaces {
        output.keyspace(grid).await.with_context(|| format!("cannot back up the keyspace `{}`", grid.keyspace()))?;
        contents.push(std::mem::take(&mut output.contents));
    }
    output.write(Part::End(BackupEnd { time: jiff::Timestamp::now().as_second() }))?;
    let cannot_write = || format!("cannot write {}", path.display());
    output.writer.finish()?.sync_all().with_context(cannot_write)?;
    partial.persist(path).with_context(cannot_write)?;
    File::open(folder).and_then(|folder| folder.sync_all()).with_context(cannot_write)?;
    Ok(contents)
}

/// Only an earlier backup or an empty file is replaced.
fn check_replaceable(path: &Path) -> Result<()> {
    let Ok(metadata) = path.metadata() else { return Ok(()) };
    ensure!(metadata.is_file(), "{} is not a regular file: name the file to write", path.display());
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAGIC.len() as u64).read_to_end(&mut start));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(start.is_empty() || start == MAGIC, "{} exists and is not a backup, so it is left alone", path.display());
    Ok(())
}

struct Output<'a> {
    writer: Writer,
    folder: &'a Path,
    stop: &'a CancellationToken,
    contents: Contents,
}

impl Output<'_> {
    fn write(&mut self, part: Part) -> Result<()> {
        ensure!(!self.stop.is_cancelled(), INTERRUPTED);
        self.contents.note(&part)?;
        self.writer.write(&BackupPart { part: Some(part) })
    }

    async fn keyspace(&mut self, grid: &Client) -> Result<()> {
        ensure!(!Restore::is_under_way(grid).await?, Restore::UNDER_WAY);
        let (status, stop) = (grid.status().await?, self.stop);
        let (shards, partitions) = (status.shards, status.partitions);
        self.write(Part::Keyspace(BackupKeyspace { name: grid.keyspace().into(), shards, partitions }))?;
        let holds = Holds::new(grid);
        let keys =
            holds.during(stop.run_until_cancelled(self.held_parts(grid, &holds))).await.context(INTERRUPTED)??;
        self.keys(&keys)?;

        let Some(sharding) = self.contents.sharding.clone() else { return Ok(()) };
        let offsets = self.contents.basket_offsets.clone();
        let export = baskets::backup::export(grid, &sharding, &offsets, |page| self.write(Part::Basket(page)));
        stop.run_until_cancelled(export).await.context(INTERRUPTED)?
    }

    /// Does all that needs the streams to stand still, and no more, since a stream that fills slows its writers.
    async fn held_parts(&mut self, grid: &Client, holds: &Holds<'_>) -> Result<Spooled> {
        holds.add(|stream| stream == tweets::STREAM).await?;
        let start = holds.start(tweets::STREAM, tweets::PARTITION);
        tweets::backup::export(grid, start, |rows| self.write(Part::Tweets(rows))).await?;
        holds.add(|_| true).await?;
        let (keys, streams) = Spooled::copy(grid, self.folder, async || holds.cut().await).await?;
        for stream in streams {
            self.stream(grid, stream).await?;
        }
        Ok(keys)
    }

    async fn stream(&mut self, grid: &Client, part: BackupStream) -> Result<()> {
        let (partition, name) = (grid.partition(&part.stream, part.partition), part.stream.clone());
        let (mut offset, end) = part.extent.as_ref().map_or((0, 0), |extent| (extent.start_offset, extent.end_offset));
        self.write(Part::Stream(part))?;
        while offset < end {
            let mut records = match partition.fetch(offset, FRAME_BYTES as u32, Duration::ZERO).await {
                Err(Error::TooOld(_)) => Err(anyhow!("the stream `{name}` was trimmed under the backup: run it again")),
                fetched => Ok(fetched?.records),
            }?;
            ensure!(!records.is_empty(), "the stream `{name}` has lost the record at offset {offset}");
            records.truncate((end - offset) as usize);
            offset += records.len() as u64;
            self.write(Part::Records(BackupRecords { records }))?;
        }
        Ok(())
    }

    fn keys(&mut self, spooled: &Spooled) -> Result<()> {
        let (mut part, mut bytes, mut sharding) = (BackupKeys::default(), 0, None);
        spooled.emit(|row| {
            match &row.content {
                Some(Content::Value(value)) if row.key == Restore::KEY => {
                    ensure!(Restore::parse(value).is_none_or(|restore| restore.done), Restore::UNDER_WAY);
                }
                _ if stays_with_system(&row) => {}
                Some(Content::Value(value)) if row.key == baskets::backup::CONFIG_KEY => {
                    sharding = Some(baskets::backup::unplaced(value)?);
                }
                _ => bytes += part.keys.push_mut(row).encoded_len(),
            }
            if bytes >= FRAME_BYTES {
                bytes = 0;
                self.write(Part::Keys(std::mem::take(&mut part)))?;
            }
            Ok(())
        })?;
        self.write(Part::Keys(part))?;
        sharding.map_or(Ok(()), |sharding| self.write(Part::Sharding(sharding)))
    }
}
