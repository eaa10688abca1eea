//! The stage that places meters in the hierarchy, and analysis's way to it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tallygrid_client::Client;
use tallygrid_proto::limits::MESSAGE_BYTES;
use tallygrid_proto::transport::Channel;
use tallygrid_proto::v1::enrichment_service_client::EnrichmentServiceClient;
use tallygrid_proto::v1::enrichment_service_server::EnrichmentService;
use tallygrid_proto::v1::{AwaitChangesRequest, AwaitChangesResponse, EnrichRequest, EnrichResponse};
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use super::catalog::Catalog;
use crate::runtime::{Runtime, Stage};

pub const STAGE: &str = "enrichment";

const CALL_SERIES: usize = 100_000;
/// Shorter than a client waits for one attempt.
const CHANGES_WAIT: Duration = Duration::from_secs(3);
/// After this long without an answer, the instances are looked up again.
const REMOTE_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Enrichment {
    pub catalog: Arc<Catalog>,
    pub stage: Stage,
}

#[tonic::async_trait]
impl EnrichmentService for Enrichment {
    async fn enrich(&self, request: Request<EnrichRequest>) -> Result<Response<EnrichResponse>, Status> {
        let EnrichRequest { series, change } = request.into_inner();
        if series.len() > CALL_SERIES {
            return Err(Status::invalid_argument(format!("a call takes up to {CALL_SERIES} series")));
        }
        self.stage.unpaused().await;
        let started = Instant::now();
        if self.catalog.dictionary().change() < change {
            self.catalog.refresh().await?;
        }
        let dictionary = self.catalog.dictionary();
        if dictionary.change() < change {
            return Err(Status::not_found(format!("the dictionary has no change {change}")));
        }
        let enriched = dictionary.enrich(&series, change);
        self.stage.record(series.len(), series.len(), started.elapsed());
        Ok(Response::new(enriched))
    }

    async fn await_changes(
        &self,
        request: Request<AwaitChangesRequest>,
    ) -> Result<Response<AwaitChangesResponse>, Status> {
        let after = request.into_inner().after;
        let _ = timeout(CHANGES_WAIT, self.catalog.passed(after)).await;
        Ok(Response::new(self.catalog.dictionary().changes_after(after)))
    }
}

/// Enrichment in this process, or else in whichever others run it.
#[derive(Clone)]
pub enum Enricher {
    Local(Enrichment),
    Remote(Client),
}

impl Enricher {
    pub async fn find(local: Option<Enrichment>, runtime: &Runtime, caller: &Stage) -> Self {
        if let Some(local) = local {
            return Self::Local(local);
        }
        let connect = || async {
            let instances = runtime.peers_sharing(STAGE);
            anyhow::ensure!(!instances.is_empty(), "no process runs enrichment: start `tallygrid service enrichment`");
            Ok(runtime.grid().at(instances, REMOTE_PATIENCE)?)
        };
        Self::Remote(caller.patiently(connect).await)
    }

    pub async fn enrich(&self, series: Vec<String>, change: u32) -> Result<EnrichResponse> {
        let request = &mut EnrichRequest { series, change };
        Ok(match self {
            Self::Local(local) => local.enrich(Request::new(std::mem::take(request))).await?.into_inner(),
            Self::Remote(instances) => {
                instances.call(|channel| async { stub(channel).enrich(request.clone()).await }).await?
            }
        })
    }

    /// Waits for the dictionary to move past a change.
    pub async fn changes_after(&self, after: u32) -> Result<AwaitChangesResponse> {
        let request = AwaitChangesRequest { after };
        loop {
            let changes = match self {
                Self::Local(local) => local.await_changes(Request::new(request)).await?.into_inner(),
                Self::Remote(instances) => {
                    instances.call(|channel| async { stub(channel).await_changes(request).await }).await?
                }
            };
            if changes.change > after {
                return Ok(changes);
            }
        }
    }
}

fn stub(channel: Channel) -> EnrichmentServiceClient<Channel> {
    EnrichmentServiceClient::new(channel).max_decoding_message_size(MESSAGE_BYTES)
}
