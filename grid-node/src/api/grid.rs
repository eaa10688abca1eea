use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use prost::Message;
use tallygrid_proto::EncodedBatches;
use tallygrid_proto::v1::grid_service_server::GridService;
use tallygrid_proto::v1::{
    CommitRequest, CommitResponse, CommitStreamResponse, OpenSessionRequest, OpenSessionResponse, Outcome, ReadRequest,
    ReadResponse, ScanRequest, ScanResponse, WatchRequest, WatchResponse,
};
use tonic::{Request, Response, Status, Streaming};
use tracing::Instrument;

use super::Api;
use crate::grid::Grid;

/// Further messages of one stream wait in the network.
const MESSAGES_AT_ONCE: usize = 1024;

#[tonic::async_trait]
impl GridService for Api {
    type CommitStreamStream = BoxStream<'static, Result<CommitStreamResponse, Status>>;
    type ScanStream = BoxStream<'static, Result<ScanResponse, Status>>;
    type WatchStream = BoxStream<'static, Result<WatchResponse, Status>>;

    async fn open_session(&self, _: Request<OpenSessionRequest>) -> Result<Response<OpenSessionResponse>, Status> {
        Ok(Response::new(OpenSessionResponse { session: self.grid.get().await?.open_session().await? }))
    }

    async fn commit(&self, request: Request<CommitRequest>) -> Result<Response<CommitResponse>, Status> {
        let request = request.into_inner();
        let span = tracing::debug_span!("commit", session = request.session, sequence = request.sequence);
        let verdicts =
            self.grid.get().await?.commit(vec![request.encode_to_vec().into()]).instrument(span.clone()).await?;
        tracing::debug!(parent: &span, ?verdicts, "decided");
        let version = verdicts.first().ok_or_else(|| Status::internal("the sequencer gave no verdict"))?.result()?;
        Ok(Response::new(CommitResponse { version }))
    }

    async fn commit_stream(
        &self,
        request: Request<Streaming<EncodedBatches>>,
    ) -> Result<Response<Self::CommitStreamStream>, Status> {
        let grid = self.grid.get().await?;
        let responses = request.into_inner().map_ok(move |message| {
            let grid = grid.clone();
            async move { Ok(commit_message(&grid, message).await) }
        });
        Ok(Response::new(self.grid.until_stopped(responses.try_buffered(MESSAGES_AT_ONCE))))
    }

    async fn read(&self, request: Request<ReadRequest>) -> Result<Response<ReadResponse>, Status> {
        self.grid.get().await?.read(request.into_inner()).await.map(Response::new)
    }

    async fn scan(&self, request: Request<ScanRequest>) -> Result<Response<Self::ScanStream>, Status> {
        let pages = self.grid.get().await?.scan(request.into_inner()).await?;
        Ok(Response::new(self.grid.until_stopped(pages.boxed())))
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let responses = self.grid.get().await?.watch(request.into_inner()).await?;
        Ok(Response::new(self.grid.until_stopped(responses.boxed())))
    }
}

async fn commit_message(grid: &Grid, message: EncodedBatches) -> CommitStreamResponse {
    let count = message.batches.len();
    let outcome = |result: Result<u64, Status>| match result {
        Ok(version) => Outcome { version, ..Outcome::default() },
        Err(status) => Outcome { version: 0, code: status.code().into(), message: status.message().into() },
    };
    let outcomes = match grid.commit(message.batches).await {
        Ok(verdicts) => verdicts.into_iter().map(|verdict| outcome(verdict.result())).collect(),
        Err(status) => vec![outcome(Err(status)); count],
    };
    CommitStreamResponse { outcomes, leader: grid.leader_address().into() }
}
