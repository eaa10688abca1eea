//! One group's log and vote, in the node's shared log database.
//!
//! The commit index is not stored. After a restart a state machine is back at its checkpoint until it hears from a
//! leader, which is safe because every read first learns, through a quorum, which version it must wait for.

use std::collections::VecDeque;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogIdOptionExt, LogState, RaftLogReader};
use parking_lot::Mutex;
use prost::Message;

use super::{Entry, LogId, Membership, Types, Vote, weight};
use crate::bounded::up_to;
use crate::disk::{Disk, Edits, blocking, decode};
use crate::layout::GroupPath;
use crate::wire;

/// How much of the log's end stays in memory, besides what is not yet on disk.
const TAIL_BYTES: usize = 8 << 20;
/// One message to a follower carries about this much.
pub const REPLICATED_BYTES: usize = 2 << 20;

const ENTRY: u8 = b'e';
const PURGED: u8 = b'p';
const VOTE: u8 = b'v';

#[derive(Clone)]
pub struct LogStore {
    group: GroupPath,
    disk: Disk,
    memory: Arc<Mutex<Memory>>,
}

#[derive(Default)]
struct Memory {
    vote: Option<Vote>,
    purged: Option<LogId>,
    /// The last entries, and always the very last one unless it is purged or has just been uncovered by a truncation.
    tail: VecDeque<Entry>,
    tail_bytes: usize,
    /// Entries before this index are on disk.
    durable: u64,
}

impl Memory {
    /// Drops entries from the front of the tail for as long as `may_go` says so.
    fn shrink(&mut self, may_go: impl Fn(&Self, u64) -> bool) {
        while self.tail.front().is_some_and(|entry| may_go(self, entry.log_id.index)) {
            self.tail_bytes -= self.tail.pop_front().as_ref().map_or(0, weight);
        }
    }
}

impl LogStore {
    pub fn open(group: GroupPath, disk: Disk) -> io::Result<Self> {
        let vote = disk.log.get(&key(group, VOTE, 0))?.map(|stored| decode::<wire::Vote>(&*stored)).transpose()?;
        let purged = disk.log.get(&key(group, PURGED, 0))?.map(|stored| decode::<wire::LogId>(&*stored)).transpose()?;
        let memory = Memory { vote: vote.map(Into::into), purged: purged.map(Into::into), ..Memory::default() };
        Ok(Self { group, disk, memory: Arc::new(Mutex::new(memory)) })
    }

