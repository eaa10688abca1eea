//! Restoring a backup. Every step can be repeated, so an interrupted restore is finished by running it again.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures::future::try_join_all;
use tallygrid_client::{Batch, Client, Error, Expiry, Partition};
use tallygrid_proto::v1::backup_key::Content;
use tallygrid_proto::v1::backup_part::Part;
use tallygrid_proto::v1::{BackupKey, BackupKeyspace, BackupPart, BackupStream};

use super::file::{CUT_SHORT, Reader};
use super::keys::{Scanner, stays_with_system};
use super::{Contents, target};
use crate::fence::Fence;
use crate::runtime::Restore;
use crate::{baskets, metering, tweets};

/// A batch is committed once it has this much.
const BATCH_BYTES: usize = 2 << 20;
const UNFINISHED: &str = "the restore is not finished, and the system is not whole: run it again";

/// A backup that has been read to its end and found whole.
pub struct Backup {
    file: File,
    checksum: u64,
    pub time: jiff::Timestamp,
    /// The keyspaces to restore.
    pub keyspaces: Vec<Contents>,
}

impl Backup {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        Self::check(file).with_context(|| format!("cannot use {}", path.display()))
    }

    fn check(file: File) -> Result<Self> {
        let (mut reader, mut keyspaces) = (Reader::new(&file)?, Vec::<Contents>::new());
        let end = loop {
            match next_part(&mut reader)? {
                Part::End(end) => break end,
                part => {
                    keyspaces.extend(matches!(part, Part::Keyspace(_)).then(Contents::default));
                    keyspaces.last_mut().context("it is damaged: it names no keyspace")?.note(&part)?;
                }
            }
        };
        ensure!(matches!(reader.read::<BackupPart>(), Ok(None)), "it is damaged: something follows its end");
        Ok(Self { checksum: reader.checksum, file, time: jiff::Timestamp::from_second(end.time)?, keyspaces })
    }

    /// Restores into the system that `grid` talks to. No key, stream or store changes unless every keyspace can take
    /// its part.
    pub async fn restore(&self, grid: &Client) -> Result<()> {
        let mut targets = self.targets(grid).await?;
        try_join_all(targets.iter_mut().map(|target| target.announce(false))).await.context(UNFINISHED)?;
        // Until the pipelines stopped they could take writes, which the restore would now destroy.
        let fresh: Vec<&Target> = targets.iter().filter(|target| !target.has_begun).collect();
        if let Err(refusal) = try_join_all(fresh.iter().map(|it| target::check_empty(&it.grid, it.contents))).await {
            try_join_all(fresh.iter().map(|target| target.withdraw())).await?;
            return Err(refusal.context("the system was written to while the restore was starting"));
        }
        let work = async {
            let mut reader = Reader::new(&self.file)?;
            let mut part = next_part(&mut reader)?;
            while let Part::Keyspace(keyspace) = &part {
                part = match targets.iter_mut().find(|target| target.contents.keyspace.name == keyspace.name) {
                    Some(target) => target.fill(&mut reader).await?,
                    None => skip_keyspace(&mut reader)?,
                };
            }
            ensure!(reader.checksum == self.checksum, "the file has changed while it was being read");
            for target in &mut targets {
                target.announce(true).await?;
            }
            Ok(())
        };
        work.await.context(UNFINISHED)
    }

    /// The keyspaces that are still to be restored, each checked. Missing ones are created once the others have passed.
    async fn targets(&self, grid: &Client) -> Result<Vec<Target<'_>>> {
        let (existing, mut targets) = (grid.keyspaces().await?, Vec::new());
        let is_missing = |contents: &Contents| existing.iter().all(|keyspace| keyspace.name != contents.keyspace.name);
        let mut keyspaces: Vec<&Contents> = self.keyspaces.iter().collect();
        keyspaces.sort_by_key(|contents| is_missing(contents));
        for contents in keyspaces {
            let BackupKeyspace { name, shards, partitions } = &contents.keyspace;
            if is_missing(contents) {
                grid.create_keyspace(name, Some(*shards), Some(*partitions)).await?;
            }
            let target = Target::check(grid.in_keyspace(name), contents, self.checksum).await;
            targets.extend(target.with_context(|| format!("cannot restore the keyspace `{name}`"))?);
        }
        ensure!(!targets.is_empty(), "this backup has been restored here already, so the system is not empty");
        Ok(targets)
    }
}

