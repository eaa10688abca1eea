//! The answering end of the calls between nodes.

use std::future::ready;
use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use tonic::{Request, Response, Status, Streaming};
use tracing::Instrument;

use super::{CALLEE_HEADER, CLUSTER_HEADER, FRAME_ITEMS, Failure, NODE_HEADER};
use crate::host::{Host, HostHandle};
use crate::identity::StoredIdentity;
use crate::layout::GroupPath;
use crate::wire::peer_service_server::PeerService;
use crate::wire::{
    Answer, Answers, Call, Calls, Catalog, HelloRequest, HelloResponse, JoinRequest, SnapshotPart, Vote, answer,
};
use crate::{NodeConfig, founding};

/// Further calls on a stream wait in the network.
const CALLS_AT_ONCE: usize = 8192;

pub struct Service {
    pub config: Arc<NodeConfig>,
    pub identity: Arc<StoredIdentity>,
    pub host: HostHandle,
}

impl Service {
    /// The host, and the number of the peer that is calling, if it is one and means this node.
    async fn admit(&self, headers: &tonic::metadata::MetadataMap) -> Result<(Arc<Host>, u32), Status> {
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
        let (host, address) = (self.host.get().await?, &self.config.address);
        let Some(peer) = header(NODE_HEADER).filter(|_| header(CLUSTER_HEADER) == Some(host.catalog().cluster)) else {
            return Err(Status::permission_denied(format!("the node at {address} belongs to another cluster")));
        };
        match header(CALLEE_HEADER) == Some(host.number.into()) {
            true => Ok((host, peer as u32)),
            false => Err(Status::unavailable(format!("node {} is at {address} now", host.number))),
        }
    }
}

#[tonic::async_trait]
impl PeerService for Service {
    type LinkStream = BoxStream<'static, Result<Answers, Status>>;

    async fn hello(&self, _: Request<HelloRequest>) -> Result<Response<HelloResponse>, Status> {
        Ok(Response::new(founding::hello(&self.config, &self.identity)))
    }

    async fn join(&self, request: Request<JoinRequest>) -> Result<Response<Catalog>, Status> {
        let (host, JoinRequest { member, replace }) = (self.host.get().await?, request.into_inner());
        let member = member.unwrap_or_default();
        self.config.connector.channel(&member.address).map_err(|error| Status::invalid_argument(error.to_string()))?;
        let catalog =
            host.change_catalog(|catalog| catalog.admit(&member, replace, |node| host.is_heard(node))).await?;
        Ok(Response::new((*catalog).clone()))
    }

    async fn link(&self, request: Request<Streaming<Calls>>) -> Result<Response<Self::LinkStream>, Status> {
        let (headers, _, frames) = request.into_parts();
        let (host, peer) = self.admit(&headers).await?;
        let calls = frames.scan((), |(), frame| ready(frame.ok())).flat_map(|frame| stream::iter(frame.calls));
        // Calls are first polled in the order in which they came, which is the order that appends need.
        let answering = host.clone();
        let answers = calls.map(move |call| answer(answering.clone(), peer, call)).buffer_unordered(CALLS_AT_ONCE);
        let frame = move |answers| Ok(Answers { answers, catalog_version: host.version_in_effect() });
        let frames = self.config.links.apply(peer, answers.ready_chunks(FRAME_ITEMS).map(frame));
        Ok(Response::new(self.host.until_stopped(frames)))
    }

    async fn install(&self, request: Request<Streaming<SnapshotPart>>) -> Result<Response<Vote>, Status> {
        let (headers, _, mut parts) = request.into_parts();
        let (host, _) = self.admit(&headers).await?;
        let cut_off = || Status::unavailable("the snapshot was cut off");
        let mut whole = parts.try_next().await?.ok_or_else(cut_off)?;
        let group = host.replica_called(GroupPath::from_code(whole.group), whole.to)?;
        while !whole.last {
            let part = parts.try_next().await?.ok_or_else(cut_off)?;
            whole.rows.extend(part.rows);
            whole.last = part.last;
        }
        Ok(Response::new(group.install(whole.vote.unwrap_or_default(), whole.rows).await?))
    }
}

async fn answer(host: Arc<Host>, peer: u32, call: Call) -> Answer {
    let group = GroupPath::from_code(call.group);
    let result = match call.body {
        Some(body) if call.relay_to != 0 => host.relay(call.relay_to, group, body).await,
        Some(body) => {
            host.answer(group, call.to, body)
                .instrument(tracing::debug_span!("call", peer, group = %group.id, id = call.id))
                .await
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
