//! A stream partition: the records with one partition number, of every stream.
//!
//! A record stays in memory, as a slice of its log entry, until the next checkpoint, and is read from the checkpoint
//! after that. One that is consumed before then is written to disk only once, and a snapshot carries all the others.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use bytes::Bytes;
use prost::Message;
use tallygrid_proto::limits::{RECORD_OVERHEAD_BYTES, STREAM_CAPACITY_BYTES};
use tallygrid_proto::v1::{
    AppendRequest, DescribeResponse, HoldRequest, ImportRequest, ListResponse, Reason, ReleaseRequest,
};
use tonic::Status;
use xxhash_rust::xxh3::xxh3_64;

use crate::disk::{damaged, decode};
use crate::raft::{Changes, Checkpoint, Machine};
use crate::sessions::{self, RequestId, Sessions};
use crate::verdict::{Verdict, mix, reply};
use crate::wire::partition_command::Command;
use crate::wire::{PartitionCommand, StreamHead};

const STREAMS: usize = 1024;
const CONSUMERS_PER_STREAM: usize = 1024;
/// A full stream holds somewhat more than its capacity, and must fit again when it is restored.
const IMPORT_CAPACITY_BYTES: u64 = 2 * STREAM_CAPACITY_BYTES;

/// A stream's head sorts before its records, since restoring those needs it.
const HEAD_ROW: u8 = b'h';
const RECORD_ROW: u8 = b'r';

#[derive(Default)]
pub struct Partition {
    streams: BTreeMap<String, Stream>,
    producers: Sessions,
}

#[derive(Default)]
struct Stream {
    head: StreamHead,
    /// The size of each record from `head.start` on.
    sizes: VecDeque<u32>,
    retained_bytes: u64,
    /// The last records: all those that no durable checkpoint has.
    in_memory: VecDeque<Bytes>,
    /// The extent of the stream in the checkpoint that was taken last.
    saved: std::ops::Range<u64>,
}

/// Where the records from some offset on are.
pub enum Found {
    Records(Vec<Bytes>),
    InCheckpoint { count: usize },
}

impl Stream {
    fn append(&mut self, records: Vec<Bytes>, fingerprint: u64, capacity_bytes: u64) -> Verdict {
        if self.retained_bytes >= capacity_bytes {
            return Verdict::Full;
        }
        let offset = self.head.end;
        self.head.end += records.len() as u64;
        self.head.digest = mix(self.head.digest, fingerprint);
        records.iter().for_each(|record| self.count(record));
        self.in_memory.extend(records);
        Verdict::Done(offset)
    }

    /// Answers with the end of the stream.
    fn import(&mut self, offset: u64, records: Vec<Bytes>, fingerprint: u64) -> Verdict {
        if self.head.end == 0 {
            (self.head.start, self.head.end) = (offset, offset);
            self.head.holds.values_mut().for_each(|hold| *hold = offset);
        }
        if offset == self.head.end && self.append(records, fingerprint, IMPORT_CAPACITY_BYTES) == Verdict::Full {
            return Verdict::Full;
        }
        Verdict::Done(self.head.end)
    }

    fn count(&mut self, record: &[u8]) {
        self.sizes.push_back(record.len() as u32);
        self.retained_bytes += RECORD_OVERHEAD_BYTES + record.len() as u64;
    }

    fn hold(&mut self, consumer: String, offset: u64, lease_end: Option<u64>) -> Verdict {
        if self.head.holds.len() >= CONSUMERS_PER_STREAM && !self.head.holds.contains_key(&consumer) {
            return Verdict::TooManyNames;
        }
        match lease_end {
            Some(end) => self.head.leases.insert(consumer.clone(), end),
            None => self.head.leases.remove(&consumer),
        };
        let hold = self.head.holds.entry(consumer).or_insert(self.head.start);
        *hold = offset.clamp(*hold, self.head.end);
        let verdict = Verdict::Done(*hold);
        self.trim();
        verdict
    }

    fn release(&mut self, consumer: &str) -> Verdict {
        self.head.holds.remove(consumer);
        self.head.leases.remove(consumer);
        self.trim();
        Verdict::Done(0)
    }

