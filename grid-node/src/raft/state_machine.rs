//! Runs a [`Machine`] for openraft.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{SnapshotOf, StoredMembershipOf};
use openraft::{EntryPayload, RaftSnapshotBuilder, StoredMembership};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Cell, Changes, Checkpoint, Command, Entry, LogId, Machine, Meta, Snapshot, Types, weight};
use crate::disk::blocking;

#[derive(Clone)]
pub struct StateMachine {
    group: Arc<str>,
    cell: Arc<Cell<dyn Machine>>,
    quick_command_bytes: usize,
    checkpoint: Checkpoint,
    /// Held from taking changes until they are saved. Otherwise a slow checkpoint could land on top of a newer one, or
    /// of an installed snapshot.
    saving: Arc<Mutex<()>>,
    /// Tells its replica that something may still write to the machine or the checkpoint.
    _in_use: TaskTrackerToken,
}

impl StateMachine {
    pub async fn open(
        group: &str,
        cell: Arc<Cell<dyn Machine>>,
        checkpoint: Checkpoint,
        users: &TaskTracker,
    ) -> io::Result<Self> {
        let quick_command_bytes = cell.state.lock().machine.quick_command_bytes();
        let (saving, _in_use) = (Arc::default(), users.token());
        let this = Self { group: group.into(), cell, quick_command_bytes, checkpoint, saving, _in_use };
        blocking(move || this.restore().map(|()| this)).await
    }

    fn restore(&self) -> io::Result<()> {
        self.cell.refill(|machine| self.checkpoint.restore(machine))
    }

    fn apply_entry(&self, entry: Entry) -> io::Result<Bytes> {
        let _span = tracing::debug_span!("apply", group = %self.group, index = entry.log_id.index).entered();
        self.cell.change(|state| {
            state.unsaved_bytes += weight(&entry) as u64;
            let reply = match entry.payload {
                EntryPayload::Normal(Command(command)) => state.machine.apply(command)?,
                EntryPayload::Membership(members) => {
                    state.meta.last_membership = StoredMembership::new(Some(entry.log_id), members);
                    Bytes::new()
                }
                EntryPayload::Blank => Bytes::new(),
            };
            state.meta.last_log_id = Some(entry.log_id);
            Ok(reply)
        })
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = Snapshot;
    type SnapshotBuilder = PendingCheckpoint;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembershipOf<Types>)> {
        let meta = self.cell.state.lock().meta.clone();
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let reply = if weight(&entry) > self.quick_command_bytes {
                let this = self.clone();
                blocking(move || this.apply_entry(entry)).await?
            } else {
                self.apply_entry(entry)?
            };
            if let Some(responder) = responder {
                responder.send(reply);
            }
            // A long replay must not keep other groups' heartbeats waiting.
            tokio::task::consume_budget().await;
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> PendingCheckpoint {
        let saving = self.saving.clone().lock_owned().await;
        let this = self.clone();
        let taken = blocking(move || {
            let this = &this;
            let mut changes = this.checkpoint.changes();
            this.cell.change(|state| {
                state.machine.write_changes(&mut changes);
                state.unsaved_bytes = 0;
                Ok((changes, state.meta.clone()))
            })
        });
        let taken = Mutex::new(Some(taken.await));
        PendingCheckpoint { owner: self.clone(), taken, _saving: saving }
    }

    async fn install_snapshot(&mut self, meta: &Meta, snapshot: Snapshot) -> io::Result<()> {
        let _saving = self.saving.lock().await;
        tracing::info!(group = %self.group, index = meta.last_log_id.map(|id| id.index), "installing a snapshot");
        let this = self.clone();
        blocking(move || this.checkpoint.replace(snapshot).and_then(|()| this.restore())).await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Snapshot>>> {
        let snapshot = Snapshot::Stored(self.checkpoint.clone());
        Ok(self.checkpoint.meta()?.map(|meta| openraft::Snapshot { meta, snapshot }))
    }
}

/// Changes that have been taken from a machine, and are yet to be saved.
pub struct PendingCheckpoint {
    owner: StateMachine,
    /// In a mutex only because openraft wants a builder that is `Sync`.
    taken: Mutex<Option<io::Result<(Changes, Meta)>>>,
    _saving: OwnedMutexGuard<()>,
}

impl RaftSnapshotBuilder<Types> for PendingCheckpoint {
    type SnapshotData = Snapshot;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Snapshot>> {
        let (changes, meta) =
            self.taken.get_mut().take().ok_or_else(|| io::Error::other("a checkpoint was built twice"))??;
        let owner = self.owner.clone();
        blocking(move || {
            let owner = &owner; // all of it, with the token that says that it is in use
            owner.checkpoint.save(changes, &meta)?;
            owner.cell.state.lock().machine.changes_saved();
            Ok(openraft::Snapshot { meta, snapshot: Snapshot::Stored(owner.checkpoint.clone()) })
        })
        .await
    }
}
