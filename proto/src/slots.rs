//! A limit on what a server has in hand at once.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;

use crate::v1::Reason;

/// Slots that are taken until this is dropped.
pub type Taken = OwnedSemaphorePermit;

#[derive(Debug, Clone)]
pub struct Slots {
    free: Arc<Semaphore>,
    limit: u32,
    what: &'static str,
    reason: Reason,
}

impl Slots {
    /// `what` names them, in the plural, for the refusal.
    pub fn new(limit: u32, what: &'static str, reason: Reason) -> Self {
        Self { free: Arc::new(Semaphore::new(limit as usize)), limit, what, reason }
    }

    /// Takes some now, or refuses.
    pub fn take(&self, count: usize) -> Result<Taken, Status> {
        self.try_take(count).ok_or_else(|| self.refusal())
    }

    pub fn try_take(&self, count: usize) -> Option<Taken> {
        self.free.clone().try_acquire_many_owned(count.try_into().ok()?).ok()
    }

    /// Takes some once they are free, in turn with others who wait. More than the limit never are.
    pub async fn wait_for(&self, count: usize) -> Taken {
        let taken = self.free.clone().acquire_many_owned(count.try_into().unwrap_or(u32::MAX)).await;
        taken.expect("the semaphore is never closed")
    }

    pub fn refusal(&self) -> Status {
        self.reason.status(format!("the node is at its limit of {} {}: try again", self.limit, self.what))
    }
}
