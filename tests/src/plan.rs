//! What a run is to do.

use std::fmt::{self, Display};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Parser, value_parser};
use tallygrid_cluster::parse_duration;

use crate::nemesis::Kind;
use crate::workloads::Workload;

#[derive(Debug, Clone, PartialEq, Parser)]
#[command(no_binary_name = true)]
pub struct Plan {
    /// What the clients do, separated by commas [default: all but metering and ballast]
    #[arg(long, value_delimiter = ',', default_values_t = Workload::GRID, hide_default_value = true)]
    pub workloads: Vec<Workload>,
    /// What goes wrong, separated by commas, or nothing if none follows [default: all that can]
    #[arg(long, value_delimiter = ',', num_args = 0..=1)]
    #[arg(value_parser = PossibleValuesParser::new(Kind::named().map(|(name, _)| name)).try_map(|name| name.parse::<Kind>()))]
    pub faults: Option<Vec<Kind>>,
    #[arg(long, default_value = "30s", value_parser = parse_duration)]
    pub duration: Duration,
    /// Go on past the duration until each fault has come up
    #[arg(long)]
    pub every_fault: bool,
    /// Fixes the faults and each client's choices, though not how they interleave
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    #[arg(long, default_value_t = 3)]
    pub nodes: u32,
    /// For each workload. The search for an order grows steeply with them
    #[arg(long, default_value_t = 6, value_parser = value_parser!(u32).range(1..=32))]
    pub clients: u32,
    /// The most operations a second, over all clients
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    pub rate: u32,
    /// Small by default, so that checkpoints and purges happen all the time
    #[arg(long, default_value_t = 32 << 10)]
    pub checkpoint_bytes: u64,
}

impl Plan {
    /// From options as they are typed.
    pub fn from_options(options: &str) -> Result<Self> {
        Ok(Self::try_parse_from(options.split_whitespace())?)
    }

    pub fn has_services(&self) -> bool {
        self.workloads.contains(&Workload::Metering)
    }

    pub fn fault_kinds(&self) -> Result<Vec<Kind>> {
        let obstacle = |kind: &Kind| match kind {
            _ if kind.needs_services() && !self.has_services() => Some("the workload metering"),
            _ if kind.needs_three_nodes() && self.nodes < 3 => Some("three nodes"),
            _ if kind.needs_machine() && !cfg!(target_os = "linux") => Some("Linux"),
            _ => None,
        };
        let Some(chosen) = &self.faults else {
            return Ok(Kind::named().map(|(_, kind)| kind).filter(|kind| obstacle(kind).is_none()).collect());
        };
        for kind in chosen {
            ensure!(obstacle(kind).is_none(), "the fault {kind} needs {}", obstacle(kind).unwrap_or_default());
        }
        Ok(chosen.clone())
    }

    /// The time that each client has for an operation.
    pub fn tick(&self) -> Duration {
        Duration::from_secs(1) * self.clients * self.workloads.len() as u32 / self.rate
    }
}

/// As the options that give it.
impl Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fn list(items: &[impl Display]) -> String {
            items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
        }
        let Self { workloads, faults, duration, every_fault, seed, nodes, clients, rate, checkpoint_bytes } = self;
        write!(f, "--workloads {}", list(workloads))?;
        if let Some(faults) = faults {
            write!(f, " --faults {}", list(faults))?;
        }
        if *every_fault {
            write!(f, " --every-fault")?;
        }
        write!(f, " --duration {}s --seed {seed} --nodes {nodes} --clients {clients}", duration.as_secs_f64())?;
        write!(f, " --rate {rate} --checkpoint-bytes {checkpoint_bytes}")
    }
}
