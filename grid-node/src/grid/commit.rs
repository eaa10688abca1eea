//! The way in for batches: those that are waiting are packed, undecoded, into one entry of the sequencer's log.

use std::sync::Arc;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use prost::Message;
use tallygrid_proto::limits::BATCH_BYTES;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::Instant;
use tonic::Status;

use super::Grid;
use crate::host::stopping;
use crate::layout::GroupId;
use crate::peer::decode_reply;
use crate::sequencer::batch::pack;
use crate::sequencer::commit_command;
use crate::verdict::Verdict;
use crate::wire::sequencer_command::Command;
use crate::wire::{SequencerCommand, Verdicts, call::Body};

/// Callers past either limit wait, which slows their connections.
const QUEUED_SUBMISSIONS: usize = 4096;
const UNDECIDED_BYTES: usize = 64 << 20;
/// What a batch counts for besides its bytes, so that a flood of empty ones is bounded too.
const BATCH_OVERHEAD_BYTES: usize = 32;
/// An entry closes once it has this much.
const ENTRY_BYTES: usize = 1 << 20;
/// Less than this waits for the entry in flight: one round for many batches is cheaper than a round for each.
const WORTHWHILE_ENTRY_BYTES: usize = 128 << 10;
const ENTRIES_IN_FLIGHT: usize = 4;

type Decided = Result<Vec<Verdict>, Status>;

pub struct Queue {
    submissions: mpsc::Sender<Submission>,
    room: Arc<Semaphore>,
}

pub struct Submission {
    batches: Vec<Bytes>,
    room: OwnedSemaphorePermit,
    reply: oneshot::Sender<Decided>,
}

pub fn queue() -> (Queue, mpsc::Receiver<Submission>) {
    let (submissions, waiting) = mpsc::channel(QUEUED_SUBMISSIONS);
    (Queue { submissions, room: Arc::new(Semaphore::new(UNDECIDED_BYTES)) }, waiting)
}

fn weight(batch: &Bytes) -> usize {
    BATCH_OVERHEAD_BYTES + batch.len()
}

/// An entry in the making.
#[derive(Default)]
struct Entry {
    submissions: Vec<Submission>,
    bytes: usize,
}

impl Grid {
    /// Queues encoded `CommitRequest`s, waiting for room, and returns the wait for their results. A batch whose result
    /// is a transient error may still commit.
    pub async fn submit(&self, batches: Vec<Bytes>) -> impl Future<Output = Vec<Result<u64, Status>>> + use<> {
        let (mut batches, mut parts) = (batches.into_iter().peekable(), Vec::new());
        while let Some(first) = batches.next() {
            let (reply, decided) = oneshot::channel();
            if first.len() > BATCH_BYTES {
                let _ = reply.send(Ok(vec![Verdict::BatchTooLarge]));
                parts.push((1, decided));
                continue;
            }
            let (mut bytes, mut part) = (weight(&first), vec![first]);
            while let Some(batch) = batches.next_if(|batch| bytes + weight(batch) <= ENTRY_BYTES) {
                bytes += weight(&batch);
                part.push(batch);
            }
            parts.push((part.len(), decided));
            // Either fails only when the node stops, which the dropped reply then tells.
            if let Ok(room) = self.commits.room.clone().acquire_many_owned(bytes as u32).await {
                let _ = self.commits.submissions.send(Submission { batches: part, room, reply }).await;
            }
        }
        async {
            let mut results = Vec::new();
            for (count, decided) in parts {
                match decided.await.unwrap_or_else(|_| Err(stopping())) {
                    Ok(verdicts) => results.extend(verdicts.into_iter().map(Verdict::result)),
                    Err(status) => results.extend(std::iter::repeat_n(Err(status), count)),
                }
            }
            results
        }
    }

    pub async fn open_session(&self) -> Result<u64, Status> {
        let session = crate::sessions::fresh_id();
        self.propose_to_sequencer(Command::OpenSession(session)).await.map(|_| session)
    }

    pub(super) async fn propose_to_sequencer(&self, command: Command) -> Result<Bytes, Status> {
        self.ask_leader(
            GroupId::Sequencer,
            Body::Propose(SequencerCommand { command: Some(command) }.encode_to_vec().into()),
        )
        .await
    }

    pub(super) async fn pack_commits(self: Arc<Self>, mut waiting: mpsc::Receiver<Submission>) -> anyhow::Result<()> {
        let mut in_flight = FuturesUnordered::new();
        let mut next = Entry::default();
        loop {
            let mut arrived = tokio::select! {
                biased;
                Some(()) = in_flight.next() => None,
                submission = waiting.recv(), if next.bytes < ENTRY_BYTES => submission,
            };
            while let Some(submission) =
                arrived.take().or_else(|| (next.bytes < ENTRY_BYTES).then(|| waiting.try_recv().ok())?)
            {
                // A caller that has given up has probably sent the same batches elsewhere.
                if !submission.reply.is_closed() {
                    next.bytes += submission.room.num_permits();
                    next.submissions.push(submission);
                }
            }
            let is_worthwhile = in_flight.is_empty() || next.bytes >= WORTHWHILE_ENTRY_BYTES;
            if !next.submissions.is_empty() && is_worthwhile && in_flight.len() < ENTRIES_IN_FLIGHT {
                in_flight.push(self.decide(std::mem::take(&mut next)));
            }
        }
    }

    async fn decide(&self, entry: Entry) {
        let mut packed = Vec::with_capacity(entry.bytes);
        entry.submissions.iter().flat_map(|submission| &submission.batches).for_each(|batch| pack(batch, &mut packed));
        let started = Instant::now();
        let verdicts = self.propose_to_sequencer(commit_command(packed)).await.and_then(decode_reply::<Verdicts>);
        if let Ok(decided) = &verdicts {
            self.host.metrics.commit_seconds.observe(started.elapsed().as_secs_f64());
            self.host.metrics.batches.inc_by(decided.verdicts.len() as u64);
        }
        let mut verdicts = verdicts.map(|decided| decided.verdicts.into_iter().map(Verdict::from_code));
        for Submission { batches, reply, .. } in entry.submissions {
            let _ = reply.send(
                verdicts
                    .as_mut()
                    .map(|verdicts| verdicts.take(batches.len()).collect())
                    .map_err(|status| status.clone()),
            );
        }
    }
}
