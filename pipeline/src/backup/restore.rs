//! Restoring a backup. Every step can be repeated, so an interrupted restore is finished by running it again.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tallygrid_client::{Batch, Client, Expiry, Partition};
use tallygrid_proto::v1::backup_key::Content;
use tallygrid_proto::v1::backup_part::Part;
use tallygrid_proto::v1::{BackupKey, BackupKeyspace, BackupPart, BackupStream};

use super::file::{CUT_SHORT, Reader};
use super::keys::{Scanner, stays_with_system};
use super::{Contents, target};
use crate::metering::stored::Fence;
use crate::runtime::Restore;
use crate::{baskets, tweets};

/// A batch is committed once it has this much.
const BATCH_BYTES: usize = 2 << 20;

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
        let work = async {
            for target in &mut targets {
                target.announce(false).await?;
            }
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
        work.await.context("the restore is not finished, and the system is not whole: run it again")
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
        Ok(Some(Self { grid, contents, fence, restore: Restore { backup, run: fastrand::u64(..), done: false } }))
    }

    /// Stops the pipelines, or lets them start again.
    async fn announce(&mut self, done: bool) -> Result<()> {
        self.restore.done = done;
        self.commit(Batch::new()).await?;
        self.restore.heard_by_all(&self.grid).await
    }

    /// Restores the keyspace's parts, and returns the first that is not one of them.
    async fn fill(&mut self, reader: &mut Reader<'_>) -> Result<Part> {
        self.clear_keys().await?;
        // Before the streams start, so that basket servers know which rows they lack when they find those trimmed.
        let Contents { sharding, basket_offsets, has_tweet_store, .. } = self.contents;
        let baskets = baskets::backup::Import::begin(&self.grid, sharding.as_ref(), basket_offsets).await?;
        let tweets = tweets::backup::Stores::find(&self.grid, *has_tweet_store).await?;
        loop {
            match next_part(reader)? {
                Part::Tweets(rows) => tweets.import(&rows).await?,
                Part::Stream(stream) => self.stream(stream, reader).await?,
                Part::Keys(part) => self.keys(part.keys).await?,
                Part::Basket(page) => baskets.import(&page).await?,
                Part::Sharding(_) => {}
                Part::Records(_) => bail!("the backup has records of no stream"),
                next @ (Part::Keyspace(_) | Part::End(_)) => return baskets.finish().await.map(|()| next),
            }
        }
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
                    for delta in deltas(total.parse()?) {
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

    async fn stream(
        &self,
        BackupStream { stream, partition, extent }: BackupStream,
        reader: &mut Reader<'_>,
    ) -> Result<()> {
        let (partition, extent) = (self.grid.partition(&stream, partition), extent.unwrap_or_default());
        let written_to = || format!("the stream `{stream}` has been written to: start again on empty data folders");
        let mut offset = extent.start_offset;
        let mut end = partition.import(offset, Vec::new()).await?;
        while offset < extent.end_offset {
            let Part::Records(part) = next_part(reader)? else { bail!("the backup lacks records of `{stream}`") };
            let next = offset + part.records.len() as u64;
            if end < next {
                ensure!(end == offset && partition.import(offset, part.records).await? == next, written_to());
                end = next;
            }
            offset = next;
        }
        ensure!(end == extent.end_offset, written_to());
        restore_holds(&partition, extent.holds.into_iter().collect()).await
    }

    async fn commit(&mut self, batch: Batch) -> Result<()> {
        match self.fence.commit(batch, serde_json::to_vec(&self.restore)?).await {
            Err(tallygrid_client::Error::GuardFailed(_)) => bail!("another restore has begun"),
            committed => Ok(committed?),
        }
    }
}

/// The slowest comes first, since records before the slowest hold so far are trimmed.
async fn restore_holds(partition: &Partition, mut holds: Vec<(String, u64)>) -> Result<()> {
    holds.sort_by_key(|(_, offset)| *offset);
    for (consumer, offset) in holds {
        partition.hold(&consumer, offset).await?;
    }
    Ok(())
}

/// Increments that add up to a total. There is at least one, and no more than it took to reach the total.
fn deltas(total: i128) -> impl Iterator<Item = i64> {
    let delta = |rest: i128| rest.clamp(i64::MIN.into(), i64::MAX.into());
    let rests = std::iter::successors(Some(total), move |rest| Some(rest - delta(*rest)).filter(|rest| *rest != 0));
    rests.map(move |rest| delta(rest) as i64)
}
