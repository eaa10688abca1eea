//! What every end-to-end test starts from.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use anyhow::Result;
pub use tallygrid_cluster::{Builder, Cluster, Fault};

const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(20);

/// The `tallygrid` binary, freshly built.
pub fn binary() -> &'static Path {
    static BINARY: LazyLock<PathBuf> = LazyLock::new(|| tallygrid_tests::binary(&[]).expect("the binary builds"));
    &BINARY
}

/// A cluster to start, in a temporary folder and on ports of its own.
pub fn cluster(nodes: u32) -> Builder {
    Cluster::builder(binary()).nodes(nodes)
}

/// Waits for a condition, and panics if it does not come about.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds().await {
        assert!(Instant::now() < deadline, "still waiting after {PATIENCE:?}: {what}");
        tokio::time::sleep(POLL).await;
    }
}
