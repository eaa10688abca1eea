//! One keyspace on one node: the paths by which its requests reach its groups, wherever their replicas are.

mod answer;
mod chores;
mod commit;
mod delivery;
mod read;
mod scan;
mod watch;

use std::sync::Arc;

use bytes::Bytes;
use tallygrid_proto::limits::KEY_BYTES;
use tallygrid_proto::v1::Reason;
use tokio_util::sync::CancellationToken;
use tonic::Status;

pub use chores::unix_ms;
pub use commit::Waited;
pub use watch::WATCH_STEP_TIME;

use crate::Capacity;
use crate::host::Host;
use crate::layout::GroupId;
use crate::partition::Partition;
use crate::raft::{Cell, Machine};
use crate::sequencer::{Limits, Sequencer};
use crate::shard::Shard;
use crate::wire::{Keyspace, call::Body};

pub struct Grid {
    pub host: Arc<Host>,
    pub keyspace: Keyspace,
    /// Ends its tasks, when the keyspace is dropped or the node stops.
    pub dropped: CancellationToken,
    /// A machine for each group. Those without a replica here are empty.
    sequencer: Arc<Cell<Sequencer>>,
    shards: Vec<Arc<Cell<Shard>>>,
    partitions: Vec<Arc<Cell<Partition>>>,
    pub capacity: Arc<Capacity>,
    commits: commit::Queue,
    read_points: read::Queue,
    demand: delivery::Demand,
}

impl Grid {
    pub fn start(host: &Arc<Host>, keyspace: Keyspace, dropped: CancellationToken) -> Arc<Self> {
        let (commits, waiting_commits) = commit::queue();
        let (read_points, waiting_reads) = read::queue();
        let grid = Arc::new(Self {
            host: host.clone(),
            dropped,
            sequencer: Cell::new(Sequencer::new(keyspace.shards as usize, Limits::default())),
            shards: (0..keyspace.shards).map(|_| Cell::new(Shard::default())).collect(),
            partitions: (0..keyspace.partitions).map(|_| Cell::new(Partition::default())).collect(),
            capacity: host.config.capacity.clone(),
            commits,
            read_points,
            demand: delivery::Demand::new(keyspace.shards as usize),
            keyspace,
        });
        host.spawn(&grid.dropped, grid.clone().pack_commits(waiting_commits));
        host.spawn(&grid.dropped, grid.clone().share_read_points(waiting_reads));
        host.spawn(&grid.dropped, grid.clone().keep_keys());
        grid
    }

    /// The machine that a replica of one of its groups runs.
    pub fn cell(&self, group: GroupId) -> Option<Arc<Cell<dyn Machine>>> {
        match group {
            GroupId::Sequencer => Some(self.sequencer.clone()),
            GroupId::Shard(index) => Some(self.shards.get(index as usize)?.clone()),
            GroupId::Partition(index) => Some(self.partitions.get(index as usize)?.clone()),
            GroupId::Catalog => None,
        }
    }

    pub fn ask_leader(&self, group: GroupId, body: Body) -> impl Future<Output = Result<Bytes, Status>> {
        self.host.ask_leader(group.within(self.keyspace.number), body)
    }

    pub fn ask_any_replica(&self, group: GroupId, body: Body) -> impl Future<Output = Result<Bytes, Status>> {
        self.host.ask_any_replica(group.within(self.keyspace.number), body)
    }

    /// The address of the sequencer's leader, as far as this node knows.
    pub fn leader_address(&self) -> String {
        let leader = self.host.likely_leader(GroupId::Sequencer.within(self.keyspace.number));
        leader.and_then(|node| Some(self.host.catalog().member(node)?.address.clone())).unwrap_or_default()
    }

    /// Starts a new period for the versions that scans keep.
    pub fn age_scans(&self) {
        self.shards.iter().for_each(|shard| shard.lock().age_pins());
    }
}

/// For the prefix, start and end of a scan or a watch. A bound may be a key with a character added.
fn check_bounds(bounds: &[&str]) -> Result<(), Status> {
    const BOUND_BYTES: usize = KEY_BYTES + char::MAX.len_utf8();
    match bounds.iter().all(|bound| bound.len() <= BOUND_BYTES) {
        true => Ok(()),
        false => Err(Reason::BadKey.status(format!("a prefix or a bound is over the limit of {BOUND_BYTES} bytes"))),
    }
}
