//! Lets the local cluster break a node's network. Other servers have none of this in their path.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use tallygrid_node::{LinkFault, LinkFaults};
use tallygrid_proto::v1::fault_service_server::{FaultService, FaultServiceServer};
use tallygrid_proto::v1::{FaultyLink, SetFaultsRequest, SetFaultsResponse};
use tonic::Status;
use tonic::service::Routes;

use super::gate::Gate;

pub struct Faults {
    links: LinkFaults,
    cut_clients: AtomicBool,
    /// The bits of an `f64`.
    drop_replies: AtomicU64,
}

impl Faults {
    /// Adds the service that sets faults, and puts them in the way of every client's call.
    pub fn install(routes: Routes, links: LinkFaults) -> Routes {
        let faults = Arc::new(Self { links, cut_clients: false.into(), drop_replies: 0.into() });
        let router = routes.add_service(FaultServiceServer::from_arc(faults.clone())).into_axum_router();
        router.layer(middleware::from_fn_with_state(faults, intercept)).into()
    }

    fn pass_request(&self) -> Result<(), Status> {
        if self.cut_clients.load(Relaxed) {
            Err(Status::unavailable("injected fault: clients are cut off"))
        } else {
            Ok(())
        }
    }

    fn pass_reply(&self) -> Result<(), Status> {
        if fastrand::f64() < f64::from_bits(self.drop_replies.load(Relaxed)) {
            return Err(Status::unavailable("injected fault: the reply was lost"));
        }
        self.pass_request()
    }
}

#[tonic::async_trait]
impl FaultService for Faults {
    async fn set_faults(
        &self,
        request: tonic::Request<SetFaultsRequest>,
    ) -> Result<tonic::Response<SetFaultsResponse>, Status> {
        let request = request.into_inner();
        let fault =
            |link: &FaultyLink| LinkFault { blocked: link.blocked, delay: Duration::from_millis(link.delay_ms.into()) };
        self.links.set(request.links.iter().map(|link| (link.peer, fault(link))).collect());
        self.cut_clients.store(request.cut_clients, Relaxed);
        self.drop_replies.store(request.drop_replies.to_bits(), Relaxed);
        tracing::info!(?request, "faults changed");
        Ok(SetFaultsResponse {}.into())
    }
}

async fn intercept(State(faults): State<Arc<Faults>>, request: Request, next: Next) -> Response {
    if !is_from_client(request.uri().path()) {
        return next.run(request).await;
    }
    if let Err(status) = faults.pass_request() {
        return status.into_http();
    }
    let gate = |body: Body, pass: fn(&Faults) -> Result<(), Status>| {
        let faults = faults.clone();
        Body::new(Gate::new(body, move || pass(&faults)))
    };
    let response = next.run(request.map(|body| gate(body, Faults::pass_request))).await;
    // A refusal has no body: its status is among the headers.
    let is_refusal = response.headers().contains_key(Status::GRPC_STATUS);
    match is_refusal.then(|| faults.pass_reply()) {
        Some(Err(status)) => status.into_http(),
        Some(Ok(())) => response,
        None => response.map(|body| gate(body, Faults::pass_reply)),
    }
}

/// Nodes talk to each other through another package, and the cluster's own controls must keep working.
fn is_from_client(path: &str) -> bool {
    const CONTROLS: [&str; 3] = ["FaultService/SetFaults", "ClusterService/Status", "StageService/GetReadiness"];
    path.strip_prefix("/tallygrid.v1.").is_some_and(|call| !CONTROLS.contains(&call))
}
