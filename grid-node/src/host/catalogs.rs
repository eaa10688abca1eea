//! Reads and changes the catalog, and passes it from node to node.
//!
//! Only a few nodes have a replica of its group. Every answer between nodes says which version the sender has, and a
//! node that is behind asks for it. That also reaches a node that has been removed, which no group would tell.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use futures::future::try_join_all;
use prost::Message;
use tallygrid_proto::v1::MemberState;
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::{Host, PATIENCE};
use crate::founding::greet;
use crate::layout::GroupPath;
use crate::peer::{Lane, decode_reply};
use crate::wire::{Call, Catalog, Member, call::Body};

const CHORE_INTERVAL: Duration = Duration::from_millis(100);
const GREETING_INTERVAL: Duration = Duration::from_secs(1);

impl Host {
    /// Includes every change that was made before this call.
    pub async fn latest_catalog(&self) -> Result<Arc<Catalog>, Status> {
        self.learn(decode_reply(self.ask_leader(GroupPath::CATALOG, Body::Catalog(true)).await?)?).await
    }

    /// Returns a catalog in which the change has been made. After a transient error it may have been.
    pub async fn change_catalog(
        &self,
        change: impl Fn(&mut Catalog) -> Result<(), Status>,
    ) -> Result<Arc<Catalog>, Status> {
        let mut latest = self.latest_catalog().await?;
        while let Some(next) = changed(&latest, &change)? {
            let proposal = Body::Propose(next.encode_to_vec().into());
            latest = self.learn(decode_reply(self.ask_leader(GroupPath::CATALOG, proposal).await?)?).await?;
        }
        Ok(latest)
    }

    pub fn is_heard(&self, node: u32) -> bool {
        node == self.number || self.peers.is_heard(node)
    }

    async fn learn(&self, catalog: Catalog) -> Result<Arc<Catalog>, Status> {
        self.identity.learn(catalog).await.map_err(|error| self.fail(error))
    }

    pub(super) async fn tend_catalog(self: Arc<Self>) -> anyhow::Result<()> {
        let contacts = self.config.members.iter().chain(&self.config.seeds);
        let greetings =
            contacts.filter(|address| **address != self.config.address).map(|address| self.find_at(address));
        tokio::try_join!(self.hear_news(), self.tell_news(), try_join_all(greetings)).map(drop)
    }

    async fn hear_news(&self) -> anyhow::Result<()> {
        loop {
            sleep(CHORE_INTERVAL).await;
            let known = self.catalog();
            let applied =
                Some(&self.register.lock().catalog).filter(|applied| applied.version > known.version).cloned();
            let is_ahead =
                |node: &u32| self.peers.is_heard(*node) && self.peers.version_in_effect_on(*node) > known.version;
            let news = match known.members.iter().map(|member| member.number).find(is_ahead) {
                Some(node) if applied.is_none() => {
                    let call =
                        self.peers.call(node, Lane::Control, Call::new(GroupPath::CATALOG, 0, Body::Catalog(false)));
                    timeout(PATIENCE, call).await.ok().and_then(|reply| decode_reply(reply.ok()?).ok())
                }
                _ => applied,
            };
            if let Some(catalog) = news {
                self.identity.learn(catalog).await?;
            }
        }
    }

    /// Records the moves that have finished here, this node's address and, as the catalog's leader, what can be
    /// forgotten.
    async fn tell_news(&self) -> anyhow::Result<()> {
        let config = &self.config;
        loop {
            sleep(CHORE_INTERVAL).await;
            let (known, settled) = (self.catalog(), std::mem::take(&mut *self.settled.lock()));
            let Some(recorded) = known.member(self.number) else { continue };
            let address = if config.is_address_guessed { &recorded.address } else { &config.address };
            let zone = config.zone.as_ref().unwrap_or(&recorded.zone);
            let own =
                Member { folder: self.identity.folder, address: address.clone(), zone: zone.clone(), ..*recorded };
            let has_leftovers = known.members.iter().any(|member| member.state() == MemberState::Leaving)
                || known.live_keyspaces().count() < known.keyspaces.len();
            let is_leader = self.replica(GroupPath::CATALOG).is_some_and(|replica| replica.is_leader());
            if settled.is_empty() && own == *recorded && !(has_leftovers && is_leader) {
                continue;
            }
            let version_on = |node| {
                if node == self.number { self.version_in_effect() } else { self.peers.version_in_effect_on(node) }
            };
            let change = |catalog: &mut Catalog| {
                settled.iter().for_each(|(group, moving_since)| catalog.settle(*group, *moving_since));
                catalog.relocate(&own);
                catalog.tidy(version_on);
                Ok(())
            };
            // All of it comes up again if this fails.
            if let Err(status) = self.change_catalog(change).await {
                tracing::debug!(cause = status.message(), "cannot change the catalog");
            }
        }
    }

    /// Finds out who is at an address that the node was started with, until every member has been heard. A node that
    /// has moved is then reached even if the catalog's own quorum needs it, and so cannot record the move.
    async fn find_at(&self, address: &str) -> anyhow::Result<()> {
        // Only then is another cluster at a seed sure to be a mistake, and not one that took an old seed's address.
        let has_never_joined = || self.catalog().last_node == 1 && !self.config.seeds.is_empty();
        while has_never_joined() || !self.catalog().members.iter().all(|member| self.is_heard(member.number)) {
            let identity = greet(&self.config, address).await.ok().flatten().and_then(|hello| hello.identity);
            if let Some((number, theirs)) = identity.and_then(|identity| Some((identity.number, identity.catalog?))) {
                if theirs.cluster != self.catalog().cluster {
                    let folder = self.config.data.display();
                    let refusal = format!("{folder} belongs to another cluster than the node at {address}");
                    ensure!(!has_never_joined(), "{refusal}. To join that one, start on an empty folder");
                    tracing::error!("{refusal}, and stays in its own");
                    break;
                }
                self.identity.learn(theirs).await?;
                self.peers.found_at(number, address);
            }
            sleep(GREETING_INTERVAL).await;
        }
        Ok(())
    }
}

/// The next version, unless the change leaves everything as it is.
fn changed(catalog: &Catalog, change: impl Fn(&mut Catalog) -> Result<(), Status>) -> Result<Option<Catalog>, Status> {
    let unchanged = Catalog { version: catalog.version + 1, ..catalog.clone() };
    let mut next = unchanged.clone();
    change(&mut next)?;
    Ok((next != unchanged).then_some(next))
}
