//! The way in for batches: those that are waiting are packed, undecoded, into one entry of the sequencer's log.
//!
//! The sequencer sends back a new batch that has conditions or returns totals. Its keys are then read, and it goes in
//! again with what was seen. So other batches are never looked into, and a repeat is answered without a read.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt, stream};
use prost::Message;
use tallygrid_proto::limits::{BATCH_BYTES, MESSAGE_BATCHES, REQUEST_BYTES};
use tallygrid_proto::slots::{Slots, Taken};
use tallygrid_proto::v1::{Outcome, Reason};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tonic::Status;

use super::Grid;
use super::chores::unix_ms;
use crate::host::{PATIENCE, stopping};
use crate::layout::GroupId;
use crate::peer::decode_reply;
use crate::sequencer::batch::pack;
use crate::sequencer::{Batch, commit_command};
use crate::verdict::Verdict;
use crate::wire::sequencer_command::Command;
use crate::wire::{Decisions, Observation, SequencerCommand, call::Body};

/// Past this, a few callers wait for a while, which slows their connections, and the rest are refused.
const UNDECIDED_BYTES: usize = 32 << 20;
const ROOM_WAIT: Duration = Duration::from_secs(1);
/// What a batch and a message count for besides their bytes, so that a flood of empty ones is bounded too.
const BATCH_OVERHEAD_BYTES: usize = 32;
const MESSAGE_OVERHEAD_BYTES: usize = 4096;
const QUEUED_SUBMISSIONS: usize = UNDECIDED_BYTES / MESSAGE_OVERHEAD_BYTES;
/// An entry closes once it has this much.
const ENTRY_BYTES: usize = 1 << 20;
/// Less than this waits for the entry in flight: one round for many batches is cheaper than a round for each.
const WORTHWHILE_ENTRY_BYTES: usize = 128 << 10;
const ENTRIES_IN_FLIGHT: usize = 4;
/// The batches of one submission whose keys are being read at once.
const OBSERVED_AT_ONCE: usize = 512;

/// How long a caller has waited for room since it last found some at once. One that keeps waiting is refused, since what
/// it sends meanwhile piles up in its connection, and would be answered too late to be of use.
#[derive(Default)]
pub struct Waited(Duration);

pub struct Queue {
    fresh: mpsc::Sender<Submission>,
    /// These go first, since an observation is of no use once it has fallen out of the commit log.
    observed: mpsc::Sender<Submission>,
    room: Slots,
}

pub struct Waiting {
    fresh: mpsc::Receiver<Submission>,
    observed: mpsc::Receiver<Submission>,
}

struct Submission {
    batches: Vec<Bytes>,
    bytes: usize,
    /// Set for a lone batch that comes again, within the room of its first submission.
    observation: Option<Observation>,
    _room: Option<Taken>,
    reply: oneshot::Sender<Decided>,
}

struct Decided {
    outcomes: Vec<Outcome>,
    /// The positions of the batches that need an observation.
    unobserved: Vec<usize>,
}

impl Decided {
    fn alike(outcome: Outcome, count: usize) -> Self {
        Self { outcomes: vec![outcome; count], unobserved: Vec::new() }
    }
}

pub fn queue() -> (Queue, Waiting) {
    let ((fresh, waiting), (observed, first)) = (mpsc::channel(QUEUED_SUBMISSIONS), mpsc::channel(QUEUED_SUBMISSIONS));
    let room = Slots::new(UNDECIDED_BYTES as u32, "bytes of undecided batches", Reason::Overloaded);
    (Queue { fresh, observed, room }, Waiting { fresh: waiting, observed: first })
}

impl Waiting {
    async fn next(&mut self) -> Option<Submission> {
        tokio::select! {
            biased;
            observed = self.observed.recv() => observed,
            fresh = self.fresh.recv() => fresh,
        }
    }

