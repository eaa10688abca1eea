//! The sequencer: the group that puts all batches in one order. Its `apply` is the commit point.
//!
//! It holds no keys. It knows which requests it has seen, which keys were written lately, and the committed batches
//! that shards or watches still need. A committed batch cannot fail later: shards only roll forward.

pub mod batch;
mod commit_log;
mod contents;
mod observation;
mod recent;
mod returned;
pub mod runs;
#[cfg(test)]
mod tests;
mod undelivered;

use std::io;

use bytes::Bytes;
use lz4_flex::block::{compress_prepend_size, decompress_size_prepended};
use prost::Message;
use tallygrid_proto::commit_field;
use tallygrid_proto::planted::planted;

pub use batch::{Action, Batch};
pub use commit_log::{CommitLog, Limits, each_batch, weight};
pub use undelivered::Undelivered;

use crate::disk::{damaged, decode};
use crate::layout::{key_hash, shard_of};
use crate::raft::{Changes, Machine};
use crate::sessions::{self, Sessions};
use crate::verdict::{Verdict, mix};
use crate::wire::sequencer_command::Command;
use crate::wire::{Chunk, Decisions, FullNode, MemoryReport, Observation, SequencerCommand, Sweep, Totals};
use contents::Trails;
use recent::RecentWrites;
use returned::Returned;

/// Batches repeat each other's keys, so this many of them shrink enough to repay compression on every disk and link.
const COMPRESSED_ENTRY_BYTES: usize = 4 << 10;

/// The command that commits batches which [`batch::pack`] has joined.
pub fn commit_command(packed: Vec<u8>) -> Command {
    let compressed = (packed.len() >= COMPRESSED_ENTRY_BYTES).then(|| compress_prepend_size(&packed));
    match compressed.filter(|block| block.len() < packed.len() / 4 * 3) {
        Some(block) => Command::CompressedCommit(block.into()),
        None => Command::Commit(packed.into()),
    }
}

impl From<Command> for SequencerCommand {
    fn from(command: Command) -> Self {
        Self { command: Some(command), ..Self::default() }
    }
}

pub struct Sequencer {
    pub log: CommitLog,
    sessions: Sessions,
    recent: RecentWrites,
    returned: Returned,
}

impl Sequencer {
    pub fn new(shards: usize, limits: Limits) -> Self {
        Self {
            log: CommitLog::new(shards, limits),
            sessions: Sessions::default(),
            recent: RecentWrites::default(),
            returned: Returned::default(),
        }
    }

    /// Decides each batch of one log entry in turn.
    fn commit(&mut self, packed: &[u8], unix_ms: u64, observations: &[Observation]) -> Bytes {
        let Self { log, sessions, recent, returned } = self;
        let (shards, backlogged, floor) = (log.shards(), log.backlogged_shards(), log.head.floor);
        let out_of_memory = log.head.full_nodes.values().fold(0, |set, node| set | node.shards);
        let shard_set = |set: u64, step: &batch::Step| set | 1 << shard_of(step.hash, shards);
        let (mut version, mut touched) = (log.head.version, 0);
        let (mut committed, mut totals) = (Vec::with_capacity(packed.len()), Vec::new());
        let mut trails = Trails::gather(packed, observations, log, recent);
        let mut observations = observations.iter().peekable();
        let mut batch = Batch::default();

        let verdicts = (0..).zip(batch::unpack(packed)).map(|(position, encoded)| {
            let seen = observations.next_if(|seen| seen.batch == position);
            let id = match batch.admit(encoded) {
                Ok(id) => id,
                Err(flaw) => return flaw,
            };
            if let Some(refusal) =
                planted("guard-before-deduplication").then(|| recent.check(&batch, floor, version)).flatten()
            {
                return refusal;
            }
            let verdict = sessions.once(id, || {
                if let Some(refusal) = recent.check(&batch, floor, version) {
                    return refusal;
                }
                let growing = batch.steps.iter().filter(|step| match step.action {
                    Action::Expire(expiry) => expiry.deadline(unix_ms) > unix_ms,
                    action => matches!(action, Action::Put(_) | Action::Add(_)),
                });
                if out_of_memory != 0 && growing.fold(0, shard_set) & out_of_memory != 0 {
                    return Verdict::MemoryFull;
                }
                let written_shards = batch.steps.iter().filter(|step| !step.is_guard()).fold(0, shard_set);
                if written_shards & backlogged != 0 {
                    return Verdict::Full;
                }
                let refusal = match seen {
                    _ if batch.probes.is_empty() => None,
                    Some(seen) if seen.is_too_large => Some(Verdict::TooMuchToObserve),
                    Some(seen) if seen.version >= floor => trails.check(&batch, seen),
                    _ => Some(Verdict::Unobserved),
                };
                if let Some(refusal) = refusal {
                    return refusal;
                }
                version += 1;
                touched |= written_shards;
                recent.record(&batch, version);
                trails.record(&batch, version);
                batch::pack(encoded, &mut committed);
                if let Some(seen) = seen.filter(|_| batch.returns_totals()) {
                    let totals = Totals { version, totals: trails.totals(&batch, seen) };
                    returned.remember(totals, log.limits.returned_totals);
                }
                Verdict::Done(version)
            });
            if let (Verdict::Done(version), true) = (verdict, batch.returns_totals()) {
                totals.extend(returned.get(version).cloned());
            }
            tracing::trace!(session = id.session, sequence = id.sequence, ?verdict);
            verdict
        });
        let verdicts = verdicts.map(Verdict::code).collect();

        self.append(version, touched, committed, unix_ms);
        Decisions { verdicts, totals }.encode_to_vec().into()
    }

