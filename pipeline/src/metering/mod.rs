//! The metering pipeline: readings in, exact totals out.
//!
//! ```text
//! ingest ─► stream `readings` ─┬─► analysis ──one guarded batch──► totals, states, offset
//!                              │     ▲     ▲
//!                              │ enrichment │ histories, for late and doubtful readings
//!                              └─► baskets ─┘
//! ```
//!
//! Totals are a function of the rows in the stream and of the dictionary. `rules` is that function for one series, and
//! `ledger` adds its steps up. Analysis keeps the counters equal to it as rows arrive, and `queries` evaluate it afresh.
//!
//! Deriving a series again, and any question about one, reads its whole history, so both cost time in step with its
//! length. Only the ordinary next reading is constant in cost.

mod analysis;
pub(crate) mod backup;
pub(crate) mod calendar;
pub(crate) mod catalog;
pub mod decimal;
pub(crate) mod dictionary;
mod enrichment;
mod import;
mod ingest;
mod ledger;
mod loads;
pub mod names;
mod packer;
mod queries;
pub mod record;
pub mod row;
mod rules;
mod service;
mod settings;
pub mod stored;
mod table;
mod totals;

use std::sync::Arc;

use anyhow::{Error, Result, anyhow};
use tallygrid_proto::limits::MESSAGE_BYTES;
use tallygrid_proto::v1::analysis_service_server::AnalysisServiceServer;
use tallygrid_proto::v1::enrichment_service_server::EnrichmentServiceServer;
use tallygrid_proto::v1::metering_service_server::MeteringServiceServer;
use tonic::Code;
use tonic::service::RoutesBuilder;
use tonic::service::interceptor::InterceptedService;

pub use analysis::PROGRESS_PREFIX;
pub(crate) use analysis::STAGE as ANALYSIS_STAGE;
pub use dictionary::{ALL, METER};
pub use settings::Settings;
pub(crate) use totals::deltas;

use crate::baskets::Reader;
use crate::runtime::Runtime;
use analysis::{Analysis, Clerk};
use catalog::Catalog;
use enrichment::Enrichment;
use queries::Sources;
use service::Service;

/// The stages that a process runs.
#[derive(Debug, Clone, Copy)]
pub struct Roles {
    pub ingest: bool,
    pub enrichment: bool,
    pub analysis: bool,
}

/// Adds the roles' services, and starts their tasks. The process fails if its settings contradict the stored ones.
pub fn start(
    runtime: &Runtime,
    settings: Settings,
    roles: Roles,
    baskets: Reader,
    routes: &mut RoutesBuilder,
) -> Result<()> {
    settings.check().map_err(Error::msg)?;
    let catalog = Arc::new(Catalog::new(runtime.grid().clone()));
    if roles.ingest || roles.enrichment {
        keep_catalog(runtime, catalog.clone(), settings, roles.ingest);
    }
    if roles.ingest {
        let sources = Arc::new(Sources::new(runtime.grid().clone(), catalog.clone(), baskets.clone()));
        let service = Service { sources, stage: runtime.stage(ingest::STAGE) };
        let server = MeteringServiceServer::new(service).max_decoding_message_size(MESSAGE_BYTES);
        routes.add_service(InterceptedService::new(server, runtime.unless_restoring()));
    }
    let enrichment = roles.enrichment.then(|| Enrichment { catalog, stage: runtime.stage(enrichment::STAGE) });
    if let Some(enrichment) = enrichment.clone() {
        // There is nothing to own. Sharing in the work is how analysis in other processes finds this one.
        enrichment.stage.own(enrichment::STAGE.into(), std::future::pending);
        routes.add_service(EnrichmentServiceServer::new(enrichment).max_decoding_message_size(MESSAGE_BYTES));
    }
    if roles.analysis {
        let (stage, clerk) = (runtime.stage(analysis::STAGE), Clerk::spawn(runtime.grid().clone()));
        let analysis = Analysis { runtime: runtime.clone(), stage, baskets, enrichment, clerk };
        routes.add_service(AnalysisServiceServer::new(analysis.clone()));
        analysis.stage.clone().own_partitions(move |partition| analysis.clone().run(partition));
    }
    Ok(())
}

fn keep_catalog(runtime: &Runtime, catalog: Arc<Catalog>, settings: Settings, is_ingest: bool) {
    let (runtime, adopted) = (runtime.clone(), runtime.condition("the dictionary"));
    let outdated = catalog.clone();
    runtime.on_restore(move || outdated.forget());
    runtime.stage(if is_ingest { ingest::STAGE } else { enrichment::STAGE }).supervise_between_restores(move || {
        let (runtime, catalog, settings, adopted) =
            (runtime.clone(), catalog.clone(), settings.clone(), adopted.clone());
        async move {
            // Enrichment may have been started without the config, so it leaves the defaults for ingest to choose.
            let chooses = is_ingest || settings.timezone.is_some();
            match if chooses { catalog.adopt(&settings).await } else { Ok(()) } {
                Ok(()) => adopted.met(),
                Err(status) if status.code() == Code::FailedPrecondition => {
                    runtime.fail(anyhow!("{}", status.message()))
                }
                Err(status) => return Err(status.into()),
            }
            catalog.follow().await
        }
    });
}
