//! Merges the commits of all callers onto one pipelined stream, and sends them again, unchanged, when it breaks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tallygrid_proto::EncodedBatches;
use tallygrid_proto::limits::BATCH_BYTES;
use tallygrid_proto::transport::{is_transient, transfer_time};
use tallygrid_proto::v1::{CommitStreamResponse, OpenSessionRequest, Reason};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

use crate::nodes::{ATTEMPT_TIMEOUT, Nodes, Retry, grid, no_answer};
use crate::read::total;
use crate::{Batch, Client, Error};

/// Callers past this many wait their turn.
const QUEUED_BATCHES: usize = 4096;
/// A message closes once it has either of these.
const FULL_MESSAGE_BATCHES: usize = 1024;
const FULL_MESSAGE_BYTES: usize = 512 << 10;
/// With `FULL_MESSAGE_BATCHES`, this keeps unanswered ids far inside the window that the grid remembers.
const MESSAGES_IN_FLIGHT: usize = 8;
/// Less than this waits for the message in flight, as it would have to at the node.
const WORTHWHILE_BYTES: usize = 128 << 10;
/// A node that is paused or cut off says nothing, while a healthy one answers sooner than this, if only to say that it
/// has no leader.
const SILENCE: Duration = Duration::from_secs(3);
/// The most that a request id adds to a batch.
const ID_BYTES: usize = 22;

/// A batch's version, and any totals that it returned.
type Committed = (u64, Vec<String>);
type Reply = oneshot::Sender<Result<Committed, Error>>;

impl Client {
    /// As [`Client::commit`], and also returns the totals of `counters` as they stand just after the batch.
    ///
    /// They are `None` if the batch had to be sent again so late that the grid has forgotten them. It was applied,
    /// once.
    pub async fn commit_returning<K: AsRef<str>>(
        &self,
        mut batch: Batch,
        counters: &[K],
    ) -> Result<(u64, Option<Vec<i128>>), Error> {
        counters.iter().for_each(|key| _ = batch.return_counter(key.as_ref()));
        let (version, totals) = self.committer.commit(batch).await?;
        let totals: Option<Vec<i128>> = totals.iter().map(|text| total(text).ok()).collect();
        Ok((version, totals.filter(|totals| totals.len() == counters.len())))
    }
}

#[derive(Clone)]
pub struct Committer {
    queue: mpsc::Sender<(Batch, Reply)>,
}

impl Committer {
    pub fn spawn(nodes: Arc<Nodes>) -> Self {
        let (queue, waiting) = mpsc::channel(QUEUED_BATCHES);
        let pipeline = Pipeline {
            nodes,
            waiting,
            next: Vec::new(),
            next_bytes: 0,
            session: None,
            last_sequence: 0,
            call: None,
            unsent: VecDeque::new(),
            in_flight: VecDeque::new(),
            last_heard: Instant::now(),
            retry: Retry::new(),
            advised_pause: None,
            leader: None,
        };
        tokio::spawn(pipeline.run());
        Self { queue }
    }

    pub async fn commit(&self, batch: Batch) -> Result<Committed, Error> {
        if batch.encoded_len() + ID_BYTES > BATCH_BYTES {
            let message = format!("a batch of {} bytes is over the limit of {BATCH_BYTES}", batch.encoded_len());
            return Err(Reason::RequestTooLarge.status(message).into());
        }
        let stopped = || Error::Unknown("the client's runtime has stopped".into());
        let (reply, outcome) = oneshot::channel();
        self.queue.send((batch, reply)).await.map_err(|_| stopped())?;
        outcome.await.map_err(|_| stopped())?
    }
}

/// Batches that have their ids, and travel together.
struct Message {
    session: u64,
    first_sent: Instant,
    /// It has been on a stream, so it may have been applied.
    has_left: bool,
    batches: Vec<Bytes>,
    replies: Vec<Reply>,
}

struct Call {
    node: usize,
    requests: mpsc::Sender<EncodedBatches>,
    responses: Streaming<CommitStreamResponse>,
}

