//! One group's side of the links to its peers.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, ready};
use futures::stream::{self, BoxStream, FuturesOrdered};
use futures::{FutureExt, Stream, StreamExt};
use openraft::errors::{ErrorSource, RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest, TransferLeaderResponse, VoteRequest,
    VoteResponse,
};
use openraft::type_config::alias::SnapshotOf;
use openraft::{EmptyNode, LogIdOptionExt, RaftNetworkFactory, RaftNetworkV2};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tonic::Status;

use super::pace::Pace;
use super::{Checkpoint, Snapshot, Types, Vote};
use crate::disk::blocking;
use crate::layout::{GroupId, GroupPath, number_of};
use crate::peer::{Lane, Peers, decode_reply};
use crate::wire::{self, Call, Row, SnapshotPart, call::Body};

/// For votes and heartbeats, which are worthless when late.
const CONTROL_TIMEOUT: Duration = Duration::from_millis(500);
/// From one answered append to the next. It covers the follower's fsync and the largest entry's journey.
const APPEND_TIMEOUT: Duration = Duration::from_secs(5);
const APPENDS_IN_FLIGHT: usize = 8;
/// How long the sequencer keeps back a message that only reports a commit, for the next entry to carry it instead.
const COMMIT_NOTICE_DELAY: Duration = Duration::from_millis(2);
/// How often the sequencer feeds a follower that no commit waits for.
const SPARE_FOLLOWER_DELAY: Duration = Duration::from_millis(10);
const SNAPSHOT_PART_BYTES: usize = 1 << 20;
const SNAPSHOT_PARTS_QUEUED: usize = 4;

#[derive(Clone)]
pub struct Network {
    pub group: GroupPath,
    pub peers: Arc<Peers>,
    pub pace: Arc<Pace>,
}

/// The way to one other replica.
#[derive(Clone)]
pub struct Connection {
    network: Network,
    target: u64,
    lane: Lane,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Connection;

    async fn new_client(&mut self, target: u64, _: &EmptyNode) -> Connection {
        Connection { network: self.clone(), target, lane: Lane::Bulk }
    }

    async fn new_heartbeat_client(&mut self, target: u64, _: &EmptyNode) -> Connection {
        Connection { network: self.clone(), target, lane: Lane::Control }
    }
}

type Sent<T> = BoxFuture<'static, Result<T, RPCError<Types>>>;

impl Connection {
    /// Sends at once, so that calls keep their order, and returns the wait for the answer.
    fn send<T: prost::Message + Default + 'static>(&self, lane: Lane, body: Body) -> Sent<T> {
        let answer =
            self.network.peers.call(number_of(self.target), lane, Call::new(self.network.group, self.target, body));
        async {
            answer.await.map_err(Status::from).and_then(decode_reply).map_err(|status| unreachable(&status).into())
        }
        .boxed()
    }

    async fn control<T: prost::Message + Default + 'static>(&self, body: Body) -> Result<T, RPCError<Types>> {
        within(CONTROL_TIMEOUT, self.send(Lane::Control, body)).await
    }
}

async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, RPCError<Types>>>,
) -> Result<T, RPCError<Types>> {
    timeout(limit, call).await.unwrap_or_else(|elapsed| Err(unreachable(&elapsed).into()))
}

