//! Runs with names: failures that other systems have shipped, and bugs planted in this one.

/// A name, what it is after, and the options of its run.
pub struct Scenario {
    pub name: &'static str,
    pub about: &'static str,
    pub options: &'static str,
}

const fn scenario(name: &'static str, about: &'static str, options: &'static str) -> Scenario {
    Scenario { name, about, options }
}

/// docs/chaos.md says which system had each failure.
#[rustfmt::skip]
pub const SCENARIOS: &[Scenario] = &[
    scenario("snapshot-purge-race", "checkpoints and purges race with replication under a heavy load",
        "--workloads ballast,counters --faults slow,pause,lag --checkpoint-bytes 1000000"),
    scenario("power-loss", "every node loses its unsynced writes at once",
        "--faults power-loss"),
    scenario("power-loss-with-delays", "one node loses unsynced writes, and may resume in its old term, while others are slow",
        "--faults minority-power-loss,slow,pause"),
    scenario("lone-node-power-loss", "a cluster of one loses power just after a write",
        "--faults power-loss --nodes 1"),
    scenario("damaged-minority", "a node's files are cut short, corrupted or deleted",
        "--faults damage,kill"),
    scenario("crash-under-load", "nodes die in the middle of applying and checkpointing",
        "--workloads ballast,transfers --faults kill,kill-all,minority-power-loss --checkpoint-bytes 1000000"),
    scenario("failover", "leaders die between commit and reply, and between apply and trim",
        "--faults kill"),
    scenario("kills-with-partitions", "faults overlap, and nodes restart in the middle of catching up",
        "--faults mixed"),
    scenario("read-after-restart", "reads arrive before recovery and elections have finished",
        "--workloads registers,counters --faults kill-all,kill"),
    scenario("paused-leader", "a leader wakes after its successor has written",
        "--workloads registers,list-append,streams --faults pause,long-pause"),
    scenario("split-brain", "clients are on both sides of a partition",
        "--faults partition,one-way,bridge --nodes 5"),
    scenario("lost-replies", "writes take effect, and their callers never hear",
        "--faults drop-replies,cut-clients,kill"),
    scenario("retry-after-purge", "an id is sent again after its log entry is gone",
        "--workloads counters,registers,streams --faults lag,drop-replies,kill-all --checkpoint-bytes 4096"),
    scenario("conflicts", "guarded batches collide as fast as they can",
        "--workloads registers,list-append,transfers --faults slow --rate 100000"),
    scenario("contended-conditions", "conditions, returned totals and sweeps race with writes, retries and failovers",
        "--workloads conditions,expiry --faults slow,drop-replies,kill,partition"),
    scenario("watch-across-partitions", "watchers are cut off, starved and moved",
        "--workloads watch --faults partition,one-way,pause,cut-clients,kill"),
    scenario("repeated-catch-up", "deposed and restarted nodes get one checkpoint after another",
        "--faults lag,partition,kill --checkpoint-bytes 4096"),
    scenario("quiet-catch-up", "a node falls behind the purged log, and no write follows its return",
        "--faults quiet-lag --checkpoint-bytes 4096"),
    scenario("lost-disk", "a wiped node must stop, and its replacement catch up",
        "--faults wipe,partition"),
    scenario("replacement-under-faults", "membership changes while nodes die and the network splits",
        "--faults replace"),
    scenario("grow-and-shrink", "three nodes become five and three again, while nodes die and the network splits",
        "--faults resize"),
    scenario("moves-under-load", "replicas move to new nodes as checkpoints, under a heavy load and the pipeline",
        "--workloads ballast,transfers,metering --faults resize --checkpoint-bytes 1000000 --rate 500"),
    scenario("isolated-removal", "a node that is cut off is asked to remove the others",
        "--faults isolated-removal"),
    scenario("rolling-restart", "every node in turn hands over, stops and starts",
        "--faults rolling-restart"),
    scenario("full-disk", "a disk fills in the middle of a write",
        "--faults full-disk"),
    scenario("clock-skew", "wall clocks jump by up to ten days",
        "--workloads counters,registers,watch,expiry,metering --faults clock-skew,kill"),
    scenario("pipeline", "services and nodes die, and lose power",
        "--workloads metering --faults kill-service,kill,power-loss,drop-replies --rate 500"),
    scenario("stale-analysis", "a paused service wakes after its successor has run",
        "--workloads metering --faults pause-analysis --rate 500"),
];

/// Each is named as `TALLYGRID_PLANTED_BUG` names it, with a run that catches it.
#[rustfmt::skip]
pub const PLANTED_BUGS: &[Scenario] = &[
    scenario("skip-fsync", "the log is never synced",
        "--workloads counters --faults power-loss"),
    scenario("no-deduplication", "a request that is sent again runs again",
        "--workloads counters,streams --faults drop-replies"),
    scenario("guard-before-deduplication", "a retry fails its guard on its own first attempt",
        "--workloads list-append --faults drop-replies"),
    scenario("increments-pass-guards", "increments are left out of the table of recent writes",
        "--workloads transfers --faults slow"),
    scenario("stale-observation", "conditions and totals leave out the writes since their keys were read",
        "--workloads conditions --faults slow"),
    scenario("unchecked-sweep", "a key is deleted although its deadline was lifted after it was seen to have passed",
        "--workloads expiry --faults slow"),
    scenario("read-latest", "a shard answers with its latest state, not that of the read's version",
        "--workloads transfers --faults slow"),
    scenario("read-before-last-write", "a read does not wait for the shard's last write",
        "--workloads counters --faults slow"),
    scenario("unconfirmed-read", "a leader serves reads without asking whether it still leads",
        "--workloads counters,registers --faults partition"),
    scenario("shard-takes-repeats", "a shard applies a run of its outbox again",
        "--workloads counters,transfers --faults slow,kill,partition"),
    scenario("unguarded-offset", "analysis commits totals without a guard on its offset",
        "--workloads metering --faults pause-analysis --rate 500"),
];

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Plan;

    #[test]
    fn every_scenario_is_a_plan_that_prints_as_its_own_options() {
        for scenario in SCENARIOS.iter().chain(PLANTED_BUGS) {
            let plan = Plan::from_options(scenario.options).unwrap();
            assert_eq!(Plan::from_options(&plan.to_string()).unwrap(), plan, "{}", scenario.name);
        }
    }
}