struct Pipeline {
    nodes: Arc<Nodes>,
    waiting: mpsc::Receiver<(Batch, Reply)>,
    /// Taken from `waiting` for the next message.
    next: Vec<(Batch, Reply)>,
    next_bytes: usize,
    session: Option<u64>,
    last_sequence: u64,
    call: Option<Call>,
    /// No new batch gets an id while these wait, so none of them can fall out of the session's window.
    unsent: VecDeque<Message>,
    in_flight: VecDeque<Message>,
    last_heard: Instant,
    retry: Retry,
    /// How long the node said to wait before sending `unsent`.
    advised_pause: Option<Duration>,
    /// A better node to send to, once nothing is in flight.
    leader: Option<usize>,
}

impl Pipeline {
    async fn run(mut self) {
        let silence = sleep_until(Instant::now());
        tokio::pin!(silence);
        loop {
            if self.in_flight.is_empty() {
                if let Some(leader) = self.leader.take() {
                    self.nodes.prefer(leader);
                    self.call = None;
                }
                if !self.unsent.is_empty() {
                    self.retry.pause(self.advised_pause.take()).await;
                    self.send_unsent().await;
                    continue;
                }
            }
            let has_room = self.unsent.is_empty() && self.leader.is_none() && self.in_flight.len() < MESSAGES_IN_FLIGHT;
            let is_worthwhile = self.in_flight.is_empty() || self.next_bytes >= WORTHWHILE_BYTES || self.is_next_full();
            if has_room && is_worthwhile && !self.next.is_empty() {
                self.send_next().await;
                continue;
            }
            let is_next_full = self.is_next_full();
            tokio::select! {
                biased;
                Some(response) = next_response(&mut self.call) => {
                    let answered = response.as_ref().map_or(0, |response| response.outcomes.len());
                    match response.and_then(|response| self.deliver(response)) {
                        Ok(()) => self.gather(answered).await,
                        Err(status) => self.fail_over(&status),
                    }
                }
                first = self.waiting.recv(), if !is_next_full => match first {
                    Some(first) => _ = self.take(Some(first)),
                    None => return,
                },
                () = &mut silence, if !self.in_flight.is_empty() => {
                    let bytes = self.in_flight[0].batches.iter().map(Bytes::len).sum();
                    let deadline = self.last_heard + SILENCE + transfer_time(bytes);
                    if Instant::now() >= deadline {
                        self.fail_over(&no_answer());
                    }
                    silence.as_mut().reset(deadline);
                }
            }
        }
    }

    fn is_next_full(&self) -> bool {
        self.next_bytes >= FULL_MESSAGE_BYTES || self.next.len() >= FULL_MESSAGE_BATCHES
    }

    /// Adds waiting batches to the next message, and says whether there were any.
    fn take(&mut self, mut first: Option<(Batch, Reply)>) -> bool {
        let before = self.next.len();
        while let Some(commit) =
            first.take().or_else(|| (!self.is_next_full()).then(|| self.waiting.try_recv().ok())?)
        {
            self.next_bytes += commit.0.encoded_len();
            self.next.push(commit);
        }
        self.next.len() > before
    }

    /// Lets the callers that were just answered come back with their next batches. Without this, callers fall into two
    /// groups that take turns, and each waits out the other's round as well as its own.
    async fn gather(&mut self, answered: usize) {
        let everyone = self.next.len() + answered;
        while self.in_flight.is_empty() && everyone > 1 && self.next.len() < everyone {
            tokio::task::yield_now().await;
            if !self.take(None) {
                break;
            }
        }
    }

    /// Gives ids to the next message's batches, and sends it.
    async fn send_next(&mut self) {
        let commits = std::mem::take(&mut self.next);
        self.next_bytes = 0;
        let session = match self.session().await {
            Ok(session) => session,
            Err(error) => {
                let waiting = commits.into_iter().chain(std::iter::from_fn(|| self.waiting.try_recv().ok()));
                return waiting.for_each(|(_, reply)| drop(reply.send(Err(error.clone()))));
            }
        };
        let (batches, replies) = commits
            .into_iter()
            .map(|(batch, reply)| {
                self.last_sequence += 1;
                (Bytes::from(batch.into_request(session, self.last_sequence)), reply)
            })
            .unzip();
        self.unsent.push_back(Message { session, first_sent: Instant::now(), has_left: false, batches, replies });
        self.send_unsent().await;
    }

