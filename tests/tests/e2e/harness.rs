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

/// Runs a command whose arguments hold no spaces, and returns its answer as CSV.
pub async fn answer(cluster: &Cluster, command: &str) -> Result<String> {
    cluster.run(&["--format", "csv"].into_iter().chain(command.split(' ')).collect::<Vec<_>>()).await
}

/// The lines of such an answer, without its header.
pub async fn lines(cluster: &Cluster, command: &str) -> Result<Vec<String>> {
    Ok(answer(cluster, command).await?.lines().skip(1).map(Into::into).collect())
}

/// The same, in cells, none of which may hold a comma.
pub async fn table(cluster: &Cluster, command: &str) -> Result<Vec<Vec<String>>> {
    Ok(lines(cluster, command).await?.iter().map(|line| line.split(',').map(Into::into).collect()).collect())
}

/// Waits for a condition, and panics if it does not come about.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds().await {
        assert!(Instant::now() < deadline, "still waiting after {PATIENCE:?}: {what}");
        tokio::time::sleep(POLL).await;
    }
}
