//! Reads: learn the version from the sequencer's leader, then ask each shard as of that version.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures::future::try_join_all;
use tallygrid_proto::limits::{KEY_BYTES, READ_KEYS};
use tallygrid_proto::v1::{Counter, ReadRequest, ReadResponse, Reason, Value};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tonic::{Code, Status};

use super::Grid;
use crate::host::{PATIENCE, stopping};
use crate::layout::{GroupId, key_hash, shard_of, shards_in};
use crate::peer::decode_reply;
use crate::shard::check_read_bytes;
use crate::verdict::Verdict;
use crate::wire::{ReadPoint, ShardRead, call::Body};

/// Readers past this many wait to join the queue.
const QUEUED_READERS: usize = 4096;
/// About what a read holds for each key, besides the key's bytes and the value's.
const KEY_OVERHEAD_BYTES: usize = 256;

/// The set of shards that a reader wants, and where to send its read point.
pub type Reader = (u64, oneshot::Sender<Result<Arc<ReadPoint>, Status>>);
pub type Queue = mpsc::Sender<Reader>;

pub fn queue() -> (Queue, mpsc::Receiver<Reader>) {
    mpsc::channel(QUEUED_READERS)
}

impl Grid {
    /// A version that includes every batch answered before this call, with a set of shards on their way to it.
    pub(super) async fn read_point(&self, shards: u64) -> Result<Arc<ReadPoint>, Status> {
        let (reply, point) = oneshot::channel();
        self.read_points.send((shards, reply)).await.map_err(|_| stopping())?;
        point.await.map_err(|_| stopping())?
    }

    /// Readers share a round only if they all arrived before it began: a later one could miss a write that it has seen.
    pub(super) async fn share_read_points(self: Arc<Self>, mut waiting: mpsc::Receiver<Reader>) -> anyhow::Result<()> {
        let mut readers = Vec::new();
        while waiting.recv_many(&mut readers, QUEUED_READERS).await > 0 {
            let shards = readers.iter().fold(0, |all, (shards, _)| all | shards);
            let point =
                self.ask_leader(GroupId::Sequencer, Body::ReadPoint(shards)).await.and_then(decode_reply).map(Arc::new);
            readers.drain(..).for_each(|(_, reply)| drop(reply.send(point.clone())));
        }
        Ok(())
    }

    pub async fn read(&self, request: ReadRequest) -> Result<ReadResponse, Status> {
        if request.values.len() + request.counters.len() > READ_KEYS {
            return Err(Reason::RequestTooLarge.status(format!("a read is over the limit of {READ_KEYS} keys")));
        }
        if !request.values.iter().chain(&request.counters).all(|key| (1..=KEY_BYTES).contains(&key.len())) {
            Verdict::BadKey.result()?;
        }
        let key_bytes = request.values.iter().chain(&request.counters).map(|key| KEY_OVERHEAD_BYTES + 3 * key.len());
        let _slots = (self.capacity.reads.take(1)?, self.capacity.read_bytes.take(key_bytes.sum())?);
        let shard_of = |key: &str| shard_of(key_hash(key.as_bytes()), self.shards.len());
        let mut parts = vec![ReadRequest::default(); self.shards.len()];
        request.values.iter().for_each(|key| parts[shard_of(key)].values.push(key.clone()));
        request.counters.iter().for_each(|key| parts[shard_of(key)].counters.push(key.clone()));
        let shards = parts.iter().rev().fold(0, |set, part| set << 1 | u64::from(*part != ReadRequest::default()));

        let ask = |point: Arc<ReadPoint>| {
            let answered_bytes = Arc::new(AtomicUsize::new(0));
            let asks = shards_in(shards).map(|shard| {
                let read = ShardRead {
                    version: point.version,
                    last_write: point.last_writes[shard],
                    keys: Some(parts[shard].clone()),
                };
                let answered_bytes = answered_bytes.clone();
                async move {
                    let answer = self.ask_any_replica(GroupId::Shard(shard as u32), Body::Read(read)).await?;
                    check_read_bytes(answered_bytes.fetch_add(answer.len(), Relaxed) + answer.len())?;
                    let room = self.capacity.read_bytes.take(answer.len())?;
                    Ok((decode_reply::<ReadResponse>(answer)?, room))
                }
            });
            try_join_all(asks)
        };
        let (point, answers) = self.at_a_read_point(shards, ask).await?;

        let mut rows: Vec<_> = parts.iter().map(|_| Default::default()).collect();
        for (shard, (answer, _room)) in shards_in(shards).zip(answers) {
            rows[shard] = (answer.values.into_iter(), answer.counters.into_iter());
        }
        let value = |key: String| rows[shard_of(&key)].0.next().map(|found| Value { key, ..found });
        let values: Option<Vec<Value>> = request.values.into_iter().map(value).collect();
        let counter = |key: String| rows[shard_of(&key)].1.next().map(|found| Counter { key, ..found });
        let counters: Option<Vec<Counter>> = request.counters.into_iter().map(counter).collect();
        let (values, counters) =
            values.zip(counters).ok_or_else(|| Status::internal("a shard answered for too few keys"))?;
        let response = ReadResponse { version: point.version, values, counters };
        check_read_bytes(prost::Message::encoded_len(&response))?;
        Ok(response)
    }

    /// Runs `ask` at a read point, and at a newer one if a shard cannot answer as of that. It cannot after installing a
    /// snapshot, or if a new leader of the sequencer summed batches across the version.
    pub(super) async fn at_a_read_point<T, F>(
        &self,
        shards: u64,
        ask: impl Fn(Arc<ReadPoint>) -> F,
    ) -> Result<(Arc<ReadPoint>, T), Status>
    where
        F: Future<Output = Result<T, Status>>,
    {
        let started = Instant::now();
        loop {
            let point = self.read_point(shards).await?;
            match ask(point.clone()).await {
                Err(status) if status.code() == Code::OutOfRange && started.elapsed() < PATIENCE => {}
                Err(status) if status.code() == Code::OutOfRange => return Err(Status::unavailable(status.message())),
                answer => return Ok((point, answer?)),
            }
        }
    }
}
