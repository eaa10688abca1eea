//! Raw readings: sharded into baskets, each copied to several servers, and read back whole.
//!
//! ```text
//! stream ─► router ─► writer ─► store ─► reader
//!             ▲         ▲                  ▲
//!             └──── sharding config ───────┘
//! ```
//!
//! A reading's month gives a period of the [`config`], and its meter one of the period's baskets. That never changes;
//! only which servers have a copy does. A server is a store and its [`writer`]. Each has its own offsets in the stream,
//! and a [`ledger`] that is stored with its rows and says exactly which it has. A [`Reader`] is answered only by a copy
//! whose ledger covers what it asks for.
//!
//! Not provided: the rows of an open period cannot be split into more baskets, and no row is ever deleted.

pub(crate) mod backup;
mod changes;
mod codec;
mod config;
mod homes;
mod ledger;
mod month;
mod placement;
mod reader;
mod router;
mod rows;
mod servers;
mod service;
mod stores;
#[cfg(test)]
mod tests;
mod transfer;
mod upkeep;
mod writer;

use std::sync::Arc;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use tallygrid_proto::limits::MESSAGE_BYTES;
use tallygrid_proto::v1::BasketServer;
use tallygrid_proto::v1::basket_writer_service_server::BasketWriterServiceServer;
use tallygrid_proto::v1::sharding_service_server::ShardingServiceServer;
use tonic::service::RoutesBuilder;

pub use changes::settings_in_words;
pub use reader::{ReadError, Reader, Scan};

use crate::metering::names::check_label;
use crate::runtime::Runtime;
use crate::store::StoreUrl;
use config::Directory;
use router::Router;
use servers::Servers;
use upkeep::Upkeep;
use writer::Writer;

pub(crate) const WRITER_STAGE: &str = "writer";
const SERVER_NAME_BYTES: usize = 128;

/// What one process does for the baskets.
pub struct Settings {
    /// One server for each. With none, the process has no writer.
    pub stores: Vec<StoreUrl>,
    /// Names the process across restarts. Its servers are named after it.
    pub name: String,
    /// The least number of copies of a basket. It counts when the first server starts, and when a lone node gains a second.
    pub copies: u32,
    /// Keeps the process's servers for the members that are pinned to this group.
    pub group: String,
    pub router: bool,
}

/// Starts a process's router and writers, and returns a reader that calls its own servers directly.
pub fn start(runtime: &Runtime, settings: Settings, routes: &mut RoutesBuilder) -> Result<Reader> {
    let Settings { stores, name, copies, group, router } = settings;
    ensure!(copies > 0, "a basket needs at least one copy");
    check_label("server's name", &name, SERVER_NAME_BYTES).map_err(anyhow::Error::msg)?;
    let directory = Directory::new(runtime.grid().clone());
    let new_writer = |name| Arc::new(Writer::new(name, runtime.stage(WRITER_STAGE)));
    let writers: Vec<_> = server_names(&name, &stores).into_iter().map(new_writer).collect();
    let servers = Servers::new(directory.clone(), &writers);
    let reader = Reader::over(servers.clone());
    if stores.is_empty() && !router {
        return Ok(reader);
    }
    routes.add_service(ShardingServiceServer::new(servers.clone()));
    routes.add_service(BasketWriterServiceServer::new(servers.clone()).max_decoding_message_size(MESSAGE_BYTES));
    let stage = runtime.stage(if router { "router" } else { WRITER_STAGE });
    stage.supervise(move || {
        let directory = directory.clone();
        async move { directory.follow().await }
    });

    for (writer, url) in writers.iter().cloned().zip(stores) {
        let entry = BasketServer {
            address: runtime.instance().into(),
            store: url.to_string(),
            group: group.clone(),
            own_router: router,
            drained: false,
        };
        let opened = runtime.condition(&format!("the store {url}"));
        let upkeep = Upkeep { writer, servers: servers.clone(), url, entry, copies, opened };
        let stage = runtime.stage(WRITER_STAGE);
        stage.clone().supervise(move || {
            let (upkeep, stage) = (upkeep.clone(), stage.clone());
            async move { upkeep.run(&stage).await }
        });
    }
    if router {
        let (staffed, waiter) = (
            runtime.condition(
                "a basket server for each copy (start another writer, or see `tallygrid baskets set --copies`)",
            ),
            reader.clone(),
        );
        stage.supervise(move || {
            let (staffed, waiter) = (staffed.clone(), waiter.clone());
            async move {
                waiter.registered().await;
                staffed.met();
                Ok(())
            }
        });
        start_router(Router { servers, homes: reader.homes.clone(), stage }, &writers);
    }
    Ok(reader)
}

fn start_router(router: Router, writers: &[Arc<Writer>]) {
    for writer in writers {
        let (own, server) = (router.clone(), writer.name.clone());
        router.stage.supervise_between_restores(move || {
            let (router, server) = (own.clone(), server.clone());
            async move {
                let partitions = 0..router.servers.directory.grid.status().await?.partitions;
                try_join_all(partitions.map(|partition| router.feed(&server, partition))).await.map(drop)
            }
        });
    }
    router.stage.clone().own_partitions(move |partition| {
        let router = router.clone();
        async move { router.feed_others(partition).await }
    });
}

/// `node-1`, `node-1-postgres`, `node-1-postgres-2`: a store of another kind is another server, so that changing a
/// process's store never puts an empty one in the place of the rows.
fn server_names(process: &str, stores: &[StoreUrl]) -> Vec<String> {
    let kind = |url: &StoreUrl| match url {
        StoreUrl::Embedded(_) => "",
        StoreUrl::Postgres(_) => "-postgres",
        StoreUrl::ClickHouse(_) => "-clickhouse",
    };
    let name = |(at, url)| match stores[..at].iter().filter(|earlier| kind(earlier) == kind(url)).count() {
        0 => format!("{process}{}", kind(url)),
        earlier => format!("{process}{}-{}", kind(url), earlier + 1),
    };
    stores.iter().enumerate().map(name).collect()
}