    async fn session(&mut self) -> Result<u64, Error> {
        if let Some(session) = self.session {
            return Ok(session);
        }
        let open = |channel| async { grid(channel).open_session(OpenSessionRequest {}).await };
        let session = self.nodes.call(ATTEMPT_TIMEOUT, open).await?.session;
        self.last_sequence = 0;
        Ok(*self.session.insert(session))
    }

    async fn send_unsent(&mut self) {
        let call = match &mut self.call {
            Some(call) => call,
            None => match open_call(&self.nodes).await {
                Ok(call) => self.call.insert(call),
                Err(status) => return self.fail_over(&status),
            },
        };
        if self.in_flight.is_empty() {
            self.last_heard = Instant::now();
        }
        for message in self.unsent.drain(..) {
            // The channel has room for all that may be in flight, and a closed one shows as the end of the responses.
            let _ = call.requests.try_send(EncodedBatches { batches: message.batches.clone() });
            self.in_flight.push_back(Message { has_left: true, ..message });
        }
    }

    /// Hands each caller its outcome, and keeps the batches that must be sent again.
    fn deliver(&mut self, response: CommitStreamResponse) -> Result<(), Status> {
        let matching = self.in_flight.pop_front_if(|message| message.batches.len() == response.outcomes.len());
        let message = matching.ok_or_else(|| Status::internal("the response matches no request"))?;
        self.last_heard = Instant::now();
        let mut again = Message { batches: Vec::new(), replies: Vec::new(), ..message };
        let mut cause = None;
        for ((batch, reply), outcome) in message.batches.into_iter().zip(message.replies).zip(response.outcomes) {
            if outcome.code == Code::Ok as i32 {
                let _ = reply.send(Ok((outcome.version, outcome.totals)));
                continue;
            }
            let status = Status::from(outcome);
            if is_transient(&status) {
                again.batches.push(batch);
                again.replies.push(reply);
                cause = Some(status);
            } else if status.code() == Code::FailedPrecondition {
                self.session.take_if(|session| *session == again.session);
                let _ = reply.send(Err(Error::Unknown(status.message().into())));
            } else {
                let _ = reply.send(Err(status.into()));
            }
        }
        match cause {
            Some(status) => {
                self.send_again(again, &status);
                // A node that cannot reach a leader may be cut off, while a full grid is as full on any node.
                if status.code() != Code::ResourceExhausted {
                    return Err(status);
                }
            }
            None => self.retry = Retry::new(),
        }
        let node = self.call.as_ref().map(|call| call.node);
        self.leader =
            self.nodes.position(&response.leader).filter(|leader| Some(*leader) != node && self.nodes.trusts(*leader));
        Ok(())
    }

    fn fail_over(&mut self, status: &Status) {
        tracing::debug!(%status, "the commit stream broke");
        if let Some(call) = self.call.take().filter(|_| status.code() != Code::ResourceExhausted) {
            self.nodes.failed(call.node);
        }
        self.leader = None;
        let unanswered: Vec<Message> = self.unsent.drain(..).chain(self.in_flight.drain(..)).collect();
        unanswered.into_iter().for_each(|message| self.send_again(message, status));
    }

    fn send_again(&mut self, message: Message, cause: &Status) {
        if is_transient(cause) && message.first_sent.elapsed() < self.nodes.patience {
            self.advised_pause = Reason::of(cause).retry_after();
            return self.unsent.push_back(message);
        }
        let error = if message.has_left { Error::Unknown(cause.message().into()) } else { cause.clone().into() };
        message.replies.into_iter().for_each(|reply| drop(reply.send(Err(error.clone()))));
    }
}

async fn open_call(nodes: &Nodes) -> Result<Call, Status> {
    let (node, channel) = nodes.current();
    let (requests, outgoing) = mpsc::channel(MESSAGES_IN_FLIGHT);
    let opened = timeout(SILENCE, grid(channel).commit_stream(ReceiverStream::new(outgoing))).await;
    let responses = opened.unwrap_or_else(|_| Err(no_answer())).inspect_err(|_| nodes.failed(node))?.into_inner();
    Ok(Call { node, requests, responses })
}

async fn next_response(call: &mut Option<Call>) -> Option<Result<CommitStreamResponse, Status>> {
    let response = call.as_mut()?.responses.message().await;
    Some(response.and_then(|response| response.ok_or_else(|| Status::unavailable("the node ended the stream"))))
}
