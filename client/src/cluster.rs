//! A cluster's nodes and keyspaces.

use std::time::Duration;

use tallygrid_proto::v1::cluster_service_client::ClusterServiceClient;
use tallygrid_proto::v1::{
    CreateKeyspaceRequest, DrainNodeRequest, DropKeyspaceRequest, Keyspace, ListKeyspacesRequest, MemberState,
    RemoveNodeRequest,
};

use crate::{Client, Error};

const POLL: Duration = Duration::from_millis(100);

impl Client {
    pub async fn keyspaces(&self) -> Result<Vec<Keyspace>, Error> {
        let list = |channel| async { ClusterServiceClient::new(channel).list_keyspaces(ListKeyspacesRequest {}).await };
        Ok(self.call(list).await?.keyspaces)
    }

    /// Creates a keyspace, unless it exists. Numbers that are not given are those of the default keyspace.
    pub async fn create_keyspace(
        &self,
        name: &str,
        shards: Option<u32>,
        partitions: Option<u32>,
    ) -> Result<Keyspace, Error> {
        let (shards, partitions) = (shards.unwrap_or(0), partitions.unwrap_or(0));
        let request = CreateKeyspaceRequest { name: name.into(), shards, partitions };
        let create = |channel| async { ClusterServiceClient::new(channel).create_keyspace(request.clone()).await };
        Ok(self.call(create).await?.keyspace.unwrap_or_default())
    }

    /// Deletes a keyspace with all its keys and streams, and never a later one of the same name.
    pub async fn drop_keyspace(&self, keyspace: &Keyspace) -> Result<(), Error> {
        let request = DropKeyspaceRequest { id: keyspace.id };
        self.call(|channel| async { ClusterServiceClient::new(channel).drop_keyspace(request).await }).await.map(drop)
    }

    /// Begins to move a node's replicas to others. This and the next two return a version for [`Self::wait_for_moves`].
    pub async fn drain_node(&self, node: u32) -> Result<u64, Error> {
        self.drain(DrainNodeRequest { node, undo: false }).await
    }

    pub async fn undrain_node(&self, node: u32) -> Result<u64, Error> {
        self.drain(DrainNodeRequest { node, undo: true }).await
    }

    /// Begins to drain a node, after which the cluster forgets it.
    pub async fn remove_node(&self, node: u32) -> Result<u64, Error> {
        let remove =
            |channel| async { ClusterServiceClient::new(channel).remove_node(RemoveNodeRequest { node }).await };
        Ok(self.call(remove).await?.catalog_version)
    }

    /// Waits, for as long as it takes, until the changes up to a version of the catalog have been carried out. `tell`
    /// hears how many groups are still moving.
    pub async fn wait_for_moves(&self, catalog_version: u64, tell: impl Fn(u32)) -> Result<(), Error> {
        loop {
            let status = self.status().await?;
            let is_anyone_leaving = status.members.iter().any(|member| member.state() == MemberState::Leaving);
            if status.catalog_version >= catalog_version && status.moving_groups == 0 && !is_anyone_leaving {
                return Ok(());
            }
            tell(status.moving_groups);
            tokio::time::sleep(POLL).await;
        }
    }

    async fn drain(&self, request: DrainNodeRequest) -> Result<u64, Error> {
        let drain = |channel| async { ClusterServiceClient::new(channel).drain_node(request).await };
        Ok(self.call(drain).await?.catalog_version)
    }
}
