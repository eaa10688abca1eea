//! The gRPC services.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use tallygrid_client::Partition;
use tallygrid_proto::v1::basket_writer_service_server::BasketWriterService;
use tallygrid_proto::v1::change_sharding_request::Change;
use tallygrid_proto::v1::sharding_service_server::ShardingService;
use tallygrid_proto::v1::{
    ChangeShardingRequest, ChangeShardingResponse, DescribeShardingRequest, DescribeShardingResponse,
    ImportBasketRequest, ImportBasketResponse, ReadBasketRequest, ReadBasketResponse, ReportBasketsRequest,
    ReportBasketsResponse, SetShardingDefaults, ShardingConfig, WriteBasketsRequest, WriteBasketsResponse,
};
use tonic::{Request, Response, Status};

use super::ledger::has_passed;
use super::rows::Rows;
use super::servers::Servers;
use super::upkeep::consumer;
use super::writer::Writer;
use super::{changes, config};
use crate::metering::catalog::Catalog;
use crate::metering::dictionary::METER;
use crate::metering::record::STREAM;
use crate::store::unavailable;

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl ShardingService for Servers {
    async fn describe_sharding(&self, _: Request<DescribeShardingRequest>) -> Answer<DescribeShardingResponse> {
        let config = Some(self.directory.refresh().await.map_err(unavailable)?.config.clone());
        Ok(Response::new(DescribeShardingResponse { config, servers: self.reports(&[], Duration::ZERO).await }))
    }

    async fn change_sharding(&self, request: Request<ChangeShardingRequest>) -> Answer<ChangeShardingResponse> {
        let ChangeShardingRequest { plan_only, if_version, change } = request.into_inner();
        let change = change.ok_or_else(|| Status::invalid_argument("the request names no change"))?;
        if let Change::Defaults(SetShardingDefaults { level: Some(level), .. }) = &change
            && !["", METER].contains(&level.as_str())
            && !Catalog::new(self.directory.grid.clone()).outline().await?.layout.levels.contains(level)
        {
            return Err(Status::failed_precondition(format!("the dictionary has no level `{level}`: import it first")));
        }
        let current = self.directory.refresh().await.map_err(unavailable)?;
        let mut reports = self.reports(&[], Duration::ZERO).await;
        let grid = &self.directory.grid;
        let partitions = (0..grid.status().await?.partitions).map(|number| grid.partition(STREAM, number));
        let partitions: Vec<_> = partitions.collect();
        // A server that the stream has left behind has a gap, even before its ledger says so.
        let extents = try_join_all(partitions.iter().map(Partition::describe)).await?;
        let starts: Vec<u64> = extents.iter().map(|extent| extent.start_offset).collect();
        for report in reports.values_mut() {
            report.durable.take_if(|durable| !has_passed(&durable.offsets, &starts));
        }
        let mut steps = Vec::new();
        let edit = |config: &mut ShardingConfig| {
            let (old, version) = (config.clone(), config.version - 1);
            if if_version.is_some_and(|expected| expected != version) {
                return Err(Status::aborted(format!("the sharding config is at version {version} now")).into());
            }
            let refused = |error| Status::failed_precondition(format!("{error:#}"));
            changes::apply(config, &change, &reports).map_err(refused)?;
            steps = changes::steps(&old, config);
            Ok(())
        };
        let version = match plan_only {
            true => config::edited(&current.config, edit).map(|_| current.version()),
            false => self.directory.update(edit).await.map(|sharding| sharding.version()),
        };
        // Also after a refusal, since an earlier call may have been cut off here.
        if let (Change::Rebuild(lost), false) = (&change, plan_only)
            && !self.directory.current().config.servers.contains_key(&lost.server)
            && extents.iter().any(|extent| extent.holds.contains_key(&consumer(&lost.server)))
        {
            let consumer = consumer(&lost.server);
            try_join_all(partitions.iter().map(|partition| partition.release(&consumer))).await?;
        }
        let version = version.map_err(|error| error.downcast().unwrap_or_else(unavailable))?;
        Ok(Response::new(ChangeShardingResponse { version, steps }))
    }
}

#[tonic::async_trait]
impl BasketWriterService for Servers {
    async fn report_baskets(&self, request: Request<ReportBasketsRequest>) -> Answer<ReportBasketsResponse> {
        let ReportBasketsRequest { demand, sync } = request.into_inner();
        let demand = demand.unwrap_or_default();
        let writer = self.writer(&demand.server)?;
        let report = to_the_end(async move { writer.report(&demand, sync).await }).await?;
        Ok(Response::new(ReportBasketsResponse { report: Some(report) }))
    }

    async fn write_baskets(&self, request: Request<WriteBasketsRequest>) -> Answer<WriteBasketsResponse> {
        let request = request.into_inner();
        let rows = request.baskets.iter().map(Rows::from_wire).collect::<Result<_>>();
        let rows = rows.map_err(|error| Status::invalid_argument(error.to_string()))?;
        let writer = self.writer(&request.server)?;
        to_the_end(async move { writer.write(&request, rows).await }).await?;
        Ok(Response::new(WriteBasketsResponse {}))
    }

    async fn read_basket(&self, request: Request<ReadBasketRequest>) -> Answer<ReadBasketResponse> {
        let request = request.into_inner();
        let writer = self.writer(request.demand.as_ref().map_or("", |demand| &demand.server))?;
        writer.read(request).await.map(Response::new)
    }

    async fn import_basket(&self, request: Request<ImportBasketRequest>) -> Answer<ImportBasketResponse> {
        let ImportBasketRequest { demand, page } = request.into_inner();
        let (demand, page) = (demand.unwrap_or_default(), page.unwrap_or_default());
        let writer = self.writer(&demand.server)?;
        to_the_end(async move { writer.import(&demand, &page).await }).await?;
        Ok(Response::new(ImportBasketResponse {}))
    }
}

impl Servers {
    fn writer(&self, server: &str) -> Result<Arc<Writer>, Status> {
        self.local(server).cloned().ok_or_else(|| Status::unavailable("it no longer runs at its address"))
    }
}

/// Runs work on even if the caller hangs up, since a write or a sync that is cut off ends the server's session.
async fn to_the_end<T: Send + 'static>(
    work: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> Result<T, Status> {
    tokio::spawn(work).await.map_err(|error| Status::unavailable(error.to_string()))?
}
