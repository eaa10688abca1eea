use std::sync::Arc;

use prost::Message;
use tallygrid_proto::limits::{BATCH_BYTES, NAME_BYTES};
use tallygrid_proto::v1::stream_service_server::StreamService;
use tallygrid_proto::v1::{
    AppendRequest, AppendResponse, DescribeRequest, DescribeResponse, FetchRequest, FetchResponse, HoldRequest,
    HoldResponse, ImportRequest, ImportResponse, ListRequest, ListResponse, OpenProducerRequest, OpenProducerResponse,
    Reason, ReleaseRequest, ReleaseResponse,
};
use tonic::metadata::MetadataMap;
use tonic::{Request, Response, Status};
use tracing::Instrument;

use super::Api;
use crate::grid::{Grid, unix_ms};
use crate::layout::GroupId;
use crate::peer::decode_reply;
use crate::verdict::{Verdict, only_result};
use crate::wire::partition_command::Command;
use crate::wire::{PartitionCommand, call::Body};

const DEFAULT_FETCH_BYTES: u32 = 1 << 20;
const LONGEST_FETCH_WAIT_MS: u32 = 10_000;
const RECORDS_PER_APPEND: usize = 100_000;
/// Leaves room for all later records in a verdict, which has 56 bits for an offset.
const HIGHEST_IMPORT_OFFSET: u64 = 1 << 55;

impl Api {
    /// Checks a request's partition and names.
    async fn partition(
        &self,
        metadata: &MetadataMap,
        partition: u32,
        names: &[&str],
    ) -> Result<(Arc<Grid>, GroupId), Status> {
        let grid = self.host.grid(metadata).await?;
        if partition >= grid.keyspace.partitions {
            return Err(Reason::Malformed
                .status(format!("there is no partition {partition}: streams have {}", grid.keyspace.partitions)));
        }
        if !names.iter().all(|name| (1..=NAME_BYTES).contains(&name.len())) {
            return Err(Reason::Malformed
                .status(format!("the name of a stream or a consumer must have 1 to {NAME_BYTES} bytes")));
        }
        Ok((grid, GroupId::Partition(partition)))
    }
}

async fn propose((grid, group): (Arc<Grid>, GroupId), command: Command) -> Result<u64, Status> {
    let command = PartitionCommand { command: Some(command), unix_ms: unix_ms() };
    only_result(grid.ask_leader(group, Body::Propose(command.encode_to_vec().into())).await?)
}

fn check_size(request: &impl Message, records: usize) -> Result<(), Status> {
    if records > RECORDS_PER_APPEND {
        return Err(
            Reason::RequestTooLarge.status(format!("an append is over the limit of {RECORDS_PER_APPEND} records"))
        );
    }
    if request.encoded_len() > BATCH_BYTES {
        Verdict::BatchTooLarge.result()?;
    }
    Ok(())
}

#[tonic::async_trait]
impl StreamService for Api {
    async fn open_producer(
        &self,
        request: Request<OpenProducerRequest>,
    ) -> Result<Response<OpenProducerResponse>, Status> {
        let producer = crate::sessions::fresh_id();
        propose(
            self.partition(request.metadata(), request.get_ref().partition, &[]).await?,
            Command::OpenProducer(producer),
        )
        .await?;
        Ok(Response::new(OpenProducerResponse { producer }))
    }

    async fn append(&self, request: Request<AppendRequest>) -> Result<Response<AppendResponse>, Status> {
        let (metadata, _, request) = request.into_parts();
        let target = self.partition(&metadata, request.partition, &[&request.stream]).await?;
        check_size(&request, request.records.len())?;
        // Known without the partition, so it need not go through the log.
        if request.producer == 0 || request.sequence == 0 {
            Verdict::NoId.result()?;
        }
        let span =
            tracing::debug_span!("append", group = %target.1, producer = request.producer, sequence = request.sequence);
        let offset = propose(target, Command::Append(request)).instrument(span.clone()).await?;
        tracing::debug!(parent: &span, offset, "appended");
        Ok(Response::new(AppendResponse { offset }))
    }

    async fn fetch(&self, request: Request<FetchRequest>) -> Result<Response<FetchResponse>, Status> {
        let (metadata, _, mut request) = request.into_parts();
        let (grid, group) = self.partition(&metadata, request.partition, &[&request.stream]).await?;
        request.max_bytes =
            if request.max_bytes == 0 { DEFAULT_FETCH_BYTES } else { request.max_bytes.min(BATCH_BYTES as u32) };
        request.wait_ms = request.wait_ms.min(LONGEST_FETCH_WAIT_MS);
        let span = tracing::debug_span!("fetch", %group, offset = request.offset);
        let fetch = grid.ask_any_replica(group, Body::Fetch(request)).instrument(span);
        decode_reply(self.host.unless_stopped(fetch).await?).map(Response::new)
    }

    async fn hold(&self, request: Request<HoldRequest>) -> Result<Response<HoldResponse>, Status> {
        let (metadata, _, request) = request.into_parts();
        let target = self.partition(&metadata, request.partition, &[&request.stream, &request.consumer]).await?;
        Ok(Response::new(HoldResponse { offset: propose(target, Command::Hold(request)).await? }))
    }

    async fn release(&self, request: Request<ReleaseRequest>) -> Result<Response<ReleaseResponse>, Status> {
        let (metadata, _, request) = request.into_parts();
        let target = self.partition(&metadata, request.partition, &[&request.stream, &request.consumer]).await?;
        propose(target, Command::Release(request)).await.map(|_| Response::new(ReleaseResponse {}))
    }

    async fn describe(&self, request: Request<DescribeRequest>) -> Result<Response<DescribeResponse>, Status> {
        let (metadata, _, request) = request.into_parts();
        let (grid, group) = self.partition(&metadata, request.partition, &[&request.stream]).await?;
        decode_reply(grid.ask_leader(group, Body::Describe(request)).await?).map(Response::new)
    }

    async fn list(&self, request: Request<ListRequest>) -> Result<Response<ListResponse>, Status> {
        let (metadata, _, request) = request.into_parts();
        let (grid, group) = self.partition(&metadata, request.partition, &[]).await?;
        decode_reply(grid.ask_leader(group, Body::ListStreams(request)).await?).map(Response::new)
    }

    async fn import(&self, request: Request<ImportRequest>) -> Result<Response<ImportResponse>, Status> {
        let (metadata, _, request) = request.into_parts();
        let target = self.partition(&metadata, request.partition, &[&request.stream]).await?;
        check_size(&request, request.records.len())?;
        if request.offset > HIGHEST_IMPORT_OFFSET {
            return Err(Reason::Malformed.status(format!("an offset is at most {HIGHEST_IMPORT_OFFSET}")));
        }
        Ok(Response::new(ImportResponse { end_offset: propose(target, Command::Import(request)).await? }))
    }
}