    fn try_next(&mut self) -> Option<Submission> {
        self.observed.try_recv().or_else(|_| self.fresh.try_recv()).ok()
    }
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
    /// Queues encoded `CommitRequest`s, all or none, and returns the wait for their outcomes. A batch whose outcome is
    /// a transient error may still commit.
    pub async fn submit(
        &self,
        batches: Vec<Bytes>,
        waited: &mut Waited,
    ) -> Result<impl Future<Output = Vec<Outcome>> + use<>, Status> {
        let mut room = self.room_for(&batches, waited).await?;
        let (mut batches, mut parts) = (batches.into_iter().peekable(), Vec::new());
        while let Some(first) = batches.next() {
            let (reply, decided) = oneshot::channel();
            if first.len() > BATCH_BYTES {
                let _ = reply.send(Decided::alike(Verdict::BatchTooLarge.outcome(), 1));
                parts.push((1, decided));
                continue;
            }
            let (mut bytes, mut part) = (weight(&first), vec![first]);
            while let Some(batch) = batches.next_if(|batch| bytes + weight(batch) <= ENTRY_BYTES) {
                bytes += weight(&batch);
                part.push(batch);
            }
            parts.push((part.len(), decided));
            let _room = room.split(if batches.peek().is_some() { bytes } else { room.num_permits() });
            // It fails only when the node stops, which the dropped reply then tells.
            let _ = self.commits.fresh.send(Submission { batches: part, bytes, observation: None, _room, reply }).await;
        }
        Ok(async {
            let mut outcomes = Vec::new();
            for (count, decided) in parts {
                let part = decided.await.unwrap_or_else(|_| Decided::alike(Err(stopping()).into(), count)).outcomes;
                if outcomes.is_empty() { outcomes = part } else { outcomes.extend(part) }
            }
            outcomes
        })
    }

    async fn room_for(&self, batches: &[Bytes], waited: &mut Waited) -> Result<Taken, Status> {
        let bytes: usize = batches.iter().map(Bytes::len).sum();
        if batches.len() > MESSAGE_BATCHES || bytes > REQUEST_BYTES {
            return Err(Reason::RequestTooLarge
                .status(format!("a message is over the limit of {MESSAGE_BATCHES} batches or {REQUEST_BYTES} bytes")));
        }
        let (room, wanted) =
            (&self.commits.room, MESSAGE_OVERHEAD_BYTES + bytes + batches.len() * BATCH_OVERHEAD_BYTES);
        if let Some(taken) = room.try_take(wanted) {
            *waited = Waited::default();
            return Ok(taken);
        }
        let (_place, started) = (self.capacity.waiting_commits.take(1)?, Instant::now());
        let taken = timeout(ROOM_WAIT.saturating_sub(waited.0), room.wait_for(wanted)).await;
        waited.0 += started.elapsed();
        taken.map_err(|_| room.refusal())
    }

    pub async fn open_session(&self) -> Result<u64, Status> {
        let session = crate::sessions::fresh_id();
        self.propose_to_sequencer(Command::OpenSession(session)).await.map(|_| session)
    }

    pub(super) async fn propose_to_sequencer(&self, command: impl Into<SequencerCommand>) -> Result<Bytes, Status> {
        self.ask_leader(GroupId::Sequencer, Body::Propose(command.into().encode_to_vec().into())).await
    }

    pub(super) async fn pack_commits(self: Arc<Self>, mut waiting: Waiting) -> anyhow::Result<()> {
        let (mut in_flight, mut observing) = (FuturesUnordered::new(), JoinSet::new());
        let mut next = Entry::default();
        loop {
            let mut arrived = tokio::select! {
                biased;
                Some(unobserved) = in_flight.next() => {
                    for (submission, decided) in unobserved {
                        observing.spawn(self.clone().observe(submission, decided));
                    }
                    None
                }
                Some(observed) = observing.join_next() => observed.map(|()| None)?,
                submission = waiting.next(), if next.bytes < ENTRY_BYTES => submission,
            };
            while let Some(submission) =
                arrived.take().or_else(|| (next.bytes < ENTRY_BYTES).then(|| waiting.try_next())?)
            {
                // A caller that has given up has probably sent the same batches elsewhere.
                if !submission.reply.is_closed() {
                    next.bytes += submission.bytes;
                    next.submissions.push(submission);
                }
            }
            let is_worthwhile = in_flight.is_empty() || next.bytes >= WORTHWHILE_ENTRY_BYTES;
            if !next.submissions.is_empty() && is_worthwhile && in_flight.len() < ENTRIES_IN_FLIGHT {
                in_flight.push(self.decide(std::mem::take(&mut next)));
            }
        }
    }

