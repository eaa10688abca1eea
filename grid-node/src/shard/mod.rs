//! A shard: the values and counters whose keys hash to it.
//!
//! It applies runs of committed batches, each chained to the one before, and nothing that a run holds can make it fail.
//! It remembers what the last few runs replaced, so that it can answer as of a version that other shards have too.

mod namespace;
mod rows;
mod small_bytes;
mod table;

use std::collections::VecDeque;
use std::io;

use bytes::Bytes;
use tallygrid_proto::limits::READ_BYTES;
use tallygrid_proto::planted::planted;
use tallygrid_proto::v1::{Counter, Kind, ReadRequest, ReadResponse, Reason, ScanRequest, ScanResponse, Value};
use tonic::Status;

use crate::disk::{damaged, decode, trailing_number};
use crate::raft::{Changes, Machine};
use crate::verdict::{Verdict, mix, reply};
use crate::wire::{Run, ShardCommand, ShardPage, Sweep};
use namespace::Namespace;
use small_bytes::SmallBytes;

/// How much history is kept besides the last command's, and how much for a scan that is under way.
const HISTORY_BYTES: usize = 2 << 20;
const PINNED_HISTORY_BYTES: usize = 64 << 20;
const PAGE_ROWS: usize = 1024;
const PAGE_BYTES: usize = 256 << 10;
/// The values, and the counters, that one sweep deletes.
const SWEPT_KEYS: usize = 2048;

const VERSION_ROW: u8 = b'a';
const COUNTER_ROW: u8 = b'c';
const VALUE_ROW: u8 = b'v';

#[derive(Default)]
pub struct Shard {
    /// The last write that it has applied.
    pub version: u64,
    values: Namespace<SmallBytes>,
    counters: Namespace<[u8; 16]>,
    /// The runs that can be undone, oldest first. Each replica has its own.
    history: VecDeque<Remembered>,
    history_bytes: usize,
    /// The oldest version that was scanned in this period, and in the one before.
    pins: [Option<u64>; 2],
}

struct Remembered {
    after: u64,
    first_version: u64,
    last_version: u64,
    bytes: usize,
}

impl Shard {
    fn apply_run(&mut self, run: &Run) {
        // A repeat, or one that would leave a gap. The reply tells the sender where to go on from.
        if run.after != self.version && !planted("shard-takes-repeats") {
            return;
        }
        let replaced_values = run.values.iter().map(|change| &*change.key);
        let deleted_counters = run.counters.iter().filter(|change| change.deleted).map(|change| &*change.key);
        let deadline_bytes = self.values.retime(replaced_values, &run.value_deadlines)
            + self.counters.retime(deleted_counters, &run.counter_deadlines);
        let values = run
            .values
            .iter()
            .map(|change| (&*change.key, |_: Option<&SmallBytes>| change.value.as_deref().map(SmallBytes::from)));
        let counters = run.counters.iter().map(|change| {
            // Overflow would take 2^64 increments.
            let add = |total: Option<&[u8; 16]>| {
                let before = total.copied().filter(|_| !change.deleted).map(i128::from_le_bytes);
                [before, change.delta()].into_iter().flatten().reduce(i128::wrapping_add).map(i128::to_le_bytes)
            };
            (&*change.key, add)
        });
        let content_bytes = self.values.contents.apply(values) + self.counters.contents.apply(counters);
        let bytes = content_bytes + deadline_bytes + size_of::<Remembered>();
        self.history.push_back(Remembered {
            after: run.after,
            first_version: run.first_version,
            last_version: run.last_version,
            bytes,
        });
        self.history_bytes += bytes;
        self.version = run.last_version;
    }

    fn prune_history(&mut self) {
        let pin = self.pins.into_iter().flatten().min().unwrap_or(u64::MAX);
        let limit = |oldest: &Remembered| if oldest.last_version > pin { PINNED_HISTORY_BYTES } else { HISTORY_BYTES };
        while let Some(oldest) = self.history.pop_front_if(|oldest| self.history_bytes > limit(oldest)) {
            self.history_bytes -= oldest.bytes;
            self.values.forget_oldest_run();
            self.counters.forget_oldest_run();
        }
    }

    /// Starts a new period. A scan keeps its version by reading a page in every period.
    pub fn age_pins(&mut self) {
        self.pins = [None, self.pins[0]];
        self.prune_history();
    }

    /// An estimate of the memory that its keys take.
    pub fn bytes(&self) -> usize {
        self.values.bytes() + self.counters.bytes()
    }

    /// The first of the keys whose deadlines have come by a time, if there are any.
    pub fn due(&self, unix_ms: u64) -> Option<Sweep> {
        let values: Vec<_> = self.values.due(unix_ms).take(SWEPT_KEYS).map(Bytes::copy_from_slice).collect();
        let counters: Vec<_> = self.counters.due(unix_ms).take(SWEPT_KEYS).map(Bytes::copy_from_slice).collect();
        (values.len() + counters.len() > 0).then_some(Sweep { version: self.version, values, counters })
    }

    /// How many runs to undo for the state at `version`. The shard must have its last write up to that version.
    fn runs_since(&self, version: u64) -> Result<usize, Status> {
        let kept = self.history.partition_point(|run| run.last_version <= version);
        let is_readable = match self.history.get(kept) {
            Some(next) => next.after <= version && version < next.first_version,
            None => self.version <= version,
        };
        match is_readable {
            _ if planted("read-latest") => Ok(0),
            true => Ok(self.history.len() - kept),
            false => Err(Reason::VersionTooOld.status("the version is no longer kept: start again")),
        }
    }

