//! Calls to `MeteringService`, with the client's failover.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use indicatif::ProgressBar;
use jiff::tz::TimeZone;
use tallygrid_client::{Client, Error};
use tallygrid_proto::limits::MESSAGE_BYTES;
use tallygrid_proto::transport::Channel;
use tallygrid_proto::v1::metering_service_client::MeteringServiceClient;
use tallygrid_proto::v1::{CatchUpRequest, DescribeMeteringRequest, DescribeMeteringResponse, ListMetersRequest};
use tonic::{Response, Status, Streaming};

use crate::output::printable;
use crate::stages;

/// Some calls read every stored reading. A node that has stopped is noticed long before this, by its keep-alive.
const LONGEST_CALL: Duration = Duration::from_secs(24 * 3600);
/// How often a wait says what it is waiting for.
const WAIT_REPORT_MS: u32 = 10_000;
/// How often a wait looks for a process that is not ready. Each obstacle is told once.
const OBSTACLE_POLL: Duration = Duration::from_secs(2);

type Stub = MeteringServiceClient<Channel>;

#[derive(Clone)]
pub struct Metering {
    client: Client,
}

impl Metering {
    pub fn new(client: Client) -> Self {
        Self { client }
    }

    /// Sends a request until it has an answer.
    pub async fn call<R: Clone, T, F>(&self, request: R, call: impl Fn(Stub, R) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let stub = |channel| Stub::new(channel).max_decoding_message_size(MESSAGE_BYTES);
        self.client.call_within(LONGEST_CALL, move |channel| call(stub(channel), request.clone())).await
    }

    /// As [`Metering::call`], for a request that may have been stored even if no answer came.
    pub async fn write<R: Clone, T, F>(&self, request: R, call: impl Fn(Stub, R) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        self.call(request, call).await.map_err(|error| match error {
            Error::Unavailable(cause) => Error::Unknown(format!("{cause}; it is safe to run the command again")),
            error => error,
        })
    }

    pub async fn describe(&self) -> Result<DescribeMeteringResponse, Error> {
        self.call(DescribeMeteringRequest {}, rpc!(describe_metering)).await
    }

    /// Those of these meters that the dictionary ever declares `net` or `resets`.
    pub async fn may_fall(&self, meters: Vec<String>) -> Result<BTreeSet<String>> {
        let (mut pages, mut found) =
            (self.call(ListMetersRequest { meters }, rpc!(list_meters)).await?, BTreeSet::new());
        while let Some(page) = next(&mut pages).await? {
            found.extend(page.meters.into_iter().filter(|row| row.net || row.resets).map(|row| row.meter));
        }
        Ok(found)
    }

    /// Returns once totals and baskets hold all that has been stored.
    pub async fn catch_up(&self) -> Result<()> {
        let spinner = ProgressBar::new_spinner().with_message("waiting for totals and baskets");
        spinner.enable_steady_tick(Duration::from_millis(200));
        let wait = async |wait_ms| self.call(CatchUpRequest { wait_ms }, rpc!(catch_up)).await;
        // Each call waits for what was stored before it, so under another feed only the first is sure to end.
        let reporting = async {
            loop {
                let behind = wait(WAIT_REPORT_MS).await?.behind;
                if behind.is_empty() {
                    return Ok(());
                }
                spinner.suspend(|| eprintln!("still waiting: {}", printable(&behind)));
            }
        };
        let explaining = async {
            let mut told = BTreeSet::new();
            loop {
                tokio::time::sleep(OBSTACLE_POLL).await;
                for obstacle in stages::obstacles(&self.client).await {
                    if told.insert(obstacle.clone()) {
                        spinner.suspend(|| eprintln!("{}", printable(&obstacle)));
                    }
                }
            }
        };
        tokio::select! {
            caught_up = wait(0) => Ok(caught_up.map(drop)?),
            reported = reporting => reported,
            never = explaining => never,
        }
    }
}

/// The zone in which local times are read when none is given.
pub fn configured_zone(system: &DescribeMeteringResponse) -> Result<Option<TimeZone>> {
    Ok(system.timezone_configured.then(|| TimeZone::get(&system.timezone)).transpose()?)
}

/// The next page of an answer.
pub async fn next<T>(pages: &mut Streaming<T>) -> Result<Option<T>, Error> {
    Ok(pages.message().await?)
}

/// A method of the service, as [`Metering::call`] takes it.
macro_rules! rpc {
    ($method:ident) => {
        |mut stub, request| async move { stub.$method(request).await }
    };
}
pub(crate) use rpc;
