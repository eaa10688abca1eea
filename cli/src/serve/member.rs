//! How a node finds its cluster.

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};
use tallygrid_node::NodeConfig;

#[derive(Args)]
#[command(group = ArgGroup::new("cluster").args(["members", "join"]))]
pub struct Member {
    /// Found a cluster of the nodes at these addresses, separated by commas, in the same order on each [default: only
    /// this one]
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', requires = "number")]
    members: Vec<String>,
    /// Join the running cluster that has a node at any of these addresses
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    join: Vec<String>,
    /// This node's place in --members, from 1. With --join, the number that it is to have [default: the next]
    #[arg(long, value_name = "K", requires = "cluster", value_parser = clap::value_parser!(u32).range(1..))]
    number: Option<u32>,
    /// The rack or site that this node is in. Copies are spread over zones [default: as before]
    #[arg(long, value_name = "NAME")]
    zone: Option<String>,
    /// On an empty folder, take the place of the node with this number or address, whose data is lost
    #[arg(long, requires = "cluster")]
    replace: bool,
    /// Offer the service through which the local cluster breaks the network
    #[arg(long, hide = true)]
    pub allow_faults: bool,
}

impl Member {
    /// This node's address in `--members`.
    pub fn address(&self) -> Result<Option<String>> {
        let (Some(number), count @ 1..) = (self.number, self.members.len()) else { return Ok(None) };
        ensure!(number as usize <= count, "--number is {number}, but --members lists nodes 1 to {count}");
        Ok(Some(self.members[number as usize - 1].clone()))
    }

    pub fn configure(self, config: NodeConfig) -> NodeConfig {
        let Self { members, join: seeds, number, zone, replace, .. } = self;
        NodeConfig { members, seeds, number, zone, replace, ..config }
    }
}
