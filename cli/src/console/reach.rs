//! Finds the system's processes, and remembers them for when the grid cannot say.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tallygrid_client::{Channel, Client, Error};
use tallygrid_pipeline::runtime;
use tallygrid_proto::v1::metering_service_client::MeteringServiceClient;
use tallygrid_proto::v1::{DescribeMeteringRequest, DescribeMeteringResponse, Member};
use tokio::time::timeout;
use tonic::{Code, Response, Status};

use crate::metering::Metering;

/// For figures that a server has in memory. A node without a quorum needs half a second to say so.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(1500);
/// Past this many connections, all are opened afresh, so that those to departed processes do not pile up.
const CONNECTIONS: usize = 512;

pub struct Reach {
    /// This process's own.
    pub address: String,
    pub grid: Client,
    pub members: Mutex<Vec<Member>>,
    /// By keyspace.
    processes: Mutex<BTreeMap<String, Vec<String>>>,
    clients: Mutex<BTreeMap<String, Client>>,
}

/// A call's outcome, unless it takes too long for a live view.
pub async fn promptly<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T> {
    Ok(timeout(ANSWER_TIMEOUT, call).await.ok().context("no answer")??)
}

impl Reach {
    pub fn new(address: &str, grid: Client) -> Self {
        let (members, processes, clients) = Default::default();
        Self { address: address.into(), grid, members, processes, clients }
    }

    /// A client of one process, which tries each call once.
    pub fn client(&self, address: &str, keyspace: &str) -> Result<Client, Error> {
        let mut clients = self.clients.lock();
        if !clients.contains_key(address) {
            if clients.len() >= CONNECTIONS {
                clients.clear();
            }
            clients.insert(address.into(), self.grid.at([address], Duration::ZERO)?);
        }
        Ok(clients[address].in_keyspace(keyspace))
    }

    /// The addresses of the processes that run stages in a keyspace, with this one's first.
    pub async fn processes(&self, keyspace: &str) -> Result<Vec<String>> {
        match promptly(runtime::instances(&self.grid.in_keyspace(keyspace))).await {
            Ok(mut addresses) => {
                addresses.sort_by_key(|address| *address != self.address);
                self.processes.lock().insert(keyspace.into(), addresses.clone());
                Ok(addresses)
            }
            Err(error) => self.processes.lock().get(keyspace).cloned().ok_or(error.context("the grid cannot be read")),
        }
    }

    /// The first process that answers a call, and its answer. `None` if no process offers the service.
    pub async fn first_to_answer<T, F>(&self, keyspace: &str, call: fn(Channel) -> F) -> Result<Option<(Client, T)>>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let mut failure = None;
        for address in self.processes(keyspace).await? {
            let client = self.client(&address, keyspace)?;
            match client.call(call).await {
                Ok(answer) => return Ok(Some((client, answer))),
                Err(Error::Refused(status)) if status.code() == Code::Unimplemented => {}
                Err(error) => failure = Some(anyhow::Error::new(error).context(address)),
            }
        }
        failure.map_or(Ok(None), Err)
    }

    /// A process with the ingest role, if there is one.
    pub async fn metering(&self, keyspace: &str) -> Result<Option<(Metering, DescribeMeteringResponse)>> {
        let describe =
            |channel| async { MeteringServiceClient::new(channel).describe_metering(DescribeMeteringRequest {}).await };
        Ok(self.first_to_answer(keyspace, describe).await?.map(|(client, system)| (Metering::new(client), system)))
    }
}
