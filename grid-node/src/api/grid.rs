use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use prost::Message;
use tallygrid_proto::limits::MESSAGE_BATCHES;
use tallygrid_proto::slots::Slots;
use tallygrid_proto::v1::grid_service_server::GridService;
use tallygrid_proto::v1::{
    CommitRequest, CommitResponse, CommitStreamResponse, OpenSessionRequest, OpenSessionResponse, ReadRequest,
    ReadResponse, Reason, ScanRequest, ScanResponse, WatchRequest, WatchResponse,
};
use tallygrid_proto::{EncodedBatch, EncodedBatches};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Request, Response, Status, Streaming};
use tracing::Instrument;

use super::Api;
use crate::grid::Waited;

/// Further messages of one stream wait in the network, as they do once `MESSAGE_BATCHES` batches are unanswered.
const MESSAGES_AT_ONCE: usize = 1024;
/// A stream is ended when a message has waited this long for its caller to take earlier answers.
const ANSWER_WAIT: Duration = Duration::from_secs(5);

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

    async fn commit(&self, request: Request<EncodedBatch>) -> Result<Response<CommitResponse>, Status> {
        let (grid, EncodedBatch(batch)) = (self.host.grid(request.metadata()).await?, request.into_inner());
        let id = || CommitRequest::decode(&*batch).map_or((0, 0), |batch| (batch.session, batch.sequence));
        let span = tracing::debug_span!("commit", session = id().0, sequence = id().1);
        let decided = grid.submit(vec![batch], &mut Waited::default()).await?;
        let outcome = decided.instrument(span.clone()).await.pop();
        let outcome = outcome.ok_or_else(|| Status::internal("the sequencer gave no verdict"))?;
        tracing::debug!(parent: &span, version = outcome.version, code = outcome.code, outcome.reason, "decided");
        match outcome.code.into() {
            Code::Ok => Ok(Response::new(CommitResponse { version: outcome.version, totals: outcome.totals })),
            _ => Err(outcome.into()),
        }
    }

    async fn commit_stream(
        &self,
        request: Request<Streaming<EncodedBatches>>,
    ) -> Result<Response<Self::CommitStreamStream>, Status> {
        let (metadata, _, mut messages) = request.into_parts();
        let grid = self.host.grid(&metadata).await?;
        let slot = grid.capacity.commit_streams.take(1)?;
        let (submitter, (submitted, in_order)) = (grid.clone(), mpsc::channel(MESSAGES_AT_ONCE));
        // A task of its own, so that a caller who stops reading answers cannot sit on the room that others wait for.
        // When it ends, so does the request, and what the network still holds of that is thrown away.
        let submitting = AbortOnDropHandle::new(tokio::spawn(async move {
            let unanswered = Slots::new(MESSAGE_BATCHES as u32, "unanswered batches on a stream", Reason::Overloaded);
            let mut waited = Waited::default();
            while let Some(EncodedBatches { batches }) = messages.message().await? {
                let turn = async {
                    (unanswered.wait_for(batches.len().min(MESSAGE_BATCHES)).await, submitted.reserve().await)
                };
                let Ok((counted, Ok(place))) = timeout(ANSWER_WAIT, turn).await else {
                    return Err(unanswered.refusal());
                };
                place.send((submitter.submit(batches, &mut waited).await?, counted));
            }
            Ok(())
        }));
        let responses = ReceiverStream::new(in_order).then(move |(decided, counted)| {
            let (grid, _slot) = (grid.clone(), &slot);
            decided.map(move |outcomes| {
                drop(counted);
                Ok(CommitStreamResponse { outcomes, leader: grid.leader_address() })
            })
        });
        let failure = stream::once(submitting).filter_map(|ended| std::future::ready(ended.ok().and_then(Result::err)));
        Ok(Response::new(self.host.until_stopped(responses.chain(failure.map(Err)))))
    }

    async fn read(&self, request: Request<ReadRequest>) -> Result<Response<ReadResponse>, Status> {
        self.host.grid(request.metadata()).await?.read(request.into_inner()).await.map(Response::new)
    }

    async fn scan(&self, request: Request<ScanRequest>) -> Result<Response<Self::ScanStream>, Status> {
        let pages = self.host.grid(request.metadata()).await?.scan(request.into_inner()).await?;
        Ok(Response::new(self.host.until_stopped(pages.boxed())))
    }

    async fn watch(&self, request: Request<WatchRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let grid = self.host.grid(request.metadata()).await?;
        let slot = grid.capacity.watches.take(1)?;
        let responses = grid.watch(request.into_inner()).await?.inspect(move |_| _ = &slot);
        Ok(Response::new(self.host.until_stopped(responses.boxed())))
    }
}
