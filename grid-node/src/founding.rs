//! How a data folder comes to belong to a cluster.
//!
//! Raft ids are random and live in the folder, so a node that lost its disk cannot pass for the one that voted before.
//! A cluster is founded once all of its nodes have told each other their ids. A node that turns up later with another id
//! is refused, unless it was told to replace the lost one.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use parking_lot::Mutex;
use prost::Message;
use tokio::time::{sleep, timeout};

use crate::NodeConfig;
use crate::disk::{Disk, Edits, decode};
use crate::layout::{fresh_id, number_of};
use crate::peer;
use crate::wire::{HelloRequest, HelloResponse, Identity, Layout};

/// The format of everything that a node stores.
const FORMAT: u32 = 1;
const IDENTITY_KEY: &[u8] = b"identity";
const HELLO_TIMEOUT: Duration = Duration::from_secs(1);
const HELLO_PAUSE: Duration = Duration::from_millis(25);

pub struct Founding {
    identity: Mutex<Identity>,
    proposal: Layout,
}

impl Founding {
    pub fn open(config: &NodeConfig, disk: &Disk) -> anyhow::Result<Self> {
        let identity = match disk.log.get(IDENTITY_KEY)? {
            Some(stored) => decode::<Identity>(&*stored)?,
            None => {
                let identity = Identity { format: FORMAT, id: fresh_id(config.number), layout: None };
                save(&identity, disk)?;
                identity
            }
        };
        let folder = config.data.display();
        ensure!(
            identity.format <= FORMAT,
            "{folder} was written by a newer tallygrid (format {}; this one reads up to {FORMAT})",
            identity.format
        );
        ensure!(
            number_of(identity.id) == config.number,
            "{folder} belongs to node {}, not to node {}",
            number_of(identity.id),
            config.number
        );
        if let Some(nodes) = identity.layout.as_ref().map(|layout| layout.founders.len()) {
            ensure!(
                nodes == config.members.len(),
                "{folder} belongs to a cluster of {nodes} nodes, not of {}",
                config.members.len()
            );
        }
        let proposal = Layout::propose(config.members.len() as u32, config.shards, config.partitions);
        Ok(Self { identity: Mutex::new(identity), proposal })
    }

    pub fn hello(&self) -> HelloResponse {
        HelloResponse { identity: Some(self.identity.lock().clone()), proposal: Some(self.proposal.clone()) }
    }

    /// This node's id and its cluster's layout, which at the first start means waiting for the other nodes.
    pub async fn settle(&self, config: &NodeConfig, disk: &Disk) -> anyhow::Result<(u64, Layout)> {
        let mut identity = self.identity.lock().clone();
        if let Some(layout) = identity.layout {
            return Ok((identity.id, layout));
        }
        let clients = config.members.iter().map(|address| peer::client(&config.connector, address));
        let clients = clients.collect::<anyhow::Result<Vec<_>>>()?;
        let layout = loop {
            let hellos = (1..).zip(clients.clone()).map(|(number, mut client)| async move {
                if number == config.number {
                    return Some(self.hello());
                }
                Some(timeout(HELLO_TIMEOUT, client.hello(HelloRequest {})).await.ok()?.ok()?.into_inner())
            });
            match decide(config, identity.id, &futures::future::join_all(hellos).await)? {
                Some(layout) => break layout,
                None => sleep(HELLO_PAUSE).await,
            }
        };
        identity.layout = Some(layout.clone());
        save(&identity, disk).context("cannot record the cluster")?;
        *self.identity.lock() = identity.clone();
        Ok((identity.id, layout))
    }
}

fn save(identity: &Identity, disk: &Disk) -> std::io::Result<()> {
    let mut edits = Edits::new();
    edits.put(IDENTITY_KEY, identity.encode_to_vec());
    disk.log.write(edits)
}

/// The layout to take, given what nodes 1, 2, ... answered, or `None` if it is too early to say.
fn decide(config: &NodeConfig, own_id: u64, hellos: &[Option<HelloResponse>]) -> anyhow::Result<Option<Layout>> {
    let identities = || hellos.iter().map(|hello| hello.as_ref()?.identity.as_ref());
    for (number, identity) in (1..).zip(identities()) {
        let found = identity.map_or(number, |identity| number_of(identity.id));
        ensure!(
            found == number,
            "node {found} answers at {}, the address given for node {number}",
            config.members[number as usize - 1]
        );
    }
    if let Some(layout) = identities().flatten().find_map(|identity| identity.layout.as_ref()) {
        ensure!(
            layout.founders.len() == hellos.len(),
            "the cluster has {} nodes, not {}",
            layout.founders.len(),
            hellos.len()
        );
        if !layout.founders.contains(&own_id) && !config.replace {
            bail!(
                "the cluster knows node {} with other data than {} holds, and would lose writes if it voted without them. \
                 Point it at its old folder or, if that is lost, start it with --replace to rebuild it from the other nodes",
                config.number,
                config.data.display()
            );
        }
        return Ok(Some(layout.clone()));
    }
    let founders: Option<Vec<u64>> = identities().map(|identity| Some(identity?.id)).collect();
    let Some(founders) = founders.filter(|_| !config.replace) else { return Ok(None) };
    let mut proposals = hellos.iter().flatten().map(|hello| hello.proposal.clone().unwrap_or_default());
    let layout = proposals.next().unwrap_or_default();
    ensure!(proposals.all(|other| other == layout), "the nodes were given different members, shards or partitions");
    Ok(Some(Layout { founders, ..layout }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(replace: bool) -> NodeConfig {
        NodeConfig { replace, ..NodeConfig::new("data".into(), 1, vec!["a:1".into(), "b:1".into()]) }
    }

    fn hello(id: u64, founders: Option<[u64; 2]>, shards: u32) -> Option<HelloResponse> {
        let layout = founders.map(|founders| Layout { founders: founders.into(), ..Layout::propose(2, shards, 1) });
        Some(HelloResponse {
            identity: Some(Identity { format: FORMAT, id, layout }),
            proposal: Some(Layout::propose(2, shards, 1)),
        })
    }

    #[test]
    fn a_cluster_is_founded_once_everyone_answers_alike() {
        let (one, two) = (fresh_id(1), fresh_id(2));
        assert_eq!(decide(&config(false), one, &[hello(one, None, 2), None]).unwrap(), None);
        assert!(decide(&config(false), one, &[hello(one, None, 2), hello(two, None, 3)]).is_err());
        let layout = decide(&config(false), one, &[hello(one, None, 2), hello(two, None, 2)]).unwrap();
        assert_eq!(layout.unwrap().founders, [one, two]);
    }

    #[test]
    fn a_wiped_node_comes_back_only_as_a_replacement() {
        let (lost, wiped, two) = (fresh_id(1), fresh_id(1), fresh_id(2));
        let hellos = [hello(wiped, None, 2), hello(two, Some([lost, two]), 2)];
        assert!(decide(&config(false), wiped, &hellos).unwrap_err().to_string().contains("--replace"));
        assert_eq!(decide(&config(true), wiped, &hellos).unwrap().unwrap().founders, [lost, two]);
    }
}