    fn end_leases(&mut self, unix_ms: u64) {
        while let Some((consumer, _)) = self.head.leases.iter().find(|(_, end)| **end < unix_ms) {
            self.release(&consumer.clone());
        }
    }

    fn trim(&mut self) {
        let start = self.head.holds.values().copied().min().unwrap_or(self.head.start);
        let trimmed = self.sizes.drain(..(start - self.head.start) as usize);
        self.retained_bytes -= trimmed.map(|size| RECORD_OVERHEAD_BYTES + u64::from(size)).sum::<u64>();
        self.head.start = start;
        self.keep_in_memory_from(start);
    }

    fn first_in_memory(&self) -> u64 {
        self.head.end - self.in_memory.len() as u64
    }

    fn keep_in_memory_from(&mut self, offset: u64) {
        self.in_memory.drain(..offset.saturating_sub(self.first_in_memory()) as usize);
    }
}

impl Partition {
    fn append(&mut self, request: AppendRequest, unix_ms: u64) -> Verdict {
        let AppendRequest { stream, producer, sequence, records, .. } = request;
        let fingerprint = fingerprint(&stream, &records);
        let append = |stream: &mut Stream| stream.append(records, fingerprint, STREAM_CAPACITY_BYTES);
        self.once(stream, (producer, sequence), fingerprint, unix_ms, append)
    }

    fn import(&mut self, ImportRequest { stream, offset, records, .. }: ImportRequest) -> Verdict {
        let fingerprint = fingerprint(&stream, &records);
        open(&mut self.streams, stream)
            .map_or(Verdict::TooManyNames, |stream| stream.import(offset, records, fingerprint))
    }

    /// Changes a stream, unless the request with this id has done so already.
    fn once(
        &mut self,
        name: String,
        (session, sequence): (u64, u64),
        fingerprint: u64,
        unix_ms: u64,
        change: impl FnOnce(&mut Stream) -> Verdict,
    ) -> Verdict {
        let run = || {
            let Some(stream) = open(&mut self.streams, name) else { return Verdict::TooManyNames };
            stream.end_leases(unix_ms);
            change(stream)
        };
        let verdict = self.producers.once(RequestId { session, sequence, fingerprint }, run);
        tracing::trace!(producer = session, sequence, ?verdict);
        verdict
    }

    pub fn end_offset(&self, stream: &str) -> u64 {
        self.streams.get(stream).map_or(0, |stream| stream.head.end)
    }

    pub fn describe(&self, stream: &str) -> DescribeResponse {
        let unused = Stream::default();
        let Stream { head, retained_bytes, .. } = self.streams.get(stream).unwrap_or(&unused);
        DescribeResponse {
            start_offset: head.start,
            end_offset: head.end,
            retained_bytes: *retained_bytes,
            capacity_bytes: STREAM_CAPACITY_BYTES,
            holds: head.holds.clone(),
            leases: head.leases.clone(),
        }
    }

    pub fn list(&self) -> ListResponse {
        let used = self.streams.iter().filter(|(_, stream)| stream.head.end > 0 || !stream.head.holds.is_empty());
        ListResponse { streams: used.map(|(name, _)| (name.clone(), self.describe(name))).collect() }
    }

    /// About `max_bytes` of records from `offset` on, or `None` if there is none yet.
    pub fn find(&self, name: &str, offset: u64, max_bytes: u64) -> Option<Result<Found, Status>> {
        let stream = self.streams.get(name).filter(|stream| offset < stream.head.end)?;
        let Some(position) = offset.checked_sub(stream.head.start) else {
            return Some(Err(Reason::VersionTooOld
                .status(format!("offset {offset} is trimmed: the first record is {}", stream.head.start))));
        };
        let mut bytes = 0;
        let fits = |size: &&u32| {
            bytes += RECORD_OVERHEAD_BYTES + u64::from(**size);
            bytes <= max_bytes
        };
        let count = stream.sizes.range(position as usize..).take_while(fits).count().max(1);
        Some(Ok(match offset.checked_sub(stream.first_in_memory()) {
            Some(position) => {
                Found::Records(stream.in_memory.range(position as usize..).take(count).cloned().collect())
            }
            None => Found::InCheckpoint { count: count.min((stream.first_in_memory() - offset) as usize) },
        }))
    }
}