fn next_part(reader: &mut Reader) -> Result<Part> {
    reader.read::<BackupPart>()?.context(CUT_SHORT)?.part.context("it has a part of an unknown kind")
}

/// Returns the first part that is not the keyspace's.
fn skip_keyspace(reader: &mut Reader) -> Result<Part> {
    loop {
        if let part @ (Part::Keyspace(_) | Part::End(_)) = next_part(reader)? {
            return Ok(part);
        }
    }
}

/// A keyspace that is being restored.
struct Target<'a> {
    grid: Client,
    contents: &'a Contents,
    /// Every batch is guarded on the restore's key, so of two runs only the later goes on.
    fence: Fence,
    restore: Restore,
    /// In an earlier run.
    has_begun: bool,
}

impl<'a> Target<'a> {
    /// Gives `None` if an earlier run has finished this keyspace.
    async fn check(grid: Client, contents: &'a Contents, backup: u64) -> Result<Option<Self>> {
        let fence = Fence::read(&grid, Restore::KEY.into()).await?;
        target::check_partitions(&grid, contents).await?;
        let has_begun = match fence.value().and_then(Restore::parse) {
            Some(earlier) if earlier.backup == backup && earlier.done => return Ok(None),
            Some(earlier) if earlier.backup == backup => true,
            Some(Restore { done: false, .. }) => {
                bail!("it holds part of another backup: finish that restore, or start again on empty data folders")
            }
            _ => target::check_empty(&grid, contents).await.map(|()| false)?,
        };
        target::check_stores(&grid, contents, has_begun).await?;
        Ok(Some(Self {
            grid,
            contents,
            fence,
            has_begun,
            restore: Restore { backup, run: fastrand::u64(..), done: false },
        }))
    }

    /// Stops the pipelines, or lets them start again.
    async fn announce(&mut self, done: bool) -> Result<()> {
        self.restore.done = done;
        self.commit(Batch::new()).await?;
        self.restore.heard_by_all(&self.grid).await
    }

    /// Takes back an announcement that nothing has followed.
    async fn withdraw(&self) -> Result<()> {
        let mut batch = Batch::new();
        batch.delete(Restore::KEY);
        Ok(self.grid.commit(batch).await.map(drop)?)
    }

    /// Restores the keyspace's parts, and returns the first that is not one of them.
    async fn fill(&mut self, reader: &mut Reader<'_>) -> Result<Part> {
        self.clear_keys().await?;
        // Before the streams start, so that basket servers know which rows they lack when they find those trimmed.
        let Contents { sharding, basket_offsets, has_tweet_store, .. } = self.contents;
        let baskets = baskets::backup::Import::begin(&self.grid, sharding.as_ref(), basket_offsets).await?;
        let tweets = tweets::backup::Stores::find(&self.grid, *has_tweet_store).await?;
        let mut ends = BTreeMap::new();
        let next = loop {
            match next_part(reader)? {
                Part::Tweets(rows) => tweets.import(&rows).await?,
                Part::Stream(part) => {
                    ends.insert((part.stream.clone(), part.partition), self.stream(part, reader).await?);
                }
                Part::Keys(part) => self.keys(part.keys).await?,
                Part::Basket(page) => baskets.import(&page).await?,
                Part::Sharding(_) => {}
                Part::Records(_) => bail!("the backup has records of no stream"),
                next @ (Part::Keyspace(_) | Part::End(_)) => break next,
            }
        };
        for (stream, partition, extent) in self.grid.streams().await? {
            let end = ends.get(&(stream.clone(), partition)).copied().unwrap_or(0);
            ensure!(extent.end_offset == end, written_to(&stream));
        }
        baskets.finish().await.map(|()| next)
    }

