//! The threads that do the work for each reading.
//!
//! There is one for each core. With a thread for every busy stage and partition instead, a query would queue behind them
//! all at each of its wake-ups.

use std::sync::LazyLock;

use rayon_core::{ThreadPool, ThreadPoolBuilder};
use tokio::task::block_in_place;

static THREADS: LazyLock<ThreadPool> = LazyLock::new(|| {
    ThreadPoolBuilder::new().thread_name(|_| "compute".into()).build().expect("threads can be started")
});

/// Blocks until `work` has had its turn, so each caller has one job in the queue. It must not wait for I/O or a busy lock.
pub fn compute<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    block_in_place(|| THREADS.install(work))
}
