//! The services that any gRPC tool expects of a server: health checks and reflection.

use std::time::Duration;

use anyhow::Result;
use futures::stream::{self, BoxStream, StreamExt};
use tallygrid_cluster::Readiness;
use tallygrid_proto::DESCRIPTORS;
use tallygrid_proto::health::health_check_response::ServingStatus;
use tallygrid_proto::health::health_server::{Health, HealthServer};
use tallygrid_proto::health::{HealthCheckRequest, HealthCheckResponse};
use tallygrid_proto::transport::Channel;
use tokio::time::sleep;
use tonic::service::RoutesBuilder;
use tonic::{Request, Response, Status};
use tonic_reflection::server::Builder;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// `own_port` leads to this process.
pub fn add_services(routes: &mut RoutesBuilder, own_port: Channel) -> Result<()> {
    let reflection = || Builder::configure().register_encoded_file_descriptor_set(DESCRIPTORS);
    routes.add_service(HealthServer::new(Probe { own_port }));
    // Many tools still know only the draft.
    routes.add_service(reflection().build_v1()?).add_service(reflection().build_v1alpha()?);
    Ok(())
}

/// Asks this server what `tallygrid status` would ask it, and only when someone wants to know.
#[derive(Clone)]
struct Probe {
    own_port: Channel,
}

impl Probe {
    async fn status(&self) -> ServingStatus {
        match Readiness::ask(self.own_port.clone()).await {
            Ok(Readiness { obstacle: None, .. }) => ServingStatus::Serving,
            _ => ServingStatus::NotServing,
        }
    }

    async fn next_change(&self, last: ServingStatus) -> ServingStatus {
        loop {
            let status = self.status().await;
            if status != last {
                return status;
            }
            sleep(WATCH_INTERVAL).await;
        }
    }
}

#[tonic::async_trait]
impl Health for Probe {
    async fn check(&self, request: Request<HealthCheckRequest>) -> Result<Response<HealthCheckResponse>, Status> {
        if !request.get_ref().service.is_empty() {
            return Err(Status::not_found("a server is ready or not as a whole: leave `service` empty"));
        }
        Ok(Response::new(answer(self.status().await)))
    }

    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn watch(&self, request: Request<HealthCheckRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let statuses = if request.get_ref().service.is_empty() {
            let next = async |(probe, last): (Self, ServingStatus)| {
                let status = probe.next_change(last).await;
                Some((status, (probe, status)))
            };
            stream::unfold((self.clone(), ServingStatus::Unknown), next).boxed()
        } else {
            // The protocol keeps the call open, in case the service appears.
            stream::iter([ServingStatus::ServiceUnknown]).chain(stream::pending()).boxed()
        };
        Ok(Response::new(statuses.map(answer).map(Ok).boxed()))
    }
}

fn answer(status: ServingStatus) -> HealthCheckResponse {
    HealthCheckResponse { status: status.into() }
}
