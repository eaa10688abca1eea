//! How an empty data folder comes to belong to a cluster: by founding one, or by joining one.
//!
//! A cluster is founded once all of its first nodes have told node 1 their folders' random ids. A node that turns up
//! later with another id has lost what it voted for, so it is refused unless it was told to replace the lost one.

use std::time::Duration;

use anyhow::{bail, ensure};
use futures::future::join_all;
use tallygrid_proto::transport::is_transient;
use tallygrid_proto::v1::MemberState;
use tokio::time::{Instant, sleep, timeout};

use crate::NodeConfig;
use crate::identity::StoredIdentity;
use crate::peer;
use crate::wire::{Catalog, HelloRequest, HelloResponse, JoinRequest, Member, Proposal};

const HELLO_TIMEOUT: Duration = Duration::from_secs(1);
const HELLO_PAUSE: Duration = Duration::from_millis(25);
const JOIN_TIMEOUT: Duration = Duration::from_secs(10);
const JOIN_PAUSE: Duration = Duration::from_millis(100);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(5);

/// What a node answers to one that is starting.
pub fn hello(config: &NodeConfig, identity: &StoredIdentity) -> HelloResponse {
    let proposal = proposal_for(config.number.unwrap_or(1), config);
    let zone = config.zone.clone().unwrap_or_default();
    HelloResponse { identity: Some(identity.describe()), proposal: Some(proposal), zone }
}

/// What the founder with this number proposes if it was given the same settings as this node.
fn proposal_for(number: u32, config: &NodeConfig) -> Proposal {
    Proposal { nodes: config.members.len() as u32, number, shards: config.shards, partitions: config.partitions }
}

/// What the node at an address says of itself, if one answers.
pub async fn greet(config: &NodeConfig, address: &str) -> anyhow::Result<Option<HelloResponse>> {
    let mut client = peer::client(&config.connector, address)?;
    match timeout(HELLO_TIMEOUT, client.hello(HelloRequest {})).await {
        Ok(Err(status)) if !is_transient(&status) => bail!("{address} refuses this node: {}", status.message()),
        answer => Ok(answer.ok().and_then(Result::ok).map(tonic::Response::into_inner)),
    }
}

/// Waits for the other founders, and returns the first catalog that has this node in it.
pub async fn found(config: &NodeConfig, identity: &StoredIdentity) -> anyhow::Result<Catalog> {
    let addresses = if config.members.is_empty() { std::slice::from_ref(&config.address) } else { &config.members };
    let mut complaints = Complaints::new();
    loop {
        let greet = |(number, address)| async move {
            let is_own = number == config.number.unwrap_or(1);
            if is_own { Ok(Some(hello(config, identity))) } else { greet(config, address).await }
        };
        let hellos = join_all((1..).zip(addresses.iter().map(String::as_str)).map(greet)).await;
        let hellos = hellos.into_iter().collect::<anyhow::Result<Vec<_>>>()?;
        match decide(config, identity.folder, addresses, &hellos)? {
            Decision::Take(catalog) => return Ok(catalog),
            Decision::Join => return join(config, identity, addresses).await,
            Decision::Wait => sleep(HELLO_PAUSE).await,
        }
        let silent = addresses.iter().zip(&hellos).filter(|(_, hello)| hello.is_none()).map(|(address, _)| &**address);
        complaints
            .make(|| format!("waiting for the other nodes: no answer from {}", silent.collect::<Vec<_>>().join(", ")));
    }
}

/// Asks the nodes at these addresses, in turn, to make this one a member.
pub async fn join(config: &NodeConfig, identity: &StoredIdentity, seeds: &[String]) -> anyhow::Result<Catalog> {
    ensure!(!config.is_address_guessed, "a node that listens on every address needs --advertise to join a cluster");
    let member = Member {
        number: config.number.unwrap_or(0),
        folder: identity.folder,
        address: config.address.clone(),
        zone: config.zone.clone().unwrap_or_default(),
        state: MemberState::Active.into(),
    };
    let request = JoinRequest { member: Some(member), replace: config.replace };
    let mut complaints = Complaints::new();
    for seed in seeds.iter().filter(|seed| **seed != config.address).cycle() {
        let cause = match timeout(JOIN_TIMEOUT, peer::client(&config.connector, seed)?.join(request.clone())).await {
            Ok(Ok(catalog)) => return Ok(catalog.into_inner()),
            Ok(Err(status)) if !is_transient(&status) => bail!("cannot join: {}", status.message()),
            Ok(Err(status)) => status.message().to_owned(),
            Err(_) => "no answer".into(),
        };
        complaints.make(|| format!("waiting to join through {seed}: {cause}"));
        sleep(JOIN_PAUSE).await;
    }
    bail!("--join needs the address of another node")
}

