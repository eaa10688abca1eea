use std::any::Any;

use bytes::Bytes;
use openraft::StorageError;
use openraft::testing::log::{StoreBuilder, Suite};
use tempfile::TempDir;

use super::log_store::LogStore;
use super::state_machine::StateMachine;
use super::{Cell, Checkpoint, Types};
use crate::disk::{Bulk, Database, Disk, Role};
use crate::layout::GroupId;
use crate::metrics::Metrics;
use crate::raft::Machine;
use crate::shard::Shard;

struct Stores;

impl StoreBuilder<Types, LogStore, StateMachine, TempDir> for Stores {
    async fn build(&self) -> Result<(TempDir, LogStore, StateMachine), StorageError<Types>> {
        let folder = tempfile::tempdir().unwrap();
        let disk = Disk::open(folder.path(), Bulk::new(0), &Metrics::default()).unwrap();
        disk.check_parcels().unwrap();
        let group = GroupId::Shard(0).within(1);
        let checkpoint = Checkpoint::new(group, disk.state.clone(), disk.bulk);
        let machine =
            StateMachine::open("shard-0", Cell::new(Shard::default()), checkpoint, &Default::default()).await.unwrap();
        Ok((folder, LogStore::open(group, disk).unwrap(), machine))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_stores_pass_openrafts_own_suite() {
    Suite::test_all(Stores).await.unwrap();
}

/// Saves a machine's changes time after time, and restores others from them.
pub struct Saver {
    pub checkpoint: Checkpoint,
    _folder: TempDir,
}

impl Saver {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let database = Database::open(folder.path(), Role::State).unwrap();
        database.check_parcels().unwrap();
        Self {
            checkpoint: Checkpoint::new(GroupId::Sequencer.within(1), database.into(), Bulk::new(0)),
            _folder: folder,
        }
    }

    /// Checkpoints `machine`, and restores a copy from all that has been saved.
    pub fn save_and_restore<M: Machine>(&self, machine: &mut M) -> M {
        let mut changes = self.checkpoint.changes();
        machine.write_changes(&mut changes);
        self.checkpoint.save(changes, &super::Meta::default()).unwrap();
        machine.changes_saved();
        let mut copy = machine.emptied();
        self.checkpoint.restore(&mut *copy).unwrap();
        assert_eq!(copy.digest(), machine.digest());
        *(copy as Box<dyn Any>).downcast().unwrap()
    }
}

pub fn encoded(message: &impl prost::Message) -> Bytes {
    message.encode_to_vec().into()
}
