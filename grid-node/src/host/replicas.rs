//! Starts, retires and erases replicas, so that the node has those that the catalog gives it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::future::{join_all, try_join_all};
use tokio::time::{sleep, timeout};

use super::Host;
use crate::grid::Grid;
use crate::layout::{GroupId, GroupPath, number_of, placed_at};
use crate::raft::{Group, claim, erase_others};
use crate::wire::Catalog;

/// How long the other founders leave a group's first election to the replica that is meant to lead it.
const FIRST_LEADER_WAIT: Duration = Duration::from_secs(2);
const LINK_POLL: Duration = Duration::from_millis(5);

impl Host {
    /// Ends when the node has been removed.
    pub(super) async fn follow_catalogs(self: &Arc<Self>) -> anyhow::Result<()> {
        let mut catalogs = self.identity.catalogs();
        loop {
            let catalog = catalogs.wait_for(|catalog| catalog.version > self.version_in_effect()).await?.clone();
            if !self.put_into_effect(&catalog).await? {
                tracing::info!(node = self.number, "this node has been removed from its cluster");
                return Ok(());
            }
        }
    }

    /// Returns whether the node is still a member.
    pub(super) async fn put_into_effect(self: &Arc<Self>, catalog: &Catalog) -> anyhow::Result<bool> {
        match catalog.member(self.number) {
            None => return Ok(false),
            Some(own) if own.folder != self.identity.folder => {
                bail!("node {} has been replaced, so {} is out of date", self.number, self.config.data.display())
            }
            Some(_) => self.peers.set_members(&catalog.members),
        }
        let wanted: BTreeMap<GroupPath, u64> = catalog.replicas_on(self.number).collect();

        let is_dropped = |number: &u32, _: &mut Arc<Grid>| catalog.keyspace(*number).is_none();
        self.grids.write().extract_if(.., is_dropped).for_each(|(_, grid)| grid.dropped.cancel());
        let is_unwanted = |path: &GroupPath, replica: &mut Arc<Group>| wanted.get(path) != Some(&replica.raft_id);
        let unwanted: Vec<_> = self.replicas.write().extract_if(.., is_unwanted).collect();
        join_all(unwanted.iter().map(|(_, replica)| replica.retire())).await.into_iter().collect::<Result<(), _>>()?;
        // From the disk's own list, since a crash may have come between a catalog and its effect.
        erase_others(&self.disk, &wanted).await.context("cannot erase a replica")?;

        for keyspace in catalog.live_keyspaces() {
            let start = || Grid::start(self, keyspace.clone(), self.stopped.child_token());
            self.grids.write().entry(keyspace.number).or_insert_with(start);
        }
        let missing = wanted.iter().filter(|(path, _)| self.replica(**path).is_none());
        try_join_all(missing.map(|(path, id)| self.start_replica(catalog, *path, *id))).await?;
        for replica in self.replicas() {
            let placement = catalog.placement(replica.path);
            replica.set_leaving(placement.is_none_or(|placement| placement.leaving.contains(&replica.raft_id)));
        }
        self.in_effect.send_replace(catalog.version);
        Ok(true)
    }

    async fn start_replica(self: &Arc<Self>, catalog: &Catalog, path: GroupPath, id: u64) -> anyhow::Result<()> {
        let (grid, name) = (self.grids.read().get(&path.keyspace).cloned(), catalog.name_of(path));
        let cell = grid.as_ref().and_then(|grid| grid.cell(path.id)).unwrap_or_else(|| self.register.clone());
        let founders = catalog.placement(path).map(|placement| placement.founders.clone()).unwrap_or_default();
        let is_founding = claim(&self.disk, path, id, &founders).await?;
        let started = Group::start((path, &name), id, cell, &self.disk, self.peers.clone(), self.stopped.child_token());
        let replica = Arc::new(started.await.with_context(|| format!("cannot start {name}"))?);
        self.replicas.write().insert(path, replica.clone());

        if is_founding {
            self.spawn(&replica.retired, self.clone().found(replica.clone(), founders));
        }
        self.spawn(&replica.retired, self.clone().steer(replica.clone()));
        if let Some(grid) = grid.filter(|_| path.id == GroupId::Sequencer) {
            self.spawn(&replica.retired, grid.deliver(replica.clone()));
        }
        Ok(())
    }

    /// Gives the first election to the founder that is meant to lead.
    async fn found(self: Arc<Self>, replica: Arc<Group>, founders: Vec<u64>) -> anyhow::Result<()> {
        replica.allow_campaigns(false);
        if founders[0] == replica.raft_id {
            // A first election that finds the others without their replicas would be lost, and cost a whole timeout.
            let has_replica = |id: &u64| self.peers.version_in_effect_on(number_of(*id)) >= placed_at(*id);
            let others_started = async {
                while !founders[1..].iter().all(has_replica) {
                    sleep(LINK_POLL).await;
                }
            };
            let _ = timeout(FIRST_LEADER_WAIT / 2, others_started).await;
            replica.campaign().await;
        } else {
            sleep(FIRST_LEADER_WAIT).await;
        }
        replica.allow_campaigns(true);
        Ok(())
    }

    /// The first group in which this node does not have its full place yet.
    pub fn still_joining(&self) -> Option<Arc<Group>> {
        self.replicas().into_iter().find(|replica| !replica.is_leaving() && !replica.has_joined())
    }
}