    /// Removes what the pipelines wrote when they started, and what an earlier run has left.
    async fn clear_keys(&mut self) -> Result<()> {
        let grid = self.grid.clone();
        let mut scanner = Scanner::new(&grid);
        while let Some(page) = scanner.next_page().await? {
            let mut batch = Batch::new();
            for row in page.iter().filter(|row| !stays_with_system(row)) {
                match row.content {
                    Some(Content::Total(_)) => _ = batch.delete_counter(&row.key),
                    _ if row.key == baskets::backup::CONFIG_KEY => {}
                    _ => _ = batch.delete(&row.key),
                }
            }
            self.commit(batch).await?;
        }
        Ok(())
    }

    async fn keys(&mut self, rows: Vec<BackupKey>) -> Result<()> {
        let mut batch = Batch::new();
        for BackupKey { key, content, expires_unix_ms } in rows {
            let expire = if matches!(content, Some(Content::Total(_))) { Batch::expire_counter } else { Batch::expire };
            match content.context("the backup has a key with no content")? {
                Content::Value(value) => _ = batch.put(&key, value),
                Content::Total(total) => {
                    let total = total.parse()?;
                    // A counter at 0 exists too.
                    for delta in metering::deltas(total).chain((total == 0).then_some(0)) {
                        if batch.encoded_len() >= BATCH_BYTES {
                            self.commit(std::mem::take(&mut batch)).await?;
                        }
                        batch.add(&key, delta);
                    }
                }
            }
            if expires_unix_ms > 0 {
                expire(&mut batch, &key, Expiry::AtUnixMs(expires_unix_ms));
            }
        }
        self.commit(batch).await
    }

    /// Returns where the stream ends.
    async fn stream(&self, part: BackupStream, reader: &mut Reader<'_>) -> Result<u64> {
        let BackupStream { stream, partition, extent } = part;
        let (partition, extent) = (self.grid.partition(&stream, partition), extent.unwrap_or_default());
        let mut offset = extent.start_offset;
        let found_end = partition.import(offset, Vec::new()).await?;
        while offset < extent.end_offset {
            let Part::Records(part) = next_part(reader)? else { bail!("the backup lacks records of `{stream}`") };
            let next = offset + part.records.len() as u64;
            // An import is ignored where there are records already, and those may be another writer's.
            let is_in_place = (next <= found_end || partition.import(offset, part.records.clone()).await? == next)
                && has_records(&partition, offset, &part.records).await?;
            ensure!(is_in_place, written_to(&stream));
            offset = next;
        }
        restore_holds(&partition, extent.holds.into_iter().collect()).await.map(|()| extent.end_offset)
    }

    async fn commit(&mut self, batch: Batch) -> Result<()> {
        match self.fence.commit(batch, serde_json::to_vec(&self.restore)?).await {
            Err(Error::GuardFailed(_)) => bail!("another restore has begun"),
            Err(Error::Full(cause)) => bail!("first raise `memory_bytes`, or add nodes: {cause}"),
            committed => Ok(committed?),
        }
    }
}

fn written_to(stream: &str) -> String {
    format!("the stream `{stream}` has been written to: start again on empty data folders")
}

/// Whether a partition has these records at an offset. Any that are trimmed were compared before their holds were set.
async fn has_records(partition: &Partition, offset: u64, records: &[Bytes]) -> Result<bool> {
    let mut compared = 0;
    while compared < records.len() {
        let found = match partition.fetch(offset + compared as u64, BATCH_BYTES as u32, Duration::ZERO).await {
            Err(Error::TooOld(_)) => return Ok(true),
            fetched => fetched?.records,
        };
        if found.is_empty() || found.iter().zip(&records[compared..]).any(|(found, record)| found != record) {
            return Ok(false);
        }
        compared += found.len();
    }
    Ok(true)
}

/// The slowest comes first, since records before the slowest hold so far are trimmed.
async fn restore_holds(partition: &Partition, mut holds: Vec<(String, u64)>) -> Result<()> {
    holds.sort_by_key(|(_, offset)| *offset);
    for (consumer, offset) in holds {
        partition.hold(&consumer, offset).await?;
    }
    Ok(())
}