/// Says now and then why a node has not started.
struct Complaints(Instant);

impl Complaints {
    fn new() -> Self {
        Self(Instant::now())
    }

    fn make(&mut self, complaint: impl FnOnce() -> String) {
        if self.0.elapsed() > COMPLAINT_INTERVAL {
            tracing::warn!("{}", complaint());
            *self = Self::new();
        }
    }
}

#[derive(Debug, PartialEq)]
enum Decision {
    Take(Catalog),
    /// The cluster exists without this folder, so it is for the cluster to say.
    Join,
    Wait,
}

/// What to do, given what nodes 1, 2, ... answered.
fn decide(
    config: &NodeConfig,
    folder: u64,
    addresses: &[String],
    hellos: &[Option<HelloResponse>],
) -> anyhow::Result<Decision> {
    let mut catalogs = hellos.iter().flatten().filter_map(|hello| hello.identity.as_ref()?.catalog.as_ref()).peekable();
    if catalogs.peek().is_some() {
        let own = catalogs.find(|catalog| catalog.member_with_folder(folder).is_some());
        return Ok(own.map_or(Decision::Join, |catalog| Decision::Take(catalog.clone())));
    }
    let mut members = Vec::new();
    for ((number, address), hello) in (1..).zip(addresses).zip(hellos) {
        let Some(HelloResponse { identity: Some(identity), proposal: Some(proposal), zone }) = hello else { continue };
        let found = proposal.number;
        ensure!(found == number, "node {found} answers at {address}, the address given for node {number}");
        ensure!(
            *proposal == proposal_for(number, config),
            "the nodes were given different members, shards or partitions"
        );
        let (address, zone, state) = (address.clone(), zone.clone(), MemberState::Active.into());
        members.push(Member { number, folder: identity.folder, address, zone, state });
    }
    // One node decides, so that the others need not place groups exactly as it does.
    let is_decider = config.number.unwrap_or(1) == 1 && !config.replace;
    Ok(match is_decider && members.len() == addresses.len() {
        true => Decision::Take(Catalog::found(fastrand::u64(1..), members, config.shards, config.partitions)),
        false => Decision::Wait,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Identity;

    fn hello(number: u32, shards: u32, catalog: Option<Catalog>) -> Option<HelloResponse> {
        Some(HelloResponse {
            identity: Some(Identity { folder: number.into(), catalog, ..Identity::default() }),
            proposal: Some(Proposal { nodes: 2, number, shards, partitions: 4 }),
            zone: String::new(),
        })
    }

    fn decide_as(number: u32, folder: u64, hellos: [Option<HelloResponse>; 2]) -> anyhow::Result<Decision> {
        let members = vec!["a:1".to_owned(), "b:1".to_owned()];
        let config = NodeConfig { number: Some(number), members, ..NodeConfig::new("data".into(), "a:1".into()) };
        decide(&config, folder, &config.members, &hellos)
    }

    #[test]
    fn node_1_founds_the_cluster_once_everyone_answers_alike_and_a_wiped_node_must_ask() {
        assert_eq!(decide_as(1, 1, [hello(1, 8, None), None]).unwrap(), Decision::Wait);
        assert!(decide_as(1, 1, [hello(1, 8, None), hello(2, 3, None)]).is_err());
        assert!(decide_as(1, 1, [hello(1, 8, None), hello(1, 8, None)]).is_err());
        assert_eq!(decide_as(2, 2, [hello(1, 8, None), hello(2, 8, None)]).unwrap(), Decision::Wait);
        let Decision::Take(catalog) = decide_as(1, 1, [hello(1, 8, None), hello(2, 8, None)]).unwrap() else {
            panic!()
        };
        let founded = || [hello(1, 8, Some(catalog.clone())), hello(2, 8, None)];
        assert_eq!(decide_as(2, 2, founded()).unwrap(), Decision::Take(catalog.clone()));
        assert_eq!(decide_as(2, 99, founded()).unwrap(), Decision::Join);
    }
}