/// The stream of that name, which is made if there is room for another.
fn open(streams: &mut BTreeMap<String, Stream>, name: String) -> Option<&mut Stream> {
    (streams.len() < STREAMS || streams.contains_key(&name)).then(|| streams.entry(name).or_default())
}

fn fingerprint(stream: &str, records: &[Bytes]) -> u64 {
    records.iter().fold(xxh3_64(stream.as_bytes()), |hash, record| mix(hash, xxh3_64(record)))
}

fn record_key(stream: &str, offset: u64) -> Vec<u8> {
    [&[RECORD_ROW, stream.len() as u8], stream.as_bytes(), &offset.to_be_bytes()].concat()
}

fn write_records(stream: &str, first_offset: u64, records: VecDeque<Bytes>, changes: &mut Changes) {
    let keys = (first_offset..).map(|offset| record_key(stream, offset));
    changes.put_all(records.len(), records.iter().map(Bytes::len).sum(), keys.zip(records));
}

/// Up to `count` records from `offset` on. There are none if they have been trimmed in the meantime.
pub fn read_checkpointed(checkpoint: &Checkpoint, stream: &str, offset: u64, count: usize) -> io::Result<Vec<Bytes>> {
    let mut records = Vec::with_capacity(count);
    checkpoint.scan(&record_key(stream, offset), |key, record| {
        let is_next = key == record_key(stream, offset + records.len() as u64);
        records.extend(is_next.then(|| Bytes::copy_from_slice(record)));
        Ok(is_next && records.len() < count)
    })?;
    Ok(records)
}

impl Machine for Partition {
    fn apply(&mut self, command: Bytes) -> io::Result<Bytes> {
        let PartitionCommand { command, unix_ms } = decode(command)?;
        let verdict = match command.ok_or_else(|| damaged("a command is of an unknown kind"))? {
            Command::Append(request) => self.append(request, unix_ms),
            Command::Import(request) => self.import(request),
            Command::OpenProducer(producer) => {
                self.producers.open(producer);
                Verdict::Done(0)
            }
            Command::Hold(request) => {
                let fingerprint = xxh3_64(&request.encode_to_vec());
                let HoldRequest { stream, consumer, offset, producer, sequence, lease_ms, .. } = request;
                let lease_end = (lease_ms > 0).then(|| unix_ms.saturating_add(lease_ms.into()));
                let hold = |stream: &mut Stream| stream.hold(consumer, offset, lease_end);
                self.once(stream, (producer, sequence), fingerprint, unix_ms, hold)
            }
            Command::Release(request) => {
                let fingerprint = xxh3_64(&request.encode_to_vec());
                let ReleaseRequest { stream, consumer, producer, sequence, .. } = request;
                self.once(stream, (producer, sequence), fingerprint, unix_ms, |stream| stream.release(&consumer))
            }
        };
        Ok(reply([verdict]))
    }

    fn write_changes(&mut self, changes: &mut Changes) {
        for (name, stream) in &mut self.streams {
            changes.put(&[&[HEAD_ROW], name.as_bytes()], &stream.head.encode_to_vec());
            if stream.saved.start < stream.head.start && !stream.saved.is_empty() {
                changes.delete_range(&[&record_key(name, stream.saved.start)], &[&record_key(name, stream.head.start)]);
            }
            let (name, first, records) = (name.clone(), stream.first_in_memory(), stream.in_memory.clone());
            changes.later(move |changes| write_records(&name, first, records, changes));
            stream.saved = stream.head.start..stream.head.end;
        }
        self.producers.write_changes(changes);
    }

    fn changes_saved(&mut self) {
        self.streams.values_mut().for_each(|stream| stream.keep_in_memory_from(stream.saved.end));
    }

