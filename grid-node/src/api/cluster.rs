use std::time::Duration;

use futures::future::join_all;
use tallygrid_proto::v1::cluster_service_server::ClusterService;
use tallygrid_proto::v1::{
    CreateKeyspaceRequest, CreateKeyspaceResponse, DrainNodeRequest, DrainNodeResponse, DropKeyspaceRequest,
    DropKeyspaceResponse, Keyspace, ListKeyspacesRequest, ListKeyspacesResponse, Member, MemberState,
    RemoveNodeRequest, RemoveNodeResponse, Replica, StatusRequest, StatusResponse,
};
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use super::Api;
use crate::disk::blocking;
use crate::grid::Grid;
use crate::host::Host;
use crate::layout::{GroupId, GroupPath, number_of};
use crate::wire::{self, Catalog, call::Body};

/// How long a group has to show its quorum.
const CONFIRM_TIMEOUT: Duration = Duration::from_millis(500);

#[tonic::async_trait]
impl ClusterService for Api {
    async fn status(&self, request: Request<StatusRequest>) -> Result<Response<StatusResponse>, Status> {
        let grid = self.host.grid(request.metadata()).await?;
        let reason = not_ready(&grid).await;
        let (host, catalog, digests) = (grid.host.clone(), grid.host.catalog(), request.get_ref().digests);
        Ok(Response::new(StatusResponse {
            node: host.number,
            ready: reason.is_none(),
            reason: reason.unwrap_or_default(),
            shards: grid.keyspace.shards,
            partitions: grid.keyspace.partitions,
            members: catalog.members.iter().map(|member| describe_member(&host, &catalog, member)).collect(),
            catalog_version: catalog.version,
            moving_groups: catalog.moving_groups(),
            replicas: blocking(move || Ok(describe_replicas(&host, &catalog, digests))).await?,
        }))
    }

    async fn drain_node(&self, request: Request<DrainNodeRequest>) -> Result<Response<DrainNodeResponse>, Status> {
        let DrainNodeRequest { node, undo } = request.into_inner();
        let catalog_version =
            self.set_state(node, if undo { MemberState::Active } else { MemberState::Draining }).await?;
        Ok(Response::new(DrainNodeResponse { catalog_version }))
    }

    async fn remove_node(&self, request: Request<RemoveNodeRequest>) -> Result<Response<RemoveNodeResponse>, Status> {
        let catalog_version = self.set_state(request.get_ref().node, MemberState::Leaving).await?;
        Ok(Response::new(RemoveNodeResponse { catalog_version }))
    }

    async fn list_keyspaces(
        &self,
        _: Request<ListKeyspacesRequest>,
    ) -> Result<Response<ListKeyspacesResponse>, Status> {
        let catalog = self.host.get().await?.latest_catalog().await?;
        let keyspaces = catalog.live_keyspaces().map(|keyspace| describe_keyspace(&catalog, keyspace)).collect();
        Ok(Response::new(ListKeyspacesResponse { keyspaces }))
    }

    async fn create_keyspace(
        &self,
        request: Request<CreateKeyspaceRequest>,
    ) -> Result<Response<CreateKeyspaceResponse>, Status> {
        let CreateKeyspaceRequest { name, shards, partitions } = request.into_inner();
        let host = self.host.get().await?;
        let catalog = host.change_catalog(|catalog| catalog.create_keyspace(&name, shards, partitions)).await?;
        let keyspace = catalog.live_keyspaces().find(|keyspace| keyspace.name == name);
        Ok(Response::new(CreateKeyspaceResponse {
            keyspace: keyspace.map(|keyspace| describe_keyspace(&catalog, keyspace)),
        }))
    }

    async fn drop_keyspace(
        &self,
        request: Request<DropKeyspaceRequest>,
    ) -> Result<Response<DropKeyspaceResponse>, Status> {
        let (host, id) = (self.host.get().await?, request.get_ref().id);
        host.change_catalog(|catalog| catalog.drop_keyspace(id)).await?;
        Ok(Response::new(DropKeyspaceResponse {}))
    }
}

impl Api {
    /// Returns the version of a catalog in which the node has this state.
    async fn set_state(&self, node: u32, state: MemberState) -> Result<u64, Status> {
        let host = self.host.get().await?;
        Ok(host.change_catalog(|catalog| catalog.set_state(node, state, |node| host.is_heard(node))).await?.version)
    }
}

async fn not_ready(grid: &Grid) -> Option<String> {
    let host = &grid.host;
    let check = |group: GroupPath| async move {
        let confirmed = timeout(CONFIRM_TIMEOUT, host.ask_leader(group, Body::Confirm(true))).await;
        let lack = || format!("{} has no leader with a quorum", host.catalog().name_of(group));
        (!matches!(confirmed, Ok(Ok(_)))).then(lack)
    };
    let unconfirmed = join_all(grid.keyspace.groups().map(check)).await.into_iter().flatten().next();
    unconfirmed
        .or_else(|| host.still_joining().map(|group| format!("node {} is still joining {}", host.number, group.name)))
}

fn describe_member(host: &Host, catalog: &Catalog, member: &wire::Member) -> Member {
    let node = member.number;
    let places =
        || catalog.placements.values().filter_map(|group| group.voters.iter().position(|id| number_of(*id) == node));
    Member {
        node,
        address: member.address.clone(),
        zone: member.zone.clone(),
        state: member.state,
        heard: host.is_heard(node),
        replicas: catalog.replicas_on(node).count() as u32,
        leads: places().filter(|place| *place == 0).count() as u32,
    }
}

fn describe_replicas(host: &Host, catalog: &Catalog, with_digests: bool) -> Vec<Replica> {
    let name = |keyspace| catalog.keyspace(keyspace).map(|keyspace| keyspace.name.clone()).unwrap_or_default();
    let mut replicas = host.replicas();
    replicas.sort_by_key(|replica| replica.path == GroupPath::CATALOG);
    replicas
        .iter()
        .map(|replica| Replica { keyspace: name(replica.path.keyspace), ..replica.describe(with_digests) })
        .collect()
}

fn describe_keyspace(catalog: &Catalog, keyspace: &wire::Keyspace) -> Keyspace {
    let sequencer = catalog.placement(GroupId::Sequencer.within(keyspace.number));
    Keyspace {
        name: keyspace.name.clone(),
        id: keyspace.number,
        shards: keyspace.shards,
        partitions: keyspace.partitions,
        sequencer_nodes: sequencer.iter().flat_map(|placement| &placement.voters).map(|id| number_of(*id)).collect(),
    }
}
