//! The calling end of one stream to a peer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::HashMap;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::{Caller, FRAME_ITEMS, Failure, client};
use crate::wire::{Answer, Call, Calls, answer};

/// Further calls fail at once, as if the peer were down.
const QUEUED_CALLS: usize = 4096;
/// Several pings long.
const SILENCE: Duration = Duration::from_millis(600);
const RECONNECT_PAUSE: Duration = Duration::from_millis(50);

/// Where a peer may be.
pub struct Addresses {
    /// In the catalog.
    pub recorded: String,
    /// Where it answered a greeting.
    pub found: Option<String>,
}

#[derive(Default)]
pub struct Link {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Set while the stream is open.
    outgoing: Option<mpsc::Sender<Call>>,
    /// Where it was last open.
    address: String,
    last_id: u64,
    last_answer: Option<Instant>,
    /// When the present run of answers, with no silence in it, began.
    heard_since: Option<Instant>,
    catalog_version: u64,
    waiting: HashMap<u64, oneshot::Sender<Answer>>,
}

impl State {
    fn is_heard(&self) -> bool {
        self.last_answer.is_some_and(|answered| answered.elapsed() < SILENCE)
    }
}

/// Forgets a call whose caller has given up.
struct Waiting(Arc<Link>, u64);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.state.lock().waiting.remove(&self.1);
    }
}

impl Link {
    pub fn is_open(&self) -> bool {
        self.state.lock().outgoing.is_some()
    }

    /// Whether it is open and has answered lately.
    pub fn is_heard(&self) -> bool {
        self.state.lock().is_heard()
    }

    pub fn address(&self) -> String {
        self.state.lock().address.clone()
    }

    pub fn heard_for(&self) -> Duration {
        let state = self.state.lock();
        state.heard_since.filter(|_| state.is_heard()).map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// The version that the peer last said it had in effect.
    pub fn catalog_version(&self) -> u64 {
        self.state.lock().catalog_version
    }

    pub fn call(self: &Arc<Self>, call: Call) -> impl Future<Output = Result<Bytes, Failure>> + use<> {
        let (reply, answer) = oneshot::channel();
        let mut state = self.state.lock();
        state.last_id += 1;
        let id = state.last_id;
        if state.outgoing.as_ref().is_some_and(|outgoing| outgoing.try_send(Call { id, ..call }).is_ok()) {
            state.waiting.insert(id, reply);
        }
        drop(state);
        let waiting = Waiting(self.clone(), id);
        async move {
            let _waiting = waiting;
            match answer.await.ok().and_then(|answer| answer.body) {
                Some(answer::Body::Reply(reply)) => Ok(reply),
                Some(answer::Body::NotLeader(leader)) => Err(Failure::NotLeader((leader != 0).then_some(leader))),
                Some(answer::Body::Failure(failure)) => Err(Status::from(failure).into()),
                None => Err(Status::unavailable("a node that is needed cannot be reached").into()),
            }
        }
    }

    pub async fn keep_open(self: Arc<Self>, addresses: Arc<Mutex<Addresses>>, caller: Caller, peer: u32) {
        let mut last_refusal = String::new();
        for tries_found in [false, true].into_iter().cycle() {
            let address = {
                let Addresses { recorded, found } = &*addresses.lock();
                found.as_ref().filter(|_| tries_found).unwrap_or(recorded).clone()
            };
            if let Err(status) = self.open(address, &caller, peer).await {
                tracing::debug!(peer, cause = status.message(), "link closed");
                if status.code() == tonic::Code::PermissionDenied && last_refusal != status.message() {
                    last_refusal = status.message().into();
                    tracing::error!(peer, "{last_refusal}");
                }
            }
            self.close();
            tokio::time::sleep(RECONNECT_PAUSE).await;
        }
    }

    /// Fails the calls that are waiting.
    pub fn close(&self) {
        let mut state = self.state.lock();
        (state.outgoing, state.last_answer) = (None, None);
        state.waiting.clear();
    }

    /// Opens the stream and hands out its answers until it ends.
    async fn open(&self, address: String, caller: &Caller, peer: u32) -> Result<(), Status> {
        // A new connection each time, since a name that stands for several nodes may have led to the wrong one.
        let mut client = client(&caller.connector, &address).map_err(|error| Status::unavailable(error.to_string()))?;
        let (outgoing, calls) = mpsc::channel(QUEUED_CALLS);
        let frames = caller
            .faults
            .apply(peer, ReceiverStream::new(calls).ready_chunks(FRAME_ITEMS).map(|calls| Calls { calls }));
        let opening = client.link(caller.request(peer, frames)).boxed();
        let mut frames = opening.await?.into_inner();
        let _ = outgoing.try_send(Call::default()); // a ping, so that the peer is heard at once
        {
            let mut state = self.state.lock();
            (state.outgoing, state.address) = (Some(outgoing), address);
        }
        while let Some(frame) = frames.message().await? {
            let mut state = self.state.lock();
            let now = Some(Instant::now());
            state.heard_since = state.heard_since.filter(|_| state.is_heard()).or(now);
            (state.last_answer, state.catalog_version) = (now, frame.catalog_version);
            for answer in frame.answers {
                if let Some(reply) = state.waiting.remove(&answer.id) {
                    let _ = reply.send(answer);
                }
            }
        }
        Ok(())
    }
}
