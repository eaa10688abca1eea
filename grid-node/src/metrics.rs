//! A node's figures for Prometheus.

use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::grid::{Grid, GridHandle};

#[derive(Clone)]
pub struct Metrics {
    pub batches: Counter,
    pub commit_seconds: Histogram,
    pub fsync_seconds: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        let latency = || Histogram::new(exponential_buckets(0.000_05, 2.0, 17));
        Self { batches: Counter::default(), commit_seconds: latency(), fsync_seconds: latency() }
    }
}

impl Metrics {
    pub fn register(&self, registry: &mut Registry, grid: GridHandle) {
        let registry = registry.sub_registry_with_prefix("tallygrid_node");
        registry.register("batches", "Batches that this node has had decided", self.batches.clone());
        registry.register("commit_seconds", "From proposing batches to their verdicts", self.commit_seconds.clone());
        registry.register("fsync_seconds", "One durable write of the Raft logs", self.fsync_seconds.clone());
        registry.register_collector(Box::new(Gauges(grid)));
    }
}

/// The figures that are read when they are asked for.
struct Gauges(GridHandle);

impl std::fmt::Debug for Gauges {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("Gauges")
    }
}

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let Some(grid): Option<Arc<Grid>> = self.0.now() else { return Ok(()) };
        let disk_bytes = grid.disk.log.stored_bytes() + grid.disk.state.stored_bytes();
        for (name, help, value) in [
            ("memory_bytes", "Resident memory of the process", resident_bytes()),
            ("disk_bytes", "Size of the Raft logs and checkpoints, without the journal", Some(disk_bytes)),
        ] {
            if let Some(value) = value {
                ConstGauge::new(value.cast_signed()).encode(encoder.encode_descriptor(
                    name,
                    help,
                    None,
                    MetricType::Gauge,
                )?)?;
            }
        }
        let mut leaders =
            encoder.encode_descriptor("leader", "1 for each group that this node leads", None, MetricType::Gauge)?;
        for group in grid.groups.values() {
            ConstGauge::new(i64::from(group.is_leader()))
                .encode(leaders.encode_family(&[("group", group.id.to_string())])?)?;
        }
        Ok(())
    }
}

fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? << 10)
}
