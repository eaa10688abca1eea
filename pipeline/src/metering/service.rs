//! `MeteringService`, which the ingest role serves.

use std::sync::Arc;
use std::time::Duration;

use tallygrid_proto::v1::metering_service_server::MeteringService;
use tallygrid_proto::v1::*;
use tokio::time::{Instant, sleep};
use tonic::{Request, Response, Status};

use super::analysis::read_progress;
use super::calendar::now;
use super::dictionary::METER;
use super::import::import;
use super::ingest::{Checks, count, pack};
use super::queries::{self, Answers, Sources, acts, bill, counters, exceptions, meters, parts, readings, verify};
use crate::compute::compute;
use crate::runtime::Stage;

const CATCH_UP_POLL: Duration = Duration::from_millis(5);

pub struct Service {
    pub sources: Arc<Sources>,
    pub stage: Stage,
}

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl MeteringService for Service {
    async fn describe_metering(&self, _: Request<DescribeMeteringRequest>) -> Reply<DescribeMeteringResponse> {
        let TotalsLayout { timezone, attribution, levels, windows } =
            (*self.sources.catalog.outline().await?.layout).clone();
        let partitions = self.sources.stream.partitions().await?.len() as u32;
        let dictionary = self.sources.catalog.dictionary();
        Ok(Response::new(DescribeMeteringResponse {
            timezone,
            attribution,
            levels,
            windows,
            quantities: dictionary.quantities().to_vec(),
            partitions,
            timezone_configured: dictionary.timezone_configured(),
        }))
    }

    async fn import_meters(&self, request: Request<ImportMetersRequest>) -> Reply<ImportMetersResponse> {
        import(&self.sources.catalog, request.into_inner()).await.map(Response::new)
    }

    type ListMetersStream = Answers<ListMetersResponse>;

    async fn list_meters(&self, request: Request<ListMetersRequest>) -> Reply<Self::ListMetersStream> {
        let page = |meters| ListMetersResponse { meters };
        Ok(Response::new(self.sources.stream(page, move |query, emit| meters::list(query, request.get_ref(), emit))))
    }

    async fn add_window(&self, request: Request<AddWindowRequest>) -> Reply<AddWindowResponse> {
        let window = request.get_ref().window.parse().map_err(Status::invalid_argument)?;
        self.sources.catalog.outline().await?;
        self.sources.catalog.add_window(window).await.map(|()| Response::new(AddWindowResponse {}))
    }

    async fn begin_load(&self, request: Request<BeginLoadRequest>) -> Reply<BeginLoadResponse> {
        let load = self.sources.loads.begin(request.into_inner().description).await?;
        Ok(Response::new(BeginLoadResponse { load }))
    }

    async fn list_loads(&self, _: Request<ListLoadsRequest>) -> Reply<ListLoadsResponse> {
        let calendar = self.sources.catalog.outline().await?.calendar;
        Ok(Response::new(ListLoadsResponse { loads: self.sources.loads.list(&calendar).await? }))
    }

    async fn ingest(&self, request: Request<IngestRequest>) -> Reply<IngestResponse> {
        let request = request.into_inner();
        self.stage.measure(count(&request), self.store(request)).await.map(Response::new)
    }

    async fn settle(&self, request: Request<SettleRequest>) -> Reply<SettleResponse> {
        self.sources.answer(|query| acts::settle(query, request.into_inner())).await.map(Response::new)
    }

    async fn void_load(&self, request: Request<VoidLoadRequest>) -> Reply<VoidLoadResponse> {
        self.sources.answer(|query| acts::void_load(query, request.into_inner())).await.map(Response::new)
    }

    async fn catch_up(&self, request: Request<CatchUpRequest>) -> Reply<CatchUpResponse> {
        let wait_ms = request.get_ref().wait_ms;
        let deadline = (wait_ms > 0).then(|| Instant::now() + Duration::from_millis(wait_ms.into()));
        let (change, ends) = (self.sources.catalog.outline().await?.change, self.sources.stream.ends().await?);
        loop {
            let behind = self.behind(change, &ends).await?;
            if behind.is_empty() || deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(Response::new(CatchUpResponse { behind }));
            }
            sleep(CATCH_UP_POLL).await;
        }
    }

    type RollupStream = Answers<RollupResponse>;

    async fn rollup(&self, request: Request<RollupRequest>) -> Reply<Self::RollupStream> {
        let (request, sources) = (request.into_inner(), self.sources.clone());
        Ok(Response::new(if request.level == METER || request.within.is_some() {
            sources.stream(|totals| RollupResponse { totals }, move |query, emit| parts::rollup(query, &request, emit))
        } else {
            queries::answers(|pages| async move { counters::rollup(&sources, &request, &pages).await })
        }))
    }

    type ListReadingsStream = Answers<ListReadingsResponse>;

    async fn list_readings(&self, request: Request<ListReadingsRequest>) -> Reply<Self::ListReadingsStream> {
        let page = |readings| ListReadingsResponse { readings };
        Ok(Response::new(self.sources.stream(page, move |query, emit| readings::list(query, request.get_ref(), emit))))
    }

    type BillStream = Answers<BillResponse>;

    async fn bill(&self, request: Request<BillRequest>) -> Reply<Self::BillStream> {
        let page = |bills| BillResponse { bills };
        Ok(Response::new(self.sources.stream(page, move |query, emit| bill::bill(query, request.get_ref(), emit))))
    }

    async fn top_meters(&self, request: Request<TopMetersRequest>) -> Reply<TopMetersResponse> {
        self.sources.answer(move |query| bill::top(query, request.get_ref())).await.map(Response::new)
    }

    async fn list_exceptions(&self, request: Request<ListExceptionsRequest>) -> Reply<ListExceptionsResponse> {
        self.sources.answer(move |query| exceptions::list(query, request.get_ref())).await.map(Response::new)
    }

    type ListSilentMetersStream = Answers<ListSilentMetersResponse>;

    async fn list_silent_meters(
        &self,
        request: Request<ListSilentMetersRequest>,
    ) -> Reply<Self::ListSilentMetersStream> {
        let page = |meters| ListSilentMetersResponse { meters };
        Ok(Response::new(self.sources.stream(page, move |query, emit| meters::silent(query, request.get_ref(), emit))))
    }

    async fn verify(&self, request: Request<VerifyRequest>) -> Reply<VerifyResponse> {
        self.sources.answer(move |query| verify::verify(query, request.get_ref().repair)).await.map(Response::new)
    }
}