    /// Deletes, in one batch, the keys whose deadlines are surely still those that were seen to have passed. Any other
    /// that is due will be in a later sweep.
    fn sweep(&mut self, sweep: &Sweep) {
        if sweep.version < self.log.head.floor {
            return;
        }
        let (mut deletes, mut touched, backlogged) = (Vec::new(), 0, self.log.backlogged_shards());
        let kinds =
            [(&sweep.values, false, commit_field::DELETE), (&sweep.counters, true, commit_field::COUNTER_DELETE)];
        for (keys, counter, field) in kinds {
            for key in keys {
                let hash = key_hash(key);
                let shard = 1 << shard_of(hash, self.log.shards());
                let is_due = self.recent.keeps_deadline(batch::slot(hash, counter), counter, sweep.version);
                if (is_due || planted("unchecked-sweep")) && shard & backlogged == 0 {
                    batch::write_field(field, key, &mut deletes);
                    touched |= shard;
                }
            }
        }
        if touched != 0 {
            let (version, mut batch, mut packed) = (self.log.head.version + 1, Batch::default(), Vec::new());
            batch.read(&deletes).expect("deletes make a batch");
            self.recent.record(&batch, version);
            batch::pack(&deletes, &mut packed);
            self.append(version, touched, packed, 0);
        }
    }

    /// Adds the batches that have committed up to a version, if there are any.
    fn append(&mut self, last_version: u64, shards: u64, packed: Vec<u8>, unix_ms: u64) {
        if last_version > self.log.head.version {
            let (first_version, batches) = (self.log.head.version + 1, packed.into_boxed_slice().into());
            self.log.push(Chunk { first_version, last_version, shards, batches, unix_ms });
            self.recent.prune(self.log.head.floor);
        }
    }
}

impl Machine for Sequencer {
    fn apply(&mut self, command: Bytes) -> io::Result<Bytes> {
        let SequencerCommand { command, unix_ms, observations } = decode(command)?;
        let full_nodes = &mut self.log.head.full_nodes;
        match command.ok_or_else(|| damaged("a command is of an unknown kind"))? {
            Command::Commit(packed) => return Ok(self.commit(&packed, unix_ms, &observations)),
            Command::CompressedCommit(block) => {
                let packed = decompress_size_prepended(&block).map_err(damaged)?;
                return Ok(self.commit(&packed, unix_ms, &observations));
            }
            Command::OpenSession(session) => self.sessions.open(session),
            Command::Delivered(shards) => {
                (0..).zip(shards.versions).for_each(|(shard, version)| self.log.delivered(shard, version))
            }
            Command::Sweep(sweep) => self.sweep(&sweep),
            Command::Memory(MemoryReport { node, full_shards: 0 }) => _ = full_nodes.remove(&node),
            Command::Memory(MemoryReport { node, full_shards }) => {
                full_nodes.insert(node, FullNode { shards: full_shards, is_silent: false });
            }
            Command::AgeMemoryReports(_) => full_nodes.retain(|_, node| !std::mem::replace(&mut node.is_silent, true)),
        }
        Ok(Bytes::new())
    }

    fn write_changes(&mut self, changes: &mut Changes) {
        self.log.write_changes(changes);
        self.sessions.write_changes(changes);
        self.returned.write_changes(changes);
    }

    fn emptied(&self) -> Box<dyn Machine> {
        Box::new(Self::new(self.log.shards(), self.log.limits))
    }

    fn restore(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        match key {
            [commit_log::HEAD_ROW] => self.log.restore_head(value),
            [commit_log::CHUNK_ROW, ..] => {
                let chunk: Chunk = decode(value)?;
                each_batch(&chunk, &mut Batch::default(), |version, batch| self.recent.record(batch, version));
                self.log.insert(chunk);
                Ok(())
            }
            [sessions::ROW, key @ ..] => self.sessions.restore(key, value),
            [returned::ROW, ..] => self.returned.restore(value),
            _ => Err(damaged("a checkpoint has a row of an unknown kind")),
        }
    }

    fn digest(&self) -> u64 {
        mix(mix(self.log.digest(), self.sessions.digest()), self.returned.digest())
    }
}