    /// The entries in a range, up to and including the one that passes `max_bytes`.
    async fn read(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Entry>> {
        let (on_disk, in_tail) = {
            let memory = self.memory.lock();
            let start = range.start.max(memory.purged.next_index());
            let tail_start = memory.tail.front().map_or(u64::MAX, |entry| entry.log_id.index);
            let skipped = memory.tail.partition_point(|entry| entry.log_id.index < start);
            let in_tail = memory.tail.range(skipped..).take_while(|entry| entry.log_id.index < range.end);
            (start..range.end.min(tail_start), in_tail.take_while(up_to(max_bytes, weight)).cloned().collect())
        };
        if on_disk.is_empty() {
            return Ok(in_tail);
        }
        let (group, log) = (self.group, self.disk.log.clone());
        blocking(move || {
            let (mut entries, mut bytes) = (Vec::new(), 0);
            log.scan(&key(group, ENTRY, on_disk.start), &key(group, ENTRY, on_disk.end), |_, stored| {
                let entry = Entry::from(decode::<wire::Entry>(stored)?);
                bytes += weight(&entry);
                entries.push(entry);
                Ok(bytes < max_bytes)
            })?;
            if bytes < max_bytes {
                entries.extend(in_tail);
            }
            Ok(entries)
        })
        .await
    }
}

fn key(group: GroupPath, kind: u8, index: u64) -> [u8; 13] {
    let mut key = [kind; 13];
    key[1..5].copy_from_slice(&group.code().to_be_bytes());
    key[5..].copy_from_slice(&index.to_be_bytes());
    key
}

/// Writes the first entry of a group's log.
pub fn begin(group: GroupPath, members: &Membership, edits: &mut Edits) {
    let payload = Some(wire::entry::Payload::Membership(members.into()));
    edits.put(key(group, ENTRY, 0), wire::Entry { id: Some(wire::LogId::default()), payload }.encode_to_vec());
}

/// Deletes all that a group has in the log database.
pub fn erase(group: GroupPath, edits: &mut Edits) {
    edits.delete_range(key(group, ENTRY, 0), key(group, ENTRY, u64::MAX));
    edits.delete(key(group, PURGED, 0));
    edits.delete(key(group, VOTE, 0));
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R: RangeBounds<u64> + Send>(&mut self, range: R) -> io::Result<Vec<Entry>> {
        let start = match range.start_bound() {
            Bound::Included(index) => *index,
            Bound::Excluded(index) => index + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(index) => index + 1,
            Bound::Excluded(index) => *index,
            Bound::Unbounded => u64::MAX,
        };
        self.read(start..end, usize::MAX).await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..end, REPLICATED_BYTES).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.memory.lock().vote)
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let (purged, in_tail) = {
            let memory = self.memory.lock();
            (memory.purged, memory.tail.back().map(|entry| entry.log_id))
        };
        let stored =
            self.disk.log.last(&key(self.group, ENTRY, purged.next_index()), &key(self.group, ENTRY, u64::MAX))?;
        let on_disk = stored.map(|stored| decode::<wire::Entry>(&*stored)).transpose()?.and_then(|entry| entry.id);
        Ok(LogState { last_purged_log_id: purged, last_log_id: in_tail.or(on_disk.map(Into::into)).or(purged) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let (key, stored) = (key(self.group, VOTE, 0), wire::Vote::from(*vote).encode_to_vec());
        self.disk.log_writer.write(move |edits| edits.put(key, stored)).await?;
        self.memory.lock().vote = Some(*vote);
        Ok(())
    }

    async fn append<I: IntoIterator<Item = Entry> + Send>(
        &mut self,
        entries: I,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()> {
        let (mut stored, mut end) = (Vec::new(), 0);
        {
            let mut memory = self.memory.lock();
            for entry in entries {
                stored.push((key(self.group, ENTRY, entry.log_id.index), wire::Entry::from(&entry)));
                end = entry.log_id.index + 1;
                memory.tail_bytes += weight(&entry);
                memory.tail.push_back(entry);
            }
            memory.shrink(|memory, index| memory.tail_bytes > TAIL_BYTES && index < memory.durable);
        }
        let memory = self.memory.clone();
        let done = move |result: io::Result<()>| {
            if result.is_ok() {
                memory.lock().durable = end;
            }
            flushed.io_completed(result);
        };
        let bulk = self.disk.bulk;
        let edit = move |edits: &mut Edits| {
            for (key, entry) in stored {
                match entry.encode_to_vec() {
                    entry if bulk.includes_entry(entry.len()) => edits.put_bulky(&key, entry.into()),
                    entry => edits.put(key, entry),
                }
            }
        };
        self.disk.log_writer.submit(edit, done).await
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let (group, end) = (self.group, last.next_index());
        self.disk
            .log_writer
            .write(move |edits| edits.delete_range(key(group, ENTRY, end), key(group, ENTRY, u64::MAX)))
            .await?;
        let mut memory = self.memory.lock();
        while let Some(entry) = memory.tail.pop_back_if(|entry| entry.log_id.index >= end) {
            memory.tail_bytes -= weight(&entry);
        }
        memory.durable = memory.durable.min(end);
        Ok(())
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let (group, start) = {
            let mut memory = self.memory.lock();
            memory.shrink(|_, index| index <= last.index);
            (self.group, memory.purged.replace(last).next_index())
        };
        let edit = move |edits: &mut Edits| {
            edits.put(key(group, PURGED, 0), wire::LogId::from(last).encode_to_vec());
            edits.delete_range(key(group, ENTRY, start), key(group, ENTRY, last.index + 1));
        };
        // The group need not wait: a purge that is lost is done again, and a failed one fails the next append.
        self.disk.log_writer.submit(edit, drop).await
    }
}
