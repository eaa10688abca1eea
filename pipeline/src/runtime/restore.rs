//! How running pipelines make way for a restore.
//!
//! A restore says in one key that it is under way. Every process then drops the tasks that work on the grid's data,
//! forgets what it has cached, refuses calls, and says so in its lease. When the key says that the restore is done, the
//! tasks start afresh. So a restore that dies leaves the system visibly stopped, also across restarts.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tallygrid_client::Client;
use tokio::time::{Instant, sleep};
use tonic::service::Interceptor;
use tonic::{Request, Status};

use super::{Runtime, leases};

/// A process that is silent for this long is taken for dead, as it would be by any other.
const HEARING_PATIENCE: Duration = Duration::from_secs(15);
const HEARING_POLL: Duration = Duration::from_millis(20);

/// The latest restore into a keyspace, as JSON under [`Restore::KEY`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restore {
    /// The checksum of the backup.
    pub backup: u64,
    /// Differs each time that the command is run.
    pub run: u64,
    pub done: bool,
}

impl Restore {
    pub const KEY: &str = "runtime/restore";
    pub const UNDER_WAY: &str =
        "a restore is under way, or was interrupted: in that case run `tallygrid restore` again, with the same backup";

    pub fn parse(value: &[u8]) -> Option<Self> {
        serde_json::from_slice(value).ok()
    }

    pub async fn is_under_way(grid: &Client) -> Result<bool> {
        Ok(grid.get(Self::KEY).await?.1.as_deref().and_then(Self::parse).is_some_and(|restore| !restore.done))
    }

    /// Returns once every live process has acted on this state.
    pub async fn heard_by_all(self, grid: &Client) -> Result<()> {
        let deadline = Instant::now() + HEARING_PATIENCE;
        while let Some((instance, _)) = leases(grid).await?.iter().find(|(_, lease)| lease.restore != Some(self)) {
            if Instant::now() >= deadline {
                tracing::warn!("going on without the process at {instance}, which seems to be gone");
                break;
            }
            sleep(HEARING_POLL).await;
        }
        Ok(())
    }
}

impl Runtime {
    pub fn is_restoring(&self) -> bool {
        self.process.coordinator.view.borrow().as_ref().is_some_and(|view| view.is_restoring())
    }

    /// Has `forget` called when a restore begins and when it ends, before any task starts afresh.
    pub fn on_restore(&self, forget: impl Fn() + Send + 'static) {
        self.process.coordinator.on_restore.lock().push(Box::new(forget));
    }

    /// For a service whose answers would be wrong during a restore.
    pub fn unless_restoring(&self) -> impl Interceptor + Clone + use<> {
        let runtime = self.clone();
        move |request: Request<()>| runtime.check_not_restoring().map(|()| request)
    }

    /// A process that has not heard from the grid yet cannot tell, and refuses too.
    pub fn check_not_restoring(&self) -> Result<(), Status> {
        match self.process.coordinator.view.borrow().as_ref().map(|view| view.is_restoring()) {
            Some(false) => Ok(()),
            Some(true) => Err(Status::unavailable(Restore::UNDER_WAY)),
            None => Err(Status::unavailable("waiting for the grid")),
        }
    }
}