fn unreachable(cause: &(impl std::error::Error + 'static)) -> Unreachable<Types> {
    Unreachable::new(cause)
}

/// Appends on their way to one follower.
struct Appends<S> {
    connection: Connection,
    /// `None` once it has ended.
    requests: Option<S>,
    answers: FuturesOrdered<Sent<wire::Appended>>,
}

impl<S: Stream<Item = AppendEntriesRequest<Types>> + Unpin> Appends<S> {
    async fn next_answer(&mut self) -> Option<Result<AppendResult<Types>, RPCError<Types>>> {
        let Self { connection, requests, answers } = self;
        while answers.is_empty() {
            match requests.as_mut()?.next().await {
                Some(request) => answers.push_back(connection.send(connection.lane, Body::Append(request.into()))),
                None => return None,
            }
        }
        let first_answer = async {
            if connection.lane == Lane::Bulk && connection.network.pace.was_abandoned(connection.target) {
                return Err(unreachable(&Status::unavailable("the follower is too far behind")).into());
            }
            loop {
                let has_room = answers.len() < APPENDS_IN_FLIGHT;
                tokio::select! {
                    biased;
                    Some(answer) = answers.next() => return answer,
                    Some(request) = async { Some(requests.as_mut()?.next().await) }, if has_room => match request {
                        Some(request) => answers.push_back(connection.send(connection.lane, Body::Append(request.into()))),
                        None => *requests = None,
                    },
                }
            }
        };
        let limit = if connection.lane == Lane::Control { CONTROL_TIMEOUT } else { APPEND_TIMEOUT };
        let answer = within(limit, first_answer).await.map(AppendResult::<Types>::from);
        match &answer {
            Ok(Ok(matched)) if connection.lane == Lane::Bulk => {
                connection.network.pace.acknowledged(connection.target, matched.next_index())
            }
            Ok(Ok(_)) => {}
            _ => (*requests, *answers) = (None, FuturesOrdered::new()),
        }
        Some(answer)
    }
}

/// Thins out the sequencer's requests to one follower. Other groups get theirs at once: readers wait for their
/// followers, and their entries are few and large anyway.
fn thinned(
    requests: impl Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    pace: Arc<Pace>,
    target: u64,
) -> BoxStream<'static, AppendEntriesRequest<Types>> {
    let next = |(mut requests, pace, may_rest): (stream::Fuse<_>, Arc<Pace>, bool), target| async move {
        if may_rest {
            let _ = timeout(SPARE_FOLLOWER_DELAY, pace.until_needed(target)).await;
        }
        let mut request: AppendEntriesRequest<Types> = requests.next().await?;
        if may_rest && request.entries.is_empty() {
            // A later request says all that this one does.
            request = timeout(COMMIT_NOTICE_DELAY, requests.next()).await.ok().flatten().unwrap_or(request);
        }
        // A follower that is sent full messages is behind already.
        let may_rest = request.entries.iter().map(super::weight).sum::<usize>() < super::log_store::REPLICATED_BYTES
            && (request.entries.len() as u64) < super::group::REPLICATED_ENTRIES;
        Some((request, (requests, pace, may_rest)))
    };
    stream::unfold((requests.fuse(), pace, false), move |state| next(state, target)).boxed()
}

impl RaftNetworkV2<Types> for Connection {
    type SnapshotData = Snapshot;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        within(APPEND_TIMEOUT, self.send::<wire::Appended>(self.lane, Body::Append(request.into())))
            .await
            .map(Into::into)
    }

    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Result<AppendResult<Types>, RPCError<Types>>>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let requests = match (self.network.group.id, self.lane) {
            (GroupId::Sequencer, Lane::Bulk) => thinned(requests, self.network.pace.clone(), self.target),
            _ => requests.boxed(),
        };
        let appends = Appends { connection: self.clone(), requests: Some(requests), answers: FuturesOrdered::new() };
        let answers = stream::unfold(appends, |mut appends| async { Some((appends.next_answer().await?, appends)) });
        ready(Ok(answers.boxed())).boxed()
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.control::<wire::Voted>(Body::Vote(request.into())).await.map(Into::into)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.control::<wire::Voted>(Body::Vote(wire::RequestVote { pre_vote: true, ..request.into() }))
            .await
            .map(Into::into)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let (from, last) = (Some((*request.from_leader()).into()), request.last_log_id().map(|id| (*id).into()));
        self.control::<()>(Body::Transfer(wire::TransferLeader { from, to: *request.to_node_id(), last })).await.map(Ok)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: SnapshotOf<Types, Snapshot>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let Snapshot::Stored(checkpoint) = snapshot.snapshot else {
            return Err(unreachable(&Status::internal("only a stored snapshot can be sent")).into());
        };
        let (group, to) = (self.network.group.code(), self.target);
        let head = SnapshotPart { group, to, vote: Some(vote.into()), ..SnapshotPart::default() };
        let (parts, outgoing) = mpsc::channel(SNAPSHOT_PARTS_QUEUED);
        let (peers, node) = (&self.network.peers, number_of(self.target));
        let send = async {
            let _turn = peers.turn_to_install(node).await;
            futures::future::join(
                blocking(move || read_parts(&checkpoint, head, &parts)),
                peers.install(node, outgoing),
            )
            .await
        };
        let (read, sent) = tokio::select! {
            closed = cancel => return Err(closed.into()),
            results = send => results,
        };
        read.map_err(|error| {
            openraft::StorageError::read_snapshot(None, openraft::impls::BoxedErrorSource::from_error(&error))
        })?;
        Ok(SnapshotResponse::new(sent.map_err(|status| unreachable(&status))?.into()))
    }
}

/// Cuts a checkpoint into parts, for as long as they are taken.
fn read_parts(
    checkpoint: &Checkpoint,
    mut part: SnapshotPart,
    parts: &mpsc::Sender<SnapshotPart>,
) -> std::io::Result<()> {
    let mut bytes = 0;
    checkpoint.scan(&[], |key, value| {
        part.rows.push(Row { key: key.to_vec().into(), value: value.to_vec().into() });
        bytes += key.len() + value.len();
        if bytes < SNAPSHOT_PART_BYTES {
            return Ok(true);
        }
        bytes = 0;
        Ok(parts.blocking_send(std::mem::take(&mut part)).is_ok())
    })?;
    let _ = parts.blocking_send(SnapshotPart { last: true, ..part });
    Ok(())
}
