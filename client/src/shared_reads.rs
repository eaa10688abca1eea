//! Lets small reads that are made at the same moment share a call, which costs far more than their keys do.
//!
//! A call goes out only after all of its reads were made, so its version has every batch that any of them must see. No
//! read waits for another's answer, and one whose shared call fails or is slow is made again alone, so that nobody is
//! refused for another's key.

use std::sync::Arc;
use std::time::Duration;

use tallygrid_proto::v1::{ReadRequest, ReadResponse};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use crate::nodes::{Nodes, grid};

/// A read of more keys goes alone.
const SHARED_READ_KEYS: usize = 64;
const READS_PER_CALL: usize = 32;
/// Further reads wait to join the queue.
const QUEUED_READS: usize = 1024;
const SHARED_CALL_TIMEOUT: Duration = Duration::from_millis(500);

type Queued = (ReadRequest, oneshot::Sender<ReadResponse>);

pub struct SharedReads {
    queue: mpsc::Sender<Queued>,
    /// Each read that is under way holds a reference.
    under_way: Arc<()>,
}

impl SharedReads {
    pub fn spawn(nodes: Arc<Nodes>) -> Self {
        let (queue, mut queued) = mpsc::channel(QUEUED_READS);
        tokio::spawn(async move {
            let mut reads = Vec::new();
            while queued.recv_many(&mut reads, READS_PER_CALL).await > 0 {
                tokio::spawn(call(nodes.clone(), std::mem::take(&mut reads)));
            }
        });
        Self { queue, under_way: Arc::default() }
    }

    /// The answer from a shared call, or else that of `alone`.
    pub async fn read<E>(
        &self,
        request: impl FnOnce() -> ReadRequest,
        keys: usize,
        alone: impl Future<Output = Result<ReadResponse, E>>,
    ) -> Result<ReadResponse, E> {
        let under_way = self.under_way.clone();
        let has_company = Arc::strong_count(&under_way) > 2;
        if has_company && keys <= SHARED_READ_KEYS {
            let (reply, answer) = oneshot::channel();
            // A failure drops the reply.
            let _ = self.queue.send((request(), reply)).await;
            if let Ok(response) = answer.await {
                return Ok(response);
            }
        }
        alone.await
    }
}

async fn call(nodes: Arc<Nodes>, reads: Vec<Queued>) {
    let (mut joined, mut shares) = (ReadRequest::default(), Vec::with_capacity(reads.len()));
    for (ReadRequest { values, counters }, reply) in reads {
        shares.push((values.len(), counters.len(), reply));
        joined.values.extend(values);
        joined.counters.extend(counters);
    }
    let Ok(Ok(response)) = timeout(SHARED_CALL_TIMEOUT, grid(nodes.current().1).read(joined)).await else { return };
    let ReadResponse { version, values, counters } = response.into_inner();
    let (mut values, mut counters) = (values.into_iter(), counters.into_iter());
    for (value_count, counter_count, reply) in shares {
        let (values, counters) = (values.by_ref().take(value_count), counters.by_ref().take(counter_count));
        let _ = reply.send(ReadResponse { version, values: values.collect(), counters: counters.collect() });
    }
}
