//! Producers that share partitions, and for each partition a consumer that reads it all and lets it be trimmed.

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use tallygrid_proto::v1::stream_service_client::StreamServiceClient;
use tallygrid_proto::v1::{AppendRequest, FetchRequest, HoldRequest, OpenProducerRequest};

use super::caller::{Caller, read_failure, write_answer};
use super::{Actor, Load, Workload};
use crate::history::{Answer, Request};

const STREAM: &str = "chaos";
const PARTITIONS: u32 = 2;
/// A consumer keeps this many records behind it, to read again after faults.
const KEPT_RECORDS: u64 = 2000;
const FETCH_BYTES: u32 = 64 << 10;

pub async fn run(load: &Load) -> Result<()> {
    let partitions = load.client(0).await?.status().await?.partitions.min(PARTITIONS);
    let consumer = |partition| Consumer::new(load, load.clients + partition, partition);
    let mut consumers: Vec<Consumer> = (0..partitions).map(consumer).collect();
    let producers = try_join_all((0..load.clients).map(|index| produce(load, index, index % partitions)));
    tokio::try_join!(producers, try_join_all(consumers.iter_mut().map(Consumer::follow)))?;
    load.healed.cancelled().await;
    try_join_all(consumers.iter_mut().map(Consumer::read_all_kept)).await.map(drop)
}

async fn open_producer(caller: &mut Caller<'_>, partition: u32) -> Result<u64> {
    let open = |channel| async move {
        StreamServiceClient::new(channel).open_producer(OpenProducerRequest { partition }).await
    };
    Ok(caller.resolve(open).await?.producer)
}

async fn produce(load: &Load, index: u32, partition: u32) -> Result<()> {
    let mut actor = Actor::new(load, Workload::Streams, index);
    let mut caller = Caller::new(load, actor.random.fork());
    let producer = open_producer(&mut caller, partition).await?;
    for sequence in 1.. {
        let Some(_step) = actor.next_step().await else { break };
        let numbers: Vec<i64> = (0..actor.random.u8(1..4)).map(|_| actor.unique_number()).collect();
        let records = numbers.iter().map(|number| record(*number).into()).collect();
        let request = AppendRequest { stream: STREAM.into(), partition, producer, sequence, records };
        let invoked = load.now();
        let answer =
            caller.resolve(|channel| async { StreamServiceClient::new(channel).append(request.clone()).await }).await;
        actor.record(
            partition,
            invoked,
            Request::Append(numbers),
            write_answer(answer.map(|response| response.offset)),
        );
    }
    Ok(())
}

struct Consumer<'a> {
    actor: Actor<'a>,
    caller: Caller<'a>,
    partition: u32,
    held: u64,
}

impl<'a> Consumer<'a> {
    fn new(load: &'a Load, index: u32, partition: u32) -> Self {
        let mut actor = Actor::new(load, Workload::Streams, index);
        Self { caller: Caller::new(load, actor.random.fork()), actor, partition, held: 0 }
    }

    async fn follow(&mut self) -> Result<()> {
        let mut position = 0;
        while let Some(_step) = self.actor.next_step().await {
            if self.actor.random.u8(..20) == 0 {
                let earlier = self.actor.random.u64(self.held..=position);
                self.fetch(earlier).await;
            }
            position += self.fetch(position).await.unwrap_or(0);
            if position > self.held + KEPT_RECORDS {
                self.held = position - KEPT_RECORDS / 2;
                let (partition, offset) = (self.partition, self.held);
                let producer = open_producer(&mut self.caller, partition).await?;
                let (stream, consumer) = (STREAM.into(), "checker".into());
                let request = HoldRequest { stream, partition, consumer, offset, producer, sequence: 1, lease_ms: 0 };
                self.caller
                    .resolve(|channel| async { StreamServiceClient::new(channel).hold(request.clone()).await })
                    .await?;
            }
        }
        Ok(())
    }

    async fn read_all_kept(&mut self) -> Result<()> {
        let mut position = self.held;
        loop {
            match self.fetch(position).await {
                Some(0) => return Ok(()),
                Some(count) => position += count,
                None => tokio::time::sleep(self.actor.load.tick).await,
            }
            ensure!(!self.actor.load.abandon.is_cancelled(), "no node answers a fetch");
        }
    }

    /// Returns how many records it got.
    async fn fetch(&mut self, offset: u64) -> Option<u64> {
        let request = FetchRequest {
            stream: STREAM.into(),
            partition: self.partition,
            offset,
            max_bytes: FETCH_BYTES,
            wait_ms: 0,
        };
        let invoked = self.actor.load.now();
        let fetched =
            self.caller.once(|channel| async { StreamServiceClient::new(channel).fetch(request).await }).await;
        let answer = match &fetched {
            Ok(response) => Answer::Records(response.records.iter().map(|bytes| number_of(bytes)).collect()),
            Err(status) => read_failure(status),
        };
        self.actor.record(self.partition, invoked, Request::Fetch { offset }, answer);
        fetched.ok().map(|response| response.records.len() as u64)
    }
}

/// A number, repeated. One record in about a hundred is large enough to be stored apart.
fn record(number: i64) -> Vec<u8> {
    number.to_le_bytes().repeat(if number % 97 == 0 { 1000 } else { 1 + number as usize % 31 })
}

/// A record with any wrong byte becomes a number that nobody appends.
fn number_of(bytes: &[u8]) -> i64 {
    let number = bytes.first_chunk().map(|first| i64::from_le_bytes(*first));
    number.filter(|number| record(*number) == bytes).unwrap_or(-1)
}
