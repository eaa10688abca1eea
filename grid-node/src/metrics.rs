//! A node's figures for Prometheus.

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::host::HostHandle;
use crate::memory;
use crate::raft::Group;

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
    pub fn register(&self, registry: &mut Registry, host: HostHandle) {
        let registry = registry.sub_registry_with_prefix("tallygrid_node");
        registry.register("batches", "Batches that this node has had decided", self.batches.clone());
        registry.register("commit_seconds", "From proposing batches to their verdicts", self.commit_seconds.clone());
        registry.register("fsync_seconds", "One durable write of the Raft logs", self.fsync_seconds.clone());
        registry.register_collector(Box::new(Gauges(host)));
    }
}

/// The figures that are read when they are asked for.
struct Gauges(HostHandle);

impl std::fmt::Debug for Gauges {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("Gauges")
    }
}

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let Some(host) = self.0.now() else { return Ok(()) };
        let catalog = host.catalog();
        let unheard = catalog.members.iter().filter(|member| !host.is_heard(member.number)).count();
        let disk_bytes = host.disk.log.stored_bytes() + host.disk.state.stored_bytes();
        for (name, help, value) in [
            ("memory_bytes", "Resident memory of the process", memory::resident_bytes()),
            (
                "key_bytes",
                "Estimated memory of the keys in this node's shards",
                Some(host.config.capacity.used_bytes()),
            ),
            (
                "key_limit_bytes",
                "Writes are refused while key_bytes is at or above this",
                Some(host.config.capacity.memory_bytes),
            ),
            ("disk_bytes", "Size of the Raft logs and checkpoints, without the journal", Some(disk_bytes)),
            ("members", "Nodes in the cluster", Some(catalog.members.len() as u64)),
            ("unheard_members", "Nodes that this one has not heard from lately", Some(unheard as u64)),
            (
                "moving_groups",
                "Groups whose replicas are not yet where they belong",
                Some(catalog.moving_groups().into()),
            ),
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
        let mut by_group = |name, help, value: fn(&Group) -> u64| {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            host.replicas().iter().try_for_each(|group| {
                ConstGauge::new(value(group).cast_signed()).encode(family.encode_family(&[("group", &*group.name)])?)
            })
        };
        by_group("leader", "1 for each group that this node leads", |group| group.is_leader().into())?;
        by_group("term", "Each group's Raft term, which rises with every election and hand-over", Group::term)?;
        Ok(())
    }
}