impl Service {
    async fn store(&self, request: IngestRequest) -> Result<IngestResponse, Status> {
        let Sources { catalog, loads, stream, .. } = &*self.sources;
        loads.check_exists(request.load).await?;
        let (calendar, local_times) = (catalog.known_outline()?.calendar, catalog.dictionary().timezone_configured());
        let (checks, partitions) =
            (Checks { calendar: &calendar, local_times, now: now() }, stream.partitions().await?.len());
        let packed = compute(move || pack(&request, &checks, partitions as u32))?;
        for quantity in &packed.quantities {
            catalog.add_quantity(quantity).await?;
        }
        stream.append(packed.records).await?;
        Ok(packed.response)
    }

    /// What has not yet reached a dictionary change and the ends of the stream, or nothing.
    async fn behind(&self, change: u32, ends: &[u64]) -> Result<String, Status> {
        let (mut records, mut pending, mut is_behind) = (0, 0, false);
        for (progress, end) in read_progress(&self.sources.grid, 0..ends.len() as u32).await?.iter().zip(ends) {
            is_behind |= progress.booked_offset < *end || progress.booked_change < change || progress.outbox > 0;
            records += end.saturating_sub(progress.offset);
            pending += progress.pending;
        }
        if is_behind {
            return Ok(format!("analysis has {records} records to read and {pending} meters to derive again"));
        }
        Ok(self.sources.baskets.wait(ends).await.err().map(|error| error.to_string()).unwrap_or_default())
    }
}
