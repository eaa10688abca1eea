//! The answering end of the calls between nodes.

use std::future::ready;
use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use tonic::{Request, Response, Status, Streaming};
use tracing::Instrument;

use super::{CLUSTER_HEADER, FRAME_ITEMS, Failure, LinkFaults, NODE_HEADER};
use crate::founding::Founding;
use crate::grid::{Grid, GridHandle};
use crate::layout::GroupId;
use crate::wire::peer_service_server::PeerService;
use crate::wire::{Answer, Answers, Call, Calls, HelloRequest, HelloResponse, SnapshotPart, Vote, answer};

/// Further calls on a stream wait in the network.
const CALLS_AT_ONCE: usize = 8192;

pub struct Service {
    pub founding: Arc<Founding>,
    pub grid: GridHandle,
    pub faults: LinkFaults,
}

impl Service {
    /// The grid, and the number of the peer that is calling, if it is one.
    async fn admit(&self, headers: &tonic::metadata::MetadataMap) -> Result<(Arc<Grid>, u32), Status> {
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
        let grid = self.grid.get().await?;
        match (header(CLUSTER_HEADER), header(NODE_HEADER)) {
            (Some(cluster), Some(peer)) if cluster == grid.layout.cluster_id() => Ok((grid, peer as u32)),
            _ => Err(Status::permission_denied(format!(
                "the node at {} belongs to another cluster",
                grid.address(grid.number)
            ))),
        }
    }
}

#[tonic::async_trait]
impl PeerService for Service {
    type LinkStream = BoxStream<'static, Result<Answers, Status>>;

    async fn hello(&self, _: Request<HelloRequest>) -> Result<Response<HelloResponse>, Status> {
        Ok(Response::new(self.founding.hello()))
    }

    async fn link(&self, request: Request<Streaming<Calls>>) -> Result<Response<Self::LinkStream>, Status> {
        let (headers, _, frames) = request.into_parts();
        let (grid, peer) = self.admit(&headers).await?;
        let calls = frames.scan((), |(), frame| ready(frame.ok())).flat_map(|frame| stream::iter(frame.calls));
        // Calls are first polled in the order in which they came, which is the order that appends need.
        let answers = calls.map(move |call| answer(grid.clone(), peer, call)).buffer_unordered(CALLS_AT_ONCE);
        let frames = self.faults.apply(peer, answers.ready_chunks(FRAME_ITEMS).map(|answers| Ok(Answers { answers })));
        Ok(Response::new(self.grid.until_stopped(frames)))
    }

    async fn install(&self, request: Request<Streaming<SnapshotPart>>) -> Result<Response<Vote>, Status> {
        let (headers, _, mut parts) = request.into_parts();
        let (grid, _) = self.admit(&headers).await?;
        let cut_off = || Status::unavailable("the snapshot was cut off");
        let mut whole = parts.try_next().await?.ok_or_else(cut_off)?;
        let group = grid.replica_called(GroupId::from_code(whole.group), whole.to)?;
        while !whole.last {
            let part = parts.try_next().await?.ok_or_else(cut_off)?;
            whole.rows.extend(part.rows);
            whole.last = part.last;
        }
        Ok(Response::new(group.install(whole.vote.unwrap_or_default(), whole.rows).await?))
    }
}

async fn answer(grid: Arc<Grid>, peer: u32, call: Call) -> Answer {
    let group = GroupId::from_code(call.group);
    let result = match call.body {
        Some(body) if call.relay_to != 0 => grid.relay(call.relay_to, group, body).await,
        Some(body) => {
            grid.answer(group, call.to, body).instrument(tracing::debug_span!("call", peer, %group, id = call.id)).await
        }
        // A ping, which any answer serves, or a call from a later release.
        None => Err(Status::unimplemented("unknown call").into()),
    };
    let body = match result {
        Ok(reply) => answer::Body::Reply(reply),
        Err(Failure::NotLeader(leader)) => answer::Body::NotLeader(leader.unwrap_or(0)),
        Err(Failure::Failed(status)) => answer::Body::Failure(Err(status).into()),
    };
    Answer { id: call.id, body: Some(body) }
}
