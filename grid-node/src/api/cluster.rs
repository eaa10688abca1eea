use std::time::Duration;

use futures::future::join_all;
use tallygrid_proto::v1::cluster_service_server::ClusterService;
use tallygrid_proto::v1::{Member, StatusRequest, StatusResponse};
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use super::Api;
use crate::disk::blocking;
use crate::grid::Grid;
use crate::layout::GroupId;
use crate::wire::call::Body;

/// How long a group has to show its quorum.
const CONFIRM_TIMEOUT: Duration = Duration::from_millis(500);

#[tonic::async_trait]
impl ClusterService for Api {
    async fn status(&self, request: Request<StatusRequest>) -> Result<Response<StatusResponse>, Status> {
        let grid = self.grid.get().await?;
        let reason = not_ready(&grid).await;
        let (described, digests) = (grid.clone(), request.get_ref().digests);
        Ok(Response::new(StatusResponse {
            node: grid.number,
            ready: reason.is_none(),
            reason: reason.unwrap_or_default(),
            shards: grid.layout.shards,
            partitions: grid.layout.partitions,
            members: (1..)
                .zip(&grid.addresses)
                .map(|(node, address)| Member { node, address: address.clone() })
                .collect(),
            replicas: blocking(move || Ok(described.groups.values().map(|group| group.describe(digests)).collect()))
                .await?,
        }))
    }
}

async fn not_ready(grid: &Grid) -> Option<String> {
    let check = |group: GroupId| async move {
        let is_confirmed =
            matches!(timeout(CONFIRM_TIMEOUT, grid.ask_leader(group, Body::Confirm(true))).await, Ok(Ok(_)));
        (!is_confirmed).then(|| format!("{group} has no leader with a quorum"))
    };
    let checks = grid.layout.placements.iter().map(|placement| check(GroupId::from_code(placement.group)));
    let unconfirmed = join_all(checks).await.into_iter().flatten().next();
    unconfirmed
        .or_else(|| grid.still_joining().map(|group| format!("node {} is still joining {}", grid.number, group.id)))
}
