//! A node's two RocksDB databases, shared by all of its groups.
//!
//! `log` holds Raft logs and votes, written by one thread with one fsync for whatever is waiting. `state` holds
//! checkpoints. They are apart so that a large checkpoint never delays a commit. Each keeps its bulky values in
//! [`parcels`].

mod database;
mod log_writer;
mod parcels;

use std::io;
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;

pub use database::{Database, Edits, Role, damaged};
pub use log_writer::LogWriter;

use crate::metrics::Metrics;

#[derive(Clone)]
pub struct Disk {
    pub log: Arc<Database>,
    pub log_writer: LogWriter,
    pub state: Arc<Database>,
    pub bulk: Bulk,
}

/// What counts as bulky. It goes by the size of checkpoints, so that tests with small ones meet parcels too.
#[derive(Clone, Copy)]
pub struct Bulk {
    checkpoint_bytes: usize,
}

impl Bulk {
    pub fn new(checkpoint_bytes: u64) -> Self {
        Self { checkpoint_bytes: checkpoint_bytes.min(16 << 20) as usize }
    }

    /// Whether a log entry costs the database more than a further fsync does.
    pub fn includes_entry(self, bytes: usize) -> bool {
        bytes >= (self.checkpoint_bytes / 64).max(16 << 10)
    }

    /// Whether some rows of a checkpoint are so large a part of it that they cannot keep much other space from
    /// returning, and each worth the memory that lists it.
    pub fn includes_rows(self, count: usize, bytes: usize) -> bool {
        bytes >= (self.checkpoint_bytes / 4).max(count * (self.checkpoint_bytes / 1024))
    }
}

impl Disk {
    pub fn open(folder: &Path, bulk: Bulk, metrics: &Metrics) -> anyhow::Result<Self> {
        let (log_folder, state_folder) = (folder.join("log"), folder.join("state"));
        let cannot_open = || format!("cannot open the data in {}", folder.display());
        let log = Database::open(&log_folder, Role::Log).with_context(cannot_open)?;
        if !log.is_unused() && !Database::exists(&state_folder) {
            return Err(damaged("the checkpoints are missing")).with_context(cannot_open);
        }
        let state = Database::open(&state_folder, Role::State).with_context(cannot_open)?;
        if log.is_unused() && !state.is_unused() {
            return Err(damaged("the log is missing")).with_context(cannot_open);
        }
        let log = Arc::new(log);
        Ok(Self {
            log_writer: LogWriter::spawn(log.clone(), metrics.fsync_seconds.clone())?,
            log,
            state: Arc::new(state),
            bulk,
        })
    }

    /// As [`Database::check_parcels`].
    pub fn check_parcels(&self) -> io::Result<()> {
        self.log.check_parcels().and_then(|()| self.state.check_parcels())
    }
}

/// Runs disk work away from the runtime's workers.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Decodes a stored message.
pub fn decode<M: prost::Message + Default>(stored: impl bytes::Buf) -> io::Result<M> {
    M::decode(stored).map_err(damaged)
}

/// Reads the big-endian number that ends a stored key.
pub fn trailing_number(key: &[u8]) -> io::Result<u64> {
    key.last_chunk().map(|bytes| u64::from_be_bytes(*bytes)).ok_or_else(|| damaged("a stored key is too short"))
}