    fn emptied(&self) -> Box<dyn Machine> {
        Box::<Self>::default()
    }

    fn restore(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        match key {
            [HEAD_ROW, name @ ..] => {
                let head: StreamHead = decode(value)?;
                let name = str::from_utf8(name).map_err(damaged)?;
                self.streams.insert(name.into(), Stream { saved: head.start..head.end, head, ..Stream::default() });
            }
            [RECORD_ROW, _, name @ .., _, _, _, _, _, _, _, _] => {
                let stream = str::from_utf8(name).ok().and_then(|name| self.streams.get_mut(name));
                stream.ok_or_else(|| damaged("a record has no stream"))?.count(value);
            }
            [sessions::ROW, key @ ..] => self.producers.restore(key, value)?,
            _ => return Err(damaged("a checkpoint has a row of an unknown kind")),
        }
        Ok(())
    }

    fn digest(&self) -> u64 {
        self.streams.iter().fold(self.producers.digest(), |hash, (name, stream)| {
            [xxh3_64(name.as_bytes()), xxh3_64(&stream.head.encode_to_vec()), stream.retained_bytes]
                .into_iter()
                .fold(hash, mix)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::raft::tests::{Saver, encoded};
    use crate::verdict::only_result;

    fn apply(partition: &mut Partition, command: Command) -> Result<u64, Status> {
        apply_at(partition, 0, command)
    }

    fn apply_at(partition: &mut Partition, unix_ms: u64, command: Command) -> Result<u64, Status> {
        only_result(partition.apply(encoded(&PartitionCommand { command: Some(command), unix_ms })).unwrap())
    }

    fn append(stream: &str, sequence: u64, records: Vec<Bytes>) -> Command {
        Command::Append(AppendRequest { stream: stream.into(), partition: 0, producer: 1, sequence, records })
    }

    fn hold(stream: &str, sequence: u64, consumer: &str, offset: u64) -> Command {
        leased_hold(stream, sequence, consumer, offset, 0)
    }

    fn leased_hold(stream: &str, sequence: u64, consumer: &str, offset: u64, lease_ms: u32) -> Command {
        let (stream, consumer, sequence) = (stream.into(), consumer.into(), 1000 + sequence);
        Command::Hold(HoldRequest { stream, partition: 0, consumer, offset, producer: 1, sequence, lease_ms })
    }

    #[test]
    fn a_hold_whose_lease_is_not_renewed_stops_blocking_a_full_stream_even_after_a_restart() {
        let mut partition = Partition::default();
        let filling = append("s", 1, vec![vec![0; STREAM_CAPACITY_BYTES as usize].into()]);
        for command in [Command::OpenProducer(1), leased_hold("s", 1, "backup", 0, 100)] {
            apply(&mut partition, command).unwrap();
        }
        apply_at(&mut partition, 90, leased_hold("s", 2, "backup", 0, 100)).unwrap();
        let mut partition = Saver::new().save_and_restore(&mut partition);
        for command in [filling, hold("s", 3, "reader", 1)] {
            apply(&mut partition, command).unwrap();
        }
        let mut append_at = |unix_ms| apply_at(&mut partition, unix_ms, append("s", 2, vec!["a".into()])).ok();
        assert_eq!([append_at(150), append_at(191)], [None, Some(1)]);
        assert_eq!(Vec::from_iter(partition.describe("s").holds.into_keys()), ["reader"]);
    }

    #[test]
    fn an_import_starts_an_unused_stream_at_its_offset_and_can_be_repeated() {
        let mut partition = Partition::default();
        let import = |offset, records: &[&'static str]| {
            let records = records.iter().map(|record| Bytes::from(*record)).collect();
            Command::Import(ImportRequest { stream: "s".into(), partition: 0, offset, records })
        };
        apply(&mut partition, Command::OpenProducer(1)).unwrap();
        apply(&mut partition, hold("s", 1, "c", 0)).unwrap();
        let ends = [import(70, &[]), import(70, &["a", "b"]), import(70, &["a", "b"]), import(99, &["x"])]
            .map(|command| apply(&mut partition, command).unwrap());
        assert_eq!(ends, [70, 72, 72, 72]);

        let mut partition = Saver::new().save_and_restore(&mut partition);
        assert_eq!(apply(&mut partition, append("s", 1, vec!["c".into()])).unwrap(), 72);
        let extent = &partition.list().streams["s"];
        assert_eq!((extent.start_offset, extent.end_offset, extent.holds["c"]), (70, 73, 70));
        assert!(matches!(partition.find("s", 70, 1000), Some(Ok(Found::InCheckpoint { count: 2 }))));
    }

    #[test]
    fn a_late_copy_of_a_hold_or_a_release_changes_nothing() {
        let mut partition = Partition::default();
        let release =
            ReleaseRequest { stream: "s".into(), partition: 0, consumer: "c".into(), producer: 1, sequence: 1 };
        let (first_hold, release, second_hold) =
            (hold("s", 1, "c", 0), Command::Release(release), hold("s", 2, "c", 0));
        let holds = [Command::OpenProducer(1), first_hold.clone(), release.clone(), first_hold, second_hold, release]
            .map(|command| {
                apply(&mut partition, command).unwrap();
                partition.describe("s").holds.len()
            });
        assert_eq!(holds, [0, 1, 0, 0, 1, 1]);
    }

    #[test]
    fn every_held_record_can_be_read_across_checkpoints_and_restarts() {
        let mut random = fastrand::Rng::with_seed(1);
        let (saver, mut partition) = (Saver::new(), Partition::default());
        apply(&mut partition, Command::OpenProducer(1)).unwrap();
        let mut streams = ["s", "s2"].map(|name| (name, Vec::<Bytes>::new(), 0));
        for sequence in 1..600 {
            let (name, appended, start) = &mut streams[random.usize(..2)];
            let records: Vec<Bytes> = (0..random.usize(..4)).map(|_| random.u32(..).to_string().into()).collect();
            for _ in 0..random.usize(1..3) {
                assert_eq!(
                    apply(&mut partition, append(name, sequence, records.clone())).unwrap(),
                    appended.len() as u64
                );
            }
            appended.extend(records);
            if random.usize(..10) == 0 {
                let offset = random.usize(..appended.len() + 3);
                *start = offset.clamp(*start, appended.len());
                assert_eq!(apply(&mut partition, hold(name, sequence, "c", offset as u64)).unwrap(), *start as u64);
            }
            if random.usize(..25) == 0 {
                let restored = saver.save_and_restore(&mut partition);
                partition = if random.bool() { restored } else { partition };
            }

            let mut read = Vec::new();
            while let Some(found) = partition.find(name, (*start + read.len()) as u64, 300) {
                let records = match found.unwrap() {
                    Found::Records(records) => records,
                    Found::InCheckpoint { count } => {
                        read_checkpointed(&saver.checkpoint, name, (*start + read.len()) as u64, count).unwrap()
                    }
                };
                assert!(!records.is_empty());
                read.extend(records);
            }
            assert_eq!(read, appended[*start..]);
            assert!(*start == 0 || partition.find(name, *start as u64 - 1, 1).unwrap().is_err());
        }
    }

    #[test]
    fn a_full_stream_takes_the_same_append_once_its_slowest_consumer_moves() {
        let mut partition = Partition::default();
        let mut run = |command| apply(&mut partition, command).map_err(|status| status.code());
        let record = Bytes::from(vec![0; STREAM_CAPACITY_BYTES as usize / 32]);
        for command in [Command::OpenProducer(1), hold("s", 1, "fast", 0), hold("s", 2, "slow", 0)] {
            run(command).unwrap();
        }
        (0..32).for_each(|offset| assert_eq!(run(append("s", offset + 1, vec![record.clone()])), Ok(offset)));
        run(hold("s", 3, "fast", 32)).unwrap();
        assert_eq!(run(append("s", 33, vec![record.clone()])), Err(tonic::Code::ResourceExhausted));
        run(hold("s", 4, "slow", 1)).unwrap();
        assert_eq!(run(append("s", 33, vec![record])), Ok(32));
    }
}
