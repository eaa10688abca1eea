//! Calls between nodes. All groups share two long-lived gRPC streams to each peer.

mod faults;
mod link;
mod service;

use std::sync::Arc;

use bytes::Bytes;
use tallygrid_proto::limits::MESSAGE_BYTES;
use tallygrid_proto::transport::{Channel, Connector};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Status};

pub use faults::{LinkFault, LinkFaults};
pub use service::Service;

use crate::layout::GroupId;
use crate::wire::peer_service_client::PeerServiceClient;
use crate::wire::{Call, SnapshotPart, Vote, call::Body};
use link::Link;

/// The request headers that say who is calling.
const CLUSTER_HEADER: &str = "tallygrid-cluster";
const NODE_HEADER: &str = "tallygrid-node";
/// How many calls or answers travel in one message.
const FRAME_ITEMS: usize = 32;
/// A message is as large as the calls that happen to be waiting, each of which has a limit of its own.
pub const FRAME_BYTES: usize = FRAME_ITEMS * MESSAGE_BYTES;

/// Which of the two streams to use. Each has its own connection, so that a heartbeat never waits behind entries.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    Control,
    Bulk,
}

impl Call {
    /// `to` is the id of the replica meant, or 0 for whichever is there.
    pub fn new(group: GroupId, to: u64, body: Body) -> Self {
        Self { id: 0, group: group.code(), to, relay_to: 0, body: Some(body) }
    }
}

/// Why a call to a replica has no reply.
#[derive(Debug)]
pub enum Failure {
    /// With the number of the node to ask instead, if that is known.
    NotLeader(Option<u32>),
    Failed(Status),
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self::Failed(status)
    }
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::NotLeader(_) => Self::unavailable("no leader has a quorum"),
            Failure::Failed(status) => status,
        }
    }
}

pub fn decode_reply<T: prost::Message + Default>(reply: Bytes) -> Result<T, Status> {
    T::decode(reply).map_err(|error| Status::internal(format!("a replica's reply is unreadable: {error}")))
}

/// This node as it presents itself to the others.
#[derive(Clone)]
pub struct Caller {
    pub cluster: u64,
    pub number: u32,
    pub faults: LinkFaults,
}

impl Caller {
    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert(CLUSTER_HEADER, self.cluster.into());
        request.metadata_mut().insert(NODE_HEADER, self.number.into());
        request
    }
}

/// The links to every other node.
pub struct Peers {
    caller: Caller,
    connector: Connector,
    addresses: Vec<String>,
    /// By node number less one, then by lane.
    links: Vec<[Arc<Link>; 2]>,
}

impl Peers {
    pub fn new(caller: Caller, connector: Connector, addresses: &[String]) -> Self {
        let links = addresses.iter().map(|_| Default::default()).collect();
        Self { caller, connector, addresses: addresses.into(), links }
    }

    /// Keeps the links open.
    pub async fn run(&self) -> anyhow::Result<()> {
        let mut links = tokio::task::JoinSet::new();
        for (number, lanes) in (1..).zip(&self.links).filter(|(number, _)| *number != self.caller.number) {
            for link in lanes {
                links.spawn(link.clone().keep_open(self.client(number)?, self.caller.clone(), number));
            }
        }
        links.join_next().await.transpose()?;
        std::future::pending().await
    }

    pub fn is_linked(&self, node: u32) -> bool {
        self.links[node as usize - 1][Lane::Control as usize].is_open()
    }

    pub fn is_heard(&self, node: u32) -> bool {
        self.links[node as usize - 1][Lane::Control as usize].is_heard()
    }

    /// Gives every peer something to answer, for `is_heard`.
    pub fn ping(&self) {
        self.links.iter().for_each(|lanes| drop(lanes[Lane::Control as usize].call(Call::default())));
    }

    /// Sends a call at once, and returns the wait for its answer. The caller limits that wait.
    pub fn call(&self, node: u32, lane: Lane, call: Call) -> impl Future<Output = Result<Bytes, Failure>> + use<> {
        self.links[node as usize - 1][lane as usize].call(call)
    }

    /// As `call`, and by way of a third node if the link is silent. Raft keeps a leader that one follower cannot
    /// reach, so without this, one broken link would keep that follower from the leader for as long as it lasted.
    pub fn call_by_any_way(
        &self,
        node: u32,
        lane: Lane,
        call: Call,
    ) -> impl Future<Output = Result<Bytes, Failure>> + use<> {
        let others = || (1..=self.links.len() as u32).filter(|other| self.is_heard(*other)).collect::<Vec<_>>();
        match (!self.is_heard(node)).then(|| fastrand::choice(others())).flatten() {
            Some(relay) => self.call(relay, lane, Call { relay_to: node, ..call }),
            None => self.call(node, lane, call),
        }
    }

    /// Sends a snapshot on a connection of its own, whose keepalive notices a peer that has gone.
    pub async fn install(&self, node: u32, parts: mpsc::Receiver<SnapshotPart>) -> Result<Vote, Status> {
        let parts = self.caller.faults.until_blocked(node, ReceiverStream::new(parts));
        let mut client = self.client(node).map_err(|error| Status::unavailable(error.to_string()))?;
        Ok(client.install(self.caller.request(parts)).await?.into_inner())
    }

    fn client(&self, node: u32) -> anyhow::Result<PeerServiceClient<Channel>> {
        client(&self.connector, &self.addresses[node as usize - 1])
    }
}

pub fn client(connector: &Connector, address: &str) -> anyhow::Result<PeerServiceClient<Channel>> {
    Ok(PeerServiceClient::new(connector.channel(address)?).max_decoding_message_size(FRAME_BYTES))
}
