//! Which nodes a local cluster has just now, and adding and removing them.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use tallygrid_client::Error;
use tallygrid_proto::v1::MemberState;
use tokio::time::sleep;

use crate::{Cluster, MOST_NODES, PATIENCE, POLL};

pub const ROSTER_FILE: &str = "nodes.json";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Roster {
    pub nodes: BTreeMap<u32, Seat>,
    /// The highest number that a node or a service has had.
    pub last_number: u32,
    /// Whether it has had other nodes than its first ones.
    pub has_changed: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Seat {
    /// Which of the cluster's addresses it has.
    pub slot: usize,
    /// It stops by itself once it has been removed.
    pub is_leaving: bool,
}

impl Roster {
    pub fn founded(nodes: u32, services: u32) -> Self {
        let seats = (1..=nodes).map(|node| (node, Seat { slot: node as usize - 1, is_leaving: false }));
        Self { nodes: seats.collect(), last_number: nodes + services, has_changed: false }
    }
}

impl Cluster {
    /// Starts a new node, which joins through the others, and returns its number once it listens. Its replicas follow.
    pub async fn add_node(&self) -> Result<u32> {
        ensure!(self.size() < MOST_NODES, "a local cluster has at most {MOST_NODES} nodes");
        let number = self.change_file(ROSTER_FILE, |roster: &mut Roster| {
            let slot = self.node_slots().find(|slot| roster.nodes.values().all(|seat| seat.slot != *slot))?;
            (roster.last_number, roster.has_changed) = (roster.last_number + 1, true);
            roster.nodes.insert(roster.last_number, Seat { slot, is_leaving: false });
            Some(roster.last_number)
        })?;
        let number = number.context("the cluster has no port left for a node")?;
        let started = self.start(number, &[]).await;
        if started.is_err() && !self.is_running(number) {
            self.change_file(ROSTER_FILE, |roster: &mut Roster| roster.nodes.remove(&number))?;
        }
        started.map(|()| number)
    }

    /// Tells the grid to remove a node, which goes on by itself. This does not move the node's baskets.
    pub async fn remove_node(&self, node: u32) -> Result<()> {
        self.expect_to_leave(node, true)?;
        let asked = self.client().remove_node(node).await;
        if matches!(asked, Err(Error::Refused(_))) {
            self.expect_to_leave(node, false)?;
        }
        Ok(asked.map(drop)?)
    }

    /// Says that a node's stopping is no fault, since it is being removed by other means.
    pub fn expect_to_leave(&self, node: u32, is_leaving: bool) -> Result<()> {
        let known = self.change_file(ROSTER_FILE, |roster: &mut Roster| {
            roster.nodes.get_mut(&node)?.is_leaving = is_leaving;
            roster.has_changed = true;
            Some(())
        })?;
        known.with_context(|| format!("there is no node {node}"))
    }

    /// Waits until every node that runs knows that no replica has yet to move, and forgets the removed nodes.
    pub async fn wait_for_moves(&self) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let statuses = self.statuses(false).await;
            let latest = statuses.iter().max_by_key(|status| status.catalog_version).cloned().unwrap_or_default();
            let state = |node| latest.members.iter().find(|member| member.node == node).map(|member| member.state());
            let (leaving, staying): (Vec<u32>, Vec<u32>) =
                self.nodes().into_iter().partition(|node| self.is_leaving(*node));
            let is_agreed = statuses.iter().all(|status| status.catalog_version == latest.catalog_version);
            let is_settled = latest.moving_groups == 0 && staying.iter().all(|node| state(*node).is_some());
            if is_agreed && is_settled && leaving.iter().all(|node| state(*node) != Some(MemberState::Leaving)) {
                for node in leaving.into_iter().filter(|node| state(*node).is_none()) {
                    self.forget(node).await?;
                }
                return Ok(());
            }
            ensure!(Instant::now() < deadline, "{} groups are still moving after {PATIENCE:?}", latest.moving_groups);
            sleep(10 * POLL).await;
        }
    }

    async fn forget(&self, node: u32) -> Result<()> {
        self.end(node, Signal::SIGKILL).await?;
        self.change_faults(|faults| faults.retain(|fault| !fault.nodes().contains(&node)))?;
        self.change_file(ROSTER_FILE, |roster: &mut Roster| _ = roster.nodes.remove(&node))
    }

    pub(crate) fn is_leaving(&self, number: u32) -> bool {
        self.roster().nodes.get(&number).is_some_and(|seat| seat.is_leaving)
    }

    /// The addresses that nodes take, in that order. A new node takes the first that is free.
    pub fn node_addresses(&self) -> impl Iterator<Item = &String> {
        self.node_slots().map(|slot| &self.layout.addresses[slot])
    }

    fn node_slots(&self) -> impl Iterator<Item = usize> {
        (0..self.layout.addresses.len()).filter(|slot| !self.services().contains(&(*slot as u32 + 1)))
    }

    /// Empty if the folder has gone.
    pub(crate) fn roster(&self) -> Roster {
        self.change_file(ROSTER_FILE, |roster: &mut Roster| roster.clone()).unwrap_or_default()
    }
}