    /// Answers an entry's submissions, but for those that it returns, which need observations first.
    async fn decide(&self, entry: Entry) -> Vec<(Submission, Decided)> {
        let (mut packed, mut observations, mut position) = (Vec::with_capacity(entry.bytes), Vec::new(), 0);
        for Submission { batches, observation, .. } in &entry.submissions {
            observations.extend(observation.clone().map(|seen| Observation { batch: position, ..seen }));
            batches.iter().for_each(|batch| pack(batch, &mut packed));
            position += batches.len() as u32;
        }
        let command = SequencerCommand { command: Some(commit_command(packed)), unix_ms: unix_ms(), observations };
        let started = Instant::now();
        let decisions = self.propose_to_sequencer(command).await.and_then(decode_reply::<Decisions>);
        let Decisions { verdicts, totals } = match decisions {
            Ok(decisions) => decisions,
            Err(status) => {
                let failure = Outcome::from(Err(status));
                for Submission { batches, reply, .. } in entry.submissions {
                    let _ = reply.send(Decided::alike(failure.clone(), batches.len()));
                }
                return Vec::new();
            }
        };
        self.host.metrics.commit_seconds.observe(started.elapsed().as_secs_f64());

        let totals: HashMap<_, _> = totals.into_iter().map(|returned| (returned.version, returned.totals)).collect();
        let (mut verdicts, mut unanswered) = (verdicts.into_iter().map(Verdict::from_code), Vec::new());
        for submission in entry.submissions {
            let (count, mut unobserved) = (submission.batches.len(), Vec::new());
            let outcome = |(position, verdict): (usize, Verdict)| {
                unobserved.extend((verdict == Verdict::Unobserved).then_some(position));
                let mut outcome = verdict.outcome();
                if let Some(totals) = totals.get(&outcome.version) {
                    outcome.totals = totals.iter().map(|total| i128::from(*total).to_string()).collect();
                }
                outcome
            };
            let outcomes = verdicts.by_ref().take(count).enumerate().map(outcome).collect();
            position -= unobserved.len() as u32;
            let decided = Decided { outcomes, unobserved };
            if decided.unobserved.is_empty() || submission.observation.is_some() {
                let _ = submission.reply.send(decided);
            } else {
                unanswered.push((submission, decided));
            }
        }
        self.host.metrics.batches.inc_by(position.into());
        unanswered
    }

    /// Settles the batches that need observations, and answers their submission. Those that run out of time may still
    /// commit.
    async fn observe(self: Arc<Self>, submission: Submission, mut decided: Decided) {
        let unknown =
            Outcome::from(Err(Status::unavailable("a batch's conditions or totals were not settled in time")));
        decided.unobserved.iter().for_each(|at| decided.outcomes[*at] = unknown.clone());
        let commit = |at: usize| self.commit_observed(&submission.batches[at]).map(move |outcome| (at, outcome));
        let settle = stream::iter(std::mem::take(&mut decided.unobserved))
            .map(commit)
            .buffer_unordered(OBSERVED_AT_ONCE)
            .for_each(|(at, outcome)| {
                decided.outcomes[at] = outcome.unwrap_or_else(|status| Err(status).into());
                std::future::ready(())
            });
        let _ = timeout(PATIENCE, settle).await;
        let _ = submission.reply.send(decided);
    }

    /// Every final outcome comes from the sequencer, since only it knows what became of earlier attempts.
    async fn commit_observed(&self, encoded: &Bytes) -> Result<Outcome, Status> {
        let mut batch = Batch::default();
        batch.read(encoded).ok_or_else(|| Status::internal("the sequencer admitted an unreadable batch"))?;
        loop {
            let turn = self.capacity.observations.wait_for(1).await;
            let found = self.read(batch.keys_to_observe()).await;
            drop(turn);
            let observation = match found {
                Ok(found) => batch.observation(&found),
                Err(status) if Reason::of(&status) == Reason::AnswerTooLarge => {
                    Some(Observation { is_too_large: true, ..Observation::default() })
                }
                Err(status) if Reason::of(&status) == Reason::TooManyReads => {
                    return Err(Reason::Overloaded.status(status.message()));
                }
                Err(status) => return Err(Status::unavailable(status.message())),
            };
            let observation = Some(observation.ok_or_else(|| Status::internal("a shard's answer is unreadable"))?);
            let (reply, decided) = oneshot::channel();
            let again =
                Submission { batches: vec![encoded.clone()], bytes: weight(encoded), observation, _room: None, reply };
            let _ = self.commits.observed.send(again).await;
            let mut decided = decided.await.map_err(|_| stopping())?;
            if decided.unobserved.is_empty() {
                return decided.outcomes.pop().ok_or_else(|| Status::internal("the sequencer gave no verdict"));
            }
        }
    }
}
