//! The chaos suite: concurrent clients use a real cluster through its public API while a nemesis breaks it, and
//! checkers then judge the recorded history.
//!
//! Start at [`Run::execute`]. A seed fixes the faults and each client's choices, but not the scheduling of real
//! processes, so a rare anomaly may take several runs to show again.

mod binary;
mod check;
mod edn;
mod failover;
mod history;
mod machine;
mod nemesis;
mod plan;
pub mod replicas;
mod report;
mod run;
mod scenarios;
mod workloads;

pub use binary::binary;
pub use failover::failover_times;
pub use plan::Plan;
pub use run::{NO_RECOVERY, Run, Verdict};
pub use scenarios::{PLANTED_BUGS, SCENARIOS, Scenario};
