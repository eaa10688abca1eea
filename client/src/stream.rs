use std::time::Duration;

use bytes::Bytes;
use tallygrid_proto::keyspace;
use tallygrid_proto::limits::MESSAGE_BYTES;
use tallygrid_proto::transport::{Channel, transfer_time};
use tallygrid_proto::v1::stream_service_client::StreamServiceClient;
use tallygrid_proto::v1::stream_service_server::StreamService;
use tallygrid_proto::v1::{
    AppendRequest, DescribeRequest, DescribeResponse, FetchRequest, FetchResponse, HoldRequest, ImportRequest,
    ListRequest, OpenProducerRequest, ReleaseRequest,
};
use tokio::sync::Mutex;
use tonic::{Code, Request, Response, Status};

use crate::nodes::ATTEMPT_TIMEOUT;
use crate::{Client, Error};

/// One partition of a stream. Keep it for further writes: the first one opens a producer.
pub struct Partition {
    client: Client,
    stream: String,
    partition: u32,
    /// The producer and the last sequence number used.
    producer: Mutex<Option<(u64, u64)>>,
}

impl Client {
    /// A partition of a stream, below the count that [`Client::status`] reports.
    pub fn partition(&self, stream: &str, partition: u32) -> Partition {
        Partition { client: self.clone(), stream: stream.into(), partition, producer: Mutex::new(None) }
    }

    /// Each partition that has had a record or has a consumer: its stream, its number and its extent, in that order.
    pub async fn streams(&self) -> Result<Vec<(String, u32, DescribeResponse)>, Error> {
        let mut all = Vec::new();
        for partition in 0..self.status().await?.partitions {
            let list = |channel| async move { streams(channel).list(ListRequest { partition }).await };
            all.extend(self.call(list).await?.streams.into_iter().map(|(name, extent)| (name, partition, extent)));
        }
        all.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(all)
    }

    /// The service in this process, unless calls have moved on to another node.
    fn own_streams(&self) -> Option<&dyn StreamService> {
        self.own_streams.as_deref().filter(|_| self.nodes.is_at_first())
    }

    fn own_request<T>(&self, message: T) -> Result<Request<T>, Status> {
        let name = self.keyspace().parse().map_err(|_| Status::invalid_argument("the keyspace's name is not valid"))?;
        let mut request = Request::new(message);
        request.metadata_mut().insert(keyspace::HEADER, name);
        Ok(request)
    }
}

impl Partition {
    /// Appends records, together and once, and returns the first one's offset. Waits while the partition is full.
    ///
    /// Appends that are in flight together may land in any order. Nothing was appended if this fails, unless the error
    /// [`is_unknown`](Error::is_unknown).
    pub async fn append(&self, records: Vec<Bytes>) -> Result<u64, Error> {
        let append = |channel, producer, sequence| {
            let (stream, records) = (self.stream.clone(), records.clone());
            let request = AppendRequest { stream, partition: self.partition, producer, sequence, records };
            async {
                match self.client.own_streams() {
                    Some(own) => own.append(self.client.own_request(request)?).await,
                    None => streams(channel).append(request).await,
                }
            }
        };
        Ok(self.write(records.iter().map(Bytes::len).sum(), append).await?.offset)
    }

    /// About `max_bytes` of records from `offset` on, or none if none arrives within `wait`.
    pub async fn fetch(&self, offset: u64, max_bytes: u32, wait: Duration) -> Result<FetchResponse, Error> {
        let wait_ms = wait.as_millis().try_into().unwrap_or(u32::MAX);
        let fetch = |channel| async move {
            let request =
                FetchRequest { stream: self.stream.clone(), partition: self.partition, offset, max_bytes, wait_ms };
            match self.client.own_streams() {
                Some(own) => own.fetch(self.client.own_request(request)?).await,
                None => streams(channel).fetch(request).await,
            }
        };
        self.client.call_within(ATTEMPT_TIMEOUT.saturating_add(wait), fetch).await
    }

