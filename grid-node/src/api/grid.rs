use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt};
use prost::Message;
use tallygrid_proto::EncodedBatches;
use tallygrid_proto::v1::grid_service_server::GridService;
use tallygrid_proto::v1::{
    CommitRequest, CommitResponse, CommitStreamResponse, OpenSessionRequest, OpenSessionResponse, Outcome, ReadRequest,
    ReadResponse, ScanRequest, ScanResponse, WatchRequest, WatchResponse,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status, Streaming};
use tracing::Instrument;

use super::Api;

/// Further messages of one stream wait in the network.
const MESSAGES_AT_ONCE: usize = 1024;

#[tonic::async_trait]
impl GridService for Api {
    type CommitStreamStream = BoxStream<'static, Result<CommitStreamResponse, Status>>;
    type ScanStream = BoxStream<'static, Result<ScanResponse, Status>>;
    type WatchStream = BoxStream<'static, Result<WatchResponse, Status>>;

    async fn open_session(
        &self,
        request: Request<OpenSessionRequest>,
    ) -> Result<Response<OpenSessionResponse>, Status> {
        Ok(Response::new(OpenSessionResponse {
            session: self.host.grid(request.metadata()).await?.open_session().await?,
        }))
    }

    async fn commit(&self, request: Request<CommitRequest>) -> Result<Response<CommitResponse>, Status> {
        let (grid, request) = (self.host.grid(request.metadata()).await?, request.into_inner());
        let span = tracing::debug_span!("commit", session = request.session, sequence = request.sequence);
        let decided = grid.submit(vec![request.encode_to_vec().into()]).await;
        let result = decided.instrument(span.clone()).await.pop();
        tracing::debug!(parent: &span, ?result, "decided");
        let version = result.ok_or_else(|| Status::internal("the sequencer gave no verdict"))??;
        Ok(Response::new(CommitResponse { version }))
    }

    async fn commit_stream(
        &self,
        request: Request<Streaming<EncodedBatches>>,
    ) -> Result<Response<Self::CommitStreamStream>, Status> {
        let (metadata, _, mut messages) = request.into_parts();
        let grid = self.host.grid(&metadata).await?;
        let (submitter, (submitted, in_order)) = (grid.clone(), mpsc::channel(MESSAGES_AT_ONCE));
        // A task of its own, so that a caller who stops reading answers cannot sit on the room that others wait for.
        let submitting = AbortOnDropHandle::new(tokio::spawn(async move {
            while let Some(message) = messages.next().await {
                let decided = match message {
                    Ok(message) => Ok(submitter.submit(message.batches).await),
                    Err(status) => Err(status),
                };
                let _ = submitted.send(decided).await;
            }
        }));
        let responses = ReceiverStream::new(in_order).and_then(move |decided| {
            let (grid, _submitting) = (grid.clone(), &submitting);
            decided.map(move |results| {
                let outcomes = results.into_iter().map(Outcome::from).collect();
                Ok(CommitStreamResponse { outcomes, leader: grid.leader_address() })
            })
        });
        Ok(Response::new(self.host.until_stopped(responses)))
    }

    async fn read(&self, request: Request<ReadRequest>) -> Result<Response<ReadResponse>, Status> {
        self.host.grid(request.metadata()).await?.read(request.into_inner()).await.map(Response::new)
    }

    async fn scan(&self, request: Request<ScanRequest>) -> Result<Response<Self::ScanStream>, Status> {
        let pages = self.host.grid(request.metadata()).await?.scan(request.into_inner()).await?;
        Ok(Response::new(self.host.until_stopped(pages.boxed())))
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let responses = self.host.grid(request.metadata()).await?.watch(request.into_inner()).await?;
        Ok(Response::new(self.host.until_stopped(responses.boxed())))
    }
}
