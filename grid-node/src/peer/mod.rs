//! Calls between nodes. All groups share two long-lived gRPC streams to each peer.

mod faults;
mod link;
mod service;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use tallygrid_proto::limits::MESSAGE_BYTES;
use tallygrid_proto::transport::{Channel, Connector};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Status};

pub use faults::{LinkFault, LinkFaults};
pub use service::Service;

use crate::layout::GroupPath;
use crate::wire::peer_service_client::PeerServiceClient;
use crate::wire::{Call, Member, SnapshotPart, Vote, call::Body};
use link::{Addresses, Link};

/// The request headers that say who is calling whom.
const CLUSTER_HEADER: &str = "tallygrid-cluster";
const NODE_HEADER: &str = "tallygrid-node";
const CALLEE_HEADER: &str = "tallygrid-callee";
/// How many snapshots are on their way to one peer, which holds each in memory until it has it all.
const INSTALLS_AT_ONCE: usize = 2;
/// A gap between pings that means that this node has stood still, and the time that it then needs to catch up.
const STALL: Duration = Duration::from_millis(300);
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
    pub fn new(group: GroupPath, to: u64, body: Body) -> Self {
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
    pub connector: Connector,
}

impl Caller {
    fn request<T>(&self, callee: u32, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert(CLUSTER_HEADER, self.cluster.into());
        request.metadata_mut().insert(NODE_HEADER, self.number.into());
        request.metadata_mut().insert(CALLEE_HEADER, callee.into());
        request
    }
}

/// The links to every other node.
pub struct Peers {
    caller: Caller,
    by_number: RwLock<BTreeMap<u32, Peer>>,
    /// Stands for the links to a node that is not a member.
    closed: Arc<Link>,
    pings: Mutex<Pings>,
}

struct Pings {
    last: Instant,
    /// When they last went on after a stall.
    resumed: Option<Instant>,
}

struct Peer {
    addresses: Arc<Mutex<Addresses>>,
    /// By lane.
    links: [Arc<Link>; 2],
    installs: Arc<Semaphore>,
    _keeping_open: [AbortOnDropHandle<()>; 2],
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.links.iter().for_each(|link| link.close());
    }
}

impl Peers {
    pub fn new(caller: Caller) -> Self {
        Self {
            caller,
            by_number: RwLock::default(),
            closed: Arc::default(),
            pings: Mutex::new(Pings { last: Instant::now(), resumed: None }),
        }
    }

    /// Keeps links open to these nodes, and to no others.
    pub fn set_members(&self, members: &[Member]) {
        let mut peers = self.by_number.write();
        peers.retain(|number, _| members.iter().any(|member| member.number == *number));
        for Member { number, address, .. } in members.iter().filter(|member| member.number != self.caller.number) {
            let peer = peers.entry(*number).or_insert_with(|| self.link_to(*number, address));
            peer.addresses.lock().recorded.clone_from(address);
        }
    }

    pub fn found_at(&self, node: u32, address: &str) {
        self.by_number.read().get(&node).inspect(|peer| peer.addresses.lock().found = Some(address.into()));
    }

    fn link_to(&self, node: u32, address: &str) -> Peer {
        let addresses = Arc::new(Mutex::new(Addresses { recorded: address.into(), found: None }));
        let links: [Arc<Link>; 2] = Default::default();
        let keep_open = |link: Arc<Link>| tokio::spawn(link.keep_open(addresses.clone(), self.caller.clone(), node));
        let _keeping_open = links.clone().map(keep_open).map(AbortOnDropHandle::new);
        Peer { addresses, links, installs: Arc::new(Semaphore::new(INSTALLS_AT_ONCE)), _keeping_open }
    }

    fn link(&self, node: u32, lane: Lane) -> Arc<Link> {
        self.by_number.read().get(&node).map_or(&self.closed, |peer| &peer.links[lane as usize]).clone()
    }

    pub fn is_linked(&self, node: u32) -> bool {
        self.link(node, Lane::Control).is_open()
    }

    pub fn is_heard(&self, node: u32) -> bool {
        self.link(node, Lane::Control).is_heard()
    }

    /// How long a node has been answering without a break.
    pub fn heard_for(&self, node: u32) -> Duration {
        self.link(node, Lane::Control).heard_for()
    }

    /// The version of the catalog that a node was last known to have in effect, or 0.
    pub fn version_in_effect_on(&self, node: u32) -> u64 {
        self.link(node, Lane::Control).catalog_version()
    }

    /// Gives every peer something to answer, for `is_heard`.
    pub fn ping(&self) {
        let (mut pings, now) = (self.pings.lock(), Instant::now());
        let gap = now - std::mem::replace(&mut pings.last, now);
        if gap > STALL {
            tracing::debug!(milliseconds = gap.as_millis(), "this node has stood still");
            pings.resumed = Some(now);
        }
        self.by_number.read().values().for_each(|peer| drop(peer.links[Lane::Control as usize].call(Call::default())));
    }

    /// Whether this node has just stood still, so that its peers only seem silent.
    pub fn has_stalled(&self) -> bool {
        let pings = self.pings.lock();
        pings.last.elapsed() > STALL || pings.resumed.is_some_and(|resumed| resumed.elapsed() < STALL)
    }

    /// Sends a call at once, and returns the wait for its answer. The caller limits that wait.
    pub fn call(&self, node: u32, lane: Lane, call: Call) -> impl Future<Output = Result<Bytes, Failure>> + use<> {
        self.link(node, lane).call(call)
    }

    /// As `call`, and by way of a third node if the link is silent. Raft keeps a leader that one follower cannot
    /// reach, so without this, one broken link would keep that follower from the leader for as long as it lasted.
    pub fn call_by_any_way(
        &self,
        node: u32,
        lane: Lane,
        call: Call,
    ) -> impl Future<Output = Result<Bytes, Failure>> + use<> {
        let others = || {
            let peers = self.by_number.read();
            let heard = peers.iter().filter(|(_, peer)| peer.links[Lane::Control as usize].is_heard());
            heard.map(|(number, _)| *number).collect::<Vec<_>>()
        };
        match (!self.is_heard(node)).then(|| fastrand::choice(others())).flatten() {
            Some(relay) => self.call(relay, lane, Call { relay_to: node, ..call }),
            None => self.call(node, lane, call),
        }
    }

    /// Waits until a node can be sent one more snapshot.
    pub async fn turn_to_install(&self, node: u32) -> Option<OwnedSemaphorePermit> {
        let installs = self.by_number.read().get(&node)?.installs.clone();
        installs.acquire_owned().await.ok()
    }

    /// Sends a snapshot on a connection of its own, whose keepalive notices a peer that has gone.
    pub async fn install(&self, node: u32, parts: mpsc::Receiver<SnapshotPart>) -> Result<Vote, Status> {
        let parts = self.caller.faults.until_blocked(node, ReceiverStream::new(parts));
        let client = client(&self.caller.connector, &self.link(node, Lane::Bulk).address());
        let mut client = client.map_err(|_| Status::unavailable(format!("node {node} has not been reached")))?;
        Ok(client.install(self.caller.request(node, parts)).await?.into_inner())
    }
}

pub fn client(connector: &Connector, address: &str) -> anyhow::Result<PeerServiceClient<Channel>> {
    Ok(PeerServiceClient::new(connector.channel(address)?).max_decoding_message_size(FRAME_BYTES))
}