    /// Says that `consumer` needs no record before `offset`, and returns where its hold now stands. Register every
    /// consumer before any of them moves on: records before the slowest hold are trimmed.
    pub async fn hold(&self, consumer: &str, offset: u64) -> Result<u64, Error> {
        self.hold_for(consumer, offset, Duration::ZERO).await
    }

    /// As [`Partition::hold`], but the consumer is released unless it holds again within `lease`. Zero is for ever.
    pub async fn hold_for(&self, consumer: &str, offset: u64, lease: Duration) -> Result<u64, Error> {
        let (partition, lease_ms) = (self.partition, lease_ms(lease));
        let hold = |channel, producer, sequence| {
            let (stream, consumer) = (self.stream.clone(), consumer.into());
            let request = HoldRequest { stream, partition, consumer, offset, producer, sequence, lease_ms };
            async { streams(channel).hold(request).await }
        };
        Ok(self.write(0, hold).await?.offset)
    }

    /// Forgets a consumer.
    pub async fn release(&self, consumer: &str) -> Result<(), Error> {
        let release = |channel, producer, sequence| {
            let (stream, consumer) = (self.stream.clone(), consumer.into());
            let request = ReleaseRequest { stream, partition: self.partition, consumer, producer, sequence };
            async { streams(channel).release(request).await }
        };
        self.write(0, release).await.map(drop)
    }

    /// The partition's extent and consumers, including every change that was answered before the call.
    pub async fn describe(&self) -> Result<DescribeResponse, Error> {
        let describe = |channel| async move {
            streams(channel).describe(DescribeRequest { stream: self.stream.clone(), partition: self.partition }).await
        };
        self.client.call(describe).await
    }

    /// For a restore: puts records at `offset`, unless they would not follow the last one, and returns the end of the
    /// partition. One that has never had a record starts at `offset`.
    pub async fn import(&self, offset: u64, records: Vec<Bytes>) -> Result<u64, Error> {
        let attempt_timeout = ATTEMPT_TIMEOUT + transfer_time(records.iter().map(Bytes::len).sum());
        let import = |channel| {
            let (stream, records) = (self.stream.clone(), records.clone());
            let request = ImportRequest { stream, partition: self.partition, offset, records };
            async { streams(channel).import(request).await }
        };
        Ok(self.client.call_within(attempt_timeout, import).await?.end_offset)
    }

    /// Makes a call of about `bytes` under a new id, which every attempt shares.
    async fn write<T, F>(&self, bytes: usize, call: impl Fn(Channel, u64, u64) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (producer, sequence) = self.next_id().await?;
        let attempt_timeout = ATTEMPT_TIMEOUT + transfer_time(bytes);
        match self.client.call_within(attempt_timeout, |channel| call(channel, producer, sequence)).await {
            Err(Error::Unavailable(cause)) => Err(Error::Unknown(cause)),
            Err(Error::Refused(status)) if status.code() == Code::FailedPrecondition => {
                self.producer.lock().await.take_if(|(current, _)| *current == producer);
                Err(Error::Unknown(status.message().into()))
            }
            result => result,
        }
    }

    async fn next_id(&self) -> Result<(u64, u64), Error> {
        let mut current = self.producer.lock().await;
        let (producer, last_sequence) = match *current {
            Some(id) => id,
            None => {
                let request = OpenProducerRequest { partition: self.partition };
                let open = |channel| async move { streams(channel).open_producer(request).await };
                (self.client.call(open).await?.producer, 0)
            }
        };
        Ok(*current.insert((producer, last_sequence + 1)))
    }
}

fn streams(channel: Channel) -> StreamServiceClient<Channel> {
    StreamServiceClient::new(channel).max_decoding_message_size(MESSAGE_BYTES)
}

/// Rounds up, since 0 is a hold that never ends.
fn lease_ms(lease: Duration) -> u32 {
    lease.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lease_of_zero_is_for_ever() {
        let leases = [Duration::ZERO, Duration::from_micros(500), Duration::from_secs(2), Duration::MAX];
        assert_eq!(leases.map(lease_ms), [0, 1, 2000, u32::MAX]);
    }
}
