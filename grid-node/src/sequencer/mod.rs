//! The sequencer: the group that puts all batches in one order. Its `apply` is the commit point.
//!
//! It holds no keys. It knows which requests it has seen, which keys were written lately, and the committed batches
//! that shards or watches still need. A committed batch cannot fail later: shards only roll forward.

pub mod batch;
mod commit_log;
pub mod runs;
#[cfg(test)]
mod tests;

use std::io;

use bytes::Bytes;
use foldhash::HashMap;
use lz4_flex::{compress_prepend_size, decompress_size_prepended};
use tallygrid_proto::planted::planted;

pub use batch::{Action, Batch};
pub use commit_log::{CommitLog, Limits, each_batch, weight};

use crate::disk::{damaged, decode};
use crate::layout::shard_of;
use crate::raft::{Changes, Machine};
use crate::sessions::{self, Sessions};
use crate::verdict::{Verdict, mix, reply};
use crate::wire::sequencer_command::Command;
use crate::wire::{Chunk, SequencerCommand};

/// Batches repeat each other's keys, so this many of them shrink enough to repay compression on every disk and link.
const COMPRESSED_ENTRY_BYTES: usize = 64 << 10;

/// The command that commits batches which [`batch::pack`] has joined.
pub fn commit_command(packed: Vec<u8>) -> Command {
    let compressed = (packed.len() >= COMPRESSED_ENTRY_BYTES).then(|| compress_prepend_size(&packed));
    match compressed.filter(|block| block.len() < packed.len() / 4 * 3) {
        Some(block) => Command::CompressedCommit(block.into()),
        None => Command::Commit(packed.into()),
    }
}

pub struct Sequencer {
    pub log: CommitLog,
    sessions: Sessions,
    recent: RecentWrites,
}

impl Sequencer {
    pub fn new(shards: usize, limits: Limits) -> Self {
        Self { log: CommitLog::new(shards, limits), sessions: Sessions::default(), recent: RecentWrites::default() }
    }

    /// Decides each batch of one log entry in turn.
    fn commit(&mut self, packed: &[u8]) -> Bytes {
        let Self { log, sessions, recent } = self;
        let (shards, full_shards, floor) = (log.shards(), log.full_shards(), log.head.floor);
        let (mut version, mut touched) = (log.head.version, 0);
        let mut committed = Vec::with_capacity(packed.len());
        let mut batch = Batch::default();

        let verdicts = reply(batch::unpack(packed).map(|encoded| {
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
                let writes = batch.steps.iter().filter(|step| !step.is_guard());
                let written_shards = writes.fold(0, |set, step| set | 1 << shard_of(step.hash, shards));
                if written_shards & full_shards != 0 {
                    return Verdict::Full;
                }
                version += 1;
                touched |= written_shards;
                recent.record(&batch, version);
                batch::pack(encoded, &mut committed);
                Verdict::Done(version)
            });
            tracing::trace!(session = id.session, sequence = id.sequence, ?verdict);
            verdict
        }));

        if version > log.head.version {
            let batches = committed.into_boxed_slice().into();
            log.push(Chunk { first_version: log.head.version + 1, last_version: version, shards: touched, batches });
            recent.prune(log.head.floor);
        }
        verdicts
    }
}

impl Machine for Sequencer {
    fn apply(&mut self, command: Bytes) -> io::Result<Bytes> {
        match decode::<SequencerCommand>(command)?.command.ok_or_else(|| damaged("a command is of an unknown kind"))? {
            Command::Commit(packed) => return Ok(self.commit(&packed)),
            Command::CompressedCommit(block) => {
                return Ok(self.commit(&decompress_size_prepended(&block).map_err(damaged)?));
            }
            Command::OpenSession(session) => self.sessions.open(session),
            Command::Delivered(shards) => {
                (0..).zip(shards.versions).for_each(|(shard, version)| self.log.delivered(shard, version))
            }
        }
        Ok(Bytes::new())
    }

    fn write_changes(&mut self, changes: &mut Changes) {
        self.log.write_changes(changes);
        self.sessions.write_changes(changes);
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
            _ => Err(damaged("a checkpoint has a row of an unknown kind")),
        }
    }

    fn digest(&self) -> u64 {
        mix(self.log.digest(), self.sessions.digest())
    }
}

/// The last write to each key that was written above the commit log's floor, and perhaps to some others. It is an index
/// of that log, so checkpoints leave it out.
///
/// Keys are known by a 64-bit hash. A collision can fail a guard that should hold, and never the reverse.
#[derive(Default)]
struct RecentWrites {
    versions: HashMap<u64, u64>,
    len_after_pruning: usize,
}

impl RecentWrites {
    /// The verdict on the first guard that does not hold.
    fn check(&self, batch: &Batch, floor: u64, version: u64) -> Option<Verdict> {
        let guards = batch.steps.iter().map_while(|step| match step.action {
            Action::Guard { since, .. } => Some((step.slot(), since)),
            _ => None,
        });
        (0..).zip(guards).find_map(|(position, (slot, since))| match self.versions.get(&slot) {
            _ if since > version => Some(Verdict::GuardAhead(position)),
            // What is at or below the floor differs between replicas, so no verdict may rest on it.
            Some(written) if *written > since.max(floor) => Some(Verdict::GuardFailed(position)),
            _ => (since < floor).then_some(Verdict::GuardTooOld(position)),
        })
    }

    fn record(&mut self, batch: &Batch, version: u64) {
        for step in &batch.steps {
            let is_skipped = planted("increments-pass-guards") && matches!(step.action, Action::Add(_));
            if !step.is_guard() && !is_skipped {
                self.versions.insert(step.slot(), version);
            }
        }
    }

    /// Only when the table has doubled, so that the cost per write is constant.
    fn prune(&mut self, floor: u64) {
        if self.versions.len() > 2 * self.len_after_pruning {
            self.versions.retain(|_, written| *written > floor);
            self.len_after_pruning = self.versions.len();
        }
    }
}
