//! The runtime that every stage of every pipeline runs on.
//!
//! A process has one [`Runtime`], and a named [`Stage`] for each step that it runs. A stage's tasks are supervised,
//! read streams by [`Pull`], and talk through bounded [queues](Stage::queue), so a slow stage slows those before it and
//! the backlog waits in the stream.
//!
//! The runtime keeps work going; it does not make it exactly-once. A task may be dropped at any `await`, and for a
//! moment two processes may both think that they own a partition. So a stage stores its offset in the same atomic write
//! as its results, guarded on the offset that it read, and starts from there.

mod backoff;
mod coordinator;
mod dead_letters;
mod export;
mod leases;
mod metrics;
mod pool;
mod pull;
mod queue;
mod restore;
mod service;
mod stage;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tallygrid_client::Client;
use tallygrid_proto::v1::StageStats;
use tallygrid_proto::v1::stage_service_server::StageServiceServer;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::service::RoutesBuilder;

pub use backoff::Backoff;
pub use coordinator::{PREFIX as KEY_PREFIX, instances, leases};
pub use dead_letters::Rejected;
pub use export::{metrics_routes, stage_json};
pub use pool::{Done, Job, Pool, PoolSize};
pub use pull::{Pull, Run};
pub use queue::{BatchLimit, Receiver, Sender};
pub use restore::Restore;
pub use stage::Stage;

use coordinator::Coordinator;

/// The stages of one process.
#[derive(Clone)]
pub struct Runtime {
    process: Arc<Process>,
    stages: Arc<Mutex<BTreeMap<String, Stage>>>,
}

/// What the stages of a process share.
struct Process {
    grid: Client,
    stop: CancellationToken,
    tasks: TaskTracker,
    coordinator: Coordinator,
    /// What the process still waits for, before it can take a load.
    awaited: Mutex<Vec<Arc<str>>>,
    failure: Mutex<Option<anyhow::Error>>,
}

impl Runtime {
    /// `instance` names this process among those on the grid: use the address that it serves on. One that restarts
    /// under its old name has its partitions back at once. The grid need not be up yet.
    pub fn new(instance: &str, grid: Client, stop: CancellationToken) -> Self {
        let coordinator = Coordinator::new(instance, grid.clone());
        let (awaited, failure) = Default::default();
        let process = Process { grid, stop, tasks: TaskTracker::new(), coordinator, awaited, failure };
        let runtime = Self { process: Arc::new(process), stages: Arc::default() };
        let process = runtime.process.clone();
        Stage::new("runtime", process.clone()).supervise(move || {
            let process = process.clone();
            async move { process.coordinator.run().await }
        });
        runtime
    }

    /// The stage of that name, made on first use.
    pub fn stage(&self, name: &str) -> Stage {
        self.stages.lock().entry(name.into()).or_insert_with(|| Stage::new(name, self.process.clone())).clone()
    }

    pub fn grid(&self) -> &Client {
        &self.process.grid
    }

    pub fn instance(&self) -> &str {
        self.process.coordinator.instance()
    }

    /// The other live processes that run stages.
    pub fn peers(&self) -> Vec<String> {
        self.process.coordinator.view.borrow().iter().flat_map(|view| view.peers.names()).collect()
    }

    /// The other live processes that have named this work to [`Stage::own`].
    pub fn peers_sharing(&self, work: &str) -> Vec<String> {
        self.process
            .coordinator
            .view
            .borrow()
            .iter()
            .flat_map(|view| view.peers.sharing(work))
            .map(Into::into)
            .collect()
    }

    /// Stops the process, for a cause that trying again cannot mend.
    pub fn fail(&self, cause: anyhow::Error) {
        self.process.failure.lock().get_or_insert(cause);
        self.process.stop.cancel();
    }

    /// The first cause given to [`Runtime::fail`], if any.
    pub fn outcome(&self) -> anyhow::Result<()> {
        self.process.failure.lock().take().map_or(Ok(()), Err)
    }

    pub fn add_services(&self, routes: &mut RoutesBuilder) {
        routes.add_service(StageServiceServer::new(self.clone()));
    }

    /// Every stage's figures, with the crashes of the last `window`.
    pub async fn stats(&self, window: Duration) -> Vec<StageStats> {
        let stages: Vec<Stage> = self.stages.lock().values().cloned().collect();
        join_all(stages.iter().map(|stage| stage.stats(window))).await
    }

    /// Cancelled when the process is to stop. Supervised tasks need not look at it: they are dropped.
    pub fn stop_token(&self) -> &CancellationToken {
        &self.process.stop
    }

    /// Keeps the process from being ready until [`Condition::met`]. `what` completes "waiting for ...".
    pub fn condition(&self, what: &str) -> Condition {
        let what: Arc<str> = what.into();
        self.process.awaited.lock().push(what.clone());
        Condition { process: self.process.clone(), what }
    }

    /// Why the process cannot take a load yet, or `None` once it can.
    pub fn not_ready(&self) -> Option<String> {
        if self.is_restoring() {
            return Some(Restore::UNDER_WAY.into());
        }
        let awaited = self.process.awaited.lock();
        let conditions = (!awaited.is_empty()).then(|| format!("waiting for {}", awaited.join(", ")));
        conditions.or_else(|| self.check_not_restoring().err().map(|refusal| refusal.message().into()))
    }

    /// Waits for the stop token and for every task to end, then hands this process's partitions to the others.
    pub async fn stopped(&self) {
        self.process.stop.cancelled().await;
        self.process.tasks.close();
        self.process.tasks.wait().await;
        self.process.coordinator.leave().await;
    }
}

/// Something that must happen once before the process is ready.
#[derive(Clone)]
pub struct Condition {
    process: Arc<Process>,
    what: Arc<str>,
}

impl Condition {
    pub fn met(&self) {
        self.process.awaited.lock().retain(|what| !Arc::ptr_eq(what, &self.what));
    }
}
