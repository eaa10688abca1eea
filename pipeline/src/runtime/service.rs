//! `StageService`: a process's figures, pause and resume, and the dead-letter list.

use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use prost::Message;
use tallygrid_proto::v1::stage_service_server::StageService;
use tallygrid_proto::v1::{
    ClearDeadLettersRequest, ClearDeadLettersResponse, DeadLetter, GetReadinessRequest, GetReadinessResponse,
    GetStatsRequest, GetStatsResponse, ListDeadLettersRequest, ListDeadLettersResponse, SetPausedRequest,
    SetPausedResponse,
};
use tonic::{Request, Response, Status};

use super::{Runtime, dead_letters};

/// Keeps a response under the 4 MiB that a gRPC client takes by default.
const LETTERS_IN_PAGE: usize = 1000;

#[tonic::async_trait]
impl StageService for Runtime {
    async fn get_readiness(&self, _: Request<GetReadinessRequest>) -> Result<Response<GetReadinessResponse>, Status> {
        Ok(Response::new(GetReadinessResponse { obstacle: self.not_ready() }))
    }

    async fn get_stats(&self, request: Request<GetStatsRequest>) -> Result<Response<GetStatsResponse>, Status> {
        let stages = self.stats(Duration::from_secs(request.get_ref().window_seconds)).await;
        Ok(Response::new(GetStatsResponse { instance: self.instance().into(), peers: self.peers(), stages }))
    }

    async fn set_paused(&self, request: Request<SetPausedRequest>) -> Result<Response<SetPausedResponse>, Status> {
        let SetPausedRequest { stage, paused } = request.into_inner();
        if !self.stages.lock().contains_key(&stage) {
            return Err(Status::not_found(format!("{} runs no stage named `{stage}`", self.instance())));
        }
        self.process.coordinator.set_paused(&stage, paused).await?;
        Ok(Response::new(SetPausedResponse {}))
    }

    type ListDeadLettersStream = BoxStream<'static, Result<ListDeadLettersResponse, Status>>;

    async fn list_dead_letters(
        &self,
        request: Request<ListDeadLettersRequest>,
    ) -> Result<Response<Self::ListDeadLettersStream>, Status> {
        let (_, rows) = self.grid().list_values(&dead_letters::range(&request.get_ref().stage)).await?;
        let pages = stream::iter(rows).chunks(LETTERS_IN_PAGE).map(|rows| {
            let decode = |(key, value)| {
                DeadLetter::decode(value).map_err(|_| Status::data_loss(format!("`{key}` is not a dead letter")))
            };
            Ok(ListDeadLettersResponse { letters: rows.into_iter().map(decode).collect::<Result<_, _>>()? })
        });
        Ok(Response::new(pages.boxed()))
    }

    async fn clear_dead_letters(
        &self,
        request: Request<ClearDeadLettersRequest>,
    ) -> Result<Response<ClearDeadLettersResponse>, Status> {
        let cleared =
            dead_letters::delete_oldest(self.grid(), &dead_letters::range(&request.get_ref().stage), 0).await?;
        Ok(Response::new(ClearDeadLettersResponse { cleared: cleared as u64 }))
    }
}