    /// Answers in the order asked, and leaves the keys out.
    pub fn read(&self, version: u64, keys: &ReadRequest) -> Result<ReadResponse, Status> {
        let runs = self.runs_since(version)?;
        let found: Vec<_> = keys.values.iter().map(|key| self.values.contents.get(key.as_bytes(), runs)).collect();
        check_read_bytes(found.iter().flatten().map(|value| value.len()).sum())?;
        let values = keys.values.iter().zip(found).map(|(key, found)| self.value(key.as_bytes(), found, runs));
        let counter =
            |key: &String| self.counter(key.as_bytes(), self.counters.contents.get(key.as_bytes(), runs), runs);
        Ok(ReadResponse { version, values: values.collect(), counters: keys.counters.iter().map(counter).collect() })
    }

    pub fn scan(&mut self, version: u64, range: &ScanRequest) -> Result<ShardPage, Status> {
        let runs = self.runs_since(version)?;
        let start = range.start.as_bytes().max(range.prefix.as_bytes());
        let in_range = |key: &[u8]| is_in_range(key, range);
        let size = (if range.limit == 0 { PAGE_ROWS } else { range.limit.min(PAGE_ROWS as u64) as usize }, PAGE_BYTES);
        let mut rows = ScanResponse { version, ..ScanResponse::default() };
        let next = if range.kind() == Kind::Counter {
            let page = self.counters.contents.page(start, in_range, size, runs);
            let row = |(key, total)| Counter { key: text(key), ..self.counter(key, Some(total), runs) };
            rows.counters = page.rows.into_iter().map(row).collect();
            page.next.map(text)
        } else {
            let page = self.values.contents.page(start, in_range, size, runs);
            let row = |(key, found)| Value { key: text(key), ..self.value(key, Some(found), runs) };
            rows.values = page.rows.into_iter().map(row).collect();
            page.next.map(text)
        };
        // A scan of both kinds comes back for the counters after its last page of values.
        if next.is_some() || range.kind() == Kind::Both {
            self.pins[0] = Some(self.pins[0].map_or(version, |pin| pin.min(version)));
        }
        Ok(ShardPage { rows: Some(rows), next })
    }

    /// Without its key.
    fn value(&self, key: &[u8], found: Option<&SmallBytes>, runs_back: usize) -> Value {
        let value = found.map(|value| Bytes::copy_from_slice(value));
        Value { key: String::new(), value, expires_unix_ms: self.values.deadline(key, runs_back) }
    }

    /// Without its key.
    fn counter(&self, key: &[u8], found: Option<&[u8; 16]>, runs_back: usize) -> Counter {
        Counter {
            key: String::new(),
            total: found.map_or(0, |total| i128::from_le_bytes(*total)).to_string(),
            exists: found.is_some(),
            expires_unix_ms: self.counters.deadline(key, runs_back),
        }
    }
}

pub fn is_in_range(key: &[u8], ScanRequest { prefix, start, end, .. }: &ScanRequest) -> bool {
    key.starts_with(prefix.as_bytes()) && key >= start.as_bytes() && (end.is_empty() || key < end.as_bytes())
}

pub fn check_read_bytes(bytes: usize) -> Result<(), Status> {
    match bytes <= READ_BYTES {
        true => Ok(()),
        false => Err(Reason::AnswerTooLarge
            .status(format!("the answer would be over the limit of {READ_BYTES} bytes: read fewer keys"))),
    }
}

/// The sequencer admits only keys that are UTF-8.
pub fn text(key: &[u8]) -> String {
    String::from_utf8_lossy(key).into()
}

impl Machine for Shard {
    fn apply(&mut self, command: Bytes) -> io::Result<Bytes> {
        // Before, not after: readers are waiting for versions within this command.
        self.prune_history();
        decode::<ShardCommand>(command)?.runs.iter().for_each(|run| self.apply_run(run));
        Ok(reply([Verdict::Done(self.version)]))
    }

    /// About two thousand keys, each of which may miss the cache.
    fn quick_command_bytes(&self) -> usize {
        64 << 10
    }

    fn write_changes(&mut self, changes: &mut Changes) {
        changes.put(&[&[VERSION_ROW]], &self.version.to_be_bytes());
        self.counters.write_changes(COUNTER_ROW, changes);
        self.values.write_changes(VALUE_ROW, changes);
    }

    fn emptied(&self) -> Box<dyn Machine> {
        Box::<Self>::default()
    }

    fn restore(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        match key {
            [VERSION_ROW] => trailing_number(value).map(|version| self.version = version),
            [kind, key @ ..] if kind.eq_ignore_ascii_case(&COUNTER_ROW) => self.counters.restore(*kind, key, value),
            [kind, key @ ..] if kind.eq_ignore_ascii_case(&VALUE_ROW) => self.values.restore(*kind, key, value),
            _ => Err(damaged("a checkpoint has a row of an unknown kind")),
        }
    }

    fn digest(&self) -> u64 {
        mix(mix(mix(0, self.version), self.values.digest()), self.counters.digest())
    }
}
