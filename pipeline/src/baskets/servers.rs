//! Calls to basket servers by name: direct within a process, and over gRPC between them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tallygrid_proto::limits::MESSAGE_BYTES;
use tallygrid_proto::transport::Channel;
use tallygrid_proto::v1::basket_writer_service_client::BasketWriterServiceClient;
use tallygrid_proto::v1::{
    BasketDemand, BasketServerReport, ReadBasketRequest, ReadBasketResponse, ReportBasketsRequest, WriteBasketsRequest,
};
use tokio::time::timeout;
use tonic::{Response, Status};

use super::changes::Reports;
use super::config::Directory;
use super::placement::Space;
use super::rows::Rows;
use super::writer::Writer;

/// A report comes from memory, so a server that takes longer than this over its wait counts as away.
const REPORT_TIMEOUT: Duration = Duration::from_secs(1);
/// For calls that reach the store. A server that is dead or paused is noticed sooner, by the connection's keepalive.
pub const STORE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub struct Servers {
    pub directory: Directory,
    local: Arc<BTreeMap<String, Arc<Writer>>>,
    /// By address.
    channels: Arc<Mutex<BTreeMap<String, Channel>>>,
}

impl Servers {
    pub fn new(directory: Directory, local: &[Arc<Writer>]) -> Self {
        let local = local.iter().map(|writer| (writer.name.clone(), writer.clone())).collect();
        Self { directory, local: Arc::new(local), channels: Arc::default() }
    }

    pub fn local(&self, server: &str) -> Option<&Arc<Writer>> {
        self.local.get(server)
    }

    pub async fn report(&self, demand: BasketDemand, sync: bool) -> Result<BasketServerReport, Status> {
        if let Some(writer) = self.local(&demand.server) {
            return writer.report(&demand, sync).await;
        }
        let limit = if sync { STORE_TIMEOUT } else { REPORT_TIMEOUT + Duration::from_millis(demand.wait_ms.into()) };
        let mut client = self.client(&demand.server)?;
        let response =
            within(limit, client.report_baskets(ReportBasketsRequest { demand: Some(demand), sync })).await?;
        Ok(response.report.unwrap_or_default())
    }

    /// Asks every server, each waiting for `offsets` for up to `wait`.
    pub async fn reports(&self, offsets: &[u64], wait: Duration) -> Reports {
        let ask = async |server: &String| {
            let report = self.report(demand(server, offsets, wait), false).await;
            let away = |status: Status| BasketServerReport { away: status.message().into(), ..Default::default() };
            (server.clone(), report.unwrap_or_else(away))
        };
        join_all(self.directory.current().config.servers.keys().map(ask)).await.into_iter().collect()
    }

    /// The request's own `baskets` are left empty: `rows` are encoded only if they must travel.
    pub async fn write(&self, mut request: WriteBasketsRequest, rows: Vec<Rows>) -> Result<(), Status> {
        if let Some(writer) = self.local(&request.server) {
            return writer.write(&request, rows).await;
        }
        request.baskets = rows.iter().map(Rows::to_wire).collect();
        within(STORE_TIMEOUT, self.client(&request.server)?.write_baskets(request)).await.map(drop)
    }

    pub async fn read(&self, request: ReadBasketRequest) -> Result<ReadBasketResponse, Status> {
        let server = request.demand.as_ref().map_or("", |demand| &demand.server);
        match self.local(server) {
            Some(writer) => writer.read(request).await,
            None => within(STORE_TIMEOUT, self.client(server)?.read_basket(request)).await,
        }
    }

    fn client(&self, server: &str) -> Result<BasketWriterServiceClient<Channel>, Status> {
        let sharding = self.directory.current();
        let entry = sharding.config.servers.get(server).ok_or_else(|| Status::unavailable("it has been removed"))?;
        let connector = self.directory.grid.connector();
        let mut channels = self.channels.lock();
        let channel = match channels.get(&entry.address) {
            Some(channel) => channel.clone(),
            None => connector.channel(&entry.address).map_err(|error| Status::unavailable(error.to_string()))?,
        };
        channels.insert(entry.address.clone(), channel.clone());
        Ok(BasketWriterServiceClient::new(channel).max_decoding_message_size(MESSAGE_BYTES))
    }
}

/// Asks a server for everything before `offsets`.
pub fn demand(server: &str, offsets: &[u64], wait: Duration) -> BasketDemand {
    BasketDemand { server: server.into(), to: offsets.into(), wait_ms: wait.as_millis() as u32, ..Default::default() }
}

pub fn space(reports: &Reports) -> Space {
    let answered = reports.iter().filter(|(_, report)| report.ledger.is_some());
    answered.map(|(server, report)| (server.clone(), report.free_bytes)).collect()
}

async fn within<T>(limit: Duration, call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Status> {
    let answer = timeout(limit, call).await.map_err(|_| Status::unavailable("it does not answer"))?;
    answer.map(Response::into_inner)
}
