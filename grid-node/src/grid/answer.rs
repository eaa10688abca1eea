//! What a replica does with each call that reads its state, whether it comes from this node or another.

use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use tallygrid_proto::planted::planted;
use tallygrid_proto::v1::{DescribeRequest, DescribeResponse, FetchRequest, FetchResponse, ScanRequest};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tonic::Status;

use super::Grid;
use crate::disk::blocking;
use crate::host::{limited, stopping};
use crate::layout::GroupId;
use crate::partition::{Found, read_checkpointed};
use crate::peer::{Failure, decode_reply};
use crate::raft::Group;
use crate::sequencer::Undelivered;
use crate::shard::Shard;
use crate::wire::{ReadPoint, ScanPoint, call::Body};

/// How long a replica that is behind may take to catch up, before the caller is sent to another.
const CATCH_UP_WAIT: Duration = Duration::from_millis(250);
/// More batches are searched away from the runtime's workers.
const INLINE_SEARCH_BYTES: usize = 512 << 10;

impl Grid {
    pub async fn answer(&self, replica: &Group, body: Body) -> Result<Bytes, Failure> {
        match (body, replica.path.id) {
            (Body::ReadPoint(shards), GroupId::Sequencer) => {
                encoded(limited(0, self.read_point_here(replica, shards)).await)
            }
            (Body::ScanPoint(range), GroupId::Sequencer) => encoded(self.scan_point_here(replica, range).await),
            (Body::Watch(step), GroupId::Sequencer) => encoded(self.watch_here(step).await),
            (Body::Read(read), GroupId::Shard(shard)) => {
                let keys = read.keys.unwrap_or_default();
                encoded(self.when_written(shard, read.last_write, |shard| shard.read(read.version, &keys)).await)
            }
            (Body::Scan(scan), GroupId::Shard(shard)) => {
                let range = scan.range.unwrap_or_default();
                encoded(self.when_written(shard, scan.last_write, |shard| shard.scan(scan.last_write, &range)).await)
            }
            (Body::Fetch(request), GroupId::Partition(_)) => encoded(self.fetch_here(replica, request).await),
            (Body::Describe(request), GroupId::Partition(partition)) => {
                limited(0, replica.confirm()).await?;
                encoded(Ok(self.partitions[partition as usize].lock().describe(&request.stream)))
            }
            (Body::ListStreams(_), GroupId::Partition(partition)) => {
                limited(0, replica.confirm()).await?;
                encoded(Ok(self.partitions[partition as usize].lock().list()))
            }
            (_, group) => Err(Status::invalid_argument(format!("{group} takes no such call")).into()),
        }
    }

    async fn read_point_here(&self, sequencer: &Group, shards: u64) -> Result<ReadPoint, Failure> {
        sequencer.confirm().await?;
        // Under one lock, so that no run that passes this version can be made before the cut is known.
        let head = &self.sequencer.lock().log.head;
        self.demand.cut(shards, head);
        Ok(ReadPoint { version: head.version, last_writes: head.last_writes.clone() })
    }

    async fn scan_point_here(&self, sequencer: &Group, range: ScanRequest) -> Result<ScanPoint, Failure> {
        limited(0, sequencer.confirm()).await?;
        let Some(undelivered) = Undelivered::of(&self.sequencer.lock().log) else { return Ok(ScanPoint::default()) };
        let Some(turn) = self.capacity.searches.try_take(1) else { return Ok(ScanPoint::default()) };
        let is_small = undelivered.bytes <= INLINE_SEARCH_BYTES;
        // It keeps its turn even if the caller goes away.
        let search = move || (undelivered.scan_point(&range).unwrap_or_default(), turn).0;
        Ok(if is_small { search() } else { spawn_blocking(search).await.map_err(|_| stopping())? })
    }

    /// Reads the local replica of a shard once it has applied `last_write`.
    async fn when_written<T>(
        &self,
        shard: u32,
        last_write: u64,
        read: impl Fn(&mut Shard) -> Result<T, Status>,
    ) -> Result<T, Failure> {
        let has_it = |shard: &Shard| shard.version >= last_write || planted("read-before-last-write");
        let read = self.shards[shard as usize].when(|shard| has_it(shard).then(|| read(shard)));
        Ok(timeout(CATCH_UP_WAIT, read).await.map_err(|_| behind())??)
    }

    /// A replica's records are committed ones, so any may serve them. Only "there are none" needs the leader's word.
    async fn fetch_here(&self, replica: &Group, request: FetchRequest) -> Result<FetchResponse, Failure> {
        let FetchRequest { stream, partition, offset, max_bytes, wait_ms } = request;
        let cell = &self.partitions[partition as usize];
        let find =
            || cell.when(|state| Some((state.find(&stream, offset, max_bytes.into())?, state.end_offset(&stream))));
        let (found, end_offset) = match timeout(Duration::from_millis(wait_ms.into()), find()).await {
            Ok(found) => found,
            Err(_) => {
                let describe = Body::Describe(DescribeRequest { stream: stream.clone(), partition });
                let end_offset =
                    decode_reply::<DescribeResponse>(self.ask_leader(replica.path.id, describe).await?)?.end_offset;
                if offset >= end_offset {
                    return Ok(FetchResponse { records: Vec::new(), end_offset });
                }
                timeout(CATCH_UP_WAIT, find()).await.map_err(|_| behind())?
            }
        };
        let records = match found? {
            Found::Records(records) => records,
            Found::InCheckpoint { count } => {
                let checkpoint = replica.checkpoint.clone();
                let read = blocking(move || read_checkpointed(&checkpoint, &stream, offset, count)).await;
                read.map_err(|error| self.host.fail(error))?
            }
        };
        if records.is_empty() {
            return Err(Status::unavailable("the records were trimmed while they were being read").into());
        }
        Ok(FetchResponse { records, end_offset })
    }
}

fn behind() -> Status {
    Status::unavailable("this replica is behind")
}

fn encoded(reply: Result<impl Message, Failure>) -> Result<Bytes, Failure> {
    Ok(reply?.encode_to_vec().into())
}
