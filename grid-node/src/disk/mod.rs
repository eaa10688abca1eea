//! A node's two RocksDB databases, shared by all of its groups.
//!
//! `log` holds Raft logs and votes, written by one thread with one fsync for whatever is waiting. `state` holds
//! checkpoints. They are apart so that a large checkpoint never delays a commit. Each keeps its bulky values in [`parcels`].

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
}

impl Disk {
    pub fn open(folder: &Path, metrics: &Metrics) -> anyhow::Result<Self> {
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
        })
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
