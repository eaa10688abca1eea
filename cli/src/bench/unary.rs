//! Calls as a plain generated stub makes them: unary, on a connection of its own.

use prost::Message;
use tallygrid_client::{Batch, Client};
use tallygrid_proto::transport::{Channel, Connector};
use tallygrid_proto::v1::grid_service_client::GridServiceClient;
use tallygrid_proto::v1::{CommitRequest, OpenSessionRequest};

pub struct Stub {
    pub grid: GridServiceClient<Channel>,
    session: u64,
    sequence: u64,
}

impl Stub {
    pub async fn connect(connector: &Connector, address: &str) -> anyhow::Result<Self> {
        let mut grid = GridServiceClient::new(connector.channel(address)?);
        let session = grid.open_session(OpenSessionRequest {}).await?.into_inner().session;
        Ok(Self { grid, session, sequence: 0 })
    }

    /// The encoded request, under the next id.
    pub fn request(&mut self, batch: Batch) -> Vec<u8> {
        self.sequence += 1;
        batch.into_request(self.session, self.sequence)
    }

    pub async fn commit(&mut self, batch: Batch) -> anyhow::Result<()> {
        let request = CommitRequest::decode(&*self.request(batch))?;
        self.grid.commit(request).await?;
        Ok(())
    }
}

/// The given address that leads the sequencer, or else the first.
pub async fn best_address<'a>(client: &Client, addresses: &'a [String]) -> anyhow::Result<&'a str> {
    let status = client.status().await?;
    let leader = status.replicas.iter().find(|replica| replica.group == "sequencer").map(|replica| replica.leader);
    let leader = status.members.iter().find(|member| Some(member.node) == leader);
    let given = addresses.iter().find(|address| leader.is_some_and(|leader| leader.address == **address));
    Ok(given.unwrap_or(&addresses[0]))
}
